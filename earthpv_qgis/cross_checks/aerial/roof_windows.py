"""Imagery windows that cover roofs and their yards, with the roof that each part belongs to.

A window has a grid of patches. Patch j is centred on pixel j · PATCH_PX, as a ResNet's features at
that stride are. A side has 2 · PATCH_PX · n + 1 pixels, so that the next stride aligns too.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
import shapely
from rasterio.features import rasterize
from rasterio.transform import Affine
from scipy.ndimage import distance_transform_edt

from ...core.aerial_imagery import AerialImagery, PixelReader
from ...core.arrays import BoolArray, FloatArray, GeometryArray, IndexArray, intersects_box
from ...core.progress import Progress
from ...geometry.geodesy import buffer_bounds, transform_geometries
from ...labels.roof_attribution import YARD_M
from .chip_extraction import compute_pixel_size_m, get_pixel_transform
from .orthophoto import FILL_VALUE

GSD_M = 0.25
PATCH_PX = 8
PATCH_M = PATCH_PX * GSD_M
_MAX_SIDE_PX = 768
_STEP_PX = 2 * PATCH_PX


@dataclass(frozen=True)
class RoofWindow:
    """The first two fields have an element for each pixel, and the others for each patch."""

    image: IndexArray
    """(row, column, RGB) uint8 pixels at GSD_M."""
    is_panel: BoolArray
    roof_row: IndexArray
    """The row of the nearest roof within YARD_M; -1 if there is none, or it is a neighbour."""
    distance_m: FloatArray
    """The distance to the nearest footprint."""
    is_valid: BoolArray


def read_roof_windows(
    imagery: AerialImagery,
    roofs: pd.DataFrame,
    progress: Progress,
    panels: GeometryArray | None = None,
) -> Iterator[RoofWindow]:
    """Yield windows over `roofs`, which have `geometry` and `neighbours`, and may have `panels`."""
    shapes = roofs.geometry.to_numpy()
    neighbours = roofs.neighbours.to_numpy()
    panel_tree = shapely.STRtree([] if panels is None else panels)
    to_pixels = get_pixel_transform(imagery)
    bounds = shapely.bounds(shapes)
    rows = np.flatnonzero(intersects_box(bounds, imagery.box))
    if not len(rows):
        return
    pixel_m = compute_pixel_size_m(shapes[rows[0]].bounds, to_pixels)
    boxes_m = shapely.bounds(transform_geometries(shapes[rows], to_pixels)) * np.tile(pixel_m, 2)
    clusters = _cluster_boxes(boxes_m + YARD_M * np.array([-1, -1, 1, 1]), np.arange(len(rows)))[0]
    with imagery.open_reader() as read:
        for index, cluster in enumerate(clusters):
            progress.report(index / len(clusters))
            members = rows[cluster]
            scale = compute_pixel_size_m(shapes[members[0]].bounds, to_pixels) / GSD_M
            texts = [text for text in neighbours[members] if isinstance(text, str)]
            others = shapely.get_parts(shapely.from_wkt(np.array(texts, object)))
            extent = buffer_bounds(shapely.total_bounds(shapes[members]), 2 * YARD_M)
            near = panel_tree.query(shapely.box(*extent))
            own, others, traces = (
                shapely.transform(transform_geometries(part, to_pixels), scale.__mul__)
                for part in (shapes[members], others, panel_tree.geometries[near])
            )
            for left, top, width, height in _list_windows(own, scale):
                image, is_valid = _read_pixels(read, (left, top), (height, width), scale)
                shape = is_valid.shape
                offset = (1 - PATCH_PX) / 2
                grid = Affine(PATCH_PX, 0, left + offset, 0, PATCH_PX, top + offset)
                roof_row, distance_m = _assign_patches(own, members, others, grid, shape)
                is_panel = np.zeros((height, width), bool)
                if len(traces):
                    corner = Affine.translation(left, top)
                    is_panel = rasterize(traces, (height, width), transform=corner) > 0
                yield RoofWindow(image, is_panel, roof_row, distance_m, is_valid)


def _cluster_boxes(boxes_m: FloatArray, rows: IndexArray) -> tuple[list[IndexArray], float]:
    """Group `rows` wherever one window is smaller than several; also return the windows' area."""
    size_m = boxes_m[rows, 2:].max(axis=0) - boxes_m[rows, :2].min(axis=0)
    if len(rows) == 1:
        return [rows], size_m.prod()
    axis = int(size_m.argmax())
    position = boxes_m[rows, axis] + boxes_m[rows, axis + 2]
    order = np.argsort(position, kind="stable")
    # Split at the widest gap of the middle half, which bounds the depth of the recursion.
    first = len(rows) // 4
    split = first + 1 + int(np.diff(position[order][first : len(rows) - first]).argmax())
    (left, left_m2), (right, right_m2) = (
        _cluster_boxes(boxes_m, rows[half]) for half in np.split(order, [split])
    )
    if size_m.max() <= _MAX_SIDE_PX * GSD_M and size_m.prod() <= left_m2 + right_m2:
        return [rows], size_m.prod()
    return left + right, left_m2 + right_m2


def _list_windows(roofs: GeometryArray, scale: FloatArray) -> list[tuple[float, float, int, int]]:
    """Return the left, top, width and height of the windows that tile `roofs` and their yards."""
    bounds = shapely.total_bounds(roofs)
    # An origin on the imagery's own grid avoids blur where no resampling is needed.
    origin = np.floor((bounds[:2] - YARD_M / GSD_M) / scale) * scale
    size = bounds[2:] + YARD_M / GSD_M - origin
    counts = np.ceil(size / (_MAX_SIDE_PX + _STEP_PX)).astype(int)
    sides = np.maximum(np.rint(size / counts / _STEP_PX), 1).astype(int) * _STEP_PX + 1
    corners = (
        origin + np.array(at) * (sides - 1 + PATCH_PX) for at in product(*map(range, counts))
    )
    return [
        (left, top, sides[0], sides[1])
        for left, top in corners
        if shapely.intersects(roofs, shapely.box(left, top, left + sides[0], top + sides[1])).any()
    ]


def _read_pixels(
    read: PixelReader, corner: tuple[float, float], shape: tuple[int, int], scale: FloatArray
) -> tuple[IndexArray, BoolArray]:
    """Return the pixels of a window, and which of its patches have imagery."""
    side = max(shape)
    window = corner[0] / scale[0], corner[1] / scale[1], side / scale[0], side / scale[1]
    image, is_valid = read(window, side)
    image, is_valid = image[: shape[0], : shape[1]], is_valid[: shape[0], : shape[1]]
    image = np.where(is_valid[..., None], image, FILL_VALUE).astype(np.uint8)
    centres = image[::PATCH_PX, ::PATCH_PX]
    is_valid = is_valid[::PATCH_PX, ::PATCH_PX]
    # A uniform colour is a placeholder, not imagery.
    return image, is_valid & bool(is_valid.any() and np.ptp(centres[is_valid], axis=0).any())


def _assign_patches(
    roofs: GeometryArray,
    rows: IndexArray,
    neighbours: GeometryArray,
    grid: Affine,
    shape: tuple[int, ...],
) -> tuple[IndexArray, FloatArray]:
    """Return `roof_row` and `distance_m` of `RoofWindow`."""
    background = -2
    shapes = [*((each, -1) for each in neighbours), *zip(roofs, rows.tolist(), strict=True)]
    owner = rasterize(shapes, shape, background, transform=grid, dtype="int32")
    distance_m, nearest = distance_transform_edt(owner == background, PATCH_M, return_indices=True)
    return np.where(distance_m <= YARD_M, owner[tuple(nearest)].clip(-1), -1), distance_m
