"""The blind audit: a priority sample of the measured positives, and the factor that it gives.

With weight w, measured area z and audit inclusion probability q ∝ w·z, the ratio estimator is

    f = Σ (w·z_audit / q) / Σ (w·z / q)        V = Σ (1 − q)·(w·(z_audit − f·z) / q)² / (Σ w·z / q)²

A unit's priority depends on its id, design weight and area alone. The list is therefore the same in
every copy of a review, a later positive only displaces its last entry, and any prefix is a sample.
The auditor is assumed to be right. One who corrects a map sees the earlier outlines, so the
allowance for shared error remains.
"""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import pandas as pd

from ..core.arrays import IndexArray, safe_divide
from ..core.intervals import Z90, Interval, Quantity
from .area_estimates import get_estimate_errors
from .rating import AUDIT_INDEX, ERROR_FIELDS, PANEL_LAYER
from .sampling_design import draw_permanent_random_numbers
from .schema import AuditSchema

AUDIT_SIZE = 30
SHARED_TRACING_SD = 0.03
"""The relative error that all unaudited traces share. Against the reviewed panels of Wartenberg
(the RID data set), five tracers were 1.6% low on average and a first pass 4.4% low."""
_MIN_FULL_AUDIT = 10
"""A smaller audit applies only a proportional part of its correction."""
_PRIOR_UNIT_SD, _PRIOR_UNITS = 0.25, 2
"""The prior standard deviation of one unit's z_audit / z, and its weight in audited units."""
_MIN_FACTOR = 0.01
_AUDIT_SEED = 2**31 + 1
_COLUMNS = [
    *("building_id", "weight", "subsample_weight", "pv_probability", "pv_m2"),
    *inspect.get_annotations(AuditSchema),
]


class AuditSummary(TypedDict):
    factor: Quantity
    """Audited over traced area. Without an audit it is 1, with the shared tracing allowance."""
    count: int
    pending: int


class IgnoredAudits(TypedDict):
    own: int
    """The number of audits by a person who measured that unit."""
    mapped: int
    """The number of further audits that say mapped, but are no check of the first outlines."""
    other_date: int
    """The number of further audits on imagery of another date than the unit's first rating."""


def count_ignored_audits(ratings: pd.DataFrame) -> IgnoredAudits:
    """Count the ignored audits on units that have no valid one; `ratings` have responses."""
    independent = select_independent_audits(ratings)
    audited = set(ratings.building_id[ratings.look == AUDIT_INDEX])
    by_others_count = _select_audits_by_others(ratings).building_id.nunique()
    comparable = set(independent.building_id[~independent.is_other_date])
    independent_count = independent.building_id.nunique()
    return {
        "own": len(audited) - by_others_count,
        "mapped": by_others_count - independent_count,
        "other_date": independent_count - len(comparable),
    }


def select_independent_audits(ratings: pd.DataFrame) -> pd.DataFrame:
    """Return the audits that check another person's measurement; `ratings` have responses.

    A mapped audit checks only a mapped unit: elsewhere nobody has completed the map. From a panel
    layer, it also takes one edit among that auditor's units, or the layer is the earlier snapshot.
    """
    audits = _select_audits_by_others(ratings)
    if not (is_mapped := _is_mapped(audits)).any():
        return audits
    earlier = ratings[_is_mapped(ratings) & (ratings.look != AUDIT_INDEX)]
    is_check = is_mapped & audits.building_id.isin(earlier.building_id)
    is_from_layer = is_check & (audits.marked_at == "")
    is_edited = ~(audits.building_id + audits.panels).isin(earlier.building_id + earlier.panels)
    has_edits = audits.person.isin(audits.person[is_from_layer & is_edited])
    return audits[~is_mapped | (is_check & (has_edits | ~is_from_layer))]


def _is_mapped(ratings: pd.DataFrame) -> pd.Series:
    return pd.Series(ratings.get("measured_from", "") == PANEL_LAYER, ratings.index)


def _select_audits_by_others(ratings: pd.DataFrame) -> pd.DataFrame:
    audits = ratings[ratings.look == AUDIT_INDEX]
    traces = _select_traces(ratings)
    measured = set(zip(traces.building_id.tolist(), traces.person.tolist(), strict=True))
    keys = zip(audits.building_id, audits.person, strict=True)
    return audits[np.array([key not in measured for key in keys], bool)]


def _select_traces(ratings: pd.DataFrame) -> pd.DataFrame:
    is_trace = (ratings.look != AUDIT_INDEX) & ratings.pv_m2.notna()
    return ratings.loc[is_trace, ["building_id", "person"]]


def add_audit(units: pd.DataFrame, ratings: pd.DataFrame, hashes: IndexArray) -> pd.DataFrame:
    """Add the `AuditSchema` columns to `units` with id `hashes`; `ratings` have responses."""
    response = audit_m2 = pd.Series(np.nan, units.index)
    is_nonresponse = is_auditors_own = is_on_map = pd.Series(False, units.index)
    if (ratings.look == AUDIT_INDEX).any() and len(audits := select_independent_audits(ratings)):
        # A unit gains panels over time, so an audit on imagery of another date is nonresponse.
        is_comparable = ~audits.is_other_date
        audits = audits.assign(
            response=audits.response.where(is_comparable),
            pv_m2=audits.pv_m2.mask(audits.response == 0, 0).where(is_comparable),
        )
        response = units.building_id.map(audits.groupby("building_id").response.max())
        audit_m2 = units.building_id.map(audits.groupby("building_id").pv_m2.median())
        is_nonresponse = units.building_id.isin(audits.building_id) & response.isna()
        is_on_map = units.building_id.isin(audits.building_id[_is_mapped(audits)])
        traces = _select_traces(ratings).drop_duplicates()
        counts = traces.building_id[traces.person.isin(audits.person)].value_counts()
        is_auditors_own = units.building_id.isin(counts.index[counts == audits.person.nunique()])

    # Each wave estimates the whole total, and waves are averaged roughly by their sample sizes.
    wave_size = units.groupby(["unit_type", "wave"]).wave.transform("size")
    wave_fraction = wave_size / units.groupby("unit_type").wave.transform("size")
    # A yes whose points all missed the panels has no area, but leaving it out would bias f low.
    area_m2 = units.pv_m2 + get_estimate_errors(units)[0]
    size = wave_fraction / units.inclusion_probability * units.subsample_weight * area_m2
    # Control roofs have large weights, but their labels and not their traces enter the total.
    is_eligible = (units.verdict == "yes") & units.is_included & units.known_pv_m2.isna()
    size = size.where(is_eligible & ~is_nonresponse).fillna(0).to_numpy(float)
    random_numbers = draw_permanent_random_numbers(hashes, _AUDIT_SEED)
    return AuditSchema.add_to(
        units,
        audit_size=size,
        audit_priority=safe_divide(random_numbers, size, np.inf),
        is_auditable=~is_auditors_own,
        is_audited_on_map=is_on_map,
        audit_response=response,
        audit_m2=audit_m2,
    )


def _sort_audit_frame(units: pd.DataFrame) -> pd.DataFrame:
    """Return the distinct `units` that an independent auditor can measure, by priority."""
    frame = units[(units.audit_size > 0) & units.is_auditable]
    return frame.sort_values("audit_priority").drop_duplicates("building_id")


def select_due_units(units: pd.DataFrame) -> pd.DataFrame:
    """Return the `units` that the auditor has yet to measure, in the order of the audit."""
    listed = _sort_audit_frame(units)[:AUDIT_SIZE]
    return listed[listed.audit_m2.isna()]


def predict_relative_variance(audit_count: int) -> float:
    """Return the variance of the factor after `audit_count` audits that find no shared error."""
    if not audit_count:
        return SHARED_TRACING_SD**2
    unit_variance = _PRIOR_UNITS * _PRIOR_UNIT_SD**2 / (audit_count - 1 + _PRIOR_UNITS)
    return _blend_factor(1, unit_variance / audit_count, audit_count, 1)[1]


def _blend_factor(
    ratio: float, variance: float, count: int, blind_fraction: float
) -> tuple[float, float]:
    """Return the factor and its variance, from the `ratio` that `count` audits estimate.

    The allowance for shared error remains as far as the audit is small, incomplete or not blind.
    """
    weight = min(count / _MIN_FULL_AUDIT, 1)
    unapplied = (1 - weight) * (ratio - 1)
    allowance = (1 - weight * blind_fraction) * SHARED_TRACING_SD
    return 1 + weight * (ratio - 1), weight**2 * variance + unapplied**2 + allowance**2


@dataclass(frozen=True)
class AuditFactor:
    """The factor that corrects every traced area for the errors that reviewers share."""

    factor: float = 1
    variance: float = SHARED_TRACING_SD**2
    count: int = 0
    """The number of independent audits that the factor rests on."""
    pending_count: int = 0
    skipped_count: int = 0
    """The number of blanks before the last audit, which are imputed."""
    unaudited_fraction: float = 1
    """The fraction of the covers' shared error that remains: 0 after a full, blind audit."""

    @classmethod
    def from_units(cls, *tables: pd.DataFrame) -> AuditFactor:
        """Estimate the factor from `tables` of roofs or blocks, with `AuditSchema` and `weight`."""
        parts = [
            table.loc[(table.weight > 0) & (table.verdict == "yes"), _COLUMNS] for table in tables
        ]
        units = pd.concat([part for part in parts if len(part)] or parts[:1], ignore_index=True)
        pending_count = len(select_due_units(units))
        expansion = units.weight * units.subsample_weight
        units = units.assign(
            traced_m2=expansion * units.pv_probability * units.pv_m2,
            audited_m2=expansion * units.audit_m2,
        )
        frame = _sort_audit_frame(units)
        audited = _select_audit_sample(frame)
        if not audited.traced_m2.any():
            return cls(pending_count=pending_count)
        count = len(audited)
        threshold = frame.audit_priority.iloc[count] if count < len(frame) else np.inf
        ratio, variance = _estimate_ratio(audited, threshold)
        blind_fraction = (frame.audit_m2.notna() & ~frame.is_audited_on_map)[:count].mean()
        factor, variance = _blend_factor(ratio, variance, count, blind_fraction)
        # The auditor's own traces keep the factor 1, and the allowance.
        own = units.traced_m2[~units.is_auditable].sum() / units.traced_m2.sum()
        factor = own + (1 - own) * factor
        variance = (1 - own) ** 2 * variance + (own * SHARED_TRACING_SD) ** 2
        factor = max(float(factor), _MIN_FACTOR)
        skipped_count = int(audited.audit_response.isna().sum())
        unaudited = 1 - (1 - own) * min(count / _MIN_FULL_AUDIT, 1) * blind_fraction
        counts = count - skipped_count, pending_count, skipped_count
        return cls(factor, float(variance), *counts, float(unaudited))

    @property
    def interval(self) -> Interval:
        margin = Z90 * float(np.sqrt(self.variance))
        return Interval.from_margins(self.factor, margin, margin)

    def apply(self, sample: pd.DataFrame) -> pd.DataFrame:
        """Return `sample` with its panel areas multiplied by the factor, and with its errors."""
        names = sample.columns.intersection(["pv_m2", "observed_m2", "array_m2", *ERROR_FIELDS])
        return sample.assign(
            **{name: self.factor * sample[name] for name in names},
            tracing_sd=np.sqrt(self.variance) / self.factor,
            unaudited_fraction=self.unaudited_fraction,
        )

    def to_summary(self) -> AuditSummary:
        return {
            "factor": self.interval.to_dict(),
            "count": self.count,
            "pending": self.pending_count,
        }


def _select_audit_sample(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the audited rows of the sorted `frame`, and the rows that the auditor skipped.

    Skipping may depend on the outcome, so the audited rows alone are no sample. An auditor had a
    list of AUDIT_SIZE units; further blanks are later positives, and displaced audits replace them.
    """
    is_audited = frame.audit_response.notna()
    max_count = max(AUDIT_SIZE, int(is_audited.cummin().sum()))
    is_gap = ~is_audited & is_audited[::-1].cummax()[::-1]
    is_skipped = is_gap & (is_gap.cumsum() <= AUDIT_SIZE - is_audited.sum())
    return frame[is_audited | is_skipped][:max_count]


def _estimate_ratio(audited: pd.DataFrame, threshold: float) -> tuple[float, float]:
    """Return f and V from the `audited` units, which were drawn up to the priority `threshold`."""
    probability = np.minimum(audited.audit_size.to_numpy() * threshold, 1)
    traced_m2 = audited.traced_m2.to_numpy() / probability
    audited_m2 = audited.audited_m2.to_numpy() / probability
    # Dropping a blank or an untraced yes would overweight the noes, so both are imputed as yeses.
    is_traced = audited_m2 > 0
    traced_ratio = safe_divide(audited_m2[is_traced].sum(), traced_m2[is_traced].sum(), 1)
    unapplied = max(1 - is_traced.sum() / _MIN_FULL_AUDIT, 0) * (traced_ratio - 1)
    is_imputed = np.isnan(audited_m2)
    audited_m2 = np.where(is_imputed, (traced_ratio - unapplied) * traced_m2, audited_m2)
    ratio = audited_m2.sum() / traced_m2.sum()
    count = len(audited)
    observed = count * (audited_m2 - ratio * traced_m2) ** 2
    prior = _PRIOR_UNITS * (_PRIOR_UNIT_SD * traced_m2) ** 2
    variance = (1 - probability) @ (observed + prior) / (count - 1 + _PRIOR_UNITS)
    skipped_m2 = traced_m2[audited.audit_response.isna().to_numpy()].sum()
    variance += (unapplied * traced_m2[is_imputed].sum()) ** 2 + (_PRIOR_UNIT_SD * skipped_m2) ** 2
    return float(ratio), float(variance / traced_m2.sum() ** 2)
