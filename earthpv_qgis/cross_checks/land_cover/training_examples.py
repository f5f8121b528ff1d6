"""Sample labelled examples for the land-cover classifier."""

from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from ...classifier.training_store import TrainingStore
from ...core.arrays import FloatArray, GeometryArray
from ...core.enums import EXAMPLES_PER_CLASS, ROOF_CLASS
from ...core.errors import InputError
from ...geometry.footprints import repair_polygons
from ...geometry.geodesy import buffer_bounds, compute_area_m2
from ...imagery.mosaic import Imagery
from ...labels.quadrats import find_column
from ...storage.footprint_reader import get_part_bounds
from ...storage.vector_layers import Layer, LayerLike, as_layer, read_area, read_features

MAX_CLASSES = 30
_CLEARANCE_M = 40
"""Ground this far from every footprint shares no pixel with a roof."""
_DEGREES_PER_M = 1e-5
"""An approximation, used only for buffers."""
_MIN_GROUND_EXAMPLES = 20


def sample_roofs_and_ground(
    training: Path | str,
    per_class: int = EXAMPLES_PER_CLASS,
    seed: int = 0,
    within: shapely.Geometry | None = None,
) -> pd.DataFrame:
    """Sample quadrat roofs, and equally sized squares of open ground away from all buildings."""
    training_store = TrainingStore.open(training).require_quadrats()
    rng = np.random.default_rng(seed)
    roofs = training_store.read_roofs(["roof_area_m2", "in_site"], geometry=True)
    extent = training_store.get_training_extent()
    if within is not None:
        extent = extent.intersection(within)
    inside = shapely.intersects(extent, roofs.geometry)
    if not inside.any():
        raise InputError("The scenes cover no quadrat. Add scenes that do.")
    # Priority sampling by size, since flagged roofs are mostly large ones.
    weight = np.sqrt(roofs.roof_area_m2).mask(roofs.in_site.astype(bool), 0)
    priority = weight / rng.exponential(size=len(roofs))
    sampled_roofs = roofs.loc[priority[inside].nlargest(per_class).index]
    # Buildings just outside a quadrat are not known, so its margin is excluded.
    inner = extent.buffer(-2 * _CLEARANCE_M * _DEGREES_PER_M)
    lon, lat = _sample_points(shapely.get_parts(inner), 40 * per_class, rng)
    half = np.sqrt(rng.choice(sampled_roofs.roof_area_m2, len(lon)))[:, None] / 2
    squares = buffer_bounds(np.column_stack([lon, lat, lon, lat]), half)
    surroundings = shapely.box(*buffer_bounds(squares, _CLEARANCE_M).T)
    near_roof = shapely.STRtree(roofs.geometry).query(surroundings)[0]
    ground = shapely.box(*np.delete(squares, near_roof, axis=0)[:per_class].T)
    if len(ground) < _MIN_GROUND_EXAMPLES:
        raise InputError(
            f"The quadrats have hardly any ground {_CLEARANCE_M} m away from buildings. "
            "Map one that includes open land, or give a land-cover layer."
        )
    labels = [ROOF_CLASS] * len(sampled_roofs) + ["ground"] * len(ground)
    return pd.DataFrame({"label": labels, "geometry": [*sampled_roofs.geometry, *ground]})


def sample_land_cover(
    cover: LayerLike | Imagery,
    field: str = "",
    area: LayerLike | None = None,
    per_class: int = EXAMPLES_PER_CLASS,
    seed: int = 0,
) -> pd.DataFrame:
    """Sample `per_class` points per class of `cover`: a layer, or a raster without reflectance."""
    rng = np.random.default_rng(seed)
    region = None if area is None else read_area(area)
    if isinstance(cover, Imagery):
        within = cover.get_outline() if region is None else region.intersection(cover.get_outline())
        lon, lat = _sample_points(shapely.get_parts(within), 50 * per_class, rng)
        codes = pd.Series(cover.sample_points(lon, lat)[:, 0]).dropna()
        table = pd.DataFrame({"label": codes.map("{:g}".format)})
        table["geometry"] = shapely.points(lon, lat)[codes.index]
    else:
        table = _sample_layer(as_layer(cover), field, region, per_class, rng)
    if not 2 <= table.label.nunique() <= MAX_CLASSES:
        raise InputError(
            f"The land cover has {table.label.nunique()} classes here, and 2 to {MAX_CLASSES} are "
            "needed. Check its class field, its CRS and the area."
        )
    shuffled = table.sample(frac=1, random_state=rng)
    return shuffled.groupby("label").head(per_class).sort_values("label")


def _sample_layer(
    layer: Layer, field: str, region: shapely.Geometry | None, count: int, rng: np.random.Generator
) -> pd.DataFrame:
    shapes, fields = read_features(layer, bool, None if region is None else get_part_bounds(region))
    if (labels := find_column(fields, field.strip().lower())) is None:
        raise InputError(
            f"{layer.source} has no field {field!r}. Set CLASS_FIELD to the class field."
        )
    labels = labels.astype("string").str.strip().replace("", None)
    if labels.nunique() > 10 * MAX_CLASSES:
        raise InputError(
            f"CLASS_FIELD {field!r} has {labels.nunique():,} values. Choose the class field."
        )
    shapes = np.where(shapely.get_dimensions(shapes) == 0, shapes, repair_polygons(shapes)[0])
    shapes = shapes if region is None else shapely.intersection(shapes, region)
    rows = []
    for label, members in labels.groupby(labels).indices.items():
        parts = shapely.get_parts(shapes[members])
        points = parts[shapely.get_type_id(parts) == shapely.GeometryType.POINT]
        sampled = shapely.points(*_sample_points(parts, count, rng))
        rows += [(str(label), point) for point in (*points, *sampled) if not point.is_empty]
    return pd.DataFrame(rows, columns=["label", "geometry"])


def _sample_points(
    parts: GeometryArray, count: int, rng: np.random.Generator
) -> tuple[FloatArray, FloatArray]:
    """Return the longitudes and latitudes of up to `count` uniform random points in `parts`."""
    parts = parts[shapely.area(parts) > 0]
    if not len(parts):
        return np.zeros(0), np.zeros(0)
    shapely.prepare(parts)
    boxes_m2 = compute_area_m2(shapely.envelope(parts))
    hit_rate = compute_area_m2(parts).sum() / boxes_m2.sum()
    draw_count = min(int(2 * count / hit_rate), 100 * count)
    part_index = rng.choice(len(parts), draw_count, p=boxes_m2 / boxes_m2.sum())
    west, south, east, north = shapely.bounds(parts)[part_index].T
    lon = rng.uniform(west, east)
    lat = rng.uniform(south, north)
    inside = np.flatnonzero(shapely.contains_xy(parts[part_index], lon, lat))[:count]
    return lon[inside], lat[inside]
