"""The area error of the tracing shortcuts, against the labelled arrays of Wallonia.

The pointer is exact, so the errors are those of each method alone. No person traced.
"""

import argparse

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from benchmarks.command_line import parse_options
from benchmarks.real import DATA, require_data
from earthpv_qgis.core.intervals import Z90
from earthpv_qgis.geometry import outline_shapes
from earthpv_qgis.geometry.geodesy import LocalProjection, compute_area_m2
from earthpv_qgis.survey.area_estimates import PointGrid

MAX_GAP_M = 0.5
"""A rectangle fits if it is nowhere further from the array than this, which is two pixels."""
LARGE_PV_M2 = 200


def read_layer(name):
    shapes = gpd.read_file(DATA / "wallonia" / f"{name}.gpkg").to_crs(4326).geometry.to_numpy()
    shapes = shapely.get_parts(shapes)
    return shapes[shapely.is_valid(shapes) & (compute_area_m2(shapes) >= 1)]


def measure_rectangles(arrays, roofs, rng):
    """Return each quadrilateral's area and fit by both forms, begun at a random corner."""
    tree, rows = shapely.STRtree(roofs), []
    for array in arrays[shapely.get_num_coordinates(arrays) == 5]:
        corners = np.roll(shapely.points(array.exterior.coords[:4]), rng.integers(4))
        near = list(roofs[tree.query(array, "dwithin", 3e-4)])
        direction = outline_shapes.choose_direction(corners[0], [], near)
        dragged = outline_shapes.build_aligned_rectangle(corners[0], corners[2], direction)
        clicked = outline_shapes.build_rectangle(*corners[:3])
        shapes = np.array([array, dragged, clicked])
        shapes = LocalProjection.from_box(array.bounds).to_metres(shapes)
        rows.append([*shapely.area(shapes), *shapely.hausdorff_distance(shapes[0], shapes[1:])])
    return pd.DataFrame(rows, columns=["true", "drag", "clicks", "drag_gap_m", "clicks_gap_m"])


def report_rectangles(table, array_count):
    fits = table.drag_gap_m <= MAX_GAP_M
    print(f"{len(table)} of {array_count} arrays have four corners. A drag fits {fits.mean():.0%}")
    print(f"of those, and three clicks {(table.clicks_gap_m <= MAX_GAP_M).mean():.0%}.")
    print("| Rectangles | Total / true | Median error of one | SD of one |")
    for name, area_m2 in {
        "Three clicks": table.clicks,
        "A drag where it fits, else three clicks": table.drag.where(fits, table.clicks),
        "Always a drag": table.drag,
    }.items():
        errors = area_m2 / table.true - 1
        print(
            f"| {name} | {area_m2.sum() / table.true.sum():.3f} | {errors.abs().median():.1%} "
            f"| {errors.std():.1%} |"
        )


def measure_points(arrays, roofs, rng, grid_count):
    """Return the true and estimated area of random grids over each roof with much PV."""
    tree, rows = shapely.STRtree(arrays), []
    for roof in roofs[compute_area_m2(roofs) > LARGE_PV_M2]:
        panels = shapely.union_all(arrays[tree.query(roof, "intersects")])
        if panels.is_empty or compute_area_m2(panels & roof) < LARGE_PV_M2:
            continue
        shapely.prepare(panels)
        for name, outline in (("the roof", roof), ("a rough outline", panels.convex_hull)):
            true_m2 = compute_area_m2(panels & outline)
            for _ in range(grid_count):
                grid = PointGrid.draw(outline, rng)
                estimate = grid.toggle_points(outline, panels).estimate_area(outline)
                rows.append((name, roof.wkb, true_m2, estimate.area_m2, estimate.sd_m2))
    return pd.DataFrame(rows, columns=["outline", "roof", "true", "estimate", "sd"])


def report_points(table):
    print(f"{table.roof.nunique()} roofs have {LARGE_PV_M2} m² of panels or more.")
    print("| Points over | Total / true | Median SD of a roof | Stated / actual SD | 90% holds |")
    for name, rows in table.groupby("outline"):
        errors = rows.estimate - rows.true
        relative_sd = ((errors / rows.true) ** 2).groupby(rows.roof).mean() ** 0.5
        print(
            f"| {name} | {rows.estimate.sum() / rows.true.sum():.3f} | {relative_sd.median():.0%} "
            f"| {np.sqrt((rows.sd**2).sum() / (errors**2).sum()):.2f} "
            f"| {(errors.abs() <= Z90 * rows.sd).mean():.0%} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grids", type=int, default=200, help="random grids on each large roof")
    parser.add_argument("--arrays", type=int, help="trace only this many arrays")
    options = parse_options(parser, grids=2, arrays=30)
    require_data("wallonia")
    arrays, roofs, rng = read_layer("panels"), read_layer("osm_buildings"), np.random.default_rng(0)
    traced = arrays[: options.arrays]
    report_rectangles(measure_rectangles(traced, roofs, rng), len(traced))
    report_points(measure_points(arrays, roofs, rng, options.grids))


if __name__ == "__main__":
    main()
