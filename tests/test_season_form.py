"""Tests fetching a season from the dock, against a loopback catalogue."""

import pytest
import shapely

from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.gui.results.season_form import SeasonForm
from earthpv_qgis.imagery import budget
from earthpv_qgis.study import inputs
from earthpv_qgis.study.pipeline import Pipeline
from earthpv_qgis.study.snapshot import open_snapshot
from earthpv_qgis.study.study import Study
from tests.test_dock import window as window
from tests.test_download import SEASON, count_block_requests
from tests.test_download import towns as towns


def run_imagery_step(study):
    with open_snapshot(study) as snapshot:
        Pipeline(study, snapshot).run_steps(["imagery"], SILENT)


@pytest.fixture
def study(server, towns, tmp_path):
    study = Study.create(tmp_path / "study")
    inputs.set_area(study, towns[0]["area"])
    inputs.set_input(study, "buildings", towns[0]["buildings"])
    request = {"first_day": SEASON[0], "last_day": SEASON[1], "catalogue": server.url}
    inputs.schedule_download(study, "imagery", request)
    return study


def test_size_and_coverage_are_shown_before_a_budget_is_accepted(window, study, server):
    dock = window.open_study(study, shapely.box(73, 30, 73.2, 30.2).bounds)
    form = SeasonForm(dock, dock.workspace).open_modal()
    form.ok_button.click()
    window.wait_until_idle()
    assert f"About {3 * budget.BLOCK_BYTES / 1e6:.0f} MB" in form.size_label.text()
    assert "100.0% of the roof area" in form.size_label.text()
    form.budget.setValue(0.01)
    assert not form.size_label.text()
    form.ok_button.click()
    window.wait_until_idle()
    assert "70.0% of the roof area" in form.size_label.text()
    assert (
        not count_block_requests(server) and "max_gb" not in study.read_settings().fetch["imagery"]
    )
    form.ok_button.click()
    window.wait_until_idle()
    run_imagery_step(Study.open(study.folder))
    assert len(count_block_requests(server)) == 11


def test_each_season_gets_its_own_directory(study, server):
    first = study.read_settings().fetch["imagery"] | {"max_gb": 0.01}
    for request, suffix in ((first, ""), (first | {"last_day": "2022-06-30"}, "-2"), (first, "")):
        server.requests.clear()
        inputs.schedule_download(study, "imagery", request)
        run_imagery_step(study)
        assert study.get_input("imagery").endswith(f"composites{suffix}")
    assert not count_block_requests(server)
