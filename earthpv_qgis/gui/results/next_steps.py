"""The planning dialog: variance components, the gain from more work, and the power density."""

from functools import partial

from qgis.PyQt.QtCore import Qt
from qgis.PyQt.QtGui import QShowEvent
from qgis.PyQt.QtWidgets import QDialog, QGridLayout, QGroupBox, QProgressBar, QRadioButton, QWidget

from ...core.errors import EarthPVError, InputError
from ...estimation.power_density import MODULE_KWP_PER_M2, PLAUSIBLE_KWP_PER_M2
from ...estimation.reports import plan_messages
from ...estimation.summary_schema import CapacitySummary, NextSteps
from ...provider.i18n import tr
from ...study.capacity_settings import PowerSettings
from ...study.pipeline import read_stored_capacity
from ...study.pipeline_status import StepStatus, plan_steps
from .. import widgets as w
from ..jobs import try_call
from ..workspace import Workspace
from .review_actions import ReviewActions

_BAR_STYLE = (
    "QProgressBar { border: none; background: transparent; }"
    "QProgressBar::chunk { background: #3182bd; border-radius: 2px; }"
)
_BAR_PX = 170, 12
_WIDTH_PX = 620


class NextStepsDialog(QDialog):
    """Shows the plan of the last estimate, and calls `run` after the power density changes."""

    def __init__(self, parent: QWidget, workspace: Workspace, run: w.Slot) -> None:
        super().__init__(parent, windowTitle=tr("What to do next"), minimumWidth=_WIDTH_PX)
        self._workspace = workspace
        self._run_study = run
        self.advice = w.make_label(bold=True)
        self.review_actions = ReviewActions(workspace)
        self.review_actions.triggered.connect(self.hide)
        self.variance_grid = QGridLayout()
        self.options_grid = QGridLayout()
        for grid in (self.variance_grid, self.options_grid):
            grid.setColumnStretch(0, 1)
            grid.setHorizontalSpacing(18)
            grid.setVerticalSpacing(3)
        self.plan = w.make_label()
        self.durations = w.make_label()
        plan_labels = self.plan, self.durations
        self._forecast_panel = w.make_panel(
            _create_group_box(tr("What makes the interval"), self.variance_grid),
            _create_group_box(tr("What more work would buy"), self.options_grid, *plan_labels),
        )
        self.power = PowerDensityPanel()
        self.error_label = w.make_label(bold=True)
        self.apply_button = w.make_button(tr("Save and run"), self._save_power_density)
        close_button = w.make_button(tr("Close"), self.hide)
        buttons = w.hbox(self.error_label, self.apply_button, close_button, stretch_first=True)
        power_group = _create_group_box(tr("Power per m² of panels"), self.power)
        panels = self.review_actions, self._forecast_panel, power_group
        self.setLayout(w.vbox(self.advice, *panels, None, buttons))
        workspace.results_changed.connect(self._load_plan)

    def showEvent(self, event: QShowEvent) -> None:
        read_settings = partial(PowerSettings.from_study, self._workspace.study)
        self._workspace.jobs.submit_lookup("power", read_settings, self.power.set_choice)
        self._load_plan()

    def _load_plan(self) -> None:
        study = self._workspace.study

        def read_result() -> tuple[CapacitySummary, bool]:
            is_current = plan_steps(study)[-1].status is StepStatus.DONE
            return read_stored_capacity(study) or {}, is_current

        if self.isVisible():
            self._workspace.jobs.submit_lookup("next steps", read_result, self._show_plan)

    def _show_plan(self, result: tuple[CapacitySummary, bool]) -> None:
        summary, is_current = result
        steps = summary.get("next_steps")
        self._forecast_panel.setVisible(bool(steps and steps["sources"]))
        self.review_actions.show_actions(summary)
        power = summary.get("power")
        text = tr("In use: {0}").format(plan_messages.format_power_density(power)) if power else ""
        self.power.current_label.setText(text)
        if steps is None:
            self.advice.setText(tr("Run the study to see what more work would buy."))
        else:
            stale_notice = "" if is_current else tr("Out of date: run again.")
            self.advice.setText(f"{stale_notice} {plan_messages.format_advice(steps)}".strip())
            self.plan.setText(plan_messages.format_plan(steps))
            self.durations.setText(plan_messages.format_durations(steps))
            _fill_grid(self.variance_grid, _create_variance_rows(steps))
            _fill_grid(self.options_grid, _create_option_rows(steps))
        self.layout().activate()
        self.resize(self.width(), self.heightForWidth(self.width()))

    def _save_power_density(self) -> None:
        try:
            save = partial(self.power.get_choice().save, self._workspace.study)
        except InputError as error:
            self._on_saved(error)
        else:
            self._workspace.jobs.submit_edit(lambda: try_call(save), self._on_saved)

    def _on_saved(self, error: EarthPVError | None) -> None:
        self.error_label.setText(str(error or ""))
        if error is None:
            self._run_study()


class PowerDensityPanel(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.current_label = w.make_label()
        self.default_button = QRadioButton(tr("The default"))
        self.range_button = QRadioButton(tr("This 90% range"))
        self.fit_button = QRadioButton(tr("Fitted from known roofs"))
        low, high = MODULE_KWP_PER_M2[1:].tolist()  # Their midpoint is the default density.
        self.low = w.make_spin_box(low, *PLAUSIBLE_KWP_PER_M2, decimals=3, step=0.005)
        self.high = w.make_spin_box(high, *PLAUSIBLE_KWP_PER_M2, decimals=3, step=0.005)
        self.known_kwp_file = w.make_file_picker(None, tr("A layer or table with a field kwp"))
        tooltip = tr("Points or outlines, or a table with lon and lat, building_id or pv_m2.")
        self.known_kwp_file.setToolTip(tooltip)
        unit = w.make_label(tr("kWp/m²"), wrap=False)
        range_row = w.hbox(self.low, w.make_label(tr("to")), self.high, unit, None)
        for spin_box in (self.low, self.high):
            self.range_button.toggled.connect(spin_box.setEnabled)
            spin_box.setEnabled(False)
        self.fit_button.toggled.connect(self.known_kwp_file.setEnabled)
        self.known_kwp_file.setEnabled(False)
        grid = QGridLayout()
        grid.addWidget(self.default_button, 0, 0)
        grid.addWidget(self.range_button, 1, 0)
        grid.addLayout(range_row, 1, 1)
        grid.addWidget(self.fit_button, 2, 0)
        grid.addWidget(self.known_kwp_file, 2, 1)
        grid.setColumnStretch(1, 1)
        self.setLayout(w.vbox(self.current_label, grid, margin=0))

    def set_choice(self, choice: PowerSettings) -> None:
        self.default_button.setChecked(True)
        if choice.kwp_range:
            self.low.setValue(choice.kwp_range[0])
            self.high.setValue(choice.kwp_range[1])
            self.range_button.setChecked(True)
        if choice.known_kwp:
            self.known_kwp_file.setFilePath(choice.known_kwp)
            self.fit_button.setChecked(True)

    def get_choice(self) -> PowerSettings:
        if self.range_button.isChecked():
            return PowerSettings(kwp_range=(self.low.value(), self.high.value()))
        if self.fit_button.isChecked():
            if not self.known_kwp_file.filePath():
                raise InputError(tr("Choose the file of roofs whose kWp is known."))
            return PowerSettings(known_kwp=self.known_kwp_file.filePath())
        return PowerSettings()


def _create_group_box(title: str, *items: w.Item) -> QGroupBox:
    box = QGroupBox(title)
    box.setLayout(w.vbox(w.make_panel(*items)))
    return box


def _create_cells(name: str, *numbers: str, bold: bool = False) -> list[QWidget]:
    cells = [w.make_label(text, bold=bold, wrap=False) for text in (name, *numbers)]
    for cell in cells[1:]:
        cell.setAlignment(Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)
    return cells


def _create_bar(fraction: float) -> QProgressBar:
    bar = QProgressBar(value=round(100 * fraction), textVisible=False, styleSheet=_BAR_STYLE)
    bar.setFixedSize(*_BAR_PX)
    return bar


def _create_variance_rows(steps: NextSteps) -> list[list[QWidget]]:
    rows = [_create_cells("", tr("On its own"), tr("Share"), bold=True)]
    for source in steps["sources"]:
        name = plan_messages.get_source_name(source["source"])
        margin = plan_messages.format_margin(source["margin_alone"])
        cells = _create_cells(name, margin, f"{source['share']:.0%}")
        rows.append([*cells, _create_bar(source["share"])])
    return rows


def _create_option_rows(steps: NextSteps) -> list[list[QWidget]]:
    header = _create_cells("", tr("Takes"), tr("Capacity"), tr("Panel area"), bold=True)
    return [header, *(_create_cells(*row) for row in plan_messages.list_option_rows(steps))]


def _fill_grid(grid: QGridLayout, rows: list[list[QWidget]]) -> None:
    while grid.count():
        old_widget = grid.takeAt(0).widget()
        old_widget.hide()
        old_widget.deleteLater()
    for row, cells in enumerate(rows):
        for column, cell in enumerate(cells):
            grid.addWidget(cell, row, column)
            cell.show()
