"""The job that builds a seasonal ten-band composite for each cell of an area."""

from ...core.jobs import job
from ...core.progress import Progress
from ...imagery.compositing import CompositesManifest, compose_area
from ...imagery.options import BuildCompositeOptions


@job(BuildCompositeOptions)
def build_composite(options: BuildCompositeOptions, progress: Progress) -> CompositesManifest:
    """Make one cloud-free, ten-band GeoTIFF per cell from a season's clearest Sentinel-2 days.

    Returns: With `estimated_bytes`, `downloaded_bytes`, and `share_bought` of the roof area.
    """
    return compose_area(options, progress)
