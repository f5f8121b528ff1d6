"""The review's state machine, rating record and table schemas, without Qt."""

import subprocess
import sys
from dataclasses import fields, replace

import pandas as pd
import pytest
import shapely

from earthpv_qgis import capacity
from earthpv_qgis.core.enums import Verdict
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.storage.osm_files import build_osm_xml
from earthpv_qgis.survey.annotation_state import AnnotationState, Prompt
from earthpv_qgis.survey.clients.batch_files import read_response_file
from earthpv_qgis.survey.combined_sample import CombinedSample
from earthpv_qgis.survey.greg_estimator import GregEstimate
from earthpv_qgis.survey.imagery_dates import RatingImagery
from earthpv_qgis.survey.rating import TEXT_INPUTS, Rating
from earthpv_qgis.survey.rating_import import read_rating_files
from earthpv_qgis.survey.rating_queue import load_queue
from earthpv_qgis.survey.schema import BaselineSchema, ImputationSchema
from earthpv_qgis.survey.session import ReviewSession
from earthpv_qgis.survey.shown_imagery import ImageryProblem, ShownImagery
from earthpv_qgis.survey.traces import Presence
from tests import test_rating_areas
from tests.helpers import record_verdicts
from tests.test_rating_areas import PANEL, make_box_on_roof

review = test_rating_areas.review
DATE, BASELINE_DATE = "2026-06-01", "2024-06-01"


class FakeTool:
    def __init__(self):
        self.corners = []
        self.shown = ShownImagery("test", DATE)
        self.state = AnnotationState(self, lambda geometry: self.shown)

    def set_corners(self, corners):
        self.corners = corners

    def finish(self):
        if len(self.corners) >= 3:
            outline, self.corners = shapely.Polygon(self.corners), []
            self.state.add_outline(outline)


def start_session(review, baseline_date=""):
    tool = FakeTool()
    session = ReviewSession(review.directory, "one", "test", DATE, baseline_date=baseline_date)
    tool.state.set_session(session)
    return tool.state, tool


def read_records(review):
    rows = review.read_ratings().iterrows()
    return [Rating.from_value(row.dropna().to_dict()) for _, row in rows]


def test_the_state_machine_imports_no_qt():
    code = (
        "import sys, earthpv_qgis.survey.annotation_state\n"
        "assert not [name for name in sys.modules if name.startswith(('qgis', 'PyQt'))]"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_yes_asks_once_for_a_trace(review):
    state, _ = start_session(review)
    state.confirm_yes()
    assert state.prompt is Prompt.TRACE_PANELS and not read_records(review)
    state.confirm_yes()
    assert [(r.verdict, r.pv_m2) for r in read_records(review)] == [(Verdict.YES, None)]


def test_an_open_outline_blocks_no_and_is_closed_by_yes(review):
    state, tool = start_session(review)
    corners = list(shapely.points(make_box_on_roof(review, 0, 5, 5, 10, 4).exterior.coords[:4]))
    tool.set_corners(corners[:2])
    state.submit_verdict(Verdict.NO)
    assert state.prompt is Prompt.CONFLICTING_TRACES
    state.confirm_yes()
    assert state.prompt is Prompt.FINISH_OUTLINE and not read_records(review)
    tool.set_corners(corners)
    state.confirm_yes()
    assert read_records(review)[0].pv_m2 == pytest.approx(40, abs=0.1)


def test_undo_reverts_a_rejection_then_a_rating_then_its_outline(review):
    state, _ = start_session(review)
    outline = make_box_on_roof(review, 0, 5, 5, 10, 4)
    state.add_outline(outline)
    state.text_inputs["note"] = "shadow"
    state.confirm_yes()
    state.add_outline(make_box_on_roof(review, 1, 90, 90, 5, 5))
    assert state.prompt is Prompt.REJECTED_OUTLINE and "Roof 2" in state.prompt_value
    state.undo()
    assert state.prompt is Prompt.NONE and len(read_records(review)) == 1
    state.undo()
    assert (state.panels, state.text_inputs) == ([outline], {"note": "shadow"})
    assert not read_records(review)
    state.undo()
    assert not state.panels


def test_baseline_marks_are_stored_and_restored(review):
    state, _ = start_session(review, BASELINE_DATE)
    old, new = (make_box_on_roof(review, 0, 5, y, 10, height) for y, height in ((5, 4), (20, 2)))
    state.add_outline(old)
    state.add_outline(new)
    state.confirm_yes()
    assert state.shows_baseline and not read_records(review)
    state.pick_outline(new.centroid)
    assert state.prompt_value == pytest.approx(40, abs=0.1)
    state.confirm_yes()
    (rating,) = read_records(review)
    assert [rating.pv_m2, rating.pv_m2_before] == pytest.approx([60, 40], abs=0.1)
    state.go_to_previous()
    assert state.session.previous_rating == rating and state.prompt is Prompt.STORED_VERDICT
    assert [trace.presence for trace in state.editor.traces] == [Presence.BOTH, Presence.NEW]


@pytest.mark.parametrize("include_negatives, expected_m2", [(False, [None, None]), (True, [0])])
def test_negatives_get_a_baseline_step_on_request(review, include_negatives, expected_m2):
    state, _ = start_session(review, BASELINE_DATE)
    state.include_negatives = include_negatives
    for _ in range(2):
        state.submit_verdict(Verdict.NO)
    assert [rating.pv_m2_before for rating in read_records(review)] == expected_m2


def test_partial_imagery_takes_a_verdict_at_the_second_key_of_each_unit(review):
    state, tool = start_session(review)
    tool.shown = ShownImagery("clipped", DATE, is_partial=True)
    for stored_count in range(2):
        state.trace_whole_roof()
        state.update_imagery()  # as after each render
        assert state.prompt is Prompt.PARTIAL_IMAGERY and len(read_records(review)) == stored_count
        state.trace_whole_roof()
    assert [(r.verdict, r.imagery) for r in read_records(review)] == [(Verdict.YES, "clipped")] * 2


def test_each_date_needs_its_own_imagery(review):
    state, tool = start_session(review, BASELINE_DATE)
    state.trace_whole_roof()
    tool.shown = ShownImagery(problem=ImageryProblem.MISSING_PIXELS)
    state.submit_verdict(Verdict.NO)
    assert state.shows_baseline and not read_records(review)
    state.submit_verdict(Verdict.NO_IMAGERY)
    state.add_outline(state.session.unit.geometry)
    state.toggle_baseline()  # it would imply a yes on the blank map
    assert not state.shows_baseline and state.prompt is Prompt.IMAGERY_REQUIRED
    tool.shown = ShownImagery("not renewed", BASELINE_DATE)
    state.confirm_yes()
    stored = [(each.imagery, each.imagery_date, each.pv_m2_before) for each in read_records(review)]
    assert stored == [("test", DATE, None), ("not renewed", BASELINE_DATE, None)]


def test_a_refilled_queue_shares_no_review_object_with_the_session(review):
    state, _ = start_session(review)
    session = state.session
    for _ in range(12):
        state.trace_whole_roof()
    for _ in range(session.pending_count):
        state.submit_verdict(Verdict.NO_IMAGERY)
    queue = load_queue(review.directory, session.reviewer, session.queue_type)
    assert queue.review is not session.review and not session.pending_count
    session.set_queue(queue)
    assert session.is_rerating and session.pending_count == 12


def test_all_clients_produce_the_same_rating(review, tmp_path):
    roof = review.roofs.iloc[0]
    outline = make_box_on_roof(review, 0, 5, 5, 10, 4)
    texts = {name: f"a {name}" for name in TEXT_INPUTS}
    state, _ = start_session(review, BASELINE_DATE)
    state.session.rate_unit(Verdict.YES, panels=[outline], baseline_panels=[], **texts)
    (expected,) = read_records(review)

    tags = {"earthpv:id": roof.building_id, "earthpv:verdict": "yes"} | texts
    features = [(roof.geometry, tags), (outline, PANEL | {"earthpv:before": "no"})]
    (tmp_path / "a.osm").write_text(build_osm_xml(features))
    sheet = pd.read_csv(review.directory / "tiles" / "verdicts.csv")[:1]
    assert set(tags) <= set(sheet)
    areas = {"earthpv:pv_m2": expected.pv_m2, "earthpv:pv_m2_before": 0}
    sheet.assign(**tags, **areas).to_csv(tmp_path / "a.csv", index=False)
    imagery = RatingImagery("test", DATE, BASELINE_DATE)
    for name in ("a.osm", "a.csv"):
        (file,), _ = read_rating_files(review, [tmp_path / name], "one", imagery, SILENT)
        (actual,) = file.ratings.values()
        assert actual.pv_m2 == pytest.approx(expected.pv_m2, abs=0.2)
        assert replace(actual, source="", panels=expected.panels, pv_m2=expected.pv_m2) == expected


def test_every_field_of_a_rating_is_stored(review):
    examples = {"str": "text", "int": 2, "float | None": 1.5, "Verdict": Verdict.BRIGHT_ROOF}
    examples["bool"] = True
    rating = Rating(**{field.name: examples[field.type] for field in fields(Rating)})
    review.store_ratings([rating])
    assert read_records(review) == [rating]


def test_the_content_hash_of_a_file_equals_that_of_previous_releases(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("id,verdict,note,pv_m2,pv_m2_before\nb1,bright roof,it's,,0\nb2,,,5,\n")
    assert read_response_file(path).content_hash == "fd96902b5157db29"


OPTIONAL_COLUMNS = {"sppi_agrees", "square_fraction", "aerial_m2", "first_phase_probability"}


def test_the_combined_sample_has_exactly_the_declared_columns(review):
    roofs = CombinedSample.from_reviews([review]).roofs
    assert set(roofs) | OPTIONAL_COLUMNS == set(BaselineSchema.list_columns())


def test_the_estimator_input_has_exactly_the_declared_columns(review, tmp_path, monkeypatch):
    samples = []
    estimate = GregEstimate.from_sample

    def record_sample(sample, *arguments):
        samples.append(sample)
        return estimate(sample, *arguments)

    monkeypatch.setattr(GregEstimate, "from_sample", record_sample)
    record_verdicts(review, ["yes", "no"] * 6, pv_m2=[20, None] * 6)
    capacity(buildings=tmp_path / "b.gpkg", review=review.directory, output=tmp_path / "out")
    assert set(samples[0]) | OPTIONAL_COLUMNS == set(ImputationSchema.list_columns())


def test_a_stage_rejects_missing_and_undeclared_columns():
    table = pd.DataFrame(index=[0])
    with pytest.raises(TypeError, match=r"\['is_ignorable', 'typo'\]"):
        BaselineSchema.add_to(table, baseline_m2=1, baseline_date="", typo=True)
    typed = BaselineSchema.add_to(table, baseline_m2=1, baseline_date="", is_ignorable=0)
    assert typed.dtypes.tolist() == [float, typed.baseline_date.dtype, bool]
