"""The time from a verdict's key until the next roof is painted, on Wallonia's orthophoto.

The real dock runs in an offscreen window. Each loopback service answers after 400 ms. Private
imagery is never prefetched, so it gives the baseline.
"""

import argparse
import tempfile
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import geopandas as gpd
import numpy as np
import shapely
from osgeo import gdal
from PIL import Image

from benchmarks.command_line import parse_options
from benchmarks.real import DATA, require_data
from benchmarks.session import start_qgis

LATENCY_S = 0.4
PATCH_RADIUS_M = 200
"""In EPSG:3857, in which a pixel of the orthophoto has 0.39 m."""
PATCH_SIDE_PX = 1024


class Patches:
    """The orthophoto around each roof, held in memory so that the server needs little CPU."""

    def __init__(self, roofs):
        self.centres = shapely.get_coordinates(roofs.to_crs(3857).centroid)
        orthophoto = gdal.Open(str(DATA / "wallonia" / "ortho.vrt"))
        size = {"width": PATCH_SIDE_PX, "height": PATCH_SIDE_PX}
        self.images = []
        for centre in self.centres:
            bounds = *(centre - PATCH_RADIUS_M), *(centre + PATCH_RADIUS_M)
            warped = gdal.Warp(
                "", orthophoto, format="MEM", dstSRS="EPSG:3857", outputBounds=bounds, **size
            )
            self.images.append(Image.fromarray(warped.ReadAsArray()[:3].transpose(1, 2, 0)))

    def render(self, bounds, size):
        corners = np.reshape(bounds, (2, 2))
        index = np.hypot(*(self.centres - corners.mean(axis=0)).T).argmin()
        (left, bottom), (right, top) = PATCH_SIDE_PX * (
            0.5 + (corners - self.centres[index]) * [1, -1] / (2 * PATCH_RADIUS_M)
        )
        return self.images[index].transform(size, Image.EXTENT, (left, top, right, bottom))


def select_roofs(roof_count):
    """Return the most central roof of each of `roof_count` tiles of the orthophoto."""
    roofs = gpd.read_file(DATA / "wallonia" / "osm_buildings.gpkg")
    tiles = gpd.read_file(DATA / "wallonia" / "tiles.gpkg").to_crs(roofs.crs)
    roofs = roofs[~roofs.at_edge.astype(bool)]
    centres = tiles.geometry[tiles.intersects(shapely.GeometryCollection(list(roofs.geometry)))]
    centres = shapely.centroid(centres.sample(roof_count, random_state=0).to_numpy())
    return roofs.geometry.iloc[roofs.sindex.nearest(centres, return_all=False)[1]]


def time_keys(study, key_count, pause_s):
    """Return the seconds from each N, pressed `pause_s` after a roof shows, to the next roof."""
    from pytestqt.qt_compat import qt_api
    from pytestqt.qtbot import QtBot
    from qgis.core import QgsProject
    from qgis.PyQt.QtCore import QEvent, QObject
    from qgis.PyQt.QtWidgets import QApplication

    from tests.test_dock import Window
    from tests.test_dock_rated_imagery import start_session

    class PaintClock(QObject):
        """Records the end of each paint that shows a loaded map."""

        def eventFilter(self, viewport, event):
            if event.type() != QEvent.Type.Paint or tab.rating_panel.view.imagery.is_loading():
                return False
            viewport.removeEventFilter(self)
            QApplication.sendEvent(viewport, event)
            paint_times.append(time.perf_counter())
            return True

    qt_api.set_qt_api(None)
    request = SimpleNamespace(config=SimpleNamespace(getini=lambda name: ""))
    window = Window(qtbot := QtBot(request))
    tab = start_session(window, study)
    clock, paint_times, start_times = PaintClock(), [], []
    for _ in range(key_count):
        window.wait_until_rendered()
        qtbot.wait(round(1000 * pause_s))
        rating_key = tab.session.rating_key
        window.canvas.viewport().installEventFilter(clock)
        start_times.append(time.perf_counter())
        qtbot.keyClicks(tab, "n")
        qtbot.waitUntil(lambda: len(paint_times) == len(start_times), timeout=30_000)
        if tab.session.rating_key == rating_key:
            raise RuntimeError(tab.rating_panel.prompt.text())
    window.dock.shut_down()
    window.close()
    QgsProject.instance().clear()
    return np.subtract(paint_times, start_times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=10)
    parser.add_argument("--pause", type=float, default=1.0, help="seconds that a look takes")
    parser.add_argument("--types", nargs="+", default=["xyz", "wmts", "wms", "file"])
    options = parse_options(parser, keys=1, pause=0.0, types=["wms"])
    require_data("wallonia")
    start_qgis()
    from earthpv_qgis.core.enums import Design
    from earthpv_qgis.core.imagery_source import ImagerySource, LicenceClass, SourceType
    from earthpv_qgis.core.progress import SILENT
    from earthpv_qgis.study.pipeline import draw_study_review
    from earthpv_qgis.study.study import Study
    from tests.picture_services import serve_pictures
    from tests.servers import Server

    roofs = select_roofs(options.keys + 1)
    patches = Patches(roofs)
    print("| Source | Licence class | Median, ms | Longest, ms | Requests per roof |")
    print("|---|---|---|---|---|")
    for source_type in map(SourceType, options.types):
        for licence_class in (LicenceClass.OPEN, LicenceClass.PRIVATE):

            def render(bounds, size):
                time.sleep(LATENCY_S)
                return patches.render(bounds, size)

            with tempfile.TemporaryDirectory() as directory, closing(Server()) as server:
                study = Study.create(Path(directory) / "study")
                roofs.to_file(path := Path(directory) / "roofs.gpkg")
                study.link_input("buildings", path)
                draw_study_review(study, Design.CAPACITY, len(roofs), 1, SILENT, block_count=0)
                if source_type is SourceType.FILE:
                    address = str(DATA / "wallonia" / "ortho.vrt")
                    source = ImagerySource("file", source_type, address, licence_class)
                else:
                    source = serve_pictures(server, source_type, render, licence_class)
                study.add_imagery_source(source)
                times_ms = 1000 * time_keys(study, options.keys, options.pause)
                print(
                    f"| {source_type.name} | {licence_class.value} | {np.median(times_ms):.0f} "
                    f"| {times_ms.max():.0f} | {len(server.requests) / len(roofs):.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
