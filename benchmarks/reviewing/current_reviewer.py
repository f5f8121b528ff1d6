"""Runs inside QGIS: the scripted reviewer of the working tree's dock."""

import itertools

import shapely
from qgis.PyQt.QtCore import Qt

from benchmarks.reviewing import model
from benchmarks.reviewing.map_reviewer import MapReviewer, to_position
from earthpv_qgis import draw_review
from earthpv_qgis.core.imagery_source import ImagerySource, LicenceClass
from earthpv_qgis.geometry import outline_shapes
from earthpv_qgis.geometry.geodesy import compute_area_m2
from earthpv_qgis.survey.consensus import SUBSAMPLING_INTERVAL
from earthpv_qgis.survey.rating_queue import QueueType
from earthpv_qgis.survey.repository import Review
from tools.driving import canvas, process_events


class Reviewer(MapReviewer):
    SITTINGS = (
        ("Ben", "review", QueueType.OPEN),
        ("Ana", "review", QueueType.OPEN),
        ("Ben", "review", QueueType.SECOND),
        ("Cleo", "audit", QueueType.AUDIT),
        ("Ana", "blocks", QueueType.BLOCKS),
    )
    """Ben rates one page first, or Ana would be a team of one and get her own second looks."""

    has_rated_page = False

    @property
    def tab(self):
        return self.dock.review

    def draw_census(self, buildings, block_count):
        study = self.dock.workspace.study
        study.link_input("buildings", buildings)
        counts = {"roofs": len(self.roofs), "block_count": block_count}
        draw_review(buildings=buildings, output=study.folder / "review-1", **counts)
        self.dock.workspace.reload_inputs()
        self.dock.workspace.results_changed.emit()

    def set_imagery(self, address):
        dates = dict.fromkeys(("first_date", "last_date"), "2020-07-15")
        source = ImagerySource(
            "Orthophoto", address=address, licence_class=LicenceClass.OPEN, max_zoom=19, **dates
        )
        self.dock.workspace.study.add_imagery_source(source)
        self.dock.workspace.show_imagery()

    def toggle_sitting(self):
        self.tab.toggle_session()

    def get_page(self):
        return getattr(self.tab.session, "page", None)

    def is_loading(self):
        if self.get_page():
            return self.tab.gallery.view.is_loading
        if self.tab.session.unit is None:
            return bool(self.dock.jobs.running)
        return self.tab.rating_panel.view.imagery.is_loading()

    def rate_queue(self, queue):
        session, is_first_sitting = self.tab.session, not self.has_rated_page
        while True:
            if page := self.get_page():
                if is_first_sitting and self.has_rated_page:
                    return
                self.rate_page(page)
            elif session.unit is None or (session.is_block and queue is not QueueType.BLOCKS):
                return
            elif session.is_block:
                self.rate_block(session)
            else:
                self.rate_roof(session)

    def rate_page(self, page):
        devices, roofs = self.devices, [self.find_roof(cell.roof.outline) for cell in page.cells]
        # The script misses no check roof, so it is charged the expected second looks of a miss.
        known_count = sum(cell.roof.has_known_panels for cell in page.cells)
        repeat_rate = (1 - (1 - model.MISS_RATE) ** known_count) * (1 - 1 / SUBSAMPLING_INTERVAL)
        for cell, roof in zip(page.cells, roofs, strict=True):
            assert cell.metres_per_px <= model.MAX_INSPECTION_M_PER_PX
            devices.activity = "inspection" if cell.roof.key else "checks"
            devices.count_operator("look", roof["look_count"])
            if cell.roof.key:
                self.count_workload(rating_count=1, look_count=roof["look_count"])
                devices.activity = "answering"
            if roof["outlines"]:
                devices.press_key(cell.label.lower())
            elif cell.roof.key[1] == 1:
                devices.activity = "checks"
                devices.count_operator("look", repeat_rate * roof["look_count"], elapses=False)
        while not self.tab.gallery.is_ready:  # half a second, which the looks take anyway
            process_events(10)
        self.answer_with(Qt.Key.Key_Space)
        assert self.get_page() is not page, self.tab.gallery.prompt.text()
        self.has_rated_page = True

    def rate_roof(self, session):
        roof, key = self.find_roof(session.unit.geometry), session.rating_key
        if session.is_marked:
            self.devices.activity = "tracing"
            self.devices.count_operator("look", roof["look_count"])
        else:
            self.count_workload(rating_count=1, look_count=roof["look_count"])
            self.inspect_roof(roof)
        if session.needs_traces:
            self.trace_roof(roof)
        self.answer_with("y" if roof["outlines"] else "n")
        assert session.rating_key != key, self.tab.rating_panel.prompt.text()

    def rate_block(self, session):
        """Sweep the block as if it were empty, and none of it were shaded."""
        key, views = session.rating_key, self.tab.rating_panel.state.sweep.views or [None]
        look_count = model.count_looks(compute_area_m2(session.unit.geometry))
        self.count_workload(rating_count=1)
        for _ in views:
            self.devices.activity = "inspection"
            self.devices.count_operator("look", look_count / len(views))
            self.answer_with("n")
        assert session.rating_key != key, self.tab.rating_panel.prompt.text()

    def trace_outline(self, outline):
        """Drag a diagonal if the aligned rectangle is within the tolerance, or else click."""
        array, panel = shapely.from_wkt(outline["array"]), self.tab.rating_panel
        corners = outline["corners"]
        if outline["is_rectangle"]:
            corners = [*corners, [a - b + c for a, b, c in zip(*corners, strict=True)]]
        roofs = panel.state.list_roofs()

        def measure_overlap(diagonal):
            start, end = shapely.points(diagonal)
            direction = outline_shapes.choose_direction(start, panel.state.editor.outlines, roofs)
            rectangle = outline_shapes.build_aligned_rectangle(start, end, direction)
            return rectangle.intersection(array).area / rectangle.union(array).area

        diagonal = max(itertools.combinations(corners, 2), key=measure_overlap)
        if not panel.tool.drags_diagonal or measure_overlap(diagonal) < model.MIN_OUTLINE_IOU:
            super().trace_outline(outline)
        else:
            self.pan_to(diagonal)
            self.devices.drag_between(canvas.viewport(), *map(to_position, diagonal))

    def list_stored_areas(self, directory):
        review = Review.open(directory)
        return review.read_ratings().merge(review.roofs[["building_id", "geometry"]])
