"""GeoDataFrames and shapely geometries as layer arguments."""

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely

from earthpv_qgis.core.errors import InputError
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.labels.pv_reader import read_pv
from earthpv_qgis.storage.vector_layers import as_layer, read_area, read_features
from tests.helpers import PV_TAGS, UTM, make_box

SHAPES = [make_box(0, 0, 100, 100), make_box(200, 0, 100, 100)]
IN_UTM = gpd.GeoSeries(SHAPES, crs=UTM)
IN_DEGREES = IN_UTM.to_crs(4326)
SOURCES = {
    "GeoSeries": IN_UTM,
    "GeoDataFrame": IN_UTM.to_frame("geometry"),
    "another column": IN_UTM.to_frame("outline"),
    "a CRS with no code": IN_UTM.to_crs("+proj=tmerc +lat_0=30 +lon_0=73 +ellps=WGS84"),
    "heights": IN_UTM.force_3d(7),
    "GeometryArray": IN_UTM.array,
    "SRID": shapely.set_srid(shapely.MultiPolygon(SHAPES), 32643),
    "bare": IN_DEGREES.union_all(),
    "list": [*IN_DEGREES, None],
    "array": IN_DEGREES.to_numpy(),
    "DataFrame": pd.DataFrame({"geometry": list(IN_DEGREES)}),
}


@pytest.mark.parametrize("name", SOURCES)
def test_every_source_type_gives_the_same_area(name):
    assert shapely.hausdorff_distance(read_area(SOURCES[name]), IN_DEGREES.union_all()) < 1e-8


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (SHAPES[0], "cannot be longitude and latitude"),
        (gpd.GeoSeries(list(IN_DEGREES)), "set_crs"),
        (gpd.GeoSeries(SHAPES, crs=4326), "not on Earth"),
        (shapely.set_srid(SHAPES, [32643, 32644]), "different SRIDs"),
        (shapely.set_srid(SHAPES[0], 999_999), "CRS"),
        (pd.DataFrame({"name": ["a"]}), "no geometries"),
        (["a.gpkg", "b.gpkg"], "holds str"),
        ((73.0, 30.0, 73.1, 30.1), "holds float"),
        (IN_UTM[:0], "no polygon"),
        (shapely.Point(73, 30), "no polygon"),
        (None, "not a layer"),
    ],
)
def test_an_invalid_source_is_rejected_with_its_cause(source, message):
    with pytest.raises(InputError, match=message):
        read_area(source)


def test_columns_of_any_type_are_read():
    table = gpd.GeoDataFrame(
        {
            "mixed": [1, "two"],
            "kind": pd.Categorical(["a", None]),
            "gap": ["yes", np.nan],
            "nodes": [[1, 2], []],
            7: [0.5, 1.5],
            "middle": IN_UTM.centroid,
        },
        geometry=IN_UTM,
    ).set_axis(pd.Index(["east", "west"], name="name"))
    fields = read_features(as_layer(table), lambda field: True)[1]
    assert list(fields) == ["name", "mixed", "kind", "gap", "nodes", "7"]
    assert fields.iloc[0].tolist() == ["east", "1", "a", "yes", "[1, 2]", 0.5]
    assert fields.iloc[1].isna().tolist() == [False, False, True, True, False, False]


def test_tags_may_be_dictionaries():
    thermal = PV_TAGS | {"generator:method": "thermal"}
    table = gpd.GeoDataFrame({"tags": [PV_TAGS, thermal]}, geometry=IN_UTM)
    assert len(read_pv(as_layer(table), None, SILENT).kinds) == 1
