"""Runs inside QGIS: helpers that drive the window, take screenshots and measure latency."""

import os
import shutil
import sys
import time
import traceback
from itertools import pairwise
from pathlib import Path

import qgis.utils
import shapely
from qgis.core import QgsApplication, QgsProject
from qgis.PyQt.QtCore import QEventLoop, QPoint, Qt, QTimer
from qgis.PyQt.QtTest import QTest
from qgis.PyQt.QtWidgets import QApplication, QDockWidget, QToolBar

IMAGES, iface = Path(os.environ["EARTHPV_IMAGES"]), qgis.utils.iface
window, canvas = iface.mainWindow(), iface.mapCanvas()


class Truth:
    """The true panels in the file `path`."""

    def __init__(self, path):
        import geopandas

        from earthpv_qgis.survey.panel_attribution import PanelLayer

        self.path = path
        self.table = geopandas.read_file(path).to_crs(4326)
        parts = self.table.geometry.explode()
        arrays = parts[parts.geom_type == "Polygon"].to_numpy()
        self._layer = PanelLayer(arrays, arrays[:0])

    def find_in_area(self, area):
        near = self._layer.arrays[shapely.intersects(self._layer.arrays, area)]
        return [array for array in near if array.intersection(area).area > array.area / 2]

    def find_for_unit(self, unit):
        """Return the arrays that a careful reviewer would trace for the roof or block `unit`."""
        from earthpv_qgis.core.enums import Label

        return list(self._layer.select(unit, Label.PARCEL).outlines)


def process_events(milliseconds):
    loop = QEventLoop()
    QTimer.singleShot(milliseconds, loop.quit)
    loop.exec()


def wait_until(predicate, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not predicate():
        if time.monotonic() > deadline:
            raise TimeoutError(f"`predicate` is still false after {timeout_s} s.")
        process_events(2)


def time_action(dock, title, action):
    """Call `action`, wait for its jobs, and print the longest stall of the GUI thread."""
    ticks = [time.perf_counter()]
    timer = QTimer(timeout=lambda: ticks.append(time.perf_counter()))
    timer.start(2)  # it also fires while `action` waits for the map
    action()
    wait_until(lambda: not dock.jobs.running, timeout_s=900)
    timer.stop()
    ticks.append(time.perf_counter())
    longest = max(later - earlier for earlier, later in pairwise(ticks))
    elapsed_ms = 1000 * (ticks[-1] - ticks[0])
    print(
        f"{title:<28}{elapsed_ms:7.0f} ms, window busy at most {1000 * longest:4.0f} ms", flush=True
    )


def take_screenshot(dock, name, widget=window):
    process_events(700)
    while dock.jobs.running or canvas.isDrawing():
        process_events(100)
    iface.messageBar().clearWidgets()
    process_events(300)
    widget.grab().save(str(IMAGES / f"{name}.png"))


def capture_dialog(dock, name):
    process_events(200)
    dialog = QApplication.activeModalWidget()
    take_screenshot(dock, name, dialog)
    dialog.close()


def to_screen_point(lonlat):
    point = canvas.mapSettings().layerToMapCoordinates(
        QgsProject.instance().mapLayersByName("Quadrats")[0], qgis.core.QgsPointXY(*lonlat)
    )
    pixel = canvas.getCoordinateTransform().transform(point)
    return QPoint(round(pixel.x()), round(pixel.y()))


def wait_until_rendered():
    from earthpv_qgis.gui.map_imagery import MapImagery

    imagery = window.findChild(MapImagery)
    wait_until(lambda: not imagery.is_loading())


def press_keys(keys):
    """Press each of `keys` once the map is rendered, since a loading map takes no verdict."""
    for key in keys:
        wait_until_rendered()
        QTest.keyClick(canvas, key)


def trace_array(array):
    wait_until_rendered()
    for corner in shapely.get_coordinates(array)[:3]:
        QTest.mouseClick(canvas.viewport(), Qt.MouseButton.LeftButton, pos=to_screen_point(corner))


def answer_page(view, labels=""):
    """Mark the cells `labels` of the gallery `view`, and press Space once it takes one."""
    QTest.keyClicks(canvas, labels)
    wait_until(lambda: view.is_ready)
    QTest.keyClick(canvas, " ")


def start_session(dock, reviewer, uses_gallery=False):
    """Start reviewing as `reviewer`, without the practice."""
    tab = dock.review
    tab.one_at_a_time.setChecked(not uses_gallery)
    tab.reviewer.setText(reviewer)
    QApplication.setActiveWindow(window)
    time_action(dock, "start reviewing", tab.toggle_session)
    if tab.practice.isVisible():
        tab.practice.skip.click()


def rate_unit(dock, arrays, key=""):
    """Add `arrays`, and press `key`, or else Y or N, through every view and date of the unit."""
    panel, session = dock.review.rating_panel, dock.review.session
    rating_key = session.rating_key
    wait_until_rendered()
    for array in arrays:
        panel.add_outline(array)
    for _ in range(len(panel.state.sweep.views) + 2):
        if session.rating_key == rating_key:
            press_keys(key or ("y" if arrays else "n"))
    assert session.rating_key != rating_key, panel.prompt.text()
    while dock.jobs.running:
        process_events(2)


def open_demo(dock, directory):
    """Simulate the demo in `directory`, or copy the study in EARTHPV_STUDY there, and open it."""
    if study := os.environ.get("EARTHPV_STUDY"):
        shutil.copytree(study, directory)
        time_action(dock, "open the study", lambda: dock.open_study(directory))
    else:
        time_action(dock, "open the demo", lambda: dock.open_demo(directory))


def open_dock():
    window.showNormal()
    window.setGeometry(0, 0, 1366, 768)
    window.activateWindow()
    for bar in window.findChildren(QToolBar):
        if bar.parent() is window:
            bar.setVisible(bar.objectName() in ("mFileToolBar", "mMapNavToolBar", "mPluginToolBar"))
    window.findChild(QDockWidget, "Browser").hide()
    if theme := os.environ.get("EARTHPV_THEME"):
        QgsApplication.setUITheme(theme)
    print("loading the plugin", qgis.utils.plugin_times["earthpv_qgis"], flush=True)
    iface.newProject()
    dock = qgis.utils.plugins["earthpv_qgis"].show_dock()
    process_events(300)
    return dock


def start_tour(tour):
    def main():
        try:
            tour()
        except Exception:
            print(traceback.format_exc(), file=sys.__stdout__, flush=True)
            os._exit(1)
        os._exit(0)

    sys.stdout, sys.excepthook = sys.__stdout__, sys.__excepthook__
    QTimer.singleShot(500, main)
