"""Selection of one wave of a capacity sample, in two passes over the cells."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import shapely

from ..classifier.score_store import CellRoofs, ScoreStore
from ..classifier.training_store import TrainingStore
from ..core.arrays import FloatArray, IndexArray, may_intersect_boxes
from ..core.errors import InputError
from ..core.parallel import map_parallel
from ..core.progress import Progress
from ..geometry.cells import format_cell_name
from ..geometry.footprints import is_inside_area
from ..geometry.geodesy import buffer_bounds
from ..geometry.km_grid import SQUARE_KEYS_PER_CELL, assign_squares
from ..labels.roof_attribution import YARD_M
from .aerial_wave import FIRST_PHASE_ROOFS, PanelAreaPredictor, select_second_phase
from .frame_coverage import summarize_frame
from .rating import encode_outlines
from .roof_selection import FrameTotals, FrameUnits, merge_candidates, select_candidates
from .sampling_design import add_inclusion_probabilities, draw_permanent_random_numbers
from .sampling_frame import match_sampled_roofs
from .spread_order import SpatialOrder

_ORDER_SEED = 2**31 + 2
"""Keeps the spread order independent of the roofs' random numbers."""


@dataclass(frozen=True)
class Wave:
    roofs: pd.DataFrame
    sampling_frame: pd.DataFrame
    totals: FrameTotals
    aerial_roofs: pd.DataFrame | None = None
    """The roofs of the first phase for which an aerial model predicted a panel area."""

    @classmethod
    def draw_in_two_phases(
        cls,
        scores: ScoreStore,
        training: TrainingStore | None,
        previous_roofs: pd.DataFrame | None,
        sample_size: int,
        seed: int,
        predictor: PanelAreaPredictor,
        progress: Progress,
    ) -> Wave:
        """Draw a first phase as `draw` does, and `sample_size` of its roofs by `predictor`."""
        # The model may have learnt from another review that `seed` drew.
        rng = np.random.default_rng([seed, predictor.fingerprint])
        first_seed, second_seed = rng.integers(2**32, size=2).tolist()
        count = max(FIRST_PHASE_ROOFS, 2 * sample_size)
        wave = cls.draw(
            scores, training, previous_roofs, count, first_seed, progress.subrange(0, 0.1)
        )
        roofs = wave.roofs.assign(first_phase_probability=wave.roofs.inclusion_probability)
        roofs["aerial_m2"] = predictor.predict(roofs, progress.subrange(0.1, 1))
        sample = select_second_phase(roofs, sample_size, (second_seed, int(roofs.wave.iloc[0])))
        return replace(wave, roofs=sample, aerial_roofs=roofs[roofs.aerial_m2.notna()])

    @classmethod
    def draw(
        cls,
        scores: ScoreStore,
        training: TrainingStore | None,
        previous_roofs: pd.DataFrame | None,
        sample_size: int,
        seed: int,
        progress: Progress,
    ) -> Wave:
        """Draw `sample_size` roofs from those that are not among `previous_roofs`."""
        wave_number = 1 if previous_roofs is None else int(previous_roofs.wave.max()) + 1
        groups = [] if previous_roofs is None else previous_roofs.groupby("cell")
        previous_by_cell = dict(list(groups))
        # Each wave's random numbers must be independent of those of previous waves.
        seeds = (seed,) if previous_roofs is None else (seed, wave_number)
        rng = np.random.default_rng((*seeds, _ORDER_SEED))
        order = SpatialOrder(rng.integers(2**63, dtype=np.uint64))
        quadrats = training.mapped_extent if training else shapely.Polygon()
        cover = training.cover if training else None

        def read_units(key: int, roofs: CellRoofs) -> FrameUnits:
            rows = _find_unsampled_rows(roofs, previous_by_cell.get(format_cell_name(key)))
            area_m2, bounds = roofs.area_m2[rows], roofs.bounds[rows]
            return FrameUnits(
                row=rows,
                area_m2=area_m2,
                array_m2=area_m2 * cover(area_m2) if cover else area_m2,
                score=roofs.score[rows],
                in_quadrat=is_inside_area(quadrats, roofs.bounds, roofs.get_polygons)[rows],
                location=order.locate_roofs(key, bounds),
                random_number=draw_permanent_random_numbers(roofs.get_identities()[rows], *seeds),
            )

        def sum_cell(key: int) -> tuple[FrameTotals, pd.DataFrame]:
            roofs = scores.read_roofs(key)
            squares = key * SQUARE_KEYS_PER_CELL + assign_squares(key, roofs.bounds)
            frame = summarize_frame(squares, roofs.area_m2)
            return FrameTotals.from_units(read_units(key, roofs)), frame

        keys = order.sort_cells(list(scores.cells))
        cell_totals, frames = [], {}
        for key, (sums, frame) in zip(keys, map_parallel(sum_cell, keys, progress), strict=True):
            cell_totals.append(sums)
            frames[key] = frame
            progress.report(0.3 * len(frames) / len(keys))
        totals = FrameTotals.concatenate(cell_totals)
        if not totals.sizes.any():
            raise InputError("Every roof of this area is in the review EXTEND already. Rate those.")
        layout = totals.lay_out(rng.random())

        def scan_cell(index: int) -> pd.DataFrame:
            units = read_units(keys[index], scores.read_roofs(keys[index]))
            return select_candidates(units, layout, index, sample_size).assign(cell=keys[index])

        candidates = merge_candidates(
            map_parallel(scan_cell, range(len(keys)), progress), sample_size
        )
        progress.report(0.7)

        def load_selected(task: tuple[int, pd.DataFrame]) -> pd.DataFrame:
            key, selected = task
            roofs = scores.read_roofs(int(key))
            rows = selected.row.to_numpy(int)
            table = roofs.to_dataframe(rows).set_index(selected.index)
            table["neighbours"] = _encode_neighbours(roofs, rows)
            if training:
                table["sppi_agrees"] = training.model.is_sppi_positive(roofs.sppi[rows])
            return table

        wave = add_inclusion_probabilities(candidates, sample_size)
        sample = pd.concat(map_parallel(load_selected, wave.groupby("cell"), progress)).sort_index()
        sample = sample.join(wave.drop(columns=["cell", "row"]))
        sample = sample.assign(
            wave=wave_number,
            flagged=sample.p_roofclf >= (training.model.threshold if training else np.inf),
            known_pv_m2=_get_control_areas_m2(sample, training),
        )
        return cls(sample, pd.concat(frames[key] for key in scores.cells), totals)


def _find_unsampled_rows(roofs: CellRoofs, previous_roofs: pd.DataFrame | None) -> IndexArray:
    """Return the eligible rows. A footprint stays eligible if at most half of it was sampled."""
    is_unsampled = np.ones(len(roofs.score), bool)
    if previous_roofs is not None:
        rows, fraction = match_sampled_roofs(roofs, previous_roofs)
        is_unsampled[rows[(rows >= 0) & (fraction > 0.5)]] = False
    return np.flatnonzero(is_unsampled)


def _encode_neighbours(roofs: CellRoofs, rows: IndexArray) -> list[str]:
    """Return as WKT the footprints around each of `rows`, which trace attribution needs."""
    boxes = buffer_bounds(roofs.bounds[rows], YARD_M)
    near = np.flatnonzero(may_intersect_boxes(roofs.bounds, boxes))
    polygons = roofs.get_polygons(near)
    roof_index, near_index = shapely.STRtree(polygons).query(shapely.box(*boxes.T))
    is_other = near[near_index] != rows[roof_index]
    ends = np.searchsorted(roof_index[is_other], np.arange(1, len(rows)))
    neighbours = np.split(polygons[near_index[is_other]], ends)
    return [encode_outlines(shapes) or "GEOMETRYCOLLECTION EMPTY" for shapes in neighbours]


def _get_control_areas_m2(sample: pd.DataFrame, training: TrainingStore | None) -> FloatArray:
    """Return the labelled panel area of the sampled roofs in quadrats, and NaN for the others."""
    if not (training and training.summary["buildings"]["total"]):
        return np.full(len(sample), np.nan)
    labelled = training.read_roofs(["building_id", "pv_area_true_m2", "in_site"])
    known = labelled[~labelled.in_site.astype(bool)].set_index("building_id").pv_area_true_m2
    return known.reindex(sample.building_id).to_numpy()
