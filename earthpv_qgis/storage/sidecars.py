"""Sidecar files, viewer caches and VRT sources of a dataset."""

import html
import re
from pathlib import Path

_RASTER_SIDECARS = ".tfw", ".tifw", ".j2w", ".wld", ".hdr", ".prj"
_SIDECAR_SUFFIXES = {
    ".shp": (".dbf", ".shx", ".prj", ".cpg"),
    ".tab": (".dat", ".map", ".id"),
    ".mif": (".mid",),
    ".csv": (".csvt", ".prj"),
    ".gml": (".xsd",),
    **dict.fromkeys((".tif", ".tiff", ".jp2", ".img"), _RASTER_SIDECARS),
}
_INDEX_SUFFIXES = {".shp": (".qix", ".sbn", ".sbx"), ".gml": (".gfs",)}
_VRT_SOURCE = re.compile(r"<(?:SourceFilename|SourceDataset|SrcDataSource)\b([^>]*)>([^<]+)<")


def list_sidecars(path: Path) -> list[Path]:
    """Return the files that hold part of the data of `path`, such as a Shapefile's .dbf."""
    parts = _find_siblings(path, _SIDECAR_SUFFIXES.get(path.suffix.lower(), ()))
    mask = Path(f"{path}.msk")
    return [*parts, mask] if mask.is_file() else parts


def list_caches(path: Path) -> list[Path]:
    """Return the indexes, overviews and statistics that a viewer has left beside `path`."""
    appended = [Path(f"{path}{suffix}") for suffix in (".ovr", ".aux.xml")]
    indexes = _find_siblings(path, _INDEX_SUFFIXES.get(path.suffix.lower(), ()))
    return [*indexes, *filter(Path.is_file, appended)]


def _find_siblings(path: Path, suffixes: tuple[str, ...]) -> list[Path]:
    siblings = []
    for suffix in suffixes:
        spellings = path.with_suffix(suffix), path.with_suffix(suffix.upper())
        # Where case does not matter, both spellings name one file.
        if other := next(filter(Path.is_file, spellings), None):
            siblings.append(other)
    return siblings


def list_vrt_sources(path: Path) -> list[Path]:
    """Return the files that the VRT at `path` references, recursively; [] for other files."""
    if not _is_vrt(path):
        return []
    stack = [path.resolve()]
    seen, sources = set(stack), []
    while stack:
        vrt = stack.pop()
        for attributes, name in _VRT_SOURCE.findall(vrt.read_text("utf-8", "replace")):
            is_relative = re.search(r"""relativeToVRT=["']1""", attributes, re.IGNORECASE)
            base = vrt.parent if is_relative else Path()
            source = (base / html.unescape(name)).resolve()
            if source in seen:
                continue
            seen.add(source)
            sources.append(source)
            if _is_vrt(source):
                stack.append(source)
    return sources


def _is_vrt(path: Path) -> bool:
    return path.suffix.lower() == ".vrt" and path.is_file()
