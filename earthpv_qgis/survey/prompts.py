"""The prompts of the Review tab, whose texts `gui.review.rating_messages` defines."""

from enum import Enum, auto


class Prompt(Enum):
    """What the reviewer is told. Some prompts show `AnnotationState.prompt_value`."""

    NONE = auto()
    TRACE_PANELS = auto()
    TRACE_REQUIRED = auto()
    TRACED_AREA = auto()
    ESTIMATED_AREA = auto()
    MARK_POINTS = auto()
    STATE_COVER = auto()
    OUTLINE_FIRST = auto()
    MAPPED_AREA = auto()
    PARTLY_MAPPED = auto()
    FINISH_OUTLINE = auto()
    CONFLICTING_TRACES = auto()
    REJECTED_OUTLINE = auto()
    STORED_VERDICT = auto()
    VERDICT_FIRST = auto()
    TRACE_BASELINE = auto()
    BASELINE_AREA = auto()
    IMAGERY_REQUIRED = auto()
    REPEAT_KEY = auto()
    PARTIAL_IMAGERY = auto()
