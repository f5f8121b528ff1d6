import numpy as np
import pandas as pd
import pytest

from earthpv_qgis.classifier.calibration_ratios import (
    CountingRule,
    QuadratSums,
    compute_quadrat_weights,
)
from earthpv_qgis.core.enums import Weighting
from earthpv_qgis.core.errors import InputError
from earthpv_qgis.estimation.quadrat_estimator import subtract_known_pv

BY_SCORE, BY_FLAG = CountingRule(Weighting.SCORE, 0.3), CountingRule(Weighting.THRESHOLD, 0.3)


def make_roofs(*groups):
    """Make a table of roofs from `groups` of (quadrat, count, roof m², score, PV m²)."""
    rows = [(q, area, p, pv) for q, n, area, p, pv in groups for _ in range(n)]
    table = pd.DataFrame(rows, columns=["quadrat", "roof_area_m2", "p_roofclf", "pv_area_true_m2"])
    return table.assign(has_pv=table.pv_area_true_m2 > 0, sppi=table.p_roofclf)


WORKED = make_roofs(
    *[("rural", 20, 100, 0.5, 30), ("rural", 20, 100, 0.5, 0), ("rural", 10, 100, 0.1, 30)],
    *[("town", 30, 100, 0.8, 40), ("town", 100, 100, 0.1, 0)],
    *[("town", 30, 1000, 0.5, 500), ("town", 30, 1000, 0.5, 0)],
)
DENSITY = pd.Series({"rural": 100, "town": 2000})


def compute_rate(table, rule, area, density):
    return (
        QuadratSums.from_roofs(table, DENSITY, rule)
        .fit_ratios()
        .get_roof_rates(np.array([area]), density)[0]
    )


def test_worked_example():
    # Rural: Σw·T = 300 + 30, Σw·A = 2,000 + 100 and ΣT = 900.
    ratios = QuadratSums.from_roofs(WORKED, DENSITY, BY_SCORE).fit_ratios()
    assert ratios.split_density[0] == 1050
    assert compute_rate(WORKED, BY_SCORE, 100, 500) == pytest.approx((330 / 2100) / (330 / 900))
    # Town, small: 960 / 3,400 over 960 / 1,200. Large: 7,500 / 30,000 over 0.5.
    assert compute_rate(WORKED, BY_SCORE, 100, 1500) == pytest.approx(1200 / 3400)
    assert compute_rate(WORKED, BY_SCORE, 1000, 1500) == pytest.approx(0.5)
    # Flags in the rural band: 600 / 4,000 over 600 / 900.
    assert compute_rate(WORKED, BY_FLAG, 100, 500) == pytest.approx(0.225)


def test_the_floor_is_not_divided_by_recall_and_refuses_scores():
    assert compute_rate(
        WORKED, CountingRule(Weighting.THRESHOLD, 0.3, 0.4), 100, 500
    ) == pytest.approx(0.15)
    with pytest.raises(InputError, match="cannot be weighted by score"):
        CountingRule(Weighting.SCORE, 0.3, 0.4)


def test_thin_strata_are_collapsed_and_recall_has_a_floor():
    thin = make_roofs(
        ("rural", 5, 100, 0.5, 10), ("town", 30, 100, 0.5, 45), ("town", 5, 900, 0.5, 90)
    )
    overall, town = 1850 / 8000, 1800 / 7500
    assert compute_rate(thin, BY_FLAG, 100, 100) == pytest.approx(overall)
    assert compute_rate(thin, BY_FLAG, 900, 2000) == pytest.approx(town)
    missed = make_roofs(("town", 30, 100, 0.5, 10), ("town", 600, 100, 0.0, 10))
    assert compute_rate(missed, BY_FLAG, 100, 2000) == pytest.approx(0.1 / 0.10)


@pytest.mark.parametrize(
    "copies", [(1, 1, 1, 1, 1), (2, 0, 1, 0, 2), (3, 1, 0, 1, 1), (0, 1, 1, 3, 1)]
)
def test_a_replicate_equals_the_ratios_of_its_repeated_quadrats(copies):
    """Compare with the formulas on a table that repeats each quadrat `copies` times."""
    rng = np.random.default_rng(5)
    density = pd.Series([80, 300, 900, 1500, 4000], list("abcde"))
    table = pd.DataFrame({"quadrat": np.repeat(density.index, 400)})
    table["roof_area_m2"] = np.tile([100, 1000], 1000)
    table["p_roofclf"] = table["sppi"] = rng.random(2000)
    table["has_pv"] = rng.random(2000) < table.p_roofclf
    cover = np.repeat(rng.uniform(0.1, 0.6, 5), 400)
    table["pv_area_true_m2"] = np.where(table.has_pv, cover * table.roof_area_m2, 0)
    ratios = QuadratSums.from_roofs(table, density, BY_SCORE).fit_ratios(np.array([copies], float))

    names = np.repeat(density.index, copies)
    repeated = pd.concat([table[table.quadrat == name] for name in names])
    split = np.median(density[names])
    assert ratios.split_density[0] == split
    is_dense = repeated.quadrat.map(density) >= split
    strata = repeated.groupby([is_dense.to_numpy(), repeated.roof_area_m2.to_numpy()])
    assert len(strata) == 4
    for (dense, area), stratum in strata:
        weighted_pv_m2 = (stratum.p_roofclf * stratum.pv_area_true_m2).sum()
        coverage = weighted_pv_m2 / (stratum.p_roofclf * area).sum()
        recall = weighted_pv_m2 / stratum.pv_area_true_m2.sum()
        actual = ratios.get_roof_rates(np.array([area]), split if dense else split - 1)
        assert actual[0] == pytest.approx(coverage / recall)


def test_a_held_out_quadrat_is_predicted_from_the_others():
    predictions = QuadratSums.from_roofs(WORKED, DENSITY, BY_SCORE).predict_leave_one_out()
    # Without the rural quadrat its band is empty, and takes the town's pooled ratios.
    assert predictions[0] == pytest.approx(2100 * 16_200 / 33_400)


def test_random_quadrats_have_inverse_probability_weights():
    assert compute_quadrat_weights(np.array([0.1, 0.4])) == pytest.approx([1.6, 0.4])
    assert compute_quadrat_weights(np.array([0.1, 0.4, np.nan])) == pytest.approx([1.6, 0.4, 1])
    many = compute_quadrat_weights(np.array([0.02] * 10 + [np.nan]))
    assert many[0] / many[-1] == pytest.approx(50)
    assert compute_quadrat_weights(np.full(3, np.nan)).tolist() == [1, 1, 1]


def test_a_surplus_of_mapped_pv_in_one_cell_is_taken_off_the_others():
    assert subtract_known_pv(np.array([10.0, 30]), np.array([14.0, 10])).tolist() == [0, 16]
    assert subtract_known_pv(np.array([10.0, 30]), np.array([50.0, 10])).tolist() == [0, 0]
