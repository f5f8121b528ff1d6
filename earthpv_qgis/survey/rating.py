"""The rating record, which every review client produces and the repository stores.

The `verdicts` table, its events and the ratings DataFrame all take their columns from `Rating`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any

import shapely

from ..core.arrays import GeometryArray
from ..core.enums import Label, Mounting, UnitType, Verdict
from ..core.errors import InputError
from ..core.numerals import to_ascii_numerals
from ..events.model import EventKey, EventKind, normalize_person_name

QUESTIONS = {
    Label.PARCEL: "Are there solar PV panels on this roof, or in its yard within 20 m?",
    Label.ROOF: "Are there solar PV panels on this roof?",
}
_BLOCK_QUESTIONS = {
    UnitType.BLOCK: "Are there solar PV panels anywhere in this block?",
    UnitType.OFF_FOOTPRINT: "Are there solar PV panels in this block, outside the shade?",
}
MEASURED_VERDICTS = Verdict.YES, Verdict.WRONG_FOOTPRINT
"""The verdicts whose traces and areas count."""
NONRESPONSE_VERDICTS = Verdict.UNCLEAR, Verdict.NO_IMAGERY
PANEL_LAYER = "panel_layer"
"""The value of `Rating.measured_from` for a unit that the reviewer marked as mapped."""
_VERDICT_ALIASES = {
    **dict.fromkeys(("y", "true", "1"), "yes"),
    **dict.fromkeys(("n", "false", "0"), "no"),
    **dict.fromkeys("✓✔☑✅", "yes"),
    # A spreadsheet writes its booleans to CSV in its own language.
    **dict.fromkeys(("wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar", "prawda"), "yes"),
    **dict.fromkeys(("falsch", "faux", "falso", "onwaar", "fałsz"), "no"),
    **dict.fromkeys(("?", "unsure"), "unclear"),
    **dict.fromkeys(("bright", "brightroof"), "bright_roof"),
    **dict.fromkeys(("noimagery", "no_image"), "no_imagery"),
    "wrongfootprint": "wrong_footprint",
}

AUDIT_INDEX = 100
"""The rating index of an audit, which is no part of the consensus."""
ERROR_FIELDS = "pv_sd_m2", "judged_m2"
MEASUREMENT_FIELDS = (
    "pv_m2",
    "panels",
    "mountings",
    "measured_from",
    "markers",
    "estimates",
    *ERROR_FIELDS,
)
BASELINE_FIELDS = "pv_m2_before", "panels_before", "estimates_before", "before_date"
ORIGIN_FIELDS = "measured_from", "markers", "marked_at", "osm_ids", "measured_at"
PAGE_FIELDS = "page", "page_mark_count", "page_miss_count"
ON_PAGE, PROVISIONAL = "on_page", "provisional"
"""The values of `Rating.page_stage`."""
_ESTIMATE_FIELDS = "estimates", "estimates_before", *ERROR_FIELDS
_FORMAT_4_FIELDS = (
    "mountings",
    *_ESTIMATE_FIELDS,
    "has_new_panels",
    *ORIGIN_FIELDS,
    *PAGE_FIELDS,
    "page_stage",
)
"""Stored only if set, because an event's id is a hash of its value."""

RatingKey = tuple[str, int]
"""The id of a roof or block, and a rating index."""
Outlines = list[shapely.Geometry]


@dataclass(frozen=True)
class Rating:
    """One reviewer's verdict and measurements for one unit. Field names are stored names."""

    building_id: str
    reviewer: str
    verdict: Verdict
    note: str = ""
    imagery: str = ""
    imagery_date: str = ""
    source: str = ""
    """The content hash of the file that the rating was imported from, if any."""
    look: int = 1
    """The rating index, from 1. A later rating with the same key and reviewer is a correction."""
    pv_m2: float | None = None
    pv_m2_before: float | None = None
    """The panel area at the baseline date: None if not stated, 0 if there were no panels."""
    panels: str = ""
    """The traced outlines as WKT: all of the unit's arrays, and nothing but panels."""
    panels_before: str = ""
    """The outlines at the baseline date as WKT, including those since removed."""
    before_date: str = ""
    """The date of the baseline imagery."""
    mountings: str = ""
    """The `Mounting` of each of `panels`, or of a typed area, comma-separated; empty if unknown."""
    measured_from: str = ""
    """It is PANEL_LAYER if the reviewer marked the unit as mapped."""
    markers: str = ""
    """The panel layer's points and bare plant outlines as WKT. `pv_m2` does not include them."""
    marked_at: str = ""
    """The time of a mark, as of which OpenStreetMap is measured. See `marks`."""
    has_new_panels: bool = False
    """Whether the author of a mark says that they added or corrected panels."""
    osm_ids: str = ""
    """The objects that a mark was measured from, such as "way/12", comma-separated."""
    measured_at: str = ""
    """The time of the OpenStreetMap data that a mark was measured from."""
    page: str = ""
    """The id of the gallery page that the roof belongs to. See `page_checks`."""
    page_mark_count: int = 0
    """The number of roofs that the reviewer marked on that page."""
    page_miss_count: int = 0
    """The number of its check roofs that they left unmarked, second looks excepted."""
    page_stage: str = ""
    """ON_PAGE if the page decided it, PROVISIONAL if the roof's own view is still due, or ""."""
    estimates: str = ""
    """If any outline is rough, all of them as JSON (see `traces`). `panels` is then empty."""
    estimates_before: str = ""
    """The same for `panels_before`."""
    pv_sd_m2: float | None = None
    """The standard deviation of `pv_m2` from points and covers, independent between ratings."""
    judged_m2: float | None = None
    """The part of `pv_m2` that comes from judged covers, and so has their shared error."""

    @property
    def key(self) -> RatingKey:
        return self.building_id, self.look

    @property
    def measurement(self) -> tuple[Verdict, float | None, float | None]:
        """The values that enter the estimate."""
        return self.verdict, self.pv_m2, self.pv_m2_before

    @property
    def subject(self) -> str:
        return make_event_key(*self.key, self.reviewer)[1]

    def copy_fields(self, other: Rating, names: Sequence[str]) -> Rating:
        """Return this rating with the fields `names` of `other`."""
        return replace(self, **{name: getattr(other, name) for name in names})

    @classmethod
    def from_value(cls, value: Mapping[str, Any]) -> Rating:
        """Build a rating from an event value or a table row. Missing fields get their defaults."""
        arguments: dict[str, Any] = {}
        for field in fields(cls):
            default = "" if field.default is MISSING else field.default
            stored = value.get(field.name)
            arguments[field.name] = stored if default is None else stored or default
        arguments["verdict"] = Verdict(value["verdict"])
        return cls(**arguments)

    def to_value(self) -> dict[str, Any]:
        value = vars(self) | {"verdict": self.verdict.value}
        return {name: item for name, item in value.items() if item or name not in _FORMAT_4_FIELDS}


TEXT_INPUTS: tuple[str, ...] = ("note",)
"""The fields that a reviewer types. Each is a spreadsheet column and an `earthpv:` tag."""
_SQL_TYPES = {
    "str": "TEXT",
    "Verdict": "TEXT",
    "int": "INTEGER",
    "bool": "INTEGER",
    "float | None": "REAL",
}
LEADING_COLUMNS = (
    "building_id",
    "reviewer",
    "verdict",
    "note",
    "imagery",
    "imagery_date",
    "source",
    "at",
)
RATING_COLUMNS = dict.fromkeys(LEADING_COLUMNS, "TEXT") | {
    field.name: _SQL_TYPES[str(field.type)] for field in fields(Rating)
}
"""The SQL type of each field of `Rating`, and of `at`, the time of its latest version.

A study's stored content hashes depend on the order of these columns.
"""


def make_event_key(building_id: str, rating_index: int, reviewer: str) -> EventKey:
    return EventKind.VERDICT, f"{building_id}/{rating_index}/{normalize_person_name(reviewer)}"


def get_question(unit_type: UnitType | str, label: Label) -> str:
    return _BLOCK_QUESTIONS.get(UnitType(unit_type), QUESTIONS[label])


def is_second_look(rating_index: int) -> bool:
    """Return whether `rating_index` is that of a re-rating, which needs only a verdict."""
    return 1 < rating_index < AUDIT_INDEX


def _to_word(text: str) -> str:
    """Return `text` in snake case, without the variation selector that follows an emoji."""
    return "_".join(to_ascii_numerals(text).lower().rstrip("\ufe0f").replace("-", " ").split())


def parse_mounting(text: str, location: str) -> Mounting | None:
    """Return the class that `text` spells, or None if it is unknown; errors cite `location`."""
    if (word := _to_word(text)) in ("", "?", "n/a", "unclear", "unknown"):
        return None
    try:
        return Mounting(word)
    except InputError as error:
        raise InputError(
            f"{location} has the mounting {text!r}. Change it to flush, rows or rows_with_gaps, "
            "or leave it empty."
        ) from error


def encode_mountings(mountings: Sequence[Mounting | None]) -> str:
    """Return the value of `Rating.mountings`, which is "" if no class is known."""
    return ",".join(item.value if item else "" for item in mountings) if any(mountings) else ""


def decode_mountings(text: str, count: int) -> list[Mounting | None]:
    """Return the classes in `text` of `count` outlines, with None for each unknown one."""
    words = (text.split(",") + [""] * count)[:count]
    return [Mounting(word) if word else None for word in words]


def parse_verdict(text: str, location: str) -> Verdict | None:
    """Return the verdict that `text` spells, or None if it is blank; errors cite `location`."""
    word = _to_word(text)
    try:
        return Verdict(_VERDICT_ALIASES.get(word, word)) if word else None
    except ValueError as error:
        raise InputError(
            f"{location} has the verdict {text!r}. Change it to yes, no, unclear, bright_roof, "
            "no_imagery, wrong_footprint or mapped."
        ) from error


def encode_outlines(outlines: Sequence[shapely.Geometry] | GeometryArray) -> str:
    """Return `outlines` as one WKT collection, or "" if there are none."""
    return shapely.to_wkt(shapely.geometrycollections(outlines), 8) if len(outlines) else ""


def decode_outlines(wkt: str) -> Outlines:
    return list(shapely.get_parts(shapely.from_wkt(wkt or None)))
