"""Charts of the land-cover training report."""

from typing import TypedDict

import numpy as np
from matplotlib.axes import Axes

from ...core.arrays import IndexArray
from ...storage.charts import BLUE, GREY, ORANGE

Counterfactual = TypedDict(
    "Counterfactual",
    {"from": str, "to": str, "series": list[float], "counterfactual": list[float]},
)


def plot_counterfactual(example: Counterfactual, step_names: list[str], axes: Axes) -> None:
    steps = np.arange(len(step_names))
    axes.plot(steps, example["series"], "o-", color=BLUE, markersize=3, label="Series")
    axes.plot(steps, example["counterfactual"], "--", color=ORANGE, label="Counterfactual")
    axes.fill_between(steps, example["series"], example["counterfactual"], color=ORANGE, alpha=0.15)
    ticks = steps[:: 1 + len(steps) // 7]
    axes.set_xticks(ticks, [step_names[step].removeprefix("step ")[:3] for step in ticks])


def plot_transitions(classes: list[str], transitions: IndexArray, axes: Axes) -> None:
    """Draw `classes` on a circle, with arrow widths proportional to `transitions`."""
    first_angle = 0.75 * np.pi if len(classes) > 2 else np.pi
    angle = first_angle + 2 * np.pi * np.arange(len(classes)) / len(classes)
    positions = np.column_stack([np.cos(angle), np.sin(angle)])
    box = {"boxstyle": "round,pad=0.4", "facecolor": "white", "edgecolor": GREY}
    nodes = [
        axes.text(x, y, name[:18], ha="center", va="center", size=9, bbox=box, parse_math=False)
        for (x, y), name in zip(positions, classes, strict=True)
    ]
    flips = transitions.copy()
    np.fill_diagonal(flips, 0)
    for old, new in np.argwhere(flips):
        arrow = {
            "arrowstyle": "-|>",
            "color": BLUE,
            "linewidth": 0.4 + 5 * flips[old, new] / flips.max(),
            "connectionstyle": "arc3,rad=0.15",
            "patchA": nodes[old].get_bbox_patch(),
            "patchB": nodes[new].get_bbox_patch(),
            "shrinkA": 6,
            "shrinkB": 6,
        }
        axes.annotate("", positions[new], positions[old], arrowprops=arrow)
    axes.set(xlim=(-1.3, 1.3), ylim=(-1.1, 1.1), position=(0.02, 0.02, 0.96, 0.96))
    axes.set_axis_off()
