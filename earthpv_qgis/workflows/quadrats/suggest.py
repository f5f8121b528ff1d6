"""Suggest where to map next."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...core.jobs import job
from ...core.progress import Progress
from ...labels.options import SuggestQuadratsOptions
from ...storage.annotated_layer import as_geodataframe
from ...study.quadrat_suggestions import suggest_sites

if TYPE_CHECKING:
    from geopandas import GeoDataFrame


@job(SuggestQuadratsOptions)
def suggest_quadrats(options: SuggestQuadratsOptions, progress: Progress) -> GeoDataFrame:
    """Propose squares to map next, by default at random with probabilities by predicted PV.

    Returns: A row per square, with `name`, `buildings` and `density_per_km2`. Random ones have
    their `probability`, and widening ones their `buildings_gained`.
    """
    return as_geodataframe(suggest_sites(options, progress))
