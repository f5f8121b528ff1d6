"""The options of the jobs that select and check quadrats."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated

from ..core import shared_options as shared
from ..core.enums import Siting
from ..core.job_options import JobOptions, Option, PathLike

if TYPE_CHECKING:
    from ..storage.vector_layers import LayerLike


@dataclass(frozen=True)
class SuggestQuadratsOptions(JobOptions):
    """Proposes squares to map next, never from the panels that are mapped.

    The default is a block sample: all land can be drawn, with a probability that follows its
    predicted PV. Map the sites in the order of their numbers; from ten on they measure the total.
    The draw by building density takes only whole squares with ten buildings. Widening picks sites
    that bring the most buildings into the calibrated domain and lie far from the others, and stops
    when no site adds any. Those sites count as purposively selected.
    """

    buildings: Annotated[LayerLike, shared.BUILDINGS]
    _: KW_ONLY
    area: Annotated[LayerLike | None, Option("Area")] = None
    """Polygons that contain every site."""
    quadrats: Annotated[LayerLike | None, Option("Existing quadrats")] = None
    """Existing quadrats, which no square may overlap."""
    mode: Annotated[Siting | str, Option("Pick sites")] = Siting.PREDICTED
    """The selection method. Widening sites lack an inclusion probability."""
    count: Annotated[int, Option("Number of sites", limits=(1, 500))] = 10
    """The maximum number of squares. A calibration needs about 30."""
    size_km2: Annotated[float, Option("Size, km²", default=1, limits=(0.01, 25))] = 1.0
    """The area of each square. Those drawn by predicted PV divide a grid of about 1 km evenly."""
    seed: Annotated[int, shared.SEED] = 0
    scores: Annotated[PathLike | None, shared.SCORES] = None
    """With `training`: scores that predict the PV. Without them, roof sizes do."""
    training: Annotated[PathLike | None, shared.TRAINING] = None


@dataclass(frozen=True)
class CheckQuadratsOptions(JobOptions):
    """Lists what would give wrong labels: panels mapped as points, open fixmes, nested or
    duplicate polygons, whole roofs traced as arrays, ground arrays that clip footprints, arrays
    across the boundary, missing footprints, overlapping quadrats and stale imagery. It cannot find
    panels that nobody has mapped.
    """

    quadrats: Annotated[LayerLike, Option("Quadrats")]
    """Boundaries with the fields name and, if known, imagery_date."""
    pv: Annotated[LayerLike, shared.MAPPED_PV]
    _: KW_ONLY
    buildings: Annotated[LayerLike | None, shared.BUILDINGS] = None
    """Footprints in any CRS. Without them, panels are not compared with roofs."""
    composite_dates: Annotated[
        Sequence[str] | None, Option("Date of the composite", "text", name="COMPOSITE_DATE")
    ] = None
    """The date that imagery_date is compared with, as YYYY-MM-DD. Today if empty.

    Give the composite's first and last day, as a pair."""
    only: str | None = None
    """The name of a single quadrat to check."""
