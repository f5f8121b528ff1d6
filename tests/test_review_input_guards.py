"""Input that must not store a wrong rating: imagery gaps, doubled keys and cancelled tools."""

from dataclasses import replace
from functools import partial

import pytest
import shapely

from earthpv_qgis.core.enums import Verdict
from earthpv_qgis.survey.outline_editor import OutlineEditor
from earthpv_qgis.survey.rating import AUDIT_INDEX
from tests import test_annotation_state, test_dock, test_dock_rated_imagery, test_dock_tracing
from tests.review_imagery import add_orthophoto
from tests.test_dock_gallery import read_verdicts
from tests.test_dock_rated_imagery import start_session
from tests.test_dock_tracing import Pointer, assert_boxes, to_lonlat

pytestmark = pytest.mark.usefixtures("skip_josm_batches")
window = test_dock.window
review = test_dock_rated_imagery.review
roof_study = test_dock_tracing.roof_study
roof_review = test_dock_tracing.review


@pytest.fixture
def long_debounce(monkeypatch):
    monkeypatch.setattr("earthpv_qgis.gui.review.rating_panel._DEBOUNCE_S", 60)


def test_a_half_covered_roof_is_nonresponse_also_after_zooming(window, roof_study, roof_review):
    roof_study.set_imagery_sources([])
    add_orthophoto(roof_study, "clipped", hole=to_lonlat(shapely.box(0, -40, 40, 40)))
    tab = start_session(window, roof_study)
    window.press_keys("nnww")
    tab.workspace.canvas.zoom_to(to_lonlat(shapely.Point(-14, 0)).bounds, 2)
    window.press_keys("nn")
    assert not read_verdicts(roof_review) and "gap" in tab.rating_panel.prompt.text()
    window.press_keys("i")
    assert list(read_verdicts(roof_review).values()) == ["no_imagery"]


@pytest.mark.parametrize("keys", ["  ", "y "])
def test_a_doubled_key_does_not_rate_the_next_roof(window, study, review, long_debounce, keys):
    tab = start_session(window, add_orthophoto(study))
    window.wait_until_rendered()
    tab.rating_panel.add_outline(tab.session.unit.geometry)
    window.press_keys(keys)
    assert list(read_verdicts(review).values()) == ["yes"]
    tab.rating_panel.add_outline(tab.session.unit.geometry)
    window.press_keys(" ")
    assert list(read_verdicts(review).values()) == ["yes", "yes"]


def test_a_doubled_key_does_not_answer_the_baseline(window, study, review, long_debounce):
    earlier = add_orthophoto(study, "then", "2024-06-01").read_settings().imagery_sources[0]
    study.set_imagery_sources([])
    study.update_settings(baseline_source=earlier.to_document())
    tab = start_session(window, add_orthophoto(study, "now", "2026-06-01"))
    window.wait_until_rendered()
    tab.rating_panel.add_outline(tab.session.unit.geometry)
    window.press_keys("  ")
    assert tab.rating_panel.state.shows_baseline and not read_verdicts(review)


@pytest.mark.parametrize("verdict", [Verdict.YES, Verdict.UNCLEAR])
def test_space_keeps_a_reopened_verdict_without_traces(review, verdict):
    state, _ = test_annotation_state.start_session(review)
    state.submit_verdict(verdict)
    state.go_to_previous()
    state.confirm_view()
    assert list(read_verdicts(review).values()) == [verdict] and not state.session.previous_rating


@pytest.mark.parametrize("is_traced", [False, True])
def test_cancelled_points_leave_the_traces_unchanged(review, is_traced):
    state, _ = test_annotation_state.start_session(review)
    if is_traced:
        state.add_outline(state.session.unit.geometry)
    traces = state.editor.traces
    for cancel in state.toggle_marking, partial(state.edit_outlines, OutlineEditor.cancel_editing):
        state.toggle_marking()
        cancel()
        assert state.editor.traces == traces and not state.editor.is_marking
    state.toggle_marking()
    state.close_outline()
    state.confirm_view()
    assert review.read_ratings().pv_m2.tolist() == [0]


def test_the_auditor_drags_a_side_and_no_diagonal(window, roof_study, roof_review):
    tab, pointer = start_session(window, roof_study), Pointer(window)
    session, panel = tab.session, tab.rating_panel
    session.set_queue(replace(session.queue, keys=((session.unit.name, AUDIT_INDEX),)))
    panel.dispatch(panel.state.load_unit)
    window.wait_until_rendered()
    pointer.drag((-18, -13), (-8, -13))
    pointer.click((-12, -9))
    assert_boxes(panel.state.panels, (-18, -13, -8, -9))
    pointer.drag((0, 0), (10, 8))
    assert len(panel.state.panels) == 1 and len(panel.tool.corners) == 2
