"""Reading of quadrats from a vector layer."""

from ..storage.vector_layers import Layer, read_features
from .quadrats import Quadrat, parse_quadrats


def read_quadrats(layer: Layer) -> list[Quadrat]:
    geometries, fields = read_features(layer, lambda field: True)
    return parse_quadrats(geometries, fields) if len(geometries) else []
