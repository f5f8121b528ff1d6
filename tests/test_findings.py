"""The affected MWp of a cross-check, and review roofs as labels for the aerial model."""

import json
from datetime import date
from types import SimpleNamespace

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
from qgis.core import QgsProcessingException

from earthpv_qgis.core.enums import Verdict
from earthpv_qgis.core.errors import InputError
from earthpv_qgis.cross_checks import findings
from earthpv_qgis.cross_checks.aerial.roof_labels import (
    get_observation_dates,
    is_valid_on,
    label_review_roofs,
)
from earthpv_qgis.cross_checks.affected_capacity import CapacityContext, RoofCapacity
from earthpv_qgis.cross_checks.findings import CurrentEstimate
from earthpv_qgis.cross_checks.scored_roofs import read_scored_roofs
from earthpv_qgis.labels.roof_attribution import PvCover
from earthpv_qgis.survey.combined_sample import CombinedSample
from earthpv_qgis.survey.rating import Rating
from earthpv_qgis.survey.repository import Review
from earthpv_qgis.workflows.opinions.score_aerial import score_aerial
from earthpv_qgis.workflows.opinions.train_aerial import train_aerial
from earthpv_qgis.workflows.reviews.draw import draw_review
from earthpv_qgis.workflows.study.run import run_study
from tests.aerial import write_orthophoto
from tests.helpers import UTM, make_box, write_vector
from tests.towns import add_town

IMAGERY_DATE = "2025-06-01"
WORLD_BOUNDS = -180, -90, 180, 90
FAST_OPTIONS = dict(gsd_m=0.4, architecture="scattering1", augmentation="none")


def test_roofs_in_kwp_without_quadrats():
    capacity = RoofCapacity(0.2, PvCover((0.5, 0.4, 0.3, 0.2, 0.1)))
    area = np.array([40.0, 150])
    assert capacity.compute_kwp_if_pv(area) == pytest.approx([4, 9])
    assert capacity.compute_expected_kwp(area, np.array([0.5, 0.1]), area) == pytest.approx(
        [2, 0.9]
    )


def test_expected_kwp_in_the_quadrats_matches_the_mapped_capacity(town):
    roofs = read_scored_roofs(town.scores, flagged_only=False)
    inside = shapely.intersects(shapely.union_all(town.boundaries), roofs.geometry)
    mapped_m2 = gpd.read_file(town.training / "buildings.gpkg").pv_area_true_m2.sum()
    expected_kwp = (
        CapacityContext.open(town.training, None).compute_expected_kwp(roofs[inside]).sum()
    )
    assert expected_kwp == pytest.approx(0.18 * mapped_m2, rel=0.15)


def test_finding_states_the_effect_on_each_type_of_estimate():
    def get_effect(estimate):
        return findings.build_land_cover_finding(25, 700, "flagged roofs", 1.234, estimate)[
            "effect"
        ]

    assert "of 100 MWp could be too high" in get_effect(CurrentEstimate(100, 0))
    reviewed = get_effect(CurrentEstimate(100, 1))
    assert "is not changed" in reviewed and "too high" not in reviewed
    for mixed in (CurrentEstimate(100, 0.6), None):
        assert "is not changed" in get_effect(mixed) and "too high" in get_effect(mixed)
    audit = findings.build_audit_finding(10, 900, 0.25, 5, CurrentEstimate(120, 0))
    assert audit["headline"].endswith("0.25 MWp at stake") and "5.0% of the 5" in audit["meaning"]
    assert "or 6 MWp" in audit["effect"]
    assert "MWp" not in findings.build_audit_finding(0, 900, 0, 5, None)["headline"]


def test_affected_capacity_uses_the_study_settings(village, study):
    run_study(add_town(study, village))
    roofs = read_scored_roofs(study.folder / "scores")
    directories = study.folder / "training", study.folder / "capacity"
    before = CapacityContext.open(*directories).compute_expected_kwp(roofs).sum()
    study.update_settings(capacity={"kwp_per_m2": 0.2})
    summary = run_study(study)
    context = CapacityContext.open(*directories)
    assert context.compute_expected_kwp(roofs).sum() == pytest.approx(before * 0.2 / 0.18)
    assert context.estimate.mwp == summary["best_mwp"]["estimate"]


def test_yes_is_valid_on_later_imagery_and_no_on_earlier():
    ratings = pd.DataFrame(
        [
            ("old yes", "yes", "2020-01-01"),
            ("old yes", "yes", "2026-01-01"),
            ("new yes", "no", "2020-01-01"),
            ("new yes", "yes", "2025-10-01"),
            ("near yes", "yes", "2025-08-15"),
            ("undated yes", "yes", ""),
            ("old no", "no", "2024-05-01"),
            ("new no", "no", "2020-01-01"),
            ("new no", "bright_roof", "2027-01-01"),
        ],
        columns=["building_id", "verdict", "imagery_date"],
    ).assign(at="2026-03-04T10:00:00+00:00")
    names = ratings.building_id.drop_duplicates()
    roofs = pd.DataFrame({"building_id": names, "verdict": names.str.split().str[-1]})
    is_valid = is_valid_on(
        date(2025, 6, 1), roofs.verdict == "yes", get_observation_dates(roofs, ratings)
    )
    assert names[is_valid].tolist() == ["old yes", "near yes", "new no"]


@pytest.fixture(scope="module")
def hamlets(tmp_path_factory):
    """Twenty simulated hamlets of six roofs, a third of them with panels, and their orthophoto."""
    directory = tmp_path_factory.mktemp("hamlets")
    corners = [
        (110 * (hamlet % 5) + 16 * (n % 3), 90 * (hamlet // 5) + 16 * (n // 3))
        for hamlet in range(20)
        for n in range(6)
    ]
    roofs = [make_box(x, y, 10, 10) for x, y in corners]
    chosen = np.random.default_rng(0).permutation(len(roofs))[:40]
    panels = [make_box(corners[n][0] + 2, corners[n][1] + 2, 6, 5) for n in chosen]
    return SimpleNamespace(
        roofs=roofs,
        has_pv=np.isin(np.arange(len(roofs)), chosen),
        panels=gpd.GeoSeries(panels, crs=UTM).to_crs(4326),
        buildings=write_vector(directory / "buildings.gpkg", roofs, UTM),
        orthophoto=write_orthophoto(directory / "a.tif", roofs, panels, 0.4, UTM),
    )


def create_rated_review(hamlets, directory, transform=lambda entry, roof: entry):
    """Create a review of every roof with the true ratings, each passed through `transform`."""
    draw_review(buildings=hamlets.buildings, output=directory, roofs=len(hamlets.roofs), seed=1)
    review = Review.open(directory)
    entries = []
    for roof in review.roofs.itertuples():
        panels = hamlets.panels[hamlets.panels.intersects(roof.geometry)]
        entry = dict(building_id=roof.building_id, verdict=Verdict.NO, imagery_date=IMAGERY_DATE)
        if len(panels):
            traced = shapely.GeometryCollection(list(panels)).wkt
            entry |= dict(verdict=Verdict.YES, pv_m2=30.0, panels=traced)
        if entry := transform(entry, roof):
            entries.append(Rating(reviewer="one", **entry))
    review.store_ratings(entries)
    return review


@pytest.fixture(scope="module")
def review_model(run, hamlets, tmp_path_factory):
    directory = tmp_path_factory.mktemp("from_review")
    review = create_rated_review(hamlets, directory / "review")
    arguments = dict(
        ORTHOPHOTO=hamlets.orthophoto, REVIEW=review.directory, OUTPUT=directory / "model"
    )
    arguments |= {name.upper().removesuffix("_M"): value for name, value in FAST_OPTIONS.items()}
    result = run("trainaerial", **arguments, IMAGERY_DATE=IMAGERY_DATE)
    return SimpleNamespace(
        review=review, model=directory / "model", arguments=arguments, result=result
    )


def test_a_review_alone_trains_and_each_hamlet_is_held_out_whole(hamlets, review_model):
    assert review_model.result["TEST_AUC"] > 0.9
    assert review_model.result["FINDING"].startswith("The model finds")
    chips = pd.read_csv(review_model.model / "chips.csv")
    outlines = review_model.review.roofs.set_index("building_id").geometry[chips.chip]
    roofs = gpd.GeoSeries(outlines.tolist(), crs=4326)
    assert chips.has_pv.tolist() == roofs.intersects(hamlets.panels.union_all()).tolist()
    assert chips.has_pv.sum() == 40 and chips.chip.is_unique and set(chips.source) == {"review"}
    one, other = roofs.to_crs(UTM).sindex.query(roofs.to_crs(UTM), "dwithin", distance=30)
    assert (chips.fold.to_numpy()[one] == chips.fold.to_numpy()[other]).all()


def test_random_verdicts_give_chance_level_auc(hamlets, tmp_path):
    rng = np.random.default_rng(1)

    def randomise_verdict(entry, roof):
        verdict = Verdict.YES if rng.random() < 0.4 else Verdict.NO
        return dict(building_id=roof.building_id, verdict=verdict, imagery_date=IMAGERY_DATE)

    review = create_rated_review(hamlets, tmp_path / "review", randomise_verdict)
    arguments = dict(
        orthophoto=hamlets.orthophoto, review=review.directory, imagery_date=IMAGERY_DATE
    )
    assert train_aerial(tmp_path / "model", **arguments, **FAST_OPTIONS)["test_auc"] < 0.65


@pytest.mark.parametrize(
    "day, cause",
    [("", "needs IMAGERY_DATE"), ("2023-06-01", IMAGERY_DATE), ("2027-01-01", IMAGERY_DATE)],
)
def test_imagery_of_another_date_is_refused(run, review_model, day, cause):
    with pytest.raises(QgsProcessingException, match=cause):
        run("trainaerial", **review_model.arguments, IMAGERY_DATE=day)


def test_only_included_verdicts_visible_on_the_roof_become_labels(hamlets, tmp_path):
    corrupted = {}

    def corrupt_rating(entry, roof):
        in_yard = shapely.affinity.translate(roof.geometry.centroid.buffer(1e-5), 0, -9e-5)
        defects = {
            "unclear": dict(verdict=Verdict.UNCLEAR, pv_m2=None, panels=""),
            "yard": dict(panels=shapely.GeometryCollection([in_yard]).wkt),
            "sliver": dict(pv_m2=2.0, panels=""),
            "later": dict(imagery_date="2026-06-01"),
        }
        if roof.rank == 90:
            return None
        defect = next((name for name in defects if name not in corrupted), None)
        if defect is None or entry["verdict"] is not Verdict.YES:
            return entry
        corrupted[defect] = roof.building_id
        return entry | defects[defect]

    review = create_rated_review(hamlets, tmp_path / "review", corrupt_rating)
    roofs = review.roofs
    unrated = roofs[roofs["rank"] == 90].iloc[0]
    after_gap = roofs.building_id[(roofs.tile == unrated.tile) & (roofs["rank"] >= 90)]
    sample = CombinedSample.open(review.directory)
    labels = label_review_roofs(sample, WORLD_BOUNDS, date(2025, 6, 1), 300, None)
    adjacent = sum(count for reason, count in labels.excluded.items() if "beside" in reason)
    assert len(after_gap) > 1 and adjacent <= 1 and sum(labels.excluded.values()) == 3 + adjacent
    assert not labels.roofs.building_id.isin([*corrupted.values(), *after_gap]).any()
    assert len(labels.roofs) == len(roofs) - len(after_gap) - len(corrupted) - adjacent
    mapped = shapely.box(*shapely.total_bounds(roofs.geometry))
    assert label_review_roofs(sample, WORLD_BOUNDS, date(2025, 6, 1), 300, mapped).roofs.empty


def test_the_aerial_finding_of_a_worked_example(run, hamlets, review_model, tmp_path):
    """A 100 m² roof with PV holds 100 × 0.324 × 0.18 = 5.84 kWp by the published cover."""
    scores = np.where(hamlets.has_pv, 0.9, 0.05)
    scores[np.flatnonzero(~hamlets.has_pv)[:3]] = 0.8
    scores[np.flatnonzero(hamlets.has_pv)[:2]] = 0.1
    fields = {"p_roofclf": scores, "flagged": scores > 0.5}
    roofs = gpd.GeoDataFrame(fields, geometry=hamlets.roofs, crs=UTM)
    result = score_aerial(roofs, hamlets.orthophoto, review_model.model)
    finding = result.attrs["finding"]
    assert (finding["doubted_roofs"], finding["checked_roofs"]) == (5, 120)
    assert finding["mwp_at_stake"] == pytest.approx((3 * 0.8 + 2 * 0.9) * 5.84e-3, rel=0.01)
    assert result.kwp_at_stake.sum() == pytest.approx(1000 * finding["mwp_at_stake"])
    assert "3 flagged roofs" in finding["meaning"] and "2 unflagged roofs" in finding["meaning"]

    roofs.to_file(tmp_path / "scored.gpkg")
    arguments = dict(BUILDINGS=tmp_path / "scored.gpkg", ORTHOPHOTO=hamlets.orthophoto)
    arguments |= dict(MODEL=review_model.model, OUTPUT="memory:")
    outputs = run("scoreaerial", **arguments, REPORT=tmp_path / "finding.html")
    assert outputs["MWP_AT_STAKE"] == pytest.approx(finding["mwp_at_stake"])
    page = (tmp_path / "finding.html").read_text("utf-8")
    assert f"<h1>{finding['headline']}</h1>" in page and "AUC" not in page
    assert json.loads((review_model.model / "summary.json").read_text("utf-8"))["skill"] in page
    with pytest.raises(InputError, match="would replace it"):
        score_aerial(
            roofs, hamlets.orthophoto, review_model.model, report=review_model.model / "report.html"
        )
    unscored = score_aerial(roofs.geometry[:6], hamlets.orthophoto, review_model.model)
    assert unscored.attrs["finding"]["mwp_at_stake"] is None
