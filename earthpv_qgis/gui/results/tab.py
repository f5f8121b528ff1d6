"""The Results tab: runs the study, shows the total estimate and its map, and exports them."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from qgis.PyQt.QtWidgets import QFileDialog, QWidget

from ...estimation.outputs import MEASURED_UNITS_FILE, PDF_FILE, PER_BUILDING_FILE
from ...estimation.reports import messages
from ...estimation.summary_schema import CapacitySummary
from ...provider.i18n import tr
from ...storage.html import format_number
from ...study.capacity_settings import ReportSettings
from ...study.pipeline import read_stored_capacity
from ...study.pipeline_status import StepStatus, plan_steps
from ...study.study import Study
from ...study.years import Year, read_years
from .. import widgets as w
from ..cross_checks.menu import CrossCheckMenu
from ..workspace import Workspace
from .annex_imagery import PrintableImagery, export_annex
from .live_monitor import LiveMonitor
from .live_panel import LivePanel, list_caveats
from .next_steps import NextStepsDialog
from .print_layout import add_layout, fill_layout, find_layout
from .result_map import ResultMap
from .review_actions import ReviewActions
from .roof_browser import RoofBrowser
from .run_dialog import RunDialog


@dataclass(frozen=True)
class _Result:
    summary: CapacitySummary | None
    is_current: bool
    true_mwp: float | None
    years: list[Year]

    @classmethod
    def from_study(cls, study: Study) -> "_Result":
        is_current = plan_steps(study)[-1].status is StepStatus.DONE
        summary = read_stored_capacity(study)
        return cls(summary, is_current, study.read_true_mwp(), read_years(study))


class ResultsTab(QWidget):
    def __init__(self, workspace: Workspace, monitor: LiveMonitor) -> None:
        super().__init__()
        self.workspace = workspace
        self.run_dialog: RunDialog | None = None
        self.next_steps_dialog: NextStepsDialog | None = None
        self._result = _Result(None, False, None, [])
        self.total_label = w.make_label(bold=True)
        font = self.total_label.font()
        font.setPointSizeF(1.2 * font.pointSizeF())
        self.total_label.setFont(font)
        self.details_label = w.make_label()
        self.findings = w.make_label()
        self.review_actions = ReviewActions(workspace)
        self.map = ResultMap(workspace)
        self.roofs = RoofBrowser(self, workspace)
        self.cross_checks = CrossCheckMenu(self, workspace)
        export_entries: list[tuple[str, w.Slot]] = [
            (tr("The two-page brief"), self.open_brief),
            (tr("Its annex, with the measured outlines…"), self.choose_annex_file),
            (tr("A print layout of the map"), self.open_layout),
            (tr("Tables and layers"), partial(self.open_file, "capacity")),
            (tr("Expected kWp per building"), self.export_buildings),
            (tr("Capacity report"), partial(self.open_file, "capacity/report.html")),
            (tr("Training report"), partial(self.open_file, "training/report.html")),
        ]
        buttons = (
            w.make_button(tr("Run…"), self.open_run_dialog),
            w.make_button(tr("What next…"), self.open_next_steps, tr("What more hours would buy.")),
            w.make_menu_button(tr("Hand over"), export_entries),
        )
        buttons[0].setMinimumWidth(50)
        self._overview = w.make_panel(self.review_actions, self.findings, self.map)
        self.live = LivePanel(self, monitor, follows_run=True)
        labels = self.total_label, self.details_label, w.make_panel(self.live)
        layout = w.vbox(*labels, w.hbox(*buttons), self._overview, self.roofs)
        layout.setStretchFactor(self._overview, 100)
        layout.addStretch(1)
        self._overview.layout().setStretchFactor(self.map, 100)
        self._overview.layout().addStretch(1)
        self._content = QWidget()
        self._content.setLayout(layout)
        text = tr("The figure is hidden while you review, so that it cannot sway your verdicts.")
        self._blind_notice = w.make_panel(w.make_label(text), None)
        self._blind_notice.hide()
        self.setLayout(w.vbox(self._blind_notice, self._content, margin=0))
        for widget in (*labels[1:], self._overview):  # the inspector needs their height
            self.roofs.panel.visibility_changed.connect(widget.setHidden)
        self.map.redrawn.connect(self._update_layout)
        workspace.quadrats_changed.connect(self._read_result)
        monitor.changed.connect(self._show_placeholder)
        workspace.reviewing_changed.connect(self._hide_from_reviewer)

    def _hide_from_reviewer(self) -> None:
        is_reviewing = self.workspace.is_reviewing
        self._blind_notice.setVisible(is_reviewing)
        self._content.setHidden(is_reviewing)
        if is_reviewing and self.next_steps_dialog:
            self.next_steps_dialog.hide()

    def open_run_dialog(self) -> RunDialog:
        self.run_dialog = self.run_dialog or RunDialog(self, self.workspace)
        self.run_dialog.show()
        self.run_dialog.raise_()
        return self.run_dialog

    def open_next_steps(self) -> NextStepsDialog:
        if self.next_steps_dialog is None:
            self.next_steps_dialog = NextStepsDialog(self, self.workspace, self.run_study)
        self.next_steps_dialog.show()
        self.next_steps_dialog.raise_()
        return self.next_steps_dialog

    def open_file(self, name: str) -> None:
        path = self.workspace.study.folder / name
        self._open_result(path.exists(), partial(w.open_path, path))

    def open_brief(self) -> None:
        """Open the brief, or the settings if it lacks its place or author."""
        summary = self._result.summary
        has_pdf = (self.workspace.study.folder / "capacity" / PDF_FILE).exists()
        open_file = partial(self.open_file, f"capacity/{PDF_FILE if has_pdf else 'brief.html'}")
        if not summary or (summary.get("place") and summary.get("author")):
            open_file()
            return
        text = tr("The brief does not name both its place and its author. Enter them, and run.")
        box = w.confirm(self, text, tr("Open it all the same"), open_file)
        button = box.addButton(tr("Enter them…"), box.ButtonRole.ActionRole)
        button.clicked.connect(lambda _checked: self.open_run_dialog().edit_capacity_settings())
        box.setDefaultButton(button)

    def choose_annex_file(self) -> None:
        def choose_file() -> None:
            default = str(self.workspace.study.folder / "annex.html")
            if path := QFileDialog.getSaveFileName(self, "", default, "HTML (*.html)")[0]:
                self.export_annex(Path(path))

        if not self._result.summary or messages.is_sampled(self._result.summary):
            exists = (self.workspace.study.folder / "capacity" / MEASURED_UNITS_FILE).exists()
            self._open_result(exists, choose_file)
        else:
            text = tr("The annex lists a random sample, and this figure has none. Draw a review.")
            self.workspace.show_message(text, warning=True)

    def export_annex(self, path: Path) -> None:
        def on_finished(image_count: int) -> None:
            text = tr("Saved {0}, with {1:,} pictures of imagery whose licence allows printing.")
            if not imagery:
                text = tr("Saved {0} without imagery, since none of the study's may be printed.")
            self.workspace.show_message(text.format(path.name, image_count))
            w.open_path(path)

        imagery = PrintableImagery.select(self.workspace.layers.list_imagery_layers())
        task = partial(export_annex, self.workspace.study.folder / "capacity", imagery, path)
        self.workspace.jobs.start_task(tr("Drawing the annex"), task, on_finished)

    def open_layout(self) -> None:
        def open_designer() -> None:
            study = self.workspace.study
            key = str(study.folder)
            layout = find_layout(key) or add_layout(key, f"EarthPV: {study.read_settings().name}")
            self._update_layout()
            self.workspace.iface.openLayoutDesigner(layout)

        self._open_result(bool(self.map.get_visible_layers()), open_designer)

    def _open_result(self, exists: bool, callback: w.Slot) -> None:
        """Call `callback` if the result `exists`, after confirmation if it is out of date."""
        if not exists:
            self.workspace.show_message(tr("Run the study first."), warning=True)
        elif self._result.is_current:
            callback()
        else:
            text = tr("The study has changed since its last run, so this is out of date.")
            w.confirm(self, text, tr("Open it all the same"), callback)

    def export_buildings(self) -> None:
        study = self.workspace.study
        path = study.folder / "capacity" / PER_BUILDING_FILE
        if path.exists() and self._result.is_current:
            self.workspace.iface.addVectorLayer(str(path), tr("Expected kWp per building"), "ogr")
            return

        def enable_per_building() -> None:
            replace(ReportSettings.from_study(study), per_building=True).save(study)

        text = tr("From now on each run also writes {0}. Choose this again to add it to the map.")
        self.workspace.jobs.submit_edit(enable_per_building, lambda _: self.run_study())
        self.workspace.show_message(text.format(f"capacity/{PER_BUILDING_FILE}"))

    def run_study(self) -> None:
        self.open_run_dialog().run_study()

    def _update_layout(self) -> None:
        layout = find_layout(str(self.workspace.study.folder))
        if layout and (layers := self.map.get_visible_layers()):
            fill_layout(layout, self.map.summary, layers)

    def _read_result(self) -> None:
        read_result = partial(_Result.from_study, self.workspace.study)
        self.workspace.jobs.submit_lookup("total estimate", read_result, self._show_result)

    def _show_placeholder(self) -> None:
        if self._result.summary is None:
            title = tr("No capacity yet")
            text = tr("Run shows what each step needs, and the quickest way to a figure.")
            if self.live.title.text():
                title, text = tr("Not run yet"), tr("Run writes the map, the tables and the brief.")
            self.total_label.setText(title)
            self.details_label.setText(text)

    def _show_result(self, result: _Result) -> None:
        self._result = result
        if (summary := result.summary) is None:
            self._show_placeholder()
            return
        self.total_label.setText(messages.format_title(summary))
        self.details_label.setText(" ".join(filter(None, _list_remarks(summary, result))))
        findings = [*messages.list_findings(summary), *_describe_years(result.years)]
        self.findings.setText("\n".join(findings))
        self.review_actions.show_actions(summary)
        self.findings.setVisible(bool(findings))
        # During a run the layers stay closed, because Windows cannot replace an open file.
        if not (self.run_dialog and self.run_dialog.is_running):
            self.map.show_result(summary)


def _describe_years(years: list[Year]) -> list[str]:
    estimates = [
        f"{format_number(mwp['estimate'])} ({(year['date'] or tr('undated'))[:7]})"
        for year in years
        if (mwp := year["best_mwp"])
    ]
    text = tr("MWp as given each year, whose differences are not growth: {0}.")
    return [text.format(", ".join(estimates))] if len(estimates) > 1 else []


def _list_remarks(summary: CapacitySummary, result: _Result) -> list[str]:
    remarks = [messages.describe_interval(summary), *list_caveats(summary)]
    if summary.get("imagery_helps") is False:
        remarks.append(tr("The imagery adds nothing here."))
    if result.true_mwp:
        remarks.append(tr("Simulated; the truth is {0:,.1f} MWp.").format(result.true_mwp))
    elif summary["simulated"]:
        remarks.append(tr("Simulated."))
    if not result.is_current:
        remarks.append(tr("Out of date: run again."))
    return remarks
