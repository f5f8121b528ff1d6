"""The Team tab: assignments, reviewer quality, and the export and import of work packages."""

from pathlib import Path

from qgis.PyQt.QtCore import Qt
from qgis.PyQt.QtGui import QHideEvent, QShowEvent
from qgis.PyQt.QtWidgets import QAbstractItemView, QFileDialog, QTreeWidgetItem, QWidget

from ...provider.i18n import tr
from ...study import team
from ...study.conflicted_copies import find_unmerged_copies
from ...study.conflicts import Conflict, find_conflicts
from ...study.team import Task, TaskType, TeamStatus
from ...study.work_packages import export_work
from ...survey.rating_queue import QueueType
from ...survey.reviewer_quality import ReviewerQuality
from .. import widgets as w
from ..results.live_monitor import LiveMonitor
from ..results.live_panel import LivePanel
from ..review.pull_box import PullBox
from ..workspace import Workspace
from .allocation_dialog import AllocationDialog
from .conflicts import ConflictsPanel
from .history import HistoryDialog
from .import_wizard import ImportWizard, create_person_box

_DATA = Qt.ItemDataRole.UserRole


class TeamTab(QWidget):
    def __init__(self, workspace: Workspace, monitor: LiveMonitor) -> None:
        super().__init__()
        self.workspace = workspace
        self.import_wizard = wizard = ImportWizard(self, workspace)
        self.status = TeamStatus([], [], {}, set())
        self._copies: list[Path] = []
        self._is_work_package = workspace.study.package_owner is not None
        self.conflicts = ConflictsPanel(workspace)
        self.tasks = w.make_table([tr("Who has what"), tr("State")])
        self.tasks.setRootIsDecorated(True)
        self.tasks.setIndentation(12)
        self.tasks.setUniformRowHeights(False)
        self.tasks.setMinimumHeight(110)
        self.tasks.setSelectionMode(QAbstractItemView.SelectionMode.ExtendedSelection)
        columns = tr("Rated"), tr("Yes"), tr("Agrees"), tr("Checks"), tr("Traces")
        self.quality = w.make_table([tr("Reviewer"), *columns])
        self.quality.setFixedHeight(104)
        self.quality.setToolTip(
            tr(
                "Yes: their share of yeses at first looks. Agrees: with other people on the same "
                "roofs. Checks: roofs in quadrats, whose answer is known, that they got right. "
                "Traces: how much larger their areas are than the auditor's or the quadrats'."
            )
        )
        self.assign_button = w.make_button(tr("Give the selected to…"), self.open_assign_dialog)
        self.exclude_button = w.make_button(tr("Exclude"), self._toggle_reviewer)
        self.copies_button = w.make_button("", lambda: wizard.preview_import(self._copies))
        self.hint = w.make_label()
        self.allocate_button = w.make_button(tr("Share out…"), self.open_allocation_dialog)
        sources = [
            (tr("Files that came back…"), wizard.choose_files),
            (tr("A study or folder…"), wizard.choose_directory),
        ]
        export_tip = tr("Save all work in this copy as one file.")
        actions = w.hbox(
            self.allocate_button,
            w.make_menu_button(tr("Import"), sources),
            w.make_button(tr("Send back…"), self._prompt_export, export_tip),
            w.make_button(tr("History"), lambda: HistoryDialog(self, workspace).open()),
        )
        self._reviewers = w.make_panel(self.quality, self.exclude_button)
        tasks = self.tasks, self.hint, self.assign_button
        self.pull_box = PullBox(workspace)
        notices = self.copies_button, self.pull_box, self.conflicts
        self.live = LivePanel(self, monitor)
        self.setLayout(w.vbox(self.live, actions, *notices, *tasks, self._reviewers))
        for widget in (self.allocate_button, self.assign_button):
            widget.setVisible(not self._is_work_package)
        for widget in (self.copies_button, self._reviewers):
            widget.hide()
        workspace.quadrats_changed.connect(self._load_status)
        self.tasks.itemSelectionChanged.connect(self._update_buttons)
        self.tasks.itemDoubleClicked.connect(lambda item, _: self._open_task(item))
        self.quality.currentItemChanged.connect(lambda *_: self._update_buttons())

    def showEvent(self, event: QShowEvent) -> None:
        self._load_status()

    def hideEvent(self, event: QHideEvent) -> None:
        if self.conflicts.list.count() and not event.spontaneous():
            self.conflicts.clear()

    def open_allocation_dialog(self) -> w.FormDialog:
        return AllocationDialog(self, self.workspace, self.status).open_modal()

    def open_assign_dialog(self) -> w.FormDialog:
        tasks = self._get_selected_tasks()
        person = create_person_box([member.name for member in self.status.members])

        def submit() -> None:
            study, name = self.workspace.study, person.currentText()
            self.workspace.apply_edit(lambda: team.assign_tasks(study, tasks, name))

        hint = tr("Leave it empty to take the work back. Share out then writes the new files.")
        items = w.make_form((tr("To"), person)), w.make_label(hint)
        title = tr("Give the selected work")
        return w.FormDialog(self, title, tr("Give"), submit, *items).open_modal()

    def export_work(self, directory: Path) -> None:
        workspace, study = self.workspace, self.workspace.study

        def show_result(path: Path) -> None:
            text = tr("Saved {0}. Send that file.").format(path.name)
            workspace.show_message(text, (tr("Show it"), lambda: w.open_path(directory)))

        workspace.jobs.submit_edit(lambda: export_work(study, directory), show_result)

    def _prompt_export(self) -> None:
        start = str(self.workspace.study.folder.parent)
        if directory := QFileDialog.getExistingDirectory(self, tr("Where to save the file"), start):
            self.export_work(Path(directory))

    def _load_status(self) -> None:
        jobs, study, quadrats = self.workspace.jobs, self.workspace.study, self.workspace.quadrats

        def read_status() -> tuple[TeamStatus, list[Conflict]]:
            return team.read_team_status(study, quadrats), find_conflicts(study)

        jobs.submit_lookup("copies", lambda: find_unmerged_copies(study.folder), self._show_copies)
        if self.isVisible():
            jobs.submit_lookup("team", read_status, self._show_status)

    def _show_copies(self, copies: list[Path]) -> None:
        if set(copies) - set(self._copies):
            text = tr("The synced folder has a conflicted copy with work that this study lacks.")
            action = tr("Import it"), lambda: self.import_wizard.preview_import(copies)
            self.workspace.show_message(text, action, warning=True)
        self._copies = copies
        self.copies_button.setText(tr("Import the conflicted copies ({0})…").format(len(copies)))
        self.copies_button.setVisible(bool(copies))

    def _show_status(self, result: tuple[TeamStatus, list[Conflict]]) -> None:
        status, conflicts = result
        if self.isVisible():
            self.conflicts.show_conflicts(conflicts)
        if status != self.status:
            self.status = status
            self._show_tasks()
            self._show_quality()
        if self._is_work_package:
            hint = tr("Double-click a task to work on it. Send back whenever you like.")
        elif status.tasks:
            hint = tr("Double-click a task to go to it.")
        else:
            hint = tr("Draw quadrats or a review first. Share out then gives each person a file.")
        self.hint.setText(hint)
        self._update_buttons()

    def _show_tasks(self) -> None:
        rows = map(self.tasks.topLevelItem, range(self.tasks.topLevelItemCount()))
        expanded = {item.text(0) for item in rows if item.isExpanded()}
        indices = {id(task): index for index, task in enumerate(self.status.tasks)}
        self.tasks.clear()
        for person in [*(member.name for member in self.status.members), ""]:
            if tasks := self.status.get_tasks(person):
                group = QTreeWidgetItem([person or tr("Nobody yet"), _format_summary(tasks)])
                for task in tasks:
                    item = QTreeWidgetItem(group, [_format_title(task), tr(task.state)])
                    item.setData(0, _DATA, indices[id(task)])
                self.tasks.addTopLevelItem(group)
                group.setExpanded(self._is_work_package or group.text(0) in expanded)

    def _show_quality(self) -> None:
        self.quality.clear()
        for person, quality in self.status.quality.items():
            item = QTreeWidgetItem(_format_quality(quality, person in self.status.excluded))
            item.setData(0, _DATA, quality.reviewer)
            if ratio := quality.tracing_ratio:
                text = tr("90% interval {0:+.0%} to {1:+.0%}, from {2:,} roofs and blocks")
                limits = ratio["low"] - 1, ratio["high"] - 1
                item.setToolTip(item.columnCount() - 1, text.format(*limits, quality.traced_count))
            self.quality.addTopLevelItem(item)
        self._reviewers.setVisible(bool(self.status.quality) and not self._is_work_package)

    def _get_selected_tasks(self) -> list[Task]:
        """Return the selected unfinished tasks. A member's row selects all of their tasks."""
        items = self.tasks.selectedItems()
        items += [item.child(n) for item in items for n in range(item.childCount())]
        indices = {item.data(0, _DATA) for item in items} - {None}
        tasks = [self.status.tasks[index] for index in sorted(indices)]
        return [task for task in tasks if not task.is_done]

    def _get_selected_reviewer(self) -> str | None:
        item = self.quality.currentItem()
        return item.data(0, _DATA) if item else None

    def _update_buttons(self) -> None:
        reviewer = self._get_selected_reviewer()
        is_excluded = self.status.is_excluded(reviewer or "")
        self.assign_button.setEnabled(bool(self._get_selected_tasks()))
        self.exclude_button.setEnabled(reviewer is not None)
        text = tr("Let this reviewer back in") if is_excluded else tr("Exclude this reviewer")
        self.exclude_button.setText(text)

    def _toggle_reviewer(self) -> None:
        study = self.workspace.study
        reviewer = self._get_selected_reviewer() or ""
        is_excluded = not self.status.is_excluded(reviewer)
        self.workspace.apply_edit(lambda: team.set_reviewer_excluded(study, reviewer, is_excluded))

    def _open_task(self, item: QTreeWidgetItem) -> None:
        if (index := item.data(0, _DATA)) is None:
            return
        task = self.status.tasks[index]
        if task.review_directory:
            queue_type = QueueType.AUDIT if task.task_type is TaskType.AUDIT else QueueType.OPEN
            self.workspace.queue_requested.emit(queue_type, task.review_directory)
        else:
            self.workspace.quadrat_requested.emit(task.name)


def _format_title(task: Task) -> str:
    templates = {
        TaskType.MAP: tr("Map {0}"),
        TaskType.SECOND_PASS: tr("Second pass: {0}"),
        TaskType.BATCH: tr("Batch {0}"),
        TaskType.REPEAT_RATINGS: tr("Second looks: {0}"),
        TaskType.AUDIT: tr("Audit: {0}"),
    }
    return templates[task.task_type].format(task.name)


def _format_summary(tasks: list[Task]) -> str:
    templates = {
        tr("{0} of {1} declared"): [TaskType.MAP],
        tr("{0} of {1} swept again"): [TaskType.SECOND_PASS],
        tr("{0:,} of {1:,} rated"): [TaskType.BATCH, TaskType.REPEAT_RATINGS],
        tr("{0} of {1} audited"): [TaskType.AUDIT],
    }
    parts = []
    for template, task_types in templates.items():
        if matching := [task for task in tasks if task.task_type in task_types]:
            done = sum(task.done_count for task in matching)
            total = sum(task.total_count for task in matching)
            parts.append(template.format(done, total))
    return "\n".join(parts)


def _format_quality(quality: ReviewerQuality, is_excluded: bool) -> list[str]:
    checks = ""
    if quality.control_count:
        checks = tr("{0} of {1}").format(quality.correct_count, quality.control_count)
    if quality.has_failed:
        checks += tr(", failed")
    return [
        quality.reviewer + (tr(" (excluded)") if is_excluded else ""),
        f"{quality.roof_count:,}",
        "" if quality.positive_rate is None else f"{quality.positive_rate:.0%}",
        f"{quality.agreement_count / quality.pair_count:.0%}" if quality.pair_count else "",
        checks,
        f"{quality.tracing_ratio['estimate'] - 1:+.0%}" if quality.tracing_ratio else "",
    ]
