"""Windowed reading of aerial imagery as uint8 RGB."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from rasterio.enums import ColorInterp, Resampling
from rasterio.io import DatasetReader
from rasterio.windows import Window

from ...core.aerial_imagery import AerialImagery, PixelReader, PixelWindow
from ...core.arrays import Array, BoolArray, Box, IndexArray
from ...core.urls import redact_url
from ...imagery.raster import compute_outline, open_dataset
from ...storage.vector_layers import make_missing_crs_error

FILL_VALUE = 112
"""The grey level of masked and nodata pixels."""
_RGB = ColorInterp.red, ColorInterp.green, ColorInterp.blue
_OVERVIEW_SIDE = 512


class Orthophoto:
    def __init__(self, path: Path | str, crs: str | None = None) -> None:
        self._path = str(path)
        self.source: Path | str = Path(redact_url(path))
        with open_dataset(self._path) as file:
            if not (crs or file.crs) or file.transform.is_identity:
                raise make_missing_crs_error(redact_url(path))
            self.crs: str = crs or file.crs.to_wkt()
            self.transform: tuple[float, ...] = tuple(file.transform[:6])
            outline, sides = compute_outline(file, self.crs)
            self.box: Box = outline.bounds
            self.pixel_m: float | None = max(sides)
            self._white_level = 255.0
            if file.dtypes[0] != "uint8":
                shape = min(file.height, _OVERVIEW_SIDE), min(file.width, _OVERVIEW_SIDE)
                values, valid = read_rgb(file, out_shape=shape)
                self._white_level = estimate_white_level(values[valid])

    @contextmanager
    def open_reader(self) -> Iterator[PixelReader]:
        def read_window(window: PixelWindow, side: int) -> tuple[IndexArray, BoolArray]:
            left, top, width, height = window
            margins = left, top, file.width - left - width, file.height - top - height
            values, valid = read_rgb(
                file,
                window=Window(*window),
                out_shape=(side, side),
                resampling=Resampling.bilinear,
                boundless=min(margins) < 0,
            )
            # Pure black is the collar of a mosaic that states no nodata.
            return scale_to_uint8(values, self._white_level), valid & values.any(axis=-1)

        with open_dataset(self._path) as file:
            yield read_window


def open_aerial_imagery(source: AerialImagery | Path | str) -> AerialImagery:
    return Orthophoto(source) if isinstance(source, Path | str) else source


def read_rgb(file: DatasetReader, **options: object) -> tuple[Array, BoolArray]:
    """Return unscaled (row, column, RGB) values and a validity mask; expand grey and palettes."""
    colours = file.colorinterp
    if set(_RGB) <= set(colours):
        bands = [colours.index(colour) + 1 for colour in _RGB]
    else:
        bands = [1, 2, 3] if file.count >= 3 else [1]
    has_palette = colours[0] is ColorInterp.palette
    if has_palette:
        options["resampling"] = Resampling.nearest
    values = np.moveaxis(file.read(bands, **options), 0, -1)
    valid = file.read_masks(bands, **options).any(axis=0) & np.isfinite(values).all(axis=-1)
    if has_palette:
        palette = np.array(list(file.colormap(1).values()), np.uint8)
        return palette[values[..., 0], :3], valid
    return np.broadcast_to(values, (*valid.shape, 3)), valid


def estimate_white_level(values: Array) -> float:
    """Return 1, or the maximum of the smallest bit depth that holds 99.9% of `values`."""
    maximum = float(np.quantile(values, 0.999)) if values.size else 1
    if maximum <= 1.5:
        return 1.0
    bits = max(np.ceil(np.log2(maximum + 1)), 8)
    return 2**bits - 1


def scale_to_uint8(values: Array, white_level: float) -> IndexArray:
    if values.dtype == np.uint8:
        return values
    return np.clip(np.rint(np.nan_to_num(values) * (255 / white_level)), 0, 255).astype(np.uint8)
