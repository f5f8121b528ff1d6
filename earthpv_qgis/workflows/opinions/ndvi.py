"""The job that adds a year of NDVI to footprints or points."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...core.jobs import job
from ...core.progress import Progress
from ...cross_checks.land_cover.ndvi_extraction import add_ndvi_columns
from ...cross_checks.options import NdviSeriesOptions

if TYPE_CHECKING:
    from geopandas import GeoDataFrame


@job(NdviSeriesOptions)
def ndvi_series(options: NdviSeriesOptions, progress: Progress) -> GeoDataFrame:
    """Add a year of cloud-free, gap-filled NDVI to footprints or points.

    Returns: The input with `start_date`, `steps_seen`, and `ndvi_01` onward. Those are empty for a
    feature that is clear in fewer than half of the steps.
    """
    return add_ndvi_columns(options, progress, with_fields=True).to_geodataframe(options.features)
