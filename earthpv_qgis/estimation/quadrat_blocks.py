"""Quadrats as a block sample: those that were drawn at random, or all of them in a census."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import shapely

from ..classifier.score_store import ScoreStore
from ..core.arrays import BoolArray, FloatArray
from ..geometry.footprints import is_inside_area
from ..labels.quadrats import (
    CENSUS_COVERAGE,
    MIN_RANDOM_QUADRATS,
    Quadrat,
    covers_area,
    parse_draw_number,
)
from ..survey.sampling_frame import SamplingFrame, count_roofs_in

_MIN_FRAME_COVERAGE = 0.75
"""The quadrats are a sample of this area if they may represent this fraction of its buildings."""
_COVERAGE_Z = 3.0


def is_census(frame: SamplingFrame) -> bool:
    """Return whether the declared quadrats cover the area, or without one its footprints."""
    if frame.quadrats.is_empty:
        return False
    if frame.scores.has_explicit_area:
        return covers_area(frame.quadrats, frame.area)
    outside_count = 0
    limit = (1 - CENSUS_COVERAGE) * _count_all_buildings(frame.scores)
    for key in frame.scores.cells:
        roofs = frame.scores.read_roofs(key)
        is_inside = is_inside_area(frame.quadrats, roofs.bounds, roofs.get_polygons)
        outside_count += int((~is_inside).sum())
        if outside_count > limit:
            return False
    return True


def build_quadrat_blocks(frame: SamplingFrame) -> pd.DataFrame:
    """Return the quadrats of `frame` that estimate its total, or no rows if they do not.

    The columns are `geometry` (disjoint, and clipped to the area), `weight`, `imagery_date`, and
    `verdict`: yes if the quadrat is declared, and unclear if it was drawn and is not.
    """
    quadrats = list(frame.quadrat_list)
    if is_census(frame):
        return _tabulate_quadrats([q for q in quadrats if q.rule1_complete], frame).assign(weight=1)
    drawn = [quadrat for quadrat in quadrats if np.isfinite(quadrat.probability)]
    sited = [q for q in quadrats if q.rule1_complete and np.isnan(q.probability)]
    table = _tabulate_quadrats(drawn + sited if drawn else [], frame)
    is_drawn = table.index < len(drawn)
    is_declared = (table.verdict == "yes").to_numpy()
    if (is_drawn & is_declared).sum() < MIN_RANDOM_QUADRATS:
        return table[:0]
    counts = count_roofs_in(frame.scores, table.geometry.to_numpy())
    population = _count_all_buildings(frame.scores) - counts[~is_drawn].sum()
    draw_count = estimate_draw_count(
        table.weight[is_drawn].to_numpy(), counts[is_drawn], population
    )
    if not draw_count:
        return table[:0]
    # A sited quadrat represents only itself.
    weight = np.ones(len(table))
    names = [drawn[index].name for index in table.index[is_drawn]]
    is_reached = find_reached_quadrats(names, is_declared[is_drawn])
    weight[is_drawn] = is_reached * np.maximum(
        table.weight[is_drawn] / draw_count / is_reached.mean(), 1
    )
    return table.assign(weight=weight)[weight > 0].reset_index(drop=True)


def estimate_draw_count(weight: FloatArray, building_counts: FloatArray, population: float) -> int:
    """Return how many draws from `population` buildings the quadrats of `weight` make up.

    The Horvitz-Thompson total of each draw estimates `population`. The result is 0 if it is too
    low: the quadrats were drawn from a smaller area, or many of them were deleted.
    """
    total = float(weight @ building_counts)
    upper_limit = total + _COVERAGE_Z * np.sqrt(len(weight)) * np.std(weight * building_counts)
    if upper_limit < _MIN_FRAME_COVERAGE * population:
        return 0
    return max(round(total / max(population, 1)), 1)


def find_reached_quadrats(names: Sequence[str], is_declared: BoolArray) -> BoolArray:
    """Return the mask of the quadrats up to the last declared one, by the numbers in `names`.

    A draw is numbered in random order, so the quadrats after that one are left out at random. An
    undeclared quadrat before it was skipped, and is nonresponse.
    """
    numbers = np.array([parse_draw_number(name) for name in names], float)
    if np.isnan(numbers).any():
        return np.ones(len(names), bool)
    return np.asarray(numbers <= numbers[is_declared].max())


def _tabulate_quadrats(quadrats: list[Quadrat], frame: SamplingFrame) -> pd.DataFrame:
    """Return the part in the area of each of `quadrats` that no earlier one covers, if any."""
    boundaries = np.array([quadrat.boundary for quadrat in quadrats], object)
    outlines = boundaries.copy()
    for later, earlier in shapely.STRtree(boundaries).query(boundaries, "intersects").T:
        if earlier < later:
            outlines[later] = outlines[later].difference(boundaries[earlier])
    is_crossing = ~shapely.covers(frame.area, outlines) & frame.scores.has_explicit_area
    outlines[is_crossing] = shapely.intersection(outlines[is_crossing], frame.area)
    columns = {
        "geometry": shapely.buffer(outlines, 0),  # drops the lines and points of an overlay
        "weight": 1 / np.array([quadrat.probability for quadrat in quadrats], float),
        "verdict": ["yes" if quadrat.rule1_complete else "unclear" for quadrat in quadrats],
        "imagery_date": [quadrat.imagery_date for quadrat in quadrats],
    }
    return pd.DataFrame(columns)[shapely.area(outlines) > 1e-6 * shapely.area(boundaries)]


def _count_all_buildings(scores: ScoreStore) -> int:
    return sum(record.buildings for record in scores.cells.values())
