"""The power density: stated as a range, or fitted to roofs whose kWp is known."""

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest

from earthpv_qgis.classifier.training_store import TrainingStore
from earthpv_qgis.core.enums import Mounting
from earthpv_qgis.core.errors import EarthPVError, InputError
from earthpv_qgis.core.progress import Progress
from earthpv_qgis.estimation.inputs.power_source import determine_power_density
from earthpv_qgis.estimation.power_density import (
    PowerFit,
    PowerFitError,
    compute_area_ratio,
    derive_power_density,
    resolve_power_density,
)
from earthpv_qgis.estimation.reports import plan_messages
from earthpv_qgis.survey.combined_sample import CombinedSample
from earthpv_qgis.workflows.capacity import capacity
from tests.helpers import UTM


def list_limits(interval):
    return [float(value) for value in (interval.low, interval.estimate, interval.high)]


def fit_power(kwp, panels_m2):
    return PowerFit.from_roofs(np.array(kwp, float), np.array(panels_m2, float), np.ones(len(kwp)))


def test_a_range_is_the_interval_and_a_value_alone_keeps_the_default_width():
    assert list_limits(resolve_power_density(None, (0.2, 0.22))) == pytest.approx([0.2, 0.21, 0.22])
    assert list_limits(resolve_power_density(0.205, ("0.2", "0.22"))) == pytest.approx(
        [0.2, 0.205, 0.22]
    )
    assert list_limits(resolve_power_density(None, (0.2, 0.2))) == pytest.approx([0.2] * 3)
    assert list_limits(resolve_power_density(0.2, None)) == pytest.approx(
        [0.1444, 0.2, 0.2889], abs=1e-4
    )


@pytest.mark.parametrize(
    ("mounting", "tilt_degrees", "expected"),
    [(Mounting.FLUSH, 35, 0.256), (Mounting.ROWS, 25, 0.232), (Mounting.ROWS_WITH_GAPS, 25, 0.134)],
)
def test_the_ranges_hold_the_geometry_of_modules_of_210_w_per_m2(mounting, tilt_degrees, expected):
    ratio = compute_area_ratio(mounting, tilt_degrees, latitude=34)
    assert 0.21 / ratio == pytest.approx(expected, abs=5e-4)
    for density in (derive_power_density(mounting, 34), resolve_power_density(None, None)):
        assert density.low <= expected <= density.high


def test_the_default_and_flush_ranges_hold_the_french_measurement():
    assert list_limits(resolve_power_density(None, None)) == pytest.approx([0.13, 0.18, 0.26])
    assert derive_power_density(Mounting.FLUSH, 46).low <= 0.150


@pytest.mark.parametrize("mounting", Mounting)
def test_a_class_has_a_plausible_range_at_every_latitude(mounting):
    limits = np.array([list_limits(derive_power_density(mounting, lat)) for lat in range(-90, 91)])
    assert (np.diff(limits) > 0).all() and limits.min() > 0.04 and limits.max() < 0.3
    assert limits == pytest.approx(limits[::-1])


def test_classes_are_mixed_by_area_unless_the_user_states_a_density():
    areas = dict(mounting_m2={Mounting.FLUSH: 300, None: 100}, latitude=47)
    power = determine_power_density(**areas)[1]
    flush = 0.15, 0.18 / np.cos(np.radians(25)), 0.21 / np.cos(np.radians(35))
    expected = 0.75 * np.array(flush) + 0.25 * np.array([0.13, 0.18, 0.26])
    assert [power["low"], power["estimate"], power["high"]] == pytest.approx(expected)
    assert "75% flush on a roof, 25% not recorded" in plan_messages.format_power_density(power)
    for stated in ((0.15, None), (None, (0.14, 0.16))):
        power = determine_power_density(*stated, **areas)[1]
        assert (power["estimate"], power["mounting_shares"]) == (pytest.approx(0.15), None)


@pytest.mark.parametrize(
    ("value", "kwp_range", "message"),
    [
        (0.18, (0.2, 0.22), "outside KWP_RANGE"),
        (None, (0.22, 0.2), "lower end first"),
        (None, (170, 210), "use 0.05 to 0.5"),
        (None, (0.2, float("nan")), "KWP_RANGE"),
        (None, (0.2,), "two numbers"),
        (None, "wide", "two numbers"),
        (0, None, "KWP_PER_M2"),
    ],
)
def test_an_implausible_power_density_is_refused(value, kwp_range, message):
    with pytest.raises(InputError, match=message):
        resolve_power_density(value, kwp_range)


def test_the_fit_weights_by_area_and_excludes_outliers():
    result = fit_power([2] * 10 + [15] * 10 + [2000], [10] * 10 + [100] * 10 + [10])
    assert result.kwp_per_m2.estimate == pytest.approx(170 / 1100)
    assert (result.roof_count, result.outlier_count) == (20, 1)
    assert result.mean_with_outliers == pytest.approx(2170 / 1110)


def test_a_few_identical_roofs_keep_the_prior_variance():
    # Of 12 degrees of freedom, 3 are the usual spread of 15%. Student's t is 1.782.
    sampling_margin = 1.782 * np.sqrt(3 / 12 * 0.15**2 / 10)
    factor = np.exp(np.hypot(sampling_margin, 1.645 * 0.03))
    assert list_limits(fit_power([4] * 10, [20] * 10).kwp_per_m2) == pytest.approx(
        [0.2 / factor, 0.2, 0.2 * factor], rel=1e-4
    )
    with pytest.raises(PowerFitError, match="there are 9"):
        fit_power([4] * 9, [20] * 9)
    with pytest.raises(PowerFitError, match="8 of 20"):
        fit_power([4] * 12 + [40] * 8, [20] * 20)
    with pytest.raises(InputError, match="in kWp"):
        fit_power([4000] * 10, [20] * 10)


@pytest.mark.parametrize("roofs", [12, 60])
def test_the_interval_covers_the_area_weighted_mean(roofs):
    """Large arrays are laid less densely, and one entry in twenty is ten times off."""
    rng = np.random.default_rng(roofs)
    area = rng.lognormal(3.3, 0.9, 50_000)
    kwp = area * 0.19 * (area / 30) ** -0.04 * rng.lognormal(0, 0.15, len(area))
    truth = kwp.sum() / area.sum()
    stated = kwp * rng.choice([1, 10], len(area), p=[0.95, 0.05])
    is_covered = []
    for _ in range(300):
        rows = rng.choice(len(area), roofs + 4)
        result = fit_power(stated[rows], area[rows]).kwp_per_m2
        is_covered.append(result.low <= truth <= result.high)
    assert 0.88 <= np.mean(is_covered) <= 0.99


def test_register_points_are_matched_to_the_quadrats_roofs(town):
    training_result = TrainingStore.open(town.training)
    roofs = training_result.read_roofs(["pv_area_true_m2"], geometry=True)
    roofs = gpd.GeoDataFrame(roofs, crs=4326).to_crs(UTM)
    hosts = roofs[roofs.pv_area_true_m2 > 0][:40]
    halves = gpd.GeoDataFrame(
        {"Power (kWp)": 0.105 * hosts.pv_area_true_m2}, geometry=hosts.representative_point()
    )
    bare = roofs[roofs.pv_area_true_m2 == 0][:5].assign(**{"Power (kWp)": 9})
    known = pd.concat([halves, halves, bare[halves.columns]])
    mw_per_m2, power = determine_power_density(known_kwp=known, training_result=training_result)
    assert mw_per_m2.estimate == pytest.approx(0.21e-3)
    assert power["fit"] == pytest.approx(
        {"known": 85, "roofs": 40, "mismatched": 0, "with_mismatched": 0.21}
    )
    assert "fitted from 40 roofs" in plan_messages.format_power_density(power)


@pytest.mark.parametrize("columns", [["building_id"], ["lon", "lat"], ["pv_m2"]])
def test_a_table_is_matched_to_the_reviews_traces(town, rated_review, tmp_path, columns):
    combined_sample = CombinedSample.open(rated_review)
    traced = combined_sample.roofs[combined_sample.roofs.pv_m2 > 0][:20]
    points = gpd.GeoSeries(traced.geometry).representative_point()
    table = traced.assign(kWp=0.2 * traced.pv_m2, lon=points.x, lat=points.y)[[*columns, "kWp"]]
    table.to_csv(tmp_path / "known.csv", sep=";", decimal=",", float_format="%.7f", index=False)
    power = determine_power_density(
        known_kwp=tmp_path / "known.csv", combined_sample=combined_sample
    )[1]
    assert (power["estimate"], power["fit"]["roofs"]) == (pytest.approx(0.2), 20)


def test_too_few_matches_keep_the_stated_range_with_a_warning(tmp_path):
    (tmp_path / "known.csv").write_text("kwp,pv_m2,building_id\n4,20,\n5,,unknown\n,30,\n")
    warnings = []
    progress = Progress(warn=warnings.append)
    power = determine_power_density(None, (0.2, 0.22), tmp_path / "known.csv", progress=progress)[1]
    assert (power["basis"], power["estimate"]) == ("set", pytest.approx(0.21))
    assert "there are 1" in warnings[0] and "not fitted" in plan_messages.format_power_density(
        power
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("watts,pv_m2\n4000,20", "a column kwp"),
        ("kwp,street\n4,High Street", "which roof"),
        ("kwp_2022,kwp_2025,pv_m2\n3,4,20", "kwp_2022 and kwp_2025"),
        ("kwp,pv_m2\n-4,20", "negative or infinite"),
        ("kwp,pv_m2\nfour,20", "not a number"),
    ],
)
def test_a_table_that_cannot_be_understood_is_refused(tmp_path, text, message):
    (tmp_path / "known.csv").write_text(text)
    with pytest.raises(EarthPVError, match=message):
        determine_power_density(known_kwp=tmp_path / "known.csv")


def test_a_capacity_takes_the_range(village, tmp_path):
    summary = capacity(village.scores, village.training, tmp_path / "usual")
    exact = capacity(village.scores, village.training, tmp_path / "exact", kwp_range=(0.2, 0.2))
    assert exact["best_mwp"]["estimate"] == pytest.approx(summary["best_mwp"]["estimate"] / 0.9)
    assert exact["next_steps"]["margin"] == pytest.approx(summary["next_steps"]["area_margin"])
    assert "power" not in [row["source"] for row in exact["next_steps"]["sources"]]
