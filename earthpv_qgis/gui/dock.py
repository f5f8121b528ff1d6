"""The dock: a welcome page, the tabs of an open study, and the list of missing packages."""

from __future__ import annotations

import gc
from collections.abc import Callable
from functools import cache, partial
from html import escape
from importlib import import_module
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from qgis.core import Qgis, QgsApplication, QgsMessageLog, QgsProject, QgsSettings
from qgis.gui import QgisInterface, QgsDockWidget
from qgis.PyQt.QtCore import Qt, QTimer
from qgis.PyQt.QtWidgets import QFileDialog, QProgressBar, QScrollArea, QTabWidget, QWidget

from ..core.progress import Progress
from ..provider import packages
from ..provider.definitions import LAST_STUDY_SETTING
from ..provider.error_messages import describe_error
from ..provider.i18n import tr
from . import widgets as w
from .jobs import JobRunner

if TYPE_CHECKING:  # slow imports, deferred until a study is opened
    from ..study.study import Study
    from .quadrats.tab import QuadratsTab
    from .results.tab import ResultsTab
    from .review.tab import ReviewTab
    from .team.tab import TeamTab
    from .workspace import Workspace

_AUTHOR_KEY = "earthpv/person"


@cache
def _import_tabs() -> None:
    """Import the tabs and their slow dependencies. Called on a worker thread."""
    for name in ("quadrats", "review", "results", "team"):
        import_module(f"{__package__}.{name}.tab")
    # Otherwise each full garbage collection traverses those libraries and blocks the GUI thread.
    gc.freeze()


def open_packages_dialog(parent: QWidget) -> w.FormDialog:
    """List every Python package that is missing from this QGIS."""
    missing = packages.find_missing()
    build = packages.detect_build()
    if not missing:
        summary = tr("This QGIS has every package that EarthPV can use.")
    elif missing[0].feature is packages.Feature.CORE:
        summary = tr("EarthPV cannot open a study until the first group is installed.")
    else:
        summary = tr("Mapping, reviewing and the estimate from footprints work as it is.")
    items = [w.make_label(summary)]
    for feature, members in groupby(missing, lambda package: package.feature):
        group = list(members)
        lines = [tr("Missing: {0}.").format(", ".join(package.name for package in group))]
        steps = w.make_label("\n".join(lines + packages.list_install_steps(group, build)))
        steps.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        items += [w.make_label(packages.describe_feature(feature), bold=True), steps]
    form = w.FormDialog(parent, tr("Packages for EarthPV"), tr("Close"), None, *items)
    form.setMinimumWidth(620)
    return form.open_modal()


class Dock(QgsDockWidget):
    quadrats: QuadratsTab
    results: ResultsTab
    review: ReviewTab
    team: TeamTab
    """The tabs of the open study."""

    def __init__(self, iface: QgisInterface) -> None:
        super().__init__(tr("EarthPV"))
        self.setObjectName("EarthPVDock")
        self.iface = iface
        self.jobs = JobRunner()
        self.workspace: Workspace | None = None
        self.tabs = QTabWidget()
        self._title = w.make_label(bold=True)
        self._status = w.make_label()
        self._progress_bar = QProgressBar(maximumHeight=14, textVisible=False)
        self._reopen_button = w.make_button(tr("Reopen the last study"), self._reopen_study)
        new_title = tr("Choose or make a folder for the new study")
        open_actions = (
            (tr("New study…"), partial(self._prompt_study, new_title, create=True)),
            (tr("Open a study…"), partial(self._prompt_study, tr("Choose the study's folder"))),
            (tr("Open a share from my team…"), self._prompt_open_package),
            (tr("Open the demo"), self.open_demo),
        )
        self._welcome_page = w.make_panel(
            w.make_label(tr("Rooftop solar capacity from Sentinel-2"), bold=True),
            w.make_label(
                tr(
                    "Measure the panels on random roofs, and get a capacity with an interval the "
                    "same day. Map a few small quadrats too, and EarthPV scores every roof, draws "
                    "the map, and needs a third of the roofs.\n\nA study is one "
                    "folder that holds all of this. The demo is a simulated one that works offline."
                )
            ),
            *(w.make_button(*action) for action in open_actions[::-1]),
            self._reopen_button,
            None,
        )
        author = QgsSettings().value(_AUTHOR_KEY, "", str)
        self.author_edit = w.make_line_edit(author, tr("Your name"))
        self.author_edit.textChanged.connect(lambda name: QgsSettings().setValue(_AUTHOR_KEY, name))
        self.author_edit.setToolTip(tr("Your changes and verdicts are stored under this name."))
        self.author_edit.setMaximumWidth(110)
        actions = (tr("Refresh"), self._refresh_study), (tr("Show its layers"), self._show_layers)
        menu = w.make_menu_button(tr("Study"), [*open_actions, *actions])
        self._cross_check_menu = menu.menu().addMenu(tr("Second opinion"))
        header = w.hbox(self._title, self.author_edit, menu, stretch_first=True)
        self._study_page = w.make_panel(header, self.tabs)
        cancel_button = w.make_button(tr("Cancel"), self._cancel_job)
        self._footer = w.make_panel(self._status, w.hbox(self._progress_bar, cancel_button))
        page = QScrollArea(widgetResizable=True)
        page.setFrameShape(QScrollArea.Shape.NoFrame)
        page.setWidget(w.make_panel(self._welcome_page, self._study_page))
        self.setWidget(w.make_panel(page, self._footer, margin=4))
        self.setMinimumWidth(380)
        self._timer = QTimer(self, timeout=self._show_progress)
        self._timer.start(150)
        self.jobs.failed.connect(self._show_failure)
        self.jobs.warning_raised.connect(self._show_warning)
        self.jobs.message_logged.connect(self._log_message)
        QgsProject.instance().cleared.connect(self.close_study)
        self.close_study()

    def open_study(self, directory: Path | str, create: bool = False) -> None:
        def load(progress: Progress) -> Study:
            from ..study.study import SETTINGS_FILE, Study

            is_new = create and not (Path(directory) / SETTINGS_FILE).exists()
            return Study.create(directory) if is_new else Study.open(directory)

        self._load_study(tr("Opening the study"), load)

    def open_work_package(self, path: Path, directory: Path) -> None:
        def load(progress: Progress) -> Study:
            from ..study.work_packages import open_work_package

            return open_work_package(path, directory, progress)

        self._load_study(tr("Opening the share"), load, directory, *directory.glob("*.gpkg"))

    def open_demo(self, directory: Path | None = None) -> None:
        target = directory or Path(QgsApplication.qgisSettingsDirPath()) / "earthpv-demo"

        def load(progress: Progress) -> Study:
            from ..study.study import Study
            from ..workflows.demo import create_demo
            from ..workflows.study.run import run_study

            create_demo(target, progress=progress.subrange(0, 0.55))
            run_study(target, progress=progress.subrange(0.55, 1))
            return Study.open(target)

        self._load_study(tr("Simulating, training, scoring and estimating the demo"), load, target)

    def close_study(self) -> None:
        self._study_page.hide()
        if self.workspace is not None:
            self.workspace.close()
            self.workspace = None
        self.jobs.cancel_all()
        while self.tabs.count():
            tab = self.tabs.widget(0)
            self.tabs.removeTab(0)
            for timer in tab.findChildren(QTimer):
                timer.stop()  # otherwise it may fire once more for the closed study
            tab.deleteLater()
        self._welcome_page.show()
        self._reopen_button.setVisible(bool(QgsSettings().value(LAST_STUDY_SETTING)))
        self._show_progress()

    def shut_down(self) -> None:
        QgsProject.instance().cleared.disconnect(self.close_study)
        self._timer.stop()
        self.close_study()
        self.jobs.shut_down()

    def _reopen_study(self) -> None:
        self.open_study(QgsSettings().value(LAST_STUDY_SETTING))

    def _prompt_study(self, title: str, create: bool = False) -> None:
        if directory := QFileDialog.getExistingDirectory(self, title):
            self.open_study(directory, create)

    def _prompt_open_package(self) -> None:
        """Import an update of the open work package, or open a first one in a new directory."""
        path = QFileDialog.getOpenFileName(self, tr("Choose the file that you got"), "", "*.zip")[0]

        def proceed(is_update: bool) -> None:
            if is_update:
                self.team.import_wizard.preview_import([path])
                return
            title = tr("Choose where to keep your work")
            if parent := QFileDialog.getExistingDirectory(self, title, str(Path(path).parent)):
                name = "" if Path(parent, "study.json").exists() else Path(path).stem
                self.open_work_package(Path(path), Path(parent, name))

        if path and self.workspace:
            from ..study.work_packages import is_package_update

            study = self.workspace.study
            self.jobs.submit_edit(lambda: is_package_update(study, Path(path)), proceed)
        elif path:
            proceed(False)

    def _refresh_study(self) -> None:
        if self.workspace:
            self.workspace.refresh()
            self.workspace.results_changed.emit()

    def _load_study(self, title: str, load: Callable[[Progress], Study], *outputs: Path) -> None:
        def prepare(progress: Progress) -> Study:
            study = load(progress)
            _import_tabs()
            return study

        self.close_study()
        self.jobs.start_task(title, prepare, self._show_study, outputs=outputs)

    def _show_study(self, study: Study) -> None:
        from .quadrats.tab import QuadratsTab
        from .results.live_monitor import LiveMonitor
        from .results.tab import ResultsTab
        from .review.tab import ReviewTab
        from .team.tab import TeamTab
        from .workspace import Workspace

        if not self.author_edit.text().strip():
            self.author_edit.setText(study.package_owner or "")
        self.workspace = workspace = Workspace(self.iface, self.jobs, study, self.author_edit)
        monitor = LiveMonitor(workspace)

        def add_tab(name: str, title: str, create_tab: Callable[[], QWidget]) -> None:
            setattr(self, name, create_tab())
            self.tabs.addTab(getattr(self, name), title)

        tabs = (
            ("quadrats", tr("Quadrats"), partial(QuadratsTab, workspace)),
            ("results", tr("Results"), partial(ResultsTab, workspace, monitor)),
            ("review", tr("Review"), partial(ReviewTab, workspace)),
            ("team", tr("Team"), partial(TeamTab, workspace, monitor)),
        )
        # The layers come first, while no worker competes for the GIL.
        workspace.layers.show_study(zoom=True)
        steps = (partial(add_tab, *tab) for tab in tabs)
        self.jobs.enqueue_steps(*steps, partial(self._show_tabs, workspace), workspace.start)

    def _show_tabs(self, workspace: Workspace) -> None:
        study = workspace.study
        if (study.folder / "capacity" / "summary.json").exists():
            self.tabs.setCurrentWidget(self.results)
        if study.package_owner is not None:  # a work package has no estimate
            self.tabs.setTabVisible(self.tabs.indexOf(self.results), False)
            self.tabs.setCurrentWidget(self.team)
        w.fill_menu(self._cross_check_menu, self.results.cross_checks.list_entries())
        self._cross_check_menu.menuAction().setVisible(study.package_owner is None)
        workspace.team_tab_requested.connect(lambda: self.tabs.setCurrentWidget(self.team))
        workspace.quadrat_requested.connect(lambda _: self.tabs.setCurrentWidget(self.quadrats))
        for signal in (
            workspace.review_tab_requested,
            workspace.blocks_requested,
            workspace.queue_requested,
        ):
            signal.connect(lambda *_: self.tabs.setCurrentWidget(self.review))
        workspace.run_requested.connect(lambda: self.tabs.setCurrentWidget(self.results))
        workspace.run_requested.connect(self.results.run_study)
        self._title.setText(study.read_settings().name)
        QgsSettings().setValue(LAST_STUDY_SETTING, str(study.folder))
        self._welcome_page.hide()
        self._study_page.show()

    def _show_layers(self) -> None:
        if self.workspace:
            self.workspace.layers.show_study(zoom=True)
            self.workspace.refresh()

    def _show_progress(self) -> None:
        job = self.jobs.oldest_task
        self._footer.setVisible(job is not None)
        self._welcome_page.setEnabled(job is None and self.workspace is None)
        if job:
            self._status.setText(job.detail or w.format_progress(job.title, job.seconds_left))
            self._progress_bar.setRange(0, 100 if job.fraction else 0)
            self._progress_bar.setValue(int(100 * job.fraction))

    def _cancel_job(self) -> None:
        if job := self.jobs.oldest_task:
            job.cancel()

    def _show_failure(self, error: Exception) -> None:
        fallback = tr("Something unexpected failed ({0!r}). The EarthPV log has the details.")
        self._show_warning(describe_error(error) or fallback.format(error))
        if isinstance(error, ModuleNotFoundError):
            open_packages_dialog(self)

    def _show_warning(self, message: str) -> None:
        level = Qgis.MessageLevel.Warning
        self.iface.messageBar().pushMessage("EarthPV", escape(message), level, 0)

    def _log_message(self, message: str, is_warning: bool) -> None:
        level = Qgis.MessageLevel.Warning if is_warning else Qgis.MessageLevel.Info
        QgsMessageLog.logMessage(message, "EarthPV", level, False)
