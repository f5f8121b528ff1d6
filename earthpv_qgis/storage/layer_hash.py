"""The content hash of everything that determines the features read from a layer."""

from pathlib import Path

import numpy as np
import pyogrio
import pyproj
import shapely

from ..core.progress import Progress
from ..geometry.hashing import hash_strings
from .content_hash import hash_source
from .sidecars import list_caches
from .vector_layers import VECTOR_SUFFIXES, DirectoryLayer, FileLayer, Layer

_SELF_CONTAINED_SUFFIXES = (
    *VECTOR_SUFFIXES,
    *(".csv", ".gdb", ".geojsonl", ".gml", ".gz", ".json", ".osm", ".pbf", ".zip"),
)
"""Formats whose data `hash_source` covers. A VRT, for example, may refer to a database."""


def hash_layer(layer: Layer) -> str | None:
    """Hash the files of `layer`, its read options, and the versions of the libraries that read it.

    Return None if its features may change without its files, as for a layer that QGIS filters.
    """
    parts = [np.__version__, pyogrio.__gdal_version_string__]
    parts += [pyproj.proj_version_str, shapely.geos_version_string]
    if isinstance(layer, DirectoryLayer):
        layer.log_skipped_files(Progress(say=parts.append))
        files = layer.list_layers()
    elif isinstance(layer, FileLayer):
        files = [layer]
    else:
        return None
    for file in files:
        if (content_hash := _hash_file(file)) is None:
            return None
        options = file.source.suffixes, file.layer, file.crs, file.encoding
        caches = map(hash_source, list_caches(file.source))  # GDAL takes a .gfs as the schema
        parts.append(ascii([content_hash, options, *caches]))
    return hash_strings(map(ascii, parts))


def _hash_file(file: FileLayer) -> str | None:
    if file.source.suffix.lower() not in _SELF_CONTAINED_SUFFIXES:
        return None
    source: Path | str = file.source
    if isinstance(file.layer, str):
        source = f"{source}|layername={file.layer}"
    try:
        return hash_source(source)
    except OSError:  # the reader names the cause
        return None
