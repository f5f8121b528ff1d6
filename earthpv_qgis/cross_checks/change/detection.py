"""Map where two composites differ. The map is not a measure of growth."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypedDict

import numpy as np

from ...core.arrays import BoolArray, Box, FloatArray, IndexArray
from ...core.errors import InputError
from ...core.parallel import map_parallel
from ...core.progress import Progress
from ...geometry.cells import format_cell_name, get_cell_key
from ...imagery.mosaic import Imagery, as_imagery
from ...storage.documents import DocumentFormat, Provenance, build_provenance, to_jsonable
from ...storage.overwrite_protection import check_output_file, stage_output_file
from ..findings import CHANGE_DISCLAIMER, describe_change
from ..network_files import CHANGE_MODEL, open_network
from ..options import DetectChangeOptions
from .raster_grid import GridWindow, open_raster_writer, read_onto_grid
from .unsupervised import ImagePair, normalise_confidence

CHANGE_MAP = DocumentFormat("earthpv-change", 1, "Detect change again.")
_BAND_NAMES = "changed", "method"
_METHOD_CODES = {"unsupervised": 1, "model": 2}
"""The values of band 2."""
MAX_SCENE_SIDE = 1300
"""A side in pixels that holds one cell. A larger raster is split into independent scenes."""
MAX_PIXELS = 10**10
_LOGGED_SCENES = 20


class SceneChange(TypedDict):
    cell: str
    box: Box
    pixels: int
    changed: int
    method: str
    confidence: float | None
    normalised_confidence: float | None


class ChangeFinding(TypedDict):
    headline: str
    meaning: str


class ChangeSummary(Provenance):
    finding: ChangeFinding
    scenes: list[SceneChange]
    confidence_cut: float | None


@dataclass(frozen=True)
class _ChangeModel:
    predict: Callable[[ImagePair], tuple[BoolArray, float]]
    """Returns the change mask of a pair, and the confidence."""
    confidence_threshold: float
    held_out_confidence: FloatArray

    @classmethod
    def open(cls, source: Path | str, progress: Progress) -> _ChangeModel:
        from ..torch_runtime import load_weights
        from .network import EarlyFusion, predict_change

        with open_network(source, CHANGE_MODEL) as stored:
            network = load_weights(EarlyFusion(), stored.weights)
            return cls(
                partial(predict_change, network, progress=progress),
                float(stored.settings["confidence_cut"]),
                np.array([float(value) for value in stored.settings["held_out_confidence"]]),
            )


@dataclass(frozen=True)
class _SceneResult:
    window: GridWindow
    bands: IndexArray
    valid: BoolArray
    scene: SceneChange


def write_change_map(options: DetectChangeOptions, progress: Progress) -> ChangeSummary:
    """Compare the two dates scene by scene, and write `options.output` and its .change.json."""
    path = Path(options.output)
    before, after = as_imagery(options.before), as_imagery(options.after)
    require_date_order(before.get_date_range(), after.get_date_range())
    if path.suffix.lower() not in (".tif", ".tiff"):
        raise InputError(f"OUTPUT must be a GeoTIFF, but is {path.name}. End its name in .tif.")
    input_paths = [Path(raster.path) for raster in (*before.rasters, *after.rasters)]
    check_output_file(path, input_paths)
    summary_path = path.with_name(f"{path.stem}.change.json")
    CHANGE_MAP.read_existing(summary_path)
    model = _ChangeModel.open(options.model, progress) if options.model else None
    extent, windows = _split_into_scenes(after)

    scenes = []
    compare = partial(_compare_scene, before, after, model)
    with stage_output_file(path, input_paths) as staged_path:
        with open_raster_writer(staged_path, extent, _BAND_NAMES, CHANGE_DISCLAIMER) as write:
            results = map_parallel(compare, windows, progress, max_pending=2)
            for count, result in enumerate(results, 1):
                if result:
                    write(result.window, result.bands, result.valid)
                    scenes.append(result.scene)
                progress.report(count / len(windows))
            if not scenes:
                raise create_overlap_error(before, after)
        if model:
            confidence = np.array([scene["confidence"] for scene in scenes])
            normalised = normalise_confidence(confidence, model.held_out_confidence)
            for scene, value in zip(scenes, normalised, strict=True):
                scene["normalised_confidence"] = value
        changed_count = sum(scene["changed"] for scene in scenes)
        headline = describe_change(changed_count, sum(scene["pixels"] for scene in scenes))
        model_path = options.model and Path(options.model)
        inputs = {"before": before.source, "after": after.source, "model": model_path}
        summary: ChangeSummary = {
            "finding": {"headline": headline, "meaning": CHANGE_DISCLAIMER},
            "scenes": scenes,
            "confidence_cut": model.confidence_threshold if model else None,
            **build_provenance(path.parent, inputs),
        }
        summary = to_jsonable(summary)
        CHANGE_MAP.write(staged_path.with_name(summary_path.name), summary)
    _log_summary(summary, progress)
    return summary


def _split_into_scenes(imagery: Imagery) -> tuple[GridWindow, list[GridWindow]]:
    """Return the extent of `imagery` and its scenes, on the grid of its first raster."""
    grid = GridWindow.from_raster(imagery.rasters[0])
    parts = [grid.enclose(GridWindow.from_raster(raster)) for raster in imagery.rasters]
    top, left = min(part.top for part in parts), min(part.left for part in parts)
    bottom, right = max(part.bottom for part in parts), max(part.right for part in parts)
    extent = GridWindow(grid.crs, grid.origin, top, left, bottom, right)
    if extent.pixel_count > MAX_PIXELS:
        raise InputError(f"{imagery.source} spans over {MAX_PIXELS:,} pixels. Split it by region.")
    return extent, [scene for part in parts for scene in part.split(MAX_SCENE_SIDE)]


def _compare_scene(
    before: Imagery, after: Imagery, model: _ChangeModel | None, window: GridWindow
) -> _SceneResult | None:
    # Only a model needs `before` as true reflectance; `after` is always normalised to it.
    pair = read_pair(window, before if model else _drop_scaling(before), after)
    if pair is None:
        return None
    method = "unsupervised"
    changed = pair.changed
    confidence = None
    if model:
        predicted, confidence = model.predict(pair)
        if confidence >= model.confidence_threshold:
            method = "model"
            changed = predicted
    box = window.box
    west, south, east, north = box
    scene = SceneChange(
        cell=format_cell_name(get_cell_key((west + east) / 2, (south + north) / 2)),
        box=box,
        pixels=int(pair.valid.sum()),
        changed=int(changed.sum()),
        method=method,
        confidence=confidence,
        normalised_confidence=None,
    )
    codes = np.where(pair.valid, np.uint8(_METHOD_CODES[method]), np.uint8(0))
    return _SceneResult(window, np.stack([changed, codes]), pair.valid, scene)


def require_date_order(before: Sequence[str] | None, after: Sequence[str] | None) -> None:
    """Raise InputError if the (first day, last day) range `before` starts after `after` ends."""
    if before and after and before[0] > after[1]:
        raise InputError(
            f"BEFORE starts on {before[0]}, but the later imagery ends on {after[1]}. Check that "
            "the two are not swapped."
        )


def read_pair(window: GridWindow, before: Imagery, after: Imagery) -> ImagePair | None:
    if not before.select_intersecting(window.box).rasters:
        return None
    images = read_onto_grid(window, before), read_onto_grid(window, _drop_scaling(after))
    return ImagePair.from_images(*images)


def create_overlap_error(before: Imagery, after: Imagery) -> InputError:
    return InputError(
        f"No overlap: {before.source} and {after.source} share hardly any valid pixels. Check "
        "that both cover the same area, and that each has the correct CRS."
    )


def _drop_scaling(imagery: Imagery) -> Imagery:
    """Drop a single raster's reflectance scaling, which normalisation makes unnecessary."""
    if len(imagery.rasters) > 1:
        return imagery
    return replace(imagery, rasters=(replace(imagery.rasters[0], reflectance=None),))


def _log_summary(summary: ChangeSummary, progress: Progress) -> None:
    progress.say(f"{summary['finding']['headline']}.")
    progress.say(summary["finding"]["meaning"])
    threshold = summary["confidence_cut"]
    if threshold is None:
        return
    scenes = summary["scenes"]
    for scene in scenes[:_LOGGED_SCENES]:
        progress.say(
            "Around {cell}: confidence {confidence:.2f}, normalised "
            "{normalised_confidence:.2f}; the {method} result is used.".format(**scene)
        )
    if fallbacks := [scene for scene in scenes if scene["method"] != "model"]:
        progress.warn(
            f"In {len(fallbacks)} of {len(scenes)} scenes the model's confidence is below "
            f"{threshold:.2f}, so they use the unsupervised result, with every type of change."
        )
