"""The draw, consensus and estimator of the working tree, in memory."""

from contextlib import contextmanager
from dataclasses import replace

from benchmarks.reviewing.memory_survey import MemorySurvey
from earthpv_qgis.classifier.footprint_cells import open_roofs
from earthpv_qgis.core.intervals import Interval
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.estimation.run import fit_estimate
from earthpv_qgis.survey.audit import select_due_units
from earthpv_qgis.survey.auxiliary_state import select_auxiliary_state
from earthpv_qgis.survey.batch_allocation import name_batches
from earthpv_qgis.survey.combined_sample import CombinedSample
from earthpv_qgis.survey.rating import AUDIT_INDEX
from earthpv_qgis.survey.sampling_frame import open_sampling_frame
from earthpv_qgis.survey.wave_sampling import Wave


class CurrentSurvey(MemorySurvey):
    def __init__(self, scores, stored):
        super().__init__(stored.reviews[0].roofs, stored.ratings)
        self.scores, self.sample = scores, stored
        auxiliary = select_auxiliary_state(stored, None)
        self.frame = open_sampling_frame(
            scores, None, None, label=stored.label, auxiliary=auxiliary
        )

    def draw_wave(self, roof_count, seed):
        wave = Wave.draw(self.scores, None, None, roof_count, seed, SILENT)
        columns = {"tile": name_batches(len(wave.roofs)), "review_index": 0, "last_date": ""}
        return wave.roofs.assign(**columns), wave.sampling_frame

    def update_consensus(self):
        sample = replace(self.sample, roofs=self.roofs, sampling_frames=[self.sampling_frame])
        self.sample = sample.with_ratings(self.ratings)

    def select_due(self, stage):
        roofs = self.sample.roofs
        if stage == "audit":
            return select_due_units(roofs)[["building_id"]].assign(look=AUDIT_INDEX)
        due = roofs[roofs.needs_rerating]
        return due[["building_id"]].assign(look=due.next_rating_index)

    def estimate_area(self):
        power = Interval.from_margins(1)
        estimate = fit_estimate(self.frame, self.sample, None, [], power, 0, SILENT)
        return estimate.model.total.pv_area_m2.to_dict()


@contextmanager
def open_survey(buildings, review):
    with open_roofs(None, None, buildings, None, SILENT) as (scores, _):
        yield CurrentSurvey(scores, CombinedSample.open(review))
