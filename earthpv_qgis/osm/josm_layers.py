"""JOSM layers other than plain outlines, and the search expressions that step through a batch.

A JOSM search cannot select the first match, but it can follow relations. So a batch's ways form a
binary tree. Each first half is a relation `earlier`, which is a member of the second half's
relation `later`. A way is pending while any `earlier` linked to it contains an unrated roof.
"""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from itertools import count

import numpy as np
import shapely

from ..core.arrays import GeometryArray
from ..core.imagery_source import ImagerySource
from ..geometry.geodesy import buffer_bounds
from ..storage.osm_files import build_osm_xml
from .josm_imagery import to_single_line

Way = tuple[shapely.Polygon, Mapping[str, str]]

ORDER_KEY = "earthpv:order"
_UNRATED = 'ref=* -"earthpv:verdict"=*'
_PENDING = f'child ("{ORDER_KEY}"=later parent ("{ORDER_KEY}"=earlier parent ({_UNRATED})))'

PENDING_SEARCH = f'"{ORDER_KEY}"=* | (-"earthpv:verdict"=* ({_PENDING}))'
"""Matches the unrated roofs after the first one, and the objects that encode the order."""
RATED_SEARCH = '"earthpv:id"=* "earthpv:verdict"=*'
NEXT_ROOF_SEARCH = f'child ("{ORDER_KEY}"=view parent ({_UNRATED} -({_PENDING})))'
"""Matches at most one roof and the corners of its view; nothing in an unordered file."""

_PLACEHOLDER_NODE = '<node id="-1" action="delete" lat="0" lon="0"/>'
"""JOSM warns of a file without objects. A new one that is deleted is never saved or uploaded."""


def build_ordered_xml(ways: Sequence[Way], margin_m: float) -> str:
    """Return a batch whose `ways` JOSM can visit in order. Those with a `ref` need a verdict.

    JOSM zooms out only until the selection fits, so each has two hidden corners `margin_m` away.
    """
    outlines = np.array([outline for outline, _ in ways], object)
    xml = build_osm_xml(zip(_start_at_south(outlines), (tags for _, tags in ways), strict=True))
    node_ids = count(xml.count("<node ") + 1)
    relation_ids = count(1)
    nodes = []
    relations = []

    def add_relation(kind: str, **members: Iterable[int]) -> int:
        relation_id = next(relation_ids)
        member_xml = "".join(
            f'<member type="{element}" ref="{-member}" role=""/>'
            for element, ids in members.items()
            for member in ids
        )
        relations.append(
            f'<relation id="{-relation_id}">{member_xml}{_format_order_tag(kind)}</relation>\n'
        )
        return relation_id

    def bisect(part: range) -> None:
        if len(part) > 1:
            first = part[: len(part) // 2]
            second = part[len(part) // 2 :]
            # JOSM stops at the first member that matches, so the likeliest come first.
            first_id = add_relation("earlier", way=reversed(first))
            add_relation("later", relation=[first_id], way=second)
            bisect(first)
            bisect(second)

    views = buffer_bounds(shapely.bounds(outlines), margin_m).tolist()
    for way, (west, south, east, north) in enumerate(views, 1):
        corners = {next(node_ids): (west, south), next(node_ids): (east, north)}
        nodes += [
            f'<node id="{-node}" lat="{y:.7f}" lon="{x:.7f}">{_format_order_tag("corner")}</node>\n'
            for node, (x, y) in corners.items()
        ]
        add_relation("view", way=[way], node=corners)
    bisect(range(1, len(ways) + 1))
    xml = xml.replace("<way ", f"{''.join(nodes)}<way ", 1)
    return xml.replace("</osm>", f"{''.join(relations)}</osm>")


def _format_order_tag(kind: str) -> str:
    return f'<tag k="{ORDER_KEY}" v="{kind}"/>'


def _start_at_south(outlines: GeometryArray) -> GeometryArray:
    """Rotate `outlines` to start at their southernmost vertex, where the style puts labels."""
    points, index = shapely.get_coordinates(shapely.get_exterior_ring(outlines), return_index=True)
    counts = np.bincount(index)
    starts = np.cumsum(counts) - counts
    shifts = np.lexsort((points[:, 1], index))[starts] - starts
    offsets = (np.arange(len(points)) - starts[index] + shifts[index]) % (counts - 1)[index]
    return shapely.polygons(shapely.linearrings(points[starts[index] + offsets], indices=index))


def build_area_layer(areas: GeometryArray, key: str) -> str:
    """Return `areas`, holes included, as a locked layer in which every object has the tag `key`."""
    parts = shapely.get_parts(np.array(areas, object))
    rings, index = shapely.get_rings(parts[~shapely.is_empty(parts)], return_index=True)
    if not len(rings):
        return lock_layer(build_private_layer())
    has_holes = np.bincount(index) > 1
    tags = ({key: "ring" if flag else "area"} for flag in has_holes[index])
    xml = build_osm_xml(zip(shapely.polygons(rings), tags, strict=True))
    relations = []
    for number in np.flatnonzero(has_holes):
        outer, *inner = (-1 - np.flatnonzero(index == number)).tolist()
        members = "".join(
            f'<member type="way" ref="{way}" role="{"outer" if way == outer else "inner"}"/>'
            for way in (outer, *inner)
        )
        pairs = f'<tag k="type" v="multipolygon"/><tag k="{key}" v="area"/>'
        relations.append(f'<relation id="{outer}">{members}{pairs}</relation>\n')
    return lock_layer(xml.replace("</osm>", f"{''.join(relations)}</osm>"))


def lock_layer(xml: str) -> str:
    """Return the layer `xml` marked as read-only for JOSM."""
    return xml.replace("<osm ", '<osm locked="true" ', 1)


def make_changeset_tags(source: ImagerySource, study_name: str = "") -> dict[str, str]:
    """Return the comment and the source to propose for an upload of panels traced on `source`."""
    purpose = f" for {to_single_line(study_name)[:150]}" if study_name else ""
    return {
        "comment": f"Map solar panels{purpose} #EarthPV",
        "source": to_single_line(source.name)[:255] or "aerial imagery",
    }


def build_upload_layer(changeset: Mapping[str, str]) -> str:
    """Return an empty, uploadable layer for which JOSM proposes the `changeset` tags."""
    tags = "".join(f'<tag k="{key}" v="{escape(text[:255])}"/>' for key, text in changeset.items())
    return f'<osm version="0.6"><changeset>{tags}</changeset>{_PLACEHOLDER_NODE}</osm>\n'


def build_private_layer() -> str:
    """Return an empty layer that can never be uploaded."""
    return build_osm_xml([]).replace("</osm>", f"{_PLACEHOLDER_NODE}</osm>")


def is_unsaved_layer(xml: bytes) -> bool:
    """Return whether `xml` is an empty layer that JOSM has never saved."""
    return _PLACEHOLDER_NODE.encode() in xml and b"<way" not in xml


def build_tracks_gpx(
    lines_by_colour: Mapping[str, GeometryArray], labels: Mapping[str, shapely.Point] | None = None
) -> str:
    """Return lines or rings as GPX tracks, which JOSM draws but can neither select nor snap to."""
    waypoints = "".join(
        f'<wpt lat="{point.y:.7f}" lon="{point.x:.7f}"><name>{escape(text)}</name></wpt>\n'
        for text, point in (labels or {}).items()
    )
    tracks = []
    for colour, lines in lines_by_colour.items():
        counts = shapely.get_num_coordinates(lines).tolist()
        point = '<trkpt lat="%.7f" lon="%.7f"/>'
        template = "".join(f"<trkseg>{point * size}</trkseg>\n" for size in counts)
        if segments := template % tuple(shapely.get_coordinates(lines)[:, ::-1].ravel().tolist()):
            style = f"<extensions><gpxd:color>{colour}</gpxd:color></extensions>"
            tracks.append(f"<trk>{style}\n{segments}</trk>")
    return (
        '<gpx version="1.1" creator="EarthPV" xmlns="http://www.topografix.com/GPX/1/1" '
        'xmlns:gpxd="http://josm.openstreetmap.de/gpx-drawing-extensions-1.0">\n'
        f"{waypoints}{''.join(tracks)}</gpx>\n"
    )
