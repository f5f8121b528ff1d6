"""The job that gives each NDVI series a land-cover class and a counterfactual."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...core.jobs import job
from ...core.progress import Progress
from ...cross_checks.land_cover.explanation import explain_series
from ...cross_checks.options import ExplainLandCoverOptions

if TYPE_CHECKING:
    from geopandas import GeoDataFrame


@job(ExplainLandCoverOptions)
def explain_land_cover(options: ExplainLandCoverOptions, progress: Progress) -> GeoDataFrame:
    """Classify each NDVI series, and describe the change that would give it another class.

    Returns: The input with `cover`, `p_cover`, the counterfactual as `cf_cover`, `cf_text` and
    `cf_01` onward, and `kwp_at_stake` for scored roofs. `attrs["finding"]` is the `Finding`.
    """
    return explain_series(options, progress).to_geodataframe(options.series)
