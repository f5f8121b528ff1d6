"""Off-screen rendering of views: source selection, licence rules, and bounded prefetching."""

import pytest

from earthpv_qgis.geometry.geodesy import buffer_bounds
from earthpv_qgis.gui.review.view_renderer import View
from earthpv_qgis.survey.shown_imagery import ImageryProblem
from tests import test_dock, test_dock_rated_imagery
from tests.review_imagery import add_orthophoto

window = test_dock.window
review = test_dock_rated_imagery.review
pytestmark = pytest.mark.usefixtures("skip_josm_batches")


def build_views(review):
    roofs = review.roofs.geometry
    return [View(roof, tuple(buffer_bounds(roof.bounds, 20)), (240, 200)) for roof in roofs]


def test_each_view_is_rendered_on_the_first_source_that_shows_it(window, study, review, qtbot):
    roofs = review.roofs.geometry
    add_orthophoto(study, "old", "2024-05-01", hole=roofs[2].buffer(1e-4))
    add_orthophoto(study, "new", hole=(roofs[1] | roofs[2]).buffer(1e-4))
    renderer = window.open_study(study).review.renderer
    window.wait_until_idle()
    renderer.set_views("test", views := build_views(review)[:3])
    qtbot.waitUntil(lambda: all(map(renderer.get_view, views)))
    first, second, third = map(renderer.get_view, views)
    assert (first.shown.name, second.shown.name, second.shown.date) == ("new", "old", "2024-05-01")
    assert third.shown.problem is ImageryProblem.MISSING_PIXELS
    assert (first.image.width(), first.image.height()) == (240, 200)
    assert first.to_pixels(roofs[0]).centroid.coords[0] == pytest.approx((120, 100), abs=1)
