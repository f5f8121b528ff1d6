import json
import os
import pickle
import re
import shutil
import zipfile

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
from rasterio.merge import merge

from earthpv_qgis.classifier.score_store import ScoreStore
from earthpv_qgis.core.errors import Cancelled, InputError
from earthpv_qgis.core.progress import Progress
from earthpv_qgis.imagery.mosaic import Imagery
from earthpv_qgis.storage import footprint_reader
from earthpv_qgis.storage.atomic_write import lock_directory
from earthpv_qgis.storage.documents import to_jsonable
from earthpv_qgis.workflows.score import score_region
from earthpv_qgis.workflows.spectra import score_layer
from tests.helpers import UTM, make_box, make_flat_image, read_scores, write_raster, write_vector

COLUMNS = ["roof_area_m2", "p_roofclf", "sppi"]


@pytest.fixture
def rescore(village, tmp_path):
    def rescore(**overrides):
        arguments = dict(
            buildings=village.buildings,
            imagery=village.composites,
            model=village.model,
            output=tmp_path / "out",
        )
        return score_region(**arguments | overrides)

    return rescore


def assert_same_scores(directory, village):
    actual, expected = read_scores(directory), read_scores(village.scores)
    assert actual.building_id.tolist() == expected.building_id.tolist()
    assert np.allclose(actual[COLUMNS], expected[COLUMNS], rtol=1e-5, atol=1e-6)


def test_each_building_is_in_the_cell_of_its_representative_point_once(town):
    actual = read_scores(town.scores)
    points = actual.representative_point()
    names = [f"{int((p.x + 180) * 10):04}_{int((p.y + 90) * 10):04}" for p in points]
    assert actual.cell.tolist() == names
    assert actual.building_id.nunique() == len(actual) == len(town.world.roofs)


def test_a_region_scores_like_a_layer(village):
    layer = score_layer(village.buildings, village.composites, village.model)
    assert np.allclose(
        np.sort(layer.p_roofclf), np.sort(read_scores(village.scores).p_roofclf), atol=1e-6
    )
    assert layer.flagged.sum() == village.manifest["flagged"]


def test_order_crs_copies_spilling_and_overlapping_tiles_change_nothing(
    village, rescore, tmp_path, monkeypatch
):
    roofs = gpd.read_parquet(village.buildings).sample(frac=1, random_state=0)
    (tmp_path / "roofs").mkdir()
    roofs[:2000].to_crs(32642).to_file(tmp_path / "roofs" / "a.gpkg")
    roofs[1000:].to_parquet(tmp_path / "roofs" / "b.parquet")
    for copy in "ab":
        shutil.copytree(village.composites, tmp_path / "tiles" / copy)
    monkeypatch.setattr(footprint_reader, "MAX_BUFFERED_BYTES", 100_000)
    assert rescore(buildings=tmp_path / "roofs", imagery=tmp_path / "tiles")["duplicates"] == 1000
    assert_same_scores(tmp_path / "out", village)


@pytest.mark.parametrize("damage", ["missing", "truncated", "flipped bytes"])
def test_corrupt_cell_is_rescored_and_others_are_kept(village, rescore, tmp_path, damage):
    rescore()
    broken, kept = sorted((tmp_path / "out").glob("*.parquet"))
    data, mtime_ns = broken.read_bytes(), kept.stat().st_mtime_ns
    broken.unlink()
    if damage != "missing":
        offset = len(data) // 4
        tail = b"" if damage == "truncated" else b"x" * 9 + data[offset + 9 :]
        broken.write_bytes(data[:offset] + tail)
    rescore()
    assert kept.stat().st_mtime_ns == mtime_ns
    assert_same_scores(tmp_path / "out", village)


def test_another_model_or_area_is_never_mixed_with_old_cells(village, rescore, tmp_path):
    rescore()
    model = json.loads(village.model.read_text())
    model["w"][-1] += 1
    (tmp_path / "model.json").write_text(json.dumps(model))
    area = shapely.box(73.08, 30.525, 73.095, 30.555)
    manifest = rescore(
        model=tmp_path / "model.json", area=write_vector(tmp_path / "area.gpkg", [area])
    )
    actual, old = read_scores(tmp_path / "out"), read_scores(village.scores)
    old = old[old.representative_point().within(area)]
    assert actual.building_id.tolist() == old.building_id.tolist()
    assert (actual.p_roofclf.to_numpy() > old.p_roofclf).all()
    assert manifest["cells"][0]["covered_km2"] == pytest.approx(1.439 * 3.326, rel=1e-3)


def test_another_model_reads_no_raster_and_no_footprint(village, rescore, tmp_path, monkeypatch):
    model = json.loads(village.model.read_text())
    model["w"][0] += 0.5
    (tmp_path / "model.json").write_text(json.dumps(model))
    fresh = rescore(model=tmp_path / "model.json", output=tmp_path / "fresh")
    rescore()
    monkeypatch.delattr("earthpv_qgis.imagery.raster.Raster.read_pixels")
    monkeypatch.delattr("earthpv_qgis.storage.vector_layers.FileLayer.iter_batches")
    again = rescore(model=tmp_path / "model.json")
    assert to_jsonable(again["cells"]) == to_jsonable(fresh["cells"])
    assert again["flagged"] != village.manifest["flagged"]
    assert read_scores(tmp_path / "out").equals(read_scores(tmp_path / "fresh"))


def test_means_are_not_reused_after_an_input_has_changed(village, rescore, tmp_path):
    """Each step keeps the names of its files, and is checked against a run into a new output."""
    roofs = [make_box(x, 500, 9, 9) for x in range(10, 990, 20)]
    steps = [
        (roofs, make_flat_image(100), None),
        (roofs[1:], make_flat_image(100), None),
        (roofs[1:], make_flat_image(100) - 100, None),
        (roofs[1:], make_flat_image(100) - 100, make_box(0, 0, 500, 1000)),
    ]
    for index, (footprints, values, area) in enumerate(steps):
        (tmp_path / "a.parquet").unlink(missing_ok=True)
        arguments = dict(
            buildings=write_vector(tmp_path / "a.parquet", footprints, UTM),
            imagery=write_raster(tmp_path / "a.tif", values),
            area=area and gpd.GeoSeries([area], crs=UTM),
            allow_other_recipe=True,
        )
        rescore(**arguments)
        rescore(**arguments, output=tmp_path / str(index))
        assert read_scores(tmp_path / "out").equals(read_scores(tmp_path / str(index)))


def test_imagery_without_a_fingerprint_is_never_taken_as_unchanged(rescore, tmp_path):
    roofs = write_vector(tmp_path / "a.parquet", [make_box(500, 500, 9, 9)], UTM)
    actual = []
    for drop in (0, 100):
        with zipfile.ZipFile(tmp_path / f"{drop}.zip", "w") as archive:
            archive.write(write_raster(tmp_path / "a.tif", make_flat_image(100) - drop), "a.tif")
        rescore(
            buildings=roofs, imagery=f"/vsizip/{archive.filename}/a.tif", allow_other_recipe=True
        )
        actual.append(read_scores(tmp_path / "out").b02_mean[0])
    assert actual[0] - actual[1] == pytest.approx(0.01)


def test_cell_with_nodata_takes_its_density_over_the_covered_part(village, rescore, tmp_path):
    values = make_flat_image(100)
    values[:, :, 50:] = 0
    roofs = write_vector(
        tmp_path / "a.gpkg", [make_box(x, 500, 9, 9) for x in range(10, 990, 20)], UTM
    )
    cell = rescore(buildings=roofs, imagery=write_raster(tmp_path / "a.tif", values))["cells"][0]
    assert (cell["buildings"], cell["scored"]) == (49, 25)
    assert cell["covered_km2"] == pytest.approx(0.5, rel=0.02)
    assert read_scores(tmp_path / "out").p_roofclf.isna().sum() == 24


def test_corrupt_raster_leaves_scores_incomplete(village, rescore, tmp_path):
    shutil.copytree(village.composites, tmp_path / "tiles")
    path = max((tmp_path / "tiles").glob("*.tif"))
    data = path.read_bytes()
    path.write_bytes(data[:100_000] + bytes(len(data) - 200_000) + data[-100_000:])
    with pytest.raises(InputError, match=f"{path.name} cannot be read.*1 of 2 cells failed"):
        rescore(imagery=tmp_path / "tiles")
    with pytest.raises(InputError, match="incomplete: cells failed"):
        ScoreStore.open(tmp_path / "out")


def test_a_cancelled_run_is_incomplete_and_resumes(village, rescore, tmp_path):
    with pytest.raises(Cancelled):
        rescore(progress=Progress(is_cancelled=lambda: any(tmp_path.glob("out/*.parquet"))))
    with pytest.raises(InputError, match="did not finish"):
        ScoreStore.open(tmp_path / "out")
    rescore()
    assert_same_scores(tmp_path / "out", village)


def test_stale_staging_file_is_removed(rescore, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / ".draft-1000_1000").write_bytes(b"PAR1")
    rescore()
    assert not list((tmp_path / "out").glob(".draft*"))


def test_second_run_into_locked_directory_is_refused(rescore, tmp_path):
    with lock_directory(tmp_path / "out"), pytest.raises(InputError, match="another run"):
        rescore()


def test_footprints_named_like_cells_are_not_overwritten(rescore, tmp_path):
    pd.DataFrame({"a": [1]}).to_parquet(tmp_path / "2530_1205.parquet")
    with pytest.raises(InputError, match="not scores"):
        rescore(output=tmp_path)


def test_other_recipe_is_refused_or_warned_of(village, rescore, tmp_path):
    shutil.copytree(village.composites, tmp_path / "tiles")
    for path in (tmp_path / "tiles").glob("*.tif"):
        with rasterio.open(path, "r+") as file:
            file.update_tags(EARTHPV_RECIPE="median")
    with pytest.raises(InputError, match='"median"'):
        rescore(imagery=tmp_path / "tiles")
    warnings = []
    rescore(
        imagery=tmp_path / "tiles", allow_other_recipe=True, progress=Progress(warn=warnings.append)
    )
    assert "median" in warnings[0]


def test_one_wide_mosaic_in_strips_scores_like_its_tiles(village, tmp_path):
    pixels, grid = merge(sorted(village.composites.glob("*.tif")))
    mosaic = write_raster(
        tmp_path / "a.tif",
        np.pad(pixels, ((0, 0), (0, 0), (0, 2000))),
        transform=grid,
        compress="lzw",
    )
    imagery = Imagery.open(mosaic)
    score_region(village.buildings, imagery, village.model, tmp_path / "out")
    assert read_scores(tmp_path / "out").p_roofclf.tolist() == pytest.approx(
        read_scores(village.scores).p_roofclf.tolist()
    )
    assert pickle.loads(pickle.dumps(imagery)).rasters[0].striped_dataset  # as Dask sends it


def test_cells_are_kept_by_the_content_of_their_imagery(rescore, village, tmp_path):
    messages, copy = (
        [],
        shutil.copytree(village.composites, tmp_path / "c", copy_function=shutil.copy),
    )
    rescore()
    rescore(imagery=copy, progress=Progress(say=messages.append))
    for path in copy.glob("*.tif"):
        before = path.stat()
        with rasterio.open(path, "r+") as file:
            corner = ((0, 1), (0, 1))
            file.write(file.read(window=corner) + 1, window=corner)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    rescore(imagery=copy, progress=Progress(say=messages.append))
    assert re.findall(r"(\d) kept", " ".join(messages)) == ["2", "0"]


def test_results_in_footprint_directory_are_not_read_as_roofs(rescore, village, tmp_path):
    shutil.copytree(village.training, tmp_path / "roofs" / "training")
    shutil.copytree(village.scores, tmp_path / "roofs" / "scores")
    shutil.copy(village.buildings, tmp_path / "roofs")
    assert rescore(buildings=tmp_path / "roofs")["duplicates"] == 0
