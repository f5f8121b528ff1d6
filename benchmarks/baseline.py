"""The same job as a competent user would write it with GeoPandas and exactextract."""

from pathlib import Path

import geopandas as gpd
import numpy as np
import rasterio
from exactextract import exact_extract

from earthpv_qgis.classifier.model_file import read_model
from earthpv_qgis.geometry.cells import format_cell_name, get_cell_key

STRATEGIES = ("raster-sequential", "feature-sequential")


def read_roofs(path):
    return (
        gpd.read_parquet(path) if path.suffix == ".parquet" else gpd.read_file(path, use_arrow=True)
    )


def compute_means(roofs, raster, strategy):
    with rasterio.open(raster) as file:
        projected = roofs[["geometry"]].to_crs(file.crs)
        table = exact_extract(file, projected, "mean", output="pandas", strategy=strategy)
    return projected.area.to_numpy(), table.to_numpy()


def score_cell(roofs, raster, model, output, strategy):
    area, reflectance = compute_means(roofs, raster, strategy)
    score, sppi = read_model(model).predict_scores(area, reflectance)
    roofs.assign(roof_area_m2=area, p_roofclf=score, sppi=sppi).to_parquet(output)


def score_region(pool, buildings, composites, model, output, strategy):
    roofs = read_roofs(buildings)
    points = roofs.representative_point()
    cells = sorted(roofs.groupby(get_cell_key(points.x, points.y)), key=lambda cell: -len(cell[1]))
    Path(output).mkdir()
    tasks = [
        pool.submit(
            score_cell,
            cell,
            composites / f"{format_cell_name(key)}.tif",
            model,
            output / f"{format_cell_name(key)}.parquet",
            strategy,
        )
        for key, cell in cells
    ]
    for task in tasks:
        task.result()


def compute_means_parallel(pool, roofs, raster, strategy):
    halves = np.array_split(np.arange(len(roofs)), 2)
    tasks = [pool.submit(compute_means, roofs.iloc[rows], raster, strategy) for rows in halves]
    return np.vstack([task.result()[1] for task in tasks])


def write_roof_means(pool, buildings, raster, output, strategy):
    roofs = read_roofs(buildings)
    values = compute_means_parallel(pool, roofs, raster, strategy)
    roofs.assign(**{f"band{i}": values[:, i] for i in range(10)}).to_parquet(output)
