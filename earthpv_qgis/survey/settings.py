"""The typed content of `review.json`."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import TypedDict

from ..core.enums import Design, Label
from ..storage.documents import Document, Provenance

_FIELD_BY_KEY = {
    "draw": "draw_id",
    "roofs": "roof_count",
    "blocks": "block_count",
    "survey": "survey_id",
    "import": "import_id",
    "previous": "previous_path",
    "replaces": "replaced_draw_ids",
    "last_date": "previous_visit_date",
    "share": "package_owner",
}


class BlockWaveDocument(Provenance):
    seed: int
    blocks: int
    block_size_m: float
    frame_blocks: int
    """The number of blocks in the area."""
    frame_roofs: int
    area_given: bool
    """False if the area was the extent of the footprints."""


class _SampleDocument(TypedDict, total=False):
    """The keys that only a capacity or block sample has."""

    frame_roofs: int
    frame_size: float
    sum_of_scores: float | None
    expected_margin: float | None
    """The relative half-width of the panel area's 90% interval, for calibrated scores."""
    aerial_roofs: int
    """The number of roofs for which the aerial model of this wave predicted a panel area."""
    later_waves: list["ReviewDocument"]
    blocks: int
    block_waves: list["BlockWaveDocument"]


class ReviewDocument(_SampleDocument, Provenance):
    """The content of review.json as `draw_review` returns it."""

    draw: str
    design: str
    label: str
    roofs: int
    seed: int
    threshold: float | None
    model_fingerprint: str | None
    imagery_dates: list[str] | None
    simulated: bool


@dataclass(frozen=True)
class ReviewSettings:
    """The settings of a review at one point in time. `_FIELD_BY_KEY` lists the renamed keys."""

    document: Document
    """All stored keys, unknown ones included, from which a copy of the review is written."""
    draw_id: str = ""
    design: Design = Design.CAPACITY
    label: Label = Label.PARCEL
    created: str = ""
    roof_count: int = 0
    block_count: int = 0
    seed: int = 0
    threshold: float | None = None
    sum_of_scores: float | None = None
    simulated: bool = False
    later_waves: Sequence[ReviewDocument] = ()
    block_waves: Sequence[BlockWaveDocument] = ()
    survey_id: str = ""
    """The survey of the study that it was drawn in. See `survey.visits`."""
    visit: int = 1
    replaced_draw_ids: Sequence[str] = ()
    """The draws of the previous visits, if this review is a revisit."""
    previous_visit_date: str | None = None
    """The effective date of the previous visit when the revisit was created."""
    previous_path: str = ""
    """The review that it revisits, relative to its own directory. A study needs none."""
    import_id: str = ""
    """The import that created this copy of the review."""
    package_owner: str | bool = False
    """The reviewer whose work package this is; True if their name is unknown."""

    @classmethod
    def from_document(cls, document: Document) -> "ReviewSettings":
        values = {_FIELD_BY_KEY.get(key, key): value for key, value in document.items()}
        values |= {"design": Design(document["design"]), "label": Label(document["label"])}
        names = [field.name for field in fields(cls)[1:] if field.name in values]
        return cls(document, **{name: values[name] for name in names})
