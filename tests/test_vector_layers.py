"""A vector input in any common format is read completely, or rejected with the cause."""

import shutil

import geopandas as gpd
import numpy as np
import pandas as pd
import pyogrio
import pytest
import shapely
from qgis.core import QgsFeature, QgsGeometry, QgsProcessingException, QgsVectorLayer

from earthpv_qgis.core.errors import InputError
from earthpv_qgis.core.progress import SILENT, Progress
from earthpv_qgis.labels.solar_features import read_solar
from earthpv_qgis.provider.sources import VectorSnapshot
from earthpv_qgis.storage.footprint_reader import iter_cell_footprints
from earthpv_qgis.storage.vector_layers import as_layer, read_features
from earthpv_qgis.workflows.fetching.buildings import fetch_buildings
from earthpv_qgis.workflows.spectra import roof_spectra
from tests.helpers import PV_TAGS, UTM, make_box, make_noisy_image, write_raster, write_vector
from tests.input_formats import BUILDING_WRITERS, write_pbf

SIDES = np.arange(6.0, 18)
ROOFS = gpd.GeoSeries(
    [make_box(20 + 40 * (n % 4), 20 + 50 * (n // 4), side, 10) for n, side in enumerate(SIDES)],
    crs=UTM,
).to_crs(4326)


def read_roof_areas(source):
    cells = iter_cell_footprints(as_layer(source), None, SILENT)
    return np.sort(np.concatenate([roofs.area_m2 for _, roofs, _, _ in cells]))


@pytest.mark.parametrize("name", BUILDING_WRITERS)
def test_footprints_are_read_from_every_format(tmp_path, name):
    source = BUILDING_WRITERS[name](tmp_path / name, ROOFS.to_numpy())
    assert read_roof_areas(source) == pytest.approx(10 * SIDES, rel=3e-3)


@pytest.mark.parametrize(
    "name", ["ids.geojson", "native.parquet", "geoarrow.parquet", "ms.csv.gz", "open.csv", "a.fgb"]
)
@pytest.mark.parametrize("output", ["out.gpkg", "out.geojson"])
def test_output_columns_align_with_input_rows(run, tmp_path, name, output):
    source = BUILDING_WRITERS[name](tmp_path / name, ROOFS.to_numpy())
    raster = write_raster(tmp_path / "c.tif", make_noisy_image())
    run("roofspectra", BUILDINGS=source, COMPOSITE=raster, OUTPUT=tmp_path / output)
    result = gpd.read_file(tmp_path / output)
    assert len(result) == 12
    assert result.roof_area_m2.tolist() == pytest.approx(result.to_crs(UTM).area.tolist(), rel=2e-3)


@pytest.mark.parametrize("name", ["utm.parquet", "native.parquet", "geoarrow.parquet"])
def test_any_parquet_serves_as_a_mirror(tmp_path, name):
    mirror = BUILDING_WRITERS[name](tmp_path / name, ROOFS.to_numpy())
    fetch_buildings(shapely.box(*ROOFS.total_bounds), tmp_path / "out", address=str(mirror))
    assert read_roof_areas(tmp_path / "out") == pytest.approx(10 * SIDES, rel=3e-3)


def test_closed_lines_are_measured_as_the_roofs_inside_them(tmp_path):
    result = roof_spectra(ROOFS.boundary, write_raster(tmp_path / "c.tif", make_noisy_image()))
    assert result.roof_area_m2.tolist() == pytest.approx(10 * SIDES, rel=3e-3)


def test_pv_in_an_extract_is_found_in_all_its_layers(tmp_path):
    tags = [PV_TAGS] * 3 + [PV_TAGS | {"building": "roof"}] + [{"building": "yes"}] * 8
    result = read_solar(write_pbf(tmp_path / "a.osm.pbf", zip(ROOFS, tags, strict=True)))
    assert sorted(feature.osm_id for feature in result) == [f"way/{n}" for n in range(1, 5)]
    assert sum(f.geometry.area for f in result) == pytest.approx(
        shapely.area(ROOFS.to_numpy()[:4]).sum(), rel=3e-3
    )


def test_a_multi_layer_file_needs_a_layer_selector(run, tmp_path):
    path = tmp_path / "a.gpkg"
    ROOFS[:5].to_file(path, layer="north")
    ROOFS[5:].to_file(path, layer="south")
    arguments = dict(
        COMPOSITE=write_raster(tmp_path / "c.tif", make_noisy_image()), OUTPUT="memory:"
    )
    with pytest.raises(QgsProcessingException, match=r"2 layers \(north, south\). Which"):
        run("roofspectra", BUILDINGS=path, **arguments)
    for selector, count in (("layername=south", 7), ("layername=north", 5), ("layerid=1", 7)):
        result = run("roofspectra", BUILDINGS=f"{path}|{selector}", **arguments)["OUTPUT"]
        assert result.featureCount() == len(read_roof_areas(f"{path}|{selector}")) == count


def test_a_table_beside_the_one_layer_needs_no_choice(tmp_path):
    pyogrio.write_dataframe(pd.DataFrame({"style": ["x"]}), tmp_path / "a.gpkg", layer="a_styles")
    ROOFS.to_file(tmp_path / "a.gpkg", layer="roofs")
    assert len(read_roof_areas(tmp_path / "a.gpkg")) == 12


def test_an_unreadable_file_in_a_directory_is_named(tmp_path):
    write_vector(tmp_path / "a.gpkg", ROOFS)
    (tmp_path / "b.7z").write_bytes(b"7z\xbc\xaf")
    with pytest.raises(InputError, match="b.7z cannot be read"):
        read_roof_areas(tmp_path)


@pytest.mark.parametrize(
    "name, part",
    [("a.shp", "a.dbf"), ("a.shp", "a.shp"), ("a.shp", "a.shx")]
    + [(n, n) for n in ("a.fgb", "ids.geojson", "a.geojsonl", "ms.csv.gz", "utm.parquet")]
    + [(n, n) for n in ("open.csv", "open.csv.gz", "a.osm", "a.osm.pbf")],
)
def test_a_truncated_file_is_rejected(tmp_path, name, part):
    source = BUILDING_WRITERS[name](tmp_path / name, ROOFS.to_numpy())
    data = (tmp_path / part).read_bytes()
    (tmp_path / part).write_bytes(data[: len(data) * 7 // 10])
    with pytest.raises(InputError, match="again"):
        read_roof_areas(source)


def test_a_truncated_shapefile_in_a_zip_is_rejected(tmp_path):
    (tmp_path / "in").mkdir()
    table = write_vector(tmp_path / "in" / "a.shp", ROOFS).with_suffix(".dbf")
    assert (
        len(read_roof_areas(shutil.make_archive(tmp_path / "whole", "zip", tmp_path / "in"))) == 12
    )
    table.write_bytes(table.read_bytes()[:-40])
    with pytest.raises(InputError, match="a.dbf is truncated"):
        read_roof_areas(shutil.make_archive(tmp_path / "cut", "zip", tmp_path / "in"))


@pytest.mark.parametrize("zipped", [False, True])
def test_processing_rejects_an_ambiguous_zip_or_directory(run, tmp_path, zipped):
    (source := tmp_path / "in").mkdir()
    write_vector(source / "west.shp", ROOFS[:5])
    write_vector(source / ("east.shp" if zipped else "east.geojson"), ROOFS[5:])
    source = shutil.make_archive(source, "zip", source) if zipped else source
    raster = write_raster(tmp_path / "c.tif", make_noisy_image())
    with pytest.raises(QgsProcessingException, match="holds 2 (layers|files)"):
        run("roofspectra", BUILDINGS=source, COMPOSITE=raster, OUTPUT="memory:")


@pytest.mark.parametrize("name", ["in/a.shp", "in/a.geojson", "a.gpkg", "in/a.gdb"])
def test_the_one_dataset_in_a_zip_is_found(run, tmp_path, name):
    (tmp_path / "z" / "in").mkdir(parents=True)
    ROOFS.to_file(tmp_path / "z" / name, driver="OpenFileGDB" if ".gdb" in name else None)
    (tmp_path / "z" / "about.pdf").touch()
    source = shutil.make_archive(tmp_path / "z", "zip", tmp_path / "z")
    assert len(read_roof_areas(source)) == 12
    write_vector(tmp_path / "z" / "b.shp", ROOFS[:1])
    source = shutil.make_archive(tmp_path / "two", "zip", tmp_path / "z")
    with pytest.raises(InputError, match="holds 2 files"):
        read_roof_areas(source)
    chosen = QgsVectorLayer(f"/vsizip/{source}/{name}")
    assert len(read_roof_areas(VectorSnapshot.from_layer(chosen).to_layer())) == 12
    raster = write_raster(tmp_path / "c.tif", make_noisy_image())
    with pytest.raises(QgsProcessingException, match="holds 2 files"):
        run("roofspectra", BUILDINGS=source, COMPOSITE=raster, OUTPUT="memory:")


def test_processing_rejects_an_ambiguous_geodatabase(run, tmp_path):
    for name in ("north", "south"):
        ROOFS.to_file(tmp_path / "a.gdb", driver="OpenFileGDB", layer=name)
    raster = write_raster(tmp_path / "c.tif", make_noisy_image())
    with pytest.raises(QgsProcessingException, match="2 layers"):
        run("roofspectra", BUILDINGS=tmp_path / "a.gdb", COMPOSITE=raster, OUTPUT="memory:")


def test_a_paginated_arcgis_response_is_rejected(tmp_path):
    text = ROOFS.to_json()[:-1] + ', "properties": {"exceededTransferLimit": true}}'
    (tmp_path / "a.geojson").write_text(text)
    with pytest.raises(InputError, match="only the first page"):
        read_roof_areas(tmp_path / "a.geojson")


@pytest.mark.parametrize("kind", ["feature", "FeatureCollection", "Polygon"])
def test_an_entry_that_is_no_feature_is_named(tmp_path, kind):
    text = ROOFS.to_json().replace('"2", "type": "Feature"', f'"2", "type": "{kind}"')
    (tmp_path / "a.geojson").write_text(text)
    with pytest.raises(InputError, match="first number 3, which would be left out"):
        read_roof_areas(tmp_path / "a.geojson")


def test_skipped_documents_are_logged(tmp_path):
    BUILDING_WRITERS["open.csv"](tmp_path / "a.txt", ROOFS.to_numpy()[:5])
    write_vector(tmp_path / "b.shp", ROOFS[5:])
    (tmp_path / "notes.txt").write_text("Traced in May")
    messages = []
    cells = iter_cell_footprints(as_layer(tmp_path), None, Progress(say=messages.append))
    assert sum(len(roofs) for _, roofs, _, _ in cells) == 12
    assert messages == [f"Skipped in {tmp_path.name} as documents or images: notes.txt"]


def test_a_truncated_shapefile_is_rejected_under_a_filter(qgis_app, tmp_path):
    table = write_vector(tmp_path / "a.shp", ROOFS, kept=1).with_suffix(".dbf")
    table.write_bytes(table.read_bytes()[:-40])
    layer = QgsVectorLayer(str(tmp_path / "a.shp"))
    assert layer.setSubsetString("kept = 1")
    with pytest.raises(InputError, match="a.dbf is truncated"):
        VectorSnapshot.from_layer(layer).to_layer()


def test_features_under_the_suffix_of_a_document_are_read(tmp_path):
    BUILDING_WRITERS["a.osm"](tmp_path / "a.xml", ROOFS.to_numpy()[:4])
    (tmp_path / "b.txt").write_text(ROOFS[4:8].to_json())
    building = pd.Categorical(["yes", "yes", None, None, None])
    tags = dict(building=building, landuse=[None, None, None, "Zone R1", "farmland"])
    write_vector(tmp_path / "c.parquet", [*ROOFS[8:], ROOFS.union_all().envelope], **tags)
    assert read_roof_areas(tmp_path) == pytest.approx(10 * SIDES, rel=3e-3)


def test_the_encoding_that_was_set_in_qgis_is_used(qgis_app, tmp_path):
    path = tmp_path / "a.shp"
    table = write_vector(path, ROOFS[:1], name="name").with_suffix(".dbf")
    table.write_bytes(table.read_bytes().replace(b" name", " Київ".encode("cp1251")))
    path.with_suffix(".cpg").write_text("1251")
    layer = VectorSnapshot.from_layer(QgsVectorLayer(str(path))).to_layer()
    assert read_features(layer, bool)[1].name.tolist() == ["Київ"]
    path.with_suffix(".cpg").unlink()
    with pytest.raises(InputError, match="not UTF-8.*set its encoding"):
        read_features(VectorSnapshot.from_layer(QgsVectorLayer(str(path))).to_layer(), bool)
    layer = QgsVectorLayer(str(path))
    layer.setProviderEncoding("windows-1251")
    assert read_features(VectorSnapshot.from_layer(layer).to_layer(), bool)[1].name.tolist() == [
        "Київ"
    ]


@pytest.mark.parametrize("kind", ["MultiSurface", "CurvePolygon", "MultiSurfaceZ"])
def test_curved_types_in_a_scratch_layer(qgis_app, kind):
    layer = QgsVectorLayer(f"{kind}?crs=EPSG:4326", "scratch", "memory")
    for roof in ROOFS:
        feature = QgsFeature()
        feature.setGeometry(QgsGeometry.fromWkt(roof.wkt).coerceToType(layer.wkbType())[0])
        layer.dataProvider().addFeature(feature)
    assert read_roof_areas(VectorSnapshot.from_layer(layer).to_layer()) == pytest.approx(
        10 * SIDES, rel=3e-3
    )
