"""The reviews of a study, and the effect of changed inputs on their ratings."""

from pathlib import Path

import numpy as np
import shapely

from ..core.arrays import may_intersect_boxes
from ..core.progress import Progress
from ..events.migrations import fill_missing_frames
from ..geometry.footprints import get_representative_points
from ..geometry.km_grid import get_square_boxes
from ..storage.footprint_reader import read_footprints_near
from ..storage.vector_layers import Layer, read_area
from ..survey.combined_sample import CombinedSample
from ..survey.frame_coverage import (
    find_covered_squares,
    get_square_keys,
    match_footprints,
    summarize_frame,
)
from ..survey.repository import REVIEW_SETTINGS, Review
from ..survey.visits import get_open_visit, group_visits
from .study import Study


def list_reviews(study: Study) -> list[Review]:
    """Return the reviews of `study`, oldest first."""
    return sorted(map(Review.open, list_review_directories(study)), key=_get_wave_times)


def list_review_directories(study: Study) -> list[Path]:
    return [path.parent for path in sorted(study.folder.glob(f"[!.]*/{REVIEW_SETTINGS}"))]


def _get_wave_times(review: Review) -> list[str]:
    return [review.settings.created, *(wave["created"] for wave in review.settings.later_waves)]


def list_capacity_reviews(study: Study) -> list[Review]:
    """Return the capacity samples and block samples of `study`, without work packages."""
    complete = [review for review in list_reviews(study) if not review.is_work_package]
    return [review for review in complete if review.design.gives_total]


def list_open_reviews(study: Study) -> list[Review]:
    """Return the reviews of the visit that a new sample joins, oldest first."""
    key = get_open_visit(study.folder)
    visits = group_visits(list_capacity_reviews(study))
    return [review for visit in visits if key in visit.keys for review in visit.reviews]


def load_combined_sample(study: Study) -> CombinedSample | None:
    """Combine the rated capacity reviews of the latest visit; return None if there are none."""
    return combine_rated_reviews(list_capacity_reviews(study))


def combine_rated_reviews(reviews: list[Review]) -> CombinedSample | None:
    rated = [review for review in reviews if review.has_ratings()]
    sample = CombinedSample.from_reviews(rated) if rated else None
    return sample if sample and len(sample.ratings) else None


def count_rated_outside(study: Study, area: shapely.Geometry) -> tuple[int, int]:
    """Return the number of rated units outside `area`, and the number of all rated units."""
    if (sample := load_combined_sample(study)) is None:
        return 0, 0
    blocks = sample.blocks[sample.blocks.verdict.notna()].drop_duplicates("building_id")
    points = get_representative_points(
        np.append(sample.get_rated_roofs().geometry, blocks.geometry)
    )
    is_outside = ~shapely.intersects_xy(area, *points)
    return int(is_outside.sum()), len(is_outside)


def count_rated_unmatched(study: Study, buildings: Layer, progress: Progress) -> tuple[int, int]:
    """Return the number of rated roofs that `buildings` would invalidate, and of all rated roofs.

    Either the layer lacks the roof, or it adds so many that the old frame undercovers its square.
    """
    if (sample := load_combined_sample(study)) is None:
        return 0, 0
    if (rated := sample.get_rated_roofs()).empty:
        return 0, 0
    outlines = rated.geometry.to_numpy()
    squares = get_square_keys(shapely.bounds(outlines))
    footprints, _ = read_footprints_near(buildings, get_square_boxes(np.unique(squares)), progress)
    nearby = footprints.filter(may_intersect_boxes(footprints.bounds, shapely.bounds(outlines)))
    is_unmatched = match_footprints(outlines, nearby.to_polygons()) < 0
    if area := study.get_input("area"):
        footprints = footprints.filter(footprints.is_inside(read_area(area)))
    new_frame = summarize_frame(get_square_keys(footprints.bounds), footprints.area_m2)
    new_frame = new_frame.reindex(np.unique(squares), fill_value=0)
    for wave, old_frame in enumerate(fill_missing_frames(sample.sampling_frames, new_frame)):
        uncovered = new_frame.index[~find_covered_squares(old_frame, new_frame)]
        is_unmatched |= (rated.wave == wave).to_numpy() & np.isin(squares, uncovered)
    return int(is_unmatched.sum()), len(rated)
