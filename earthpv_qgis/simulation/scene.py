"""Renders a simulated world as Sentinel-2 scenes, with mixed pixels, blur and noise."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import shapely
from scipy.ndimage import gaussian_filter, minimum_filter

from ..core.arrays import Array, BoolArray, Box, FloatArray, GeometryArray, IndexArray
from ..core.parallel import map_parallel
from ..core.progress import SILENT, Progress
from ..geometry import geodesy
from ..geometry.geodesy import LONLAT, get_transform
from ..geometry.polygon_array import PolygonArray
from ..geometry.zonal import compute_pixel_weights
from ..imagery.bands import B02, B03, B04, B08, BANDS
from ..labels.installations import find_overlapping_pairs
from .world import World, sample_smooth_field

PIXEL_M = 10
ROOF = np.array([0.114, 0.140, 0.163, 0.176, 0.194, 0.202, 0.212, 0.210, 0.238, 0.215])
ROOF_SD = np.array([0.028, 0.034, 0.042, 0.038, 0.036, 0.037, 0.042, 0.038, 0.043, 0.046])
"""PV-free roofs as the method's authors measured them in Pakistan, mixed pixels included."""
PANEL = np.array([0.090, 0.092, 0.092, 0.108, 0.124, 0.128, 0.112, 0.130, 0.215, 0.140])
SOIL = np.array([0.116, 0.146, 0.178, 0.190, 0.194, 0.198, 0.204, 0.204, 0.252, 0.236])
CROP = np.array([0.045, 0.072, 0.052, 0.105, 0.245, 0.300, 0.320, 0.325, 0.185, 0.100])
_CLEAR, _CLOUD = 4, 9
"""Values of Sentinel-2's scene classification."""
_MATERIAL_SD = 0.0058
"""How much roof materials differ band by band. It sets the AUC, here near the paper's."""


@dataclass(frozen=True)
class Scene:
    pixels: Array
    """(band, row, column) reflectance x 10,000."""
    crs: str
    west: float
    north: float
    pv_contributions: tuple[Array, ...] = ()
    """Per intersection of an array and a pixel: pixel index, array index, and change per band."""

    def remove_arrays(self, mask: BoolArray, box: Box) -> "Scene":
        """Return the pixels around `box` without the PV arrays selected by `mask`."""
        cropped = self.crop(box)
        pixel, array_index, added = self.pv_contributions
        row, column = np.divmod(pixel, self.pixels.shape[2])
        row = row - int(self.north - cropped.north) // PIXEL_M
        column = column - int(cropped.west - self.west) // PIXEL_M
        _, height, width = cropped.pixels.shape
        is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        is_removed = mask[array_index] & is_inside
        change = np.zeros((height, width, len(BANDS)))
        np.add.at(change, (row[is_removed], column[is_removed]), added[is_removed])
        blurred = [_blur_band(change[..., band], band) for band in range(len(BANDS))]
        return replace(cropped, pixels=cropped.pixels - 10_000 * np.array(blurred))

    def mask_cloud(self, lon: float, lat: float, radius_m: float) -> "Scene":
        """Return a copy with no data within `radius_m` of (`lon`, `lat`)."""
        x, y = get_transform(LONLAT, self.crs)(np.array(lon), np.array(lat))
        row, column = np.ogrid[: self.pixels.shape[1], : self.pixels.shape[2]]
        distance_m = np.hypot(self.west + column * PIXEL_M - x, self.north - row * PIXEL_M - y)
        return replace(self, pixels=self.pixels * (distance_m > radius_m))

    def crop(self, box: Box) -> "Scene":
        """Return the pixels around the longitude-latitude `box`."""
        west, south, east, north = _snap_to_pixels(box, self.crs)
        top, bottom = (max(int(self.north - y) // PIXEL_M, 0) for y in (north, south))
        left, right = (max(int(x - self.west) // PIXEL_M, 0) for x in (west, east))
        corner = self.west + left * PIXEL_M, self.north - top * PIXEL_M
        return Scene(self.pixels[:, top:bottom, left:right], self.crs, *corner)


def _snap_to_pixels(box: Box, crs: str) -> FloatArray:
    west, south, east, north = geodesy.buffer_bounds(box, 3 * PIXEL_M)
    x, y = get_transform(LONLAT, crs)(*np.meshgrid([west, east], [south, north]))
    return np.round(np.array([x.min(), y.min(), x.max(), y.max()]) / PIXEL_M) * PIXEL_M


def render_scene(world: World, rng: np.random.Generator, progress: Progress = SILENT) -> Scene:
    crs = geodesy.get_utm_crs((world.box[0] + world.box[2]) / 2, (world.box[1] + world.box[3]) / 2)
    west, south, east, north = _snap_to_pixels(world.box, crs)
    shape = int(north - south) // PIXEL_M, int(east - west) // PIXEL_M
    project = geodesy.approximate_transform(get_transform(LONLAT, crs), world.box, 0.01)

    def to_pixels(lon: FloatArray, lat: FloatArray) -> tuple[FloatArray, FloatArray]:
        x, y = project(lon, lat)
        return (x - west) / PIXEL_M, (north - y) / PIXEL_M

    def rasterize(outlines: PolygonArray) -> tuple[IndexArray, IndexArray, FloatArray]:
        if not len(outlines):
            return np.zeros(0, int), np.zeros(0, int), np.zeros(0)
        weights = compute_pixel_weights(outlines, to_pixels)
        return weights.row * shape[1] + weights.column, weights.polygon_index, weights.weight

    roofs = rasterize(world.true_roofs)
    panels = rasterize(world.panels)
    built = np.bincount(roofs[0], roofs[2], shape[0] * shape[1]).reshape(shape).astype(np.float32)
    plots = rng.random(np.array(shape) // 14 + 1, np.float32)
    crops = np.kron(plots, np.ones((14, 14), np.float32))[: shape[0], : shape[1]]
    vegetation = np.clip(0.25 + 0.25 * sample_smooth_field(shape, 90, rng) + 0.5 * crops, 0, 1)
    vegetation = vegetation * np.clip(1 - 9 * gaussian_filter(built, 3), 0.12, 1)
    illumination = 1 + 0.04 * sample_smooth_field(shape, 150, rng)
    illumination = illumination + 0.07 * sample_smooth_field(shape, 1, rng)
    color = _sample_roof_colors(world.color_effects, rng)
    background = np.where(world.in_yard[:, None], SOIL, color[world.roof_index])
    panel = PANEL * rng.lognormal(0, 0.12, (len(world.roof_index), 1))

    def render_band(band: int) -> FloatArray:
        image = np.float32(SOIL[band]) + vegetation * np.float32(CROP[band] - SOIL[band])
        image *= illumination * (1 - built)
        for (pixel, polygon, weight), values in ((roofs, color), (panels, panel - background)):
            np.add.at(image.ravel(), pixel, (weight * values[polygon, band]).astype(np.float32))
        return _blur_band(image, band)

    pixels = np.empty((len(BANDS), *shape), np.uint16)
    for band, image in enumerate(map_parallel(render_band, range(len(BANDS)), progress)):
        progress.report(band / len(BANDS))
        image += (rng.random(shape, np.float32) - 0.5) * np.float32(0.007)
        pixels[band] = np.clip(image * 10_000, 1, 10_000)
    arrays = panels[0], panels[1], panels[2][:, None] * (panel - background)[panels[1]]
    return Scene(pixels, crs, float(west), float(north), arrays)


def simulate_time_series(
    scene: Scene, date_count: int, rng: np.random.Generator
) -> Iterator[tuple[IndexArray, IndexArray]]:
    """Yield blue, red and NIR x 10,000, and the scene classes, per date. Fields bear two crops."""
    vegetation = _estimate_vegetation(scene)
    shape = scene.pixels.shape[1:]
    phase = 0.04 * sample_smooth_field(shape, 12, rng)
    soil_contrast = (SOIL - CROP)[[B02, B04, B08], None, None]
    for index in range(date_count):
        bare_fraction = 0.5 - 0.5 * np.cos(4 * np.pi * ((index + 0.5) / date_count - 0.95 + phase))
        values = scene.pixels[[B02, B04, B08]] / 1e4 + vegetation * bare_fraction * soil_contrast
        values += rng.normal(0, 0.003, (3, *shape))
        cloud = sample_smooth_field(shape, 30, rng) > rng.uniform(0.6, 2.5)
        pixels = np.where(cloud, 6000, values.clip(0.001) * 1e4).astype("u2")
        yield pixels, np.where(cloud, _CLOUD, _CLEAR)


def flood_fields(
    scene: Scene, count: int, within: shapely.Geometry, rng: np.random.Generator
) -> GeometryArray:
    """Darken up to `count` plots of `scene` in place, and return them as false footprints."""
    is_cropland = minimum_filter(_estimate_vegetation(scene), 7, mode="constant") > 0.2
    row, column = rng.permutation(np.argwhere(is_cropland))[: 3 * count].T
    x = scene.west + column * PIXEL_M
    y = scene.north - row * PIXEL_M
    boxes = shapely.box(x - 13, y - 17, x + 13, y + 17)
    plots = geodesy.transform_geometries(boxes, get_transform(scene.crs, LONLAT))
    is_disjoint = ~np.isin(np.arange(len(plots)), find_overlapping_pairs(plots)[1])
    selected = np.flatnonzero(is_disjoint & shapely.contains(within, plots))[:count]
    for r, c in zip(row[selected], column[selected], strict=True):
        scene.pixels[:, r - 2 : r + 2, c - 2 : c + 2] = 5000 * (SOIL + PANEL)[:, None, None]
    return plots[selected]


def _estimate_vegetation(scene: Scene) -> FloatArray:
    red, nir = scene.pixels[[B04, B08]] / 1e4
    return np.clip((nir - red - 0.06) / (CROP[B08] - CROP[B04] - 0.06), 0, 1)


def _blur_band(image: FloatArray, band: int) -> FloatArray:
    return gaussian_filter(image, 0.45 if band in (B02, B03, B04, B08) else 0.9, truncate=2.5)


def _sample_roof_colors(color_effects: FloatArray, rng: np.random.Generator) -> FloatArray:
    count = color_effects.shape[1]
    slope = np.linspace(-1, 1, len(BANDS))
    brightness, hue, curvature = rng.standard_normal((3, count, 1))
    brightness += color_effects[0, :, None]
    hue += 2 * color_effects[1, :, None]
    shade = 2.0 * brightness + 0.5 * hue * slope + 0.3 * curvature * (slope**2 - 0.4)
    material_noise = _MATERIAL_SD * rng.standard_normal((count, len(BANDS)))
    return np.clip(ROOF * np.exp(shade * ROOF_SD / ROOF) + material_noise, 0.02, 0.8)
