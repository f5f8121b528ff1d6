"""The steps of a study's pipeline: their dependencies, content hashes and status."""

from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

from ..geometry.hashing import hash_strings
from ..labels.quadrats import MIN_QUADRATS
from ..storage.atomic_write import recover_directory
from .quadrat_total import can_measure_by_quadrats
from .settings import StudySettings
from .snapshot import TRAINED_LABELS, StudySnapshot
from .study import Study


class StepStatus(str, Enum):
    DONE = "done"
    OUT_OF_DATE = "out of date"
    TO_DO = "to do"
    BLOCKED = "blocked"
    SKIPPED = "skipped"
    """The step cannot run yet, and the review or the quadrats give an estimate without it."""


@dataclass(frozen=True)
class PipelineStep:
    name: str
    """The name of the step, and of its output directory in the study."""
    status: StepStatus
    input_hash: str
    """The content hash of all its dependencies."""
    missing_inputs: tuple[str, ...] = ()
    has_newer_labels: bool = False
    """Whether the training is done, but the reviews' labels have changed since."""

    @property
    def is_due(self) -> bool:
        return self.status in (StepStatus.TO_DO, StepStatus.OUT_OF_DATE)


def plan_steps(study: Study) -> list[PipelineStep]:
    """Return the steps of `study` in its current state."""
    return plan_snapshot(StudySnapshot.read(study, study.database))


def plan_snapshot(snapshot: StudySnapshot) -> list[PipelineStep]:
    """Return the five steps: buildings, imagery, training, scores and capacity."""
    buildings = _plan_input(snapshot, "buildings", [])
    imagery = _plan_input(snapshot, "imagery", [buildings])
    training = _plan_training(snapshot, [buildings, imagery])
    scores = _plan_result(snapshot, "scores", [buildings, imagery, training])
    steps = [buildings, imagery, training, scores]
    sample = snapshot.sample
    # Blocks and quadrats measure the panels on land, so an area can stand in for the footprints.
    has_frame = not buildings.missing_inputs or (
        snapshot.file_hashes["area"] and not (sample and len(sample.roofs))
    )
    if has_frame and (sample or (scores.missing_inputs and can_measure_by_quadrats(snapshot))):
        steps = [replace(s, status=StepStatus.SKIPPED) if s.missing_inputs else s for s in steps]
    return [*steps, _plan_result(snapshot, "capacity", steps)]


def hash_result(settings: StudySettings, step: str) -> str | None:
    """Return the content hash of the JSON document that `step` writes last."""
    directory = settings.directory / step
    if step == "imagery":
        directory = Path(settings.get_input("imagery") or settings.directory / "composites")
    recover_directory(directory)
    path = directory / ("summary.json" if step in ("training", "capacity") else "manifest.json")
    return hash_strings([path.read_text("utf-8", "replace")]) if path.exists() else None


def _plan_input(snapshot: StudySnapshot, role: str, upstream: list[PipelineStep]) -> PipelineStep:
    """Plan the buildings or the imagery, which are either downloaded or linked."""
    step = PipelineStep(role, StepStatus.DONE, snapshot.hash_step_inputs(role))
    if snapshot.settings.fetch.get(role):
        has_extent = snapshot.file_hashes["area"] or snapshot.quadrats
        return _update_status(snapshot.settings, step, upstream, [] if has_extent else ["area"])
    return step if snapshot.file_hashes[role] else _block_step(step, upstream, [role])


def _plan_training(snapshot: StudySnapshot, upstream: list[PipelineStep]) -> PipelineStep:
    """Plan the training. A model stays done while only the labels of the reviews change."""
    settings, labels_hash = snapshot.settings, snapshot.sample_hashes.labels
    step = PipelineStep("training", StepStatus.DONE, snapshot.hash_training_inputs(labels_hash))
    can_train = sum(quadrat.is_used_for_training for quadrat in snapshot.quadrats) >= MIN_QUADRATS
    if settings.cannot_train != step.input_hash:
        can_train |= snapshot.sample_hashes.can_train
    [trained_hash] = settings.done.get(TRAINED_LABELS, [None])
    if can_train and snapshot.sample and trained_hash != labels_hash:
        input_hash = snapshot.hash_training_inputs(trained_hash)
        kept = replace(step, input_hash=input_hash, has_newer_labels=True)
        if _update_status(settings, kept, upstream, []).status is StepStatus.DONE:
            return kept
    return _update_status(settings, step, upstream, [] if can_train else ["quadrats"])


def _plan_result(snapshot: StudySnapshot, name: str, upstream: list[PipelineStep]) -> PipelineStep:
    """Plan the scores or the capacity. Each inherits the hash of the preceding step."""
    input_hash = snapshot.hash_step_inputs(name, upstream[-1].input_hash)
    active = [step for step in upstream if step.status is not StepStatus.SKIPPED]
    if len(active) < len(upstream):
        input_hash = hash_strings([input_hash, "footprints only"])
    step = PipelineStep(name, StepStatus.DONE, input_hash)
    return _update_status(snapshot.settings, step, active, [])


def _update_status(
    settings: StudySettings, step: PipelineStep, upstream: list[PipelineStep], missing: list[str]
) -> PipelineStep:
    """Return `step` as done if neither its inputs nor its result changed since it last ran."""
    result_hash = hash_result(settings, step.name)
    is_unchanged = settings.done.get(step.name) == [step.input_hash, result_hash]
    if is_unchanged and all(other.status is StepStatus.DONE for other in upstream):
        return step
    if missing or any(other.missing_inputs for other in upstream):
        return _block_step(step, upstream, missing)
    return replace(step, status=StepStatus.OUT_OF_DATE if result_hash else StepStatus.TO_DO)


def _block_step(
    step: PipelineStep, upstream: list[PipelineStep], missing: list[str]
) -> PipelineStep:
    inherited = [name for other in upstream for name in other.missing_inputs]
    names = tuple(dict.fromkeys(inherited + missing))
    return replace(step, status=StepStatus.BLOCKED, missing_inputs=names)
