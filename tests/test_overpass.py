import json
from urllib.parse import unquote_plus

import geopandas as gpd
import pytest
import shapely
from qgis.core import QgsProcessingException

from earthpv_qgis.core.errors import Cancelled, FormatError, ServiceError
from earthpv_qgis.core.progress import Progress
from earthpv_qgis.labels.solar_features import read_solar
from earthpv_qgis.storage.osm_data import OsmData
from earthpv_qgis.workflows.fetching.solar import fetch_solar
from tests.helpers import PV_TAGS, SQUARE, make_overpass_response, make_panel, write_vector
from tests.servers import Server

VALID_RESPONSE = make_overpass_response([make_panel(n) for n in range(10)])


def make_ring(*corners):
    return [{"lon": 73 + x / 1e3, "lat": 30 + y / 1e3} for x, y in corners]


def test_ways_relations_and_nodes_each_once_without_thermal(server, run, tmp_path):
    members = [
        {"type": "way", "ref": 1, "role": "outer", "geometry": make_ring((1, 1), (5, 1), (5, 5))},
        {"type": "way", "ref": 2, "role": "outer", "geometry": make_ring((1, 1), (1, 5), (5, 5))},
        {
            "type": "way",
            "ref": 3,
            "role": "inner",
            "geometry": make_ring((2, 2), (3, 2), (3, 3), (2, 3), (2, 2)),
        },
    ]
    plant = {"type": "multipolygon", "power": "plant", "plant:source": "solar"}
    elements = make_overpass_response(
        [make_panel(0, location="roof"), make_panel(1, **{"generator:method": "thermal"})]
    )["elements"]
    elements += [{"type": "relation", "id": 7, "members": members, "tags": plant}]
    elements += [
        {"type": "node", "id": n, **make_ring((n, 9))[0], "tags": PV_TAGS} for n in (8, 4000)
    ]
    server.answer = lambda request: {"elements": elements}
    area = write_vector(tmp_path / "area.gpkg", [shapely.box(73, 30, 74.5, 30.01)])
    result = gpd.read_file(
        run("fetchsolar", AREA=area, ENDPOINT=server.url, OUTPUT=tmp_path / "pv.gpkg")["OUTPUT"]
    )
    assert dict(zip(result.osm_id, result.placement, strict=True)) == {
        "way/1": "roof",
        "relation/7": "ground",
        "node/8": "unknown",
    }
    assert result.geometry[1].area == pytest.approx(15e-6)
    assert len(server.requests) == 2 and "EarthPV" in server.requests[0].headers["User-Agent"]
    assert '"plant:source"="solar"](29.9999999,72.9999999,30.01' in unquote_plus(
        server.requests[0].body.decode()
    )


def test_a_saved_file_goes_to_a_temporary_output(run, tmp_path):
    (tmp_path / "saved.json").write_text(json.dumps(VALID_RESPONSE))
    result = run(
        "fetchsolar",
        AREA=write_vector(tmp_path / "a.gpkg", [SQUARE]),
        FILE=tmp_path / "saved.json",
        OUTPUT="memory:",
    )
    assert len(gpd.read_file(result["OUTPUT"])) == 10


def test_the_recorded_austrian_pull(server, shared_data, tmp_path):
    """Two of the area's tiles return the whole recording, so each feature arrives twice."""
    recording = shared_data / "austria" / "overpass_solar.json"
    server.answer = lambda request: recording if len(server.requests) <= 2 else {"elements": []}
    features = fetch_solar(
        shapely.box(9, 46, 17.5, 49.1), tmp_path / "pv.gpkg", endpoint=server.url
    )
    result = {feature.osm_id: feature for feature in features}
    assert len(features) == len(result) == 2104
    assert sum(key.startswith("relation") for key in result) == 2
    reference = gpd.read_parquet(shared_data / "austria" / "pv_polygons.parquet").dropna(
        subset="osm_way_id"
    )
    pairs = [
        (result.get(f"way/{n}"), shape)
        for n, shape in zip(reference.osm_way_id, reference.geometry, strict=True)
    ]
    assert sum(bool(feature and feature.geometry.equals(shape)) for feature, shape in pairs) > 2080


@pytest.mark.parametrize(
    "name",
    [
        "remark-runtime-error-01.json",
        "remark-runtime-error-01.xml",
        "remark-runtime-remark-01.json",
        "bad-request.html",
    ],
)
def test_recorded_failures_are_errors(server, shared_data, tmp_path, name):
    server.answer = lambda request: shared_data / "overpass" / name
    with pytest.raises(ServiceError, match="partial|not complete"):
        fetch_solar(SQUARE, tmp_path / "pv.gpkg", endpoint=server.url, retries=1)
    assert not (tmp_path / "pv.gpkg").exists()


def test_recorded_xml_and_json_give_the_same_way(shared_data):
    paths = (shared_data / "overpass" / f"way-03.{suffix}" for suffix in ("xml", "json"))
    a, b = (
        list(OsmData.parse(p.read_bytes(), p).iter_features(lambda type_, _: type_ == "way", p))
        for p in paths
    )
    assert a == b and a[0].geometry.length > 0


@pytest.mark.parametrize(
    "response",
    [
        VALID_RESPONSE | {"remark": "timed out"},
        {"elements": []},
        make_overpass_response([make_panel(0)]),
        json.dumps(VALID_RESPONSE).encode()[:300],
        (504, b""),
        (406, b""),
    ],
    ids=["remark", "empty", "smaller", "truncated", "overloaded", "refused"],
)
def test_a_bad_response_never_replaces_good_labels(server, run, tmp_path, response):
    arguments = dict(
        AREA=write_vector(tmp_path / "a.gpkg", [SQUARE]),
        ENDPOINT=server.url,
        RETRIES=1,
        OUTPUT=tmp_path / "pv.gpkg",
    )
    server.answer = lambda request: VALID_RESPONSE
    run("fetchsolar", **arguments)
    server.answer = lambda request: response
    with pytest.raises(QgsProcessingException, match="kept|Nothing was changed|refuses"):
        run("fetchsolar", **arguments)
    assert len(gpd.read_file(tmp_path / "pv.gpkg")) == 10


def test_busy_or_empty_responses_are_retried_and_changes_are_logged(server, tmp_path):
    moved = make_overpass_response([make_panel(0, location="roof"), *map(make_panel, range(2, 12))])
    responses, messages = (
        iter([(429, b""), (504, b""), {"elements": []}, VALID_RESPONSE, moved]),
        [],
    )
    server.answer = lambda request: next(responses)
    assert len(fetch_solar(SQUARE, tmp_path / "pv.geojson", endpoint=server.url)) == 10
    fetch_solar(
        SQUARE, tmp_path / "pv.geojson", endpoint=server.url, progress=Progress(say=messages.append)
    )
    assert "2 added, 1 changed, 1 removed" in messages[0]


def test_a_stalled_download_can_be_cancelled_and_run_again(server, tmp_path):
    server.answer = lambda request: server.closed.wait(60) and VALID_RESPONSE
    with pytest.raises(Cancelled):
        fetch_solar(
            SQUARE,
            tmp_path / "pv.gpkg",
            endpoint=server.url,
            progress=Progress(is_cancelled=lambda: bool(server.requests)),
        )
    assert not server.closed.is_set()
    server.answer = lambda request: VALID_RESPONSE
    assert len(fetch_solar(SQUARE, tmp_path / "pv.gpkg", endpoint=server.url)) == 10


def test_qgis_proxy_settings_are_used(server, run, tmp_path):
    from qgis.core import QgsNetworkAccessManager
    from qgis.PyQt.QtNetwork import QNetworkProxy

    proxy, manager = Server(lambda request: VALID_RESPONSE), QgsNetworkAccessManager.instance()
    manager.setFallbackProxyAndExcludes(
        QNetworkProxy(QNetworkProxy.HttpProxy, "127.0.0.1", proxy.port, "a", "b"), [], []
    )
    try:
        run(
            "fetchsolar",
            AREA=write_vector(tmp_path / "a.gpkg", [SQUARE]),
            ENDPOINT=server.url,
            OUTPUT=tmp_path / "pv.gpkg",
        )
    finally:
        manager.setFallbackProxyAndExcludes(QNetworkProxy(), [], [])
        proxy.close()
    assert not server.requests and proxy.requests[0].headers["Proxy-Authorization"] == "Basic YTpi"


def test_a_file_saved_by_josm_works_offline(tmp_path):
    nodes = "".join(
        f"<node id='-{i}' lon='{x}' lat='{y}'/>"
        for i, (x, y) in enumerate([(73, 30), (73.1, 30), (73, 30.1)], 1)
    )
    way = "<way id='{}' {}><nd ref='-1'/><nd ref='-2'/><nd ref='-3'/><nd ref='-1'/>"
    way += "<tag k='generator:source' v='solar'/></way>"
    deleted = way.format(6, "action='delete'")
    (tmp_path / "a.osm").write_text(f"<osm>{nodes}{way.format(5, '')}{deleted}</osm>")
    assert [feature.osm_id for feature in read_solar(tmp_path / "a.osm")] == ["way/5"]
    (tmp_path / "a.osm").write_text(f"<osm>{way.format(5, '')}</osm>")
    with pytest.raises(FormatError, match="lacks part of the outline of way/5"):
        read_solar(tmp_path / "a.osm")


@pytest.mark.parametrize(
    "text",
    ["<osm>" + "<a>" * 99, '<!DOCTYPE osm [<!ENTITY a "b">]><osm>&a;</osm>', "[" * 99_999, "[]"],
    ids=len,
)
def test_xml_and_json_past_the_limits_are_refused(text):
    with pytest.raises(FormatError, match="not complete OpenStreetMap data"):
        OsmData.parse(text.encode(), "file")
