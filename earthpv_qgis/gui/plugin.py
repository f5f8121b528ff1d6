"""The plugin's entry point. It defers slow imports, so that it does not delay QGIS's start."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from qgis.core import QgsApplication, QgsSettings
from qgis.PyQt.QtCore import QCoreApplication, Qt, QTranslator
from qgis.PyQt.QtGui import QAction

from ..provider.algorithm import load_icon
from ..provider.i18n import tr
from ..provider.network_cache import install_cache_filter, remove_cache_filter
from ..provider.provider import Provider
from ..provider.simulated_raster import register_simulated_raster
from ..storage.resources import get_resource_path

if TYPE_CHECKING:
    from qgis.gui import QgisInterface

    from .dock import Dock
    from .widgets import FormDialog

MENU = "&EarthPV"
_WELCOMED_KEY = "earthpv/welcomed"


class Plugin:
    def __init__(self, iface: QgisInterface) -> None:
        self.iface = iface
        self.provider: Provider | None = None
        self.dock: Dock | None = None
        self._actions: list[QAction] = []
        self._translator = QTranslator()
        translations = str(get_resource_path("resources", "i18n"))
        if self._translator.load(f"earthpv_{QgsApplication.locale()}", translations):
            QCoreApplication.installTranslator(self._translator)

    def initProcessing(self) -> None:
        if self.provider is None:
            self.provider = Provider()
            QgsApplication.processingRegistry().addProvider(self.provider)

    def initGui(self) -> None:
        self.initProcessing()
        install_cache_filter()  # a saved project shows its imagery before any study is open
        register_simulated_raster()
        entries = (
            (tr("EarthPV"), self.show_dock),
            (tr("Add the chain to the Toolbox's models"), self.add_model),
            (tr("Missing packages…"), self.show_packages),
        )
        for text, slot in entries:
            action = QAction(load_icon(), text, self.iface.mainWindow())
            action.triggered.connect(lambda _checked, slot=slot: slot())
            self.iface.addPluginToMenu(MENU, action)
            self._actions.append(action)
        self.iface.addToolBarIcon(self._actions[0])
        if not QgsSettings().value(_WELCOMED_KEY, False, bool):  # a new button is easy to miss
            QgsSettings().setValue(_WELCOMED_KEY, True)
            self.show_dock()

    def show_dock(self) -> Dock:
        from .dock import Dock

        if self.dock is None:
            self.dock = Dock(self.iface)
            self.iface.addDockWidget(Qt.DockWidgetArea.RightDockWidgetArea, self.dock)
        self.dock.setUserVisible(True)
        return self.dock

    def show_packages(self) -> FormDialog:
        from .dock import open_packages_dialog

        return open_packages_dialog(self.iface.mainWindow())

    def add_model(self) -> None:
        profile = Path(QgsApplication.qgisSettingsDirPath())
        target = profile / "processing" / "models" / "earthpv-chain.model3"
        if not target.exists():  # the user may have edited their copy
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(get_resource_path("resources", "models", target.name), target)
        if models := QgsApplication.processingRegistry().providerById("model"):
            models.refreshAlgorithms()
        message = tr("The chain is in the Toolbox, under Models.")
        self.iface.messageBar().pushSuccess("EarthPV", message)

    def unload(self) -> None:
        if self.dock is not None:
            self.dock.shut_down()
            self.iface.removeDockWidget(self.dock)
            self.dock.deleteLater()
            self.dock = None
        for action in self._actions:
            self.iface.removePluginMenu(MENU, action)
            self.iface.removeToolBarIcon(action)
            action.deleteLater()
        self._actions.clear()
        remove_cache_filter()
        if self.provider is not None:
            QgsApplication.processingRegistry().removeProvider(self.provider)
            self.provider = None
        QCoreApplication.removeTranslator(self._translator)
