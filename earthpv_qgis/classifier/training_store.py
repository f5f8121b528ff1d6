"""The output directory of a training, as the estimate and the review read it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError

from ..core.enums import Label
from ..core.errors import FormatError, InputError
from ..events.migrations import upgrade_training_summary
from ..geometry import wkb as wkbs
from ..labels.installations import Installations
from ..labels.quadrats import Quadrat, parse_quadrats
from ..labels.roof_attribution import PvCover
from ..osm.pv_filter import select_pv
from ..storage.documents import Document
from ..storage.overwrite_protection import SUMMARY_FILE, ResultFormat
from ..storage.vector_layers import FileLayer, read_features
from .applicability import DensityRange
from .logistic_regression import Model
from .model_file import read_model
from .score_store import ScoreStore

MODEL_FILE = "model.json"
BUILDINGS_FILE = "buildings.gpkg"
QUADRATS_FILE = "quadrats.gpkg"
REVIEWED_FILE = "reviewed.gpkg"
_REPORT_FILES = "folds.csv", "ablation.csv", "report.html"
TRAINING_FORMAT = ResultFormat(
    "earthpv-training",
    2,
    "Choose a directory that Train the classifier wrote.",
    (MODEL_FILE, BUILDINGS_FILE, QUADRATS_FILE, REVIEWED_FILE, *_REPORT_FILES),
    upgrade=upgrade_training_summary,
)
CALIBRATION_COLUMNS = ["quadrat", "roof_area_m2", "p_roofclf", "sppi", "pv_area_true_m2", "has_pv"]


@dataclass(frozen=True)
class TrainingStore:
    directory: Path
    summary: Document
    model: Model

    @classmethod
    def open(cls, directory: Path | str) -> TrainingStore:
        directory = Path(directory)
        summary = TRAINING_FORMAT.read(directory / SUMMARY_FILE)
        model = read_model(directory / MODEL_FILE)
        if summary.get("model_fingerprint") != model.fingerprint:
            raise FormatError(
                f"{directory / MODEL_FILE} is not the model that this directory was trained "
                "with. Train again."
            )
        return cls(directory, summary, model)

    @property
    def label(self) -> Label:
        return Label(self.summary["settings"]["label"])

    @property
    def cover(self) -> PvCover:
        return PvCover(tuple(self.summary["pv_roof_cover"].values()))

    @property
    def model_metadata(self) -> Document:
        """The metadata of the model that a review records in its settings."""
        return {
            "label": self.label,
            "threshold": self.model.threshold,
            "model_fingerprint": self.summary["model_fingerprint"],
            "imagery_dates": self.summary["imagery_dates"],
            "simulated": self.summary["simulated"],
        }

    @cached_property
    def folds(self) -> pd.DataFrame:
        """One row per calibration quadrat."""
        rows = self.summary["folds"]
        columns = None if rows else ["quadrat", "density_per_km2", "probability"]
        return pd.DataFrame(rows, columns=columns).set_index("quadrat").astype(float)

    @property
    def can_calibrate(self) -> bool:
        """Whether quadrats give an estimate. A model from a review alone only guides sampling."""
        return bool(self.summary["folds"])

    def require_quadrats(self) -> TrainingStore:
        if not self.can_calibrate:
            raise InputError(
                f"The model in {self.directory} was trained without calibration quadrats, and this "
                "needs them. Declare three, and train again."
            )
        return self

    @property
    def density_range(self) -> DensityRange:
        return DensityRange.from_densities(self.folds.density_per_km2)

    def read_roofs(
        self, columns: list[str] = CALIBRATION_COLUMNS, geometry: bool = False
    ) -> pd.DataFrame:
        """Return the labelled roofs with out-of-fold scores, and optionally their `geometry`."""
        try:
            _, table = pyogrio.read_arrow(
                self.directory / BUILDINGS_FILE, columns=columns, read_geometry=geometry
            )
            roofs = table.select(columns).to_pandas()
        except (DataSourceError, DataLayerError, KeyError) as error:
            raise FormatError(
                f"{self.directory / BUILDINGS_FILE} cannot be read. Train again."
            ) from error
        if len(roofs) != self.summary["buildings"]["total"]:
            raise FormatError(
                f"{self.directory / BUILDINGS_FILE} has lost or gained rows. Train again."
            )
        return roofs.assign(geometry=wkbs.to_shapely(table.columns[-1])) if geometry else roofs

    def read_rated_roofs(self, columns: list[str]) -> pd.DataFrame:
        """Return the rated roofs that were trained on in addition to those of the quadrats."""
        if not self.summary.get("reviewed_roofs"):
            return pd.DataFrame()
        return FileLayer(self.directory / REVIEWED_FILE).read_fields()[columns]

    @cached_property
    def boundaries(self) -> pd.Series:
        """The boundaries of all Rule-1 quadrats, held out or not, by name."""
        shapes, fields = read_features(FileLayer(self.directory / QUADRATS_FILE, "quadrats"), bool)
        return pd.Series(shapes, fields.get("name"), object)

    def read_quadrats(self) -> list[Quadrat]:
        """Return all Rule-1 quadrats. `folds` has the probabilities if the layer lacks them."""
        shapes, fields = read_features(FileLayer(self.directory / QUADRATS_FILE, "quadrats"), bool)
        if not len(shapes):
            return []
        if "probability" not in fields:
            fields["probability"] = fields["name"].map(self.folds.probability)
        return parse_quadrats(shapes, fields.assign(rule1_complete=True))

    @cached_property
    def mapped_extent(self) -> shapely.Geometry:
        """All Rule-1 quadrats, held out or not, as one geometry."""
        extent = shapely.union_all(self.boundaries.to_numpy())
        shapely.prepare(extent)
        return extent

    def get_training_extent(self) -> shapely.Geometry:
        return shapely.union_all(self.boundaries[self.folds.index].to_numpy())

    def read_installations(self) -> Installations:
        """Return the PV that was mapped in and beside the quadrats."""
        layer = FileLayer(self.directory / QUADRATS_FILE, "pv")
        return Installations.from_selection(select_pv(*read_features(layer, bool), accepted=True))


def open_scores_and_training(
    scores: Path | str, training: Path | str
) -> tuple[ScoreStore, TrainingStore]:
    """Open `scores` and `training`; raise InputError if their models differ."""
    training_store = TrainingStore.open(training)
    score_store = ScoreStore.open(scores)
    fingerprint = score_store.manifest.get("model_fingerprint")
    if fingerprint != training_store.model.fingerprint:
        raise InputError(
            f"The scores in {score_store.directory} come from another model ({fingerprint}) than "
            f"the one trained in {training_store.directory} ({training_store.model.fingerprint}). "
            "Score the region again with that training's model.json."
        )
    return score_store, training_store
