"""The views of a block, and the extent in which a roof is shown."""

import numpy as np
import pytest
import shapely
from shapely.affinity import rotate

from earthpv_qgis.geometry.geodesy import LocalProjection, compute_area_m2
from earthpv_qgis.labels.roof_attribution import YARD_M, share_arrays
from earthpv_qgis.survey.block_sweep import BlockSweep
from earthpv_qgis.survey.gallery_page import GalleryRoof

PROJECTION = LocalProjection(73, 30)


@pytest.mark.parametrize(
    "side_m, size_px, view_count",
    [(100, (650, 650), 0), (250, (650, 650), 4), (250, (960, 640), 2), (500, (1400, 500), 8)],
)
def test_the_views_tile_a_block_and_each_adjoins_the_last(side_m, size_px, view_count):
    block = PROJECTION.to_lonlat(shapely.box(0, 0, side_m, side_m))
    sweep = BlockSweep.from_block(block, size_px)
    assert len(sweep.views) == view_count
    if view_count:
        assert compute_area_m2(sweep.views).sum() == pytest.approx(side_m**2, rel=1e-3)
        bounds = shapely.bounds(PROJECTION.to_metres(np.array(sweep.views)))
        assert ((bounds[:, 2:] - bounds[:, :2]) / size_px).max() <= 0.3
        assert (shapely.distance(sweep.views[1:], sweep.views[:-1]) < 1e-7).all()
        overview = sweep.move_by(-1)
        assert sweep.index == 0 and overview.view is None
        assert overview.move_by(-1).seen_count <= 2  # going backwards must skip no view
    for _ in range(view_count - 1):
        assert not sweep.is_complete
        sweep = sweep.move_by(1)
    assert sweep.is_complete and sweep.move_by(1).view is None


def test_the_frame_of_a_terraced_house_omits_the_yards_of_its_neighbours():
    left, roof, right = (PROJECTION.to_lonlat(shapely.box(x, 0, x + 6, 10)) for x in (-6, 0, 6))
    frame = shapely.box(*GalleryRoof.from_outline(roof, (left, right), YARD_M).bounds)
    west, south, east, north = PROJECTION.to_metres(frame).bounds
    assert (south, north) == pytest.approx((-22, 32), abs=0.1) and east - west < 46
    frame = shapely.box(*GalleryRoof.from_outline(roof, (left, right), 0).bounds)
    assert PROJECTION.to_metres(frame).bounds == pytest.approx((-2, -2, 8, 12), abs=0.1)


@pytest.mark.parametrize("seed", range(10))
def test_every_array_of_a_roof_reaches_into_its_frame(seed):
    rng = np.random.default_rng(seed)
    corners = np.vstack([[0, 0], rng.uniform(-35, 35, (12, 2))])
    boxes = shapely.box(*corners.T, *(corners + rng.uniform(4, 20, corners.shape)).T)
    roofs = np.array([rotate(box, rng.uniform(0, 90)) for box in boxes])
    arrays = shapely.buffer(shapely.points(rng.uniform(-30, 50, (1000, 2))), 0.3, quad_segs=1)
    shares = share_arrays(arrays, roofs, YARD_M)
    own_arrays = arrays[shares.array_index[shares.roof_index == 0]]
    roof, *neighbours = PROJECTION.to_lonlat(roofs)
    frame = shapely.box(*GalleryRoof.from_outline(roof, neighbours, YARD_M).bounds)
    assert len(own_arrays) and shapely.within(own_arrays, PROJECTION.to_metres(frame)).all()
