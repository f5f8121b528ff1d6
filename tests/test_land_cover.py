import json
from datetime import date

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
import torch
from hypothesis import given
from hypothesis import strategies as st
from qgis.core import QgsProcessingException
from sklearn.metrics import f1_score

from benchmarks import real
from earthpv_qgis.core.errors import InputError
from earthpv_qgis.cross_checks import cross_validation
from earthpv_qgis.cross_checks.land_cover import networks
from earthpv_qgis.cross_checks.land_cover.explanation import Explanation
from earthpv_qgis.cross_checks.land_cover.ndvi_extraction import Year
from earthpv_qgis.cross_checks.land_cover.networks import compute_weighted_l1
from earthpv_qgis.cross_checks.land_cover.series_table import SeriesTable, read_fields
from earthpv_qgis.cross_checks.land_cover.time_series import (
    Calendar,
    compute_concentration,
    describe_counterfactual,
    fill_gaps,
)
from earthpv_qgis.cross_checks.study_checks import check_land_cover
from earthpv_qgis.simulation.writers import YEAR_START
from earthpv_qgis.storage.vector_layers import as_layer
from earthpv_qgis.workflows.opinions.explain_land_cover import explain_land_cover
from earthpv_qgis.workflows.opinions.ndvi import ndvi_series
from earthpv_qgis.workflows.study.run import run_study
from tests.helpers import UTM, X0, Y0, make_box, make_flat_image, write_raster, write_vector
from tests.scenes import make_catalogue_handler, write_scene

STEP_COLUMNS = [f"ndvi_{step:02d}" for step in range(1, 13)]


@given(st.lists(st.none() | st.floats(-1, 1), min_size=6, max_size=24))
def test_gap_filling_matches_periodic_numpy_interpolation(values):
    series = np.array(values, float)
    known, filled = np.flatnonzero(~np.isnan(series)), fill_gaps(series[None])[0]
    if 2 * len(known) < len(series):
        assert np.isnan(filled).all()
    else:
        assert filled == pytest.approx(
            np.interp(range(len(series)), known, series[known], period=len(series))
        )


def test_weighted_l1_and_description_wrap_around_the_year():
    change = np.zeros(24)
    change[[0, 23, 2]] = 0.5, 0.3, -0.1
    assert compute_weighted_l1(torch.tensor(change)[None]).item() == pytest.approx(
        1 * 0.3 + 4 * 0.1
    )
    assert compute_concentration(change[None]) == pytest.approx(1)
    description = describe_counterfactual(change, Calendar(24, date(2025, 1, 1)), "field")
    assert (
        description
        == "It would read as field if its NDVI were 0.40 higher from December to January."
    )


@pytest.mark.parametrize("seed", range(3))
def test_folds_never_split_groups_and_f1_matches_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    group, label, predicted = rng.integers(40, size=400), *rng.integers(3, size=(2, 400))
    fold = cross_validation.assign_folds(group, label, 4, rng)
    assert (pd.Series(fold).groupby(group).nunique() == 1).all() and np.bincount(fold).min() > 80
    f1 = cross_validation.compute_f1_by_class(
        cross_validation.compute_confusion_matrix(label, predicted, 3)
    ).mean()
    assert f1 == pytest.approx(f1_score(label, predicted, average="macro"))


def write_monthly_scenes(directory, get_encoding=lambda month: {}):
    """Write 12 scenes. In the west, red is 500 and near infrared rises monthly. June is cloudy."""
    items = []
    for month in range(1, 13):
        values, classes = make_flat_image(40), np.full((40, 40), 9 if month == 6 else 4)
        values[2, :, :20], values[6, :, :20] = 500, 1000 + 200 * month
        items.append(
            write_scene(
                directory,
                f"2025-{month:02d}-15",
                values,
                classes,
                UTM,
                X0,
                Y0 + 400,
                **get_encoding(month),
            )
        )
    return items


def test_series_of_footprints_and_points_from_a_catalogue(run, server, tmp_path):
    encodings = {}, {"offset": 1000}, {"earthsearch:boa_offset_applied": False}
    server.answer = make_catalogue_handler(
        tmp_path, write_monthly_scenes(tmp_path, lambda month: encodings[month % 3])
    )
    shapes = [
        make_box(53, 53, 4, 4),
        make_box(197, 50, 12, 9),
        make_box(55, 55, 0, 0).exterior.interpolate(0),
        make_box(9000, 0, 9, 9),
        None,
    ]
    layer = write_vector(tmp_path / "a.gpkg", shapes, UTM, ndvi_13=0.5, kind=list("abcde"))
    run(
        "ndviseries",
        INPUT=layer,
        START="1 Jan 2025",
        CATALOGUE=server.url,
        OUTPUT=tmp_path / "o.gpkg",
    )
    result, nir = gpd.read_file(tmp_path / "o.gpkg"), 1000 + 200 * np.arange(1, 13)
    west = (nir - 500) / (nir + 500)
    red, mixed = 0.25 * 500 + 0.75 * 1300, 0.25 * nir + 0.75 * 1900
    expected = np.array([west, (mixed - red) / (mixed + red), west])
    expected[:, 5] = expected[:, [4, 6]].mean(axis=1)
    assert result[STEP_COLUMNS][:3].to_numpy() == pytest.approx(expected, abs=2e-4)
    assert result.steps_seen.tolist() == [11, 11, 11, 0, 0]
    assert result[STEP_COLUMNS][3:].isna().all(axis=None)
    assert result.kind.tolist() == list("abcde") and "ndvi_13" not in result


def test_a_real_year_agrees_with_its_own_pixels(shared_data, tmp_path):
    dates, values, classes, grid = real.load_austrian_cube(
        shared_data / "austria" / "timeseries" / "S2_2022_454.nc"
    )
    clear = np.flatnonzero(np.isin(classes, (4, 5)).all(axis=(1, 2)))
    chosen = clear[np.unique(dates.month[clear], return_index=True)[1]]
    for n in chosen:
        write_scene(tmp_path, f"2022-{dates[n].month:02d}-15", values[n], classes[n], *grid)
    point = gpd.GeoSeries([shapely.Point(grid[1] + 45, grid[2] - 45)], crs=grid[0]).to_crs(4326)
    result = ndvi_series(
        pd.DataFrame({"geometry": list(point)}), Year("2022-01-01", scenes=tmp_path)
    )
    red, nir = values[chosen][:, [2, 6], 4, 4].T.astype(float)
    series = result[STEP_COLUMNS].to_numpy()[0]
    assert len(chosen) >= 6
    assert series[dates.month[chosen] - 1] == pytest.approx((nir - red) / (nir + red), abs=1e-4)


@pytest.mark.parametrize("kind", ["LANDCOVER", "LANDCOVER_RASTER"])
def test_examples_from_a_land_cover_layer(run, tmp_path, kind):
    write_monthly_scenes(tmp_path / "scenes")
    cover = write_vector(
        tmp_path / "c.shp",
        [make_box(0, 0, 200, 400), make_box(200, 0, 9000, 400)],
        UTM,
        Class=[10, 50],
    )
    if kind == "LANDCOVER_RASTER":
        cover = write_raster(
            tmp_path / "c.tif",
            np.repeat([10, 50], 20).astype("u1") * np.ones((1, 40, 1), "u1"),
            None,
        )
    options = dict(
        CLASS_FIELD="Class", START="2025-01-01", SCENES=tmp_path / "scenes", PER_CLASS=30
    )
    layer = run("ndviseries", **{kind: cover}, **options, OUTPUT="memory:")["OUTPUT"]
    result = pd.DataFrame([(f["label"], f["ndvi_12"]) for f in layer.getFeatures()]).groupby(0)[1]
    assert result.size().to_dict() == {"10": 30, "50": 30}
    assert result.median().tolist() == pytest.approx([2900 / 3900, 600 / 3200], abs=1e-3)
    with pytest.raises(QgsProcessingException, match="No feature is clear"):
        run("ndviseries", **{kind: cover}, **options | {"START": "2025-10-01"}, OUTPUT="memory:")


def shorten_training(monkeypatch, classifier_steps, noiser_steps):
    """Use fewer steps and smaller batches. `make bench-land-cover` measures the defaults."""
    monkeypatch.setattr(networks, "_CLASSIFIER_STEPS", classifier_steps)
    monkeypatch.setattr(networks, "_NOISER_STEPS", noiser_steps)
    monkeypatch.setattr(networks, "_NOISER_BATCH_SIZE", 64)


def test_the_real_series_meet_their_targets(run, shared_data, tmp_path, monkeypatch):
    shorten_training(monkeypatch, 150, 150)
    table = shared_data / "ndvi" / "sits_modis_ndvi.csv"
    run("trainlandcover", SERIES=table, LABEL_FIELD="label", PREFIX="ndvi_", OUTPUT=tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["test_f1"] >= 0.88
    assert summary["flip_rate"] >= 0.8
    assert summary["within_a_third"] > 0.5
    without = {row["losses"].removeprefix("without_"): row for row in summary["ablation"]}
    assert without["flip"]["flip_rate"] < 0.1
    assert without["realism"]["plausible"] < summary["plausible"]
    assert without["compactness"]["within_a_third"] < summary["within_a_third"]
    run("explainlandcover", SERIES=table, MODEL=tmp_path, OUTPUT=tmp_path / "out.csv")
    result = pd.read_csv(tmp_path / "out.csv")
    assert result.longitude.equals(pd.read_csv(table).longitude)
    assert (result.cover == result.label).mean() > 0.88
    assert result.cf_text.str.contains("NDVI").all()
    flipped = result.dropna(subset="cf_cover").filter(regex=r"^cf_(\d|cover)")
    flipped.rename(columns={"cf_cover": "promised"}).to_csv(tmp_path / "again.csv")
    reclassified = explain_land_cover(tmp_path / "again.csv", tmp_path, prefix="cf_")
    assert (reclassified.cover == reclassified.promised).mean() > 0.99
    assert set(STEP_COLUMNS) < set(reclassified)
    pd.read_csv(table).assign(start_date="2020-03-01").to_csv(tmp_path / "march.csv")
    with pytest.raises(InputError, match="from September.*from March"):
        explain_land_cover(tmp_path / "march.csv", tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "label,t1,t2,t3,t10,t4,t5\na,0.1,0.2,,0.6,0.4,0.5\n",
        "My series\n\nLabel;T1;T2;T3;T10;T4;T5\n\na;0,100;0,2;NA;0,6;0,4;0,5\n;;;;;;\n",
        "label,t1,t2,t3,t10,t4,t5\na,0.1,0.2,-9999,0.6,0.4,0.5\n",
        "label\tt1\tt2\tt3\tt10\tt4\tt5\na\t1000\t2000\t-3000\t6000\t4000\t5000\n",
    ],
)
def test_series_are_parsed_from_common_csv_dialects(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    series = SeriesTable.from_fields(read_fields(as_layer(tmp_path / "a.csv"), "t"), "t", "a.csv")
    assert series.values.tolist() == [pytest.approx([0.1, 0.2, 0.3, 0.4, 0.5, 0.6])]


def test_invalid_series_are_rejected():
    table = pd.DataFrame(0.5, range(2), STEP_COLUMNS)
    for changed, prefix, cause in (
        (table, "evi_", "Check PREFIX"),
        (table.assign(ndvi_03=57), "ndvi_", "57 in ndvi_03"),
        (table.assign(start_date=["2020-01-01", "2021-06-01"]), "ndvi_", "different seasons"),
    ):
        with pytest.raises(InputError, match=cause):
            SeriesTable.from_fields(changed, prefix, "table")


def test_false_demo_footprints_are_classified_as_ground(demo, monkeypatch):
    shorten_training(monkeypatch, 50, 100)
    before = run_study(demo)
    result = check_land_cover(demo, Year(YEAR_START, scenes=demo.folder / "scenes"))
    count = json.loads((demo.folder / "truth.json").read_text())["false_footprints"]
    false_footprints = gpd.read_file(demo.folder / "buildings.gpkg").geometry[-count:]
    explanations = [
        Explanation.from_layers(shape, [as_layer(demo.folder / "landcover" / "roofs.gpkg")])
        for shape in false_footprints
    ]
    detected = [item for item in explanations if item and item.cover == "ground"]
    finding = result.finding
    assert len(detected) > 0.7 * count
    assert finding["doubted_roofs"] - len(detected) < 0.02 * finding["checked_roofs"]
    assert np.mean([item.counterfactual_cover == "roof" for item in detected]) > 0.7
    assert run_study(demo) == before
    assert finding["headline"] in result.report.read_text("utf-8")

    # The affected MWp equals the drop in the quadrat estimate when those footprints are deleted.
    suspects = gpd.read_file(demo.folder / "landcover" / "roofs.gpkg").query("cover == 'ground'")
    assert suspects.kwp_at_stake.sum() / 1000 == pytest.approx(finding["mwp_at_stake"])
    buildings = gpd.read_file(demo.get_input("buildings"))
    removed = buildings.sindex.query(
        suspects.representative_point().to_crs(buildings.crs), "within"
    )[1]
    buildings.drop(index=removed).to_file(demo.folder / "checked.gpkg")
    demo.link_input("buildings", demo.folder / "checked.gpkg")
    old, new = (s["quadrats_only"]["best_mwp"]["estimate"] for s in (before, run_study(demo)))
    assert old - new == pytest.approx(finding["mwp_at_stake"], rel=0.15)
