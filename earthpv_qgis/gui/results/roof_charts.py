"""The roof inspector's charts, drawn with QPainter to be fast enough for keyboard stepping."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import shapely
from numpy.typing import ArrayLike
from qgis.PyQt.QtCore import QPointF, QRectF, Qt
from qgis.PyQt.QtGui import QColor, QPainter, QPaintEvent, QPen, QPolygonF
from qgis.PyQt.QtWidgets import QWidget

from ...core.arrays import FloatArray
from ...imagery.bands import BANDS
from ...provider.i18n import tr

BLUE, ORANGE = QColor("#2b8ad1"), QColor("#e08214")
CENTRE = Qt.AlignmentFlag.AlignCenter
_LEFT = Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter


def create_polyline(xs: Iterable[float], ys: Iterable[float]) -> QPolygonF:
    return QPolygonF([QPointF(x, y) for x, y in zip(xs, ys, strict=True)])


class Chart(QWidget):
    def __init__(self, height: int) -> None:
        super().__init__()
        self.setFixedHeight(height)
        self.set_data(None)

    def set_data(self, chart_data: Any) -> None:
        """Show `chart_data`, or hide the chart if it is None."""
        self.chart_data = chart_data
        self.setVisible(chart_data is not None)
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        if self.chart_data is not None:
            painter = QPainter(self)
            font = self.font()
            font.setPixelSize(11)
            painter.setFont(font)
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(self.palette().text().color())
            self.draw_chart(painter, self.palette().text().color())
            painter.end()

    def draw_chart(self, painter: QPainter, text_colour: QColor) -> None:
        raise NotImplementedError

    def draw_axes(
        self, painter: QPainter, point_count: int, values: ArrayLike
    ) -> tuple[FloatArray, Callable[[ArrayLike], FloatArray]]:
        """Label the range of `values`; return the x positions and the function that maps to y."""
        low = np.nanmin(np.asarray(values))
        high = np.nanmax(np.asarray(values)) + 1e-6
        bottom = self.height() - 16

        def to_y(series: ArrayLike) -> FloatArray:
            return bottom - (np.asarray(series) - low) / (high - low) * (bottom - 18)

        for value in (low, high):
            painter.drawText(QRectF(2, float(to_y(value)) - 7, 30, 14), _LEFT, f"{value:.2f}")
        return np.linspace(34, self.width() - 12, point_count), to_y

    def draw_tick(self, painter: QPainter, x: float, text: str) -> None:
        painter.drawText(QRectF(x - 15, self.height() - 14, 28, 14), CENTRE, text)

    def draw_legend(self, painter: QPainter, entries: list[tuple[str, QColor]]) -> None:
        x = 34
        for text, colour in entries:
            painter.setPen(colour)
            painter.drawText(QRectF(x, 0, 200, 14), _LEFT, text)
            x += painter.fontMetrics().horizontalAdvance(text) + 14


class PixelChart(Chart):
    """True-colour pixels, the roof outline, and the fraction of the roof in each pixel."""

    def __init__(self, side_px: int) -> None:
        super().__init__(side_px)
        self.setFixedWidth(side_px)
        text = tr("The Sentinel-2 pixels under the roof, with the percentage that each counts for.")
        self.setToolTip(text)

    def draw_chart(self, painter: QPainter, text_colour: QColor) -> None:
        chip = self.chart_data.chip
        side_px = self.height() / len(chip.rgb)
        colours = (255 * np.clip(np.nan_to_num(chip.rgb) / 0.3, 0, 1) ** 0.8).astype(int)
        for (row, column), weight in np.ndenumerate(chip.weights):
            square = QRectF(column * side_px, row * side_px, side_px + 0.5, side_px + 0.5)
            colour = QColor(*colours[row, column].tolist())
            painter.fillRect(square, colour)
            if weight >= 0.005 and side_px >= 13:
                painter.setPen(QColor("black" if colour.lightness() > 120 else "white"))
                painter.drawText(square, CENTRE, f"{100 * weight:.0f}")
        painter.setPen(QPen(QColor("#ffd400"), 1.5))
        for ring in shapely.get_rings(shapely.get_parts(chip.outline)):
            painter.drawPolyline(create_polyline(*shapely.get_coordinates(ring).T * side_px))


class SpectrumChart(Chart):
    def draw_chart(self, painter: QPainter, text_colour: QColor) -> None:
        explanation = self.chart_data.explanation
        means = self.chart_data.band_means
        spectra = np.vstack([explanation.pv, explanation.pv_free, means])
        xs, to_y = self.draw_axes(painter, len(BANDS), spectra)
        for x, band in list(zip(xs, BANDS, strict=True))[::3]:
            self.draw_tick(painter, x, band)
        for quartiles, colour in ((explanation.pv_free, ORANGE), (explanation.pv, BLUE)):
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(QColor(colour.red(), colour.green(), colour.blue(), 45))
            lower, median, upper = map(to_y, quartiles)
            painter.drawPolygon(create_polyline([*xs, *xs[::-1]], [*lower, *upper[::-1]]))
            painter.setPen(QPen(colour, 1.2))
            painter.drawPolyline(create_polyline(xs, median))
        painter.setPen(QPen(text_colour, 2))
        painter.drawPolyline(create_polyline(xs, to_y(means)))
        entries = [(tr("This roof"), text_colour), (tr("PV"), BLUE), (tr("No PV"), ORANGE)]
        self.draw_legend(painter, entries)


class ContributionChart(Chart):
    """The contribution of each feature group to the roof's log-odds."""

    def draw_chart(self, painter: QPainter, text_colour: QColor) -> None:
        names = {
            "size": tr("Roof size"),
            "brightness": tr("Brightness"),
            "visible": tr("Visible colour"),
            "near_infrared": tr("Near infrared"),
            "shortwave_infrared": tr("Shortwave infrared"),
        }
        contributions = self.chart_data.explanation.contributions
        row_height = self.height() / (len(names) + 1)
        middle = (self.width() + 115) / 2
        half_width = (self.width() - 125) / 2
        scale = half_width / max(2, *map(abs, contributions.values()))
        for text, colour, left in (
            (tr("◂ against PV"), ORANGE, middle - half_width),
            (tr("toward PV ▸"), BLUE, middle),
        ):
            painter.setPen(colour)
            painter.drawText(QRectF(left, 0, half_width, row_height), CENTRE, text)
        painter.setPen(text_colour)
        for row, (key, contribution) in enumerate(contributions.items(), 1):
            painter.drawText(QRectF(0, row * row_height, 120, row_height), _LEFT, names[key])
            bar = QRectF(middle, row * row_height + 2, contribution * scale, row_height - 4)
            painter.fillRect(bar.normalized(), BLUE if contribution > 0 else ORANGE)
        painter.drawLine(QPointF(middle, row_height), QPointF(middle, self.height()))
