"""Drives mapping, reviewing and estimating in the dock of the installed zip, as a script."""

import os
import sys
from pathlib import Path

from qgis.testing import start_app

start_app()

import pyarrow.compute  # noqa: E402
from qgis.gui import QgsMapCanvas, QgsMessageBar  # noqa: E402
from qgis.PyQt.QtTest import QTest  # noqa: E402
from qgis.PyQt.QtWidgets import QApplication, QComboBox, QLabel, QMainWindow  # noqa: E402

import earthpv_qgis  # noqa: E402
from earthpv_qgis.gui.dock import Dock  # noqa: E402

assert Path(earthpv_qgis.__file__).parents[1].samefile(".")
if sys.argv[1] == "windows":
    for name in dir(pyarrow.compute):
        if name.endswith("_regex") or name in ("match_like", "extract_regex_span"):
            delattr(pyarrow.compute, name)

window, canvas, bar = QMainWindow(), QgsMapCanvas(), QgsMessageBar()
window.mapCanvas, window.messageBar = lambda: canvas, lambda: bar
window.setCentralWidget(dock := Dock(window))
window.show()
sys.excepthook = lambda *error: (sys.__excepthook__(*error), os._exit(1))
dock.jobs.failed.connect(lambda error: sys.excepthook(type(error), error, error.__traceback__))


def wait_until_idle():
    """Wait for all jobs to finish, and return the active modal widget."""
    while QTest.qWait(40) or dock.jobs.running:
        pass
    return QApplication.activeModalWidget()


def map_quadrat():
    import shapely

    from earthpv_qgis.study.label_import import LabelImport

    tab, square = dock.quadrats, shapely.from_wkt(Path("quadrat.wkt").read_text())
    tab.drawing.square_tool.drawn.emit(square)
    tab.panel_tools.trace_tool.drawn.emit(square.centroid.buffer(2e-5))
    wait_until_idle()
    LabelImport.from_file(dock.workspace.study, Path("pv.osm"), square).apply(dock.workspace.study)
    dock.workspace.refresh()
    wait_until_idle()
    tab.declare_quadrat()
    form = wait_until_idle()
    for field in (form.mapper, form.imagery):
        field.setText("one")
    form.imagery_date.setText("2026-01-01")
    for box in (form.complete, form.ignore_warnings):
        box.setChecked(True)
    form.accept()
    wait_until_idle()
    print("declared", len(tab.quadrat.labels), tab.quadrat.is_used_for_training)


def review_and_estimate():
    import pandas as pd

    dock.tabs.setCurrentWidget(dock.review)
    dock.review.open_draw_form()
    wait_until_idle().accept()
    wait_until_idle()
    dock.tabs.setCurrentWidget(dock.team)
    wait_until_idle()
    form = dock.team.open_allocation_dialog()
    for row, name in enumerate(("two", "three")):
        form.member_rows[row][1].setText(name)
    form.member_rows[0][2].setChecked(True)
    form.accept()
    wait_until_idle()
    sheet = pd.read_csv("study/review-1/tiles/verdicts.csv")
    sheet["earthpv:verdict"] = ["yes", "no", "no", "no", "no"] * 20
    sheet["earthpv:pv_m2"] = ["12,5", "", "", "", ""] * 20
    sheet.to_csv("back.csv", sep=";", index=False)
    dock.team.import_wizard.preview_import(["back.csv"])
    wait_until_idle().findChild(QComboBox).setEditText("two")
    wait_until_idle().accept()
    wait_until_idle().accept()
    wait_until_idle()
    dock.tabs.setCurrentWidget(dock.results)
    form = dock.results.open_run_dialog()
    wait_until_idle()
    form.run_study()
    while "MWp" not in dock.results.total_label.text():
        wait_until_idle()
    print(dock.results.total_label.text())


dock.open_study(Path("study"), create=True)
wait_until_idle()
dock.workspace.study.link_input("buildings", Path("roofs.gpkg"))
dock.workspace.reload_inputs()
map_quadrat()
review_and_estimate()
if sys.argv[1] == "macos":
    import earthpv_qgis.workflows.fetching.composite  # noqa: F401

    dock.open_study(Path("town"))
    wait_until_idle()
    from earthpv_qgis.workflows.study.run import run_study

    print("scored", run_study(dock.workspace.study)["best_mwp"]["estimate"] > 0)
import earthpv_qgis.workflows.fetching.buildings  # noqa: E402, F401
from earthpv_qgis.gui.dock import open_packages_dialog  # noqa: E402

print(*(label.text() for label in open_packages_dialog(window).findChildren(QLabel)), flush=True)
os._exit(0)
