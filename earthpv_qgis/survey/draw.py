"""Drawing a new review, or a further wave of one, by any sampling design."""

from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd
import shapely

from ..classifier.footprint_cells import open_roofs
from ..classifier.score_store import ScoreStore
from ..classifier.training_store import TrainingStore
from ..core.enums import BLOCK_COUNT, BLOCK_SIZE_M, Design, Label, UnitType
from ..core.errors import InputError
from ..core.progress import SILENT, Progress
from ..labels.pv_reader import read_installations
from ..labels.roof_attribution import PvCover
from ..storage.documents import Document, build_provenance
from ..storage.footprint_reader import get_part_bounds
from ..storage.overwrite_protection import check_review_results
from ..storage.vector_layers import Layer, as_layer
from .aerial_wave import PanelAreaPredictor
from .auxiliary_state import AuxiliaryState, capture_auxiliary_state
from .batch_allocation import name_batches
from .block_frame import FIRST_BLOCK_RANK
from .block_sampling import BlockPopulation, BlockWave
from .cell_sampling import draw_random_cells
from .create import copy_review, write_block_wave, write_review, write_wave
from .frame_coverage import NEGLIGIBLE_UNDERCOVERAGE
from .mapped_pv import read_mapped_pv
from .options import BLOCK_SIZE_RANGE_M, DrawReviewOptions
from .repository import Review
from .sampling_frame import open_sampling_frame
from .settings import ReviewDocument
from .wave_sampling import Wave

_NO_MODEL_SETTINGS = {
    "threshold": None,
    "model_fingerprint": None,
    "imagery_dates": None,
    "simulated": False,
}


def check_draw(options: DrawReviewOptions) -> tuple[Review | None, Design, Path]:
    """Validate `options`, and return the review to extend, the design and the output directory."""
    existing = Review.open(options.extend) if options.extend else None
    if not (target := options.output or options.extend):
        raise InputError("OUTPUT and EXTEND are both empty. Give the directory of the review.")
    design = _select_design(options, existing)
    _check_sample_sizes(options, design, existing)
    _check_aerial_options(options, design)
    check_review_results(Path(target))
    return existing, design, Path(target)


def draw_sample(
    options: DrawReviewOptions, progress: Progress, predictor: PanelAreaPredictor | None = None
) -> ReviewDocument:
    """Draw the units that `options` describe, write the review, and return its settings.

    `predictor` is the aerial model on `options.orthophoto`.
    """
    existing, design, directory = check_draw(options)
    start = 0.05 if predictor else 0.5
    pv = None if options.pv is None else as_layer(options.pv)
    sources = options.scores, options.training, options.buildings, options.area
    with open_roofs(*sources, progress.subrange(0, start)) as (scores, training):
        settings = _describe_draw(options, design, directory, scores, training)
        sampling = progress.subrange(start, 0.7)
        if not design.gives_total:
            sampling_frame = open_sampling_frame(scores, training, pv)
            roofs = draw_random_cells(sampling_frame, options.cells, options.seed, sampling)
            return write_review(directory, settings, roofs, progress)
        wave, state = None, None
        if design is Design.CAPACITY and options.roofs:
            previous = existing.roofs if existing else None
            arguments = scores, training, previous, options.roofs, options.seed
            if predictor:
                wave = Wave.draw_in_two_phases(*arguments, predictor, sampling)
            else:
                wave = Wave.draw(*arguments, sampling)
            settings |= _describe_roof_wave(wave, scores, training)
        sampling = progress.subrange(0.7, 0.9)
        if not existing:
            state = capture_auxiliary_state(
                scores, training, pv, wave.roofs if wave else None, sampling.without_fraction()
            )
        block_wave, block_settings = None, {}
        if count := _choose_block_count(options, design, existing, scores):
            population = _build_population(options, design, existing, scores, training, pv, state)
            previous = existing.blocks if existing else None
            block_wave = BlockWave.draw(population, previous, count, options.seed, sampling)
            block_settings = _describe_block_wave(block_wave, settings, scores)
    if existing:
        return _extend_review(
            existing, directory, settings, wave, block_wave, block_settings, progress
        )
    if block_wave:
        settings["block_waves"] = [block_settings]
    if wave is None:
        return write_review(directory, settings, pd.DataFrame(), progress, None, state, block_wave)
    roofs = wave.roofs.assign(tile=name_batches(len(wave.roofs)))
    if margin := settings["expected_margin"]:
        progress.say(
            f"If the scores are about right, {len(roofs):,} measured roofs fix the panel area to "
            f"within ±{margin:.0%} (90%). Four times as many halve that."
        )
    return write_review(directory, settings, roofs, progress, wave, state, block_wave)


def _select_design(options: DrawReviewOptions, existing: Review | None) -> Design:
    """Return the design of the draw. A wave has the design of the review that it extends."""
    design = Design(options.design)
    if existing and not (design.gives_total and existing.design.gives_total):
        raise InputError(
            f"Only a capacity sample or a block sample has waves. Leave EXTEND ({options.extend}) "
            "empty."
        )
    if existing and design is Design.BLOCKS and existing.design is Design.CAPACITY:
        raise InputError(
            f"EXTEND ({options.extend}) is a capacity sample. To add only its blocks, keep DESIGN "
            "capacity and set ROOFS to 0. For a block sample, leave EXTEND empty."
        )
    design = existing.design if existing else design
    has_scores = bool(options.scores or options.training)
    if not design.gives_total and (options.buildings is not None or not has_scores):
        raise InputError(f"DESIGN {design.value} samples flagged roofs. Give SCORES and TRAINING.")
    if design is Design.CAPACITY and not has_scores and options.buildings is None:
        raise InputError(
            "Give either SCORES with their TRAINING, or BUILDINGS to work from footprints alone. "
            "With only an AREA, choose DESIGN blocks."
        )
    return design


def _check_sample_sizes(
    options: DrawReviewOptions, design: Design, existing: Review | None
) -> None:
    if design is not Design.BLOCKS and options.roofs < (0 if existing else 1):
        raise InputError(f"ROOFS is {options.roofs}. Draw at least one roof.")
    max_roofs = FIRST_BLOCK_RANK - 1 - (len(existing.roofs) if existing else 0)
    if design is Design.CAPACITY and existing and options.roofs > max_roofs:
        raise InputError(f"ROOFS is {options.roofs}. This review takes at most {max_roofs:,} more.")
    needs_blocks = design is Design.BLOCKS or not options.roofs
    if options.block_count is not None and options.block_count < needs_blocks:
        raise InputError(f"BLOCK_COUNT is {options.block_count}. Draw at least one block.")
    low, high = BLOCK_SIZE_RANGE_M
    if options.block_size_m is not None and not low <= options.block_size_m <= high:
        raise InputError(f"BLOCK_SIZE_M is {options.block_size_m}. Give {low} to {high} metres.")


def _check_aerial_options(options: DrawReviewOptions, design: Design) -> None:
    if options.aerial_model and not options.orthophoto:
        raise InputError("AERIAL_MODEL needs the imagery to look at. Give it as ORTHOPHOTO.")
    if options.orthophoto and not (design is Design.CAPACITY and options.roofs):
        raise InputError(
            "The aerial model draws only the roofs of a capacity sample. Leave ORTHOPHOTO empty."
        )


def _describe_draw(
    options: DrawReviewOptions,
    design: Design,
    directory: Path,
    scores: ScoreStore,
    training: TrainingStore | None,
) -> Document:
    inputs = scores.manifest["inputs"]
    model = {"label": Label(options.label), **_NO_MODEL_SETTINGS}
    if training:
        inputs = {"scores": scores.directory, "training": training.directory}
        model = {**training.model_metadata, "imagery_dates": scores.manifest.get("imagery_dates")}
    inputs = inputs | {"pv": None if options.pv is None else as_layer(options.pv).source}
    if options.candidates is not None:
        inputs["candidates"] = as_layer(options.candidates).source
    return {"design": design, **model, "seed": options.seed, **build_provenance(directory, inputs)}


def _describe_roof_wave(wave: Wave, scores: ScoreStore, training: TrainingStore | None) -> Document:
    totals = wave.totals
    document: Document = {
        "frame_roofs": sum(record.buildings for record in scores.cells.values()),
        "frame_size": totals.frame_size,
        "sum_of_scores": totals.score_totals[1].sum() if training else None,
        "expected_margin": totals.predict_relative_margin(len(wave.roofs)),
    }
    if wave.aerial_roofs is not None:
        document |= {"aerial_roofs": len(wave.aerial_roofs), "expected_margin": None}
    return document


def _describe_block_wave(wave: BlockWave, settings: Document, scores: ScoreStore) -> Document:
    return {key: settings[key] for key in ("seed", "created", "software", "inputs", "settings")} | {
        "blocks": len(wave.blocks),
        "block_size_m": wave.frame.block_size_m,
        "frame_blocks": wave.frame.block_count,
        "frame_roofs": sum(record.buildings for record in scores.cells.values()),
        "area_given": scores.has_explicit_area,
    }


def _choose_block_count(
    options: DrawReviewOptions, design: Design, existing: Review | None, scores: ScoreStore
) -> int:
    """Return BLOCK_COUNT or its default, which is 0 if the check of `existing` covers the area."""
    if options.block_count is not None:
        return options.block_count
    if design is Design.CAPACITY and existing and (frames := existing.read_block_frames()):
        area = scores.read_area()
        uncovered = area.difference(shapely.union_all([frame.area for frame in frames.values()]))
        if uncovered.area <= NEGLIGIBLE_UNDERCOVERAGE * area.area:
            return 0
    return BLOCK_COUNT


def _build_population(
    options: DrawReviewOptions,
    design: Design,
    existing: Review | None,
    scores: ScoreStore,
    training: TrainingStore | None,
    pv: Layer | None,
    state: AuxiliaryState | None,
) -> BlockPopulation:
    area = scores.read_area()
    known = (
        state.installations if state else read_mapped_pv(scores, training, pv, SILENT)
    ).geometry
    if options.candidates is not None:
        layer = as_layer(options.candidates)
        candidates = read_installations(layer, get_part_bounds(area), SILENT, allow_parks=True)
        known = np.concatenate([known, candidates.geometry])
    waves = existing.settings.block_waves if existing else ()
    return BlockPopulation(
        unit_type=UnitType.BLOCK if design is Design.BLOCKS else UnitType.OFF_FOOTPRINT,
        block_size_m=options.block_size_m or (waves[-1]["block_size_m"] if waves else BLOCK_SIZE_M),
        area=area,
        scores=scores,
        cover=training.cover if training else PvCover(),
        known_pv=known,
    )


def _extend_review(
    review: Review,
    directory: Path,
    settings: Document,
    wave: Wave | None,
    block_wave: BlockWave | None,
    block_settings: Document,
    progress: Progress,
) -> ReviewDocument:
    """Add the drawn waves to `review`, or to a copy of it if `directory` is another one."""
    if wave is None and block_wave is None:
        raise InputError(
            f"The blocks of EXTEND ({review.directory}) cover this area already. To add more, give "
            "BLOCK_COUNT."
        )
    if block_wave and block_wave.blocks.empty:
        if wave is None:
            raise InputError(
                "Every block of this area is in the review EXTEND already. Rate those."
            )
        block_wave = None
    if directory.resolve() != review.directory.resolve():
        source = review.directory
        review = copy_review(review, directory)
        progress.say(f"{source} is copied with its verdicts. Continue in the copy.")
    if wave:
        review = write_wave(review, settings, wave, progress)
    if block_wave:
        review = write_block_wave(review, block_settings, block_wave, progress)
    return cast(ReviewDocument, review.settings.document)
