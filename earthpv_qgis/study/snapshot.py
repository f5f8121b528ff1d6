"""An immutable snapshot of a study, and the content hashes of the inputs of its pipeline."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from threading import Lock

import numpy as np

from ..classifier.validation import has_enough_per_class, label_rated_roofs
from ..core.arrays import FloatArray
from ..core.memo import Memo
from ..estimation.outputs import CAPACITY_DIRECTORY
from ..events.model import normalize_person_name
from ..geometry.hashing import hash_geometry, hash_strings
from ..labels.declarations import StudyQuadrat, hash_labels
from ..storage.content_hash import hash_source
from ..storage.disk_space import translate_disk_full
from ..storage.feature_batch import FeatureBatch, FieldSelector
from ..storage.file_operations import use_temporary_directory
from ..storage.geopackage import copy_database
from ..storage.vector_layers import FileLayer
from ..survey.combined_sample import CombinedSample
from ..survey.training_labels import has_enough_arrays, select_mapped_blocks
from .repository import StudyDatabase
from .reviews import load_combined_sample
from .settings import CAPACITY_ROLES, INPUT_ROLES, StudySettings
from .study import DATABASE_FILE, Study

TRAINED_LABELS = "trained_labels"
"""The key in `StudySettings.done` of the `SampleHashes.labels` that the model was trained on."""
_mapping_memo, _mapping_lock = Memo(), Lock()


@dataclass(frozen=True)
class SampleHashes:
    """What the pipeline's status depends on in the combined sample."""

    labels: str | None = None
    ratings: str | None = None
    can_train: bool = False

    @classmethod
    def from_sample(cls, sample: CombinedSample) -> SampleHashes:
        """Hash `sample` independently of the row order and source file of its ratings."""
        respondents = sample.get_respondents()
        labels = label_rated_roofs(respondents)
        ratings = sample.ratings.drop(columns=["fid", "source"], errors="ignore")
        ratings = ratings.assign(reviewer=ratings.reviewer.map(normalize_person_name))
        rows = sorted(ratings.to_json(orient="records", lines=True).splitlines())
        if sample.previous:  # its ratings are the baseline
            rows.append(str(cls.from_sample(sample.previous).ratings))
        roof_labels = map("{}{}".format, respondents.building_id, labels)
        blocks = select_mapped_blocks(sample)
        block_labels = map("{}{}".format, blocks.building_id, blocks.panels)
        return cls(
            labels=hash_strings([*sorted(roof_labels), *sorted(block_labels)]),
            ratings=hash_strings([*rows, *sample.roofs.building_id, *sample.blocks.building_id]),
            can_train=has_enough_per_class(labels) or has_enough_arrays(blocks),
        )


@dataclass(frozen=True)
class _Mapping:
    """The fields of `StudySnapshot` that come from `study.gpkg`."""

    quadrats: list[StudyQuadrat]
    declared_quadrats: list[str]
    design_quadrats: list[str]
    pv_hash: str

    @classmethod
    def read(cls, database: StudyDatabase) -> _Mapping:
        with database.open(write=False) as transaction:
            quadrats = transaction.read_quadrats()
            pv_hash = transaction.panels.compute_hash()
        declared = sorted(_serialize_quadrat(each) for each in quadrats if each.declaration)
        design = sorted(map(_serialize_design, filter(_is_in_design, quadrats)))
        return cls(quadrats, declared, design, pv_hash)


@dataclass(frozen=True)
class StudySnapshot:
    """Everything that a run reads from a study, read once."""

    settings: StudySettings
    database: StudyDatabase
    quadrats: list[StudyQuadrat]
    sample: CombinedSample | None
    sample_hashes: SampleHashes
    declared_quadrats: list[str]
    """The sorted JSON of what training uses of each quadrat that has a declaration."""
    design_quadrats: list[str]
    """The same for what the estimate uses of each declared or random quadrat."""
    pv_hash: str
    file_hashes: Mapping[str, str | None]
    """The content hash of each input by its role; None if it is unset or missing."""

    @classmethod
    def read(
        cls, study: Study, database: StudyDatabase, mapping: _Mapping | None = None
    ) -> StudySnapshot:
        """Read `study` with `database`, its own or a copy, whose `mapping` may be known already."""
        settings = study.read_settings()
        mapping = mapping or _Mapping.read(database)
        sample = load_combined_sample(study)
        return cls(
            settings,
            database,
            sample=sample,
            sample_hashes=SampleHashes.from_sample(sample) if sample else SampleHashes(),
            file_hashes={role: _hash_input(settings, role) for role in INPUT_ROLES},
            **vars(mapping),
        )

    def replace_input(self, role: str, path: Path) -> StudySnapshot:
        """Return a snapshot in which the input `role` is the download `path`."""
        settings = replace(self.settings, inputs={**self.settings.inputs, role: path.name})
        hashes = {**self.file_hashes, role: _hash_input(settings, role)}
        return replace(self, settings=settings, file_hashes=hashes)

    def request_retraining(self) -> StudySnapshot:
        """Return a snapshot in which a model is out of date if the reviews' labels have changed."""
        done = {**self.settings.done, TRAINED_LABELS: [self.sample_hashes.labels]}
        return replace(self, settings=replace(self.settings, done=done))

    def has_changed_files(self) -> bool:
        """Return whether an input file now differs from its entry in `file_hashes`."""
        return any(_hash_input(self.settings, r) != self.file_hashes[r] for r in INPUT_ROLES)

    def get_layer(self, table: str) -> SnapshotLayer:
        original = self.settings.directory / DATABASE_FILE
        return SnapshotLayer(original, FileLayer(self.database.path, table))

    def hash_training_inputs(self, labels_hash: str | None) -> str:
        """Return the content hash of a training on the review labels that hash to `labels_hash`."""
        settings, files = self.settings, self.file_hashes
        inputs = [files["buildings"], files["imagery"], self.declared_quadrats, labels_hash]
        inputs += [settings.reflectance, settings.label, *filter(None, [settings.bands])]
        return hash_strings(["", json.dumps(inputs)])

    def hash_step_inputs(self, step: str, upstream_hash: str = "") -> str:
        """Return the content hash of the inputs of another `step`. It is a stored format."""
        settings, files, sample = self.settings, self.file_hashes, self.sample_hashes
        inputs: list[object]
        if step in ("buildings", "imagery"):
            download = settings.fetch.get(step)
            quadrats = self.quadrats if download else []
            extent = files["area"], sorted(hash_geometry(q.boundary) for q in quadrats)
            scope = extent if step == "buildings" else (extent, files["buildings"])
            inputs = [download, download and scope]
        elif step == "scores":
            inputs = [files["area"]]
        else:
            inputs = [self.pv_hash, files["candidates"], [files[role] for role in CAPACITY_ROLES]]
            inputs += [settings.get_region_titles(), settings.capacity, sample.ratings]
            inputs += [CAPACITY_DIRECTORY.version]  # an earlier format had an earlier method
            inputs += self.design_quadrats
        return hash_strings([upstream_hash, json.dumps(inputs, sort_keys=True)])


@dataclass(frozen=True)
class SnapshotLayer:
    """A layer that is read from `copy`, and that messages and provenance call `source`."""

    source: Path
    copy: FileLayer
    is_spatial = True

    def iter_batches(
        self, select_field: FieldSelector | None = None, near: FloatArray | None = None
    ) -> Iterator[FeatureBatch]:
        return self.copy.iter_batches(select_field, near)


@contextmanager
def open_snapshot(study: Study) -> Iterator[StudySnapshot]:
    """Yield a snapshot on a temporary copy of `study.gpkg`, which later edits do not affect."""
    study.database.synchronize()
    with use_temporary_directory() as directory:
        path = directory / DATABASE_FILE
        with translate_disk_full(path.parent):
            copy_database(study.database.path, path)
        database = StudyDatabase(path)
        with _mapping_lock:
            content = np.fromfile(path, np.uint8)
            mapping = _mapping_memo.get_value("mapping", partial(_Mapping.read, database), content)
        yield StudySnapshot.read(study, database, mapping)


def _serialize_quadrat(quadrat: StudyQuadrat) -> str:
    status = quadrat.name, quadrat.state, quadrat.is_used_for_training, quadrat.probability
    return json.dumps([*status, hash_geometry(quadrat.boundary), hash_labels(quadrat.labels)])


def _is_in_design(quadrat: StudyQuadrat) -> bool:
    return quadrat.declaration is not None or quadrat.probability is not None


def _serialize_design(quadrat: StudyQuadrat) -> str:
    """Return what the estimate uses of `quadrat`, beyond what training does."""
    imagery_date = quadrat.declaration and quadrat.imagery_date
    return json.dumps(
        [quadrat.name, hash_geometry(quadrat.boundary), quadrat.probability, imagery_date]
    )


def _hash_input(settings: StudySettings, role: str) -> str | None:
    source = settings.get_input(role)
    return hash_source(source) if source else None
