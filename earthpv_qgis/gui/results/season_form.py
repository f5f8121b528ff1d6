"""The form for a study's Sentinel-2 season and download budget, with a size estimate."""

from __future__ import annotations

from datetime import date
from typing import TYPE_CHECKING

from qgis.PyQt import sip
from qgis.PyQt.QtCore import Qt, QTimer
from qgis.PyQt.QtWidgets import QComboBox, QDialogButtonBox, QWidget

from ...core.dates import parse_date
from ...core.enums import EARTH_SEARCH, PLANETARY_COMPUTER, Reflectance
from ...core.errors import EarthPVError
from ...imagery.download_progress import format_bytes, format_duration
from ...provider.error_messages import describe_error
from ...provider.i18n import tr
from ...study import inputs
from ...study.settings import ImageryDownload
from .. import widgets as w
from ..jobs import Job
from ..workspace import Workspace

if TYPE_CHECKING:
    from ...imagery.compositing import CompositesManifest

_EXAMPLE_MBIT_PER_S = 20
_DOUBLE_CLICK_MS = 1000
_MAX_GB = 100_000


def create_catalogue_box(selected: str | None = None) -> QComboBox:
    urls = {"Earth Search": EARTH_SEARCH, "Planetary Computer": PLANETARY_COMPUTER}
    if selected and selected not in urls.values():
        urls[selected] = selected
    return w.make_combo(urls, selected)


class SeasonForm(w.FormDialog):
    """The first click of its button estimates the download size; the second accepts."""

    def __init__(self, parent: QWidget, workspace: Workspace) -> None:
        previous = workspace.study.read_settings().fetch.get("imagery") or ImageryDownload()
        year = date.today().year - 1
        self.first_day = w.make_line_edit(previous.get("first_day", f"{year}-06-01"))
        self.last_day = w.make_line_edit(previous.get("last_day", f"{year}-09-30"))
        self.catalogue = create_catalogue_box(previous.get("catalogue"))
        max_gb = previous.get("max_gb") or 0
        self.budget = w.make_spin_box(max_gb, 0, _MAX_GB, decimals=2, suffix=tr(" GB"))
        self.budget.setSpecialValueText(tr("No limit"))
        self.size_label = w.make_label(bold=True)
        self.size_label.setAlignment(Qt.AlignmentFlag.AlignTop)
        self.size_label.setMinimumHeight(5 * self.size_label.fontMetrics().lineSpacing())
        text = tr(
            "The next run builds composites around the buildings of the study's area and quadrats. "
            "Choose a dry season of three to four months. Without an area only the quadrats are "
            "fetched, which is enough to train.\n\nA budget buys the quadrats first, and then the "
            "ground with the most roof area per byte. A review covers the other roofs."
        )
        fields = w.make_form(
            (tr("First day"), self.first_day),
            (tr("Last day"), self.last_day),
            (tr("Catalogue"), self.catalogue),
            (tr("Download budget"), self.budget),
        )
        items = w.make_label(text), fields, self.size_label
        super().__init__(parent, tr("Fetch Sentinel-2"), "", self._schedule_fetch, *items)
        self.ok_button = self.findChild(QDialogButtonBox).button(QDialogButtonBox.StandardButton.Ok)
        self._workspace = workspace
        self._estimate_job: Job | None = None
        # A double click must not skip the estimate, yet a slow estimate must not block accepting.
        self._double_click_timer = QTimer(self, interval=_DOUBLE_CLICK_MS, singleShot=True)
        self._double_click_timer.timeout.connect(lambda: self.ok_button.setEnabled(True))
        signals = self.first_day.textChanged, self.last_day.textChanged, self.budget.valueChanged
        for signal in (*signals, self.catalogue.currentIndexChanged, self.finished):
            signal.connect(lambda _value: self._reset_estimate())
        self._reset_estimate()

    def accept(self) -> None:
        if self._estimate_job:
            super().accept()
            return
        try:
            self._estimate_size(self._get_request())
        except EarthPVError as error:
            self.error_label.setText(str(error))

    def _get_request(self) -> ImageryDownload:
        request: ImageryDownload = {
            "first_day": parse_date(self.first_day.text()),
            "last_day": parse_date(self.last_day.text()),
            "catalogue": self.catalogue.currentData(),
        }
        if self.budget.value():
            request["max_gb"] = self.budget.value()
        return request

    def _reset_estimate(self) -> None:
        if self._estimate_job:
            self._estimate_job.cancel()
        self._estimate_job = None
        self.size_label.clear()
        self.error_label.clear()
        self.ok_button.setText(tr("Show the size"))
        self.ok_button.setEnabled(True)

    def _estimate_size(self, request: ImageryDownload) -> None:
        study = self._workspace.study
        has_buildings = study.get_input("buildings") is not None

        def show_text(text: str) -> None:
            if not sip.isdeleted(self) and self._estimate_job is job:
                self.size_label.setText(text)
                self.ok_button.setEnabled(True)

        job = self._estimate_job = self._workspace.jobs.start_task(
            tr("Working out the size of the download"),
            lambda progress: inputs.estimate_imagery(study, request, progress),
            lambda manifest: show_text(_describe_download(manifest, has_buildings)),
            lambda error: show_text(describe_error(error) or repr(error)),
        )
        self.size_label.setText(tr("Searching the catalogue…"))
        self.ok_button.setText(tr("Use this season"))
        self.ok_button.setEnabled(False)
        self._double_click_timer.start()

    def _schedule_fetch(self) -> None:
        request = self._get_request()
        workspace = self._workspace

        def save_request() -> None:
            inputs.schedule_download(workspace.study, "imagery", request)
            # The previous file's reflectance and band settings do not apply to the new composites.
            workspace.study.update_settings(reflectance=Reflectance.AUTO, bands=None)

        workspace.jobs.submit_edit(save_request, lambda _: workspace.refresh())


def _describe_download(manifest: CompositesManifest, has_buildings: bool) -> str:
    size_bytes = manifest["estimated_bytes"]
    seconds = size_bytes * 8e-6 / _EXAMPLE_MBIT_PER_S
    text = tr("About {0} to download, which takes {1} at {2} Mbit/s.")
    download = text.format(format_bytes(size_bytes), format_duration(seconds), _EXAMPLE_MBIT_PER_S)
    lines = [download if size_bytes else tr("The study already holds all of this.")]
    coverage_text = tr("That is imagery for {0:.1%} of the roof area.")
    if not has_buildings:
        coverage_text = tr(
            "That is imagery for {0:.1%} of the ground. Once the study has its buildings, only the "
            "ground around them is fetched."
        )
    lines.append(coverage_text.format(manifest["share_bought"]))
    if manifest["max_gb"] and manifest["whole_bytes"] > manifest["max_gb"] * 1e9:
        lines.append(tr("All of it takes about {0}.").format(format_bytes(manifest["whole_bytes"])))
    if cell_count := len(manifest["without_scenes"]):
        lines.append(tr("Cells with no clear scene in this season: {0:,}.").format(cell_count))
    return " ".join(lines)
