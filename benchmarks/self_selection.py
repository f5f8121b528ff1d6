"""The bias and coverage of the total when mappers choose or skip their tasks by their looks.

Run `python -m benchmarks.self_selection [repetitions]`. It works on arrays, and writes no file.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from benchmarks.command_line import parse_options
from earthpv_qgis.core.arrays import BoolArray, FloatArray
from earthpv_qgis.labels.roof_attribution import PvCover
from earthpv_qgis.survey.batch_allocation import name_batches
from earthpv_qgis.survey.frame_coverage import MIN_SAMPLE_SIZE
from earthpv_qgis.survey.greg_estimator import GregEstimate, impute_panel_areas
from earthpv_qgis.survey.rated_prefixes import RatedPrefixes
from earthpv_qgis.survey.sampling_design import add_inclusion_probabilities, compute_wave_weights

ROOF_COUNT, SAMPLE_SIZE = 20_000, 1500
BEHAVIOURS: dict[str, Callable[[FloatArray], FloatArray]] = {
    "pick roofs with panels": lambda pv_m2: np.where(pv_m2 > 0, 0.95, 0.5),
    "skip 30% of the yeses": lambda pv_m2: np.where(pv_m2 > 0, 0.7, 1),
    "skip 70% of arrays over 100 m²": lambda pv_m2: np.where(pv_m2 > 100, 0.3, 1),
}
"""The probability that a task is answered, by its panel area."""
FOLLOW_UPS = 0, 300, 750
"""The number of leading tasks whose gaps are then filled."""


@dataclass(frozen=True)
class Outcome:
    """The results of one survey, as ratios to the true total. NaN if there is no estimate."""

    behaviour: str
    follow_up: int
    naive: float
    """The ratio estimate from all answers."""
    estimate: float = np.nan
    low: float = np.nan
    high: float = np.nan


def estimate_total(wave: pd.DataFrame, is_rated: BoolArray, frame_m2: float) -> list[float]:
    """Return the estimate and its limits from the `is_rated` roofs; nothing if too few count."""
    verdict = pd.Series(np.where(wave.pv_m2 > 0, "yes", "no")).where(is_rated)
    wave = wave.assign(verdict=verdict)
    wave = wave.assign(**vars(RatedPrefixes.find(wave, [])))
    if wave.is_included.sum() < MIN_SAMPLE_SIZE:
        return []
    sample = wave.assign(weight=compute_wave_weights(wave))[wave.is_included]
    sample = impute_panel_areas(sample, PvCover((0.3,) * 5))
    total = GregEstimate.from_sample(sample, np.eye(15)[2] * frame_m2).unmapped_m2
    return [float(total.estimate), float(total.low), float(total.high)]


def simulate_surveys(
    repetition_count: int, follow_ups: tuple[int, ...] = FOLLOW_UPS
) -> Iterator[Outcome]:
    """Yield an outcome per repetition, behaviour and follow-up, for correct verdicts."""
    rng = np.random.default_rng(0)
    area_m2 = rng.lognormal(4.6, 0.7, ROOF_COUNT)
    pv_m2 = (rng.random(ROOF_COUNT) < 0.2) * area_m2 * rng.uniform(0.1, 0.6, ROOF_COUNT)
    roofs = pd.DataFrame(dict(size=area_m2, roof_area_m2=area_m2, predicted_m2=area_m2))
    roofs = roofs.assign(
        pv_m2=pv_m2, pv_probability=(pv_m2 > 0) * 1.0, probability_sd=0.0, p_roofclf=np.nan,
        unit_type="roof", wave=0, group=2, mapped_area_m2=0.0, is_mapped=False,
        subsample_weight=1, is_unconfirmed=False, is_quarantined=False,
    )  # fmt: skip
    for _ in range(repetition_count):
        ranked = roofs.assign(priority=rng.random(ROOF_COUNT) / area_m2)
        ranked = ranked.nsmallest(SAMPLE_SIZE + 1, "priority").reset_index(drop=True)
        wave = add_inclusion_probabilities(ranked, SAMPLE_SIZE)
        wave = wave.assign(tile=name_batches(SAMPLE_SIZE))
        for behaviour, get_probability in BEHAVIOURS.items():
            is_chosen = rng.random(SAMPLE_SIZE) < get_probability(wave.pv_m2.to_numpy())
            for follow_up in follow_ups:
                is_rated = is_chosen | (np.arange(SAMPLE_SIZE) < follow_up)
                weight = is_rated / wave.inclusion_probability
                naive_m2 = area_m2.sum() * (weight @ wave.pv_m2) / (weight @ wave.roof_area_m2)
                totals_m2 = naive_m2, *estimate_total(wave, is_rated, area_m2.sum())
                yield Outcome(behaviour, follow_up, *(np.array(totals_m2) / pv_m2.sum()))


def summarize_outcomes(outcomes: Iterator[Outcome]) -> pd.DataFrame:
    """Return, by behaviour and follow-up, how often there is an estimate, and how good it is."""
    table = pd.DataFrame(map(vars, outcomes))
    is_covered = ((table.low <= 1) & (table.high >= 1)).astype(float).where(table.estimate.notna())
    table = table.assign(error=table.estimate - 1, is_covered=is_covered)
    return table.groupby(["behaviour", "follow_up"], sort=False).agg(
        naive_bias=("naive", lambda ratios: ratios.mean() - 1),
        estimated=("error", lambda errors: errors.notna().mean()),
        bias=("error", "mean"),
        standard_error=("error", "sem"),
        coverage=("is_covered", "mean"),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repetitions", nargs="?", type=int, default=150)
    repetitions = parse_options(parser, repetitions=1).repetitions
    print(summarize_outcomes(simulate_surveys(repetitions)).round(3).to_string())
