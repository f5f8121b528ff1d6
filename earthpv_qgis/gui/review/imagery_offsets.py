"""The reviewer's corrections of misaligned imagery, kept in their QGIS profile."""

import json

import numpy as np
import shapely
from qgis.core import QgsProject, QgsSettings

from ...core.arrays import FloatArray
from ...geometry.geodesy import LocalProjection
from ...geometry.hashing import hash_strings
from ...provider.layer_sources import get_layer_source
from ..canvas import NO_OFFSET, Offset

RANGE_M = 1000
"""A correction applies this far, since misalignment changes with the terrain and the scene."""
_MAX_CORRECTION_COUNT = 500


class ImageryOffsets:
    """Each source has rows of longitude, latitude and offset. The nearest row applies."""

    def __init__(self) -> None:
        self._rows: dict[str, FloatArray] = {}
        """By layer id."""

    def get_offset(self, layer_id: str, geometry: shapely.Geometry) -> Offset:
        if not len(rows := self._read_rows(layer_id)):
            return NO_OFFSET
        distance_m = _measure_distances(rows, geometry)
        east, north = rows[distance_m.argmin(), 2:].tolist()
        return (east, north) if distance_m.min() <= RANGE_M else NO_OFFSET

    def set_offset(self, layer_id: str, geometry: shapely.Geometry, offset: Offset) -> None:
        """Store `offset` at `geometry`. NO_OFFSET removes every correction within RANGE_M."""
        rows = self._read_rows(layer_id)
        distance_m = _measure_distances(rows, geometry)
        if offset == NO_OFFSET:
            rows = rows[distance_m > RANGE_M]
        else:
            centre = LocalProjection.from_box(geometry.bounds)
            rows = np.vstack([rows[distance_m > 0], [centre.lon, centre.lat, *offset]])
        self._rows[layer_id] = rows = rows[-_MAX_CORRECTION_COUNT:]
        if key := _get_settings_key(layer_id):
            QgsSettings().setValue(key, json.dumps(rows.tolist()))

    def _read_rows(self, layer_id: str) -> FloatArray:
        if layer_id not in self._rows:
            key = _get_settings_key(layer_id)
            text = QgsSettings().value(key, "[]", str) if key else "[]"
            self._rows[layer_id] = np.array(json.loads(text), float).reshape(-1, 4)
        return self._rows[layer_id]


def _get_settings_key(layer_id: str) -> str:
    """Return "" if there is no such layer."""
    if (layer := QgsProject.instance().mapLayer(layer_id)) is None:
        return ""
    return f"earthpv/imagery_offsets/{hash_strings([get_layer_source(layer).name, layer.source()])}"


def _measure_distances(rows: FloatArray, geometry: shapely.Geometry) -> FloatArray:
    return np.hypot(*LocalProjection.from_box(geometry.bounds).forward(rows[:, 0], rows[:, 1]))
