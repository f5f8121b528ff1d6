"""The job that scores every building of a region."""

from ..classifier.options import ScoreRegionOptions
from ..classifier.region_scoring import ScoresManifest, score_buildings
from ..core.jobs import job
from ..core.progress import Progress


@job(ScoreRegionOptions)
def score_region(options: ScoreRegionOptions, progress: Progress) -> ScoresManifest:
    """Score every building of a town or a country, into one GeoParquet file per cell.

    Returns: The counts of `buildings`, `scored` and `flagged` roofs, in all and for each of
    `cells`.
    """
    return score_buildings(options, progress)
