"""Fixtures that are built once per test run, however many xdist workers use them."""

import os
import pickle
import shutil

from earthpv_qgis.storage.atomic_write import acquire_lock

_BUILD_TIMEOUT_S = 600


def build_once(tmp_path_factory, name, build):
    """Return `build(directory)`, which the first worker calls and the others unpickle."""
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent
    directory, cache = root / name, root / f"{name}.pickle"
    with acquire_lock(root / f"{name}.lock", _BUILD_TIMEOUT_S):
        if not cache.exists():
            shutil.rmtree(directory, ignore_errors=True)  # left by a build that failed
            directory.mkdir()
            cache.write_bytes(pickle.dumps(build(directory)))
    return pickle.loads(cache.read_bytes())
