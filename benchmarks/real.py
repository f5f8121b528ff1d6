"""Real public pixels for the cross-check benchmarks. Changes in them are synthetic."""

import warnings
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import rasterio
from rasterio.features import geometry_mask

from benchmarks.commits import MissingInputError
from earthpv_qgis.cross_checks.change.raster_grid import GridWindow, read_onto_grid
from earthpv_qgis.imagery.bands import B04, B08, BANDS
from earthpv_qgis.imagery.mosaic import Imagery
from earthpv_qgis.imagery.recipe import CLEAR_CLASSES

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def require_data(*names):
    """Raise MissingInputError unless DATA holds each of the data sets `names`."""
    if missing := [name for name in names if not (DATA / name).exists()]:
        raise MissingInputError(f"This benchmark needs {', '.join(missing)} in {DATA}.")


def load_panel_spectra():
    """Return, per Austrian solar site, the mean of the 10% of pixels with least vegetation."""
    sites = pd.read_csv(DATA / "austria" / "sites.csv")
    polygons, spectra = gpd.read_parquet(DATA / "austria" / "pv_polygons.parquet"), []
    for site in sites.site[sites.note.isna()]:
        with rasterio.open(DATA / "austria" / "median" / f"{site}.tif") as file:
            inside = geometry_mask(
                polygons.to_crs(file.crs).geometry, file.shape, file.transform, invert=True
            )
            pixels = file.read()[:, inside].T / 1e4
        order = np.argsort(pixels[:, B08] / pixels[:, B04])
        spectra.append(pixels[order[: len(pixels) // 10]].mean(axis=0))
    return np.array(spectra)


def load_chicago_pair():
    """Return one acquisition resampled in two ways, so the two differ most at edges."""
    images = [
        Imagery.open(DATA / "chicago" / f"s2_{name}.tif")
        for name in ("10band_utm16n", "original_11band_4326")
    ]
    return [read_onto_grid(GridWindow.from_raster(images[0].rasters[0]), image) for image in images]


def load_austrian_cube(path):
    """Return dates, raw (date, band, row, column) values, scene classes, and the grid."""
    layers = []
    for band in (*BANDS, "SCL"):
        with rasterio.open(f"netcdf:{path}:{band}") as file:
            layers.append(np.where(file.read_masks() > 0, file.read(), 0).clip(0))
            days = [int(file.tags(index)["NETCDF_DIM_t"]) for index in file.indexes]
            grid = f"EPSG:{file.crs.to_epsg()}", file.transform.c, file.transform.f
    return (
        pd.Timestamp("1990") + pd.to_timedelta(days, "D"),
        np.stack(layers[:-1], 1),
        layers[-1],
        grid,
    )


def load_austrian_pairs(site_count=None):
    """Return, per site from west to east, the medians of May-June and of July-September."""
    sites = []
    for path in sorted((DATA / "austria" / "timeseries").glob("*.nc"))[:site_count]:
        dates, values, classes, (crs, west, _) = load_austrian_cube(path)
        clear = np.where(np.isin(classes, CLEAR_CLASSES)[:, None], values / 1e4, np.nan)
        with warnings.catch_warnings(action="ignore"):
            pair = [
                np.nanmedian(clear[dates.month.isin(months)], 0) for months in ((5, 6), (7, 8, 9))
            ]
        sites.append(((crs, west), np.array(pair, "f4")))
    return [pair for _, pair in sorted(sites, key=lambda site: site[0])]


def insert_patches(image, spectra, patch_count, rng, sides=(4, 4), min_cover=1.0):
    """Blend squares of `spectra` into valid pixels of `image`, and return their mask."""
    changed, valid_pixels = np.zeros(image.shape[1:], bool), np.argwhere(~np.isnan(image[0]))
    for row, column in rng.choice(valid_pixels, patch_count, replace=False):
        side, cover = rng.integers(*sides, endpoint=True), rng.uniform(min_cover, 1)
        patch = image[:, row : row + side, column : column + side]
        patch += cover * (rng.choice(spectra)[:, None, None] - patch)
        changed[row : row + side, column : column + side] = True
    return changed
