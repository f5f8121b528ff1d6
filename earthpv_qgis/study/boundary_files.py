"""Parses the quadrats in a file: an export, plain boundaries, or a list of the earthpv scripts."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import numpy as np
import shapely

from ..core.arrays import GeometryArray
from ..core.dates import parse_capture_dates, parse_date
from ..core.errors import InputError
from ..core.limits import MAX_TABLE_BYTES
from ..geometry.footprints import polygonise_rings
from ..geometry.hashing import hash_geometry
from ..labels.declarations import (
    COMPLETE_STATUS,
    INCOMPLETE_STATUS,
    Declaration,
    StatedFields,
    hash_labels,
)
from ..labels.quadrat_repository import find_unused_name
from ..labels.quadrats import parse_boolean, parse_probabilities
from ..labels.solar_features import parse_osm_id, read_solar
from ..osm.features import PV_TAGS, TaggedFeature, build_area_selector
from ..osm.tags import DETECTION_TYPE, PANEL_TYPE
from ..storage.saved_time import read_saved_time
from .quadrat_mapping import to_boundary
from .script_files import TYPE_FIELD, FeatureTable

STATED_PREFIX = "stated_"
"""The prefix of `StudyQuadrat.stated` in an export."""
_BOUNDARY_FILE = re.compile(r"((.+)_calib_[^ ]+)_boundary\.geojson")
_VECTOR_FILE = re.compile(r"[^.].*\.(geojson(\.gz)?|gpkg|shp|fgb|osm)", re.IGNORECASE)
_RANDOM_SELECTION = re.compile(r"(?<!non-)(?<!non )(?<!not )\brandom", re.IGNORECASE)
_OSM_DECIMALS = 7
_LOCATIONS = {"rooftop": "roof", "roof": "roof", "ground": "ground"}
_KEPT_PANEL_FIELDS = {TYPE_FIELD, "quadrat", "quadrat_label", "osm_id", "placement"}
_STATED_NAMES = {"quadrat": "id", "imagery_layer": "imagery", "notes": "note"}
_UNSTATED_FIELDS = {TYPE_FIELD, "name", "held_out", "held_out_reason", "rule1_complete", "uid"}
"""The fields that a quadrat stores elsewhere."""

Fields = Mapping[str, str]


@dataclass(frozen=True)
class ImportedQuadrat:
    name: str
    boundary: shapely.Geometry
    labels: list[TaggedFeature] | None
    """The labels in the boundary; None if the source has none."""
    file_name: str
    saved_at: datetime
    """When the labels were saved."""
    declaration: Declaration | None
    held_out_reason: str | None
    probability: float | None
    stated: StatedFields

    @property
    def missing_label_count(self) -> int:
        """How many more labels the file counts in the boundary than it holds."""
        return max(self.stated.label_count - len(self.labels or ()), 0)


@dataclass
class BoundarySource:
    """The contents of a file or directory that is no study and no returned work."""

    quadrats: list[ImportedQuadrat] = field(default_factory=list)
    tiles: list[FeatureTable] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def read_boundary_source(paths: Sequence[Path]) -> BoundarySource:
    """Read the quadrats and tiles in the files and directories `paths`."""
    source = BoundarySource()
    for path in paths:
        count = len(source.quadrats) + len(source.tiles)
        for table in _iter_tables(path, source.warnings):
            if len((tile := table.select_types([DETECTION_TYPE])).shapes):
                source.tiles.append(tile)
            source.quadrats += _parse_table(table, source.warnings)
        if count == len(source.quadrats) + len(source.tiles):
            raise InputError(
                f"{path} holds no quadrats. Choose a study, a file of boundaries, or the quadrats "
                "or tiles of the earthpv scripts. Load labels under Quadrats > More."
            )
    sampled = [q for q in source.quadrats if _is_random(q.stated.selection) and not q.probability]
    if sampled:
        source.warnings.append(
            f"{len(sampled):,} areas, such as {sampled[0].name}, were drawn at random, but state "
            "no inclusion probability. They count as chosen, and do not measure the total."
        )
    return source


def get_pv_path(path: Path) -> Path:
    """Return the file in which an export to `path` has its labels."""
    return path.with_name(f"{path.stem}_pv.geojson")


def _iter_tables(source: Path, warnings: list[str]) -> Iterator[FeatureTable]:
    """Yield the file `source`, or the files of the earthpv scripts in that directory."""
    if not source.is_dir():
        yield FeatureTable.read(source)
        return
    paths = sorted(path for path in source.rglob("*") if _VECTOR_FILE.fullmatch(path.name))
    if boundaries := [path for path in paths if _BOUNDARY_FILE.fullmatch(path.name)]:
        yield from map(FeatureTable.read, boundaries)
        return
    for path in paths:
        try:
            table = FeatureTable.read(path) if path.stat().st_size <= MAX_TABLE_BYTES else None
        except InputError as error:
            warnings.append(f"{path.name} is left out: {error}")
            continue
        if table and table.is_from_scripts:
            yield table
        else:
            warnings.append(f"{path.name} is left out. If it holds quadrats, import it by itself.")


def _parse_table(table: FeatureTable, warnings: list[str]) -> list[ImportedQuadrat]:
    path = table.path
    outlines = table.select_types([PANEL_TYPE, DETECTION_TYPE], invert=True)
    panels = table.select_types([PANEL_TYPE])
    script_name = _BOUNDARY_FILE.fullmatch(path.name)
    label_path = None if table.is_from_scripts else _find_label_file(path, script_name)
    labels = _parse_panels(panels) or (read_solar(label_path) if label_path else table.osm_labels)
    shapes = _round_coordinates(outlines.shapes) if table.is_from_scripts else outlines.shapes
    records = outlines.list_records()
    _parse_imagery_dates(records, path, warnings)
    _add_mapping_dates(records, panels)
    # Names are not unique, so only the parts of a boundary that EarthPV wrote are grouped.
    groups: dict[object, list[int]] = {}
    for row, fields in enumerate(records):
        if "earthpv:block" not in fields and shapely.get_dimensions(shapes[row]) > 0:
            groups.setdefault(script_name or fields.get("earthpv:quadrat") or row, []).append(row)
    select_labels = build_area_selector(labels or [])
    quadrats = []
    used_names: set[str] = set()
    origin = path.name, read_saved_time(label_path or path)
    for rows in groups.values():
        fields = records[rows[0]]
        names = map(fields.get, ("earthpv:quadrat", "name", "quadrat_label", "quadrat"))
        name = script_name[2] if script_name else next(filter(None, names), path.stem)
        if table.is_from_scripts:  # so that the numbers do not depend on the order of imports
            used_names.add((name := find_unused_name(name, used_names)).casefold())
        try:
            boundary = to_boundary(shapely.union_all([to_boundary(shapes[row]) for row in rows]))
        except InputError as error:
            raise InputError(f"{path}, {name}: {error}") from error
        inside = None if labels is None else select_labels(boundary)
        quadrats.append(_build_quadrat(name, boundary, fields, inside, origin))
    if quadrats and table.is_from_scripts:
        warnings += _describe_omissions(panels, quadrats)
    return quadrats


def _round_coordinates(shapes: GeometryArray) -> GeometryArray:
    """Round `shapes` as OpenStreetMap does, so that a copy in another file or CRS is identical."""
    return shapely.transform(shapes, lambda xy: np.round(xy, _OSM_DECIMALS))


def _parse_panels(panels: FeatureTable) -> list[TaggedFeature]:
    shapes = polygonise_rings(_round_coordinates(panels.shapes))
    is_single = shapely.get_num_geometries(shapes) == 1
    shapes[is_single] = shapely.get_geometry(shapes[is_single], 0)
    tags = {text: PV_TAGS | {"location": location} for text, location in _LOCATIONS.items()}
    rows = zip(panels.get_texts("osm_id"), shapes, panels.get_texts("placement"), strict=True)
    return [
        TaggedFeature(parse_osm_id(osm_id), shape, tags.get(placement.lower(), PV_TAGS))
        for osm_id, shape, placement in rows
        if shape is not None
    ]


def _parse_imagery_dates(records: list[dict[str, str]], path: Path, warnings: list[str]) -> None:
    """Convert `imagery_date` of `records` to ISO 8601, or else rename it."""
    dated = [record for record in records if "imagery_date" in record]
    texts = [record.pop("imagery_date") for record in dated]
    name = "imagery_date"
    try:
        texts = parse_capture_dates(texts, [path.name] * len(texts))
    except InputError as error:
        name = "imagery_date_text"
        warnings.append(f"{error} Its imagery dates are kept only as text.")
    for record, text in zip(dated, texts, strict=True):
        record[name] = text


def _add_mapping_dates(records: list[dict[str, str]], panels: FeatureTable) -> None:
    """Give each of `records` the first and last day on which one of its `panels` was edited."""
    days: dict[str, set[str]] = {}
    for quadrat, time in zip(*map(panels.get_texts, ("quadrat", "osm_timestamp")), strict=True):
        if quadrat and time:
            days.setdefault(quadrat, set()).add(time[:10].replace("/", "-"))
    for record in records:
        if own_days := days.get(record.get("quadrat", "")):
            record.update(mapped_from=min(own_days), mapped_until=max(own_days))


def _describe_omissions(panels: FeatureTable, quadrats: list[ImportedQuadrat]) -> Iterator[str]:
    name = panels.path.name
    header = panels.read_header()
    omitted = [f"its header ({', '.join(header)})"] if header else []
    if names := [key for key in panels.fields.columns if key not in _KEPT_PANEL_FIELDS]:
        omitted.append(f"each panel's {', '.join(names)}")
    if omitted:
        yield f"Not kept from {name}: {'; '.join(omitted)}."
    inside = {id(label) for quadrat in quadrats for label in quadrat.labels or ()}
    if (count := len(panels.shapes) - len(inside)) > 0:
        yield f"{count:,} panels of {name} lie in none of its quadrats, and are left out."
    if partial := [quadrat for quadrat in quadrats if quadrat.missing_label_count]:
        count = sum(quadrat.missing_label_count for quadrat in partial)
        yield (
            f"{name} lacks {count:,} of the panels that its field n_mapped_solar counts, such as "
            f"in {partial[0].name}. Pull the labels of those quadrats before you declare them."
        )


def _build_quadrat(
    name: str,
    boundary: shapely.Geometry,
    fields: Fields,
    labels: list[TaggedFeature] | None,
    origin: tuple[str, datetime],
) -> ImportedQuadrat:
    is_held_out = parse_boolean(fields.get("held_out"), "held_out")
    return ImportedQuadrat(
        name,
        boundary,
        labels,
        *origin,
        declaration=_parse_declaration(fields, boundary, labels),
        held_out_reason=fields.get("held_out_reason", "") if is_held_out else None,
        probability=_parse_probability(fields, boundary),
        stated=_parse_stated_fields(fields),
    )


def _is_random(selection: str) -> bool:
    return bool(_RANDOM_SELECTION.search(selection))


def _parse_probability(fields: Fields, boundary: shapely.Geometry) -> float | None:
    """Return the inclusion probability, unless the quadrat was chosen or has been moved."""
    shape_hash = hash_geometry(boundary)
    is_unmoved = fields.get("boundary_digest", shape_hash) == shape_hash
    if not (is_unmoved and _is_random(fields.get("selection", "random"))):
        return None
    text = fields.get("probability", fields.get("inclusion_probability", ""))
    value = parse_probabilities([text])[0]
    return float(value) if value > 0 else None


def _parse_stated_fields(fields: Fields) -> StatedFields:
    if "boundary_digest" in fields or "earthpv:quadrat" in fields:  # EarthPV wrote it
        names = [name for name in fields if name.startswith(STATED_PREFIX)]
        return StatedFields({name.removeprefix(STATED_PREFIX): fields[name] for name in names})
    values = {_STATED_NAMES.get(k, k): v for k, v in fields.items() if k not in _UNSTATED_FIELDS}
    if "rule1_complete" in fields:
        is_complete = parse_boolean(fields["rule1_complete"], "rule1_complete")
        values.setdefault("status", COMPLETE_STATUS if is_complete else INCOMPLETE_STATUS)
    return StatedFields({name: text for name, text in values.items() if text})


def _find_label_file(path: Path, script_name: re.Match[str] | None) -> Path | None:
    """Return the newest label file with an exactly matching name, so that no backup is used."""
    if not script_name:
        sibling = get_pv_path(path)
        return sibling if sibling.exists() else None
    suffix = r"(?:_boundary)?_overpass_solar(?:_(\d{4}-?\d\d-?\d\d))?\.parquet"
    paths_by_date = {}
    for other in sorted(path.parent.iterdir()):
        if match := re.fullmatch(re.escape(script_name[1]) + suffix, other.name):
            day = (match[1] or "").replace("-", "")
            paths_by_date[day] = other
    return paths_by_date[max(paths_by_date)] if paths_by_date else None


def _parse_declaration(
    fields: Fields, boundary: shapely.Geometry, labels: list[TaggedFeature] | None
) -> Declaration | None:
    """Return the declaration of an export. The scripts' flag names nobody, and is only stated."""
    if labels is None or TYPE_FIELD in fields:
        return None
    if not parse_boolean(fields.get("rule1_complete"), "rule1_complete"):
        return None
    hashes = {"boundary_digest": hash_geometry(boundary), "labels_digest": hash_labels(labels)}
    if any(fields.get(key, value) != value for key, value in hashes.items()):
        return None
    return Declaration(
        fields.get("mapper", "not named"),
        parse_date(fields.get("date")),
        fields.get("imagery", ""),
        fields.get("imagery_date", ""),
        fields.get("second_mapper", ""),
        not labels,
        fields.get("note", ""),
    )
