"""Reads the demo's true roofs and arrays, from which its orthophoto is rendered on demand."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyogrio
import shapely

from ..core.arrays import Box, GeometryArray
from ..geometry.geodesy import buffer_bounds
from .orthophoto import CONTEXT_M, Landscape

BUILDINGS_FILE = "buildings.gpkg"
ROOF_SHIFT_FIELDS = ["roof_shift_lon", "roof_shift_lat"]
"""From a footprint to its true roof, in degrees. Null for a footprint without a building."""


def read_landscape(true_pv_path: Path, bounds: Box, is_baseline: bool) -> Landscape:
    """Read what affects the orthophoto in `bounds`, from the demo that has `true_pv_path`."""
    near = tuple(buffer_bounds(bounds, CONTEXT_M))
    arrays, fields = _read_near(true_pv_path, near)
    footprints, attributes = _read_near(true_pv_path.with_name(BUILDINGS_FILE), near)
    shifts = attributes.reindex(columns=ROOF_SHIFT_FIELDS, fill_value=0).to_numpy(float)
    is_built = np.isfinite(shifts).all(axis=1)
    shifts = np.repeat(shifts[is_built], shapely.get_num_coordinates(footprints[is_built]), axis=0)
    roofs = shapely.transform(footprints[is_built], lambda lonlat: lonlat + shifts)
    return Landscape(roofs, arrays[fields["before"]] if is_baseline else arrays)


def _read_near(path: Path, bounds: Box) -> tuple[GeometryArray, pd.DataFrame]:
    """Read without pyproj, which is not safe on QGIS's rendering threads."""
    meta, _, wkb, columns = pyogrio.raw.read(path, bbox=bounds)
    return shapely.from_wkb(wkb), pd.DataFrame(dict(zip(meta["fields"], columns, strict=True)))
