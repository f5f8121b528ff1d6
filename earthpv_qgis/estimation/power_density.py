"""Power density, the rated kWp per m² of panels: by mounting, as stated, or fitted to roofs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

import numpy as np
from scipy.special import stdtrit

from ..core.arrays import FloatArray
from ..core.enums import KWP_PER_M2, KWP_RANGE, Mounting
from ..core.errors import InputError
from ..core.intervals import Z90, Interval, Quantity

PLAUSIBLE_KWP_PER_M2 = 0.05, 0.5
DEFAULT_KWP_PER_M2 = Interval(*map(np.asarray, (KWP_PER_M2, *KWP_RANGE)))
MODULE_KWP_PER_M2 = np.array([0.18, 0.15, 0.21])
"""The median, low and high power per m² in the plane of the modules, from old stock to new."""
_MAX_ROOF_PITCH_DEGREES = 35
_AXIAL_TILT_DEGREES = 23.44
_MIN_SUN_ELEVATION_DEGREES = 15
"""At high latitudes, installers accept shade in midwinter rather than wider gaps."""
MIN_KNOWN_ROOFS = 10
OUTLIER_FACTOR = 2.0
"""No two kinds of module differ by this factor, so such a roof's kWp belongs to other panels."""
MAX_OUTLIER_FRACTION = 1 / 3
SELECTION_BIAS_SD = 0.03
"""Known roofs are seldom a random draw. This allows for that, and is a judgement."""
_PRIOR_SD = 0.15
_PRIOR_DEGREES = 3
"""The degrees of freedom of _PRIOR_SD, so that a few similar roofs cannot overstate precision."""


class PowerFitSummary(TypedDict):
    known: int
    """Rows of the layer or table that have a kWp."""
    roofs: int
    """Traced roofs that the fit rests on."""
    mismatched: int
    with_mismatched: float


class PowerSummary(Quantity):
    """The power density in kWp per m² of panels, with its 90% interval."""

    basis: Literal["default", "mounting", "set", "fitted"]
    mounting_shares: dict[str, float] | None
    """The fraction of the panel area in each `Mounting` and in "unknown", if that is the basis."""
    fit: PowerFitSummary | None
    not_fitted: str | None
    """Why known roofs were given and not used."""


def compute_area_ratio(mounting: Mounting, tilt_degrees: FloatArray, latitude: float) -> FloatArray:
    """Return the traced area per m² of modules that are tilted by `tilt_degrees`.

    Rows are spaced so that they do not shade one another at noon on the winter solstice.
    """
    tilt = np.radians(tilt_degrees)
    if mounting is not Mounting.ROWS_WITH_GAPS:
        return np.cos(tilt)
    elevation = max(90 - abs(latitude) - _AXIAL_TILT_DEGREES, _MIN_SUN_ELEVATION_DEGREES)
    return np.cos(tilt) + np.sin(tilt) / np.tan(np.radians(elevation))


def derive_power_density(mounting: Mounting | None, latitude: float) -> Interval:
    """Return kWp per traced m² of `mounting`, from the extremes of module power and of tilt."""
    if mounting is None:
        return DEFAULT_KWP_PER_M2
    tilt = np.clip(0.75 * abs(latitude), 10, 25)
    extremes = (0, _MAX_ROOF_PITCH_DEGREES) if mounting is Mounting.FLUSH else (5, tilt + 10)
    ratio = compute_area_ratio(mounting, np.array([tilt, *extremes]), latitude)
    return Interval(*MODULE_KWP_PER_M2 / np.array([ratio[0], ratio.max(), ratio.min()]))


def mix_power_densities(area_m2: Mapping[Mounting | None, float], latitude: float) -> Interval:
    """Average the densities of the classes by `area_m2`.

    The limits are averaged too, because all classes share the error in the power of modules.
    """
    densities = [derive_power_density(mounting, latitude) for mounting in area_m2]
    values = [(density.estimate, density.low, density.high) for density in densities]
    return Interval(*np.average(values, axis=0, weights=list(area_m2.values())))


def resolve_power_density(kwp_per_m2: float | None, kwp_range: Sequence[float] | None) -> Interval:
    """Return kWp per m². `kwp_range` is the 90% interval; its midpoint is the default `kwp_per_m2`.

    `kwp_per_m2` alone keeps the relative width of the default range.
    """
    minimum, maximum = PLAUSIBLE_KWP_PER_M2
    advice = f"Modules give about {KWP_PER_M2} kWp per m²: use {minimum} to {maximum}."
    if kwp_per_m2 is not None and not minimum <= kwp_per_m2 <= maximum:
        raise InputError(f"KWP_PER_M2 is {kwp_per_m2:g}. {advice}")
    if kwp_range is None:
        return DEFAULT_KWP_PER_M2.scale((kwp_per_m2 or KWP_PER_M2) / KWP_PER_M2)
    low, high = _parse_range(kwp_range)
    if not minimum <= low <= high <= maximum:
        raise InputError(f"KWP_RANGE is {low:g} to {high:g}. Give the lower end first. {advice}")
    value = kwp_per_m2 or (low + high) / 2
    if not low <= value <= high:
        raise InputError(
            f"KWP_PER_M2 is {value:g}, outside KWP_RANGE, {low:g} to {high:g}. Change one, or "
            "leave KWP_PER_M2 empty to take the middle of the range."
        )
    return Interval.from_margins(value, value - low, high - value)


def _parse_range(kwp_range: Sequence[float]) -> tuple[float, float]:
    try:
        low, high = np.asarray(kwp_range, float).reshape(2)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"KWP_RANGE is {kwp_range!r}. Give two numbers, such as 0.17 and 0.21."
        ) from error
    return low, high


class PowerFitError(InputError):
    """The known roofs are too few, or disagree too much."""


@dataclass(frozen=True)
class PowerFit:
    kwp_per_m2: Interval
    roof_count: int
    outlier_count: int
    mean_with_outliers: float

    @classmethod
    def from_roofs(cls, kwp: FloatArray, panels_m2: FloatArray, weight: FloatArray) -> PowerFit:
        """Fit the ratio estimator R = Σ `weight` · `kwp` / Σ `weight` · `panels_m2`.

        Its interval is that of the mean, not of single roofs: Student's t on the delete-one
        jackknife (Cochran, 1977, section 6.17), in logarithms, with Kish's effective sample size.
        """
        if len(kwp) < MIN_KNOWN_ROOFS:
            raise PowerFitError(_describe_shortage(len(kwp)))
        density = kwp / panels_m2
        median = float(np.median(density))
        minimum, maximum = PLAUSIBLE_KWP_PER_M2
        if not minimum <= median <= maximum:
            raise InputError(
                f"The known roofs give {median:.3g} kWp per m², and modules give about "
                f"{KWP_PER_M2}. Check that their power is in kWp."
            )
        is_inlier = np.abs(np.log(density / median)) <= np.log(OUTLIER_FACTOR)
        outlier_count = int((~is_inlier).sum())
        if outlier_count / len(kwp) > MAX_OUTLIER_FRACTION:
            raise PowerFitError(
                f"{outlier_count:,} of {len(kwp):,} known roofs differ from the typical one by "
                f"over a factor of {OUTLIER_FACTOR:g}. Check that each kWp is for one roof."
            )
        if is_inlier.sum() < MIN_KNOWN_ROOFS:
            raise PowerFitError(_describe_shortage(is_inlier.sum()))
        weighted_m2 = weight * panels_m2
        return cls(
            kwp_per_m2=_compute_jackknife_interval(density[is_inlier], weighted_m2[is_inlier]),
            roof_count=int(is_inlier.sum()),
            outlier_count=outlier_count,
            mean_with_outliers=float(np.average(density, weights=weighted_m2)),
        )


def _describe_shortage(count: int) -> str:
    return (
        f"It takes {MIN_KNOWN_ROOFS} roofs with both a known kWp and traced panels, and there "
        f"are {count}. Trace more of the known roofs, or add their panel area as pv_m2."
    )


def _compute_jackknife_interval(density: FloatArray, weights: FloatArray) -> Interval:
    weights = weights / weights.sum()
    mean = weights @ density
    replicates = np.log((mean - weights * density) / (1 - weights))
    jackknife = (len(density) - 1) * replicates.var()
    effective = 1 / (weights @ weights)
    degrees = effective - 1 + _PRIOR_DEGREES
    variance = ((effective - 1) * jackknife + _PRIOR_DEGREES * _PRIOR_SD**2 / effective) / degrees
    factor = np.exp(np.hypot(stdtrit(degrees, 0.95) * np.sqrt(variance), Z90 * SELECTION_BIAS_SD))
    return Interval(np.asarray(mean), mean / factor, mean * factor)
