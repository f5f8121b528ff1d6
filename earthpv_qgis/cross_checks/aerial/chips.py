"""Read directories of aerial chips as uint8 RGB arrays of one size."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import rasterio

from ...core.arrays import Array, BoolArray, FloatArray, IndexArray
from ...core.errors import InputError
from ...core.limits import MB
from ...core.progress import Progress
from ...imagery.raster import compute_outline
from ...storage.documents import list_files
from .orthophoto import FILL_VALUE, estimate_white_level, read_rgb, scale_to_uint8

SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp", ".bmp")
MIN_SIDE = 32
MAX_SIDE = 1024
MAX_CHIP_BYTES = 384 * MB
_MAX_WARNINGS = 20
_COORDINATES = re.compile(r"(-?\d{4,}|-?\d+\.\d+)[_, ](-?\d{4,}|-?\d+\.\d+)$")
_CAMERA_TIME = re.compile(r"(19|20)\d\d[01]\d[0-3]\d_\d{6}$")


@dataclass(frozen=True)
class Chips:
    names: list[str]
    images: IndexArray
    """A (chip, row, column, RGB) uint8 array."""
    has_pv: BoolArray
    coordinates: FloatArray | None
    """(chip, 2) coordinates in any one CRS; None unless every chip has them."""
    excluded: dict[str, str]
    """The reason for excluding each unusable file, by name."""
    pixel_sizes_m: Sequence[float] = ()
    """The pixel size of each georeferenced chip."""

    def require_gsd(self, gsd_m: float) -> Chips:
        if mismatched := [size for size in self.pixel_sizes_m if not 0.75 < size / gsd_m < 1.33]:
            raise InputError(
                f"GSD is {gsd_m:g}, but a chip's georeferencing says {mismatched[0]:.2g} m. "
                "Correct GSD, or resample the chips to one size."
            )
        return self

    @classmethod
    def read_labelled(cls, directory: Path, progress: Progress, side: int | None = None) -> Chips:
        """Read the subdirectories pv and no_pv of `directory`."""
        labels = {}
        for path in list_files(directory, SUFFIXES):
            parents = path.relative_to(directory).parts[:-1]
            classes = {re.sub(r"[\W_]", "", name.lower()) for name in parents} & {"pv", "nopv"}
            if len(classes) == 1:
                labels[path] = "pv" in classes
        if len(set(labels.values())) < 2:
            raise InputError(f"{directory} needs chips in subdirectories named pv and no_pv.")
        labels = dict(sorted(labels.items(), key=lambda item: not item[1]))  # chips with PV first
        return cls._read_chips(directory, labels, side, progress)

    @classmethod
    def read_unlabelled(cls, directory: Path, progress: Progress, side: int | None = None) -> Chips:
        labels = dict.fromkeys(list_files(directory, SUFFIXES), False)
        return cls._read_chips(directory, labels, side, progress)

    @classmethod
    def _read_chips(
        cls, directory: Path, labels: dict[Path, bool], side: int | None, progress: Progress
    ) -> Chips:
        files, excluded = _read_files(directory, list(labels), progress)
        if side is None:
            sides = Counter(min(file.valid.shape) for file in files)
            side = sides.most_common(1)[0][0]
        if resized := [file.path.name for file in files if file.valid.shape != (side, side)]:
            progress.warn(
                f"{len(resized):,} chips are cropped or padded to {side} pixels, such as "
                f"{resized[0]}."
            )
        coordinates = [file.coordinates for file in files]
        return cls(
            names=[file.path.relative_to(directory).as_posix() for file in files],
            images=_stack_images(files, side),
            has_pv=np.array([labels[file.path] for file in files]),
            coordinates=None if None in coordinates else np.array(coordinates, float),
            excluded=excluded,
            pixel_sizes_m=[file.pixel_m for file in files if file.pixel_m],
        )


@dataclass(frozen=True)
class _ChipFile:
    path: Path
    values: Array
    valid: BoolArray
    coordinates: tuple[float, float] | None
    pixel_m: float | None


def _read_files(
    directory: Path, paths: list[Path], progress: Progress
) -> tuple[list[_ChipFile], dict[str, str]]:
    """Return the usable files of `paths`, and the reason for excluding each other one."""
    files = []
    excluded = {}
    byte_count = 0
    for index, path in enumerate(paths):
        progress.report(index / len(paths))
        try:
            files.append(_read_file(path))
        except InputError as error:
            excluded[path.relative_to(directory).as_posix()] = str(error)
            continue
        byte_count += files[-1].values.nbytes
        if byte_count > MAX_CHIP_BYTES:
            raise InputError(
                f"{directory} holds over {MAX_CHIP_BYTES // MB} MB of pixels. Use a sample of its "
                "chips."
            )
    for name, reason in list(excluded.items())[:_MAX_WARNINGS]:
        progress.warn(f"The chip {name} is excluded: {reason}.")
    if not files:
        raise InputError(f"None of the chips in {directory} can be used. Save them again as PNG.")
    return files, excluded


def _read_file(path: Path) -> _ChipFile:
    # Without these options GDAL silently pads a truncated file.
    strict = {"GDAL_ERROR_ON_LIBJPEG_WARNING": True, "GDAL_PNG_WHOLE_IMAGE_OPTIM": False}
    coordinates = _parse_coordinates(path.stem)
    pixel_m = None
    try:
        with rasterio.Env(**strict), rasterio.open(path) as file:
            if not MIN_SIDE <= min(file.shape) <= max(file.shape) <= MAX_SIDE:
                raise InputError(f"its sides are not {MIN_SIDE} to {MAX_SIDE} pixels")
            values, valid = read_rgb(file)
            if file.crs:
                coordinates = file.lnglat()
                pixel_m = max(compute_outline(file, file.crs.to_wkt())[1])
    except rasterio.errors.RasterioError as error:
        raise InputError("it is damaged, or no image") from error
    if valid.mean() < 0.5 or not np.ptp(values[valid], axis=0).any():
        raise InputError("it is blank or mostly transparent")
    return _ChipFile(path, values, valid, coordinates, pixel_m)


def _parse_coordinates(name: str) -> tuple[float, float] | None:
    match = _COORDINATES.search(name)
    if match is None or _CAMERA_TIME.search(name):
        return None
    return float(match[1]), float(match[2])


def _stack_images(files: list[_ChipFile], side: int) -> IndexArray:
    """Stack `files`, with one white level per dtype so that brightness stays comparable."""
    white_levels = {}
    for dtype in {file.values.dtype for file in files}:
        sample = [file.values[file.valid][::7] for file in files if file.values.dtype == dtype]
        white_levels[dtype] = estimate_white_level(np.concatenate(sample))
    images = []
    for file in files:
        colours = scale_to_uint8(file.values, white_levels[file.values.dtype])
        images.append(_crop_or_pad(np.where(file.valid[..., None], colours, FILL_VALUE), side))
    return np.array(images, np.uint8)


def _crop_or_pad(image: IndexArray, side: int) -> IndexArray:
    """Centre `image` in `side` pixels without scaling, which would change its resolution."""
    deficits = [max(side - length, 0) for length in image.shape[:2]]
    pads = [(count // 2, count - count // 2) for count in deficits]
    image = np.pad(image, [*pads, (0, 0)], "symmetric")
    top = (image.shape[0] - side) // 2
    left = (image.shape[1] - side) // 2
    return image[top : top + side, left : left + side]


def require_gsd(gsd_m: float) -> float:
    if not 0.02 <= gsd_m <= 1:
        raise InputError(f"GSD is {gsd_m:g}. Give the metres per pixel, from 0.02 to 1.")
    return gsd_m
