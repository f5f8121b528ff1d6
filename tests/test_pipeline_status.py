"""A study's results are out of date exactly when the content of their inputs has changed."""

import os
import shutil
import sqlite3
from contextlib import closing

import geopandas as gpd
import pytest
import rasterio
from osgeo import gdal
from qgis.core import QgsVectorLayer

from earthpv_qgis.core.enums import Design
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.imagery.bands import BANDS
from earthpv_qgis.study.inputs import schedule_download, set_input
from earthpv_qgis.study.pipeline import draw_study_review, get_composite_dates, open_imagery
from earthpv_qgis.study.pipeline_status import StepStatus, plan_steps
from earthpv_qgis.study.step_sources import StepSource, describe_step_sources
from earthpv_qgis.study.study import Study
from earthpv_qgis.survey.repository import Review
from earthpv_qgis.workflows.study.run import run_study
from tests.helpers import record_verdicts
from tests.test_released_study import extract_study

pytestmark = pytest.mark.filterwarnings("ignore:Neither gdal")
RESULT_STEPS = ["training", "scores", "capacity"]


def list_due_steps(study):
    return [step.name for step in plan_steps(study) if step.status is not StepStatus.DONE]


@pytest.fixture(scope="module")
def finished_directory(tmp_path_factory):
    """A small study that has been run on a named layer and on a VRT of its composites."""
    directory = extract_study(tmp_path_factory.mktemp("finished"))
    shutil.rmtree(directory / "review-1")
    study = Study.open(directory)
    gpd.read_file(directory / "buildings.gpkg").to_file(directory / "roofs.gpkg", layer="all")
    study.link_input("buildings", f"{directory / 'roofs.gpkg'}|layername=all")
    tiles = (directory / "composites").glob("*.tif")
    gdal.BuildVRT(str(directory / "season.vrt"), sorted(map(str, tiles))).Close()
    with rasterio.open(directory / "season.vrt", "r+") as vrt, rasterio.open(vrt.files[1]) as tile:
        vrt.descriptions = tile.descriptions
        vrt.update_tags(**tile.tags())
    study.link_input("imagery", directory / "season.vrt")
    run_study(study, progress=SILENT)
    return directory


@pytest.fixture
def finished(finished_directory, tmp_path):
    return Study.open(shutil.copytree(finished_directory, tmp_path / "study"))


def test_a_study_describes_its_sources_and_stays_done_when_opened_zipped_and_moved(
    qgis_app, finished, tmp_path
):
    sources, season = describe_step_sources(finished), get_composite_dates(finished)
    assert sources["buildings"] == StepSource("roofs.gpkg (all)")
    assert sources["imagery"] == StepSource("season.vrt", tuple(season))
    assert {sources[name] for name in RESULT_STEPS} == {StepSource("", tuple(season))}
    layer = QgsVectorLayer(finished.get_input("buildings"))
    assert layer.startEditing() and layer.rollBack()
    del layer
    for path in finished.folder.rglob("*"):
        os.utime(path, (1e9, 1e9))
    assert list_due_steps(finished) == []
    archive = shutil.make_archive(tmp_path / "sent", "zip", finished.folder)
    shutil.rmtree(finished.folder)
    shutil.unpack_archive(archive, tmp_path / "elsewhere")
    assert list_due_steps(Study.open(tmp_path / "elsewhere")) == []


def test_each_content_change_and_its_reversal_are_detected(qgis_app, finished):
    path = finished.folder / "roofs.gpkg"
    gpd.read_file(path, rows=100).to_file(path, layer="some")
    assert list_due_steps(finished) == []
    finished.link_input("buildings", f"{path}|layername=some")
    assert list_due_steps(finished) == RESULT_STEPS
    finished.link_input("buildings", f"{path}|layername=all")
    assert list_due_steps(finished) == []

    default = open_imagery(finished.read_settings()).rasters[0].indexes
    finished.update_settings(bands=",".join([*BANDS[:6], "B8A", "B08", *BANDS[8:]]))
    assert list_due_steps(finished) == RESULT_STEPS
    swapped = open_imagery(finished.read_settings()).rasters[0].indexes
    assert swapped == (*default[:6], default[7], default[6], *default[8:])
    finished.update_settings(bands=None)

    tile = min((finished.folder / "composites").glob("*.tif"))
    before, stat = tile.read_bytes(), tile.stat()
    tile.write_bytes(before[:-100] + bytes(100))
    os.utime(tile, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert list_due_steps(finished) == RESULT_STEPS
    tile.write_bytes(before)
    assert list_due_steps(finished) == []

    layer = QgsVectorLayer(finished.get_input("buildings"))
    assert layer.startEditing() and layer.deleteFeature(1)
    assert layer.commitChanges(stopEditing=False)
    assert list_due_steps(finished) == RESULT_STEPS
    layer.rollBack()


@pytest.mark.usefixtures("skip_josm_batches")
def test_the_row_order_of_ratings_does_not_change_the_hash(finished, monkeypatch):
    monkeypatch.setattr("earthpv_qgis.classifier.calibration_ratios.REPLICATE_COUNT", 100)
    review = Review.open(draw_study_review(finished, Design.CAPACITY, 60, 1, SILENT)[0])
    record_verdicts(review, ["no", "yes", "no"] * 10)
    assert "capacity" in list_due_steps(finished)
    run_study(finished, progress=SILENT)
    first = review.read_ratings().building_id.tolist()
    with closing(sqlite3.connect(review.directory / "review.gpkg")) as db, db:
        db.execute("UPDATE verdicts SET fid = 1000 - fid")
    assert sorted(review.read_ratings().building_id) == sorted(first)
    assert list_due_steps(finished) == []
    record_verdicts(review, ["yes"])
    assert "capacity" in list_due_steps(finished)


def test_a_download_can_be_planned_where_one_raster_is_linked(village, study):
    set_input(study, "buildings", village.buildings)
    set_input(study, "imagery", min(village.composites.glob("*.tif")))
    schedule_download(study, "imagery", {"first_day": "2026-01-01", "last_day": "2026-03-01"})
    assert "imagery" in list_due_steps(study)
