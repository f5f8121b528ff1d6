"""The next views are drawn from prefetched images, where the licence allows and nowhere else."""

import time
from threading import Event

import numpy as np
import pytest
from qgis.core import QgsProject, QgsRasterLayer
from qgis.PyQt.QtGui import QColor

from earthpv_qgis.core.imagery_source import LicenceClass, SourceType
from tests import test_dock, test_dock_rated_imagery
from tests.picture_services import render_pattern, serve_pictures
from tests.test_dock_rated_imagery import list_ratings, start_session

window = test_dock.window
review = test_dock_rated_imagery.review
pytestmark = pytest.mark.usefixtures("skip_josm_batches")


class Gate:
    """Renders pictures while it is open, and otherwise delays them until it is."""

    def __init__(self):
        self.is_open = Event()
        self.is_open.set()

    def render(self, bounds, size):
        self.is_open.wait(20)
        return render_pattern(bounds, size)


@pytest.fixture
def gate():
    yield (gate := Gate())
    gate.is_open.set()


def to_array(image):
    """Return the blue, green and red bands of the 32-bit QImage `image`."""
    data = np.frombuffer(image.constBits().asstring(image.sizeInBytes()), np.uint8)
    return data.reshape(image.height(), image.width(), 4)[..., :3].astype(int)


def wait_until_prefetched(window):
    window.wait_until_rendered()
    for _ in range(2):
        window.qtbot.wait(50)
        window.qtbot.waitUntil(lambda: not window.dock.review.renderer.job_count, timeout=30_000)


@pytest.mark.parametrize("source_type", [SourceType.XYZ, SourceType.WMTS, SourceType.WMS])
def test_the_next_roof_needs_no_server(window, study, review, server, gate, source_type):
    study.add_imagery_source(serve_pictures(server, source_type, gate.render))
    tab = start_session(window, study)
    wait_until_prefetched(window)
    (layer,) = tab.workspace.layers.list_imagery_layers()
    gate.is_open.clear()
    start = time.monotonic()
    window.press_keys("nnzn")
    window.wait_until_rendered()
    assert time.monotonic() - start < 10 and len(list_ratings(review)) == 2
    prefetched = to_array(window.canvas.cache().cacheImage(layer.id()))
    gate.is_open.set()
    with window.qtbot.waitSignal(window.canvas.mapCanvasRefreshed):
        window.canvas.redrawAllLayers()
    actual = to_array(window.canvas.cache().cacheImage(layer.id()))
    assert np.median(abs(actual - prefetched)) <= 1 and actual.std() > 30


def test_restricted_imagery_is_requested_only_for_the_shown_roof(window, study, review, server):
    source = serve_pictures(server, SourceType.WMS, licence_class=LicenceClass.PRIVATE)
    study.add_imagery_source(source)
    window.canvas.setPreviewJobsEnabled(True)
    tab = start_session(window, study)
    wait_until_prefetched(window)
    server.requests.clear()
    window.press_keys("n")
    wait_until_prefetched(window)
    window.qtbot.wait(400)  # the canvas would start its preview jobs after 250 ms
    assert len(server.requests) == 1
    tab.start.click()
    assert window.canvas.previewJobsEnabled() and window.canvas.canvasColor() == QColor("white")


def test_a_stalled_server_delays_neither_stop_nor_closing(window, study, review, server, gate):
    study.add_imagery_source(serve_pictures(server, SourceType.WMS, gate.render))
    gate.is_open.clear()
    tab = start_session(window, study)
    renderer = tab.renderer
    window.qtbot.waitUntil(lambda: renderer.job_count == 3)
    window.qtbot.wait(400)
    assert renderer.job_count == 3
    assert window.canvas.grab().toImage().pixelColor(5, 5).lightness() < 128
    start = time.monotonic()
    tab.start.click()
    window.qtbot.waitUntil(lambda: not renderer.job_count)
    tab.start.click()
    window.qtbot.waitUntil(lambda: renderer.job_count > 0)
    window.dock.close_study()
    assert not renderer.job_count and time.monotonic() - start < 10


def test_a_stalled_basemap_below_the_imagery_delays_no_verdict(window, study, review, server, gate):
    tab = start_session(window, test_dock_rated_imagery.add_orthophoto(study))
    address = serve_pictures(server, SourceType.XYZ, gate.render).address.replace("zoom", "z")
    basemap = QgsRasterLayer(f"type=xyz&url={address}", "basemap", "wms")
    tab.start.click()
    window.wait_until_idle()
    gate.is_open.clear()
    QgsProject.instance().addMapLayer(basemap, False)
    node = QgsProject.instance().layerTreeRoot().addLayer(basemap)
    start = time.monotonic()
    tab.start.click()
    window.wait_until_idle()
    window.press_keys("nn")
    assert time.monotonic() - start < 10 and list_ratings(review) == [("no", "test", "")] * 2
    tab.start.click()
    assert node.isVisible()
