"""The bias and coverage of the total when some gallery pages are answered "none" unseen.

Run `python -m benchmarks.careless_pages [repetitions]`. It works on arrays, and writes no file.
"""

import argparse
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from benchmarks.command_line import parse_options
from earthpv_qgis.labels.roof_attribution import PvCover
from earthpv_qgis.survey.batch_allocation import name_batches
from earthpv_qgis.survey.consensus import add_screened_consensus
from earthpv_qgis.survey.greg_estimator import GregEstimate, impute_panel_areas
from earthpv_qgis.survey.rating import ON_PAGE
from earthpv_qgis.survey.sampling_design import add_inclusion_probabilities, compute_wave_weights
from earthpv_qgis.survey.verdict_errors import correct_verdict_errors

ROOF_COUNT, SAMPLE_SIZE, PAGE_SIZE = 20_000, 600, 12
ROUND_SIZE, MAX_ROUND_COUNT = 200, 8
"""Each round mixes this many first looks with the second looks that are due."""
MISS_RATE, FALSE_YES_RATE = 0.05, 0.005
"""The error rates on a page that is looked at."""
CASES = (0.0, False), (0.0, True), (0.1, False), (0.1, True)
"""The fraction of careless pages, and whether pages are checked."""


def rate_pages(
    due: pd.DataFrame, careless_fraction: float, has_checks: bool, rng: np.random.Generator
) -> tuple[pd.DataFrame, int]:
    """Return ratings of the `due` roofs on random pages, and the number of extra check roofs."""
    page = rng.permutation(len(due)) // PAGE_SIZE
    is_seen = rng.random(page.max() + 1) >= careless_fraction
    p_yes = np.where(due.true_m2 > 0, 1 - MISS_RATE, FALSE_YES_RATE)
    is_yes = is_seen[page] & (rng.random(len(due)) < p_yes)
    is_known = (due.yes_count > 0) & ~due.has_no
    has_extra = (np.bincount(page, is_known) == 0) & has_checks
    is_extra_marked = has_extra & is_seen & (rng.random(len(is_seen)) >= MISS_RATE)
    ratings = due[["building_id"]].assign(
        look=due.next_rating_index,
        reviewer="reviewer " + due.next_rating_index.astype(str),
        verdict=np.where(is_yes, "yes", "no"),
        pv_m2=due.true_m2.mask(due.true_m2 == 0, 15).where(is_yes & ~due.is_verdict_only),
        imagery_date="",
        measured_from="",
        page=page + rng.integers(2**60),
        page_stage=ON_PAGE if has_checks else "",
        page_mark_count=(np.bincount(page, is_yes) + is_extra_marked)[page],
        page_miss_count=(has_extra & ~is_extra_marked)[page],
    )
    return ratings.assign(page=ratings.page.astype(str)), int(has_extra.sum())


def review_wave(
    wave: pd.DataFrame, careless_fraction: float, has_checks: bool, rng: np.random.Generator
) -> tuple[pd.DataFrame, int]:
    """Return the consensus of `wave` after all its ratings, and the number of roofs shown."""
    units = wave.assign(
        verdict=None, next_rating_index=1, yes_count=0, has_no=False, is_verdict_only=False,
        needs_rerating=False, needs_trace=False,
    )  # fmt: skip
    tables, look_count = [], 0
    for _ in range(MAX_ROUND_COUNT):
        is_first = units.verdict.isna() & (units.verdict.isna().cumsum() <= ROUND_SIZE)
        if (due := units[is_first | units.needs_rerating | units.needs_trace]).empty:
            break
        ratings, extra_count = rate_pages(due, careless_fraction, has_checks, rng)
        tables.append(ratings)
        look_count += len(ratings) + extra_count
        ratings = pd.concat(tables, ignore_index=True)
        units = add_screened_consensus(wave, ratings)
        units["has_no"] = units.building_id.isin(ratings.building_id[ratings.verdict == "no"])
    return units, look_count


def simulate_surveys(
    repetition_count: int, cases: Sequence[tuple[float, bool]] = CASES
) -> Iterator[dict[str, float]]:
    """Yield the ratios to the true total, per repetition and case. The cases share each sample."""
    rng = np.random.default_rng(0)
    area_m2 = rng.lognormal(4.6, 0.7, ROOF_COUNT)
    true_m2 = (rng.random(ROOF_COUNT) < 0.15) * area_m2 * rng.uniform(0.1, 0.6, ROOF_COUNT)
    roofs = pd.DataFrame(dict(size=area_m2, roof_area_m2=area_m2, predicted_m2=area_m2))
    roofs = roofs.assign(
        building_id=[f"b{value:016x}" for value in rng.integers(2**63, size=ROOF_COUNT)],
        true_m2=true_m2, p_roofclf=np.nan, known_pv_m2=np.nan, unit_type="roof", wave=0, group=2,
        mapped_area_m2=0.0, is_mapped=False,
    )  # fmt: skip
    for _ in range(repetition_count):
        ranked = roofs.assign(priority=rng.random(ROOF_COUNT) / area_m2)
        ranked = ranked.nsmallest(SAMPLE_SIZE + 1, "priority").reset_index(drop=True)
        wave = add_inclusion_probabilities(ranked, SAMPLE_SIZE)
        wave = wave.assign(tile=name_batches(SAMPLE_SIZE))
        weight = 1 / wave.inclusion_probability
        exact_m2 = area_m2.sum() * (weight @ wave.true_m2) / (weight @ wave.roof_area_m2)
        for careless_fraction, has_checks in cases:
            units, look_count = review_wave(wave, careless_fraction, has_checks, rng)
            sample = units.assign(weight=compute_wave_weights(units))[units.is_included]
            sample = correct_verdict_errors(impute_panel_areas(sample, PvCover((0.3,) * 5)))
            total = GregEstimate.from_sample(sample, np.eye(15)[2] * area_m2.sum()).unmapped_m2
            yield {
                "careless": careless_fraction,
                "checked": has_checks,
                "error": (total.estimate - exact_m2) / true_m2.sum(),
                "half_width": (total.high - total.low) / 2 / true_m2.sum(),
                "coverage": float(total.low <= true_m2.sum() <= total.high),
                "missed_yeses": (units.verdict[units.true_m2 > 0] == "no").mean(),
                "looks_per_roof": look_count / SAMPLE_SIZE,
            }


def summarize_outcomes(outcomes: Iterator[dict[str, float]]) -> pd.DataFrame:
    """Average `outcomes` by case. `error` is against the same sample with correct verdicts."""
    cases = pd.DataFrame(outcomes).groupby(["careless", "checked"])
    table = cases.mean().rename(columns={"error": "bias"})
    return table.assign(standard_error=cases.error.sem(), error_sd=cases.error.std())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repetitions", nargs="?", type=int, default=20)
    repetitions = parse_options(parser, repetitions=1).repetitions
    print(summarize_outcomes(simulate_surveys(repetitions)).round(3).to_string())
