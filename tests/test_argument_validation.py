"""Tests that the Python API coerces reasonable arguments and rejects invalid ones clearly."""

import inspect
import subprocess
import sys
from pathlib import Path

import geopandas as gpd
import pytest

import earthpv_qgis as earthpv
from earthpv_qgis.core.job_options import describe_fields
from earthpv_qgis.core.jobs import describe_type_error
from tests.helpers import UTM, make_box, make_flat_image, make_noisy_image, write_raster


@pytest.fixture
def roofs():
    return gpd.GeoDataFrame(geometry=[make_box(20 * n, 20, 10, 10) for n in range(5)], crs=UTM)


def test_choices_are_case_insensitive_and_home_is_expanded(roofs, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    earthpv.draw_review(buildings=roofs, output="~/review", label="Roof", progress=None)
    assert (tmp_path / "review" / "review.json").exists()
    with pytest.raises(earthpv.InputError, match="Give one of parcel, roof"):
        earthpv.draw_review(buildings=roofs, output="~/other", label="yard")
    with pytest.raises(earthpv.InputError):  # its reviewers would get another question
        earthpv.draw_review(buildings=roofs, output="~/review", label="parcel")


def test_one_file_of_verdicts_needs_no_list(roofs, tmp_path):
    earthpv.draw_review(buildings=roofs, output=tmp_path / "review")
    sheet = tmp_path / "sheet.csv"
    ids = gpd.read_file(tmp_path / "review" / "review.gpkg", layer="roofs").building_id
    sheet.write_text("earthpv:id,earthpv:verdict\n" + "".join(f"{name},no\n" for name in ids))
    earthpv.import_review(tmp_path / "review", str(sheet), "one")
    assert len(gpd.read_file(tmp_path / "review" / "review.gpkg", layer="verdicts")) == 5


def test_an_output_does_not_replace_a_multi_layer_file(roofs, tmp_path):
    for layer in ("roofs", "precious"):
        roofs.to_file(tmp_path / "two.gpkg", layer=layer)
    image = write_raster(tmp_path / "a.tif", make_flat_image())
    with pytest.raises(earthpv.InputError, match="several layers"):
        earthpv.roof_spectra(roofs, image, tmp_path / "two.gpkg")
    assert len(gpd.list_layers(tmp_path / "two.gpkg")) == 2


def test_a_change_map_is_written_when_pandas_is_imported_first(tmp_path):
    pixels = make_noisy_image(64)
    images = [write_raster(tmp_path / name, pixels) for name in ("a.tif", "b.tif")]
    script = "import geopandas, sys, earthpv_qgis; earthpv_qgis.detect_change(*sys.argv[1:])"
    command = [sys.executable, "-c", script, *images, tmp_path / "change.tif"]
    assert subprocess.call(command, cwd=Path(__file__).parents[1]) == 0


@pytest.mark.parametrize(
    "invalid, message",
    [
        ({"roofs": 40.5}, "got float as `roofs`. Give a whole number"),
        ({"seed": None}, "got NoneType as `seed`"),
        ({"output": ["a", "b"]}, "got list as `output`. Give a path or None"),
        ({"output": __file__}, "is a file, but must be a directory"),
        ({"output": f"{__file__}/below"}, "is a file, but must be a directory"),
    ],
)
def test_an_argument_of_another_type_is_named(tmp_path, invalid, message):
    roofs = gpd.GeoSeries([make_box(20 * n, 20, 10, 10) for n in range(60)], crs=UTM)
    with pytest.raises(earthpv.InputError, match=message):
        earthpv.draw_review(buildings=roofs, **{"output": tmp_path / "review", **invalid})


def test_a_list_as_imagery_and_a_directory_as_model_are_rejected(roofs, tmp_path):
    image = write_raster(tmp_path / "a.tif", make_flat_image())
    with pytest.raises(earthpv.InputError, match="got list as `imagery`"):
        earthpv.roof_spectra(roofs, [image])
    with pytest.raises(earthpv.InputError, match="is a directory, not a file"):
        earthpv.score_layer(roofs, image, tmp_path)


@pytest.mark.parametrize("name", [name for name in earthpv.__all__ if name.islower()])
def test_every_job_can_name_a_mistyped_argument(name):
    function = getattr(earthpv, name)
    options_type = function.__wrapped__.__globals__[name.title().replace("_", "") + "Options"]
    parameters = inspect.signature(function).parameters
    required = {key: "text" for key, p in parameters.items() if p.default is p.empty}
    for field in describe_fields(options_type):
        if not {"LayerLike", "bool"} & {member.__name__ for member in field.types}:
            assert "got " in describe_type_error(options_type(**required | {field.name: 1j}))
