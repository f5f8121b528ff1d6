"""The job that finds quadrat roofs whose panels are newer than their mapping imagery."""

from ...core.jobs import job
from ...core.progress import Progress
from ...cross_checks.change.label_audit import AuditSummary, run_label_audit
from ...cross_checks.options import AuditLabelsOptions


@job(AuditLabelsOptions)
def audit_labels(options: AuditLabelsOptions, progress: Progress) -> AuditSummary:
    """Find unlabelled quadrat roofs that changed toward PV since they were mapped.

    Returns: The content of summary.json. `finding` has the result in words, and `mwp_at_stake`: the
    capacity of the suspects if each has the mean panel cover of its size.
    """
    return run_label_audit(options, progress)
