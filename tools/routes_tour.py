"""Runs inside QGIS: a scripted team measures real data on each imagery route, up to the brief.

EARTHPV_DATA is a directory with ortho.vrt, tiles.gpkg (the area), osm_buildings.gpkg and
panels.gpkg (the reference). EARTHPV_ROUTES optionally selects routes. All services are on loopback.
"""

import json
import os
import shutil
import sys
import tempfile
from collections import Counter
from contextlib import closing
from functools import partial
from io import BytesIO
from pathlib import Path
from threading import Lock
from unittest.mock import patch
from urllib.request import urlopen

import geopandas
import numpy as np
import shapely
from driving import (
    IMAGES,
    Truth,
    canvas,
    open_dock,
    press_keys,
    process_events,
    start_session,
    start_tour,
    time_action,
    wait_until_rendered,
    window,
)
from osgeo import gdal
from PIL import Image
from qgis.core import QgsProject, QgsSettings
from qgis.PyQt.QtCore import QPoint, Qt, QTimer
from qgis.PyQt.QtTest import QTest
from qgis.PyQt.QtWidgets import QApplication, QFileDialog

from earthpv_qgis.core.enums import Verdict
from earthpv_qgis.core.imagery_source import SourceType
from earthpv_qgis.geometry.geodesy import buffer_bounds
from earthpv_qgis.gui import widgets
from earthpv_qgis.gui.imagery_chooser import open_imagery_chooser
from earthpv_qgis.gui.layer_picker import LayerPicker
from earthpv_qgis.gui.overpass_setting import SERVER_SETTING
from earthpv_qgis.gui.results.study_inputs import choose_layer
from earthpv_qgis.imagery import catalogues
from earthpv_qgis.osm.features import PV_TAGS
from earthpv_qgis.osm.josm_remote import JosmClient
from earthpv_qgis.survey.marks import MarkType
from earthpv_qgis.survey.rating_queue import QueueType, load_queue
from earthpv_qgis.survey.session import ReviewSession

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests import josm_window
from tests.osm_server import OsmServer

DATA = Path(os.environ["EARTHPV_DATA"])
ORTHOPHOTO = DATA / "ortho.vrt"
ROOF_COUNT, BLOCK_COUNT = 400, 100
OVERPASS_LAG_S = 10
STAGES = {
    "first look": ("Ana", QueueType.OPEN),
    "second look": ("Ben", QueueType.SECOND),
    "audit": ("Cleo", QueueType.AUDIT),
}
"""The reviewer and the queue of each stage."""
HALF_WORLD_M = 20037508.342789244


class RouteTour:
    """One study whose units are rated in QGIS. Subclasses supply the sample and the imagery."""

    name = ""
    max_corner_count = 500
    """Units whose arrays have more corners are not traced by mouse."""

    def __init__(self, dock, osm, directory):
        self.dock, self.osm, self.directory = dock, osm, directory
        self.truth = Truth(DATA / "panels.gpkg")
        self.counts = Counter()
        """The number of answers by stage, unit type and input method."""
        self.screenshot_count = 0

    def wait_for_jobs(self):
        process_events(50)
        while self.dock.jobs.running:
            process_events(20)

    def save_screenshot(self, title, widget=window):
        self.wait_for_jobs()
        process_events(300)
        while canvas.isDrawing():
            process_events(50)
        widget.grab().save(str(self.make_image_path(title)))

    def make_image_path(self, title):
        self.screenshot_count += 1
        return IMAGES / f"{self.name}-{self.screenshot_count:02d}-{title.replace(' ', '-')}.png"

    def submit_form(self, title, form):
        self.save_screenshot(title, form)
        time_action(self.dock, title, form.accept)
        self.wait_for_jobs()

    def create_study(self):
        dock = self.dock
        time_action(dock, "new study", lambda: dock.open_study(self.directory / "Wallonia", True))
        self.wait_for_jobs()
        for role, name in ("area", "tiles.gpkg"), ("buildings", "osm_buildings.gpkg"):
            form = choose_layer(dock, dock.workspace, role, role.title())
            with patch.object(QFileDialog, "getOpenFileName", return_value=(str(DATA / name), "")):
                form.findChild(LayerPicker).browse.click()
            self.submit_form(role, form)
        dock.tabs.setCurrentWidget(dock.review)
        self.save_screenshot("new study")

    def draw_sample(self, design, roof_count, seed):
        self.dock.review.open_draw_form()
        self.wait_for_jobs()
        form = QApplication.activeModalWidget()
        form.design.setCurrentIndex(form.design.findData(design))
        form.count.setValue(roof_count)
        form.block_count.setValue(BLOCK_COUNT)
        form.seed.setValue(seed)
        self.submit_form("draw", form)

    def add_imagery(self, source_type, location, licence_class, **texts):
        chooser = open_imagery_chooser(self.dock.review, self.dock.workspace)
        form = chooser.add_source(source_type)
        if source_type is SourceType.XYZ:
            form.address_edit.setText(location)
            form.keyless_box.setChecked(True)
            form.zoom_box.setValue(19)
        else:
            form.path_picker.setFilePath(str(location))
        for field, text in texts.items():
            getattr(form, f"{field}_edit").setText(text)
        form.class_box.setCurrentIndex(form.class_box.findData(licence_class))
        self.submit_form("imagery form", form)
        self.save_screenshot("imagery chooser", chooser)
        chooser.close()
        self.source = self.dock.workspace.study.read_settings().get_imagery_source()

    def review_sample(self):
        """In each stage, answer a few units in the window and the others through a session."""
        tab = self.dock.review
        time_action(self.dock, "imagery age", tab.imagery_age.show_map)
        self.save_screenshot("imagery age")
        for stage, (reviewer, queue_type) in STAGES.items():
            tab.queue.setCurrentIndex(tab.queue.findData(queue_type.value))
            start_session(self.dock, reviewer)
            self.wait_for_jobs()
            for rank in self.select_ranks(tab.session, stage):
                self.go_to_rank(rank)
                self.counts[stage, tab.session.unit_type.value, "window"] += 1
                self.answer_in_window(tab.session, stage)
            time_action(self.dock, "stop", tab.toggle_session)
            time_action(self.dock, f"other {stage}s", partial(self.empty_queue, stage))
            self.finish_stage(stage)

    def select_ranks(self, session, stage):
        """Return, for roofs and for blocks, the first units with PV and the first without."""
        units = session.list_upcoming_units()
        arrays = [self.truth.find_for_unit(unit) for _, unit in units.iterrows()]
        corner_counts = np.array([len(shapely.get_coordinates(each)) for each in arrays])
        units = units.assign(has_pv=corner_counts > 0)[corner_counts <= self.max_corner_count]
        if stage != "first look":
            return units[units.has_pv].groupby("unit_type").head(1)["rank"].tolist()
        index = units.groupby(["unit_type", "has_pv"]).cumcount()
        return units["rank"][index < (units.unit_type == "roof") + 1].tolist()

    def go_to_rank(self, rank):
        panel = self.dock.review.osm_panel
        panel = panel if panel.session else self.dock.review.rating_panel
        QTest.keyClicks(panel.rank_edit, str(rank))
        QTest.keyClick(panel.rank_edit, Qt.Key.Key_Return)
        self.wait_for_jobs()
        assert self.dock.review.session.unit["rank"] == rank

    def answer_in_window(self, session, stage):
        panel, key, unit = self.dock.review.rating_panel, session.rating_key, session.unit
        arrays, title = self.truth.find_for_unit(unit), f"{stage} {unit.unit_type}"
        self.save_screenshot(title)
        if panel.state.shown_imagery.problem:
            press_keys("i")
            self.wait_for_jobs()
            return
        if arrays and session.needs_traces:
            if not panel.tool.is_polygon_mode:
                press_keys("p")
            for array in arrays:
                self.click_corners(array)
            assert len(panel.state.panels) == len(arrays), panel.prompt.text()
            self.save_screenshot(f"{title} traced")
        for _ in range(2 * len(panel.state.sweep.views) + 4):  # partial imagery takes two keys
            press_keys("y" if arrays else "n")
            if session.rating_key != key:
                self.wait_for_jobs()
                return
        self.save_screenshot(f"{title} refused")
        raise AssertionError(f"{title} {unit['rank']} was not stored: {panel.prompt.text()}")

    def click_corners(self, array):
        map_canvas = self.dock.workspace.canvas
        map_canvas.zoom_to(array.bounds, 10)
        wait_until_rendered()
        for x, y in map_canvas.to_pixels(array).exterior.coords[:-1]:
            position = QPoint(round(x), round(y))
            QTest.mouseClick(canvas.viewport(), Qt.MouseButton.LeftButton, pos=position)
        QTest.mouseClick(canvas.viewport(), Qt.MouseButton.RightButton, pos=position)

    def empty_queue(self, stage):
        reviewer, queue_type = STAGES[stage]
        directory, source = Path(self.dock.review.reviews.currentData()), self.source
        session = ReviewSession(directory, reviewer, source.name, source.capture_date, queue_type)
        with closing(session):
            while session.pending_count:
                is_repeat = stage == "first look" and session.is_rerating
                label = "own second look" if is_repeat else stage
                self.counts[label, session.unit_type.value, "session"] += 1
                self.answer_in_session(session, self.truth.find_for_unit(session.unit))
                if not session.pending_count:
                    session.set_queue(load_queue(directory, reviewer, queue_type))

    def answer_in_session(self, session, arrays):
        session.set_shown_imagery(self.source.name, self.source.capture_date)
        verdict = Verdict.YES if arrays else Verdict.NO
        session.rate_unit(verdict, panels=arrays if session.needs_traces else [])

    def finish_stage(self, stage):
        self.dock.workspace.refresh()
        self.save_screenshot(f"{stage} done")

    def hand_over(self):
        """Run the study, copy its brief and annex to IMAGES, and return its summary."""
        dock, tab = self.dock, self.dock.results
        dock.tabs.setCurrentWidget(tab)
        dialog = tab.open_run_dialog()
        form = dialog.edit_capacity_settings()
        form.area_name.setText("334 tiles of Wallonia")
        form.author.setText("A scripted reviewer")
        self.submit_form("brief settings", form)
        time_action(dock, "run", dialog.run_study)
        self.save_screenshot("run", dialog)
        dialog.hide()
        self.save_screenshot("results")
        with patch.object(widgets, "open_path") as open_path:
            tab.open_brief()
            shutil.copy(open_path.call_args.args[0], IMAGES / f"{self.name}-brief.pdf")
            annex_path = IMAGES / f"{self.name}-annex.html"
            time_action(dock, "annex", lambda: tab.export_annex(annex_path))
            self.save_screenshot("annex")
        return json.loads((dock.workspace.study.folder / "capacity" / "summary.json").read_text())


class OrthophotoTour(RouteTour):
    name = "orthophoto"

    def measure_sample(self):
        texts = {"name": "Orthophoto 2020", "date": "2020", "attribution": "SPW"}
        self.add_imagery(SourceType.FILE, ORTHOPHOTO, "open", **texts)
        self.draw_sample("capacity", ROOF_COUNT, seed=1)
        self.review_sample()


class OpenStreetMapTour(RouteTour):
    name = "openstreetmap"
    max_corner_count = 15

    def measure_sample(self):
        self.uploaded_arrays = set()
        self.osm.answer_other = partial(render_tile, gdal.Open(str(ORTHOPHOTO)), Lock())
        address = self.osm.url + "/tiles/{z}/{x}/{y}"
        self.add_imagery(SourceType.XYZ, address, "osm_only", name="Loopback tiles", date="2020")
        self.draw_sample("capacity", ROOF_COUNT, seed=2)
        driver = josm_window.compile_driver(self.directory)
        with josm_window.start_josm(None, driver, self.directory, self.osm) as self.josm:
            self.dock.workspace.josm = JosmClient(self.josm.port)
            self.review_sample()

    def take_new_arrays(self, arrays):
        new_arrays = [array for array in arrays if array not in self.uploaded_arrays]
        self.uploaded_arrays.update(new_arrays)
        return new_arrays

    def answer_in_window(self, session, stage):
        josm, unit, key = self.josm, session.unit, session.rating_key
        title = f"{stage} {unit.unit_type}"
        if not self.dock.review.osm_panel.buttons["N"].isEnabled():
            self.save_screenshot(f"{stage} start")
            time_action(self.dock, "open in JOSM", lambda: QTest.keyClick(canvas, "j"))
        josm_window.wait_for_unit(josm, unit.geometry)
        self.save_screenshot(title)
        self.save_josm_screenshot(title)
        if arrays := self.take_new_arrays(self.truth.find_for_unit(unit)):
            for array in arrays:
                self.trace_in_josm(array)
            self.save_josm_screenshot(f"{title} traced")
            josm_window.upload_changes(josm, self.osm)
        time_action(self.dock, "mark", lambda: QTest.keyClick(canvas, "y" if arrays else "n"))
        self.wait_for_jobs()
        assert session.rating_key != key, f"{title} {unit['rank']} was not marked"

    def trace_in_josm(self, array):
        josm = self.josm
        query = "left={}&bottom={}&right={}&top={}".format(*buffer_bounds(array.bounds, 2))
        urlopen(f"http://127.0.0.1:{josm.port}/zoom?{query}").close()
        josm_window.wait_for_unit(josm, array)
        process_events(700)  # the zoom is animated
        josm.press_keys("Escape", "a")
        josm.trace_polygon(array)
        josm.press_keys("s")
        josm_window.paste_tags(josm, PV_TAGS)

    def save_josm_screenshot(self, title):
        self.josm.query(path := self.directory / "josm.bmp")
        Image.open(path).save(self.make_image_path(f"{title} in JOSM"))

    def answer_in_session(self, session, arrays):
        for array in (new_arrays := self.take_new_arrays(arrays)):
            self.osm.add_way(array, PV_TAGS)
        session.mark_unit(MarkType.NEW_PANELS if new_arrays else MarkType.NO_NEW_PANELS)

    def finish_stage(self, stage):
        box = self.dock.review.osm_panel.pull_box
        box.puller.refresh_counts()
        self.save_screenshot(f"{stage} marked")
        time_action(self.dock, "fetch now", box.pull_button.click)
        super().finish_stage(stage)
        counts = box.puller.counts
        assert not (counts.pending or counts.missing), f"{counts} {box.puller.error}"


class BoughtBlocksTour(RouteTour):
    name = "blocks"

    def measure_sample(self):
        self.draw_sample("blocks", 0, seed=3)
        self.dock.review.menu.open_export_dialog()
        form = QApplication.activeModalWidget()
        form.export_format.setCurrentIndex(form.export_format.findData("imagery_order"))
        order_path, delivery = form.output.filePath(), self.directory / "delivery"
        self.submit_form("order", form)
        self.save_screenshot("ordered")
        cut_delivery(order_path, delivery)
        self.add_imagery(SourceType.DIRECTORY, delivery, "private", licence="A contract")
        self.review_sample()


def render_tile(orthophoto, lock, request):
    """Answer a request for /tiles/{z}/{x}/{y} from the GDAL dataset `orthophoto`."""
    if not request.path.startswith("/tiles/"):
        return b"<imagery/>" if request.path == "/maps" else (404, b"")
    zoom, column, row = map(int, request.path.split("/")[-3:])
    if zoom < 16:  # the orthophoto has no overviews
        return 404, b""
    side_m = 2 * HALF_WORLD_M / 2**zoom
    west, north = column * side_m - HALF_WORLD_M, HALF_WORLD_M - row * side_m
    bounds = west, north - side_m, west + side_m, north
    options = {"format": "MEM", "dstSRS": "EPSG:3857", "width": 256, "height": 256}
    with lock:
        bands = gdal.Warp("", orthophoto, outputBounds=bounds, **options).ReadAsArray()
    Image.fromarray(bands[:3].transpose(1, 2, 0)).save(buffer := BytesIO(), "jpeg", quality=90)
    return 200, buffer.getvalue(), {"Content-Type": "image/jpeg"}


def cut_delivery(order_path, output_directory):
    """Write a dated GeoTIFF of the orthophoto for each polygon of the order."""
    output_directory.mkdir()
    orthophoto = gdal.Open(str(ORTHOPHOTO))
    order = geopandas.read_file(order_path).to_crs(orthophoto.GetProjection())
    for index, (west, south, east, north) in enumerate(shapely.bounds(order.geometry)):
        gdal.Translate(
            str(output_directory / f"scene-{index:03d}.tif"),
            orthophoto,
            projWin=(west, north, east, south),
            noData=0,
            metadataOptions=["ACQUISITION_DATE=2020-07-01"],
            creationOptions=["TILED=YES", "SPARSE_OK=YES"],
        )


def accept_transformation_dialog():
    dialog = QApplication.activeModalWidget()
    if dialog and dialog.metaObject().className() == "QgsDatumTransformDialog":
        print("accepting QGIS's Select Transformation dialog", flush=True)
        dialog.accept()


def run_tour():
    tours = {tour.name: tour for tour in (OrthophotoTour, OpenStreetMapTour, BoughtBlocksTour)}
    osm = OsmServer(lag_s=OVERPASS_LAG_S)
    QgsSettings().setValue(SERVER_SETTING, osm.overpass_url)
    catalogues.EDITOR_LAYER_INDEX_URL = osm.url + "/index"
    catalogues.OPEN_AERIAL_MAP_URL = osm.url + "/meta"
    QTimer(window, timeout=accept_transformation_dialog).start(200)
    print("the plugin is in", Path(catalogues.__file__).parents[1], flush=True)
    dock, lines = open_dock(), []
    reference_m2 = geopandas.read_file(DATA / "panels.gpkg").area.sum()
    for name in os.environ.get("EARTHPV_ROUTES", "").split() or tours:
        with tempfile.TemporaryDirectory() as directory:
            tour = tours[name](dock, osm, Path(directory))
            tour.create_study()
            tour.measure_sample()
            area_m2 = tour.hand_over()["total_pv_area_m2"]
            QgsProject.instance().clear()
        text = "{estimate:,.0f} m², 90% interval {low:,.0f} to {high:,.0f}".format(**area_m2)
        lines.append(f"{name}: {text}; the reference has {reference_m2:,.0f} m²")
        lines += [f"  {count:4d}  {', '.join(key)}" for key, count in sorted(tour.counts.items())]
    print("\n".join(lines), flush=True)


start_tour(run_tour)
