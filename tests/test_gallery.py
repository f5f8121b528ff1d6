"""The gallery without Qt: layout, order, undo, claims, and the check roofs."""

import numpy as np
import pandas as pd
import pytest
import shapely

from benchmarks.careless_pages import simulate_surveys, summarize_outcomes
from earthpv_qgis import draw_review
from earthpv_qgis.core.enums import Design, Verdict
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.geometry.geodesy import LocalProjection
from earthpv_qgis.labels.roof_attribution import share_arrays
from earthpv_qgis.study.merge import merge_work
from earthpv_qgis.study.pipeline import draw_study_review
from earthpv_qgis.study.team import Member, allocate_tasks
from earthpv_qgis.study.work_packages import export_work, open_work_package, write_work_packages
from earthpv_qgis.survey import gallery_layout as layout
from earthpv_qgis.survey.gallery_page import CellMark
from earthpv_qgis.survey.gallery_session import GallerySession
from earthpv_qgis.survey.rating import ON_PAGE, PROVISIONAL
from earthpv_qgis.survey.rating_queue import QueueType
from earthpv_qgis.survey.repository import Review
from earthpv_qgis.survey.results import compute_consensus
from earthpv_qgis.survey.shown_imagery import ImageryProblem, ShownImagery
from tests.helpers import UTM, make_box, write_vector
from tests.test_second_looks_and_audit import make_ratings, make_units, rate_units
from tests.test_team import create_lead_study

pytestmark = pytest.mark.usefixtures("skip_josm_batches")
PAGE_SIZE = 760, 560
SHOWN = ShownImagery("test", "2026-06-01")


@pytest.fixture
def review(study, tmp_path):
    """A census of 70 roofs that are 10 m wide, except every tenth, which is 90 m wide."""
    sides = [90 if index % 10 == 0 else 10 for index in range(70)]
    roofs = [make_box(i % 10 * 150, i // 10 * 150, side, side) for i, side in enumerate(sides)]
    study.link_input("buildings", write_vector(tmp_path / "roofs.gpkg", roofs, UTM))
    return Review.open(draw_study_review(study, Design.CAPACITY, 70, 1, SILENT, block_count=0)[0])


def start_session(review, reviewer="one"):
    return GallerySession(review.directory, reviewer, "", "", QueueType.OPEN, "", PAGE_SIZE)


def take_step(session, pv_ids, is_careless=False):
    """Answer the current page or unit, where `pv_ids` have panels; return False if none is left."""
    if not session.pending_count and (load_queue := session.request_refill()):
        session.refill_queue(load_queue())
    if page := session.page:
        for cell in page.cells:
            is_marked = cell.roof in session.marks.by_roof
            if cell.roof.unit_id in pv_ids and not (is_careless or is_marked):
                session.toggle_mark(cell)
        session.answer_page([SHOWN] * len(page.cells))
    elif (unit := session.unit) is None:
        return False
    elif unit.name in pv_ids:
        session.rate_unit(Verdict.YES, panels=[unit.geometry] if session.needs_traces else [])
    else:
        session.rate_unit(Verdict.NO)
    return True


def go_to_page(session):
    while not session.page:
        take_step(session, ())
    return session.page


def test_cells_fill_the_page_without_overlap_and_show_a_small_array():
    rng = np.random.default_rng(0)
    assert layout.pack_cells([(60, 60)] * 12, PAGE_SIZE)
    assert layout.pack_cells([(60, 60)] * 13, PAGE_SIZE) is None
    for _ in range(30):
        extents_m = rng.uniform(10, 60, (8, 2))
        rects = np.array(layout.pack_cells(extents_m, PAGE_SIZE))
        assert (extents_m / rects[:, 2:] <= layout.MAX_METRES_PER_PX).all()
        boxes = shapely.box(*rects[:, :2].T, *(rects[:, :2] + rects[:, 2:]).T)
        assert shapely.union_all(boxes).area == shapely.area(boxes).sum()
        assert shapely.box(0, 0, *PAGE_SIZE).covers(boxes).all()


def test_a_parcel_holds_the_arrays_that_belong_to_its_roof():
    projection = LocalProjection(5, 50)
    roofs = shapely.box([0, 10, -22, 3], [0, 0, -4, 25], [10, 18, -12, 30], [8, 8, 9, 33])
    outline, *neighbours = projection.to_lonlat(roofs)
    parcel = projection.to_metres(layout.build_parcel(outline, tuple(neighbours), 20))
    centres = np.random.default_rng(0).uniform(-25, 35, (2000, 2))
    arrays = shapely.box(*(centres - 1.2).T, *(centres + 1.2).T)
    shares = share_arrays(arrays, roofs, 20)
    own = arrays[shares.array_index[shares.roof_index == 0]]
    assert len(own) > 300 and shapely.distance(own, parcel).max() < layout.CELL_MARGIN_M / 2
    assert parcel.area < 0.5 * roofs[0].buffer(20).area


def test_every_stop_leaves_a_prefix_without_gaps_and_resumes(review):
    pv_ids = set(review.roofs.building_id[::4])
    session, rng = start_session(review), np.random.default_rng(0)
    has_checks = []
    while True:
        if page := session.page:
            has_checks.append(any(cell.roof.has_known_panels for cell in page.cells))
        if not take_step(session, pv_ids):
            break
        if (draw := rng.random()) < 0.08:
            session.undo_on_page()
        elif draw < 0.16:
            session = start_session(review)  # a crash
        if draw < 0.2:
            units = compute_consensus(review)
            is_left_out = units.verdict.notna() & ~units.is_included
            assert not units.is_gap.any() and (units.roof_area_m2[is_left_out] > 1000).all()
    units = compute_consensus(review)
    assert set(units.building_id[units.pv_m2 > 0]) == pv_ids and units.is_included.all()
    assert not units.needs_rerating.any() and PROVISIONAL not in set(
        review.read_ratings().page_stage
    )
    assert any(has_checks)


def test_marks_survive_a_crash_before_and_after_the_answer(review):
    session = start_session(review)
    cell = go_to_page(session).cells[3]
    session.toggle_mark(cell)
    session = start_session(review)
    assert {r.key: mark for r, mark in session.marks.by_roof.items()} == {
        cell.roof.key: CellMark.PANELS
    }
    imagery = [SHOWN] * len(session.page.cells)
    session.answer_page([ShownImagery(problem=ImageryProblem.LOADING), *imagery[1:]])
    assert session.page
    session.answer_page(imagery)
    session = start_session(review)
    assert session.rating_key == cell.roof.key and session.is_marked and session.needs_traces


def test_two_reviewers_never_share_a_rating(review):
    pv_ids = set(review.roofs.building_id[::10])
    sessions = [start_session(review, name) for name in ("one", "two")]
    while sum(take_step(session, pv_ids) for session in sessions):
        pass
    ratings = review.read_ratings()
    assert not ratings.duplicated(["building_id", "look"]).any()
    assert set(ratings.building_id) == set(review.roofs.building_id)
    assert ratings.reviewer.value_counts().min() > 15


def test_a_page_that_nobody_saw_is_asked_again(review):
    pv_ids = set(review.roofs.building_id[::5])
    session = start_session(review)
    while not (session.page and any(cell.roof.has_known_panels for cell in session.page.cells)):
        take_step(session, pv_ids)
    page = session.page
    take_step(session, pv_ids, is_careless=True)
    units = compute_consensus(review).set_index("building_id")
    first_ids = [unit_id for unit_id, index in page.cell_keys if index == 1]
    assert first_ids and set(units.verdict[first_ids]) == {"unclear"}
    while take_step(session, pv_ids):
        pass
    units = compute_consensus(review)
    assert set(units.building_id[units.pv_probability == 1]) == pv_ids
    assert set(units.building_id[units.pv_m2 > 0]) == pv_ids and set(units.pv_probability) == {0, 1}


@pytest.mark.parametrize("mark_count", [0, 1])
def test_a_missed_second_look_puts_the_noes_of_its_page_in_the_second_phase(mark_count):
    page = dict(page="p", page_stage=ON_PAGE, page_mark_count=mark_count, page_miss_count=0)
    earlier = make_ratings("y", pv_m2=30).assign(page="", page_stage="")
    on_page = pd.concat([make_ratings(" " + "n" * 11), make_ratings("n", "two", 2)]).assign(**page)
    units = rate_units(make_units(12), earlier, on_page)
    assert units.needs_rerating.all() and (units.subsample_weight == 1).all()
    expected = ["unclear", *["no"] * 11] if mark_count else ["yes", *["unclear"] * 11]
    assert units.verdict.tolist() == expected


def test_checks_recover_the_yeses_of_careless_pages():
    table = summarize_outcomes(simulate_surveys(1, [(0.4, False), (0.4, True)]))
    assert table.missed_yeses[0.4, True] < 0.12 and table.missed_yeses[0.4, False] > 0.2


def test_a_mark_is_final_in_random_cells(village, tmp_path):
    draw_review(village.scores, village.training, tmp_path / "cells", design="cells", seed=1)
    session = start_session(review := Review.open(tmp_path / "cells"))
    page = go_to_page(session)
    take_step(session, {page.cells[0].roof.unit_id})
    stored = review.read_ratings().query("page_stage != ''")
    assert set(stored.page_stage) == {ON_PAGE} and (stored.verdict == "yes").sum() == 1


def test_a_work_package_repeats_a_page_that_nobody_saw(tmp_path):
    lead, directory = create_lead_study(tmp_path, 110)
    allocate_tasks(lead, [Member("one")], review=directory)
    (path,) = write_work_packages(lead, [Member("one")], tmp_path)
    package = open_work_package(path, tmp_path / "one")
    session = start_session(review := Review.open(package.folder / directory.name))
    pv_ids = set(review.roofs.building_id[::4])
    while not (session.page and any(cell.roof.has_known_panels for cell in session.page.cells)):
        assert take_step(session, pv_ids)
    take_step(session, pv_ids, is_careless=True)
    while take_step(session, pv_ids):
        pass
    merge_work(lead, export_work(package, tmp_path))
    units = compute_consensus(Review.open(directory))
    assert set(units.building_id[units.pv_m2 > 0]) == pv_ids and "unclear" not in set(units.verdict)
