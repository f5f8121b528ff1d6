"""Renders any window of a simulated world as an RGB orthophoto.

Each pixel is a function of its position and of the outlines near it, so windows that are rendered
separately fit together. Positions are complex numbers: metres east, plus i times metres south, of
the world's north-west corner.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from ..core.arrays import BoolArray, Box, FloatArray, GeometryArray, IndexArray, concatenate_ranges
from ..geometry.geodesy import get_degree_lengths_m
from .world import BLOCK_M, get_block_grid_shape

PIXEL_M = 0.2
CONTEXT_M = 1.2 * BLOCK_M
"""Outlines up to this distance from a window affect its pixels."""
Positions: TypeAlias = NDArray[np.complex128]

_MAX_DETAIL_PIXEL_M = 0.6
"""Coarser windows omit modules, furrows and lettering, which would alias."""
_MAX_TREE_PIXEL_M = 2
_SHADOW_M = -1.3 - 1.7j
_ROAD_HALF_WIDTH_M = 3
_TREE_SPACING_M = 9
_MODULE_M = 1.1, 1.75
_FIELD_COLOURS = np.array([[104, 126, 72], [126, 138, 84], [158, 144, 104], [88, 114, 68]])
_ROOF_COLOURS = np.array(
    [[186, 178, 164], [168, 104, 80], [204, 200, 192], [142, 138, 134], [178, 132, 102]]
)
_YARD, _ROAD, _PAINT = (166, 150, 122), (108, 106, 104), (226, 224, 214)
_TREE, _MODULE, _MODULE_FRAME = (62, 92, 52), (30, 42, 76), (104, 116, 142)
_SKYLIGHT, _COLLECTOR = (132, 164, 182), (44, 50, 62)
_ROAD_LETTERING = (
    "### ### #   # # # #    #  ### ### ## ",
    "#    #  ## ## # # #   # #  #  #   # #",
    "###  #  # # # # # #   ###  #  ##  # #",
    "  #  #  #   # # # #   # #  #  #   # #",
    "### ### #   # ### ### # #  #  ### ## ",
)
_LETTER_DOT_M = 0.4


@dataclass(frozen=True)
class Landscape:
    """The true outlines, as lon-lat polygons without holes."""

    roofs: GeometryArray
    arrays: GeometryArray


@dataclass(frozen=True)
class Window:
    """A range of the square pixels that start at the north-west corner of the world `box`."""

    box: Box
    pixel_m: float
    columns: range
    rows: range

    @classmethod
    def from_bounds(cls, box: Box, bounds: Box, pixel_m: float = PIXEL_M) -> Window:
        """Return the pixels that cover the lon-lat `bounds`."""
        corners = _to_positions(box, np.array([[bounds[0], bounds[3]], [bounds[2], bounds[1]]]))
        first, last = corners / pixel_m
        columns = range(int(np.floor(first.real)), int(np.ceil(last.real)))
        return cls(box, pixel_m, columns, range(int(np.floor(first.imag)), int(np.ceil(last.imag))))

    @property
    def bounds(self) -> Box:
        width, height = self.pixel_m / _get_degree_lengths_m(self.box)
        west, north = self.box[0], self.box[3]
        return (
            west + self.columns.start * width,
            north - self.rows.stop * height,
            west + self.columns.stop * width,
            north - self.rows.start * height,
        )

    @property
    def x(self) -> FloatArray:
        """The centre of each column, in metres."""
        return (np.arange(self.columns.start, self.columns.stop) + 0.5) * self.pixel_m

    @property
    def y(self) -> FloatArray:
        return (np.arange(self.rows.start, self.rows.stop) + 0.5) * self.pixel_m


@dataclass(frozen=True)
class _Rings:
    """Closed rings, one after the other."""

    vertices: Positions
    ring_index: IndexArray

    @classmethod
    def from_polygons(cls, box: Box, polygons: GeometryArray) -> _Rings:
        lonlat, index = shapely.get_coordinates(polygons, return_index=True)
        return cls(_to_positions(box, lonlat), index)

    @property
    def first_index(self) -> IndexArray:
        return np.flatnonzero(np.diff(self.ring_index, prepend=-1))

    def rasterize(self, window: Window, shift_m: complex = 0) -> tuple[IndexArray, IndexArray]:
        """Return the flat index and the ring of each pixel whose centre lies in a ring."""
        width, height = len(window.columns), len(window.rows)
        origin = complex(window.columns.start + 0.5, window.rows.start + 0.5)
        points = (self.vertices + shift_m) / window.pixel_m - origin
        edges = np.flatnonzero(np.diff(self.ring_index) == 0)
        limits = np.ceil([points[edges].imag, points[edges + 1].imag]).clip(0, height).astype(int)
        row_counts = np.ptp(limits, axis=0)
        row = concatenate_ranges(limits.min(axis=0), row_counts)
        edges = np.repeat(edges, row_counts)
        start, step = points[edges], points[edges + 1] - points[edges]
        crossing = start.real + (row - start.imag) * step.real / step.imag
        order = np.lexsort((crossing, row, self.ring_index[edges]))
        left, right = np.ceil(crossing[order]).clip(0, width).astype(int).reshape(-1, 2).T
        pixel = concatenate_ranges(row[order[::2]] * width + left, right - left)
        return pixel, np.repeat(self.ring_index[edges[order[::2]]], right - left)

    def to_local(self, positions: Positions, ring: IndexArray) -> Positions:
        """Return `positions` in metres along, and across, the first edge of their `ring`."""
        first = self.first_index
        edge = self.vertices[first + 1] - self.vertices[first]
        local = (positions - self.vertices[first][ring]) * (np.abs(edge) / edge)[ring]
        return np.asarray(local.conj())


class _Image:
    def __init__(self, window: Window, colours: NDArray[np.uint8]) -> None:
        self.window = window
        self.colours = colours.reshape(-1, 3)
        self.brightness = np.ones(len(self.colours), np.float32)
        self.has_detail = window.pixel_m <= _MAX_DETAIL_PIXEL_M

    def fill_rings(
        self, rings: _Rings, shadow_m: complex
    ) -> tuple[IndexArray, IndexArray, Positions]:
        """Cast the shadow of `rings`; return their pixels, with ring and local position."""
        self.brightness[rings.rasterize(self.window, shadow_m)[0]] = 0.55
        pixel, ring = rings.rasterize(self.window)
        row, column = np.divmod(pixel, len(self.window.columns))
        self.brightness[pixel] = 1
        return pixel, ring, rings.to_local(self.window.x[column] + 1j * self.window.y[row], ring)


def render_orthophoto(landscape: Landscape, window: Window) -> NDArray[np.uint8]:
    """Return the (row, column, RGB) pixels of `window`."""
    roofs = _Rings.from_polygons(window.box, landscape.roofs)
    image = _draw_ground(window, _list_built_blocks(window.box, landscape.roofs))
    if window.pixel_m <= _MAX_TREE_PIXEL_M:
        _draw_trees(image)
    _draw_roofs(image, roofs)
    _draw_arrays(image, _Rings.from_polygons(window.box, landscape.arrays))
    texture = _get_texture()
    grain = texture[np.array(window.rows) % len(texture)][
        :, np.array(window.columns) % len(texture)
    ]
    values = image.colours * (image.brightness * grain.ravel())[:, None]
    return np.asarray(np.minimum(values, 250).astype(np.uint8).reshape(*grain.shape, 3))


def _get_degree_lengths_m(box: Box) -> FloatArray:
    return np.array(get_degree_lengths_m((box[1] + box[3]) / 2))


def _to_positions(box: Box, lonlat: FloatArray) -> Positions:
    return np.asarray(((lonlat - [box[0], box[3]]) * _get_degree_lengths_m(box)) @ [1, -1j])


def _get_block_size_m(box: Box) -> tuple[float, float]:
    row_count, column_count = get_block_grid_shape(box)
    corner = _to_positions(box, np.array([box[2], box[1]]))
    return float(corner.real / column_count), float(corner.imag / row_count)


def _hash_cells(column: IndexArray, row: IndexArray, salt: int) -> FloatArray:
    """Return a fixed pseudo-random number in [0, 1) for each integer (`column`, `row`)."""
    bits: IndexArray = (column * 73_856_093 ^ row * 19_349_663 ^ salt * 83_492_791).astype(
        np.uint32
    )
    for _ in range(2):
        bits = (bits ^ bits >> 16) * np.uint32(0x45D9F3B)
    return np.asarray((bits ^ bits >> 16) / 2**32)


@cache
def _get_texture() -> NDArray[np.float32]:
    """Return a periodic factor on brightness: stains and sensor noise."""
    noise = np.random.default_rng(0).standard_normal((509, 509), np.float32)
    return np.asarray(1 + 0.018 * noise + 0.45 * gaussian_filter(noise, 5, mode="wrap"))


def _list_built_blocks(box: Box, roofs: GeometryArray) -> Positions:
    """Return column + i * row of each street block that has a roof."""
    bounds = shapely.bounds(roofs)
    centres = _to_positions(box, (bounds[:, :2] + bounds[:, 2:]) / 2)
    width_m, height_m = _get_block_size_m(box)
    return np.unique(centres.real // width_m + 1j * (centres.imag // height_m))


def _draw_ground(window: Window, built_blocks: Positions) -> _Image:
    """Draw fields, and in `built_blocks` yards with a road around them."""
    width_m, height_m = _get_block_size_m(window.box)
    (column, x), (row, y) = np.divmod(window.x, width_m), np.divmod(window.y, height_m)
    (columns, column_index), (rows, row_index) = (
        np.unique(each.astype(int), return_inverse=True) for each in (column, row)
    )
    is_built = np.isin(columns + 1j * rows[:, None], built_blocks)
    crop = (_hash_cells(columns, rows[:, None], 1) * len(_FIELD_COLOURS)).astype(int)
    colours = np.where(is_built[..., None], _YARD, _FIELD_COLOURS[crop]).astype(np.uint8)
    colours, is_built = colours[:, column_index][row_index], is_built[:, column_index][row_index]
    is_road_column = np.minimum(x, width_m - x) < _ROAD_HALF_WIDTH_M
    is_road_row = np.minimum(y, height_m - y) < _ROAD_HALF_WIDTH_M
    colours[is_built & (is_road_column | is_road_row[:, None])] = _ROAD
    image = _Image(window, colours)
    if image.has_detail:
        image.colours[(is_built & _build_lettering_mask(x - 42, y - 0.5)).ravel()] = _PAINT
        furrows = (0.05 * np.sin(4 * x)).astype(np.float32)
        image.brightness += (furrows * ~is_built).ravel()
    return image


def _build_lettering_mask(x: FloatArray, y: FloatArray) -> BoolArray:
    """Return the pixels of the word that starts at `x` = `y` = 0."""
    dots = np.pad(np.array([list(line) for line in _ROAD_LETTERING]) == "#", 1)
    row, column = (
        (values // _LETTER_DOT_M + 1).clip(0, size - 1).astype(int)
        for values, size in zip((y, x), dots.shape, strict=True)
    )
    return np.asarray(dots[:, column][row])


def _draw_trees(image: _Image) -> None:
    """Draw a crown at some nodes of a jittered grid. Roofs and arrays are drawn over them."""
    window = image.window
    column, row = np.meshgrid(
        *(
            np.arange(
                values[0] // _TREE_SPACING_M - 1, values[-1] // _TREE_SPACING_M + 2, dtype=int
            )
            for values in (window.x, window.y)
        )
    )
    has_tree = _hash_cells(column, row, 2) < 0.25 * _hash_cells(column // 8, row // 8, 3) ** 2
    column, row = column[has_tree, None], row[has_tree, None]
    jitter = _hash_cells(column, row, 4) + 1j * _hash_cells(column, row, 5)
    corner = np.arange(15) % 14
    radius_m = (1.5 + 1.5 * _hash_cells(column, row, 6)) * (
        1 + 0.3 * _hash_cells(column + corner, row, 7)
    )
    centres = (column + 1j * row + jitter) * _TREE_SPACING_M
    vertices = centres + radius_m * np.exp(2j * np.pi * corner / 14)
    crowns = _Rings(vertices.ravel(), np.repeat(np.arange(len(centres)), len(corner)))
    pixel, _, local = image.fill_rings(crowns, _SHADOW_M)
    image.colours[pixel] = _TREE
    image.brightness[pixel] = 1 + 0.2 * np.sin(3 * local.real) * np.sin(3.7 * local.imag)


def _draw_roofs(image: _Image, roofs: _Rings) -> None:
    """Draw gabled roofs and flat ones with a parapet, some with a skylight or a water heater."""
    pixel, roof, local = image.fill_rings(roofs, _SHADOW_M)
    if not len(pixel):
        return
    first = roofs.first_index
    corners = roofs.to_local(roofs.vertices, roofs.ring_index)
    width_m, depth_m = (np.maximum.reduceat(each, first) for each in (corners.real, corners.imag))
    key = np.round(roofs.vertices[first])
    material, tone, form, fixture = (
        _hash_cells(key.real.astype(int), key.imag.astype(int), salt) for salt in range(8, 12)
    )
    image.colours[pixel] = _ROOF_COLOURS[(material * len(_ROOF_COLOURS)).astype(int)][roof]
    along, across = local.real, local.imag
    from_ridge = across - depth_m[roof] / 2
    gabled = np.where(np.abs(from_ridge) < 0.15, 1.2, np.where(from_ridge < 0, 1.06, 0.8))
    from_edge = np.minimum(
        np.minimum(along, width_m[roof] - along), np.minimum(across, depth_m[roof] - across)
    )
    flat = np.where(from_edge < 0.3, 1.14, np.where(from_edge < 0.55, 0.82, 1))
    image.brightness[pixel] = np.where(form[roof] < 0.5, gabled, flat) * (0.88 + 0.2 * tone[roof])
    # Every shape of roof has its back left corner.
    x, y = along - 0.7, depth_m[roof] - across - 0.7
    in_fixture = (x > 0) & (x < 1.2) & (y > 0) & (y < 2.2) & (fixture[roof] < 0.16)
    pixel, y, is_skylight = pixel[in_fixture], y[in_fixture], fixture[roof[in_fixture]] < 0.08
    heater = np.where((y < 0.55)[:, None], _PAINT, _COLLECTOR)
    image.colours[pixel] = np.where(is_skylight[:, None], _SKYLIGHT, heater)


def _draw_arrays(image: _Image, arrays: _Rings) -> None:
    pixel, _, local = image.fill_rings(arrays, 0.15 * _SHADOW_M)
    frame = np.zeros(len(pixel))
    for distance_m, module_m in zip((local.real, local.imag), _MODULE_M, strict=True):
        from_frame_m = np.abs((distance_m + module_m / 2) % module_m - module_m / 2)
        frame = np.maximum(frame, 1 - from_frame_m / image.window.pixel_m)
    fraction = frame[:, None] if image.has_detail else 0.15
    image.colours[pixel] = _MODULE + fraction * np.subtract(_MODULE_FRAME, _MODULE)
