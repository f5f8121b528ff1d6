"""The dialog that lists the pipeline steps and their status, and runs the out-of-date ones."""

from functools import partial
from html import escape

from qgis.PyQt.QtCore import Qt, QTimer
from qgis.PyQt.QtGui import QShowEvent
from qgis.PyQt.QtWidgets import QDialog, QGridLayout, QLabel, QPlainTextEdit, QProgressBar, QWidget

from ...core.enums import Choice, Label, Weighting
from ...imagery.scaling import parse_reflectance
from ...provider.error_messages import describe_error
from ...provider.i18n import tr, translate_choices
from ...study.capacity_settings import put_regions_first, remove_regions
from ...study.pipeline_status import PipelineStep, StepStatus, plan_steps
from ...study.step_sources import StepSource, describe_step_sources
from ...workflows.study.run import run_study
from .. import widgets as w
from ..jobs import Job
from ..workspace import Workspace
from . import study_inputs as inputs
from .capacity_settings import CapacitySettingsDialog, choose_regions
from .reflectance_box import ReflectanceBox
from .season_form import SeasonForm

_STATUS_WIDTH_PX = 460
"""Status text is elided to this width, so that a long file name does not widen the dialog."""


class RunDialog(QDialog):
    def __init__(self, parent: QWidget, workspace: Workspace) -> None:
        super().__init__(parent, windowTitle=tr("Run the study"))
        self._workspace = workspace
        self._job: Job | None = None
        self.status_labels: dict[str, QLabel] = {}
        self._regions_button = w.make_menu_button(tr("Choose"), [])
        self._regions_button.menu().aboutToShow.connect(self._update_regions_menu)
        placeholder = tr("Only what is out of date is run. You can keep working meanwhile.")
        self.log = QPlainTextEdit(readOnly=True, placeholderText=placeholder)
        self._progress_bar = QProgressBar()
        self._time_label = w.make_label()
        self.run_button = w.make_button(tr("Run"), self.run_study)
        retrain_tip = tr("Train and score again with the newest verdicts. Each new wave does too.")
        self.retrain_button = w.make_button(
            tr("Retrain"), partial(self.run_study, retrain=True), retrain_tip
        )
        self.retrain_button.hide()
        self.cancel_button = w.make_button(tr("Cancel"), self._cancel_job)
        self.run_button.setDefault(True)
        self.review_button = w.make_button(tr("Draw a review…"), self._start_review)
        review_hint = tr(
            "You need not wait for quadrats or Sentinel-2. Measuring random roofs gives a figure "
            "from the footprints alone, the same afternoon."
        )
        review_row = w.make_label(review_hint, bold=True), self.review_button
        self._review_panel = w.make_panel(w.hbox(*review_row, stretch_first=True))
        self._review_panel.hide()
        grid = QGridLayout()
        grid.setColumnStretch(1, 1)
        grid.setHorizontalSpacing(24)
        for row, (name, (title, control)) in enumerate(self._create_rows().items()):
            self.status_labels[name] = w.make_label(wrap=False)
            grid.addWidget(w.make_label(title, bold=True, wrap=False), row, 0)
            grid.addWidget(self.status_labels[name], row, 1)
            grid.addWidget(control, row, 2)
        grid.setColumnMinimumWidth(2, 210)
        self._settings_panel = w.make_panel(grid)
        close_button = w.make_button(tr("Close"), self.hide)
        buttons = self.cancel_button, self.retrain_button, self.run_button, close_button
        footer = w.hbox(self._time_label, *buttons, stretch_first=True)
        panels = self._settings_panel, self._review_panel
        self.setLayout(w.vbox(*panels, self.log, self._progress_bar, footer))
        self.resize(700, 480)
        self._timer = QTimer(self, timeout=self._show_progress)
        workspace.quadrats_changed.connect(self.update_plan)
        workspace.jobs.message_logged.connect(self._append_log)
        workspace.reviewing_changed.connect(self._hide_log_from_reviewer)
        self._hide_log_from_reviewer()
        self._show_progress()

    def _create_rows(self) -> dict[str, tuple[str, QWidget]]:
        """Return the title and the control of each row, by the name of its status label."""
        context = self, self._workspace
        area: list[tuple[str, w.Slot]] = [
            (tr("The current view"), partial(inputs.use_view_as_area, *context)),
            (tr("A file or layer…"), partial(inputs.choose_layer, *context, "area", tr("Area"))),
        ]
        buildings_context = *context, "buildings", tr("Buildings")
        buildings: list[tuple[str, w.Slot]] = [
            (tr("Fetch them…"), partial(inputs.fetch_buildings, *context, view_only=False)),
            (tr("A file or layer…"), partial(inputs.choose_layer, *buildings_context)),
            (tr("A folder…"), partial(inputs.choose_directory, *buildings_context)),
        ]
        imagery_context = *context, "imagery", tr("Composites")
        imagery: list[tuple[str, w.Slot]] = [
            (tr("Fetch a season…"), lambda: SeasonForm(*context).open_modal()),
            (tr("A file…"), partial(inputs.choose_composite, *context)),
            (tr("A folder…"), partial(inputs.choose_directory, *imagery_context)),
        ]
        brief_button = w.make_button(tr("Date, energy, register…"), self.edit_capacity_settings)
        return {
            "area": (tr("Area"), w.make_menu_button(tr("Choose"), area)),
            "buildings": (tr("1 Buildings"), w.make_menu_button(tr("Choose"), buildings)),
            "imagery": (tr("2 Sentinel-2"), w.make_menu_button(tr("Choose"), imagery)),
            "training": (tr("3 Train"), self._bind_setting(Label, "label")),
            "scores": (tr("4 Score"), self._bind_reflectance()),
            "capacity": (tr("5 Estimate"), self._bind_setting(Weighting, "weighting")),
            "regions": (tr("Regions"), self._regions_button),
            "reporting": (tr("Brief"), brief_button),
        }

    def _bind_reflectance(self) -> QWidget:
        workspace = self._workspace
        box = ReflectanceBox(workspace.study.read_settings().reflectance)

        def save_reflectance(value: str) -> None:
            parse_reflectance(value)
            workspace.study.update_settings(reflectance=value)

        box.value_committed.connect(
            lambda value: workspace.jobs.submit_edit(
                partial(save_reflectance, value), lambda _: workspace.refresh()
            )
        )
        return box

    def _bind_setting(self, choices: type[Choice], key: str) -> QWidget:
        """Return a combo box bound to the study setting, or else the capacity option, `key`."""
        workspace = self._workspace
        settings = workspace.study.read_settings()
        is_setting = hasattr(settings, key)
        current = getattr(settings, key) if is_setting else settings.get_capacity_option(key)
        box = w.make_enum_combo(translate_choices(choices), current)

        def save_setting(value: str) -> None:
            if is_setting:
                workspace.study.update_settings(**{key: value})
            else:
                workspace.study.merge_setting("capacity", {key: value})

        def on_changed(_index: int) -> None:
            workspace.jobs.submit_edit(
                partial(save_setting, box.currentData()), lambda _: workspace.refresh()
            )

        box.currentIndexChanged.connect(on_changed)
        return box

    def edit_capacity_settings(self) -> w.FormDialog:
        return CapacitySettingsDialog(self, self._workspace).open_modal()

    def _update_regions_menu(self) -> None:
        workspace = self._workspace
        add_regions: w.Slot = partial(choose_regions, self, workspace)
        entries = {tr("Add a polygon layer…"): add_regions}
        titles = list(workspace.study.read_settings().get_region_titles().values())
        for text, change, applicable_titles in (
            (tr("Put {0} in the brief"), put_regions_first, titles[1:]),
            (tr("Remove {0}"), remove_regions, titles),
        ):
            for title in applicable_titles:
                edit = partial(change, workspace.study, title)
                entries[text.format(title.replace("&", "&&"))] = partial(workspace.apply_edit, edit)
        w.fill_menu(self._regions_button.menu(), entries.items())

    @property
    def is_running(self) -> bool:
        return self._job is not None

    def showEvent(self, event: QShowEvent) -> None:
        self.update_plan()

    def update_plan(self) -> None:
        if self.isVisible() and self._job is None:
            study = self._workspace.study
            self._workspace.jobs.submit_lookup(
                "plan",
                lambda: (plan_steps(study), describe_step_sources(study)),
                lambda result: self._show_plan(*result),
            )

    def run_study(self, retrain: bool = False) -> None:
        workspace = self._workspace
        if self.is_running:
            return
        self.log.clear()
        self._job = workspace.jobs.start_task(
            tr("Running the study"),
            lambda progress: run_study(workspace.study, retrain=retrain, progress=progress),
            lambda _: None,
            self._on_failed,
            outputs=[workspace.study.folder],
        )
        self._timer.start(100)
        self._show_progress()

    def _show_plan(self, steps: list[PipelineStep], sources: dict[str, StepSource]) -> None:
        status_texts = {
            StepStatus.OUT_OF_DATE: tr("↻ Out of date"),
            StepStatus.TO_DO: tr("To do"),
            StepStatus.SKIPPED: tr("Skipped: the review gives the figure"),
        }
        requirement_texts = {
            "buildings": tr("buildings"),
            "imagery": tr("Sentinel-2"),
            "area": tr("an area"),
            "quadrats": tr("3 declared quadrats or a review"),
        }
        has_buildings = not steps[0].missing_inputs
        for step in steps:
            missing = ", ".join(requirement_texts[name] for name in step.missing_inputs)
            text = tr("Needs {0}").format(missing)
            if step.has_newer_labels:
                text = tr("✓ Done, before the newest verdicts. The estimate includes them")
            elif step.status is StepStatus.DONE:
                text = tr("✓ Done: {0}").format(_describe_source(sources[step.name]))
            elif step.name == "capacity" and has_buildings:
                text = tr("Needs the steps above, or a review")
            self._show_status(step.name, status_texts.get(step.status, text))
        area = sources["area"].name
        area_text = tr("✓ Chosen: {0}").format(area) if area else tr("Wherever there are buildings")
        self._show_status("area", area_text)
        self._show_status("regions", sources["regions"].name or tr("None: one figure, and squares"))
        self._show_status("reporting", sources["reporting"].name)
        self.run_button.setEnabled(self._job is None and any(step.is_due for step in steps))
        can_retrain = self._job is None and any(step.has_newer_labels for step in steps)
        self.retrain_button.setVisible(can_retrain)
        self._review_panel.setVisible(has_buildings and bool(steps[-1].missing_inputs))

    def _show_status(self, name: str, text: str) -> None:
        label = self.status_labels[name]
        elide_mode = Qt.TextElideMode.ElideMiddle
        label.setText(label.fontMetrics().elidedText(text, elide_mode, _STATUS_WIDTH_PX))
        label.setToolTip(f"<p>{escape(text)}</p>")

    def _start_review(self) -> None:
        self.hide()
        self._workspace.review_tab_requested.emit()

    def _show_progress(self) -> None:
        if self._job and self._job not in self._workspace.jobs.running:
            self._job = None
            self._timer.stop()
            self._workspace.reload_inputs()
            self._workspace.results_changed.emit()
        job = self._job
        self._settings_panel.setEnabled(job is None)
        self.run_button.setEnabled(False)
        self.retrain_button.hide()
        self.cancel_button.setVisible(job is not None)
        self._progress_bar.setVisible(job is not None)
        self._progress_bar.setValue(int(100 * job.fraction) if job else 0)
        status = job and (job.detail or w.format_progress(job.title, job.seconds_left))
        self._time_label.setText(status or "")

    def _hide_log_from_reviewer(self) -> None:
        self.log.setHidden(self._workspace.is_reviewing)  # it states the estimate

    def _cancel_job(self) -> None:
        if self._job:
            self._job.cancel()

    def _append_log(self, message: str, is_warning: bool) -> None:
        if self._job:
            self.log.appendPlainText(tr("Note: {0}").format(message) if is_warning else message)

    def _on_failed(self, error: Exception) -> None:
        self.log.appendPlainText(describe_error(error) or repr(error))
        self._workspace.jobs.failed.emit(error)


def _describe_source(source: StepSource) -> str:
    season = tr("season {0} to {1}").format(*source.season) if len(source.season) == 2 else ""
    return ", ".join(filter(None, (source.name, season)))
