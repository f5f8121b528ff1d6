"""Runs inside QGIS: drives the dock as a mapper and an analyst, with screenshots and timings."""

import os
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import qgis.utils
import shapely
from driving import (
    IMAGES,
    canvas,
    capture_dialog,
    iface,
    open_demo,
    open_dock,
    process_events,
    start_tour,
    take_screenshot,
    time_action,
)
from qgis.core import QgsLayoutExporter, QgsPointXY, QgsProject
from qgis.PyQt.QtCore import QPoint, Qt
from qgis.PyQt.QtTest import QTest

ALL_MAPS = bool(os.environ.get("EARTHPV_EVERY_MAP"))
"""Whether to capture every map of the Results tab, and skip the rest of the tour."""


def tour_mapping(dock):
    tab, workspace = dock.quadrats, dock.workspace
    dock.tabs.setCurrentWidget(tab)
    quadrat = max(workspace.quadrats, key=lambda quadrat: len(quadrat.labels))
    tab.select_quadrat(quadrat.id)
    workspace.canvas.zoom_to(quadrat.boundary.bounds, 900)
    tab.drawing.square.click()
    position = QPoint(canvas.width() // 5, canvas.height() // 4)
    QTest.mouseMove(canvas.viewport(), position + QPoint(9, 9))
    process_events(200)
    QTest.mouseMove(canvas.viewport(), position)
    take_screenshot(dock, "draw")
    time_action(
        dock,
        "place a square",
        lambda: QTest.mouseClick(canvas.viewport(), Qt.MouseButton.LeftButton, pos=position),
    )
    workspace.canvas.zoom_to(tab.quadrat.boundary.bounds, 80)
    tab.sweep.click()
    for step in range(4):
        block_position = canvas.rect().center() + QPoint(-190 + 95 * step, -190)
        time_action(
            dock,
            "tick a block",
            lambda p=block_position: QTest.mouseClick(
                canvas.viewport(), Qt.MouseButton.LeftButton, pos=p
            ),
        )
    time_action(dock, "check", tab.check_quadrat)
    take_screenshot(dock, "sweep")
    tab.sweep.click()
    time_action(dock, "begin to declare", tab.declare_quadrat)
    capture_dialog(dock, "declare")
    capture_imagery_chooser(dock)


def capture_imagery_chooser(dock):
    """Capture the chooser with example entries, so that no catalogue is contacted."""
    from earthpv_qgis.core.imagery_source import ImagerySource, LicenceClass
    from earthpv_qgis.gui import imagery_chooser

    year = {"first_date": "2025-01-01", "last_date": "2025-12-31"}
    examples = [
        ImagerySource(
            "Example orthophoto", licence_class=LicenceClass.OPEN, licence="CC BY 4.0", **year
        ),
        ImagerySource("Esri World Imagery", licence_class=LicenceClass.OSM_ONLY),
    ]
    with patch.object(imagery_chooser, "list_catalogue_sources", return_value=examples):
        open_chooser = partial(imagery_chooser.open_imagery_chooser, dock, dock.workspace)
        time_action(dock, "list imagery", open_chooser)
    capture_dialog(dock, "imagery")


def tour_maps(dock):
    """Capture the maps and the print layout. Only the first two images are for the manual."""
    tab, view = dock.results, dock.results.map
    dock.tabs.setCurrentWidget(tab)
    take_screenshot(dock, "capacity")
    tab.open_layout()
    process_events(1500)
    layout = QgsProject.instance().layoutManager().printLayouts()[0]
    iface.openLayoutDesigners()[0].close()
    settings = QgsLayoutExporter.ImageExportSettings()
    settings.dpi = 110
    QgsLayoutExporter(layout).exportToImage(str(IMAGES / "map.png"), settings)
    for area_index in range(view.area_box.count() if ALL_MAPS else 0):
        time_action(dock, "other areas", lambda n=area_index: view.area_box.setCurrentIndex(n))
        for measure in range(view.measure_box.count()):
            time_action(
                dock, "another measure", lambda n=measure: view.measure_box.setCurrentIndex(n)
            )
            take_screenshot(
                dock, f"map-{view.area_box.currentData()}-{view.measure_box.currentData()}"
            )
        view.measure_box.setCurrentIndex(0)
    view.area_box.setCurrentIndex(0)
    centre = max(dock.workspace.quadrats, key=lambda quadrat: len(quadrat.labels)).boundary
    dock.workspace.canvas.zoom_to(centre.bounds, 0)
    for scale in (900_000, 40_000, 25_000, 8_000) if ALL_MAPS else ():
        canvas.zoomScale(scale)
        take_screenshot(dock, f"map-scale-{scale}")
    for scale in (25_000, 8_000):
        canvas.zoomScale(scale)
        for _ in range(3):
            time_action(dock, f"pan at 1:{scale:,}", pan_canvas)
    take_screenshot(dock, "next-steps", tab.open_next_steps())
    tab.next_steps_dialog.hide()
    if ALL_MAPS:
        tab.open_run_dialog().edit_capacity_settings()
        capture_dialog(dock, "map-reporting")
        tab.run_dialog.hide()


def pan_canvas():
    """Pan by a third of the view, and request the roofs there."""
    view = canvas.extent()
    canvas.setCenter(QgsPointXY(view.center().x() + view.width() / 3, view.center().y()))
    canvas.refresh()
    qgis.utils.plugins["earthpv_qgis"].show_dock().results.roofs.load_view()


def tour_inspector(dock):
    tab = dock.results
    dock.tabs.setCurrentWidget(tab)
    tab.roofs.filter.min_area.setValue(250)
    tab.roofs.filter.max_area.setValue(400)
    for _ in range(3):
        time_action(dock, "next flagged roof", lambda: tab.roofs.step_to_roof(1))
    take_screenshot(dock, "inspector")
    point = tab.roofs.panel.roof.geometry.representative_point()
    time_action(dock, "click a roof", lambda: tab.roofs.inspect_at(point))
    dock.workspace.canvas.zoom_to(point.bounds, 900)
    time_action(dock, "score the view", tab.roofs.score_view)
    tab.roofs.panel.show_roof(None)


def tour_cross_checks(dock):
    tab = dock.results
    for name in ("audit", "land_cover"):
        form = getattr(tab.cross_checks, f"open_{name}_form")()
        time_action(dock, name.replace("_", " "), form.accept)
    fields = dock.workspace.layers.find_layer("landcover").getFeatures(
        "cover = 'ground' AND cf_cover = 'roof'"
    )
    point = shapely.from_wkt(
        max(fields, key=lambda field: field["p_cover"]).geometry().centroid().asWkt()
    )
    dock.workspace.canvas.zoom_to(point.bounds, 300)
    tab.roofs.panel.pages.setCurrentWidget(tab.roofs.panel.land_cover)
    time_action(dock, "inspect its land cover", lambda: tab.roofs.inspect_at(point))
    take_screenshot(dock, "land-cover")
    if chips := os.environ.get("EARTHPV_CHIPS"):
        tour_aerial(dock, Path(chips), point)
    tab.roofs.panel.pages.setCurrentIndex(0)
    tab.roofs.panel.show_roof(None)


def tour_aerial(dock, chips, point):
    """Overlay a real chip on a simulated roof. The screenshot is not for the manual."""
    import processing
    from osgeo import gdal

    from earthpv_qgis.geometry.geodesy import buffer_bounds

    directory, page = dock.workspace.study.folder, dock.results.roofs.panel.aerial
    processing.run(
        "earthpv:trainaerial",
        {"CHIPS": str(chips), "GSD": 0.2, "OUTPUT": str(directory / "aerial")},
    )
    west, south, east, north = buffer_bounds(point.bounds, 17.5)
    chip = sorted((chips / "pv").iterdir())[3]
    gdal.Translate(
        str(directory / "a.tif"),
        str(chip),
        outputSRS="EPSG:4326",
        outputBounds=[west, north, east, south],
    )
    iface.addRasterLayer(str(directory / "a.tif"), "Orthophoto")
    dock.workspace.canvas.zoom_to(point.bounds, 30)
    dock.results.roofs.panel.pages.setCurrentWidget(page)
    time_action(dock, "where did it look", page.explain_roof)
    take_screenshot(dock, "aerial")


def tour_new_study(dock, directory):
    """Draw a review in a study that has only footprints."""
    dock.open_study(directory / "new", create=True)
    while dock.jobs.running:
        process_events(50)
    dock.workspace.study.link_input("buildings", directory / "demo" / "buildings.gpkg")
    dock.tabs.setCurrentWidget(dock.results)
    dialog = dock.results.open_run_dialog()
    take_screenshot(dock, "start", dialog)
    dialog.hide()
    time_action(dock, "draw from footprints", lambda: dock.review.draw_sample("capacity", 1500, 1))


def run_tour():
    dock = open_dock()
    with tempfile.TemporaryDirectory() as directory:
        open_demo(dock, Path(directory) / "demo")
        tour_maps(dock)
        if ALL_MAPS:
            return
        for tour_part in (tour_inspector, tour_cross_checks, tour_mapping):
            tour_part(dock)
        process_events(500)
        qgis.utils.reloadPlugin("earthpv_qgis")
        dock = qgis.utils.plugins["earthpv_qgis"].show_dock()
        time_action(
            dock, "reopen after a reload", lambda: dock.open_study(Path(directory) / "demo")
        )
        process_events(500)
        tour_new_study(dock, Path(directory))
        QgsProject.instance().clear()
        qgis.utils.unloadPlugin("earthpv_qgis")


start_tour(run_tour)
