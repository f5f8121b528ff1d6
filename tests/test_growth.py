"""Growth from the same roofs on two dates: the estimator, the files, the team and the years."""

import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from benchmarks.reviewers import rate_review
from earthpv_qgis.core.enums import Design, Verdict
from earthpv_qgis.core.errors import InputError
from earthpv_qgis.core.imagery_source import ImagerySource
from earthpv_qgis.core.intervals import Z90, Interval
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.storage.osm_files import build_osm_xml
from earthpv_qgis.study.merge import Sender, merge_work
from earthpv_qgis.study.pipeline import draw_study_review
from earthpv_qgis.study.reviews import list_reviews, load_combined_sample
from earthpv_qgis.study.study import Study
from earthpv_qgis.study.team import Member, allocate_tasks
from earthpv_qgis.study.work_packages import export_work, open_work_package, write_work_packages
from earthpv_qgis.study.years import read_years
from earthpv_qgis.survey.growth_estimator import PairedSample, SignedInterval
from earthpv_qgis.survey.rating import Rating
from earthpv_qgis.survey.rating_queue import QueueType
from earthpv_qgis.survey.repository import Review
from earthpv_qgis.survey.results import compute_consensus
from earthpv_qgis.survey.session import ReviewSession
from earthpv_qgis.workflows.reviews.draw import draw_review
from earthpv_qgis.workflows.reviews.review import import_review
from earthpv_qgis.workflows.study.revisit import revisit_study
from earthpv_qgis.workflows.study.run import run_study
from tests.helpers import UTM, make_box, write_vector
from tests.test_rating_areas import PANEL, make_box_on_roof

pytestmark = pytest.mark.filterwarnings("ignore::earthpv_qgis.core.errors.EarthPVWarning")
BASELINE, NOW, NEXT = "2024-06-01", "2026-06-01", "2027-06-01"
DATES = {"imagery_date": NOW, "before_date": BASELINE}
OLD = PANEL | {"earthpv:before": "yes"}
NEW = PANEL | {"earthpv:before": "no"}
GONE = {"earthpv:panel": "no", "earthpv:before": "yes"}


@pytest.fixture
def review(tmp_path):
    """Twelve roofs of 40 m by 40 m."""
    roofs = write_vector(
        tmp_path / "b.gpkg", [make_box(200 * n, 0, 40, 40) for n in range(12)], UTM
    )
    draw_review(buildings=roofs, output=tmp_path / "review")
    return Review.open(tmp_path / "review")


def make_sample(now, before, weight, roof_m2=100.0):
    roofs = pd.DataFrame({"observed_m2": now, "baseline_m2": before, "weight": weight}, dtype=float)
    return roofs.assign(
        verdict=np.where(roofs.observed_m2 > 0, "yes", "no"),
        roof_area_m2=roof_m2,
        subsample_weight=1.0,
        is_ignorable=False,
        wave=0,
    )


def estimate_new_fraction(sample):
    result = PairedSample.from_sample(sample)
    return result.estimate_new_fraction(
        sparse.csr_array(np.ones((1, len(result.roofs))))
    ).get_quantity(0)


def test_equal_roofs_give_wilsons_interval():
    """30 of 100 gives 23.07% to 37.98% at 90%. The variance here has n - 1 in place of n."""
    result = estimate_new_fraction(make_sample([20] * 100, [0] * 30 + [20] * 70, 1e6))
    assert result == pytest.approx({"estimate": 0.3, "low": 0.2307, "high": 0.3798}, abs=6e-4)


def test_a_worked_example():
    """Added 10·10·30 + 10·2·(100 − 60) = 3,800 of 5,000 m². A removal takes 5·40 off that."""
    now = [30] * 10 + [100] * 10 + [0] * 5
    weight = [10] * 10 + [2] * 10 + [5] * 5
    before = [0] * 10 + [60] * 10
    complete = make_sample(now, [*before, 40, 0, 0, 0, 0], weight)
    assert PairedSample.from_sample(complete).removals_seen
    assert estimate_new_fraction(complete)["estimate"] == pytest.approx(3600 / 5000)
    partial = make_sample(now, [*before, 40] + [np.nan] * 4, weight)
    assert not PairedSample.from_sample(partial).removals_seen
    assert estimate_new_fraction(partial)["estimate"] == pytest.approx(3800 / 5000)


def test_no_observed_change_has_a_positive_upper_limit_except_in_a_census():
    result = estimate_new_fraction(make_sample([20] * 50, [20] * 50, 1e6))
    assert result == pytest.approx(
        {"estimate": 0, "low": 0, "high": Z90**2 / (50 + Z90**2)}, abs=1e-6
    )
    census = estimate_new_fraction(make_sample([20] * 50, [10] * 50, 1))
    assert census == pytest.approx({"estimate": 0.5, "low": 0.5, "high": 0.5})


def test_a_loss_is_negative_and_all_new_has_no_percent():
    change = SignedInterval(*np.array([[-0.25], [-0.5], [-0.1]]))
    assert change.to_percent_of_baseline().get_quantity(0)["estimate"] == pytest.approx(-20)
    lost = change.multiply(Interval.from_margins([1000.0], 200, 200)).get_quantity(0)
    assert lost["estimate"] == -250 and lost["low"] == pytest.approx(-250 - np.hypot(250, 50))
    assert np.isnan(
        SignedInterval(*np.array([[1], [0.9], [1.0]])).to_percent_of_baseline().estimate
    )


def test_a_blank_is_neither_new_nor_old():
    before = np.array([0] * 20 + [20] * 40 + [np.nan] * 40)
    result = estimate_new_fraction(make_sample([20] * 100, before, 50))
    assert result["estimate"] == pytest.approx(1 / 3)
    # Had only the new ones been left blank, or only the old ones, the interval would hold that.
    assert result["low"] < 0.2 and result["high"] > 0.6
    assert PairedSample.from_sample(make_sample([20] * 100, [20] * 45 + [np.nan] * 55, 50)) is None
    assert PairedSample.from_sample(make_sample([20] * 19, [0] * 19, 50)) is None


@pytest.mark.parametrize(("built", "removed"), [(0.3, 0), (0.05, 0), (0.05, 0.2)])
def test_the_interval_covers_the_truth_in_repeated_samples(built, removed):
    rng = np.random.default_rng(1)
    roof_m2 = rng.lognormal(4.7, 0.9, 20_000)
    array_m2 = roof_m2 * rng.uniform(0.1, 0.7, 20_000) * (rng.random(20_000) < 0.2)
    uniform = rng.random(20_000)
    now = array_m2 * (uniform < 1 - removed)
    before = array_m2 * (uniform > built * np.where(roof_m2 > 300, 1.8, 0.7))
    truth = 1 - before.sum() / now.sum()
    probability = np.minimum(800 * roof_m2 / roof_m2.sum(), 1)
    estimates = []
    for _ in range(150):
        rows = rng.random(20_000) < probability
        estimates.append(
            estimate_new_fraction(
                make_sample(now[rows], before[rows], 1 / probability[rows], roof_m2[rows])
            )
        )
    estimates = pd.DataFrame(estimates)
    assert estimates.estimate.mean() == pytest.approx(truth, abs=0.015)
    assert 0.84 <= ((estimates.low <= truth) & (truth <= estimates.high)).mean() <= 0.96


def write_sheet(review, path, rows):
    sheet = pd.read_csv(review.directory / "tiles" / "verdicts.csv")[: len(rows)]
    sheet[["earthpv:verdict", "earthpv:pv_m2", "earthpv:pv_m2_before"]] = rows
    sheet.to_csv(path, index=False)
    return [path]


def read_baseline_areas(review):
    stored = review.read_ratings().set_index("building_id").pv_m2_before
    return stored.reindex(review.roofs.building_id[: len(stored)]).tolist()


def test_a_spreadsheet_gives_baseline_areas(review, tmp_path):
    cases = [
        (("yes", "30", "0"), 0),
        (("yes", "30", "Same"), 30),
        (("yes", "30", "12,5 m2"), 12.5),
        (("yes", "30", ""), np.nan),
        (("yes", "30", "?"), np.nan),
        (("yes", "", "same"), np.nan),
        (("no", "", "40"), 40),
        (("no", "", "same"), 0),
        (("unclear", "", "0"), np.nan),
        (("yes", "30", "90000"), np.nan),
        (("yes", "30", "-5"), np.nan),
    ]
    files = write_sheet(review, tmp_path / "a.csv", [row for row, _ in cases])
    with pytest.raises(InputError, match="is not before"):
        import_review(review.directory, files, "one", imagery_date=BASELINE, before_date=NOW)
    refused = import_review(review.directory, files, "one", **DATES)["refused"]
    assert [text[:25] for text in refused] == [f"Roof {n}: the earlier area" for n in (10, 11)]
    expected = pytest.approx([area for _, area in cases], nan_ok=True)
    assert read_baseline_areas(review) == expected
    assert set(review.read_ratings().dropna(subset="pv_m2_before").before_date) == {BASELINE}
    # A file that says nothing of the earlier date takes nothing away.
    rows = [(*row[:2], "") for row, _ in cases]
    import_review(review.directory, write_sheet(review, tmp_path / "b.csv", rows), "one")
    assert read_baseline_areas(review) == expected


def test_marked_outlines_in_a_batch_give_baseline_areas(review, tmp_path):
    roof_tags = [
        *[{"earthpv:verdict": "yes"}] * 3,
        {"earthpv:verdict": "no"},
        {"earthpv:verdict": "no"} | NEW,
        {"earthpv:verdict": "yes", "earthpv:pv_m2": "whole"} | OLD,
        {"earthpv:verdict": "no"},
    ]
    features = [
        (roof.geometry, {"earthpv:id": roof.building_id} | tags)
        for roof, tags in zip(review.roofs.itertuples(), roof_tags, strict=False)
    ]
    features += [
        (make_box_on_roof(review, 0, 5, 5, 10, 4), OLD),
        (make_box_on_roof(review, 0, 20, 5, 10, 2), NEW),
        (make_box_on_roof(review, 0, 5, 20, 3, 3), GONE),
        (make_box_on_roof(review, 1, 5, 5, 5, 5), NEW),
        (make_box_on_roof(review, 2, 5, 5, 5, 5), OLD),
        (make_box_on_roof(review, 2, 20, 5, 5, 5), PANEL),
        (make_box_on_roof(review, 3, 5, 5, 6, 5), GONE),
    ]
    (tmp_path / "back.osm").write_text(build_osm_xml(features))
    with pytest.warns(match="Only some panels are marked.*number 3"):
        assert not import_review(review.directory, [tmp_path / "back.osm"], "one", **DATES)[
            "refused"
        ]
    expected = [49, 0, np.nan, 30, 0, 1600, np.nan]
    assert read_baseline_areas(review) == pytest.approx(expected, rel=0.01, nan_ok=True)
    assert compute_consensus(review).pv_m2[0] == pytest.approx(60, rel=0.01)


def test_ratings_that_differ_on_the_baseline_need_another_and_tracing_bias_cancels(review):
    def make_rating(number, rating_index, now, before, day=BASELINE):
        verdict = Verdict.YES if now else Verdict.NO
        fields = {"pv_m2": now, "pv_m2_before": before, "before_date": day}
        return Rating(
            review.roofs.building_id[number],
            f"{rating_index}",
            verdict,
            look=rating_index,
            **fields,
        )

    first = [
        make_rating(0, 1, 40, 40),
        make_rating(1, 1, 40, 40),
        make_rating(2, 1, None, 25),
        make_rating(3, 1, 40, None),
    ]
    second = [
        make_rating(0, 2, 50, None),
        make_rating(1, 2, 40, 0),
        make_rating(3, 2, 40, 0, "2019-01-01"),
        make_rating(0, 3, 45, 0, "2019-01-01"),
    ]
    review.store_ratings(first + second)
    roofs = compute_consensus(review)
    assert roofs.baseline_m2[:4].tolist() == pytest.approx([45, 20, 25, 0])
    assert roofs.baseline_date[:4].tolist() == [BASELINE] * 3 + ["2019-01-01"]
    assert roofs.needs_rerating[:4].tolist() == [False, True, True, False]
    review.store_ratings([make_rating(1, 3, 40, 0)])
    assert compute_consensus(review).baseline_m2[1] == 0


def test_a_mistyped_baseline_area_is_excluded_and_needs_another_rating(review, tmp_path):
    rows = [("yes", "30", "300"), ("yes", "30", "60"), ("yes", "30", "30")]
    import_review(review.directory, write_sheet(review, tmp_path / "a.csv", rows), "one", **DATES)
    ids = review.roofs.building_id
    review.store_ratings([Rating(name, "two", Verdict.YES, look=2, pv_m2=30) for name in ids[:3]])
    roofs = compute_consensus(review)
    assert roofs.baseline_m2[:3].tolist() == pytest.approx([np.nan, 60, 30], nan_ok=True)
    assert roofs.needs_rerating[:3].tolist() == [True, True, False]
    for rating_index, expected in ((3, np.nan), (4, 30)):
        fields = {"look": rating_index, "pv_m2": 30, "pv_m2_before": 30}
        review.store_ratings([Rating(ids[0], str(rating_index), Verdict.YES, **fields)])
        assert compute_consensus(review).baseline_m2[0] == pytest.approx(expected, nan_ok=True)


def test_a_baseline_is_added_to_a_finished_review(review):
    panel = make_box_on_roof(review, 0, 5, 5, 10, 4)
    ReviewSession(review.directory, "one", "test", NOW).rate_unit(Verdict.YES, "", [panel])
    other = ReviewSession(review.directory, "two", "test", NOW, QueueType.UNMARKED, BASELINE)
    assert other.pending_count == 1 and other.initial_traces == ()  # the second look is still blind
    other.close()
    own = ReviewSession(review.directory, "one", "test", NOW, QueueType.UNMARKED, BASELINE)
    own.rate_unit(Verdict.YES, "", own.initial_traces, [])
    assert read_baseline_areas(review) == [0] and compute_consensus(review).rating_count[0] == 1


def write_roofs(path, count):
    """Write `count` roofs of 20 m by 20 m in rows. A greater count adds to the same ones."""
    roofs = [make_box(40 * (n % 20), 40 * (n // 20), 20, 20) for n in range(count)]
    return write_vector(path, roofs, UTM)


@pytest.fixture(scope="module")
def rated_template(tmp_path_factory):
    """A study whose review has all of its 120 roofs. Forty had 50 m² at BASELINE; sixty do NOW."""
    study = Study.create(tmp_path_factory.mktemp("growth") / "study")
    study.link_input("buildings", write_roofs(study.folder / "roofs.gpkg", 120))
    directory, _ = draw_study_review(study, Design.CAPACITY, 120, 1, SILENT)
    ids = Review.open(directory).roofs.building_id
    index = np.arange(120) % 6
    baseline, now, later = (pd.Series(50.0 * (index < n), ids) for n in (2, 3, 4))
    rate_review(directory, now, np.random.default_rng(0), before=baseline, **DATES)
    return study.folder, later


@pytest.fixture
def rated_study(rated_template, tmp_path):
    return Study.open(shutil.copytree(rated_template[0], tmp_path / "study"))


@pytest.fixture
def later_m2(rated_template):
    """The panel area of each roof at NEXT, when eighty have 50 m²."""
    return rated_template[1]


def approx_exactly(value):
    return pytest.approx(value, rel=1e-6)


@pytest.mark.usefixtures("skip_josm_batches")
def test_a_study_keeps_its_years_and_never_mixes_them(rated_study, later_m2, tmp_path):
    study = rated_study
    first = run_study(study)
    assert first["growth"]["added_m2"]["estimate"] == approx_exactly(1000)
    assert first["growth"]["added_mwp"]["estimate"] == approx_exactly(0.18)
    assert first["growth"]["percent"] == approx_exactly(
        dict.fromkeys(("estimate", "low", "high"), 50)
    )
    directory = revisit_study(study)
    assert (
        revisit_study(study) == directory and run_study(study)["pv_area_m2"] == first["pv_area_m2"]
    )

    old = study.folder / "review-1"
    for path in (old / "back.csv", old / "review.gpkg"):
        with pytest.raises(InputError, match="another year"):
            import_review(directory, [path], "one")
    ReviewSession(directory, "one", "test", NOW).close()  # some imagery is not renewed
    rate_review(directory, later_m2, np.random.default_rng(0), imagery_date=NEXT)
    second = run_study(study)
    assert second["pv_area_m2"]["estimate"] == approx_exactly(4000)
    assert second["growth"]["added_m2"]["estimate"] == approx_exactly(1000)
    assert second["growth"]["removals_seen"] and second["growth"]["before_date"] == NOW
    years = read_years(study)
    assert [year["date"] for year in years] == [BASELINE, NOW, NEXT]
    assert [year["rooftop_mwp"]["estimate"] for year in years] == approx_exactly([0.36, 0.54, 0.72])

    # What comes back late finds its own year.
    shutil.copy(old / "review.gpkg", tmp_path / "review.gpkg")
    assert not merge_work(study, tmp_path / "review.gpkg").changes
    late = write_sheet(Review.open(old), tmp_path / "late.csv", [("no", "", "")])
    assert merge_work(study, late, Sender("late")).changes[0].startswith("review-1:")
    assert "late" not in set(load_combined_sample(study).ratings.reviewer)


def test_a_yes_on_newer_imagery_is_stored_and_overturns_no_verdict(rated_study, tmp_path):
    own = rated_study.folder / "review-1"
    before = compute_consensus(Review.open(own))
    copy = Review.open(shutil.copytree(own, tmp_path / "copy"))
    yes = {"verdict": Verdict.YES, "pv_m2": 90.0, "imagery_date": NEXT, "look": 2}
    copy.store_ratings([Rating(roof, "late", **yes) for roof in copy.roofs.building_id])
    assert not import_review(own, copy.directory, "")["disputed"]
    assert (Review.open(own).read_ratings().reviewer == "late").sum() == 120
    after = compute_consensus(Review.open(own))
    columns = ["verdict", "pv_m2", "imagery_date"]
    assert after[columns].equals(before[columns]) and not after.needs_rerating.any()
    assert after.has_growth[:120].equals(after.verdict[:120] == "no")


@pytest.mark.usefixtures("skip_josm_batches")
def test_old_roofs_do_not_represent_new_buildings(rated_study, later_m2):
    study = rated_study
    directory = revisit_study(study)
    rate_review(directory, later_m2, np.random.default_rng(0), imagery_date=NEXT)
    study.link_input("buildings", write_roofs(study.folder / "newer.gpkg", 126))
    growth = run_study(study)["growth"]
    assert growth["measured_share"] == pytest.approx(120 / 126, rel=1e-3)
    assert growth["added_m2"]["estimate"] == pytest.approx(1000, rel=0.02)


def test_work_packages_carry_the_baseline_and_a_revisit_stays_blind(rated_study, tmp_path):
    study = rated_study
    directory = revisit_study(study)
    address = "http://127.0.0.1/{z}/{x}/{y}"
    wayback = ImagerySource("old", address=address, first_date=NOW, last_date=NOW)
    study.update_settings(baseline_source=wayback.to_document())
    study.link_input("buildings", write_roofs(study.folder / "newer.gpkg", 140))
    draw_study_review(study, Design.CAPACITY, 20, 1, SILENT)
    team = [Member("first"), Member("second", only_josm=True)]
    allocate_tasks(study, team, review=directory)
    for_qgis, for_josm = write_work_packages(study, team, tmp_path / "out")
    assert b"Earlier: old" in zipfile.ZipFile(for_josm).read("review-2/imagery.jos")

    work_package = open_work_package(for_qgis, tmp_path / "first")
    (own,) = list_reviews(work_package)
    assert work_package.read_settings().baseline_source == wayback
    assert own.roofs.last_verdict.isna().all() and not own.roofs.last_pv_m2.any()
    session = ReviewSession(own.directory, "first", "new", NEXT, baseline_date=NOW)
    assert not session.needs_baseline
    session.go_to_rank(int(own.roofs["rank"].iloc[-1]))
    assert session.needs_baseline
    session.rate_unit(Verdict.YES, "", [session.unit.geometry], [])
    returned = export_work(work_package, tmp_path / "out")
    merge_work(study, returned)
    assert Review.open(directory).read_ratings()[
        ["pv_m2_before", "before_date"]
    ].values.tolist() == [[0, NOW]]
    assert not merge_work(study, returned).changes


def test_two_copies_that_differ_only_on_the_baseline_conflict(rated_study, tmp_path):
    study = rated_study
    copy = Study.open(shutil.copytree(study.folder, tmp_path / "copy"))
    for edited_study, area in ((study, 10.0), (copy, 20.0)):
        (own,) = list_reviews(edited_study)
        fields = {"pv_m2": 50.0, "pv_m2_before": area}
        own.store_ratings([Rating(own.roofs.building_id[0], "simulated 1", Verdict.YES, **fields)])
    (conflict,) = merge_work(study, copy.folder).conflicts
    assert "10 m² before" in conflict and "20 m² before" in conflict
