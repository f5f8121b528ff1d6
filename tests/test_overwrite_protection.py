"""No job replaces an input, users' work, or a file that it did not write."""

import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import shapely

from earthpv_qgis.core.errors import InputError
from earthpv_qgis.core.urls import redact_url
from earthpv_qgis.study.inputs import schedule_download
from earthpv_qgis.study.quadrat_files import export_quadrats
from earthpv_qgis.study.study import Study
from earthpv_qgis.workflows.capacity import capacity
from earthpv_qgis.workflows.fetching.solar import fetch_solar
from earthpv_qgis.workflows.quadrats.share import import_quadrats
from earthpv_qgis.workflows.reviews.leads import export_leads
from earthpv_qgis.workflows.spectra import roof_spectra
from earthpv_qgis.workflows.train import train
from tests.helpers import SQUARE, make_panel, write_vector


def test_training_into_its_input_directory_is_rejected(village, tmp_path):
    quadrats = shutil.copy(village.quadrats, tmp_path)
    with pytest.raises(InputError, match="quadrats.gpkg is not from an earlier run"):
        train(quadrats, village.pv, village.buildings, village.composites, tmp_path)
    previous = shutil.copytree(village.training, tmp_path / "earlier")
    with pytest.raises(InputError, match="buildings.gpkg is an input"):
        train(
            village.quadrats, village.pv, previous / "buildings.gpkg", village.composites, previous
        )
    assert (tmp_path / "quadrats.gpkg").read_bytes() == village.quadrats.read_bytes()


def test_a_rerun_removes_only_its_own_leftovers(village, tmp_path):
    regions = write_vector(tmp_path / "r.gpkg", [shapely.box(73, 30, 74, 31)])
    capacity(village.scores, village.training, tmp_path, regions=regions)
    capacity(village.scores, village.training, tmp_path)
    assert not list(tmp_path.glob("regions.*"))
    (tmp_path / "regions.csv").write_text("mine")
    capacity(village.scores, village.training, tmp_path)
    assert (tmp_path / "regions.csv").read_text() == "mine"


@pytest.mark.parametrize("name", ["study.gpkg", "study.json", "model.json", "pv.gpkg"])
def test_no_output_file_replaces_work_a_result_or_an_input(village, study, name):
    pv = shutil.copy(village.pv, study.folder)
    shutil.copy(village.model, study.folder)
    target = study.folder / name
    before = target.read_bytes()
    jobs = [
        lambda: roof_spectra(pv, village.composites, target),
        lambda: export_leads(village.scores, village.training, pv, target),
        lambda: fetch_solar(shapely.box(73, 30, 74, 31), target, saved=pv),
    ]
    if name != "pv.gpkg":
        jobs.append(lambda: export_quadrats(study, target))
    for job in jobs:
        with pytest.raises(InputError, match="would replace it"):
            job()
    assert target.read_bytes() == before


@pytest.mark.parametrize(
    "url, expected",
    [
        ("https://me:secret@host/a@b.parquet?sig=secret", "https://host/a@b.parquet"),
        ("/vsicurl/https:/me:secret@host/a.tif", "/vsicurl/https:/host/a.tif"),
        ("C:/data/me@home/a.tif", "C:/data/me@home/a.tif"),
    ],
)
def test_redact_url_removes_credentials(url, expected):
    assert redact_url(url) == expected


def test_a_study_never_stores_a_password(study):
    with pytest.raises(InputError, match="password"):
        schedule_download(
            study, "buildings", {"address": "https://me:secret@mirror.example/a.parquet"}
        )
    assert "secret" not in (study.folder / "study.json").read_text()


def test_importing_an_overlapping_quadrat_keeps_the_studys_own_labels(study, tmp_path):
    other = Study.create(tmp_path / "other")
    with study.database.open() as transaction:
        transaction.add_quadrat(SQUARE)
        transaction.change_labels([make_panel(n) for n in range(8)])
    with other.database.open() as transaction:
        transaction.add_quadrat(SQUARE.buffer(1e-3, join_style="mitre"))
        transaction.change_labels([make_panel(0), make_panel(9)])
    import_quadrats(other.folder, study)
    assert len(study.database.read_quadrats()[0].labels) == 9


def test_a_copy_of_a_study_that_is_open_elsewhere_has_the_latest_work(study, tmp_path):
    with closing(sqlite3.connect(study.database.path)) as qgis:
        qgis.execute("PRAGMA journal_mode = WAL")
        qgis.execute("SELECT * FROM quadrats").fetchall()
        with study.database.open() as transaction:
            transaction.add_quadrat(SQUARE)
        copy = shutil.copytree(
            study.folder, tmp_path / "copy", ignore=shutil.ignore_patterns("*-*")
        )
    assert len(Study.open(copy).database.read_quadrats()) == 1


def test_concurrent_settings_updates_are_all_kept(study):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: study.update_settings(**{f"key{n}": n}), range(40)))
    assert sum(key.startswith("key") for key in study.read_document()) == 40


@pytest.mark.parametrize("name", ["study (conflicted copy).gpkg", "r/tiles/a.csv", "inputs/a.gpkg"])
def test_no_output_file_replaces_a_file_of_a_study(village, study, name):
    for path in (study.folder / name, study.folder / "r" / "review.json"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("kept")
    study.link_input("buildings", study.folder / "inputs" / "a.gpkg")
    with pytest.raises(InputError, match="would replace it"):
        roof_spectra(village.pv, village.composites, study.folder / name)
