"""Stage 2: the features of a roof."""

import numpy as np
import shapely

from ..core.arrays import FloatArray, GeometryArray
from ..imagery.bands import B02, B03, B04, B08, B11, B12, BANDS

FEATURE_OFFSET = 0.1
"""Added to reflectance before any feature: it keeps the ratios of dark roofs stable."""
MIN_VALID_FRACTION = 0.5
"""A roof with less of its area on valid pixels has no imagery."""
_EPSILON = 1e-6

BAND_MEAN_COLUMNS = tuple(f"{band.lower()}_mean" for band in BANDS)
SIZE_FEATURES = ("log_roof_area",)
INDEX_FEATURES = ("ndvi", "ndbi", "brightness", "swir_vis_ratio", "blue_red_ratio")
SPECTRAL_FEATURES = (*BAND_MEAN_COLUMNS, *INDEX_FEATURES)
FEATURES = (*SIZE_FEATURES, *SPECTRAL_FEATURES)
SHAPE_FEATURES = ("compactness", "rectangularity", "aspect_ratio")


def compute_roof_features(
    roof_area_m2: FloatArray, means: FloatArray, offset: float = FEATURE_OFFSET
) -> dict[str, FloatArray]:
    """Return the 16 features and `sppi`; `means` is (roof, band) surface reflectance."""
    log_area = np.log10(np.maximum(roof_area_m2, 1))
    return {"log_roof_area": log_area, **compute_spectral_features(means, offset)}


def compute_spectral_features(
    means: FloatArray, offset: float = FEATURE_OFFSET
) -> dict[str, FloatArray]:
    """Return the 15 spectral features and `sppi`. `offset` is added here and nowhere else.

    The features are those of the roofclf paper, section 2. SPPI, the solar panel index, is B02/B03
    · (B11 − B03 − |B08 − B03| − |B12 − B03|) / (B11 + B03).
    """
    b = np.add(means.T, offset, order="C")
    blue, green, red, nir, swir1, swir2 = (b[band] for band in (B02, B03, B04, B08, B11, B12))
    excess = swir1 - green - np.abs(nir - green) - np.abs(swir2 - green)
    return {
        **dict(zip(BAND_MEAN_COLUMNS, b, strict=True)),
        "ndvi": (nir - red) / (nir + red + _EPSILON),
        "ndbi": (swir1 - nir) / (swir1 + nir + _EPSILON),
        "brightness": b.mean(axis=0),
        "swir_vis_ratio": swir1 / ((blue + green + red) / 3 + _EPSILON),
        "blue_red_ratio": blue / (red + _EPSILON),
        "sppi": blue / (green + _EPSILON) * excess / (swir1 + green + _EPSILON),
    }


def compute_shape_features(polygons_m: GeometryArray) -> dict[str, FloatArray]:
    """Return the ablation's shape features of `polygons_m`, which are in metres.

    Compactness is 4π·area / perimeter². The others use the minimum rotated rectangle.
    """
    area = shapely.area(polygons_m)
    box = shapely.oriented_envelope(polygons_m)
    box_area = shapely.area(box)
    half_perimeter = shapely.length(box) / 2
    long_side = (half_perimeter + np.sqrt(np.maximum(half_perimeter**2 - 4 * box_area, 0))) / 2
    return {
        "compactness": 4 * np.pi * area / shapely.length(polygons_m) ** 2,
        "rectangularity": area / box_area,
        "aspect_ratio": np.minimum(long_side**2 / box_area, 20),
    }
