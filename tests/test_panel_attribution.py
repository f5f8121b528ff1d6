"""The rule that shares whole arrays among sampling units."""

import numpy as np
import pandas as pd
import pytest
import shapely
from shapely import box

from earthpv_qgis.core.enums import Label, UnitType
from earthpv_qgis.core.errors import InputError
from earthpv_qgis.geometry.geodesy import LocalProjection, compute_area_m2
from earthpv_qgis.labels.installations import Installations
from earthpv_qgis.labels.roof_attribution import PvCover, attribute_pv_to_roofs
from earthpv_qgis.osm.pv_filter import select_pv
from earthpv_qgis.survey.panel_attribution import (
    PanelLayer,
    build_shade,
    get_max_panel_area_m2,
    measure_traces,
    split_traces,
)
from earthpv_qgis.survey.rating import encode_outlines

PROJECTION = LocalProjection(73.05, 30.55)
ROOF, NEIGHBOUR = box(0, 0, 10, 10), box(10, 0, 20, 10)


def to_lonlat(shapes):
    return PROJECTION.to_lonlat(np.array(shapes, object))


def make_unit(shape, neighbours=(), unit_type=UnitType.ROOF):
    wkt = encode_outlines(to_lonlat(neighbours))
    return pd.Series(
        dict(geometry=to_lonlat([shape])[0], neighbours=wkt, unit_type=unit_type.value)
    )


@pytest.mark.parametrize(
    "outlines, parcel_m2, roof_m2",
    [
        ([box(1, 1, 5, 6), box(3, 1, 7, 6)], 30, 30),  # overlaps count once
        ([box(-8, 0, 4, 5)], 60, 60),  # overhang
        ([box(5, 0, 11, 5)], 25, 25),  # a sliver on the neighbour
        ([box(2, 0, 16, 5)], 40, 40),  # one array across both
        ([box(8, 5, 18, 15)], 20, 20),  # the overhang is shared in proportion
        ([box(12, 2, 17, 7)], 0, 0),
        ([box(-14, 0, -10, 5)], 20, 0),  # in the yard
        ([box(8, 12, 14, 17)], 15, 0),  # equally near to both
        ([box(22, 0, 26, 5)], 0, 0),  # in the neighbour's yard
        ([box(-30, 0, -26, 5)], 0, 0),
        ([box(-40, 0, 5, 30)], 0, 0),  # a park that overlaps the roof
    ],
)
def test_a_roof_gets_its_share_of_whole_arrays(outlines, parcel_m2, roof_m2):
    unit = make_unit(ROOF, [NEIGHBOUR])
    actual = [measure_traces(unit, to_lonlat(outlines), label)[0] for label in Label]
    assert actual == pytest.approx([parcel_m2, roof_m2], abs=0.05)


def test_no_trace_is_rejected_for_its_size():
    """70% of the 7,000 m² lie on the roof."""
    unit = make_unit(box(0, 0, 70, 70))
    area_m2, is_used = measure_traces(unit, to_lonlat([box(0, 0, 100, 70)]), Label.PARCEL)
    assert area_m2 == pytest.approx(7000, rel=1e-4) and is_used.all()


def test_arrays_of_neighbours_and_off_footprint_arrays_are_used():
    outlines = [box(12, 2, 17, 7), box(-45, 0, -5, 30), box(90, 0, 95, 5), box(1, 1, 1.1, 1.1)]
    areas = split_traces(make_unit(ROOF, [NEIGHBOUR]), to_lonlat(outlines), Label.PARCEL)
    assert areas.is_used.tolist() == [True, True, False, False]
    actual = areas.pv_m2, areas.other_units_m2, areas.off_footprint_m2
    assert actual == pytest.approx([0, 25, 1225], abs=0.05)


def test_a_self_intersecting_outline_is_rejected():
    bow_tie = shapely.Polygon([(1, 1), (7, 1), (1, 7), (7, 7)])
    with pytest.raises(InputError, match="crosses itself"):
        measure_traces(make_unit(ROOF), to_lonlat([bow_tie]), Label.PARCEL)


def test_a_block_measures_the_clipped_arrays():
    outlines = to_lonlat([box(1, 1, 5, 6), box(-14, 0, -10, 5), box(40, 40, 60, 50)])
    actual = [
        measure_traces(make_unit(box(-50, -50, 50, 50), [ROOF], unit_type), outlines, label)[0]
        for unit_type in (UnitType.BLOCK, UnitType.OFF_FOOTPRINT)
        for label in Label
    ]
    assert actual == pytest.approx([140, 140, 100, 120], abs=0.05)


def test_the_shade_of_a_block_is_its_footprints_and_yards():
    unit = make_unit(box(0, 0, 100, 100), [ROOF], UnitType.OFF_FOOTPRINT)
    actual = [compute_area_m2(build_shade(unit, label)) for label in Label]
    assert actual == pytest.approx([500 + 100 * np.pi, 100], rel=0.02)
    assert build_shade(make_unit(ROOF, [], UnitType.OFF_FOOTPRINT), Label.PARCEL).is_empty


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("label", Label)
def test_every_square_metre_belongs_to_one_unit(seed, label):
    """Roofs may overlap. The blocks tile the extent, and the map is shared like the traces."""
    rng = np.random.default_rng(seed)

    def draw_boxes(count, max_side_m):
        corner, side = rng.uniform(0, 150, (2, count)), rng.uniform(2, max_side_m, (2, count))
        return list(shapely.box(*corner, *(corner + side)))

    roofs, outlines = draw_boxes(10, 35), draw_boxes(25, 10) + draw_boxes(4, 45)
    traces = to_lonlat(outlines)
    by_roof = [
        measure_traces(make_unit(roof, roofs[:n] + roofs[n + 1 :]), traces, label)[0]
        for n, roof in enumerate(roofs)
    ]
    tiles = [box(x, y, x + 100, y + 100) for x in (0, 100) for y in (0, 100)]
    all_m2, off_footprint_m2 = (
        sum(measure_traces(make_unit(tile, roofs, unit_type), traces, label)[0] for tile in tiles)
        for unit_type in (UnitType.BLOCK, UnitType.OFF_FOOTPRINT)
    )
    expected_m2 = shapely.union_all(outlines).area
    assert [sum(by_roof) + off_footprint_m2, all_m2] == pytest.approx([expected_m2] * 2, rel=1e-4)
    mapped = Installations.from_arrays(np.array(outlines)).dissolve()
    labels = attribute_pv_to_roofs(mapped, np.array(roofs))[0].compute_total_m2(label, PvCover())
    assert labels == pytest.approx(by_roof, abs=0.05)


def test_a_typed_area_is_limited_only_by_what_the_rule_can_give():
    assert get_max_panel_area_m2(100, Label.PARCEL) == pytest.approx(200 + 800 + 400 * np.pi)
    assert get_max_panel_area_m2(100, Label.ROOF) == 600
    assert get_max_panel_area_m2(62_500, Label.PARCEL, UnitType.BLOCK) == 62_500


def make_panel_layer(*features):
    tags = [{"power": power, f"{power}:source": "solar"} for _, power in features]
    shapes = to_lonlat([shape for shape, _ in features])
    return PanelLayer.from_selection(select_pv(shapes, pd.DataFrame(tags)))


def test_a_panel_layer_gives_each_unit_its_whole_arrays():
    shapes = box(8, 0, 18, 5), box(12, 6, 15, 9), box(-14, 0, -10, 5), box(40, 40, 60, 50)
    layer = make_panel_layer(*((shape, "generator") for shape in shapes))
    block = box(-50, -50, 50, 50), [ROOF, NEIGHBOUR]
    for unit, expected in (
        (make_unit(ROOF, [NEIGHBOUR]), [20, 50]),
        (make_unit(box(200, 0, 210, 10)), []),
        (make_unit(*block, UnitType.BLOCK), [20, 50, 9, 200]),
        (make_unit(*block, UnitType.OFF_FOOTPRINT), [200]),
    ):
        panels = layer.select(unit, Label.PARCEL)
        assert compute_area_m2(panels.outlines) == pytest.approx(expected, abs=0.05)
        assert panels.is_complete


def test_the_order_of_a_layer_s_features_does_not_change_a_measurement():
    """Or a second import with the same layer would count as a correction of the first."""
    features = [(box(x, 1, x + 2, 4), "generator") for x in (6, 0, 3)]
    first, second = (
        make_panel_layer(*ordered).select(make_unit(ROOF), Label.PARCEL).outlines
        for ordered in (features, features[::-1])
    )
    assert encode_outlines(first) == encode_outlines(second)


def test_points_and_bare_plant_outlines_are_not_measured():
    point, plant = (shapely.Point(5, 5), "generator"), (box(30, 0, 90, 60), "plant")
    roof, block = make_unit(ROOF, [NEIGHBOUR]), make_unit(box(25, 0, 99, 99), [], UnitType.BLOCK)
    layer = make_panel_layer(point, plant)
    assert not any(layer.select(unit, Label.PARCEL).is_complete for unit in (roof, block))
    assert layer.select(make_unit(NEIGHBOUR, [ROOF]), Label.PARCEL).is_complete
    layer = make_panel_layer(plant, (box(40, 10, 80, 14), "generator"))
    panels = layer.select(block, Label.PARCEL)
    assert panels.is_complete and compute_area_m2(panels.outlines) == pytest.approx([160], abs=0.1)
