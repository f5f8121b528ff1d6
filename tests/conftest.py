"""Fixtures that several test modules use, and the stub that replaces chart rendering."""

import gc
import os
import shutil
import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
from hypothesis import settings

from benchmarks.reviewers import rate_review
from earthpv_qgis import classFactory
from earthpv_qgis.storage import charts
from earthpv_qgis.study.study import Study
from earthpv_qgis.survey.repository import Review
from earthpv_qgis.workflows.demo import create_demo
from earthpv_qgis.workflows.reviews.draw import draw_review
from earthpv_qgis.workflows.study.run import run_study
from tests import windows_mode
from tests.josm_window import compile_driver
from tests.osm_server import OsmServer
from tests.servers import Server
from tests.shared_fixtures import build_once
from tests.towns import add_town, build_town

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")
RENDER_SVG = charts._render_svg


def pytest_addoption(parser):
    parser.addoption(
        "--windows",
        choices=["default", "all", "none"],
        default="default",
        help="the tests to run under Windows' rules; default: tests/windows_mode.py lists them",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    selection = config.getoption("windows")
    for item in items:
        is_listed = item.path.stem.removeprefix("test_").startswith(windows_mode.MODULE_PREFIXES)
        if selection == "all" or (selection == "default" and is_listed):
            item.add_marker("windows")


@pytest.fixture(autouse=True)
def apply_windows_rules(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("windows"):
            request.getfixturevalue("qgis_app")
            is_network_drive = not request.node.get_closest_marker("local_disk")
            with windows_mode.apply_rules(patch, tmp_path_factory.getbasetemp(), is_network_drive):
                yield
        else:
            yield


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item):
    """Remove the standard streams here, because pytest sets them again after the fixtures."""
    with pytest.MonkeyPatch.context() as patch:
        if item.get_closest_marker("windows") and "capsys" not in item.fixturenames:
            windows_mode.remove_standard_streams(patch)
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def stub_fsync():
    """Skip the wait for the disk. test_file_operations.py checks what is flushed, and when."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(scope="session", autouse=True)
def isolate_user_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EARTHPV_CACHE", str(tmp_path_factory.mktemp("user-cache")))
        yield


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks through all that the tests imported


@pytest.fixture(scope="session", autouse=True)
def stub_charts():
    """Run the plotting code on mock axes: matplotlib takes longer than most jobs under test."""

    def render_svg(draw, *labels):
        draw(MagicMock())
        return b"<svg/>"

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(charts, "_render_svg", render_svg)
        yield


@pytest.fixture(autouse=True)
def render_marked_charts(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("plots"):
            patch.setattr(charts, "_render_svg", RENDER_SVG)
        yield


@pytest.fixture(scope="session")
def shared_data():
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the directory of real public files, ../shared/data, is absent")
    return directory


@pytest.fixture(scope="session")
def town(tmp_path_factory):
    """A simulated town across a cell edge, trained on and scored. Tests must not change it."""

    def build(directory):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(charts, "_render_svg", RENDER_SVG)
            return build_town(directory, (73.05, 30.52, 73.15, 30.58), [14_000, 20_000], 14)

    return build_once(tmp_path_factory, "town", build)


@pytest.fixture(scope="session")
def village(tmp_path_factory):
    """Like `town`, with 3,000 roofs: for tests that do not depend on the classifier's skill."""
    shape = (73.075, 30.52, 73.125, 30.56), [1400, 1600], 8
    return build_once(tmp_path_factory, "village", lambda path: build_town(path, *shape))


@pytest.fixture(scope="session")
def demo_directory(tmp_path_factory):
    def build_demo(directory):
        create_demo(directory, review=False)
        run_study(directory)
        return directory

    return build_once(tmp_path_factory, "demo", build_demo)


@pytest.fixture
def demo(demo_directory, tmp_path):
    """A copy of the demo without its review, which has been run."""
    return Study.open(shutil.copytree(demo_directory, tmp_path / "demo"))


@pytest.fixture(scope="session")
def run(qgis_app, qgis_processing):
    """Run an EarthPV algorithm through Processing."""
    plugin = classFactory(None)
    plugin.initProcessing()

    def run(name, feedback=None, **arguments):
        arguments = {key: str(v) if isinstance(v, Path) else v for key, v in arguments.items()}
        return sys.modules["processing"].run(f"earthpv:{name}", arguments, feedback=feedback)

    run.plugin = plugin
    yield run
    gc.collect()  # a layer that a caught error still holds must go before QGIS does


@pytest.fixture(autouse=True)
def unset_default_overpass(request):
    """The dock pulls marks on a timer, which must never reach the real server."""
    with pytest.MonkeyPatch.context() as patch:
        if "qgis_app" in request.fixturenames:
            patch.setattr("earthpv_qgis.gui.overpass_setting.OVERPASS", "")
        yield


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("earthpv_qgis.storage.http.INITIAL_BACKOFF_S", 0.001)
    monkeypatch.setattr("earthpv_qgis.storage.http.BUSY_BACKOFF_S", 0.002)
    server = Server()
    yield server
    server.close()


@pytest.fixture
def osm(server):
    """OpenStreetMap's API and Overpass on loopback. `server` shortens the retry delays."""
    osm_server = OsmServer()
    yield osm_server
    osm_server.close()


@pytest.fixture(scope="session")
def josm_driver(tmp_path_factory):
    return build_once(tmp_path_factory, "josm_driver", compile_driver)


@pytest.fixture
def study(tmp_path):
    return Study.create(tmp_path / "study")


@pytest.fixture
def town_study(town, study):
    """A study of the town with all its quadrats declared, not yet run."""
    return add_town(study, town)


@pytest.fixture
def review(town, tmp_path):
    draw_review(town.scores, town.training, tmp_path / "review", pv=town.pv, roofs=400, seed=1)
    return Review.open(tmp_path / "review")


@pytest.fixture(scope="session")
def rated_review(town, tmp_path_factory):
    """The directory of `review` after all its ratings, without errors. Tests must not change it."""

    def build(directory):
        draw_review(town.scores, town.training, directory / "review", pv=town.pv, roofs=400, seed=1)
        rate_review(directory / "review", town.truth, np.random.default_rng(0))
        return directory / "review"

    return build_once(tmp_path_factory, "rated_review", build)


@pytest.fixture
def skip_josm_batches(monkeypatch):
    """Write only the spreadsheets of a review. Its JOSM files take a third of the time."""
    monkeypatch.setattr("earthpv_qgis.survey.clients.josm.write_osm_batches", lambda *_: None)
