"""The Results tab's "Second opinion" menu, and the form of each cross-check."""

from __future__ import annotations

from collections.abc import Callable
from datetime import date
from functools import partial

from qgis.core import Qgis
from qgis.gui import QgsMapLayerComboBox
from qgis.PyQt.QtWidgets import QWidget

from ...core.dates import parse_date
from ...core.errors import InputError
from ...core.progress import Progress
from ...cross_checks import study_checks
from ...cross_checks.study_checks import AERIAL_DIRECTORY, LAND_COVER_DIRECTORY, StudyCheckResult
from ...provider.aerial_layer import AerialLayer
from ...provider.i18n import tr
from .. import widgets as w
from ..results.season_form import create_catalogue_box
from ..workspace import Workspace

_WORLD_BOUNDS = -180, -90, 180, 90


def create_raster_combo_box() -> QgsMapLayerComboBox:
    combo_box = QgsMapLayerComboBox()
    combo_box.setFilters(Qgis.LayerFilter.RasterLayer)
    combo_box.setSizeAdjustPolicy(combo_box.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
    return combo_box


def get_selected_imagery(combo_box: QgsMapLayerComboBox) -> AerialLayer:
    if combo_box.currentLayer() is None:
        raise InputError(tr("Add an orthophoto or another aerial layer to the map first."))
    return AerialLayer(combo_box.currentLayer())


class CrossCheckMenu:
    def __init__(self, parent: QWidget, workspace: Workspace) -> None:
        self._parent = parent
        self._workspace = workspace
        self._study = workspace.study

    def list_entries(self) -> list[tuple[str, w.Slot]]:
        return [
            (tr("Are the labels stale?…"), self.open_audit_form),
            (tr("Are flagged roofs really fields?…"), self.open_land_cover_form),
            (tr("What does aerial imagery show?…"), self.open_aerial_form),
        ]

    def open_audit_form(self) -> w.FormDialog:
        baseline = w.make_directory_picker(self._study.get_input("earlier"))

        def submit() -> None:
            if not (path := baseline.filePath()):
                raise InputError(tr("Choose the directory of the earlier composites."))
            self._start_job(
                tr("Auditing the labels"), partial(study_checks.audit_study, self._study, path)
            )

        text = tr(
            "Finds quadrat roofs that gained panels after the imagery that they were mapped on. "
            "It needs Sentinel-2 composites from that imagery's date, in the model's season: "
            "Build composites in the Toolbox makes them."
        )
        field = tr("Earlier composites"), baseline
        return self._open_form(tr("Audit the labels"), text, submit, field)

    def open_land_cover_form(self) -> w.FormDialog:
        first_day_edit = w.make_line_edit(
            self._study.read_settings().scenes_from or f"{date.today().year - 1}-01-01"
        )
        catalogue = create_catalogue_box()
        scenes = w.make_directory_picker(self._study.get_input("scenes"))

        def submit() -> None:
            day = parse_date(first_day_edit.text())
            scene_directory = scenes.filePath()
            url = catalogue.currentData()

            def run_check(progress: Progress) -> StudyCheckResult:
                from ...cross_checks.land_cover.ndvi_extraction import Year

                year = Year(day, scenes=scene_directory, catalogue=url)
                return study_checks.check_land_cover(self._study, year, progress)

            self._start_job(tr("Checking land cover"), run_check, LAND_COVER_DIRECTORY)

        text = tr(
            "Learns from the quadrats how roofs and open ground green up over a year, then marks "
            "the flagged roofs that behave like ground. It downloads about as much as the "
            "composites did."
        )
        fields = (
            (tr("First day of the year"), first_day_edit),
            (tr("Catalogue"), catalogue),
            (tr("or a folder of scenes"), scenes),
        )
        return self._open_form(tr("Check land cover"), text, submit, *fields)

    def open_aerial_form(self) -> w.FormDialog:
        layers = create_raster_combo_box()
        date_edit = w.make_line_edit(hint=tr("YYYY-MM-DD. With it, reviewed roofs train too"))
        model = w.make_directory_picker(None, tr("Empty: train one on this imagery"))
        roof_filter = w.make_combo(
            {tr("Flagged roofs in view"): True, tr("All roofs in view"): False}
        )

        def submit() -> None:
            layer = get_selected_imagery(layers)
            check = partial(
                study_checks.check_aerial,
                self._study,
                view=self._workspace.canvas.get_extent() or _WORLD_BOUNDS,
                model=model.filePath(),
                flagged_only=roof_filter.currentData(),
                imagery_date=parse_date(date_edit.text()),
            )

            def run_check(progress: Progress) -> StudyCheckResult:
                return check(layer.open_imagery(), progress=progress)

            self._start_job(tr("Checking on aerial imagery"), run_check, AERIAL_DIRECTORY)

        text = tr(
            "Looks for panels on imagery of 0.5 m or finer, and queues the roofs on which it "
            "disagrees with the Sentinel-2 model. It learns from the quadrats and the reviewed "
            "roofs that the imagery shows. Check that its licence allows this."
        )
        fields = (
            (tr("Imagery"), layers),
            (tr("Taken on"), date_edit),
            (tr("Model"), model),
            (tr("Roofs"), roof_filter),
        )
        return self._open_form(tr("Check on aerial imagery"), text, submit, *fields)

    def _open_form(
        self, title: str, text: str, submit: w.Slot, *fields: tuple[str, QWidget]
    ) -> w.FormDialog:
        note = w.make_label(tr("A second opinion changes no label and no capacity."))
        return w.FormDialog(
            self._parent, title, tr("Start"), submit, w.make_label(text), w.make_form(*fields), note
        ).open_modal()

    def _start_job(
        self, title: str, task: Callable[[Progress], StudyCheckResult], role: str | None = None
    ) -> None:
        """Run `task` in the background; `role` identifies the layer that it writes."""
        directory = self._study.folder
        outputs = [directory / role, directory / role / study_checks.ROOFS_FILE] if role else []
        self._workspace.jobs.start_task(
            title, task, partial(self._show_result, role), show_warnings=True, outputs=outputs
        )

    def _show_result(self, role: str | None, result: StudyCheckResult) -> None:
        if role:
            self._workspace.layers.show_cross_check(role)
        text = f"{result.finding['headline']}. {result.finding['effect']}".strip()
        if result.queue:
            self._workspace.review_added.emit(result.queue)
            text += " " + tr("See Review.")
        self._workspace.show_message(text, (tr("Report"), partial(w.open_path, result.report)))
