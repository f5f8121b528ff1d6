"""Growth on Bern's real commissioning dates, from the end of 2022 to July 2025.

The register gives the ratings, so this measures the sample and its estimator. The ratings stay in
memory, which allows many draws; `real_roofs` takes one through the files and qgis_process.
"""

import argparse
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from benchmarks.accuracy import format_accuracy_table, make_comparison_row
from benchmarks.command_line import parse_options
from benchmarks.real import require_data
from benchmarks.real_roofs import BERN, sum_by_building_id
from benchmarks.reviewers import fill_sheet, rate_review
from benchmarks.reviewing.current_survey import open_survey
from earthpv_qgis import draw_review
from earthpv_qgis.core.enums import FOOTPRINT_REVIEW_ROOFS, KWP_PER_M2
from earthpv_qgis.core.intervals import Interval
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.estimation.growth import GrowthEstimator
from earthpv_qgis.estimation.inputs.regions import RegionSet
from earthpv_qgis.estimation.run import fit_estimate
from earthpv_qgis.estimation.small_area_tables import SmallAreas
from earthpv_qgis.estimation.units import WHOLE_SQUARE
from earthpv_qgis.storage.vector_layers import as_layer

REVIEWERS = {"exact": {}, "erring": {"wrong": 0.05, "tracing_sd": 0.1}}
POWER = Interval.from_margins(KWP_PER_M2 / 1000)
_REGIONS_ACROSS = 3


def simulate_ratings(survey, now, before, rng, **error_rates):
    """Rate the roofs of the MemorySurvey `survey` as often as the review's rules require."""
    roof_m2, stage = survey.roofs.set_index("building_id").roof_area_m2, "first look"
    while len(ids := survey.list_due_ids(stage)):
        sheet = pd.DataFrame({"earthpv:id": ids, "roof_m2": roof_m2[ids].to_numpy()})
        answers = fill_sheet(sheet, now, rng, before=before, **error_rates)
        columns = {
            name: answers[f"earthpv:{name}"] for name in ("verdict", "pv_m2", "pv_m2_before")
        }
        survey.store_ratings(f"reviewer {len(survey.ratings)}", **columns)
        stage = "second look"


def run_draws(directory: Path, options: argparse.Namespace) -> Iterator[dict[str, object]]:
    roofs = gpd.read_parquet(BERN)[:: 20 if options.tiny else 1].to_crs(4326)
    now = sum_by_building_id(roofs, roofs.pv_m2)
    before = sum_by_building_id(roofs, roofs.pv_m2_2022)
    added_m2 = roofs.pv_m2.sum() - roofs.pv_m2_2022.sum()
    percent = 100 * added_m2 / roofs.pv_m2_2022.sum()
    west, south, east, north = roofs.total_bounds
    xs = np.linspace(west, east, _REGIONS_ACROSS + 1)
    ys = np.linspace(south, north, _REGIONS_ACROSS + 1)
    regions = list(shapely.box(xs[:-1], ys[:-1, None], xs[1:], ys[1:, None]).ravel())
    grid = RegionSet("Grid", 1, as_layer(regions), {str(n): r for n, r in enumerate(regions)})
    points = shapely.point_on_surface(roofs.geometry.to_numpy())
    sums = pd.DataFrame(
        [roofs[shapely.contains(r, points)].sum(numeric_only=True) for r in regions]
    )
    by_region = 100 * (sums.pv_m2 / sums.pv_m2_2022 - 1)

    roofs[["geometry"]].to_parquet(buildings := directory / "buildings.parquet")
    template = directory / "review"
    draw_review(buildings=buildings, output=template, roofs=30, block_count=0, progress=SILENT)
    dates = {"imagery_date": "2025-07-31", "before_date": "2022-12-31"}
    rate_review(template, now, np.random.default_rng(0), 0, False, before, **dates)
    with open_survey(buildings, template) as survey:
        for seed, name in product(range(options.draws), options.validators):
            survey.draw_roofs(options.roofs, seed)
            simulate_ratings(survey, now, before, np.random.default_rng(seed), **REVIEWERS[name])
            estimate = fit_estimate(survey.frame, survey.sample, None, [grid], POWER, 0, SILENT)
            units = estimate.aggregates.units
            rows = np.flatnonzero(units.region != WHOLE_SQUARE)
            membership = units.build_membership(rows, units.region[rows], len(regions))
            areas = SmallAreas(sums[[]], np.array(regions), membership)
            growth = GrowthEstimator.from_estimate(estimate)
            summary = growth.build_summary()
            yield make_comparison_row(f"Added area, {name}", summary["added_m2"], added_m2)
            yield make_comparison_row(f"Percent, {name}", summary["percent"], percent)
            table = growth.add_growth_columns(areas).table.filter(like="percent").dropna()
            for index, row in table.set_axis(["estimate", "low", "high"], axis=1).iterrows():
                yield make_comparison_row(f"Percent per region, {name}", row, by_region[index])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--validators", nargs="+", choices=REVIEWERS, default=list(REVIEWERS))
    parser.add_argument("--roofs", type=int, default=FOOTPRINT_REVIEW_ROOFS)
    options = parse_options(parser, draws=1, validators=["erring"], roofs=1000)
    require_data("bern_register")
    with tempfile.TemporaryDirectory() as directory:
        print(format_accuracy_table(pd.DataFrame(run_draws(Path(directory), options))))


if __name__ == "__main__":
    main()
