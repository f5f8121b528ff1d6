"""Failure modes reported for other tools, tested on every algorithm that they can affect."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
from qgis.core import (
    QgsApplication,
    QgsFeature,
    QgsGeometry,
    QgsProcessingAlgRunnerTask,
    QgsProcessingContext,
    QgsProcessingException,
    QgsProcessingFeedback,
    QgsProject,
    QgsVectorLayer,
)

from earthpv_qgis.classifier.features import BAND_MEAN_COLUMNS
from earthpv_qgis.classifier.model_file import read_model
from earthpv_qgis.core.errors import InputError
from earthpv_qgis.imagery.bands import BANDS
from earthpv_qgis.osm.features import TaggedFeature
from earthpv_qgis.storage.vector_layers import FileLayer
from earthpv_qgis.workflows.capacity import capacity
from earthpv_qgis.workflows.opinions.train_aerial import train_aerial
from earthpv_qgis.workflows.score import score_region
from earthpv_qgis.workflows.train import train
from tests.aerial import write_chips, write_orthophoto
from tests.helpers import (
    PV_TAGS,
    UTM,
    make_overpass_response,
    read_scores,
    write_raster,
    write_vector,
)
from tests.scenes import make_catalogue_handler, write_scene

LAYERS = {
    "roofspectra": "BUILDINGS",
    "scorelayer": "BUILDINGS",
    "scoreregion": "BUILDINGS AREA",
    "train": "BUILDINGS QUADRATS PV",
    "compareweightings": "BUILDINGS QUADRATS PV",
    "checkquadrats": "BUILDINGS QUADRATS PV",
    "suggestquadrats": "BUILDINGS AREA",
    "capacity": "PV REGIONS",
    "drawreview": "PV",
    "exportleads": "PV",
    "fetchsolar": "AREA",
    "fetchbuildings": "AREA",
    "buildcomposite": "BUILDINGS AREA",
    "ndviseries": "INPUT",
    "scoreaerial": "BUILDINGS",
}
"""The vector inputs of each algorithm that has any."""
LAYER_OUTPUTS = ["roofspectra", "scorelayer", "checkquadrats", "suggestquadrats"]
LAYER_OUTPUTS += ["fetchsolar", "ndviseries", "scoreaerial"]


@pytest.fixture(scope="module")
def site(town, tmp_path_factory):
    """Four quadrats of the town with every input type, and edge-case roofs in an empty corner."""
    directory, quadrats = tmp_path_factory.mktemp("site"), gpd.read_file(town.quadrats)
    source = max(town.composites.glob("*.tif"))
    with rasterio.open(source) as file:
        image, grid, extent = (
            file.read(),
            file.transform,
            gpd.GeoSeries([shapely.box(*file.bounds)], crs=UTM),
        )
    quadrats = quadrats[quadrats.within(extent.to_crs(4326)[0])]
    pv = gpd.read_file(town.pv)
    quadrats = quadrats.loc[quadrats.sjoin(pv).index.value_counts().index[:4]]
    roofs = gpd.read_parquet(town.buildings)
    roofs = roofs[roofs.intersects(quadrats.union_all())].reset_index(drop=True)
    first = quadrats.to_crs(UTM).geometry.iloc[0]
    near = roofs.to_crs(UTM).clip(first)
    free = first.buffer(-60).difference(near.buffer(45).union_all())
    roofs = roofs[(roofs.index % 4 == 0) | roofs.index.isin(roofs.sjoin(pv).index)]
    x, y = np.round(shapely.get_coordinates(free.representative_point())[0] / 20) * 20
    row, column = rasterio.transform.rowcol(grid, x + 5, y - 5)
    image[:, row - 3 : row + 3, column - 3 : column] = np.arange(800, 1800, 100)[:, None, None]
    image[:, row - 3 : row + 3, column : column + 3] = np.arange(2000, 3000, 100)[:, None, None]
    edge_cases = {
        "between centres": shapely.box(x - 1, y - 2, x + 3, y + 2),
        "across an edge": shapely.box(x - 9, y + 3, x + 3, y + 9),
        "bow-tie": shapely.Polygon(
            [(x + 4, y + 10), (x + 13, y + 18), (x + 13, y + 10), (x + 4, y + 18)]
        ),
        "courtyard": shapely.Polygon(
            np.add(
                [(0, 0), (12, 0), (12, 9), (6, 9), (9, 3), (3, 3), (6, 9), (0, 9)], (x - 18, y - 18)
            )
        ),
    }
    extra = gpd.GeoDataFrame(
        {"number": [-1, -2, -3, -4]}, geometry=list(edge_cases.values()), crs=UTM
    ).to_crs(4326)
    near = gpd.GeoDataFrame({"name": ["near"]}, geometry=[first.envelope], crs=UTM).to_crs(4326)
    layers = dict(
        BUILDINGS=pd.concat([extra, roofs], ignore_index=True), QUADRATS=quadrats, AREA=near
    )
    layers |= dict(
        PV=pv[pv.intersects(quadrats.union_all())], REGIONS=quadrats, INPUT=layers["BUILDINGS"][:60]
    )
    window = np.s_[:, row - 40 : row + 40, column - 40 : column + 40]
    for month in range(1, 8):
        write_scene(
            directory / "scenes",
            f"2025-{month:02d}-15",
            image[window],
            np.full((80, 80), 4),
            UTM,
            x - 400,
            y + 400,
        )
    train(
        write_vector(
            directory / "q.gpkg",
            town.boundaries[~np.isin(range(14), quadrats.index)],
            name=list("abcdefghij"),
            rule1_complete=True,
        ),
        town.pv,
        town.buildings,
        town.composites,
        directory / "other_quadrats",
        ablation=False,
    )
    train_aerial(
        directory / "aerial", write_chips(directory / "chips"), 0.2, architecture="scattering1"
    )
    orthophoto = write_orthophoto(
        directory / "o.tif", list(edge_cases.values()), [edge_cases["across an edge"]], 0.2, UTM
    )
    composite = write_raster(directory / "c.tif", image, transform=grid, scale=1e-4)
    scores, scored_area = directory / "scores", near.geometry[0].buffer(0.008)
    score_region(town.buildings, town.composites, town.model, scores, area=scored_area)
    imagery, scored = dict(COMPOSITE=composite), dict(SCORES=scores, TRAINING=town.training)
    (directory / "pv.json").write_text(
        json.dumps(
            make_overpass_response(
                [TaggedFeature("way/1", near.geometry[0].centroid.buffer(1e-4), PV_TAGS)]
            )
        )
    )
    parameters = {
        "roofspectra": imagery,
        "scorelayer": imagery | dict(MODEL=town.model),
        "scoreregion": imagery | dict(MODEL=town.model),
        "train": imagery | dict(ABLATION=False),
        "compareweightings": imagery | dict(TRAINING=directory / "other_quadrats"),
        "suggestquadrats": dict(SIZE_KM2=0.05, COUNT=3),
        "capacity": scored,
        "drawreview": scored | dict(ROOFS=20),
        "exportleads": scored | dict(LIMIT=50),
        "fetchsolar": dict(FILE=directory / "pv.json"),
        "fetchbuildings": dict(ADDRESS=town.buildings, COUNTRY="PAK"),
        "buildcomposite": dict(START="2025-01-01", END="2025-02-01", SCENES=directory / "scenes"),
        "ndviseries": dict(START="2025-01-01", SCENES=directory / "scenes"),
        "scoreaerial": dict(ORTHOPHOTO=orthophoto, MODEL=directory / "aerial"),
    }
    for name, dataframe in layers.items():
        dataframe.to_file(directory / f"{name}.gpkg")
    yield SimpleNamespace(
        directory=directory,
        layers=layers,
        parameters=parameters,
        image=image,
        grid=grid,
        pixel=(row, column),
        expected={},
    )
    QgsProject.instance().clear()


def build_parameters(site, name, directory, **overrides):
    suffix = ".gpkg" if name in LAYER_OUTPUTS else ".geojson" if name == "exportleads" else ""
    layers = {key: site.directory / f"{key}.gpkg" for key in LAYERS[name].split()}
    return (
        layers | site.parameters.get(name, {}) | {"OUTPUT": directory / f"out{suffix}"} | overrides
    )


def read_numbers(name, path):
    """Return the numbers in the output, in an order that is independent of the input's."""
    if name == "exportleads":
        return np.sort(
            [
                json.loads(t)["features"][0]["geometry"]["coordinates"][0]
                for t in path.read_text().split("\x1e")[1:]
            ]
        )
    if name == "buildcomposite":
        with rasterio.open(next(path.glob("*.tif"))) as file:
            return file.read().sum(axis=(1, 2))
    if name in ("scoreregion", "fetchbuildings"):
        table = read_scores(path)
    elif name == "compareweightings":
        table = pd.read_csv(path / "quadrats.csv")
    else:
        inner = {"train": "buildings.gpkg", "capacity": "cells.gpkg", "drawreview": "review.gpkg"}
        table = gpd.read_file(path / inner.get(name, ""), layer=0)
    values = (
        table.drop(columns=["fid", "kept"], errors="ignore").select_dtypes("number").to_numpy(float)
    )
    return np.append(np.sort(values, axis=0), len(table))


def assert_matches_baseline(run, site, name, directory, **overrides):
    if name not in site.expected:
        (site.directory / name).mkdir()
        site.expected[name] = read_numbers(
            name, Path(run(name, **build_parameters(site, name, site.directory / name))["OUTPUT"])
        )
    actual = read_numbers(
        name, Path(run(name, **build_parameters(site, name, directory, **overrides))["OUTPUT"])
    )
    expected = site.expected[name]
    assert len(actual) and actual.shape == expected.shape
    # As pytest.approx(rel=2e-3, abs=2e-3), which loops in Python.
    tolerance = np.fmax(2e-3 * np.abs(expected.astype(float)), 2e-3)
    assert np.isclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True).all()


@pytest.mark.parametrize("name", [n for n in LAYERS if n not in (*LAYER_OUTPUTS, "exportleads")])
def test_no_foreign_file_in_the_output_directory_is_replaced(run, site, tmp_path, name):
    run(name, **build_parameters(site, name, tmp_path))
    run(name, **build_parameters(site, name, tmp_path))
    written = [path.relative_to(tmp_path) for path in (tmp_path / "out").glob("[!.]*")]
    assert written
    for index, file in enumerate(written):
        foreign = tmp_path / str(index) / file
        foreign.parent.mkdir(parents=True)
        foreign.write_text("mine")
        with pytest.raises(QgsProcessingException, match="[Cc]hoose"):
            run(name, **build_parameters(site, name, tmp_path / str(index)))
        assert foreign.read_text() == "mine"


@pytest.mark.parametrize("name", LAYERS)
def test_layers_in_different_crss(run, site, tmp_path, name):
    moved = {key: tmp_path / f"{key}.gpkg" for key in LAYERS[name].split()}
    for (key, path), crs in zip(moved.items(), (3857, 32642, "ESRI:54009"), strict=False):
        site.layers[key].to_crs(crs).to_file(path)
    assert_matches_baseline(run, site, name, tmp_path, **moved)


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
@pytest.mark.parametrize(
    "name, key", [(name, key) for name in LAYERS for key in LAYERS[name].split()]
)
def test_a_layer_with_no_crs(run, site, tmp_path, name, key):
    site.layers[key].to_crs(UTM).set_crs(None, allow_override=True).to_file(tmp_path / "a.fgb")
    with pytest.raises(QgsProcessingException, match="a.fgb has no CRS"):
        design = {"DESIGN": "cells"} if (name, key) == ("drawreview", "PV") else {}
        run(name, **build_parameters(site, name, tmp_path, **{key: tmp_path / "a.fgb"}), **design)


@pytest.mark.parametrize("name", LAYERS)
def test_filtered_layers_with_unsaved_edits(run, site, tmp_path, name):
    layers = {}
    for key in LAYERS[name].split():
        # On disk one feature is missing, and two wrong ones are there: one filtered, one deleted.
        dataframe, wrong = site.layers[key].assign(kept=1), site.layers[key][:1].assign(kept=1)
        wrong.geometry = wrong.translate(0.002, 0.002)
        pd.concat([wrong, wrong.assign(kept=0), dataframe[1:]]).to_file(tmp_path / f"{key}.gpkg")
        layers[key] = layer = QgsVectorLayer(str(tmp_path / f"{key}.gpkg"))
        layer.setSubsetString("kept = 1")
        layer.startEditing()
        added = QgsFeature(layer.getFeature(1))
        added["fid"] = None
        added.setGeometry(QgsGeometry.fromWkt(dataframe.geometry.iloc[0].wkt))
        assert layer.deleteFeature(1) and layer.addFeature(added)
    assert_matches_baseline(run, site, name, tmp_path, **layers)
    assert all(layer.isModified() and layer.rollBack() for layer in layers.values())


@pytest.mark.parametrize("name", [*LAYER_OUTPUTS, "capacity", "train", "scoreregion"])
def test_writing_into_a_geopackage_that_is_being_edited(run, site, tmp_path, name):
    path = tmp_path / "cells.gpkg"
    site.layers["AREA"].to_file(path)
    layer = QgsProject.instance().addMapLayer(QgsVectorLayer(str(path)))
    layer.startEditing()
    layer.changeAttributeValue(1, 1, "edited")
    table = f"ogr:dbname='{path}' table=\"cells\" (geom)"
    for output in (path, table) if name in LAYER_OUTPUTS else (tmp_path,):
        with pytest.raises(QgsProcessingException, match="being edited|a file of its own"):
            run(name, **build_parameters(site, name, tmp_path, OUTPUT=output))
    assert layer.commitChanges() and FileLayer(path).read_fields().name.tolist() == ["edited"]
    QgsProject.instance().clear()


def test_python_does_not_replace_a_geopackage_that_qgis_is_editing(qgis_app, village, tmp_path):
    capacity(village.scores, village.training, tmp_path)
    layer = QgsVectorLayer(str(tmp_path / "cells.gpkg"))
    layer.startEditing()
    with pytest.raises(InputError, match="open for editing"):
        capacity(village.scores, village.training, tmp_path)
    layer.rollBack()


def compute_expected_means(nan_at_the_edge=False):
    west, east = np.arange(0.08, 0.175, 0.01), np.arange(0.2, 0.295, 0.01)
    in_the_east = np.array([0.6, 0, 1, 0] if nan_at_the_edge else [0.75, 0.25, 1, 0])
    return np.array([16, 72, 36, 90]), west + in_the_east[:, None] * (east - west)


@pytest.mark.parametrize("encoding", ["corrected", "raw", "false flag", "one NaN"])
@pytest.mark.parametrize("name", ["roofspectra", "scorelayer", "scoreregion", "train"])
def test_edge_case_roofs_with_each_scene_encoding(run, site, town, tmp_path, name, encoding):
    image, options = site.image, dict(scale=1e-4, offset=-0.1)
    if encoding == "raw":
        image = image + 1000
    elif encoding != "false flag":
        image, options = (image / 1e4).astype("f4"), dict(nodata=0)
    if encoding == "one NaN":
        image[BANDS.index("B11"), site.pixel[0] - 1, site.pixel[1]] = np.nan
    arguments = build_parameters(
        site,
        name,
        tmp_path,
        COMPOSITE=write_raster(tmp_path / "c.tif", image, transform=site.grid, **options),
    )
    if encoding == "false flag":
        with pytest.raises(QgsProcessingException, match="applied already.*REFLECTANCE"):
            run(name, **arguments)
        arguments["REFLECTANCE"] = "scaled"
    output = Path(run(name, **arguments)["OUTPUT"])
    table = (
        read_scores(output)
        if name == "scoreregion"
        else gpd.read_file(output / ("buildings.gpkg" * (name == "train")))
    )
    points = site.layers["BUILDINGS"][:4].make_valid().representative_point()
    outlines = table.make_valid()
    actual = table.iloc[[outlines.intersects(point).argmax() for point in points]]
    area, means = compute_expected_means(encoding == "one NaN")
    assert name == "scorelayer" or actual.roof_area_m2.tolist() == pytest.approx(area, rel=1e-3)
    if name in ("roofspectra", "train"):
        assert actual[list(BAND_MEAN_COLUMNS)].to_numpy() == pytest.approx(means, abs=1e-5)
    else:
        assert actual.p_roofclf.tolist() == pytest.approx(
            read_model(town.model).predict_scores(area, means)[0], rel=2e-3
        )


@pytest.mark.parametrize("encoding", ["raw", "false flag", "one NaN"])
def test_no_scene_encoding_is_detected_as_change(run, site, town, tmp_path, encoding):
    image = (site.image + np.random.default_rng(0).integers(20, size=site.image.shape)).astype("f4")
    image += 1000 * (encoding == "raw")
    image[3][site.pixel] = np.nan if encoding == "one NaN" else image[3][site.pixel]
    options = dict(scale=1e-4, offset=-0.1 * (encoding != "one NaN"), nodata=0)
    before = write_raster(tmp_path / "b.tif", image, transform=site.grid, **options)
    run("detectchange", BEFORE=before, AFTER=site.directory / "c.tif", OUTPUT=tmp_path / "o.tif")
    assert (
        json.loads((tmp_path / "o.change.json").read_text())["scenes"][0]["changed"]
        < 1e-4 * image[0].size
    )
    arguments = dict(TRAINING=town.training, BEFORE=before, OUTPUT=tmp_path / "audit")
    run("auditlabels", **arguments, REFLECTANCE="scaled" if encoding == "false flag" else "auto")
    summary = json.loads((tmp_path / "audit" / "summary.json").read_text())
    assert summary["suspects"] < 0.002 * summary["compared"]


def test_edge_case_roofs_get_ndvi_and_an_aerial_score(run, site, tmp_path):
    run("ndviseries", **build_parameters(site, "ndviseries", tmp_path))
    red, nir = compute_expected_means()[1][:, [2, 6]].T
    assert gpd.read_file(tmp_path / "out.gpkg").ndvi_03[:4].tolist() == pytest.approx(
        (nir - red) / (nir + red), abs=1e-4
    )
    run("scoreaerial", **build_parameters(site, "scoreaerial", tmp_path))
    actual = gpd.read_file(tmp_path / "out.gpkg").p_aerial
    assert actual[:4].notna().all() and actual[4:].isna().all()


@pytest.mark.parametrize(
    "name", ["scoreregion", "checkquadrats", "capacity", "ndviseries", "scoreaerial"]
)
def test_consecutive_background_runs_give_the_same_result(
    run, site, qtbot, tmp_path, monkeypatch, name
):
    monkeypatch.setattr("earthpv_qgis.classifier.calibration_ratios.REPLICATE_COUNT", 100)
    algorithm = QgsApplication.processingRegistry().algorithmById(f"earthpv:{name}")
    arguments = build_parameters(site, name, tmp_path)
    for key in arguments.keys() & {"BUILDINGS", "INPUT", "PV", "QUADRATS", "REGIONS"}:
        # The fault is in the threading, so a few features are enough.
        arguments[key] = tmp_path / f"{key}.gpkg"
        feature_count = 1 if key in ("QUADRATS", "REGIONS") or name == "scoreaerial" else 8
        site.layers[key][:feature_count].to_file(arguments[key])
    if name == "ndviseries":
        # The shortest valid series: 6 steps, with a scene in 3 of them.
        arguments |= dict(STEPS=6, SCENES=tmp_path / "scenes")
        for scene in sorted((site.directory / "scenes").iterdir())[:6:2]:
            shutil.copytree(scene, tmp_path / "scenes" / scene.name)
    arguments = {key: str(v) if isinstance(v, Path) else v for key, v in arguments.items()}
    results = set()
    for _ in range(20):
        context, feedback = QgsProcessingContext(), QgsProcessingFeedback()
        task = QgsProcessingAlgRunnerTask(algorithm, arguments, context, feedback)
        with qtbot.waitSignal(task.executed, timeout=60_000) as finished:
            QgsApplication.taskManager().addTask(task)
        assert finished.args[0], feedback.textLog()
        del context, task
        results.add(read_numbers(name, Path(arguments["OUTPUT"])).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("name", ["fetchsolar", "fetchbuildings", "buildcomposite", "ndviseries"])
def test_cancelling_a_stalled_download_and_running_again(run, site, town, server, tmp_path, name):
    row, column = site.pixel
    corner = site.grid.c + 10 * (column - 40), site.grid.f - 10 * (row - 40)
    part = site.image[:, row - 40 : row + 40, column - 40 : column + 40]
    months = range(1, 8 if name == "ndviseries" else 2)
    items = [
        write_scene(tmp_path, f"2025-{m:02d}-15", part, np.full((80, 80), 4), UTM, *corner)
        for m in months
    ]
    handlers = {
        "fetchsolar": lambda _: site.directory / "pv.json",
        "fetchbuildings": lambda _: town.buildings,
    }
    handler, feedback = (
        handlers.get(name, make_catalogue_handler(tmp_path, items)),
        QgsProcessingFeedback(),
    )
    remote = {
        "fetchsolar": dict(FILE=None, ENDPOINT=server.url),
        "fetchbuildings": dict(ADDRESS=f"{server.url}/a.parquet"),
    }
    remote = remote.get(name, dict(SCENES=None, CATALOGUE=server.url))

    timed_out = []

    def stall(request):
        if not request.path.endswith("/search"):
            feedback.cancel()
            timed_out.append(not server.closed.wait(50))
        return handler(request)

    server.answer = stall
    assert (
        not run(name, feedback, **build_parameters(site, name, tmp_path, **remote))
        and not timed_out
    )
    server.answer = handler
    assert_matches_baseline(run, site, name, tmp_path, **remote)
