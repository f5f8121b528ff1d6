"""The charts of the training report."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ..imagery.bands import BANDS
from ..storage.charts import BLUE, GREY, ORANGE, render_chart
from .calibration_ratios import TRUSTED_RATE_RATIO


def render_training_charts(summary: dict[str, Any]) -> dict[str, str]:
    diagnostics = summary["diagnostics"]

    def plot_spectra(axes: Axes) -> None:
        for name, label, colour in (("pv_free", "PV-free", ORANGE), ("pv", "With PV", BLUE)):
            low, median, high = diagnostics["spectra"][name]
            axes.fill_between(BANDS, low, high, color=colour, alpha=0.15, linewidth=0)
            axes.plot(BANDS, median, "o-", color=colour, label=label, markersize=3)

    def plot_reliability(axes: Axes) -> None:
        axes.axline((0, 0), (1, 1), color=GREY, linestyle=":", label="Perfect")
        points = diagnostics["reliability"]
        axes.plot(points["mean_score"], points["share_with_pv"], "o-", color=BLUE, label="Model")

    def plot_precision(axes: Axes) -> None:
        curve = diagnostics["precision_recall"]
        axes.plot(curve["recall"], curve["precision"], color=BLUE)
        if summary["precision"]:
            axes.plot(summary["recall"], summary["precision"], "o", color=ORANGE, label="Threshold")
        axes.set(xlim=(0, 1), ylim=(0, 1.02))

    def plot_rates(axes: Axes) -> None:
        true, predicted = np.array(
            [[f["base_rate"], f["predicted_rate"]] for f in summary["folds"]]
        ).T
        line = np.array([0, 108 * max(true.max(), predicted.max())])
        low, high = (line * limit for limit in TRUSTED_RATE_RATIO)
        axes.fill_between(
            line, low, high, color=GREY, alpha=0.12, linewidth=0, label="Ratio 0.5 to 2"
        )
        axes.plot(line, line, ":", color=GREY)
        axes.plot(100 * true, 100 * predicted, "o", color=BLUE, markersize=4, clip_on=False)
        axes.set(xlim=tuple(line), ylim=tuple(line))

    return {
        "spectra": render_chart(plot_spectra, "Band", "Reflectance"),
        "reliability": render_chart(plot_reliability, "Mean score", "Share with PV"),
        "precision": render_chart(plot_precision, "Recall", "Precision"),
        "rates": render_chart(plot_rates, "Mapped adoption, %", "Predicted adoption, %")
        if summary["folds"]
        else "",
    }
