"""Footprints in the layout of scores, for a study that has no model yet."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import shapely

from .. import __version__
from ..core.errors import InputError
from ..core.progress import Progress
from ..geometry.cells import format_cell_name
from ..geometry.hashing import hash_strings
from ..storage.documents import MANIFEST_FILE
from ..storage.file_operations import use_temporary_directory
from ..storage.footprint_reader import DUPLICATES_TEXT, iter_cell_footprints
from ..storage.layer_hash import hash_layer
from ..storage.user_cache import open_cache_entry
from ..storage.vector_layers import Layer, LayerLike, as_layer, read_area, resolve_area
from .band_means import build_no_footprints_error
from .score_store import SCORES_FORMAT, CellRecord, ScoreStore, write_area, write_cell
from .training_store import TrainingStore, open_scores_and_training


@contextmanager
def open_roofs(
    scores: Path | str | None,
    training: Path | str | None,
    buildings: LayerLike | None,
    area: LayerLike | None,
    progress: Progress,
    default_area: shapely.Geometry | None = None,
) -> Iterator[tuple[ScoreStore, TrainingStore | None]]:
    """Open `scores` with their `training`, `buildings` as unscored cells, or an empty `area`.

    `default_area` applies to `buildings` that have neither `area` nor an area of their own.
    """
    if scores and training and buildings is None:
        if area is not None:
            raise InputError(
                "Scores keep the area that they were made for. Leave AREA empty, or score the "
                "region again with it."
            )
        yield open_scores_and_training(scores, training)
    elif buildings is not None and not (scores or training):
        with _open_unscored_cells(as_layer(buildings), area, default_area, progress) as cells:
            yield cells, None
    elif area is not None and not (scores or training):
        with use_temporary_directory() as directory:
            write_area(directory, read_area(area), [])
            inputs = {"buildings": None, "area": as_layer(area).source}
            yield ScoreStore(directory, {"area_given": True, "inputs": inputs}, {}), None
    else:
        raise InputError(
            "Give either SCORES with their TRAINING, or BUILDINGS to work from footprints alone. "
            "A block sample needs only an AREA."
        )


@contextmanager
def _open_unscored_cells(
    layer: Layer, area: LayerLike | None, default_area: shapely.Geometry | None, progress: Progress
) -> Iterator[ScoreStore]:
    """Yield the cells of `layer` from the user's cache, with the log of the job that built them."""
    region = resolve_area(layer, area) or default_area

    def compute_key() -> str | None:
        layer_hash = hash_layer(layer)
        region_wkb = str(shapely.to_wkb(region, hex=True))
        return layer_hash and hash_strings([layer_hash, region_wkb, _hash_reader_code()])

    build = partial(_write_unscored_cells, layer, region, progress)
    with open_cache_entry(compute_key, build) as entry:
        store = ScoreStore.open(entry.directory)
        if entry.is_hit:
            for level, message in store.manifest["log"]:
                getattr(progress, level)(message)
            progress.report(1)
        area_source = None if area is None else as_layer(area).source
        inputs = {"buildings": layer.source, "area": area_source}
        yield replace(store, manifest={"area_given": region is not None, "inputs": inputs})


@cache
def _hash_reader_code() -> str:
    """Hash the source of the packages that read and write cells, so that any update invalidates."""
    root = Path(__file__).parents[1]
    packages = "core", "geometry", "storage", "classifier"
    paths = sorted(path for package in packages for path in (root / package).glob("*.py"))
    return hash_strings([__version__, *(path.read_text("utf-8") for path in paths)])


def _write_unscored_cells(
    layer: Layer, region: shapely.Geometry | None, parent_progress: Progress, directory: Path
) -> None:
    log = []

    def record_message(level: str, message: str) -> None:
        log.append((level, message))
        getattr(parent_progress, level)(message)

    progress = replace(
        parent_progress, say=partial(record_message, "say"), warn=partial(record_message, "warn")
    )
    records = []
    for key, roofs, identity, counts in iter_cell_footprints(layer, region, progress):
        record = CellRecord(format_cell_name(key), "", scored=0, flagged=0, covered_km2=0, **counts)
        if len(roofs):
            no_scores = np.full(len(roofs), np.nan)
            write_cell(directory, record, roofs, identity, no_scores, no_scores)
        records.append(record)
    skipped = sum(record.skipped for record in records)
    duplicates = sum(record.duplicates for record in records)
    if skipped or duplicates:
        progress.warn(
            f"Buildings: {skipped:,} skipped as unusable, {duplicates:,} {DUPLICATES_TEXT}."
        )
    non_empty = [record for record in records if record.buildings]
    if not non_empty:
        raise build_no_footprints_error(layer.source)
    write_area(directory, region, non_empty)
    manifest = {"complete": True, "cells": list(map(asdict, non_empty)), "log": log}
    SCORES_FORMAT.write(directory / MANIFEST_FILE, manifest)
