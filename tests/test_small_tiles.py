"""EarthPV's own composites, read tile by tile, against GDAL's reading of the same files."""

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from rasterio.transform import Affine

from earthpv_qgis.core.enums import Reflectance
from earthpv_qgis.core.errors import InputError
from earthpv_qgis.imagery.composite_files import write_composite
from earthpv_qgis.imagery.raster import Raster
from tests.helpers import UTM, X0, Y0


def write_random_composite(path, rng, height=150, width=130):
    stored = rng.integers(1, 5000, (10, height, width), np.uint16)
    stored[:, : rng.integers(height), : rng.integers(width)] = 0
    stored[3, rng.integers(height)] = 0
    dates = "2022-01-01", "2022-03-01"
    write_composite(path, stored, UTM, Affine(10, 0, X0, 0, -10, Y0), "recipe", dates)
    return path


def assert_reads_like_gdal(path, rng, count):
    with rasterio.open(path) as file:
        row, column = (rng.integers(0, size, count) for size in file.shape)
        expected = file.read()[:, row, column].T * 1e-4
        expected[~file.read_masks()[:, row, column].all(axis=0) | ~expected.all(axis=1)] = np.nan
    actual = Raster.open(path, Reflectance.AUTO).read_pixels(row, column)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("seed", range(12))
def test_any_pixels_of_any_size_of_file(tmp_path, seed):
    rng = np.random.default_rng(seed)
    path = write_random_composite(tmp_path / "a.tif", rng, *rng.integers(1, 200, 2))
    assert Raster.open(path, Reflectance.AUTO).native_scaling
    assert_reads_like_gdal(path, rng, count=3**seed % 5000)


@pytest.mark.parametrize(
    "option", ["predictor=2", "interleave=band", "nbits=14", "endianness=big", "bigtiff=yes"]
)
def test_a_copy_in_another_encoding(tmp_path, option):
    rng = np.random.default_rng(0)
    options = dict(tiled=True, blockxsize=32, blockysize=32, compress="zstd")
    options |= dict([option.split("=")])
    rasterio.shutil.copy(
        write_random_composite(tmp_path / "a.tif", rng), tmp_path / "b.tif", **options
    )
    assert_reads_like_gdal(tmp_path / "b.tif", rng, 2000)


def test_a_file_with_pyramids_a_mask_and_a_rewritten_tile(tmp_path):
    rng = np.random.default_rng(1)
    with rasterio.open(write_random_composite(tmp_path / "a.tif", rng), "r+") as file:
        file.write(rng.integers(1, 9000, (10, 40, 40), np.uint16), window=((0, 40), (0, 40)))
        file.build_overviews([2])
    assert_reads_like_gdal(file.name, rng, 2000)
    with rasterio.open(file.name, "r+") as file:
        file.write_mask(rng.random(file.shape) > 0.5)
    assert_reads_like_gdal(file.name, rng, 2000)


@pytest.mark.parametrize("kept_fraction", [0, 0.001, 0.5])
def test_file_truncated_after_opening_is_refused(tmp_path, kept_fraction):
    path = write_random_composite(tmp_path / "a.tif", np.random.default_rng(0))
    raster = Raster.open(path, Reflectance.AUTO)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(InputError, match="a.tif cannot be read"):
        raster.read_pixels(np.array([149]), np.array([129]))
