"""The source tree of an earlier commit, and subprocesses that import `earthpv_qgis` from a tree."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BASELINE_COMMIT = "a712b3d"
FIRST_RELEASE = "8830aa5"


class MissingInputError(SystemExit):
    """A benchmark's commit or data is absent. It exits with the message; its test is skipped."""


def export_commit(commit=BASELINE_COMMIT):
    """Return build/commits/`commit`, which holds that tree without benchmarks, tests and tools."""
    tree = ROOT / "build" / "commits" / commit
    if tree.exists():
        return tree
    command = ["git", "archive", commit, "--", ".", ":!benchmarks", ":!tests", ":!tools"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        raise MissingInputError(
            f"This benchmark compares with commit {commit}, which the git history of {ROOT} lacks. "
            "Use a full clone, or run `git fetch --unshallow`."
        )
    tree.parent.mkdir(parents=True, exist_ok=True)
    staging_directory = Path(tempfile.mkdtemp(dir=tree.parent))
    subprocess.run(["tar", "-x", "-C", staging_directory], input=archive.stdout, check=True)
    return staging_directory.rename(tree)


def run_in_tree(tree, module, **arguments):
    """Run the working tree's `module` on the `earthpv_qgis` of `tree`, and return its result.

    `module` gets `arguments` as JSON in `sys.argv[1]`, and prints JSON as its last line.
    """
    search_path = [str(tree), str(ROOT), *filter(None, sys.path[1:])]
    output = subprocess.check_output(
        [sys.executable, "-P", "-m", module, json.dumps(arguments, default=str)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(search_path)},
    )
    return json.loads(output.splitlines()[-1])
