"""Small matplotlib charts and images as data URLs, for self-contained pages."""

import base64
import io
from collections.abc import Callable
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import imsave

BLUE, ORANGE, GREY = "#0b62a4", "#d9730d", "#7b8794"


def render_chart(draw: Callable[[Axes], object], x_label: str, y_label: str) -> str:
    """Return the SVG that `draw` plots, as a data URL."""
    svg = _render_svg(draw, x_label, y_label)
    return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()


def _render_svg(draw: Callable[[Axes], object], x_label: str, y_label: str) -> bytes:
    """Render without pyplot, whose global state is not thread-safe."""
    figure = Figure((4.4, 3.0))
    axes = figure.add_axes((0.15, 0.16, 0.82, 0.8))
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(labelsize=8.5, color=GREY)
    axes.set_xlabel(x_label, size=9)
    axes.set_ylabel(y_label, size=9)
    draw(axes)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(frameon=False, fontsize=8.5)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()


def encode_jpeg_url(rgb: Any) -> str:
    """Return the (row, column, RGB) bytes `rgb` as a JPEG data URL."""
    jpeg = io.BytesIO()
    imsave(jpeg, rgb, format="jpeg", pil_kwargs={"quality": 90})
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()
