"""Shows the live estimate, and the hours of review that are left to a chosen precision."""

from qgis.PyQt.QtWidgets import QSpinBox, QWidget

from ...core.errors import EarthPVError
from ...estimation.planning.effort_allocation import MAX_FORECAST_HOURS
from ...estimation.reports import messages, plan_messages
from ...estimation.summary_schema import CapacitySummary
from ...provider.i18n import tr
from ...study.live_estimate import LiveEstimate
from .. import widgets as w
from .live_monitor import LiveMonitor


class LivePanel(QWidget):
    """With `follows_run`, the estimate is left out while the last run's is the same."""

    def __init__(self, tab: QWidget, monitor: LiveMonitor, follows_run: bool = False) -> None:
        super().__init__()
        self._monitor = monitor
        self._follows_run = follows_run
        self.title = w.make_label(bold=True)
        self.details = w.make_label()
        self.hours = w.make_label()
        self.target = QSpinBox(minimum=1, maximum=50, prefix="±", suffix="%")
        self.target.setKeyboardTracking(False)
        self.target.setToolTip(tr("The 90% interval of the panel area that you aim for."))
        self.target.setValue(monitor.target_percent)
        self.target.valueChanged.connect(monitor.set_target)
        self._target_row = w.make_panel(w.hbox(self.hours, self.target, stretch_first=True))
        self.setLayout(w.vbox(self.title, self.details, self._target_row, margin=0))
        monitor.tabs.append(tab)
        monitor.changed.connect(self._show_result)
        self.hide()

    def _show_result(self) -> None:
        result = self._monitor.result
        title = details = hours = ""
        if isinstance(result, EarthPVError):
            details = str(result)
        elif result and "reviewed" not in result.summary:
            reason = result.summary.get("review_not_counted")
            details = tr("The review does not count yet: {0}").format(reason) if reason else ""
        elif result:
            hours = _describe_hours(result)
            if not (self._follows_run and result.is_run_current):
                template = tr("Updating: {0}") if self._monitor.is_updating else tr("Live: {0}")
                title = template.format(messages.format_title(result.summary))
                details = _describe_estimate(result)
        for label, text in (self.title, title), (self.details, details), (self.hours, hours):
            label.setText(text)
            label.setVisible(bool(text))
        self._target_row.setVisible(bool(hours))
        if not self.target.hasFocus():
            self.target.setValue(self._monitor.target_percent)
        self.setVisible(bool(details or hours))


def _describe_estimate(live: LiveEstimate) -> str:
    remarks = [messages.describe_interval(live.summary), *list_caveats(live.summary)]
    if not live.summary["reviewed"]["audit"]["count"]:
        remarks.append(tr("No audit yet."))
    if live.awaits_model:
        remarks.append(tr("From the footprints alone, until a run scores the roofs."))
    return " ".join(remarks)


def list_caveats(summary: CapacitySummary) -> list[str]:
    """Say what the estimate of `summary` leaves out, and what is unconfirmed in it."""
    remarks = []
    if not summary["covers_roofs"]:
        remarks.append(tr("A review of random roofs covers the rest."))
    elif not summary["complete"]:
        remarks.append(tr("The blocks of a review make it the area's total."))
    if "reviewed" in summary and (pending_count := summary["reviewed"].get("unconfirmed")):
        text = tr("Provisional: {0:,} verdicts await another person's second look.")
        remarks.append(text.format(pending_count))
    return remarks


def _describe_hours(live: LiveEstimate) -> str:
    margin = plan_messages.format_margin(live.area_margin)
    if live.hours_left is None:
        text = tr("Panel area {0}. Even {1:,} h of review would not reach")
        return text.format(margin, MAX_FORECAST_HOURS)
    if not live.hours_left:
        return tr("Panel area {0}, which meets the target of").format(margin)
    text = tr("Panel area {0}. About {1} more, at a guessed pace, to reach")
    if live.is_pace_measured:
        text = tr("Panel area {0}. About {1} more, at the team's pace, to reach")
    return text.format(margin, plan_messages.format_hours(live.hours_left))
