"""A headless QGIS with the plugin's algorithms."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

from tools.package import build_package

_keep_alive = []


def start_qgis():
    """Start QGIS unless it runs, and return a function that runs a Processing algorithm."""
    os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
    from qgis.core import QgsApplication

    from earthpv_qgis import classFactory

    if QgsApplication.instance() is None:
        _keep_alive.append(QgsApplication([], False))
        QgsApplication.initQgis()
    sys.path.append(str(Path(QgsApplication.pkgDataPath()) / "python" / "plugins"))
    import processing
    from processing.core.Processing import Processing

    if not QgsApplication.processingRegistry().providerById("earthpv"):
        Processing.initialize()
        _keep_alive.append(plugin := classFactory(None))
        plugin.initProcessing()

    def run(name, feedback=None, **arguments):
        arguments = {key: str(v) if isinstance(v, Path) else v for key, v in arguments.items()}
        algorithm = name if ":" in name else f"earthpv:{name}"
        return processing.run(algorithm, arguments, feedback=feedback)

    return run


def run_with_log(name, **parameters):
    """Run an algorithm in this process, and return its log as `install_plugin`'s function does."""
    from qgis.core import QgsProcessingFeedback

    run = start_qgis()
    run(name, feedback := QgsProcessingFeedback(), **parameters)
    return feedback.textLog()


def install_plugin(home):
    """Install the zip in `home`; return a function that runs qgis_process and gives its log."""
    zipfile.ZipFile(build_package(home)).extractall(get_plugins_directory(home))
    environment = os.environ | {
        "QGIS_CUSTOM_CONFIG_PATH": str(home),
        "QT_QPA_PLATFORM": "offscreen",
    }

    def call(*arguments):
        command = ["qgis_process", *arguments]
        options = {"stderr": subprocess.STDOUT, "text": True}
        return subprocess.check_output(command, env=environment, cwd=home, **options)

    def run(name, **parameters):
        values = (f"{k}={v[0] if isinstance(v, list) else v}" for k, v in parameters.items())
        return call("run", f"earthpv:{name}", "--", *values)

    call("plugins", "enable", "earthpv_qgis")
    return run


def get_plugins_directory(home):
    return home / "profiles" / "default" / "python" / "plugins"
