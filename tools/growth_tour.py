"""Runs inside QGIS: a reviewer marks old and new panels in the demo, and starts a revisit."""

import tempfile
from pathlib import Path

from driving import (
    Truth,
    canvas,
    open_demo,
    open_dock,
    press_keys,
    process_events,
    rate_unit,
    start_session,
    start_tour,
    take_screenshot,
    time_action,
    to_screen_point,
    trace_array,
)
from qgis.core import QgsProject
from qgis.PyQt.QtCore import Qt
from qgis.PyQt.QtTest import QTest


def find_arrays(truth, roof):
    """Return the arrays on `roof`, each with whether the baseline imagery shows it."""
    near = truth.table.iloc[truth.table.sindex.query(roof)]
    arrays = zip(near.geometry, near.before, strict=True)
    return [(shape, old) for shape, old in arrays if shape.intersection(roof).area > shape.area / 2]


def rate_two_dates(dock, truth):
    tab = dock.review
    dock.tabs.setCurrentWidget(tab)
    start_session(dock, "demo")
    while True:
        process_events(10)
        arrays = find_arrays(truth, tab.session.unit.geometry)
        if not (arrays and tab.session.needs_traces):
            rate_unit(dock, [shape for shape, _ in arrays])
            continue
        shape, is_old = arrays[0]
        trace_array(shape)
        if not is_old:
            break
        press_keys("yy")
    time_action(dock, "flip", lambda: press_keys("y"))
    centre = to_screen_point(shape.centroid.coords[0])
    QTest.mouseClick(canvas.viewport(), Qt.MouseButton.RightButton, pos=centre)
    take_screenshot(dock, "growth")
    time_action(dock, "store both dates", lambda: press_keys("y"))
    time_action(dock, "stop", tab.toggle_session)


def run_tour():
    dock = open_dock()
    with tempfile.TemporaryDirectory() as directory:
        demo = Path(directory) / "demo"
        open_demo(dock, demo)
        rate_two_dates(dock, Truth(demo / "true_pv.gpkg"))
        time_action(dock, "revisit", dock.review.menu.open_revisit_form().accept)
        QgsProject.instance().clear()


start_tour(run_tour)
