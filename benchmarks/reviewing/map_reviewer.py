"""Runs inside QGIS: how the scripted reviewer inspects and traces on the map, in any version."""

import math
from collections import Counter

import numpy as np
import shapely
from qgis.core import (
    QgsCoordinateReferenceSystem,
    QgsCoordinateTransform,
    QgsPointXY,
    QgsProject,
)
from qgis.PyQt.QtCore import QMargins, QPoint, Qt

from benchmarks.reviewing import model
from tools.driving import canvas, process_events

M_PER_DEGREE = 111_200
MARGINS = QMargins(5, 5, 5, 5)


def to_pixels(corners):
    lonlat = QgsCoordinateReferenceSystem("EPSG:4326")
    crs = canvas.mapSettings().destinationCrs()
    transform = QgsCoordinateTransform(lonlat, crs, QgsProject.instance())
    points = (transform.transform(QgsPointXY(*corner)) for corner in corners)
    return np.array(
        [[p.x(), p.y()] for p in map(canvas.getCoordinateTransform().transform, points)]
    )


def to_position(corner):
    return QPoint(*map(round, to_pixels([corner])[0]))


def measure_m_per_px(lon, lat):
    south, north = to_pixels([(lon, lat), (lon, lat + 100 / M_PER_DEGREE)])
    return 100 / math.dist(south, north)


class MapReviewer:
    """A subclass works one version's dock. `roofs` are the records of `dock_plan.to_records`."""

    def __init__(self, dock, devices, roofs):
        self.dock, self.devices, self.roofs = dock, devices, roofs
        self.tree = shapely.STRtree(shapely.points([roof["point"] for roof in roofs]))
        self.workload = Counter()
        self.view_waits_s = []
        self.is_polygon_mode = False

    def find_roof(self, geometry):
        return self.roofs[self.tree.query(geometry, "contains")[0]]

    def count_workload(self, **counts):
        self.workload.update({f"{self.devices.stage}/{name}": n for name, n in counts.items()})

    def is_loading(self):
        return canvas.isDrawing()

    def wait_for_jobs(self):
        process_events(50)
        while self.dock.jobs.running:
            process_events(20)

    def answer_with(self, key):
        self.devices.activity = "answering"
        self.devices.press_key(key)
        self.devices.activity = "waiting"
        wait_s = self.devices.wait_for_view(self.is_loading)
        if self.devices.stage == "review":
            self.view_waits_s.append(wait_s)

    def zoom_to_scale(self, point, m_per_px):
        """Turn the wheel at the lon-lat `point` until a pixel is at most `m_per_px`."""
        if (notch_count := math.ceil(math.log2(measure_m_per_px(*point) / m_per_px))) > 0:
            self.pan_to([point])
            self.devices.turn_wheel(canvas.viewport(), to_position(point), notch_count)
            self.devices.wait_for_view(self.is_loading)

    def pan_to(self, points):
        """Drag the map with the wheel's button until all lon-lat `points` are in view."""
        frame = canvas.viewport().rect() - MARGINS
        half_size = np.array([frame.width(), frame.height()]) // 2
        middle = np.mean([np.min(points, axis=0), np.max(points, axis=0)], axis=0)
        while not all(frame.contains(to_position(point)) for point in points):
            offset = to_position(middle) - frame.center()
            if offset.manhattanLength() < 8:
                return
            half_step = QPoint(*np.clip([offset.x() // 2, offset.y() // 2], -half_size, half_size))
            path = frame.center() + half_step, frame.center() - half_step
            self.devices.drag_between(canvas.viewport(), *path, Qt.MouseButton.MiddleButton)
            self.devices.wait_for_view(self.is_loading)

    def inspect_roof(self, roof):
        """Look at `roof` and its yard, in several zoomed views if one is too coarse."""
        self.devices.activity = "inspection"
        self.devices.count_operator("look", roof["look_count"])
        if measure_m_per_px(*roof["point"]) <= model.MAX_INSPECTION_M_PER_PX:
            return
        self.zoom_to_scale(roof["point"], model.MAX_INSPECTION_M_PER_PX)
        yard = shapely.from_wkt(roof["yard"])
        corners = np.reshape(yard.bounds, (2, 2))
        view_px = np.array([canvas.viewport().width(), canvas.viewport().height()]) - 30
        counts = np.ceil(np.ptp(to_pixels(corners), axis=0) / view_px).astype(int)
        size = np.ptp(corners, axis=0) / counts
        for index in np.ndindex(*counts):
            part = yard.intersection(
                shapely.box(*(corners[0] + size * [index, np.add(index, 1)]).flat)
            )
            if not part.is_empty:
                self.pan_to(np.reshape(part.bounds, (2, 2)))

    def trace_roof(self, roof):
        """Trace the planned outlines: first those of the current mode, and the widest first."""
        self.devices.activity = "tracing"
        self.count_workload(corner_count=roof["corner_count"])

        def get_order(outline):
            return outline["is_rectangle"] == self.is_polygon_mode, -outline["width_m"]

        for outline in sorted(roof["outlines"], key=get_order):
            self.devices.count_operator("prepare")
            middle = np.mean(outline["corners"], axis=0)
            self.zoom_to_scale(middle, outline["width_m"] / model.MIN_TRACING_WIDTH_PX)
            self.pan_to(outline["corners"])
            self.trace_outline(outline)

    def trace_outline(self, outline):
        """Click three corners of a rectangle, or all of a polygon and then the right button."""
        if outline["is_rectangle"] == self.is_polygon_mode:
            self.devices.press_key("p")
            self.is_polygon_mode = not self.is_polygon_mode
        for corner in outline["corners"]:
            self.pan_to([corner])
            self.devices.click_at(canvas.viewport(), position := to_position(corner))
        if self.is_polygon_mode:
            self.devices.click_at(canvas.viewport(), position, Qt.MouseButton.RightButton, True)
