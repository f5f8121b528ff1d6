"""Whether further work narrows the interval as much as `capacity` forecasts.

In each simulated province a capacity is estimated, one of its options is carried out through the
users' workflows, and the capacity is estimated again. The margin of the panel area is the strict
test, since that of the MWp is mostly the power per m², which is the same before and after.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd

from benchmarks.accuracy import map_in_processes
from benchmarks.command_line import parse_options
from benchmarks.real_roofs import BERN, sum_by_building_id
from benchmarks.reviewers import fill_sheet
from benchmarks.worlds import SITING, TINY_SCALE, TRACING_SD, Province
from earthpv_qgis.classifier.validation import TooFewRoofsError
from earthpv_qgis.workflows.capacity import capacity
from earthpv_qgis.workflows.reviews.review import import_review

FIRST_ROOFS = 600
FIRST_QUADRATS = 20
TOLERANCE = 0.2


def estimate_next_steps(province, *run, **options):
    return capacity(*run, output=province.output, **options)["next_steps"]


def get_option(steps, task, longest=False):
    """Return the forecast for ten hours of `task`, or for forty if `longest`."""
    matches = [plan for plan in steps["options"] if plan["steps"][0]["task"] == task]
    return matches[-1 if longest else 0]


def get_task_count(plan, task):
    return sum(step["count"] for step in plan["steps"] if step["task"] == task)


def make_row(case, before, forecast, after):
    return {
        "case": case,
        "before": before["area_margin"],
        "forecast": forecast["area_margin"],
        "obtained": after["area_margin"],
        "mwp_ratio": forecast["margin"] / after["margin"],
    }


def add_second_ratings(province, wrong=0.0):
    for rating_index in range(2, 5):
        sheet = pd.read_csv(province.review / "tiles" / "second-look.csv")
        returned = province.review / "back.csv"
        filled = fill_sheet(sheet, province.truth, province.rng, wrong, tracing_sd=TRACING_SD)
        filled.to_csv(returned)
        results = import_review(province.review, [returned], f"simulated {rating_index}")
        if not results["second_looks"]:
            return


def run_more_quadrats(province):
    """Add quadrats, both without and with a review."""
    sites = province.rng.permutation(
        province.world.sample_quadrats(2 * FIRST_QUADRATS, province.rng, 0)
    )
    province.train_on(sites[:FIRST_QUADRATS])
    baseline = estimate_next_steps(province, *province.run)
    province.draw_sample(*province.run, roofs=FIRST_ROOFS)
    province.rate_sample()
    reviewed = estimate_next_steps(province, *province.run, review=province.review)
    forecast = get_option(baseline, "quadrats", longest=True)
    province.train_on(sites[: FIRST_QUADRATS + get_task_count(forecast, "quadrats")])
    yield make_row(
        "20 quadrats: 40 h of quadrats",
        baseline,
        forecast,
        estimate_next_steps(province, *province.run),
    )
    after = estimate_next_steps(province, *province.run, review=province.review)
    forecast = get_option(reviewed, "quadrats", longest=True)
    yield make_row("600 roofs: 40 h of quadrats", reviewed, forecast, after)


def run_with_scores(province):
    """Review with quadrats sited where PV is common, and a fifth of the other PV mapped."""
    province.map_quadrats(SITING)
    pv = province.write_mapped_pv(0.2)
    reviewed = partial(estimate_next_steps, province, *province.run, pv=pv, review=province.review)

    before = estimate_next_steps(province, *province.run, pv=pv)
    forecast = get_option(before, "roofs")
    first = get_task_count(forecast, "roofs")
    province.draw_sample(*province.run, roofs=first)
    province.rate_sample()
    after = reviewed()
    yield make_row("30 sited quadrats: 10 h of a first review", before, forecast, after)

    forecast = get_option(after, "roofs")
    province.draw_sample(
        *province.run, roofs=get_task_count(forecast, "roofs"), extend=province.review
    )
    province.rate_sample(first=first)
    yield make_row("that review: 10 h of roofs", after, forecast, reviewed())

    for wrong in (0.05, 0.0):
        province.draw_sample(*province.run, roofs=FIRST_ROOFS)
        province.rate_sample(second_ratings=False, wrong=wrong)
        before = reviewed()
        add_second_ratings(province, wrong)
        case = f"600 roofs, {wrong:.0%} wrong: second looks"
        yield make_row(case, before, get_option(before, "second_looks"), reviewed())

    province.draw_sample(
        *province.run, roofs=get_task_count(before["plan"], "roofs"), extend=province.review
    )
    province.rate_sample(first=FIRST_ROOFS)
    yield make_row("600 roofs, no second looks: the 40 h plan", before, before["plan"], reviewed())


def extend_footprint_review(province, case):
    """Return the row of `case`, and how many roofs are rated by then."""
    footprints = {"buildings": province.buildings}
    province.draw_sample(**footprints, roofs=FIRST_ROOFS)
    province.rate_sample()
    before = estimate_next_steps(province, **footprints, review=province.review)
    forecast = get_option(before, "roofs")
    rated_count = FIRST_ROOFS + get_task_count(forecast, "roofs")
    province.draw_sample(**footprints, roofs=rated_count - FIRST_ROOFS, extend=province.review)
    province.rate_sample(first=FIRST_ROOFS)
    after = estimate_next_steps(province, **footprints, review=province.review)
    return make_row(case, before, forecast, after), rated_count


def run_from_footprints(province):
    row, rated_count = extend_footprint_review(province, "footprints, 600 roofs: 10 h of roofs")
    yield row
    try:
        province.train(review=province.review)
    except TooFewRoofsError:
        return
    before = estimate_next_steps(province, *province.run, review=province.review)
    forecast = get_option(before, "roofs")
    province.draw_sample(
        *province.run, roofs=get_task_count(forecast, "roofs"), extend=province.review
    )
    province.rate_sample(first=rated_count)
    after = estimate_next_steps(province, *province.run, review=province.review)
    yield make_row("a model from those: 10 h of roofs", before, forecast, after)


CASES = {
    case.__name__.removeprefix("run_"): case
    for case in (run_more_quadrats, run_with_scores, run_from_footprints)
}


def run_world(seed, names, scale):
    with tempfile.TemporaryDirectory() as directory:
        province = Province(Path(directory), seed, scale)
        return [row for name in names for row in CASES[name](province)]


class Bern(Province):
    """Real footprints, on which the register stands in for the reviewers."""

    def __init__(self, directory, seed):
        roofs = gpd.read_parquet(BERN)
        self.rng = np.random.default_rng(seed)
        self.buildings = BERN
        self.truth = sum_by_building_id(roofs, roofs.pv_m2)
        self.review = directory / "review"
        self.output = directory / "capacity"


def run_bern(seed):
    with tempfile.TemporaryDirectory() as directory:
        return [
            extend_footprint_review(Bern(Path(directory), seed), "Bern, 600 roofs: 10 h of roofs")[
                0
            ]
        ]


def format_forecast_table(rows):
    def summarise_case(case_rows):
        ratio = case_rows.forecast / case_rows.obtained
        return pd.Series(
            {
                "worlds": len(case_rows),
                "before": case_rows.before.median(),
                "forecast": case_rows.forecast.median(),
                "obtained": case_rows.obtained.median(),
                "ratio": ratio.median(),
                "least": ratio.min(),
                "most": ratio.max(),
                "within 20%": ((ratio - 1).abs() <= TOLERANCE).sum(),
                "MWp within 20%": ((case_rows.mwp_ratio - 1).abs() <= TOLERANCE).sum(),
            }
        )

    return rows.groupby("case", sort=False).apply(summarise_case).round(3).to_string()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--worlds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=3000)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--bern", action="store_true", help="draws on real roofs, not worlds")
    options = parse_options(parser, worlds=1, cases=["from_footprints"])
    scale = TINY_SCALE if options.tiny else 1
    seeds = range(options.first_seed, options.first_seed + options.worlds)
    task = run_bern if options.bern else partial(run_world, names=options.cases, scale=scale)
    print(format_forecast_table(map_in_processes(task, seeds, options.processes)))


if __name__ == "__main__":
    main()
