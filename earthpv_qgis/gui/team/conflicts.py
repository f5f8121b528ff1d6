"""The panel for merge conflicts: each side on the map, with a button to select it."""

from functools import partial

import shapely
from qgis.PyQt.QtCore import QTimer
from qgis.PyQt.QtGui import QColor, QIcon, QPixmap
from qgis.PyQt.QtWidgets import QApplication, QListWidget, QPushButton, QWidget

from ...provider.i18n import tr
from ...study.conflicts import Conflict, ConflictSide, resolve_conflict
from .. import widgets as w
from ..study_layers import MODEL_LAYERS
from ..workspace import Workspace

_COLORS = "#0091ff", "#ff7a00", "#d55ede", "#00c078", "#f0e442", "#ffffff"


class ConflictsPanel(QWidget):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace
        self._conflicts: list[Conflict] = []
        self.buttons: list[QPushButton] = []
        self.title = w.make_label(bold=True)
        self.list = QListWidget(maximumHeight=64, wordWrap=True)
        self._choices = w.make_panel()
        self._debounce_timer = QTimer(self, singleShot=True)
        self._debounce_timer.timeout.connect(partial(self._choices.setEnabled, True))
        self.setLayout(w.vbox(self.title, self.list, self._choices, margin=0))
        self.list.currentRowChanged.connect(self._show_sides)
        self.hide()

    def show_conflicts(self, conflicts: list[Conflict]) -> None:
        if conflicts != self._conflicts:
            self.clear()
            self._conflicts = conflicts
            self.title.setText(tr("Conflicts to settle: {0}").format(len(conflicts)))
            self.list.addItems([str(conflict) for conflict in conflicts])
            self.list.setCurrentRow(0)
        self.setVisible(bool(conflicts))

    def clear(self) -> None:
        self.list.setCurrentRow(-1)
        self._conflicts = []
        self.list.clear()

    def _show_sides(self, row: int) -> None:
        canvas = self._workspace.canvas
        for button in self.buttons:
            button.hide()
            button.deleteLater()
        self.buttons = []
        for index in range(len(_COLORS)):
            canvas.highlight(f"side {index}", None)
        self._workspace.layers.hide_layers("conflict", () if row < 0 else ("pv", *MODEL_LAYERS))
        if row < 0:
            return
        conflict = self._conflicts[row]
        for index, (side, color) in enumerate(zip(conflict.sides, _COLORS, strict=False)):
            outlines = [part for part in shapely.get_parts(side.shapes) if part.area]
            # The first is drawn widest, so that a panel which both have shows both colours.
            width = 2 if index else 5
            canvas.highlight(f"side {index}", shapely.MultiPolygon(outlines), color, width=width)
            self._add_button(conflict, side, color)
        if conflict.can_keep_both:
            tip = tr("For people who mapped different parts. Check then lists any overlaps.")
            keep_both = partial(self._resolve_conflict, conflict, None)
            self.buttons.append(w.make_button(tr("Keep both"), keep_both, tip))
        for button in self.buttons:
            self._choices.layout().addWidget(button)
        shapes = [shape for side in conflict.sides for shape in side.shapes]
        if not shapes and conflict.location:
            shapes = [conflict.location]
        if shapes:
            canvas.zoom_to(tuple(shapely.total_bounds(shapes)), 40)

    def _add_button(self, conflict: Conflict, side: ConflictSide, color: str) -> None:
        text = tr("Keep {0}: {1}").format(conflict.describe_owner(side), side.description[:24])
        if side.author:
            text += f" ({side.author[:20]}, {side.event.timestamp[:10]})"
        keep_side = partial(self._resolve_conflict, conflict, side)
        button = w.make_button(text.replace("&", "&&"), keep_side)
        swatch = QPixmap(12, 12)
        swatch.fill(QColor(color))
        button.setIcon(QIcon(swatch))
        self.buttons.append(button)

    def _resolve_conflict(self, conflict: Conflict, side: ConflictSide | None) -> None:
        study = self._workspace.study
        self.clear()
        self._choices.setEnabled(False)  # a double click must not resolve the next conflict
        self._debounce_timer.start(QApplication.doubleClickInterval() + 200)
        self._workspace.apply_edit(lambda: resolve_conflict(study, conflict, side))
