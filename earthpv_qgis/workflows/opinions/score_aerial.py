"""The job that scores roofs on aerial imagery."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...core.jobs import job
from ...core.progress import Progress
from ...cross_checks.aerial.scoring import score_buildings
from ...cross_checks.options import ScoreAerialOptions

if TYPE_CHECKING:
    from geopandas import GeoDataFrame


@job(ScoreAerialOptions)
def score_aerial(options: ScoreAerialOptions, progress: Progress) -> GeoDataFrame:
    """Score each footprint for PV on aerial imagery.

    Returns: The footprints with `p_aerial` and `unfamiliar`, which are empty without imagery, and
    with `kwp_at_stake` if they have scores. `attrs["finding"]` is the `Finding`.
    """
    return score_buildings(options, progress).to_geodataframe(options.buildings)
