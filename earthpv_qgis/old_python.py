"""The stub plugin that loads on an unsupported Python. Uses only Python 3.9 syntax."""

import platform
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from qgis.gui import QgisInterface


class OldPythonNotice:
    def __init__(self, iface: "QgisInterface") -> None:
        self._iface = iface

    def initProcessing(self) -> None:
        from qgis.core import QgsMessageLog

        QgsMessageLog.logMessage(self._format_message(), "EarthPV")

    def initGui(self) -> None:
        self._iface.messageBar().pushCritical("EarthPV", self._format_message())

    def unload(self) -> None:
        """Do nothing, since the stub registers nothing."""

    def _format_message(self) -> str:
        return (
            f"EarthPV needs Python 3.10 or newer, and this QGIS has {platform.python_version()}. "
            "Install a newer QGIS from qgis.org; on macOS, QGIS 4."
        )
