"""An input's content hash changes with its content, and with nothing else."""

import os
import shutil
from pathlib import Path

import geopandas as gpd
import pytest
import rasterio
from osgeo import gdal
from qgis.core import QgsRasterLayer, QgsVectorLayer

from earthpv_qgis.storage import content_hash
from earthpv_qgis.storage.content_hash import hash_source
from tests.helpers import (
    UTM,
    make_box,
    make_flat_image,
    make_noisy_image,
    write_raster,
    write_vector,
)

pytestmark = pytest.mark.filterwarnings("ignore:Neither gdal", "ignore:.*saveStyleToDatabase")
ROOFS = [make_box(20 * i, 0, 9, 9) for i in range(5)]


@pytest.fixture(autouse=True)
def cache_every_hash(monkeypatch, tmp_path_factory):
    """Cache recent files too, or a stale cache entry could never be observed."""
    monkeypatch.setattr(content_hash, "MTIME_RESOLUTION_S", 0)
    monkeypatch.setattr(content_hash, "MIN_PERSISTED_BYTES", 0)
    monkeypatch.setenv("EARTHPV_CACHE", str(tmp_path_factory.mktemp("cache")))


def test_a_missing_source_has_no_hash(tmp_path):
    assert hash_source(tmp_path) is None
    assert hash_source(tmp_path / "a.gpkg") is None
    assert hash_source(f"{write_vector(tmp_path / 'a.gpkg', ROOFS, UTM)}|layername=b") is None


def test_a_directory_hash_ignores_location_and_non_data_files(tmp_path):
    write_raster(tmp_path / "a" / "deep" / "tile.tif", make_noisy_image())
    write_vector(tmp_path / "a" / "roofs.shp", ROOFS, UTM)
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b #1", copy_function=shutil.copyfile)
    for name in ("Thumbs.db", ".DS_Store", "roofs.qix", "notes.txt"):
        (copy / name).write_text("clutter")
    assert hash_source(copy) == hash_source(tmp_path / "a")
    write_raster(copy / "more.tif", make_noisy_image())
    assert hash_source(copy) != hash_source(tmp_path / "a")


@pytest.mark.local_disk
def test_a_geopackage_changes_with_saved_edits_alone(qgis_app, tmp_path):
    path = write_vector(tmp_path / "a.gpkg", ROOFS, UTM)
    before = hash_source(path)
    layer = QgsVectorLayer(str(path))
    layer.saveStyleToDatabase("mine", "", True, "")
    layer.startEditing()
    layer.deleteFeature(1)
    assert hash_source(path) == before
    layer.commitChanges(stopEditing=False)
    assert Path(f"{path}-wal").stat().st_size
    edited = hash_source(path)
    assert edited != before
    layer.rollBack()
    del layer
    assert hash_source(path) == edited
    assert [file.name for file in tmp_path.iterdir()] == ["a.gpkg"]


def test_each_layer_of_a_file_has_its_own_hash(tmp_path):
    path = write_vector(tmp_path / "a.gpkg", ROOFS, UTM)
    before = hash_source(f"{path}|layername=a")
    gpd.read_file(path)[:2].to_file(path, layer="b")
    assert hash_source(f"{path}|layername=a") == before != hash_source(f"{path}|layername=b")


@pytest.mark.parametrize("suffix", [".dbf", ".prj"])
def test_a_shapefile_hash_covers_its_sidecars(tmp_path, suffix):
    path = write_vector(tmp_path / "a.shp", ROOFS, UTM, kind=list("aaaaa"))
    other = write_vector(tmp_path / "b.shp", ROOFS, "EPSG:32642", kind=list("aaaab"))
    before = hash_source(path)
    shutil.copy(other.with_suffix(suffix), path.with_suffix(suffix))
    assert hash_source(path) != before


def test_a_vrt_hash_covers_nested_sources(tmp_path):
    tile = write_raster(tmp_path / "a" / "R&D" / "tile.tif", make_noisy_image())
    inner, outer = (str(tmp_path / "a" / name) for name in ("inner.vrt", "outer.vrt"))
    gdal.BuildVRT(inner, [str(tile)]).Close()
    gdal.BuildVRT(outer, [inner]).Close()
    before = hash_source(outer)
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert hash_source(moved / "outer.vrt") == before
    write_raster(moved / "R&D" / "tile.tif", make_noisy_image(seed=1))
    assert hash_source(moved / "outer.vrt") != before


def test_a_raster_hash_ignores_aux_statistics_but_covers_aux_scale(qgis_app, tmp_path):
    path = write_raster(tmp_path / "a.tif", make_noisy_image())
    before = hash_source(path)
    layer = QgsRasterLayer(str(path))
    layer.dataProvider().bandStatistics(1)
    del layer
    assert "STATISTICS_" in Path(f"{path}.aux.xml").read_text()
    assert hash_source(path) == before
    band = '<PAMRasterBand band="1"><Scale>0.5</Scale></PAMRasterBand>'
    Path(f"{path}.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
    with rasterio.open(path) as file:
        assert file.scales[0] == 0.5
    assert hash_source(path) != before


def test_a_file_overwritten_with_the_same_size_and_time_is_noticed(tmp_path):
    path = write_raster(tmp_path / "a.tif", make_flat_image())
    other = write_raster(tmp_path / "b.tif", make_flat_image() + 1)
    before, stat = hash_source(path), path.stat()
    path.write_bytes(other.read_bytes())
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert path.stat().st_size == stat.st_size
    assert hash_source(path) == hash_source(other) != before


def test_an_unchanged_file_is_not_read_again_after_a_restart(tmp_path, monkeypatch):
    write_raster(tmp_path / "a.tif", make_flat_image())
    write_vector(tmp_path / "a.gpkg", ROOFS, UTM)
    before = hash_source(tmp_path)
    monkeypatch.setattr(content_hash, "_memory_cache", {})
    monkeypatch.setattr(content_hash, "hashlib", None)
    assert hash_source(tmp_path) == before
