"""Drawing blocks: the tiling, the inclusion probabilities, waves and their weights."""

from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely

from earthpv_qgis import draw_review
from earthpv_qgis.classifier.score_store import ScoreStore
from earthpv_qgis.core.enums import UnitType, Verdict
from earthpv_qgis.core.errors import InputError
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.geometry.geodesy import compute_area_m2
from earthpv_qgis.labels.roof_attribution import PvCover
from earthpv_qgis.survey.block_design import add_block_weights
from earthpv_qgis.survey.block_frame import BlockGrid
from earthpv_qgis.survey.block_sampling import BlockPopulation, BlockWave
from earthpv_qgis.survey.combined_sample import CombinedSample
from earthpv_qgis.survey.rating import Rating, decode_outlines
from earthpv_qgis.survey.repository import Review

pytestmark = pytest.mark.usefixtures("skip_josm_batches")
RING = shapely.Point(73.1, 30.5).buffer(0.008).difference(shapely.Point(73.102, 30.5).buffer(0.003))
"""About 2 km² with a hole, on the corner of four cells."""
NO_PV = np.empty(0, object)


def make_layer(*shapes):
    return gpd.GeoDataFrame(geometry=list(shapes), crs=4326)


def draw_blocks(directory, area=RING, **options):
    draw_review(output=directory, area=make_layer(area), design="blocks", **options)
    return Review.open(directory)


def draw_wave(area, count, seed, previous=None, known_pv=NO_PV, size_m=250):
    scores = ScoreStore(Path(), {}, {})
    population = BlockPopulation(UnitType.BLOCK, size_m, area, scores, PvCover(), known_pv)
    return BlockWave.draw(population, previous, count, seed, SILENT)


def rate_no(review, ids):
    review.store_ratings([Rating(block_id, "Ana", Verdict.NO) for block_id in ids])


def assert_tiles(outlines, area):
    outlines = np.asarray(outlines)
    assert shapely.area(outlines).sum() == pytest.approx(area.area, rel=1e-6)
    assert shapely.union_all(outlines).symmetric_difference(area).area < 1e-6 * area.area


@pytest.mark.parametrize("lat", [-33.95, 0.05, 47.05, 64.15])
@pytest.mark.parametrize("size_m", [100, 250, 500])
def test_blocks_have_about_the_requested_size(lat, size_m):
    grid = BlockGrid.create(1900 * 10_000 + int((lat + 90) * 10), size_m)
    outline = grid.get_boxes(np.array([0]))[0]
    assert compute_area_m2(outline) == pytest.approx(grid.block_m2[0, 0])
    assert compute_area_m2(outline) == pytest.approx(size_m**2, rel=0.1)


def test_a_count_past_the_frame_is_a_census_that_tiles_the_area(tmp_path):
    review = draw_blocks(tmp_path, block_count=1000)
    layer = gpd.read_file(tmp_path / "review.gpkg", layer="blocks")
    assert_tiles(layer.geometry, RING)
    assert layer.block_id.is_unique and layer.block_id.str.fullmatch("k[0-9a-f]{16}").all()
    assert (layer.inclusion_probability == 1).all() and (layer.wave == 1).all()
    assert review.roofs.empty and len(review.units) == len(layer)
    frame = review.read_block_frames()[1]
    assert frame.block_count == len(layer)
    assert frame.squares.land_m2.sum() == pytest.approx(compute_area_m2(RING), rel=1e-5)
    rate_no(review, layer.block_id)
    blocks = CombinedSample.open(tmp_path).blocks
    assert (blocks.weight == 1).all()
    np.testing.assert_allclose(blocks.groupby("square").square_fraction.sum(), 1)


def test_waves_of_other_sizes_and_areas_tile_the_union(tmp_path):
    west = shapely.clip_by_rect(RING, 73, 30, 73.1013, 31)
    draw_blocks(tmp_path, west, block_count=8, block_size_m=500)
    review = draw_blocks(tmp_path, block_count=1000, block_size_m=200, extend=tmp_path)
    assert_tiles(review.blocks.geometry, RING)
    assert review.units["rank"].is_unique and review.units.building_id.is_unique
    assert review.blocks.groupby("tile").wave.nunique().eq(1).all()

    rate_no(review, review.blocks.building_id[:8])
    assert CombinedSample.open(tmp_path).get_block_frame(UnitType.BLOCK).area.equals(west)
    rate_no(review, review.blocks.building_id[8:])
    sample = CombinedSample.open(tmp_path)
    assert (sample.blocks.weight == 1).all()
    assert sample.get_block_frame(UnitType.OFF_FOOTPRINT) is None
    with pytest.raises(InputError, match="Every block"):
        draw_blocks(tmp_path, extend=tmp_path)


@pytest.mark.parametrize("is_independent", [False, True])
def test_weights_are_unbiased_wherever_each_wave_stops(is_independent):
    area = shapely.box(73.01, 30.51, 73.03, 30.525)
    plant = shapely.box(73.012, 30.512, 73.017, 30.516)
    known_pv = np.array([plant])
    estimates = []
    for seed in range(50):
        first = draw_wave(area, 24, seed, known_pv=known_pv)
        previous = None if is_independent else first.blocks
        second = draw_wave(area, 16, seed + 1000, previous)
        blocks = pd.concat(
            [
                first.blocks.assign(wave=0, is_included=np.arange(24) < 12),
                second.blocks.assign(wave=1, is_included=np.arange(16) < 14),
            ],
            ignore_index=True,
        )
        follows = np.array([[False, False], [not is_independent, False]])
        weight = add_block_weights(blocks, [first.frame, second.frame], follows).weight
        outlines = blocks.geometry.to_numpy()
        values = shapely.area(outlines), shapely.area(shapely.intersection(outlines, plant))
        estimates.append(np.array(values) @ weight / [area.area, plant.area])
    standard_error = np.std(estimates, axis=0) / np.sqrt(len(estimates))
    assert (np.abs(np.mean(estimates, axis=0) - 1) < 3 * standard_error).all()
    assert (standard_error < 0.07).all()


def test_independent_waves_of_equal_size_count_half_each():
    area = shapely.box(73.01, 30.51, 73.02, 30.52)
    waves = [draw_wave(area, 12, seed) for seed in (0, 1)]
    tables = [wave.blocks.assign(wave=index, is_included=True) for index, wave in enumerate(waves)]
    frames, follows = [wave.frame for wave in waves], np.zeros((2, 2), bool)
    blocks = add_block_weights(pd.concat(tables, ignore_index=True), frames, follows)
    assert blocks.building_id.duplicated().any()
    expected = (0.5 / blocks.inclusion_probability).sum(), 0.5 * 24
    assert (blocks.weight.sum(), blocks.self_weight.sum()) == pytest.approx(expected)


def test_a_larger_count_extends_the_same_order():
    short, long = (draw_wave(RING, count, 3).blocks for count in (5, 20))
    assert short.building_id.tolist() == long.building_id[:5].tolist()
    assert short.inclusion_probability.tolist() == pytest.approx(
        np.minimum(short["size"] * long.priority[5], 1).tolist()
    )


def test_a_capacity_sample_comes_with_blocks_that_know_their_footprints(village, tmp_path):
    settings = draw_review(village.scores, village.training, tmp_path, roofs=40, block_count=30)
    review = Review.open(tmp_path)
    assert (settings["roofs"], settings["blocks"]) == (40, 30)
    assert review.units.unit_type.tolist() == ["roof"] * 40 + ["off_footprint"] * 30
    footprints = gpd.read_parquet(village.buildings).to_crs(4326).geometry.to_numpy()
    for block in review.blocks.itertuples():
        stored = np.array(decode_outlines(block.neighbours), object)
        expected_count = shapely.intersects(footprints, block.geometry).sum()
        assert shapely.intersects(stored, block.geometry).sum() == expected_count


def test_extend_adds_blocks_only_where_they_are_missing(village, tmp_path):
    def draw(**options):
        return draw_review(output=tmp_path, buildings=village.buildings, **options)

    west, both = (make_layer(shapely.box(73.095, 30.535, east, 30.545)) for east in (73.1, 73.11))
    assert draw(area=west, roofs=10, block_count=0)["blocks"] == 0
    assert Review.open(tmp_path).blocks.empty
    settings = draw(area=west, roofs=0, extend=tmp_path)
    assert settings["roofs"] == 10 and settings["blocks"] > 0
    with pytest.raises(InputError, match="cover this area already"):
        draw(area=west, roofs=0, extend=tmp_path)
    assert draw(area=west, roofs=5, extend=tmp_path)["blocks"] == settings["blocks"]
    draw(area=both, roofs=5, extend=tmp_path)
    review = Review.open(tmp_path)
    assert_tiles(review.blocks.geometry, both.geometry[0])
    assert review.roofs["rank"].tolist() == list(range(1, 21))


@pytest.mark.parametrize("design", ["capacity", "blocks"])
@pytest.mark.parametrize("role", ["candidates", "pv"])
def test_a_known_plant_far_from_buildings_is_drawn_with_certainty(village, tmp_path, design, role):
    plant = shapely.box(73.1405, 30.5405, 73.1418, 30.5418)
    draw_review(
        output=tmp_path,
        buildings=village.buildings,
        area=make_layer(shapely.box(73.075, 30.52, 73.15, 30.56)),
        design=design,
        roofs=5,
        block_count=20,
        **{role: make_layer(plant)},
    )
    blocks = Review.open(tmp_path).blocks
    certain = blocks.geometry[blocks.inclusion_probability == 1].to_numpy()
    assert shapely.union_all(certain).intersection(plant).area > 0.8 * plant.area


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"design": "blocks", "block_count": 0}, "BLOCK_COUNT is 0"),
        ({"design": "blocks", "block_size_m": 5}, "BLOCK_SIZE_M is 5"),
        ({"design": "blocks", "block_size_m": float("nan")}, "BLOCK_SIZE_M is nan"),
        ({}, "With only an AREA, choose DESIGN blocks"),
    ],
)
def test_invalid_options_name_their_parameter(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        draw_review(output=tmp_path, area=make_layer(RING), **options)


def test_an_area_past_the_limit_is_refused(tmp_path):
    world = gpd.GeoDataFrame(geometry=[shapely.box(-179, -60, 179, 70)], crs=4326)
    with pytest.raises(InputError, match="at most 40,000"):
        draw_review(output=tmp_path / "review", area=world, design="blocks")
