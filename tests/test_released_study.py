"""A study stored by commit a712b3d opens whole, and gives results close to that commit's."""

import json
import zipfile
from pathlib import Path

import pytest

import earthpv_qgis as earthpv
from earthpv_qgis.survey.repository import Review
from tests.released_results import compute_results

DATA = Path(__file__).parent / "data"
EXPECTED = json.loads((DATA / "study-format-2-results.json").read_text("utf-8"))
CAPACITIES = "quadrats", "footprints", "extended", "study"
VOLATILE_KEYS = {"created", "software", "model_fingerprint"}
"""The time, the version, and a hash of coefficients whose last bits depend on the processor."""


def extract_study(directory):
    with zipfile.ZipFile(DATA / "study-format-2.zip") as archive:
        archive.extractall(directory)
    return directory / "study"


def flatten_document(value, path=""):
    """Return the scalars of a JSON `value` by their path, without VOLATILE_KEYS."""
    if not isinstance(value, dict | list) or not value:
        return {path: str(value) if isinstance(value, dict | list) else value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {
        scalar_path: scalar
        for key, item in items
        if key not in VOLATILE_KEYS
        for scalar_path, scalar in flatten_document(item, f"{path}/{key}").items()
    }


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    return json.loads(json.dumps(compute_results(extract_study(directory), directory / "out")))


def test_every_stored_rating_still_counts(results):
    expected, actual = flatten_document(EXPECTED["import"]), flatten_document(results["import"])
    counts = {path: value for path, value in expected.items() if isinstance(value, int | str)}
    # The fourth reviewer rates a new wave, whose roofs are drawn in another order than they were.
    del counts["/checks/3/wrong"]
    assert {path: actual[path] for path in counts} == counts


def test_training_and_scores_are_close_to_the_release(results):
    """Sharing whole arrays among roofs changes a few labels, and nothing else does."""
    for key in ("median_auc", "median_auc_within_size", "deployment_threshold", "reviewed_roofs"):
        assert results["training"][key] == pytest.approx(EXPECTED["training"][key], rel=0.01)
    assert results["scores"]["row_count"] == EXPECTED["scores"]["row_count"]
    assert results["scores"]["sums"] == pytest.approx(EXPECTED["scores"]["sums"], rel=0.01)


def test_a_new_wave_has_the_columns_and_the_measure_of_size_of_the_release(results):
    """Its roofs differ, since they are spread, but its thresholds follow from the same frame."""
    actual, expected = results["sample"], EXPECTED["sample"]
    assert actual["row_count"] == expected["row_count"]
    assert set(actual["columns"]) == {*expected["columns"], "spread_position"}
    for name in ("rank", "wave", "priority", "inclusion_probability"):
        assert actual["sums"][name] == pytest.approx(expected["sums"][name], rel=0.03)


@pytest.mark.parametrize("name", CAPACITIES)
def test_a_capacity_keeps_the_keys_and_columns_of_the_release(results, name):
    for file, expected in EXPECTED[name].items():
        actual = results[name][file]
        assert set(expected.get("columns", expected)) <= set(actual.get("columns", actual))


@pytest.mark.parametrize("name", CAPACITIES)
def test_a_capacity_agrees_with_the_release(results, name):
    """The stored review lacks the map at its draw, so the regression differs; growth does not."""
    expected, actual = EXPECTED[name]["summary"], results[name]["summary"]
    area_m2 = actual["pv_area_m2"]
    assert area_m2["low"] < expected["pv_area_m2"]["estimate"] < area_m2["high"]
    assert actual["buildings"] == expected["buildings"]
    if name in ("quadrats", "study"):
        assert area_m2["estimate"] == pytest.approx(expected["pv_area_m2"]["estimate"], rel=0.01)
    if name != "quadrats":
        assert actual["growth"]["percent"] == pytest.approx(expected["growth"]["percent"])


def test_a_run_updates_the_stored_capacity_and_keeps_the_review(tmp_path):
    directory = extract_study(tmp_path)
    stored = json.loads((directory / "capacity" / "summary.json").read_text("utf-8"))
    ratings = Review.open(directory / "review-1").read_ratings()
    summary = earthpv.run_study(directory, progress=earthpv.Progress())
    assert stored["complete"] and summary["covers_roofs"] and not summary["complete"]
    assert len(ratings) > 900 and Review.open(directory / "review-1").read_ratings().equals(ratings)
    assert earthpv.run_study(directory, progress=earthpv.Progress()) == summary


def test_a_study_with_the_removed_distance_rule_runs_with_subtract(tmp_path):
    path = extract_study(tmp_path) / "study.json"
    settings = json.loads(path.read_text("utf-8"))
    path.write_text(json.dumps(settings | {"capacity": {"dedup": "distance", "seed": 3}}))
    used = earthpv.run_study(path.parent, progress=earthpv.Progress())["settings"]
    assert (used["dedup"], used["seed"]) == ("subtract", 3)


def test_the_stored_scores_are_resumed(tmp_path):
    directory = extract_study(tmp_path)
    cells = {path: path.stat().st_mtime_ns for path in directory.glob("scores/*.parquet")}
    inputs = "buildings.gpkg", "composites", "training/model.json", "scores"
    earthpv.score_region(*(directory / name for name in inputs), progress=earthpv.Progress())
    assert len(cells) == 2 and {path: path.stat().st_mtime_ns for path in cells} == cells
