import json
import shutil
import subprocess
import sys

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
from qgis.core import QgsProcessingException
from rasterio.features import geometry_window
from sklearn.metrics import cohen_kappa_score, recall_score

from benchmarks import real
from earthpv_qgis.core.enums import Verdict
from earthpv_qgis.core.errors import FormatError, InputError
from earthpv_qgis.cross_checks.change import detection, label_audit
from earthpv_qgis.cross_checks.change.unsupervised import (
    ImagePair,
    compute_change_metrics,
    compute_confidence_threshold,
    normalise_confidence,
)
from earthpv_qgis.cross_checks.network_files import CHANGE_MODEL, open_network, write_network
from earthpv_qgis.simulation.scene import PANEL
from earthpv_qgis.study.reviews import list_reviews
from earthpv_qgis.survey.results import write_results
from earthpv_qgis.survey.session import ReviewSession
from earthpv_qgis.workflows.opinions.audit import audit_labels
from earthpv_qgis.workflows.opinions.detect_change import detect_change
from earthpv_qgis.workflows.opinions.train_change import train_change
from earthpv_qgis.workflows.study.run import run_study
from tests.helpers import UTM, make_box, make_import_blocker, write_raster, write_vector


@pytest.fixture(scope="module")
def reflectance(town):
    with rasterio.open(min(town.composites.glob("*.tif"))) as file:
        return file.read().astype("f4") / 1e4


def to_uint16(image):
    return np.nan_to_num(image * 1e4).clip(0).astype("u2")


def write_pair(directory, before, seed):
    """Write a scene whose labels mark the new panels but not the new white roofs."""
    rng, after = np.random.default_rng(seed), before.copy()
    real.insert_patches(after, np.full((1, 10), 0.5), 6, rng)
    truth = real.insert_patches(after, PANEL[None], 8, rng)
    write_raster(directory / "before.tif", to_uint16(before), scale=1e-4)
    write_raster(
        directory / "after.tif",
        to_uint16(after * 1.1 + rng.normal(0.01, 0.002, after.shape)),
        scale=1e-4,
    )
    write_raster(directory / "change.tif", truth[None].astype("u1") * 255, names=None)
    return truth


def read_bands(path):
    with rasterio.open(path) as file:
        return file.read()


@pytest.fixture(scope="module")
def chicago(shared_data):
    """A real image of Chicago, the same with 50 real panel spectra inserted, and their mask."""
    before = real.load_chicago_pair()[0]
    after = before.copy()
    truth = real.insert_patches(after, real.load_panel_spectra(), 50, np.random.default_rng(1))
    return before, after, truth


@pytest.mark.parametrize("gain, offset", [(1, 0), (1.2, 0.05), (0.8, -0.01), (1, 0.1)])
def test_new_pv_on_a_real_city_is_detected_under_any_gain_and_offset(
    run, chicago, tmp_path, gain, offset
):
    before, after, truth = (array.copy() for array in chicago)
    after = after * gain + offset + np.random.default_rng(1).normal(0, 0.003, after.shape)
    after[:, :60], before[:, :, -50:] = np.nan, np.nan
    dates = {
        n.upper(): write_raster(tmp_path / f"{n}.tif", to_uint16(v))
        for n, v in (("before", before), ("after", after))
    }
    result = run("detectchange", **dates, OUTPUT=tmp_path / "change.tif")
    changed, method = read_bands(result["OUTPUT"])
    valid = to_uint16(before).all(axis=0) & to_uint16(after).all(axis=0)
    assert changed[truth & valid].mean() > 0.9 and changed[~truth & valid].mean() < 0.01
    assert not changed[~valid].any() and ((method == 1) == valid).all()
    assert result["METHOD"] == "unsupervised" and "not growth" in result["FINDING"]


def test_two_real_grids_of_one_acquisition_show_little_change(shared_data, tmp_path):
    summary = detect_change(*sorted((shared_data / "chicago").glob("*.tif")), tmp_path / "a.tif")
    (scene,) = summary["scenes"]
    assert scene["pixels"] > 300_000 and scene["changed"] < 0.01 * scene["pixels"]


@pytest.mark.parametrize("seed", range(4))
def test_brightness_haze_and_nodata_are_no_change(reflectance, seed):
    rng, before = np.random.default_rng(seed), reflectance[:, :150, :150].copy()
    after = before * rng.uniform(0.7, 1.4, (10, 1, 1)) + rng.uniform(0, 0.1, (10, 1, 1))
    after[:, rng.random(before.shape[1:]) < 0.2] = np.nan
    assert not ImagePair.from_images(before, after.astype("f4")).changed.any()


def test_removed_array_is_detected_on_a_uniform_image():
    after = np.full((10, 20, 20), 0.2, "f4")
    before = after.copy()
    truth = real.insert_patches(before, PANEL[None], 1, np.random.default_rng(0))
    assert (ImagePair.from_images(before, after).changed == truth).all()


def test_directory_is_mapped_cell_by_cell_without_pytorch(village, tmp_path):
    script = (
        make_import_blocker("torch safetensors") + "import earthpv_qgis.workflows.opinions.audit\n"
    )
    script += (
        "from earthpv_qgis.workflows.opinions.detect_change import *; detect_change(*sys.argv[1:])"
    )
    subprocess.check_call(
        [sys.executable, "-c", script, village.composites, village.composites, tmp_path / "a.tif"]
    )
    scenes = json.loads((tmp_path / "a.change.json").read_text())["scenes"]
    changed, method = read_bands(tmp_path / "a.tif")
    assert [s["cell"] for s in scenes] == [p.stem for p in sorted(village.composites.glob("*.tif"))]
    assert not changed.any() and method.mean() > 0.95


def test_invalid_pairs_are_rejected(reflectance, tmp_path):
    image = to_uint16(reflectance[:, :40, :40])
    old, new = (
        write_raster(
            tmp_path / f"{y}.tif",
            image,
            tags=dict(EARTHPV_FIRST_DATE=f"{y}-01-01", EARTHPV_LAST_DATE=f"{y}-03-01"),
        )
        for y in (2023, 2026)
    )
    far = write_raster(tmp_path / "far.tif", image, x=9000)
    for arguments, cause in (
        ((new, old, tmp_path / "o.tif"), "not swapped"),
        ((far, new, tmp_path / "o.tif"), "No overlap"),
        ((old, new, new), "would replace it"),
        ((old, new, tmp_path / "o.png"), "GeoTIFF"),
    ):
        with pytest.raises(InputError, match=cause):
            detect_change(*arguments)
    assert not (tmp_path / "o.tif").exists() and (read_bands(new) == image).all()


def test_change_metrics_match_scikit_learn():
    predicted, truth = np.random.default_rng(0).random((2, 500)) < [[0.3], [0.1]]
    expected = (
        recall_score(truth, predicted),
        recall_score(~truth, ~predicted),
        cohen_kappa_score(truth, predicted),
    )
    assert tuple(compute_change_metrics(predicted, truth).values()) == pytest.approx(expected)


def test_confidence_threshold_and_normalisation():
    confidence = np.array([4.0, 2, 3])
    assert compute_confidence_threshold(confidence) == pytest.approx(1.8)
    assert normalise_confidence(np.array([3.5]), confidence) == [0.75]


@pytest.fixture(scope="module")
def change_model(run, reflectance, tmp_path_factory):
    directory = tmp_path_factory.mktemp("change")
    for index in range(2):
        truth = write_pair(
            directory / "pairs" / f"=s{index}", reflectance[:, 90 * index :][:, :80, :80], index
        )
    (directory / "pairs" / "=s1" / "change.tif").unlink()
    pixels = [make_box(10 * c, 790 - 10 * r, 10, 10) for r, c in np.argwhere(truth)]
    polygons = gpd.GeoSeries([shapely.union_all(pixels)], crs=UTM).to_crs(3857)
    write_vector(directory / "pairs" / "=s1" / "Change.gpkg", polygons, 3857)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("earthpv_qgis.cross_checks.change.network._BATCH_SIZE", 4)
        run("trainchange", PAIRS=directory / "pairs", STEPS=90, OUTPUT=directory / "model")
    return directory / "model", truth


def test_model_learns_one_type_of_change(change_model):
    summary = json.loads((change_model[0] / "summary.json").read_text())
    assert summary["scenes"][1]["changed_pixels"] == change_model[1].sum()
    for scene in summary["scenes"]:
        assert scene["sensitivity"] > 0.7 and scene["specificity"] > 0.99
        assert scene["kappa"] > scene["unsupervised_kappa"]
    assert "'=s0" in (change_model[0] / "scenes.csv").read_text()


def test_low_confidence_scene_falls_back_to_unsupervised(
    run, change_model, reflectance, tmp_path, monkeypatch
):
    truth = write_pair(tmp_path, reflectance[:, 300:600, 100:190], 7)
    dates = {"BEFORE": tmp_path / "before.tif", "AFTER": tmp_path / "after.tif"}

    def detect_with_threshold(threshold):
        with open_network(change_model[0], CHANGE_MODEL) as model:
            write_network(
                tmp_path,
                CHANGE_MODEL,
                model.settings | {"confidence_cut": threshold},
                model.weights,
            )
        result = run("detectchange", **dates, MODEL=tmp_path, OUTPUT=tmp_path / "o.tif")
        return (
            result,
            read_bands(tmp_path / "o.tif"),
            json.loads((tmp_path / "o.change.json").read_text())["scenes"],
        )

    result, (changed, method), (scene,) = detect_with_threshold(0)
    assert result["METHOD"] == scene["method"] == "model" and (method == 2).all()
    assert compute_change_metrics(changed > 0, truth)["kappa"] > 0.75
    assert 0 <= scene["normalised_confidence"] <= 1
    result, (changed, method), _ = detect_with_threshold(result["CONFIDENCE"] + 0.01)
    detect_change(*dates.values(), tmp_path / "plain.tif")
    assert result["METHOD"] == "unsupervised"
    assert (changed == read_bands(tmp_path / "plain.tif")[0]).all()
    monkeypatch.setattr(detection, "MAX_SCENE_SIDE", 100)
    threshold = np.median([scene["confidence"] for scene in detect_with_threshold(0)[2]])
    result, (_, method), scenes = detect_with_threshold(threshold)
    assert result["METHOD"] == "both" and (method == 1).mean() == pytest.approx(1 / 3)


def test_invalid_scenes_and_models_are_rejected(run, change_model, town, tmp_path):
    pairs = shutil.copytree(change_model[0].parent / "pairs", tmp_path / "pairs")
    write_raster(pairs / "=s0" / "change.tif", np.arange(6400, dtype="u1").reshape(1, 80, 80), None)
    with pytest.raises(InputError, match="Use 1 where changed"):
        train_change(pairs, tmp_path / "out")
    write_raster(pairs / "=s0" / "change.tif", np.ones((1, 80, 80), "u1"), None, x=50_000)
    with pytest.raises(InputError, match="does not cover its scene"):
        train_change(pairs, tmp_path / "out")
    (pairs / "=s0" / "after.tif").unlink()
    with pytest.raises(QgsProcessingException, match="=s0 has no after file"):
        run("trainchange", PAIRS=pairs, OUTPUT=tmp_path / "out")
    with pytest.raises(FormatError, match="does not exist"):
        detect_change(town.composites, town.composites, tmp_path / "o.tif", model=town.training)


def test_bounds_of_a_worked_example():
    roofs = pd.DataFrame(
        {"has_pv": [1, 0, 0, 0], "flagged": [True, True, False, False], "p_roofclf": 0.5}
    )
    result = label_audit.compute_metric_bounds(
        roofs.assign(suspect=[False, True, False, False], compared=True)
    )
    assert [result[name] for name in ("precision", "base_rate", "rate_ratio")] == [
        {"low": 0.5, "high": 1}, {"low": 0.25, "high": 0.5}, {"low": 1, "high": 2}
    ]  # fmt: skip


def test_the_audit_queues_roofs_with_late_panels_and_changes_no_label(run, demo):
    before = (demo.folder / "study.gpkg").read_bytes(), run_study(demo)["best_mwp"]
    training, directory = demo.folder / "training", demo.folder / "stale"
    result = run(
        "auditlabels", TRAINING=training, BEFORE_FOLDER=demo.folder / "earlier", OUTPUT=directory
    )
    summary, (review,) = json.loads((directory / "summary.json").read_text()), list_reviews(demo)
    roofs = gpd.read_file(training / "buildings.gpkg")
    panels = gpd.read_file(demo.folder / "true_pv.gpkg")
    points = panels.set_geometry(panels.representative_point())
    unlabelled = roofs[roofs.pv_area_true_m2 == 0].sjoin(points)
    late, visible = set(unlabelled.building_id), set(unlabelled.query("area_m2 >= 30").building_id)
    listed = review.roofs.building_id
    assert len(visible) > 15 and len(visible & set(listed)) > 0.75 * len(visible)
    assert result["SUSPECTS"] == len(listed) < 3 * len(late)
    assert listed[:10].isin(late).sum() >= 8  # misplaced footprints bring in neighbours
    assert summary["base_rate"]["high"] == pytest.approx(
        (roofs.has_pv.sum() + len(listed)) / len(roofs)
    )
    # The true value is the capacity of the late arrays on unlabelled roofs.
    true_mwp = unlabelled.area_m2.sum() * 0.18 / 1000
    assert 0.5 * true_mwp < result["MWP_AT_STAKE"] < 2 * true_mwp
    assert result["FINDING"].startswith(summary["finding"]["headline"])
    assert f"<h1>{summary['finding']['headline']}" in (directory / "audit.html").read_text("utf-8")
    session = ReviewSession(directory, "one", "newer", "")
    assert "changed toward PV" in session.model_context
    session.rate_unit(Verdict.YES)
    assert write_results(review)["yes"] == 1
    audit_labels(training, demo.folder / "earlier", directory)
    assert len(review.read_ratings()) == 1
    assert before == ((demo.folder / "study.gpkg").read_bytes(), run_study(demo)["best_mwp"])
    with pytest.raises(InputError, match="was trained on"):
        audit_labels(training, demo.folder / "composites", demo.folder / "other")


def crop_composites(composites, reference, output_directory, margin_m=500):
    """Copy the pixels of each raster in `composites` that lie within `margin_m` of `reference`."""
    with rasterio.open(reference) as file:
        extent = shapely.box(*file.bounds).buffer(margin_m)
    for path in composites.glob("*.tif"):
        with rasterio.open(path) as file:
            if extent.intersects(shapely.box(*file.bounds)):
                window = geometry_window(file, [extent])
                write_raster(
                    output_directory / path.name,
                    file.read(window=window),
                    crs=file.crs,
                    transform=file.window_transform(window),
                    tags=file.tags(),
                    nodata=file.nodata,
                    scale=file.scales[0],
                    offset=file.offsets[0],
                )
    return output_directory


def test_unchanged_demo_roofs_give_few_false_positives(demo_directory, tmp_path):
    def detect_in_quadrat(number):
        before = demo_directory / "earlier" / f"{number:02d}.tif"
        after = crop_composites(demo_directory / "composites", before, tmp_path / before.stem)
        return detect_change(before, after, tmp_path / "a.tif")["scenes"]

    stale, *fresh = map(detect_in_quadrat, (1, 7, 8))
    assert sum(scene["changed"] for scene in stale) > 20
    assert max(scene["changed"] for scenes in fresh for scene in scenes) < 10


def test_dates_in_different_units_find_the_same_change(reflectance, tmp_path):
    truth = write_pair(tmp_path, reflectance[:, :120, :120], 3)
    write_raster(tmp_path / "float.tif", read_bands(tmp_path / "after.tif") / np.float32(1e4))
    for name in ("after", "float"):
        (tmp_path / f"{name}-map.tif.ovr").touch()
        detect_change(
            tmp_path / "before.tif", tmp_path / f"{name}.tif", tmp_path / f"{name}-map.tif"
        )
    changed = read_bands(tmp_path / "float-map.tif")[0]
    assert changed[truth].all() and (changed == read_bands(tmp_path / "after-map.tif")[0]).all()
    assert not list(tmp_path.glob("*.ovr"))


def test_a_remote_composites_token_is_neither_stored_nor_shown(
    reflectance, server, tmp_path, monkeypatch
):
    # GDAL would look for side files while it holds the lock that the server thread needs.
    monkeypatch.setenv("GDAL_DISABLE_READDIR_ON_OPEN", "EMPTY_DIR")
    write_pair(tmp_path, reflectance[:, :60, :60], 3)
    write_raster(tmp_path / "one.tif", np.ones((1, 9, 9), "u2"), None)
    server.answer = lambda request: tmp_path / request.path.lstrip("/")
    before, *invalid_urls = (
        f"/vsicurl/{server.url}/{name}.tif?token=secret" for name in ("before", "one", "none")
    )
    assert "secret" not in str(detect_change(before, tmp_path / "after.tif", tmp_path / "o.tif"))
    for url in invalid_urls:
        with pytest.raises(InputError) as error:
            detect_change(url, tmp_path / "after.tif", tmp_path / "o.tif")
        assert "secret" not in str(error.value)
