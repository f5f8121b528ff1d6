"""Loopback XYZ, WMTS and WMS sources whose pictures depend on the requested extent."""

import io
import re

import numpy as np
from PIL import Image

from earthpv_qgis.core.imagery_source import ImagerySource, LicenceClass, SourceType
from tests.imagery_servers import serve_imagery

_HALF_WORLD_M = 20037508.342789244
_WMTS_OPTIONS = {"layers": "red", "tileMatrixSet": "web", "format": "image/png", "crs": "EPSG:3857"}


def render_pattern(bounds, size):
    """Return an image of `bounds` in EPSG:3857, whose colours are a function of the position."""
    west, south, east, north = bounds
    x, y = np.meshgrid(np.linspace(west, east, size[0]), np.linspace(north, south, size[1]))
    return Image.fromarray((np.dstack([x * 3, y * 3, x + y]) % 200).astype(np.uint8))


def serve_pictures(server, source_type, render=render_pattern, licence_class=LicenceClass.OPEN):
    """Make `server` answer with `render(bounds, size)`, and return a source of `source_type`."""
    addresses = serve_imagery(server)
    answer_capabilities = server.answer

    def answer(request):
        query = {key.lower(): value for key, value in request.query.items()}
        if match := re.match(r"/(xyz|tile/red)/(\d+)/(\d+)/(\d+)", request.path):
            zoom, column, row = map(int, match.groups()[1:])
            if match[1] != "xyz":
                column, row = row, column
            side_m = 2 * _HALF_WORLD_M / 2**zoom
            west, north = column * side_m - _HALF_WORLD_M, _HALF_WORLD_M - row * side_m
            image = render((west, north - side_m, west + side_m, north), (256, 256))
        elif query.get("request") == "GetMap":
            size = int(query["width"]), int(query["height"])
            image = render(tuple(map(float, query["bbox"].split(","))), size)
        else:
            return answer_capabilities(request)
        image.save(buffer := io.BytesIO(), "jpeg", quality=90)
        return 200, buffer.getvalue(), {"Content-Type": "image/jpeg", "Cache-Control": "no-store"}

    server.answer = answer
    options = tuple(_WMTS_OPTIONS.items()) if source_type is SourceType.WMTS else ()
    address = getattr(addresses, source_type.value)
    return ImagerySource(
        "pictures", source_type, address, licence_class, provider_options=options, max_zoom=19
    )
