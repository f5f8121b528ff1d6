"""The mapper's tab: draw a quadrat, map it in JOSM, pull its labels, check and declare it."""

from collections.abc import Callable
from functools import partial
from html import escape

import pandas as pd
import shapely
from qgis.PyQt.QtCore import Qt
from qgis.PyQt.QtGui import QHideEvent, QShowEvent
from qgis.PyQt.QtWidgets import QBoxLayout, QPushButton, QTreeWidgetItem, QWidget

from ...core.progress import Progress
from ...labels.checks import find_problems
from ...labels.declarations import QuadratState, StudyQuadrat
from ...labels.options import CheckQuadratsOptions
from ...labels.quadrat_blocks import split_into_blocks
from ...labels.quadrats import MIN_QUADRATS
from ...provider.i18n import tr
from ...study import quadrat_mapping
from ...study.pipeline import get_composite_dates
from ...study.repository import StudyTransaction
from .. import widgets as w
from ..imagery_chooser import open_imagery_chooser
from ..map_tools import ClickTool
from ..results import study_inputs
from ..study_layers import MODEL_LAYERS
from ..team.history import HistoryDialog
from ..workspace import Workspace
from . import dialogs
from .bulk_declaration import BulkDeclarationDialog
from .drawing import DrawingTools
from .exchange import ExchangeActions
from .panel_tools import PanelTools
from .problem_list import ProblemList

_ID_ROLE = Qt.ItemDataRole.UserRole
_ALIGN_RIGHT = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
_ZOOM_MARGIN_M = 80


class QuadratsTab(QWidget):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self.workspace = workspace
        self.drawing = DrawingTools(workspace)
        self.hint = w.make_label()
        self.list = w.make_table([tr("Quadrat"), tr("State"), "km²", tr("Roofs"), tr("PV")])
        self.problem_list = ProblemList(workspace.canvas)
        self.panel_tools = PanelTools(workspace, self)
        self._shown_id: int | None = None
        # The buttons below stay in place, however long the hint is.
        self.hint.setFixedHeight(2 * self.hint.fontMetrics().lineSpacing() + 2)
        self.exchange = ExchangeActions(self, workspace, self.problem_list)
        self.list.setMinimumHeight(90)
        self.sweep_tool = ClickTool(workspace.canvas)
        tip = tr("Click each block on the map once you have swept it.")
        self.sweep = workspace.canvas.make_tool_button(self.sweep_tool, tr("Tick off blocks"), tip)
        self.sweep.clicked.connect(lambda _checked: self._show_current())
        josm_button = w.make_button(tr("1 Map in JOSM"), self.open_in_josm)
        tip = tr("Fetch what is mapped there now from OpenStreetMap.")
        self.steps = w.make_panel(
            w.hbox(josm_button, self.sweep, self._create_more_menu()),
            self.panel_tools,
            w.hbox(
                w.make_button(tr("2 Pull labels"), self.pull_labels, tip),
                w.make_button(tr("3 Check"), self.check_quadrat),
                w.make_button(tr("4 Declare…"), self.declare_quadrat),
            ),
        )
        self.declare_several_button = w.make_button(tr("Declare several…"), self.declare_several)
        self.declare_several_button.hide()
        rows = (
            self.drawing,
            self.list,
            self.declare_several_button,
            self.hint,
            self.steps,
            self.problem_list,
        )
        self.setLayout(w.vbox(self._create_setup_row(), *rows))
        workspace.quadrat_requested.connect(self._go_to_quadrat)
        self.list.verticalScrollBar().rangeChanged.connect(
            lambda *_: self.list.scrollToItem(self.list.currentItem())
        )
        workspace.quadrats_changed.connect(self._show_quadrats)
        self.drawing.added.connect(self.select_quadrat)
        self.list.currentItemChanged.connect(lambda *_: self._show_current())
        self.list.itemClicked.connect(lambda *_: self._apply_to_current(self._zoom_to))
        self.sweep_tool.clicked.connect(self._toggle_block)
        self.sweep_tool.deactivated.connect(lambda: self._show_sweep(None))

    def _create_setup_row(self) -> QBoxLayout:
        workspace = self.workspace
        title = tr("Buildings")
        use_layer = partial(study_inputs.choose_layer, self, workspace, "buildings", title)
        fetch = partial(study_inputs.fetch_buildings, self, workspace, view_only=True)
        buildings = [(tr("Use a layer…"), use_layer), (tr("Fetch for this view…"), fetch)]
        suggest = partial(dialogs.open_suggest_dialog, self, workspace)
        return w.hbox(
            w.make_button(tr("Imagery…"), lambda: open_imagery_chooser(self, workspace)),
            w.make_menu_button(title, buildings),
            w.make_button(tr("Where next?"), lambda: suggest(self.drawing.size_km2.value())),
            self.exchange.create_menu(),
        )

    def _create_more_menu(self) -> QPushButton:
        entries: dict[str, Callable[[StudyQuadrat], object]] = {
            tr("Labels from a saved file…"): lambda q: self.exchange.pull_file(q.boundary),
            tr("I have made a second pass"): self._record_second_pass,
            tr("Clear its ticks, to sweep again"): self._clear_swept_blocks,
            tr("Rename…"): self._rename,
            tr("Hold out, or let back in…"): self._toggle_held_out,
            tr("History"): lambda quadrat: HistoryDialog(self, self.workspace, quadrat).open(),
            tr("Remove…"): self._remove,
        }
        slots = {text: partial(self._apply_to_current, action) for text, action in entries.items()}
        return w.make_menu_button(tr("More"), slots.items())

    @property
    def quadrat(self) -> StudyQuadrat | None:
        item = self.list.currentItem()
        selected_id = item.data(0, _ID_ROLE) if item else None
        return next((q for q in self.workspace.quadrats if q.id == selected_id), None)

    def showEvent(self, event: QShowEvent) -> None:
        """Hide the model's layers, so that its scores cannot bias the choice of sites."""
        self.workspace.layers.hide_layers("mapping", MODEL_LAYERS)
        self._highlight(self.quadrat)

    def hideEvent(self, event: QHideEvent) -> None:
        self.workspace.layers.hide_layers("mapping", ())
        if not event.spontaneous():
            self._highlight(None)
            self.panel_tools.deactivate()

    def select_quadrat(self, quadrat_id: int | None) -> None:
        for index, quadrat in enumerate(self.workspace.quadrats):
            if quadrat.id == quadrat_id:
                self.list.setCurrentItem(self.list.topLevelItem(index))

    def open_in_josm(self) -> None:
        workspace = self.workspace
        if quadrat := self.quadrat:
            workspace.send_to_josm(partial(quadrat_mapping.open_in_josm, workspace.study, quadrat))

    def pull_labels(self) -> None:
        self._apply_to_current(lambda quadrat: self.exchange.pull_labels(lambda: quadrat.boundary))

    def check_quadrat(self) -> None:
        def show_count(quadrat: StudyQuadrat, problems: list[str]) -> None:
            message = tr("{0} things to look at.").format(len(problems))
            self.workspace.show_message(message if problems else tr("The check found nothing."))

        self._run_checks(show_count)

    def declare_quadrat(self) -> None:
        def open_dialog(quadrat: StudyQuadrat, problems: list[str]) -> None:
            self.panel_tools.reset()
            dialogs.DeclareDialog(self, self.workspace, quadrat, problems).open()

        self._run_checks(open_dialog)

    def declare_several(self) -> None:
        quadrats = self._list_undeclared()

        def open_dialog(problems: pd.DataFrame) -> None:
            groups = problems.groupby("quadrat").advice
            advice = {str(name): list(map(tr, texts)) for name, texts in groups}
            self.panel_tools.reset()
            BulkDeclarationDialog(self, self.workspace, quadrats, advice).open()

        self._start_checks(None, open_dialog)

    def _list_undeclared(self) -> list[StudyQuadrat]:
        return [q for q in self.workspace.quadrats if q.state is not QuadratState.DECLARED]

    def _run_checks(self, callback: Callable[[StudyQuadrat, list[str]], object]) -> None:
        if not (quadrat := self.quadrat):
            return

        def show_problems(problems: pd.DataFrame) -> None:
            advice = [tr(text) for text in problems.advice]
            lines = [" ".join(pair).strip() for pair in zip(problems.osm_id, advice, strict=True)]
            self.problem_list.set_entries(list(zip(lines, problems.geometry, strict=True)))
            callback(quadrat, advice)

        self._start_checks(quadrat.name, show_problems)

    def _start_checks(self, name: str | None, callback: Callable[[pd.DataFrame], object]) -> None:
        """Check the quadrat `name`, or all if it is None, on the worker thread."""
        study = self.workspace.study

        def check(progress: Progress) -> pd.DataFrame:
            options = CheckQuadratsOptions(
                study.layer("quadrats"),
                study.layer("pv"),
                buildings=study.get_input("buildings"),
                composite_dates=get_composite_dates(study),
                only=name,
            )
            return find_problems(options, progress)

        self.workspace.jobs.start_task(tr("Checking"), check, callback)

    def _apply_to_current(self, action: Callable[[StudyQuadrat], object]) -> None:
        if quadrat := self.quadrat:
            action(quadrat)

    def _show_quadrats(self) -> None:
        quadrats = self.workspace.quadrats
        scroll_position = self.list.verticalScrollBar().value()
        selected_id = quadrats[0].id if quadrats else None
        if current := self.list.currentItem():
            selected_id = current.data(0, _ID_ROLE)
        self.list.blockSignals(True)
        self.list.clear()
        for quadrat in quadrats:
            roof_count = self.workspace.building_counts.get(quadrat.id)
            self.list.addTopLevelItem(_create_item(quadrat, roof_count))
        self.select_quadrat(selected_id)
        self.list.verticalScrollBar().setValue(scroll_position)
        self.list.scrollToItem(self.list.currentItem())
        self.list.blockSignals(False)
        candidates = [q for q in self._list_undeclared() if q.labels or q.stated.is_complete]
        self.declare_several_button.setVisible(len(candidates) > 1)
        self._show_current()

    def _show_current(self) -> None:
        self.steps.setEnabled(self.quadrat is not None)
        self.hint.setText(self._get_hint(self.quadrat))
        self._highlight(self.quadrat if self.isVisible() else None)
        if (current_id := self.quadrat.id if self.quadrat else None) != self._shown_id:
            self._shown_id = current_id
            self.problem_list.set_entries([])
            self.panel_tools.reset()
        self.panel_tools.set_quadrat(self.quadrat)
        if self.sweep_tool.isActive():
            self._show_sweep(self.quadrat)

    def _highlight(self, quadrat: StudyQuadrat | None) -> None:
        self.workspace.canvas.highlight("selected", quadrat.boundary if quadrat else None, width=3)

    def _go_to_quadrat(self, name: str) -> None:
        for quadrat in self.workspace.quadrats:
            if quadrat.name == name:
                self.select_quadrat(quadrat.id)
                self._zoom_to(quadrat)

    def _zoom_to(self, quadrat: StudyQuadrat) -> None:
        self.workspace.canvas.zoom_to(quadrat.boundary.bounds, _ZOOM_MARGIN_M)

    def _get_hint(self, quadrat: StudyQuadrat | None) -> str:
        if quadrat is None:
            if not self.workspace.study.get_input("buildings"):
                return tr(
                    "Start here: add Imagery, find your place on the map, then get its Buildings."
                )
            return tr(
                "Draw a quadrat of 1 to 7 km², or ask Where next? Choose by landscape, never by "
                "panels."
            )
        if quadrat.state is QuadratState.DECLARED and quadrat.declaration:
            declaration = quadrat.declaration
            ready_count = sum(other.is_used_for_training for other in self.workspace.quadrats)
            text = tr("Declared by {0} on {1}. {2} quadrats are ready; training needs {3}.")
            return text.format(declaration.mapper, declaration.date, ready_count, MIN_QUADRATS)
        if quadrat.state is QuadratState.VOIDED:
            return tr(
                "Its boundary or labels changed after it was declared. Check it, then declare "
                "it again."
            )
        if quadrat.stated.is_complete:
            if quadrat.labels:
                return tr("Its source states that it is complete. It counts once you declare it.")
            return tr("Its source states that it is complete. Pull its labels, then declare it.")
        block_count = len(split_into_blocks(quadrat.boundary))
        swept = tr("{0} of {1} blocks swept.").format(len(quadrat.swept), block_count)
        settings = self.workspace.study.read_settings()
        if settings.get_imagery_source(quadrat.boundary).may_trace_into_osm:
            instruction = tr("Map each panel group in JOSM and upload, or trace it here.")
        else:
            instruction = tr("Trace each panel group here: OpenStreetMap may not use this imagery.")
        return f"{swept} {instruction}"

    def _show_sweep(self, quadrat: StudyQuadrat | None) -> None:
        swept: list[shapely.Polygon] = []
        unswept: list[shapely.Polygon] = []
        if quadrat:
            for number, block in split_into_blocks(quadrat.boundary).items():
                parts = swept if number in quadrat.swept else unswept
                parts.extend(shapely.get_parts(block))
        self.workspace.canvas.highlight("swept", shapely.MultiPolygon(swept), "#009e73", 110)
        self.workspace.canvas.highlight("unswept", shapely.MultiPolygon(unswept), "#ffffff", 0)

    def _toggle_block(self, point: shapely.Point) -> None:
        def toggle(transaction: StudyTransaction, quadrat_id: int) -> None:
            quadrat = transaction.read_quadrat(quadrat_id)
            for number, block in split_into_blocks(quadrat.boundary).items():
                if block.contains(point):
                    transaction.set_block_swept(quadrat_id, number, number not in quadrat.swept)

        self._apply_to_current(partial(self._edit_quadrat, toggle))

    def _edit_quadrat(
        self, edit: Callable[..., object], quadrat: StudyQuadrat, *args: object
    ) -> None:
        """Call `edit(transaction, quadrat.id, *args)` on the worker thread."""
        self.workspace.run_transaction(lambda transaction: edit(transaction, quadrat.id, *args))

    def _rename(self, quadrat: StudyQuadrat) -> None:
        rename = partial(self._edit_quadrat, StudyTransaction.rename_quadrat, quadrat)
        dialogs.ask_text(self, tr("Rename"), tr("New name"), quadrat.name, rename)

    def _toggle_held_out(self, quadrat: StudyQuadrat) -> None:
        set_reason = partial(self._edit_quadrat, StudyTransaction.set_held_out, quadrat)
        if quadrat.held_out_reason is None:
            question = tr("Why should this quadrat not train or calibrate?")
            dialogs.ask_text(self, tr("Hold out"), question, "", set_reason)
        else:
            set_reason(None)

    def _record_second_pass(self, quadrat: StudyQuadrat) -> None:
        person = self.workspace.author_edit.text()
        self.workspace.run_transaction(
            lambda transaction: transaction.record_second_pass(quadrat.id, person),
            lambda _: self.workspace.show_message(tr("Your second pass is recorded.")),
        )

    def _clear_swept_blocks(self, quadrat: StudyQuadrat) -> None:
        def clear(transaction: StudyTransaction) -> None:
            for block in quadrat.swept:
                transaction.set_block_swept(quadrat.id, block, False)

        self.workspace.run_transaction(clear)

    def _remove(self, quadrat: StudyQuadrat) -> None:
        remove = partial(self._edit_quadrat, StudyTransaction.remove_quadrat, quadrat)
        text = tr("Remove {0}? Its boundary and declarations stay in the study's history.")
        w.confirm(self, text.format(quadrat.name), tr("Remove"), remove)


def _create_item(quadrat: StudyQuadrat, roof_count: int | None) -> QTreeWidgetItem:
    states = {
        QuadratState.DRAWN: tr("Drawn"),
        QuadratState.MAPPING: tr("Mapping"),
        QuadratState.DECLARED: tr("✓ Rule-1"),
        QuadratState.VOIDED: tr("Void"),
    }
    state = states[quadrat.state]
    if quadrat.stated.is_complete and quadrat.declaration is None:
        state = tr("To declare")
    if quadrat.held_out_reason is not None:
        state += tr(", held out")
    roofs = "" if roof_count is None else f"{roof_count:,}"
    numbers = [f"{quadrat.area_km2:.2f}", roofs, f"{len(quadrat.labels):,}"]
    item = QTreeWidgetItem([quadrat.name, state, *numbers])
    item.setData(0, _ID_ROLE, quadrat.id)
    selection = tr("random") if quadrat.selection == "random" else tr("chosen")
    lines = [f"{quadrat.name} ({selection})", *map(": ".join, quadrat.stated.values.items())]
    item.setToolTip(0, f"<p>{'<br>'.join(map(escape, lines))}</p>")
    for column in (2, 3, 4):
        item.setTextAlignment(column, _ALIGN_RIGHT)
    return item
