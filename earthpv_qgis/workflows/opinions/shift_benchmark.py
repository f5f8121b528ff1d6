"""The job that benchmarks aerial detectors under domain shift."""

from ...core.jobs import job
from ...core.progress import Progress
from ...cross_checks.aerial.shift_benchmark import ShiftSummary, run_shift_benchmark
from ...cross_checks.options import ShiftBenchmarkOptions


@job(ShiftBenchmarkOptions)
def shift_benchmark(options: ShiftBenchmarkOptions, progress: Progress) -> ShiftSummary:
    """Measure the accuracy of aerial models under shifts of resolution, acquisition and location.

    Returns: The content of summary.json. `ranking` has a row per method, the most robust first, and
    `results` one per method and shift.
    """
    return run_shift_benchmark(options, progress)
