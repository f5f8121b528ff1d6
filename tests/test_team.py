"""Allocating a study's tasks as work packages, and merging the returned work."""

import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest

from earthpv_qgis.core.enums import Verdict
from earthpv_qgis.core.errors import InputError
from earthpv_qgis.core.urls import mask_api_keys
from earthpv_qgis.study.merge import Sender, merge_work
from earthpv_qgis.study.practice_roofs import select_practice_roofs
from earthpv_qgis.study.reviews import list_reviews, load_combined_sample
from earthpv_qgis.study.study import Study
from earthpv_qgis.study.team import (
    Member,
    TaskType,
    allocate_tasks,
    assign_tasks,
    read_team_status,
    set_reviewer_excluded,
)
from earthpv_qgis.study.work_packages import export_work, open_work_package, write_work_packages
from earthpv_qgis.survey.batch_allocation import BatchAllocation, allocate_batches
from earthpv_qgis.survey.repository import Review
from earthpv_qgis.survey.sampling_design import compute_inclusion_probabilities
from earthpv_qgis.survey.session import ReviewSession
from earthpv_qgis.workflows.reviews.draw import draw_review
from tests.helpers import (
    DECLARATION,
    SQUARE,
    add_quadrat,
    add_verdict_tags,
    make_panel,
    record_verdicts,
)
from tests.test_released_study import extract_study

TEAM = [Member("first"), Member("second", only_josm=True), Member("third")]


def create_lead_study(directory, roof_count):
    """Return a small scored study, and the directory of its new review of `roof_count` roofs."""
    study = Study.open(extract_study(directory))
    scores, training, review = (study.folder / name for name in ("scores", "training", "review-1"))
    shutil.rmtree(review)
    draw_review(scores, training, review, pv=study.layer("pv"), roofs=roof_count, seed=1)
    return study, review


def open_session(study, name):
    return ReviewSession(list_reviews(study)[0].directory, name, "test", "")


def get_task_states(study, name):
    return {task.task_type: task.state for task in read_team_status(study).get_tasks(name)}


def test_work_packages_from_allocation_to_repeat_ratings(town, town_study, tmp_path):
    study, directory = town_study, town_study.folder / "review-1"
    draw_review(
        town.scores,
        town.training,
        directory,
        pv=study.layer("pv"),
        roofs=100,
        seed=1,
        block_count=0,
    )
    study.update_settings(
        basemap={"name": "bought", "for_osm": False, "address": "https://a/{z}/{x}/{y}"}
    )
    # An unclear roof gets no second look, so the shares hold only first looks in any draw.
    record_verdicts(Review.open(directory), ["unclear"] * 10, "lead")
    allocate_tasks(study, TEAM, review=directory)
    add_quadrat(study, SQUARE, "New")
    assign_tasks(
        study, [task for task in read_team_status(study).tasks if task.name == "New"], "first"
    )
    files = write_work_packages(study, TEAM, tmp_path / "out")
    assert max(file.stat().st_size for file in files) < 100_000
    assert (
        open_session(study, "lead").pending_count
        == load_combined_sample(study).roofs.needs_rerating.sum()
        <= 10
    )

    package = open_work_package(files[0], tmp_path / "first")
    (quadrat,), (review,) = package.database.read_quadrats(), list_reviews(package)
    assert (
        quadrat.name == "New"
        and package.read_settings().imagery_sources == study.read_settings().imagery_sources
    )
    assert len(review.roofs) == 30 and review.read_ratings().empty
    assert review.roofs[["p_roofclf", "known_pv_m2"]].isna().all(axis=None)
    assert [bool(roof.panels) for roof in select_practice_roofs(package)].count(True) == 3
    assert not any(
        roof.outline in set(Review.open(directory).roofs.geometry)
        for roof in select_practice_roofs(package)
    )
    with package.database.open() as transaction:
        transaction.change_labels([make_panel(0)])
        transaction.declare_quadrat(quadrat.id, DECLARATION)
    session = open_session(package, "First")
    for _ in range(12):
        session.rate_unit(Verdict.NO)
    returned = export_work(package, tmp_path)
    with pytest.raises(InputError, match="share of a review that this study does not have"):
        merge_work(Study.create(tmp_path / "unrelated"), returned)
    merge_work(study, returned)
    assert get_task_states(study, "first") == {
        TaskType.MAP: "declared",
        TaskType.BATCH: "12 of 30 done",
    }

    zipfile.ZipFile(files[1]).extractall(tmp_path / "second")
    (batch,) = (tmp_path / "second").glob("*/share-*.osm")
    batch.write_text(add_verdict_tags(batch.read_text(), ["no", "yes", "no"] * 10))
    with pytest.raises(InputError, match="whose file"):
        merge_work(study, tmp_path / "second")
    merge_work(study, tmp_path / "second", Sender("second", "bought", "2026-01-01"))
    assert load_combined_sample(study).roofs.is_included.sum() == 10 + 12 + 30

    assign_tasks(study, read_team_status(study).get_tasks("third"), "")
    allocate_tasks(study, TEAM[:1], review=directory)
    (update,) = write_work_packages(study, TEAM[:1], tmp_path / "out")
    assert update != files[0]
    for import_package in (merge_work, lambda study, path: open_work_package(path, study.folder)):
        with pytest.raises(InputError, match="another"):
            import_package(package, files[2])
    session = open_session(open_work_package(update, package.folder), "first")
    due = load_combined_sample(study).roofs.query("needs_rerating and first_reviewer == 'second'")
    assert session.pending_count == 18 + 30 + len(due) and len(due) >= 10
    while session.pending_count:
        session.rate_unit(Verdict.NO)
    merge_work(study, export_work(package, tmp_path))
    roofs, quality = load_combined_sample(study).roofs, read_team_status(study).quality["second"]
    assert roofs.verdict.notna().all() and roofs.is_tied.sum() == 10
    assert (quality.roof_count, quality.positive_rate) == (30, pytest.approx(1 / 3))
    assert quality.pair_count - quality.agreement_count == 10

    set_reviewer_excluded(study, "Second", True)
    assert (
        not load_combined_sample(study).roofs.yes_count.any()
        and "second" in read_team_status(study).quality
    )
    set_reviewer_excluded(study, "second", False)
    assert load_combined_sample(study).roofs.yes_count.sum() == 10


def test_nonresponding_members_do_not_bias_the_total():
    """Compare Horvitz-Thompson totals with the truth, where most PV is on a few large roofs."""
    rng = np.random.default_rng(0)
    size = rng.lognormal(4, 1.5, 3000)
    panels, totals = size**1.3, []
    for seed in range(300):
        priority = rng.random(len(size)) / size
        order = priority.argsort()[:301]
        rows = order[:300]
        columns = dict(size=size[rows], priority=priority[rows], next_priority=priority[order[1:]])
        wave = pd.DataFrame(columns | dict(wave=1, rank=np.arange(1, 301), tile=""))
        wave = allocate_batches(wave, [BatchAllocation(1, 1, 4, seed)])
        tiles, is_included = wave.tile.to_numpy(str), np.zeros(300, bool)
        for tile, rated_count in zip(np.unique(tiles), [0, 75, 20, 0], strict=True):
            is_included[np.flatnonzero(tiles == tile)[:rated_count]] = True
        wave["is_included"] = is_included
        totals.append((panels[rows] / compute_inclusion_probabilities(wave))[is_included].sum())
    error = np.std(totals) / np.sqrt(len(totals))
    assert abs(np.mean(totals) - panels.sum()) < 3 * error < 0.05 * panels.sum()


def test_two_reviewers_on_one_study_never_get_the_same_roof(review):
    sessions = [ReviewSession(review.directory, name, "test", "") for name in ("one", "two")]
    for index in np.random.default_rng(0).integers(2, size=40):
        assert sessions[0].rating_key != sessions[1].rating_key
        sessions[index].rate_unit(Verdict.NO)
    assert review.read_ratings().building_id.is_unique
    reserved = sessions[1].rating_key
    sessions[1].close()
    assert reserved in (
        sessions[0].rating_key,
        ReviewSession(review.directory, "three", "test", "").rating_key,
    )


def test_going_back_corrects_a_verdict_and_undo_restores_it(review):
    session = ReviewSession(review.directory, "one", "test", "")
    for verdict in (Verdict.NO, Verdict.UNCLEAR, Verdict.NO):
        session.rate_unit(verdict)
    session.go_to_previous()
    session.go_to_previous()
    assert (session.unit["rank"], session.previous_rating.verdict) == (2, "unclear")
    session.rate_unit(Verdict.YES)
    assert review.read_ratings().verdict.tolist() == ["no", "yes", "no"]
    assert (session.unit["rank"], session.progress.roofs.done, session.pending_count) == (4, 3, 47)
    session.undo_rating()
    assert review.read_ratings().verdict.tolist() == ["no", "unclear", "no"]
    assert session.previous_rating.verdict == "unclear"
    session.undo_rating()
    session.undo_rating()
    assert review.read_ratings().verdict.tolist() == ["no"]


@pytest.mark.usefixtures("skip_josm_batches")
def test_a_second_allocation_or_an_unassigned_batch_loses_no_rating(tmp_path):
    lead, directory = create_lead_study(tmp_path, 300)
    other = Study.open(shutil.copytree(lead.folder, tmp_path / "other"))
    for study, names in ((lead, "abc"), (other, "de")):
        allocate_tasks(
            study, [Member(name) for name in names], review=study.folder / directory.name
        )
    for study, name in ((lead, "a"), (other, "d")):
        (file,) = write_work_packages(study, [Member(name)], tmp_path)
        package = open_work_package(file, tmp_path / name)
        session = open_session(package, "spelt another way")
        for _ in range(20):
            session.rate_unit(Verdict.UNCLEAR)
        database = package.folder / "review-1/review.gpkg"
        merge_work(lead, export_work(package, tmp_path) if name == "d" else database)
    record_verdicts(Review.open(directory), [None] * 150 + ["unclear"] * 150, "by mail")
    roofs = load_combined_sample(lead).roofs
    assert roofs.is_included.equals(roofs.verdict.notna()) and len(list_reviews(lead)) == 1
    assert set(load_combined_sample(lead).ratings.reviewer) == {"a", "d", "by mail"}


@pytest.mark.parametrize(
    "url, shared",
    [
        ("https://t.example/a{q}.jpeg?g=1", None),
        ("https://t.example/World_Imagery/MapServer/tile/{z}/{y}/{x}", None),
        ("https://t.example/vt?lyrs=s&x={x}&y={y}&z={z}", None),
        ("https://t.example/{z}/{x}/{y}?access_token=pk.a1", "?access_token={apikey}"),
        ("https://t.example/{z}/{x}/{y}?secret", "?{apikey}"),
        ("https://t.example/key/aBcD/{z}/{x}/{y}", "key/{apikey}/{z}"),
        ("https://t.example/" + "abcd" * 8 + "/{z}/{x}/{y}", "example/{apikey}/{z}"),
        ("https://t.example/{z}/{x}/{y}?format=png;token=a", "?format={apikey}"),
        ("https://me:sec/ret@t.example/{z}/{x}/{y}", "//{apikey}@t.example"),
        ("https://t.example/0f3a-11ee-be56-0242ac120002/{z}/{x}/{y}", "example/{apikey}/{z}"),
    ],
)
def test_a_tile_url_is_shared_without_its_key(url, shared):
    assert shared in mask_api_keys(url) if shared else mask_api_keys(url) == url
