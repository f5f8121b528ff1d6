"""Geometry fast paths, checked against GEOS and PROJ."""

import numpy as np
import pyproj
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from earthpv_qgis.core.arrays import intersects_box, may_intersect_boxes
from earthpv_qgis.geometry import wkb
from earthpv_qgis.geometry.cells import format_cell_name, get_cell_box, get_cell_key
from earthpv_qgis.geometry.footprints import Footprints, assign_cells, get_wkb_bounds
from earthpv_qgis.geometry.geodesy import LONLAT, approximate_transform, get_transform, get_utm_crs
from earthpv_qgis.geometry.polygon_array import PolygonArray, is_provably_simple
from earthpv_qgis.geometry.zonal import compute_pixel_weights

quarters = st.integers(-24, 24).map(lambda n: n / 4)
points = st.tuples(quarters, quarters) | st.tuples(
    *[st.floats(-6, 6).map(lambda v: round(v, 6))] * 2
)


def make_footprints(*geometries):
    return Footprints.from_wkb(wkb.from_shapely(np.array(geometries, object)))


@given(st.lists(st.lists(points, min_size=3, max_size=9), min_size=1, max_size=4))
def test_pixel_weights_match_geos_intersections(rings):
    shapes = [shapely.make_valid(shapely.Polygon(ring)).buffer(0) for ring in rings]
    shapes = np.array([shape for shape in shapes if shape.area > 1e-3] + [shapely.box(0, 0, 2, 1)])
    weights = compute_pixel_weights(PolygonArray.from_polygons(shapes), lambda x, y: (x, y))
    pixels = shapely.box(weights.column, weights.row, weights.column + 1, weights.row + 1)
    exact = shapely.area(shapely.intersection(pixels, shapes[weights.polygon_index]))
    assert weights.weight == pytest.approx(exact, abs=1e-8)
    assert np.bincount(weights.polygon_index, weights.weight) == pytest.approx(
        shapely.area(shapes), abs=1e-7
    )


def test_a_ring_proven_simple_is_valid_for_geos():
    rng, proven = np.random.default_rng(0), 0
    for corners in (4, 5, 6, 8):
        rings = shapely.polygons(rng.integers(0, 7, (5000, corners, 2)).astype(float))
        _, x, y, start = wkb.decode_rings(wkb.from_shapely(rings))
        simple = is_provably_simple(x, y, start) & (shapely.area(rings) > 0)
        assert shapely.is_valid(rings[simple]).all()
        proven += simple.sum()
    assert proven > 1000


@pytest.mark.parametrize("lat", [0, 31, -48, 70])
def test_areas_are_true_square_metres(lat):
    shape = shapely.box(10, lat, 10.001, lat + 0.001) - shapely.box(
        10.0002, lat + 2e-4, 10.0005, lat + 5e-4
    )
    true = pyproj.Geod(ellps="WGS84").geometry_area_perimeter(
        shapely.geometry.polygon.orient(shape)
    )[0]
    assert make_footprints(shape, shape.reverse()).area_m2 == pytest.approx([true, true], rel=1e-5)


@pytest.mark.parametrize("lon, lat", [(73, 30), (-87.7, 41.8), (5.9, -0.1), (24, 70)])
def test_the_fitted_projection_is_within_a_millimetre(lon, lat):
    exact = get_transform(LONLAT, get_utm_crs(lon, lat))
    fast = approximate_transform(exact, (lon, lat, lon + 0.1, lat + 0.1), 1e-4)
    x, y = np.random.default_rng(0).uniform(0, 0.1, (2, 5000)) + [[lon], [lat]]
    assert fast is not exact
    assert np.abs(np.subtract(fast(x, y), exact(x, y))).max() < 1e-3


def test_invalid_footprints_are_repaired_or_dropped():
    u = 1e-4
    bow_tie = shapely.Polygon([(0, 0), (u, u), (u, 0), (0, u)])
    overlapping = shapely.MultiPolygon([shapely.box(0, 0, u, u), shapely.box(0, 0, u, u / 2)])
    line, far = shapely.LineString([(0, 0), (u, u)]), shapely.box(5e5, 4e6, 5e5 + 9, 4e6 + 9)
    sliver = shapely.Polygon([(0, 0), (u, 0), (2 * u, 0)])
    result = make_footprints(
        shapely.box(0, 0, u, u), bow_tie, None, line, overlapping, far, sliver, shapely.Polygon()
    )
    assert result.row.tolist() == [0, 1, 4]
    assert result.repaired.tolist() == [False, True, True]
    assert result.area_m2 / result.area_m2[0] == pytest.approx([1, 0.5, 1])


def test_a_footprint_hash_ignores_its_encoding():
    shape = shapely.box(73.0000001, 30.5, 73.0001001, 30.5001)
    same = shape, shape.reverse(), shapely.MultiPolygon([shape]), shapely.force_3d(shape)
    other = shapely.box(73.0000101, 30.5, 73.0001101, 30.5001)
    assert len(set(make_footprints(*same).compute_hashes())) == 1
    assert len(make_footprints(*same, other).drop_duplicates()[0]) == 2


def test_a_building_belongs_to_the_cell_of_its_representative_point():
    u = 1e-4
    shapes = shapely.box(73.1 - np.array([3, 1]) * u, 30.55, 73.1 + np.array([1, 3]) * u, 30.55 + u)
    binary = wkb.from_shapely(shapes)
    assert [format_cell_name(key) for key in assign_cells(binary, get_wkb_bounds(binary))] == [
        "2530_1205",
        "2531_1205",
    ]
    assert get_cell_box(get_cell_key(-87.65, -0.05)) == (-87.7, -0.1, -87.6, 0.0)


def test_is_inside_uses_the_representative_point():
    x, y, size = np.random.default_rng(1).uniform(0, 0.01, (3, 3000))
    shapes = shapely.box(x, y, x + size / 9, y + size / 9) - shapely.box(
        x, y, x + size / 12, y + size / 12
    )
    area, roofs = shapely.Point(0.005, 0.005).buffer(0.003), make_footprints(*shapes)
    expected = shapely.intersects(area, shapely.point_on_surface(shapes[roofs.row]))
    assert (roofs.is_inside(area) == expected).all()


def test_the_coarse_box_filter_has_no_false_negatives():
    corners = np.random.default_rng(2).uniform(0, 1, (5040, 2))
    bounds, boxes = np.split(np.hstack([corners, corners + 0.004]), [5000])
    expected = np.any([intersects_box(bounds, box) for box in boxes], axis=0)
    mask = may_intersect_boxes(bounds, boxes)
    assert mask[expected].all() and mask.mean() < 0.05
