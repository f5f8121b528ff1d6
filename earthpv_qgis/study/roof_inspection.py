"""Looks up, iterates over and explains individual roofs of a scored study."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, repeat
from threading import Lock

import numpy as np
import shapely
import shapely.affinity

from ..classifier.band_means import compute_roof_means, measure_spectra, select_cell_rasters
from ..classifier.explanation import Explainer, Explanation
from ..classifier.features import BAND_MEAN_COLUMNS
from ..classifier.model_file import read_model
from ..classifier.score_store import CellRoofs
from ..classifier.training_store import CALIBRATION_COLUMNS, MODEL_FILE, open_scores_and_training
from ..core.arrays import Array, Box, FloatArray, IndexArray, intersects_box
from ..core.errors import InputError
from ..core.progress import Progress
from ..estimation.inputs.capacity_inputs import calibrate_on_quadrats
from ..estimation.per_building import RATES_FILE, estimate_roofs, read_roof_rates
from ..geometry.footprints import Footprints
from ..geometry.geodesy import compute_area_m2, transform_geometries
from ..geometry.zonal import compute_pixel_weights
from ..imagery.bands import B02, B03, B04
from ..imagery.mosaic import Imagery
from ..storage.footprint_reader import read_footprints_near
from ..storage.vector_layers import as_layer
from ..survey.sampling_frame import open_sampling_frame
from .pipeline import open_imagery, read_stored_capacity
from .study import Study

MAX_DISPLAYED_ROOFS = 6_000
"""Adding more features to the map would block the main thread noticeably."""
_MAX_DISPLAYED_CELLS = 6
MAX_VIEW_KM2 = 150


@dataclass(frozen=True)
class RoofFilter:
    """Criteria for the flagged roofs to step through. None accepts both values."""

    min_score: float = 0
    min_area_m2: float = 0
    max_area_m2: float = np.inf
    sppi_agrees: bool | None = None
    osm_match: bool | None = None


@dataclass(frozen=True)
class Chip:
    rgb: FloatArray
    weights: FloatArray
    """The fraction of the roof that lies in each pixel."""
    outline: shapely.Geometry
    """The footprint, in the chip's pixel coordinates."""


@dataclass(frozen=True)
class RoofDetails:
    position: tuple[int, int]
    """The cell key, and the row within that cell."""
    building_id: str
    geometry: shapely.Geometry
    area_m2: float
    score: float
    threshold: float
    sppi_agrees: bool
    mapped_m2: float
    expected_kwp: float
    """The roof's contribution to the total estimate."""
    basis: str | None
    """The source of `expected_kwp`; see `RoofRates`. None without an estimate by this model."""
    notes: list[str]
    band_means: FloatArray
    chip: Chip | None
    explanation: Explanation | None


class RoofInspector:
    """Answers queries about single roofs. Construction is slow; queries are fast.

    The public methods hold a lock, since lookups on several threads share the cached cells.
    """

    def __init__(self, study: Study) -> None:
        self._study = study
        self._lock = Lock()
        directories = study.folder / "scores", study.folder / "training"
        self.scores, training = open_scores_and_training(*directories)
        self._model = training.model
        settings = study.read_settings()
        self._imagery = open_imagery(settings)
        self._get_cell_roofs = lru_cache(8)(self.scores.read_roofs)
        self._get_flagged_rows = lru_cache(8)(self._find_flagged_rows)

        candidates = study.get_input("candidates")
        layers = as_layer(study.layer("pv")), as_layer(candidates) if candidates else None
        self._sampling_frame = open_sampling_frame(self.scores, training, *layers)

        read_roofs = training.read_roofs if training.can_calibrate else training.read_rated_roofs
        roofs = read_roofs([*CALIBRATION_COLUMNS, *BAND_MEAN_COLUMNS]).dropna(subset="p_roofclf")
        means = roofs[list(BAND_MEAN_COLUMNS)].to_numpy()
        has_pv = roofs.has_pv.to_numpy(bool)
        self._explainer = Explainer(self._model, roofs.roof_area_m2.to_numpy(), means, has_pv)

        # The last estimate's per-roof rates apply only if it used this model.
        fingerprint = (read_stored_capacity(study) or {}).get("model_fingerprint")
        path = study.folder / "capacity" / RATES_FILE
        has_rates = fingerprint == self._model.fingerprint and path.exists()
        self._rates = read_roof_rates(path) if has_rates else None
        # Per-roof predictions use score weighting and all quadrats, regardless of settings.
        self._calibration = calibrate_on_quadrats(training) if has_rates else None

    def get_scores_in_box(self, box: Box) -> tuple[list[bytes], FloatArray]:
        """Return the WKB and scores of the highest-scoring roofs in `box`."""
        shapes = [np.empty(0, object)]
        scores = [np.zeros(0)]
        with self._lock:
            for _, roofs, rows in islice(self._find_rows(box), _MAX_DISPLAYED_CELLS):
                shapes.append(roofs.get_wkb(rows).to_numpy())
                scores.append(roofs.score[rows])
        return _select_top_scores(np.concatenate(shapes), np.concatenate(scores))

    def find_roof_at(self, lon: float, lat: float, tolerance: float) -> RoofDetails | None:
        """Return the roof nearest to a point, if one is within about `tolerance` degrees."""
        box = lon - tolerance, lat - tolerance, lon + tolerance, lat + tolerance
        candidates: list[tuple[float, int, int]] = []
        with self._lock:
            for key, roofs, rows in self._find_rows(box):
                distances = shapely.distance(roofs.get_polygons(rows), shapely.Point(lon, lat))
                candidates += zip(distances, repeat(key), rows.tolist())
            return self._describe_roof(*min(candidates)[1:]) if candidates else None

    def find_next_roof(
        self, position: tuple[int, int] | None, direction: int, roof_filter: RoofFilter
    ) -> RoofDetails | None:
        """Return the flagged roof after `position` in `direction`: by cell, then falling score."""
        keys = [key for key, record in self.scores.cells.items() if record.flagged]
        start = keys.index(position[0]) if position and position[0] in keys else 0
        with self._lock:
            for offset in range(len(keys) + 1 if keys else 0):
                key = keys[(start + direction * offset) % len(keys)]
                rows = self._get_flagged_rows(key, roof_filter)[::direction]
                if offset == 0 and position and position[1] in rows and position[0] == key:
                    rows = rows[rows.index(position[1]) + 1 :]
                if rows:
                    return self._describe_roof(key, rows[0])
        return None

    def _find_rows(self, box: Box) -> Iterator[tuple[int, CellRoofs, IndexArray]]:
        """Yield the key, the roofs and the rows that intersect `box`, for each cell it touches."""
        keys, extents = self.scores.extents
        for key in keys[intersects_box(extents, box)].tolist():
            roofs = self._get_cell_roofs(key)
            yield key, roofs, np.flatnonzero(intersects_box(roofs.bounds, box))

    def _find_flagged_rows(self, key: int, roof_filter: RoofFilter) -> list[int]:
        roofs = self._get_cell_roofs(key)
        mask = roofs.score >= max(self._model.threshold, roof_filter.min_score)
        mask &= roofs.area_m2 >= roof_filter.min_area_m2
        mask &= roofs.area_m2 <= roof_filter.max_area_m2
        if roof_filter.sppi_agrees is not None:
            mask &= self._model.is_sppi_positive(roofs.sppi) == roof_filter.sppi_agrees
        if roof_filter.osm_match is not None:
            states = self._sampling_frame.classify_roofs(roofs)
            self._sampling_frame.allocate_known_pv(key, roofs, states)
            mask &= states.has_mapped_pv == roof_filter.osm_match
        rows = np.flatnonzero(mask)
        return rows[np.argsort(-roofs.score[rows])].tolist()

    def _describe_roof(self, key: int, row: int) -> RoofDetails:
        roofs = self._get_cell_roofs(key)
        rows = np.array([row])
        states = self._sampling_frame.classify_roofs(roofs, rows)
        self._sampling_frame.allocate_known_pv(key, roofs, states, roofs.bounds[row])
        footprint = Footprints.from_wkb(roofs.get_wkb(rows).combine_chunks())
        imagery = select_cell_rasters(self._imagery, key, footprint.bounds)
        means = compute_roof_means(footprint.outlines, imagery)[0][0]
        has_imagery = not np.isnan(means[0] + roofs.score[row])
        explanation = None
        if has_imagery:
            explanation = self._explainer.explain_score(roofs.area_m2[row], means)
        expected_kwp = np.nan
        basis = None
        if self._rates:
            expected = estimate_roofs(
                roofs, states, self._sampling_frame, self._calibration, self._rates, rows
            )
            expected_kwp, basis = expected.iloc[0]
        building_id = roofs.get_building_ids(rows)[0]
        with self._study.database.open(write=False) as transaction:
            notes = transaction.read_notes(building_id)
        return RoofDetails(
            position=(key, row),
            building_id=building_id,
            geometry=footprint.to_polygons()[0],
            area_m2=roofs.area_m2[row],
            score=roofs.score[row],
            threshold=self._model.threshold,
            sppi_agrees=bool(self._model.is_sppi_positive(roofs.sppi[rows])[0]),
            mapped_m2=states.mapped_m2[row],
            expected_kwp=expected_kwp,
            basis=basis,
            notes=notes,
            band_means=means,
            chip=_extract_chip(footprint, imagery) if has_imagery else None,
            explanation=explanation,
        )


def _extract_chip(footprint: Footprints, imagery: Imagery) -> Chip:
    chips = []
    for mosaic in imagery.build_mosaics():
        to_pixels = mosaic.build_pixel_transform(tuple(footprint.bounds[0]))
        pixels = compute_pixel_weights(footprint.outlines, to_pixels)
        side = int(np.max([np.ptp(pixels.row), np.ptp(pixels.column), 2])) + 3
        top, left = ((v.min() + v.max() + 1 - side) // 2 for v in (pixels.row, pixels.column))
        row, column = np.mgrid[top : top + side, left : left + side]
        spectra = mosaic.read_pixels(row.ravel(), column.ravel())
        rgb = spectra[:, [B04, B03, B02]].reshape(side, side, 3)
        weights = np.zeros((side, side))
        weights[pixels.row - top, pixels.column - left] = pixels.weight / pixels.weight.sum()
        outline = transform_geometries(footprint.to_polygons()[0], to_pixels)
        outline = shapely.affinity.translate(outline, -left, -top)
        chips.append(Chip(rgb, weights * ~np.isnan(rgb[..., 0]), outline))
    return max(chips, key=lambda chip: round(chip.weights.sum(), 6))


def score_view(study: Study, box: Box, progress: Progress) -> tuple[list[bytes], FloatArray]:
    """Score the buildings in `box` with the study's current model; return WKB and scores."""
    if not compute_area_m2(shapely.box(*box)) <= MAX_VIEW_KM2 * 1e6:
        raise InputError(f"The view is larger than {MAX_VIEW_KM2} km². Zoom in, or run the study.")
    model = read_model(study.folder / "training" / MODEL_FILE)
    buildings = as_layer(str(study.get_input("buildings")))
    roofs, _ = read_footprints_near(buildings, np.array([box]), progress.subrange(0, 0.5))
    if not len(roofs):
        raise InputError("There are no buildings in view. Move the map to the study's buildings.")
    imagery = open_imagery(study.read_settings(), box)
    spectra = measure_spectra(roofs.wkb, imagery, progress.subrange(0.5, 1))
    scores = model.predict_scores(spectra.roof_area_m2, spectra.means)[0]
    return _select_top_scores(roofs.wkb.to_numpy(False), scores)


def _select_top_scores(wkb: Array, scores: FloatArray) -> tuple[list[bytes], FloatArray]:
    rows = np.argsort(-scores)[:MAX_DISPLAYED_ROOFS]
    return wkb[rows].tolist(), scores[rows]
