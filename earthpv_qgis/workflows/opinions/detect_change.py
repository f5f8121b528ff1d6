"""The job that maps the change between two composites."""

from ...core.jobs import job
from ...core.progress import Progress
from ...cross_checks.change.detection import ChangeSummary, write_change_map
from ...cross_checks.options import DetectChangeOptions


@job(DetectChangeOptions)
def detect_change(options: DetectChangeOptions, progress: Progress) -> ChangeSummary:
    """Map the pixels that differ between two composites.

    Returns: The content of the .change.json file beside the map: the `finding` in words, and each
    scene's pixel counts.
    """
    return write_change_map(options, progress)
