"""The time that each fast path of scoring saves over the library call that it replaces.

It also shows the cost of deduplication and of the check for a second source. Figures are fractions
of scoring's CPU time, as medians of a few runs. Only the step that changes is timed, which keeps
out most of the noise.
"""

import argparse
import time
from collections import defaultdict
from contextlib import ExitStack
from itertools import count
from unittest.mock import patch

import geopandas as gpd
import numpy as np
import shapely

from benchmarks import data
from benchmarks.command_line import parse_options
from benchmarks.real import DATA
from earthpv_qgis.core.arrays import counts_to_offsets
from earthpv_qgis.geometry import footprints, geodesy, wkb
from earthpv_qgis.geometry.cells import get_cell_box, list_cells_in_box
from earthpv_qgis.geometry.polygon_array import PolygonArray
from earthpv_qgis.imagery import small_tiles
from earthpv_qgis.imagery.raster import Raster
from earthpv_qgis.simulation.scene import render_scene
from earthpv_qgis.simulation.world import simulate_world
from earthpv_qgis.simulation.writers import write_scene
from earthpv_qgis.storage import footprint_reader
from earthpv_qgis.storage.footprint_reader import CellFootprints
from earthpv_qgis.workflows.score import score_region

BERN = DATA / "bern_register" / "roofs.parquet"


def decode_rings_with_shapely(geometries):
    shapes = wkb.to_shapely(geometries)
    is_single = (shapely.get_type_id(shapes) == 3) & (shapely.get_num_interior_rings(shapes) == 0)
    x, y = shapely.get_coordinates(shapes[is_single]).T
    start = counts_to_offsets(shapely.get_num_coordinates(shapes[is_single]))
    return np.flatnonzero(is_single), x, y, start


def validate_rings_with_shapely(x, y, start):
    rings = np.repeat(np.arange(len(start) - 1), np.diff(start))
    return shapely.is_valid(shapely.linearrings(x, y, indices=rings))


LIBRARY_CALLS = {
    "WKB parsed by Shapely": (
        (wkb, "decode_rings"),
        (wkb, "decode_rings", decode_rings_with_shapely),
    ),
    "validity by GEOS": (
        (footprints, "is_provably_simple"),
        (footprints, "is_provably_simple", validate_rings_with_shapely),
    ),
    "every vertex by PROJ": (
        (PolygonArray, "apply_transform"),
        (geodesy, "approximate_transform", lambda exact, *_: exact),
    ),
    "small tiles by GDAL": (
        (Raster, "read_pixels"),
        (small_tiles, "has_small_tiles", lambda _: False),
    ),
}
"""The step to time, and the change that replaces its fast path by the library call."""
CHECKS = {
    "deduplication": (CellFootprints, "_find_unique"),
    "second-source check": (footprint_reader, "require_single_source"),
}


@data.cache_dataset
def build_bern(directory):
    """Write real footprints of Bern, on simulated pixels."""
    directory.mkdir(parents=True)
    roofs = gpd.read_parquet(BERN).to_crs(4326)
    roofs[["geometry"]].to_parquet(directory / "buildings.parquet")
    rng = np.random.default_rng(0)
    for key in list_cells_in_box(roofs.total_bounds):
        world = simulate_world(get_cell_box(key), np.array([[100]]), rng)
        write_scene(render_scene(world, rng), world.box, directory / "composites")


def patch_with_timer(step, durations):
    function = getattr(*step)

    def timed(*arguments):
        start = time.thread_time()
        result = function(*arguments)
        durations[step].append(time.thread_time() - start)
        return result

    return patch.object(*step, timed)


def compare_steps(name, directory, model, outputs, repeats):
    inputs = directory / "buildings.parquet", directory / "composites", model

    def time_steps(*changes):
        durations = defaultdict(list)
        with ExitStack() as stack:
            for change in changes:
                stack.enter_context(patch.object(*change))
            for step in (*CHECKS.values(), *(step for step, _ in LIBRARY_CALLS.values())):
                stack.enter_context(patch_with_timer(step, durations))
            start = time.process_time()
            score_region(*inputs, next(outputs), allow_other_recipe=True)
        return {step: sum(times) for step, times in durations.items()}, time.process_time() - start

    time_steps()
    fractions = defaultdict(list)
    for _ in range(repeats):
        fast, total = time_steps()
        library, _ = time_steps(*(change for _, change in LIBRARY_CALLS.values()))
        for title, step in CHECKS.items():
            fractions[title].append(fast[step] / total)
        for title, (step, _) in LIBRARY_CALLS.items():
            fractions[title].append((library[step] - fast[step]) / total)
    print(name)
    for title, values in fractions.items():
        print(f"    {title:<24}{np.median(values):+5.0%}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    options = parse_options(parser, repeats=1)
    with data.open_scratch(options.tiny) as scratch:
        outputs = (scratch / str(number) for number in count())
        mix = data.build_national_mix(scratch if options.tiny else None)
        arguments = mix / "training" / "model.json", outputs, options.repeats
        if BERN.exists() and not options.tiny:
            compare_steps("Bern", build_bern(), *arguments)
        compare_steps("The national mix", mix, *arguments)


if __name__ == "__main__":
    main()
