"""Four simulated Sentinel-2 tiles with the true grids of 42RYU, 42RYT, 43RBP and 43RBN.

They overlap each other, and meet at the edge of UTM zones 42 and 43. The pixels are noise that
compresses as real ones do, in Earth Search's blocks. Only the needed blocks are written.
"""

import numpy as np
import rasterio
import shapely
from rasterio.transform import Affine
from rasterio.warp import transform_bounds

from benchmarks.data import cache_dataset
from earthpv_qgis.geometry.geodesy import LONLAT, get_transform, transform_geometries
from earthpv_qgis.imagery.bands import BANDS
from tests.scenes import ASSETS, TEN_METRE_BANDS, make_catalogue_handler

REGION = (71.6, 29.4, 72.4, 30.2)
PROVINCE = (71.2, 29.0, 72.8, 30.6)
"""256 cells around the 64 of REGION."""
TILES = {
    "42RYU": (32642, 699_960, 3_400_020),
    "42RYT": (32642, 699_960, 3_300_000),
    "43RBP": (32643, 199_980, 3_400_020),
    "43RBN": (32643, 199_980, 3_300_000),
}
SIDE_M = 109_800
FILES = dict(zip(ASSETS, (*BANDS, "SCL"), strict=True))


def get_grid(tile, band):
    _, west, north = TILES[tile]
    metres = 10 if band in TEN_METRE_BANDS else 20
    return Affine(metres, 0, west, 0, -metres, north), SIDE_M // metres


def write_tiles(directory, box):
    """Write the blocks of each tile that are near the lon-lat `box`."""
    rng = np.random.default_rng(1)
    directory.mkdir(parents=True, exist_ok=True)
    for tile, (epsg, _, _) in TILES.items():
        near = shapely.box(*transform_bounds(4326, epsg, *box)).buffer(500)
        for band in FILES.values():
            grid, side = get_grid(tile, band)
            block = 1024 if band in TEN_METRE_BANDS else 512
            dtype = "uint8" if band == "SCL" else "uint16"
            layout = dict(tiled=True, blockxsize=block, blockysize=block, sparse_ok=True)
            packing = dict(compress="deflate", predictor=2, zlevel=1)
            shape = side, side, 1, f"EPSG:{epsg}", grid, dtype, 0
            path = directory / f"{tile}_{band}.tif"
            with rasterio.open(path, "w", "GTiff", *shape, **layout, **packing) as file:
                for _, window in file.block_windows():
                    if near.intersects(shapely.box(*file.window_bounds(window))):
                        low, high = (4, 6) if band == "SCL" else (200, 1100)
                        size = window.height, window.width
                        file.write(rng.integers(low, high, size, dtype), 1, window=window)


@cache_dataset
def zone_edge_tiles(directory):
    write_tiles(directory, PROVINCE)


def build_items(days):
    """Return STAC items for `days`, which reuse one set of files with the bands rotated."""
    rng = np.random.default_rng(2)
    return [_build_item(tile, day, rng.uniform(0, 10)) for day in range(days) for tile in TILES]


def _build_item(tile, day, cloud_percent):
    epsg, west, north = TILES[tile]
    square = shapely.box(west, north - SIDE_M, west + SIDE_M, north).segmentize(SIDE_M / 8)
    outline = transform_geometries(square, get_transform(f"EPSG:{epsg}", LONLAT))
    assets = {}
    for asset, band in FILES.items():
        same_size = [b for b in BANDS if (b in TEN_METRE_BANDS) == (band in TEN_METRE_BANDS)]
        served = (
            band if band == "SCL" else same_size[(same_size.index(band) + day) % len(same_size)]
        )
        grid, side = get_grid(tile, band)
        assets[asset] = {
            "href": f"/{day}/{tile}_{served}.tif",
            "type": "image/tiff; application=geotiff; profile=cloud-optimized",
            "roles": ["data"],
            "proj:shape": [side, side],
            "proj:transform": grid[:6],
            "raster:bands": [{"nodata": 0, "data_type": "uint8" if band == "SCL" else "uint16"}],
        }
    return {
        "type": "Feature",
        "stac_version": "1.0.0",
        "stac_extensions": [
            f"https://stac-extensions.github.io/{name}/v1.1.0/schema.json"
            for name in ("projection", "raster")
        ],
        "id": f"{tile}_{day}",
        "collection": "sentinel-2-l2a",
        "bbox": outline.bounds,
        "geometry": outline.__geo_interface__,
        "properties": {
            "datetime": f"2026-01-{day + 1:02}T06:00:00Z",
            "eo:cloud_cover": cloud_percent,
            "proj:epsg": epsg,
            "s2:processing_baseline": "05.11",
            "earthsearch:boa_offset_applied": True,
        },
        "assets": assets,
        "links": [],
    }


def get_tile_path(directory, path):
    return directory / path.rpartition("/")[2]


def make_handler(directory, days):
    search = make_catalogue_handler(directory, build_items(days), 50)
    return lambda request: (
        search(request) if request.path == "/search" else get_tile_path(directory, request.path)
    )
