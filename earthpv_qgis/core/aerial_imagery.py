"""The interface through which a model reads high-resolution imagery."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol, TypeAlias

from .arrays import BoolArray, Box, IndexArray

PixelWindow: TypeAlias = tuple[float, float, float, float]
"""Column, row, width and height."""
PixelReader: TypeAlias = Callable[[PixelWindow, int], tuple[IndexArray, BoolArray]]
"""Maps a window and an output size to (row, column, RGB) uint8 pixels and a validity mask."""


class AerialImagery(Protocol):
    """A raster file, or any raster layer that is open in QGIS."""

    source: Path | str
    crs: str
    transform: tuple[float, ...]
    """The six affine coefficients from (column, row) to the CRS."""
    box: Box
    """The bounds in longitude and latitude."""
    pixel_m: float | None
    """The pixel size, or None for a tile service, which has several."""

    def open_reader(self) -> AbstractContextManager[PixelReader]: ...
