"""A parser for tiled TIFF headers, and in-memory TIFFs that let GDAL decode one tile."""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..core.arrays import IndexArray

_WIDTH = 256
_HEIGHT = 257
_BITS_PER_SAMPLE = 258
_COMPRESSION = 259
_PHOTOMETRIC = 262
_FILL_ORDER = 266
_PREDICTOR = 317
_TILE_WIDTH = 322
_TILE_HEIGHT = 323
_TILE_OFFSETS = 324
_TILE_BYTE_COUNTS = 325
_ENCODING_TAGS = 258, 259, 262, 266, 277, 284, 317, _TILE_WIDTH, _TILE_HEIGHT, 338, 339, 347, 50674
_GRID_TAGS = 33550, 33922, 34264
_CRS_TAGS = 34735, 34736, 34737
_LAYOUT_TAGS = _WIDTH, _HEIGHT, _TILE_OFFSETS, _TILE_BYTE_COUNTS
_PARSED_TAGS = _LAYOUT_TAGS + _ENCODING_TAGS + _GRID_TAGS + _CRS_TAGS
_BIG_TIFF = 43
_LONG8 = 16
_TYPE_BYTES = {3: 2, 4: 4, 5: 8, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, _LONG8: 8}
_MAX_TAGS = 200
_MAX_TAG_BYTES = 2**23
Tags = dict[int, tuple[int, bytes]]
"""Maps a tag id to its field type and raw value."""


@dataclass(frozen=True)
class TiffHeader:
    byte_order: str
    tags: Tags
    offsets: IndexArray
    sizes: IndexArray
    """The size of each tile in bytes."""

    @classmethod
    def parse(cls, read: Callable[[int, int], bytes]) -> TiffHeader:
        """Parse the first image's header through `read(offset, count)`, or raise ValueError."""
        try:
            byte_order = {b"II": "<", b"MM": ">"}[read(0, 2)]
            tags = _parse_tags(byte_order, read)
            offsets, sizes = (
                np.frombuffer(value, f"{byte_order}u{_TYPE_BYTES[field_type]}").astype(np.int64)
                for field_type, value in (tags.pop(_TILE_OFFSETS), tags.pop(_TILE_BYTE_COUNTS))
            )
            if not {_TILE_WIDTH, _TILE_HEIGHT} <= set(tags):
                raise KeyError
        except (KeyError, struct.error) as error:
            raise ValueError("it is not a tiled GeoTIFF") from error
        return cls(byte_order, tags, offsets, sizes)

    @property
    def predictor(self) -> int:
        """1 for none, 2 for horizontal differences, 3 for floating point."""
        if _PREDICTOR not in self.tags:
            return 1
        return int.from_bytes(
            self.tags[_PREDICTOR][1], "little" if self.byte_order == "<" else "big"
        )

    def build_empty_tiff(self) -> bytes:
        """Return a TIFF with the same size and georeferencing, and no pixels."""
        zeros = _LONG8, bytes(8 * len(self.offsets))
        return self._build_bigtiff(self.tags | {_TILE_OFFSETS: zeros, _TILE_BYTE_COUNTS: zeros})

    def build_tile_tiff(self, tile: bytes) -> bytes:
        """Return a TIFF that holds only `tile`, in the same encoding."""
        tags = {tag_id: value for tag_id, value in self.tags.items() if tag_id not in _CRS_TAGS}
        tags[_WIDTH] = tags[_TILE_WIDTH]
        tags[_HEIGHT] = tags[_TILE_HEIGHT]
        tags[_TILE_OFFSETS] = _LONG8, struct.pack(f"{self.byte_order}Q", 16)
        tags[_TILE_BYTE_COUNTS] = _LONG8, struct.pack(f"{self.byte_order}Q", len(tile))
        return self._build_bigtiff(tags, tile)

    def build_single_band_header(
        self, tiles: IndexArray, tile_width: int, tile_height: int, shift: int
    ) -> bytes:
        """Return the header of a TIFF that has `tiles` in one column, `shift` bytes further on.

        Each sample becomes an unsigned pixel, in the same compression but without a predictor.
        """
        numbers = {
            _WIDTH: tile_width,
            _HEIGHT: tile_height * len(tiles),
            _PHOTOMETRIC: 1,
            _TILE_WIDTH: tile_width,
            _TILE_HEIGHT: tile_height,
            _TILE_OFFSETS: self.offsets[tiles] + shift,
            _TILE_BYTE_COUNTS: self.sizes[tiles],
        }
        dtype = f"{self.byte_order}u8"
        tags = {tag: (_LONG8, np.array(value, dtype).tobytes()) for tag, value in numbers.items()}
        for tag in {_BITS_PER_SAMPLE, _COMPRESSION, _FILL_ORDER} & set(self.tags):
            field_type, value = self.tags[tag]
            tags[tag] = field_type, value[: _TYPE_BYTES[field_type]]
        grid_tags = {tag: self.tags[tag] for tag in _GRID_TAGS if tag in self.tags}
        return self._build_bigtiff(tags | grid_tags)  # without a grid, rasterio warns

    def _build_bigtiff(self, tags: Tags, pixels: bytes = b"") -> bytes:
        """Serialise a 16-byte header, `pixels`, the table of `tags`, and out-of-line values."""
        byte_order = self.byte_order
        table_offset = 16 + len(pixels)
        value_offset = table_offset + 16 + 20 * len(tags)
        table = [struct.pack(f"{byte_order}Q", len(tags))]
        values = []
        for tag_id, (field_type, value) in sorted(tags.items()):
            count = len(value) // _TYPE_BYTES.get(field_type, 1)
            field = value
            if len(value) > 8:
                field = struct.pack(f"{byte_order}Q", value_offset)
                values.append(value)
                value_offset += len(value)
            table.append(struct.pack(f"{byte_order}HHQ8s", tag_id, field_type, count, field))
        mark = b"II" if byte_order == "<" else b"MM"
        header = mark + struct.pack(f"{byte_order}HHHQ", _BIG_TIFF, 8, 0, table_offset)
        return b"".join([header, pixels, *table, bytes(8), *values])


def _parse_tags(byte_order: str, read: Callable[[int, int], bytes]) -> Tags:
    is_big = struct.unpack(f"{byte_order}H", read(2, 2))[0] == _BIG_TIFF
    word = struct.Struct(byte_order + ("Q" if is_big else "I"))
    counter = struct.Struct(byte_order + ("Q" if is_big else "H"))
    entry = struct.Struct(f"{byte_order}HH{word.format[1]}{word.size}s")
    (start,) = word.unpack(read(word.size, word.size))
    (entries,) = counter.unpack(read(start, counter.size))
    table = read(start + counter.size, min(entries, _MAX_TAGS) * entry.size)
    tags = {}
    for tag_id, field_type, count, field in entry.iter_unpack(table):
        size = count * _TYPE_BYTES.get(field_type, 1)
        if tag_id in _PARSED_TAGS and size <= _MAX_TAG_BYTES:
            is_out_of_line = size > word.size
            value = read(word.unpack(field)[0], size) if is_out_of_line else field[:size]
            tags[tag_id] = field_type, value
    return tags
