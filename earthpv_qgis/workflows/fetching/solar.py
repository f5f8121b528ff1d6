"""Download mapped PV from Overpass, or read it from a saved file."""

from ...core.jobs import job
from ...core.progress import Progress
from ...labels.solar_features import update_solar_file
from ...osm.features import TaggedFeature
from ...osm.options import FetchSolarOptions


@job(FetchSolarOptions)
def fetch_solar(options: FetchSolarOptions, progress: Progress) -> list[TaggedFeature]:
    """Write OpenStreetMap's PV features that intersect an area. A failed download resumes.

    Returns: Each feature once, with its OpenStreetMap id, its geometry and its tags.
    """
    return update_solar_file(options, progress)
