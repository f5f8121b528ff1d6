"""The order in which a reviewer gets roofs, second looks, blocks and audits."""

import shutil

import numpy as np
import pandas as pd
import pytest

from earthpv_qgis.core.enums import Verdict
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.study import team
from earthpv_qgis.study.work_packages import open_work_package, write_work_packages
from earthpv_qgis.survey.rating import AUDIT_INDEX, Rating
from earthpv_qgis.survey.rating_queue import CHUNK_SIZE, OWN_RERATING_LAG, QueueType, load_queue
from earthpv_qgis.survey.repository import Review
from earthpv_qgis.survey.results import list_review_warnings, write_results
from earthpv_qgis.workflows.reviews.draw import draw_review
from earthpv_qgis.workflows.reviews.review import import_review
from tests.helpers import UTM, make_box, record_verdicts, write_vector
from tests.shared_fixtures import build_once

pytestmark = pytest.mark.usefixtures("skip_josm_batches")


def draw_roofs_and_blocks(directory):
    roofs = [make_box(50 * (index % 20), 50 * (index // 20), 12, 10) for index in range(400)]
    buildings = write_vector(directory / "buildings.gpkg", roofs, UTM)
    draw_review(buildings=buildings, output=directory / "review", roofs=140, block_count=5, seed=1)
    return directory


@pytest.fixture
def review(tmp_path_factory, tmp_path):
    template = build_once(tmp_path_factory, "roofs-and-blocks", draw_roofs_and_blocks)
    return Review.open(shutil.copytree(template / "review", tmp_path / "review"))


def rate_first_roofs(review, count):
    """Give every third of the first `count` roofs a yes of 30 m², and the others a no."""
    is_yes = np.arange(count) % 3 == 0
    record_verdicts(review, np.where(is_yes, "yes", "no"), pv_m2=30.0 * is_yes)


def rate_keys(review, keys, reviewer):
    verdicts = review.read_ratings().groupby("building_id").verdict.first()
    review.store_ratings(
        [Rating(key[0], reviewer, Verdict(verdicts.get(key[0], "no")), look=key[1]) for key in keys]
    )


def test_the_default_queue_alternates_first_and_second_looks_and_ends_with_the_blocks(review):
    rate_first_roofs(review, 60)
    queue = load_queue(review.directory, "two", QueueType.OPEN)
    indices = [index for _, index in queue.keys]
    assert indices[:40] == [1, 2] * 20 and indices.count(1) == CHUNK_SIZE
    assert queue.verdict_only == {key for key in queue.keys if key[1] == 2}
    first_ids = [key[0] for key in queue.keys + queue.later_keys if key[1] == 1]
    assert first_ids == review.units.building_id[60:].tolist()
    blocks = load_queue(review.directory, "two", QueueType.BLOCKS)
    assert [key[0] for key in blocks.keys] == review.blocks.building_id.tolist() != []


def test_a_lone_reviewer_finishes_and_a_second_person_can_still_confirm(review):
    rate_first_roofs(review, 60)
    queue = load_queue(review.directory, "one", QueueType.OPEN)
    rerated = {key[0] for key in queue.keys if key[1] == 2}
    assert rerated and rerated <= set(review.roofs.building_id[: 60 - OWN_RERATING_LAG])
    while queue.keys:
        rate_keys(review, queue.keys, "one")
        queue = load_queue(review.directory, "one", QueueType.OPEN)
    results = write_results(review)
    assert (results["judged"], results["blocks"]["judged"], results["second_looks"]) == (140, 5, 0)
    other = load_queue(review.directory, "two", QueueType.OPEN)
    assert len(other.keys) == len(other.verdict_only) == results["self_confirmed"] > 20
    rate_keys(review, other.keys, "two")
    assert write_results(review)["self_confirmed"] == 0


def test_the_audit_is_blind_and_is_not_offered_to_the_tracer(review, tmp_path):
    rate_first_roofs(review, 140)
    assert write_results(review)["audit"]["pending"] == 30
    sheet = pd.read_csv(review.directory / "tiles" / "audit.csv")
    assert sheet[["earthpv:verdict", "earthpv:pv_m2"]].isna().all(axis=None)
    own, other = (load_queue(review.directory, name, QueueType.AUDIT) for name in ("one", "two"))
    assert (own.keys, own.reserved_count, own.audit_count) == ((), 30, 30)
    assert list(other.keys) == [(unit_id, AUDIT_INDEX) for unit_id in sheet["earthpv:id"]]
    assert not (other.verdict_only or other.stored_traces)

    sheet.assign(**{"earthpv:verdict": "yes", "earthpv:pv_m2": 24}).to_csv(tmp_path / "back.csv")
    copy = shutil.copytree(review.directory, tmp_path / "self-audited")
    results = import_review(copy, [tmp_path / "back.csv"], "one", progress=SILENT)
    assert results["ignored_audits"] == {"own": 30, "mapped": 0, "other_date": 0}
    assert "30 audits do not count" in list_review_warnings(results)[0]
    results = import_review(review.directory, [tmp_path / "back.csv"], "two", progress=SILENT)
    assert results["audit"]["factor"]["estimate"] == pytest.approx(0.8)
    assert results["tracing_biases"][0]["ratio"]["estimate"] == pytest.approx(1.25)
    assert pd.read_csv(review.directory / "tiles" / "audit.csv").empty
    assert "Area traced by one" in (review.directory / "report.html").read_text("utf-8")


def test_the_results_count_missing_imagery_and_wrong_footprints(review):
    record_verdicts(review, ["no_imagery"] * 2 + ["wrong_footprint"] * 3, pv_m2=[0, 0, 0, 0, 20.0])
    results = write_results(review)
    keys = "no_imagery", "wrong_footprint", "unclear", "no", "yes"
    assert [results[key] for key in keys] == [2, 3, 2, 2, 1]


def test_the_audit_is_a_task_that_goes_into_a_work_package(review, study, tmp_path):
    review = Review.open(shutil.copytree(review.directory, study.folder / "review-1"))
    rate_first_roofs(review, 140)
    status = team.read_team_status(study)
    (audit,) = [task for task in status.tasks if task.task_type is team.TaskType.AUDIT]
    assert audit.state == "0 of 30 done"
    assert status.count_unassigned()[review.directory] == len(review.blocks)
    team.assign_tasks(study, [audit], "two")
    (path,) = write_work_packages(study, [team.Member("two")], tmp_path / "out")
    package = open_work_package(path, tmp_path / "package")
    queue = load_queue(package.folder / "review-1", "two", QueueType.OPEN)
    assert [key[1] for key in queue.keys] == [AUDIT_INDEX] * 30 and not queue.verdict_only
    assert queue.keys == load_queue(review.directory, "two", QueueType.AUDIT).keys
    review.store_ratings(
        [Rating(key[0], "two", Verdict.YES, look=key[1], pv_m2=24.0) for key in queue.keys]
    )
    status = team.read_team_status(study)
    assert [task.state for task in status.get_tasks("two")] == ["30 of 30 done"]
    assert status.quality["one"].tracing_ratio["estimate"] == pytest.approx(1.25)
