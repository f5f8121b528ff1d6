"""Every job that takes a layer, called from Python with the inputs of `tests.writers`."""

import json
import shutil
from pathlib import Path

import geopandas as gpd
import pandas as pd
import pyarrow.parquet as pq
import rasterio
import shapely

import earthpv_qgis
from earthpv_qgis import Progress, Year
from tests.helpers import UTM

P = Path
ROOFS_AND_IMAGERY = dict(buildings="@buildings", imagery=P("composites"))
LABELS = dict(quadrats="@quadrats", pv="@pv")
SCORED = dict(scores=P("scores"), training=P("training"))
MODEL = dict(model=P("training/model.json"))
FOOTPRINTS = dict(buildings="@buildings", area="@area")
SEASON = dict(first_day="2025-01-01", last_day="2025-04-01", scenes=P("scenes"))
MAPPED = dict(review=P("mapped"), files=P("mapped.csv"), reviewer="simulated")
CALLS = [
    ("fetch_buildings", "o", dict(area="@west", address=P("mirror.parquet"), country="PAK")),
    ("build_composite", "o", dict(area="@west", buildings="@western", first="@west", **SEASON)),
    ("suggest_quadrats", None, dict(FOOTPRINTS, quadrats="@west", count=2, size_km2=0.01)),
    ("fetch_solar", "o.gpkg", dict(area="@area", saved=P("pv.gpkg"))),
    ("check_quadrats", None, dict(LABELS, buildings="@buildings")),
    ("roof_spectra", "o.parquet", ROOFS_AND_IMAGERY),
    ("train", "o", dict(LABELS | ROOFS_AND_IMAGERY, ablation=False)),
    ("score_layer", "o.gpkg", ROOFS_AND_IMAGERY | MODEL),
    ("score_region", "o", dict(ROOFS_AND_IMAGERY | MODEL, area="@area")),
    (
        "capacity",
        "o",
        dict(SCORED, pv="@pv", candidates="@west", regions="@area", known_kwp="@known"),
    ),
    ("capacity", "o", dict(FOOTPRINTS, review=P("measured"), **LABELS)),
    ("draw_review", "o", dict(FOOTPRINTS, pv="@pv", candidates="@west", roofs=20, block_count=5)),
    ("import_review", None, dict(MAPPED, panel_layer="@pv", imagery_date_layer="@dates")),
    ("compare_weightings", "o", dict(LABELS | ROOFS_AND_IMAGERY, training=P("few"))),
    ("export_leads", "o.geojson", dict(SCORED, pv="@pv")),
    ("ndvi_series", "o.gpkg", dict(features="@west", year=None)),
    ("train_land_cover", "o", dict(series="@series", label_field="label", ablation=False)),
    ("explain_land_cover", "o.gpkg", dict(series="@series", model=P("land-cover"))),
    (
        "score_aerial",
        "o.gpkg",
        dict(buildings="@street", orthophoto=P("ortho.tif"), model=P("aerial")),
    ),
]
"""A job, its output's name, and its arguments. "@" marks a layer; a Path lies among the inputs."""
PROVENANCE_KEYS = {"created", "inputs", "digest", "measured"}
"""What must differ between two runs: when they ran, and what they read."""


def add_layers(directory):
    """Add the other inputs of CALLS to `directory`, and a copy of each layer in UTM."""
    names = "buildings", "quadrats", "pv", "area", "west", "street"
    layers = {name: gpd.read_file(directory / f"{name}.gpkg") for name in names}
    roofs = layers["buildings"].geometry
    layers["western"] = roofs[roofs.within(layers["west"].geometry[0])]
    layers["series"] = gpd.GeoDataFrame(pd.read_csv(directory / "series.csv"), geometry=roofs[:60])
    layers["known"] = gpd.GeoDataFrame({"kwp": 4.2, "pv_m2": [20, 22] * 20}, geometry=roofs[:40])
    layers["dates"] = layers["area"].assign(date="2025-06-01")
    for name, layer in layers.items():
        # An index would give the rows in another order, and sums would round otherwise.
        layer.to_crs(UTM).to_file(directory / f"utm-{name}.gpkg", SPATIAL_INDEX=False)
    create_measured_review(directory)


def create_measured_review(directory):
    review = directory / "measured"
    footprints = dict(buildings=directory / "buildings.gpkg", area=directory / "area.gpkg")
    earthpv_qgis.draw_review(
        **footprints, output=review, roofs=60, block_count=0, progress=Progress()
    )
    shutil.copytree(review, directory / "mapped")
    sheet = review / "tiles" / "verdicts.csv"
    rows = pd.read_csv(sheet, dtype=str).assign(**{"earthpv:verdict": "no"})
    rows.assign(**{"earthpv:verdict": "mapped"}).to_csv(directory / "mapped.csv", index=False)
    rows.loc[::4, ["earthpv:verdict", "earthpv:pv_m2"]] = "yes", "5"
    rows.to_csv(sheet, index=False)
    earthpv_qgis.import_review(review, [sheet], "simulated", progress=Progress())


def is_layer(value):
    return isinstance(value, str) and value.startswith("@")


def to_comparable(value):
    if isinstance(value, dict):
        return {
            key: to_comparable(item) for key, item in value.items() if key not in PROVENANCE_KEYS
        }
    if isinstance(value, list):
        return list(map(to_comparable, value))
    if isinstance(value, gpd.GeoDataFrame):
        shapes = shapely.to_wkb(value.geometry.to_numpy()).tolist()
        fields = value.drop(
            columns=["geometry", "fid"], errors="ignore"
        )  # read_file leaves fid out
        return str(value.crs), shapes, fields.to_csv(index=False)
    return value


def read_comparable(path):
    if path.suffix == ".json":
        return to_comparable(json.loads(path.read_text("utf-8")))
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pandas().drop(columns="fid", errors="ignore").to_csv()
    if path.suffix in (".gpkg", ".geojson"):
        return to_comparable(gpd.read_file(path, layer=0))
    if path.suffix == ".tif":
        with rasterio.open(path) as file:
            return file.transform, file.read().tobytes()
    return path.read_bytes() if path.suffix in (".csv", ".wkt", ".safetensors") else None


def run_call(call, inputs, directory, load_layer):
    """Return a job's result and files, with each layer's path passed through `load_layer`."""
    name, output, template = call
    arguments = {"output": directory / output} if output else {}
    for key, value in template.items():
        if is_layer(value):
            value = load_layer(inputs / f"utm-{value[1:]}.gpkg")
        elif isinstance(value, Path):
            value = str(inputs / value)
        elif key == "year":
            value = Year("2025-01-01", steps=6, scenes=inputs / "scenes")
        arguments[key] = value
    directory.mkdir()
    result = getattr(earthpv_qgis, name)(**arguments, progress=Progress())
    files = {
        path.relative_to(directory): read_comparable(path)
        for path in directory.rglob("*")
        if path.is_file()
    }
    return to_comparable(result), files
