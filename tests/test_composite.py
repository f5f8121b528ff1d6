import json
import shutil

import numpy as np
import pytest
import rasterio
import shapely
from osgeo import gdal
from rasterio.warp import Resampling, reproject
from scipy.stats import trim_mean

from earthpv_qgis.classifier.features import BAND_MEAN_COLUMNS
from earthpv_qgis.core.enums import Statistic
from earthpv_qgis.core.errors import Cancelled, InputError, ServiceError
from earthpv_qgis.core.progress import Progress
from earthpv_qgis.geometry.geodesy import LONLAT, get_transform, transform_geometries
from earthpv_qgis.imagery import recipe
from earthpv_qgis.imagery.bands import BANDS
from earthpv_qgis.imagery.boa_offset import detect_offsets
from earthpv_qgis.imagery.mosaic import Imagery
from earthpv_qgis.imagery.stac import parse_scene
from earthpv_qgis.workflows.fetching.composite import build_composite
from earthpv_qgis.workflows.score import score_region
from earthpv_qgis.workflows.spectra import roof_spectra
from tests.helpers import UTM, X0, Y0, make_box, make_flat_image, make_noisy_image, write_vector
from tests.scenes import make_catalogue_handler, write_scene

SEASON = "2022-01-01", "2022-12-31"
OFFSET_FLAG = "earthsearch:boa_offset_applied"


def to_lonlat(shape, crs=UTM):
    return transform_geometries(shape, get_transform(crs, LONLAT))


AREA = to_lonlat(make_box(100, 100, 400, 400))


def write_scenes(directory, images, **options):
    clear = np.full(images[0].shape[1:], 5)
    return [
        write_scene(directory, f"2022-03-{n + 1:02}", image, clear, UTM, X0, Y0 + 600, **options)
        for n, image in enumerate(images)
    ]


def measure_spectrum(directory, tmp_path):
    actual = roof_spectra(
        write_vector(tmp_path / "roof.parquet", [make_box(250, 250, 90, 90)], UTM), directory
    )
    return actual[list(BAND_MEAN_COLUMNS)].to_numpy()[0] * 1e4


@pytest.fixture
def build(server, tmp_path):
    def build(items=None, **options):
        if items is not None:
            server.answer = make_catalogue_handler(tmp_path, items)
        arguments = dict(
            area=AREA,
            first_day=SEASON[0],
            last_day=SEASON[1],
            output=tmp_path / "out",
            catalogue=server.url,
            retries=1,
        )
        return build_composite(**arguments | options)

    return build


def read_series(path):
    """Return the (day, band, row, column) values in a netCDF file, and its scene classes."""
    dataset = gdal.OpenEx(str(path), gdal.OF_MULTIDIM_RASTER)
    arrays = [dataset.GetRootGroup().OpenMDArray(band).ReadAsArray() for band in (*BANDS, "SCL")]
    values = np.nan_to_num(np.stack(arrays, axis=1)).astype(int)
    return values[:, :-1], values[:, -1]


def test_the_statistics_agree_with_scipy_and_numpy():
    rng = np.random.default_rng(0)
    stack = (
        rng.integers(1, 9000, (300, 12)) * (rng.random((300, 12)) < rng.random((300, 1)) * 1.5)
    ).astype("uint16")
    for statistic, oracle in (
        (Statistic.TRIMMED_MEAN, lambda v: trim_mean(v, 0.1)),
        (Statistic.MEDIAN, np.median),
    ):
        expected = [oracle(row[row > 0]) if row.any() else 0 for row in stack]
        assert recipe.reduce_stack(stack, statistic) == pytest.approx(expected, abs=0.51)


def test_real_pixels_with_mixed_baselines_agree_with_gdal_and_scipy(build, shared_data, tmp_path):
    values, classes = read_series(shared_data / "austria" / "timeseries" / "S2_2022_1.nc")
    values, classes = values[..., :20, :20].clip(0).astype("uint16"), classes[:, :20, :20]
    clear_fraction = np.isin(classes, (4, 5, 6, 7)).mean(axis=(1, 2))
    days = np.argsort(-clear_fraction, kind="stable")[[*range(10), -9, -8, 10, 11]]
    items = [
        write_scene(
            tmp_path,
            f"2022-04-{n + 1:02}",
            values[day],
            classes[day],
            UTM,
            X0,
            Y0 + 200,
            1000 * (n % 2),
            **{"eo:cloud_cover": n},
        )
        for n, day in enumerate(days)
    ]
    build(items, area=to_lonlat(make_box(20, 20, 160, 160)))
    stack = np.zeros((12, 10, 20, 20))
    for n, item in enumerate(items[:12]):
        for b, band in enumerate(BANDS):
            with rasterio.open(tmp_path / item["id"] / f"{band}.tif") as file:
                grid = rasterio.Affine(10, 0, X0, 0, -10, Y0 + 200)
                reproject(
                    rasterio.band(file, 1),
                    stack[n, b],
                    dst_transform=grid,
                    dst_crs=UTM,
                    resampling=Resampling.bilinear,
                )
        clear = np.isin(classes[days[n], ::2, ::2], (4, 5, 6, 7)).repeat(2, 0).repeat(2, 1)
        stack[n] = np.where(clear & stack[n].all(axis=0), stack[n] - 1000 * (n % 2), np.nan)
    expected = np.apply_along_axis(
        lambda v: trim_mean(v[~np.isnan(v)], 0.1), 0, stack[..., 2:18, 2:18]
    )
    with rasterio.open(next((tmp_path / "out").glob("*.tif"))) as file:
        actual = file.read(window=file.window(X0 + 20, Y0 + 20, X0 + 180, Y0 + 180))
        assert (
            file.descriptions == BANDS
            and file.tags()["EARTHPV_RECIPE"] == "l2a-12-scenes-trimmed_mean"
        )
    assert actual == pytest.approx(expected, abs=1.1)


def test_recorded_items_declare_their_offset(shared_data):
    declared = {
        path.name: parse_scene(
            json.loads(path.read_text()), "https://example.org/search"
        ).declares_offset
        for path in (shared_data / "stac").glob("*.json")
    }
    assert len(declared) == 11
    for name, declares_offset in declared.items():
        assert declares_offset == (
            "c1-l2a" in name or (name.startswith("pc_") and "pb02" not in name)
        ), name


def detect_item_offsets(items, stored_images):
    scenes = [parse_scene(item, "") for item in items]
    return detect_offsets(scenes, [image.reshape(len(BANDS), -1) for image in stored_images])


@pytest.mark.parametrize("brightness", [0, 900], ids=["dark pixels", "desert"])
@pytest.mark.parametrize("offset", [0, 1000])
def test_wrong_offset_flag_is_overridden(tmp_path, brightness, offset):
    image = make_flat_image(60) + brightness
    items = write_scenes(tmp_path, [image] * 4, offset=offset)
    items[1]["properties"][OFFSET_FLAG] ^= True
    assert detect_item_offsets(items, [image + offset] * 4) == [offset] * 4


@pytest.mark.parametrize("lake_count", [1, 4], ids=["one scene", "every scene"])
@pytest.mark.parametrize("has_flag", [False, True], ids=["reliable", "Earth Search"])
def test_negative_reflectance_over_water_keeps_offset(tmp_path, has_flag, lake_count):
    images = [make_flat_image(60) + 1000 for _ in range(4)]
    for image in images[:lake_count]:
        image[:, :20] = 550
    items = write_scenes(tmp_path, images, **{OFFSET_FLAG: False})
    if not has_flag:
        for item in items:
            del item["properties"][OFFSET_FLAG]
    assert detect_item_offsets(items, images) == [1000] * 4


def test_detected_offsets_are_subtracted_from_the_composite(build, tmp_path):
    """One scene has a wrong flag, and another has a lake with negative reflectance."""
    images = [make_flat_image(60) + 1000 for _ in range(4)]
    images[0][:, :20] = 550
    items = write_scenes(tmp_path, images, **{OFFSET_FLAG: False})
    items[1]["properties"][OFFSET_FLAG] = True
    build(items)
    expected = make_flat_image()[:, 0, 0]
    assert measure_spectrum(tmp_path / "out", tmp_path) == pytest.approx(expected, abs=0.01)


def test_offset_is_detected_in_real_time_series(shared_data):
    paths = sorted((shared_data / "austria" / "timeseries").glob("*.nc"))
    scene = recipe.Scene("", None, 0, None, "", {}, declares_offset=True, is_offset_uncertain=True)
    assert paths
    for path in paths:
        series, classes = read_series(path)
        clear = np.isin(classes.reshape(len(classes), -1), recipe.CLEAR_CLASSES)
        days = np.argsort(-clear.mean(axis=1), kind="stable")[:12]
        values = series[days].reshape(12, len(BANDS), -1)
        for offset in (0, 1000):
            samples = (values + offset).clip(1) * clear[days, None]
            assert detect_offsets([scene] * 12, list(samples)) == [offset] * 12, path.name


def test_one_scene_per_day_full_coverage_first_and_no_cloudy_ones(tmp_path):
    item, cell = write_scenes(tmp_path, [make_flat_image()])[0], shapely.box(0, 0, 1, 1)

    def make_scene(name, day, cloud, west=0, east=1):
        properties = item["properties"] | {
            "datetime": f"2022-03-{day:02}T10:00:00Z",
            "eo:cloud_cover": cloud,
        }
        return parse_scene(
            item
            | {
                "id": name,
                "properties": properties,
                "geometry": shapely.box(west, 0, east, 1).__geo_interface__,
            },
            "",
        )

    candidates = [
        make_scene("cloudy", 1, 31),
        make_scene("part", 2, 0, 0, 0.5),
        make_scene("west", 3, 9, 0, 0.7),
        make_scene("east", 3, 9, 0.4),
        make_scene("a", 4, 5),
        make_scene("copy", 4, 6),
    ]
    assert [[s.id for s in day] for day in recipe.select_observations(candidates, cell)] == [
        ["a"],
        ["west", "east"],
        ["part"],
    ]


def test_a_failed_read_never_becomes_zeros_and_the_run_resumes(build, server, tmp_path):
    items = write_scenes(tmp_path, [make_noisy_image(60, n) for n in range(3)])
    path = tmp_path / items[1]["id"] / "B11.tif"
    original = path.read_bytes()
    path.write_bytes(original[:-900])
    with pytest.raises(ServiceError, match="B11.tif cannot be read"):
        build(items)
    with pytest.raises(InputError, match="incomplete"):
        Imagery.open(tmp_path / "out")
    path.write_bytes(original)
    build()
    expected, cell = (
        measure_spectrum(tmp_path / "out", tmp_path),
        next((tmp_path / "out").glob("*.tif")),
    )
    server.requests.clear()
    build()
    assert [request.path for request in server.requests] == ["/search"]
    cell.write_bytes(cell.read_bytes()[:3000])
    build()
    assert (measure_spectrum(tmp_path / "out", tmp_path) == expected).all()
    with pytest.raises(InputError, match="another season"):
        build(statistic="median")


def test_tokens_are_renewed_and_never_stored(build, server, tmp_path):
    default_handler, issued, messages = (
        make_catalogue_handler(tmp_path, write_scenes(tmp_path, [make_flat_image(60)] * 2)),
        [],
        [],
    )

    def answer(request):
        if request.path == "/api/sas/v1/token/sentinel-2-l2a":
            issued.append(f"secret{len(issued)}")
            return {"token": f"sig={issued[-1]}", "msft:expiry": "2999-01-01T00:00:00Z"}
        expired = request.path.endswith(".tif") and request.query.get("sig") in (None, "secret0")
        return (403, b"") if expired else default_handler(request)

    server.answer = answer
    build(catalogue=f"{server.url}/api/stac/v1", progress=Progress(say=messages.append))
    assert len(issued) > 1 and all(
        "EarthPV" in request.headers["User-Agent"] for request in server.requests
    )
    assert not any(
        b"secret" in path.read_bytes() for path in (tmp_path / "out").iterdir()
    ) and "secret" not in str(messages)


def test_size_is_estimated_and_stalled_read_can_be_cancelled(build, server, tmp_path):
    default_handler = make_catalogue_handler(
        tmp_path, write_scenes(tmp_path, [make_flat_image(60)])
    )
    server.answer = lambda request: (
        default_handler(request) if request.path == "/search" else server.closed.wait(60)
    )
    assert build(estimate_only=True)["estimated_bytes"] > 0 and not (tmp_path / "out").exists()
    with pytest.raises(Cancelled):
        build(
            progress=Progress(
                is_cancelled=lambda: any(r.path.endswith(".tif") for r in server.requests)
            )
        )
    assert not server.closed.is_set() and not list((tmp_path / "out").glob("*.tif"))


def test_only_blocks_with_buildings_are_fetched_and_density_is_still_right(
    build, server, village, tmp_path
):
    items = [
        write_scene(
            tmp_path,
            "2022-03-01",
            make_noisy_image(1024),
            np.full((1024, 1024), 4),
            UTM,
            X0,
            Y0 + 10_240,
        )
    ]
    area, roofs = (
        to_lonlat(make_box(100, 100, 5000, 3000)),
        [make_box(300 + 20 * n, 300, 9, 9) for n in range(9)],
    )
    layer = write_vector(tmp_path / "roofs.gpkg", roofs, UTM)
    build(items, area=area, buildings=layer)
    assert server.bytes_sent < 0.15 * sum(
        path.stat().st_size for path in tmp_path.glob("S2_*/*.tif")
    )
    cells = score_region(
        layer, tmp_path / "out", village.model, tmp_path / "scores", allow_other_recipe=True
    )["cells"]
    assert (cells[0]["scored"], cells[0]["covered_km2"]) == (9, pytest.approx(15, rel=0.01))
    build(area=to_lonlat(make_box(4000, 2000, 100, 100)))
    assert roof_spectra(layer, tmp_path / "out").valid_fraction.tolist() == pytest.approx([1] * 9)


def test_local_scenes_through_processing(run, tmp_path):
    for item in write_scenes(
        tmp_path / "made", [make_flat_image(60), make_flat_image(60) + 100], offset=1000
    ):
        timestamp = item["properties"]["datetime"][:10].replace("-", "") + "T100000"
        safe = (
            tmp_path
            / "scenes"
            / f"S2A_MSIL2A_{timestamp}_N0400_R1_T43RCP.SAFE"
            / "GRANULE"
            / "IMG_DATA"
        )
        safe.mkdir(parents=True)
        for path in (tmp_path / "made" / item["id"]).iterdir():
            shutil.copy(path, safe / f"T43RCP_{timestamp}_{path.stem}_10m.tif")
    area = write_vector(tmp_path / "area.gpkg", [AREA])
    run(
        "buildcomposite",
        AREA=area,
        START=SEASON[0],
        END="31.12.2022",
        SCENES=tmp_path / "scenes",
        STATISTIC="median",
        OUTPUT=tmp_path / "out",
    )
    assert measure_spectrum(tmp_path / "out", tmp_path) == pytest.approx(
        make_flat_image()[:, 0, 0] + 50, abs=0.01
    )


@pytest.mark.parametrize(
    "lon, lat, epsg",
    [(72, 30, 32642), (36.5, 0, 32737), (180, -16.8, 32760)],
    ids=["zone edge", "equator", "antimeridian"],
)
def test_crs_edge_cases_from_scene_to_score(build, village, tmp_path, lon, lat, epsg):
    crs = f"EPSG:{epsg}"
    x, y = np.round(np.array(get_transform(LONLAT, crs)(lon, lat)) / 20) * 20
    item = write_scene(
        tmp_path, "2022-03-01", make_flat_image(100), np.full((100, 100), 5), crs, x - 500, y + 500
    )
    halves = [
        shapely.box(west, lat - 0.003, east, lat + 0.003)
        for west, east in (
            (lon - 0.003, lon),
            ((lon + 180) % 360 - 180, (lon + 180) % 360 - 179.997),
        )
    ]
    item["geometry"] = shapely.MultiPolygon(
        [half.buffer(-1e-9) for half in halves]
    ).__geo_interface__
    build([item], area=shapely.union_all(halves))
    roofs = [
        shapely.box(x + dx, y + dy, x + dx + 30, y + dy + 30)
        for dx in (-200, -14, 150)
        for dy in (-200, -14, 150)
    ]
    layer = write_vector(tmp_path / "roofs.gpkg", roofs, crs)
    manifest = score_region(
        layer, tmp_path / "out", village.model, tmp_path / "scores", allow_other_recipe=True
    )
    actual = roof_spectra(layer, tmp_path / "out")
    assert (manifest["buildings"], manifest["scored"]) == (9, 9)
    assert actual.roof_area_m2.tolist() == pytest.approx([900] * 9, rel=5e-3)
    assert (
        actual.b11_mean.tolist() == pytest.approx([0.24] * 9)
        and actual.valid_fraction.min() > 0.999
    )
