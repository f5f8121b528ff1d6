"""The columns of the sample table, which has one row per sampled roof.

Each class is one stage of the pipeline, and inherits the columns of the stage before. A stage adds
its columns through `add_to`, which accepts exactly those that it declares.
"""

import inspect
from collections.abc import Collection

import numpy as np
import pandas as pd
import shapely

_DTYPES: dict[type, type] = {bool: bool, int: np.int64, float: float}
"""As a dtype, `int` has 32 bits with numpy 1 on Windows, which is too few for a square's key."""


def assign_columns(table: pd.DataFrame, columns: pd.DataFrame) -> pd.DataFrame:
    """Return `table.assign(**columns)` for equal indices, without one insertion per column."""
    old, new = table.columns.tolist(), columns.columns.tolist()
    indices = {name: index for index, name in enumerate(old + new)}
    return pd.concat([table, columns], axis=1).take(list(indices.values()), axis=1)


def is_in(values: pd.Series, candidates: Collection[str]) -> pd.Series:
    """Return `values.isin(candidates)`. On Arrow strings, pandas boxes each candidate slowly."""
    return values.astype(object).isin(candidates)


class Schema:
    """Declares DataFrame columns as annotations. NaN or None is a missing value."""

    @classmethod
    def list_columns(cls) -> list[str]:
        """Return the columns of this stage and of all previous ones."""
        return [name for stage in cls.__mro__[::-1] for name in inspect.get_annotations(stage)]

    @classmethod
    def add_to(cls, table: pd.DataFrame, **columns: object) -> pd.DataFrame:
        """Return `table` with `columns`, cast to the types that this stage declares.

        `columns` must include all that the stage declares, and may replace inherited ones.
        """
        declared = inspect.get_annotations(cls)
        undeclared = columns.keys() - set(cls.list_columns())
        if mismatched := undeclared | (declared.keys() - columns.keys()):
            raise TypeError(f"columns do not match {cls.__name__}: {sorted(mismatched)}")
        added = pd.DataFrame(columns, table.index)
        for name, dtype in zip(columns, added.dtypes, strict=True):
            if (expected := _DTYPES.get(declared.get(name, object), dtype)) != dtype:
                added[name] = added[name].astype(expected)
        return assign_columns(table, added)


class SampleSchema(Schema):
    """The layer `roofs` of review.gpkg, under its stored names, and two columns added on reading.

    Random cells and cross-check queues lack the design columns, and have `osm_match` or `reason`.
    A batch allocation adds columns named with ALTERNATE_BATCH_PREFIX. Only a review with an aerial
    wave has `first_phase_probability` and `aerial_m2`.
    """

    fid: int
    building_id: str  # For a block, its `block_id`.
    unit_type: str  # A `UnitType`.
    geometry: shapely.Geometry
    neighbours: str  # The footprints around the roof, as WKT.
    cell: str
    density_per_km2: float
    roof_area_m2: float
    p_roofclf: float  # The classifier's score; NaN if the wave was drawn without a model.
    flagged: bool
    sppi_agrees: bool
    wave: int  # Numbered from 1 within a review, and from 0 across a combined sample.
    rank: int  # The position in the review, from 1.
    tile: str  # The name of the roof's batch.
    size: float  # The measure of size.
    priority: float  # The permanent random number divided by `size`.
    next_priority: float  # The threshold of priority if the review stops here.
    spread_position: (
        float  # The position on the line of `spread_order`; NaN for a wave without one.
    )
    inclusion_probability: float  # The probability of being in the wave, if all of it is rated.
    first_phase_probability: float  # That of being shown to the aerial model; NaN without one.
    aerial_m2: float  # The panel area that it predicted; NaN without one, or without imagery.
    square_fraction: float  # A block's `size` as a fraction of that of its 1 km square.
    known_pv_m2: float  # The labelled panel area of a control roof (one in a declared quadrat).
    visit: int
    last_verdict: str
    last_pv_m2: float  # The previous visit's panel area, times its subsample weight.
    last_date: str  # Its capture date. Only a combined sample has this column.
    last_pv_sd_m2: float  # Its `pv_sd_m2`, likewise.
    last_judged_m2: float  # Its `judged_m2`, likewise.
    allocation_round: int  # Equal for roofs that were permuted over the batches together.
    review_index: int  # Which review of a combined sample drew the roof.


class ConsensusSchema(SampleSchema):
    """The majority vote over a unit's ratings, audits excepted."""

    verdict: str  # yes, no or unclear; missing if the roof is unrated.
    pv_m2: float  # The median of the measured panel areas.
    pv_sd_m2: float  # Its standard deviation from points and covers; 0 if it is traced.
    judged_m2: float  # The part of `pv_m2` that comes from judged covers.
    marker_fraction: float  # The part of `pv_m2` that `MarkerImputer` imputed; 0 until then.
    rating_count: int
    clear_count: int
    yes_count: int
    reviewer_count: int  # The number of people with a clear verdict.
    next_rating_index: int
    first_response: float  # The first clear verdict, as 1 (yes) or 0 (no).
    second_response: float
    first_reviewer: str
    imagery_date: str  # The capture date of the first clear rating; empty if unknown.
    has_growth: bool  # A rating on imagery of another date differs from the first as new PV would.
    is_tied: bool
    is_bright: bool
    needs_rerating: bool
    is_verdict_only: bool  # The next rating needs no trace, even if it is a yes.


class ScreeningSchema(ConsensusSchema):
    """Quality screening, and second-phase sampling of the negatives."""

    is_suspect: bool  # The first rating comes from a batch or a reviewer that failed a test.
    is_quarantined: bool  # Suspect, and left out until it is re-rated.
    is_unconfirmed: bool  # Selected for re-rating, with clear verdicts from only one person.
    is_checkable: bool  # Unconfirmed, and open to a rating by a second person.
    needs_trace: bool  # A final yes that nobody measured.
    is_included: bool  # Whether the roof is in the rated prefix of its batch, and so in the sample.
    is_gap: bool  # Unrated, and keeps later ratings out of the sample.
    gap_fraction: float  # The prefixes of its wave that end at a gap, per included unit.
    subsample_weight: float
    """The second-phase weight, by which the roof's panel area is multiplied."""


class ProbabilitySchema(ScreeningSchema):
    """The latent class model of wrong verdicts."""

    pv_probability: float  # The probability of PV given the votes; NaN without a clear verdict.
    probability_sd: float  # Its error from the estimated error rates, which all units share.


class AuditSchema(ProbabilitySchema):
    """The audit's sampling design and measurements."""

    audit_size: float  # The measure of size; 0 for a unit outside the audit's sampling frame.
    audit_priority: float  # The permanent random number divided by `audit_size`.
    is_auditable: bool  # False if the only auditors are people who measured the unit.
    is_audited_on_map: bool  # The auditor saw the earlier outlines, and so was not blind.
    audit_response: float  # The verdict of an independent audit, as 1 (yes) or 0 (no).
    audit_m2: float  # Its panel area: 0 for a no, and NaN for an untraced yes.


class BaselineSchema(AuditSchema):
    """The panel area at the baseline date. This is the table of a `CombinedSample`."""

    baseline_m2: float  # Includes the subsample weight; NaN is item nonresponse.
    baseline_date: str  # The capture date of `baseline_m2`; empty if unknown.
    is_ignorable: bool  # `baseline_m2` is missing for a reason that cannot depend on its value.


class AuxiliarySchema(Schema):
    """Auxiliary variables for each roof that is still in the sampling frame.

    They describe the map before the draw. The last five describe the current map, which may depend
    on the sample: they distribute the total, and never enter its regression.
    """

    unit: int  # The index of the estimation unit.
    row: int  # The footprint's row in its cell.
    footprint: np.uint64  # The footprint's hash.
    group: int  # The regression group, which has its own slope.
    predicted_m2: float  # The auxiliary variable x; 0 on a mapped roof.
    mapped_area_m2: float
    is_mapped: bool
    is_enumerated: bool  # Whether it is in a quadrat or solar park, whose PV is not estimated.
    in_site: bool  # Whether the roof is in a solar park.
    in_later_site: bool  # Whether it is in a solar park that was mapped after the draw.
    current_predicted_m2: float  # 0 if the roof is mapped or enumerated.
    current_mapped_m2: float
    is_currently_mapped: bool  # Mapped, and neither in a quadrat nor in a solar park.
    roof_variance: float  # The roof's term in the model variance of its estimation unit.


class WeightSchema(BaselineSchema, AuxiliarySchema):
    """The design weights."""

    weight: float
    square: int  # The key of the roof's 1 km square.
    skipped_fraction: float  # The fraction of the predicted PV that was skipped before this roof.


class AerialSchema(Schema):
    """What the regression on `aerial_m2` needs. Only a sample with an aerial wave has these."""

    aerial_mean_m2: float  # The mean `aerial_m2` of such a roof; NaN if its prediction is not used.
    wave_fraction: float  # The weight of the roof's wave in the average of the waves.
    own_weight_fraction: float  # The part of `weight` that comes from that wave's estimate.
    expansion_factor: float  # The roof's weight in a later wave's estimate; 1 in a finished wave.


class ImputationSchema(WeightSchema):
    """The study variable. This is the input of the GREG estimator."""

    observed_m2: float  # The measured or imputed panel area; 0 unless the verdict is yes.
    prior_m2: float  # The expected panel area if the roof has PV, from the PV cover alone.
    array_m2: float  # `prior_m2`, updated with the sample's traces.
    imputation_sd: float  # The relative error shared by all imputed areas; 0 if not imputed.
    tracing_sd: float  # The relative error shared by all areas, which `AuditFactor.apply` sets.
    unaudited_fraction: float  # See `AuditFactor`.


class GrowthSchema(ImputationSchema):
    """The paired measurements. This is the input of the growth estimator."""

    current_m2: float
    added_m2: float
    response_weight: float  # `weight`, adjusted for missing baselines; 0 for a nonrespondent.
    is_measured: bool  # A positive with a baseline area.
