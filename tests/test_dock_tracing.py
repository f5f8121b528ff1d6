"""Drawing, editing, repeating and estimating outlines with the mouse and keys of the real dock."""

import numpy as np
import pytest
import shapely
from qgis.PyQt.QtCore import QEvent, QPointF, Qt
from qgis.PyQt.QtGui import QMouseEvent
from qgis.PyQt.QtWidgets import QApplication
from shapely import affinity

from earthpv_qgis.core.enums import Design
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.geometry.geodesy import LocalProjection, compute_area_m2
from earthpv_qgis.study.pipeline import draw_study_review
from earthpv_qgis.survey.area_estimates import PointGrid
from earthpv_qgis.survey.repository import Review
from tests import test_dock
from tests.helpers import SQUARE, add_quadrat, write_vector
from tests.review_imagery import add_orthophoto
from tests.test_dock_rated_imagery import start_session

pytestmark = pytest.mark.usefixtures("skip_josm_batches")
window = test_dock.window
PROJECTION = LocalProjection(*SQUARE.centroid.coords[0])
LEFT, NO_BUTTON = Qt.MouseButton.LeftButton, Qt.MouseButton.NoButton


def to_lonlat(shape):
    """Convert from the roof's axes, in metres, which are turned by 30°."""
    return PROJECTION.to_lonlat(affinity.rotate(shape, 30, (0, 0)))


class Pointer:
    """Mouse and keyboard input at positions on the roof's axes."""

    def __init__(self, window):
        self.window = window

    def send_event(self, event_type, position, button=LEFT):
        pixel = self.window.dock.workspace.canvas.to_pixels(to_lonlat(shapely.Point(position)))
        point = QPointF(round(pixel.x), round(pixel.y))
        event = QMouseEvent(event_type, point, button, button, Qt.KeyboardModifier.NoModifier)
        QApplication.sendEvent(self.window.canvas.viewport(), event)

    def move_to(self, position):
        self.send_event(QEvent.Type.MouseMove, position, NO_BUTTON)

    def drag(self, start, end):
        self.send_event(QEvent.Type.MouseButtonPress, start)
        self.move_to(end)
        self.send_event(QEvent.Type.MouseButtonRelease, end)

    def click(self, *positions):
        for position in positions:
            self.drag(position, position)

    def press_key(self, key, modifier=Qt.KeyboardModifier.NoModifier):
        self.window.wait_until_rendered()
        self.window.qtbot.keyClick(self.window.canvas, key, modifier)


def assert_boxes(outlines, *boxes):
    assert len(outlines) == len(boxes)
    for outline, box in zip(outlines, boxes, strict=True):
        shapes = PROJECTION.to_metres(np.array([outline, to_lonlat(shapely.box(*box))]))
        assert shapely.hausdorff_distance(*shapes) < 0.4


@pytest.fixture
def roof_study(study, tmp_path):
    """A study of one roof of 40 m by 30 m."""
    path = write_vector(tmp_path / "roof.gpkg", [to_lonlat(shapely.box(-20, -15, 20, 15))])
    study.link_input("buildings", path)
    return add_orthophoto(study)


@pytest.fixture
def review(roof_study):
    directory, _ = draw_study_review(roof_study, Design.CAPACITY, 1, 1, SILENT, block_count=0)
    return Review.open(directory)


def test_outlines_are_dragged_edited_repeated_and_undone(window, roof_study, review):
    tab, pointer = start_session(window, roof_study), Pointer(window)
    state = tab.rating_panel.state
    window.wait_until_rendered()
    pointer.drag((-18, -13), (-8, -11))
    pointer.move_to((-13, -8))
    pointer.press_key("r")
    pointer.press_key("r")
    pointer.move_to((-13, 12))
    pointer.press_key(Qt.Key.Key_R, Qt.KeyboardModifier.ShiftModifier)
    rows = [(-18, y - 1, -8, y + 1) for y in range(-12, 13, 4)]
    assert_boxes(state.panels, *rows)
    pointer.press_key("z")
    assert_boxes(state.panels, *rows[:3])

    pointer.click((-13, -8))
    pointer.press_key("x")
    pointer.drag((-13, -12), (7, -12))
    assert_boxes(state.panels, (2, -13, 12, -11), rows[2])
    pointer.drag((12, -11), (12, -7))
    assert compute_area_m2(state.panels[0]) == pytest.approx(40, rel=0.1)

    for _ in range(2):  # the draft keeps the edits, and their history
        tab.toggle_session()
        window.wait_until_idle()
    for _ in range(3):
        pointer.press_key("z")
    assert_boxes(state.panels, *rows[:3])
    pointer.press_key("4")
    pointer.click((0, 0), (10, 0), (10, 8))
    pointer.press_key(Qt.Key.Key_Return)
    assert len(state.panels) == 4
    pointer.press_key(" ")
    assert review.read_ratings().pv_m2.tolist() == pytest.approx([3 * 20 + 40], rel=0.1)


def test_a_roof_is_measured_by_a_cover_and_then_by_points(window, roof_study, review):
    tab, pointer = start_session(window, roof_study), Pointer(window)
    state = tab.rating_panel.state
    for key in "c42 ":
        pointer.press_key(key)
    (rating,) = review.read_ratings().itertuples()
    assert (rating.panels, rating.mountings) == ("", "rows")
    expected_m2 = [480, 480, 0.25 * 0.24**0.5 * 1200]
    assert [rating.pv_m2, rating.judged_m2, rating.pv_sd_m2] == pytest.approx(expected_m2, rel=1e-3)

    window.wait_until_idle()
    for key in "zzzg":
        pointer.press_key(key)
    (trace,) = state.editor.traces
    assert isinstance(trace.estimate, PointGrid) and not trace.estimate.hits
    for key in "zg":
        pointer.press_key(key)
    assert state.editor.traces == (trace,)
    points = list(trace.estimate.list_points(trace.outline).values())
    xy = shapely.get_coordinates(
        affinity.rotate(PROJECTION.to_metres(shapely.MultiPoint(points)), -30, (0, 0))
    )
    border_x = max(range(-10, 0), key=lambda x: np.abs(xy[:, 0] - x).min())
    pointer.drag((-24, -19), (border_x, 19))
    pointer.click(xy[xy[:, 0].argmax()])
    pointer.press_key(" ")
    expected_m2 = ((xy[:, 0] < border_x).sum() + 1) * 44 * 34 / 40
    assert review.read_ratings().pv_m2.tolist() == pytest.approx([expected_m2], rel=1e-3)


def test_the_mapper_drags_repeats_moves_and_deletes_labels(window, roof_study):
    add_quadrat(roof_study, SQUARE)
    window.connect_layer_tree()
    dock, pointer = window.open_study(roof_study), Pointer(window)
    dock.tabs.setCurrentWidget(tab := dock.quadrats)
    QApplication.setActiveWindow(window)
    dock.workspace.canvas.zoom_to(SQUARE.centroid.bounds, 30)
    tab.panel_tools.trace.click()

    def list_outlines():
        window.wait_until_idle()
        return sorted((label.geometry for label in tab.quadrat.labels), key=lambda g: g.centroid.y)

    assert not list_outlines()
    rows = [(-18, -13, -8, -11), (-18, -9, -8, -7)]
    pointer.drag((-18, -13), (-8, -11))
    pointer.move_to((-13, -8))
    pointer.press_key("r")
    assert_boxes(list_outlines(), *rows)
    pointer.drag((-13, -8), (-13, 0))
    assert_boxes(list_outlines(), rows[0], (-18, -1, -8, 1))
    pointer.click((-13, -12))
    pointer.press_key(Qt.Key.Key_Delete)
    assert_boxes(list_outlines(), (-18, -1, -8, 1))
    for key in "zz":
        pointer.press_key(key)
    assert_boxes(list_outlines(), *rows)
