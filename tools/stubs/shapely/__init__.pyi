# The classes come from types-shapely. There `Geometry` is the C base class, which has no methods,
# so here it names the class that every geometry really has. The functions stay untyped: their stubs
# take most calls on arrays for calls on one geometry.
from typing import Any

from shapely.geometry import GeometryCollection as GeometryCollection
from shapely.geometry import LineString as LineString
from shapely.geometry import MultiPolygon as MultiPolygon
from shapely.geometry import Point as Point
from shapely.geometry import Polygon as Polygon
from shapely.geometry.base import BaseGeometry

Geometry = BaseGeometry

def __getattr__(name: str) -> Any: ...
