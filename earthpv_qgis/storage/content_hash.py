"""Content hashes of inputs, independent of their location and file times, and their cache."""

import hashlib
import os
import sqlite3
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ..core.errors import FormatError
from ..geometry.hashing import hash_strings
from .atomic_write import recover_directory
from .documents import read_json
from .sidecars import list_sidecars, list_vrt_sources
from .user_cache import get_cache_directory

_IGNORED_SUFFIXES = (
    *("-wal", "-shm", "-journal", ".aux.xml", ".ovr", ".qix", ".sbn", ".sbx", ".gfs"),
    *(".qml", ".qmd", ".qgz", ".qgs", ".qgs~", ".txt", ".md", ".pdf", ".html", ".docx"),
    *("thumbs.db", "desktop.ini"),
)
"""Caches, styles and notes that may lie in a data directory."""
_QGIS_TABLES = "layer_styles", "qgis_projects"
_CHUNK_BYTES = 2**20
_CHUNK_ROWS = 2048
MTIME_RESOLUTION_S = 2.0
"""File times can be this coarse, so a younger file may change again without showing it."""
MIN_PERSISTED_BYTES = 2**20
"""A smaller file is read about as fast as it is looked up on disk."""
_MAX_ENTRIES = 200_000


def hash_source(source: Path | str) -> str | None:
    """Hash `source`: a file, `file|layername=name` or a directory. Return None if absent.

    The hash covers sidecars, the sources of a VRT, and edits in a GeoPackage's write-ahead log.
    """
    name, _, layer = str(source).partition("|layername=")
    path = Path(name)
    if path.is_dir():
        recover_directory(path)
        return _hash_directory(path)
    return _hash_dataset(path, layer)


def _hash_directory(directory: Path) -> str | None:
    parts = []
    for path in directory.rglob("*"):
        name = path.relative_to(directory).as_posix()
        is_hidden = "/." in f"/{name}"
        if is_hidden or name.lower().endswith(_IGNORED_SUFFIXES) or not path.is_file():
            continue
        if name == "manifest.json":
            content = _hash_manifest(path)
        elif name.lower().endswith(".vrt"):
            content = str(_hash_dataset(path))
        else:  # its sidecars are in the directory too
            content = str(_hash_content(path))
        parts.append(f"{name} {content}")
    return hash_strings(sorted(parts)) if parts else None


def _hash_manifest(path: Path) -> str:
    """Hash only the manifest's state and area, ignoring its provenance."""
    try:
        manifest = read_json(path, "")
    except FormatError:
        return _hash_bytes(path)
    return f"{manifest.get('complete')} {manifest.get('area')}"


def _hash_dataset(path: Path, layer: str = "") -> str | None:
    if (file_hash := _hash_with_sidecars(path, layer)) is None:
        return None
    tiles = [str(_hash_with_sidecars(tile)) for tile in list_vrt_sources(path)]
    return hash_strings([file_hash, *tiles])


def _hash_with_sidecars(path: Path, layer: str = "") -> str | None:
    if not path.is_file() or (content_hash := _hash_content(path, layer)) is None:
        return None
    sidecars = [other.suffix.lower() + _hash_bytes(other) for other in list_sidecars(path)]
    return hash_strings([content_hash, *sidecars])


def _hash_content(path: Path, layer: str = "") -> str | None:
    if path.suffix.lower() == ".gpkg":
        return _hash_geopackage(path, layer)
    aux_path = Path(f"{path}.aux.xml")
    overrides = ""
    if aux_path.is_file():
        overrides = _get_cached_hash("notes", [aux_path, path], lambda: _read_aux_overrides(path))
    return hash_strings([layer, _hash_bytes(path), overrides])


def _hash_bytes(path: Path) -> str:
    def compute_hash() -> str:
        hasher = hashlib.sha256()
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                hasher.update(chunk)
        return hasher.hexdigest()

    return _get_cached_hash("bytes", [path], compute_hash)


def _hash_geopackage(path: Path, layer: str) -> str | None:
    """Hash the rows, since QGIS rewrites bytes of a GeoPackage that it only opens."""
    journal = Path(f"{path}-wal")
    files = [path, journal] if journal.is_file() and journal.stat().st_size else [path]
    try:
        return (
            _get_cached_hash(f"rows of {layer}", files, lambda: _hash_tables(path, layer)) or None
        )
    except sqlite3.DatabaseError:
        # The reader will report the corruption. Until then the hash must match no other content.
        return hash_strings(map(_hash_bytes, files))


def _hash_tables(path: Path, layer: str) -> str:
    # A read-only connection would leave a -wal behind, which signals that the file is being edited.
    with closing(sqlite3.connect(path, timeout=30)) as db:
        db.text_factory = bytes
        db.execute("BEGIN")
        tables = db.execute(
            "SELECT table_name, definition FROM gpkg_contents "
            "LEFT JOIN gpkg_geometry_columns AS shapes USING (table_name) "
            "LEFT JOIN gpkg_spatial_ref_sys AS systems ON systems.srs_id = shapes.srs_id "
            "WHERE ?1 = '' OR table_name = ?1 COLLATE NOCASE ORDER BY gpkg_contents.rowid",
            [layer],
        ).fetchall()
        parts = [
            f"{crs!r} {_hash_rows(db, name.decode())}"
            for name, crs in tables
            if name.decode() not in _QGIS_TABLES
        ]
    return hash_strings(parts) if parts else ""


def _hash_rows(db: sqlite3.Connection, table: str) -> str:
    quoted = table.replace('"', '""')
    rows = db.execute(f'SELECT * FROM "{quoted}"')  # nosec B608
    hasher = hashlib.sha256(ascii([column[0] for column in rows.description]).encode())
    while chunk := rows.fetchmany(_CHUNK_ROWS):
        for values in zip(*chunk, strict=True):
            is_binary = set(map(type, values)) == {bytes}
            hasher.update(b"\0\1".join(values) if is_binary else ascii(values).encode())
    return hasher.hexdigest()


def _read_aux_overrides(path: Path) -> str:
    """Return the header values that a raster's .aux.xml overrides, ignoring band statistics."""
    import rasterio
    from rasterio.errors import RasterioError

    def read_header() -> list[object]:
        with rasterio.open(path, sharing=False) as file:
            tags = [
                sorted(tag for tag in file.tags(band).items() if "STATISTICS_" not in tag[0])
                for band in (0, *file.indexes)
            ]
            bands = file.descriptions, file.scales, file.offsets, file.nodatavals
            crs = file.crs.to_wkt() if file.crs else file.crs
            return [crs, file.transform[:6], *bands, tags]

    try:
        with_aux = read_header()
        with rasterio.Env(GDAL_PAM_ENABLED=False):
            without_aux = read_header()
    except RasterioError:
        return ""
    pairs = zip(map(ascii, with_aux), map(ascii, without_aux), strict=True)
    return "".join(new for new, old in pairs if new != old)


class _Entry(NamedTuple):
    state: str
    """The sizes, times and inodes of the files when they were hashed."""
    value: str


_memory_cache: dict[str, _Entry] = {}


def _get_cached_hash(namespace: str, files: list[Path], compute: Callable[[], str]) -> str:
    """Return the cached result of `compute`, calling it only if `files` may have changed."""
    key = f"{namespace} {os.path.abspath(files[0])!a}"
    stats = list(map(_stat_file, files))
    # Unlike mtime, ctime cannot be set by a program.
    state = str([(s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for s in stats])
    is_large = sum(stat.st_size for stat in stats) >= MIN_PERSISTED_BYTES
    entry = _memory_cache.get(key)
    if is_large and (entry is None or entry.state != state):
        entry = _load_entry(key)
    if entry and entry.state == state:
        _memory_cache[key] = entry
        return entry.value
    times = [timestamp for stat in stats for timestamp in (stat.st_mtime, stat.st_ctime)]
    is_stable = all(abs(time.time() - timestamp) >= MTIME_RESOLUTION_S for timestamp in times)
    value = compute()
    if is_stable:
        _memory_cache[key] = _Entry(state, value)
        if is_large:
            _store_entry(key, state, value)
    return value


def _stat_file(path: Path) -> os.stat_result:
    if sys.platform != "win32":
        return path.stat()  # closing a file here would drop the locks that QGIS holds on it
    with path.open("rb") as file:  # only an open file reports its ctime on Windows
        return os.fstat(file.fileno())


def _load_entry(key: str) -> _Entry | None:
    with suppress(OSError, sqlite3.Error), _open_cache() as db:
        row = db.execute("SELECT state, value FROM digests WHERE key = ?", [key]).fetchone()
        return _Entry(*row) if row else None
    return None


def _store_entry(key: str, state: str, value: str) -> None:
    with suppress(OSError, sqlite3.Error), _open_cache() as db:
        row = db.execute("REPLACE INTO digests VALUES (?, ?, ?)", [key, state, value]).lastrowid
        db.execute("DELETE FROM digests WHERE rowid < ? - ?", [row, _MAX_ENTRIES])


@contextmanager
def _open_cache() -> Iterator[sqlite3.Connection]:
    """Open the per-user cache database. Losing it costs only time."""
    directory = get_cache_directory()
    directory.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(directory / "digests-1.sqlite", timeout=1)) as db, db:
        db.execute("PRAGMA synchronous = OFF")
        db.execute("CREATE TABLE IF NOT EXISTS digests (key TEXT PRIMARY KEY, state, value)")
        yield db
