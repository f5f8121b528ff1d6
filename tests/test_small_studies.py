"""The minimal input: three small quadrats, and uninformative imagery."""

import json

import geopandas as gpd
import numpy as np
import pytest
import shapely
from qgis.core import QgsProcessingException

from earthpv_qgis.classifier.score_store import ScoreStore
from earthpv_qgis.classifier.training_store import BUILDINGS_FILE
from earthpv_qgis.survey.repository import Review
from tests.helpers import (
    UTM,
    add_verdict_tags,
    make_box,
    make_flat_image,
    make_noisy_image,
    write_raster,
    write_vector,
)

ROOFS = np.array([make_box(x, y, 9, 9) for x in range(10, 590, 30) for y in range(10, 590, 30)])
PV_ROOFS = np.random.default_rng(0).choice(ROOFS, 25, replace=False)
QUADRATS = [make_box(0, 0, 200, 300), make_box(200, 0, 220, 300), make_box(420, 0, 160, 300)]
"""They contain 190 of the 400 roofs."""
ARRAY_MWP = 25 * 0.18e-3


@pytest.fixture(params=["noise", "constant"])
def small_study(request, run, tmp_path):
    arguments = {
        "BUILDINGS": write_vector(tmp_path / "b.gpkg", ROOFS, UTM),
        "COMPOSITE": write_raster(
            tmp_path / "a.tif",
            make_noisy_image(60) if request.param == "noise" else make_flat_image(60),
        ),
    }
    run(
        "train",
        QUADRATS=write_vector(tmp_path / "q.gpkg", QUADRATS, UTM, name=[1, 2, 3], rule1_complete=1),
        PV=write_vector(tmp_path / "pv.gpkg", shapely.buffer(PV_ROOFS, -2), UTM),
        **arguments,
        OUTPUT=tmp_path / "training",
    )
    run(
        "scoreregion",
        **arguments,
        MODEL=tmp_path / "training" / "model.json",
        OUTPUT=tmp_path / "scores",
    )
    return {"SCORES": tmp_path / "scores", "TRAINING": tmp_path / "training"}


def compute_expected_mwp(small_study):
    """Evaluate the calibration formula directly. With so few PV roofs there is one stratum."""
    labelled = gpd.read_file(small_study["TRAINING"] / BUILDINGS_FILE)
    detected_m2 = labelled.p_roofclf @ labelled.pv_area_true_m2
    coverage = detected_m2 / (labelled.p_roofclf @ labelled.roof_area_m2)
    recall = max(detected_m2 / labelled.pv_area_true_m2.sum(), 0.1)
    scores = ScoreStore.open(small_study["SCORES"])
    all_scores = np.concatenate([scores.read_roofs(key).score for key in scores.cells])
    outlines = np.concatenate([scores.read_roofs(key).bounds for key in scores.cells])
    centres = shapely.centroid(shapely.box(*outlines.T))
    outside = all_scores[~shapely.intersects(labelled.to_crs(4326).union_all(), centres)]
    assert len(outside) == 210
    return outside.sum() * 81 * coverage / recall * 0.18e-3


def test_a_minimal_study_is_calibrated_and_reviewed(small_study, run, tmp_path):
    regions = write_vector(tmp_path / "r.gpkg", [make_box(0, 0, 900, 900)], UTM)
    best = run("capacity", **small_study, REGIONS=regions, OUTPUT=tmp_path / "out")["BEST_MWP"]
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    mapped_count = shapely.intersects(shapely.union_all(QUADRATS), PV_ROOFS).sum()
    assert best == pytest.approx(
        mapped_count * ARRAY_MWP + compute_expected_mwp(small_study), rel=0.005
    )
    assert summary["best_mwp"]["low"] < len(PV_ROOFS) * ARRAY_MWP < summary["best_mwp"]["high"]
    run("drawreview", **small_study, OUTPUT=tmp_path / "review")
    review, batch = Review.open(tmp_path / "review"), tmp_path / "review" / "tiles" / "batch-01.osm"
    assert len(review.roofs) == 400 and (review.roofs.inclusion_probability == 1).all()
    mapped_m2 = review.roofs.known_pv_m2[:60]
    has_pv = np.where(mapped_m2.isna(), mapped_m2.index % 4 == 0, mapped_m2 > 0)
    batch.write_text(add_verdict_tags(batch.read_text(), np.where(has_pv, "yes", "no")))
    run("importreview", REVIEW=review.directory, FILES=str(batch), REVIEWER="one")
    assert (
        run("capacity", **small_study, REVIEW=review.directory, OUTPUT=tmp_path / "out")["BEST_MWP"]
        > best
    )


def test_unmeasured_quantities_are_listed(small_study, run, tmp_path):
    run("capacity", **small_study, OUTPUT=tmp_path / "out")
    assert (
        "sppi_floor_mwp"
        in json.loads((tmp_path / "out" / "summary.json").read_text())["not_measured"]
    )
    with pytest.raises(QgsProcessingException, match="KWP_PER_M2"):
        run("capacity", **small_study, KWP_PER_M2=180, OUTPUT=tmp_path / "out")
