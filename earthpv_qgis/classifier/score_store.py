"""A scored region: one GeoParquet file per cell, and a manifest that marks it complete."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import shapely

from ..core.arrays import Box, FloatArray, GeometryArray, IndexArray
from ..core.errors import FormatError, InputError
from ..core.memo import NO_MEMO, Memo
from ..events.migrations import upgrade_scored_area, upgrade_scores_manifest
from ..geometry import wkb as wkbs
from ..geometry.cells import format_cell_name, parse_cell_name
from ..geometry.footprints import Footprints, format_building_ids, hash_footprints
from ..storage.atomic_write import CELL_NAME_PATTERN, stage_file
from ..storage.disk_space import translate_disk_full
from ..storage.documents import (
    CELL_FILE_PATTERN,
    MANIFEST_FILE,
    Document,
    DocumentFormat,
    get_cell_path,
)
from ..storage.file_operations import STAGING_PREFIX, delete_file, flush_file, move_path
from ..storage.overwrite_protection import require_absent
from ..storage.vector_writer import GEOMETRY_COLUMN, write_footprints, write_geoparquet
from .features import BAND_MEAN_COLUMNS

SCORES_FORMAT = DocumentFormat(
    "earthpv-scores",
    1,
    "Choose a directory that Score a region wrote.",
    upgrade=upgrade_scores_manifest,
)
AREA_FILE = "area.wkt"
_RERUN_REMEDY = "Run Score a region again into the same directory: it redoes only missing cells."


@dataclass(frozen=True)
class CellRecord:
    """The metadata of a scored cell, available without reading its roofs."""

    cell: str
    digest: str
    """A hash of all inputs; a resumed run keeps the file only if it is unchanged."""
    buildings: int
    scored: int
    flagged: int
    covered_km2: float
    """The part of the cell that lies in the area and has imagery."""
    bounds: Box | None
    repaired: int
    skipped: int
    duplicates: int
    measured: str = ""
    """A hash of the footprints and imagery alone. Empty if the file stores no band means."""

    @property
    def key(self) -> int:
        return parse_cell_name(self.cell)

    @property
    def density(self) -> float:
        """Buildings per km² over the covered part."""
        return self.scored / self.covered_km2 if self.covered_km2 > 0 else float("nan")

    def to_metadata(self) -> Document:
        return {"earthpv": SCORES_FORMAT.add_header(asdict(self))}


def claim_scores_directory(directory: Path) -> bool:
    """Return whether `directory` holds complete scores; raise if it holds foreign files."""
    if manifest := SCORES_FORMAT.read_existing(directory / MANIFEST_FILE):
        return bool(manifest.get("complete"))
    cells = list(directory.glob(CELL_FILE_PATTERN))
    if not all(map(_read_cell_metadata, cells)):
        raise InputError(
            f"{directory} holds per-cell files that are not scores. Choose a new directory."
        )
    require_absent(directory, [] if cells else [AREA_FILE])
    return False


def _read_cell_metadata(path: Path) -> bytes | None:
    try:
        return (pq.read_metadata(path).metadata or {}).get(b"earthpv")
    except pa.ArrowException:
        return None


def write_cell(
    directory: Path,
    record: CellRecord,
    roofs: Footprints,
    identity: IndexArray,
    score: FloatArray,
    sppi: FloatArray,
    means: FloatArray | None = None,
) -> None:
    bands = {} if means is None else dict(zip(BAND_MEAN_COLUMNS, means.T, strict=True))
    columns = {
        "building_id": format_building_ids(identity),
        "cell": pa.repeat(record.cell, len(roofs)),
        "roof_area_m2": roofs.area_m2,
        "p_roofclf": pa.array(score, from_pandas=True),
        "sppi": pa.array(sppi, from_pandas=True),
    }
    with _stage_cell_file(directory, record.cell) as staging_path:
        write_footprints(staging_path, pa.table(columns | bands), roofs, record.to_metadata())


def rewrite_cell(
    directory: Path, record: CellRecord, table: pa.Table, score: FloatArray, sppi: FloatArray
) -> None:
    """Write a cell's `table` with another model's `score` and `sppi`."""
    for name, values in (("p_roofclf", score), ("sppi", sppi)):
        index = table.schema.get_field_index(name)
        table = table.set_column(index, name, pa.array(values, from_pandas=True))
    column = json.loads(table.schema.metadata[b"geo"])["columns"][GEOMETRY_COLUMN]
    with _stage_cell_file(directory, record.cell) as staging_path:
        write_geoparquet(staging_path, table, column, record.to_metadata())


@contextmanager
def _stage_cell_file(directory: Path, cell: str) -> Iterator[Path]:
    """Write a cell atomically, without a lock: the run has locked `directory` already."""
    staging_path = directory / f"{STAGING_PREFIX}{cell}"
    try:
        with translate_disk_full(directory):
            directory.mkdir(parents=True, exist_ok=True)
            delete_file(staging_path)
            yield staging_path
            flush_file(staging_path)
            move_path(staging_path, get_cell_path(directory, cell))
    finally:
        delete_file(staging_path)


def remove_staging_files(directory: Path) -> None:
    """Remove the partial cell files that a killed run left in `directory`."""
    for staging_path in directory.glob(STAGING_PREFIX + CELL_NAME_PATTERN):
        delete_file(staging_path)


def get_roof_bounds(table: pa.Table) -> FloatArray:
    return np.array([corner.to_numpy() for corner in table["bbox"].flatten()]).T


def write_area(directory: Path, area: shapely.Geometry | None, records: list[CellRecord]) -> None:
    """Write `area`, or if it is None the extent of the footprints in `records`."""
    area = _compute_roof_extent(records) if area is None else area
    with stage_file(directory / AREA_FILE) as staging_path:
        staging_path.write_text(shapely.to_wkt(area, rounding_precision=-1), "ascii")


def _compute_roof_extent(records: list[CellRecord]) -> shapely.Geometry:
    """Return the union of each cell's roof bounds, closing gaps of up to 2 km."""
    boxes = shapely.box(*np.array([record.bounds for record in records]).T)
    buffered = shapely.union_all(shapely.buffer(boxes, 0.01, join_style="mitre"))
    return buffered.buffer(-0.01, join_style="mitre")


def read_cell_if(
    path: Path, predicate: Callable[[CellRecord], bool]
) -> tuple[CellRecord, pa.Table] | None:
    """Read the cell file at `path` if it is intact and its record satisfies `predicate`."""
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            record = _parse_record(json.loads(file.metadata.metadata[b"earthpv"]))
            return (record, file.read(use_threads=False)) if predicate(record) else None
    except (OSError, pa.ArrowException, KeyError, TypeError, ValueError):
        return None


def _parse_record(stored: Document) -> CellRecord:
    stored = {"measured": "", **stored}
    return CellRecord(**{name: stored[name] for name in CellRecord.__dataclass_fields__})


class CellRoofs:
    """The scored roofs of one cell. Geometries and ids are loaded lazily."""

    def __init__(self, directory: Path, record: CellRecord) -> None:
        self.record = record
        self._path = get_cell_path(directory, record.cell)
        if not record.buildings:
            self.area_m2 = self.score = self.sppi = np.zeros(0)
            self.bounds: FloatArray = np.zeros((0, 4))
            return
        table = self._read_columns(["roof_area_m2", "p_roofclf", "sppi", "bbox"])
        self.area_m2, self.score, self.sppi = (table[i].to_numpy() for i in range(3))
        self.bounds = get_roof_bounds(table)

    @cached_property
    def _wkb(self) -> pa.ChunkedArray:
        return self._read_columns([GEOMETRY_COLUMN])[0]

    def get_wkb(self, rows: IndexArray) -> pa.ChunkedArray:
        return self._wkb.take(rows)

    def get_polygons(self, rows: IndexArray) -> GeometryArray:
        return wkbs.to_shapely(self.get_wkb(rows)) if len(rows) else np.empty(0, object)

    def get_identities(self) -> IndexArray:
        return hash_footprints(self.bounds, self.area_m2)

    def get_building_ids(self, rows: IndexArray) -> list[str]:
        identities = hash_footprints(self.bounds[rows], self.area_m2[rows])
        return format_building_ids(identities).to_pylist()

    def to_dataframe(self, rows: IndexArray) -> pd.DataFrame:
        """Return the roofs at `rows` with the columns that reviews and cross-checks use."""
        columns = {
            "building_id": self.get_building_ids(rows),
            "cell": self.record.cell,
            "density_per_km2": self.record.density,
            "roof_area_m2": self.area_m2[rows],
            "p_roofclf": self.score[rows],
            "geometry": self.get_polygons(rows),
        }
        return pd.DataFrame(columns)

    def _read_columns(self, columns: list[str]) -> pa.Table:
        try:
            with pq.ParquetFile(self._path, page_checksum_verification=True) as file:
                stored = json.loads(file.metadata.metadata[b"earthpv"])
                if stored["digest"] != self.record.digest:
                    raise ValueError("it comes from another run, with another model or inputs")
                return file.read(columns, use_threads=False)
        except (OSError, pa.ArrowException, KeyError, TypeError, ValueError) as error:
            raise FormatError(
                f"{self._path} is missing or damaged ({error}). {_RERUN_REMEDY}"
            ) from error


@dataclass(frozen=True)
class ScoreStore:
    """The output directory of a complete scoring run."""

    directory: Path
    manifest: Document
    cells: dict[int, CellRecord]
    memo: Memo = NO_MEMO
    """Set for an estimate, whose inputs other than the ratings are constant for this memo."""

    @classmethod
    def open(cls, directory: Path | str) -> ScoreStore:
        directory = Path(directory)
        manifest = SCORES_FORMAT.read(directory / MANIFEST_FILE)
        if not manifest.get("complete"):
            failed = ", ".join(list(manifest.get("failed", {}))[:5])
            cause = f"cells failed ({failed})" if failed else "its run did not finish"
            raise InputError(f"{directory} is incomplete: {cause}. {_RERUN_REMEDY}")
        try:
            records = [_parse_record(stored) for stored in manifest["cells"]]
            return cls(directory, manifest, {record.key: record for record in records})
        except (KeyError, TypeError, ValueError) as error:
            raise FormatError(
                f"{directory / MANIFEST_FILE} is damaged ({error}). {_RERUN_REMEDY}"
            ) from error

    def read_area(self) -> shapely.Geometry:
        """Return the extent that the run represents."""
        try:
            area = shapely.from_wkt((self.directory / AREA_FILE).read_text("ascii"))
        except (OSError, ValueError, shapely.errors.GEOSException) as error:
            raise FormatError(
                f"{self.directory / AREA_FILE} cannot be read. {_RERUN_REMEDY}"
            ) from error
        records = list(self.cells.values())
        return upgrade_scored_area(area, self.manifest, lambda: _compute_roof_extent(records))

    @property
    def has_explicit_area(self) -> bool:
        return bool(self.manifest["area_given"])

    @property
    def threshold(self) -> float:
        return self.manifest["deployment_threshold"]

    def read_roofs(self, key: int) -> CellRoofs:
        empty = CellRecord(format_cell_name(key), "", 0, 0, 0, 0, None, 0, 0, 0)
        return CellRoofs(self.directory, self.cells.get(key, empty))

    @cached_property
    def extents(self) -> tuple[IndexArray, FloatArray]:
        """The keys of the cells that have roofs, and the bounds of those roofs."""
        bounds = {key: record.bounds for key, record in self.cells.items() if record.bounds}
        keys = np.array(list(bounds), np.int64)  # square keys are derived from them
        return keys, np.array(list(bounds.values()), float).reshape(-1, 4)
