import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import rasterio
import shapely
from qgis.core import (
    QgsCoordinateReferenceSystem,
    QgsMapRendererParallelJob,
    QgsMapSettings,
    QgsProject,
    QgsRectangle,
)
from qgis.PyQt.QtCore import QSize
from rasterio.features import geometry_mask

from earthpv_qgis.core.errors import InputError
from earthpv_qgis.core.imagery_source import ImagerySource
from earthpv_qgis.geometry import wkb as wkbs
from earthpv_qgis.geometry.geodesy import buffer_bounds
from earthpv_qgis.gui.imagery_layers import create_imagery_layer
from earthpv_qgis.simulation import demo, writers
from earthpv_qgis.simulation.landscape_files import read_landscape
from earthpv_qgis.simulation.orthophoto import Window, render_orthophoto
from earthpv_qgis.simulation.reviewers import Ground
from earthpv_qgis.simulation.world import simulate_world
from earthpv_qgis.study.study import Study

BOX = 73.06, 30.52, 73.08, 30.54


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The files that the orthophoto is rendered from. Every second array is new."""
    directory = tmp_path_factory.mktemp("orthophoto")
    world = simulate_world(BOX, np.array([[1500]]), np.random.default_rng(0))
    arrays = wkbs.to_shapely(writers.encode_wkb(world.panels))
    ground = Ground(arrays, np.arange(len(arrays)) % 2 == 0)
    false_footprint = shapely.box(73.07, 30.53, 73.0701, 30.5301)
    demo._write_footprints(world, directory / "buildings.gpkg", np.array([false_footprint]))
    demo._write_true_pv(ground, writers.locate_ground_plant(world), directory / "true_pv.gpkg")
    return SimpleNamespace(directory=directory, world=world, arrays=arrays)


def is_module_colour(red, blue):
    return (blue > 1.3 * red.astype(float)) & (red < 120)


def test_geotiff_shows_modules_exactly_on_the_true_arrays(site, tmp_path):
    bounds = buffer_bounds(site.arrays[10].bounds, 80)
    writers.write_orthophoto(site.world, tmp_path / "ortho.tif", bounds)
    with rasterio.open(tmp_path / "ortho.tif") as file:
        (red, _, blue), transform = file.read(), file.transform
    expected = geometry_mask(site.arrays, red.shape, transform, invert=True)
    actual = is_module_colour(red, blue)
    assert expected.sum() > 2000 and actual[expected].mean() > 0.999
    assert 0 < (actual & ~expected).sum() < 0.3 * expected.sum()  # water heaters and skylights


def test_landscape_has_the_true_roofs_and_no_false_footprint(site):
    landscape = read_landscape(site.directory / "true_pv.gpkg", BOX, is_baseline=False)
    expected = site.world.true_roofs.bounds
    actual = shapely.bounds(landscape.roofs)
    assert np.sort(actual, axis=0) == pytest.approx(np.sort(expected, axis=0), abs=1e-9)


def test_windows_fit_together(site):
    def render(window):
        landscape = read_landscape(site.directory / "true_pv.gpkg", window.bounds, False)
        return render_orthophoto(landscape, window)

    whole = Window.from_bounds(BOX, buffer_bounds(site.arrays[20].bounds, 60))
    part = Window(BOX, whole.pixel_m, whole.columns[333:], whole.rows[:250])
    assert (render(part) != render(whole)[:250, 333:]).mean() < 1e-4


@pytest.mark.parametrize("is_released", [False, True])
def test_qgis_renders_both_dates(qgis_app, site, is_released):
    days = writers.DATES[1], writers.BASELINE_DATES[1]
    current, baseline = map(demo._describe_imagery, days)
    document = {"version": 3, "imagery_sources": [current], "baseline_source": baseline}
    if is_released:
        current, baseline = ({"name": "Simulated panels", "date": day} for day in days)
        document = {"version": 2, "basemap": current, "earlier_basemap": baseline}
    document |= {"format": "earthpv-study", "simulated_seed": 1}
    (site.directory / "study.json").write_text(json.dumps(document))
    settings = Study(site.directory).read_settings()

    def shows_array(source, array):
        layer = create_imagery_layer(source, site.directory)
        map_settings = QgsMapSettings()
        map_settings.setDestinationCrs(QgsCoordinateReferenceSystem("EPSG:3857"))
        map_settings.setOutputSize(QSize(200, 200))
        extent = QgsRectangle(*buffer_bounds(array.centroid.bounds, 10))
        map_settings.setExtent(map_settings.layerExtentToOutputExtent(layer, extent))
        map_settings.setLayers([layer])
        job = QgsMapRendererParallelJob(map_settings)
        job.start()
        job.waitForFinished()
        colour = job.renderedImage().pixelColor(100, 100)
        return is_module_colour(np.array(colour.red()), colour.blue())

    sources = settings.imagery_sources[0], settings.baseline_source
    assert [shows_array(source, site.arrays[0]) for source in sources] == [True, True]
    assert [shows_array(source, site.arrays[1]) for source in sources] == [True, False]


def test_layer_survives_a_copy_and_a_saved_project(qgis_app, site, tmp_path):
    source = ImagerySource.from_document(demo._describe_imagery(writers.DATES[1]))
    project = QgsProject()
    project.addMapLayer(create_imagery_layer(source, site.directory).clone())
    assert project.write(str(tmp_path / "demo.qgs")) and project.read(str(tmp_path / "demo.qgs"))
    (layer,) = project.mapLayers().values()
    block = layer.renderer().block(1, QgsRectangle(*site.arrays[0].bounds), 9, 9)
    assert layer.isValid() and block.image().pixelColor(4, 4).alpha() == 255


def test_missing_buildings_are_named(qgis_app, site, tmp_path):
    shutil.copy(site.directory / "true_pv.gpkg", tmp_path)
    source = ImagerySource.from_document(demo._describe_imagery(writers.DATES[1]))
    with pytest.raises(InputError, match=r"buildings\.gpkg"):
        create_imagery_layer(source, tmp_path)
