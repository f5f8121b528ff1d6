"""Array type aliases, and vectorised operations on ragged arrays and bounding boxes."""

from collections.abc import Iterator
from typing import Any, TypeAlias, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array: TypeAlias = NDArray[Any]
"""An array of any dtype. Prefer one of the aliases below."""
FloatArray: TypeAlias = NDArray[np.floating[Any]]
BoolArray: TypeAlias = NDArray[np.bool_]
IndexArray: TypeAlias = NDArray[np.integer[Any]]
"""An array of integers: indices, keys or counts."""
GeometryArray: TypeAlias = NDArray[np.object_]
"""An array of shapely geometries."""
Box: TypeAlias = tuple[float, float, float, float]
"""West, south, east, north."""


def counts_to_offsets(counts: IndexArray) -> IndexArray:
    """Return the start offset of each run of length `counts`, followed by the total."""
    result = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=result[1:])
    return result


def concatenate_ranges(first: IndexArray, counts: IndexArray) -> IndexArray:
    """Return the concatenation of arange(first[i], first[i] + counts[i])."""
    start = counts_to_offsets(counts)
    return np.repeat(first - start[:-1], counts) + np.arange(start[-1])


def group_indices(keys: IndexArray) -> Iterator[tuple[int, IndexArray]]:
    """Yield each distinct integer in `keys`, ascending, with the indices that hold it."""
    if len(keys):
        min_key = keys.min()
        fits_uint16 = int(keys.max()) - int(min_key) < 2**16  # numpy radix-sorts 16-bit keys
        sort_keys = (keys - min_key).astype(np.uint16) if fits_uint16 else keys
        order = np.argsort(sort_keys, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
            yield int(keys[rows[0]]), rows


@overload
def safe_divide(x: float, y: float, default: float = ...) -> float: ...
@overload
def safe_divide(x: ArrayLike, y: ArrayLike, default: ArrayLike = ...) -> FloatArray: ...
def safe_divide(x: ArrayLike, y: ArrayLike, default: ArrayLike = np.nan) -> FloatArray | float:
    """Return `x` / `y` where `y` is positive, else `default`."""
    positive = np.greater(y, 0)
    return np.where(positive, x / np.where(positive, y, 1), default)[()]


def intersects_box(bounds: FloatArray, box: Box | FloatArray) -> BoolArray:
    """Return a mask of the rows of the (n, 4) array `bounds` that intersect `box`."""
    west, south, east, north = bounds.T
    return (west <= box[2]) & (east >= box[0]) & (south <= box[3]) & (north >= box[1])


def find_rows_by_box(bounds: FloatArray, boxes: FloatArray) -> list[IndexArray]:
    """Return, for each of `boxes`, the ascending rows of the finite `bounds` that intersect it."""
    order = np.argsort(bounds[:, 0])
    ordered = bounds[order]
    starts = np.searchsorted(np.maximum.accumulate(ordered[:, 2]), boxes[:, 0])
    ends = np.searchsorted(ordered[:, 0], boxes[:, 2], "right")
    return [
        np.sort(order[start:end][intersects_box(ordered[start:end], box)])
        for start, end, box in zip(starts, ends, boxes, strict=True)
    ]


def get_envelope(bounds: FloatArray) -> Box:
    """Return the box that encloses all rows of the (n, 4) array `bounds`."""
    west, south, east, north = bounds.T
    return float(west.min()), float(south.min()), float(east.max()), float(north.max())


def may_intersect_boxes(bounds: FloatArray, boxes: FloatArray) -> BoolArray:
    """Return a mask of `bounds` that may intersect one of `boxes`; it has no false negatives."""
    if not len(bounds) or len(boxes) < 8:
        mask = np.zeros(len(bounds), bool)
        for box in boxes:
            mask |= intersects_box(bounds, box)
        return mask
    in_envelope = intersects_box(bounds, get_envelope(boxes))
    if not in_envelope.all():
        in_envelope[in_envelope] = may_intersect_boxes(bounds[in_envelope], boxes)
        return in_envelope
    west, south, east, north = get_envelope(bounds)
    side = int(np.clip(2 * np.sqrt(len(bounds)), 8, 1024))
    origin = np.array([west, south] * 2)
    size = np.array([east - west, north - south] * 2) + 1e-12

    def to_grid_indices(rows: FloatArray) -> IndexArray:
        indices = np.clip((rows - origin) * (side / size), 0, side - 1).astype(np.int32).T
        indices[2:] += 1  # east and north are exclusive
        return indices

    # Rasterise the boxes on a coarse grid, then query its summed-area table for each row.
    x0, y0, x1, y1 = to_grid_indices(boxes[intersects_box(boxes, (west, south, east, north))])
    grid = np.zeros((side + 1, side + 1), np.int32)
    for x, y, sign in ((x0, y0, 1), (x1, y0, -1), (x0, y1, -1), (x1, y1, 1)):
        np.add.at(grid, (x, y), sign)
    table = np.zeros_like(grid)
    table[1:, 1:] = grid.cumsum(0).cumsum(1)[:-1, :-1].cumsum(0).cumsum(1)
    x0, y0, x1, y1 = to_grid_indices(bounds)
    return table[x1, y1] - table[x0, y1] - table[x1, y0] + table[x0, y0] != 0


def mask_geometries(geometries: GeometryArray, keep: BoolArray) -> GeometryArray:
    """Return a copy of `geometries` with None wherever `keep` is false."""
    result = geometries.copy()
    result[~keep] = None
    return result
