"""Extract roof chips from aerial imagery at a fixed ground sampling distance (GSD)."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
import shapely
import shapely.affinity
from rasterio.features import rasterize
from rasterio.transform import Affine

from ...core.aerial_imagery import AerialImagery, PixelReader
from ...core.arrays import Box, FloatArray, GeometryArray, IndexArray, intersects_box
from ...core.errors import InputError
from ...core.progress import Progress
from ...geometry.geodesy import (
    LONLAT,
    LocalProjection,
    Transform,
    get_transform,
    transform_geometries,
)
from ...imagery.raster import apply_affine
from .orthophoto import FILL_VALUE

_MARGIN_M = 2.0
"""The typical misalignment between footprints and orthophotos."""
MIN_COVERAGE = 0.9
"""Fraction of a roof that must have imagery; high, since panels could be on any part of it."""
_OVERHANG = 0.2
"""A roof may exceed its chips by this fraction of a chip before another is added."""
_MAX_CHIPS = 400
_MAX_GSD_RATIO = 5
_MARGIN = 1
_ROOF = 2


def check_resolution(imagery: AerialImagery, gsd_m: float, progress: Progress) -> None:
    """Raise InputError or warn if `imagery` is too coarse for a model that works at `gsd_m`."""
    pixel_m = imagery.pixel_m or gsd_m
    message = f"{imagery.source} has {pixel_m:.2g} m pixels, and the model works at {gsd_m:g} m."
    if pixel_m > _MAX_GSD_RATIO * gsd_m:
        raise InputError(f"{message} Panels cannot be seen on it. Use finer imagery.")
    if pixel_m > 1.5 * gsd_m:
        progress.warn(f"{message} It may miss panels. Use finer imagery if there is any.")


def get_pixel_transform(imagery: AerialImagery) -> Transform:
    """Return the transform from longitude and latitude to the columns and rows of `imagery`."""
    project = get_transform(LONLAT, imagery.crs)
    inverse = ~Affine(*imagery.transform)
    return lambda lon, lat: apply_affine(inverse, *project(lon, lat))


def compute_pixel_size_m(box: Box, to_pixels: Transform) -> FloatArray:
    """Return the true width of a column and the height of a row of `to_pixels` at `box`."""
    east_m = np.array([0.0, 1, 0])
    north_m = np.array([0.0, 0, 1])
    lon, lat = LocalProjection.from_box(box).inverse(east_m, north_m)
    pixels = np.array(to_pixels(lon, lat))
    pixels_per_metre = pixels[:, 1:] - pixels[:, :1]
    return np.linalg.norm(np.linalg.inv(pixels_per_metre), axis=0)


@dataclass(frozen=True)
class ChipExtractor:
    """Crops chips of `side` pixels at `gsd_m`. Its fields are stored with a model."""

    side: int
    gsd_m: float
    masked: bool
    """Whether all but the roof is greyed out, so that a neighbour's panels do not count."""

    @property
    def single_chip_m2(self) -> float:
        """The largest roof area that is assumed to fit in one chip."""
        return (self.side * self.gsd_m) ** 2 / 2

    def extract_chips(
        self,
        imagery: AerialImagery,
        roofs: GeometryArray,
        progress: Progress,
        centres: GeometryArray | None = None,
    ) -> Iterator[tuple[int, list[IndexArray]]]:
        """Yield the row of each roof with imagery, and chips that tile it or its `centres` item."""
        centres = roofs if centres is None else centres
        to_pixels = get_pixel_transform(imagery)

        def to_chip_pixels(shape: shapely.Geometry, scale: FloatArray) -> shapely.Geometry:
            return shapely.transform(transform_geometries(shape, to_pixels), lambda xy: xy * scale)

        rows = np.flatnonzero(intersects_box(shapely.bounds(roofs), imagery.box))
        # North to south, so that each block of the file is decompressed about once.
        rows = rows[np.argsort(-shapely.bounds(roofs[rows])[:, 3], kind="stable")]
        with imagery.open_reader() as read:
            for index, row in enumerate(rows.tolist()):
                progress.report(index / len(rows))
                scale = compute_pixel_size_m(roofs[row].bounds, to_pixels) / self.gsd_m
                roof = to_chip_pixels(roofs[row], scale)
                centre = to_chip_pixels(centres[row], scale)
                corners = self._list_chip_corners(roof, centre)
                if chips := self._read_chips(roof, corners, scale, read):
                    yield row, chips

    def _list_chip_corners(
        self, roof: shapely.Geometry, extent: shapely.Geometry
    ) -> list[tuple[float, float]]:
        """Return corners of the chips that tile `extent` and touch `roof`; none if too many."""
        left, top, right, bottom = extent.bounds
        offsets = self._list_chip_offsets(left, right), self._list_chip_offsets(top, bottom)
        corners = [
            (x, y)
            for x, y in product(*offsets)
            if roof.intersects(shapely.box(x, y, x + self.side, y + self.side))
        ]
        return corners if len(corners) <= _MAX_CHIPS else []

    def _list_chip_offsets(self, low: float, high: float) -> FloatArray:
        count = max(int(np.ceil((high - low) / self.side - _OVERHANG)), 1)
        middles = low + (np.arange(count) + 0.5) * (high - low) / count
        return middles - self.side / 2

    def _read_chips(
        self,
        roof: shapely.Geometry,
        corners: list[tuple[float, float]],
        scale: FloatArray,
        read: PixelReader,
    ) -> list[IndexArray]:
        chips: list[IndexArray] = []
        roof_pixels = 0
        valid_pixels = 0
        scale_x, scale_y = scale
        for x, y in corners:
            window = x / scale_x, y / scale_y, self.side / scale_x, self.side / scale_y
            image, valid = read(window, self.side)
            local_roof = shapely.affinity.translate(roof, -x, -y)
            zones = [(local_roof.buffer(_MARGIN_M / self.gsd_m), _MARGIN), (local_roof, _ROOF)]
            zone = rasterize(zones, (self.side, self.side), all_touched=True)
            roof_pixels += (zone == _ROOF).sum()
            valid_pixels += (valid & (zone == _ROOF)).sum()
            visible = valid & (zone > 0) if self.masked else valid
            # A uniform colour is a placeholder, not imagery.
            if visible.any() and np.ptp(image[valid], axis=0).any():
                chips.append(np.where(visible[..., None], image, FILL_VALUE).astype(np.uint8))
        return chips if valid_pixels >= MIN_COVERAGE * roof_pixels else []
