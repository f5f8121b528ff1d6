"""The options of the jobs that estimate capacity."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from datetime import date
from typing import TYPE_CHECKING, Annotated, Protocol, runtime_checkable

from ..core import shared_options as shared
from ..core.enums import Dedup, Weighting
from ..core.job_options import JobOptions, Option, PathLike

if TYPE_CHECKING:
    from ..events.model import Event
    from ..imagery.mosaic import Imagery
    from ..storage.vector_layers import LayerLike


@runtime_checkable
class MappingLog(Protocol):
    """A `Study`, as far as the estimate needs one."""

    def read_mapping_events(self) -> list[Event]: ...


@dataclass(frozen=True)
class CapacityOptions(JobOptions):
    """Gives MWp with a 90% interval: mapped PV, plus the PV that the map lacks, per square
    kilometre, cell, roof size and region. Give `scores` and `training`, or `buildings` and a
    `review`.

    With a review the estimate covers every roof, and footprints alone are enough. Without one it
    covers only scored roofs in squares as dense as the quadrats, and says so. Inside a Rule-1
    quadrat the mapped PV is taken as complete.
    """

    scores: Annotated[PathLike | None, shared.SCORES] = None
    training: Annotated[PathLike | None, shared.TRAINING] = None
    output: Annotated[PathLike | None, Option("Capacity", "output_directory", required=True)] = None
    """Receives the brief, the report, and layers of cells, squares and regions."""
    _: KW_ONLY
    buildings: Annotated[LayerLike | None, shared.UNSCORED_BUILDINGS] = None
    area: Annotated[LayerLike | None, shared.UNSCORED_AREA] = None
    pv: Annotated[
        LayerLike | None, replace(shared.MAPPED_PV, study_path="study.gpkg|layername=pv")
    ] = None
    quadrats: Annotated[
        LayerLike | None, Option("Quadrats", study_path="study.gpkg|layername=quadrats")
    ] = None
    """Quadrats whose panels are in `pv`. If empty, those of `training`.

    Ten or more declared random ones measure the total, as do any that cover the whole area."""
    candidates: Annotated[LayerLike | None, Option("Segmentation candidates", advanced=True)] = None
    """PV outlines from a segmentation model. They count where no other source does."""
    regions: Annotated[LayerLike | Mapping[str, LayerLike] | None, Option("Regions")] = None
    """Polygons to give totals for. Each feature is one region.

    Give several sets by title. The brief and the register use the first."""
    region_field: Annotated[
        str | Mapping[str, str | None] | None, Option("Name of a region", "field", parent="REGIONS")
    ] = None
    """The field that names the regions, unless it is called name or is the only one."""
    review: Annotated[PathLike | Sequence[PathLike] | None, shared.REVIEW] = None
    """A capacity sample, whose measured roofs give the total.

    Several reviews count as waves of one."""
    place: Annotated[str, Option("Place")] = ""
    """The name of the area, for the brief."""
    author: Annotated[str, Option("Author")] = ""
    """The person or organisation that stands behind the brief."""
    kwh_per_kwp: Annotated[float | None, Option("kWh per kWp", limits=(0, 1e4))] = None
    """The annual specific yield, such as 1500. It gives the energy in GWh."""
    target_date: Annotated[date | str | None, Option("Project to the date", "text")] = None
    """Also give the estimate for this date, as YYYY-MM-DD. Each rating grows from its own date."""
    annual_growth_range: Annotated[Sequence[float] | None, Option("Annual growth", "text")] = None
    """The range of growth for `target_date`: 0.3,0.5 is 30 to 50% a year.

    If empty, the review must measure it, on imagery of two dates."""
    per_building: Annotated[bool, Option("kWp per building")] = False
    """Also write per_building.gpkg, with the expected kWp of every building."""
    register: Annotated[PathLike | None, Option("Register", "file", advanced=True)] = None
    """A CSV or .xlsx table of capacity by region or by installation, or of one total."""
    register_name_field: Annotated[str | None, Option("Its column of names", advanced=True)] = None
    """The header or letter of the column that names the regions, unless only one can."""
    register_value_field: Annotated[
        str | None, Option("Its column of capacities", advanced=True)
    ] = None
    """The header or letter of the column of installed power, unless only one can be."""
    register_unit: Annotated[str | None, Option("Its unit", advanced=True)] = None
    """Wp, kWp, MWp or GWp, unless the header names it. A factor may come first: 1000 kWp, or
    1.2 MWp for AC power with a DC/AC ratio of 1.2."""
    register_filter: Annotated[
        str | Mapping[str, str | Sequence[str]] | None, Option("Its rows to sum", advanced=True)
    ] = None
    """The values to keep by column, where * is all: Source=Solar; Status=Live|Test; Month=*"""
    register_sheet: Annotated[str | None, Option("Its worksheet", advanced=True)] = None
    """The name of the worksheet, if several hold a table."""
    register_mwp: Annotated[
        float | None, Option("or its total, MWp", limits=(0, 1e8), advanced=True)
    ] = None
    """One national or customs total for the whole area, instead of `register`."""
    yield_raster: Annotated[
        Imagery | PathLike | None, Option("Yield raster", "band", name="YIELD", advanced=True)
    ] = None
    """kWh per kWp and year or day, such as the Global Solar Atlas's PVOUT, instead of
    `kwh_per_kwp`."""
    credits: Annotated[str, Option("Data credits", advanced=True)] = ""
    """Additional data credits for the brief."""
    kwp_per_m2: Annotated[
        float | None, Option("kWp per m² of module", limits=(0.05, 0.5), advanced=True)
    ] = None
    """The power density of panels. If empty, the midpoint of `kwp_range`, or else 0.18, adjusted
    for the mountings that reviewers recorded."""
    kwp_range: Annotated[Sequence[float] | None, Option("Its range", "text", advanced=True)] = None
    """The 90% interval of the power density, such as 0.17,0.21."""
    known_kwp: Annotated[
        LayerLike | None, Option("Roofs whose kWp is known", geometry="optional", advanced=True)
    ] = None
    """Roofs with a field kwp. They are matched to traced roofs, to fit the power density."""
    weighting: Annotated[Weighting | str, Option("Weighting", advanced=True)] = Weighting.SCORE
    """How the quadrat calibration weights each roof. The report shows both."""
    trust_gate: Annotated[bool, Option("Trust gate", advanced=True)] = False
    """Calibrate only on quadrats whose rate ratio is 0.5 to 2, as the earthpv scripts do. This
    selects on the outcome."""
    dedup: Annotated[Dedup | str, Option("Avoid double counting", advanced=True)] = Dedup.SUBTRACT
    """How mapped PV is excluded from the modelled part. There is one rule."""
    seed: Annotated[int, replace(shared.SEED, advanced=True)] = 0
    study: MappingLog | None = None
    """The study whose measured mapping durations the plan of further work uses."""


@dataclass(frozen=True)
class CompareWeightingsOptions(JobOptions):
    """Estimates roofs below 400 m² of Rule-1 quadrats that the model never saw, by score and by
    threshold, refitting nothing.

    By the rule that the method's authors declared beforehand, thresholding wins if it is closer in
    a clear majority (two thirds), or if score weighting gives less than half or more than twice
    the truth.
    """

    training: Annotated[PathLike, shared.TRAINING]
    """The directory of the model to test."""
    quadrats: Annotated[LayerLike, Option("Quadrats")]
    """Test quadrats. Those that are not declared complete, or were trained on, are skipped."""
    pv: Annotated[LayerLike, shared.MAPPED_PV]
    buildings: Annotated[LayerLike, shared.BUILDINGS]
    imagery: Annotated[Imagery | PathLike, shared.IMAGERY]
    output: Annotated[PathLike, Option("Test", "output_directory")]
    """Receives summary.json and quadrats.csv."""
