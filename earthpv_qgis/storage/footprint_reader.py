"""The single reader of footprints: any source as single-part, deduplicated roofs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeAlias, TypedDict, TypeVar

import numpy as np
import pyarrow as pa
import shapely

from ..core import arrays
from ..core.arrays import BoolArray, Box, FloatArray, IndexArray, may_intersect_boxes
from ..core.parallel import map_parallel
from ..core.progress import Progress
from ..geometry import footprints as fp
from ..geometry import wkb as wkbs
from ..geometry.antimeridian import wrap_footprints
from ..geometry.cells import get_cell_box
from ..geometry.footprints import NO_CELL, Footprints
from ..geometry.geodesy import buffer_bounds
from ..geometry.overlaps import MAX_OVERLAP_FRACTION, NEIGHBOUR_MARGIN_M
from ..geometry.source_alignment import SINGLE_SOURCE_FIELD, require_single_source
from .feature_batch import FeatureBatch
from .file_operations import delete_file, use_temporary_directory
from .osm_files import read_osm
from .roof_filter import find_exclusion_reasons, has_building_key, is_roof_field
from .vector_layers import DirectoryLayer, FileLayer, Layer

_Area: TypeAlias = shapely.Geometry | None
"""An area of interest in longitude and latitude; None means everywhere."""
Result = TypeVar("Result")
_BatchFunction: TypeAlias = Callable[[pa.BinaryArray, FloatArray], Result]
DUPLICATES_TEXT = "dropped as copies or parts of another"
MAX_BUFFERED_BYTES = 96 * 2**20


class CellPartition:
    """Buffers WKB chunks by cell, and spills them to one file per cell past MAX_BUFFERED_BYTES."""

    def __init__(self, spill_directory: Path) -> None:
        self.counts: dict[int, int] = defaultdict(int)
        self.is_single_source: Callable[[], bool] = bool
        self._spill_directory = spill_directory
        self._chunks: dict[int, list[pa.BinaryArray]] = defaultdict(list)
        self._buffered_bytes = 0

    def add(self, key: int, wkb: pa.BinaryArray) -> None:
        self.counts[key] += len(wkb)
        self._buffer(key, wkb)

    def add_neighbours(self, key: int, wkb: pa.BinaryArray) -> None:
        """Add footprints of other cells that lie along the edge of cell `key`."""
        self._buffer(~key, wkb)

    def peek(self, key: int) -> pa.BinaryArray:
        self._buffered_bytes -= sum(chunk.nbytes for chunk in self._chunks.get(key, ()))
        wkb = self.pop(key)
        self._buffer(key, wkb)
        return wkb

    def pop_neighbours(self, key: int) -> pa.BinaryArray:
        return self.pop(~key)

    def _buffer(self, key: int, wkb: pa.BinaryArray) -> None:
        self._chunks[key].append(wkb)
        self._buffered_bytes += wkb.nbytes + 1000  # plus the overhead of a chunk
        if self._buffered_bytes > MAX_BUFFERED_BYTES:
            self._spill()

    def pop(self, key: int) -> pa.BinaryArray:
        """Remove and return the footprints of cell `key`, in insertion order."""
        chunks = []
        path = self._get_spill_path(key)
        if path.exists():
            with pa.OSFile(str(path)) as file:
                while file.tell() < file.size():
                    chunks += [batch[0] for batch in pa.ipc.open_stream(file)]
            delete_file(path)
        chunks += self._chunks.pop(key, [])
        if len(chunks) == 1:
            return chunks[0]
        return pa.concat_arrays([*chunks, pa.array([], "binary")])

    def _spill(self) -> None:
        while self._chunks:
            key, chunks = self._chunks.popitem()
            batch = pa.record_batch([pa.concat_arrays(chunks)], ["wkb"])
            path = self._get_spill_path(key)
            with path.open("ab") as file, pa.ipc.new_stream(file, batch.schema) as stream:
                stream.write_batch(batch)
        self._buffered_bytes = 0

    def _get_spill_path(self, key: int) -> Path:
        return self._spill_directory / f"{key}.arrows"


class RoofCounts(TypedDict):
    buildings: int
    bounds: Box | None
    repaired: int
    skipped: int
    duplicates: int


@dataclass(frozen=True)
class CellFootprints:
    """The raw footprints of one cell."""

    wkb: pa.BinaryArray
    neighbours: pa.BinaryArray
    """Other cells' footprints along its edge."""
    extent: shapely.Geometry | None
    """The part of the cell inside the area; None for all of it."""
    is_single_source: Callable[[], bool] = bool

    @classmethod
    def from_partition(cls, cells: CellPartition, key: int, area: _Area) -> "CellFootprints":
        box = shapely.box(*get_cell_box(key))
        extent = None if area is None or area.covers(box) else area.intersection(box)
        return cls(cells.pop(key), cells.pop_neighbours(key), extent, cells.is_single_source)

    def prepare_roofs(self) -> tuple[Footprints, IndexArray, RoofCounts]:
        """Return the valid, deduplicated footprints in `extent`, their hashes, and the counts."""
        footprints = Footprints.from_wkb(self.wkb)
        in_extent = np.ones(len(footprints), bool)
        if self.extent is not None:
            in_extent = footprints.is_inside(self.extent)
        hashes = footprints.compute_hashes()
        is_unique = self._find_unique(footprints, hashes)
        require_single_source(footprints, is_unique, self.is_single_source)
        is_kept = in_extent & is_unique
        roofs = footprints.filter(is_kept)
        counts: RoofCounts = {
            "buildings": len(roofs),
            "bounds": arrays.get_envelope(roofs.bounds) if len(roofs) else None,
            "repaired": int(roofs.repaired.sum()),
            "skipped": len(self.wkb) - len(footprints),
            "duplicates": int(in_extent.sum()) - len(roofs),
        }
        return roofs, hashes[is_kept], counts

    def _find_unique(self, footprints: Footprints, hashes: IndexArray) -> BoolArray:
        """Deduplicate; the few roofs that touch a neighbour are redone apart, to avoid a copy."""
        is_unique = footprints.find_unique(hashes)
        if not len(self.neighbours) or not len(footprints):
            return is_unique
        other_bounds = fp.get_wkb_bounds(self.neighbours)
        envelope = arrays.get_envelope(footprints.bounds)
        (reaching,) = np.nonzero(arrays.intersects_box(other_bounds, envelope))
        if not len(reaching):
            return is_unique
        edge_rows = _find_edge_rows(footprints.bounds, other_bounds[reaching])
        tree = shapely.STRtree(shapely.box(*other_bounds[reaching].T))
        own, other = tree.query(shapely.box(*footprints.bounds[edge_rows].T))
        other_shapes, _ = fp.repair_polygons(wkbs.to_shapely(self.neighbours.take(reaching[other])))
        shapes = footprints.to_polygons(edge_rows[own]), other_shapes
        overlap = shapely.area(shapely.intersection(*shapes))
        if not (overlap > MAX_OVERLAP_FRACTION * shapely.area(shapes).min(axis=0)).any():
            return is_unique
        touching = edge_rows[np.unique(own)]
        windows = _add_margin(footprints.bounds[touching])
        edge_rows = _find_edge_rows(footprints.bounds, _add_margin(other_bounds))
        rows = edge_rows[may_intersect_boxes(footprints.bounds[edge_rows], windows)]
        others = self.neighbours.filter(may_intersect_boxes(other_bounds, windows))
        edge = Footprints.from_wkb(pa.concat_arrays([footprints.wkb.take(rows), others]))
        kept = edge.row[edge.find_unique(edge.compute_hashes())]
        is_unique[touching] = np.isin(touching, rows[kept[kept < len(rows)]])
        return is_unique


def _add_margin(bounds: FloatArray) -> FloatArray:
    return buffer_bounds(bounds, NEIGHBOUR_MARGIN_M)


def _find_edge_rows(bounds: FloatArray, boxes: FloatArray) -> IndexArray:
    """Return the rows of a cell's `bounds` that may intersect the `boxes` around its edge."""
    west, south, east, north = arrays.get_envelope(bounds)

    def get_depth(sides: FloatArray) -> FloatArray:
        across = np.minimum(sides[:, 0] - west, east - sides[:, 2])
        return np.minimum(across, np.minimum(sides[:, 1] - south, north - sides[:, 3]))

    inner_sides = boxes[:, [2, 3, 0, 1]]
    rows = np.flatnonzero(get_depth(bounds) <= get_depth(inner_sides).max())
    return rows[may_intersect_boxes(bounds[rows], boxes)]


def get_part_bounds(area: shapely.Geometry) -> FloatArray:
    parts = shapely.get_parts(area)
    return shapely.bounds(parts[~shapely.is_empty(parts)])


def map_footprints(
    function: _BatchFunction[Result], layer: Layer, near: FloatArray | None, progress: Progress
) -> Iterator[Result]:
    """Yield `function(wkb, bounds)` for each batch of single-part footprints, in parallel."""

    def process_batch(batch: FeatureBatch) -> tuple[Result, float]:
        wkb, bounds = wrap_footprints(fp.explode_footprints(batch.to_lonlat()))
        return function(wkb, bounds), batch.fraction_read

    batches = iter_building_batches(layer, near, progress)
    for result, fraction_read in map_parallel(process_batch, batches, progress):
        yield result
        progress.report(fraction_read)


def read_footprints_near(
    layer: Layer, boxes: FloatArray, progress: Progress
) -> tuple[Footprints, int]:
    """Return the deduplicated roofs that may intersect `boxes`, and the count of invalid rows."""
    windows = _add_margin(boxes)

    def filter_batch(wkb: pa.BinaryArray, bounds: FloatArray) -> pa.BinaryArray:
        return wkb.filter(may_intersect_boxes(bounds, windows))

    chunks = map_footprints(filter_batch, layer, windows, progress)
    wkb = pa.concat_arrays([pa.array([], "binary"), *chunks])
    footprints = Footprints.from_wkb(wkb)
    is_near = may_intersect_boxes(footprints.bounds, boxes)
    is_unique = footprints.find_unique(footprints.compute_hashes())
    require_single_source(footprints, is_unique, partial(declares_single_source, layer))
    if dropped := int((is_near & ~is_unique).sum()):
        progress.say(f"Buildings {DUPLICATES_TEXT}: {dropped:,}.")
    return footprints.filter(is_near & is_unique), len(wkb) - len(footprints)


def declares_single_source(layer: Layer) -> bool:
    """Return whether `layer` has the field SINGLE_SOURCE_FIELD."""
    for batch in layer.iter_batches(lambda name: name.lower() == SINGLE_SOURCE_FIELD):
        return SINGLE_SOURCE_FIELD in map(str.lower, batch.fields.column_names)
    return False


def partition_layer(cells: CellPartition, layer: Layer, region: _Area, progress: Progress) -> int:
    """Add the footprints of `layer` to `cells`; return how many belong to no cell."""
    cells.is_single_source = partial(declares_single_source, layer)

    def split_batch(wkb: pa.BinaryArray, bounds: FloatArray) -> list[tuple[int, pa.Array, bool]]:
        keys = fp.assign_cells(wkb, bounds)
        chunks = [
            (key, wkb if len(rows) == len(wkb) else wkb.take(rows), True)
            for key, rows in arrays.group_indices(keys)
        ]
        near, adjacent_keys = fp.find_adjacent_cells(bounds, keys, NEIGHBOUR_MARGIN_M)
        chunks += [
            (key, wkb.take(near[rows]), False) for key, rows in arrays.group_indices(adjacent_keys)
        ]
        return chunks

    skipped_count = 0
    in_area: dict[int, bool] = {}
    near = None if region is None else _add_margin(get_part_bounds(region))
    for chunks in map_footprints(split_batch, layer, near, progress):
        for key, wkb, is_own in chunks:
            if key not in in_area:
                in_area[key] = region is None or region.intersects(shapely.box(*get_cell_box(key)))
            if key == NO_CELL:
                skipped_count += len(wkb)
            elif in_area[key]:
                (cells.add if is_own else cells.add_neighbours)(key, wkb)
    return skipped_count


def iter_cell_footprints(
    layer: Layer, region: _Area, progress: Progress
) -> Iterator[tuple[int, Footprints, IndexArray, RoofCounts]]:
    """Yield each cell's key with its `CellFootprints.prepare_roofs()`, in bounded memory."""
    with use_temporary_directory() as directory:
        cells = CellPartition(directory)
        skipped_count = partition_layer(cells, layer, region, progress.subrange(0, 0.5))
        keys = sorted(cells.counts)
        tasks = (CellFootprints.from_partition(cells, key, region) for key in keys)
        results = map_parallel(CellFootprints.prepare_roofs, tasks, progress)
        for index, (roofs, hashes, counts) in enumerate(results):
            if index == 0:
                counts["skipped"] += skipped_count
            yield keys[index], roofs, hashes, counts
            progress.report(0.5 + 0.5 * (index + 1) / len(keys))


def iter_roof_centres(
    layer: Layer, near: FloatArray | None, progress: Progress
) -> Iterator[FloatArray]:
    """Yield the lon-lat box centres of the roofs in the boxes `near`, one cell at a time."""
    region = None if near is None else shapely.union_all(shapely.box(*_add_margin(near).T))
    for _, roofs, _, _ in iter_cell_footprints(layer, region, progress):
        west, south, east, north = roofs.bounds.T
        yield np.array([west + east, south + north]) / 2


def iter_building_batches(
    layer: Layer, near: FloatArray | None, progress: Progress
) -> Iterator[FeatureBatch]:
    """Yield the batches of `layer` without the features that have no roof, and log their count."""
    exclusions: Counter[str] = Counter()
    for batch in _iter_tagged_batches(layer, near, progress):
        if batch.fields.num_columns and len(batch.wkb):
            reasons = find_exclusion_reasons(batch.fields)
            is_roof = reasons == ""
            exclusions.update(reasons[~is_roof])
            batch = replace(batch, wkb=batch.wkb.filter(is_roof), fields=pa.table({}))
        yield batch
    if exclusions:
        counts = "; ".join(f"{count:,} {reason}" for reason, count in exclusions.most_common())
        progress.warn(f"Left out of the footprints: {counts}.")


def _iter_tagged_batches(
    layer: Layer, near: FloatArray | None, progress: Progress
) -> Iterator[FeatureBatch]:
    if isinstance(layer, DirectoryLayer):
        layer.log_skipped_files(progress)
        return layer.chain_batches(near, lambda file: _iter_tagged_batches(file, near, progress))
    if isinstance(layer, FileLayer) and not layer.is_citygml and (data := read_osm(layer.source)):
        features = list(data.iter_features(has_building_key, layer.source))
        return iter([layer.build_osm_batch(features, is_roof_field)])
    if isinstance(layer, FileLayer) and layer.is_osm_pbf:
        layer = replace(layer, layer="multipolygons")
    return layer.iter_batches(is_roof_field, near)
