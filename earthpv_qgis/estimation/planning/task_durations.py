"""The team's mean time to rate a roof or a sampled block, and to map a block of a quadrat.

A task's duration is the time since the same person's previous entry. The ratings of a gallery page
are stored together, and share that time equally. Long gaps are breaks, and larger groups are
imports, so both are excluded. The mean is used because hours add.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import pandas as pd

from ...core.enums import BLOCK_SIZE_M, UnitType
from ...events.model import Event, EventKind, normalize_person_name
from ...labels.quadrat_blocks import BLOCK_M

DEFAULT_NO_S = 10
DEFAULT_YES_S = 60
"""The duration of a yes includes its tracing."""
DEFAULT_BLOCK_S = 600
"""For a block of a quadrat. A fully mapped sample block takes as long for the same area."""
DEFAULT_CHECK_S_PER_KM2 = 720
"""45 s for 250 m. All defaults are guesses, for one unit at a time as in JOSM. In the
dock, the first pages of the gallery replace DEFAULT_NO_S by a measurement."""
_RATING_RANGE_S = 0.3, 600
_SAMPLE_BLOCK_RANGE_S = 0.3, 3600
_BLOCK_RANGE_S = 5, 1800
"""The shortest time that is work, and the longest gap that is no break."""
_MIN_SAMPLE_SIZE = 10
_MAX_PAGE_SIZE = 40


@dataclass(frozen=True)
class Duration:
    seconds: float
    sample_size: int = 0
    """The number of timed tasks behind `seconds`. With 0 it is a default."""

    @classmethod
    def from_sample(cls, seconds: pd.Series, default: float) -> Duration:
        if len(seconds) < _MIN_SAMPLE_SIZE:
            return cls(default)
        return cls(float(seconds.mean()), len(seconds))


@dataclass(frozen=True)
class TaskDurations:
    block: Duration = Duration(DEFAULT_BLOCK_S)
    no: Duration = Duration(DEFAULT_NO_S)
    """Any rating without a trace."""
    yes: Duration = Duration(DEFAULT_YES_S)
    sample_block: Duration = Duration(DEFAULT_BLOCK_S * (BLOCK_SIZE_M / BLOCK_M) ** 2)
    """The first look at a block of a block sample, with all its traces."""
    check_block: Duration = Duration(DEFAULT_CHECK_S_PER_KM2 * BLOCK_SIZE_M**2 / 1e6)
    """The first look at an off-footprint block."""

    def compute_hours(self, no_count: float, yes_count: float) -> float:
        return (no_count * self.no.seconds + yes_count * self.yes.seconds) / 3600


def measure_rating_durations(
    ratings: pd.DataFrame, block_ids: Collection[str] = ()
) -> tuple[Duration, Duration]:
    """Return a roof's durations without and with a trace. Imported `ratings` are not timed."""
    timed = _add_time_gaps(ratings[ratings.source == ""], "reviewer")
    pages = timed.gap_s.groupby((~(timed.gap_s < _RATING_RANGE_S[0])).cumsum().to_numpy())
    page_s, page_size = pages.transform("max"), pages.transform("size")
    is_timed = page_s.between(*_RATING_RANGE_S) & (page_size <= _MAX_PAGE_SIZE)
    timed = timed.assign(gap_s=page_s / page_size)[is_timed]
    if len(block_ids):
        timed = timed[~timed.building_id.isin(block_ids)]
    untraced = Duration.from_sample(timed.gap_s[timed.pv_m2.isna()], DEFAULT_NO_S)
    return untraced, Duration.from_sample(timed.gap_s[timed.pv_m2.notna()], DEFAULT_YES_S)


def measure_sample_block_durations(
    ratings: pd.DataFrame, blocks: pd.DataFrame
) -> tuple[Duration, Duration]:
    """Return the durations of a first look at a fully mapped and at an off-footprint block."""
    timed = _add_time_gaps(ratings[ratings.source == ""], "reviewer")
    timed = timed[timed.gap_s.between(*_SAMPLE_BLOCK_RANGE_S) & (timed.look == 1)]

    def measure(unit_type: UnitType, default_s_per_m2: float) -> Duration:
        own = blocks[blocks.unit_type == unit_type.value]
        area_m2 = own.roof_area_m2.mean() if len(own) else BLOCK_SIZE_M**2
        seconds = timed.gap_s[timed.building_id.isin(own.building_id)]
        return Duration.from_sample(seconds, float(default_s_per_m2 * area_m2))

    mapped = measure(UnitType.BLOCK, DEFAULT_BLOCK_S / BLOCK_M**2)
    return mapped, measure(UnitType.OFF_FOOTPRINT, DEFAULT_CHECK_S_PER_KM2 / 1e6)


def measure_block_duration(events: Sequence[Event]) -> Duration:
    """Time `events` from one completed block to the next. Label edits show that work went on."""
    rows = [
        (e.author, e.timestamp, e.subject.partition("/")[0], e.kind is EventKind.SWEPT)
        for e in events
        if e.value_json is not None
    ]
    if not rows:
        return Duration(DEFAULT_BLOCK_S)
    entries = pd.DataFrame(rows, columns=["author", "at", "quadrat", "is_completion"])
    entries = _add_time_gaps(entries.astype({"is_completion": bool}), "author")
    shortest, longest = _BLOCK_RANGE_S
    entries["is_break"] = ~(entries.gap_s <= longest)
    block_index = entries.is_completion.cumsum().shift(fill_value=0)
    blocks = entries.groupby(block_index).agg(
        seconds=("gap_s", "sum"),
        has_break=("is_break", "any"),
        is_complete=("is_completion", "any"),
        quadrat=("quadrat", "last"),
    )
    blocks = blocks[blocks.is_complete & ~blocks.has_break]
    # Someone who maps in JOSM marks all blocks afterwards, which gives no durations.
    is_live = blocks.seconds.groupby(blocks.quadrat).transform("median") >= shortest
    return Duration.from_sample(blocks.seconds[is_live], DEFAULT_BLOCK_S)


def _add_time_gaps(entries: pd.DataFrame, person_column: str) -> pd.DataFrame:
    """Sort `entries` by person and time, and add `gap_s` since that person's previous entry."""
    times = pd.to_datetime(entries["at"], errors="coerce", utc=True, format="ISO8601")
    people = [normalize_person_name(name) for name in entries[person_column].tolist()]
    ordered = entries.assign(time=times, person=people).sort_values(["person", "time"])
    ordered = ordered.reset_index(drop=True)
    return ordered.assign(gap_s=ordered.groupby("person").time.diff().dt.total_seconds())
