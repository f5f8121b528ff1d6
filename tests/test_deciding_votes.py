"""A very large roof is rated again while its votes alone widen the interval."""

import numpy as np
import pytest

from earthpv_qgis.survey.verdict_errors import compute_verdict_variance
from tests.test_second_looks_and_audit import make_ratings, make_units, rate_units

TOTAL_M2 = 60 * 30 / 0.5
"""60 yeses of 30 m², on roofs of 100 m² that are drawn with a probability of 0.5."""


def rate_with_large_roof(roof_m2, votes):
    """Rate a certainty roof with `votes`, and 300 houses whose second looks miss 6 of 60 yeses."""
    area_m2 = np.append(roof_m2, np.full(300, 100.0))
    probability = np.append(1, np.full(300, 0.5))
    units = make_units(301, roof_area_m2=area_m2, size=area_m2, inclusion_probability=probability)
    houses = "ynnnn" * 60, ("nnnnn" + "ynnnn" * 9) * 6, ("y    " + "     " * 9) * 6, ""
    ratings = [
        make_ratings(vote + letters, f"reviewer {look}", look)
        for look, (vote, letters) in enumerate(zip(votes.ljust(4), houses, strict=True), 1)
    ]
    ratings[0] = ratings[0].assign(pv_m2=np.where(ratings[0].verdict == "yes", 30, np.nan))
    return rate_units(units, *ratings)


def compute_large_roof_sd(units):
    roof = units[:1].assign(array_m2=0.3 * units.roof_area_m2[:1], probability_sd=0.0)
    return np.sqrt(compute_verdict_variance(roof)) / TOTAL_M2


def test_two_noes_on_a_huge_roof_get_a_third_look_which_removes_most_of_its_variance():
    twice, thrice = (rate_with_large_roof(5000, votes) for votes in ("nn", "nnn"))
    assert twice.needs_rerating[0] and twice.is_verdict_only[0]
    assert compute_large_roof_sd(twice) > 0.01 > compute_large_roof_sd(thrice)
    assert not thrice.needs_rerating.any()


@pytest.mark.parametrize(("roof_m2", "votes"), [(500, "nn"), (10**7, "nnnn")])
def test_no_further_look_if_little_is_at_stake_or_after_four_ratings(roof_m2, votes):
    assert not rate_with_large_roof(roof_m2, votes).needs_rerating.any()


def test_a_yes_against_two_noes_is_decided_by_a_look_that_traces():
    units = rate_with_large_roof(5000, "nny")
    assert units.needs_rerating[0] and not units.is_verdict_only[0]
