"""The arrays of a rating that has rough outlines, and a unit's share of their area and error."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
import shapely

from ..core.arrays import BoolArray, FloatArray, GeometryArray, mask_geometries, safe_divide
from ..core.enums import Label
from ..geometry.footprints import repair_polygons
from ..geometry.geodesy import compute_area_m2
from .area_estimates import Cover
from .panel_attribution import MIN_TRACE_M2, dissolve_traces, share_with_unit
from .traces import Traces


@dataclass(frozen=True)
class UnitArea:
    """A unit's panel area from one rating. The names are those of `Rating`."""

    pv_m2: float
    pv_sd_m2: float = 0
    judged_m2: float = 0


@dataclass(frozen=True)
class EstimatedArrays:
    """One row for each trace. A row that other traces absorb has no `support` and no area."""

    geometry: GeometryArray
    """The dissolved array, or the rough outline."""
    support: GeometryArray
    """The dissolved array, or the `AreaEstimate.support` of a rough outline."""
    area_m2: FloatArray
    sd_m2: FloatArray
    is_judged: BoolArray
    is_rough: BoolArray

    @classmethod
    def from_traces(cls, traces: Traces) -> EstimatedArrays:
        """Each m² counts once: for the first rough outline that contains it, or else as traced."""
        outlines = repair_polygons(np.array([trace.outline for trace in traces], object))[0]
        is_rough = np.array([trace.estimate is not None for trace in traces])
        support = dissolve_traces(mask_geometries(outlines, ~is_rough))[0]
        support = _subtract(support, shapely.union_all(outlines[is_rough]))
        geometry = support.copy()
        area_m2, sd_m2 = compute_area_m2(support), np.zeros(len(traces))
        for row, trace in enumerate(traces):
            earlier = shapely.union_all(outlines[:row][is_rough[:row]])
            if trace.estimate and (outline := _subtract(outlines[[row]], earlier)[0]):
                estimate = trace.estimate.estimate_area(outline)
                support[row], area_m2[row] = estimate.support, estimate.area_m2
                geometry[row], sd_m2[row] = outline, estimate.sd_m2
        is_judged = np.array([isinstance(trace.estimate, Cover) for trace in traces])
        return cls(geometry, support, area_m2, sd_m2, is_judged, is_rough)

    def sum_shares(self, fraction: FloatArray) -> UnitArea:
        """Return the area of a unit that has `fraction` of each `support`."""
        unit_m2 = fraction * self.area_m2
        values = unit_m2.sum(), np.sqrt(fraction @ self.sd_m2**2), unit_m2 @ self.is_judged
        return UnitArea(*(round(float(value), 2) for value in values))

    def measure_unit(self, unit: pd.Series, label: Label) -> UnitArea:
        """Return the share of `unit` on its stored neighbours."""
        support_m2 = share_with_unit(unit, self.support, label, self.area_m2)[0]
        return self.sum_shares(safe_divide(support_m2, compute_area_m2(self.support), 0))


def _subtract(polygons: GeometryArray, other: shapely.Geometry) -> GeometryArray:
    """Return `polygons` without `other`, and None for each of which nothing remains."""
    rest = polygons if other.is_empty else repair_polygons(shapely.difference(polygons, other))[0]
    return mask_geometries(rest, compute_area_m2(rest) >= MIN_TRACE_M2)
