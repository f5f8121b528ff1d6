"""Roof labels for an orthophoto, from quadrats and from reviews.

Both are tables with `COLUMNS`, of which `centre_geometry` locates a large roof's chip. A verdict
also holds on imagery of some other dates, given that panels are seldom removed.
"""

from dataclasses import dataclass
from datetime import date

import numpy as np
import pandas as pd
import shapely

from ...classifier.training_store import TrainingStore
from ...core.arrays import BoolArray, Box, GeometryArray, intersects_box
from ...core.errors import InputError
from ...geometry.footprints import get_representative_points
from ...geometry.geodesy import compute_area_m2
from ...labels.roof_attribution import MIN_PV_FRACTION
from ...survey.combined_sample import CombinedSample
from .training_chips import MIN_PER_CLASS

COLUMNS = ["building_id", "source", "roof_area_m2", "has_pv", "geometry", "centre_geometry"]
_ADJACENCY_DEGREES = 3e-5
"""About 3 m. Panels this near would appear in the margin of a roof's chip."""
MAX_YES_LATER_DAYS = 92
"""Tolerance for a later "yes": at 45% annual growth, 9% of its panels postdate the imagery."""
MAX_NO_EARLIER_DAYS = 365
"""Tolerance for an earlier "no": at 45% annual growth, about 9% of these have gained panels."""


def label_quadrat_roofs(training: TrainingStore, box: Box) -> pd.DataFrame:
    """Return the roofs in `box` that have panels, or have none on or adjacent to them."""
    columns = ["building_id", "roof_area_m2", "pv_area_roof_m2", "in_site"]
    roofs = training.read_roofs(columns, geometry=True)
    roofs = roofs[intersects_box(shapely.bounds(roofs.geometry), box) & ~roofs.in_site.astype(bool)]
    shapes = roofs.geometry.to_numpy()
    panels = training.read_installations().geometry
    roofs = roofs.assign(
        source="quadrats",
        has_pv=roofs.pv_area_roof_m2 >= MIN_PV_FRACTION * roofs.roof_area_m2,
        centre_geometry=_find_largest_arrays(shapes, panels),
    )
    return roofs.loc[roofs.has_pv | ~_is_near_panels(shapes, panels), COLUMNS]


@dataclass(frozen=True)
class ReviewLabels:
    roofs: pd.DataFrame
    excluded: dict[str, int]
    """The number of included verdicts that are unusable as labels, by reason."""
    date_error: InputError | None
    """Set if the date leaves too few of one class; raised unless other labels suffice."""


def label_review_roofs(
    sample: CombinedSample,
    box: Box,
    imagery_date: date,
    single_chip_m2: float,
    quadrats: shapely.Geometry | None,
) -> ReviewLabels:
    """Return the roofs in `box` with an included yes or no that is valid on `imagery_date`.

    A roof under `single_chip_m2` fits in one chip, so its panels need not be traced.
    """
    roofs = sample.get_respondents()
    in_box = intersects_box(shapely.bounds(roofs.geometry.to_numpy()), box)
    roofs = roofs[in_box].reset_index(drop=True)
    shapes = roofs.geometry.to_numpy()
    is_yes = roofs.verdict == "yes"
    traces = _select_traces(roofs, sample.ratings)
    is_traced = ~shapely.is_missing(traces)
    panels = shapely.get_parts(traces[is_traced])
    # A verdict also covers the yard, which a chip does not show.
    on_roof_m2 = roofs.pv_m2.to_numpy(float, copy=True)
    on_roof_m2[is_traced] = compute_area_m2(shapely.intersection(shapes, traces)[is_traced])
    observed = get_observation_dates(roofs, sample.ratings)
    is_valid = is_valid_on(imagery_date, is_yes, observed)

    in_quadrat = np.zeros(len(roofs), bool)
    if quadrats is not None:
        in_quadrat = shapely.intersects_xy(quadrats, *get_representative_points(shapes))
    reasons = {
        "in a quadrat, whose map labels it": in_quadrat,
        "a yes on later imagery, so perhaps not built yet": is_yes & ~is_valid,
        "a no on much earlier imagery, so perhaps built since": ~is_yes & ~is_valid,
        "a yes with panels on under 5% of the roof itself": (
            is_yes & (on_roof_m2 < MIN_PV_FRACTION * roofs.roof_area_m2)
        ),
        "a yes on a large roof, with no outline of where": (
            is_yes & ~is_traced & (roofs.roof_area_m2 >= single_chip_m2)
        ),
        "a no right beside a neighbour's panels": ~is_yes & _is_near_panels(shapes, panels),
    }
    reason = pd.Series(np.select(list(reasons.values()), list(reasons), ""))
    labelled = roofs.assign(
        source="review", has_pv=is_yes, centre_geometry=_find_largest_arrays(shapes, panels)
    )
    excluded = reason[reason != ""].value_counts().to_dict()

    date_error = None
    for in_class in (is_yes, ~is_yes):
        if (in_class & is_valid).sum() < MIN_PER_CLASS <= in_class.sum():
            date_error = _create_date_error(imagery_date, observed[in_class])
    return ReviewLabels(labelled.loc[reason == "", COLUMNS], excluded, date_error)


def _create_date_error(imagery_date: date, observed: pd.Series) -> InputError:
    days = observed.dropna().dt.strftime("%Y-%m-%d").sort_values().tolist()
    span = " to ".join(dict.fromkeys(days[:1] + days[-1:])) or "an unknown date"
    return InputError(
        f"The review's roofs were rated on imagery of {span}, but IMAGERY_DATE is {imagery_date}. "
        "Too few verdicts are valid on that date. Use imagery of about the review's date."
    )


def _select_traces(roofs: pd.DataFrame, ratings: pd.DataFrame) -> GeometryArray:
    """Return, per roof, the panels of the rating closest to the consensus area, or None."""
    consensus = roofs.loc[roofs.verdict == "yes", ["building_id", "pv_m2"]]
    traced = ratings[(ratings.verdict == "yes") & (ratings.panels != "")]
    traced = traced.merge(consensus, on="building_id", suffixes=("", "_consensus"))
    traced["difference_m2"] = (traced.pv_m2 - traced.pv_m2_consensus).abs()
    nearest = traced.sort_values("difference_m2", kind="stable").drop_duplicates("building_id")
    outlines = {
        name: shapely.union_all(shapely.make_valid(shapely.get_parts(shapely.from_wkt(text))))
        for name, text in zip(nearest.building_id, nearest.panels, strict=True)
    }
    return np.array([outlines.get(name) for name in roofs.building_id], object)


def _is_near_panels(roofs: GeometryArray, panels: GeometryArray) -> BoolArray:
    near, _ = shapely.STRtree(panels).query(roofs, "dwithin", _ADJACENCY_DEGREES)
    return np.isin(np.arange(len(roofs)), near)


def _find_largest_arrays(roofs: GeometryArray, panels: GeometryArray) -> GeometryArray:
    """Return the largest intersection of each roof with `panels`, or else the roof itself."""
    roof, panel = shapely.STRtree(panels).query(roofs, "intersects")
    overlaps = shapely.intersection(roofs[roof], panels[panel])
    smallest_first = np.argsort(shapely.area(overlaps))
    largest = roofs.copy()
    largest[roof[smallest_first]] = overlaps[smallest_first]
    return largest


def get_observation_dates(roofs: pd.DataFrame, ratings: pd.DataFrame) -> pd.Series:
    """Return, per roof, the earliest date of a "yes" or the latest date of a "no".

    A rating without an imagery date uses its own timestamp, which is an upper bound.
    """
    date_text = ratings.imagery_date.where(ratings.imagery_date != "", ratings["at"].str[:10])
    dates = pd.to_datetime(date_text, format="%Y-%m-%d", errors="coerce")
    is_yes = ratings.verdict == "yes"
    is_no = ratings.verdict.isin(["no", "bright_roof"])
    first_yes = dates[is_yes].groupby(ratings.building_id).min().reindex(roofs.building_id)
    last_no = dates[is_no].groupby(ratings.building_id).max().reindex(roofs.building_id)
    observed = first_yes.where((roofs.verdict == "yes").to_numpy(), last_no)
    return observed.set_axis(roofs.index)


def is_valid_on(imagery_date: date, is_yes: pd.Series, observed: pd.Series) -> pd.Series:
    """Accept a "yes" on later imagery and a "no" on earlier imagery, each with a tolerance."""
    days_later = (observed - pd.Timestamp(imagery_date)).dt.days
    is_valid_yes = is_yes & (days_later <= MAX_YES_LATER_DAYS)
    is_valid_no = ~is_yes & (days_later >= -MAX_NO_EARLIER_DAYS)
    return is_valid_yes | is_valid_no
