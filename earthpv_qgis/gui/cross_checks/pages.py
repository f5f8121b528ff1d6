"""Inspector pages that show the cross-checks of one roof, and their charts."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
from qgis.core import QgsProject, QgsVectorLayer
from qgis.PyQt.QtCore import QRectF, Qt
from qgis.PyQt.QtGui import QColor, QImage, QPainter, QPen, QShowEvent
from qgis.PyQt.QtWidgets import QLayout, QWidget

from ...core.arrays import Array
from ...core.enums import EXPLANATION_FIELD
from ...core.errors import EarthPVError
from ...core.progress import Progress
from ...cross_checks.study_checks import AERIAL_DIRECTORY, LAND_COVER_DIRECTORY, ROOFS_FILE
from ...provider.i18n import tr
from ...provider.sources import VectorSnapshot
from ...storage.vector_layers import FileLayer
from .. import widgets as w
from ..jobs import Job
from ..results.roof_charts import BLUE, CENTRE, ORANGE, Chart, create_polyline
from ..workspace import Workspace
from .menu import create_raster_combo_box, get_selected_imagery

if TYPE_CHECKING:
    from ...cross_checks.aerial.model import Attribution
    from ...cross_checks.land_cover.explanation import Explanation
    from ...study.roof_inspection import RoofDetails

_HEATMAP_RGB = 255, 212, 0
_HEATMAP_ALPHA = 170
_CAPTION_HEIGHT = 28
_MIN_AXIS_MAX_NDVI = 0.3
"""Lower bound of the y-axis maximum, so that a roof's flat series looks flat."""


class CrossCheckPage(QWidget):
    def __init__(self, workspace: Workspace, chart: Chart, *controls: QWidget | QLayout) -> None:
        super().__init__()
        self._workspace = workspace
        self.chart = chart
        self.text = w.make_label()
        self.roof: RoofDetails | None = None
        self.setLayout(w.vbox(*controls, chart, self.text, None))
        self.layout().setContentsMargins(0, 4, 0, 0)

    def _show_result(
        self, roof: RoofDetails, result: Explanation | Attribution | None, text: str
    ) -> None:
        if roof is self.roof:
            self.chart.set_data(result)
            self.text.setText(text)


class LandCoverPage(CrossCheckPage):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace, CounterfactualChart(130))

    def show_roof(self, roof: RoofDetails) -> None:
        self.roof = roof
        self._show_result(roof, None, "")
        if self.isVisible():
            self._load_explanation()

    def showEvent(self, event: QShowEvent) -> None:
        self._load_explanation()

    def _load_explanation(self) -> None:
        if (roof := self.roof) is None:
            return
        study_path = self._workspace.study.folder / LAND_COVER_DIRECTORY / ROOFS_FILE
        sources = [
            VectorSnapshot.from_layer(layer)
            for layer in QgsProject.instance().mapLayers().values()
            if isinstance(layer, QgsVectorLayer)
            and layer.isSpatial()
            and EXPLANATION_FIELD in layer.fields().names()
        ]

        def find_explanation() -> Explanation | None:
            from ...cross_checks.land_cover.explanation import Explanation

            layers = [source.to_layer() for source in sources]
            if study_path.exists():
                layers.append(FileLayer(study_path))
            return Explanation.from_layers(roof.geometry, layers)

        def show_explanation(explanation: Explanation | None) -> None:
            if explanation is None:
                text = tr(
                    "This roof has no NDVI series. Second opinion builds them for flagged roofs."
                )
            else:
                text = tr("Reads as {0} ({1:.0%}). {2}").format(
                    explanation.cover, explanation.probability, explanation.description
                )
            self._show_result(roof, explanation, text)

        self._workspace.jobs.submit_lookup("land cover", find_explanation, show_explanation)


class AerialPage(CrossCheckPage):
    def __init__(self, workspace: Workspace) -> None:
        self.layers = create_raster_combo_box()
        self.model = w.make_directory_picker(None, tr("The study's aerial model"))
        self._job = Job()
        explain_button = w.make_button(tr("Where did it look?"), self.explain_roof)
        controls = w.hbox(self.layers, explain_button, stretch_first=True)
        super().__init__(workspace, AttributionChart(104), controls, self.model)

    def show_roof(self, roof: RoofDetails) -> None:
        if roof is not self.roof:
            self.roof = roof
            self._job.cancel()
            self._show_result(
                roof,
                None,
                tr("Shows where, and at which scale, an aerial model looks. It takes about 10 s."),
            )

    def explain_roof(self) -> None:
        if (roof := self.roof) is None:
            return
        model = self.model.filePath() or self._workspace.study.folder / AERIAL_DIRECTORY
        try:
            layer = get_selected_imagery(self.layers)
        except EarthPVError as error:
            self.text.setText(str(error))
            return

        def compute_attribution(progress: Progress) -> Attribution:
            from ...cross_checks.aerial.model import Attribution

            return Attribution.from_roof(roof.geometry, layer.open_imagery(), model, progress)

        def show_attribution(attribution: Attribution) -> None:
            text = tr(
                "Aerial score {0:.2f}: an opinion, not a verdict. Yellow is where each scale "
                "mattered."
            )
            if attribution.is_unfamiliar:
                text += " " + tr("⚠ Unlike the training chips.")
            self._show_result(roof, attribution, text.format(attribution.p_aerial))

        self._job.cancel()
        self._job = self._workspace.jobs.start_task(
            tr("Asking the aerial model"), compute_attribution, show_attribution
        )


class CounterfactualChart(Chart):
    def draw_chart(self, painter: QPainter, text_colour: QColor) -> None:
        explanation: Explanation = self.chart_data
        values = np.concatenate(
            [explanation.series, explanation.counterfactual, [_MIN_AXIS_MAX_NDVI]]
        )
        xs, ys = self.draw_axes(painter, len(explanation.series), values)
        for step in range(0, len(xs), math.ceil(len(xs) / 6)):
            name = explanation.calendar.get_step_name(step).removeprefix("step ")
            self.draw_tick(painter, xs[step], name[:3])
        legend_items = [(tr("NDVI of this roof"), BLUE)]
        if cover := explanation.counterfactual_cover:
            legend_items.append((tr("If it were {0}").format(cover), ORANGE))
            painter.setPen(QPen(ORANGE, 2, Qt.PenStyle.DashLine))
            painter.drawPolyline(create_polyline(xs, ys(explanation.counterfactual)))
        painter.setPen(QPen(BLUE, 2))
        painter.drawPolyline(create_polyline(xs, ys(explanation.series)))
        self.draw_legend(painter, legend_items)


class AttributionChart(Chart):
    """Shows the chip once per wavelet scale, under a heatmap of that scale's attribution."""

    def draw_chart(self, painter: QPainter, text_colour: QColor) -> None:
        attribution: Attribution = self.chart_data
        level_count = len(attribution.importance)
        pitch = self.width() / level_count
        side = min(pitch - 3, self.height() - _CAPTION_HEIGHT)
        painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform)
        painter.setPen(text_colour)
        chip = _to_qimage(attribution.chip, np.full(attribution.chip.shape[:2], 255))
        for level, fractions in enumerate(attribution.importance):
            square = QRectF(level * pitch + (pitch - side) / 2, 0, side, side)
            painter.drawImage(square, chip)
            heatmap = np.full((*fractions.shape, 3), _HEATMAP_RGB)
            alpha = _HEATMAP_ALPHA * fractions / (fractions.max() or 1)
            painter.drawImage(square, _to_qimage(heatmap, alpha))
            size_m = attribution.gsd_m * 2**level
            if level == level_count - 1:
                scale = tr("over {0:g} m").format(size_m)
            else:
                scale = f"{size_m:g}–{2 * size_m:g} m"
            caption = QRectF(level * pitch, side, pitch, _CAPTION_HEIGHT)
            painter.drawText(caption, CENTRE, f"{scale}\n{fractions.sum():.0%}")


def _to_qimage(rgb: Array, alpha: Array) -> QImage:
    height, width = alpha.shape
    data = np.dstack([rgb, alpha]).astype(np.uint8).tobytes()
    return QImage(data, width, height, QImage.Format.Format_RGBA8888).copy()
