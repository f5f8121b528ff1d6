"""The result of a cross-check, and its log messages and HTML report."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from ..core.progress import Progress
from ..storage.annotated_layer import AnnotatedLayer
from ..storage.html import write_page
from ..storage.overwrite_protection import stage_output_file
from ..storage.vector_layers import LayerLike
from .affected_capacity import AFFECTED_KWP_FIELD
from .findings import Finding, get_sentences

if TYPE_CHECKING:
    from geopandas import GeoDataFrame

_LISTED_ROOFS = 20


@dataclass(frozen=True)
class CrossCheckResult:
    """A layer with a cross-check's columns, and the finding that summarises them."""

    layer: AnnotatedLayer
    finding: Finding

    def to_geodataframe(self, source: LayerLike) -> GeoDataFrame:
        table = self.layer.to_geodataframe(source)
        table.attrs["finding"] = self.finding
        return table


def log_finding(finding: Finding, progress: Progress) -> None:
    for sentence in get_sentences(finding):
        progress.say(sentence)


@dataclass(frozen=True)
class FindingPage:
    title: str
    finding: Finding
    advice: str
    accuracy_text: str | None
    """The model's held-out accuracy in words; None for a model of version 0.1.0."""
    is_simulated: bool

    def write(self, path: Path, suspects: pd.DataFrame, inputs: Iterable[object]) -> None:
        """List `suspects` by building_id, roof_area_m2, p_roofclf, reason and kwp_at_stake."""
        roofs = select_largest_suspects(suspects)
        with stage_output_file(path, inputs) as staged_path:
            write_page(staged_path, "finding.html", page=self, roofs=roofs)


def select_largest_suspects(suspects: pd.DataFrame) -> list[dict[str, object]]:
    """Return the records of the `suspects` with the most affected kWp, for a report."""
    if suspects.empty:
        return []
    return suspects.nlargest(_LISTED_ROOFS, AFFECTED_KWP_FIELD).to_dict("records")
