"""The network that predicts panel areas, through `draw_review` on simulated imagery."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
import shapely

from earthpv_qgis import draw_review
from earthpv_qgis.core.errors import FormatError, InputError
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.cross_checks.aerial import area_training
from earthpv_qgis.cross_checks.aerial.orthophoto import Orthophoto
from earthpv_qgis.cross_checks.aerial.roof_windows import GSD_M, PATCH_M, read_roof_windows
from earthpv_qgis.cross_checks.network_files import AERIAL_MODEL, write_network
from earthpv_qgis.geometry.geodesy import LONLAT, get_transform, transform_geometries
from earthpv_qgis.survey.create import copy_review
from earthpv_qgis.survey.rating import encode_outlines
from earthpv_qgis.survey.repository import Review
from tests.aerial import write_orthophoto
from tests.aerial_site import Site
from tests.helpers import UTM, make_box


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return Site.simulate(tmp_path_factory.mktemp("site"), 100, pitch_m=20, with_orthophoto=True)


@pytest.fixture(scope="module")
def first_review(site):
    return site.draw_first_wave(site.buildings.with_name("first"), 55)


def draw_wave(site, **options):
    defaults = {"orthophoto": site.orthophoto, "roofs": 20, "block_count": 0, "progress": SILENT}
    return draw_review(buildings=site.buildings, **defaults | options)


def test_traces_train_a_model_that_is_kept_and_can_draw_again(site, first_review, tmp_path, run):
    with mock.patch.multiple(area_training, CROPS_PER_ROOF=2, STEP_COUNT=100):
        draw_wave(site, extend=first_review.directory, output=tmp_path / "extended")
    predicted = Review.open(tmp_path / "extended").read_aerial_roofs().set_index("building_id")
    true_m2 = site.truth.pv_m2[predicted.index]
    assert len(predicted) == 45
    assert predicted.aerial_m2.corr(true_m2) > 0.9
    assert predicted.aerial_m2.sum() == pytest.approx(true_m2.sum(), rel=0.3)

    model = tmp_path / "extended" / "aerial-model-2"
    paths = {"BUILDINGS": site.buildings, "ORTHOPHOTO": site.orthophoto, "AERIAL_MODEL": model}
    run("drawreview", **paths, ROOFS=20, BLOCK_COUNT=0, OUTPUT=tmp_path / "new")
    review = Review.open(tmp_path / "new")
    repeated = review.read_aerial_roofs().set_index("building_id").aerial_m2
    assert repeated[predicted.index].corr(predicted.aerial_m2) > 0.95
    assert review.roofs.aerial_m2.notna().all()


def test_windows_tile_a_large_roof_once_and_leave_a_neighbour_its_yard(tmp_path):
    roofs = np.array([make_box(0, 0, 300, 40), make_box(0, 60, 300, 10)])
    panels = np.array([make_box(140, 10, 20, 10)])
    imagery = Orthophoto(write_orthophoto(tmp_path / "ortho.tif", roofs, panels, 0.5, UTM))
    roofs, panels = (
        transform_geometries(each, get_transform(UTM, LONLAT)) for each in (roofs, panels)
    )
    table = pd.DataFrame({"geometry": roofs[:1], "neighbours": encode_outlines(roofs[1:])})
    windows = list(read_roof_windows(imagery, table, SILENT, panels))
    assert len(windows) == 2
    roof_count = sum(((w.roof_row == 0) & (w.distance_m == 0)).sum() for w in windows)
    assert roof_count * PATCH_M**2 == pytest.approx(300 * 40, rel=0.02)
    zone_m2 = (
        shapely.box(0, 0, 300, 40).buffer(20).intersection(shapely.box(-30, -30, 330, 50)).area
    )
    assigned_count = sum((w.roof_row == 0).sum() for w in windows)
    assert assigned_count * PATCH_M**2 == pytest.approx(zone_m2, rel=0.05)
    assert sum(w.is_panel.sum() for w in windows) * GSD_M**2 == pytest.approx(200, rel=0.1)


def test_too_few_traces_are_refused_and_the_review_is_unchanged(site, tmp_path):
    review = site.draw_first_wave(tmp_path / "review", 12)
    with pytest.raises(InputError, match="needs 10 roofs with traced panels"):
        draw_wave(site, extend=review.directory)
    assert len(Review.open(review.directory).roofs) == 12


def test_a_first_wave_needs_a_model(site, tmp_path):
    with pytest.raises(InputError, match="give it as EXTEND"):
        draw_wave(site, output=tmp_path / "review")


def test_a_classifier_is_refused_as_the_model(site, first_review, tmp_path):
    write_network(tmp_path, AERIAL_MODEL, {}, {"weight": np.zeros(1)})
    review = copy_review(first_review, tmp_path / "review")
    with pytest.raises(FormatError, match="predicts no panel area"):
        draw_wave(site, extend=review.directory, aerial_model=tmp_path)


def test_blocks_are_not_drawn_with_the_model(site, tmp_path):
    with pytest.raises(InputError, match="only the roofs of a capacity sample"):
        draw_wave(site, output=tmp_path / "review", design="blocks", block_count=3)
