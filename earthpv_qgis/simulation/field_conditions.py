"""Simulates how real ground and real imagery differ from a tidy world.

All geometries are in longitude and latitude. Only `widen_arrays` needs a simulated world, so the
benchmarks apply the other conditions to real footprints too.
"""

from dataclasses import dataclass, replace

import numpy as np
import shapely
from numpy.random import Generator

from ..core.arrays import BoolArray, Box, FloatArray, GeometryArray
from ..geometry import wkb as wkbs
from ..geometry.geodesy import buffer_bounds, compute_area_m2, get_degree_lengths_m
from ..labels.installations import find_overlapping_pairs
from ..labels.roof_attribution import PvCover
from .world import World, build_voronoi_polygons
from .writers import encode_wkb

_ESTATE_M = 400
_FARM_ARRAY_M2 = 90, 0.7
"""The median area of a farm array, and the standard deviation of its logarithm."""
_FARM_ARRAY_DEPTH_M = 4
_FARM_DISTANCE_M = 45, 600
"""The range of the distance from a farm array's centre to the nearest building."""


def widen_arrays(world: World, probability: FloatArray | float, rng: Generator) -> World:
    """Extend each small rooftop array across the next lot with `probability`, if it has room."""
    count = len(world.panels)
    is_selected = (rng.random(count) < probability) & ~world.in_yard & (world.panel_area_m2 < 150)
    factor = np.where(is_selected, rng.uniform(1.8, 2.6, count), 1)

    def stretch(coordinates: FloatArray) -> FloatArray:
        rings = coordinates.reshape(count, 5).copy()
        rings[:, 1:3] += ((factor - 1) * (rings[:, 1] - rings[:, 0]))[:, None]
        return rings.ravel()

    def build_world() -> World:
        x, y, start = stretch(world.panels.x), stretch(world.panels.y), world.panels.start
        panels = world.panels.from_rings(x, y, start)
        return replace(world, panels=panels, panel_area_m2=world.panel_area_m2 * factor)

    outlines = wkbs.to_shapely(encode_wkb(build_world().panels))
    factor[np.concatenate(find_overlapping_pairs(outlines))] = 1
    return build_world()


def select_missing_estates(bounds: FloatArray, fraction: float, rng: Generator) -> BoolArray:
    """Return a mask of about `fraction` of the buildings at `bounds`, in whole 400 m squares."""
    positions_m = bounds[:, :2] * get_degree_lengths_m(float(bounds[:, 1].mean()))
    squares = (positions_m + rng.uniform(0, _ESTATE_M, 2)) // _ESTATE_M
    estate = np.unique(squares @ [2**20, 1], return_inverse=True)[1]
    return np.asarray((rng.random(estate.max() + 1) < fraction)[estate])


def sample_farm_arrays(box: Box, roofs: GeometryArray, count: int, rng: Generator) -> GeometryArray:
    """Return up to `count` ground-mounted rows in `box`, in the fields around `roofs`."""
    west, south, east, north = buffer_bounds(box, -100)
    lon, lat = rng.uniform([west, south], [east, north], (10 * count, 2)).T
    tree = shapely.STRtree(roofs)
    is_near = []
    for distance_m in _FARM_DISTANCE_M:
        boxes = shapely.box(*buffer_bounds(np.column_stack([lon, lat, lon, lat]), distance_m).T)
        is_near.append(np.isin(np.arange(len(lon)), tree.query(boxes)[0]))
    rows = np.flatnonzero(~is_near[0] & is_near[1])[:count]
    median_m2, log_sd = _FARM_ARRAY_M2
    area_m2 = rng.lognormal(np.log(median_m2), log_sd, len(rows))
    width_m = np.minimum(area_m2 / _FARM_ARRAY_DEPTH_M, 40)
    arrays = build_rectangles(lon[rows], lat[rows], width_m, area_m2 / width_m)
    return np.delete(arrays, find_overlapping_pairs(arrays)[1])


def build_rectangles(
    lon: FloatArray, lat: FloatArray, width_m: FloatArray, height_m: FloatArray
) -> GeometryArray:
    """Return north-aligned rectangles centred on (`lon`, `lat`)."""
    east_m, north_m = get_degree_lengths_m(lat)
    half_x, half_y = width_m / east_m / 2, height_m / north_m / 2
    return np.asarray(shapely.box(lon - half_x, lat - half_y, lon + half_x, lat + half_y))


def scale_outlines(outlines: GeometryArray, area_factor: FloatArray | float) -> GeometryArray:
    """Multiply the area of each of `outlines` by `area_factor`, around its centroid."""
    index = shapely.get_coordinates(outlines, return_index=True)[1]
    centres = shapely.get_coordinates(shapely.centroid(outlines))[index]
    scale = np.sqrt(np.broadcast_to(area_factor, len(outlines)))[index, None]
    return np.asarray(shapely.transform(outlines, lambda xy: centres + (xy - centres) * scale))


def sample_look_alikes(roofs: GeometryArray, fraction: float, rng: Generator) -> GeometryArray:
    """Return skylights or water heaters on `fraction` of `roofs`, which look like small arrays."""
    hosts = roofs[rng.random(len(roofs)) < fraction]
    cover = PvCover()(compute_area_m2(hosts)) * rng.lognormal(-0.7, 0.5, len(hosts))
    return scale_outlines(hosts, np.minimum(cover, 0.8))


@dataclass(frozen=True)
class DatedImagery:
    """A mosaic of scenes of different ages, over PV that grows at a constant rate."""

    scenes: GeometryArray
    """Polygons that tile the area."""
    age_years: FloatArray

    @classmethod
    def sample(cls, box: Box, count: int, max_age_years: float, rng: Generator) -> "DatedImagery":
        """Partition `box` into `count` scenes, with ages uniform up to `max_age_years`."""
        points = rng.uniform(box[:2], box[2:], (count, 2))
        return cls(build_voronoi_polygons(points, box), rng.uniform(0, max_age_years, count))

    def select_visible(
        self, arrays: GeometryArray, annual_growth: float, rng: Generator
    ) -> BoolArray:
        """Return a mask of the `arrays` that were built before their scene was captured."""
        scene = shapely.STRtree(self.scenes).nearest(shapely.centroid(arrays))
        array_age_years = rng.exponential(1 / np.log1p(annual_growth), len(arrays))
        return np.asarray(array_age_years > self.age_years[scene])
