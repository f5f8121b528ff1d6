"""A loopback XYZ server of an orthophoto, whose every answer takes LATENCY_S."""

import time
from io import BytesIO
from threading import Lock

import numpy as np
import rasterio
from PIL import Image
from pyproj import Transformer
from rasterio.windows import Window

from tests.servers import Server

LATENCY_S = 0.4
HALF_WORLD_M = 20037508.342789244
TILE_PX = 256
NOISE = np.random.default_rng(0).integers(70, 110, (TILE_PX, TILE_PX, 3), np.uint8)
MIN_ZOOM = 16
"""The orthophoto has no overviews."""


class TileServer(Server):
    """Serves /{any prefix}/{z}/{x}/{y}. The file `busy_path` exists while a request is open."""

    def __init__(self, orthophoto, busy_path):
        super().__init__(self.answer_request)
        self.orthophoto = rasterio.open(orthophoto)
        self.transformer = Transformer.from_crs(3857, self.orthophoto.crs, always_xy=True)
        self.busy_path, self.open_count = busy_path, 0
        self.count_lock, self.render_lock = Lock(), Lock()

    def answer_request(self, request):
        deadline = time.monotonic() + LATENCY_S
        self.count_request(1)
        try:
            zoom, column, row = map(int, request.path.split("/")[-3:])
            if zoom < MIN_ZOOM:
                return 404, b""
            tile = self.render_tile(zoom, column, row)
            time.sleep(max(deadline - time.monotonic(), 0))
        finally:
            self.count_request(-1)
        return 200, tile, {"Content-Type": "image/jpeg", "Cache-Control": "max-age=86400"}

    def count_request(self, change):
        with self.count_lock:
            self.open_count += change
            if self.open_count:
                self.busy_path.touch()
            else:
                self.busy_path.unlink()

    def render_tile(self, zoom, column, row):
        """Return a JPEG. Noise fills the gaps between the data's tiles: real imagery has none."""
        side_m = 2 * HALF_WORLD_M / 2**zoom
        x = (column + np.array([0, 1, 0, 1])) * side_m - HALF_WORLD_M
        y = HALF_WORLD_M - (row + np.array([0, 0, 1, 1])) * side_m
        with self.render_lock:
            corners = np.array(~self.orthophoto.transform * self.transformer.transform(x, y)).T
            origin = np.floor(corners.min(axis=0)) - 1
            window = Window(*origin, *np.ceil(np.ptp(corners, axis=0)) + 3)
            is_inside = window == window.crop(*self.orthophoto.shape)
            bands = self.orthophoto.read(window=window, boundless=not is_inside)
        matrix = np.vstack([(corners[1:3] - corners[0]) / TILE_PX, corners[0] - origin]).T
        image = Image.fromarray(bands.transpose(1, 2, 0)).transform(
            (TILE_PX, TILE_PX), Image.Transform.AFFINE, matrix.ravel(), Image.Resampling.BILINEAR
        )
        pixels = np.where(np.any(image, axis=2, keepdims=True), image, NOISE)
        Image.fromarray(pixels).save(buffer := BytesIO(), "jpeg", quality=90)
        return buffer.getvalue()

    def close(self):
        super().close()
        with self.render_lock:
            self.orthophoto.close()
