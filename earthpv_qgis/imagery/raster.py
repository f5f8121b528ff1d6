"""One raster file: its grid, its bands, and the values of selected pixels."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from threading import Lock
from typing import TypeAlias, TypeVar

import numpy as np
import rasterio
import shapely
from rasterio.enums import MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader
from rasterio.transform import Affine
from rasterio.windows import Window

from ..core.arrays import Array, BoolArray, FloatArray, IndexArray, group_indices
from ..core.enums import Reflectance
from ..core.errors import InputError
from ..core.limits import MAX_RASTER_BLOCK_BYTES, MB
from ..core.urls import redact_url
from ..geometry.geodesy import LONLAT, get_degree_lengths_m, get_transform
from ..storage.vector_layers import make_missing_crs_error
from . import bands, large_tiles, small_tiles
from . import scaling as scalings
from .band_metadata import read_band_names, read_declared_scaling
from .bands import BANDS
from .scaling import SCALING_REMEDY, Scaling
from .small_tiles import TileSample

RECIPE_TAG = "EARTHPV_RECIPE"
DATE_TAGS = ("EARTHPV_FIRST_DATE", "EARTHPV_LAST_DATE")
COVERS_TAG = "EARTHPV_COVERS"
MIN_PIXEL_M = 2.0
"""Sentinel-2 has 10 m pixels; at less than this a cell no longer fits in memory."""
TILE_SIZE = 256
_STRIDE = 16
"""Nodata is sampled at every pixel with this stride."""
Coordinate = TypeVar("Coordinate", float, Array)
NoData: TypeAlias = tuple[tuple[float, float], ...]
"""Ranges of stored values that the user declared to be no data."""

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning, module="rasterio")


class SharedDataset:
    """One dataset handle behind a lock, so that GDAL decompresses each strip only once."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._lock = Lock()
        self._file: DatasetReader | None = None

    def __reduce__(self) -> tuple[type[SharedDataset], tuple[str]]:
        return SharedDataset, (self._path,)

    @contextmanager
    def acquire(self) -> Iterator[DatasetReader]:
        with self._lock, _translate_read_errors(self._path):
            self._file = self._file or rasterio.open(self._path, sharing=False)
            yield self._file


@dataclass(frozen=True)
class Raster:
    """The metadata of a raster file. It can be pickled for a worker."""

    path: str
    crs: str
    transform: Affine
    height: int
    width: int
    indexes: tuple[int, ...]
    reflectance: str | None
    """A normalised REFLECTANCE value; None reads values as they are stored."""
    recipe: str | None
    dates: tuple[str, ...]
    covered_extent: shapely.Geometry | None
    """The extent that a composite represents if it holds only the patches around buildings."""
    outline: shapely.Polygon
    """The extent in longitude and latitude. It runs past ±180° where the raster does."""
    pixel_m: tuple[float, float]
    striped_dataset: SharedDataset | None
    """Set for a file in strips wider than a cell, whose cells should be read row by row."""
    has_named_bands: bool = True
    """False where the order of the bands is assumed."""
    no_data: NoData = ()
    native_scaling: Scaling | None = None
    """Set only for a composite as EarthPV writes them, which `small_tiles` can read."""
    _scaling_cache: list[Scaling] = field(default_factory=list, init=False, compare=False)
    """Holds the scaling once it has been inferred from the pixels."""

    @classmethod
    def open(
        cls,
        path: Path | str,
        reflectance: str | None,
        crs: str | None = None,
        band_order: Sequence[str] | None = None,
        no_data: NoData = (),
    ) -> Raster:
        """Read the header of `path`; `band_order` overrides the file's band names."""
        name = redact_url(path)
        with open_dataset(str(path)) as file:
            if not (crs or file.crs) or file.transform.is_identity:
                raise make_missing_crs_error(name)
            crs = crs or file.crs.to_wkt()
            names = read_band_names(file, band_order) if reflectance else []
            indices = bands.find_band_indices(names, name) if reflectance else (0,)
            if len({file.dtypes[index] for index in indices}) > 1:
                raise InputError(
                    f"{name} stores its bands in different data types, so they are not on one "
                    "scale. Export them together as one GeoTIFF."
                )
            outline, pixel_m = compute_outline(file, crs)
            if min(pixel_m) < MIN_PIXEL_M:
                raise InputError(
                    f"{name} has {min(pixel_m):.2g} m pixels; the limit is {MIN_PIXEL_M:g} m. "
                    "Check its CRS, or resample it to 10 m."
                )
            location = os.path.abspath(path) if os.path.exists(path) else str(path)
            tags = file.tags()
            raster = cls(
                location,
                crs,
                file.transform,
                file.height,
                file.width,
                tuple(index + 1 for index in indices),
                reflectance,
                tags.get(RECIPE_TAG),
                tuple(tags.get(tag, "") for tag in DATE_TAGS),
                shapely.from_wkt(tags.get(COVERS_TAG)),
                outline,
                pixel_m,
                SharedDataset(location) if file.block_shapes[0][1] > 8 * TILE_SIZE else None,
                not reflectance or bands.has_band_names(names),
                no_data,
            )
            if raster._is_native_composite(file):
                return replace(raster, native_scaling=raster._read_declared_scaling(file))
            return raster

    def _is_native_composite(self, file: DatasetReader) -> bool:
        return (
            self.recipe is not None
            and self.has_named_bands
            and self.indexes == tuple(range(1, len(BANDS) + 1))
            and self._is_plain_composite(file)
            and small_tiles.has_small_tiles(file)
        )

    def _is_plain_composite(self, file: DatasetReader) -> bool:
        """Return whether `file` is local and has no mask, and zero marks its invalid pixels."""
        return (
            len(self.indexes) > 1
            and os.path.isfile(self.path)
            and MaskFlags.per_dataset not in file.mask_flag_enums[0]
        )

    @property
    def read_settings(self) -> tuple[object, ...]:
        """The settings that, besides the file's content, determine the values read."""
        return self.reflectance, self.crs, self.indexes, self.no_data

    def read_pixels(
        self, row: IndexArray, column: IndexArray, nodata_points: list[FloatArray] | None = None
    ) -> FloatArray:
        """Return the (pixel, band) values at `row`, `column`; NaN rows where any band is invalid.

        Only the blocks that hold these pixels are decompressed. `nodata_points` collects the
        longitudes and latitudes of a sample of the invalid pixels in those blocks.
        """
        if self.native_scaling and self.reflectance is Reflectance.AUTO:
            with _translate_read_errors(self.path, (OSError, ValueError)):
                sample = small_tiles.read_pixels(self.path, self.width, row, column)
            stored, valid = self._unpack_sample(sample, 0, nodata_points)
            self._record_nodata(row[~valid][::_STRIDE], column[~valid][::_STRIDE], nodata_points)
            return self._apply_scaling(stored, valid, self.native_scaling)
        shared = self.striped_dataset
        with shared.acquire() if shared else open_dataset(self.path) as file:
            is_plain = self._is_plain_composite(file)
            if is_plain and (header := large_tiles.read_supported_header(file, row, column)):
                with _translate_read_errors(self.path, (OSError, IndexError)):
                    sample = large_tiles.read_pixels(file, header, row, column, _STRIDE)
                stored, valid = self._unpack_sample(sample, file.nodata, nodata_points)
            else:
                stored, valid = self._read_blocks(file, row, column, nodata_points)
            scaling = self._resolve_scaling(file, stored if valid.all() else stored[:, valid])
        return self._apply_scaling(stored, valid, scaling)

    def _unpack_sample(
        self, sample: TileSample, nodata: float | None, nodata_points: list[FloatArray] | None
    ) -> tuple[Array, BoolArray]:
        """Return the (band, pixel) stored values of `sample`, and the mask of valid pixels."""
        band_indices = np.array(self.indexes) - 1
        stored = sample.stored
        if not np.array_equal(band_indices, np.arange(stored.shape[1])):
            stored = stored.take(band_indices, axis=1)
        valid = np.ones(len(stored), bool)
        # The bands of all pixels are tested as one column first, which is many times faster.
        if stored.size and not self._compute_valid_mask(stored.reshape(-1, 1), nodata).all():
            valid = self._compute_valid_mask(np.ascontiguousarray(stored.T), nodata)
        is_fill = ~self._compute_valid_mask(sample.lattice_stored.T[band_indices], nodata)
        rows, columns = sample.lattice_row[is_fill], sample.lattice_column[is_fill]
        self._record_nodata(rows, columns, nodata_points)
        return stored.T, valid

    def _read_blocks(
        self,
        file: DatasetReader,
        row: IndexArray,
        column: IndexArray,
        nodata_points: list[FloatArray] | None,
    ) -> tuple[Array, BoolArray]:
        """Return the (band, pixel) stored values, and the mask of valid pixels."""
        first_band = self.indexes[0] - 1
        block_rows, block_columns = file.block_shapes[first_band]
        # Strips and small tiles are read a few at a time.
        block_height = block_rows * max(TILE_SIZE // block_rows, 1)
        block_width = block_columns * max(TILE_SIZE // block_columns, 1)
        stored = np.empty((len(self.indexes), len(row)), file.dtypes[first_band])
        valid = np.ones(len(row), bool)
        is_masked = MaskFlags.per_dataset in file.mask_flag_enums[first_band]
        block_ids = row // block_height * (self.width // block_width + 1) + column // block_width
        for _, pixels in group_indices(block_ids):
            rows = row.take(pixels)
            columns = column.take(pixels)
            top = rows[0] // block_height * block_height
            block_left = columns[0] // block_width * block_width
            left = max(block_left, columns.min() - TILE_SIZE)
            right = min(block_left + block_width, columns.max() + TILE_SIZE, self.width)
            window = Window(left, top, right - left, min(block_height, self.height - top))
            indices = (rows - top) * window.width + (columns - left)
            block = file.read(self.indexes, window=window)
            stored[:, pixels] = block.reshape(len(block), -1).take(indices, axis=1)
            has_data = self._compute_valid_mask(block[:, ::_STRIDE, ::_STRIDE], file.nodata)
            if is_masked:
                mask = file.read_masks(self.indexes[0], window=window) > 0
                valid[pixels] = mask.take(indices)
                has_data &= mask[::_STRIDE, ::_STRIDE]
            nodata_rows, nodata_columns = np.argwhere(~has_data).T * _STRIDE
            self._record_nodata(top + nodata_rows, left + nodata_columns, nodata_points)
        return stored, valid & self._compute_valid_mask(stored, file.nodata)

    def _record_nodata(
        self, row: IndexArray, column: IndexArray, nodata_points: list[FloatArray] | None
    ) -> None:
        if nodata_points is not None and self.covered_extent is None and len(row):
            x, y = apply_affine(self.transform, column + 0.5, row + 0.5)
            nodata_points.append(np.array(get_transform(self.crs, LONLAT)(x, y)))

    def _apply_scaling(self, stored: Array, valid: BoolArray, scaling: Scaling) -> FloatArray:
        """Convert (band, pixel) `stored` values to (pixel, band) scaled values."""
        low, high = ((r - scaling.offset) / scaling.scale for r in scalings.PLAUSIBLE_REFLECTANCE)
        if self.reflectance and stored.size and not low < stored.min() <= stored.max() < high:
            valid = valid & (stored.min(axis=0) > low) & (stored.max(axis=0) < high)
        values = np.multiply(stored.T, scaling.scale, dtype=float, order="C")
        if scaling.offset:
            values += scaling.offset
        values[~valid] = np.nan
        return values

    def _compute_valid_mask(self, stored: Array, nodata: float | None) -> BoolArray:
        is_integer = stored.dtype.kind != "f"
        valid = np.ones(stored.shape[1:], bool) if is_integer else np.isfinite(stored).all(axis=0)
        is_composite = len(self.indexes) > 1
        if is_composite:
            valid &= stored.all(axis=0)  # zero is fill or a failed band, regardless of nodata
        if is_composite and not self.reflectance:
            valid &= (stored.min(axis=0) > -2000) & (stored.max(axis=0) < 65_535)
            valid &= (stored != 32_767).all(axis=0)
        if nodata is not None and (nodata or not is_composite):
            valid &= (stored != nodata).all(axis=0)
        for low, high in self.no_data:
            valid &= ~((stored >= low) & (stored <= high)).any(axis=0)
        return valid

    def detect_scaling(self) -> Scaling | None:
        """Return the scaling of the stored values, or None if no valid pixel was found."""
        with open_dataset(self.path) as file:
            self._resolve_scaling(file, np.empty((len(self.indexes), 0)))
        return next(iter(self._scaling_cache), None)

    def _resolve_scaling(self, file: DatasetReader, fallback_values: Array) -> Scaling:
        """Return the scaling; `fallback_values` are used if the sample has few valid pixels."""
        gdal_scaling = Scaling(file.scales[0], file.offsets[0])
        name = redact_url(self.path)
        if self._scaling_cache or self.reflectance is None:
            return next(iter(self._scaling_cache), gdal_scaling)
        override = scalings.parse_reflectance(self.reflectance)
        declared = override or self._read_declared_scaling(file)
        is_unconverted = self.recipe and self.has_named_bands and file.dtypes[0] == "uint16"
        if is_unconverted and declared == scalings.L2A_SCALING and not override:  # EarthPV wrote it
            self._scaling_cache.append(scalings.L2A_SCALING)
            return scalings.L2A_SCALING
        sample = self._read_sample(file, override, declared)
        values = sample if sample.shape[1] > 10 else fallback_values
        if not values.size:
            return gdal_scaling
        if not self.has_named_bands:
            bands.validate_default_order(values, name)
        scaling = _determine_scaling(values, override, declared, name)
        if values is sample:
            self._scaling_cache.append(scaling)
        return scaling

    def _read_sample(
        self, file: DatasetReader, override: Scaling | None, declared: Scaling | None
    ) -> Array:
        """Read fixed windows, so that the scaling does not depend on the roofs requested."""
        sample = np.empty((len(BANDS), 0), file.dtypes[self.indexes[0] - 1])
        for window in self._iter_sample_windows():
            stored = file.read(self.indexes, window=window)[:, ::2, ::2].reshape(len(BANDS), -1)
            valid = self._compute_valid_mask(stored, file.nodata)
            valid &= file.read_masks(self.indexes[0], window=window)[::2, ::2].ravel() > 0
            sample = np.hstack([sample, stored[:, valid]])
            can_stop = sample.shape[1] > 1000 and self.has_named_bands
            if can_stop and _is_scaling_conclusive(sample, override, declared):
                break
        return sample

    def _iter_sample_windows(self) -> Iterator[Window]:
        rows, columns = (
            np.unique((np.linspace(0, 1, 5) * ((size - 1) // TILE_SIZE)).round().astype(int))
            * TILE_SIZE
            for size in (self.height, self.width)
        )
        corners = [(row, column) for row in rows for column in columns]
        for row, column in np.roll(corners, -(len(corners) // 2), axis=0):
            width, height = min(TILE_SIZE, self.width - column), min(TILE_SIZE, self.height - row)
            yield Window(column, row, width, height)

    def _read_declared_scaling(self, file: DatasetReader) -> Scaling | None:
        declared = {read_declared_scaling(file, index) for index in self.indexes}
        if len(declared) > 1:
            name = redact_url(self.path)
            raise InputError(f"{name} states a different scale per band. {SCALING_REMEDY}")
        return declared.pop()


def _determine_scaling(
    values: Array, override: Scaling | None, declared: Scaling | None, name: str
) -> Scaling:
    if override:
        return scalings.validate_scaling(override, values, name)
    return scalings.infer_scaling(values, declared, name)


def _is_scaling_conclusive(
    sample: Array, override: Scaling | None, declared: Scaling | None
) -> bool:
    """Return whether more pixels could not change the scaling, as one dark pixel might."""
    try:
        scaling = _determine_scaling(sample, override, declared, "")
    except InputError:
        return False
    is_certain = scaling == declared or not scaling.offset
    return is_certain and scalings.has_land(scaling.apply(sample))


def apply_affine(t: Affine, x: Coordinate, y: Coordinate) -> tuple[Coordinate, Coordinate]:
    """Apply `t` to points; the operator for this differs between releases of affine."""
    return t.a * x + t.b * y + t.c, t.d * x + t.e * y + t.f


@contextmanager
def open_dataset(path: str) -> Iterator[DatasetReader]:
    with _translate_read_errors(path), rasterio.open(path, sharing=False) as file:
        pixel_bytes = sum(np.dtype(dtype).itemsize for dtype in file.dtypes)
        block_bytes = np.prod(file.block_shapes[:1], dtype=float) * pixel_bytes
        if block_bytes > MAX_RASTER_BLOCK_BYTES:
            raise InputError(
                f"{redact_url(path)} is stored in blocks of {block_bytes / MB:,.0f} MB. Save it "
                "as a tiled GeoTIFF."
            )
        yield file


@contextmanager
def _translate_read_errors(
    path: str, error_types: tuple[type[Exception], ...] = (RasterioError,)
) -> Iterator[None]:
    try:
        yield
    except error_types as error:
        cause = str(error.__cause__ or error).replace(path.partition("?")[2] or "\0", "")
        raise InputError(
            f"{redact_url(path)} cannot be read as a raster ({cause}). "
            "Check the path, or fetch the file again."
        ) from error


def compute_outline(file: DatasetReader, crs: str) -> tuple[shapely.Polygon, tuple[float, float]]:
    boundary = shapely.box(0, 0, 1, 1).segmentize(1 / (4 + max(file.shape) // 1000))
    column, row = (shapely.get_coordinates(boundary) * (file.width, file.height)).T
    # Three more points give the size of a pixel.
    column = np.append(column, [0, 1, 0])
    row = np.append(row, [0, 0, 1])
    lon, lat = get_transform(crs, LONLAT)(*apply_affine(file.transform, column, row))
    if not (np.isfinite(lon) & (np.abs(lat) <= 90)).all():
        raise InputError(
            f"{redact_url(file.name)} is not on Earth in its CRS. Assign its true CRS."
        )
    lon = np.unwrap(lon, period=360)
    east, north = get_degree_lengths_m(lat[-3])
    width_m, height_m = np.hypot((lon[-2:] - lon[-3]) * east, (lat[-2:] - lat[-3]) * north)
    return shapely.polygons(np.column_stack([lon, lat])[:-3]), (float(width_m), float(height_m))
