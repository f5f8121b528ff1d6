"""The versions of a quadrat's panels after concurrent edits in different copies of a study."""

from collections.abc import Iterable

import shapely

from ..events import model
from ..events.model import Event, EventKey, EventKind, find_current_event
from ..events.store import EventStore

PanelVersions = dict[EventKey, Event | None]
"""The effective event of each panel on one side of a conflict."""


class PanelHistory:
    """A spatial index of every version of every panel."""

    def __init__(self, events: Iterable[Event]) -> None:
        panels = [event for event in events if event.kind is EventKind.PANEL]
        self.events = model.group_by_key(panels)
        self._indexed = [event for event in panels if event.shape]
        outlines = shapely.from_wkb([event.shape for event in self._indexed])
        self.outlines = dict(zip((event.id for event in self._indexed), outlines, strict=True))
        self._tree = shapely.STRtree(outlines)

    def find_intersecting(self, area: shapely.Geometry) -> set[EventKey]:
        """Return the keys of the panels of which any version intersects `area`."""
        return {self._indexed[row].key for row in self._tree.query(area, "intersects")}


def find_label_sides(
    log: EventStore, history: PanelHistory, uid: str, boundary: shapely.Geometry
) -> dict[Event, PanelVersions]:
    """Map each side's last `labels` event to the panels without the other sides' exclusive steps.

    Return {} if there is no conflict: one side has all the changes, and no declaration is lost.
    """
    heads = log.get_competing_events((EventKind.LABELS, uid))
    chain = log.get_history((EventKind.LABELS, uid))
    panels = {key: history.events[key] for key in sorted(history.find_intersecting(boundary))}
    views = {}
    all_ids = model.find_ancestors(chain, heads) | {head.id for head in heads}
    for head in heads:
        other_ids = all_ids - model.find_ancestors(chain, [head]) - {head.id}
        steps = {event.step_id for event in chain if event.id in other_ids}
        views[head] = {
            key: find_current_event(events, {e.id for e in events if e.step_id in steps})
            for key, events in panels.items()
        }
    merged = {key: find_current_event(events) for key, events in panels.items()}
    complete = {h for h in heads if all(_is_same(views[h][key], merged[key]) for key in panels)}
    declared = {event.value.get("labels") for event in log.get_heads((EventKind.DECLARATION, uid))}
    declaring = {head for head in heads if head.value["digest"] in declared}
    loses_declaration = bool(declaring) and declaring.isdisjoint(complete)
    if not complete or loses_declaration:
        return views
    has_contested_panel = any(len(log.get_competing_events(key)) > 1 for key in panels)
    return views if has_contested_panel else {}


def _is_same(one: Event | None, other: Event | None) -> bool:
    return one is other or (one and one.compared_value) == (other and other.compared_value)
