"""Runs inside QGIS: a lead and two simulated volunteers, from allocation to the final estimate."""

import os
import shutil
import tempfile
import zipfile
from pathlib import Path

import shapely
from driving import (
    Truth,
    answer_page,
    open_demo,
    open_dock,
    process_events,
    rate_unit,
    start_tour,
    take_screenshot,
    time_action,
    trace_array,
    window,
)
from qgis.core import QgsProject
from qgis.PyQt.QtWidgets import QApplication, QComboBox

LEAD, IN_QGIS, IN_JOSM = "Lead", "Volunteer 1", "Volunteer 2"


def get_modal_dialog():
    process_events(200)
    return QApplication.activeModalWidget()


def show_tab(dock, tab):
    time_action(dock, "change the tab", lambda: dock.tabs.setCurrentWidget(tab))
    QApplication.setActiveWindow(window)


def map_arrays(dock, arrays):
    show_tab(dock, dock.quadrats)
    dock.quadrats.panel_tools.trace.click()
    for array in arrays:
        dock.workspace.canvas.zoom_to(array.bounds, 25)
        time_action(dock, "trace a panel", lambda array=array: trace_array(array))


def allocate_work(dock, truth):
    from earthpv_qgis.labels.quadrat_blocks import build_square

    occupied = shapely.union_all([quadrat.boundary for quadrat in dock.workspace.quadrats])
    candidates = (build_square(73.15, 30.52 + n * 0.004, 0.05) for n in range(40))
    new = max(
        (s for s in candidates if not s.intersects(occupied)),
        key=lambda s: len(truth.find_in_area(s)),
    )
    time_action(dock, "add a quadrat", lambda: dock.quadrats.drawing.square_tool.drawn.emit(new))
    time_action(dock, "draw a review", lambda: dock.review.draw_sample("capacity", 240, 1))
    show_tab(dock, dock.team)
    form = open_allocation_dialog(dock, IN_QGIS, IN_JOSM)
    take_screenshot(dock, "share-out", form)
    time_action(dock, "write the shares", form.accept)
    name = next(quadrat.name for quadrat in dock.workspace.quadrats if quadrat.boundary.equals(new))
    task = next(task for task in dock.team.status.tasks if task.name == name)
    if task.assignee != IN_QGIS:
        from earthpv_qgis.study.team import assign_tasks

        assign_tasks(dock.workspace.study, [task], IN_QGIS)
        time_action(dock, "write the shares again", open_allocation_dialog(dock).accept)
    return new


def open_allocation_dialog(dock, *names):
    form = dock.team.open_allocation_dialog()
    for name in names:
        _, field, only_josm = form.member_rows[-1]
        field.setText(name)
        only_josm.setChecked(name == IN_JOSM)
    return form


def find_newest_package(directory, name):
    return max((directory / "shares").glob(f"*{name}*"), key=os.path.getmtime)


def work_in_qgis(dock, package, directory, truth, arrays):
    dock.author_edit.setText(IN_QGIS)
    directory.mkdir(exist_ok=True)
    for path in (truth.path, truth.path.with_name("buildings.gpkg")):  # the demo's orthophoto
        shutil.copy(path, directory)
    time_action(dock, "open a share", lambda: dock.open_work_package(package, directory))
    if arrays:
        take_screenshot(dock, "share")
        map_arrays(dock, arrays)
        take_screenshot(dock, "trace")
    show_tab(dock, tab := dock.review)
    tab.baseline.source.setCurrentIndex(0)  # this wave is rated on one date
    tab.one_at_a_time.setChecked(True)
    time_action(dock, "start reviewing", tab.toggle_session)
    if tab.practice.isVisible():
        answer_page(tab.practice.view, "123")
        take_screenshot(dock, "practice")
        answer_page(tab.practice.view)
    while tab.session.pending_count:
        rate_unit(dock, truth.find_for_unit(tab.session.unit))
    tab.toggle_session()
    show_tab(dock, dock.team)
    time_action(dock, "send back", lambda: dock.team.export_work(directory.parent))
    return max(directory.parent.glob(f"*from {IN_QGIS}*"), key=os.path.getmtime)


def work_in_josm(package, directory, truth):
    """Fill in the batches as JOSM would save them. `tests/test_josm.py` drives JOSM itself."""
    from earthpv_qgis.storage.osm_files import build_osm_xml, read_osm
    from earthpv_qgis.survey.repository import Review

    roofs = Review.open(truth.path.parent / "review-1").units.set_index("building_id")
    zipfile.ZipFile(package).extractall(directory)
    for batch in (*directory.glob("*/share-*.osm"), *directory.glob("*/second-look-*.osm")):
        ways = []
        for roof in read_osm(batch).iter_features(lambda _, tags: "earthpv:id" in tags, batch):
            traced = truth.find_for_unit(roofs.loc[roof.tags["earthpv:id"]])
            ways.append(
                (roof.geometry, {**roof.tags, "earthpv:verdict": "yes" if traced else "no"})
            )
            ways += [(array, {"earthpv:panel": "yes"}) for array in traced]
        batch.write_text(build_osm_xml(ways), "utf-8")
    return shutil.make_archive(directory, "zip", directory)


def import_work(dock, path, sender, screenshot=""):
    time_action(dock, "read what came back", lambda: dock.team.import_wizard.preview_import([path]))
    if sender == IN_JOSM:
        get_modal_dialog().findChild(QComboBox).setEditText(sender)
        time_action(dock, "show what changes", get_modal_dialog().accept)
    if screenshot:
        take_screenshot(dock, screenshot, get_modal_dialog())
    time_action(dock, "import", get_modal_dialog().accept)


def run_pipeline(dock):
    show_tab(dock, dock.results)
    form = dock.results.open_run_dialog()
    time_action(dock, "plan the run", lambda: process_events(100))
    time_action(dock, "run what is out of date", form.run_study)
    process_events(1000)
    form.hide()
    time_action(dock, "show the result", lambda: process_events(500))
    print(dock.results.total_label.text(), flush=True)


def merge_large_study(dock, study, directory):
    """Merge the study that `benchmarks/team.py --keep` writes."""
    time_action(dock, "new study", lambda: dock.open_study(directory / "large", create=True))
    show_tab(dock, dock.team)
    time_action(dock, "read 300 quadrats", lambda: dock.team.import_wizard.preview_import([study]))
    time_action(dock, "merge 300 quadrats", get_modal_dialog().accept)
    quadrat = dock.workspace.quadrats[0]
    map_arrays(dock, [shapely.box(*quadrat.boundary.centroid.buffer(5e-5).bounds)])


def run_tour():
    dock = open_dock()
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(os.environ.get("EARTHPV_KEEP", scratch))
        if study := os.environ.get("EARTHPV_LARGE"):
            merge_large_study(dock, study, directory)
            return
        demo = directory / "demo"
        dock.author_edit.setText(LEAD)
        open_demo(dock, demo)
        truth = Truth(demo / "true_pv.gpkg")
        arrays = truth.find_in_area(allocate_work(dock, truth))[:11]
        map_arrays(dock, arrays[:8])
        for iteration in range(2):
            shifted = [
                shapely.affinity.translate(array, 1.5e-5) for array in arrays * (not iteration)
            ]
            first = work_in_qgis(
                dock, find_newest_package(demo, IN_QGIS), directory / "one", truth, shifted
            )
            second = work_in_josm(
                find_newest_package(demo, IN_JOSM), directory / f"two-{iteration}", truth
            )
            dock.author_edit.setText(LEAD)
            time_action(dock, "open the study", lambda: dock.open_study(demo))
            show_tab(dock, dock.team)
            import_work(dock, first, IN_QGIS, "" if iteration else "import")
            if not iteration:
                take_screenshot(dock, "conflict")
                time_action(dock, "settle", dock.team.conflicts.buttons[1].click)
            import_work(dock, second, IN_JOSM)
            run_pipeline(dock)
            show_tab(dock, dock.team)
            if not iteration:
                time_action(dock, "share the second looks", open_allocation_dialog(dock).accept)
                for row in range(dock.team.tasks.topLevelItemCount()):
                    item = dock.team.tasks.topLevelItem(row)
                    item.setExpanded(item.text(0).startswith("Volunteer"))
                dock.workspace.layers.show_study(zoom=True)
                take_screenshot(dock, "team")
        from earthpv_qgis.gui.team.history import HistoryDialog

        history = HistoryDialog(dock.team, dock.workspace).open_modal()
        take_screenshot(dock, "history", history)
        print(f"Simulated truth: {dock.workspace.study.read_true_mwp():.1f} MWp", flush=True)
        QgsProject.instance().clear()


start_tour(run_tour)
