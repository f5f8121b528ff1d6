"""Small synthetic inputs. Coordinates are metres from a corner in UTM zone 43N."""

import geopandas as gpd
import numpy as np
import pandas as pd
import rasterio
import shapely
from rasterio.transform import Affine

from earthpv_qgis.core.enums import Verdict
from earthpv_qgis.imagery.bands import BANDS
from earthpv_qgis.labels.declarations import Declaration
from earthpv_qgis.osm.features import TaggedFeature
from earthpv_qgis.study.quadrat_mapping import to_boundary
from earthpv_qgis.survey.rating import Rating

UTM, X0, Y0 = "EPSG:32643", 312_000, 3_382_000
SPECTRUM = np.array([700, 1000, 1300, 1500, 1700, 1800, 1900, 2000, 2400, 2100], "uint16")
DECLARATION = Declaration("mapper one", "2026-03-01", "test imagery", "2026-01-15")
SQUARE = shapely.box(73, 30, 73.01, 30.01)
PV_TAGS = {"power": "generator", "generator:source": "solar", "generator:method": "photovoltaic"}


def make_panel(number, **tags):
    """Return a 5 m PV array in SQUARE, at position `number`."""
    x = 73.001 + number * 3e-4
    return TaggedFeature(
        f"way/{number + 1}", shapely.box(x, 30.005, x + 5e-5, 30.00505), PV_TAGS | tags
    )


def make_overpass_response(features):
    ways = [
        {
            "type": "way",
            "id": int(feature.osm_id[4:]),
            "tags": feature.tags,
            "geometry": [{"lon": x, "lat": y} for x, y in feature.geometry.exterior.coords],
        }
        for feature in features
    ]
    return {"elements": ways}


def make_box(x, y, width, height):
    return shapely.box(X0 + x, Y0 + y, X0 + x + width, Y0 + y + height)


def make_flat_image(size=20):
    return np.tile(SPECTRUM[:, None, None], (1, size, size))


def make_noisy_image(size=20, seed=0):
    return np.random.default_rng(seed).integers(300, 4000, (10, size, size)).astype("uint16")


def write_raster(path, values, names=BANDS, crs=UTM, x=0, y=0, scale=None, offset=0, **profile):
    """Write a raster whose south-west corner is (`x`, `y`)."""
    count, height, width = values.shape
    transform = profile.pop("transform", Affine(10, 0, X0 + x, 0, -10, Y0 + y + 10 * height))
    tags = profile.pop("tags", {})
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(
        path, "w", "GTiff", width, height, count, crs, transform, values.dtype, **profile
    ) as file:
        file.write(values)
        file.update_tags(**tags)
        if names:
            file.descriptions = names
        if scale:
            file.scales, file.offsets = [scale] * count, [offset] * count
    return path


def write_vector(path, geometries, crs=4326, **fields):
    fields = {k: v.to_numpy() if isinstance(v, pd.Series) else v for k, v in fields.items()}
    table = gpd.GeoDataFrame(
        fields, geometry=list(geometries), crs=crs, index=range(len(geometries))
    )
    table.to_parquet(path) if path.suffix == ".parquet" else table.to_file(path)
    return path


def read_scores(directory):
    cells = [gpd.read_parquet(path) for path in sorted(directory.glob("*.parquet"))]
    return pd.concat(cells).sort_values("building_id", ignore_index=True)


def add_verdict_tags(batch_xml, verdicts):
    """Return `batch_xml` with `verdicts` on its first roofs."""
    head, *ways = batch_xml.split("</way>")
    tags = [f'<tag k="earthpv:verdict" v="{verdict}"/>' for verdict in verdicts] + [""] * len(ways)
    return head + "".join(f"{tag}</way>{way}" for tag, way in zip(tags, ways, strict=False))


def record_verdicts(review, verdicts, reviewer="one", rating_index=1, pv_m2=None):
    """Record `verdicts` on the first roofs of `review`; None skips one."""
    areas = np.broadcast_to(pv_m2, len(verdicts))
    review.store_ratings(
        [
            Rating(
                roof,
                reviewer,
                Verdict(verdict),
                "",
                "test",
                "2026-01-01",
                "",
                rating_index,
                m2 and float(m2),
            )
            for roof, verdict, m2 in zip(review.roofs.building_id, verdicts, areas, strict=False)
            if verdict
        ]
    )


def make_import_blocker(packages):
    """Return Python source after which `packages` cannot be imported."""
    return f"""
import sys
class Blocker:
    def find_spec(name, *_):
        if name.partition(".")[0] in {packages.split()}:
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, Blocker)
"""


def add_quadrat(study, geometry, name=""):
    with study.database.open() as transaction:
        return transaction.add_quadrat(to_boundary(geometry), name)
