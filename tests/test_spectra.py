import geopandas as gpd
import numpy as np
import pytest
import rasterio
import shapely
from exactextract import exact_extract

from earthpv_qgis.classifier.features import BAND_MEAN_COLUMNS
from earthpv_qgis.core.enums import Reflectance
from earthpv_qgis.core.errors import InputError
from earthpv_qgis.imagery.bands import BANDS, parse_band_name
from earthpv_qgis.imagery.mosaic import Imagery
from earthpv_qgis.workflows.spectra import roof_spectra
from tests.helpers import (
    SPECTRUM,
    UTM,
    X0,
    Y0,
    make_box,
    make_flat_image,
    make_noisy_image,
    write_raster,
    write_vector,
)

ROOFS = [
    make_box(23, 31, 4, 4),
    make_box(55, 55, 30, 22) - make_box(60, 60, 8, 9),
    make_box(101, 13, 9, 40) | make_box(130, 9, 9, 9),
]


@pytest.fixture
def measure(tmp_path):
    def measure(imagery, roofs=ROOFS):
        layer = write_vector(tmp_path / "roofs.parquet", roofs, UTM)
        return roof_spectra(layer, imagery).loc[:, "roof_area_m2":"sppi"]

    return measure


def compute_oracle_means(raster, roofs, bands=slice(None)):
    with rasterio.open(raster) as file:
        roofs = roofs[["geometry"]].to_crs(file.crs)
        means = exact_extract(file, roofs, "mean", strategy="raster-sequential", output="pandas")
    return means.to_numpy()[:, bands] / 1e4


def test_means_agree_with_exactextract_on_holes_and_parts(tmp_path, measure):
    raster = write_raster(tmp_path / "a.tif", make_noisy_image())
    expected = compute_oracle_means(raster, gpd.GeoDataFrame(geometry=ROOFS, crs=UTM))
    assert measure(raster)[list(BAND_MEAN_COLUMNS)].to_numpy() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    "name, bands",
    [("s2_10band_utm16n.tif", slice(None)), ("s2_original_11band_4326.tif", [*range(8), 9, 10])],
)
def test_means_agree_with_exactextract_on_real_footprints(shared_data, name, bands):
    raster, roofs = (
        shared_data / "chicago" / name,
        shared_data / "chicago" / "buildings_osm.parquet",
    )
    actual = roof_spectra(roofs, raster)
    is_complete = actual.valid_fraction > 1 - 1e-9
    expected = compute_oracle_means(raster, gpd.read_parquet(roofs), bands)
    assert is_complete.sum() > 1500
    assert actual[list(BAND_MEAN_COLUMNS)][is_complete].to_numpy() == pytest.approx(
        expected[is_complete], abs=1e-5
    )


def test_a_roof_across_a_sharp_edge_is_weighted_by_area(tmp_path, measure):
    values = make_flat_image()
    values[:, :, 10:] *= 2
    actual = measure(write_raster(tmp_path / "a.tif", values), [make_box(97, 52, 4, 4)])
    assert actual.b02_mean[0] == pytest.approx(0.07 * 1.25)
    assert actual.roof_area_m2[0] == pytest.approx(16, rel=1e-3)


def test_sppi_follows_the_formula(tmp_path, measure):
    blue, green, nir, swir1, swir2 = 0.17, 0.20, 0.29, 0.34, 0.31
    expected = (
        blue / green * (swir1 - green - abs(nir - green) - abs(swir2 - green)) / (swir1 + green)
    )
    assert measure(write_raster(tmp_path / "a.tif", make_flat_image())).sppi[0] == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.parametrize(
    "fault", ["zero fill", "nodata", "one failed band", "NaN", "mask", "off the edge"]
)
def test_fill_is_never_read_as_roof(tmp_path, measure, fault):
    values, profile = make_flat_image().astype("float32" if fault == "NaN" else "uint16"), {}
    if fault == "off the edge":
        values = values[:, :, :10]
    elif fault == "nodata":
        values[:, :, 10:], profile = 9999, {"nodata": 9999}
    elif fault == "NaN":
        values[3, :, 10:], profile = np.nan, {"nodata": 0}
    else:
        values[8 if fault == "one failed band" else slice(None), :, 10:] = 77 * (fault == "mask")
    raster = write_raster(tmp_path / "a.tif", values, **profile)
    if fault == "mask":
        with rasterio.open(raster, "r+") as file:
            file.write_mask(values[0] > 77)
    actual = measure(
        raster, [make_box(93, 50, 10, 10), make_box(97, 70, 10, 10), make_box(150, 50, 10, 10)]
    )
    assert actual.valid_fraction.tolist() == pytest.approx([0.7, 0.3, 0], abs=1e-5)
    assert actual[list(BAND_MEAN_COLUMNS)].iloc[0].tolist() == pytest.approx(SPECTRUM / 1e4)
    assert actual[[*BAND_MEAN_COLUMNS, "sppi"]].iloc[1:].isna().all(axis=None)


def test_tiles_on_one_grid_read_as_one_image(tmp_path, measure):
    values = make_noisy_image()
    write_raster(tmp_path / "tiles" / "a.tif", values[:, :, :7])
    write_raster(tmp_path / "tiles" / "b.TIF", values[:, :, 7:], x=70)
    expected = measure(write_raster(tmp_path / "merged.tif", values))
    assert measure(tmp_path / "tiles").to_numpy() == pytest.approx(expected.to_numpy(), abs=1e-7)


def test_a_roof_on_fill_takes_a_tile_of_another_grid(tmp_path, measure):
    write_raster(tmp_path / "tiles" / "a.tif", make_flat_image(40) * 0)
    write_raster(tmp_path / "tiles" / "b.tif", make_flat_image(), x=3)
    assert measure(tmp_path / "tiles").b11_mean.tolist() == pytest.approx([0.24] * 3)


@pytest.mark.parametrize(
    "name, band",
    [("B2", "B02"), ("b8a", "B8A"), ("SR_B11", "B11"), ("B04_median", "B04"), ("Red Edge 1", "B05"),
     ("nir08", "B8A"), ("red", "B04"), ("B08_10m", "B08"), ("Band 12", "B12"), ("SCL", None)],
)  # fmt: skip
def test_band_spellings(name, band):
    assert parse_band_name(name) == band


@pytest.mark.parametrize(
    "storage",
    ["shuffled", "explicit order", "float", "stated offset", "tagged", "explicit scaling"],
)
def test_every_way_of_storing_a_scene_reads_alike(tmp_path, measure, storage):
    values, path = make_noisy_image(), tmp_path / "b.tif"
    order = np.random.default_rng(0).permutation(10)
    imagery = {
        "shuffled": lambda: write_raster(path, values[order], [BANDS[i].lower() for i in order]),
        "explicit order": lambda: Imagery.open(
            write_raster(path, values[order], None), bands=[BANDS[i] for i in order]
        ),
        "float": lambda: write_raster(path, (values / 1e4).astype("float32")),
        "stated offset": lambda: write_raster(path, values + 1000, scale=1e-4, offset=-0.1),
        "tagged": lambda: write_raster(path, values + 1000, tags={"BOA_ADD_OFFSET": "-1000"}),
        "explicit scaling": lambda: Imagery.open(
            write_raster(path, values + 1000), Reflectance.OFFSET
        ),
    }[storage]()
    expected = measure(write_raster(tmp_path / "a.tif", values)).to_numpy()
    assert measure(imagery).to_numpy() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("stored", ["integer", "float", "stated scale"])
def test_bright_scene_needs_explicit_reflectance(tmp_path, measure, stored):
    values = (make_flat_image(60) + 900) / (1e4 if stored == "float" else 1)
    raster = write_raster(tmp_path / "a.tif", values, scale=1e-4 * (stored == "stated scale"))
    with pytest.raises(InputError, match="leave doubt. Set REFLECTANCE"):
        measure(raster)
    reflectance = Reflectance.UNIT if stored == "float" else Reflectance.SCALED
    assert measure(Imagery.open(raster, reflectance)).b02_mean[0] == pytest.approx(0.16)


def test_an_offset_left_in_a_real_scene_is_found(shared_data, tmp_path):
    roofs = shared_data / "chicago" / "buildings_osm.parquet"
    with rasterio.open(shared_data / "chicago" / "s2_10band_utm16n.tif") as file:
        values, georeference = file.read(), {"crs": file.crs, "transform": file.transform}
    raw = write_raster(tmp_path / "raw.tif", np.where(values > 0, values + 1000, 0), **georeference)
    expected = roof_spectra(roofs, file.name)[list(BAND_MEAN_COLUMNS)].to_numpy()
    assert roof_spectra(roofs, raw)[list(BAND_MEAN_COLUMNS)].to_numpy() == pytest.approx(
        expected, nan_ok=True
    )


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda p: write_raster(p, make_flat_image() + 1000), "leave doubt. Set REFLECTANCE"),
        (
            lambda p: write_raster(p, make_noisy_image(), scale=1e-4, offset=-0.1),
            "applied already.*REFLECTANCE",
        ),
        (lambda p: write_raster(p, make_flat_image()[:8], BANDS[:8]), "missing bands B11, B12"),
        (
            lambda p: write_raster(p, make_flat_image()[:4], None),
            "4 bands without Sentinel-2 names",
        ),
        (lambda p: write_raster(p, make_flat_image(), crs=None), "no CRS"),
        (lambda p: write_raster(p, make_flat_image(), x=90_000), "No overlap"),
        (lambda p: p.write_text("not a raster") and p, "cannot be read as a raster"),
    ],
)
def test_unusable_imagery_names_its_cause(tmp_path, measure, make, message):
    with pytest.raises(InputError, match=message):
        measure(make(tmp_path / "a.tif"))


@pytest.mark.parametrize(
    "name, crs", [("a.shp", 3857), ("a.geojson", 4326), ("a.gpkg", 32642), ("a.parquet", 7755)]
)
def test_format_and_crs_change_nothing(tmp_path, measure, name, crs):
    raster = write_raster(tmp_path / "a.tif", make_noisy_image())
    shapes = gpd.GeoSeries(ROOFS, crs=UTM).to_crs(crs).force_3d(7)
    layer = write_vector(tmp_path / name, shapes, crs, label=["a", "b", "c"], SPPI=1)
    roof_spectra(layer, raster, tmp_path / "out.gpkg")
    actual, expected = gpd.read_file(tmp_path / "out.gpkg"), measure(raster)
    assert actual.label.tolist() == ["a", "b", "c"]
    assert actual[expected.columns].to_numpy() == pytest.approx(expected.to_numpy(), rel=1e-5)


def test_invalid_rows_keep_their_index(tmp_path, measure):
    bow_tie = shapely.Polygon(
        [(X0 + x, Y0 + y) for x, y in ((10, 10), (30, 30), (30, 10), (10, 30))]
    )
    actual = measure(
        write_raster(tmp_path / "a.tif", make_flat_image()),
        [None, bow_tie, shapely.Polygon(), ROOFS[0]],
    )
    assert actual.roof_area_m2.tolist() == pytest.approx(
        [np.nan, 200, np.nan, 16], rel=1e-3, nan_ok=True
    )


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
def test_a_layer_without_crs_is_refused(tmp_path):
    with pytest.raises(InputError, match="no CRS"):
        roof_spectra(
            write_vector(tmp_path / "a.shp", ROOFS, None),
            write_raster(tmp_path / "a.tif", make_flat_image()),
        )
