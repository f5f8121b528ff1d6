"""Each service's documented limits and failures, simulated by a loopback server."""

import io
import json
import os
import re
import time
from datetime import datetime, timedelta, timezone
from urllib.parse import unquote_plus

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shapely

from earthpv_qgis.core.errors import ServiceError
from earthpv_qgis.core.progress import SILENT, Progress
from earthpv_qgis.cross_checks.land_cover.ndvi_extraction import Year
from earthpv_qgis.imagery import stac
from earthpv_qgis.imagery.band_file import Asset
from earthpv_qgis.osm import building_sources, josm_remote
from earthpv_qgis.provider.countries import find_country_codes, get_world_map_path
from earthpv_qgis.storage import http
from earthpv_qgis.storage.http import HttpClient
from earthpv_qgis.workflows.fetching.solar import fetch_solar
from earthpv_qgis.workflows.opinions.ndvi import ndvi_series
from tests.helpers import (
    SQUARE,
    UTM,
    X0,
    Y0,
    make_box,
    make_flat_image,
    make_overpass_response,
    make_panel,
    write_vector,
)
from tests.scenes import make_catalogue_handler, write_scene

COUNTRY = shapely.box(73, 30, 77, 31)


def format_timestamp(**offset):
    return f"{datetime.now(timezone.utc) + timedelta(**offset):%Y-%m-%dT%H:%M:%SZ}"


def parse_query_box(request):
    numbers = re.search(r"\(([-\d.,]+)\)", unquote_plus(request.body.decode()))[1]
    south, west, north, east = map(float, numbers.split(","))
    return shapely.box(west, south, east, north)


def respond_as_overpass(request, lag_days=0):
    box = parse_query_box(request)
    features = [panel for panel in map(make_panel, range(3)) if panel.geometry.intersects(box)]
    header = {"osm3s": {"timestamp_osm_base": format_timestamp(days=-lag_days)}}
    return header | make_overpass_response(features)


def test_a_countrys_pull_resumes_and_requests_empty_tiles_once(server, tmp_path):
    def fail_in_the_east(request):
        return (
            (504, b"") if parse_query_box(request).centroid.x > 76 else respond_as_overpass(request)
        )

    def interrupt_download():
        server.answer = fail_in_the_east
        with pytest.raises(ServiceError, match="overloaded"):
            fetch_solar(COUNTRY, tmp_path / "pv.gpkg", endpoint=server.url, retries=1)
        server.answer = respond_as_overpass
        server.requests.clear()

    interrupt_download()
    assert len(fetch_solar(COUNTRY, tmp_path / "pv.gpkg", endpoint=server.url)) == 3
    assert len(server.requests) == 1 and not list(tmp_path.glob(".pull*"))
    interrupt_download()
    for path in tmp_path.glob(".pull*/*"):
        os.utime(path, (0, time.time() - 2 * 86_400))
    fetch_solar(COUNTRY, tmp_path / "pv.gpkg", endpoint=server.url)
    assert len(server.requests) == 4


@pytest.mark.parametrize("status", [429, 504])
def test_a_busy_overpass_gets_time_to_recover(server, tmp_path, monkeypatch, status):
    monkeypatch.setattr(http, "BUSY_BACKOFF_S", 0.3)
    free_at = time.monotonic() + 0.8
    server.answer = lambda r: (
        respond_as_overpass(r) if time.monotonic() > free_at else (status, b"")
    )
    assert len(fetch_solar(SQUARE, tmp_path / "pv.gpkg", endpoint=server.url)) == 3


def test_a_tile_that_times_out_is_requested_in_quarters(server, tmp_path):
    remark = {"remark": 'runtime error: Query timed out in "query" at line 1 after 181 seconds.'}
    server.answer = lambda r: (
        respond_as_overpass(r) | (remark if parse_query_box(r).area > 0.5 else {})
    )
    area = shapely.box(73, 30, 74, 31)
    assert len(fetch_solar(area, tmp_path / "pv.gpkg", endpoint=server.url)) == 3
    assert len(server.requests) == 5


def test_a_lagging_mirror_warns_and_an_outdated_one_is_rejected(server, tmp_path):
    server.answer, warnings = lambda request: respond_as_overpass(request, 3), []
    fetch_solar(
        COUNTRY, tmp_path / "a.gpkg", endpoint=server.url, progress=Progress(warn=warnings.append)
    )
    assert len(warnings) == 1 and format_timestamp(days=-3)[:10] in warnings[0]
    server.answer = lambda request: respond_as_overpass(request, 3 * 365)
    with pytest.raises(ServiceError, match="as it was on"):
        fetch_solar(SQUARE, tmp_path / "b.gpkg", endpoint=server.url)
    assert not (tmp_path / "b.gpkg").exists()


@pytest.mark.parametrize("has_index", [True, False])
def test_overtures_index_skips_files_outside_the_area(server, has_index):
    prefix = "release/2026-12-17.0/theme=buildings/type=building/"
    keys = [f"{prefix}part-{n}.zstd.parquet" for n in range(4)]
    items = [
        {
            "bbox": dict(xmin=70.0 + 3 * n, ymin=25.0, xmax=72.9 + 3 * n, ymax=35.0),
            "assets": {"aws": {"href": f"https://example.org/{key}"}},
        }
        for n, key in enumerate(keys[:3])
    ]
    index = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(items), index)

    def respond(request):
        if request.path == "/2026-12-17.0/collections.parquet":
            return index.getvalue() if has_index else (404, b"")
        page = int(request.query.get("continuation-token", 0))
        body = f"<Contents><Key>{keys[page]}</Key><Size>1</Size></Contents>"
        if request.query["prefix"] == "release/":
            body = "<CommonPrefixes><Prefix>release/2026-12-17.0/</Prefix></CommonPrefixes>"
        elif page < 3:
            body += f"<NextContinuationToken>{page + 1}</NextContinuationToken>"
        return f"<ListBucketResult><Prefix>release/z</Prefix>{body}</ListBucketResult>".encode()

    server.answer = respond
    result = building_sources.list_overture_files(
        HttpClient(SILENT), server.url, np.array([SQUARE.bounds])
    )
    assert result == [f"{server.url}/{key}" for key in (keys[1::2] if has_index else keys)]


@pytest.mark.parametrize("style", ["merge", "body", "get"])
def test_every_kind_of_next_link_is_followed(server, tmp_path, style):
    item = write_scene(tmp_path, "2022-03-01", make_flat_image(), np.full((20, 20), 5), UTM, X0, Y0)

    def respond(request):
        body = json.loads(request.body or "{}")
        page = int(request.query.get("token") or body.get("token", 0))
        if (
            "token" not in request.query
            and body["collections"] != ["s2"]
            or body.get("limit", 0) > 50
        ):
            return 500, b""
        link = {
            "merge": {"method": "POST", "merge": True, "body": {"token": page + 1}},
            "body": {"method": "POST", "body": body | {"token": page + 1}},
            "get": {"href": f"{server.url}/search?token={page + 1}"},
        }[style]
        links = [{"rel": "next", "href": f"{server.url}/search"} | link]
        return {"features": [item | {"id": str(page)}] if page < 3 else [], "links": links}

    server.answer = respond
    result = stac.search_scenes(
        HttpClient(SILENT), server.url, "s2", SQUARE.bounds, "2022-01-01", "2022-03-01"
    )
    assert [scene.id for scene in result] == ["0", "1", "2"]
    assert json.loads(server.requests[0].body)["datetime"].endswith("/2022-03-01T23:59:59Z")


def test_a_token_is_shared_until_shortly_before_it_expires(server, tmp_path):
    (tmp_path / "a.tif").write_bytes(b"pixels")
    expiries = []

    def respond(request):
        if request.path == "/token":
            expiries.append(datetime.now(timezone.utc) + timedelta(seconds=2))
            return {"token": f"sig={len(expiries) - 1}", "msft:expiry": expiries[-1].isoformat()}
        is_valid = datetime.now(timezone.utc) < expiries[int(request.query["sig"])]
        return tmp_path / "a.tif" if is_valid else (403, b"")

    server.answer = respond
    asset = Asset("a", f"{server.url}/a.tif", f"{server.url}/token")
    for pause_s in (0, 0, 1.1):
        time.sleep(pause_s)
        assert asset.fetch_range(HttpClient(SILENT), 0, 6) == (b"pixels", 6)
    assert (len(expiries), len(server.requests)) == (2, 5)


def test_a_missing_file_removes_one_step_of_an_ndvi_series(server, tmp_path):
    clear = np.full((20, 20), 4)
    items = [
        write_scene(tmp_path, f"2025-{m:02}-15", make_flat_image(), clear, UTM, X0, Y0)
        for m in range(1, 13)
    ]
    (tmp_path / items[3]["id"] / "B08.tif").unlink()
    server.answer = make_catalogue_handler(tmp_path, items)
    layer = write_vector(tmp_path / "a.gpkg", [make_box(50, -90, 20, 20)], UTM)
    result = ndvi_series(layer, Year("2025-01-01", catalogue=server.url))
    assert result.steps_seen.tolist() == [11]


def test_a_dense_quadrat_reaches_josm_in_parts_of_one_layer(server):
    loaded = []

    def respond(request):
        part = shapely.box(*(float(request.query[s]) for s in ("left", "bottom", "right", "top")))
        if request.path == "/load_and_zoom":
            if part.area > 2e-5 and part.bounds[0] == 73:
                return 502, b"You requested too many nodes (limit is 50000)."
            loaded.append((part, request.query["new_layer"]))
        return b"OK"

    server.answer, area = respond, shapely.box(73, 30, 73.015, 30.015)
    josm_remote.JosmClient(server.port).download_area(area.bounds, "OpenStreetMap")
    boxes, layers = zip(*loaded, strict=True)
    assert layers == ("true", *["false"] * 9) and server.requests[-1].path == "/zoom"
    assert shapely.union_all(boxes).symmetric_difference(area).area < 1e-12


def test_a_josm_that_is_downloading_is_waited_for(server, monkeypatch):
    monkeypatch.setattr(josm_remote, "_TIMEOUT_S", 0.1)
    server.answer, server.latency_s = lambda request: b"OK", 0.15
    josm_remote.JosmClient(server.port).download_area((73, 30, 73.001, 30.001), "OpenStreetMap")
    with pytest.raises(ServiceError, match="has not finished load_data"):
        josm_remote.JosmClient(server.port).load_layer("<osm/>", "a", locked=True)


@pytest.mark.parametrize(
    "lon, lat, code",
    [(33.36, 35.19, "CYP"), (44.06, 9.56, "SOM"), (74.35, 31.52, "PAK"), (2.35, 48.85, "FRA")],
    ids=["Nicosia", "Hargeisa", "Lahore", "Paris"],
)
def test_the_country_of_a_town(qgis_app, lon, lat, code):
    result = find_country_codes(shapely.Point(lon, lat).buffer(0.03), get_world_map_path()).split()
    assert code in result and len(result) <= 3
