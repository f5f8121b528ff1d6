"""The Review tab on imagery of two dates, driven by mouse and keyboard."""

import geopandas as gpd
import numpy as np
import pytest
import shapely
from qgis.core import QgsProject, QgsRasterLayer
from qgis.PyQt.QtCore import QPoint
from qgis.PyQt.QtWidgets import QApplication

from earthpv_qgis.core.enums import Design
from earthpv_qgis.core.imagery_source import ImagerySource, LicenceClass
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.provider.layer_sources import set_layer_source
from earthpv_qgis.study.pipeline import draw_study_review
from earthpv_qgis.study.years import read_years
from earthpv_qgis.survey.repository import Review
from earthpv_qgis.survey.traces import Presence
from tests import test_dock
from tests.helpers import UTM, make_box, write_vector
from tests.review_imagery import add_orthophoto, read_building_box, write_noise_raster
from tests.test_dock import LEFT, RIGHT

window = test_dock.window


def test_a_reviewer_rates_two_dates_and_creates_a_revisit(window, study, qtbot, tmp_path):
    roofs = [make_box(x, y, 20, 20) for x in range(0, 360, 60) for y in range(0, 360, 60)]
    study.link_input("buildings", write_vector(tmp_path / "roofs.gpkg", roofs, UTM))
    directory, _ = draw_study_review(study, Design.CAPACITY, 36, 1, SILENT, block_count=0)
    window.connect_layer_tree()
    dock = window.open_study(add_orthophoto(study, "now", "2026-06-01"))
    project = QgsProject.instance()
    path = write_noise_raster(tmp_path / "then.tif", read_building_box(study))
    project.addMapLayer(layer := QgsRasterLayer(str(path), "then"))
    set_layer_source(layer, ImagerySource("then", licence_class=LicenceClass.OPEN))
    tab = dock.review
    dock.tabs.setCurrentWidget(tab)
    window.wait_until_idle()
    tab.reviewer.setText("one")
    tab.baseline.source.setCurrentText("then")
    tab.baseline.date_edit.setText("2024-06-01")
    assert dock.widget().minimumSizeHint().width() <= 400
    QApplication.setActiveWindow(window)
    tab.toggle_session()
    window.wait_until_idle()

    def get_visible_rasters():
        layers = project.layerTreeRoot().checkedLayers()
        return [layer.name() for layer in layers if isinstance(layer, QgsRasterLayer)]

    def click(*offsets_m, button=LEFT):
        """In metres from the roof's centre."""
        centre = gpd.GeoSeries([tab.session.unit.geometry], crs=4326).to_crs(UTM)[0].centroid
        points = gpd.GeoSeries(shapely.points(np.add(offsets_m, centre.coords[0])), crs=UTM)
        for point in points.to_crs(3857):
            pixel = window.canvas.getCoordinateTransform().transform(point.x, point.y)
            position = QPoint(round(pixel.x()), round(pixel.y()))
            qtbot.mouseClick(window.canvas.viewport(), button, pos=position)

    south = (-5, -8), (5, -8), (5, -3)
    north = (-5, 2), (5, 2), (5, 5)
    window.press_keys("en")  # viewing the baseline stores no rating
    assert get_visible_rasters() == ["then"] and tab.session.progress.roofs.done == 0
    window.press_keys("e")
    for keys in ("yy", "yn", "ey", "yu"):
        assert get_visible_rasters() == ["now"]
        click(*south)
        window.press_keys(keys)
    click(*south, *north)
    window.press_keys("y")
    assert get_visible_rasters() == ["then"] and "2024-06-01" in tab.rating_panel.question.text()
    click((0, -5), button=RIGHT)
    window.press_keys("y[")
    assert [each.presence for each in tab.rating_panel.state.editor.traces].count(Presence.NEW) == 1
    window.press_keys("]w")
    click((0, 0), button=RIGHT)
    click(*north)
    window.press_keys("yn")
    tab.baseline.include_negatives.setChecked(True)
    window.press_keys("nnn")
    click(*south)
    window.press_keys("y" + "nn" * 27 + "e")
    window.wait_until_idle()
    tab.toggle_session()
    window.wait_until_idle()
    assert get_visible_rasters() == ["now"]
    stored = Review.open(directory).read_ratings()[:9]
    assert stored.verdict.tolist() == ["yes"] * 6 + ["no"] * 3
    expected = [50, 0, 50, np.nan, 30, 30, np.nan, 0, 50]
    assert stored.pv_m2_before.tolist() == pytest.approx(expected, rel=0.08, nan_ok=True)

    tab.menu.open_revisit_form().accept()
    window.wait_until_idle()
    assert tab.reviews.currentText() == "review-2: revisit, 36"
    assert [year["date"] for year in read_years(study)] == ["2026-06-01"]
