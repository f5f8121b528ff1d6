"""Building footprints prepared for scoring: repair, area, identifier and cell assignment."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from ..core import arrays
from ..core.arrays import BoolArray, FloatArray, GeometryArray, IndexArray
from ..core.errors import InputError
from ..core.limits import MAX_FOOTPRINT_VERTICES, MAX_PERIMETER_RATIO
from . import wkb as wkbs
from .cells import CELLS_PER_DEGREE, get_cell_key
from .geodesy import buffer_bounds, get_degree_lengths_m
from .overlaps import MAX_ROOF_M2, find_covered_rows
from .polygon_array import PolygonArray, get_ring_bounds, is_provably_simple

MAX_SPAN_DEGREES = 0.1
"""No roof is as wide as a cell; such a polygon has a stray vertex."""
MIN_AREA_M2 = 0.01
NO_CELL = -1


@dataclass(frozen=True)
class Footprints:
    """The usable rows of a batch, in longitude and latitude. `row` is each one's input index."""

    row: IndexArray
    wkb: pa.BinaryArray
    outlines: PolygonArray
    bounds: FloatArray
    area_m2: FloatArray
    repaired: BoolArray

    @classmethod
    def from_wkb(cls, wkb: pa.BinaryArray) -> Footprints:
        """Parse and repair `wkb`, dropping rows without area or with implausible bounds."""
        if (vertex_count := wkbs.estimate_max_vertices(wkb)) > MAX_FOOTPRINT_VERTICES:
            raise InputError(
                f"A footprint has about {vertex_count:,} vertices, and the limit is "
                f"{MAX_FOOTPRINT_VERTICES:,}. Split dissolved buildings into single parts, or "
                "simplify the layer."
            )
        rows, x, y, start = wkbs.decode_rings(wkb)
        with np.errstate(invalid="ignore", over="ignore"):
            simple_rows = np.flatnonzero(is_provably_simple(x, y, start))
            rows = rows[simple_rows]
            outlines = PolygonArray.from_rings(x, y, start).take(simple_rows)
            repaired = np.zeros(len(rows), bool)
            other_rows = wkbs.get_complement(rows, len(wkb))
            if len(other_rows):
                polygons, was_invalid = repair_polygons(wkbs.to_shapely(wkb.take(other_rows)))
                is_polygon = ~shapely.is_missing(polygons)
                wkb = pa.concat_arrays([wkb.take(rows), wkbs.from_shapely(polygons[is_polygon])])
                rows = np.concatenate([rows, other_rows[is_polygon]])
                outlines += PolygonArray.from_polygons(polygons[is_polygon])
                repaired = np.concatenate([repaired, was_invalid[is_polygon]])
            bounds = outlines.bounds
            east, north = get_degree_lengths_m((bounds[:, 1] + bounds[:, 3]) / 2)
            area = outlines.compute_area() * east * north
            usable = _is_plausible(bounds) & (area >= MIN_AREA_M2)
        return cls(rows, wkb, outlines, bounds, area, repaired).filter(usable)

    def __len__(self) -> int:
        return len(self.row)

    def filter(self, mask: BoolArray) -> Footprints:
        return self if mask.all() else self.take(np.flatnonzero(mask))

    def take(self, rows: IndexArray) -> Footprints:
        """Return the footprints at the increasing indices `rows`."""
        return Footprints(
            self.row[rows],
            self.wkb.take(rows),
            self.outlines.take(rows),
            self.bounds[rows],
            self.area_m2[rows],
            self.repaired[rows],
        )

    def to_polygons(self, rows: IndexArray | None = None) -> GeometryArray:
        return wkbs.to_shapely(self.wkb if rows is None else self.wkb.take(rows))

    def is_inside(self, area: shapely.Geometry) -> BoolArray:
        return is_inside_area(area, self.bounds, self.to_polygons)

    def compute_hashes(self) -> IndexArray:
        return hash_footprints(self.bounds, self.area_m2)

    def find_unique(self, hashes: IndexArray) -> BoolArray:
        """Return a mask of the first of each set of duplicates, unless a larger roof covers it."""
        is_kept = _is_first_occurrence(hashes) & (self.area_m2 < MAX_ROOF_M2)
        per_lon, per_lat = get_degree_lengths_m(self.bounds[:, 1])

        def get_ranks(rows: IndexArray) -> IndexArray:
            # Duplicates differ in area only by rounding, so their hash breaks the tie.
            size_step = np.floor(np.log(self.area_m2[rows]) * 1000 + 0.3183)
            return np.argsort(np.lexsort((hashes[rows], size_step)))

        area = self.area_m2 / (per_lon * per_lat)
        rows = np.flatnonzero(is_kept)
        is_kept[find_covered_rows(self.outlines, rows, area, get_ranks, self.to_polygons)] = False
        return is_kept

    def drop_duplicates(self) -> tuple[Footprints, IndexArray]:
        """Return these footprints without exact duplicates, and their hashes."""
        hashes = self.compute_hashes()
        is_first = _is_first_occurrence(hashes)
        return self.filter(is_first), hashes[is_first]


def _is_first_occurrence(hashes: IndexArray) -> BoolArray:
    if np.diff(np.sort(hashes)).all():
        return np.ones(len(hashes), bool)
    is_first = np.zeros(len(hashes), bool)
    is_first[np.unique(hashes, return_index=True)[1]] = True
    return is_first


def hash_footprints(bounds: FloatArray, area_m2: FloatArray) -> IndexArray:
    """Return a 64-bit hash of each footprint's `bounds` and `area_m2`, to about a centimetre.

    It ignores input order, CRS and ring orientation, and is equal only for duplicates.
    """
    hashes: IndexArray = np.zeros(len(bounds), np.uint64)
    # Coordinates are often whole multiples of 1e-7°: round well away from those.
    for value in (*(bounds.T * 1e7), np.log(area_m2) * 1000):
        hashes = mix_bits(hashes ^ np.floor(value + 0.3183).astype(np.int64).view(np.uint64))
    return hashes


def mix_bits(numbers: IndexArray) -> IndexArray:
    product = numbers * np.uint64(0x9E3779B97F4A7C15)
    return product ^ (product >> np.uint64(29))


def format_building_ids(hashes: IndexArray) -> pa.StringArray:
    """Format `hashes` as hex. The leading letter stops spreadsheets from parsing numbers."""
    text = np.full((len(hashes), 17), ord("b"), np.uint8)
    digits = hashes.astype(">u8").tobytes().hex().encode()
    text[:, 1:] = np.frombuffer(digits, np.uint8).reshape(-1, 16)
    byte_offsets = np.arange(len(hashes) + 1, dtype=np.int32) * 17
    return pa.StringArray.from_buffers(len(hashes), pa.py_buffer(byte_offsets), pa.py_buffer(text))


def parse_building_ids(building_ids: Iterable[str]) -> IndexArray:
    """Return the hashes that `format_building_ids` formatted as `building_ids`."""
    digits = bytes.fromhex("".join(name[1:] for name in building_ids))
    return np.frombuffer(digits, ">u8").astype(np.uint64)


def repair_polygons(geometries: GeometryArray) -> tuple[GeometryArray, BoolArray]:
    """Return the valid polygonal part of each of `geometries` or None, and an is-invalid mask."""
    with np.errstate(invalid="ignore"):
        is_finite = np.isfinite(shapely.length(geometries))
    is_areal = is_finite & (shapely.get_dimensions(geometries) == 2)
    polygons = arrays.mask_geometries(geometries, is_areal & ~shapely.is_empty(geometries))
    collection = shapely.get_type_id(polygons) == shapely.GeometryType.GEOMETRYCOLLECTION
    is_invalid = ~shapely.is_missing(polygons) & ~shapely.is_valid(polygons)
    for row in np.flatnonzero(is_invalid | collection):
        west, south, east, north = polygons[row].bounds
        parts = _get_parts(polygons[row])
        max_length = MAX_PERIMETER_RATIO * max(east - west, north - south)
        if is_invalid[row] and shapely.length(parts).max() > max_length:
            polygons[row] = None
            continue
        # Part by part, so that overlapping parts merge instead of cancelling.
        parts = _get_parts(shapely.make_valid(parts))
        parts = parts[shapely.area(parts) > 0]
        polygons[row] = shapely.union_all(parts) if len(parts) else None
    return polygons, is_invalid


def polygonise_rings(geometries: GeometryArray) -> GeometryArray:
    """Replace each closed line in `geometries` by its polygon, as for OpenStreetMap closed ways."""
    geometries = geometries.copy()
    for row in np.flatnonzero(shapely.get_dimensions(geometries) == 1):
        area = shapely.build_area(shapely.union_all(shapely.get_parts(geometries[row])))
        if not area.is_empty:
            geometries[row] = area
    return geometries


def polygonise_wkb_rings(wkb: pa.BinaryArray) -> pa.BinaryArray:
    """Apply `polygonise_rings` to `wkb`, keeping the row order."""
    is_line = wkbs.is_line(wkb)
    if not is_line.any():
        return wkb
    areas = polygonise_rings(wkbs.to_shapely(wkb.filter(is_line)))
    return pc.replace_with_mask(wkb, is_line, wkbs.from_shapely(areas))


def explode_footprints(wkb: pa.BinaryArray) -> pa.BinaryArray:
    """Split multipart rows of `wkb` into one row per part, and polygonise closed lines."""
    needs_split = wkbs.is_multipart(wkb) | wkbs.is_line(wkb)
    if not needs_split.any():
        return wkb
    parts = _get_parts(polygonise_rings(wkbs.to_shapely(wkb.filter(needs_split))))
    return pa.concat_arrays([wkb.filter(~needs_split), wkbs.from_shapely(parts)])


def _get_parts(geometries: GeometryArray | shapely.Geometry) -> GeometryArray:
    return shapely.get_parts(shapely.get_parts(np.array(geometries, object)))


def _is_plausible(bounds: FloatArray) -> BoolArray:
    west, south, east, north = bounds.T
    on_earth = (west >= -181) & (east <= 181) & (south >= -90) & (north <= 90)
    return on_earth & (east - west <= MAX_SPAN_DEGREES) & (north - south <= MAX_SPAN_DEGREES)


def get_wkb_bounds(wkb: pa.BinaryArray) -> FloatArray:
    """Return the (n, 4) bounds of `wkb`, with NaN for missing geometries."""
    rows, x, y, start = wkbs.decode_rings(wkb)
    if len(rows) == len(wkb):
        return get_ring_bounds(x, y, start)
    bounds = np.empty((len(wkb), 4), order="F")
    bounds[rows] = get_ring_bounds(x, y, start)
    other_rows = wkbs.get_complement(rows, len(wkb))
    bounds[other_rows] = shapely.bounds(wkbs.to_shapely(wkb.take(other_rows)))
    return bounds


def assign_cells(wkb: pa.BinaryArray, bounds: FloatArray) -> IndexArray:
    """Return the key of the cell that holds each row's representative point, or NO_CELL."""
    with np.errstate(invalid="ignore"):
        usable = _is_plausible(bounds)
        keys = np.where(usable, get_cell_key(bounds[:, 0], bounds[:, 1]), NO_CELL)
        straddling = np.flatnonzero(usable & (keys != get_cell_key(bounds[:, 2], bounds[:, 3])))
    if len(straddling):
        polygons, _ = repair_polygons(wkbs.to_shapely(wkb.take(straddling)))
        is_polygon = ~shapely.is_missing(polygons)
        lon, lat = get_representative_points(polygons[is_polygon])
        keys[straddling[is_polygon]] = get_cell_key(lon, lat)
    return keys


def find_adjacent_cells(
    bounds: FloatArray, keys: IndexArray, margin_m: float
) -> tuple[IndexArray, IndexArray]:
    """Return (row, cell key) pairs for `bounds` within `margin_m` of another cell."""
    has_cell = keys != NO_CELL
    if not has_cell.any():
        return keys[:0], keys[:0]
    margin = buffer_bounds([0, 0, 0, np.abs(bounds[:, 1][has_cell]).max()], margin_m)[:2]
    with np.errstate(invalid="ignore"):
        west, south = (np.floor((bounds[:, i] + margin[i]) * CELLS_PER_DEGREE) for i in (0, 1))
        east, north = (np.floor((bounds[:, i + 2] - margin[i]) * CELLS_PER_DEGREE) for i in (0, 1))
    rows = np.flatnonzero(has_cell & ((west != east) | (south != north)))
    corners = [(x[rows] + 0.5, y[rows] + 0.5) for x in (west, east) for y in (south, north)]
    corner_keys = np.sort([get_cell_key(*np.divide(xy, CELLS_PER_DEGREE)) for xy in corners], 0)
    is_new = (np.diff(corner_keys, axis=0, prepend=NO_CELL) != 0) & (corner_keys != keys[rows])
    return np.broadcast_to(rows, corner_keys.shape).T[is_new.T], corner_keys.T[is_new.T]


def get_representative_points(geometries: GeometryArray) -> tuple[FloatArray, FloatArray]:
    x, y = shapely.get_coordinates(shapely.point_on_surface(geometries)).T
    return x, y


def is_inside_area(
    area: shapely.Geometry, bounds: FloatArray, get_polygons: Callable[[IndexArray], GeometryArray]
) -> BoolArray:
    """Return a mask of the footprints whose representative point lies in `area`.

    Only those near its border are parsed, by `get_polygons(rows)`; `bounds` decides the rest.
    """
    result = np.zeros(len(bounds), bool)
    rows = np.flatnonzero(arrays.intersects_box(bounds, area.bounds))
    if not len(rows):
        return result
    margin = 3e-4
    west, south, east, north = bounds[rows].T
    window = shapely.box(*arrays.get_envelope(bounds[rows])).buffer(3 * margin, join_style="mitre")
    shapely.prepare(area)
    if area.contains(window):
        result[rows] = True
        return result
    area = area.intersection(window)
    border = shapely.union_all(shapely.buffer(shapely.boundary(_get_parts(area)), margin * 1.05))
    shapely.prepare([area, border])
    x = (west + east) / 2
    y = (south + north) / 2
    near_border = shapely.contains_xy(border, x, y) | (np.hypot(east - x, north - y) > margin)
    if near_border.any():
        x[near_border], y[near_border] = get_representative_points(get_polygons(rows[near_border]))
    result[rows] = shapely.intersects_xy(area, x, y)
    return result
