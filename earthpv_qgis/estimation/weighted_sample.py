"""Eligibility and final weights of a combined sample, given the current footprints."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..core.arrays import BoolArray, FloatArray, safe_divide
from ..events.migrations import fill_missing_frames, infer_missing_frames
from ..geometry.km_grid import SQUARE_KEYS_PER_CELL
from ..survey.audit import AuditFactor
from ..survey.combined_sample import CombinedSample
from ..survey.frame_coverage import (
    MAX_SKIPPED_FRACTION,
    MAX_UNCLEAR_FRACTION,
    MIN_SAMPLE_SIZE,
    accumulate_skipped_fraction,
    compute_frame_fraction,
    find_covered_squares,
)
from ..survey.greg_estimator import impute_panel_areas
from ..survey.sampling_design import average_waves
from ..survey.sampling_frame import SamplingFrame
from ..survey.schema import AerialSchema, AuxiliarySchema, WeightSchema
from .aerial_auxiliary import link_first_phases
from .units import Aggregates, Units


@dataclass(frozen=True)
class WeightedSample:
    sample: pd.DataFrame
    """The roofs from which the total is estimated, as a table of `ImputationSchema`."""
    growth_sample: pd.DataFrame
    """`sample` plus the roofs in quadrats, whose labels give the total but not the growth."""
    is_covered: BoolArray
    """Which estimation units the sample covers."""
    frame_fractions: FloatArray
    """The fraction of the current roofs that were in the sampling frame, by wave and square."""
    clear_count: int
    """The number of included roofs with a clear verdict, control roofs included."""
    unmatched_count: int
    """The number of rated roofs that match no current footprint in the area."""
    skipped_fraction: float
    """The fraction of the predicted PV on skipped roofs that no later roof represents."""
    deferred_count: int
    """The number of rated roofs left out because too much was skipped before them."""
    unclear_fraction: float
    audit: AuditFactor
    """The factor by which the areas of `sample` are multiplied. `growth_sample` is as traced."""
    first_phases: pd.DataFrame | None
    """The result of `link_first_phases`; None without an aerial wave."""

    @classmethod
    def from_combined_sample(
        cls, combined: CombinedSample, aggregates: Aggregates, sampling_frame: SamplingFrame
    ) -> WeightedSample:
        units = aggregates.units
        keys = units.square_keys
        current_frame = pd.DataFrame({"roof_area_m2": units.roof_m2, "roofs": units.buildings})
        current_frame = current_frame.iloc[units.square_rows].set_index(keys)
        matched = aggregates.sample_units.set_index("roof")
        matched = matched[np.isin(matched.unit, units.square_rows)]
        squares = _summarize_scored_squares(current_frame, units, sampling_frame)
        wave_frames = infer_missing_frames(combined.sampling_frames, combined.roofs, squares)
        coverage = np.array([find_covered_squares(frame, current_frame) for frame in wave_frames])
        is_matched = combined.roofs.index.isin(matched.index)
        square = np.zeros(len(combined.roofs), int)
        square[matched.index] = units.square_index[matched.unit]

        predicted_m2 = matched.predicted_m2.reindex(combined.roofs.index, fill_value=0)
        total_m2 = units.sum_total(aggregates.at_draw.predicted_m2)
        pv_fraction = safe_divide(predicted_m2.to_numpy(float), total_m2, 0)
        skipped = accumulate_skipped_fraction(combined.roofs, pv_fraction)
        is_included = combined.roofs.is_included & (skipped <= MAX_SKIPPED_FRACTION)
        roofs = combined.roofs.assign(is_included=is_included)
        deferred_count = int(combined.roofs.is_included.sum() - roofs.is_included.sum())

        frame_m2 = np.array([wave_frame.roof_area_m2.sum() for wave_frame in wave_frames])
        is_in_frame = coverage[:, square] & is_matched
        average = average_waves(roofs, is_in_frame, frame_m2, combined.roof_wave_follows)
        roofs = WeightSchema.add_to(
            roofs, weight=average.weight, square=keys[square], skipped_fraction=skipped
        )
        first_phases = None
        if (links := aggregates.aerial_units) is not None:
            first_phases = link_first_phases(combined.aerial_roofs, links, roofs, units, coverage)
            key = ["wave", "building_id"]
            means = roofs[key].merge(first_phases[[*key, "aerial_mean_m2"]], "left", key)
            roofs = AerialSchema.add_to(
                roofs,
                aerial_mean_m2=means.aerial_mean_m2.to_numpy(),
                wave_fraction=average.wave_fraction,
                own_weight_fraction=average.own_weight_fraction,
                expansion_factor=average.expansion_factor,
            )
        roofs = AuxiliarySchema.add_to(roofs[is_matched], **matched.loc[roofs.index[is_matched]])
        roofs = roofs[roofs.weight > 0]
        eligible = roofs[~roofs.is_enumerated]
        clear = eligible[eligible.verdict != "unclear"]
        is_covered = np.bincount(clear.wave, minlength=len(coverage)) @ coverage >= MIN_SAMPLE_SIZE
        if len(eligible) >= units.sum_total(units.buildings - aggregates.at_draw.in_quadrats):
            is_covered = coverage.any(axis=0)
        unclear_fraction = 1 - float(safe_divide(len(clear), len(eligible), 1))
        is_covered &= unclear_fraction <= MAX_UNCLEAR_FRACTION
        roofs = roofs[is_covered[square[roofs.index]]]
        sample = roofs[~roofs.is_enumerated]
        frames = fill_missing_frames(combined.sampling_frames, current_frame)
        cover = sampling_frame.auxiliary.cover
        audit = AuditFactor.from_units(sample, combined.blocks)
        return cls(
            sample=audit.apply(impute_panel_areas(sample, cover)),
            growth_sample=impute_panel_areas(roofs[~roofs.in_site], cover),
            is_covered=is_covered[units.square_index] & (len(sample) > 0),
            frame_fractions=np.array([compute_frame_fraction(f, current_frame) for f in frames]),
            clear_count=int((roofs.verdict != "unclear").sum()),
            unmatched_count=int((combined.roofs.verdict.notna() & ~is_matched).sum()),
            skipped_fraction=float(np.max(sample.skipped_fraction.to_numpy(), initial=0)),
            deferred_count=deferred_count,
            unclear_fraction=unclear_fraction,
            audit=audit,
            first_phases=first_phases,
        )


def _summarize_scored_squares(
    current_frame: pd.DataFrame, units: Units, sampling_frame: SamplingFrame
) -> pd.DataFrame:
    """Return `current_frame` without unscored roofs, and with `in_quadrats` and `cell_density`."""
    rows = units.square_rows
    density = {key: record.density for key, record in sampling_frame.scores.cells.items()}
    if sampling_frame.training_result:
        current_frame = current_frame.assign(
            roof_area_m2=units.scored_roof_m2[rows],
            roofs=current_frame.roofs - units.no_imagery[rows],
        )
    return current_frame.assign(
        in_quadrats=units.in_quadrats[rows],
        cell_density=(current_frame.index // SQUARE_KEYS_PER_CELL).map(density).to_numpy(float),
    )
