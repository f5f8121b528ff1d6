"""Old stored formats, and the event ids on which copies of an old study must agree."""

import hashlib
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

from earthpv_qgis.classifier.training_store import TRAINING_FORMAT
from earthpv_qgis.core.errors import FormatError, InputError
from earthpv_qgis.estimation.outputs import CAPACITY_DIRECTORY
from earthpv_qgis.events.model import Event, EventKind, hash_event
from earthpv_qgis.study.study import Study
from earthpv_qgis.survey.repository import Review

DATA = Path(__file__).parent / "data"


@pytest.fixture
def old_study(tmp_path):
    zipfile.ZipFile(DATA / "study-format-1.zip").extractall(tmp_path)
    return tmp_path


def read_events(path, condition="true"):
    columns = "id, step, author, at, action, kind, subject, value, shape, supersedes"
    with closing(sqlite3.connect(path)) as db:
        rows = db.execute(f"SELECT {columns} FROM events WHERE {condition}").fetchall()
    return [Event(*row)._replace(kind=EventKind(row[5])) for row in rows]


def test_stored_event_ids_are_the_hashes_of_their_content(tmp_path):
    zipfile.ZipFile(DATA / "study-format-2.zip").extractall(tmp_path)
    events = read_events(tmp_path / "study" / "study.gpkg")
    events += read_events(tmp_path / "study" / "review-1" / "review.gpkg")
    assert len({event.kind for event in events}) > 5
    assert list(map(hash_event, events)) == [event.id for event in events]


def test_format_1_migrates_to_the_event_ids_of_release_0_2(old_study):
    Study.open(old_study)
    with Review.open(old_study / "review-1").open_transaction():
        pass
    events = read_events(old_study / "study.gpkg", "kind IN ('boundary', 'name', 'declaration')")
    events += read_events(old_study / "review-1" / "review.gpkg")
    ids = " ".join(sorted(event.id for event in events))
    assert (len(events), hashlib.sha256(ids.encode()).hexdigest()[:16]) == (212, "468cb8edcfd35877")


def test_an_old_review_reads_the_same_before_and_after_its_migration(old_study):
    review = Review.open(old_study / "review-1")
    content = (review.directory / "review.gpkg").read_bytes()
    roofs, ratings = review.roofs, review.read_ratings()
    with review.read_log() as log:
        assert log.get_imports() == log.get_conflicts() == []
    assert not review.read_sampling_frames()
    assert (review.directory / "review.gpkg").read_bytes() == content

    with review.open_transaction():
        pass
    migrated = Review.open(review.directory)
    assert migrated.roofs.equals(roofs)
    assert migrated.read_ratings().drop(columns="at").equals(ratings.drop(columns="at"))


def test_a_review_without_its_roofs_is_corrupt_and_not_old(old_study):
    with closing(sqlite3.connect(old_study / "review-1" / "review.gpkg")) as db:
        db.execute("DROP TABLE roofs")
    with pytest.raises(FormatError, match="no such table"):
        len(Review.open(old_study / "review-1").roofs)


@pytest.mark.parametrize(
    "name, result_format, foreign_file",
    [
        ("training", TRAINING_FORMAT, "reviewed.gpkg"),
        ("capacity", CAPACITY_DIRECTORY, "regions.csv"),
    ],
)
def test_an_old_result_replaces_only_the_files_that_it_wrote(
    old_study, name, result_format, foreign_file
):
    result_format.check_directory(old_study / name)
    (old_study / name / foreign_file).write_text("a user's file")
    with pytest.raises(InputError, match=foreign_file):
        result_format.check_directory(old_study / name)
