"""Every format of an input gives the reference result, or an error that names the ambiguity.

Each format goes through the stages that read it. The other stages see only their stored output, so
the whole pipeline runs only for inputs that Processing resolves in a way of their own.
"""

from types import SimpleNamespace

import geopandas as gpd
import numpy as np
import pandas as pd
import pyogrio
import pytest
import rasterio
import shapely
from qgis.core import QgsCoordinateReferenceSystem, QgsProcessingException, QgsVectorLayer

from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.estimation.outputs import read_capacity
from earthpv_qgis.geometry import wkb
from earthpv_qgis.geometry.geodesy import compute_area_m2
from earthpv_qgis.imagery.bands import BANDS
from earthpv_qgis.labels.pv_reader import read_installations
from earthpv_qgis.simulation.scene import render_scene
from earthpv_qgis.simulation.world import simulate_world
from earthpv_qgis.simulation.writers import encode_wkb, sample_mapped_pv, write_scene
from earthpv_qgis.storage.footprint_reader import read_footprints_near
from earthpv_qgis.storage.vector_layers import as_layer
from tests.helpers import UTM, read_scores, write_raster, write_vector
from tests.input_formats import BAND_ORDERS, BUILDING_WRITERS, PV_WRITERS, write_pbf

pytestmark = pytest.mark.filterwarnings("ignore:Column names longer", "ignore:Normalized")
TOLERANCE = 2e-3
BOX = 73.01, 30.51, 73.06, 30.55
HALVES = [shapely.box(73.01, 30.51, 73.035, 30.55), shapely.box(73.035, 30.51, 73.06, 30.55)]
NOT_PV = [
    {"building": "yes"},
    {"power": "substation"},
    {"power": "plant", "plant:source": "gas"},
    {"power": "generator", "generator:source": "diesel"},
    {"construction:power": "plant", "plant:source": "solar"},
]
SHUFFLED = BAND_ORDERS["RGBN first"]
IMAGERY_ENCODINGS = {
    "named in another order": (lambda v: v[SHUFFLED], dict(names=[BANDS[b] for b in SHUFFLED])),
    "unnamed": (lambda v: v, dict(names=None)),
    "named in a tag": (lambda v: v[::-1], dict(names=None, tags={"bands": " ".join(BANDS[::-1])})),
    "0 to 1": (lambda v: (v / 1e4).astype("f4"), {}),
    "offset": (lambda v: v + 1000, {}),
    "offset, scale stated": (lambda v: v + 1000, dict(scale=1e-4)),
    "offset, 0 to 1": (lambda v: (v / 1e4 + 0.1).astype("f4"), {}),
}
AMBIGUOUS_IMAGERY = {
    "x 65,535": (lambda v: (v * 6.5535).astype("u2"), {}, "Set REFLECTANCE"),
    "offset falsely stated": (lambda v: v, dict(scale=1e-4, offset=-0.1), "Set REFLECTANCE"),
    "x 20,000": (lambda v: v * 2, {}, "Set REFLECTANCE"),
    "cast to zero": (lambda v: v // 10_000, {}, "saved as whole numbers"),
    **{
        name: (lambda v, order=order: v[order], dict(names=None), "Give their order as BANDS")
        for name, order in BAND_ORDERS.items()
    },
}


def select(arguments, *prefixes):
    return {key: value for key, value in arguments.items() if key.startswith(prefixes)}


def run_pipeline(run, arguments, directory):
    training, scores = directory / "training", directory / "scores"
    labelled = select(arguments, "BUILDINGS", "COMPOSITE", "QUADRATS", "PV")
    model = run("train", **labelled, ABLATION=False, OUTPUT=training)["MODEL"]
    scored = select(arguments, "BUILDINGS", "COMPOSITE", "AREA")
    run("scoreregion", **scored, MODEL=model, OUTPUT=scores)
    return run_capacity(run, arguments | dict(SCORES=scores, TRAINING=training), directory)


def run_capacity(run, arguments, directory):
    """Return the total, its ratio to the register, and each region's estimate."""
    inputs = select(arguments, "PV", "REGI", "SCORES", "TRAINING")
    run("capacity", **inputs, OUTPUT=directory / "capacity")
    summary = read_capacity(directory / "capacity")
    regions = [region["best_mwp"]["estimate"] for region in summary["regions"]]
    return [summary["best_mwp"]["estimate"], summary["register"]["ratio"], *regions]


def run_scoring(run, arguments, directory):
    """Return the roof count, the roof area and the score-weighted roof area."""
    inputs = select(arguments, "BUILDINGS", "COMPOSITE", "AREA", "MODEL")
    run("scoreregion", **inputs, OUTPUT=directory / "scored")
    roofs = read_scores(directory / "scored")
    return [len(roofs), roofs.roof_area_m2.sum(), roofs.roof_area_m2 @ roofs.p_roofclf]


@pytest.fixture(scope="module")
def reference(run, tmp_path_factory):
    """A small study in plain formats, and its results. `subset` is every sixth roof."""
    directory, rng = tmp_path_factory.mktemp("reference"), np.random.default_rng(5)
    world = simulate_world(BOX, np.array([[6000]]), rng)
    write_scene(render_scene(world, rng), BOX, directory)
    roofs, quadrats = wkb.to_shapely(encode_wkb(world.roofs)), world.sample_quadrats(6, rng)
    tags, panels = sample_mapped_pv(world, quadrats, 0.3, rng)
    (directory / "register.csv").write_text("name,MWp\nKöln,1.5\nBonn,2\n", "utf-8")
    fields = dict(name=[*"abcdef"], rule1_complete=True)
    arguments = dict(
        BUILDINGS=write_vector(directory / "roofs.parquet", roofs),
        COMPOSITE=next(directory.glob("*.tif")),
        QUADRATS=write_vector(directory / "q.gpkg", quadrats, **fields),
        PV=write_vector(directory / "pv.gpkg", panels, **tags),
        AREA=write_vector(directory / "area.gpkg", [shapely.box(*BOX)]),
        REGIONS=write_vector(directory / "regions.gpkg", HALVES, name=["Köln", "Bonn"]),
        REGISTER=directory / "register.csv",
        TRAINING=directory / "training",
        MODEL=directory / "training" / "model.json",
        SCORES=directory / "scores",
    )
    estimates = run_pipeline(run, arguments, directory)
    assert estimates[0] == pytest.approx(world.panel_area_m2.sum() * 0.18e-3, rel=0.4)
    subset_path = write_vector(directory / "subset.parquet", roofs[::6])
    return SimpleNamespace(
        arguments=arguments,
        estimates=estimates,
        roofs=roofs,
        subset=roofs[::6],
        subset_path=subset_path,
        subset_totals=run_scoring(run, arguments | dict(BUILDINGS=subset_path), directory),
        quadrats=quadrats,
        panels=panels,
        tags=tags,
    )


@pytest.fixture
def assert_same(run, reference, tmp_path):
    """Return a function that runs `stage` with some inputs replaced, and checks its result."""

    def assert_same(stage, tolerance=TOLERANCE, **overrides):
        expected = reference.subset_totals if stage is run_scoring else reference.estimates
        result = stage(run, reference.arguments | overrides, tmp_path)
        assert result == pytest.approx(expected, tolerance)

    return assert_same


def sum_training_roofs(source, quadrats):
    roofs, _ = read_footprints_near(as_layer(source), shapely.bounds(quadrats), SILENT)
    is_inside = roofs.is_inside(shapely.union_all(quadrats))
    return [is_inside.sum(), roofs.area_m2[is_inside].sum()]


def sum_training_pv(source, quadrats):
    pv = read_installations(as_layer(source), shapely.bounds(quadrats), SILENT)
    area_m2 = compute_area_m2(shapely.intersection(pv.geometry, shapely.union_all(quadrats)))
    return [area_m2[rows].sum() for rows in (pv.has_area, pv.on_roof, pv.on_ground, pv.is_plant)]


@pytest.mark.parametrize("name", [n for n in BUILDING_WRITERS if n not in ("folder", "a.zip")])
def test_footprints_in_a_file(reference, assert_same, tmp_path, name):
    source = BUILDING_WRITERS[name](tmp_path / name, reference.subset)
    # A duplicate that lies 1 m off and is kept covers slightly different pixels.
    tolerance = 0.03 if name == "shifted.gpkg" else TOLERANCE
    assert_same(run_scoring, tolerance, BUILDINGS=source)
    expected = sum_training_roofs(reference.subset_path, reference.quadrats)
    assert sum_training_roofs(source, reference.quadrats) == pytest.approx(expected, tolerance)


def test_footprints_in_a_directory(reference, assert_same, tmp_path):
    source = BUILDING_WRITERS["folder"](tmp_path / "folder", reference.roofs)
    assert_same(run_pipeline, BUILDINGS=None, BUILDINGS_FOLDER=source)


def test_footprints_in_a_zip_as_qgis_names_it(reference, assert_same, tmp_path):
    source = BUILDING_WRITERS["a.zip"](tmp_path / "a.zip", reference.roofs)
    assert_same(run_pipeline, BUILDINGS=f"/vsizip/{source}/data/a.shp")


def test_footprints_in_one_of_several_layers(reference, assert_same, tmp_path):
    path = tmp_path / "a.gpkg"
    for name, roofs in (("old", reference.subset), ("new", reference.roofs)):
        gpd.GeoSeries(roofs, crs=4326).to_file(path, layer=name)
    with pytest.raises(QgsProcessingException, match="Which is meant"):
        assert_same(run_pipeline, BUILDINGS=path)
    assert_same(run_pipeline, BUILDINGS=f"{path}|layername=new")


def test_footprints_with_a_crs_override_and_a_filter(reference, assert_same, tmp_path):
    shapes = gpd.GeoSeries([*reference.roofs, *HALVES], crs=4326).to_crs(UTM)
    kept = [1] * len(reference.roofs) + [0, 0]
    layer = QgsVectorLayer(str(write_vector(tmp_path / "a.gpkg", shapes, 3857, kept=kept)))
    layer.setCrs(QgsCoordinateReferenceSystem(UTM))
    layer.setSubsetString("kept = 1")
    assert_same(run_pipeline, BUILDINGS=layer)


@pytest.mark.parametrize("name", [*PV_WRITERS, "a.osm.pbf"])
def test_pv_among_other_features(reference, assert_same, tmp_path, name):
    shapes = [*reference.panels, *reference.roofs[::20][:250]]
    tags = reference.tags.to_dict("records") + NOT_PV * 50
    if name in PV_WRITERS:
        source = PV_WRITERS[name](tmp_path / name, shapes, tags)
    else:
        source = write_pbf(tmp_path / name, zip(shapes, tags, strict=True))
    assert_same(run_capacity, PV=source)
    expected = sum_training_pv(reference.arguments["PV"], reference.quadrats)
    assert sum_training_pv(source, reference.quadrats) == pytest.approx(expected, TOLERANCE)


def test_own_panels_without_tags(reference, assert_same, tmp_path):
    fields = dict(location=reference.tags.location, plant="Ali Solar Ltd")
    source = write_vector(tmp_path / "a.gpkg", reference.panels, **fields)
    assert_same(run_pipeline, 0.03, PV=source)


def test_dissolved_pv(reference, assert_same, tmp_path):
    tags, locations = reference.tags.drop_duplicates(), reference.tags.location
    shapes = [shapely.union_all(reference.panels[locations == value]) for value in tags.location]
    assert_same(run_pipeline, PV=write_vector(tmp_path / "a.gpkg", shapes, **tags))


def test_quadrats_and_an_area_as_a_drawing_program_saves_them(reference, assert_same, tmp_path):
    fields = dict(name="Untitled Polygon", rule1_complete="yes", id=np.arange(6)[::-1])
    assert_same(
        run_pipeline,
        0.02,  # their names order the bootstrap replicates
        QUADRATS=write_vector(tmp_path / "q.geojson", reference.quadrats, **fields),
        AREA=write_vector(tmp_path / "a.kml", HALVES),
    )


def write_composite(reference, path, encode, options):
    with rasterio.open(reference.arguments["COMPOSITE"]) as file:
        return write_raster(path, encode(file.read()), transform=file.transform, **options)


@pytest.mark.parametrize("name", IMAGERY_ENCODINGS)
def test_imagery_encoding(reference, assert_same, tmp_path, name):
    composite = write_composite(reference, tmp_path / "c.tif", *IMAGERY_ENCODINGS[name])
    assert_same(run_scoring, BUILDINGS=reference.subset_path, COMPOSITE=composite)


def test_training_on_imagery_with_an_offset(reference, assert_same, tmp_path):
    composite = write_composite(reference, tmp_path / "c.tif", *IMAGERY_ENCODINGS["offset"])
    assert_same(run_pipeline, COMPOSITE=composite)


@pytest.mark.parametrize("name", AMBIGUOUS_IMAGERY)
def test_ambiguous_imagery_is_rejected(reference, assert_same, tmp_path, name):
    encode, options, message = AMBIGUOUS_IMAGERY[name]
    composite = write_composite(reference, tmp_path / "c.tif", encode, options)
    with pytest.raises(QgsProcessingException, match=message):
        assert_same(run_pipeline, COMPOSITE=composite)


def test_regions_by_a_chosen_field_in_another_script(assert_same, tmp_path):
    regions = write_vector(tmp_path / "r.gpkg", HALVES, name="Grid", zila=["कोटा", "कटा"])
    (tmp_path / "r.csv").write_text("ज़िला;kWp\nकोटा;1500\nकटा;2000\n", "utf-8")
    assert_same(run_capacity, REGIONS=regions, REGION_FIELD="zila", REGISTER=tmp_path / "r.csv")


def test_a_register_in_a_workbook(assert_same, tmp_path):
    table = pd.DataFrame({"Kreis": ["KOLN", "Bonn", "Total"], "Leistung (kWp)": [1500, 2000, 3500]})
    pyogrio.write_dataframe(table, tmp_path / "r.xlsx")
    assert_same(run_capacity, REGISTER=tmp_path / "r.xlsx")


@pytest.mark.parametrize(
    "text, message",
    [
        (b"name,year,MWp\nBonn,2024,1\nBonn,2025,2\n", "running totals"),
        (b"name,1000 kW\nBonn,2\n", "which unit"),
        ("name,MWp\nKöln,1.5\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_an_ambiguous_register_is_rejected(assert_same, tmp_path, text, message):
    (tmp_path / "r.csv").write_bytes(text)
    with pytest.raises(QgsProcessingException, match=message):
        assert_same(run_capacity, PV=None, REGISTER=tmp_path / "r.csv")
