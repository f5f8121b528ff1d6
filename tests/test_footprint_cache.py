"""The cache of sorted footprints: hits, invalidation, eviction, crashes and concurrent use."""

import errno
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import geopandas as gpd
import numpy as np
import pytest
import shapely

from earthpv_qgis.classifier import footprint_cells
from earthpv_qgis.classifier.footprint_cells import open_roofs
from earthpv_qgis.core.errors import Cancelled, FormatError
from earthpv_qgis.core.progress import SILENT, Progress
from earthpv_qgis.storage import user_cache
from earthpv_qgis.storage.user_cache import open_cache_entry
from earthpv_qgis.storage.vector_layers import FileLayer
from tests.helpers import UTM, make_box, write_vector

pytestmark = pytest.mark.windows
ROOFS = [make_box(40 * index, 0, 10, 10 + index) for index in range(6)]


@pytest.fixture(autouse=True)
def entries(monkeypatch, tmp_path):
    monkeypatch.setenv(user_cache.CACHE_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache" / "entries"


@pytest.fixture
def reads(monkeypatch):
    """The layers that were read, as opposed to found in the cache."""
    layers = []
    iter_cells = footprint_cells.iter_cell_footprints

    def record_read(layer, *arguments):
        layers.append(layer)
        return iter_cells(layer, *arguments)

    monkeypatch.setattr(footprint_cells, "iter_cell_footprints", record_read)
    return layers


def read_roof_ids(buildings, area=None, progress=SILENT):
    with open_roofs(None, None, buildings, area, progress) as (store, _):
        cells = map(store.read_roofs, store.cells)
        return sorted(np.concatenate([cell.get_identities() for cell in cells]).tolist())


def open_entry(key, byte_count=10):
    return open_cache_entry(
        lambda: key, lambda path: (path / "data").write_bytes(bytes(byte_count))
    )


def is_hit(key, byte_count=10):
    with open_entry(key, byte_count) as entry:
        return entry.is_hit


def list_keys(entries):
    return sorted(path.name.split("-")[0] for path in entries.glob("*-*"))


def test_a_hit_gives_the_same_roofs_and_log(tmp_path, reads):
    directory = tmp_path / "a" / "roofs"
    directory.mkdir(parents=True)
    tags = ["yes"] * 6 + ["no"]
    write_vector(directory / "a.gpkg", [ROOFS[0], *ROOFS], UTM, building=tags)
    (directory / "notes.pdf").touch()
    results = []
    for source in (directory, shutil.copytree(directory, tmp_path / "b" / "roofs")):
        infos, warnings = [], []
        ids = read_roof_ids(source, progress=Progress(say=infos.append, warn=warnings.append))
        results.append((ids, infos, warnings))
    assert len(reads) == 1 and results[0] == results[1]
    assert list(map(len, results[0])) == [5, 1, 2]
    with open_roofs(None, None, source, None, SILENT) as (store, _):
        assert store.manifest["inputs"]["buildings"] == source


def test_each_input_is_part_of_the_key(tmp_path, reads):
    path = write_vector(tmp_path / "roofs.shp", ROOFS, UTM, building=["yes"] * 6)
    original = read_roof_ids(path)
    area = write_vector(tmp_path / "area.gpkg", [make_box(-5, -5, 100, 50)], UTM)
    assert len(read_roof_ids(path, area)) == 3
    assert not set(read_roof_ids(FileLayer(path, crs="EPSG:32644"))) & set(original)
    assert read_roof_ids(path) == original and len(reads) == 3
    other = write_vector(tmp_path / "other.shp", ROOFS, UTM, building=["yes"] * 5 + ["no"])
    shutil.copyfile(other.with_suffix(".dbf"), path.with_suffix(".dbf"))
    assert len(read_roof_ids(path)) == 5
    for count in (2, 4):
        table = gpd.GeoDataFrame(geometry=ROOFS[:count], crs=UTM)
        table.to_file(tmp_path / "layers.gpkg", layer=f"first_{count}")
    for count in (2, 4):
        assert len(read_roof_ids(f"{tmp_path / 'layers.gpkg'}|layername=first_{count}")) == count


def test_other_code_does_not_reuse_an_entry(tmp_path, reads, monkeypatch):
    path = write_vector(tmp_path / "roofs.parquet", ROOFS, UTM)
    read_roof_ids(path)
    monkeypatch.setattr(footprint_cells, "_hash_reader_code", lambda: "another release")
    read_roof_ids(path)
    assert len(reads) == 2


def test_sources_without_a_complete_hash_are_read_each_time(tmp_path, entries):
    """A directory's hash skips .txt files, which may hold footprints."""
    table = gpd.GeoDataFrame(geometry=ROOFS, crs=UTM)
    assert len(read_roof_ids(table)) == 6
    (tmp_path / "roofs").mkdir()
    write_vector(tmp_path / "roofs" / "a.gpkg", ROOFS[:1], UTM)
    for count in (2, 3):
        rows = [f'1,"{wkt}"' for wkt in shapely.to_wkt(table.to_crs(4326).geometry[1:count])]
        (tmp_path / "roofs" / "b.txt").write_text("\n".join(["id,geometry", *rows]), "utf-8")
        assert len(read_roof_ids(tmp_path / "roofs")) == count
    assert not entries.exists()


def test_an_input_that_changes_during_the_build_is_not_cached(entries):
    keys = iter("ab")
    with open_cache_entry(lambda: next(keys), lambda path: (path / "data").touch()) as entry:
        assert (entry.directory / "data").exists()
    assert list_keys(entries) == []


@pytest.mark.parametrize("name", ["data", ".index"])
def test_a_truncated_entry_is_rebuilt(entries, name):
    is_hit("a")
    next(entries.glob(f"a-*/{name}")).write_bytes(b"")
    assert [is_hit("a"), is_hit("a")] == [False, True] and list_keys(entries) == ["a"]


@pytest.mark.parametrize(("error", "expected"), [(FormatError, False), (Cancelled, True)])
def test_only_a_format_error_of_the_reader_discards_an_entry(error, expected):
    with pytest.raises(error), open_entry("a"):
        raise error("")
    assert is_hit("a") == expected


def test_the_least_recently_used_are_evicted_unless_in_use(entries, monkeypatch):
    monkeypatch.setattr(user_cache, "MAX_CACHE_BYTES", 25)
    assert [is_hit(key) for key in "abac"] == [False, False, True, False]
    assert list_keys(entries) == ["a", "c"]
    with open_entry("d", byte_count=30) as entry:
        assert is_hit("d") and (entry.directory / "data").stat().st_size == 30
    assert list_keys(entries) == ["a", "c"]
    monkeypatch.setattr(user_cache, "MAX_ENTRY_COUNT", 1)
    assert is_hit("a") and list_keys(entries) == ["a"]


def test_concurrent_builds_both_succeed():
    barrier = Barrier(2, timeout=10)

    def build(directory):
        barrier.wait()
        (directory / "data").write_bytes(b"cells")

    def read_data(_):
        with open_cache_entry(lambda: "a", build) as entry:
            return (entry.directory / "data").read_bytes()

    with ThreadPoolExecutor(2) as executor:
        assert list(executor.map(read_data, range(2))) == [b"cells"] * 2
    assert is_hit("a")


def test_the_build_of_another_process_is_evicted_only_once_it_is_killed(entries):
    script = (
        "from earthpv_qgis.storage.user_cache import open_cache_entry\n"
        "with open_cache_entry(lambda: 'a', lambda path: input('building\\n')): pass"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        assert process.stdout.readline() == b"building\n"
        assert not is_hit("a") and list_keys(entries) == ["a", "a"]
        process.kill()
    assert is_hit("a") and list_keys(entries) == ["a"]


def test_an_unusable_or_full_cache_costs_only_time(tmp_path, entries, monkeypatch):
    def build(directory):
        (directory / "data").touch()
        if directory.parent == entries:
            raise OSError(errno.ENOSPC, "No space left on device")

    with open_cache_entry(lambda: "a", build) as entry:
        assert (entry.directory / "data").exists() and list_keys(entries) == []
    path = write_vector(tmp_path / "roofs.parquet", ROOFS, UTM)
    monkeypatch.setenv(user_cache.CACHE_VARIABLE, str(path))
    assert len(read_roof_ids(path)) == 6
