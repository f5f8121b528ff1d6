"""Runs the out-of-date steps of a study on one snapshot: for an estimate, a draw or a revisit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..classifier.options import ScoreRegionOptions, TrainOptions
from ..classifier.training_store import TRAINING_FORMAT
from ..classifier.validation import TooFewRoofsError
from ..core.arrays import Box
from ..core.enums import Design, Label, Reflectance
from ..core.errors import InputError
from ..core.progress import SILENT, Progress
from ..estimation.options import CapacityOptions
from ..estimation.outputs import CAPACITY_DIRECTORY, read_capacity
from ..estimation.run import estimate_capacity
from ..estimation.summary_schema import CapacitySummary
from ..labels.quadrats import MIN_QUADRATS
from ..storage.documents import read_json
from ..storage.file_operations import use_temporary_directory
from ..survey.combined_sample import CombinedSample
from ..survey.draw import draw_sample
from ..survey.marks import describe_pending_marks
from ..survey.options import DrawReviewOptions
from ..survey.repository import Review, get_original_draw_id
from ..survey.revisit import check_revisit, write_revisit
from ..survey.settings import ReviewDocument
from ..survey.training_labels import select_mapped_blocks
from ..survey.visits import select_latest_visit
from .change_detection import FileStates, read_file_states
from .conflicted_copies import require_merged_copies
from .frame_memo import open_frame_memo
from .inputs import build_study_composites, compute_extent, fetch_study_buildings
from .pipeline_status import StepStatus, hash_result, plan_snapshot, plan_steps
from .reviews import list_capacity_reviews, list_open_reviews
from .settings import StudySettings
from .snapshot import TRAINED_LABELS, StudySnapshot, open_snapshot
from .study import MAPPING_KINDS, Study
from .years import save_year, update_earlier_years

if TYPE_CHECKING:  # a study opens without rasterio
    from ..imagery.mosaic import Imagery

_RELATIVE_DURATIONS = {"buildings": 10, "imagery": 60, "training": 3, "scores": 2, "capacity": 1}
_INPUT_DESCRIPTIONS = {
    "buildings": "building footprints",
    "imagery": "Sentinel-2 imagery",
    "area": "an area",
    "quadrats": f"{MIN_QUADRATS} declared quadrats",
}


class Pipeline:
    """One run on `snapshot`, which only the run's own downloads and results advance."""

    def __init__(self, study: Study, snapshot: StudySnapshot) -> None:
        self._study = study
        self.has_changed_files = False
        self.file_states: FileStates = []
        """The state of the databases after the last step, before the run logs its estimate."""
        self._set_snapshot(snapshot)

    def run_all(self, progress: Progress) -> CapacitySummary:
        """Run every step that is due, and return the capacity summary."""
        require_merged_copies([self._study.folder])
        for name, result_format in ("training", TRAINING_FORMAT), ("capacity", CAPACITY_DIRECTORY):
            if self.steps[name].is_due:
                result_format.require_replaceable(self._study.folder / name)
        self._report_pending_marks(progress)
        self.run_steps(list(self.steps), progress)
        self.file_states = read_file_states(self._study)
        if missing := self.steps["capacity"].missing_inputs:
            inputs = " and ".join(_INPUT_DESCRIPTIONS[name] for name in missing)
            hint = ", or draw a review and rate its roofs"
            if self.steps["buildings"].missing_inputs:
                has_area = self.snapshot.file_hashes["area"]
                hint = ", or draw a block sample and rate it" if has_area else ""
            raise InputError(f"The study still needs {inputs}. Add that in the EarthPV dock{hint}.")
        if self.steps["training"].has_newer_labels:
            progress.say(
                "The model has not learned from the newest verdicts; the estimate includes them. "
                "The next wave retrains it, and so does Retrain (retrain=True, or --retrain)."
            )
        summary = read_capacity(self._study.folder / "capacity")
        if sample := self.snapshot.sample:
            save_year(self._study, sample, summary)
            update_earlier_years(self._study, sample, self._estimate_earlier_visit, progress)
        return summary

    def _report_pending_marks(self, progress: Progress) -> None:
        """Report marks that await a pull, unless the estimate will. Raise if it has only those."""
        count = sum(review.count_pending_marks() for review in list_capacity_reviews(self._study))
        sample = self.snapshot.sample
        if count and not (sample or self.snapshot.declared_quadrats):
            raise InputError(describe_pending_marks(count))
        if count and not (sample and sample.pending_mark_count and self.steps["capacity"].is_due):
            progress.warn(describe_pending_marks(count))

    def _estimate_earlier_visit(self, sample: CombinedSample) -> CapacitySummary:
        """Return the total of `sample` as seen, and leave the study's results as they are."""
        settings = self.snapshot.settings
        overrides = {"per_building": False, "target_date": None, "annual_growth_range": None}
        settings = replace(settings, capacity={**(settings.capacity or {}), **overrides})
        snapshot = replace(self.snapshot, settings=settings, sample=sample)
        with use_temporary_directory() as directory:
            return _estimate_total(snapshot, self.get_roof_arguments(), directory, SILENT)

    def run_steps(self, names: Sequence[str], progress: Progress) -> None:
        """Run those of the steps `names` that are due, and record their content hashes."""
        durations = {name: _RELATIVE_DURATIONS[name] for name in names if self.steps[name].is_due}
        start = 0.0
        for name in names:
            if not (step := self.steps[name]).is_due:
                continue
            end = start + durations.get(name, 0) / sum(durations.values())
            try:
                snapshot = self._run_step(name, progress.subrange(start, end))
            except TooFewRoofsError as error:
                progress.warn(f"{error} Until then the footprints alone give the estimate.")
                self._study.update_settings(cannot_train=step.input_hash)
                snapshot = self.snapshot
                settings = replace(snapshot.settings, cannot_train=step.input_hash)
            else:
                hashes = {name: [step.input_hash, hash_result(snapshot.settings, name)]}
                # A study of an earlier release has a model, but no TRAINED_LABELS.
                training = self.steps["training"]
                is_current = training.status is StepStatus.DONE and not training.has_newer_labels
                if name == "training" or is_current:
                    hashes[TRAINED_LABELS] = [snapshot.sample_hashes.labels]
                # Input files are not copied. If one has changed, `input_hash` may not be the hash
                # of what the step read, so the result must stay out of date.
                self.has_changed_files |= snapshot.has_changed_files()
                self._study.merge_setting("done", {name: []} if self.has_changed_files else hashes)
                settings = replace(snapshot.settings, done={**snapshot.settings.done, **hashes})
            self._set_snapshot(replace(snapshot, settings=settings))
            start = end

    def get_roof_arguments(self) -> dict[str, Any]:
        """Return the job arguments for the scores if they are up to date, or the footprints."""
        if self.steps["scores"].status is StepStatus.DONE:
            return {name: self._study.folder / name for name in ("scores", "training")}
        return {role: self.snapshot.settings.get_input(role) for role in ("buildings", "area")}

    def _set_snapshot(self, snapshot: StudySnapshot) -> None:
        self.snapshot = snapshot
        self.steps = {step.name: step for step in plan_snapshot(snapshot)}

    def _run_step(self, name: str, progress: Progress) -> StudySnapshot:
        """Run the step `name`, and return the snapshot with what it downloaded."""
        snapshot = self.snapshot
        settings, quadrats = snapshot.settings, snapshot.quadrats
        if name == "buildings" and (source := settings.fetch.get("buildings")):
            extent = compute_extent(settings, quadrats)
            directory = fetch_study_buildings(self._study, extent, source, progress)
            return snapshot.replace_input(name, directory)
        if name == "imagery" and (season := settings.fetch.get("imagery")):
            directory, _ = build_study_composites(settings, quadrats, season, progress)
            self._study.link_input(name, directory)
            return snapshot.replace_input(name, directory)
        if name == "training":
            _train_model(snapshot, progress)
        elif name == "scores":
            _score_roofs(settings, progress)
        else:
            _estimate_total(
                snapshot, self.get_roof_arguments(), settings.directory / name, progress
            )
        return snapshot


def update_results(study: Study, progress: Progress, retrain: bool = False) -> CapacitySummary:
    """Run the steps of `study` that are due, and return its capacity summary.

    With `retrain`, the training is also due if the reviews' labels have changed since it ran.
    """
    file_states = read_file_states(study)
    with open_snapshot(study) as snapshot:
        pipeline = Pipeline(study, snapshot.request_retraining() if retrain else snapshot)
        summary = pipeline.run_all(progress)
    may_be_edited = pipeline.has_changed_files or pipeline.file_states != file_states
    if may_be_edited and any(step.is_due for step in plan_steps(study)):
        progress.warn("The study changed during the run, so the result is out of date. Run again.")
    return summary


def draw_study_review(
    study: Study,
    design: Design,
    count: int,
    seed: int,
    progress: Progress,
    block_count: int | None = None,
    block_size_m: float | None = None,
    draw_wave: Callable[[DrawReviewOptions, Progress], ReviewDocument] = draw_sample,
) -> tuple[Path, ReviewDocument]:
    """Draw with a model of all verdicts so far if it needs no download, or else from footprints.

    A capacity or block sample is added as a wave to the study's latest review of that `design`.
    `count` is the number of its roofs, blocks or cells; 0 adds only a capacity sample's blocks.
    `draw_wave` does the draw itself, for instance with the aerial model.
    """
    with open_snapshot(study) as snapshot:
        pipeline = Pipeline(study, snapshot.request_retraining())
        start = 0.8 if draw_wave is draw_sample else 0.1
        preparation = progress.subrange(0, start)
        pipeline.run_steps(["buildings"], preparation.subrange(0, 0.4))
        if pipeline.steps["imagery"].status is StepStatus.DONE:
            pipeline.run_steps(["training", "scores"], preparation.subrange(0.4, 1))
        settings = pipeline.snapshot.settings
        has_area = design is Design.BLOCKS and settings.get_input("area")
        if not (settings.get_input("buildings") or has_area):
            raise InputError("The study has no buildings yet. Choose them under Results > Run.")
        reviews = [review for review in list_open_reviews(study) if review.design is design]
        extend = reviews[-1].directory if reviews else None
        directory = extend or study.find_unused_directory("review")
        options = DrawReviewOptions(
            **pipeline.get_roof_arguments(),
            output=directory,
            pv=snapshot.get_layer("pv"),
            design=design,
            roofs=count,
            cells=count,
            block_count=count if design is Design.BLOCKS else block_count,
            block_size_m=block_size_m,
            candidates=settings.get_input("candidates"),
            seed=seed,
            extend=extend,
            label=snapshot.settings.label or Label.PARCEL,
        )
        return directory, draw_wave(options, progress.subrange(start, 1))


def start_revisit(study: Study, progress: Progress) -> Path:
    """Update the results of `study`, add a revisit of each review, and return its directory."""
    with open_snapshot(study) as snapshot:
        if (sample := snapshot.sample) is None:
            raise InputError("There is nothing to revisit yet. Draw a review, and rate its roofs.")
        latest = select_latest_visit(list_capacity_reviews(study))
        pending = [review for review in latest if review.visit > sample.visit]
        revisited = set(map(_get_first_draw, pending))
        due = [review for review in sample.reviews if _get_first_draw(review) not in revisited]
        if not due:
            directory = pending[-1].directory
            progress.say(f"{directory.name} revisits these roofs already. Rate them there.")
            return directory
        check_revisit(sample, progress)
        Pipeline(study, snapshot).run_all(progress.subrange(0, 0.8))
    for review in due:
        directory = write_revisit(review, sample, study.find_unused_directory("review"), progress)
    study.update_settings(baseline_source=None)
    return directory


def _get_first_draw(review: Review) -> str:
    return get_original_draw_id(review.settings.draw_id)


def read_stored_capacity(study: Study) -> CapacitySummary | None:
    path = study.folder / "capacity" / "summary.json"
    return read_capacity(path.parent) if CAPACITY_DIRECTORY.read_existing(path) else None


def get_composite_dates(study: Study) -> list[str] | None:
    """Return the season that is scheduled for download, or else the season of the training."""
    if season := study.read_settings().fetch.get("imagery"):
        return [season["first_day"], season["last_day"]]
    path = study.folder / "training" / "summary.json"
    return read_json(path, "Train again.").get("imagery_dates") if path.exists() else None


def open_imagery(settings: StudySettings, near: Box | None = None) -> Imagery:
    from ..imagery.mosaic import Imagery

    source = str(settings.get_input("imagery"))
    reflectance = settings.reflectance or Reflectance.AUTO
    return Imagery.open(source, reflectance, near=near, bands=settings.bands)


def _train_model(snapshot: StudySnapshot, progress: Progress) -> None:
    from ..classifier.training import train_classifier
    from ..classifier.training_table import RatedRoofs

    settings, sample = snapshot.settings, snapshot.sample
    options = TrainOptions(
        quadrats=snapshot.get_layer("quadrats"),
        pv=snapshot.get_layer("pv"),
        buildings=settings.get_input("buildings"),
        imagery=open_imagery(settings),
        output=settings.directory / "training",
        label=settings.label or Label.PARCEL,
    )
    rated = None
    if sample:
        blocks = select_mapped_blocks(sample)
        rated = RatedRoofs(sample.get_respondents(), blocks, sample.reviews[0].directory)
    train_classifier(options, rated, progress)


def _score_roofs(settings: StudySettings, progress: Progress) -> None:
    from ..classifier.region_scoring import score_buildings

    options = ScoreRegionOptions(
        buildings=str(settings.get_input("buildings")),
        imagery=open_imagery(settings),
        model=settings.directory / "training" / "model.json",
        output=settings.directory / "scores",
        area=settings.get_input("area"),
    )
    score_buildings(options, progress)


def _estimate_total(
    snapshot: StudySnapshot, roofs: dict[str, Any], output: Path, progress: Progress
) -> CapacitySummary:
    options = replace(build_capacity_options(snapshot, roofs), output=output)
    mapping_events = snapshot.database.read_events(MAPPING_KINDS)
    with open_frame_memo(snapshot, "scores" in roofs) as memo:
        return estimate_capacity(options, snapshot.sample, mapping_events, progress, memo)


def build_capacity_options(snapshot: StudySnapshot, roofs: dict[str, Any]) -> CapacityOptions:
    """Return the options of the study's estimate on `roofs`, without an output."""
    settings = snapshot.settings
    titles = settings.get_region_titles()
    return CapacityOptions(
        **roofs,
        pv=snapshot.get_layer("pv"),
        quadrats=snapshot.get_layer("quadrats"),
        candidates=settings.get_input("candidates"),
        regions={title: str(settings.get_input(role)) for role, title in titles.items()},
        register=settings.get_input("register"),
        yield_raster=settings.get_input("yield"),
        known_kwp=settings.get_input("known_kwp"),
        **(settings.capacity or {}),
    )
