"""Runs inside QGIS: the scripted reviewer of commit a712b3d. It imports only with that plugin."""

from earthpv_qgis.core.mapping.basemap import Basemap
from earthpv_qgis.storage.review import Review
from earthpv_qgis.workflows.reviews.session import Queue

from benchmarks.reviewing.map_reviewer import MapReviewer


class Reviewer(MapReviewer):
    SITTINGS = ("Ana", "review", Queue.OPEN), ("Ben", "review", Queue.SECOND)
    """The reviewer, the stage and the queue of each sitting."""

    def draw_census(self, buildings, block_count):
        self.dock.workspace.study.link("buildings", buildings)
        self.dock.review.draw("capacity", len(self.roofs), 0)

    def set_imagery(self, address):
        self.dock.workspace.show_basemap(Basemap("Orthophoto", "2020-07-15", address, False))
        self.dock.review.imagery.setText("Orthophoto")

    def toggle_sitting(self):
        self.dock.review.toggle()

    def rate_queue(self, queue):
        session = self.dock.review.session
        while session.left and session.is_second_look == (queue is Queue.SECOND):
            roof, look = self.find_roof(session.roof.geometry), session.look
            self.count_workload(rating_count=1, look_count=roof["look_count"])
            self.inspect_roof(roof)
            self.trace_roof(roof)
            self.answer_with("y" if roof["outlines"] else "n")
            assert session.look != look, self.dock.review.judging.prompt.text()

    def list_stored_areas(self, directory):
        review = Review.open(directory)
        return review.verdicts().merge(review.roofs[["building_id", "geometry"]])
