"""Buttons that lead from a figure to the review work that it still lacks."""

from functools import partial

from qgis.PyQt.QtCore import pyqtSignal
from qgis.PyQt.QtWidgets import QWidget

from ...estimation.summary_schema import CapacitySummary
from ...provider.i18n import tr
from ...study.reviews import list_capacity_reviews
from ...survey.rating_queue import QueueType
from ...survey.repository import Review
from .. import widgets as w
from ..workspace import Workspace


class ReviewActions(QWidget):
    triggered = pyqtSignal()

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace
        self.draw_blocks = w.make_button(tr("Add blocks…"), workspace.blocks_requested.emit)
        self.rate_blocks = w.make_button(
            tr("Rate the blocks"), partial(self._request_queue, QueueType.BLOCKS)
        )
        self.audit = w.make_button(
            tr("Start the audit"), partial(self._request_queue, QueueType.AUDIT)
        )
        buttons = self.draw_blocks, self.rate_blocks, self.audit
        for button in buttons:
            button.clicked.connect(self.triggered)
        self.setLayout(w.vbox(w.hbox(*buttons), margin=0))
        self.hide()

    def show_actions(self, summary: CapacitySummary) -> None:
        status = summary.get("off_footprint_status")
        has_unrated = (
            "blocks" in summary and summary["blocks"]["rated"] < summary["blocks"]["drawn"]
        )
        audit = summary["reviewed"].get("audit") if "reviewed" in summary else None
        # Blocks that are outdated for their footprints do not count, and more of them do not help.
        lacks_blocks = status == "not drawn" or (
            status == "outdated" and not summary["blocks"]["not_counted"]
        )
        is_offered = {
            self.draw_blocks: "reviewed" in summary and lacks_blocks,
            self.rate_blocks: status == "pending" or has_unrated,
            self.audit: bool(audit and audit["pending"]),
        }
        for button, is_visible in is_offered.items():
            button.setVisible(is_visible)
        self.setVisible(any(is_offered.values()))

    def _request_queue(self, queue_type: QueueType) -> None:
        def select_review(reviews: list[Review]) -> None:
            if queue_type is QueueType.BLOCKS:
                reviews = [review for review in reviews if review.settings.block_count]
            directory = reviews[-1].directory if reviews else None
            self._workspace.queue_requested.emit(queue_type, directory)

        read_reviews = partial(list_capacity_reviews, self._workspace.study)
        self._workspace.jobs.submit_edit(read_reviews, select_review)
