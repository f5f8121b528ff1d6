"""Tests the public Python API."""

import ast
import inspect
import io
import logging
import re
import shutil
import subprocess
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import geopandas as gpd
import pandas as pd
import pytest

import earthpv_qgis
from earthpv_qgis import EarthPVWarning, InputError, Progress
from earthpv_qgis.__main__ import main
from earthpv_qgis.core import console
from earthpv_qgis.core.job_options import JobOptions
from earthpv_qgis.core.jobs import job
from earthpv_qgis.provider.provider import ALGORITHMS
from tests.towns import add_town

ROOT = Path(__file__).parents[1]
FIRST_RELEASE = """
    demo.create_demo fetching.buildings.fetch_buildings fetching.composite.build_composite
    quadrats.suggest.suggest_quadrats fetching.solar.fetch_solar quadrats.check.check_quadrats
    quadrats.share.import_quadrats spectra.roof_spectra train.train spectra.score_layer
    score.score_region capacity.capacity compare.compare_scores reviews.draw.draw_review
    reviews.review.import_review weighting_test.compare_weightings reviews.leads.export_leads
    opinions.detect_change.detect_change opinions.train_change.train_change
    opinions.audit.audit_labels opinions.ndvi.ndvi_series opinions.train_land_cover.train_land_cover
    opinions.explain_land_cover.explain_land_cover opinions.train_aerial.train_aerial
    opinions.score_aerial.score_aerial opinions.shift_benchmark.shift_benchmark
"""
FIRST_EXAMPLE = """
from earthpv_qgis.workflows.capacity import capacity
from earthpv_qgis.workflows.score import score_region
from earthpv_qgis.workflows.train import train

quadrats, pv = (f"earthpv-demo/study.gpkg|layername={name}" for name in ("quadrats", "pv"))
inputs = "earthpv-demo/buildings.gpkg", "earthpv-demo/composites"
train(quadrats, pv, *inputs, "out/training")
score_region(*inputs, "out/training/model.json", "out/scores")
print(capacity("out/scores", "out/training", "out/capacity", pv=pv)["best_mwp"])
"""
JOBS = [name for name in earthpv_qgis.__all__ if name.islower()]


def test_every_algorithm_is_a_function_of_the_package():
    assert {algorithm.JOB for algorithm in ALGORITHMS} <= set(JOBS)


@pytest.mark.parametrize("path", FIRST_RELEASE.split())
def test_the_first_releases_paths_name_the_same_functions(path):
    module, name = f"earthpv_qgis.workflows.{path}".rsplit(".", 1)
    function = getattr(earthpv_qgis, name)
    assert function.__module__ == module and function is getattr(sys.modules[module], name)


def test_type_checkers_see_what_is_imported_lazily():
    tree = ast.parse(inspect.getsource(earthpv_qgis))
    block = next(node for node in tree.body if isinstance(node, ast.If))
    modules = {alias.name: node.module for node in block.body if node.level for alias in node.names}
    assert modules == earthpv_qgis._MODULES and sorted(modules) == sorted(earthpv_qgis.__all__)
    assert all(getattr(earthpv_qgis, name).__doc__ for name in earthpv_qgis.__all__)
    assert not hasattr(earthpv_qgis, "trian") and "train" in dir(earthpv_qgis)


def test_importing_the_package_loads_none_of_it():
    script = "import earthpv_qgis, sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert not [name for name in loaded if name.startswith(("earthpv_qgis.", "pandas", "qgis"))]


def test_the_command_states_its_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"earthpv {earthpv_qgis.__version__}\n"


def install_as_demo(town, study, monkeypatch):
    """Provide `town` under the demo's file names, since it is many times smaller."""
    monkeypatch.chdir(study.folder.parent)
    directory = add_town(study, town).folder.rename("earthpv-demo")
    shutil.copytree(town.composites, directory / "composites")
    gpd.read_parquet(town.buildings).to_file(directory / "buildings.gpkg", SPATIAL_INDEX=False)


@pytest.mark.filterwarnings("ignore:.* await a second look")
def test_the_python_page_runs(village, study, monkeypatch, skip_josm_batches):
    install_as_demo(village, study, monkeypatch)
    namespace = {}
    page = (ROOT / "docs" / "python.md").read_text("utf-8")
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        if "import_review" in example:
            sheet = "out/review/tiles/verdicts.csv"
            rows = pd.read_csv(sheet, dtype=str)
            rows["earthpv:verdict"] = "no"
            rows.loc[::10, ["earthpv:verdict", "earthpv:pv_m2"]] = "yes", "5"
            rows.to_csv(sheet, index=False)
        exec(example, namespace)
    assert len(namespace["scored"]) == 2000 and namespace["scored"].crs == 32643
    assert namespace["summary"]["best_mwp"]["estimate"] > 0


def test_the_first_releases_example_runs(town, study, monkeypatch, capsys):
    install_as_demo(town, study, monkeypatch)
    exec(FIRST_EXAMPLE, {})
    best_mwp = ast.literal_eval(capsys.readouterr().out)
    assert best_mwp["low"] < town.world.panel_area_m2.sum() * 0.18e-3 < best_mwp["high"]


@dataclass(frozen=True)
class ReportOptions(JobOptions):
    fails: bool = False


@job(ReportOptions)
def report_progress(options, progress) -> None:
    progress.report(0.5)
    progress.say("Half way.")
    progress.warn("Look again.")
    if options.fails:
        raise InputError("No.")


def test_warnings_point_at_the_callers_line_and_messages_are_logged(caplog):
    with caplog.at_level(logging.INFO), pytest.warns(EarthPVWarning, match="Look again") as caught:
        report_progress()
    assert caught[0].filename == __file__ and caplog.messages == ["Half way."]


def test_a_custom_progress_receives_all_reports():
    reports = []
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        report_progress(
            progress=Progress(on_fraction=reports.append, say=reports.append, warn=reports.append)
        )
    assert reports == [0.5, "Half way.", "Look again."]


@pytest.mark.filterwarnings("ignore:Look again")
@pytest.mark.parametrize("environment", ["terminal", "notebook", "pipe", "qgis"])
def test_the_progress_bar_shows_only_in_interactive_sessions(environment, monkeypatch):
    stderr = io.StringIO()
    stderr.isatty = lambda: environment in ("terminal", "qgis")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stderr)
        patch.setattr(console, "_BAR_DELAY_S", 0)
        if environment != "qgis":
            patch.delitem(sys.modules, "qgis.core")
        if environment == "notebook":
            patch.setitem(sys.modules, "ipykernel", None)
        report_progress()
        with pytest.raises(InputError):
            report_progress(fails=True)
    assert stderr.getvalue().count("report_progress: 100%") == (
        environment in ("terminal", "notebook")
    )
