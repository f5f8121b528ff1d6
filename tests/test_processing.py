import json

import geopandas as gpd
import numpy as np
import pytest
from qgis.core import (
    Qgis,
    QgsApplication,
    QgsCoordinateReferenceSystem,
    QgsFeature,
    QgsGeometry,
    QgsProcessingAlgRunnerTask,
    QgsProcessingContext,
    QgsProcessingException,
    QgsProcessingFeatureSourceDefinition,
    QgsProcessingFeedback,
    QgsProject,
    QgsVectorFileWriter,
    QgsVectorLayer,
)
from qgis.PyQt.QtCore import Qt

from tests.helpers import UTM, X0, Y0, make_box, make_flat_image, write_raster, write_vector
from tools import make_reference


@pytest.fixture
def scene(tmp_path):
    roofs = [make_box(20 * i, 50, 5, i + 1) for i in range(4)]
    layer = write_vector(tmp_path / "roofs.gpkg", roofs, UTM, kind=["a", "b", "a", "a"])
    yield {"BUILDINGS": layer, "COMPOSITE": write_raster(tmp_path / "a.tif", make_flat_image())}
    QgsProject.instance().clear()


def get_roof_areas(layer):
    return [
        feature["roof_area_m2"] and round(feature["roof_area_m2"])
        for feature in layer.getFeatures()
    ]


def test_every_algorithm_has_help_and_runs_in_the_background(run):
    for algorithm in QgsApplication.processingRegistry().providerById("earthpv").algorithms():
        assert len(algorithm.shortHelpString()) > 80
        assert not algorithm.flags() & Qgis.ProcessingAlgorithmFlag.NoThreading
        assert all(parameter.help() for parameter in algorithm.parameterDefinitions())


def test_the_pipeline_runs_through_processing(run, town, tmp_path):
    inputs = {"BUILDINGS": town.buildings, "COMPOSITE_FOLDER": town.composites}
    training_outputs = run(
        "train",
        QUADRATS=town.quadrats,
        PV=town.pv,
        **inputs,
        ABLATION=False,
        OUTPUT="TEMPORARY_OUTPUT",
    )
    scores = run(
        "scoreregion", **inputs, MODEL=training_outputs["MODEL"], OUTPUT="TEMPORARY_OUTPUT"
    )
    capacity_outputs = run(
        "capacity",
        SCORES=scores["OUTPUT"],
        TRAINING=training_outputs["OUTPUT"],
        WEIGHTING="threshold",
        DEDUP=0,
        OUTPUT=tmp_path,
    )
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert training_outputs["MEDIAN_AUC"] == town.summary["median_auc"]
    assert capacity_outputs["BEST_MWP"] == summary["best_mwp"]["estimate"]
    assert (summary["settings"]["weighting"], summary["settings"]["dedup"]) == (
        "threshold",
        "subtract",
    )
    for removed in (1, "distance"):
        with pytest.raises(QgsProcessingException, match="DEDUP: The rule distance .* removed"):
            run("capacity", SCORES=scores["OUTPUT"], DEDUP=removed, OUTPUT=tmp_path)


def test_a_filter_unsaved_edits_and_a_selection_are_honoured(run, scene):
    layer = QgsVectorLayer(str(scene["BUILDINGS"]))
    QgsProject.instance().addMapLayer(layer)
    layer.setSubsetString("kind = 'a'")
    layer.startEditing()
    layer.deleteFeature(1)
    layer.changeGeometry(3, QgsGeometry.fromWkt(make_box(0, 0, 7, 7).wkt))
    scene["BUILDINGS"] = layer
    assert sorted(get_roof_areas(run("roofspectra", **scene, OUTPUT="memory:")["OUTPUT"])) == [
        20,
        49,
    ]
    layer.selectByIds([4])
    scene["BUILDINGS"] = QgsProcessingFeatureSourceDefinition(layer.id(), True)
    assert get_roof_areas(run("roofspectra", **scene, OUTPUT="memory:")["OUTPUT"]) == [20]
    layer.rollBack()


@pytest.mark.parametrize("saved", [False, True])
def test_curves_bow_ties_and_repeated_fids_do_not_stop_a_run(run, scene, tmp_path, saved):
    layer = QgsVectorLayer(f"CurvePolygon?crs={UTM}&field=fid:integer", "curves", "memory")
    x, y = X0 + 50, Y0 + 50
    for text in (
        f"CurvePolygon(CircularString({x} {y}, {x + 20} {y}, {x} {y}))",
        f"Polygon(({x} {y}, {x + 9} {y + 8}, {x + 9} {y}, {x} {y + 8}, {x} {y}))",
    ):
        feature = QgsFeature(layer.fields())
        feature.setGeometry(QgsGeometry.fromWkt(text))
        feature["fid"] = 1
        layer.dataProvider().addFeature(feature)
    if saved:
        options = QgsVectorFileWriter.SaveVectorOptions()
        options.layerOptions = ["FID=key"]
        QgsVectorFileWriter.writeAsVectorFormatV3(
            layer, str(tmp_path / "c.gpkg"), layer.transformContext(), options
        )
    run(
        "roofspectra",
        **scene | {"BUILDINGS": tmp_path / "c.gpkg" if saved else layer},
        OUTPUT=tmp_path / "o.gpkg",
    )
    assert gpd.read_file(tmp_path / "o.gpkg").roof_area_m2.tolist() == pytest.approx(
        [100 * np.pi, 36], rel=2e-3
    )


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
def test_a_crs_assigned_in_qgis_is_used(run, scene, tmp_path):
    layer = QgsVectorLayer(str(write_vector(tmp_path / "a.shp", [make_box(0, 0, 9, 9)], None)))
    with pytest.raises(QgsProcessingException, match="no CRS"):
        run("roofspectra", **scene | {"BUILDINGS": layer}, OUTPUT="memory:")
    layer.setCrs(QgsCoordinateReferenceSystem(UTM))
    assert get_roof_areas(
        run("roofspectra", **scene | {"BUILDINGS": layer}, OUTPUT="memory:")["OUTPUT"]
    ) == [81]


@pytest.mark.parametrize("name", ["o.gpkg", "o.geojson", "o.parquet"])
def test_scorelayer_writes_null_without_imagery(run, scene, town, tmp_path, name):
    roofs = write_vector(
        tmp_path / "b.gpkg", [make_box(0, 0, 9, 9), make_box(900, 0, 9, 9)], UTM, kind=["x", "y"]
    )
    run("scorelayer", **scene | {"BUILDINGS": roofs}, MODEL=town.model, OUTPUT=tmp_path / name)
    result = (gpd.read_parquet if "parquet" in name else gpd.read_file)(tmp_path / name)
    assert result.kind.tolist() == ["x", "y"]
    assert result[["p_roofclf", "sppi", "flagged"]].isna().sum(axis=1).tolist() == [0, 3]


def test_an_output_never_replaces_its_input(run, scene):
    with pytest.raises(QgsProcessingException, match="would replace it"):
        run("roofspectra", **scene, OUTPUT=scene["BUILDINGS"])
    assert len(gpd.read_file(scene["BUILDINGS"])) == 4


def test_a_missing_package_is_named(run, scene, monkeypatch):
    def raise_missing_module(*arguments, **options):
        raise ModuleNotFoundError(name="rasterio")

    monkeypatch.setattr("earthpv_qgis.imagery.mosaic.Imagery.open", raise_missing_module)
    with pytest.raises(QgsProcessingException, match="needs the Python package rasterio.*install"):
        run("roofspectra", **scene, OUTPUT="memory:")


def test_progress_rises_and_cancelling_leaves_no_result(run, town, tmp_path):
    feedback, percentages = QgsProcessingFeedback(), []
    direct = Qt.ConnectionType.DirectConnection
    feedback.progressChanged.connect(
        lambda p: (percentages.append(p), p > 50 and feedback.cancel()), direct
    )
    inputs = {"BUILDINGS": town.buildings, "COMPOSITE_FOLDER": town.composites}
    run("train", feedback, QUADRATS=town.quadrats, PV=town.pv, **inputs, OUTPUT=tmp_path / "out")
    assert len(percentages) > 10 and percentages == sorted(percentages) and percentages[-1] < 60
    assert not (tmp_path / "out" / "model.json").exists()


def test_twenty_background_runs_in_a_row(run, scene, qtbot):
    algorithm = QgsApplication.processingRegistry().algorithmById("earthpv:roofspectra")
    parameters = {name: str(path) for name, path in scene.items()} | {"OUTPUT": "memory:"}
    for _ in range(20):
        context, feedback = QgsProcessingContext(), QgsProcessingFeedback()
        task = QgsProcessingAlgRunnerTask(algorithm, parameters, context, feedback)
        with qtbot.waitSignal(task.executed, timeout=30_000) as finished:
            QgsApplication.taskManager().addTask(task)
        assert get_roof_areas(context.getMapLayer(finished.args[1]["OUTPUT"])) == [5, 10, 15, 20]


def test_the_reference_page_is_current(run):
    assert make_reference.PATH.read_text("utf-8") == make_reference.build_reference()


def test_a_selection_from_a_truncated_shapefile_is_rejected(run, tmp_path):
    roofs = [make_box(20 * index, 0, 9, 9) for index in range(4)]
    table = write_vector(tmp_path / "a.shp", roofs, UTM, kept=1).with_suffix(".dbf")
    table.write_bytes(table.read_bytes()[:-25])
    selection = QgsProcessingFeatureSourceDefinition(str(tmp_path / "a.shp"), featureLimit=4)
    raster = write_raster(tmp_path / "a.tif", make_flat_image())
    with pytest.raises(QgsProcessingException, match="a.dbf is truncated"):
        run("roofspectra", BUILDINGS=selection, COMPOSITE=raster, OUTPUT=tmp_path / "o.gpkg")
