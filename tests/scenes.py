"""Sentinel-2 scenes as files and STAC items, for the loopback catalogue."""

import json

import numpy as np
import rasterio
import shapely
from rasterio.transform import Affine
from rasterio.warp import transform_bounds

from earthpv_qgis.imagery.bands import BANDS

ASSETS = (
    "blue",
    "green",
    "red",
    "rededge1",
    "rededge2",
    "rededge3",
    "nir",
    "nir08",
    "swir16",
    "swir22",
    "scl",
)
TEN_METRE_BANDS = ("B02", "B03", "B04", "B08")


def write_scene(
    directory, day, values, classes, crs, west, north, offset=0, block=256, **properties
):
    """Write (band, row, column) `values` at 10 m; return an item shaped like Earth Search's."""
    name, assets = f"S2_{day}_{len(list(directory.glob('S2_*')))}", {}
    (directory / name).mkdir(parents=True)
    for band, asset, data in zip((*BANDS, "SCL"), ASSETS, (*values, classes), strict=True):
        step = 1 if band in TEN_METRE_BANDS else 2
        data = data[::step, ::step]
        data = (
            data.astype("uint8")
            if band == "SCL"
            else np.where(data > 0, data + offset, 0).astype("uint16")
        )
        transform = Affine(10 * step, 0, west, 0, -10 * step, north)
        layout = dict(
            tiled=True,
            blockxsize=block // step,
            blockysize=block // step,
            compress="deflate",
            predictor=2,
            zlevel=1,
        )
        path = directory / name / f"{band}.tif"
        with rasterio.open(
            path, "w", "GTiff", *data.shape[::-1], 1, crs, transform, data.dtype, 0, **layout
        ) as file:
            file.write(data, 1)
            box = transform_bounds(crs, 4326, *file.bounds)
        assets[asset] = {
            "href": f"/{name}/{band}.tif",
            "type": "image/tiff; application=geotiff; profile=cloud-optimized",
            "roles": ["data"],
            "proj:shape": data.shape,
            "proj:transform": transform[:6],
            "raster:bands": [{"nodata": 0, "data_type": data.dtype.name}],
        }
    defaults = {
        "datetime": f"{day}T10:00:00Z",
        "eo:cloud_cover": 1,
        "proj:epsg": int(crs[5:]),
        "s2:processing_baseline": "05.00",
    }
    return {
        "type": "Feature",
        "stac_version": "1.0.0",
        "stac_extensions": [
            f"https://stac-extensions.github.io/{e}/v1.1.0/schema.json"
            for e in ("projection", "raster")
        ],
        "id": name,
        "collection": "sentinel-2-l2a",
        "bbox": box,
        "geometry": shapely.box(*box).__geo_interface__,
        "properties": defaults | {"earthsearch:boa_offset_applied": not offset} | properties,
        "assets": assets,
        "links": [],
    }


def make_catalogue_handler(directory, items, page_size=5):
    """Return a request handler that pages through `items` and serves their files."""

    def handle_request(request):
        if not request.path.endswith("/search"):
            return directory / request.path.lstrip("/")
        body = json.loads(request.body)
        start = body.get("next", 0)
        link = {
            "rel": "next",
            "href": f"http://{request.headers['Host']}{request.path}",
            "method": "POST",
            "body": body | {"next": start + page_size},
        }
        return {
            "type": "FeatureCollection",
            "features": items[start : start + page_size],
            "links": [link] * (start + page_size < len(items)),
        }

    return handle_request
