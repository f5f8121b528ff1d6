"""Tests the zip in a clean QGIS profile, and the wheel without QGIS."""

import compileall
import configparser
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from earthpv_qgis.study.study import Study
from earthpv_qgis.study.years import read_years
from tests.helpers import (
    UTM,
    make_box,
    make_flat_image,
    make_import_blocker,
    read_scores,
    write_raster,
    write_vector,
)
from tools.package import build_package


@pytest.fixture(scope="module")
def plugin_zip(tmp_path_factory):
    return build_package(tmp_path_factory.mktemp("dist"))


def install_archive(archive, directory):
    """Extract and byte-compile `archive`, so that its subprocesses need not compile it again."""
    zipfile.ZipFile(archive).extractall(directory)
    assert compileall.compile_dir(directory, quiet=1)
    return directory


@pytest.fixture(scope="module")
def plugins_directory(plugin_zip, tmp_path_factory):
    home = tmp_path_factory.mktemp("profile")
    return install_archive(plugin_zip, home / "profiles" / "default" / "python" / "plugins")


@pytest.fixture(scope="module")
def qgis_process(plugins_directory):
    home = plugins_directory.parents[3]
    environment = os.environ | {
        "QGIS_CUSTOM_CONFIG_PATH": str(home),
        "QT_QPA_PLATFORM": "offscreen",
    }

    def run_command(*arguments):
        process = subprocess.run(
            ["qgis_process", *arguments], env=environment, cwd=home, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr + process.stdout
        return process.stdout

    def run_algorithm(name, **parameters):
        algorithm = name if isinstance(name, Path) else f"earthpv:{name}"
        arguments = (f"{key}={value}" for key, value in parameters.items())
        return json.loads(run_command("--json", "run", algorithm, "--", *arguments))["results"]

    run_command("plugins", "enable", "earthpv_qgis")
    return run_algorithm


def test_the_zip_follows_the_plugin_repositorys_rules(plugin_zip):
    names = zipfile.ZipFile(plugin_zip).namelist()
    assert {"earthpv_qgis/metadata.txt", "earthpv_qgis/LICENSE"} < set(names)
    assert not [name for name in names if name.endswith((".pyc", ".so")) or "/." in name]
    assert plugin_zip.stat().st_size < 25e6 and all(n.startswith("earthpv_qgis/") for n in names)
    metadata = configparser.ConfigParser()  # it rejects a bare %, as the repository does
    metadata.read_string(zipfile.ZipFile(plugin_zip).read("earthpv_qgis/metadata.txt").decode())
    general = dict(metadata["general"])
    required = "name qgisminimumversion description about version author email repository tracker"
    assert all(general[key] for key in required.split()) and general["qgismaximumversion"] == "4.99"
    assert f"earthpv_qgis/{general['icon']}" in names and not [n for n in names if "_rc." in n]


def test_qgis_process_runs_the_pipeline(qgis_process, town, tmp_path):
    inputs = {"BUILDINGS": town.buildings, "COMPOSITE_FOLDER": town.composites}
    qgis_process("scoreregion", **inputs, MODEL=town.model, OUTPUT=tmp_path / "scores")
    result = qgis_process(
        "capacity",
        SCORES=tmp_path / "scores",
        TRAINING=town.training,
        WEIGHTING="score",
        OUTPUT=tmp_path / "mwp",
    )
    assert result["BEST_MWP"] == pytest.approx(town.world.panel_area_m2.sum() * 0.18e-3, rel=0.2)


def test_real_footprints_score_alike_on_both_real_images(run, shared_data, town, tmp_path):
    scores = []
    for image in ("s2_10band_utm16n.tif", "s2_original_11band_4326.tif"):
        inputs = {
            "BUILDINGS": shared_data / "chicago" / "buildings_osm.parquet",
            "COMPOSITE": shared_data / "chicago" / image,
        }
        run("scoreregion", **inputs, MODEL=town.model, OUTPUT=tmp_path / image)
        scores.append(read_scores(tmp_path / image))
    # 1,587 features have 1,592 parts, of which 100 lie under a larger one.
    assert len(scores[0]) == 1492 and scores[0].building_id.equals(scores[1].building_id)
    assert scores[0].sppi.corr(scores[1].sppi) > 0.9


@pytest.fixture(scope="module")
def site_directory(plugin_zip, tmp_path_factory):
    """The installed wheel, without QGIS or the learning extra."""
    site = install_archive(next(plugin_zip.parent.glob("*.whl")), tmp_path_factory.mktemp("site"))
    assert (site / "earthpv_qgis" / "py.typed").exists()
    (scripts,) = site.glob("*.dist-info/entry_points.txt")
    assert "earthpv = earthpv_qgis.__main__:main" in scripts.read_text()
    (site / "qgis.py").write_text("raise ImportError('no QGIS here')")
    (site / "sitecustomize.py").write_text(make_import_blocker(LEARNING_MODULES))
    return site


@pytest.fixture
def command_line(site_directory, tmp_path):
    environment = os.environ | {"PYTHONPATH": str(site_directory)}

    def run_command(*arguments):
        command = [sys.executable, "-m", "earthpv_qgis", *arguments]
        return subprocess.check_output(command, env=environment, cwd=tmp_path, text=True)

    return run_command


def test_the_wheel_runs_a_study_without_qgis(command_line, town, town_study):
    stdout = command_line("run", town_study.folder)
    summary = json.loads((town_study.folder / "capacity" / "summary.json").read_text())
    mwp = summary["best_mwp"]["estimate"]
    assert mwp == pytest.approx(town.world.panel_area_m2.sum() * 0.18e-3, rel=0.2)
    assert f"{mwp:.3g} MWp" in stdout


def test_the_wheel_runs_the_demo_without_qgis(command_line, tmp_path):
    stdout = command_line("demo", "study", "--opinions")
    assert "roofs changed toward PV" in stdout and "needs the learning extra" in stdout
    truth = json.loads((tmp_path / "study" / "truth.json").read_text())["mwp"]
    best = json.loads((tmp_path / "study" / "capacity" / "summary.json").read_text())["best_mwp"]
    assert best["low"] < truth < best["high"] and f"{truth:.1f} MWp (simulated)" in stdout
    baseline, current = read_years(Study.open(tmp_path / "study"))
    growth = json.loads((tmp_path / "study" / "truth.json").read_text())["growth"]
    added = current["growth"]["added_m2"]
    assert added["low"] < growth["added_m2"] < added["high"]
    assert (baseline["date"], current["growth"]["date"]) == (growth["before_date"], growth["date"])
    # Three quadrats were mapped on the baseline imagery, which moves the total's effective date.
    assert "2025-12-01" < current["date"] < growth["date"]
    (tmp_path / "study").rename(tmp_path / "moved")
    second_stdout = command_line("run", "moved")
    assert f"{best['estimate']:.3g} MWp" in second_stdout and "Trained" not in second_stdout


def test_the_processing_model_runs_the_pipeline(qgis_process, village, tmp_path):
    model = Path(__file__).parents[1] / "resources" / "models" / "earthpv-chain.model3"
    inputs = {
        "QUADRATS": village.quadrats,
        "PV": village.pv,
        "BUILDINGS": village.buildings,
        "COMPOSITE_FOLDER": village.composites,
    }
    qgis_process(
        model, **inputs, **{name: tmp_path / name for name in ("training", "scores", "capacity")}
    )
    assert (
        json.loads((tmp_path / "capacity" / "summary.json").read_text())["best_mwp"]["estimate"] > 0
    )


RUN_ALL_ALGORITHMS_SCRIPT = """
import json, os, sys
from qgis.core import *
from qgis.testing import start_app
from qgis.testing.mocked import get_iface
app = start_app()
exec(sys.argv[1])
before = set(sys.modules)
import earthpv_qgis
plugin = earthpv_qgis.classFactory(get_iface())
plugin.initGui()
new = {name.partition(".")[0] for name in set(sys.modules) - before}
logs = {"loaded": sorted(new - sys.stdlib_module_names - {"qgis", "PyQt5"})}
plugin.show_dock()
for algorithm in plugin.provider.algorithms():
    files = dict(source="a.gpkg", raster="a.tif", file=".", multilayer=["a.gpkg"], string="no")
    definitions = algorithm.parameterDefinitions()
    values = {d.name(): files.get(d.type(), d.defaultValue()) for d in definitions}
    values |= {"OUTPUT": "a.tif/out.gpkg", "GSD": 0.2}  # nothing can be fetched or written
    if algorithm.name() == "createdemo":
        values["SEED"] = -1  # fail after the imports, but before the simulation
    if algorithm.name() == "explainlandcover":
        values["OUTPUT"] = "out.gpkg"  # it checks its output before it loads PyTorch
    algorithm.run(values, QgsProcessingContext(), feedback := QgsProcessingFeedback())
    logs[algorithm.name()] = feedback.textLog()
print(json.dumps(logs), flush=True)
os._exit(0)
"""
LEARNING_MODULES = "torch torchvision timm kymatio pywt safetensors huggingface_hub"


def run_without_packages(packages, plugins_directory, directory):
    (directory / "earthpv_qgis").symlink_to(plugins_directory / "earthpv_qgis")
    write_vector(directory / "a.gpkg", [make_box(0, 0, 9, 9)], UTM)
    write_raster(directory / "a.tif", make_flat_image())
    stdout = subprocess.check_output(
        [sys.executable, "-c", RUN_ALL_ALGORITHMS_SCRIPT, make_import_blocker(packages)],
        cwd=directory,
    )
    return json.loads(stdout.splitlines()[-1])


def test_with_only_numpy_the_plugin_loads_and_algorithms_name_missing_packages(
    plugins_directory, tmp_path
):
    absent = "scipy shapely pandas pyarrow pyogrio pyproj rasterio jinja2 requests matplotlib"
    logs = run_without_packages(
        f"{absent} dateutil PIL {LEARNING_MODULES}", plugins_directory, tmp_path
    )
    assert logs.pop("loaded") == ["earthpv_qgis"] and len(logs) == 27
    assert not {name: log for name, log in logs.items() if "needs the Python package" not in log}


def test_only_the_models_need_the_learning_extra(plugins_directory, tmp_path):
    logs = run_without_packages(LEARNING_MODULES, plugins_directory, tmp_path)
    dependent_algorithms = {name for name, log in logs.items() if "needs the Python package" in log}
    assert dependent_algorithms == {
        "trainchange",
        "trainlandcover",
        "explainlandcover",
        "trainaerial",
        "scoreaerial",
        "shiftbenchmark",
    }
