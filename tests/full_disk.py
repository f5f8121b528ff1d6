"""Run jobs on a nearly full disk, and print each outcome. A test starts this process.

The disk is a small tmpfs if the process may mount one, or else a limit on the size of files.
"""

import json
import os
import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from qgis.core import QgsVectorLayer

from benchmarks.session import start_qgis
from tests.writers import JOBS, hash_visible_files, shrink_workloads


@contextmanager
def limit_free_space(fraction, result, disk):
    """Leave free space on `disk` for only `fraction` of the files in `result`."""
    sizes = [path.stat().st_size for path in result.rglob("*") if path.is_file()]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with (disk / "ballast").open("wb") as filler:
        if disk.is_mount():
            free_bytes = int(fraction * sum(sizes))
            os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(disk).free - free_bytes)
        else:
            resource.setrlimit(resource.RLIMIT_FSIZE, (int(fraction * max(sizes)), limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        (disk / "ballast").unlink()


def main(inputs, results, disk, cases):
    run = start_qgis()
    shrink_workloads(pytest.MonkeyPatch())
    layer = QgsVectorLayer(str(inputs / "buildings.gpkg"))
    errors = []  # kept, as a log or a console keeps them
    for name, fraction in cases:
        job, directory = JOBS[name], disk / "out"
        if job.rerun is None:
            job.prepare_output(inputs, directory)
        else:
            shutil.copytree(results / name, directory)
        arguments = job.build_parameters(inputs, directory, is_rerun=True)
        if job.algorithm == "scorelayer":
            arguments["BUILDINGS"] = layer
        before, message = hash_visible_files(directory), None
        try:
            with limit_free_space(fraction, results / name, disk):
                run(job.algorithm, **arguments)
        except Exception as error:
            errors.append(error)
            message = str(error)
        after = hash_visible_files(directory)
        outcome = {
            "name": name,
            "error": message,
            "changed": sorted({file for file, _ in before.items() ^ after.items()}),
            "staging": [path.name for path in directory.rglob(".draft-*")],
        }
        print("OUTCOME", json.dumps(outcome), flush=True)
        shutil.rmtree(directory)


if __name__ == "__main__":
    *directories, cases, method = sys.argv[1:]
    if method == "tmpfs":
        subprocess.check_call(["mount", "-t", "tmpfs", "-o", "size=96m", "tmpfs", directories[-1]])
    main(*map(Path, directories), json.loads(cases))
    os._exit(0)  # QGIS is not shut down
