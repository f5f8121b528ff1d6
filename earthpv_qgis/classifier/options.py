"""The options of the jobs that train and apply the Sentinel-2 classifier."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated

from ..core import shared_options as shared
from ..core.enums import Label
from ..core.job_options import JobOptions, Option, PathLike

if TYPE_CHECKING:
    from ..imagery.mosaic import Imagery
    from ..storage.vector_layers import LayerLike


@dataclass(frozen=True)
class RoofSpectraOptions(JobOptions):
    """Adds each footprint's true area, the mean reflectance of ten bands, and the SPPI index.
    A band's mean is Σ wᵢ·xᵢ / Σ wᵢ, where wᵢ is the exact area of pixel i that the footprint
    covers.

    Fill and nodata are never read as roof. A roof with less than half of its area on valid pixels
    keeps its row and gets NULL.
    """

    buildings: Annotated[LayerLike, shared.BUILDINGS_LAYER]
    imagery: Annotated[Imagery | PathLike, shared.IMAGERY]
    output: Annotated[PathLike | None, Option("Roof spectra", "sink")] = None
    """The input, in order, with roof_area_m2, valid_fraction, b02_mean … b12_mean, sppi."""


@dataclass(frozen=True)
class TrainOptions(JobOptions):
    """Learns what a PV roof looks like from quadrats in which every panel is mapped, and measures
    its skill by leaving out one quadrat at a time.

    It needs at least three Rule-1 quadrats, two of them with PV, or a review with 10 roofs that
    have PV and 10 that have none. Thirty quadrats, from farmland to city, give a good map. The
    report says whether the imagery adds anything to roof area.
    """

    quadrats: Annotated[LayerLike | None, Option("Quadrats")] = None
    """Boundaries with the fields name, rule1_complete and optionally held_out and probability.
    Only Rule-1 quadrats are used. They require `pv` and `buildings`."""
    pv: Annotated[LayerLike | None, shared.MAPPED_PV] = None
    buildings: Annotated[LayerLike | None, shared.BUILDINGS] = None
    imagery: Annotated[Imagery | PathLike | None, shared.IMAGERY] = None
    output: Annotated[PathLike | None, Option("Training", "output_directory", required=True)] = None
    """Receives model.json, report.html and the cross-validation results."""
    _: KW_ONLY
    review: Annotated[PathLike | Sequence[PathLike] | None, shared.REVIEW] = None
    """A review whose measured roofs and fully mapped blocks are also trained on. `quadrats` and
    `pv` are then optional. Blocks that were drawn from an area alone need `buildings`."""
    label: Annotated[Label | str, Option("Label")] = Label.PARCEL
    """Which PV is attributed to a roof. A roof is positive if that PV covers 5% of its area."""
    rasters: Mapping[str, Imagery | PathLike] | None = None
    """Single-band rasters by name, such as another detector's, to test in the ablation."""
    ablation: Annotated[bool, Option("Run the ablation", advanced=True)] = True
    """Compare other feature sets."""


@dataclass(frozen=True)
class ScoreLayerOptions(JobOptions):
    """Adds to each footprint the probability that it carries PV, its SPPI, and whether it reaches
    the model's threshold. A score is not a verdict: about half of the flagged roofs have no PV.

    To get a capacity, use Score a region.
    """

    buildings: Annotated[LayerLike, shared.BUILDINGS_LAYER]
    imagery: Annotated[Imagery | PathLike, shared.IMAGERY]
    model: Annotated[PathLike, shared.MODEL]
    output: Annotated[PathLike | None, Option("Scored roofs", "sink")] = None
    """The input, in order, with p_roofclf, sppi and flagged; NULL without imagery."""
    _: KW_ONLY
    allow_other_recipe: Annotated[bool, shared.ALLOW_OTHER_RECIPE] = False


@dataclass(frozen=True)
class ScoreRegionOptions(JobOptions):
    """Scores every building of a town or a country once, in cells of 0.1°. The result is the input
    of Estimate capacity.

    Run it again into the same directory to resume: cells whose inputs have not changed are kept,
    and the others are recomputed or removed. Another model is applied to the band means that the
    cells store.
    """

    buildings: Annotated[LayerLike, shared.BUILDINGS]
    imagery: Annotated[Imagery | PathLike, shared.IMAGERY]
    model: Annotated[PathLike, shared.MODEL]
    output: Annotated[PathLike, Option("Scores", "output_directory")]
    """Receives one GeoParquet file per cell, and manifest.json."""
    _: KW_ONLY
    area: Annotated[LayerLike | None, Option("Area")] = None
    """Score only the buildings in these polygons. Give it whenever the footprints cover less than
    the imagery, so that densities are computed over the right area."""
    allow_other_recipe: Annotated[bool, shared.ALLOW_OTHER_RECIPE] = False
    scheduler: Annotated[str | None, shared.SCHEDULER] = None


@dataclass(frozen=True)
class CompareScoresOptions(JobOptions):
    """Compares two runs over the same buildings, on other imagery or with another model: how far
    scores shift, which roofs change their flag, and where. Each run uses its own threshold.

    This is not growth, which scores understate several times over. Growth comes from a review of
    the same random roofs on imagery of two dates.
    """

    before: Annotated[PathLike, Option("Scores before", "directory")]
    """An output of Score a region."""
    after: Annotated[PathLike, Option("Scores after", "directory")]
    """Another, over the same footprints."""
    output: Annotated[PathLike, Option("Comparison", "output_directory")]
    """Receives summary.json, cells.gpkg, flips.gpkg and report.html."""
