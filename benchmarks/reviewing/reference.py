"""What a reviewer finds on each of Wallonia's roofs."""

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from benchmarks.reviewing import model

MIN_SHARE_M2 = 1.25
"""A smaller share is a sliver of a neighbour's array."""
TILES_PER_COLUMN, TILE_PITCH_M = 22, 400
PACKED_ORIGIN = 188_600, 122_000
"""Just north-east of 4.9° E, 50.4° N, in the data's EPSG:31370."""


def read_arrays(site):
    """Return the arrays of `site`, each with its planned outline in lon-lat as a JSON record."""
    arrays = gpd.read_file(site / "panels.gpkg").geometry.explode(ignore_index=True)
    arrays = arrays[arrays.area >= MIN_SHARE_M2].reset_index(drop=True)
    corners, is_rectangle = zip(*map(model.plan_outline, arrays), strict=True)
    points = gpd.GeoSeries(map(shapely.MultiPoint, corners), crs=arrays.crs).to_crs(4326)
    outlines = pd.DataFrame(
        {
            "corners": [shapely.get_coordinates(each).tolist() for each in points],
            "is_rectangle": is_rectangle,
            "width_m": shapely.minimum_clearance(shapely.oriented_envelope(arrays.to_numpy())),
            "array": arrays.to_crs(4326).to_wkt(rounding_precision=9),
            "area_m2": arrays.area,
        }
    )
    return gpd.GeoDataFrame({"outline": outlines.to_dict("records")}, geometry=arrays)


def read_roofs(site, arrays):
    """Return the footprints, with `pv_m2`, `outlines`, `look_count` and `corner_count`.

    An array is shared among the roofs under it, or else belongs to the nearest within YARD_M.
    """
    roofs = gpd.read_file(site / "osm_buildings.gpkg")[["tile", "geometry"]]
    pairs = arrays.sjoin_nearest(roofs, max_distance=model.YARD_M)
    overlap_m2 = pairs.intersection(roofs.geometry[pairs.index_right], align=False).area + 1e-9
    pairs["pv_m2"] = pairs.area * overlap_m2 / overlap_m2.groupby(level=0).transform("sum")
    pairs = pairs[pairs.pv_m2 >= MIN_SHARE_M2].groupby("index_right")
    outlines = pairs.outline.agg(list)
    roofs["outlines"] = [outlines.get(index, []) for index in roofs.index]
    roofs["corner_count"] = [sum(len(o["corners"]) for o in each) for each in roofs.outlines]
    roofs["look_count"] = model.count_looks(roofs.buffer(model.YARD_M).area)
    roofs["roof_m2"] = roofs.area
    # a712b3d refuses a larger typed area, so this limit leaves room for the tracing error.
    limit_m2 = roofs.area + np.clip(1.6 * roofs.area, 80, 320)
    roofs["pv_m2"] = np.minimum(pairs.pv_m2.sum().reindex(roofs.index, fill_value=0), limit_m2)
    return roofs


def pack_tiles(roofs):
    """Return `roofs` in lon-lat, with their tiles moved into one 0.1° cell in the same order.

    Wallonia's tiles lie in 137 cells, and a survey's time grows with the number of cells.
    """
    centres = roofs.centroid.get_coordinates().groupby(roofs.tile).mean()
    column = centres.x.rank(method="first").sub(1) // TILES_PER_COLUMN
    row = centres.y.groupby(column).rank(method="first")
    targets = np.column_stack([column, row]) * TILE_PITCH_M + PACKED_ORIGIN
    offsets = (targets - centres).loc[roofs.tile].to_numpy()
    outlines = roofs.geometry.to_numpy().copy()
    points, index = shapely.get_coordinates(outlines, return_index=True)
    outlines = shapely.set_coordinates(outlines, points + offsets[index])
    return roofs.set_geometry(outlines, crs=roofs.crs).to_crs(4326)
