"""No auxiliary variable depends on the sample: later mapping leaves the total as it was."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely

from benchmarks.reviewers import rate_review
from earthpv_qgis.classifier.training_store import open_scores_and_training
from earthpv_qgis.core.enums import Verdict
from earthpv_qgis.core.errors import EarthPVWarning
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.estimation.aggregation import aggregate_cells
from earthpv_qgis.survey.auxiliary_state import read_auxiliary_state, select_auxiliary_state
from earthpv_qgis.survey.combined_sample import CombinedSample
from earthpv_qgis.survey.rating import Rating
from earthpv_qgis.survey.repository import Review
from earthpv_qgis.survey.sampling_frame import open_sampling_frame
from earthpv_qgis.workflows.capacity import capacity
from earthpv_qgis.workflows.reviews.draw import draw_review
from earthpv_qgis.workflows.reviews.revisit import revisit_review
from earthpv_qgis.workflows.score import score_region
from earthpv_qgis.workflows.train import train
from tests.helpers import PV_TAGS, UTM, make_box

pytestmark = pytest.mark.usefixtures("skip_josm_batches")


@dataclass(frozen=True)
class Population:
    """Roofs in a metric CRS with their true `pv_m2`, and a directory for their reviews."""

    roofs: gpd.GeoDataFrame
    directory: Path

    def get_panels(self, mask, factor=1.0):
        """Return the arrays of the roofs in `mask`, with `factor` times their true area."""
        roofs = self.roofs[mask & (self.roofs.pv_m2 > 0)]
        scales = np.sqrt(factor * roofs.pv_m2 / roofs.area)
        origins = roofs.representative_point()
        outlines = map(shapely.affinity.scale, roofs.geometry, scales, scales, scales, origins)
        return gpd.GeoDataFrame(geometry=list(outlines), crs=roofs.crs).assign(**PV_TAGS)

    def draw_and_rate(self, name, first=0, **options):
        """Draw and rate the review `name`, and return the mask of all its roofs."""
        review = self.directory / name
        options = {"roofs": 200, "block_count": 0} | options
        draw_review(buildings=self.roofs[["geometry"]], output=review, **options)
        sample = Review.open(review).roofs
        points = gpd.GeoSeries(sample.geometry, crs=4326).to_crs(self.roofs.crs)
        index, rows = self.roofs.sindex.query(points.representative_point(), "intersects")
        truth = pd.Series(self.roofs.pv_m2.to_numpy()[rows], sample.building_id[index])
        rate_review(
            review,
            truth.groupby(level=0).max(),
            np.random.default_rng(0),
            first,
            second_ratings=False,
        )
        return np.isin(np.arange(len(self.roofs)), rows)

    def estimate(self, *names, **options):
        reviews = [self.directory / name for name in names]
        output = self.directory / "capacity"
        return capacity(
            buildings=self.roofs[["geometry"]], review=reviews, output=output, **options
        )


@pytest.fixture
def population(tmp_path):
    """1,600 roofs of 100 m² on 2 by 2 km, of which 30% have 20 to 60 m² of panels."""
    rng = np.random.default_rng(1)
    outlines = [make_box(50 * (n % 40), 50 * (n // 40), 10, 10) for n in range(1600)]
    pv_m2 = rng.uniform(20, 60, 1600).round() * (rng.random(1600) < 0.3)
    return Population(gpd.GeoDataFrame({"pv_m2": pv_m2}, geometry=outlines, crs=UTM), tmp_path)


def get_random_mask(population, fraction):
    return np.random.default_rng(2).random(len(population.roofs)) < fraction


def remove_auxiliary_state(review):
    """Make `review` like one that an earlier release drew."""
    with closing(sqlite3.connect(review / "review.gpkg")) as db, db:
        db.executescript("DROP TABLE draw_state; DROP TABLE draw_pv")
        db.execute("DELETE FROM gpkg_contents WHERE table_name LIKE 'draw%'")


def assert_same_total(before, after, rel=1e-3):
    assert after["pv_area_m2"] == pytest.approx(before["pv_area_m2"], rel=rel)
    best = after["best_mwp"]["estimate"]
    assert best == pytest.approx(before["best_mwp"]["estimate"], rel=rel)
    assert sum(part["estimate"] for part in after["components"].values()) == pytest.approx(best)


@pytest.mark.parametrize(("fraction", "is_stored"), [(0, True), (0.4, True), (0.4, False)])
def test_mapping_the_sampled_roofs_leaves_the_total(population, fraction, is_stored):
    is_mapped = get_random_mask(population, fraction)
    pv = population.get_panels(is_mapped) if fraction else None
    is_sampled = population.draw_and_rate("review", pv=pv)
    if not is_stored:
        remove_auxiliary_state(population.directory / "review")
    before = population.estimate("review", pv=pv)
    panels = population.get_panels(is_mapped | is_sampled)
    after = population.estimate("review", pv=panels)
    assert_same_total(before, after)
    mwp_per_m2 = after["power"]["estimate"] / 1000
    mapped_mwp = after["components"]["mapped_mwp"]["estimate"]
    assert mapped_mwp == pytest.approx(panels.area.sum() * mwp_per_m2, rel=0.01)
    squares = gpd.read_file(population.directory / "capacity" / "squares.gpkg")
    assert squares.pv_area_m2.sum() == pytest.approx(after["pv_area_m2"]["estimate"])


def test_the_total_is_the_difference_estimator_on_the_map_at_the_draw(population):
    """With equal roofs, it is the map plus the sample's mean on each roof that was unmapped."""
    pv_m2 = population.roofs.pv_m2.to_numpy()
    is_mapped = get_random_mask(population, 0.5) & (pv_m2 > 0)
    is_sampled = population.draw_and_rate("review", pv=population.get_panels(is_mapped))
    expected_m2 = (
        pv_m2[is_mapped].sum() + pv_m2[is_sampled & ~is_mapped].mean() * (~is_mapped).sum()
    )
    for current in (is_sampled, is_mapped & ~is_sampled):
        summary = population.estimate("review", pv=population.get_panels(current))
        assert summary["pv_area_m2"]["estimate"] == pytest.approx(expected_m2, rel=0.005)


def test_correcting_the_map_on_the_sampled_roofs_keeps_the_map_correction(population):
    is_mapped = get_random_mask(population, 0.8)
    oversized = population.get_panels(is_mapped, 1.5)
    is_sampled = population.draw_and_rate("review", pv=oversized)
    before = population.estimate("review", pv=oversized)
    parts = population.get_panels(is_mapped & ~is_sampled, 1.5), population.get_panels(is_sampled)
    after = population.estimate("review", pv=pd.concat(parts))
    assert_same_total(before, after)
    assert after["reviewed"]["map_factor"] == pytest.approx(1 / 1.5, rel=0.01)


def test_later_pv_on_an_unclear_roof_adds_to_the_total(population):
    population.draw_and_rate("review")
    review = Review.open(population.directory / "review")
    roof = review.roofs.loc[review.roofs.roof_area_m2.idxmax()]
    stored = review.read_ratings().set_index("building_id").reviewer[roof.building_id]
    review.store_ratings([Rating(roof.building_id, stored, Verdict.UNCLEAR)])
    panels = gpd.GeoSeries([roof.geometry], crs=4326).to_crs(UTM).scale(0.9, 0.9)
    before_m2 = population.estimate("review")["pv_area_m2"]["estimate"]
    after_m2 = population.estimate("review", pv=panels)["pv_area_m2"]["estimate"]
    # The total held the roof's prediction, which is below twice the population's mean cover.
    predicted_m2 = 2 * roof.roof_area_m2 * before_m2 / population.roofs.area.sum()
    assert panels.area[0] - predicted_m2 < after_m2 - before_m2 < panels.area[0]


def test_a_later_oversized_map_does_not_raise_the_total_by_its_error(population):
    population.draw_and_rate("review")
    summary = population.estimate("review", pv=population.get_panels(True, 1.5))
    assert summary["reviewed"]["map_factor"] == pytest.approx(1 / 1.5, rel=0.01)
    assert (
        summary["pv_area_m2"]["low"] < population.roofs.pv_m2.sum() < summary["pv_area_m2"]["high"]
    )


def test_later_waves_and_reviews_use_the_first_state(population):
    is_sampled = population.draw_and_rate("first", roofs=100)
    pv = population.get_panels(is_sampled)
    population.draw_and_rate("first", 100, roofs=100, extend=population.directory / "first", pv=pv)
    population.draw_and_rate("second", roofs=100, seed=1, pv=pv)
    assert len(read_auxiliary_state(population.directory / "second").installations) == len(pv)
    before = population.estimate("second", "first")
    assert_same_total(before, population.estimate("second", "first", pv=pv))
    remove_auxiliary_state(population.directory / "first")
    assert_same_total(before, population.estimate("second", "first", pv=pv))


def test_a_revisit_keeps_the_state_and_a_later_state_is_not_used(population):
    pv = population.get_panels(get_random_mask(population, 0.3))
    population.draw_and_rate("review", pv=pv, roofs=60)
    review, revisit = population.directory / "review", population.directory / "revisit"
    revisit_review(review, revisit)
    assert len(read_auxiliary_state(revisit).installations) == len(pv)
    assert len(select_auxiliary_state(CombinedSample.open(review), None).installations) == len(pv)
    with closing(sqlite3.connect(review / "review.gpkg")) as db, db:
        db.execute("UPDATE draw_state SET drawn_at = '2999-01-01T00:00:00+00:00'")
    assert not len(select_auxiliary_state(CombinedSample.open(review), None).installations)


def test_a_repeated_draw_ignores_the_map_that_its_first_run_caused(population):
    pv = population.get_panels(population.draw_and_rate("review"))
    before = population.estimate("review")
    shutil.rmtree(population.directory / "review")
    with pytest.warns(EarthPVWarning, match="another SEED"):
        population.draw_and_rate("review", pv=pv)
    assert_same_total(before, population.estimate("review", pv=pv))


def test_quadrats_that_are_sited_on_sampled_panels_leave_the_total(population):
    is_yes = population.draw_and_rate("review") & (population.roofs.pv_m2 > 0)
    before = population.estimate("review")
    quadrats = gpd.GeoDataFrame(geometry=population.roofs[is_yes].buffer(10), crs=UTM)
    quadrats = quadrats.assign(name=quadrats.index.astype(str), rule1_complete=True)
    after = population.estimate("review", pv=population.get_panels(is_yes), quadrats=quadrats)
    assert after["buildings"]["in_quadrats"] == is_yes.sum()
    assert_same_total(before, after)


def test_a_park_that_is_mapped_later_counts_and_replaces_its_footprints(population):
    park = make_box(-20, -20, 500, 500)
    is_inside = population.roofs.within(park)
    population.roofs.loc[is_inside, "pv_m2"] = 50
    population.draw_and_rate("review")
    before = population.estimate("review")
    tags = {"power": ["plant"], "plant:source": "solar", "plant:method": "photovoltaic"}
    after = population.estimate("review", pv=gpd.GeoDataFrame(tags, geometry=[park], crs=UTM))
    assert after["ground_mwp"]["estimate"] == pytest.approx(park.area * 0.05e-3, rel=0.01)
    expected_m2 = before["pv_area_m2"]["estimate"] - 50 * is_inside.sum()
    assert after["pv_area_m2"]["estimate"] == pytest.approx(expected_m2, rel=1e-3)


def test_a_district_that_is_mapped_later_gets_less_of_the_unmapped_rest(population):
    population.roofs.geometry = population.roofs.translate(0, 0).where(
        population.roofs.index < 800, population.roofs.translate(0, 8000)
    )
    is_north = population.roofs.index >= 800
    population.draw_and_rate("review")
    regions = gpd.GeoDataFrame(
        {"name": ["north"]}, geometry=[make_box(-99, 8000, 3000, 3000)], crs=UTM
    )
    summary = population.estimate("review", pv=population.get_panels(is_north), regions=regions)
    true_m2 = population.roofs.pv_m2[is_north].sum()
    excess_m2 = summary["regions"][0]["pv_area_m2"]["estimate"] - true_m2
    # By its roofs it would get half of the unmapped rest. Four seeds give it 0.20 to 0.31.
    assert 0 <= excess_m2 < 0.35 * (summary["pv_area_m2"]["estimate"] - true_m2)


def test_roofs_that_trained_the_model_have_out_of_fold_predictions(village, tmp_path):
    review, directories = tmp_path / "review", (tmp_path / "scores", tmp_path / "training")
    draw_review(buildings=village.buildings, output=review, roofs=300, block_count=0)
    rate_review(review, village.truth, np.random.default_rng(0), second_ratings=False)
    train(review=review, imagery=village.composites, output=directories[1], ablation=False)
    score_region(
        village.buildings, village.composites, directories[1] / "model.json", directories[0]
    )
    scores, training = open_scores_and_training(*directories)
    roofs = Review.open(review).roofs
    frame = open_sampling_frame(scores, training, None)
    links = aggregate_cells(frame, None, [], roofs, SILENT).sample_units.set_index("roof")
    trained = training.read_rated_roofs(["building_id", "p_roofclf"]).set_index("building_id")
    expected_m2 = roofs.building_id.map(trained.p_roofclf.clip(0.01)) * roofs.roof_area_m2
    expected_m2 = (expected_m2 * training.cover(roofs.roof_area_m2.to_numpy())).dropna()
    assert len(expected_m2) > 250
    assert links.predicted_m2[expected_m2.index].to_numpy() == pytest.approx(expected_m2, rel=1e-4)


def test_a_stored_review_enumerates_only_quadrats_from_before_its_draw(village, tmp_path):
    training = open_scores_and_training(village.scores, village.training)[1]
    draw_review(village.scores, village.training, tmp_path / "after", roofs=300, block_count=0)
    draw_review(buildings=village.buildings, output=tmp_path / "before", roofs=600, block_count=0)
    fractions = []
    for name in ("after", "before"):
        remove_auxiliary_state(tmp_path / name)
        state = select_auxiliary_state(CombinedSample.open(tmp_path / name), training)
        fractions.append(state.quadrats.area / training.mapped_extent.area)
    assert fractions == pytest.approx([1, 0])


def test_bern_is_equal_before_and_after_its_sampled_roofs_are_mapped(shared_data, tmp_path):
    roofs = gpd.read_parquet(shared_data / "bern_register" / "roofs.parquet")
    roofs = roofs[roofs.is_valid].sort_values("pv_m2", ascending=False)[::4].reset_index()
    population = Population(roofs.fillna({"pv_m2": 0}), tmp_path)
    is_mapped = get_random_mask(population, 0.3)
    is_sampled = population.draw_and_rate("review", pv=population.get_panels(is_mapped), roofs=600)
    before = population.estimate("review", pv=population.get_panels(is_mapped))
    after = population.estimate("review", pv=population.get_panels(is_mapped | is_sampled))
    assert_same_total(before, after, rel=0.01)
