"""Times `score_region` in the source tree that `benchmarks.commits.run_in_tree` selects."""

import json
import sys
import tempfile
import time

from earthpv_qgis import Progress, score_region


def time_scoring(inputs, repeats):
    """Return the lowest wall and CPU time of `repeats` runs, in seconds."""
    times = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as directory:
            wall_start, cpu_start = time.perf_counter(), time.process_time()
            score_region(*inputs, directory, progress=Progress())
            times.append((time.perf_counter() - wall_start, time.process_time() - cpu_start))
    return [min(values) for values in zip(*times, strict=True)]


if __name__ == "__main__":
    print(json.dumps(time_scoring(**json.loads(sys.argv[1]))))
