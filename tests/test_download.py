"""Block reuse, budgets, fallback scenes and unreliable connections. The scenes are simulated."""

import json
import math
import re
import time
from collections import Counter
from contextlib import closing
from itertools import count
from types import SimpleNamespace

import geopandas as gpd
import numpy as np
import pytest
import rasterio
import rasterio.shutil
import shapely
from distributed import LocalCluster
from rasterio.warp import Resampling, reproject

from earthpv_qgis.core.errors import Cancelled, InputError, ServiceError
from earthpv_qgis.core.progress import SILENT, Progress
from earthpv_qgis.geometry.geodesy import LONLAT, get_transform, transform_geometries
from earthpv_qgis.imagery import block_cache, budget, download, download_progress, recipe
from earthpv_qgis.imagery.band_file import Asset, BandFile
from earthpv_qgis.imagery.bands import BANDS
from earthpv_qgis.storage.http import HttpClient
from earthpv_qgis.workflows.fetching.composite import build_composite
from earthpv_qgis.workflows.score import score_region
from tests.helpers import UTM, make_flat_image, make_noisy_image, write_raster, write_vector
from tests.scenes import make_catalogue_handler, write_scene
from tests.servers import Server

SEASON = "2022-01-01", "2022-12-31"
X, Y = np.round(np.array(get_transform(LONLAT, UTM)(73.1, 30.1)) / 20) * 20
"""Where four cells meet."""
AREA = shapely.box(73.092, 30.093, 73.108, 30.107)
ONE_CELL_AREA = shapely.box(73.102, 30.101, 73.105, 30.104)


def write_scenes(directory, images, classes=5, crs=UTM, corner=(X - 1000, Y + 1000), block=128):
    """Write one scene per image. Each block costs a request, so keep `block` large."""
    classes = np.broadcast_to(classes, images[0].shape[1:])
    return [
        write_scene(directory, f"2022-03-{n + 1:02}", image, classes, crs, *corner, block=block)
        for n, image in enumerate(images)
    ]


@pytest.fixture
def build(server, tmp_path):
    def build(items=None, name="out", area=AREA, **options):
        if items:
            server.answer = make_catalogue_handler(tmp_path, items, 50)
        return build_composite(area, *SEASON, tmp_path / name, catalogue=server.url, **options)

    return build


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """One noisy scene: its request handler, and the pixels of a build without faults."""
    directory = tmp_path_factory.mktemp("reference")
    handler = make_catalogue_handler(directory, write_scenes(directory, [make_noisy_image(200)]))
    with closing(Server(handler)) as server:
        build_composite(AREA, *SEASON, directory / "out", catalogue=server.url)
    return SimpleNamespace(handler=handler, pixels=read_pixels(directory / "out"))


def count_block_requests(server):
    ranges = ((r.path, r.headers.get("Range", "bytes=0-")) for r in server.requests)
    return Counter(key for key in ranges if not key[1].startswith("bytes=0-"))


def read_pixels(directory):
    return {path.name: rasterio.open(path).read().tobytes() for path in directory.glob("*.tif")}


def read_centre_pixel(directory):
    with rasterio.open(directory / "2531_1201.tif") as file:
        return next(file.sample([(X + 300, Y + 300)]))


def test_cells_share_blocks_locally_and_on_dask(build, server, tmp_path):
    build(write_scenes(tmp_path, [make_noisy_image(200, n) for n in range(2)], block=64))
    local_requests = count_block_requests(server)
    assert len(read_pixels(tmp_path / "out")) == 4
    assert len(local_requests) > 200 and set(local_requests.values()) == {1}
    assert not (tmp_path / "out" / ".blocks").exists()
    server.requests.clear()
    options = dict(host="127.0.0.1", dashboard_address=None, preload=["earthpv_qgis"])
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        build(name="dask", scheduler=cluster.scheduler.address)
    assert count_block_requests(server) == local_requests
    assert read_pixels(tmp_path / "dask") == read_pixels(tmp_path / "out")


def test_resumed_run_fetches_only_missing_or_corrupt_blocks(build, server, tmp_path):
    build(write_scenes(tmp_path, [make_noisy_image(200, n) for n in range(2)]), "reference")
    block_count = len(count_block_requests(server))
    cache_directory = tmp_path / "out" / ".blocks"
    with pytest.raises(Cancelled):
        build(progress=Progress(is_cancelled=lambda: len(list(cache_directory.glob("*-*"))) > 30))
    cached = list(cache_directory.iterdir())
    cached[0].write_bytes(bytes(cached[0].stat().st_size))
    time.sleep(0.2)  # abandoned requests still arrive
    server.requests.clear()
    build()
    assert sum(count_block_requests(server).values()) == block_count - len(cached) + 1
    assert read_pixels(tmp_path / "out") == read_pixels(tmp_path / "reference")


@pytest.mark.parametrize("capacity", [math.inf, 0])
def test_blocks_are_evicted_after_their_last_cell(
    build, server, reference, tmp_path, monkeypatch, capacity
):
    server.answer = reference.handler
    monkeypatch.setattr(block_cache, "_MAX_BYTES", capacity)
    monkeypatch.setattr(block_cache.BlockCache, "clear", lambda self: None)
    monkeypatch.setattr(download, "_PREFETCH_CELLS", -1)
    build()
    assert not list((tmp_path / "out" / ".blocks").iterdir())
    assert read_pixels(tmp_path / "out") == reference.pixels


def test_blocks_under_cloud_are_not_fetched(build, server, tmp_path):
    classes = np.full((200, 200), 5)
    classes[:, 100:] = 9
    build(write_scenes(tmp_path, [make_noisy_image(200)], classes, block=64))
    red = [path for path, _ in count_block_requests(server) if path.endswith("B04.tif")]
    assert len(red) == 2 * 4 and not read_centre_pixel(tmp_path / "out").any()


def test_a_scene_of_the_next_zone_is_resampled_as_gdal_does(build, tmp_path):
    other = "EPSG:32642"
    x, y = np.round(np.array(get_transform(UTM, other)(X, Y)) / 20) * 20
    row, column = np.mgrid[:200, :200]
    waves = (make_flat_image(200) + 1000 + 300 * np.sin(row / 9) * np.cos(column / 7)).astype(
        "uint16"
    )
    items = write_scenes(tmp_path, [make_flat_image(200)] * 2, classes=9)
    items += write_scenes(tmp_path, [waves] * 3, crs=other, corner=(x - 1000, y + 1000))[2:]
    build(items, area=shapely.box(73.1001, 30.1001, 73.108, 30.107))
    with rasterio.open(tmp_path / "out" / "2531_1201.tif") as file:
        window = file.window(X + 100, Y + 100, X + 600, Y + 600)
        actual, grid = file.read(window=window), file.window_transform(window)
    for band in ("B04", "B11"):
        expected = np.zeros((50, 50))
        with rasterio.open(tmp_path / items[2]["id"] / f"{band}.tif") as file:
            target = dict(dst_transform=grid, dst_crs=UTM, XSCALE=1, YSCALE=1)
            reproject(rasterio.band(file, 1), expected, resampling=Resampling.bilinear, **target)
        assert actual[BANDS.index(band)] == pytest.approx(expected, abs=1.1)


@pytest.mark.parametrize(
    "options",
    [
        dict(driver="COG", blocksize=128, compress="deflate", predictor=2),
        dict(tiled=True, nbits=15, compress="deflate"),
        dict(tiled=True, bigtiff="yes", endianness="big", compress="lzw"),
        dict(tiled=True, blockxsize=16, blockysize=16),
        dict(tiled=True, compress="zstd", edited=True),
    ],
    ids=["COG", "15 bits", "BigTIFF", "long index", "header last"],
)
def test_every_tiled_tiff_encoding_matches_gdal(server, tmp_path, options):
    source = write_raster(tmp_path / "a.tif", make_noisy_image(1100)[2:3], names=None, nodata=0)
    path = tmp_path / "copy.tif"
    is_edited = options.pop("edited", False)
    rasterio.shutil.copy(source, path, **options)
    if is_edited:
        with rasterio.open(path, "r+") as file:
            file.update_tags(note="moves the header to the end" * 50)
    server.answer, client = lambda request: path, HttpClient(SILENT)
    remote = BandFile.open(client, Asset("a", f"{server.url}/a.tif", None))
    with rasterio.open(path) as file:
        windows = [window for _, window in file.block_windows()]
        for index in (0, 7, len(windows) - 1):
            assert (remote.read_block(client, index) == file.read(1, window=windows[index])).all()


@pytest.mark.parametrize("fault", ["no asset", "no file", "not an image", "damaged block"])
def test_fallback_scene_replaces_unreadable_scene(build, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(recipe, "MAX_OBSERVATIONS", 2)
    images = [make_flat_image(200) + 10 * n for n in range(3)]
    items = write_scenes(tmp_path, images, block=64 if fault == "damaged block" else 256)
    path, warnings = tmp_path / items[0]["id"] / "B11.tif", []
    if fault == "no asset":
        del items[0]["assets"]["swir16"]
    elif fault == "no file":
        path.unlink()
    elif fault == "not an image":
        path.write_text("<html>Moved</html>")
    else:
        path.write_bytes(path.read_bytes()[:-1500] + bytes(1500))
    build(items, area=ONE_CELL_AREA, progress=Progress(warn=warnings.append))
    assert (read_centre_pixel(tmp_path / "out") == make_flat_image()[:, 0, 0] + 15).all()
    assert items[0]["id"] in warnings[0]


def test_neighbours_share_blocks_of_fallback_scene(build, server, tmp_path, monkeypatch):
    monkeypatch.setattr(recipe, "MAX_OBSERVATIONS", 2)
    monkeypatch.setattr(download, "_PREFETCH_CELLS", -1)
    items = write_scenes(tmp_path, [make_noisy_image(200)] * 3)
    (tmp_path / items[0]["id"] / "SCL.tif").unlink()
    build(items)
    counts = [n for (path, _), n in count_block_requests(server).items() if items[2]["id"] in path]
    assert set(counts) == {1}


def test_server_error_does_not_trigger_fallback_scenes(build, server, tmp_path):
    items = write_scenes(tmp_path, [make_flat_image(200) + 10 * n for n in range(3)])
    default_handler = make_catalogue_handler(tmp_path, items)
    server.answer = lambda r: (503, b"") if items[0]["id"] in r.path else default_handler(r)
    with pytest.raises(ServiceError, match="HTTP 503"):
        build(area=ONE_CELL_AREA, retries=1)
    server.answer = lambda r: default_handler(r) if r.path == "/search" else (404, b"")
    with pytest.raises(ServiceError, match="HTTP 404"):
        build(area=ONE_CELL_AREA)
    (tmp_path / items[2]["id"] / "SCL.tif").unlink()
    assert build(items, area=ONE_CELL_AREA)["unreadable_scenes"] == [items[2]["id"]]
    assert (read_centre_pixel(tmp_path / "out") == make_flat_image()[:, 0, 0] + 5).all()


def test_throttled_and_broken_transfers_are_retried(build, server, reference, tmp_path):
    default_handler, counter, messages = reference.handler, count(), []
    faults = {
        3: (503, b"<Error><Code>SlowDown</Code></Error>"),
        9: (429, b"", {"Retry-After": 1}),
        20: (206, b"short", {"Content-Range": "bytes 0-4/99999999"}),
        30: (
            206,
            b"",
            {"Content-Range": "bytes 0-9/99", "Content-Length": 9, "Connection": "close"},
        ),
    }
    server.answer = lambda request: faults.get(next(counter)) or default_handler(request)
    build(progress=Progress(say=messages.append))
    assert read_pixels(tmp_path / "out") == reference.pixels
    assert sum("Trying again" in line for line in messages) == 4
    assert any("too many requests. Trying again in 1 s" in line for line in messages)


def test_timeout_applies_to_inactivity_only(server, tmp_path):
    (tmp_path / "a").write_bytes(bytes(200_000))
    server.answer, server.bits_per_s = lambda request: tmp_path / "a", 1e6
    data, _ = HttpClient(SILENT, 0, timeout_s=0.8).fetch_range(server.url, 0, 200_000)
    assert len(data) == 200_000
    server.latency_s = 0.5
    with pytest.raises(ServiceError, match="Timeout"):
        HttpClient(SILENT, 0, timeout_s=0.2).fetch_range(server.url, 0, 10)


def test_bytes_rate_and_remaining_time_are_logged(build, server, tmp_path, monkeypatch):
    monkeypatch.setattr(download_progress, "LOG_INTERVAL_S", 0)
    messages = []
    manifest = build(
        write_scenes(tmp_path, [make_noisy_image(200)]), progress=Progress(say=messages.append)
    )
    assert re.fullmatch(
        r"4 of 4 cells; \d+ MB of about \d+ MB at \S+ Mbit/s; .* left.", messages[-2]
    )
    assert manifest["downloaded_bytes"] == pytest.approx(server.bytes_sent, rel=0.02)


@pytest.fixture
def towns(server, tmp_path):
    """Three blocks in a row, with 2,000, 7,000 and 1,000 m² of roofs."""
    west, north = X - 15_000, Y + 5000
    image, classes = np.tile(make_noisy_image(1024)[:, :400], 3), np.full((400, 3072), 5)
    item = write_scene(tmp_path, "2022-03-01", image, classes, UTM, west, north, block=1024)
    server.answer = make_catalogue_handler(tmp_path, [item])
    roofs = [
        shapely.box(x, north - 2000, x + 10, north - 1990)
        for block, roof_count in enumerate((20, 70, 10))
        for x in west + 10_240 * block + 1500 + 15 * np.arange(roof_count)
    ]
    area = shapely.box(west + 200, north - 3500, west + 30_000, north - 500)
    to_lonlat = get_transform(UTM, LONLAT)
    layer = write_vector(tmp_path / "roofs.gpkg", roofs, UTM)
    arguments = dict(area=transform_geometries(area, to_lonlat), buildings=layer)
    return arguments, transform_geometries(roofs[-1], to_lonlat)


def test_budget_maximises_roof_area_and_output_is_usable(build, server, towns, village, tmp_path):
    arguments, last_roof = towns
    one_block, messages = 1.1 * budget.BLOCK_BYTES / 1e9, []
    manifest = build(**arguments, max_gb=one_block, progress=Progress(say=messages.append))
    assert (
        manifest["share_bought"] == pytest.approx(0.7, abs=1e-3) and "covers 70.0%" in messages[0]
    )
    assert len(count_block_requests(server)) == 11
    scoring = arguments["buildings"], tmp_path / "out", village.model
    assert score_region(*scoring, tmp_path / "a", allow_other_recipe=True)["scored"] == 70
    server.requests.clear()
    build(**arguments, max_gb=one_block)
    assert not count_block_requests(server)
    build(**arguments, max_gb=2 * one_block)
    assert score_region(*scoring, tmp_path / "b", allow_other_recipe=True)["scored"] == 90
    prioritised = build(
        **arguments, name="c", max_gb=one_block, first=last_roof, estimate_only=True
    )
    assert prioritised["share_bought"] == pytest.approx(0.1, abs=1e-3)
    with pytest.raises(InputError, match="is too small"):
        build(**arguments, max_gb=one_block / 2)


def test_partly_downloaded_cell_keeps_its_density(build, server, village, tmp_path):
    """Roofs are 200 m apart, 25 to the km², on both sides of the edge between two blocks."""
    west, north = X - 15_000, Y + 5000
    image, classes = np.tile(make_noisy_image(1024)[:, :400], 2), np.full((400, 2048), 5)
    item = write_scene(tmp_path, "2022-03-01", image, classes, UTM, west, north, block=1024)
    x, y = np.meshgrid(west + np.arange(7100, 14_000, 200), north - np.arange(600, 3500, 200))
    roofs = shapely.box(x, y, x + 10, y + 10).ravel()
    layer = write_vector(tmp_path / "roofs.gpkg", roofs, UTM)
    area = shapely.box(west + 7000, north - 3500, west + 14_000, north - 500)
    area = transform_geometries(area, get_transform(UTM, LONLAT))
    build([item], area=area, buildings=layer, max_gb=1.1 * budget.BLOCK_BYTES / 1e9)
    arguments = layer, tmp_path / "out", village.model, tmp_path / "scores"
    (cell,) = score_region(*arguments, area=area, allow_other_recipe=True)["cells"]
    assert 0.3 < cell["scored"] / cell["buildings"] < 0.7
    assert cell["scored"] / cell["covered_km2"] == pytest.approx(25, rel=0.06)


def test_roofs_without_scenes_are_not_counted_as_covered(build, towns, tmp_path):
    visible = gpd.read_file(towns[0]["buildings"]).geometry
    roofs = write_vector(tmp_path / "twice.gpkg", [*visible, *visible.translate(0, 50_000)], UTM)
    area = towns[0]["area"].buffer(0.5)
    manifest = build(area=area, buildings=roofs, max_gb=1, estimate_only=True)
    assert manifest["share_bought"] == pytest.approx(0.5, abs=1e-3)


def test_budget_is_enforced_when_files_exceed_estimate(run, server, towns, tmp_path, monkeypatch):
    arguments = dict(
        AREA=write_vector(tmp_path / "area.gpkg", [towns[0]["area"]]),
        BUILDINGS=towns[0]["buildings"],
        START=SEASON[0],
        END=SEASON[1],
        CATALOGUE=server.url,
    )
    run("buildcomposite", **arguments, OUTPUT=tmp_path / "reference")
    limit, server.bytes_sent = 0.9 * server.bytes_sent, 0
    monkeypatch.setattr(budget, "BLOCK_BYTES", 1)
    run("buildcomposite", **arguments, MAX_GB=limit / 1e9, OUTPUT=tmp_path / "out")
    assert server.bytes_sent <= limit
    assert 0 < len(read_pixels(tmp_path / "out")) < len(read_pixels(tmp_path / "reference"))
    assert json.loads((tmp_path / "out" / "manifest.json").read_text())["share_bought"] < 0.95
