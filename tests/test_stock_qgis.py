"""Tests the plugin with only the packages that QGIS's own installers provide."""

import ast
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest.mock import Mock

import pytest

import earthpv_qgis
from earthpv_qgis.provider.packages import PACKAGES, Build, Feature, list_install_steps
from earthpv_qgis.storage.osm_files import build_osm_xml
from tests.helpers import (
    PV_TAGS,
    SQUARE,
    UTM,
    make_box,
    make_import_blocker,
    make_panel,
    write_vector,
)
from tools.package import ROOT, build_package

NEVER_BUNDLED = (
    "defusedxml pystac pystac_client dask distributed sklearn openpyxl torch torchvision timm "
    "kymatio pywt safetensors huggingface_hub geopandas tqdm"
)
MISSING_BY_BUILD = {"windows": f"rasterio {NEVER_BUNDLED}", "macos": NEVER_BUNDLED}


@pytest.fixture
def town(village):
    """Make `town_study` small: these tests do not depend on the classifier's skill."""
    return village


@pytest.mark.parametrize("build", ["windows", "macos"])
def test_mapping_reviewing_and_the_estimate_need_nothing_installed(build, town_study, tmp_path):
    with zipfile.ZipFile(build_package(tmp_path)) as plugin:
        plugin.extractall(tmp_path)
        assert not [name for name in plugin.namelist() if name.endswith((".bat", ".sh"))]
    town_study.folder.rename(tmp_path / "town")
    (tmp_path / "sitecustomize.py").write_text(make_import_blocker(MISSING_BY_BUILD[build]))
    (tmp_path / "quadrat.wkt").write_text(SQUARE.wkt)
    (tmp_path / "pv.osm").write_text(build_osm_xml([(make_panel(0).geometry, PV_TAGS)]))
    roofs = [make_box(x, y, 20, 20) for x in range(0, 600, 60) for y in range(0, 600, 60)]
    write_vector(tmp_path / "roofs.gpkg", roofs, UTM)
    script = shutil.copy(Path(__file__).with_name("stock_session.py"), tmp_path)
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    process = subprocess.run(
        [sys.executable, script, build],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert process.returncode == 0, process.stderr
    assert "declared 2 True" in process.stdout
    assert f"{20 * 12.5 * 0.18e-3:.3f}" in process.stdout
    assert "Missing: torch, torchvision, timm" in process.stdout
    assert ("Missing: rasterio" in process.stdout) == (build == "windows")
    assert ("scored True" in process.stdout) == (build == "macos")


@pytest.mark.parametrize("build", [Build.WINDOWS, Build.MACOS, Build.LINUX, Build.CONDA])
def test_pip_steps_never_install_a_second_gdal(build):
    pip_steps = [
        step
        for step in list_install_steps(PACKAGES, build)
        if "pip install" in step or "pip.main" in step
    ]
    pip_steps += (ROOT / "requirements.txt").read_text().split()
    unsafe = {package.name for package in PACKAGES if not package.is_pip_safe}
    assert pip_steps and not unsafe & {word for step in pip_steps for word in step.split()}
    required = {package.name for package in PACKAGES if package.feature is Feature.CORE}
    assert {*(ROOT / "requirements.txt").read_text().split()} == required - unsafe


def test_an_old_python_gets_a_message(monkeypatch):
    for name in ("__init__.py", "old_python.py"):
        source = (ROOT / "earthpv_qgis" / name).read_text()
        assert "|" not in ast.unparse(ast.parse(source, feature_version=(3, 9)))
    monkeypatch.setattr(earthpv_qgis.sys, "version_info", (3, 9, 5))
    earthpv_qgis.classFactory(iface := Mock()).initGui()
    monkeypatch.undo()
    assert "needs Python 3.10" in iface.messageBar().pushCritical.call_args[0][1]
