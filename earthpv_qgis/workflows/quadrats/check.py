"""List the mapping problems of quadrats."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...core.jobs import job
from ...core.progress import Progress
from ...labels.checks import find_problems
from ...labels.options import CheckQuadratsOptions
from ...storage.annotated_layer import as_geodataframe

if TYPE_CHECKING:
    from geopandas import GeoDataFrame


@job(CheckQuadratsOptions)
def check_quadrats(options: CheckQuadratsOptions, progress: Progress) -> GeoDataFrame:
    """List what would give wrong labels in some quadrats.

    Returns: A row per problem: `quadrat`, `problem`, `osm_id`, `advice`, and a polygon to zoom to.
    """
    return as_geodataframe(find_problems(options, progress))
