"""The schema of what `capacity` returns and stores as `summary.json`."""

from collections.abc import Mapping
from typing import Any, Literal, TypedDict

from ..core.intervals import Quantity
from ..survey.audit import AuditSummary
from ..survey.growth_estimator import GrowthSummary
from .power_density import PowerSummary


class Totals(TypedDict, total=False):
    """The estimates for the whole area or a region. What was not measured is absent."""

    best_mwp: Quantity
    rooftop_mwp: Quantity
    ground_mwp: Quantity
    total_pv_area_m2: Quantity
    """All panel area in `best_mwp`."""
    pv_area_m2: Quantity
    """The part on and beside buildings."""
    off_footprint_m2: Quantity
    """The rest, mapped or not. It is absent until blocks measure it."""
    off_footprint_mwp: Quantity
    annual_gwh: Quantity
    roof_used_share: Quantity
    roof_area_m2: float
    measured_share: float


class RegionGrowth(TypedDict):
    added_mwp: Quantity
    percent: Quantity | None


class ProjectedTotals(TypedDict):
    best_mwp: Quantity
    pv_area_m2: Quantity
    total_pv_area_m2: Quantity


class ProjectedSummary(ProjectedTotals):
    date: str
    annual_growth: Quantity
    """The annual rate and its range, as fractions."""
    growth_source: Literal["stated", "measured"]
    undated_share: float
    """The fraction of the panel area that has no capture date."""


class RegionSummary(Totals, total=False):
    name: str
    effective_date: str | None
    projected: ProjectedTotals
    growth: RegionGrowth
    share_in_area: float
    buildings: int
    priced: int
    no_imagery: int
    out_of_domain: int
    in_quadrats: int
    near_known_pv: int


class RegionSetSummary(TypedDict):
    title: str
    file: str
    regions: list[RegionSummary]
    outside_mwp: float
    """The part of the total estimate that lies in none of the regions."""
    overlap_mwp: float
    """What overlapping regions count more than once."""


class RegisterRegion(TypedDict):
    name: str
    estimate_mwp: float
    register_mwp: float
    gap_mwp: Quantity
    ratio: Quantity | None


class RegisterComparison(TypedDict):
    """A register against all comparable regions, or its one total against the total estimate."""

    is_total: bool
    label: str
    register_mwp: float
    ratio: float | None
    ratio_low: float | None
    ratio_high: float | None
    gap_mwp: Quantity | None
    rank_correlation: float | None
    regions: list[RegisterRegion]
    unmatched: list[str]
    reach_beyond: list[str]
    not_measured: list[str]


class _DatedTotals(Totals, total=False):
    effective_date: str | None
    """The mean capture date, weighted by panel area."""


class ReviewedSummary(_DatedTotals):
    verdicts: int
    """The clear verdicts on roofs, and on the blocks of a block sample."""
    roofs: int
    uses_aerial_model: bool
    reviewed_share: float
    imagery_dates: list[str] | None
    untraced: int
    unconfirmed: int
    elsewhere: int
    out_of_turn: int
    unclear_share: float
    map_factor: float
    audit: AuditSummary
    mwp_if_unclear_are_no: float
    mwp_if_unclear_are_yes: float


OffFootprintStatus = Literal["measured", "pending", "outdated", "not drawn"]


class BlockSampleSummary(TypedDict):
    source: str
    """A value of `BlockSource`."""
    count: int
    """The number of blocks with a clear verdict."""
    with_pv: int
    land_km2: float
    is_census: bool
    weight: float
    """The sample's weight in the mean of all samples."""
    unconfirmed: int
    untraced: int
    unclear_share: float


class BlocksSummary(TypedDict):
    drawn: int
    """The number of blocks in the reviews."""
    rated: int
    samples: list[BlockSampleSummary]
    not_counted: dict[str, str]
    """Why a source gives no estimate yet, by its name."""


class DominantUnit(TypedDict):
    review: str
    number: int
    unit_type: str
    pv_m2: float
    weight: float
    fraction: float
    """The fraction of the total panel area that is extrapolated from this unit."""


class MappedPvIssue(TypedDict):
    issue: str
    """The name of a `PvIssue`, in lower case."""
    count: int
    mwp_at_stake: float
    largest_at: list[float]
    """The longitude and latitude of the installation with most at stake."""


class EnergyBasis(TypedDict):
    kwh_per_kwp: float
    """Weighted by capacity."""
    from_raster: bool


class DomainSummary(TypedDict):
    """Densities are in buildings per km²."""

    low: float
    high: float
    cells: int
    cells_in_domain: int
    quadrats: int
    random_quadrats: int
    siting_factor: float
    """How many times too high purposive siting may make the estimate; 1 if all are random."""
    quadrat_densities: list[float]
    band_split: float
    median_distance_km: float
    max_distance_km: int


class SizeBinSummary(TypedDict):
    roof_area_m2: str
    priced_roofs: int
    expected_pv_roofs: float
    mapped_mwp: Quantity
    modelled_mwp: Quantity | None


class VariantSummary(TypedDict):
    """The quadrat estimate under other settings."""

    weighting: str
    trust_gate: bool
    best_mwp: float | None


class SourceShare(TypedDict):
    source: str
    """A value of `ErrorSource`."""
    share: float
    margin_alone: float


class PlanStep(TypedDict):
    task: str
    """A value of `Task`."""
    count: int
    hours: float


class Plan(TypedDict):
    steps: list[PlanStep]
    hours: float
    margin: float
    area_margin: float


class DurationSummary(TypedDict):
    seconds: float
    timed: int
    """The number of timed tasks behind `seconds`. With 0 it is a default."""


class NextSteps(TypedDict):
    """A *margin* is the half-width of the 90% interval, as a fraction of the estimate."""

    margin: float
    area_margin: float
    floor: float
    """The margin that would be left if the panel area were known exactly."""
    complete: bool
    """Whether all roofs are estimated.
    If not, a review comes first, and its forecast is for the whole area."""
    census: bool
    """Whether every roof and all land is measured, so that no further unit can be drawn."""
    pending_blocks: int
    """The blocks for PV off the footprints that are unrated or not drawn. They come first."""
    pending_audits: int
    power_dominates: bool
    sources: list[SourceShare]
    options: list[Plan]
    """Each open task alone, for OPTION_HOURS and for PLAN_HOURS, or until it is done."""
    first_hours: Plan
    """The best use of OPTION_HOURS."""
    plan: Plan
    """The best use of PLAN_HOURS."""
    pace: dict[str, DurationSummary]
    """The durations of a `no`, a traced `yes`, and a quadrat's `block`."""


class CapacitySummary(_DatedTotals, total=False):
    """The keys are described in the manual, under File formats."""

    place: str
    author: str
    basis: str
    complete: bool
    """Whether the figure is the area's total: `covers_roofs`, and measured off the footprints."""
    covers_roofs: bool
    off_footprint_status: OffFootprintStatus
    blocks: BlocksSummary
    simulated: bool
    area_given: bool
    components: dict[str, Quantity]
    not_measured: dict[str, str]
    mapped_pv_issues: list[MappedPvIssue]
    dominant_unit: DominantUnit
    buildings: dict[str, int]
    reviewed: ReviewedSummary
    quadrats_only: Totals
    regions: list[RegionSummary]
    region_sets: list[RegionSetSummary]
    register: RegisterComparison | None
    energy: EnergyBasis
    growth: GrowthSummary
    projected: ProjectedSummary
    power: PowerSummary
    next_steps: NextSteps
    credits: list[str]
    review_not_counted: str
    imagery_helps: bool | None
    best_pricing: str
    sppi_floor_mwp: Quantity
    model_fingerprint: str
    imagery_dates: list[str] | None
    """The first and last capture date of the imagery in which people saw the panels."""
    composite_dates: list[str] | None
    created: str
    software: str
    inputs: dict[str, object]
    # The tables of the technical report.
    settings: dict[str, Any]
    review: Mapping[str, Any]
    domain: DomainSummary
    size_bins: list[SizeBinSummary]
    variants: list[VariantSummary]
    calibration: dict[str, dict[str, list[float]]]
    parcel_label_composition: dict[str, float]
