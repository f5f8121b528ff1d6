"""Stage 2: one labelled row for each building in a quadrat."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import shapely

from ..core.arrays import (
    Array,
    BoolArray,
    FloatArray,
    GeometryArray,
    find_rows_by_box,
    intersects_box,
)
from ..core.enums import Label
from ..core.parallel import map_parallel
from ..core.progress import Progress
from ..geometry import wkb as wkbs
from ..geometry.footprints import Footprints, format_building_ids, get_representative_points
from ..geometry.geodesy import LocalProjection, buffer_bounds
from ..geometry.polygon_array import PolygonArray
from ..imagery.bands import BANDS
from ..imagery.mosaic import Imagery
from ..labels.installations import Installations
from ..labels.quadrats import Quadrat
from ..labels.roof_attribution import (
    MIN_PV_FRACTION,
    PvCover,
    RoofPv,
    attribute_pv_to_roofs,
    compute_yard_weights,
)
from . import features
from .band_means import compute_roof_means, measure_spectra
from .validation import REVIEW_FOLDS, label_rated_roofs

QUADRAT_MARGIN_M = 150
"""Footprints and PV this far outside a quadrat still affect the attribution on its edge."""
_STORED_COLUMNS = (
    *("building_id", "quadrat", "roof_area_m2", "valid_fraction", "in_site", "has_pv"),
    *("pv_area_true_m2", "pv_area_roof_m2", "pv_area_yard_ground_m2"),
    *("pv_area_yard_overhang_m2", "sppi"),
)


@dataclass(frozen=True)
class RatedRoofs:
    """The roofs of a review that have a clear verdict, and its fully mapped blocks."""

    table: pd.DataFrame
    """Columns: building_id, geometry, roof_area_m2, verdict, pv_m2, inclusion_probability."""
    blocks: pd.DataFrame
    """Columns: building_id, geometry, weight, and `neighbours` and `panels` as WKT."""
    review_directory: Path


@dataclass(frozen=True)
class TrainingTable:
    """Labelled roofs, with their band means and geometries in the same order."""

    roofs: pd.DataFrame
    """Labels, and features as the model sees them."""
    means: FloatArray
    wkb: pa.BinaryArray
    cover: PvCover = PvCover()

    @property
    def is_usable(self) -> BoolArray:
        """The mask of a quadrat's roofs that can be trained on."""
        return (self.roofs.has_imagery & ~self.roofs.in_site).to_numpy(bool)

    def select(self, mask: BoolArray) -> "TrainingTable":
        return TrainingTable(self.roofs[mask], self.means[mask], self.wkb.filter(mask), self.cover)

    @classmethod
    def concatenate(cls, tables: Sequence["TrainingTable"]) -> "TrainingTable":
        """Join the rows of `tables`. An empty one does not affect the columns."""
        tables = [table for table in tables if len(table.roofs)] or tables[:1]
        roofs = pd.concat([table.roofs for table in tables], ignore_index=True)
        means = np.vstack([table.means for table in tables])
        return cls(roofs, means, pa.concat_arrays([table.wkb for table in tables]))

    def to_stored(self) -> pd.DataFrame:
        """Return the columns of buildings.gpkg, with band means as surface reflectance."""
        names = [name for name in _STORED_COLUMNS if name in self.roofs]
        roofs = self.roofs[names].astype({"has_pv": "int32"})
        return roofs.assign(**dict(zip(features.BAND_MEAN_COLUMNS, self.means.T, strict=True)))

    @classmethod
    def create_empty(cls) -> "TrainingTable":
        dtypes: dict[str, type] = dict.fromkeys([*_STORED_COLUMNS, "outlined_m2"], float)
        dtypes |= dict(building_id=str, quadrat=str, in_site=bool, has_pv=bool, has_imagery=bool)
        roofs = pd.DataFrame({name: pd.Series(dtype=dtype) for name, dtype in dtypes.items()})
        return cls(roofs, np.zeros((0, len(BANDS))), pa.array([], pa.binary()))


def build_quadrat_table(
    quadrats: list[Quadrat],
    installations: Installations,
    footprints: Footprints,
    imagery: Imagery,
    label: Label,
    rasters: Mapping[str, Imagery] | None,
    progress: Progress,
) -> TrainingTable:
    """Label the roofs in `quadrats`. Unless `rasters` is None, add the ablation's features."""
    identity = footprints.compute_hashes()
    boxes = np.array([buffer_bounds(q.boundary.bounds, QUADRAT_MARGIN_M) for q in quadrats])
    nearby_rows = find_rows_by_box(footprints.bounds, boxes)

    def label_quadrat(index: int) -> pd.DataFrame:
        quadrat, box = quadrats[index], boxes[index]
        projection = LocalProjection.from_box(box)
        roofs = footprints.take(nearby_rows[index])
        pv = installations.take(intersects_box(installations.bounds, box))
        polygons = projection.to_metres(roofs.to_polygons())
        inside = roofs.is_inside(quadrat.boundary)
        pv = pv.with_geometry(projection.to_metres(pv.geometry))
        roof_pv, _ = attribute_pv_to_roofs(pv, polygons)
        columns = {"row": nearby_rows[index], **vars(roof_pv)}
        if rasters is not None and inside.any():
            nearby = imagery.select_intersecting(tuple(box))
            columns |= features.compute_shape_features(polygons)
            columns |= _compute_yard_features(roofs.outlines, nearby)
            for name, raster in rasters.items():
                columns[name] = compute_roof_means(roofs.outlines, raster, band_count=1)[0][:, 0]
        return pd.DataFrame(columns)[inside].assign(quadrat=quadrat.name)

    tables = []
    for table in map_parallel(label_quadrat, range(len(quadrats)), progress):
        tables.append(table)
        progress.report(0.8 * len(tables) / len(quadrats))
    roofs = pd.concat(tables).drop_duplicates("row")
    roofs = roofs.assign(identity=identity[roofs.row]).sort_values("identity")
    rows = roofs.pop("row").to_numpy()
    roofs = roofs.reset_index(drop=True)
    wkb = footprints.wkb.take(rows)
    spectra = measure_spectra(wkb, imagery, progress.subrange(0.8, 1))
    roof_pv = RoofPv(*(roofs[name].to_numpy() for name in RoofPv.__dataclass_fields__))
    labels, cover = _compute_labels(roof_pv, spectra.roof_area_m2, label)
    roofs = roofs.assign(
        building_id=format_building_ids(roofs.identity.to_numpy()).to_pandas(),
        roof_area_m2=spectra.roof_area_m2,
        valid_fraction=spectra.valid_fraction,
        has_imagery=~np.isnan(spectra.means[:, 0]),
        **labels,
        **features.compute_roof_features(spectra.roof_area_m2, spectra.means),
    )
    return TrainingTable(roofs, spectra.means, wkb, cover)


def name_review_folds(count: int) -> list[str]:
    """Return the folds of `count` roofs or blocks. No quadrat's name begins with a space."""
    return [f" review {n % REVIEW_FOLDS + 1}" for n in range(count)]


def is_outside_quadrats(outlines: GeometryArray, quadrats: list[Quadrat]) -> BoolArray:
    mapped_extent = shapely.union_all([quadrat.boundary for quadrat in quadrats])
    return ~shapely.intersects_xy(mapped_extent, *get_representative_points(outlines))


def build_review_table(
    rated_roofs: pd.DataFrame, quadrats: list[Quadrat], imagery: Imagery, progress: Progress
) -> TrainingTable:
    """Label the `rated_roofs` that have imagery and lie outside `quadrats`, which are mapped."""
    rated_roofs = rated_roofs[is_outside_quadrats(rated_roofs.geometry.to_numpy(), quadrats)]
    wkb = wkbs.from_shapely(rated_roofs.geometry.to_numpy())
    spectra = measure_spectra(wkb, imagery, progress)
    columns = {
        "building_id": rated_roofs.building_id.to_numpy(),
        "quadrat": name_review_folds(len(rated_roofs)),
        "roof_area_m2": spectra.roof_area_m2,
        "has_pv": label_rated_roofs(rated_roofs).to_numpy(bool),
        "pv_area_true_m2": rated_roofs.pv_m2.where(rated_roofs.verdict == "yes", 0).to_numpy(),
        "weight": 1 / rated_roofs.inclusion_probability.to_numpy(),
        **features.compute_roof_features(spectra.roof_area_m2, spectra.means),
    }
    rows = np.flatnonzero(~np.isnan(spectra.means[:, 0]))
    return TrainingTable(pd.DataFrame(columns).iloc[rows], spectra.means[rows], wkb.take(rows))


def _compute_labels(
    roof_pv: RoofPv, area: FloatArray, label: Label
) -> tuple[dict[str, Array], PvCover]:
    """Label a roof positive if PV covers at least 5% of it (the roofclf paper, section 2)."""
    traced = np.where(roof_pv.outlined_m2 == 0, roof_pv.compute_total_m2(label, PvCover()), 0)
    has_traced_pv = traced >= MIN_PV_FRACTION * area
    cover = PvCover.from_roofs(area[has_traced_pv], traced[has_traced_pv])
    total = roof_pv.compute_total_m2(label, cover)
    return {
        "has_pv": total >= MIN_PV_FRACTION * area * (1 - 1e-6),
        "pv_area_true_m2": total,
        "pv_area_roof_m2": roof_pv.compute_on_roof_m2(cover),
        "pv_area_yard_ground_m2": roof_pv.yard_ground_m2,
        "pv_area_yard_overhang_m2": roof_pv.yard_overhang_m2,
    }, cover


def _compute_yard_features(outlines: PolygonArray, imagery: Imagery) -> dict[str, FloatArray]:
    means = np.full((len(outlines), len(BANDS)), np.nan)
    for mosaic in imagery.build_mosaics():
        roofs = mosaic.compute_weights(outlines)
        rows, yards = compute_yard_weights(roofs, mosaic.rasters[0].pixel_m)
        if len(rows):
            yard_means = mosaic.compute_means(yards)[0]
            means[rows] = np.where(np.isnan(means[rows]), yard_means, means[rows])
    columns = features.compute_spectral_features(means)
    return {f"yard_{name}": values for name, values in columns.items()}
