"""Adds to the sums of the roofs what depends on the ratings: traced arrays, and blocks' points."""

from dataclasses import fields
from functools import partial
from typing import TypeVar

import numpy as np
import pandas as pd
from scipy import sparse

from ..core.arrays import Array, FloatArray, IndexArray, group_indices
from ..geometry.cells import get_cell_key
from ..geometry.km_grid import SQUARE_KEYS_PER_CELL, get_square_indices
from ..survey.sampling_frame import KnownPv, SamplingFrame
from .units import Aggregates, AuxiliarySums, RegionIndex, SizeSums, Units, get_known_pv_columns

Sums = TypeVar("Sums", Units, AuxiliarySums, SizeSums)


def add_points(
    sums: Aggregates, frame: SamplingFrame, regions: RegionIndex, points: FloatArray
) -> Aggregates:
    """Return `sums` with the arrays of `frame.traced`, and with `points` linked to their units.

    `points` are rows of longitude and latitude. A point or an array gives a unit if needed.
    """
    cells = np.unique(frame.traced.cell[frame.traced.cell >= 0]).tolist()
    parts = [KnownPv.from_traces(frame.traced, key) for key in cells]
    known = KnownPv.concatenate([sums.known, *parts])
    old_count = len(sums.known.lon)
    all_points = np.vstack([points, np.column_stack([known.lon, known.lat])[old_count:]])
    point, region, square = _join_points(all_points, frame, regions)

    units = sums.units
    square, region = np.append(units.square, square), np.append(units.region, region)
    order = pd.DataFrame(np.column_stack([square // SQUARE_KEYS_PER_CELL, region, square]))
    unit = order.groupby([0, 1, 2]).ngroup().to_numpy()
    keys = order.to_numpy()[np.unique(unit, return_index=True)[1]]
    old_unit, point_unit = np.split(unit, [len(units)])
    units = _expand_rows(units, old_unit, len(keys))
    units.region[:], units.square[:] = keys[:, 1], keys[:, 2]
    is_array = point >= len(points)
    array_row = point[is_array] - len(points) + old_count
    for name, values in get_known_pv_columns(known).items():
        np.add.at(getattr(units, name), point_unit[is_array], values[array_row])

    cell_keys = np.union1d(sums.cell_keys, keys[:, 0])
    cell_rows = np.searchsorted(cell_keys, sums.cell_keys)
    links = np.ones((~is_array).sum()), (point_unit[~is_array], point[~is_array])
    return Aggregates(
        units=units,
        cell_keys=cell_keys,
        size_sums=_expand_rows(sums.size_sums, cell_rows, len(cell_keys)),
        weighted_m2=sums.weighted_m2,
        sample_units=sums.sample_units.assign(unit=old_unit[sums.sample_units.unit.to_numpy(int)]),
        at_draw=_expand_rows(sums.at_draw, old_unit, len(keys)),
        known=known,
        known_at_draw=sums.known_at_draw,
        point_units=sparse.csr_array(links, (len(keys), len(points))),
    )


def _join_points(points: FloatArray, frame: SamplingFrame, regions: RegionIndex) -> IndexArray:
    """Return three rows that pair `points` with their units: point index, region and square key."""

    def join_cell(key: int, cell_points: FloatArray) -> tuple[IndexArray, IndexArray, IndexArray]:
        point, region = regions.clip_to_cell(key).join_points(*cell_points.T)
        square = np.int64(key) * SQUARE_KEYS_PER_CELL + get_square_indices(key, *cell_points.T)
        return point, region, square[point]

    pairs = [np.zeros((3, 0), np.int64)]
    for key, rows in group_indices(get_cell_key(points[:, 0], points[:, 1])):
        join = partial(join_cell, key, points[rows])
        point, region, square = frame.scores.memo.get_value(("points", key), join, points[rows])
        pairs.append(np.array([rows[point], region, square], np.int64))
    return np.hstack(pairs)


def _expand_rows(sums: Sums, rows: IndexArray, row_count: int) -> Sums:
    """Return a copy of `sums` in `rows` of `row_count` rows. The other rows are 0."""

    def expand(values: Array) -> Array:
        expanded = np.zeros((row_count, *values.shape[1:]), values.dtype)
        expanded[rows] = values
        return expanded

    return type(sums)(*(expand(getattr(sums, each.name)) for each in fields(sums)))
