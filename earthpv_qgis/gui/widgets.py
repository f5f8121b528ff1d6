"""Widget factories, so that each window's code reads as its layout. Text is never markup."""

import os
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from pathlib import Path
from typing import TypeAlias, TypeVar

from qgis.gui import QgsCollapsibleGroupBoxBasic, QgsFileWidget
from qgis.PyQt.QtCore import Qt, QUrl
from qgis.PyQt.QtGui import QDesktopServices
from qgis.PyQt.QtWidgets import (
    QBoxLayout,
    QComboBox,
    QDialog,
    QDialogButtonBox,
    QDoubleSpinBox,
    QFormLayout,
    QHBoxLayout,
    QHeaderView,
    QLabel,
    QLayout,
    QLineEdit,
    QMenu,
    QMessageBox,
    QPushButton,
    QTreeWidget,
    QVBoxLayout,
    QWidget,
)

from ..core.errors import EarthPVError
from ..provider.i18n import tr

Slot: TypeAlias = Callable[[], object]
Item: TypeAlias = "QWidget | QLayout | None"
"""A part of a row or column, where None is a stretch."""
Option = TypeVar("Option", bound=Enum)


def make_label(text: str = "", bold: bool = False, wrap: bool = True) -> QLabel:
    widget = QLabel(text, textFormat=Qt.TextFormat.PlainText, wordWrap=wrap)
    font = widget.font()
    font.setBold(bold)
    widget.setFont(font)
    return widget


def make_button(text: str, slot: Slot, tooltip: str = "", checkable: bool = False) -> QPushButton:
    widget = QPushButton(text, toolTip=tooltip, checkable=checkable, autoDefault=False)
    widget.clicked.connect(lambda _checked: slot())
    return widget


def make_menu_button(
    text: str, entries: Iterable[tuple[str, Slot]], tooltip: str = ""
) -> QPushButton:
    widget = make_button(text, lambda: None, tooltip)
    widget.setMenu(fill_menu(QMenu(widget), entries))
    return widget


def fill_menu(menu: QMenu, entries: Iterable[tuple[str, Slot]]) -> QMenu:
    menu.clear()
    for name, slot in entries:
        menu.addAction(name).triggered.connect(lambda _checked, slot=slot: slot())
    return menu


def make_combo(entries: Mapping[str, object], selected: object = None) -> QComboBox:
    """Return a combo box of `entries`, which maps each text to its `currentData`."""
    widget = QComboBox()
    widget.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
    for text, value in entries.items():
        widget.addItem(text, value)
    widget.setCurrentIndex(max(widget.findData(selected), 0))
    return widget


def make_enum_combo(labels: Mapping[Option, str], selected: str | None = None) -> QComboBox:
    """Return a combo box of enum `labels`. `currentData` gives the value that a study stores."""
    return make_combo({text: option.value for option, text in labels.items()}, selected)


def set_combo_items(widget: QComboBox, texts: dict[str, str]) -> None:
    """Replace the items by `texts` without signals, keeping the selection if possible."""
    selected = widget.currentData()
    widget.blockSignals(True)
    widget.clear()
    for value, text in texts.items():
        widget.addItem(text, value)
    widget.setCurrentIndex(max(widget.findData(selected), 0))
    widget.blockSignals(False)


def make_spin_box(
    value: float, low: float, high: float, decimals: int = 0, suffix: str = "", step: float = 1
) -> QDoubleSpinBox:
    widget = QDoubleSpinBox(decimals=decimals, singleStep=step, suffix=suffix)
    widget.setRange(low, high)
    widget.setValue(value)
    return widget


def make_line_edit(text: str = "", hint: str = "") -> QLineEdit:
    return QLineEdit(text, placeholderText=hint)


class _PathPicker(QgsFileWidget):
    def filePath(self) -> str:
        """Return the path with a leading ~ expanded."""
        return os.path.expanduser(super().filePath())


def make_directory_picker(path: str | None, hint: str = "") -> QgsFileWidget:
    return make_file_picker(path, hint, QgsFileWidget.StorageMode.GetDirectory)


def make_file_picker(
    path: str | None, hint: str, mode: QgsFileWidget.StorageMode = QgsFileWidget.StorageMode.GetFile
) -> QgsFileWidget:
    widget = _PathPicker()
    widget.setStorageMode(mode)
    widget.setFilePath(path or "")
    widget.lineEdit().setPlaceholderText(hint)
    return widget


def _fill_layout(layout: QBoxLayout, items: Iterable[Item]) -> QBoxLayout:
    layout.setSpacing(5)
    for item in items:
        if item is None:
            layout.addStretch()
        elif isinstance(item, QLayout):
            layout.addLayout(item)
        else:
            layout.addWidget(item)
    return layout


def hbox(*items: Item, stretch_first: bool = False) -> QBoxLayout:
    layout = _fill_layout(QHBoxLayout(), items)
    if stretch_first:
        layout.setStretch(0, 1)
    return layout


def vbox(*items: Item, margin: int | None = None) -> QBoxLayout:
    layout = _fill_layout(QVBoxLayout(), items)
    if margin is not None:
        layout.setContentsMargins(margin, margin, margin, margin)
    return layout


def make_panel(*items: Item, margin: int = 0) -> QWidget:
    widget = QWidget()
    widget.setLayout(vbox(*items, margin=margin))
    return widget


def make_form(*rows: tuple[str, "QWidget | QLayout"]) -> QFormLayout:
    layout = QFormLayout()
    layout.setSpacing(5)
    layout.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
    for text, field in rows:
        layout.addRow(text, field)
    return layout


def make_more_options(form: QFormLayout) -> QgsCollapsibleGroupBoxBasic:
    """Return `form` in a collapsed box, for the options that few people need."""
    box = QgsCollapsibleGroupBoxBasic(tr("More options"))
    box.setLayout(form)
    box.setCollapsed(True)
    return box


class FormDialog(QDialog):
    """A dialog that stays open and shows the error if `submit` raises EarthPVError."""

    def __init__(
        self, parent: QWidget, title: str, action: str, submit: Slot | None, *items: Item
    ) -> None:
        super().__init__(parent)
        self.setWindowTitle(title)
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self._submit = submit
        self.error_label = make_label(bold=True)
        standard = QDialogButtonBox.StandardButton
        buttons = QDialogButtonBox(standard.Ok | standard.Cancel if submit else standard.Ok)
        buttons.button(standard.Ok).setText(action)
        buttons.accepted.connect(self.accept)
        buttons.rejected.connect(self.reject)
        self.setLayout(vbox(*items, self.error_label, buttons))
        self.setMinimumWidth(480)

    def open_modal(self) -> "FormDialog":
        self.open()
        return self

    def accept(self) -> None:
        try:
            if self._submit:
                self._submit()
        except EarthPVError as error:
            self.error_label.setText(str(error))
        else:
            super().accept()


def confirm(parent: QWidget, text: str, action: str, on_accept: Slot) -> QMessageBox:
    """Ask for confirmation, then call `on_accept`. Cancel is the default button."""
    box = QMessageBox(
        QMessageBox.Icon.Question, "EarthPV", text, QMessageBox.StandardButton.Cancel, parent
    )
    box.setTextFormat(Qt.TextFormat.PlainText)
    box.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    accept_button = box.addButton(action, QMessageBox.ButtonRole.AcceptRole)
    accept_button.clicked.connect(lambda _checked: on_accept())
    box.setDefaultButton(QMessageBox.StandardButton.Cancel)
    box.open()
    return box


def open_path(path: Path) -> None:
    QDesktopServices.openUrl(QUrl.fromLocalFile(str(path)))


def format_progress(title: str, seconds_left: float | None) -> str:
    if seconds_left is None:
        return f"{title}…"
    if seconds_left < 90:
        return tr("{0}: about {1:.0f} s left").format(title, seconds_left)
    return tr("{0}: about {1:.0f} min left").format(title, seconds_left / 60)


def make_table(headers: list[str], stretch_column: int = 0) -> QTreeWidget:
    widget = QTreeWidget(rootIsDecorated=False, uniformRowHeights=True)
    widget.setHeaderLabels(headers)
    widget.header().setStretchLastSection(False)
    widget.header().setSectionResizeMode(QHeaderView.ResizeMode.ResizeToContents)
    widget.header().setSectionResizeMode(stretch_column, QHeaderView.ResizeMode.Stretch)
    widget.header().setResizeContentsPrecision(50)
    return widget
