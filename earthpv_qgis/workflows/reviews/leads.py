"""The `export_leads` job."""

from ...core.jobs import job
from ...core.progress import Progress
from ...survey.leads import write_leads
from ...survey.options import ExportLeadsOptions


@job(ExportLeadsOptions)
def export_leads(options: ExportLeadsOptions, progress: Progress) -> int:
    """Write the highest-scoring flagged roofs that the map lacks, as line-by-line GeoJSON.

    Returns: The number of leads written.
    """
    return write_leads(options, progress)
