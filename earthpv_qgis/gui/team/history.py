"""The history dialog, which restores earlier states and undoes imports."""

from datetime import datetime
from functools import partial

from qgis.PyQt import sip
from qgis.PyQt.QtWidgets import QTabWidget, QTreeWidget, QTreeWidgetItem, QWidget

from ...events.store import ImportRecord
from ...labels.declarations import StudyQuadrat
from ...provider.i18n import tr
from ...study import history
from ...study.history import HistoryEntry
from .. import widgets as w
from ..workspace import Workspace

_MAX_ROWS = 1000
"""More rows would block the GUI thread. A quadrat's own history lists its older entries."""


class HistoryDialog(w.FormDialog):
    """Lists the history of one quadrat, or of the whole study with its imports."""

    def __init__(
        self, parent: QWidget, workspace: Workspace, quadrat: StudyQuadrat | None = None
    ) -> None:
        self._workspace = workspace
        self._quadrat_uid = quadrat.uid if quadrat else None
        self._entries: list[HistoryEntry] = []
        self._imports: list[ImportRecord] = []
        self.steps = w.make_table([tr("When"), tr("Who"), tr("Quadrat"), tr("What")], 3)
        self.imports = w.make_table([tr("When"), tr("Whose"), tr("File"), tr("State")], 2)
        self.steps.setColumnHidden(2, quadrat is not None)
        before, after = (partial(self._restore_state, before) for before in (True, False))
        self.before_button = w.make_button(tr("Restore to before this"), before)
        self.after_button = w.make_button(tr("Restore to after this"), after)
        self.undo_button = w.make_button(tr("Undo this import"), self._toggle_import)
        restore_hint = tr(
            "Restoring brings back that step's quadrat: its boundary, labels and declaration. "
            "It is one more step, so it can be taken back too."
        )
        undo_hint = w.make_label(tr("An undone import is set aside whole, and can be let back in."))
        self.pages = QTabWidget()
        if quadrat is None:
            imports = w.make_panel(self.imports, undo_hint, self.undo_button, margin=6)
            self.pages.addTab(imports, tr("Imports"))
        buttons = w.hbox(self.before_button, self.after_button)
        steps = w.make_panel(self.steps, w.make_label(restore_hint), buttons, margin=6)
        self.pages.addTab(steps, quadrat.name.replace("&", "&&") if quadrat else tr("Steps"))
        super().__init__(parent, tr("History"), tr("Close"), None, self.pages)
        self.resize(720, 440)
        for table in (self.steps, self.imports):
            table.currentItemChanged.connect(lambda *_: self._update_buttons())
        self._load_history()

    def _load_history(self, _result: None = None) -> None:
        study, uid = self._workspace.study, self._quadrat_uid
        self._workspace.jobs.submit_edit(
            lambda: (history.read_history(study, uid), history.list_imports(study)), self._show_rows
        )

    def _show_rows(self, result: tuple[list[HistoryEntry], list[ImportRecord]]) -> None:
        if sip.isdeleted(self):
            return
        self._entries, self._imports = result[0][::-1][:_MAX_ROWS], result[1][::-1]
        steps, imports = map(_format_entry, self._entries), map(_format_import, self._imports)
        for table, rows in ((self.steps, steps), (self.imports, imports)):
            table.clear()
            table.addTopLevelItems([QTreeWidgetItem(row) for row in rows])
        self._update_buttons()

    def _update_buttons(self) -> None:
        for button in (self.before_button, self.after_button):
            button.setEnabled(_get_current_row(self.steps) >= 0)
        row = _get_current_row(self.imports)
        is_undone = row >= 0 and self._imports[row].is_undone
        self.undo_button.setEnabled(row >= 0)
        self.undo_button.setText(tr("Let it back in") if is_undone else tr("Undo this import"))

    def _restore_state(self, before: bool) -> None:
        entry = self._entries[_get_current_row(self.steps)]
        restore = partial(history.restore_state, self._workspace.study, entry, before)
        self._workspace.apply_edit(restore, self._load_history)

    def _toggle_import(self) -> None:
        study, record = self._workspace.study, self._imports[_get_current_row(self.imports)]
        toggle = partial(history.set_import_undone, study, record.id, not record.is_undone)
        self._workspace.apply_edit(toggle, self._load_history)


def _format_entry(entry: HistoryEntry) -> list[str]:
    event = entry.event
    description = f"{event.action}: {entry.detail}".strip(": ")
    return [_format_local_time(event.timestamp), event.author, entry.quadrat_name, description]


def _format_import(record: ImportRecord) -> list[str]:
    state = tr("undone") if record.is_undone else ""
    return [_format_local_time(record.timestamp), record.sender, record.source, state]


def _get_current_row(table: QTreeWidget) -> int:
    return table.indexOfTopLevelItem(table.currentItem())


def _format_local_time(timestamp: str) -> str:
    return datetime.fromisoformat(timestamp).astimezone().strftime("%Y-%m-%d %H:%M")
