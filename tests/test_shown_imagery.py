"""Which imagery a stack of rendered layers shows over a unit, without Qt."""

import numpy as np
import pytest

from earthpv_qgis.core.imagery_source import ImagerySource, LicenceClass
from earthpv_qgis.survey.shown_imagery import ImageryProblem, RenderedLayer, identify_imagery

SHAPE = 150, 220
ROOF = np.s_[50:100, 85:135]
"""20 m square, at 4 pixels a sample and 0.1 m a pixel."""
GREY, WHITE, BLACK = 0xFFCCCCCC, 0xFFFFFFFF, 0xFF000000


def make_layer(name, *fills, licence_class=LicenceClass.OPEN, is_imagery=True):
    """Return a layer of noise, in which each (index, ARGB value) of `fills` is set."""
    pixels = np.random.default_rng(0).integers(BLACK, WHITE, SHAPE, np.uint32)
    for index, value in fills:
        pixels[index] = value
    source = ImagerySource(name, licence_class=licence_class) if is_imagery else None
    return RenderedLayer(name, name, source, pixels)


def identify_over_roof(*layers):
    mask = np.zeros(SHAPE, bool)
    mask[ROOF] = True
    return identify_imagery(layers, mask, 0.1)


def identify(*layers):
    shown = identify_over_roof(*layers)
    return shown.name, shown.problem


@pytest.mark.parametrize(
    ("fills", "expected"),
    [
        ([(np.s_[:, :125], 0)], ImageryProblem.MISSING_PIXELS),  # a fifth is covered
        ([(np.s_[:, :92], 0)], ImageryProblem.MISSING_PIXELS),  # 12% is not
        ([(np.s_[:, :80], 0)], None),  # the gap ends beside the roof
        ([(np.s_[::3, ::3], 0)], None),  # scattered shadows with the no-data value
        ([(np.s_[:], GREY), (np.s_[::32], WHITE)], ImageryProblem.PLACEHOLDER),  # with captions
        ([(np.s_[6:70, 40:104], GREY)], ImageryProblem.PLACEHOLDER),  # one tile, on a corner
        ([(np.s_[:, :140], BLACK)], ImageryProblem.PLACEHOLDER),  # an orthophoto's collar
        ([(np.s_[:], WHITE)], ImageryProblem.PLACEHOLDER),
        ([(np.s_[45:105, 80:140], WHITE)], None),  # an overexposed roof
    ],
)
def test_gaps_and_placeholders_are_told_from_real_imagery(fills, expected):
    assert identify(make_layer("a", *fills))[1] is expected


@pytest.mark.parametrize(("gap_end", "is_partial"), [(86, False), (88, True), (91, True)])
def test_a_roof_that_is_covered_by_nine_tenths_is_usable(gap_end, is_partial):
    shown = identify_over_roof(make_layer("a", (np.s_[:, :gap_end], 0)))
    assert (shown.name, shown.problem, shown.is_partial) == ("a", None, is_partial)


def test_the_covered_part_of_a_roof_must_be_visible_imagery():
    gap = np.s_[:, :90], 0
    assert identify(make_layer("a", (np.s_[:], GREY), gap))[1] is ImageryProblem.PLACEHOLDER
    streets = make_layer("streets", is_imagery=False)
    assert identify(streets, make_layer("a", gap))[1] is ImageryProblem.OBSCURED


def test_the_layer_that_fills_most_of_the_unit_is_named():
    below = make_layer("below")
    assert identify(make_layer("top"), below) == ("top", None)
    assert identify(make_layer("top", (ROOF, 0)), below) == ("below", None)
    assert identify(make_layer("top", (np.s_[:, 90:], 0)), below) == ("below", None)


def test_a_licence_matters_only_where_its_layer_shows():
    esri = make_layer("Esri", licence_class=LicenceClass.OSM_ONLY)
    assert identify(make_layer("top"), esri) == ("top", None)
    assert identify(make_layer("top", (np.s_[:, :95], 0)), esri) == (
        "Esri",
        ImageryProblem.OSM_ONLY,
    )
    assert identify(make_layer("a", licence_class=None)) == ("a", ImageryProblem.UNKNOWN_LICENCE)


def test_a_street_map_neither_is_imagery_nor_fills_its_gaps():
    streets = make_layer("streets", is_imagery=False)
    assert identify(streets) == ("", ImageryProblem.NO_LAYER)
    assert identify(streets, make_layer("a")) == ("streets", ImageryProblem.OBSCURED)
    assert identify(make_layer("a"), streets) == ("a", None)
    assert identify(make_layer("a", (ROOF, 0)), streets) == ("", ImageryProblem.MISSING_PIXELS)
