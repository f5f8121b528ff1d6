"""The jobs that add spectra or scores to every feature of a layer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..classifier.layer_scoring import annotate_scores, annotate_spectra
from ..classifier.options import RoofSpectraOptions, ScoreLayerOptions
from ..core.jobs import job
from ..core.progress import Progress

if TYPE_CHECKING:
    from geopandas import GeoDataFrame


@job(RoofSpectraOptions)
def roof_spectra(options: RoofSpectraOptions, progress: Progress) -> GeoDataFrame:
    """Add each footprint's area and its mean reflectance in ten bands.

    Returns: The input, in order, with `roof_area_m2`, `valid_fraction`, `b02_mean` to `b12_mean`
    and `sppi`. The means are missing where less than half of a roof has imagery.
    """
    return annotate_spectra(options, progress, with_fields=True).to_geodataframe(options.buildings)


@job(ScoreLayerOptions)
def score_layer(options: ScoreLayerOptions, progress: Progress) -> GeoDataFrame:
    """Add to each footprint the probability that it carries PV.

    Returns: The input, in order, with `p_roofclf`, `sppi` and `flagged`, which are missing without
    imagery.
    """
    return annotate_scores(options, progress, with_fields=True).to_geodataframe(options.buildings)
