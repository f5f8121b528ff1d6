"""Writes simulated worlds as input files, for the demo, the tests and the benchmarks."""

from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import rasterio
import shapely
from numpy.random import Generator
from rasterio.transform import Affine, from_bounds
from scipy.spatial import cKDTree

from ..core.arrays import BoolArray, Box, GeometryArray, may_intersect_boxes
from ..core.enums import KWP_PER_M2, SIMULATED_RECIPE
from ..core.parallel import map_parallel
from ..core.progress import SILENT
from ..geometry import wkb as wkbs
from ..geometry.cells import format_cell_name, get_cell_box, list_cells_in_box
from ..geometry.footprints import Footprints, format_building_ids
from ..geometry.geodesy import LONLAT, buffer_bounds
from ..geometry.polygon_array import PolygonArray
from ..imagery.composite_files import write_composite
from ..imagery.recipe import BOA_OFFSET
from ..storage.vector_writer import write_csv, write_layer
from .orthophoto import CONTEXT_M, Landscape, Window, render_orthophoto
from .scene import PIXEL_M, Scene, simulate_time_series
from .world import World, build_voronoi_polygons

DATES = "2025-11-01", "2026-02-28"
BASELINE_DATES = "2023-11-01", "2024-02-28"
YEAR_START = "2025-03-01"


def encode_wkb(outlines: PolygonArray) -> pa.BinaryArray:
    return wkbs.encode_rings(outlines.x, outlines.y, outlines.start)


def sample_mapped_pv(
    world: World, quadrats: GeometryArray, fraction: float, rng: Generator
) -> tuple[pd.DataFrame, GeometryArray]:
    """Return tags and outlines of all arrays in `quadrats`, and of `fraction` of the others."""
    panels = wkbs.to_shapely(encode_wkb(world.panels))
    is_mapped = rng.random(len(panels)) < fraction
    is_mapped[shapely.STRtree(panels).query(quadrats, "intersects")[1]] = True
    tags = {"power": "generator", "generator:source": "solar", "generator:method": "photovoltaic"}
    fields = pd.DataFrame({"location": np.where(world.in_yard, "ground", "roof"), **tags})
    return fields[is_mapped], panels[is_mapped]


def write_scene(scene: Scene, box: Box, directory: Path) -> None:
    """Write one composite per cell of `box`, each overlapping its neighbours slightly."""

    def write(key: int) -> None:
        path = directory / f"{format_cell_name(key)}.tif"
        _write_composite(scene.crop(get_cell_box(key)), path, DATES)

    directory.mkdir(parents=True, exist_ok=True)
    list(map_parallel(write, list_cells_in_box(box), SILENT))


def write_baseline(
    scene: Scene, is_late: BoolArray, quadrats: GeometryArray, directory: Path, rng: Generator
) -> None:
    """Write each quadrat two years earlier, in other light and without the arrays `is_late`."""
    directory.mkdir(parents=True, exist_ok=True)
    for index, box in enumerate(buffer_bounds(shapely.bounds(quadrats), 100), 1):
        cropped = scene.remove_arrays(is_late, box)
        pixels = 0.93 * cropped.pixels + 120 + rng.normal(0, 25, cropped.pixels.shape)
        baseline = replace(cropped, pixels=pixels.clip(1).astype("u2"))
        _write_composite(baseline, directory / f"{index:02d}.tif", BASELINE_DATES)


def write_time_series(scene: Scene, directory: Path, rng: Generator, date_count: int = 18) -> None:
    """Write local L2A scenes from YEAR_START on, with only the bands that NDVI needs."""
    for index, (values, classes) in enumerate(simulate_time_series(scene, date_count, rng)):
        day = date.fromisoformat(YEAR_START) + timedelta((index + 0.5) * 365 / date_count)
        (directory / str(day)).mkdir(parents=True)
        layout = *classes.shape[::-1], 1, scene.crs, _get_transform(scene), "uint16"
        images = *values + BOA_OFFSET, classes
        for band, image in zip(("B02", "B04", "B08", "SCL"), images, strict=True):
            path = directory / str(day) / f"{band}.tif"
            with rasterio.open(path, "w", "GTiff", *layout, compress="lzw") as file:
                file.write(image, 1)


def _get_transform(scene: Scene) -> Affine:
    return Affine(PIXEL_M, 0, scene.west, 0, -PIXEL_M, scene.north)


def _write_composite(scene: Scene, path: Path, dates: tuple[str, str]) -> None:
    write_composite(path, scene.pixels, scene.crs, _get_transform(scene), SIMULATED_RECIPE, dates)


def write_buildings(world: World, path: Path) -> None:
    write_layer(path, pa.table({"number": np.arange(len(world.roofs))}), encode_wkb(world.roofs))


def write_orthophoto(world: World, path: Path, bounds: Box, pixel_m: float = 0.2) -> None:
    """Write the lon-lat `bounds` of `world` as an RGB GeoTIFF, in longitude and latitude."""
    near = buffer_bounds(bounds, CONTEXT_M)[None]
    roofs, arrays = (
        wkbs.to_shapely(encode_wkb(each).filter(may_intersect_boxes(each.bounds, near)))
        for each in (world.true_roofs, world.panels)
    )
    window = Window.from_bounds(world.box, bounds, pixel_m)
    pixels = render_orthophoto(Landscape(roofs, arrays), window)
    size = len(window.columns), len(window.rows)
    layout = *size, 3, LONLAT, from_bounds(*window.bounds, *size), "uint8"
    with rasterio.open(path, "w", "GTiff", *layout, tiled=True, photometric="RGB") as file:
        file.write(np.moveaxis(pixels, -1, 0))


def write_districts(world: World, path: Path) -> None:
    shapes = world.districts
    write_layer(path, _name_regions("District", shapes), wkbs.from_shapely(shapes))


def write_feeders(world: World, path: Path, rng: Generator, count: int = 60) -> None:
    """Write a second region set, whose `count` regions are small where buildings are dense."""
    points = world.roofs.bounds[rng.choice(len(world.roofs), count, replace=False), :2]
    shapes = build_voronoi_polygons(points, world.box)
    write_layer(path, _name_regions("Feeder", shapes), wkbs.from_shapely(shapes))


def write_register(world: World, path: Path, rng: Generator) -> None:
    """Write a register that lists 40% to 95% of each district's rooftop PV."""
    lon, lat = world.panels.bounds[:, :2].T
    inside = shapely.contains_xy(world.districts[:, None], lon, lat)
    true_mwp = inside @ world.panel_area_m2 * KWP_PER_M2 / 1000
    registered_mwp = true_mwp * rng.uniform(0.4, 0.95, len(true_mwp))
    write_csv(path, _name_regions("District", world.districts).assign(MWp=registered_mwp.round(3)))


def _name_regions(prefix: str, shapes: GeometryArray) -> pd.DataFrame:
    return pd.DataFrame({"name": [f"{prefix} {index + 1:02d}" for index in range(len(shapes))]})


def locate_ground_plant(world: World, half_side_m: float = 140) -> shapely.Polygon:
    """Return the outline of a solar farm at the point farthest from any building."""
    west, south, east, north = buffer_bounds(world.box, -3 * half_side_m)
    lon, lat = np.meshgrid(np.linspace(west, east, 30), np.linspace(south, north, 30))
    candidates = np.column_stack([lon.ravel(), lat.ravel()])
    distance = cKDTree(world.roofs.bounds[:, :2]).query(candidates)[0]
    return shapely.box(*buffer_bounds(np.tile(candidates[distance.argmax()], 2), half_side_m))


def get_building_ids(world: World) -> pd.Series:
    """Return the `building_id` of each roof, indexed by its row in `world.roofs`."""
    roofs = Footprints.from_wkb(encode_wkb(world.roofs))
    return pd.Series(format_building_ids(roofs.compute_hashes()).to_pylist(), roofs.row)


def compute_true_pv_m2(world: World) -> pd.Series:
    """Return the panel area on and beside each roof, indexed by `building_id`."""
    ids = get_building_ids(world)
    pv_m2 = np.bincount(world.roof_index, world.panel_area_m2, len(world.roofs))
    return pd.Series(pv_m2[ids.index], ids.tolist())
