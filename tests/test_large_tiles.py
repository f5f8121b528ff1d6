"""The direct reader of tiled composites gives what GDAL's band reads give."""

import struct

import numpy as np
import pytest
import rasterio

from earthpv_qgis.core.errors import InputError
from earthpv_qgis.imagery import large_tiles
from earthpv_qgis.imagery.bands import BANDS
from earthpv_qgis.imagery.raster import Raster
from earthpv_qgis.imagery.scaling import L2A_SCALING
from tests.helpers import write_raster

HEIGHT, WIDTH = 300, 530
PROFILE = {"tiled": True, "compress": "deflate", "predictor": 2, "scale": 1e-4}


def write_image(path, dtype="uint16", names=BANDS, **profile):
    """Write noise with an empty tile, a patch of nodata, and single bands of zero."""
    rng = np.random.default_rng(0)
    values = rng.integers(300, 4000, (len(names), HEIGHT, WIDTH)).astype(dtype)
    values[:, 256:, 256:512] = values[:, 20:70, 30:90] = profile.get("nodata", 0)
    values[3, ::7, ::5] = 0
    return write_raster(path, values, names, **PROFILE | profile)


def read_pixels(path, pixel_count):
    row, column = np.random.default_rng(1).integers(0, (HEIGHT, WIDTH), (pixel_count, 2)).T
    nodata_points = [np.zeros((2, 0))]
    values = Raster.open(path, "auto").read_pixels(row, column, nodata_points)
    return values, np.unique(np.hstack(nodata_points), axis=1)


@pytest.mark.parametrize(
    "profile",
    [
        {},
        {"predictor": 1, "compress": "lzw", "bigtiff": True},
        {"compress": "zstd", "blockxsize": 512, "blockysize": 512},
        {"endianness": "big", "sparse_ok": True},
        {"dtype": "int16", "nodata": -9999, "sparse_ok": True},
        {"dtype": "float32", "nodata": np.nan},
        {"dtype": "float32", "predictor": 1, "names": ("SCL", *BANDS[::-1], "B01")},
    ],
)
def test_values_and_nodata_equal_those_of_band_reads(tmp_path, monkeypatch, profile):
    path = write_image(tmp_path / "ä & <b>.tif", **profile)
    with rasterio.open(path) as file:
        assert large_tiles.read_supported_header(file, np.arange(2), np.arange(2))
    monkeypatch.setattr(Raster, "_resolve_scaling", lambda *_: L2A_SCALING)
    actual = [read_pixels(path, 5000), read_pixels(path, 2)[:1]]
    monkeypatch.setattr(large_tiles, "read_supported_header", lambda *_: None)
    expected = [read_pixels(path, 5000), read_pixels(path, 2)[:1]]
    np.testing.assert_equal(actual, expected)
    assert 0.1 < np.isnan(actual[0][0]).mean() < 0.2 and actual[0][1].size


@pytest.mark.parametrize(("dtype", "predictor"), [("uint16", 2), ("float32", 3)])
def test_the_predictor_applies_under_the_legacy_deflate_code(
    tmp_path, monkeypatch, dtype, predictor
):
    monkeypatch.setattr(Raster, "_resolve_scaling", lambda *_: L2A_SCALING)
    path = write_image(tmp_path / "a.tif", dtype, predictor=predictor)
    expected = read_pixels(path, 100)
    adobe, legacy = (struct.pack("<HHIH", 259, 3, 1, code) for code in (8, 32946))
    assert adobe in (content := path.read_bytes())
    path.write_bytes(content.replace(adobe, legacy))
    np.testing.assert_equal(read_pixels(path, 100), expected)


@pytest.mark.parametrize("is_truncated", [True, False])
def test_a_corrupt_tile_is_refused(tmp_path, is_truncated):
    path = write_image(tmp_path / "a.tif", tags={"EARTHPV_RECIPE": "test"})
    with rasterio.open(path) as file:
        offset = int(file.get_tag_item("BLOCK_OFFSET_0_0", "TIFF", 1)) + 500_000
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content[:offset] if is_truncated else content)
    with pytest.raises(InputError, match="cannot be read as a raster"):
        read_pixels(path, 10)
