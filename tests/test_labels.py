import numpy as np
import pandas as pd
import pytest
import shapely
from shapely import box

from earthpv_qgis.core.enums import Label
from earthpv_qgis.core.errors import InputError
from earthpv_qgis.labels.installations import Installations
from earthpv_qgis.labels.quadrats import parse_quadrats
from earthpv_qgis.labels.roof_attribution import PvCover, attribute_pv_to_roofs
from earthpv_qgis.osm.pv_filter import select_pv
from earthpv_qgis.osm.tags import classify_tags
from earthpv_qgis.survey.double_counting import allocate_pv_area, subtract_mapped_pv

ROOFS = np.array([box(0, 0, 10, 10), box(25, 0, 35, 10), box(200, 0, 230, 30)])
COVER = PvCover((0.3,) * 5)
ROOF, PLANT = {"location": "roof"}, {"power": "plant", "plant:source": "solar"}


def make_installations(*features):
    shapes = np.array([shape for shape, _ in features], object)
    pv = select_pv(shapes, pd.DataFrame([tags for _, tags in features]))
    return Installations.from_selection(pv)


def test_roof_overhang_and_yard_partition_the_pv():
    pv = make_installations(
        (box(6, 0, 12, 5), ROOF), (box(20, 0, 23, 4), {}), (box(90, 0, 93, 4), {})
    )
    result, _ = attribute_pv_to_roofs(pv, ROOFS)
    assert result.traced_m2.tolist() == [20, 0, 0]
    assert result.yard_overhang_m2.tolist() == [10, 0, 0]
    assert result.yard_ground_m2.tolist() == [0, 12, 0]
    assert result.compute_total_m2(Label.PARCEL, COVER).tolist() == [30, 12, 0]
    assert result.compute_total_m2(Label.ROOF, COVER).tolist() == [30, 0, 0]


def test_nested_and_overlapping_polygons_count_once():
    pv = make_installations((box(0, 0, 6, 6), ROOF), (box(1, 1, 3, 3), {}), (box(4, 0, 8, 6), {}))
    assert attribute_pv_to_roofs(pv, ROOFS)[0].traced_m2.tolist() == [48, 0, 0]


def test_pv_under_two_overlapping_footprints_counts_once():
    roofs = np.array([box(0, 0, 10, 10), box(1, 1, 11, 11)])
    pv = make_installations((box(2, 2, 6, 6), ROOF))
    assert attribute_pv_to_roofs(pv, roofs)[0].traced_m2.sum() == 16


def test_a_ground_array_that_clips_a_footprint_labels_nothing():
    result, placements = attribute_pv_to_roofs(make_installations((box(-40, 0, 5, 40), {})), ROOFS)
    assert not result.compute_total_m2(Label.PARCEL, COVER).any()
    assert placements.compute_panel_area_m2(COVER).tolist() == [1800]


def test_a_site_is_a_plant_or_a_wide_polygon_of_half_a_hectare():
    pv = make_installations(
        (box(0, 100, 30, 130), PLANT),
        (box(0, 200, 80, 280), {"generator:source": "solar"}),
        (box(0, 300, 80, 380), {"generator:source": "solar", **ROOF}),
        (box(0, 400, 40, 440), {"generator:source": "solar", "location": "ground"}),
    )
    assert attribute_pv_to_roofs(pv, ROOFS)[1].is_site.tolist() == [True, True, False, False]


@pytest.mark.parametrize("tags", [{}, ROOF, {"location": "ground"}])
def test_tags_do_not_affect_the_shares(tags):
    shapes = box(4, 0, 27, 5), box(190, 0, 220, 20), box(225, 0, 260, 20)
    result, _ = attribute_pv_to_roofs(make_installations(*((s, tags) for s in shapes)), ROOFS)
    expected = [115 * 30 / 40, 115 * 10 / 40, 600]
    assert result.compute_total_m2(Label.PARCEL, COVER) == pytest.approx(expected)


def test_park_rows_traced_as_buildings_are_no_roofs():
    pv = make_installations((box(-9, -9, 60, 60), PLANT))
    assert attribute_pv_to_roofs(pv, ROOFS)[0].in_site.tolist() == [True, True, False]


def test_a_long_table_of_modules_counts_as_panel_area():
    _, placements = attribute_pv_to_roofs(make_installations((box(0, 100, 150, 104), {})), ROOFS)
    assert placements.compute_panel_area_m2(COVER).tolist() == [600]


def test_an_outline_of_the_whole_roof_takes_the_usual_cover():
    result, placements = attribute_pv_to_roofs(
        make_installations((ROOFS[2].buffer(0.1), ROOF)), ROOFS
    )
    assert result.compute_total_m2(Label.PARCEL, COVER)[2] == pytest.approx(270, rel=0.02)
    assert placements.compute_panel_area_m2(COVER)[0] == pytest.approx(270, rel=0.02)


@pytest.mark.parametrize(
    "tags, is_pv, placement",
    [
        ({"generator:method": "thermal"}, False, "unknown"),
        ({"generator:method": "thermal;photovoltaic", "LOCATION": " Rooftop"}, True, "roof"),
        ({"generato_1": "solar_thermal_collector"}, False, "unknown"),
        ({"other_tags": '"generator:place"=>"roof","generator:type"=>"heliostat"'}, False, "roof"),
        ({"tags": '{"power": "plant", "plant:source": "solar"}'}, True, "ground"),
        ({"power": "plant", "plant:source": "solar", "location": "roof"}, True, "roof"),
        ({"generator:source": "wind"}, False, "unknown"),
    ],
)
def test_tags(tags, is_pv, placement):
    assert (classify_tags(tags).is_pv, classify_tags(tags).placement) == (is_pv, placement)


def allocate_area(mapped=(), candidates=(), is_in_scope=(True, True, True)):
    sources = [
        make_installations(*features) if features else Installations.create_empty()
        for features in (mapped, candidates)
    ]
    return allocate_pv_area(ROOFS, np.array(is_in_scope), *sources, Label.PARCEL, COVER)


def test_a_mapped_roof_stays_modelled_and_its_pv_is_known():
    result = allocate_area([(box(1, 1, 5, 5), ROOF)])
    assert result.is_modelled.all() and result.known_m2.tolist() == [16, 0, 0]


def test_a_mapped_point_changes_no_area_and_drops_no_roof():
    result = allocate_area([(shapely.Point(210, 5), ROOF)])
    assert result.is_modelled.all() and not result.known_m2.any() and not result.in_site.any()
    assert result.has_mapped_pv.tolist() == [False, False, True]


def test_a_rooftop_candidate_counts_exactly_where_the_model_does_not():
    candidate = [(box(201, 1, 221, 26), {})]
    assert allocate_area((), candidate).candidates.panels_m2.tolist() == [0]
    assert allocate_area((), candidate, [False] * 3).candidates.panels_m2.tolist() == [500]


def test_a_candidate_site_counts_as_land():
    result = allocate_area((), [(box(45, 0, 190, 40), {})])
    assert result.is_modelled.all() and result.candidates.site_m2.tolist() == [145 * 40]


def test_mapped_candidates_and_those_in_quadrats_are_dropped():
    candidates = make_installations(*((box(x, 0, x + 10, 10), {}) for x in (0, 20, 40)))
    mapped = make_installations((box(0, 0, 8, 10), {}), (box(20, 0, 22, 10), {}))
    remaining = subtract_mapped_pv(candidates, mapped, box(39, -1, 60, 60))
    assert shapely.area(remaining.geometry).tolist() == [80]


def test_a_quadrats_probability_is_a_number_or_refused():
    fields = pd.DataFrame({"name": [*"abc"], "rule1_complete": False})
    shapes = np.array([shapely.box(73, 30, 73.01, 30.01)] * 3)
    quadrats = parse_quadrats(shapes, fields.assign(probability=["0,25", None, "0.5"]))
    assert [q.probability for q in quadrats] == pytest.approx([0.25, np.nan, 0.5], nan_ok=True)
    with pytest.raises(InputError, match="from 0 to 1"):
        parse_quadrats(shapes, fields.assign(probability=["25%", None, "0.5"]))
