"""A list of problems and changes that zooms the map to the selected entry."""

from collections.abc import Sequence

import shapely
from qgis.PyQt.QtWidgets import QListWidget

from ...provider.i18n import tr
from ..canvas import Canvas

_MAX_ENTRIES = 600


class ProblemList(QListWidget):
    def __init__(self, canvas: Canvas) -> None:
        super().__init__()
        self._canvas = canvas
        self._geometries: list[shapely.Geometry | None] = []
        self.setWordWrap(True)
        self.setFixedHeight(70)
        self.currentRowChanged.connect(self._zoom_to_row)
        self.set_entries([])

    def set_entries(self, entries: Sequence[tuple[str, shapely.Geometry | None]]) -> None:
        """Show `entries`, each a text and its geometry or None."""
        self.clear()
        self._geometries = [geometry for _, geometry in entries]
        self.addItems([text for text, _ in entries[:_MAX_ENTRIES]])
        if not entries:
            self.addItem(tr("What Pull and Check find is listed here."))
        self.setEnabled(bool(entries))

    def _zoom_to_row(self, row: int) -> None:
        geometry = self._geometries[row] if 0 <= row < len(self._geometries) else None
        self._canvas.highlight("finding", geometry and geometry.buffer(1e-5))
        if geometry:
            self._canvas.zoom_to(geometry.bounds, 30)
