"""Whole arrays, dates, mountings, blocks and the audit in the Review tab."""

import shutil

import pytest
import shapely
from qgis.PyQt.QtCore import Qt
from qgis.PyQt.QtWidgets import QApplication, QComboBox

from earthpv_qgis.core.enums import Mounting, Verdict
from earthpv_qgis.core.errors import InputError
from earthpv_qgis.core.imagery_source import ImagerySource
from earthpv_qgis.geometry.geodesy import LocalProjection
from earthpv_qgis.gui.results.input_preview import PolygonLayerBox
from earthpv_qgis.study.capacity_settings import ReportSettings
from earthpv_qgis.study.practice_roofs import (
    _read_practice_roofs,
    select_practice_roofs,
    write_practice_roofs,
)
from earthpv_qgis.study.quadrat_mapping import make_traced_label
from earthpv_qgis.survey.annotation_state import Prompt
from earthpv_qgis.survey.clients.josm import write_practice_batch
from earthpv_qgis.survey.drafts import DRAFT_DIRECTORY
from earthpv_qgis.survey.outline_editor import OutlineEditor
from earthpv_qgis.survey.rating import AUDIT_INDEX
from earthpv_qgis.survey.repository import Review
from earthpv_qgis.survey.shown_imagery import ImageryProblem, ShownImagery
from earthpv_qgis.workflows.reviews.draw import draw_review
from tests import test_dock
from tests.helpers import UTM, make_box, write_vector
from tests.review_imagery import add_orthophoto
from tests.shared_fixtures import build_once
from tests.test_annotation_state import BASELINE_DATE, DATE, read_records, start_session
from tests.towns import add_town

window = test_dock.window
pytestmark = pytest.mark.usefixtures("skip_josm_batches")


def make_outline(unit, x, y, width, height):
    """Return a rectangle whose south-west corner is `x`, `y` metres from the centre of `unit`."""
    projection = LocalProjection.from_box(unit.geometry.bounds)
    return projection.to_lonlat(shapely.box(x, y, x + width, y + height))


def write_terraces(directory):
    """Write 20 pairs of adjoining roofs, each 10 m by 20 m."""
    corners = [
        (x + dx, y) for x in range(0, 500, 100) for y in range(0, 400, 100) for dx in (0, 10)
    ]
    return write_vector(directory / "b.gpkg", [make_box(*xy, 10, 20) for xy in corners], UTM)


def draw_reviews(directory):
    buildings = write_terraces(directory)
    draw_review(buildings=buildings, output=directory / "roofs", block_count=0)
    draw_review(buildings=buildings, output=directory / "blocks", design="blocks", block_count=3)
    return directory


@pytest.fixture
def reviews(tmp_path_factory, tmp_path):
    template = build_once(tmp_path_factory, "terrace_reviews", draw_reviews)
    return shutil.copytree(template, tmp_path / "reviews")


def store_label(study, outline):
    with study.database.open() as transaction:
        transaction.change_labels([make_traced_label(outline)])


def test_an_array_across_two_roofs_is_stored_whole_with_its_class(reviews):
    review = Review.open(reviews / "roofs")
    state, _ = start_session(review)
    roof = state.session.unit
    array = make_outline(roof, -20, -2, 40, 4)  # covers 40 m² of either roof
    rows = [make_outline(roof, -2, y, 4, 1) for y in (4, 6, 8)]
    state.add_outline(array)
    assert (state.prompt_value, state.traced_m2) == pytest.approx((80, 160), rel=0.01)
    state.set_mounting(Mounting.FLUSH)
    for row in rows:
        state.add_outline(row)
    state.set_mounting(Mounting.ROWS)
    state.pick_outline(rows[0].centroid)
    state.edit_outlines(OutlineEditor.delete_active)
    state.undo()
    state.pick_outline(rows[1].centroid)
    state.set_mounting(Mounting.ROWS)
    state.submit_verdict(Verdict.NO_IMAGERY)
    assert state.prompt is Prompt.CONFLICTING_TRACES
    state.submit_verdict(Verdict.WRONG_FOOTPRINT)
    (rating,) = read_records(review)
    assert (rating.verdict, rating.mountings) == (Verdict.WRONG_FOOTPRINT, "flush,rows,,rows")
    assert rating.pv_m2 == pytest.approx(92, rel=0.01)
    state.go_to_previous()
    assert [trace.mounting for trace in state.editor.traces][1:3] == [
        Mounting.ROWS,
        None,
    ]


def test_a_view_without_imagery_does_not_count_as_seen(reviews):
    review = Review.open(reviews / "blocks")
    state, tool = start_session(review)
    last_index = len(state.sweep.views) - 1
    for _ in range(last_index):
        state.submit_verdict(Verdict.NO)
    imagery, tool.shown = tool.shown, ShownImagery(problem=ImageryProblem.MISSING_PIXELS)
    state.submit_verdict(Verdict.NO)
    state.move_view(1)
    assert state.sweep.index == last_index and state.prompt is Prompt.IMAGERY_REQUIRED
    state.move_view(-1)
    tool.shown = imagery
    state.submit_verdict(Verdict.NO)
    assert state.sweep.index == last_index and not read_records(review)


def test_the_date_changes_between_ratings_and_a_correction_keeps_its_own(reviews):
    review = Review.open(reviews / "roofs")
    state, _ = start_session(review)
    state.submit_verdict(Verdict.NO)
    state.imagery_date = "no date"
    with pytest.raises(InputError, match="not a date"):
        state.submit_verdict(Verdict.NO)
    state.imagery_date = "3.2.2022"
    state.submit_verdict(Verdict.NO)
    state.go_to_rank(1)
    assert state.imagery_date == DATE
    state.submit_verdict(Verdict.UNCLEAR)
    state.go_to_rank(2)
    state.imagery_date = "2021-01-01"
    state.submit_verdict(Verdict.NO)
    state.submit_verdict(Verdict.NO)
    assert review.read_ratings().imagery_date.tolist() == [DATE, "2021-01-01", "2022-02-03"]


def test_a_block_is_swept_before_its_verdict_and_its_draft_outlasts_a_restart(reviews):
    review = Review.open(reviews / "blocks")
    state, _ = start_session(review, BASELINE_DATE)
    block = state.session.unit
    state.confirm_yes()
    state.confirm_yes()
    assert state.prompt is Prompt.TRACE_REQUIRED
    half_width_m = (
        LocalProjection.from_box(block.geometry.bounds).to_metres(block.geometry).bounds[2]
    )
    inner, crossing = (
        make_outline(block, 0, 0, 10, 5),
        make_outline(block, half_width_m - 4, 0, 9, 5),
    )
    state.add_outline(inner)
    state.add_outline(crossing)
    state.set_mounting(Mounting.ROWS_WITH_GAPS)
    state.save_draft()

    state, _ = start_session(review, BASELINE_DATE)
    assert state.panels == [inner, crossing]
    for index in range(1, len(state.sweep.views)):
        state.confirm_yes()
        assert state.sweep.index == index and not state.shows_baseline
    state.confirm_yes()
    state.pick_outline(inner.centroid)
    state.confirm_yes()
    (rating,) = read_records(review)
    assert (rating.pv_m2, rating.pv_m2_before) == pytest.approx((70, 20), rel=0.01)
    assert rating.mountings == "rows_with_gaps,rows_with_gaps"
    assert not list((review.directory / DRAFT_DIRECTORY).iterdir())
    state.undo()
    assert state.panels == [inner, crossing] and state.session.progress.blocks == (0, 3)


def test_a_draft_outlasts_a_new_wave_and_is_ignored_if_damaged(reviews):
    review = Review.open(reviews / "roofs")
    state, _ = start_session(review)
    state.add_outline(make_outline(state.session.unit, 0, 0, 3, 3))
    state.set_session(None)
    draw_review(buildings=reviews / "b.gpkg", extend=review.directory, roofs=0, block_count=2)
    assert len(start_session(review)[0].panels) == 1
    (path,) = (review.directory / DRAFT_DIRECTORY).iterdir()
    path.write_text(path.read_text().replace("POLYGON", "POLY"))
    assert start_session(review)[0].panels == []


def test_the_default_path_leads_through_roofs_blocks_and_the_audit_to_a_total(
    window, study, qtbot, tmp_path
):
    study.link_input("buildings", write_terraces(tmp_path))
    dock = window.open_study(add_orthophoto(study))
    dock.tabs.setCurrentWidget(tab := dock.review)
    panel = tab.rating_panel
    tab.open_draw_form()
    window.get_dialog().accept()
    window.wait_until_idle()
    review = Review.open(study.folder / "review-1")
    tab.reviewer.setText("one")
    window.connect_layer_tree()
    QApplication.setActiveWindow(window)
    tab.toggle_session()
    window.wait_until_idle()
    assert panel.bar.text() == f"Roofs 0 / 40  ·  Blocks 0 / {len(review.blocks)}"
    window.press_keys("d")
    qtbot.keyClicks(panel.date_edit, "2025-03")
    qtbot.keyClick(panel.date_edit, Qt.Key.Key_Return)

    field_array = make_outline(review.blocks.iloc[0], -15, -15, 30, 30)
    store_label(study, field_array)
    pv_block_id = review.blocks.building_id[0]

    def rate_queue(array_width_m):
        """Rate until nothing is left, and return the rating index of each step."""
        indices = []
        while (session := tab.session).pending_count:
            unit = session.unit
            has_pv = unit.name == pv_block_id if session.is_block else unit["rank"] % 4 == 0
            indices.append(key := session.rating_key)
            if not session.needs_traces:
                assert not panel.state.panels and not panel.tool.is_enabled
                assert "second" not in panel.status.text().lower()
                while session.rating_key == key:
                    window.press_keys("y" if has_pv else "n")
            elif session.is_block and session.can_be_mapped:
                window.press_keys("m")
                qtbot.waitUntil(lambda: panel.state.prompt is Prompt.MAPPED_AREA)
                window.press_keys("m")
            elif has_pv:
                assert not panel.state.panels
                array = make_outline(unit, -3, -5, array_width_m, 10)
                panel.add_outline(field_array if session.is_block else array)
                window.press_keys("1" + "v" * len(panel.state.sweep.views) + "y")
            else:
                window.press_keys("n")
            assert session.rating_key != key, panel.prompt.text()
            if not session.pending_count:
                window.wait_until_idle()
        return [index for _, index in indices]

    assert set(rate_queue(6)) == {1, 2}
    assert "Another person" in panel.status.text() and panel.run_button.isVisible()
    assert dock.widget().minimumSizeHint().width() <= 400
    stored = review.read_ratings().query("look == 1").set_index("building_id")
    assert set(stored.imagery_date) == {"2025-03-15"}
    assert stored.measured_from[pv_block_id] == "panel_layer"
    assert stored.pv_m2[pv_block_id] == pytest.approx(900, rel=0.01)

    panel.audit_button.click()
    window.wait_until_idle()
    tab.reviewer.setText("two")
    tab.toggle_session()
    window.wait_until_idle()
    assert not tab.practice.isVisible()  # every yes is due for the audit, so none may be shown
    assert set(rate_queue(5)) == {AUDIT_INDEX} and not panel.audit_button.isVisible()
    panel.run_button.click()
    qtbot.waitUntil(lambda: "MWp" in dock.results.total_label.text(), timeout=30_000)
    assert dock.tabs.currentWidget() is dock.results and not dock.results.review_actions.isVisible()
    dock.tabs.setCurrentWidget(dock.team)
    window.wait_until_idle()
    assert dock.team.quality.topLevelItem(0).text(5) == "+20%"  # 6 m against 5 m


def test_the_toolbox_takes_a_block_count_of_zero_as_no_blocks(run, tmp_path):
    run("drawreview", BUILDINGS=write_terraces(tmp_path), BLOCK_COUNT=0, OUTPUT=tmp_path / "review")
    assert Review.open(tmp_path / "review").blocks.empty


def test_the_projection_settings_are_validated_stored_and_cleared(window, study):
    dock = window.open_study(study)
    dialog = dock.results.open_run_dialog().edit_capacity_settings()
    dialog.target_date.setText("30.6.2027")
    dialog.has_growth_range.setChecked(True)
    dialog.growth_percent[0].setValue(60)
    dialog.accept()
    window.wait_until_idle()
    assert "yearly growth" in dialog.error_label.text()
    dialog.growth_percent[1].setValue(80)
    dialog.accept()
    window.wait_until_idle()
    stored = ReportSettings.from_study(study)
    assert (stored.target_date, stored.annual_growth_range) == ("2027-06-30", [0.6, 0.8])
    ReportSettings().save(study)
    assert "target_date" not in study.read_settings().capacity


def test_a_sheet_is_measured_from_the_study_only_on_request(window, study, reviews, tmp_path):
    review = Review.open(shutil.copytree(reviews / "blocks", study.folder / "review-1"))
    store_label(study, make_outline(review.blocks.iloc[0], 0, 0, 10, 5))
    sheet = tmp_path / "mapped.csv"
    sheet.write_text(f"earthpv:id,earthpv:verdict\n{review.blocks.building_id[0]},mapped\n")
    dock = window.open_study(study)
    for panel_index in (0, 1):
        dock.team.import_wizard.preview_import([sheet])
        dialog = window.get_dialog()
        dialog.findChild(QComboBox).setEditText("one")
        dialog.findChildren(PolygonLayerBox)[1].setCurrentIndex(panel_index)
        dialog.accept()
        window.get_dialog().accept()
        window.wait_until_idle()
        assert review.count_pending_marks() == 1 - panel_index
        assert review.read_ratings().pv_m2.tolist() == pytest.approx([50] * panel_index, rel=0.01)


def test_practice_roofs_have_whole_arrays_and_neighbours(study, village, tmp_path):
    roofs = select_practice_roofs(add_town(study, village))
    assert [bool(roof.panels) for roof in roofs].count(True) == 3
    assert all(array.intersects(roof.outline) for roof in roofs for array in roof.panels)
    assert not any(roof.outline in roof.neighbours for roof in roofs)
    draw_review(buildings=village.buildings, output=tmp_path / "review", roofs=1, block_count=0)
    write_practice_batch(tmp_path, Review.open(tmp_path / "review"), roofs, ImagerySource())
    assert (tmp_path / "practice.osm").exists()
    write_practice_roofs(tmp_path / "practice.geojson", roofs)
    counts = [len(roof.neighbours) for roof in _read_practice_roofs(tmp_path / "practice.geojson")]
    assert counts == [len(roof.neighbours) for roof in roofs] and any(counts)
