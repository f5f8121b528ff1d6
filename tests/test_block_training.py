"""Fully mapped blocks as training labels."""

import geopandas as gpd
import numpy as np
import pytest
import shapely

from earthpv_qgis import draw_review, train
from earthpv_qgis.core.enums import Verdict
from earthpv_qgis.core.errors import InputError
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.geometry import wkb as wkbs
from earthpv_qgis.geometry.geodesy import compute_area_m2
from earthpv_qgis.simulation.writers import encode_wkb
from earthpv_qgis.study.pipeline_status import plan_steps
from earthpv_qgis.survey.rating import Rating, encode_outlines
from earthpv_qgis.survey.repository import Review

pytestmark = pytest.mark.usefixtures("skip_josm_batches")


def draw_and_trace(village, directory, is_typed=False, **sources):
    """Draw 40 blocks, and store the true arrays of each as its rating."""
    draw_review(output=directory, design="blocks", block_count=40, progress=SILENT, **sources)
    review = Review.open(directory)
    arrays = wkbs.to_shapely(encode_wkb(village.world.panels))
    ratings = []
    for block in review.blocks.itertuples():
        traced = arrays[shapely.intersects(arrays, block.geometry)]
        pv_m2 = compute_area_m2(shapely.intersection(traced, block.geometry)).sum() or None
        panels = "" if is_typed else encode_outlines(traced)
        verdict = Verdict.YES if pv_m2 else Verdict.NO
        ratings.append(Rating(block.building_id, "Ana", verdict, pv_m2=pv_m2, panels=panels))
    review.store_ratings(ratings)
    return review


@pytest.mark.parametrize("is_area_only", [False, True])
def test_roofs_in_blocks_get_their_quadrat_labels_and_one_fold_per_block(
    village, tmp_path, is_area_only
):
    area = gpd.GeoDataFrame(geometry=[shapely.union_all(village.boundaries)], crs=4326)
    stored = {} if is_area_only else {"buildings": village.buildings}
    review = draw_and_trace(village, tmp_path / "review", area=area, **stored)
    summary = train(
        buildings=village.buildings if is_area_only else None,
        imagery=village.composites,
        output=tmp_path / "training",
        review=review.directory,
    )
    roofs = gpd.read_file(tmp_path / "training" / "reviewed.gpkg")
    assert summary["reviewed_roofs"] == len(roofs) > 200
    assert roofs.building_id.is_unique and roofs.p_roofclf.notna().all()

    points = roofs.set_geometry(roofs.representative_point())
    blocks = gpd.read_file(review.directory / "review.gpkg", layer="blocks")
    assert points.sjoin(blocks).groupby("block_id").quadrat.nunique().max() == 1
    assert roofs.quadrat.nunique() == 5
    reference = gpd.read_file(village.training / "buildings.gpkg")
    pairs = points.sjoin(reference, lsuffix="block", rsuffix="quadrat")
    assert len(pairs) > 0.9 * len(roofs) and pairs.has_pv_quadrat.sum() >= 10
    # An array in a yard outside the block is the only PV that a block's tracer does not see.
    assert np.mean(pairs.has_pv_block != pairs.has_pv_quadrat) < 0.01


def test_typed_areas_label_no_roof(village, tmp_path):
    review = draw_and_trace(village, tmp_path / "review", True, buildings=village.buildings)
    with pytest.raises(InputError, match="trace the panels of two blocks"):
        train(imagery=village.composites, output=tmp_path / "training", review=review.directory)


def test_a_study_can_train_on_its_blocks(village, study):
    study.link_input("buildings", village.buildings)
    study.link_input("imagery", village.composites)

    def get_training_status():
        return next(step.status for step in plan_steps(study) if step.name == "training")

    blocked = get_training_status()
    draw_and_trace(village, study.folder / "review-1", buildings=village.buildings)
    assert get_training_status() is not blocked
