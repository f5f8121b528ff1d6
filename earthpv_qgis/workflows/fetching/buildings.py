"""Download the footprints of an area into one file per cell."""

from ...core.jobs import job
from ...core.progress import Progress
from ...osm.building_download import BuildingsManifest, download_buildings
from ...osm.options import FetchBuildingsOptions


@job(FetchBuildingsOptions)
def fetch_buildings(options: FetchBuildingsOptions, progress: Progress) -> BuildingsManifest:
    """Add the footprints of an area to a directory, one file per cell. A failed run resumes.

    Returns: The number of `buildings` in the directory, in all and for each of its `cells`.
    """
    return download_buildings(options, progress)
