"""Blocks in batch allocations, work packages and merges."""

import shutil
import zipfile

import geopandas as gpd
import pandas as pd
import pytest
import shapely

from earthpv_qgis import draw_review, import_review
from earthpv_qgis.core.enums import Verdict
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.study.merge import Sender, merge_work
from earthpv_qgis.study.reviews import list_reviews, load_combined_sample
from earthpv_qgis.study.study import Study
from earthpv_qgis.study.team import Member, allocate_tasks, read_team_status
from earthpv_qgis.study.work_packages import export_work, open_work_package, write_work_packages
from earthpv_qgis.survey.combined_sample import CombinedSample
from earthpv_qgis.survey.rating import Rating
from earthpv_qgis.survey.repository import Review

pytestmark = pytest.mark.usefixtures("skip_josm_batches")
AREA = gpd.GeoDataFrame(geometry=[shapely.box(73.09, 30.53, 73.11, 30.55)], crs=4326)
TEAM = [Member("Ana"), Member("Bo", only_josm=True)]


@pytest.fixture
def draw(village):
    def draw_units(directory, **options):
        options = {"block_count": 8, "roofs": 6, **options}
        draw_review(
            output=directory, buildings=village.buildings, area=AREA, progress=SILENT, **options
        )
        return Review.open(directory)

    return draw_units


def rate_no(review, units, reviewer):
    review.store_ratings([Rating(name, reviewer, Verdict.NO) for name in units.building_id])


@pytest.mark.parametrize("design", ["capacity", "blocks"])
def test_blocks_go_out_in_work_packages_and_come_back(draw, study, tmp_path, design):
    review = draw(study.folder / "review-1", design=design)
    allocate_tasks(study, TEAM, review=review.directory)
    for_qgis, for_josm = write_work_packages(study, TEAM, tmp_path / "out")

    package = open_work_package(for_qgis, tmp_path / "ana")
    (share,) = list_reviews(package)
    assert (len(share.roofs), len(share.blocks)) == (len(review.roofs) // 2, 4)
    assert share.blocks[["size", "inclusion_probability", "square_fraction"]].isna().all(axis=None)
    rate_no(share, share.units, "Ana")
    merge_work(study, export_work(package, tmp_path))
    blocks = load_combined_sample(study).blocks
    # One of two random batches is back, so each of its blocks stands for two.
    returned = blocks[blocks.is_included]
    assert len(returned) == 4
    assert returned.weight.tolist() == pytest.approx((2 / returned.inclusion_probability).tolist())
    assert all(task.is_done for task in read_team_status(study).get_tasks("Ana"))

    zipfile.ZipFile(for_josm).extractall(tmp_path / "bo")
    (sheet,) = (tmp_path / "bo").glob("*/blocks.csv")
    pd.read_csv(sheet).assign(**{"earthpv:verdict": "no"}).to_csv(sheet, index=False)
    merge_work(study, sheet, Sender("Bo"))
    assert load_combined_sample(study).blocks.is_included.all()


def test_copies_that_added_roofs_and_blocks_merge(draw, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    draw(first)
    shutil.copytree(first, second)
    draw(first, extend=first, block_count=0)
    copy = draw(second, extend=second, roofs=0, block_count=5, block_size_m=500)
    rate_no(copy, copy.blocks, "Bo")

    import_review(first, second / "review.gpkg", "", progress=SILENT)
    merged = Review.open(first)
    assert (len(merged.roofs), len(merged.blocks), len(merged.read_ratings())) == (12, 13, 13)
    assert merged.settings.block_waves[-1]["block_size_m"] == 500
    weights = [
        CombinedSample.open(paths).blocks.weight for paths in (first, second, [first, second])
    ]
    assert weights[0].tolist() == weights[1].tolist() == weights[2].tolist()


def test_a_study_imports_the_blocks_of_its_copy(draw, study, tmp_path):
    other = Study.open(shutil.copytree(study.folder, tmp_path / "other"))
    review = draw(other.folder / "review-1", design="blocks")
    rate_no(review, review.blocks, "Bo")
    merge_work(study, export_work(other, tmp_path))
    review = draw(review.directory, extend=review.directory, block_count=3)
    rate_no(review, review.blocks[8:], "Bo")
    merge_work(study, export_work(other, tmp_path))

    (imported,) = list_reviews(study)
    assert imported.blocks.building_id.tolist() == review.blocks.building_id.tolist()
    expected = load_combined_sample(other).blocks.weight
    assert CombinedSample.open(imported.directory).blocks.weight.tolist() == expected.tolist()
