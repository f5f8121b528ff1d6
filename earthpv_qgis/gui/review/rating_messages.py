"""The questions, instructions, prompts and progress that the Review tab shows."""

from ...core.enums import UnitType
from ...provider.i18n import tr
from ...survey.annotation_state import AnnotationState
from ...survey.prompts import Prompt
from ...survey.rating import get_question
from ...survey.rating_queue import QueueType
from ...survey.session import ReviewSession
from ...survey.shown_imagery import ImageryProblem, ShownImagery
from ..map_imagery import describe_imagery_problem


def format_prompt(state: AnnotationState) -> str:
    if state.prompt is Prompt.IMAGERY_REQUIRED:
        return format_refusal(state.shown_imagery)
    session = state.session
    traced = tr("{1:,.1f} m² traced, of which {0:,.1f} m² belong to this roof.")
    if session and session.is_block:
        traced = tr("{1:,.1f} m² traced, of which {0:,.1f} m² count for this block.")
    if state.prompt is Prompt.TRACED_AREA and abs(state.traced_m2 - float(state.prompt_value)) < 1:
        traced = tr("{0:,.1f} m² traced.")
    mapped = tr("The study has no mapped panels here. If there are none, press M again.")
    if state.panels:
        mapped = tr("{0:,.1f} m² are mapped here. If that is all, press M again.")
    template = {
        Prompt.NONE: _describe_task(state, session) if session and session.pending_count else "",
        Prompt.TRACE_PANELS: tr(
            "Now trace the panels and press Y. If you cannot, just press Y again."
        ),
        Prompt.TRACE_REQUIRED: tr("Trace the panels, and then press Y. If you cannot, press U."),
        Prompt.TRACED_AREA: traced + " " + tr("Trace more, or press Space."),
        Prompt.ESTIMATED_AREA: tr("About {0:,.0f} m². Trace more, or press Space."),
        Prompt.MARK_POINTS: tr(
            "Click each red point that is on a panel, or drag over several. Then press Y, also if "
            "none is. About {0:,.0f} m² so far. Enter returns to tracing."
        ),
        Prompt.STATE_COVER: tr(
            "How much do panels cover? Press 1 to 9 for 10 to 90%, or 0 for 5%."
        ),
        Prompt.OUTLINE_FIRST: tr("First draw or click a rough outline around the panels."),
        Prompt.MAPPED_AREA: mapped,
        Prompt.PARTLY_MAPPED: tr(
            "Some panels here are mapped as a point or a whole site. Trace those, and press Y."
        ),
        Prompt.FINISH_OUTLINE: tr("Finish this outline, or drop it with Esc."),
        Prompt.CONFLICTING_TRACES: tr("Panels are traced. Press Y, or remove them with Z."),
        Prompt.REPEAT_KEY: tr("The imagery is there now. Your last key was not taken."),
        Prompt.PARTIAL_IMAGERY: tr(
            "A small part of this has no imagery. Press the key again to judge what you see. If "
            "tiles failed to load, F5 tries again."
        ),
        Prompt.REJECTED_OUTLINE: "{0}",
        Prompt.STORED_VERDICT: tr("You said {0}. Give another verdict, or go on."),
        Prompt.VERDICT_FIRST: tr("Today's verdict comes first. Press E to go back."),
        Prompt.TRACE_BASELINE: tr("Trace the panels that were there, and press Y."),
        Prompt.BASELINE_AREA: tr("{0:,.1f} m² were there. Press Y to store that."),
    }[state.prompt]
    return template.format(state.prompt_value, state.traced_m2)


def _describe_task(state: AnnotationState, session: ReviewSession) -> str:
    if state.shown_imagery.problem is ImageryProblem.MISSING_PIXELS:
        return _describe_remedy(state.shown_imagery)
    if not session.needs_traces:
        return tr("Only a verdict here, Y or N: no tracing.")
    if session.is_marked and not state.shows_baseline:
        return tr("You marked this roof. Trace its panels, or press N if it has none.")
    return ""


def format_imagery(shown: ShownImagery) -> str:
    if shown.problem is ImageryProblem.LOADING:
        return tr("Imagery: loading…")
    return tr("Imagery: {0}").format(tr("none usable") if shown.problem else shown.name)


def format_refusal(shown: ShownImagery) -> str:
    """Say why a key was not taken, and what to do."""
    return " ".join([tr("Not stored."), _describe_remedy(shown)])


def _describe_remedy(shown: ShownImagery) -> str:
    remedy = tr("Otherwise press I, for no imagery.")
    if shown.problem is ImageryProblem.LOADING:
        remedy = tr("Press the key again once you see the imagery.")
    return " ".join([describe_imagery_problem(shown), remedy])


def format_instructions(state: AnnotationState, session: ReviewSession) -> tuple[str, str]:
    """Return the question about the imagery that is shown, and how to answer it."""
    date = session.imagery.baseline_date
    if not state.shows_baseline:
        return tr(get_question(session.unit_type, session.review.label)), _describe_rules(session)
    if state.panels:
        return tr("Were these panels already there on {0}?").format(date), tr(
            "Y: all were. N: none was. If only some were, right-click the new ones, which turn "
            "pink, and press Y. Trace here what is gone, or the old part of a pink group. "
            "U: this imagery does not tell."
        )
    return tr("Were there panels on {0}?").format(date), tr(
        "N: none. If there were, trace them and press Y. U: it does not tell."
    )


def _describe_rules(session: ReviewSession) -> str:
    exclusions = tr("Water heaters, skylights and panels only on a blue neighbour do not count.")
    if session.is_block:
        exclusions = tr("Y or N goes on to the next view, and after the last stores the verdict.")
    if not session.needs_traces:
        sighting = tr("Y as soon as you see panels. N goes through the views, and then stores no.")
        return sighting if session.is_block else exclusions
    rules = {
        UnitType.ROOF: tr(
            "Trace each array whole, also where it runs onto a neighbour: drag from corner to "
            "corner. If that does not fit, click both ends of one side, then the opposite side. "
            "Then press Space."
        ),
        UnitType.BLOCK: tr(
            "Trace each array in the yellow block whole, on roofs and on the ground, also where "
            "it crosses the edge."
        ),
        UnitType.OFF_FOOTPRINT: tr(
            "The shade covers known buildings and their yards. Trace, whole, each array in the "
            "yellow block that leaves the shade, and each large one on the ground."
        ),
    }[session.unit_type]
    if session.is_audit:
        scope = tr("Trace each array whole.") if session.unit_type is UnitType.ROOF else rules
        method = tr("Click both ends of one side, then the opposite side.")
        rules = " ".join([tr("Audit: zoom in, and take your time."), scope, method])
    return f"{rules} {exclusions}"


def format_status(state: AnnotationState, session: ReviewSession) -> str:
    """Name the current unit and view, or else say what follows the empty queue."""
    if (unit := session.unit) is None:
        return describe_empty_queue(session)
    title = session.context.describe_unit(unit.name)
    if session.is_audit:
        title = tr("{0} (audit)").format(title)
    if session.queue_type not in (QueueType.OPEN, QueueType.BLOCKS, QueueType.AUDIT):
        title = tr("{0:,} left. {1}").format(session.remaining_count, title)
    if not session.is_block:
        return f"{title}, {unit.roof_area_m2:,.0f} m²{session.model_context}"
    sweep = state.sweep
    if sweep.index is None:
        return tr("{0}, overview").format(title)
    return tr("{0}, view {1} of {2}").format(title, sweep.index + 1, len(sweep.views))


def format_progress(session: ReviewSession) -> str:
    stages = zip((tr("Roofs"), tr("Blocks"), tr("Audit")), session.progress.stages, strict=True)
    counts = [f"{name} {stage.done:,} / {stage.total:,}" for name, stage in stages if stage.total]
    return "  ·  ".join(counts)


def describe_empty_queue(session: ReviewSession) -> str:
    queue = session.queue
    lines = [tr("Nothing is left in this queue.")]
    if queue.reserved_count:
        lines.append(tr("{0:,} wait for another reviewer.").format(queue.reserved_count))
    if queue.review.is_work_package:
        lines.append(tr("Send your work back from the Team tab."))
    elif queue.review.design.gives_total:
        if (count := session.progress.audit.remaining) and session.queue_type != QueueType.AUDIT:
            text = tr(
                "Another person, your most careful one, should now audit {0:,} of the yeses. That "
                "corrects errors that everyone makes. Until then the interval allows for them."
            )
            lines.append(text.format(count))
        if queue.ratings.reviewer.nunique() == 1:
            lines.append(tr("Second looks by another person would also narrow the interval."))
        lines.append(tr("Run the study to update the total."))
    return "\n\n".join(lines)
