"""Detection of two footprint sources that lie too far apart to be deduplicated."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import shapely
from scipy.spatial import KDTree

from ..core.arrays import BoolArray, FloatArray, IndexArray
from ..core.errors import InputError
from .footprints import Footprints
from .geodesy import get_degree_lengths_m

SINGLE_SOURCE_FIELD = "one_source"
"""A layer with a field of this name declares that its repeated plans are separate buildings."""
_MIN_ROOFS = 100
_MIN_FRACTION = 0.02
"""Fewer roofs than these are duplicates within a single source, such as its building parts."""
_MAX_OVERLAPPING_FRACTION = 0.1
"""A fraction of the kept footprints. Each overlapping pair is probably one roof."""
_MIN_OVERLAP = 0.1
"""The fraction of a footprint's area from which an overlap counts."""
_OVERLAP_SAMPLE_SIZE = 1000

_VOTE_SAMPLE_SIZES = 128, 2048
"""A small sample screens each cell, and a large one confirms."""
_NEIGHBOUR_COUNT = 10
_TILE_SIZES_M = (1e7, 1500)
"""Votes are counted at each scale, since a second source may be partial or its offset may drift."""
_MIN_PEAK_RATIO = 3.0
"""In a row of three equal houses, the spacing has twice the votes of its double."""
_BIN_COUNT = 25
"""The bins from no offset to the search radius."""
_MAX_WALL_GAP_M = 0.5


class _Search(NamedTuple):
    radius_m: float
    size_tolerance: float
    """The largest difference between the logarithms of two widths, heights or areas."""
    roof_count: int
    """Only this many of the largest roofs are compared, which bounds the cost of a cell."""


_SEARCHES = _Search(75, 0.25, 2000), _Search(400, 0.25, 600), _Search(750, 0.01, 2000)
"""For roofs that were traced twice, the same in another datum, and copies in another datum."""


def require_single_source(
    footprints: Footprints, is_unique: BoolArray, is_declared: Callable[[], bool] = bool
) -> None:
    """Raise InputError if the `footprints` that `is_unique` keeps hold many roofs twice.

    `is_declared` returns whether their layer has SINGLE_SOURCE_FIELD, and is called only if needed.
    """
    kept = np.flatnonzero(is_unique)
    min_count = max(_MIN_ROOFS, _MIN_FRACTION * len(footprints))
    if len(footprints) - len(kept) >= min_count and len(kept):
        _require_few_overlaps(footprints, kept)
    if len(kept) >= 2 * _MIN_ROOFS:
        largest = _select_largest(footprints, kept, max(search.roof_count for search in _SEARCHES))
        for search in _SEARCHES:
            rows = _select_largest(footprints, largest, search.roof_count)
            if (message := _describe_common_offset(footprints, rows, search)) and not is_declared():
                raise InputError(
                    f"{message} If they are separate buildings, as in an estate that repeats its "
                    f"plan, add a field named {SINGLE_SOURCE_FIELD} to the layer, and save it."
                )


def _select_largest(footprints: Footprints, rows: IndexArray, count: int) -> IndexArray:
    count = min(count, len(rows))
    return rows[np.argpartition(-footprints.area_m2[rows], count - 1)[:count]]


def _require_few_overlaps(footprints: Footprints, kept: IndexArray) -> None:
    sample = kept[:: 1 + len(kept) // _OVERLAP_SAMPLE_SIZE]
    tree = shapely.STRtree(shapely.box(*footprints.bounds[sample].T))
    kept_index, sample_index = tree.query(shapely.box(*footprints.bounds[kept].T))
    is_other = sample[sample_index] != kept[kept_index]
    rows = sample[sample_index[is_other]]
    roofs = footprints.to_polygons(rows)
    overlap = shapely.intersection(roofs, footprints.to_polygons(kept[kept_index[is_other]]))
    overlapping = np.unique(rows[shapely.area(overlap) > _MIN_OVERLAP * shapely.area(roofs)])
    fraction = len(overlapping) / len(sample)
    if fraction > _MAX_OVERLAPPING_FRACTION and fraction * len(kept) >= _MIN_ROOFS:
        evidence = f"{fraction:.0%} still overlap a neighbour after deduplication"
        raise InputError(
            _format_message(footprints.bounds[overlapping[0]], "some metres", evidence)
        )


def _describe_common_offset(footprints: Footprints, rows: IndexArray, search: _Search) -> str:
    """Run a Hough transform: pairs of footprints of similar size vote for their offset.

    A second source gives one peak. A regular street gives a peak at each multiple of its spacing.
    Return the message for a second source, or "".
    """
    count = len(rows)
    west, south, east, north = footprints.bounds[rows].T
    degree_m = np.array(get_degree_lengths_m(float(south[0])))
    centres_m = np.column_stack([west + east, south + north]) * (degree_m / 2)
    log_sizes = np.log(np.column_stack([east - west, north - south, footprints.area_m2[rows]]))
    points = np.hstack([centres_m / search.radius_m, log_sizes / search.size_tolerance])
    tree = KDTree(points, compact_nodes=False, balanced_tree=False)
    for sample_size in _VOTE_SAMPLE_SIZES:
        sample = np.linspace(0, count - 1, min(sample_size, count)).astype(np.int64)
        _, matches = tree.query(
            points[sample], 1 + _NEIGHBOUR_COUNT, p=np.inf, distance_upper_bound=1
        )
        is_pair = (matches < count) & (matches != sample[:, None])
        pairs = np.array([sample[is_pair.nonzero()[0]], matches[is_pair]])
        offsets_m = centres_m[pairs[1]] - centres_m[pairs[0]]
        bins = np.round(offsets_m * (_BIN_COUNT / search.radius_m)).astype(np.int64)
        min_votes = 2 * _MIN_ROOFS * len(sample) / count  # a pair votes from both of its ends
        min_ratio = _MIN_PEAK_RATIO
        if sample_size == _VOTE_SAMPLE_SIZES[0]:  # allow for its sampling error
            min_votes, min_ratio = 0.7 * min_votes, 0.5 * min_ratio
        if len(bins) < min_votes:
            return ""
        tiles = _list_tile_votes(centres_m[pairs[0]], min_votes)
        peaks = [votes[_find_sole_peak(bins[votes], min_votes, min_ratio)] for votes in tiles]
        if not any(map(len, peaks)):
            return ""
    for peak in filter(len, peaks):
        if not _are_semi_detached(footprints, rows[pairs[:, peak]], degree_m[1]):
            distance = f"{np.median(np.hypot(*offsets_m[peak].T)):.0f} m"
            evidence = f"at least {_MIN_ROOFS} have a counterpart of their size at the same offset"
            return _format_message(footprints.bounds[rows[pairs[0, peak[0]]]], distance, evidence)
    return ""


def _list_tile_votes(positions_m: FloatArray, min_votes: float) -> list[IndexArray]:
    """Return the indices of `positions_m` in each tile that has at least `min_votes`."""
    tiles: list[IndexArray] = []
    for size_m in _TILE_SIZES_M:
        column, row = (positions_m // size_m).astype(np.int64).T
        tile = column * 100_000 + row
        keys, counts = np.unique(tile, return_counts=True)
        tiles += [np.flatnonzero(tile == key) for key in keys[counts >= min_votes]]
    return tiles


def _find_sole_peak(bins: IndexArray, min_votes: float, min_ratio: float) -> BoolArray:
    """Return a mask of the (n, 2) `bins` in their highest peak, if it dominates all others."""
    side = 2 * _BIN_COUNT + 1
    totals = np.bincount((bins[:, 0] * side + bins[:, 1]) + side**2 // 2, minlength=side**2)
    counts = (totals + totals[::-1]).reshape(side, side)  # an offset equals its negative
    windows = counts[1:] + counts[:-1]
    windows = windows[:, 1:] + windows[:, :-1]
    column, row = divmod(int(windows.argmax()), side - 1)
    if (peak_count := windows[column, row]) < min_votes:
        return np.zeros(len(bins), bool)
    for view in (windows, windows[::-1, ::-1]):
        view[max(column - 1, 0) : column + 2, max(row - 1, 0) : row + 2] = 0
    centre = np.array([column, row]) + 0.5 - _BIN_COUNT
    in_peak = (np.abs(bins - centre).max(axis=1) < 1) | (np.abs(bins + centre).max(axis=1) < 1)
    # Near zero, bins are too coarse to separate the multiples of a spacing.
    is_resolved = np.abs(centre).max() > 2
    return in_peak & (is_resolved and peak_count >= min_ratio * windows.max())


def _are_semi_detached(footprints: Footprints, pairs: IndexArray, degree_m: float) -> bool:
    """Return whether nearly all of the (2, n) `pairs` share a wall, without overlapping."""
    first, second = map(footprints.to_polygons, pairs)
    is_adjacent = shapely.distance(first, second) * degree_m < _MAX_WALL_GAP_M
    overlap = shapely.area(shapely.intersection(first, second)) / shapely.area(first)
    return bool((is_adjacent & (overlap < _MIN_OVERLAP)).mean() > 0.7)


def _format_message(bounds: FloatArray, distance: str, evidence: str) -> str:
    return (
        f"The footprints look like two sources that lie {distance} apart, so roofs would count "
        f"twice: around {bounds[1]:.4f}° N, {bounds[0]:.4f}° E, {evidence}. Use one source for "
        "each area."
    )
