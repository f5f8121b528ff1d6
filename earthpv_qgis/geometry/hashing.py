"""Short content hashes of strings and geometries, to detect edits."""

import hashlib
from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import shapely

from ..core.arrays import GeometryArray


def hash_strings(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


def hash_geometries(geometries: GeometryArray) -> list[str]:
    """Hash the vertices of each of `geometries` to a decimetre, ignoring order and type."""
    xy, index = shapely.get_coordinates(geometries, return_index=True)
    # OpenStreetMap coordinates are whole multiples of 1e-7°: round well away from those.
    rounded = np.column_stack([index, np.floor(xy * 1e6 + 0.3517)]).astype("<i8")
    vertices = np.unique(rounded, axis=0)
    ends = np.searchsorted(vertices[:, 0], np.arange(len(geometries) + 1))
    return [hashlib.sha256(vertices[i:j, 1:].tobytes()).hexdigest()[:16] for i, j in pairwise(ends)]


def hash_geometry(geometry: shapely.Geometry) -> str:
    return hash_geometries(np.array([geometry], object))[0]
