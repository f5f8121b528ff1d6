"""The simulator's field conditions, against their definitions."""

import numpy as np
import pytest
import shapely

from earthpv_qgis.geometry import wkb
from earthpv_qgis.geometry.geodesy import LocalProjection, compute_area_m2
from earthpv_qgis.simulation import field_conditions as conditions
from earthpv_qgis.simulation.writers import encode_wkb


@pytest.fixture(scope="module")
def roofs(village):
    return wkb.to_shapely(encode_wkb(village.world.roofs))


def count_shared_arrays(world, roofs):
    arrays = wkb.to_shapely(encode_wkb(world.panels))
    return (np.bincount(shapely.STRtree(roofs).query(arrays, "intersects")[0]) > 1).sum()


def test_widened_arrays_reach_other_roofs_and_keep_a_true_area(village, roofs):
    world = conditions.widen_arrays(village.world, 0.5, np.random.default_rng(0))
    arrays = wkb.to_shapely(encode_wkb(world.panels))
    assert compute_area_m2(arrays) == pytest.approx(world.panel_area_m2, rel=1e-3)
    assert shapely.union_all(arrays).area == pytest.approx(shapely.area(arrays).sum(), rel=1e-4)
    assert count_shared_arrays(world, roofs) > count_shared_arrays(village.world, roofs) + 20


def test_estates_are_missing_whole(village, roofs):
    rng = np.random.default_rng(0)
    masks = [
        conditions.select_missing_estates(village.world.roofs.bounds, 0.2, rng) for _ in range(50)
    ]
    assert np.mean(masks) == pytest.approx(0.2, abs=0.03)
    index, nearest = shapely.STRtree(roofs).query_nearest(roofs, exclusive=True)
    assert (masks[0][index] == masks[0][nearest]).mean() > 0.95


def test_farm_arrays_lie_beyond_every_yard(village, roofs):
    arrays = conditions.sample_farm_arrays(village.world.box, roofs, 50, np.random.default_rng(0))
    to_metres = LocalProjection.from_box(village.world.box).to_metres
    distance_m = shapely.distance(to_metres(arrays), shapely.union_all(to_metres(roofs)))
    assert len(arrays) > 40 and distance_m.min() > 20


def test_scaling_multiplies_areas_and_look_alikes_are_small(roofs):
    scaled = conditions.scale_outlines(roofs, 1.3)
    assert shapely.area(scaled) == pytest.approx(1.3 * shapely.area(roofs), rel=1e-6)
    look_alikes = conditions.sample_look_alikes(roofs, 0.1, np.random.default_rng(0))
    assert len(look_alikes) == pytest.approx(0.1 * len(roofs), rel=0.2)
    assert shapely.area(look_alikes).mean() < 0.3 * shapely.area(roofs).mean()


def test_old_imagery_shows_the_fraction_that_the_growth_rate_implies(village, roofs):
    rng = np.random.default_rng(0)
    imagery = conditions.DatedImagery.sample(village.world.box, 3, 4, rng)
    is_visible = imagery.select_visible(roofs, 0.6, rng)
    for scene, age_years in zip(imagery.scenes, imagery.age_years, strict=True):
        is_inside = shapely.contains(scene, roofs)
        assert is_visible[is_inside].mean() == pytest.approx(1.6**-age_years, abs=0.06)
