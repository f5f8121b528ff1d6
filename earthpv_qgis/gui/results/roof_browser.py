"""Shows roof scores in the map view, and selects a roof to inspect by click or keyboard."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import shapely
from qgis.core import QgsFeature
from qgis.PyQt.QtCore import QTimer
from qgis.PyQt.QtWidgets import QWidget

from ...core.errors import InputError
from ...core.progress import Progress
from ...provider.i18n import tr
from ...study.inputs import read_outlines
from .. import widgets as w
from ..map_tools import ClickTool, Shortcuts
from ..study_layers import LAST_SQUARE_SCALE, ROOF_SCALE, build_features
from ..workspace import Workspace
from .inspector import InspectorPanel

if TYPE_CHECKING:  # it needs rasterio, and the dock must open without it
    from ...study.roof_inspection import RoofDetails, RoofFilter, RoofInspector

_DEBOUNCE_MS = 200


class RoofFilterPanel(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.min_score = w.make_spin_box(0, 0, 1, 2, step=0.05)
        self.min_area = w.make_spin_box(0, 0, 1e5, suffix=" m²", step=50)
        self.max_area = w.make_spin_box(0, 0, 1e5, suffix=" m²", step=50)
        self.max_area.setSpecialValueText(tr("any"))
        sppi_filters = {tr("Any SPPI"): None, tr("SPPI agrees"): True, tr("SPPI disagrees"): False}
        osm_filters = {tr("Mapped or not"): None, tr("In OSM"): True, tr("Not in OSM"): False}
        self.sppi = w.make_combo(sppi_filters)
        self.osm = w.make_combo(osm_filters)
        area_range = self.min_area, w.make_label("–"), self.max_area
        numbers = w.hbox(w.make_label(tr("Score ≥"), wrap=False), self.min_score, *area_range)
        self.setLayout(w.vbox(numbers, w.hbox(self.sppi, self.osm), margin=0))

    def get_filter(self) -> RoofFilter:
        from ...study.roof_inspection import RoofFilter

        return RoofFilter(
            min_score=self.min_score.value(),
            min_area_m2=self.min_area.value(),
            max_area_m2=self.max_area.value() or float("inf"),
            sppi_agrees=self.sppi.currentData(),
            osm_match=self.osm.currentData(),
        )


class RoofBrowser(QWidget):
    def __init__(self, tab: QWidget, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace
        canvas = workspace.canvas
        self.inspector: RoofInspector | None = None
        self.panel = InspectorPanel(workspace)
        self.filter = RoofFilterPanel()
        self.click_tool = ClickTool(canvas)
        tooltip = tr("Click a roof on the map.")
        self.inspect_button = w.make_button(tr("Inspect"), self._toggle_click_tool, tooltip)
        canvas.register_tool(self.click_tool, self.inspect_button)
        shortcuts = {"[": partial(self.step_to_roof, -1), "]": partial(self.step_to_roof, 1)}
        Shortcuts(tab, tab, canvas, shortcuts)
        tooltip = tr("Step through the flagged roofs. Key: {0}")
        menu_entries = [
            (tr("Filter the flagged roofs"), self._toggle_filter),
            (tr("Score the view afresh"), self.score_view),
            (tr("Close the roof"), lambda: self.panel.show_roof(None)),
        ]
        buttons = w.hbox(
            self.inspect_button,
            w.make_button(tr("◂ Previous"), shortcuts["["], tooltip.format("[")),
            w.make_button(tr("Next ▸"), shortcuts["]"], tooltip.format("]")),
            w.make_menu_button(tr("More"), menu_entries),
        )
        self.navigation = w.make_panel(buttons, self.filter)
        self.setLayout(w.vbox(self.navigation, self.panel, margin=0))
        self.filter.hide()
        self.panel.hide()
        self._debounce_timer = QTimer(self, singleShot=True, timeout=self.load_view)
        canvas.widget.extentsChanged.connect(self._on_view_changed)
        self.click_tool.clicked.connect(self.inspect_at)
        workspace.results_changed.connect(self._load_inspector)
        workspace.quadrats_changed.connect(self._on_view_changed)
        workspace.closing.connect(self._disconnect_canvas)

    def score_view(self) -> None:
        workspace = self._workspace
        box = workspace.canvas.get_extent()

        def score_roofs(progress: Progress) -> list[QgsFeature]:
            from ...study.roof_inspection import score_view

            if box is None or not (workspace.study.folder / "training").exists():
                raise InputError(tr("Run the study once, so that it has a model."))
            return build_features(*score_view(workspace.study, box, progress))

        show_scores = partial(workspace.layers.set_features, "roofs")
        workspace.jobs.start_task(tr("Scoring the view"), score_roofs, show_scores)

    def inspect_at(self, point: shapely.Point) -> None:
        canvas = self._workspace.canvas
        if (inspector := self.inspector) and (box := canvas.get_extent()):
            tolerance = min(4 * (box[2] - box[0]) / canvas.widget.width(), 1e-3)
            find_roof = partial(inspector.find_roof_at, point.x, point.y, tolerance)
            self._workspace.jobs.submit_lookup("roof", find_roof, self.panel.show_roof)

    def step_to_roof(self, direction: int) -> None:
        if not self.isVisible() or not (inspector := self._get_inspector()):
            return
        position = self.panel.roof.position if self.panel.roof else None

        def show_roof(roof: RoofDetails | None) -> None:
            self.panel.show_roof(roof)
            if roof:
                self._workspace.canvas.zoom_to(roof.geometry.bounds, 70)
            else:
                self._workspace.show_message(tr("No flagged roof passes the filter."), warning=True)

        find_roof = partial(inspector.find_next_roof, position, direction, self.filter.get_filter())
        self._workspace.jobs.submit_lookup("roof", find_roof, show_roof)

    def _get_inspector(self) -> RoofInspector | None:
        """Return the inspector, or warn and return None if the study has no scores."""
        if self.inspector is None:
            text = tr("No roof has a score yet. Run the study with Sentinel-2.")
            self._workspace.show_message(text, warning=True)
        return self.inspector

    def _toggle_filter(self) -> None:
        self.filter.setVisible(self.filter.isHidden())

    def _toggle_click_tool(self) -> None:
        if self._get_inspector():
            self._workspace.canvas.toggle_tool(self.click_tool)
        else:
            self.inspect_button.setChecked(False)

    def _load_inspector(self) -> None:
        study = self._workspace.study

        def create_inspector() -> RoofInspector | None:
            if not (study.folder / "scores" / "manifest.json").exists():
                return None
            try:
                from ...study.roof_inspection import RoofInspector

                return RoofInspector(study)
            except (InputError, ModuleNotFoundError):
                return None  # incomplete results or no rasterio; a run reports which

        def on_loaded(inspector: RoofInspector | None) -> None:
            self.inspector = inspector
            self.navigation.setEnabled(True)
            self._on_view_changed()

        self.inspector = None
        self.navigation.setEnabled(False)
        self.panel.show_roof(None)
        self._workspace.jobs.submit_lookup("inspector", create_inspector, on_loaded)

    def _on_view_changed(self) -> None:
        self._debounce_timer.start(_DEBOUNCE_MS)

    def load_view(self) -> None:
        """Load the scores and buildings of the current view, once it has stopped moving."""
        workspace = self._workspace
        box = workspace.canvas.get_extent()
        scale = workspace.canvas.widget.scale()
        if box is None or scale > ROOF_SCALE:
            return

        def show_scores(features: list[QgsFeature]) -> None:
            if features:
                workspace.layers.set_features("roofs", features)

        if inspector := self.inspector:
            workspace.jobs.submit_lookup(
                "view", lambda: build_features(*inspector.get_scores_in_box(box)), show_scores
            )
        buildings_layer = workspace.layers.find_layer("buildings")
        if buildings_layer is not None and buildings_layer.providerType() != "memory":
            return
        if scale <= LAST_SQUARE_SCALE and workspace.study.get_input("buildings"):
            workspace.jobs.submit_lookup(
                "buildings",
                lambda: build_features(read_outlines(workspace.study, box)),
                partial(workspace.layers.set_features, "buildings"),
            )

    def _disconnect_canvas(self) -> None:
        self._debounce_timer.stop()
        self._workspace.canvas.widget.extentsChanged.disconnect(self._on_view_changed)
