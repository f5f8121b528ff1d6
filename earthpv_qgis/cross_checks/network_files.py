"""Storage of a trained network as one safetensors file, with its settings in the header."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..core.arrays import Array
from ..core.errors import FormatError
from ..core.limits import MAX_NETWORK_BYTES
from ..storage.documents import Document, DocumentFormat, require_file, to_jsonable

NETWORK_FILE = "model.safetensors"
CHANGE_MODEL = DocumentFormat(
    "earthpv-change-model", 1, "Choose an output of Train a change detector."
)
LAND_COVER_MODEL = DocumentFormat(
    "earthpv-land-cover-model", 1, "Choose an output of Train land cover."
)
AERIAL_MODEL = DocumentFormat(
    "earthpv-aerial-model", 1, "Choose an output of Train on aerial imagery."
)
AERIAL_AREA_MODEL = DocumentFormat(
    "earthpv-aerial-area-model",
    1,
    "Choose a review's directory aerial-model-…, or leave AERIAL_MODEL empty to train one. A model "
    "of Train on aerial imagery cannot draw a wave, because it predicts no panel area.",
)


@dataclass(frozen=True)
class StoredNetwork:
    settings: Document
    weights: dict[str, Array]


def write_network(
    directory: Path,
    file_format: DocumentFormat,
    settings: Mapping[str, object],
    weights: dict[str, Array],
) -> None:
    from safetensors.numpy import save

    header = {"earthpv": json.dumps(to_jsonable(file_format.add_header(settings)))}
    (directory / NETWORK_FILE).write_bytes(save(weights, header))


@contextmanager
def open_network(source: Path | str, file_format: DocumentFormat) -> Iterator[StoredNetwork]:
    """Open the model at or beside `source`; loading errors in the block become FormatError."""
    from safetensors import SafetensorError, safe_open

    path = Path(source)
    if path.suffix != ".safetensors":
        path = (path.parent if path.is_file() else path) / NETWORK_FILE
    require_file(path, MAX_NETWORK_BYTES, file_format.remedy)
    try:
        with safe_open(path, "numpy") as file:
            header = (file.metadata() or {}).get("earthpv", "{}")
            settings = file_format.validate(json.loads(header), path)
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if not all(np.isfinite(values).all() for values in weights.values()):
            raise ValueError("some of its weights are not finite numbers")
        yield StoredNetwork(settings, weights)
    except (
        SafetensorError,
        RuntimeError,
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        cause = str(error).partition("\n")[0][:200]
        raise FormatError(
            f"{path} is not a usable model ({cause}). {file_format.remedy}"
        ) from error
