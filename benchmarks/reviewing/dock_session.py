"""Runs inside QGIS: each sitting of the scripted reviewer, as the file EARTHPV_PLAN describes."""

import json
import os
import sys
from importlib import import_module
from pathlib import Path

import pyarrow.compute
from qgis.PyQt.QtWidgets import QApplication

import earthpv_qgis
from benchmarks.reviewing.input_devices import InputDevices
from tools.driving import IMAGES, open_dock, process_events, start_tour, window


def remove_regex_functions():
    """The pyarrow of a stock Windows QGIS lacks them. Its missing packages are blocked at start."""
    for name in dir(pyarrow.compute):
        if name.endswith("_regex") or name in ("match_like", "extract_regex_span"):
            delattr(pyarrow.compute, name)


def run_sitting(reviewer, tile_url, person, stage, queue):
    tab, devices = reviewer.dock.review, reviewer.devices
    # Each person has an address of their own, as their laptop has a tile cache of its own.
    reviewer.set_imagery(f"{tile_url}/{person}/{{z}}/{{x}}/{{y}}")
    reviewer.wait_for_jobs()
    process_events(300)  # layers are added from a timer
    tab.reviewer.setText(person)
    tab.queue.setCurrentIndex(tab.queue.findData(queue.value))
    QApplication.setActiveWindow(window)
    devices.stage = devices.activity = "start"
    devices.prepare_input("keyboard")
    reviewer.toggle_sitting()
    reviewer.wait_for_jobs()
    if tab.practice.isVisible():
        tab.practice.skip.click()
    devices.wait_for_view(reviewer.is_loading)
    window.grab().save(str(IMAGES / f"{person}.png"))
    devices.stage = stage
    reviewer.rate_queue(queue)
    reviewer.toggle_sitting()
    reviewer.wait_for_jobs()


def run_plan():
    plan_path = Path(os.environ["EARTHPV_PLAN"])
    directory, plan = plan_path.parent, json.loads(plan_path.read_text())
    assert Path(earthpv_qgis.__file__).is_relative_to(directory), "the zip must be what runs"
    remove_regex_functions()
    dock, devices = open_dock(), InputDevices(Path(plan["busy_path"]))
    module = import_module(f"{__package__}.{plan['version']}_reviewer")
    dock.open_study(directory / "study", True)
    reviewer = module.Reviewer(dock, devices, plan["roofs"])
    reviewer.wait_for_jobs()
    dock.jobs.failed.connect(lambda error: print(repr(error), file=sys.__stderr__))
    dock.tabs.setCurrentWidget(dock.review)
    reviewer.draw_census(Path(plan["buildings"]), plan["block_count"])
    reviewer.wait_for_jobs()
    process_events(300)
    try:
        for sitting in reviewer.SITTINGS:
            run_sitting(reviewer, plan["tile_url"], *sitting)
    finally:
        window.grab().save(str(IMAGES / "last.png"))
    ratings = reviewer.list_stored_areas(Path(dock.review.reviews.currentData()))
    ratings = ratings[ratings.pv_m2 > 0]
    reference_m2 = [reviewer.find_roof(each)["array_m2"] for each in ratings.geometry]
    result = {
        "counts": devices.counts,
        "workload": reviewer.workload,
        "view_waits_s": reviewer.view_waits_s,
        "stored_m2": ratings.pv_m2.tolist(),
        "reference_m2": reference_m2,
    }
    (directory / "result.json").write_text(json.dumps(result))


start_tour(run_plan)
