"""Repeated surveys of a site in memory, through the product's selection, weights and estimator."""

from dataclasses import replace

import numpy as np
import pandas as pd

from earthpv_qgis.classifier.footprint_cells import open_roofs
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.estimation.aggregation import aggregate_cells
from earthpv_qgis.estimation.weighted_sample import WeightedSample
from earthpv_qgis.survey.aerial_wave import select_second_phase
from earthpv_qgis.survey.audit import SHARED_TRACING_SD
from earthpv_qgis.survey.combined_sample import CombinedSample
from earthpv_qgis.survey.greg_estimator import GregEstimate
from earthpv_qgis.survey.sampling_frame import open_sampling_frame

_DESIGN_COLUMNS = ["building_id", "size", "spread_position", "known_pv_m2", "cell"]


class Replicator:
    """Rates a census of `site` once. A replicate takes its roofs' consensus and links from that.

    A wave is a table that is indexed by the roof's row in the census.
    """

    def __init__(self, site, directory):
        site.draw_first_wave(directory, len(site.truth))
        self.census = CombinedSample.open(directory)
        with open_roofs(None, None, site.buildings, None, SILENT) as (scores, _):
            self.frame = open_sampling_frame(scores, None, None)
            self.aggregates = aggregate_cells(self.frame, None, [], self.census.roofs, SILENT)
        self.links = self.aggregates.sample_units.set_index("roof").sort_index()
        roofs = self.census.roofs[_DESIGN_COLUMNS]
        self.population = roofs.assign(
            row=roofs.index, aerial_m2=np.nan, first_phase_probability=1.0
        )
        self.pv_m2 = site.truth.pv_m2

    def draw_wave(self, roof_count, seeds, first_wave=None):
        """Draw by roof area, which the second phase does where there are no predictions."""
        roofs = self.population if first_wave is None else self.population.drop(first_wave.row)
        return select_second_phase(roofs, roof_count, seeds)

    def read_wave(self, review):
        rows = pd.Index(self.population.building_id).get_indexer(review.roofs.building_id)
        columns = [*_DESIGN_COLUMNS, "priority", "next_priority", "inclusion_probability"]
        return review.roofs[columns].assign(row=rows)

    def run_survey(self, first_wave, roof_count, seed, predictions=None, first_phase_count=None):
        """Add a wave to `first_wave`, and return the estimate and its limits over the truth."""
        first_phase = None
        if predictions is None:
            wave = self.draw_wave(roof_count, (seed, 2), first_wave)
        else:
            first_phase = self.population.drop(first_wave.row)
            if first_phase_count:
                first_phase = self.draw_wave(first_phase_count, (seed, 3), first_wave)
                first_phase["first_phase_probability"] = first_phase.inclusion_probability
                first_phase["size"] = self.population["size"][first_phase.row].to_numpy()
            first_phase["aerial_m2"] = predictions.reindex(first_phase.building_id).to_numpy()
            wave = select_second_phase(first_phase, roof_count, (seed, 2))
            first_phase = first_phase[first_phase.aerial_m2.notna()].reset_index(drop=True)
        interval = self.estimate([first_wave, wave], first_phase)
        # Every area of a survey shares one tracing error, so the result has that factor too.
        factor = np.random.default_rng([seed, 4]).normal(1, SHARED_TRACING_SD) / self.pv_m2.sum()
        return factor * np.array([interval.estimate, interval.low, interval.high], float)

    def estimate(self, waves, first_phase=None):
        design = pd.concat([w.assign(wave=n) for n, w in enumerate(waves)], ignore_index=True)
        roofs = self.census.roofs.loc[design.row].reset_index(drop=True)
        roofs = roofs.assign(**design.drop(columns="row"), rank=roofs.index + 1)
        roofs["allocation_round"] = roofs.index
        frames = [self.census.sampling_frames[0]] * len(waves)
        follows = np.tri(len(waves), k=-1, dtype=bool)
        combined = replace(
            self.census, roofs=roofs, sampling_frames=frames, roof_wave_follows=follows
        )
        aggregates = replace(self.aggregates, sample_units=self._link_rows(design.row))
        if first_phase is not None:
            columns = ["building_id", "aerial_m2", "first_phase_probability"]
            combined = replace(combined, aerial_roofs=first_phase[columns].assign(wave=1))
            aggregates = replace(aggregates, aerial_units=self._link_rows(first_phase.row))
        weighted = WeightedSample.from_combined_sample(combined, aggregates, self.frame)
        frame_m2 = aggregates.at_draw.predicted_m2.sum(axis=0)
        return GregEstimate.from_sample(weighted.sample, frame_m2).unmapped_m2

    def _link_rows(self, rows):
        return self.links.loc[rows].reset_index(drop=True).assign(roof=np.arange(len(rows)))
