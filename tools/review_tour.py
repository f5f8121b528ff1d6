"""Runs inside QGIS: a reviewer rates roofs and blocks of the demo, and an auditor starts."""

import tempfile
from pathlib import Path

import shapely
from driving import (
    Truth,
    answer_page,
    canvas,
    capture_dialog,
    open_demo,
    open_dock,
    press_keys,
    process_events,
    rate_unit,
    start_session,
    start_tour,
    take_screenshot,
    time_action,
    trace_array,
    wait_until,
)
from qgis.core import QgsProject
from qgis.PyQt.QtTest import QTest


def go_to_unit(dock, truth, unit_type, is_selected):
    """Go to the last unit of `unit_type` with `is_selected(unit, arrays)`; return its arrays."""
    units = dock.review.session.review.units
    for _, unit in units[units.unit_type == unit_type][::-1].iterrows():
        if is_selected(unit, arrays := truth.find_for_unit(unit)):
            panel = dock.review.rating_panel
            panel.dispatch(panel.state.go_to_rank, int(unit["rank"]))
            return arrays
    raise LookupError("The review has no unit that `is_selected` accepts. Draw more.")


def tour_gallery(dock, truth):
    """Rate the demo's unrated roofs until a page has two with panels, and capture that page."""
    tab = dock.review
    start_session(dock, "demo", uses_gallery=True)
    while (page := tab.session.page) or tab.session.pending_count:
        if page is None:
            rate_unit(dock, truth.find_for_unit(tab.session.unit))
            continue
        wait_until(lambda: tab.gallery.is_ready)
        if page is not tab.session.page:  # it was planned again for the map's size
            continue
        labels = [cell.label for cell in page.cells if truth.find_in_area(cell.roof.parcel)]
        QTest.keyClicks(canvas, "".join(labels).lower())
        if len(labels) > 1:
            take_screenshot(dock, "gallery")
            time_action(dock, "answer a page", lambda: answer_page(tab.gallery.view))
            break
        answer_page(tab.gallery.view)
    time_action(dock, "stop", tab.toggle_session)


def tour_roofs(dock, truth):
    from earthpv_qgis.survey.panel_attribution import get_neighbours

    tab = dock.review
    time_action(dock, "open the draw form", tab.open_draw_form)
    capture_dialog(dock, "draw-review")
    time_action(dock, "draw a review", lambda: tab.draw_sample("capacity", 600, 1, block_count=300))
    start_session(dock, "demo")

    def has_shared_array(roof, arrays):
        is_shared = any(array.intersects(get_neighbours(roof)).any() for array in arrays)
        return is_shared and roof.geometry.buffer(8e-5).contains(arrays).all()

    for array in go_to_unit(dock, truth, "roof", has_shared_array):
        time_action(dock, "trace an array", lambda array=array: trace_array(array))
    press_keys("1")
    take_screenshot(dock, "review")
    time_action(dock, "verdict", lambda: press_keys("yy"))
    time_action(dock, "stop", tab.toggle_session)


def tour_blocks(dock, truth):
    tab = dock.review
    tab.queue.setCurrentIndex(tab.queue.findData("blocks"))
    start_session(dock, "demo")
    arrays = go_to_unit(dock, truth, "off_footprint", lambda b, arrays: arrays and b.neighbours)
    while not shapely.box(*dock.workspace.canvas.get_extent()).contains(arrays[0].centroid):
        press_keys("v")
    for array in arrays:
        tab.rating_panel.add_outline(array)
    take_screenshot(dock, "block")
    time_action(dock, "next view", lambda: press_keys("v"))
    time_action(dock, "finish the block", lambda: rate_unit(dock, [], "y"))
    time_action(dock, "hand over to the auditor", tab.rating_panel.audit_requested.emit)
    start_session(dock, "auditor")
    time_action(dock, "stop", tab.toggle_session)


def run_tour():
    dock = open_dock()
    with tempfile.TemporaryDirectory() as directory:
        demo = Path(directory) / "demo"
        open_demo(dock, demo)
        dock.tabs.setCurrentWidget(dock.review)
        truth = Truth(demo / "true_pv.gpkg")
        tour_gallery(dock, truth)
        tour_roofs(dock, truth)
        tour_blocks(dock, truth)
        dock.tabs.setCurrentWidget(dock.results)
        dialog = dock.results.open_run_dialog()
        take_screenshot(dock, "run", dialog)
        time_action(dock, "run what is out of date", dialog.run_study)
        process_events(500)
        print(dock.results.total_label.text(), flush=True)
        QgsProject.instance().clear()


start_tour(run_tour)
