"""Random quadrats measure a total, a census is its map, and sited quadrats get an allowance."""

from dataclasses import replace

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
from scipy import stats

from earthpv_qgis.classifier.calibration_ratios import compute_siting_factor
from earthpv_qgis.classifier.training_store import TrainingStore
from earthpv_qgis.core.enums import Weighting
from earthpv_qgis.core.errors import InputError
from earthpv_qgis.core.intervals import Interval
from earthpv_qgis.estimation.inputs.capacity_inputs import calibrate_on_quadrats
from earthpv_qgis.estimation.quadrat_blocks import estimate_draw_count, find_reached_quadrats
from earthpv_qgis.geometry.geodesy import compute_area_m2
from earthpv_qgis.osm.features import TaggedFeature
from earthpv_qgis.storage.vector_layers import read_area
from earthpv_qgis.study.inputs import set_area
from earthpv_qgis.study.pipeline_status import StepStatus, plan_steps
from earthpv_qgis.workflows.capacity import capacity
from earthpv_qgis.workflows.quadrats.suggest import suggest_quadrats
from earthpv_qgis.workflows.study.run import run_study
from tests.helpers import DECLARATION, PV_TAGS, UTM, make_box, write_vector


def to_lonlat(shapes):
    return gpd.GeoSeries(shapes, crs=UTM).to_crs(4326).to_numpy()


@pytest.fixture
def grid(tmp_path):
    """A town of 20 by 20 plots of 100 m, each with a roof and 10 to 49 m² of PV."""
    corners = [(100 * (n % 20), 100 * (n // 20)) for n in range(400)]
    widths = np.random.default_rng(0).integers(10, 50, 400) / 5
    panels = [make_box(x + 40, y + 40, w, 5) for (x, y), w in zip(corners, widths, strict=True)]
    roofs = [make_box(x + 39, y + 39, 12, 12) for x, y in corners]
    arguments = {
        "buildings": write_vector(tmp_path / "roofs.gpkg", roofs, UTM),
        "area": to_lonlat([make_box(0, 0, 2000, 2000)])[0],
    }
    plots = to_lonlat([make_box(x, y, 100, 100) for x, y in corners])
    return arguments, plots, to_lonlat(panels), 5 * widths


def declare_quadrats(study, boundaries, panels, probability=None):
    with study.database.open() as transaction:
        transaction.change_labels([TaggedFeature("", panel, PV_TAGS, own=True) for panel in panels])
        for boundary in boundaries:
            quadrat_id = transaction.add_quadrat(boundary, "", probability)
            transaction.declare_quadrat(quadrat_id, replace(DECLARATION, zero_confirmed=True))


def estimate_from_plots(grid, tmp_path, rows, is_declared=True, probability=0.1):
    arguments, plots, panels, _ = grid
    fields = {"name": [f"Random {n + 1}" for n in range(len(rows))], "probability": probability}
    quadrats = gpd.GeoDataFrame(fields, geometry=plots[rows], crs=4326)
    quadrats["rule1_complete"] = is_declared
    pv = gpd.GeoDataFrame(geometry=panels[rows[quadrats.rule1_complete]], crs=4326)
    return capacity(**arguments, pv=pv, quadrats=quadrats, output=tmp_path / "capacity")


def test_random_quadrats_of_a_study_give_its_total_without_sentinel_2(grid, study):
    arguments, plots, panels, pv_m2 = grid
    rows = np.random.default_rng(1).choice(400, 20, replace=False)
    study.link_input("buildings", arguments["buildings"])
    set_area(study, arguments["area"])
    declare_quadrats(study, plots[rows[:9]], panels[rows], 0.05)
    assert plan_steps(study)[-1].status is StepStatus.BLOCKED
    declare_quadrats(study, plots[rows[9:]], [], 0.05)
    summary = run_study(study)
    total = summary["total_pv_area_m2"]
    assert summary["complete"] and plan_steps(study)[-1].status is StepStatus.DONE
    assert total["estimate"] == pytest.approx(400 * pv_m2[rows].mean(), rel=0.01)
    assert total["low"] < pv_m2.sum() < total["high"]
    assert "2026-01-15" in summary["basis"]


@pytest.mark.parametrize("is_declared", [np.arange(40) < 15, np.arange(40) % 4 > 0])
def test_undeclared_quadrats_do_not_count_as_empty(grid, tmp_path, is_declared):
    rows = np.random.default_rng(1).choice(400, 40, replace=False)
    total = estimate_from_plots(grid, tmp_path, rows, is_declared)["total_pv_area_m2"]
    assert total["estimate"] == pytest.approx(400 * grid[3][rows[is_declared]].mean(), rel=0.02)


def test_quadrats_that_were_drawn_for_part_of_the_area_give_no_total(grid, tmp_path):
    with pytest.raises(InputError, match="no figure yet"):
        estimate_from_plots(grid, tmp_path, np.arange(0, 100, 5), probability=0.2)


def test_the_number_of_draws_and_the_reached_quadrats():
    counts = np.full(10, 50)
    assert [estimate_draw_count(np.full(10, 20), counts, n) for n in (10e3, 5e3, 20e3)] == [1, 2, 0]
    is_declared = np.array([False, False, True, False])
    names = ["Random 10", "Random 1", "Random 9", "Random 11"]
    assert find_reached_quadrats(names, is_declared).tolist() == [False, True, True, False]
    assert find_reached_quadrats(["a", *names[1:]], is_declared).all()


@pytest.mark.parametrize(("parts", "has_area"), [(1, False), (4, True)])
def test_peshawar_fully_declared_is_a_census(shared_data, study, parts, has_area):
    directory = shared_data / "peshawar"
    panels = gpd.read_file(directory / "pv.gpkg").to_crs(4326)
    area = read_area(directory / "area.gpkg")
    west, south, east, north = area.bounds
    lon, lat = np.linspace((west, south), (east, north), int(np.sqrt(parts)) + 1).T
    boxes = shapely.box(lon[:-1, None], lat[:-1], lon[1:, None], lat[1:]).ravel()
    boundaries = shapely.intersection(boxes, area)
    study.link_input("buildings", directory / "footprints.gpkg")
    if has_area:
        set_area(study, area)
    declare_quadrats(study, boundaries, panels.geometry)
    summary = run_study(study)
    total = summary["total_pv_area_m2"]
    assert summary["complete"] and total["low"] == pytest.approx(total["high"])
    assert summary["next_steps"]["census"] and not summary["next_steps"]["options"]
    assert total["estimate"] == pytest.approx(compute_area_m2(panels.union_all()), rel=0.02)


def test_suggested_sites_are_an_unbiased_sample_of_the_free_land(village):
    options = dict(quadrats=village.quadrats, count=30, size_km2=0.06)
    scored = dict(scores=village.scores, training=village.training)
    every = suggest_quadrats(village.buildings, **options | {"count": 500}, **scored)
    assert (every.probability == 1).all() and (every.buildings == 0).any()
    declared = shapely.union_all(village.boundaries)
    assert shapely.area(shapely.intersection(declared, every.geometry)).sum() < 1e-6 * declared.area
    draws = [suggest_quadrats(village.buildings, **options, **scored, seed=n) for n in range(8)]
    totals = [(sites.buildings / sites.probability).sum() for sites in draws]
    assert np.mean(totals) == pytest.approx(every.buildings.sum(), rel=0.15)
    assert pd.concat(draws).buildings.mean() > 1.5 * every.buildings.mean()
    further = suggest_quadrats(village.buildings, quadrats=draws[0], count=2, size_km2=0.06)
    assert further.name.tolist() == ["Random 31", "Random 32"]


def test_the_siting_factor_is_the_mean_of_the_top_quarter():
    effects = stats.lognorm(np.sqrt(0.44))
    expected = effects.expect(lb=effects.ppf(0.75), conditional=True) / effects.mean()
    factors = [compute_siting_factor(fraction, 0.44) for fraction in (0, 0.5, 1)]
    assert factors == pytest.approx([1, (1 + expected) / 2, expected])


def test_sited_quadrats_are_no_measurement(village, tmp_path):
    calibration = calibrate_on_quadrats(TrainingStore.open(village.training), Weighting.SCORE)
    interval = calibration.allow_for_siting(Interval.from_margins(100, 20, 30), 40)
    assert (interval.low, interval.high) == pytest.approx((120 / 1.982 - 40, 130), rel=0.005)
    assert replace(calibration, sited_fraction=0).siting_factor == 1
    summary = capacity(village.scores, village.training, tmp_path / "capacity")
    assert "no measurement" in summary["basis"]
    assert "no measurement" in (tmp_path / "capacity" / "brief.html").read_text("utf-8")
