"""The outlines that a reviewer draws in the Review tab, and their stored form."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import shapely

from ..core.enums import Mounting
from .area_estimates import Cover, PointGrid
from .rating import Rating, decode_mountings, decode_outlines, encode_outlines

Transform = Callable[[shapely.Geometry], shapely.Geometry]


class Presence(str, Enum):
    """Which of the current and the baseline imagery show an array."""

    BOTH = "both"
    NEW = "new"
    BASELINE_ONLY = "baseline_only"
    """Since removed, or the old part of an extended array."""


@dataclass(frozen=True)
class Trace:
    outline: shapely.Geometry
    mounting: Mounting | None = None
    estimate: Cover | PointGrid | None = None
    """If set, `outline` is a rough outline: only a part of it is panels."""
    presence: Presence = Presence.BOTH

    def transform(self, function: Transform) -> Trace:
        """Return this trace with its outline translated by `function`, and its points with it."""
        outline, grid = function(self.outline), self.estimate
        if isinstance(grid, PointGrid):
            east, north = (outline.bounds[axis] - self.outline.bounds[axis] for axis in (0, 1))
            grid = replace(grid, lon=grid.lon + east, lat=grid.lat + north)
        return replace(self, outline=outline, estimate=grid)

    def to_value(self) -> dict[str, Any]:
        """Return the JSON object of this trace, without the fields that have their default."""
        value = {
            "outline": shapely.to_wkt(self.outline, -1),
            "mounting": self.mounting,
            "cover": isinstance(self.estimate, Cover) and self.estimate.fraction,
            "points": isinstance(self.estimate, PointGrid) and vars(self.estimate),
            "presence": self.presence is not Presence.BOTH and self.presence,
        }
        return {name: item for name, item in value.items() if item}

    @classmethod
    def from_value(cls, value: Mapping[str, Any]) -> Trace:
        estimate: Cover | PointGrid | None = Cover(value["cover"]) if "cover" in value else None
        if grid := value.get("points"):
            estimate = PointGrid(**grid | {"hits": tuple(map(tuple, grid["hits"]))})
        return cls(
            shapely.from_wkt(value["outline"]),
            Mounting(value["mounting"]) if "mounting" in value else None,
            estimate,
            Presence(value.get("presence", Presence.BOTH)),
        )


Traces = tuple[Trace, ...]


def to_traces(shapes: Iterable[Trace | shapely.Geometry]) -> Traces:
    return tuple(shape if isinstance(shape, Trace) else Trace(shape) for shape in shapes)


def select_current(traces: Traces) -> Traces:
    return tuple(trace for trace in traces if trace.presence is not Presence.BASELINE_ONLY)


def select_baseline(traces: Traces) -> Traces:
    return tuple(trace for trace in traces if trace.presence is not Presence.NEW)


def has_baseline_marks(traces: Traces) -> bool:
    return any(trace.presence is not Presence.BOTH for trace in traces)


def encode_traces(traces: Traces) -> tuple[str, str]:
    """Return the values of `Rating.panels` and `Rating.estimates`, of which one is empty."""
    if not any(trace.estimate for trace in traces):
        return encode_outlines([trace.outline for trace in traces]), ""
    values = [Trace(trace.outline, estimate=trace.estimate).to_value() for trace in traces]
    return "", json.dumps(values)


def decode_traces(panels: str, estimates: str) -> Traces:
    """Return the traces of a rating at one date, from the two fields that may hold them."""
    if estimates:
        return tuple(map(Trace.from_value, json.loads(estimates)))
    return to_traces(decode_outlines(panels))


def read_traces(rating: Rating) -> Traces:
    """Return the traces of `rating` at both dates, with their mountings and presence."""
    current = decode_traces(rating.panels, rating.estimates)
    baseline = decode_traces(rating.panels_before, rating.estimates_before)
    if not baseline and rating.pv_m2_before != 0:
        baseline = current
    # One date may be stored as WKT and the other as JSON, which has more digits.
    current_keys, baseline_keys = (
        [(shapely.to_wkt(trace.outline, 8), trace.estimate) for trace in traces]
        for traces in (current, baseline)
    )
    mountings = decode_mountings(rating.mountings, len(current))
    return tuple(
        replace(
            trace,
            mounting=mounting,
            presence=Presence.BOTH if key in baseline_keys else Presence.NEW,
        )
        for trace, mounting, key in zip(current, mountings, current_keys, strict=True)
    ) + tuple(
        replace(trace, presence=Presence.BASELINE_ONLY)
        for trace, key in zip(baseline, baseline_keys, strict=True)
        if key not in current_keys
    )
