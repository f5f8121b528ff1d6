"""JOSM as a review client: one .osm file per batch, returned as .osm, a session or GeoJSON."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely

from ...core.arrays import GeometryArray
from ...core.enums import Label, UnitType
from ...core.errors import FormatError
from ...core.imagery_source import ImagerySource, Route
from ...core.limits import MAX_TABLE_BYTES
from ...labels.roof_attribution import YARD_M
from ...osm.josm_imagery import JosmImagery
from ...osm.josm_layers import (
    NEXT_ROOF_SEARCH,
    ORDER_KEY,
    PENDING_SEARCH,
    RATED_SEARCH,
    Way,
    build_ordered_xml,
)
from ...osm.josm_pack import (
    SearchButton,
    copy_josm_files,
    write_launchers,
    write_session,
)
from ...storage.compression import COMPRESSION_SUFFIXES, read_uncompressed, read_zip_members
from ...storage.documents import Document, read_bytes
from ...storage.html import write_page
from ...storage.osm_data import Element, OsmData
from ..rating import Outlines, encode_outlines, get_question, is_second_look
from ..repository import Review
from .file_client import FileClient
from .josm_guides import write_guide_layers
from .responses import (
    PRACTICE_STEM,
    PRACTICE_TAG,
    UNTRACED_STEM,
    Box,
    TaggedObject,
    format_rating_index,
    is_trace_candidate,
)

SESSION_SUFFIX = ".jos"
IMAGERY_SESSION = "imagery.jos"
UPLOAD_FILE = "openstreetmap.xml"
"""The empty layer for OpenStreetMap's data. No import reads its suffix."""
STEPPING_SETTINGS = {
    "waiting": PENDING_SEARCH,
    "judged": RATED_SEARCH,
    "next_roof": SearchButton("Next roof", NEXT_ROOF_SEARCH),
}
"""The values with which a preferences template shows one unit at a time."""
_MARGIN_M = YARD_M + 5
"""The margin that JOSM shows when it zooms to a roof."""
_WRITTEN_KEYS = {b"ref"} | {
    b"earthpv:" + name for name in b"id draw unit look task order score reason sppi osm".split()
}
_GEOJSON_SUFFIXES = ".geojson", ".json"
_GEOJSON_ERRORS = ValueError, LookupError, TypeError, AttributeError, RecursionError

PracticeRoofs = Sequence[tuple[shapely.Geometry, Outlines, Sequence[shapely.Geometry]]]
"""Each roof's footprint, its true panels and its neighbours."""


class JosmBatchClient(FileClient):
    suffixes = (
        *(name + end for name in (".osm", ".osc") for end in ("", *COMPRESSION_SUFFIXES)),
        *(".joz", *_GEOJSON_SUFFIXES),
    )
    supports_traces = True

    @staticmethod
    def read_objects(path: Path) -> Iterator[TaggedObject]:
        layers = read_layers(path)
        if not layers or path.suffix.lower() == SESSION_SUFFIX:
            raise FormatError(
                f"{path} is a JOSM session that only links to its layers. In JOSM, save the tile's "
                "layer with File > Save As, and import that .osm file."
            )
        for layer in layers:
            if path.suffix.lower() in _GEOJSON_SUFFIXES:
                yield from _parse_geojson(layer, path)
            else:
                yield from _parse_osm_layer(layer, path)


def read_layers(path: Path) -> list[bytes]:
    """Return the uncompressed contents of `path`, or of each data layer of a session archive."""
    if path.suffix.lower() == ".joz":
        return list(read_zip_members(path, (".osm",), MAX_TABLE_BYTES).values())
    return [read_uncompressed(path, MAX_TABLE_BYTES)]


def _parse_osm_layer(layer: bytes, path: Path) -> Iterator[TaggedObject]:
    data = OsmData.parse(layer, path)
    nodes = {element["id"]: element for element in data.elements if element["type"] == "node"}
    for element in data.elements:
        tags = element.get("tags")
        if tags and ORDER_KEY not in tags and not is_trace_candidate(tags):
            yield TaggedObject("", tags, bounds=_get_bounds(element, nodes))
    ways = data.iter_features(lambda kind, tags: kind == "way" and is_trace_candidate(tags), path)
    yield from (TaggedObject("", way.tags, way.geometry) for way in ways)


def _get_bounds(way: Element, nodes: Mapping[int, Element]) -> Box | None:
    """Return the box of `way`, or None if it lacks nodes: a roof's verdict needs no outline."""
    try:
        lon = [float(nodes[node_id]["lon"]) for node_id in way["nodes"]]
        lat = [float(nodes[node_id]["lat"]) for node_id in way["nodes"]]
        return min(lon), min(lat), max(lon), max(lat)
    except (KeyError, ValueError):
        return None


def _parse_geojson(data: bytes, path: Path) -> list[TaggedObject]:
    try:
        return list(map(_parse_feature, json.loads(data)["features"]))
    except (*_GEOJSON_ERRORS, shapely.errors.ShapelyError) as error:
        raise FormatError(f"{path} is not valid GeoJSON ({error}). Save it again.") from error


def is_unedited(path: Path) -> bool:
    """Return whether the batch `path` has only the ways and keys that were written, unparsed."""
    data = read_bytes(path)
    keys = re.findall(rb'<tag k="([^"]*)"', data)
    unit_count = keys.count(b"earthpv:id")
    has_own_objects = data.count(b"<tag") == len(keys) and data.count(b"<way") == unit_count > 0
    return has_own_objects and set(keys) <= _WRITTEN_KEYS


def _parse_feature(feature: Document) -> TaggedObject:
    tags = {key: str(v) for key, v in (feature["properties"] or {}).items() if v is not None}
    if not feature.get("geometry"):
        return TaggedObject("", tags)
    outline = shapely.force_2d(shapely.geometry.shape(feature["geometry"]))
    if not is_trace_candidate(tags):
        return TaggedObject("", tags, bounds=outline.bounds)
    if outline.geom_type == "LineString" and outline.is_closed and len(outline.coords) > 3:
        outline = shapely.Polygon(outline.coords)
    return TaggedObject("", tags, None if outline.geom_type == "Point" else outline)


def write_profile(
    directory: Path,
    review: Review,
    units: pd.DataFrame,
    source: ImagerySource,
    practice_count: int = 0,
    baseline: ImagerySource | None = None,
) -> None:
    """Write the launchers, preferences, style and instructions for rating `units`."""
    questions = {kind.value: get_question(kind, review.label) for kind in UnitType}
    copy_josm_files(directory, "review/review.mapcss", "review/verdicts.xml")
    write_launchers(
        directory,
        f"{units.tile.iloc[0]}.jos",
        first_session=f"{PRACTICE_STEM}.jos" if practice_count else "",
        base_file=IMAGERY_SESSION if baseline else "",
    )
    write_page(
        directory / "preferences.xml",
        "josm/review-preferences.xml",
        questions=questions,
        **STEPPING_SETTINGS,
    )
    write_page(
        directory / "READ-ME.html",
        "josm/review.html",
        draw=review.settings.draw_id,
        questions=questions,
        counts=units.unit_type.value_counts().to_dict(),
        yard_m=YARD_M if review.label is Label.PARCEL else 0,
        tiles=units.tile.value_counts(sort=False),
        blind=review.design.gives_total,
        imagery=JosmImagery(source),
        earlier=baseline and JosmImagery(baseline),
        last_date=review.settings.previous_visit_date,
        practice=practice_count,
    )


def write_osm_batches(
    directory: Path, review: Review, units: pd.DataFrame, source: ImagerySource
) -> None:
    """Write a session per batch of `units`, which have their rating index in `look`."""
    for name, batch in units.groupby("tile"):
        outlines = get_largest_parts(batch.geometry.to_numpy())
        tags = [_make_tags(unit, review, source.route) for unit in batch.to_dict("records")]
        ways = list(zip(outlines, tags, strict=True))
        _write_batch(directory / f"{name}.osm", ways, batch, review.label, source)


def write_practice_batch(
    directory: Path, review: Review, practice: PracticeRoofs, source: ImagerySource
) -> None:
    if not practice:
        return
    roofs = get_largest_parts(np.array([roof for roof, _, _ in practice], object))
    ways: list[Way] = []
    for number, (roof, (_, panels, _)) in enumerate(zip(roofs, practice, strict=True), 1):
        ways.append((roof, {PRACTICE_TAG: "yes" if panels else "no", "ref": str(number)}))
        # The panels follow their roof in the order, so they appear once it has a verdict.
        outlines = shapely.get_parts(np.array(panels, object))
        ways += [(part, {PRACTICE_TAG: "panels"}) for part in outlines if part.area]
    units = pd.DataFrame({"geometry": roofs, "unit_type": UnitType.ROOF.value})
    units["neighbours"] = [encode_outlines(neighbours) for _, _, neighbours in practice]
    _write_batch(directory / f"{PRACTICE_STEM}.osm", ways, units, review.label, source)


def _write_batch(
    path: Path, ways: Sequence[Way], units: pd.DataFrame, label: Label, source: ImagerySource
) -> None:
    path.write_text(build_ordered_xml(ways, _MARGIN_M), "utf-8")
    layers = {path.name: path.name}
    if source.route is Route.OPENSTREETMAP:
        layers[UPLOAD_FILE] = "OpenStreetMap"
    layers |= write_guide_layers(path, units, label)
    write_session(path.with_suffix(SESSION_SUFFIX), layers, ways[0][0], source)


def get_largest_parts(geometries: GeometryArray) -> GeometryArray:
    parts, index = shapely.get_parts(np.array(geometries, object), return_index=True)
    return parts[np.lexsort((shapely.area(parts), index))[np.cumsum(np.bincount(index)) - 1]]


def _make_tags(unit: Mapping[str, Any], review: Review, route: Route) -> dict[str, str]:
    tags = {
        "earthpv:id": unit["building_id"],
        "earthpv:draw": review.settings.draw_id,
        "ref": f"{unit['rank']:04d}",
    }
    if unit["unit_type"] != UnitType.ROOF.value:
        tags["earthpv:unit"] = unit["unit_type"]
    if unit["look"] > 1:
        tags["earthpv:look"] = format_rating_index(unit["look"])
    if route is Route.OPENSTREETMAP:
        return tags
    if is_second_look(unit["look"]) and not unit["tile"].startswith(UNTRACED_STEM):
        tags["earthpv:task"] = "verdict"
    if not review.design.gives_total:
        tags["earthpv:score"] = f"{unit['p_roofclf']:.2f}"
        if "reason" in unit:
            tags["earthpv:reason"] = unit["reason"]
        for tag, column in (("earthpv:sppi", "sppi_agrees"), ("earthpv:osm", "osm_match")):
            if column in unit:
                tags[tag] = "yes" if unit[column] else "no"
    return tags
