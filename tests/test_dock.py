"""The dock, driven by mouse and keyboard events on a real map canvas."""

import shutil
import time

import geopandas as gpd
import numpy as np
import pytest
import shapely
from qgis.core import (
    QgsCoordinateReferenceSystem,
    QgsProject,
    QgsRasterLayer,
    QgsSettings,
    QgsVectorLayer,
    edit,
)
from qgis.gui import QgsFileWidget, QgsLayerTreeMapCanvasBridge, QgsMapCanvas, QgsMessageBar
from qgis.PyQt.QtCore import QEvent, QPoint, QPointF, Qt
from qgis.PyQt.QtGui import QMouseEvent
from qgis.PyQt.QtWidgets import (
    QApplication,
    QComboBox,
    QDockWidget,
    QMainWindow,
    QMessageBox,
)

from earthpv_qgis import classFactory
from earthpv_qgis.gui.dock import Dock
from earthpv_qgis.gui.map_imagery import MapImagery
from earthpv_qgis.gui.quadrats.dialogs import open_suggest_dialog
from earthpv_qgis.gui.results import study_inputs
from earthpv_qgis.gui.review.tab import ONE_AT_A_TIME_SETTING
from earthpv_qgis.gui.team.history import HistoryDialog
from earthpv_qgis.labels.declarations import QuadratState
from earthpv_qgis.provider.layer_release import ReleasedLayers
from earthpv_qgis.study.history import read_history
from earthpv_qgis.study.study import Study
from earthpv_qgis.study.work_packages import open_work_package
from earthpv_qgis.survey.repository import Review
from earthpv_qgis.workflows.opinions.train_aerial import train_aerial
from earthpv_qgis.workflows.study.run import run_study
from tests.aerial import write_chips, write_orthophoto
from tests.helpers import (
    SQUARE,
    UTM,
    add_quadrat,
    make_box,
    make_overpass_response,
    make_panel,
    write_vector,
)
from tests.review_imagery import add_orthophoto
from tests.test_land_cover import shorten_training
from tests.towns import add_town

pytestmark = pytest.mark.usefixtures("skip_josm_batches")
LEFT, RIGHT = Qt.MouseButton.LeftButton, Qt.MouseButton.RightButton


class Window(QMainWindow):
    """The part of QGIS's interface that the dock uses."""

    def __init__(self, qtbot):
        super().__init__()
        self.qtbot, self.canvas, self.bar = qtbot, QgsMapCanvas(), QgsMessageBar()
        self.active = None
        self.mapCanvas = lambda: self.canvas
        self.messageBar = lambda: self.bar
        self.activeLayer = lambda: self.active
        self.canvas.setDestinationCrs(QgsCoordinateReferenceSystem("EPSG:3857"))
        self.bar.setParent(self)
        self.setCentralWidget(self.canvas)
        QgsSettings().setValue(ONE_AT_A_TIME_SETTING, True)
        self.dock = Dock(self)
        self.addDockWidget(Qt.DockWidgetArea.RightDockWidgetArea, self.dock)
        self.resize(1366, 640)
        self.show()

    def open_study(self, study, box=SQUARE.bounds):
        self.dock.open_study(study.folder)
        self.wait_until_idle()
        self.dock.workspace.canvas.zoom_to(box, 400)
        return self.dock

    def wait_until_idle(self):
        for _ in range(2):
            self.qtbot.wait(30)
            self.qtbot.waitUntil(lambda: not self.dock.jobs.running, timeout=60_000)

    def connect_layer_tree(self):
        """Make the canvas render the project's layers, as it does in QGIS."""
        if not self.findChild(QgsLayerTreeMapCanvasBridge):
            root = QgsProject.instance().layerTreeRoot()
            QgsLayerTreeMapCanvasBridge(root, self.canvas, self).setAutoSetupOnFirstLayer(False)

    def wait_until_rendered(self):
        self.qtbot.wait(1)
        while self.dock.findChild(MapImagery).is_loading():
            self.qtbot.waitSignal(self.canvas.mapCanvasRefreshed, timeout=30_000).wait()

    def press_keys(self, keys, widget=None):
        """Press each of `keys` once the map is rendered, by default in the Review tab."""
        for key in keys:
            self.wait_until_rendered()
            self.qtbot.keyClicks(widget or self.dock.review, key)

    def answer_page(self, view, labels=""):
        """Press the keys `labels` on the gallery `view`, and then Space once it takes one."""
        self.qtbot.keyClicks(self.dock.review, labels)
        self.qtbot.waitUntil(lambda: view.is_ready)
        self.qtbot.keyClicks(self.dock.review, " ")

    def click(self, dx=0, dy=0, button=LEFT):
        self.qtbot.mouseClick(
            self.canvas.viewport(),
            button,
            pos=self.canvas.viewport().rect().center() + QPoint(dx, dy),
        )
        self.wait_until_idle()

    def hover(self):
        viewport = self.canvas.viewport()
        keys = Qt.MouseButton.NoButton, Qt.MouseButton.NoButton, Qt.KeyboardModifier.NoModifier
        event = QMouseEvent(QEvent.Type.MouseMove, QPointF(viewport.rect().center()), *keys)
        QApplication.sendEvent(viewport, event)
        self.wait_until_idle()

    def get_dialog(self):
        self.wait_until_idle()
        return QApplication.activeModalWidget()

    def import_from(self, path, sender="someone"):
        self.dock.team.import_wizard.preview_import([path])
        if (box := self.get_dialog().findChild(QComboBox)) is not None:
            box.setEditText(sender)
        self.get_dialog().accept()
        self.wait_until_idle()

    def get_messages(self):
        return " ".join(item.text() for item in self.bar.items())


def run_outside_dock(study):
    """Run `study` without telling the dock. Windows needs its result layers closed meanwhile."""
    released = ReleasedLayers(QgsProject.instance(), [study.folder])
    summary = run_study(study)
    released.restore()
    return summary


@pytest.fixture
def window(qtbot):
    window = Window(qtbot)
    yield window
    window.dock.shut_down()
    window.close()
    window.canvas.setRenderFlag(False)  # or it would request tiles of the next test's layers
    QgsProject.instance().clear()


def test_one_click_places_a_square_after_showing_its_statistics(window, town_study, town, qtbot):
    tab = window.open_study(town_study, town.boundaries[0].bounds).quadrats
    tab.drawing.size_km2.setValue(2)
    qtbot.mouseClick(tab.drawing.square, LEFT)
    window.hover()
    statistics = tab.drawing.statistics.text()
    window.click()
    quadrat = town_study.database.read_quadrats()[-1]
    west, south, east, north = town.world.roofs.bounds.T
    count = shapely.contains_xy(quadrat.boundary, (west + east) / 2, (south + north) / 2).sum()
    assert quadrat.area_km2 == pytest.approx(2, rel=1e-3) and tab.quadrat.id == quadrat.id
    assert f"2.00 km² · {count:,} buildings" in statistics
    assert "overlaps Quadrat 1" in statistics and "domain" in statistics
    qtbot.mouseClick(tab.drawing.undo, LEFT)
    window.wait_until_idle()
    assert len(town_study.database.read_quadrats()) == 14


def test_a_polygon_with_undo_and_escape(window, study, qtbot):
    tab = window.open_study(study).quadrats
    assert "Start here" in tab.hint.text()
    qtbot.mouseClick(tab.drawing.polygon, LEFT)
    window.click(9, 9)
    qtbot.keyClick(window.canvas, Qt.Key.Key_Escape)
    assert window.canvas.mapTool() is None
    qtbot.mouseClick(tab.drawing.polygon, LEFT)
    for corner in ((-90, -90), (90, -90), (200, 200)):
        window.click(*corner)
    qtbot.keyClick(window.canvas, Qt.Key.Key_Backspace)
    window.click(0, 90)
    window.click(button=RIGHT)
    assert [
        shapely.get_num_coordinates(quadrat.boundary) for quadrat in study.database.read_quadrats()
    ] == [4]


def test_a_selected_feature_becomes_a_quadrat_and_a_layer_the_buildings(
    window, study, town, tmp_path
):
    tab = window.open_study(study).quadrats
    small_enough_for_a_roof = SQUARE.buffer(-0.002)
    path = write_vector(
        tmp_path / "a.gpkg",
        [small_enough_for_a_roof],
        name=["<b>x</b>"],
        selection="random",
        probability=0.1,
    )
    window.active = QgsProject.instance().addMapLayer(QgsVectorLayer(str(path), "mine"))
    window.active.selectAll()
    tab.drawing.add_selected.click()
    QgsProject.instance().removeMapLayer(window.active)
    roof = write_vector(tmp_path / "b.gpkg", [SQUARE.centroid.buffer(1e-4)])
    window.active = QgsProject.instance().addMapLayer(QgsVectorLayer(str(roof), "roofs"))
    dialog = study_inputs.choose_layer(tab, window.dock.workspace, "buildings", "Buildings")
    window.wait_until_idle()
    dialog.accept()
    window.wait_until_idle()
    assert [(s.name, s.selection, s.probability) for s in study.database.read_quadrats()] == [
        ("<b>x</b>", "random", 0.1)
    ]
    assert (
        study.read_settings().inputs["buildings"] == "inputs/buildings.gpkg"
        and tab.list.topLevelItem(0).text(3) == "1"
    )


@pytest.mark.local_disk
def test_sweep_pull_check_and_declare_while_the_layer_is_in_edit_mode(window, study, server, qtbot):
    add_quadrat(study, SQUARE)
    dock = window.open_study(study)
    tab, layer = dock.quadrats, dock.workspace.layers.find_layer("quadrats")
    layer.startEditing()
    qtbot.mouseClick(tab.sweep, LEFT)
    window.click(5, 5)
    assert len(study.database.read_quadrats()[0].swept) == 1 and "1 of 30 blocks" in tab.hint.text()

    QgsSettings().setValue("earthpv/overpass", server.url)
    server.answer = lambda request: make_overpass_response(
        [make_panel(0, fixme="?"), *map(make_panel, range(1, 5))]
    )
    tab.pull_labels()
    window.wait_until_idle()
    tab.check_quadrat()
    window.wait_until_idle()
    tab.problem_list.setCurrentRow(0)
    assert "fixme" in tab.problem_list.item(0).text() and window.canvas.extent().height() < 200

    tab.declare_quadrat()
    dialog = window.get_dialog()
    assert "29 of 30 blocks" in dialog.warning_label.text()
    assert "1 × It has an open fixme" in dialog.warning_label.text()
    for field, text in (
        (dialog.mapper, "one"),
        (dialog.imagery, "test"),
        (dialog.imagery_date, "1.2.2026"),
    ):
        field.setText(text)
    dialog.accept()
    assert "Tick the box" in dialog.error_label.text()
    dialog.complete.setChecked(True)
    dialog.accept()
    assert "points above" in dialog.error_label.text()
    dialog.ignore_warnings.setChecked(True)
    dialog.accept()
    window.wait_until_idle()
    layer.rollBack()
    assert (
        tab.quadrat.state is QuadratState.DECLARED
        and tab.quadrat.declaration.imagery_date == "2026-02-01"
    )

    server.answer = lambda request: {"elements": []}
    tab.pull_labels()
    window.wait_until_idle()
    question = tab.findChild(QMessageBox)
    assert "faulty reply" in question.text() and "voids" in question.text()
    question.reject()
    assert len(study.database.read_quadrats()[0].labels) == 5
    with edit(layer):
        layer.translateFeature(1, 0.001, 0)
    window.wait_until_idle()
    assert tab.list.topLevelItem(0).text(1) == "Void"


def test_suggest_export_and_import(window, study, town, tmp_path):
    study.link_input("buildings", town.buildings)
    dock = window.open_study(study)
    open_suggest_dialog(dock.quadrats, dock.workspace, 1).accept()
    window.wait_until_idle()
    assert [quadrat.selection for quadrat in dock.workspace.quadrats] == ["random"] * 10
    dock.quadrats.exchange.export_to(str(tmp_path / "q.geojson"))
    assert dock.workspace.quadrats[0].name == "Random 1"
    window.open_study(Study.create(tmp_path / "other"))
    assert len(QgsProject.instance().layerTreeRoot().findGroups()) == 1
    window.import_from(tmp_path / "q.geojson")
    assert [quadrat.probability for quadrat in dock.workspace.quadrats] == pytest.approx(
        [s.probability for s in study.database.read_quadrats()]
    )


def test_it_survives_removed_layers_and_a_closed_project(window, study):
    dock = window.open_study(study)
    QgsProject.instance().removeAllMapLayers()
    dock.quadrats.drawing.square.click()
    window.click()
    dock.quadrats.sweep.click()
    QgsProject.instance().clear()
    window.wait_until_idle()
    assert dock.workspace is None and window.canvas.mapTool() is None
    assert window.open_study(study).quadrats.list.topLevelItemCount() == 1
    dock.open_study(study.folder / "nothing")
    window.wait_until_idle()
    assert "does not exist" in window.get_messages()


def test_a_project_that_is_closed_during_a_run_starts_nothing_more(window, town_study):
    dock = window.open_study(town_study)
    dialog = dock.results.open_run_dialog()
    dialog.run_study()
    QgsProject.instance().clear()
    time.sleep(0.2)
    QApplication.processEvents()  # due timers fire, and the closed tabs are not deleted yet
    assert not dock.jobs.running and not QgsProject.instance().mapLayers()


def test_run_inspect_and_review(window, study, village, qtbot):
    dock = window.open_study(add_town(study, village))
    dock.tabs.setCurrentWidget(dock.results)
    tab, dialog = dock.results, dock.results.open_run_dialog()
    window.wait_until_idle()
    assert dialog.status_labels["training"].text() == "To do"
    qtbot.mouseClick(dialog.run_button, LEFT)
    qtbot.waitUntil(lambda: tab.roofs.inspector is not None, timeout=60_000)
    window.wait_until_idle()
    dialog.hide()
    assert "MWp" in tab.total_label.text() and not dialog.run_button.isEnabled()
    assert dock.workspace.layers.find_layer("cells").featureCount() == 2

    QApplication.setActiveWindow(window)
    tab.roofs.filter.osm.setCurrentIndex(1)
    window.canvas.setFocus()
    qtbot.keyClick(window.canvas, "]")
    window.wait_until_idle()
    first = tab.roofs.panel.roof
    assert first.mapped_m2 > 0 and "not a verdict" in tab.roofs.panel.score_label.text()
    assert not tab.roofs.panel.grab().isNull() and dock.widget().minimumSizeHint().width() <= 400
    tab.roofs.panel.note.setText("looks real")
    tab.roofs.panel.save_note()
    tab.roofs.panel.show_roof(None)
    tab.roofs.inspect_button.click()
    dock.workspace.canvas.zoom_to(first.geometry.representative_point().bounds, 50)
    window.click()
    assert tab.roofs.panel.roof.building_id == first.building_id and tab.roofs.panel.roof.notes == [
        "looks real"
    ]
    tab.roofs.score_view()
    window.wait_until_idle()
    scores = [f["p_roofclf"] for f in dock.workspace.layers.find_layer("roofs").getFeatures()]
    assert np.isclose(scores, first.score, atol=1e-5).any()

    tab = dock.review
    add_orthophoto(study)
    dock.workspace.reload_inputs()
    dock.tabs.setCurrentWidget(tab)
    tab.draw_sample("capacity", 40, 1, block_count=0)
    window.wait_until_idle()
    tab.reviewer.setText("one")
    window.connect_layer_tree()
    tab.toggle_session()
    window.wait_until_idle()
    window.answer_page(tab.practice.view, "123456")
    assert tab.practice.answer.text().startswith("3 of 6 right")
    window.press_keys(" ")
    tab.rating_panel.note.setText("shadow")
    window.press_keys("uyynzb")
    review = Review.open(study.folder / "review-1")
    stored = review.read_ratings()
    assert (
        stored.verdict.tolist() == ["unclear", "yes", "bright_roof"] and stored.note[0] == "shadow"
    )
    assert (stored.imagery == "test").all() and "p =" not in tab.rating_panel.status.text()
    assert shapely.box(*dock.workspace.canvas.get_extent()).contains(review.roofs.geometry[3])
    dock.tabs.setCurrentWidget(dock.results)
    qtbot.keyClick(window.canvas, "y")
    dock.tabs.setCurrentWidget(tab)
    tab.toggle_session()
    window.wait_until_idle()
    assert tab.session.unit["rank"] == 4
    window.press_keys("wn" * 18 + "w")
    window.wait_until_idle()
    assert tab.session.is_rerating and tab.rating_panel.status.text().startswith("Roof 2,")
    assert "reviewed" in run_outside_dock(study)


def test_from_footprints_to_an_estimate_by_tracing(window, study, qtbot, tmp_path):
    roofs = [make_box(x, y, 20, 20) for x in range(0, 600, 60) for y in range(0, 600, 60)]
    study.link_input("buildings", write_vector(tmp_path / "roofs.gpkg", roofs, UTM))
    dock = window.open_study(add_orthophoto(study))
    dialog = dock.results.open_run_dialog()
    window.wait_until_idle()
    assert not dialog.run_button.isEnabled() and dialog.review_button.isVisible()
    dialog.review_button.click()
    window.wait_until_idle()
    tab, rating_panel = dock.review, dock.review.rating_panel
    assert dock.tabs.currentWidget() is tab
    QApplication.activeModalWidget().block_count.setValue(0)
    QApplication.activeModalWidget().accept()
    window.wait_until_idle()
    tab.reviewer.setText("one")
    window.connect_layer_tree()
    QApplication.setActiveWindow(window)
    tab.toggle_session()
    window.wait_until_idle()

    def click(*offsets_m):
        """Click at each of `offsets_m` from the roof's centre."""
        centre = gpd.GeoSeries([tab.session.unit.geometry], crs=4326).to_crs(UTM)[0].centroid
        points = gpd.GeoSeries(shapely.points(np.add(offsets_m, centre.coords[0])), crs=UTM)
        for point in points.to_crs(3857):
            pixel = window.canvas.getCoordinateTransform().transform(point.x, point.y)
            position = QPoint(round(pixel.x()), round(pixel.y()))
            qtbot.mouseClick(window.canvas.viewport(), LEFT, pos=position)

    click((-4, -3), (4, 3), (-3, 4))  # sides of 10 m and 5 m
    window.press_keys("ny")
    window.press_keys("p")
    click((-8, -8), (8, -8), (8, 8))
    window.press_keys("n")
    for _ in range(2):  # an open outline outlasts Stop
        tab.toggle_session()
        window.wait_until_idle()
    click((0, 8))
    window.press_keys("yzyp")
    click((-33, 20), (-33, 25), (-28, 25))
    assert "Roof 3" in rating_panel.prompt.text() and not rating_panel.state.panels
    window.press_keys("z")
    click((15, 0), (25, 0), (25, 5))
    window.press_keys("w")
    click((0, 0), (5, 0), (5, 5))
    window.press_keys("z" + "n" * 48)  # the first chunk began at roof 2
    window.wait_until_idle()
    window.press_keys("n")
    assert rating_panel.status.text().startswith("Roof 1,") and not tab.session.needs_traces
    while tab.session.progress.roofs.remaining:
        window.press_keys("y" if tab.session.unit["rank"] <= 3 else "n")
    window.wait_until_idle()
    areas = Review.open(study.folder / "review-1").read_ratings().pv_m2
    assert areas[:3].tolist() == pytest.approx([50, 192, 450], rel=0.04) and areas[3:].isna().all()
    assert dock.widget().minimumSizeHint().width() <= 400

    dock.tabs.setCurrentWidget(dock.results)
    dialog = dock.results.open_run_dialog()
    window.wait_until_idle()
    assert (
        "Skipped" in dialog.status_labels["training"].text()
        and not dialog.review_button.isVisible()
    )
    dialog.run_study()
    qtbot.waitUntil(lambda: "MWp" in dock.results.total_label.text(), timeout=30_000)
    assert f"About {areas.sum() * 0.18e-3:.3f} MWp" in dock.results.total_label.text()

    dock.workspace.canvas.zoom_to(
        Review.open(study.folder / "review-1").roofs.geometry[0].bounds, 10
    )
    study_inputs.use_view_as_area(dialog, dock.workspace)
    window.wait_until_idle()
    question = QApplication.activeModalWidget()
    assert "99 of the 100 judged roofs" in question.text() and not study.get_input("area")
    question.reject()

    actions = dock.results.review_actions
    assert "on the mapped buildings" in dock.results.total_label.text()
    assert actions.draw_blocks.isVisible() and not actions.rate_blocks.isVisible()
    actions.draw_blocks.click()
    window.get_dialog().accept()
    window.wait_until_idle()
    review = Review.open(study.folder / "review-1")
    assert len(review.roofs) == 100 and len(review.blocks) and dock.tabs.currentWidget() is tab
    actions.rate_blocks.click()
    window.wait_until_idle()
    assert tab.queue.currentData() == "blocks"


def test_cross_checks_reach_the_review_tab_and_the_inspector(window, demo, tmp_path, monkeypatch):
    shorten_training(monkeypatch, 50, 100)
    monkeypatch.setattr("earthpv_qgis.cross_checks.land_cover.training._FOLD_COUNT", 2)
    dock = window.open_study(demo)
    tab, layers = dock.results, dock.workspace.layers
    for open_form in (tab.cross_checks.open_audit_form, tab.cross_checks.open_land_cover_form):
        open_form().accept()
        window.wait_until_idle()
    assert (
        "changed toward PV" in window.get_messages()
        and "audit-1: second" in dock.review.reviews.currentText()
    )
    shutil.move(demo.folder / "audit-1", tmp_path / "queue")
    for _ in range(2):
        window.import_from(tmp_path / "queue")
    assert (
        dock.review.reviews.count() == 1 and "review-1: second" in dock.review.reviews.currentText()
    )
    field = next(
        layers.find_layer("landcover").getFeatures("cover = 'ground' AND cf_cover = 'roof'")
    )
    point = shapely.from_wkt(field.geometry().centroid().asWkt())
    dock.workspace.canvas.zoom_to(point.bounds, 60)
    tab.roofs.inspect_at(point)
    window.wait_until_idle()
    tab.roofs.panel.pages.setCurrentWidget(page := tab.roofs.panel.land_cover)
    window.wait_until_idle()
    assert page.text.text().startswith("Reads as ground") and field["cf_text"] in page.text.text()
    assert page.chart.chart_data.series[0] == field["ndvi_01"] and not page.grab().isNull()

    roof = gpd.GeoSeries([tab.roofs.panel.roof.geometry], crs=4326).to_crs(UTM)[0]
    orthophoto = write_orthophoto(tmp_path / "a.tif", [roof], [roof.buffer(-5)], 0.2, UTM)
    train_aerial(
        tmp_path / "model", write_chips(tmp_path / "chips", 12), 0.2, architecture="scattering1"
    )
    QgsProject.instance().addMapLayer(QgsRasterLayer(str(orthophoto), "orthophoto"))
    form = tab.cross_checks.open_aerial_form()
    form.findChild(QgsFileWidget).setFilePath(str(tmp_path / "model"))
    form.accept()
    window.wait_until_idle()
    assert (
        layers.find_layer("aerial").featureCount() >= 1
        and "The aerial model disagrees" in window.get_messages()
    )
    tab.roofs.panel.pages.setCurrentWidget(page := tab.roofs.panel.aerial)
    page.model.setFilePath(str(tmp_path / "model"))
    page.explain_roof()
    window.wait_until_idle()
    assert page.chart.chart_data.importance.sum() == pytest.approx(1) and not page.grab().isNull()
    assert "not a verdict" in page.text.text() and dock.widget().minimumSizeHint().width() <= 400


def test_the_map_and_its_layout_follow_the_result(window, demo, qtbot):
    demo.update_settings(capacity={"place": "[% 1 + 1 %] Town"})
    run_study(demo)
    tab = window.open_study(demo).results
    find = window.dock.workspace.layers.find_layer
    qtbot.waitUntil(lambda: len(tab.map.get_visible_layers()) == 3, timeout=20_000)
    tab.map.area_box.setCurrentIndex(1)
    tab.map.measure_box.setCurrentIndex(tab.map.measure_box.findData("doubt"))
    qtbot.waitUntil(lambda: find("regions").name().endswith("how sure"))
    assert tab.map.get_visible_layers() == [find("regions")]

    window.openLayoutDesigner = lambda layout: None
    tab.open_layout()
    (layout,) = QgsProject.instance().layoutManager().printLayouts()
    assert layout.itemById("title").currentText() == "Solar power in [% 1 + 1 %] Town"
    assert "measured on 30 random quadrats" in layout.itemById("figure").currentText()

    demo.update_settings(region_titles={"regions": "Wards"}, capacity={"kwp_per_m2": 0.2})
    best = run_outside_dock(demo)["best_mwp"]["estimate"]
    window.dock.workspace.refresh()
    qtbot.waitUntil(lambda: f"{best:.0f} MWp" in layout.itemById("figure").currentText())
    assert [layer.name() for layer in layout.itemById("map").layers()] == ["Wards: how sure"]


def test_unloading_after_the_layers_were_removed(window, demo, qtbot):
    plugin = classFactory(window)
    window.mainWindow = lambda: window
    for name in ("addPluginToMenu", "addToolBarIcon", "removePluginMenu", "removeToolBarIcon"):
        setattr(window, name, lambda *_: None)
    plugin.initProcessing = lambda: None  # the other tests keep the provider
    plugin.initGui()
    dock = plugin.show_dock()
    dock.open_study(demo.folder)
    qtbot.waitUntil(
        lambda: dock.tabs.count() == 4 and dock.results.roofs.inspector is not None,
        timeout=60_000,
    )
    dock.results.roofs.step_to_roof(1)
    dock.quadrats.drawing.square.click()
    QgsProject.instance().removeAllMapLayers()
    plugin.unload()
    qtbot.wait(500)
    assert window.canvas.mapTool() is None and not QgsProject.instance().count()


def test_tracing_erasing_and_an_own_layer(window, study, qtbot, tmp_path):
    add_quadrat(study, SQUARE)
    dock = window.open_study(study)
    tab, tools = dock.quadrats, dock.quadrats.panel_tools
    QApplication.setActiveWindow(window)
    dock.author_edit.setText("one")
    dock.workspace.canvas.zoom_to(SQUARE.centroid.bounds, 30)
    tools.trace.click()
    for corner in ((-20, -20), (20, -20), (20, 20)):
        window.click(*corner)
    (label,) = tab.quadrat.labels
    assert label.own and read_history(study)[-1].event.author == "one"
    tools.erase.click()
    window.click()
    assert not tab.quadrat.labels
    qtbot.keyClick(window.canvas, "z")
    window.wait_until_idle()
    assert tab.quadrat.labels == [label]

    path = write_vector(
        tmp_path / "mine.gpkg", [make_panel(1).geometry, shapely.box(9, 9, 9.0001, 9.0001)]
    )
    QgsProject.instance().addMapLayer(QgsVectorLayer(str(path), "mine"))
    dialog = tab.exchange.choose_own_layer()
    window.wait_until_idle()
    dialog.accept()
    window.wait_until_idle()
    assert len(tab.quadrat.labels) == 2 and tab.problem_list.item(0).text().endswith("m²")


def test_the_team_tab_assigns_work_imports_it_and_resolves_conflicts(
    window, study, qtbot, tmp_path, monkeypatch
):
    monkeypatch.setattr("earthpv_qgis.gui.workspace._POLL_INTERVAL_MS", 200)
    add_quadrat(study, SQUARE, "Old town")
    dock = window.open_study(study)
    dock.tabs.setCurrentWidget(tab := dock.team)
    window.wait_until_idle()
    dialog = tab.open_allocation_dialog()
    dialog.member_rows[0][1].setText("second")
    dialog.accept()
    window.wait_until_idle()
    assert [tab.tasks.topLevelItem(0).text(n) for n in (0, 1)] == ["second", "0 of 1 declared"]
    work_package = open_work_package(next(study.folder.glob("shares/*.zip")), tmp_path / "share")
    for copy, numbers in ((study, [0, 1]), (work_package, [2, 3, 4])):
        with copy.database.open() as transaction:
            transaction.change_labels([make_panel(n) for n in numbers])
    qtbot.waitUntil(lambda: len(dock.workspace.quadrats[0].labels) == 2, timeout=10_000)

    shutil.copy(work_package.database.path, study.folder / "study (conflicted copy).gpkg")
    qtbot.waitUntil(tab.copies_button.isVisible, timeout=10_000)
    window.import_from(study.folder / "study (conflicted copy).gpkg")
    assert tab.conflicts.list.item(0).text() == "Panels of Old town: mine 2, theirs 3"
    assert not tab.copies_button.isVisible() and dock.widget().minimumSizeHint().width() <= 400
    tab.conflicts.buttons[1].click()
    window.wait_until_idle()
    assert len(study.database.read_quadrats()[0].labels) == 3 and not tab.conflicts.isVisible()

    history = HistoryDialog(tab, dock.workspace)
    window.wait_until_idle()
    history.steps.setCurrentItem(history.steps.topLevelItem(0))
    history.before_button.click()
    window.wait_until_idle()
    assert len(study.database.read_quadrats()[0].labels) == 5


def test_keys_on_the_map_correct_the_roof_that_is_shown(window, study, village, qtbot):
    dock = window.open_study(add_orthophoto(add_town(study, village)))
    dock.tabs.setCurrentWidget(tab := dock.review)
    tab.draw_sample("capacity", 20, 1, block_count=0)
    window.wait_until_idle()
    dock.author_edit.setText("one")
    window.connect_layer_tree()
    QApplication.setActiveWindow(window)
    tab.toggle_session()
    window.wait_until_idle()
    tab.practice.skip.click()
    window.canvas.setFocus()
    window.press_keys("wn", window.canvas)
    tab.rating_panel.note.setText("for the third")
    window.press_keys("[u[[zn", window.canvas)
    review = Review.open(study.folder / "review-1")
    assert review.read_ratings().verdict.tolist() == ["no", "unclear"]
    assert tab.rating_panel.note.text() == "for the third" and not review.read_ratings().note.any()
    window.press_keys("z", window.canvas)
    assert "You said yes" in tab.rating_panel.prompt.text() and tab.rating_panel.state.panels

    window.addDockWidget(Qt.DockWidgetArea.RightDockWidgetArea, other := QDockWidget("other"))
    window.tabifyDockWidget(dock, other)
    window.wait_until_idle()
    other.raise_()
    window.wait_until_idle()
    window.press_keys("zn", window.canvas)
    assert review.read_ratings().verdict.tolist() == ["yes", "unclear"]
