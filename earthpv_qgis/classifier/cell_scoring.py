"""Scoring of one cell, in this process or on a Dask worker, and reuse of a stored cell."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from uuid import uuid4

import numpy as np
import pyarrow as pa
import shapely

from ..core.arrays import FloatArray, IndexArray
from ..core.errors import InputError
from ..geometry import wkb as wkbs
from ..geometry.cells import format_cell_name, get_cell_box
from ..geometry.footprints import hash_footprints
from ..geometry.hashing import hash_strings
from ..geometry.overlaps import MAX_OVERLAP_FRACTION
from ..imagery.bands import BANDS
from ..imagery.mosaic import Imagery
from ..storage.content_hash import hash_source
from ..storage.documents import get_cell_path
from ..storage.file_operations import delete_file
from ..storage.footprint_reader import CellFootprints
from ..storage.vector_layers import DirectoryLayer, FileLayer, Layer
from . import score_store
from .band_means import compute_covered_km2, compute_roof_means, split_into_strips
from .distribution_shift import SpectraSample
from .features import BAND_MEAN_COLUMNS
from .logistic_regression import Model
from .score_store import CellRecord, ScoreStore

_MEASUREMENT_VERSION = "0.1.0"
"""Change this with the rules for band means: it invalidates every stored cell."""


def hash_cell(inputs_hash: str, model: Model) -> str:
    return hash_strings([inputs_hash, model.fingerprint, repr(model.threshold)])


def hash_content(source: Path | str) -> str:
    """Return the content hash of `source`; a random value if it has none, such as a URL."""
    return hash_source(source) or uuid4().hex


def hash_imagery(imagery: Imagery, hashes: Mapping[str, str]) -> str:
    """Hash the rasters and the measurement rules; `hashes` is keyed by raster path."""
    rasters = [(Path(r.path).name, r.read_settings, hashes[r.path]) for r in imagery.rasters]
    return hash_strings([repr((_MEASUREMENT_VERSION, MAX_OVERLAP_FRACTION, rasters))])


def hash_region(layer: Layer, imagery_hash: str, area: shapely.Geometry | None) -> str | None:
    """Hash all inputs of a region's band means; None if `layer` is not a file or directory."""
    if not isinstance(layer, FileLayer | DirectoryLayer):
        return None
    read_settings = (layer.layer, layer.crs) if isinstance(layer, FileLayer) else ()
    inputs = hash_content(layer.source), read_settings, imagery_hash, shapely.to_wkb(area)
    return hash_strings([repr(inputs)])


def find_reusable_scores(directory: Path, region_hash: str | None) -> ScoreStore | None:
    """Return the complete scores in `directory` if their inputs match `region_hash`."""
    try:
        scores = ScoreStore.open(directory)
    except InputError:
        return None
    return scores if region_hash and scores.manifest.get("measured") == region_hash else None


@dataclass(frozen=True)
class ScoringContext:
    """The state that every cell of a run shares."""

    model: Model
    reference_ids: IndexArray
    """The identities of the roofs whose training spectra the model keeps."""
    directory: Path
    staging_directory: Path
    """Receives new cells: `directory`, or a hidden one while that holds complete scores."""


@dataclass(frozen=True)
class CellResult:
    key: int
    record: CellRecord | None = None
    sample: SpectraSample | None = None
    is_resumed: bool = False
    error: str | None = None


def reuse_cell(cell: str, inputs_hash: str, context: ScoringContext) -> CellResult | None:
    """Reuse or rescore the stored `cell`; return None if it must be measured again."""
    expected_hash = hash_cell(inputs_hash, context.model)
    cached = _read_cached_cell(cell, inputs_hash, expected_hash, context)
    if cached is None:
        return None
    record, table = cached
    area_m2 = table["roof_area_m2"].to_numpy()
    means = np.array([table[name].to_numpy() for name in BAND_MEAN_COLUMNS]).T
    bounds = score_store.get_roof_bounds(table)
    identity = hash_footprints(bounds, area_m2)
    sample = SpectraSample.from_roofs(identity, bounds, means, context.reference_ids)
    if record.digest == expected_hash:
        return CellResult(record.key, record, sample, is_resumed=True)
    scores = context.model.score_roofs(area_m2, means)
    record = replace(record, digest=expected_hash, flagged=scores.flagged_count)
    score_store.rewrite_cell(context.staging_directory, record, table, scores.score, scores.sppi)
    return CellResult(record.key, record, sample)


def _read_cached_cell(
    cell: str, inputs_hash: str, expected_hash: str, context: ScoringContext
) -> tuple[CellRecord, pa.Table] | None:
    """Return the cell that an interrupted run staged, or else one with the same band means."""
    staged_path = get_cell_path(context.staging_directory, cell)
    path = get_cell_path(context.directory, cell)
    if staged_path != path:
        if staged := score_store.read_cell_if(staged_path, lambda r: r.digest == expected_hash):
            return staged
        delete_file(staged_path)  # from a run with other inputs
    if not (cached := score_store.read_cell_if(path, lambda r: r.measured == inputs_hash)):
        delete_file(staged_path)
    return cached


@dataclass(frozen=True)
class CellTask:
    """The input of a worker. Rasters and the output directory are passed by path."""

    key: int
    footprints: CellFootprints
    imagery: Imagery
    imagery_hash: str
    context: ScoringContext

    def hash_inputs(self) -> str:
        """Hash all inputs of the cell's band means."""
        extent = shapely.to_wkb(self.footprints.extent, hex=True)
        # Without processor support, SHA-256 would take twice as long: 3% of a cell's time.
        digest = hashlib.sha1(f"{self.imagery_hash} {extent}".encode(), usedforsecurity=False)
        for wkb in (self.footprints.wkb, self.footprints.neighbours):
            edges, data = wkbs.get_buffers(wkb)
            digest.update(data[edges[0] : edges[-1]].data)
        return digest.hexdigest()[:24]


def score_cell(task: CellTask) -> CellResult:
    """Score one cell and write its file, unless an intact one from the same inputs is there."""
    cell = format_cell_name(task.key)
    inputs_hash = task.hash_inputs()
    context, imagery = task.context, task.imagery
    if reused := reuse_cell(cell, inputs_hash, context):
        return reused
    roofs, identity, counts = task.footprints.prepare_roofs()
    extent = task.footprints.extent
    if extent is None:
        extent = shapely.box(*get_cell_box(task.key))
    means = np.empty((len(roofs), len(BANDS)), order="F")
    nodata_points: list[FloatArray] = []
    try:
        for rows in split_into_strips(roofs.bounds[:, 1]):
            means[rows], _ = compute_roof_means(roofs.outlines.take(rows), imagery, nodata_points)
        scores = context.model.score_roofs(roofs.area_m2, means)
        covered = compute_covered_km2(extent, imagery, nodata_points, roofs, scores.scored_count)
    except InputError as error:
        return CellResult(task.key, error=str(error))
    record = CellRecord(
        cell=cell,
        digest=hash_cell(inputs_hash, context.model),
        measured=inputs_hash,
        scored=scores.scored_count,
        flagged=scores.flagged_count,
        covered_km2=covered,
        **counts,
    )
    if len(roofs):
        directory = context.staging_directory
        score_store.write_cell(directory, record, roofs, identity, scores.score, scores.sppi, means)
    sample = SpectraSample.from_roofs(identity, roofs.bounds, means, context.reference_ids)
    return CellResult(task.key, record, sample)
