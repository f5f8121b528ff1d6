"""The keys that flip, brighten and shift the imagery, and hide the outlines."""

import numpy as np
import pytest
import shapely
from qgis.PyQt.QtCore import QPoint, Qt

from earthpv_qgis.geometry.geodesy import LocalProjection
from earthpv_qgis.survey.rating import decode_outlines
from tests import test_dock, test_dock_rated_imagery
from tests.review_imagery import add_orthophoto
from tests.test_dock_rated_imagery import list_ratings, start_session
from tests.test_prefetching import to_array

window = test_dock.window
review = test_dock_rated_imagery.review
pytestmark = pytest.mark.usefixtures("skip_josm_batches")


def press_shifted_keys(window, keys):
    for key in keys:
        window.wait_until_rendered()
        window.qtbot.keyClick(window.dock.review, key, Qt.KeyboardModifier.ShiftModifier)


def grab_map(window):
    window.wait_until_rendered()
    return to_array(window.canvas.viewport().grab().toImage())


def count_outline_pixels(window):
    return (grab_map(window) == [0x00, 0xD4, 0xFF]).all(axis=2).sum()


def test_a_flip_lasts_for_one_roof_and_the_rating_stores_its_source(window, study, review):
    add_orthophoto(study, "old", "2024-05-01")
    start_session(window, add_orthophoto(study, "new", "2026-05-01"))
    window.press_keys("qnnqqn")
    assert list_ratings(review) == [("no", "old", "2024-05-01"), *[("no", "new", "2026-05-01")] * 2]


def test_brightening_and_hiding_change_only_the_picture(window, study, review):
    roofs = review.roofs.geometry
    tab = start_session(window, add_orthophoto(study, hole=roofs[1].buffer(1e-4)))
    assert count_outline_pixels(window) > 100
    window.press_keys("s")
    original = grab_map(window)
    assert count_outline_pixels(window) == 0
    window.press_keys("aa")
    is_bright = original > 64
    expected = 255 * np.sqrt(original[is_bright] / 255)
    assert abs(grab_map(window)[is_bright] - expected).max() <= 2
    window.press_keys("nn")
    assert len(list_ratings(review)) == 1 and "gap" in tab.rating_panel.prompt.text()
    assert count_outline_pixels(window) > 100
    tab.start.click()
    assert tab.map.brightness_level == 0


def test_traces_on_shifted_imagery_are_stored_in_the_frame_of_the_footprints(window, study, review):
    tab = start_session(window, add_orthophoto(study))
    canvas, state = tab.workspace.canvas, tab.rating_panel.state
    roof = tab.session.unit.geometry
    projection = LocalProjection.from_box(roof.bounds)

    def trace_rectangle(corners_m):
        """Click where the map shows `corners_m` now, and return those pixels."""
        window.wait_until_rendered()
        pixels = canvas.to_pixels(projection.to_lonlat(shapely.multipoints(corners_m)))
        for x, y in shapely.get_coordinates(pixels).round().astype(int).tolist():
            viewport = window.canvas.viewport()
            window.qtbot.mouseClick(viewport, Qt.MouseButton.LeftButton, pos=QPoint(x, y))

    trace_rectangle([(0, 4), (4, 4), (4, 8)])
    first_pixels = canvas.to_pixels(state.panels[0])
    press_shifted_keys(window, "ddddww")  # the imagery shows the roof 2 m east and 1 m north
    assert canvas.to_pixels(state.panels[0]).hausdorff_distance(first_pixels) < 0.1
    assert "2.2 m" in tab.rating_panel.imagery_controls.offset_label.text()
    trace_rectangle([(0, -8), (4, -8), (4, -4)])
    window.press_keys("y")
    stored = np.array(decode_outlines(review.read_ratings().panels[0]))
    expected = np.array([(-2, 3, 2, 7), (0, -8, 4, -4)])
    assert shapely.bounds(projection.to_metres(stored)) == pytest.approx(expected, abs=0.2)

    offsets, layer_id = tab.renderer.offsets, tab.map.layer_id
    near, far = (projection.to_lonlat(shapely.Point(x, 0)) for x in (900, 1100))
    restarted = type(offsets)()
    assert any(restarted.get_offset(layer_id, near))
    assert not any(restarted.get_offset(layer_id, far))
    window.press_keys("z")
    assert any(canvas.offset)
    press_shifted_keys(window, "q")
    assert not any(canvas.offset) and not any(type(offsets)().get_offset(layer_id, near))
