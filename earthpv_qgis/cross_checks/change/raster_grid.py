"""Read imagery onto a pixel grid, and write rasters on one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from rasterio.transform import Affine
from rasterio.warp import Resampling, reproject

from ...core.arrays import BoolArray, Box, FloatArray, IndexArray
from ...geometry.geodesy import LONLAT, get_transform
from ...imagery.composite_files import create_geotiff
from ...imagery.mosaic import Imagery
from ...imagery.raster import Raster, apply_affine


@dataclass(frozen=True)
class GridWindow:
    """A window of a pixel grid, which may extend beyond the raster that defines the grid."""

    crs: str
    origin: Affine
    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def from_raster(cls, raster: Raster) -> GridWindow:
        return cls(raster.crs, raster.transform, 0, 0, raster.height, raster.width)

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    @property
    def pixel_count(self) -> int:
        return math.prod(self.shape)

    @property
    def transform(self) -> Affine:
        grid = self.origin
        x, y = apply_affine(grid, self.left, self.top)
        return Affine(grid.a, grid.b, x, grid.d, grid.e, y)

    @property
    def box(self) -> Box:
        """The bounds in longitude and latitude."""
        lon, lat = self._sample_points(LONLAT)
        lon = np.unwrap(lon, period=360)
        return float(lon.min()), float(lat.min()), float(lon.max()), float(lat.max())

    def enclose(self, other: GridWindow, margin: int = 0) -> GridWindow:
        """Return the window of this grid that contains `other`, plus `margin` pixels."""
        column, row = np.round(apply_affine(~self.origin, *other._sample_points(self.crs)), 4)
        return replace(
            self,
            top=int(np.floor(row.min())) - margin,
            left=int(np.floor(column.min())) - margin,
            bottom=int(np.ceil(row.max())) + margin,
            right=int(np.ceil(column.max())) + margin,
        )

    def split(self, max_side: int) -> list[GridWindow]:
        """Split into equal windows with sides of at most `max_side` pixels."""

        def split_range(low: int, high: int) -> list[tuple[int, int]]:
            count = math.ceil((high - low) / max_side)
            return list(pairwise(np.linspace(low, high, count + 1).astype(int).tolist()))

        return [
            replace(self, top=top, left=left, bottom=bottom, right=right)
            for top, bottom in split_range(self.top, self.bottom)
            for left, right in split_range(self.left, self.right)
        ]

    def _sample_points(self, crs: str) -> tuple[FloatArray, FloatArray]:
        lattice = np.meshgrid(
            np.linspace(self.left, self.right, 9), np.linspace(self.top, self.bottom, 9)
        )
        x, y = apply_affine(self.origin, lattice[0].ravel(), lattice[1].ravel())
        return (x, y) if crs == self.crs else get_transform(self.crs, crs)(x, y)


def read_onto_grid(
    window: GridWindow, imagery: Imagery, resampling: str = "bilinear"
) -> FloatArray:
    """Return (band, row, column) values of `window`, NaN for nodata; resample only if needed."""
    image = np.full((len(imagery.rasters[0].indexes), *window.shape), np.nan, np.float32)
    for mosaic in imagery.select_intersecting(window.box).build_mosaics():
        grid = GridWindow.from_raster(mosaic.rasters[0])
        source = grid.enclose(window)
        is_aligned = source.crs == window.crs and np.allclose(
            source.transform, window.transform, 1e-12, 1e-9
        )
        if not is_aligned:
            source = grid.enclose(window, margin=2)
        indices = np.mgrid[source.top : source.bottom, source.left : source.right]
        pixels = mosaic.read_pixels(*indices.astype(np.int32).reshape(2, -1))
        values = pixels.T.astype("f4", "C").reshape(-1, *source.shape)
        if not is_aligned:
            values = reproject(
                values,
                np.empty_like(image),
                src_transform=source.transform,
                src_crs=source.crs,
                src_nodata=np.nan,
                dst_transform=window.transform,
                dst_crs=window.crs,
                dst_nodata=np.nan,
                resampling=Resampling[resampling],
            )[0]
        np.copyto(image, values, where=np.isnan(image[0]))
    return image


@contextmanager
def open_raster_writer(
    path: Path, extent: GridWindow, band_names: tuple[str, ...], description: str
) -> Iterator[Callable[[GridWindow, IndexArray, BoolArray], None]]:
    """Yield a function that writes uint8 windows to a new GeoTIFF. Unwritten pixels are nodata."""
    # No DEFLATE, which a mask band would use too: it aborts if pyarrow was loaded before GDAL.
    with create_geotiff(
        path,
        (len(band_names), *extent.shape),
        extent.crs,
        extent.transform,
        dtype="uint8",
        compress="lzw",
        bigtiff="if_safer",
    ) as file:
        file.update_tags(NODATA_VALUES=" ".join("0" * len(band_names)))
        file.descriptions = band_names
        file.update_tags(TIFFTAG_IMAGEDESCRIPTION=description)

        def write_window(window: GridWindow, values: IndexArray, valid: BoolArray) -> None:
            rows = window.top - extent.top, window.bottom - extent.top
            columns = window.left - extent.left, window.right - extent.left
            values = np.where(valid, values, file.read(window=(rows, columns))).astype(np.uint8)
            file.write(values, window=(rows, columns))

        yield write_window
