"""A rating records the imagery that the map has rendered, and a blank map takes none."""

import io
from threading import Event

import numpy as np
import pytest
import shapely
from PIL import Image
from qgis.core import QgsProject, QgsRasterLayer
from qgis.PyQt.QtWidgets import QApplication, QComboBox, QLineEdit

from earthpv_qgis.core.enums import Design
from earthpv_qgis.core.imagery_source import ImagerySource, LicenceClass, SourceType
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.study.pipeline import draw_study_review
from earthpv_qgis.study.practice_roofs import PracticeRoof
from earthpv_qgis.survey.repository import Review
from tests import test_dock
from tests.helpers import UTM, make_box, write_vector
from tests.review_imagery import add_orthophoto, read_building_box, write_noise_raster

window = test_dock.window
pytestmark = pytest.mark.usefixtures("skip_josm_batches")


@pytest.fixture
def review(study, tmp_path):
    """A review of 12 roofs that are too far apart to share a tile."""
    roofs = [make_box(x, y, 20, 20) for x in range(0, 1200, 300) for y in range(0, 900, 300)]
    study.link_input("buildings", write_vector(tmp_path / "roofs.gpkg", roofs, UTM))
    return Review.open(draw_study_review(study, Design.CAPACITY, 12, 1, SILENT, block_count=0)[0])


def start_session(window, study):
    window.connect_layer_tree()
    dock = window.open_study(study)
    dock.tabs.setCurrentWidget(tab := dock.review)
    tab.reviewer.setText("one")
    window.wait_until_idle()
    QApplication.setActiveWindow(window)
    tab.start.click()
    window.wait_until_idle()
    return tab


def list_ratings(review):
    ratings = review.read_ratings()[["verdict", "imagery", "imagery_date"]]
    return list(ratings.itertuples(index=False, name=None))


def encode_tile(pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(stream, "PNG")
    return 200, stream.getvalue(), {"Content-Type": "image/png", "Cache-Control": "no-store"}


def test_slow_failed_and_placeholder_tiles_take_no_verdict(window, study, review, server, qtbot):
    picture = encode_tile(np.random.default_rng(0).integers(0, 256, (256, 256, 3)))
    replies, is_released = [picture], Event()
    server.answer = lambda request: is_released.wait(20) and replies[-1]
    server.latency_s = 0.02
    address = server.url + "/{z}/{x}/{y}.png"
    study.add_imagery_source(ImagerySource("tiles", SourceType.XYZ, address, LicenceClass.PRIVATE))
    tab = start_session(window, study)
    prompt = tab.rating_panel.prompt
    qtbot.keyClicks(tab, "nwub")
    assert "still loading" in prompt.text()
    is_released.set()
    window.wait_until_rendered()
    assert list_ratings(review) == [] and not tab.rating_panel.state.panels
    assert "not taken" in prompt.text()

    replies.append((404, b""))
    window.press_keys("nn")
    assert "gap" in prompt.text()
    replies.append(encode_tile(np.full((256, 256, 3), 204)))
    window.press_keys("in")
    assert "one plain colour" in prompt.text()
    assert list_ratings(review) == [("no", "tiles", ""), ("no_imagery", "", "")]


def test_each_roof_credits_the_source_that_drew_it(window, study, review):
    roofs = review.roofs.geometry
    add_orthophoto(study, "old", "2024-05-01", hole=roofs[4].buffer(1e-4))
    holes = shapely.union_all([roofs[1], roofs[4]]).buffer(1e-4)
    add_orthophoto(study, "new", "2026-05-01", hole=holes)
    add_orthophoto(study, "block", "2025-05-01", coverage=roofs[2].buffer(1e-4))
    tab = start_session(window, study)
    tab.rating_panel.date_edit.setText("2026-04-01")
    window.press_keys("nnnnn")
    assert "gap" in tab.rating_panel.prompt.text()
    assert list_ratings(review) == [
        ("no", "new", "2026-04-01"),
        ("no", "old", "2024-05-01"),
        ("no", "block", "2025-05-01"),
        ("no", "new", "2026-04-01"),
    ]
    for _ in range(2):
        tab.start.click()
        window.wait_until_idle()
    assert tab.rating_panel.bar.text() == "Roofs 4 / 12"
    tab.start.click()
    checked = QgsProject.instance().layerTreeRoot().checkedLayers()
    assert {"old", "new", "block"} <= {layer.name() for layer in checked}


def test_another_layer_is_credited_after_one_question(window, study, review, tmp_path):
    tab = start_session(window, add_orthophoto(study))
    root = QgsProject.instance().layerTreeRoot()
    root.findLayer(tab.workspace.layers.list_imagery_layers()[0]).setItemVisibilityChecked(False)
    window.press_keys("n")
    assert "no imagery here" in tab.rating_panel.prompt.text()
    path = write_noise_raster(tmp_path / "drone.tif", read_building_box(study))
    QgsProject.instance().addMapLayer(QgsRasterLayer(str(path), "drone"))
    window.press_keys("n")
    dialog = window.get_dialog()
    dialog.findChild(QComboBox).setCurrentText("Private")
    dialog.findChild(QLineEdit).setText("2026-02-03")
    dialog.accept()
    QApplication.setActiveWindow(window)
    assert list_ratings(review) == []
    window.press_keys("nn")
    assert list_ratings(review) == [("no", "drone", "2026-02-03")] * 2


def test_the_licence_class_picks_the_route(window, study, review, monkeypatch):
    chooser_calls = []
    monkeypatch.setattr(
        "earthpv_qgis.gui.review.tab.open_imagery_chooser", lambda *_: chooser_calls.append(1)
    )
    tab = start_session(window, study)
    assert chooser_calls and tab.start.text() == "Choose imagery…" and not tab.session

    add_orthophoto(study, "strict", licence_class=LicenceClass.OSM_ONLY)
    tab = start_session(window, study)
    assert tab.osm_panel.session and not tab.rating_panel.isVisible()

    roof = review.roofs.geometry[0]
    window.dock.tabs.setCurrentWidget(window.dock.quadrats)
    tab.workspace.canvas.zoom_to(roof.bounds, 20)
    window.wait_until_rendered()
    window.dock.quadrats.panel_tools.trace_tool.drawn.emit(roof)
    window.wait_until_idle()
    assert "only be traced into OpenStreetMap" in window.get_messages()
    with study.database.open() as transaction:
        assert not transaction.read_labels(roof)

    tab = start_session(window, add_orthophoto(study, hole=roof.buffer(1e-4)))
    window.press_keys("ni")  # the strict source must not show through the gap
    assert tab.route.count() == 2 and list_ratings(review) == [("no_imagery", "", "")]


def test_practice_takes_no_answer_on_a_blank_map(window, study, review, monkeypatch):
    roofs = [PracticeRoof(outline, []) for outline in review.roofs.geometry[:2]]
    monkeypatch.setattr("earthpv_qgis.gui.review.tab.select_practice_roofs", lambda _: roofs)
    tab = start_session(window, add_orthophoto(study, hole=roofs[0].outline.buffer(1e-4)))
    window.answer_page(tab.practice.view)
    assert tab.practice.answer.text().startswith("1 of 1 right")
