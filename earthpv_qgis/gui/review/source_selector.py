"""Selection of the imagery layer that each roof or block opens on."""

from collections.abc import Sequence
from typing import TypeAlias

import shapely
from qgis.core import QgsLayerTreeLayer, QgsMapLayer, QgsProject, QgsRectangle

from ...core.imagery_source import Route
from ...provider.layer_sources import get_layer_source
from ...survey.shown_imagery import ImageryProblem, ShownImagery
from ..map_imagery import list_imagery_layers

Attempt: TypeAlias = tuple[str, ...]
"""The ids of the layers that are shown together, from the top."""

_BLANK_PROBLEMS = (
    ImageryProblem.NO_LAYER,
    ImageryProblem.MISSING_PIXELS,
    ImageryProblem.PLACEHOLDER,
    ImageryProblem.OSM_ONLY,  # another layer shows through a gap
)


def is_blank(shown: ShownImagery) -> bool:
    """Return whether another source may show more than `shown`."""
    return shown.is_partial or shown.problem in _BLANK_PROBLEMS


class SourceSelector:
    """Shows one layer at a time, so that a slow one below it cannot delay the reviewer."""

    def __init__(self) -> None:
        self.baseline_id = ""
        """The layer of the baseline imagery, which is never selected."""
        self._hidden_ids: set[str] = set()
        """The layers that this object has hidden. Those that the user has hidden stay so."""
        self._extents: dict[str, QgsRectangle] = {}
        """The lon-lat extent by layer id, which QGIS takes 2 ms to compute."""

    def list_attempts(self, geometry: shapely.Geometry, flip_count: int = 0) -> list[Attempt]:
        """Return the selections to try for `geometry`, until one is not blank.

        Each layer that covers it is tried alone, from the one with index `flip_count` (cyclic).
        """
        whole, partial = self.list_sources(geometry)
        start = flip_count % max(len(whole), 1)
        attempts: list[Attempt] = [(layer_id,) for layer_id in whole[start:] + whole[:start]]
        if len(whole) != 1 or partial:  # together, they may fill each other's gaps
            attempts.append((*whole, *partial))
        return attempts

    def list_sources(self, geometry: shapely.Geometry) -> tuple[list[str], list[str]]:
        """Return the ids of the layers that cover all of `geometry`, and of those with a part."""
        whole: list[str] = []
        partial: list[str] = []
        for node in self._list_nodes():
            source = get_layer_source(node.layer())
            if source.route is not Route.QGIS or self._is_outside_extent(geometry, node.layer()):
                continue
            if source.coverage is None or source.coverage.covers(geometry):
                whole.append(node.layerId())
            elif source.coverage.intersects(geometry):
                partial.append(node.layerId())
        return whole, partial

    def show_layers(self, layer_ids: Sequence[str]) -> None:
        """Hide all imagery but `layer_ids`."""
        nodes = self._list_nodes()
        self._hidden_ids = {node.layerId() for node in nodes} - set(layer_ids)
        for node in nodes:
            node.setItemVisibilityChecked(node.layerId() in layer_ids)

    def restore_layers(self) -> None:
        self.show_layers([node.layerId() for node in self._list_nodes()])
        self.baseline_id = ""
        self._extents.clear()

    def _list_nodes(self) -> list[QgsLayerTreeLayer]:
        """Return the tree nodes of the imagery that the user has not hidden, from the top."""
        ids = {layer.id() for layer in list_imagery_layers()} - {self.baseline_id}
        return [
            node
            for node in QgsProject.instance().layerTreeRoot().findLayers()
            if node.layerId() in ids and (node.isVisible() or node.layerId() in self._hidden_ids)
        ]

    def _is_outside_extent(self, geometry: shapely.Geometry, layer: QgsMapLayer) -> bool:
        if layer.id() not in self._extents:
            self._extents[layer.id()] = layer.wgs84Extent()
        extent = self._extents[layer.id()]
        return not (extent.isEmpty() or extent.intersects(QgsRectangle(*geometry.bounds)))
