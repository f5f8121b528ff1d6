"""Kills, a full disk, and a real Dask cluster."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import rasterio
from distributed import Client, LocalCluster

from earthpv_qgis.classifier.score_store import ScoreStore
from earthpv_qgis.core.errors import InputError
from earthpv_qgis.workflows.fetching.composite import build_composite
from earthpv_qgis.workflows.score import score_region
from tests.helpers import make_noisy_image, read_scores
from tests.scenes import make_catalogue_handler
from tests.test_composite import AREA, SEASON, write_scenes


def start_scoring(town, directory, preamble=""):
    inputs = [str(path) for path in (town.buildings, town.composites, town.model, directory)]
    script = f"from earthpv_qgis.workflows.score import score_region\n{preamble}\n"
    script += f"print(flush=True)\nscore_region(*{inputs})"
    process = subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    process.stdout.readline()
    return process


def assert_resumes(town, directory):
    with contextlib.suppress(InputError):
        ScoreStore.open(directory)
        assert read_scores(directory).equals(read_scores(town.scores))
    score_region(town.buildings, town.composites, town.model, directory)
    assert read_scores(directory).equals(read_scores(town.scores))
    assert not list(directory.glob(".draft*"))


@pytest.mark.parametrize("seed", range(4))
def test_scoring_resumes_after_a_kill_at_a_random_time(town, tmp_path, seed):
    process = start_scoring(town, tmp_path)
    time.sleep(np.random.default_rng(seed).uniform(0.02, 0.25))
    process.kill()
    process.communicate()
    assert_resumes(town, tmp_path)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a file size limit")
def test_scoring_resumes_after_a_full_disk(town, tmp_path):
    process = start_scoring(
        town, tmp_path, "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (500_000,) * 2)"
    )
    assert "File too large" in process.communicate()[1] and not list(tmp_path.glob("*.parquet"))
    assert_resumes(town, tmp_path)


def test_changed_imagery_between_resumes_is_scored_again(town, tmp_path):
    tiles = shutil.copytree(town.composites, tmp_path / "tiles")
    score_region(town.buildings, tiles, town.model, tmp_path / "out")
    with rasterio.open(min(tiles.glob("*.tif")), "r+") as file:
        file.write(file.read(1) + 50, 1)
    for name in ("out", "fresh"):
        score_region(town.buildings, tiles, town.model, tmp_path / name, allow_other_recipe=True)
    assert read_scores(tmp_path / "out").equals(read_scores(tmp_path / "fresh"))
    assert not read_scores(tmp_path / "out").equals(read_scores(town.scores))


@pytest.fixture(scope="module")
def cluster():
    options = dict(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        preload=["earthpv_qgis"],
    )
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


def test_dask_scores_identically_although_a_worker_is_killed(cluster, town, run, tmp_path):
    def install_kill_hook(marker):
        from earthpv_qgis.classifier import score_store

        write = score_store.write_cell

        def write_cell(*arguments):
            with contextlib.suppress(FileExistsError):
                marker.mkdir()
                os.kill(os.getpid(), signal.SIGKILL)
            write(*arguments)

        score_store.write_cell = write_cell
        return "qgis" in sys.modules

    assert not any(cluster.run(install_kill_hook, tmp_path / "died").values())
    inputs = dict(BUILDINGS=town.buildings, COMPOSITE_FOLDER=town.composites, MODEL=town.model)
    run("scoreregion", **inputs, SCHEDULER=cluster.scheduler.address, OUTPUT=tmp_path / "out")
    assert (tmp_path / "died").exists()
    assert read_scores(tmp_path / "out").equals(read_scores(town.scores))
    assert json.loads((tmp_path / "out" / "manifest.json").read_text())["complete"]


def test_dask_composites_identically(cluster, server, tmp_path):
    scenes = write_scenes(tmp_path, [make_noisy_image(60, n) for n in range(3)])
    server.answer = make_catalogue_handler(tmp_path, scenes)
    images = []
    for name, scheduler in (("local", None), ("dask", cluster.scheduler.address)):
        build_composite(AREA, *SEASON, tmp_path / name, catalogue=server.url, scheduler=scheduler)
        images.append(next((tmp_path / name).glob("*.tif")).read_bytes())
    assert images[0] == images[1]
