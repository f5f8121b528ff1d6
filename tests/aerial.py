"""Simulated aerial imagery: plain roofs, some with a grid of dark modules."""

import numpy as np
import shapely
from PIL import Image
from rasterio.features import rasterize
from rasterio.transform import Affine

from tests.helpers import write_raster


def draw_modules(pixel_indices, gsd_m):
    """Return the RGB values of a module grid at `pixel_indices`, a pair of rows and columns."""
    row, column = np.multiply(pixel_indices, gsd_m)
    return np.where(((row % 1.6 < 0.3) | (column % 1.2 < 0.3))[..., None], 190, [25, 35, 80])


def draw_chip(has_pv, rng, side=48):
    image = np.full((side, side, 3), [90, 120, 70])
    (top, left, bottom, right) = rng.integers(6, size=4)
    image[top : side - bottom, left : side - right] = rng.integers(80, 200) + rng.integers(0, 40, 3)
    image += rng.integers(0, 12, (side, side, 1))
    if has_pv:
        top, left = rng.integers(4, side - 24, 2)
        image[top : top + 20, left : left + 20] = draw_modules(np.indices((20, 20)), 0.2)
    return image.clip(1, 255).astype("u1")


def write_chips(directory, count=30, side=48):
    rng = np.random.default_rng(0)
    for name in ("pv", "no_pv"):
        (directory / name).mkdir(parents=True)
        for x, y in rng.integers(2_500_000, 2_600_000, (count, 2)):
            Image.fromarray(draw_chip(name == "pv", rng, side)).save(
                directory / name / f"roof_{x}_{y}.png"
            )
    return directory


def write_orthophoto(path, roofs, panels, gsd_m, crs, bounds=None):
    """Render `roofs` and `panels`, which are in `crs`; its unit is treated as a metre."""
    west, south, east, north = bounds or shapely.total_bounds(roofs) + [-30, -30, 30, 30]
    shape = (int((north - south) / gsd_m), int((east - west) / gsd_m))
    rng = np.random.default_rng(0)
    transform = Affine(gsd_m, 0, west, 0, -gsd_m, north)
    roof = rasterize(
        zip(roofs, range(1, len(roofs) + 1), strict=True), shape, transform=transform, dtype="u4"
    )
    colours = np.vstack(
        [
            [90, 120, 70],
            rng.integers(80, 200, (len(roofs), 1)) + rng.integers(0, 40, (len(roofs), 3)),
        ]
    )
    image = colours.astype("u1")[roof] + rng.integers(0, 12, (*shape, 1), "u1")
    covered = rasterize(panels, shape, transform=transform, dtype="u1") > 0
    image[covered] = draw_modules(np.nonzero(covered), gsd_m)
    return write_raster(path, np.moveaxis(image, -1, 0), None, crs, transform=transform, tiled=True)
