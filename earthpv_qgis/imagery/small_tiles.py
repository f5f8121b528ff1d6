"""A direct reader for EarthPV's own composites, which decodes only the tiles it needs.

Roofs lie on a twentieth of a cell's pixels, but on nine in ten of its 256-pixel tiles. So these
files have small tiles, and GDAL is bypassed because its cost per tile would undo the gain.
"""

from io import BufferedReader
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from rasterio.io import DatasetReader

from ..core.arrays import Array, IndexArray
from .bands import BANDS
from .tiff import TiffHeader

TILE_SIDE = 32
PROFILE = {
    "blockxsize": TILE_SIDE,
    "blockysize": TILE_SIDE,
    "compress": "zstd",
    "zstd_level": 1,
    "dtype": "uint16",
    "interleave": "pixel",
    "nodata": 0,
}
_TILE_BYTES = TILE_SIDE * TILE_SIDE * len(BANDS) * 2


class TileSample(NamedTuple):
    stored: Array
    """(pixel, band) values."""
    lattice_row: IndexArray
    lattice_column: IndexArray
    lattice_stored: Array
    """Evenly spaced pixels of the tiles that were read, which show where there is no data."""


def has_small_tiles(file: DatasetReader) -> bool:
    structure = file.tags(ns="IMAGE_STRUCTURE")
    return (
        file.driver == "GTiff"
        and file.block_shapes == [(TILE_SIDE, TILE_SIDE)] * len(BANDS)
        and structure.get("COMPRESSION") == "ZSTD"
        and structure.get("INTERLEAVE") == "PIXEL"
        and structure.get("PREDICTOR", "1") == "1"
        and file.dtypes[0] == "uint16"
        and not file.tags(1, ns="IMAGE_STRUCTURE")  # which would state fewer bits
        and file.nodata == 0
        and pa.Codec.is_available("zstd")
    )


def read_pixels(path: str, width: int, row: IndexArray, column: IndexArray) -> TileSample:
    """Read the pixels at `row`, `column`; raise OSError or ValueError if `path` is corrupt."""
    tiles_per_row = -(-width // TILE_SIDE)
    tile_row = row // TILE_SIDE
    tile_column = column // TILE_SIDE
    tile = tile_row * tiles_per_row + tile_column
    with open(path, "rb") as file:
        header = read_header(file)
        is_required = np.bincount(tile, minlength=len(header.sizes)) > 0
        # A tile that holds only zeros is not stored.
        tiles = np.flatnonzero(is_required & (header.sizes > 0))
        frames = _read_ranges(file, header.offsets[tiles], header.sizes[tiles])
    stored = np.zeros((len(row), len(BANDS)), np.uint16)
    corners = np.zeros((len(is_required), len(BANDS)), np.uint16)
    if len(tiles):
        # ZSTD decodes any number of frames in one call.
        decoded = pa.decompress(frames, len(tiles) * _TILE_BYTES, "zstd")
        pixels = np.frombuffer(decoded, f"{header.byte_order}u2").reshape(-1, len(BANDS))
        start = np.zeros(len(is_required), np.intp)
        start[tiles] = np.arange(len(tiles)) * TILE_SIDE**2
        pixel_index = (row - tile_row * TILE_SIDE) * TILE_SIDE + column - tile_column * TILE_SIDE
        stored = pixels.take(start.take(tile) + pixel_index, axis=0)
        if len(tiles) < is_required.sum():
            stored[header.sizes.take(tile) == 0] = 0
        corners[tiles] = pixels[:: TILE_SIDE**2]
    tile_rows, tile_columns = np.divmod(np.flatnonzero(is_required), tiles_per_row)
    return TileSample(stored, tile_rows * TILE_SIDE, tile_columns * TILE_SIDE, corners[is_required])


def read_header(file: BufferedReader) -> TiffHeader:
    def read_range(offset: int, count: int) -> bytes:
        file.seek(offset)
        return file.read(count)

    return TiffHeader.parse(read_range)


def _read_ranges(file: BufferedReader, offsets: IndexArray, sizes: IndexArray) -> pa.Buffer:
    """Read and concatenate byte ranges; adjacent ranges take one read."""
    if sizes.max(initial=0) > 2 * _TILE_BYTES:
        raise ValueError("its index is damaged")
    frames = pa.allocate_buffer(sizes.sum())
    target = memoryview(frames)
    ends = offsets + sizes
    is_first = offsets != np.append(-1, ends[:-1])
    for start, end in zip(offsets[is_first], ends[np.roll(is_first, -1)], strict=True):
        file.seek(start)
        if file.readinto(target[: end - start]) < end - start:
            raise ValueError("it is truncated")
        target = target[end - start :]
    return frames
