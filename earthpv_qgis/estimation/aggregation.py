"""Map-reduce over the cells: sum their roofs and installations into estimation units."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from ..classifier.score_store import CellRoofs
from ..core.arrays import Array, FloatArray, IndexArray
from ..core.parallel import map_parallel
from ..core.progress import Progress
from ..geometry.cells import format_cell_name, get_cell_key
from ..geometry.footprints import hash_footprints
from ..geometry.km_grid import SQUARE_KEYS_PER_CELL, get_square_indices
from ..geometry.spatial_join import get_join_points
from ..survey.sampling_frame import (
    KnownPv,
    LocatedPv,
    RoofStates,
    SamplingFrame,
    match_sampled_roofs,
)
from ..survey.schema import AuxiliarySchema
from .auxiliary_variables import RoofAuxiliaries, read_out_of_fold_scores
from .inputs.regions import RegionSet
from .point_units import add_points
from .prediction import RoofPredictions, predict_roofs
from .quadrat_estimator import QuadratCalibration
from .units import (
    GROUP_COUNT,
    WHOLE_SQUARE,
    Aggregates,
    AuxiliarySums,
    CellRegions,
    RegionIndex,
    SizeSums,
    Units,
    get_known_pv_columns,
)

_LINK_COLUMNS = ["building_id", "cell", "geometry", "neighbours"]


def aggregate_cells(
    frame: SamplingFrame,
    calibration: QuadratCalibration | None,
    region_sets: list[RegionSet],
    sample: pd.DataFrame | None,
    progress: Progress,
    points: FloatArray | None = None,
) -> Aggregates:
    """Sum the roofs of `frame` by unit, and link the roofs of `sample` to their units.

    Each of `points`, rows of longitude and latitude, is linked too, and gives a unit if needed.
    The pass over the roofs depends on no rating, and is memoized.
    """
    regions = RegionIndex([region_set.shapes for region_set in region_sets])
    linked = None if sample is None else sample[_LINK_COLUMNS]
    untraced = replace(frame, traced=LocatedPv.create_empty())
    compute = partial(_sum_cells, untraced, calibration, regions, linked, progress)
    # A traced array replaces the candidates on it.
    sums = frame.scores.memo.get_value("sums", compute, linked, frame.candidates)
    return add_points(sums, frame, regions, np.zeros((0, 2)) if points is None else points)


def _sum_cells(
    frame: SamplingFrame,
    calibration: QuadratCalibration | None,
    regions: RegionIndex,
    sample: pd.DataFrame | None,
    progress: Progress,
) -> Aggregates:
    # An area without roofs or PV has one empty cell, which gives the sums their shapes.
    keys = frame.list_cell_keys() or [int(get_cell_key(*frame.area.point_on_surface().coords[0]))]
    sample_by_cell = {} if sample is None else dict(list(sample.groupby("cell")))
    has_later_quadrats = frame.at_draw.quadrats is not frame.quadrats
    out_of_fold_scores = read_out_of_fold_scores(frame, has_later_quadrats)

    def aggregate(task: tuple[int, CellRegions]) -> Aggregates:
        cell_sample = sample_by_cell.get(format_cell_name(task[0]))
        return _aggregate_cell(*task, frame, calibration, cell_sample, out_of_fold_scores)

    tasks = ((key, regions.clip_to_cell(key)) for key in keys)
    cells: list[Aggregates] = []
    links: list[pd.DataFrame] = []
    weighted_m2: FloatArray = np.zeros(())
    offset = 0
    for cell in map_parallel(aggregate, tasks, progress):
        if len(cell.sample_units):
            links.append(cell.sample_units.assign(unit=cell.sample_units.unit + offset))
        weighted_m2 = weighted_m2 + cell.weighted_m2
        offset += len(cell.units)
        cells.append(replace(cell, weighted_m2=np.zeros(())))  # too large to keep for each cell
        progress.report(len(cells) / len(keys))
    empty = pd.DataFrame(columns=["roof", *AuxiliarySchema.list_columns()], dtype=int)
    return Aggregates(
        units=Units.concatenate([cell.units for cell in cells]),
        cell_keys=np.array(keys, np.int64),
        size_sums=SizeSums.stack([cell.size_sums for cell in cells]),
        weighted_m2=weighted_m2,
        sample_units=pd.concat(links, ignore_index=True) if links else empty,
        at_draw=AuxiliarySums.concatenate([cell.at_draw for cell in cells]),
        known=KnownPv.concatenate([cell.known for cell in cells]),
        known_at_draw=KnownPv.concatenate([cell.known_at_draw for cell in cells]),
    )


def _aggregate_cell(
    key: int,
    regions: CellRegions,
    frame: SamplingFrame,
    calibration: QuadratCalibration | None,
    sample: pd.DataFrame | None,
    out_of_fold_scores: pd.Series,
) -> Aggregates:
    roofs = frame.scores.read_roofs(key)
    states = frame.classify_roofs(roofs)
    known = frame.allocate_known_pv(key, roofs, states)
    prediction = predict_roofs(roofs, states, frame, calibration)
    auxiliaries = RoofAuxiliaries.from_cell(
        roofs, states, known, frame, calibration, out_of_fold_scores
    )

    # A unit's key orders the whole squares first, and then each region's.
    points: tuple[FloatArray, FloatArray] = roofs.bounds[:, 0], roofs.bounds[:, 1]
    if len(regions.parts):
        points = get_join_points(roofs.bounds, roofs.get_polygons, regions.parts)
    roof, roof_region = regions.join_points(*points)
    installation, known_region = regions.join_points(known.lon, known.lat)
    known_square = get_square_indices(key, known.lon, known.lat)
    region = np.append(roof_region, known_region)
    square = np.append(states.square[roof], known_square[installation])
    unit, keys = pd.factorize((region - WHOLE_SQUARE) * SQUARE_KEYS_PER_CELL + square, sort=True)
    roof_unit, known_unit = np.split(unit, [len(roof)])

    def sum_roofs(values: Array) -> FloatArray:
        return np.bincount(roof_unit, values[roof], len(keys)).astype(float)

    def sum_roofs_by_group(values: FloatArray, group: IndexArray) -> FloatArray:
        flat_index = roof_unit * GROUP_COUNT + group[roof]
        flat = np.bincount(flat_index, values[roof], len(keys) * GROUP_COUNT)
        return flat.reshape(-1, GROUP_COUNT).astype(float)

    columns = _get_roof_columns(roofs, states, prediction)
    sums = {name: sum_roofs(values) for name, values in columns.items()}
    for name in ("predicted_m2", "roof_variance"):
        sums[name] = sum_roofs_by_group(getattr(prediction, name), prediction.group)
    for name, values in get_known_pv_columns(known).items():
        sums[name] = np.zeros((len(keys), *values.shape[1:]))
        np.add.at(sums[name], known_unit, values[installation])
    unit_region, unit_square = np.divmod(keys, SQUARE_KEYS_PER_CELL)
    units = Units(key * SQUARE_KEYS_PER_CELL + unit_square, unit_region + WHOLE_SQUARE, **sums)

    links = pd.DataFrame()
    if sample is not None:
        links = _link_sample_to_frame(roofs, states, prediction, auxiliaries, sample)
        is_sampled = np.isin(roof, links.row)
        roof_units = pd.DataFrame({"row": roof[is_sampled], "unit": roof_unit[is_sampled]})
        links = links.merge(roof_units, on="row")
    earlier = auxiliaries.prediction
    at_draw = AuxiliarySums(
        in_quadrats=sum_roofs(auxiliaries.states.in_quadrat),
        known_m2=sum_roofs(auxiliaries.states.known_m2),
        checkable_m2=sum_roofs(_get_checkable_m2(auxiliaries.states, earlier)),
        predicted_m2=sum_roofs_by_group(earlier.predicted_m2, earlier.group),
        later_site_roof_m2=sum_roofs(roofs.area_m2 * auxiliaries.in_later_site),
    )
    return Aggregates(
        units=units,
        cell_keys=np.array([key], np.int64),
        size_sums=prediction.size_sums,
        weighted_m2=prediction.weighted_m2,
        sample_units=links,
        at_draw=at_draw,
        known=known,
        known_at_draw=auxiliaries.known,
    )


def _get_roof_columns(
    roofs: CellRoofs, states: RoofStates, prediction: RoofPredictions
) -> dict[str, Array]:
    area = roofs.area_m2
    is_scored = ~np.isnan(roofs.score)
    return {
        "buildings": np.ones(len(area)),
        "no_imagery": ~is_scored & ~states.in_quadrat,
        "out_of_domain": is_scored & ~states.in_quadrat & ~states.is_in_scope,
        "in_quadrats": states.in_quadrat,
        "modelled": states.is_modelled,
        "score_sum": np.where(states.is_modelled, roofs.score, 0),
        "roof_m2": area,
        "scored_roof_m2": area * (is_scored | states.in_quadrat),
        "calibrated_roof_m2": area * (states.is_in_scope | states.in_quadrat),
        "known_on_roofs_m2": states.known_m2,
        "checkable_m2": _get_checkable_m2(states, prediction),
    }


def _get_checkable_m2(states: RoofStates, prediction: RoofPredictions) -> FloatArray:
    return states.known_m2 * (prediction.is_mapped & ~states.in_quadrat)


def _link_sample_to_frame(
    roofs: CellRoofs,
    states: RoofStates,
    prediction: RoofPredictions,
    auxiliaries: RoofAuxiliaries,
    sample: pd.DataFrame,
) -> pd.DataFrame:
    """Return the current frame's values for the roofs of `sample` that it still contains."""
    row, multiplicity = match_sampled_roofs(roofs, sample)
    is_matched = row >= 0
    row, multiplicity = row[is_matched], multiplicity[is_matched]
    earlier, earlier_states = auxiliaries.prediction, auxiliaries.states
    columns = {
        "roof": sample.index[is_matched],
        "row": row,
        "footprint": hash_footprints(roofs.bounds[row], roofs.area_m2[row]),
        "group": earlier.group[row],
        "predicted_m2": earlier.predicted_m2[row] * multiplicity,
        "mapped_area_m2": earlier_states.known_m2[row] * np.minimum(multiplicity, 1),
        "is_mapped": earlier.is_mapped[row],
        "is_enumerated": (earlier_states.in_quadrat | earlier_states.in_site)[row],
        "in_site": earlier_states.in_site[row],
        "in_later_site": auxiliaries.in_later_site[row],
        "current_predicted_m2": prediction.predicted_m2[row] * multiplicity,
        "current_mapped_m2": states.known_m2[row] * np.minimum(multiplicity, 1),
        "is_currently_mapped": (prediction.is_mapped & ~states.in_quadrat & ~states.in_site)[row],
        "roof_variance": prediction.roof_variance[row] * multiplicity,
    }
    return pd.DataFrame(columns)
