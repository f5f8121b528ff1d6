"""The draw, consensus and estimator of commit a712b3d, in memory. It imports only in that tree."""

from contextlib import contextmanager

from earthpv_qgis.core.review.earlier import with_earlier
from earthpv_qgis.core.review.looks import as_sample
from earthpv_qgis.workflows.estimate.estimate import Estimate
from earthpv_qgis.workflows.estimate.tally import tally_cells
from earthpv_qgis.workflows.frame import open_frame
from earthpv_qgis.workflows.reviews.pool import Pool
from earthpv_qgis.workflows.reviews.tiles import batch_names
from earthpv_qgis.workflows.reviews.wave import Wave
from earthpv_qgis.workflows.unscored import open_roofs

from benchmarks.reviewing.memory_survey import MemorySurvey
from earthpv_qgis.core.intervals import Interval
from earthpv_qgis.core.progress import SILENT


class BaselineSurvey(MemorySurvey):
    def __init__(self, scores, stored):
        super().__init__(stored.reviews[0].roofs, stored.verdicts)
        self.scores, self.reviews = scores, stored.reviews
        self.frame = open_frame(scores, None, None, label=stored.label)

    def draw_wave(self, roof_count, seed):
        wave = Wave.draw(self.scores, None, None, roof_count, seed, SILENT)
        return wave.roofs.assign(tile=batch_names(len(wave.roofs)), review=0), wave.frame

    def update_consensus(self):
        self.units = as_sample(self.roofs, self.ratings)

    def select_due(self, stage):
        due = self.units[self.units.needs_look]
        return due[["building_id"]].assign(look=due.next_look)

    def estimate_area(self):
        roofs = with_earlier(self.units, self.ratings)
        pool = Pool(self.reviews, roofs, self.ratings, [self.sampling_frame])
        tally = tally_cells(self.frame, None, [], roofs, SILENT)
        estimate = Estimate.of(tally, self.frame, None, pool, Interval.around(1, 0, 0))
        return estimate.headline.total().pv_area_m2.as_dict()


@contextmanager
def open_survey(buildings, review):
    with open_roofs(None, None, buildings, None, SILENT) as (scores, _):
        yield BaselineSurvey(scores, Pool.open(review))
