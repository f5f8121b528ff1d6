"""The quadrats' total, allocated to the estimation units of their domain."""

from dataclasses import replace

import numpy as np
import pandas as pd
import shapely

from ..core.arrays import BoolArray, safe_divide
from ..core.intervals import Interval
from ..geometry.km_grid import SQUARE_KEYS_PER_CELL
from ..survey import greg_estimator
from ..survey.frame_coverage import get_square_keys
from .domain_estimate import DomainEstimate
from .quadrat_estimator import QuadratCalibration, QuadratEstimate
from .small_area_model import compute_pseudo_counts
from .units import BIN_COUNT, GROUP_COUNT, Aggregates

MAP_SHRINKAGE = 0.15
"""This fraction of the quadrats' total is allocated regardless of how well each cell is mapped: a
cell whose map exceeds the model may simply have more PV."""


def allocate_quadrat_total(
    total: QuadratEstimate, aggregates: Aggregates, unit_mask: BoolArray
) -> DomainEstimate:
    """Allocate the part of `total` that lies in `unit_mask` to its units."""
    units = aggregates.units
    rows = units.square_rows
    cell = np.searchsorted(aggregates.cell_keys, units.square // SQUARE_KEYS_PER_CELL)
    membership = units.build_membership(rows, cell[rows], len(aggregates.cell_keys))
    by_cell = membership @ units.predicted_m2[:, :BIN_COUNT]
    cell_rates = safe_divide(total.by_cell_m2, by_cell, 0)
    pooled_rates = safe_divide((cell_rates * by_cell).sum(axis=0), by_cell.sum(axis=0), 0)
    rates = (1 - MAP_SHRINKAGE) * cell_rates[cell] + MAP_SHRINKAGE * pooled_rates
    is_small = np.arange(BIN_COUNT) < BIN_COUNT - 1
    top_up = is_small * safe_divide(total.top_up_m2.estimate, by_cell[:, is_small].sum(), 0)
    slopes = np.zeros((len(units), GROUP_COUNT))
    slopes[unit_mask, :BIN_COUNT] = (rates + top_up + 1e-12)[unit_mask]
    by_bootstrap = total.unmapped_m2.recentre(units.sum_total(slopes * units.predicted_m2))
    observations = observe_quadrats(total.calibration, has_own_intercept=False)
    domain = DomainEstimate.fit(by_bootstrap, units, slopes, observations)
    # A bootstrap cannot detect how unmapped districts, or one small town, differ from the quadrats.
    by_model = Interval.from_gamma(by_bootstrap.estimate, domain.model_variance)
    low = min(by_bootstrap.low, by_model.low)
    high = max(by_bootstrap.high, by_model.high)
    fraction = safe_divide(float(by_bootstrap.estimate), float(total.unmapped_m2.estimate), 1)
    known_m2 = float(aggregates.size_sums.known_m2.sum()) * fraction
    total_m2 = Interval(by_bootstrap.estimate, low, high)
    return replace(domain, total_m2=total.calibration.allow_for_siting(total_m2, known_m2))


def observe_quadrats(calibration: QuadratCalibration, has_own_intercept: bool) -> pd.DataFrame:
    """Return each quadrat's PV and its leave-one-out prediction, as `ObservationSchema`."""
    sample = calibration.sample
    folds = sample.folds
    roofs = sample.roofs[sample.roofs.quadrat.isin(folds.index)].dropna()
    area = roofs.roof_area_m2.to_numpy()
    quadrat = folds.index.get_indexer(roofs.quadrat)
    rate = calibration.score_ratios.get_roof_rates(area, folds.density_per_km2.to_numpy()[quadrat])
    expected = roofs.p_roofclf.to_numpy() * area * rate
    scale = folds.priced_by_score_m2 / np.bincount(quadrat, expected, len(folds))
    expected *= np.nan_to_num(scale.to_numpy(), posinf=0)[quadrat]
    variance = greg_estimator.compute_model_variance(expected, area * sample.cover(area))
    counts = compute_pseudo_counts(quadrat, roofs.pv_area_true_m2.to_numpy(), expected, variance)
    centres = shapely.centroid(sample.boundaries[folds.index[counts.square]].to_numpy())
    lon, lat = shapely.get_coordinates(centres).T
    square = get_square_keys(shapely.bounds(centres))
    return counts.assign(square=square, lon=lon, lat=lat, has_own_intercept=has_own_intercept)
