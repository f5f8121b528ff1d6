"""Selection of an aerial detector's training chips, and their spatial blocks."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from ...classifier.training_store import TrainingStore
from ...core.aerial_imagery import AerialImagery
from ...core.arrays import IndexArray, intersects_box
from ...core.errors import InputError
from ...core.progress import Progress
from .. import cross_validation
from .chip_extraction import ChipExtractor, check_resolution
from .chips import Chips
from .orthophoto import open_aerial_imagery

MIN_PER_CLASS = 10
_BLOCK_COUNT = 20
_ROOFS_PER_CLASS = 400
_MIN_BATCH_SIZE = 20
_MIN_TARGET_ROOFS = 50
_RANDOM_BOX_DEGREES = 1.2e-4
"""About the width of a house."""


def assign_blocks(examples: Chips, progress: Progress) -> IndexArray:
    """Return each chip's spatial block; raise InputError if a class has too few `examples`."""
    without_pv, with_pv = np.bincount(examples.has_pv, minlength=2)
    if min(without_pv, with_pv) < MIN_PER_CLASS:
        raise InputError(
            f"There are {with_pv} usable chips with PV and {without_pv} without, and each class "
            f"needs {MIN_PER_CLASS}. Add chips, or use imagery that covers more labelled roofs."
        )
    if examples.coordinates is not None:
        return cross_validation.cluster_points(examples.coordinates, _BLOCK_COUNT)
    progress.warn(
        "The chips have no coordinates, so the split is not spatial. End each name in _X_Y."
    )
    # Duplicate chips at least share a block.
    pixel_sample = examples.images.reshape(len(examples.names), -1)[:, ::97]
    return np.unique(pixel_sample, axis=0, return_inverse=True)[1].ravel()


def extract_training_chips(
    imagery: AerialImagery,
    roofs: pd.DataFrame,
    extractor: ChipExtractor,
    rng: np.random.Generator,
    progress: Progress,
) -> Chips:
    """Extract chips of the `roofs` with PV, and of equally many similar roofs without.

    `roofs` has the columns of `roof_labels.COLUMNS`.
    """
    roofs = roofs.sample(frac=1, random_state=rng).reset_index(drop=True)
    has_pv = roofs.has_pv.to_numpy(bool)
    shapes = roofs.geometry.to_numpy()
    # A chip of a large roof must show its panels.
    centres = np.where(
        roofs.roof_area_m2 < extractor.single_chip_m2,
        shapely.centroid(shapely.envelope(shapes)),
        shapely.point_on_surface(roofs.centre_geometry.to_numpy()),
    )

    def extract_up_to(
        pending: IndexArray, limit: int, part: Progress
    ) -> Iterator[tuple[int, IndexArray]]:
        count = 0
        while len(pending) and count < limit:
            part.report(count / limit)
            rows, pending = np.split(pending, [max(limit - count, _MIN_BATCH_SIZE)])
            for row, chips in extractor.extract_chips(
                imagery, shapes[rows], part.without_fraction(), centres[rows]
            ):
                count += 1
                yield rows[row], chips[0]

    positives = np.flatnonzero(has_pv)
    images = dict(extract_up_to(positives, _ROOFS_PER_CLASS, progress.subrange(0, 0.5)))
    if not images:
        raise InputError(
            f"No overlap: {imagery.source} shows no roof that is labelled as PV. Check that it "
            "covers some of them, and that it has the correct CRS."
        )
    negative_count = min(len(images), _ROOFS_PER_CLASS)
    negatives = _rank_negatives(roofs, rng)
    images.update(extract_up_to(negatives, negative_count, progress.subrange(0.5, 1)))
    kept = list(images)
    return Chips(
        names=roofs.building_id.iloc[kept].tolist(),
        images=np.array(list(images.values())),
        has_pv=has_pv[kept],
        coordinates=shapely.get_coordinates(shapely.centroid(shapes[kept])),
        excluded={},
    )


def _rank_negatives(roofs: pd.DataFrame, rng: np.random.Generator) -> IndexArray:
    """Return the rows without PV in a random order weighted to match the PV roofs.

    Matching on size and source keeps either from predicting the class.
    """
    has_pv = roofs.has_pv.to_numpy(bool)
    octave = np.log2(roofs.roof_area_m2).clip(0).astype(int)
    stratum = roofs.groupby([octave, "source"]).ngroup().to_numpy()
    odds = (np.bincount(stratum, has_pv) + 0.1) / (np.bincount(stratum, ~has_pv) + 1)
    rows = np.flatnonzero(~has_pv)
    priority = rng.exponential(size=len(rows)) / odds[stratum[rows]]
    return rows[np.argsort(priority)]


def load_target_chips(
    target: AerialImagery | Path | str,
    extractor: ChipExtractor,
    training: Path | str | None,
    rng: np.random.Generator,
    progress: Progress,
) -> IndexArray:
    """Return `target` chips of the roofs of `training`; of random points if it covers too few."""
    roofs = np.empty(0, object)
    if training:
        table = TrainingStore.open(training).read_roofs(["roof_area_m2"], geometry=True)
        roofs = table.geometry.to_numpy()
    if isinstance(target, Path | str) and Path(target).is_dir():
        if extractor.masked:
            raise InputError(
                "Training chips from ORTHOPHOTO are masked to the roof, so TARGET must be a raster."
            )
        return Chips.read_unlabelled(Path(target), progress, extractor.side).images
    imagery = open_aerial_imagery(target)
    check_resolution(imagery, extractor.gsd_m, progress)
    covered = roofs[intersects_box(shapely.bounds(roofs), imagery.box)]
    if len(covered) >= _MIN_TARGET_ROOFS:
        shapes = rng.permutation(covered)[:_ROOFS_PER_CLASS]
    else:
        west, south, east, north = imagery.box
        lon, lat = rng.uniform((west, south), (east, north), (_ROOFS_PER_CLASS, 2)).T
        shapes = shapely.box(lon, lat, lon + _RANDOM_BOX_DEGREES, lat + _RANDOM_BOX_DEGREES)
    images = [chips[0] for _, chips in extractor.extract_chips(imagery, shapes, progress)]
    if len(images) < MIN_PER_CLASS:
        raise InputError(
            f"TARGET ({imagery.source}) is mostly nodata. Clip it to its data, or give chips."
        )
    return np.array(images)
