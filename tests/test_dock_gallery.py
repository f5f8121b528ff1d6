"""The gallery in the real dock: keys, mouse, imagery rules and the hand-over to tracing."""

import sqlite3
from contextlib import closing

import pytest
from qgis.PyQt.QtCore import Qt
from qgis.PyQt.QtWidgets import QApplication

from earthpv_qgis.gui.review.view_renderer import GAP_COLOUR
from tests import test_dock, test_dock_rated_imagery
from tests.review_imagery import add_orthophoto

window = test_dock.window
review = test_dock_rated_imagery.review
pytestmark = pytest.mark.usefixtures("skip_josm_batches")


def start_gallery(window, study, looks_back_at_noes=False):
    window.connect_layer_tree()
    dock = window.open_study(study)
    dock.tabs.setCurrentWidget(tab := dock.review)
    tab.one_at_a_time.setChecked(False)
    tab.baseline.include_negatives.setChecked(looks_back_at_noes)
    tab.reviewer.setText("one")
    window.wait_until_idle()
    QApplication.setActiveWindow(window)
    tab.start.click()
    window.wait_until_idle()
    return tab


def read_verdicts(review):
    return review.read_ratings().set_index("building_id").verdict.to_dict()


def test_marks_open_for_tracing_and_undo_returns_to_the_page(window, study, review, qtbot):
    tab = start_gallery(window, add_orthophoto(study, date="2025-05-01"))
    qtbot.waitUntil(lambda: tab.gallery.is_ready)
    view, page = tab.gallery.view, tab.session.page
    first, second, third, *others = (cell.roof for cell in page.cells)
    assert view.isVisible() and not tab.rating_panel.isVisible()
    position = view.get_cell_rect(page.cells[1]).center().toPoint()
    qtbot.mouseClick(view, Qt.MouseButton.RightButton, pos=position)
    window.answer_page(view, "13z")
    expected = dict.fromkeys((roof.unit_id for roof in (third, *others)), "no")
    assert read_verdicts(review) == expected | {first.unit_id: "yes", second.unit_id: "unclear"}
    assert set(review.read_ratings().imagery_date) == {"2025-05-01"}
    assert tab.rating_panel.isVisible() and not view.isVisible() and tab.session.is_marked
    window.press_keys("  ")  # a doubled key
    assert tab.session.rating_key == first.key
    window.press_keys("wn")
    stored = review.read_ratings().set_index("building_id")
    assert stored.pv_m2[first.unit_id] == pytest.approx(400, rel=0.01)
    assert stored.verdict[second.unit_id] == "no" and set(stored.page) == {page.page_id}
    window.wait_until_idle()
    assert tab.session.page is not page
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("earthpv_qgis.gui.review.gallery_view.MIN_DISPLAY_S", 60)
        qtbot.keyClicks(tab, " z")  # nobody has seen the next page yet
    assert tab.session.page is page and not read_verdicts(review)
    window.answer_page(view)
    assert tab.session.rating_key == first.key and len(tab.rating_panel.state.panels) == 1


def test_a_blank_or_covered_cell_never_becomes_a_no(window, study, review, qtbot):
    blank = review.roofs.iloc[0]
    tab = start_gallery(window, add_orthophoto(study, hole=blank.geometry.buffer(1e-4)))
    view = tab.gallery.view
    qtbot.waitUntil(lambda: view.is_ready)
    (cell,) = (each for each in view.page.cells if each.roof.unit_id == blank.building_id)
    centre = view.get_cell_rect(cell).center().toPoint()
    assert view.grab().toImage().pixelColor(centre).name() == GAP_COLOUR
    qtbot.keyClicks(tab, "f ")  # Space only closes the enlarged roof
    tab.renderer.reload()
    qtbot.keyClicks(tab, " ")
    assert not read_verdicts(review) and "Not stored" in tab.gallery.prompt.text()
    window.answer_page(view)
    stored = review.read_ratings().set_index("building_id")
    assert stored.loc[blank.building_id, ["verdict", "imagery"]].tolist() == ["no_imagery", ""]
    assert set(stored.verdict.drop(blank.building_id)) == {"no"}
    assert tab.session.rating_key == (blank.building_id, 1)


def test_a_page_waits_for_a_busy_database(window, study, review, qtbot):
    tab = start_gallery(window, add_orthophoto(study))
    page = tab.session.page
    with closing(sqlite3.connect(review.directory / "review.gpkg")) as db:
        db.execute("BEGIN IMMEDIATE")
        window.answer_page(tab.gallery.view)
        assert tab.session.page is page and "Waiting" in tab.gallery.prompt.text()
    qtbot.waitUntil(lambda: tab.session.page is not page)
    assert set(read_verdicts(review)) == {key[0] for key in page.cell_keys}


@pytest.mark.parametrize("looks_back_at_noes", [False, True])
def test_the_earlier_imagery_is_asked_for(window, study, review, looks_back_at_noes):
    earlier = add_orthophoto(study, "then", "2024-06-01").read_settings().imagery_sources[0]
    study.set_imagery_sources([])
    study.update_settings(baseline_source=earlier.to_document())
    tab = start_gallery(window, add_orthophoto(study, "now", "2026-06-01"), looks_back_at_noes)
    if looks_back_at_noes:
        assert tab.session.page is None
        window.press_keys("nn")
    else:
        window.answer_page(tab.gallery.view, "1")
        window.press_keys("wn")
    assert review.read_ratings().pv_m2_before.dropna().tolist() == [0]
