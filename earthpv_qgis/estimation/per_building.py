"""The per-building files: the layer of expected kWp, and the rates that the inspector reads."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ..classifier.score_store import CellRoofs
from ..core.arrays import Array, FloatArray, GeometryArray, IndexArray
from ..core.enums import SITE_KWP_PER_M2
from ..core.parallel import map_parallel
from ..core.progress import Progress
from ..geometry import wkb as wkbs
from ..geometry.footprints import format_building_ids, repair_polygons
from ..storage.vector_writer import GEOMETRY_COLUMN, write_polygons
from ..survey.sampling_frame import KnownPv, RoofStates, SamplingFrame
from .disaggregation import RoofRates
from .prediction import predict_roofs
from .quadrat_estimator import QuadratCalibration
from .small_area_tables import SmallAreas

_FIELD_TYPES = {
    "building_id": pa.string(),
    "roof_area_m2": pa.float64(),
    "expected_kwp": pa.float64(),
    "basis": pa.string(),
}
_SCHEMA = pa.schema({**_FIELD_TYPES, GEOMETRY_COLUMN: pa.binary()})
RATES_FILE = "roof_rates.parquet"
_SCALAR_FIELDS = "known_factor", "map_factor", "kwp_per_m2", "audit_factor"


def estimate_roofs(
    roofs: CellRoofs,
    states: RoofStates,
    frame: SamplingFrame,
    calibration: QuadratCalibration | None,
    rates: RoofRates,
    rows: IndexArray | slice = slice(None),
) -> pd.DataFrame:
    """Return `expected_kwp` and `basis` of a cell's `roofs`, after their known PV is allocated."""
    return rates.disaggregate(roofs, states, predict_roofs(roofs, states, frame, calibration), rows)


def write_per_building(
    path: Path,
    frame: SamplingFrame,
    calibration: QuadratCalibration | None,
    rates: RoofRates,
    squares: SmallAreas,
    progress: Progress,
) -> None:
    """Write the expected kWp of every building, and of the PV that stands on none.

    The unmapped PV off the footprints has a row for each of `squares` that has some.
    """
    keys = frame.list_cell_keys()

    def build_cell_tables(key: int) -> list[pa.Table]:
        roofs = frame.scores.read_roofs(key)
        states = frame.classify_roofs(roofs)
        tables = [_build_roofless_table(frame.allocate_known_pv(key, roofs, states), rates)]
        if roofs.record.buildings:
            expected = estimate_roofs(roofs, states, frame, calibration, rates)
            tables.append(_build_roof_table(roofs, expected))
        return tables

    def generate_tables() -> Iterator[pa.Table]:
        for done_count, tables in enumerate(map_parallel(build_cell_tables, keys, progress), 1):
            yield from tables
            progress.report(done_count / len(keys))
        yield _build_off_footprint_table(squares)

    write_polygons(path, _SCHEMA, generate_tables())


def _build_roof_table(roofs: CellRoofs, expected: pd.DataFrame) -> pa.Table:
    columns = [
        format_building_ids(roofs.get_identities()),
        roofs.area_m2,
        pa.array(expected.expected_kwp),
        pa.array(expected.basis),
        wkbs.to_multipolygons(roofs.get_wkb(np.arange(len(expected))).combine_chunks()),
    ]
    return pa.table(columns, _SCHEMA.names).cast(_SCHEMA)


def _build_roofless_table(known: KnownPv, rates: RoofRates) -> pa.Table:
    rows = ~known.has_roof
    panels_m2 = known.panels_m2 * np.where(known.is_traced, rates.audit_factor, 1)
    return _build_table_without_roofs(
        panels_m2[rows] * rates.kwp_per_m2 + known.site_m2[rows] * SITE_KWP_PER_M2,
        np.where(known.on_ground[rows], "mapped on the ground", "mapped, without a footprint"),
        known.geometry[rows],
    )


def _build_off_footprint_table(squares: SmallAreas) -> pa.Table:
    kwp = 1000 * squares.table.unmapped_off_footprint_mwp.to_numpy()
    rows = kwp > 0
    basis = np.full(rows.sum(), "estimated off the footprints")
    return _build_table_without_roofs(kwp[rows], basis, squares.shapes[rows])


def _build_table_without_roofs(kwp: FloatArray, basis: Array, shapes: GeometryArray) -> pa.Table:
    outlines = wkbs.to_multipolygons(wkbs.from_shapely(repair_polygons(shapes)[0]))
    columns = [pa.nulls(len(kwp)), pa.nulls(len(kwp)), kwp, basis, outlines]
    return pa.table(columns, _SCHEMA.names).cast(_SCHEMA)


def write_roof_rates(path: Path, rates: RoofRates) -> None:
    columns = {"square": rates.squares, "is_reviewed": rates.is_reviewed}
    for group, values in enumerate(rates.rates.T):
        columns[f"rate_{group}"] = values.astype(np.float32)
    metadata = {name: getattr(rates, name) for name in _SCALAR_FIELDS}
    metadata["seen"] = rates.observed.rename(columns={"unmapped_m2": "found_m2"}).to_dict("split")
    pq.write_table(pa.table(columns, metadata={"earthpv": json.dumps(metadata)}), path)


def read_roof_rates(path: Path) -> RoofRates:
    with pq.ParquetFile(path) as file:
        table = file.read()
    metadata = json.loads(table.schema.metadata[b"earthpv"])
    observed = metadata.pop("seen")
    squares, is_reviewed, *rates = (column.to_numpy() for column in table.columns)
    footprints = np.array(observed["index"], np.uint64)
    roofs = pd.DataFrame(observed["data"], footprints, ["unmapped_m2", "replaced_m2"], float)
    return RoofRates(squares, np.column_stack(rates), is_reviewed, roofs, **metadata)
