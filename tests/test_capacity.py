"""The estimate from quadrats alone, on a simulated town."""

import json
import shutil

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely

from earthpv_qgis.core.enums import Weighting
from earthpv_qgis.core.errors import InputError
from earthpv_qgis.geometry.geodesy import compute_area_m2
from earthpv_qgis.simulation.writers import sample_mapped_pv
from earthpv_qgis.workflows.capacity import capacity
from earthpv_qgis.workflows.score import score_region
from earthpv_qgis.workflows.train import train
from tests.helpers import make_box, make_flat_image, read_scores, write_raster, write_vector


@pytest.fixture
def run_capacity(town, tmp_path):
    return lambda scores=town.scores, **options: capacity(
        scores, town.training, tmp_path / "out", **options
    )


@pytest.fixture
def run_village(village, tmp_path):
    return lambda scores=village.scores, **options: capacity(
        scores, village.training, tmp_path / "out", **options
    )


@pytest.fixture(scope="module")
def default_mwp(town, tmp_path_factory):
    """The town's estimate with the default options."""
    return get_best_mwp(capacity(town.scores, town.training, tmp_path_factory.mktemp("default")))


def get_best_mwp(summary):
    return summary["best_mwp"]["estimate"]


def test_the_estimate_is_near_the_simulated_truth_and_its_parts_add_up(
    town, run_capacity, tmp_path
):
    summary, truth = run_capacity(pv=town.pv), town.world.panel_area_m2.sum()
    assert summary["pv_area_m2"]["estimate"] == pytest.approx(truth, rel=0.2)
    assert summary["best_mwp"]["low"] < truth * 0.18e-3 < summary["best_mwp"]["high"]
    assert sum(part["estimate"] for part in summary["components"].values()) == pytest.approx(
        get_best_mwp(summary)
    )
    assert pd.read_csv(tmp_path / "out" / "cells.csv").best_mwp.sum() == pytest.approx(
        get_best_mwp(summary)
    )
    mapped = compute_area_m2(gpd.read_file(town.pv).geometry.to_numpy()).sum()
    assert summary["components"]["mapped_mwp"]["estimate"] == pytest.approx(
        mapped * 0.18e-3, rel=1e-3
    )
    assert summary["not_measured"]["candidates_mwp"].startswith("not measured")


@pytest.mark.parametrize("weighting", Weighting)
def test_the_total_is_a_ratio_estimate_on_the_roofs_outside_the_quadrats(
    town, run_capacity, weighting, monkeypatch
):
    """With one stratum the two ratios cancel to ΣT / Σw·A."""
    monkeypatch.setattr("earthpv_qgis.classifier.calibration_ratios.MIN_ROOFS_PER_BIN", np.inf)
    monkeypatch.setattr("earthpv_qgis.classifier.applicability.DENSITY_MARGIN", 1000)

    def sum_weighted_area(roofs):
        flagged = roofs.p_roofclf >= town.summary["deployment_threshold"]
        return roofs.roof_area_m2 @ (roofs.p_roofclf if weighting is Weighting.SCORE else flagged)

    mapped, roofs = gpd.read_file(town.training / "buildings.gpkg"), read_scores(town.scores)
    roofs = roofs[~roofs.representative_point().within(shapely.union_all(town.boundaries))]
    expected = (
        mapped.pv_area_true_m2.sum() / sum_weighted_area(mapped) * sum_weighted_area(roofs) * 0.2e-3
    )
    summary = run_capacity(weighting=weighting, kwp_per_m2=0.2)
    assert get_best_mwp(summary) - summary["components"]["mapped_mwp"]["estimate"] == pytest.approx(
        expected, rel=5e-3
    )
    assert get_best_mwp(summary) == pytest.approx(
        next(v["best_mwp"] for v in summary["variants"] if v["weighting"] == weighting)
    )


def test_mapping_more_of_the_same_pv_adds_nothing(town, run_capacity, tmp_path, monkeypatch):
    monkeypatch.setattr("earthpv_qgis.classifier.applicability.DENSITY_MARGIN", 1000)
    tags, panels = sample_mapped_pv(town.world, town.boundaries, 0.7, np.random.default_rng(0))
    twice = write_vector(tmp_path / "pv.gpkg", [*panels, *panels], **pd.concat([tags, tags]))
    assert get_best_mwp(run_capacity(pv=twice)) == pytest.approx(
        get_best_mwp(run_capacity()), rel=1e-3
    )
    with pytest.raises(InputError, match="distance .* was removed.* give subtract"):
        run_capacity(pv=twice, dedup="distance")


def test_cells_outside_the_domain_are_not_extrapolated_to(town, run_capacity, tmp_path):
    gpd.read_parquet(town.buildings)[::200].to_parquet(tmp_path / "few.parquet")
    score_region(tmp_path / "few.parquet", town.composites, town.model, tmp_path / "scores")
    summary = run_capacity(tmp_path / "scores", pv=town.pv)
    cells = pd.read_csv(tmp_path / "out" / "cells.csv")
    assert not cells.in_domain.any() and cells.modelled_below_400_mwp.isna().all()
    assert get_best_mwp(summary) == summary["components"]["mapped_mwp"]["estimate"]
    assert "modelled_below_400_mwp" in summary["not_measured"].keys() - summary["components"].keys()
    assert "not measured" in (tmp_path / "out" / "report.html").read_text("utf-8")


def test_a_ground_site_across_a_cell_edge_counts_once_at_the_site_power_density(
    run_capacity, default_mwp, tmp_path
):
    site = shapely.box(73.098, 30.5801, 73.103, 30.5802).buffer(5e-5)
    far = shapely.box(10, 10, 10.01, 10.01)
    layer = write_vector(
        tmp_path / "site.gpkg", [site, far], power="plant", **{"plant:source": "solar"}
    )
    for role in ("pv", "candidates"):
        added_mwp = get_best_mwp(run_capacity(**{role: layer})) - default_mwp
        assert added_mwp == pytest.approx(compute_area_m2(site) * 0.05e-3, rel=1e-3)


def test_regions_add_up(village, run_village, tmp_path):
    shapes = [
        shapely.box(73, 30, 73.09, 31),
        shapely.box(73.09, 30, 74, 31),
        shapely.box(0, 0, 1, 1),
    ]
    regions = write_vector(tmp_path / "regions.gpkg", shapes, NAME=["<i>West", "East", "Sea"])
    summary = run_village(pv=village.pv, regions=regions)
    west, east, sea = summary["regions"]
    assert get_best_mwp(west) + get_best_mwp(east) == pytest.approx(get_best_mwp(summary))
    assert "best_mwp" not in sea
    assert "&lt;i&gt;West" in (tmp_path / "out" / "report.html").read_text("utf-8")


def retrain_and_estimate(town, tmp_path, quadrats):
    quadrats.to_file(tmp_path / "q.gpkg")
    inputs, run = (town.buildings, town.composites), (tmp_path / "s", tmp_path / "t")
    training_summary = train(tmp_path / "q.gpkg", town.pv, *inputs, run[1], ablation=False)
    score_region(*inputs, run[1] / "model.json", run[0])
    return training_summary, capacity(*run, tmp_path / "c")


def test_a_towns_quadrats_calibrate_its_squares_and_nothing_else_reads_as_zero(town, tmp_path):
    densest = pd.DataFrame(town.summary["folds"]).nlargest(3, "density_per_km2")
    _, summary = retrain_and_estimate(
        town, tmp_path, gpd.read_file(town.quadrats).query("name in @densest.quadrat")
    )
    cells, squares = (gpd.read_file(tmp_path / "c" / f"{n}.gpkg") for n in ("cells", "squares"))
    assert (cells.density_per_km2 < densest.density_per_km2.min()).all()
    assert 0.25 < summary["measured_share"] < 0.95 and summary["buildings"]["priced"] > 3000
    assert "<h1>Part of the area" in (tmp_path / "c" / "report.html").read_text("utf-8")
    unmeasured = squares[squares.measured_share == 0]
    assert len(unmeasured) and not (unmeasured.best_mwp == 0).any()
    assert unmeasured.best_mwp_high.isna().all()

    empty = unmeasured.geometry[unmeasured.best_mwp.isna()].iloc[0].buffer(-3e-4)
    regions = write_vector(tmp_path / "r.gpkg", [empty], name=["Far"])
    (tmp_path / "register.csv").write_text("name,MWp\nFar,1\n")
    summary = capacity(
        tmp_path / "s",
        tmp_path / "t",
        tmp_path / "c",
        regions=regions,
        register=tmp_path / "register.csv",
    )
    assert "best_mwp" not in summary["regions"][0]
    assert summary["register"]["ratio"] is None and summary["register"]["not_measured"] == ["Far"]


def test_a_duplicated_quadrat_counts_once(town, default_mwp, tmp_path):
    quadrats = gpd.read_file(town.quadrats)
    duplicates = quadrats[:4].assign(name=list("abcd"), geometry=quadrats[:4].translate(1e-4, 1e-4))
    training_summary, summary = retrain_and_estimate(
        town, tmp_path, pd.concat([quadrats, duplicates])
    )
    assert len(training_summary["folds"]) == 14
    assert get_best_mwp(summary) == pytest.approx(default_mwp, rel=0.03)


def test_a_quadrat_with_a_low_inclusion_probability_has_a_larger_weight(
    town, default_mwp, tmp_path
):
    has_high_adoption = pd.DataFrame(town.summary["folds"]).rate_ratio.rank().to_numpy() <= 5
    quadrats = gpd.read_file(town.quadrats).assign(
        probability=np.where(has_high_adoption, 0.02, 0.5)
    )
    assert get_best_mwp(retrain_and_estimate(town, tmp_path, quadrats)[1]) > 1.1 * default_mwp


def test_without_an_area_only_the_pv_among_the_footprints_counts(town, run_capacity, tmp_path):
    roofs, disc = gpd.read_parquet(town.buildings), shapely.Point(73.12, 30.55).buffer(0.015)
    roofs[roofs.within(disc)].to_parquet(tmp_path / "some.parquet")
    score_region(tmp_path / "some.parquet", town.composites, town.model, tmp_path / "scores")
    panels = gpd.read_file(town.pv).geometry
    estimate = run_capacity(tmp_path / "scores", pv=town.pv)["components"]["mapped_mwp"]["estimate"]
    assert estimate == pytest.approx(
        compute_area_m2(panels[panels.within(disc)].to_numpy()).sum() * 0.18e-3, rel=0.05
    )


def test_quadrats_on_another_continent_calibrate_nothing(town, tmp_path):
    roofs = [make_box(x, y, 12, 12) for x in range(0, 990, 40) for y in range(0, 990, 40)]
    far = "EPSG:32616"
    inputs = (
        write_vector(tmp_path / "b.gpkg", roofs, far),
        write_raster(tmp_path / "a.tif", make_flat_image(100), crs=far),
    )
    score_region(*inputs, town.model, tmp_path / "scores")
    summary = capacity(tmp_path / "scores", town.training, tmp_path / "out")
    assert "best_mwp" not in summary and summary["domain"]["median_distance_km"] > 10_000
    assert "The quadrats are far away" in (tmp_path / "out" / "report.html").read_text("utf-8")


def test_a_users_own_regions_file_is_neither_replaced_nor_deleted(run_village, tmp_path):
    (tmp_path / "out").mkdir()
    regions = write_vector(tmp_path / "out" / "regions.gpkg", [shapely.box(73, 30, 74, 31)])
    before = regions.read_bytes()
    run_village()
    with pytest.raises(InputError, match="would be replaced"):
        run_village(regions=regions)
    assert regions.read_bytes() == before


def test_the_trust_gate_uses_only_trusted_quadrats(town, run_capacity):
    ratios = pd.read_csv(town.training / "folds.csv").rate_ratio
    assert run_capacity(trust_gate=True)["domain"]["quadrats"] == ratios.between(0.5, 2).sum()


def test_best_is_never_below_the_floor(town, run_capacity, tmp_path, monkeypatch):
    monkeypatch.setattr("earthpv_qgis.classifier.calibration_ratios.MIN_AREA_RECALL", 1e6)
    summary = run_capacity()
    floor, mapped = summary["sppi_floor_mwp"], summary["components"]["mapped_mwp"]
    assert summary["components"]["floor_top_up_mwp"]["estimate"] > 0
    assert get_best_mwp(summary) == pytest.approx(floor["estimate"] + mapped["estimate"])


def test_scores_of_another_model_are_refused(village, run_village, tmp_path):
    model = json.loads(village.model.read_text())
    model["w"][0] += 0.1
    (tmp_path / "model.json").write_text(json.dumps(model))
    score_region(village.buildings, village.composites, tmp_path / "model.json", tmp_path / "other")
    with pytest.raises(InputError, match="another model"):
        run_village(tmp_path / "other")
    shutil.copytree(village.scores, tmp_path / "mixed")
    shutil.copy(min((tmp_path / "other").glob("*.parquet")), tmp_path / "mixed")
    with pytest.raises(InputError, match="another run"):
        run_village(tmp_path / "mixed")


def test_an_unlisted_score_file_is_ignored_and_a_missing_one_is_refused(
    village, run_village, tmp_path
):
    copy = shutil.copytree(village.scores, tmp_path / "copy")
    cell = min(copy.glob("*.parquet"))
    shutil.copy(cell, copy / f"{cell.stem} (backup).parquet")
    assert get_best_mwp(run_village(copy)) == get_best_mwp(run_village())
    cell.unlink()
    with pytest.raises(InputError, match="missing or damaged"):
        run_village(copy)


def test_the_training_directory_is_not_overwritten(town):
    with pytest.raises(InputError, match="another kind of result"):
        capacity(town.scores, town.training, town.training)
