"""Model files: this package's, and the `model_full.json` of the earthpv research scripts."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from ..core.dates import parse_date
from ..core.errors import FormatError
from ..imagery.bands import BANDS
from ..storage.documents import Document, DocumentFormat, read_json
from .distribution_shift import TrainingImagery
from .features import FEATURE_OFFSET, FEATURES
from .logistic_regression import LogisticFit, Model

MODEL_FORMAT = DocumentFormat("earthpv-model", 1, "Choose the model.json that training wrote.")


def write_model(path: Path, model: Model, imagery: TrainingImagery | None = None) -> None:
    imagery_record = imagery and {
        "seasons": imagery.seasons,
        "probes": [wkb.hex() for wkb in imagery.wkb.to_pylist()],
        "probe_means": imagery.means.round(5),
        "typical_means": imagery.typical_means.round(5),
    }
    document = {
        **vars(model.fit),
        "feature_offset": model.feature_offset,
        "deployment_threshold": model.threshold,
        "sppi_threshold": model.sppi_threshold,
        "recipe": model.recipe,
        "fingerprint": model.fingerprint,
        "imagery": imagery_record,
    }
    MODEL_FORMAT.write(path, document)


def read_training_imagery(path: Path) -> TrainingImagery | None:
    """Return a model's imagery record; None for release 0.1.0 and for the research scripts."""
    if not (record := read_json(path, MODEL_FORMAT.remedy).get("imagery")):
        return None
    try:
        reference_wkb = pa.array(list(map(bytes.fromhex, record["probes"])), pa.binary())
        return TrainingImagery(
            tuple((parse_date(first), parse_date(last)) for first, last in record["seasons"]),
            reference_wkb,
            np.array(record["probe_means"], float).reshape(len(reference_wkb), len(BANDS)),
            np.array(record["typical_means"], float).reshape(-1, len(BANDS)),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise FormatError(
            f"{path} has a damaged record of its imagery. {MODEL_FORMAT.remedy}"
        ) from error


def read_model(path: Path | str) -> Model:
    path = Path(path)
    document = read_json(path, MODEL_FORMAT.remedy)
    is_research_format = "w" in document and "format" not in document
    if not is_research_format:
        MODEL_FORMAT.validate(document, path)
    try:
        fit = _parse_fit(document, path)
        if "deployment_threshold" not in document:
            remedy = f"{path.name} takes its deployment_threshold from there; keep them together."
            summary = read_json(path.with_name("summary.json"), remedy)
            document["deployment_threshold"] = summary["deployment_threshold"]
        sppi = document.get("sppi_threshold")
        recipe = document.get("recipe")
        model = Model(
            fit,
            float(document["deployment_threshold"]),
            None if sppi is None else float(sppi),
            float(document.get("feature_offset", FEATURE_OFFSET)),
            None if recipe is None else str(recipe),
        )
        if not (0 <= model.threshold <= 1 and 0 <= model.feature_offset <= 1):
            raise ValueError("its threshold or feature offset is not between 0 and 1")
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise FormatError(
            f"{path} is not a usable model: {cause}. {MODEL_FORMAT.remedy}"
        ) from error
    return model


def _parse_fit(document: Document, path: Path) -> LogisticFit:
    features = tuple(map(str, document["features"]))
    if unknown := [name for name in features if name not in (*FEATURES, "sppi")]:
        raise FormatError(
            f"{path} needs {', '.join(unknown)}, which cannot be computed from footprints and "
            "Sentinel-2 alone. Train the model again without it."
        )
    w, mu, sd = (np.array(document[key], float, ndmin=1) for key in ("w", "mu", "sd"))
    # One weight is the intercept.
    shapes = {mu.shape, sd.shape, w[1:].shape}
    if not features or shapes != {(len(features),)}:
        raise ValueError("its weights do not match its features")
    if not (np.isfinite(np.concatenate([w, mu, sd])).all() and (sd >= 0).all()):
        raise ValueError("some of its numbers are missing or impossible")
    return LogisticFit(features, w, mu, np.where(sd == 0, 1, sd))
