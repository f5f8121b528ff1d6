"""Simulates buildings on lots in rotated blocks, and the PV on and beside them."""

from dataclasses import dataclass, replace

import numpy as np
import shapely
from scipy.ndimage import gaussian_filter, zoom
from scipy.spatial import cKDTree
from scipy.special import expit, logit

from ..core import arrays
from ..core.arrays import BoolArray, Box, FloatArray, GeometryArray, IndexArray
from ..geometry.cells import get_cell_key
from ..geometry.geodesy import get_degree_lengths_m
from ..geometry.polygon_array import PolygonArray
from ..labels.roof_attribution import PvCover

BLOCK_M = 100
_BUILT_M = 80
QUADRAT_BLOCKS = 10
_BLOCKS_PER_DISTRICT = 3300
"""A district of about 33 km²."""
_NEIGHBOURHOOD_BLOCKS = 6
_LOTS_ACROSS = (1, 2, 3, 4, 5, 6), (0.005, 0.045, 0.17, 0.28, 0.26, 0.24)
_INDUSTRIAL_THRESHOLD_SD = 2.0
"""Where a smooth field exceeds this, on about 2% of the area, each block is one factory."""
_ADOPTION_SD = 0.6, 0.62
_ARRAY_SIZE_SD = 0.16, 0.16
_COLOR_SD = 0.25, 0.25
"""(District, neighbourhood). They give rate ratios the spread of real quadrats: 0.66 in logs."""
_OFFSET_SD_M = 2.0
"""Standard deviation of the offset between footprint and roof, along each axis."""
NEW_ARRAY_FRACTION = 0.31
"""The fraction of arrays built since the baseline date: a growth of about 45%."""
_GROWTH_SD = 0.6
_GROWTH_SCALE_BLOCKS = 40
_OCCUPANCY = 0.75
_SETBACK_M = 1.6
_SHAPES = (
    ((0, 0), (3, 0), (3, 2), (0, 2), (0, 0)),
    ((0, 0), (3, 0), (3, 1), (2, 1), (2, 2), (0, 2), (0, 0)),
    ((0, 0), (3, 0), (3, 2), (2, 2), (2, 1), (1, 1), (1, 2), (0, 2), (0, 0)),
)
"""A rectangle, an L and a U, as positions in a roof's four x and three y values."""


@dataclass(frozen=True)
class World:
    box: Box
    roofs: PolygonArray
    """The footprints, which lie a few metres off the roofs."""
    true_roofs: PolygonArray
    roof_area_m2: FloatArray
    block: IndexArray
    """Each roof's block, as (row, column) from the south-west."""
    panels: PolygonArray
    panel_area_m2: FloatArray
    roof_index: IndexArray
    """Per array: the index of the roof that it is on or beside."""
    in_yard: BoolArray
    adoption_effect: FloatArray
    """Per block: the random effect on adoption beyond roof size and density, in logits."""
    districts: GeometryArray
    color_effects: FloatArray
    """Per roof: the spatial effects on brightness and hue, in standard deviations."""

    def find_settled_squares(self) -> BoolArray:
        """Return a mask of the 1 km squares that have enough buildings for a quadrat."""
        squares = np.array(self.adoption_effect.shape) // QUADRAT_BLOCKS
        edges = [np.arange(n + 1) * QUADRAT_BLOCKS - 0.5 for n in squares]
        return np.histogram2d(self.block[0], self.block[1], edges)[0] >= 40

    def sample_quadrats(
        self, count: int, rng: np.random.Generator, siting_bias: float = 0
    ) -> GeometryArray:
        """Sample `count` settled 1 km squares; `siting_bias` > 0 favours high adoption."""
        settled = self.find_settled_squares()
        rows, columns = settled.shape
        effects = self.adoption_effect[: rows * QUADRAT_BLOCKS, : columns * QUADRAT_BLOCKS]
        effects = effects.reshape(rows, QUADRAT_BLOCKS, columns, QUADRAT_BLOCKS).mean(axis=(1, 3))
        priority = siting_bias * effects + rng.gumbel(size=effects.shape)
        order = np.argsort(-np.where(settled, priority, -np.inf), axis=None)
        row, column = np.unravel_index(order[: min(count, int(settled.sum()))], effects.shape)
        west, south, east, north = self.box
        block_size = np.array([north - south, east - west]) / self.adoption_effect.shape
        height, width = block_size * QUADRAT_BLOCKS
        x = west + column * width
        y = south + row * height
        return shapely.box(x, y, x + width, y + height)


def get_block_grid_shape(box: Box) -> tuple[int, int]:
    """Return the number of rows and columns of street blocks that tile `box`."""
    west, south, east, north = box
    east_m, north_m = get_degree_lengths_m(max(abs(south), abs(north)))
    return int((north - south) * north_m // BLOCK_M), int((east - west) * east_m // BLOCK_M)


def simulate_world(box: Box, buildings: IndexArray, rng: np.random.Generator) -> World:
    """Simulate about `buildings[row, column]` clustered roofs in each equal part of `box`."""
    west, south, east, north = box
    shape = get_block_grid_shape(box)
    lots_across = rng.choice(_LOTS_ACROSS[0], shape, p=_LOTS_ACROSS[1])
    lots_across[sample_smooth_field(shape, 3, rng) > _INDUSTRIAL_THRESHOLD_SD] = 1
    districts = Districts.from_random_points(box, shape, rng)
    built = _select_built_blocks(np.atleast_2d(buildings), lots_across**2 * _OCCUPANCY, rng)

    block = np.repeat(np.flatnonzero(built), lots_across[built] ** 2)
    lot = arrays.concatenate_ranges(np.zeros(built.sum(), int), lots_across[built] ** 2)
    occupied = rng.random(len(lot)) < _OCCUPANCY
    block = block[occupied]
    lot = lot[occupied]
    row, column = np.unravel_index(block, shape)
    n = len(block)
    lots = lots_across.ravel()[block]
    lot_m = _BUILT_M / lots
    width = lot_m * rng.uniform(0.42, 0.95, n)
    depth = (lot_m - _SETBACK_M - 0.2) * rng.uniform(0.45, 1, n)
    left = lot % lots * lot_m + (lot_m - width) / 2 - _BUILT_M / 2
    front = lot // lots * lot_m + _SETBACK_M - _BUILT_M / 2
    rotation = np.exp(1j * rng.uniform(-0.26, 0.26, built.size))[block]
    lon = west + (column + 0.5) / shape[1] * (east - west)
    lat = south + (row + 0.5) / shape[0] * (north - south)

    def build_outlines(
        rows: IndexArray, xs: FloatArray, ys: FloatArray, shapes: IndexArray
    ) -> tuple[PolygonArray, FloatArray]:
        """Return polygons of _SHAPES[`shapes`] on the lots of the roofs `rows`, and their areas."""
        sizes = np.array([len(shape) for shape in _SHAPES])
        vertices = arrays.concatenate_ranges(arrays.counts_to_offsets(sizes)[shapes], sizes[shapes])
        corner = np.concatenate(_SHAPES)[vertices]
        polygon = np.repeat(np.arange(len(rows)), sizes[shapes])
        start = arrays.counts_to_offsets(sizes[shapes])
        x, y, roof = xs[corner[:, 0], polygon], ys[corner[:, 1], polygon], rows[polygon]
        z = (x + left[roof] + 1j * (y + front[roof])) * rotation[roof]
        per_lon, per_lat = get_degree_lengths_m(lat[roof])
        lonlat = lon[roof] + z.real / per_lon, lat[roof] + z.imag / per_lat
        area_m2 = PolygonArray.from_rings(x, y, start).compute_area()
        return PolygonArray.from_rings(*lonlat, start), area_m2

    solid_depth = depth * rng.uniform(0.7, 0.85, n)
    notch = rng.uniform(0.2, 0.4, n), rng.uniform(0.55, 0.8, n)
    xs = width * np.array([np.zeros(n), *notch, np.ones(n)])
    ys = np.array([np.zeros(n), solid_depth, depth])
    shapes = rng.choice(len(_SHAPES), n, p=(0.35, 0.35, 0.3))
    roofs, area = build_outlines(np.arange(n), xs, ys, shapes)

    per_km2 = gaussian_filter(np.bincount(block, None, built.size).reshape(shape) * 100.0, 12)
    adoption = districts.sample_block_effects(*_ADOPTION_SD, rng)
    urban = 0.6 * np.log(np.clip(per_km2, 60, 2000) / 600) + adoption
    pv_probability = expit(-2.5 + 2.1 * np.log10(area / 100) + urban[row, column])
    roof_index = np.flatnonzero(rng.random(n) < pv_probability)

    m = len(roof_index)
    yard_depth = (lot_m - _SETBACK_M - depth - 0.5)[roof_index]
    array_size = districts.sample_block_effects(*_ARRAY_SIZE_SD, rng)[row, column][roof_index]
    target_m2 = area[roof_index] * PvCover()(area[roof_index]) * rng.lognormal(array_size, 0.55)
    in_yard = (rng.random(m) < 0.05) & (yard_depth > 2)
    span = width[roof_index] * rng.uniform(0.65, 0.94, m)
    max_depth = np.where(in_yard, np.minimum(yard_depth, 4), solid_depth[roof_index] - 0.3)
    array_depth = np.minimum(target_m2 / span, max_depth)
    overhang = np.where(rng.random(m) < 0.2, -rng.uniform(0.3, 1.4, m), 0.2)
    x0 = (width[roof_index] - span) / 2
    y0 = np.where(in_yard, depth[roof_index] + 0.3, overhang)
    xs = np.array([x0, x0, x0, x0 + span])
    ys = np.array([y0, y0, y0 + array_depth])
    panels, panel_area = build_outlines(roof_index, xs, ys, np.zeros(m, int))
    color_effects = [districts.sample_block_effects(*_COLOR_SD, rng)[row, column] for _ in range(2)]
    error_m = [_OFFSET_SD_M * sample_smooth_field(shape, 30, rng)[row, column] for _ in range(2)]
    error_deg = np.divide(error_m, get_degree_lengths_m(lat))
    east_deg, north_deg = np.repeat(error_deg, roofs.vertex_counts, 1)
    return World(
        box=box,
        roofs=replace(roofs, x=roofs.x + east_deg, y=roofs.y + north_deg),
        true_roofs=roofs,
        roof_area_m2=area,
        block=np.array([row, column]),
        panels=panels,
        panel_area_m2=panel_area,
        roof_index=roof_index,
        in_yard=in_yard,
        adoption_effect=adoption,
        districts=districts.polygons,
        color_effects=np.array(color_effects),
    )


def _select_built_blocks(
    buildings: IndexArray, capacity: FloatArray, rng: np.random.Generator
) -> BoolArray:
    """Select blocks by descending priority until each part has its count of `buildings`."""
    priority = 2.2 * sample_smooth_field(capacity.shape, 3.5, rng) + rng.gumbel(size=capacity.shape)
    scale = np.divide(capacity.shape, buildings.shape)
    priority += 1.5 * zoom(np.log(buildings + 1.0), scale, order=1)
    row, column = np.mgrid[: capacity.shape[0], : capacity.shape[1]]
    part = row * len(buildings) // len(row) * buildings.shape[1]
    part += column * buildings.shape[1] // capacity.shape[1]
    built = np.zeros(capacity.size, bool)
    for index, count in enumerate(buildings.ravel()):
        blocks = np.flatnonzero(part == index)
        blocks = blocks[np.argsort(-priority.ravel()[blocks])]
        built[blocks[np.cumsum(capacity.ravel()[blocks]) <= count]] = True
    return built.reshape(capacity.shape)


def sample_new_arrays(world: World, rng: np.random.Generator) -> BoolArray:
    """Return a mask of the arrays built since the baseline date. Growth varies spatially."""
    row, column = world.block[:, world.roof_index]
    effects = sample_smooth_field(world.adoption_effect.shape, _GROWTH_SCALE_BLOCKS, rng)
    probability = expit(logit(NEW_ARRAY_FRACTION) + _GROWTH_SD * effects[row, column])
    return np.asarray(rng.random(len(row)) < probability)


def sum_pv_area_by_cell(world: World) -> dict[int, float]:
    """Return the true panel area on and beside the buildings of each cell, in m²."""
    west, south, east, north = world.roofs.bounds[world.roof_index].T
    cells = get_cell_key((west + east) / 2, (south + north) / 2)
    keys, inverse = np.unique(cells, return_inverse=True)
    return dict(zip(keys.tolist(), np.bincount(inverse, world.panel_area_m2).tolist(), strict=True))


def sample_smooth_field(
    shape: tuple[int, ...], scale: float, rng: np.random.Generator
) -> FloatArray:
    """Sample a Gaussian random field with unit variance and a correlation length of `scale`."""
    step = max(int(scale / 2), 1)
    noise = rng.standard_normal(np.array(shape) // step + 2)
    coarse = gaussian_filter(noise, scale / step, mode="wrap")
    fine = zoom(((coarse - coarse.mean()) / coarse.std()).astype(np.float32), step, order=1)
    return fine[: shape[0], : shape[1]]


def build_voronoi_polygons(points: FloatArray, box: Box) -> GeometryArray:
    """Return the Voronoi polygons of `points`, clipped to `box`."""
    extent = shapely.box(*box)
    polygons = shapely.voronoi_polygons(shapely.multipoints(points), extend_to=extent)
    return np.asarray(shapely.intersection(shapely.get_parts(polygons), extent))


@dataclass(frozen=True)
class Districts:
    polygons: GeometryArray
    """Polygons that tile the box."""
    index_by_block: IndexArray

    @classmethod
    def from_random_points(
        cls, box: Box, shape: tuple[int, int], rng: np.random.Generator
    ) -> "Districts":
        """Partition `box` into the Voronoi polygons of uniformly distributed points."""
        west, south, east, north = box
        count = max(round(shape[0] * shape[1] / _BLOCKS_PER_DISTRICT), 2)
        points = rng.uniform([west, south], [east, north], (count, 2))
        polygons = build_voronoi_polygons(points, box)
        row, column = np.mgrid[: shape[0], : shape[1]]
        lon = west + (column + 0.5) / shape[1] * (east - west)
        lat = south + (row + 0.5) / shape[0] * (north - south)
        return cls(polygons, cKDTree(points).query(np.stack([lon, lat], axis=-1))[1])

    def sample_block_effects(
        self, district_sd: float, neighbourhood_sd: float, rng: np.random.Generator
    ) -> FloatArray:
        """Sample a random effect per block: a district effect plus a neighbourhood effect."""
        district_effect = district_sd * rng.standard_normal(len(self.polygons))[self.index_by_block]
        local_effect = sample_smooth_field(self.index_by_block.shape, _NEIGHBOURHOOD_BLOCKS, rng)
        return district_effect + neighbourhood_sd * local_effect
