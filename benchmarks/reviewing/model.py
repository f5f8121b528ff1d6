"""The keystroke-level model and the reviewer's policy, which are the same for every version.

The operator times are those of Card, Moran and Newell, "The keystroke-level model for user
performance time with interactive systems", Communications of the ACM 23(7), 1980.
"""

import numpy as np
import shapely
from shapely import affinity

OPERATOR_S = {
    "key": 0.28,  # K of an average non-secretary typist; a modifier is a key of its own
    "click": 0.28,  # K: a click, a notch of the wheel, or the press and release of a drag
    "point": 1.10,  # P
    "hand": 0.40,  # H: at each change between the keyboard and the mouse
    "prepare": 1.35,  # M: before each outline or other command that follows no look
    "look": 1.35,  # M: the inspection of LOOK_AREA_M2, in a gallery cell or a single view
    "wait": 1.0,  # R: measured in seconds, from an input until its view is drawn
}
YARD_M = 20
LOOK_AREA_M2 = 2500
"""A house with its yard."""
MAX_INSPECTION_M_PER_PX = 0.4
"""An array of 4 m², Wallonia's 5th percentile, then spans 5 pixels."""
MIN_TRACING_WIDTH_PX = 8
"""The reviewer zooms in until an array's shorter side spans this many pixels."""
MIN_OUTLINE_IOU = 0.8
"""The tracing tolerance: an outline's intersection over union with its reference array."""
MISS_RATE, FALSE_YES_RATE = 22 / 352, 1 / 1547
"""Per rating, as in the first pass over the 1,899 roofs of TUM's Roof Information Dataset."""
TRACING_SD = 0.1


def count_looks(area_m2):
    """Return the number of looks that inspect `area_m2` of roof and yard, or of a block."""
    return np.maximum(np.rint(area_m2 / LOOK_AREA_M2), 1)


def plan_outline(array):
    """Return the corners to click for the metric polygon `array`, and whether they are a rectangle.

    That is the first outline within MIN_OUTLINE_IOU among a rectangle, of which three corners are
    clicked, and ever finer simplifications. Each is scaled to the area of `array`.
    """
    shell = shapely.Polygon(array.exterior)
    tolerances_m = np.sqrt(array.area) * 0.8 ** np.arange(2, 25)
    rectangle = shell.oriented_envelope
    for shape in [rectangle, *shapely.simplify(shell, tolerances_m)]:
        factor = np.sqrt(array.area / shape.area)
        outline = affinity.scale(shape, factor, factor, origin="centroid")
        if outline.intersection(array).area >= MIN_OUTLINE_IOU * outline.union(array).area:
            break
    corners = shapely.get_coordinates(outline)[:-1]
    return (corners[:3], True) if shape is rectangle else (corners, False)
