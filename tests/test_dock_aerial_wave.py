"""The aerial model in the Draw dialog."""

from dataclasses import replace
from unittest import mock

import pytest

from earthpv_qgis.core.enums import Design
from earthpv_qgis.core.imagery_source import ImagerySource, LicenceClass, SourceType
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.cross_checks.aerial import area_training
from earthpv_qgis.gui.review.draw_dialog import DrawContext, DrawDialog
from earthpv_qgis.provider import packages
from earthpv_qgis.study.pipeline import draw_study_review
from earthpv_qgis.survey.repository import Review
from tests.aerial_site import Site

SOURCE = ImagerySource("Flight of 2025", SourceType.FILE, "ortho.tif", LicenceClass.OPEN)


@pytest.fixture
def site(qgis_app, study):
    site = Site.simulate(study.folder, 64, pitch_m=20, with_orthophoto=True)
    study.update_settings(buildings=site.buildings.name)
    study.set_imagery_sources([SOURCE])
    return site


def open_dialog(study):
    def draw(design, count, seed, **options):
        draw_study_review(study, Design(design), count, seed, SILENT, **options)

    return DrawDialog(None, DrawContext.from_study(study), draw, only_blocks=False)


def test_it_is_offered_with_enough_traces_on_imagery_that_may_be_analysed(study, site, monkeypatch):
    review = site.draw_first_wave(study.folder / "review-1", 10)
    assert open_dialog(study).aerial_source.isHidden()
    site.draw_later_wave(review.directory, 44)
    dialog = open_dialog(study)
    assert dialog.aerial_source.currentText() == "Look for panels on Flight of 2025"
    assert not dialog.aerial_source.isHidden()
    dialog.design.setCurrentIndex(dialog.design.findData(Design.BLOCKS.value))
    assert dialog.aerial_source.isHidden()

    monkeypatch.setattr(packages, "_is_installed", lambda module: module != "timm")
    dialog = open_dialog(study)
    assert dialog.aerial_source.currentData() is None
    assert "needs the learning extra: timm." in dialog.explanation.text()

    study.set_imagery_sources([replace(SOURCE, licence_class=LicenceClass.PRIVATE)])
    assert open_dialog(study).aerial_source.isHidden()


def test_the_first_draw_proposes_a_small_wave_if_the_learning_extra_is_installed(
    study, site, monkeypatch
):
    assert "draw 300 roofs now" in open_dialog(study).explanation.text()
    monkeypatch.setattr(packages, "_is_installed", lambda module: module != "timm")
    assert "aerial" not in open_dialog(study).explanation.text()


def test_the_dialog_draws_an_aerial_wave(study, site):
    review = site.draw_first_wave(study.folder / "review-1", 54)
    dialog = open_dialog(study)
    dialog.count.setValue(5)
    dialog.block_count.setValue(0)
    dialog.show()
    with mock.patch.multiple(area_training, CROPS_PER_ROOF=1, STEP_COUNT=5):
        dialog.accept()
    assert not dialog.error_label.text()
    assert Review.open(review.directory).roofs.aerial_m2.notna().sum() == 5
