"""A reader for tiled, pixel-interleaved GeoTIFFs, in which GDAL only decompresses.

GDAL would undo the predictor on every row and separate the bands of every pixel, which adds over
half to the time of DEFLATE itself. So it gets the tiles as one band without a predictor.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from html import escape
from itertools import pairwise

import numpy as np
import rasterio
from rasterio.io import DatasetReader
from rasterio.windows import Window

from ..core.arrays import Array, BoolArray, IndexArray
from .small_tiles import TileSample, read_header
from .tiff import TiffHeader

_TILE_SHAPES = (256, 256), (512, 512)
_MAX_WINDOW_SAMPLES = 2**25
"""Bounds the memory of a read. A cell at 10 m has a third of this."""
_REGION_XML = (
    "<SubfileRegion><Filename>{}</Filename><DestinationOffset>{}</DestinationOffset>"
    "<RegionLength>{}</RegionLength></SubfileRegion>"
)


def read_supported_header(
    file: DatasetReader, row: IndexArray, column: IndexArray
) -> TiffHeader | None:
    """Return the header of the local `file`, or None unless `read_pixels` can read these pixels."""
    structure = file.tags(ns="IMAGE_STRUCTURE")
    is_supported = (
        file.driver == "GTiff"
        and file.block_shapes[0] in _TILE_SHAPES
        and structure.get("COMPRESSION") in ("DEFLATE", "LZW", "ZSTD")
        and structure.get("INTERLEAVE") == "PIXEL"
        and file.dtypes[0] in ("uint16", "int16", "float32")
        and not file.tags(1, ns="IMAGE_STRUCTURE")  # which would state fewer bits
        and len(row)
        and int(np.ptp(row)) * int(np.ptp(column)) * file.count <= _MAX_WINDOW_SAMPLES
    )
    if not is_supported:
        return None
    with suppress(OSError, ValueError), open(file.name, "rb") as content:
        header = read_header(content)
        # GDAL does not report the predictor under DEFLATE's legacy compression code.
        return header if header.predictor in (1, 2) else None
    return None


def read_pixels(
    file: DatasetReader, header: TiffHeader, row: IndexArray, column: IndexArray, stride: int
) -> TileSample:
    """Read all bands at `row`, `column`, and at every `stride`-th pixel of the same tiles.

    A tile that is not stored gives zeros. Raise OSError or IndexError if `file` is corrupt.
    """
    side = file.block_shapes[0][0]
    tiles_per_row = -(-file.width // side)
    tile_row, tile_column = row // side, column // side
    tile = tile_row * tiles_per_row + tile_column
    is_required = np.bincount(tile) > 0
    tiles = np.flatnonzero(is_required)
    # A scanline is one row of one tile; here they are numbered through the required tiles.
    scanline = (np.cumsum(is_required) - 1).take(tile) * side + (row - tile_row * side)
    is_kept = np.bincount(scanline, minlength=len(tiles) * side) > 0
    is_kept[::stride] = True
    values = _read_scanlines(file, header, tiles, is_kept.reshape(-1, side))
    position = np.cumsum(is_kept) - 1
    indices = (column - tile_column * side) * values.shape[1] + position.take(scanline)
    stored = values.reshape(-1, file.count).take(indices, axis=0)

    tile_index, y, x = np.indices((len(tiles), side // stride, side // stride)).reshape(3, -1)
    top, left = np.divmod(tiles.take(tile_index), tiles_per_row)
    rows, columns = top * side + y * stride, left * side + x * stride
    is_inside = (rows < file.height) & (columns < file.width)
    lattice = values[x * stride, position[tile_index * side + y * stride]]
    return TileSample(stored, rows[is_inside], columns[is_inside], lattice[is_inside])


def _read_scanlines(
    file: DatasetReader, header: TiffHeader, tiles: IndexArray, is_kept: BoolArray
) -> Array:
    """Return the (column, scanline, band) values of `tiles`, by the (tile, row) mask `is_kept`."""
    side = is_kept.shape[1]
    sample_bytes = np.dtype(file.dtypes[0]).itemsize
    pixel_type = np.dtype((np.void, file.count * sample_bytes))
    values = np.empty((side, is_kept.sum(), file.count), f"u{sample_bytes}")
    targets = np.split(values.view(pixel_type)[..., 0], is_kept.sum(axis=1).cumsum()[:-1], axis=1)
    decoded = np.empty((side, side * file.count), values.dtype)
    with _open_as_single_band(file, header, tiles) as dataset:
        for index, target in enumerate(targets):
            dataset.read(1, window=Window(0, index * side, side * file.count, side), out=decoded)
            target[:] = decoded.view(pixel_type)[is_kept[index]].T
    if header.predictor == 2:
        for previous, current in pairwise(values):  # several times faster than np.cumsum
            current += previous
    return values.view(file.dtypes[0])


@contextmanager
def _open_as_single_band(
    file: DatasetReader, header: TiffHeader, tiles: IndexArray
) -> Iterator[DatasetReader]:
    """Open a virtual file that consists of a new header for `tiles`, followed by all of `file`."""
    side = file.block_shapes[0][0]
    build_header = partial(header.build_single_band_header, tiles, side * file.count, side)
    shift = len(build_header(0))
    with rasterio.MemoryFile(build_header(shift)) as prefix:
        regions = (prefix.name, 0, shift), (escape(file.name), shift, os.path.getsize(file.name))
        xml = "".join(_REGION_XML.format(*region) for region in regions)
        with (
            rasterio.MemoryFile(f"<VSISparseFile>{xml}</VSISparseFile>".encode()) as layout,
            rasterio.open(f"/vsisparse/{layout.name}", driver="GTiff", sharing=False) as dataset,
        ):
            yield dataset
