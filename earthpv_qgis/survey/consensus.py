"""Consensus of each unit's ratings, quality screening, and the selection of units to re-rate."""

from typing import TypedDict

import numpy as np
import pandas as pd
from scipy.special import bdtr, bdtrc

from ..core.arrays import Array, BoolArray, FloatArray, IndexArray, safe_divide
from ..core.enums import UnitType, Verdict
from ..events.model import normalize_person_name
from ..labels.roof_attribution import MIN_PV_FRACTION
from .area_estimates import get_estimate_errors
from .audit import add_audit
from .batch_allocation import ALTERNATE_BATCH_PREFIX
from .marks import AREA_TOLERANCE_M2, MEASUREMENT_ORDER
from .page_checks import find_failed_pages, is_own_view
from .rated_prefixes import RatedPrefixes
from .rating import AUDIT_INDEX, NONRESPONSE_VERDICTS, PANEL_LAYER, is_second_look
from .sampling_design import draw_permanent_random_numbers
from .schema import ConsensusSchema, ScreeningSchema, is_in
from .unit_dates import DAYS_PER_YEAR, reconcile_dates, to_day_numbers
from .verdict_errors import add_pv_probabilities, find_influential_units

SUBSAMPLING_INTERVAL = 4
"""One in this many negatives is re-rated. Re-rating only positives would bias the total low."""
MAX_RATINGS = 4
_TAKE_ALL_SIZE_RATIO = 4
"""Certainty units above this multiple of the median measure of size are always re-rated."""
TRACE_TOLERANCE = 2.0, 20.0
"""Two traces disagree if one exceeds the other by this factor and by this many m²."""
_ROOF_RATE_LIMITS = 0.3, 0.6, 0.85
"""Limits on a batch's positive rate: the minimum, the value without scores, and the maximum."""
_BLOCK_RATE_LIMITS = 0.3, 1.0, 1.0
"""In a town every block may have PV, so only earlier batches make a rate implausible."""
_PLAUSIBLE_ODDS_RATIO = 4
"""Relative to the rate expected from scores or previous batches. Real areas differ by up to 3.7."""
_MAX_ANNUAL_GROWTH_FACTOR = 2.0
"""The factor by which each year between the imagery of two batches may part their rates."""
_BATCH_SIGNIFICANCE = 1e-4
_TOLERATED_ERROR_RATE = 0.2
_REVIEWER_SIGNIFICANCE = 0.01
"""A quadrat's labels and the reviewer's imagery can differ in date, so some errors are normal."""
_SUBSAMPLE_SEED = 2**31


class ReviewerCheck(TypedDict):
    reviewer: str
    known_roofs: int
    wrong: int
    failed: bool


def add_responses(ratings: pd.DataFrame) -> pd.DataFrame:
    """Return `ratings` with `verdict` reduced to yes, no or unclear, and with further columns.

    `response` is 1 for a yes, 0 for a no and NaN for nonresponse; `person` is the normalized name;
    `is_bright` marks the verdict bright_roof. Only a yes without `markers` keeps its `pv_m2`. The
    columns of `reconcile_dates` are added too, and a rating that shows growth counts as unclear.
    So does one with `is_void`; that column and `is_on_failed_page` are from `find_failed_pages`.
    """
    verdict = ratings.verdict.to_numpy(object)
    pv_m2 = ratings.pv_m2.to_numpy(float)
    is_yes = verdict == Verdict.YES.value
    if (is_misplaced := verdict == Verdict.WRONG_FOOTPRINT.value).any():
        has_panels = is_misplaced & (pv_m2 > 0)
        # A re-rating traces nothing, so its wrong_footprint repeats an earlier one that has panels.
        is_repeat = ratings.building_id.isin(ratings.building_id[has_panels])
        is_repeat &= ratings.look.map(is_second_look)
        is_yes |= has_panels | (is_misplaced & is_repeat.to_numpy())
    is_unclear = np.isin(verdict, [each.value for each in NONRESPONSE_VERDICTS])
    codes, names = pd.factorize(ratings.reviewer)
    ratings = ratings.assign(
        verdict=np.select([is_yes, is_unclear], ["yes", "unclear"], "no").astype(object),
        response=np.where(is_unclear, np.nan, is_yes),
        pv_m2=np.where(is_yes & (ratings.get("markers", "") == ""), pv_m2, np.nan),
        person=np.array([normalize_person_name(name) for name in names], object)[codes],
        is_bright=verdict == Verdict.BRIGHT_ROOF.value,
    )
    dated = reconcile_dates(ratings)
    is_on_failed_page, is_void = find_failed_pages(dated)
    if is_void.any():
        dated = reconcile_dates(ratings.assign(verdict=ratings.verdict.mask(is_void, "unclear")))
    ratings = dated.assign(
        verdict=dated.verdict.mask(dated.is_growth, "unclear"),
        response=dated.response.mask(dated.is_growth | is_void),
        pv_m2=dated.pv_m2.mask(dated.is_growth),
        is_on_failed_page=is_on_failed_page,
        is_void=is_void,
    )
    return _apply_map_corrections(ratings)


def _apply_map_corrections(ratings: pd.DataFrame) -> pd.DataFrame:
    """Give each unit's mapped `ratings`, audits excepted, the `pv_m2` of the latest of them.

    Its reviewer saw the earlier outlines and corrected them, so these are no independent traces.
    A rating that corrects an audit's map replaces that audit's result too. One that leaves the
    audit's map unchanged corrects nothing, or the audit's finding would not enter its factor.
    """
    map_m2 = ratings.pv_m2.mask(ratings.response == 0, 0)
    is_mapped = (ratings.get("measured_from", "") == PANEL_LAYER) & map_m2.notna()
    if not is_mapped.any():
        return ratings
    mapped = ratings.assign(map_m2=map_m2)[is_mapped].sort_values([*MEASUREMENT_ORDER])
    later = _select_ratings_after_audit(mapped)
    last = later.drop_duplicates("building_id", keep="last").set_index("building_id")
    is_correction = (last.map_m2 - last.map_m2_audit).abs() > AREA_TOLERANCE_M2
    is_confirmation = later.building_id.isin(last.index[~is_correction]) & (later.measured_at != "")
    traces = mapped[mapped.look != AUDIT_INDEX].drop(later.index[is_confirmation])
    latest_m2 = ratings.building_id.map(traces.groupby("building_id").pv_m2.last())
    is_audit = ratings.look == AUDIT_INDEX
    is_trace = is_mapped & ~is_audit & ratings.pv_m2.notna() & latest_m2.notna()
    ratings = ratings.assign(pv_m2=np.where(is_trace, latest_m2, ratings.pv_m2))
    is_replaced = is_mapped & is_audit & ratings.building_id.isin(last.index[is_correction])
    for name in ("verdict", "response", "pv_m2"):
        ratings[name] = ratings[name].mask(is_replaced, ratings.building_id.map(last[name]))
    return ratings


def _select_ratings_after_audit(mapped: pd.DataFrame) -> pd.DataFrame:
    """Return the sorted `mapped` re-ratings that follow their unit's audit, with `map_m2_audit`.

    A rating from a panel layer has only the time of its import, so one file's are simultaneous.
    """
    is_pulled = mapped.measured_at != ""
    mapped = mapped.assign(
        time=(mapped.measured_at + mapped.marked_at).where(is_pulled, mapped["at"])
    )
    audits = mapped[mapped.look == AUDIT_INDEX].drop_duplicates("building_id", keep="last")
    audits = audits.set_index("building_id")[["time", "source", "map_m2"]]
    pairs = mapped[mapped.building_id.isin(audits.index) & mapped.look.between(2, AUDIT_INDEX - 1)]
    pairs = pairs.join(audits, on="building_id", rsuffix="_audit")
    is_simultaneous = (pairs.measured_at == "") & (pairs.source == pairs.source_audit)
    return pairs[(pairs.time > pairs.time_audit) & ~is_simultaneous]


def normalize_ratings(ratings: pd.DataFrame) -> pd.DataFrame:
    """Return the `ratings` that are not audits, with the columns of `add_responses`."""
    return add_responses(ratings[ratings.look != AUDIT_INDEX])


def add_consensus(units: pd.DataFrame, ratings: pd.DataFrame) -> pd.DataFrame:
    """Add the `ConsensusSchema` columns to `units`, from `ratings` sorted by rating index."""
    return _add_majority(units, add_responses(ratings))


def add_screened_consensus(units: pd.DataFrame, ratings: pd.DataFrame) -> pd.DataFrame:
    """Add the columns up to `AuditSchema` to the roofs and blocks of a probability sample."""
    responses = add_responses(ratings)
    hashes = np.array([int(name[1:], 16) for name in units.building_id.tolist()], np.uint64)
    failed = [check["reviewer"] for check in check_reviewers(units, ratings) if check["failed"]]
    units = _screen_units(_add_majority(units, responses), responses, failed, hashes)
    return add_audit(_request_deciding_votes(add_pv_probabilities(units)), responses, hashes)


def _request_deciding_votes(units: pd.DataFrame) -> pd.DataFrame:
    """Ask for one more rating of each very large unit whose verdict still widens the interval."""
    is_due = _is_take_all(units) & find_influential_units(units) & (units.clear_count > 1)
    is_due &= (units.rating_count < MAX_RATINGS) & ~(units.needs_rerating | units.has_growth)
    needs_no_trace = units.pv_m2.notna() | (units.yes_count == 0)
    return units.assign(
        needs_rerating=units.needs_rerating | is_due,
        needs_trace=units.needs_trace & ~is_due,
        is_verdict_only=units.is_verdict_only | (is_due & needs_no_trace),
    )


def _is_take_all(units: pd.DataFrame) -> pd.Series:
    """Return the certainty units that are so large that one wrong verdict would move the total."""
    median_size = units["size"].groupby(units.unit_type).transform("median")
    return (units.inclusion_probability >= 1) & (units["size"] > _TAKE_ALL_SIZE_RATIO * median_size)


def _add_majority(units: pd.DataFrame, responses: pd.DataFrame) -> pd.DataFrame:
    unit_codes, ids = pd.factorize(units.building_id)
    all_codes = ids.get_indexer(responses.building_id)
    rows = np.flatnonzero((all_codes >= 0) & (responses.look.to_numpy() != AUDIT_INDEX))
    codes = all_codes[rows]
    response = responses.response.to_numpy()[rows]
    pv_m2 = responses.pv_m2.to_numpy()[rows]
    sd_m2, judged_m2 = (errors[rows] for errors in get_estimate_errors(responses))
    # Traces are more precise than points and covers, so they replace them.
    pv_m2 = np.where(
        (sd_m2 > 0) & np.isin(codes, codes[(sd_m2 == 0) & ~np.isnan(pv_m2)]), np.nan, pv_m2
    )
    person = pd.factorize(responses.person)[0][rows]

    def count_by_unit(selection: BoolArray | IndexArray) -> IndexArray:
        return np.bincount(codes[selection], minlength=len(ids))[unit_codes]

    def average_by_unit(values: FloatArray) -> FloatArray:
        totals = np.bincount(codes, values * ~np.isnan(pv_m2), len(ids))[unit_codes]
        return safe_divide(totals, count_by_unit(~np.isnan(pv_m2)), 0)

    def align(name: str, selection: IndexArray, default: object = np.nan) -> Array:
        values = pd.Series(responses[name].to_numpy()[rows[selection]], codes[selection])
        return values.reindex(unit_codes, fill_value=default).to_numpy()

    clear = np.flatnonzero(~np.isnan(response))
    order = pd.Series(codes[clear]).groupby(codes[clear]).cumcount().to_numpy()
    first, second = clear[order == 0], clear[order == 1]
    votes = clear[~_find_repeated_votes(codes[clear], person[clear])]
    yes = count_by_unit(votes[response[votes] == 1])
    no = count_by_unit(votes) - yes
    is_void = responses.is_void.to_numpy()[rows]
    rating_count = count_by_unit(~is_void)
    is_rated = rating_count + count_by_unit(is_void) > 0
    is_repeated = is_rated & (rating_count == 0)
    is_repeated |= (rating_count == 1) & align("is_on_failed_page", first, False)
    # A reviewer's repeats of their own vote do not count toward MAX_RATINGS.
    is_open = rating_count - count_by_unit(clear) + yes + no < MAX_RATINGS
    verdict = pd.Series(np.select([yes > no, no > yes], ["yes", "no"], "unclear"), units.index)
    is_tied = (yes == no) & (yes > 0)
    traces = pd.Series(pv_m2).groupby(codes).agg(["median", "min", "max", "count"])
    median_m2, min_m2, max_m2, trace_count = traces.reindex(unit_codes).to_numpy(float).T
    factor, margin_m2 = TRACE_TOLERANCE
    traces_differ = (trace_count == 2) & (max_m2 > np.maximum(min_m2 * factor, min_m2 + margin_m2))
    last_index = np.zeros(len(ids), int)
    np.maximum.at(last_index, codes, responses.look.to_numpy(int)[rows])
    is_new_person = ~pd.Index(codes[clear] * len(responses) + person[clear]).duplicated()
    return ConsensusSchema.add_to(
        units,
        rating_count=rating_count,
        next_rating_index=np.maximum(last_index[unit_codes], rating_count) + 1,
        clear_count=yes + no,
        yes_count=yes,
        reviewer_count=count_by_unit(clear[is_new_person]),
        first_response=align("response", first),
        first_reviewer=align("reviewer", first),
        second_response=align("response", second),
        verdict=verdict.where(is_rated),
        pv_m2=median_m2,
        pv_sd_m2=np.sqrt(average_by_unit(sd_m2**2) / np.fmax(trace_count, 1)),
        judged_m2=average_by_unit(judged_m2),
        marker_fraction=0.0,
        imagery_date=align("unit_date", first, ""),
        has_growth=count_by_unit(responses.is_growth.to_numpy()[rows]) > 0,
        is_tied=is_tied,
        is_bright=count_by_unit(responses.is_bright.to_numpy()[rows]) > 0,
        needs_rerating=(is_tied | is_repeated | (traces_differ & (yes > no))) & is_open,
        is_verdict_only=is_tied & (trace_count > 0),
    )


def _find_repeated_votes(unit: IndexArray, person: IndexArray) -> BoolArray:
    """Mark all but the last of the votes that one `person` gave on a `unit` before a second did.

    Otherwise a reviewer who had confirmed their own verdict would outvote any independent check.
    """
    is_other = pd.Series(person).groupby(unit).transform("first") != person
    is_leading = is_other.astype(int).groupby(unit).cumsum().to_numpy() == 0
    is_repeated = is_leading & pd.Index(np.where(is_leading, unit, -1)).duplicated(keep="last")
    return np.asarray(is_repeated & np.isin(unit, unit[~is_leading]))


def _screen_units(
    units: pd.DataFrame, responses: pd.DataFrame, failed: list[str], hashes: IndexArray
) -> pd.DataFrame:
    """Add the `ScreeningSchema` columns to `units`, given the `failed` reviewers and id `hashes`.

    Re-rating is two-phase sampling: all positives, suspect ratings, take-all units and negatives of
    failed pages are re-rated, and a Bernoulli subsample of the other negatives.
    """
    first = responses.loc[responses.response.notna(), ["building_id", "is_on_failed_page"]]
    first = first.drop_duplicates("building_id")
    is_on_failed_page = is_in(units.building_id, first.building_id[first.is_on_failed_page])
    is_ahead = is_in(units.building_id, responses.building_id[is_own_view(responses)]).to_numpy()
    is_answered = units.first_response.notna()
    is_suspect = units.tile.isin(_find_suspect_batches(units)) | units.first_reviewer.isin(failed)
    is_after_gap = ~units.verdict.notna().groupby(units.tile).cummin()
    for allocation in _list_alternate_allocations(units):
        is_suspect |= is_after_gap & allocation.tile.isin(_find_suspect_batches(allocation))
    is_suspect &= is_answered
    is_single = units.clear_count == 1
    is_first_negative = units.first_response == 0

    verdict = units.verdict.mask(is_suspect & is_single & (units.rating_count > 1), "unclear")
    second = units.second_response.map({0: "no", 1: "yes"})
    verdict = verdict.mask(is_suspect & units.is_tied, second)

    random_numbers = draw_permanent_random_numbers(hashes, _SUBSAMPLE_SEED)
    is_subsampled = random_numbers < 1 / SUBSAMPLING_INTERVAL
    is_eligible = is_first_negative & ~(is_suspect | _is_take_all(units) | is_on_failed_page)
    # A subsampled negative represents the negatives of its batch that were not re-rated.
    is_rerated = units.rating_count > 1
    not_rerated = (~is_rerated).where(is_eligible & ~is_subsampled).astype(float)
    not_rerated_fraction = not_rerated.groupby(units.tile).transform("mean").fillna(0)
    subsample_weight = np.where(
        is_subsampled, 1 + (SUBSAMPLING_INTERVAL - 1) * not_rerated_fraction, is_rerated
    )
    is_selected = ~is_eligible | is_subsampled
    is_open = units.rating_count < MAX_RATINGS
    needs_confirmation = is_single & is_selected & is_open & ~units.has_growth
    needs_rerating = units.needs_rerating | needs_confirmation
    is_unconfirmed = (units.reviewer_count == 1) & (is_selected | (units.yes_count > 0))
    is_unconfirmed &= is_open | ~is_single
    # A yes after a trusted no only makes a tie, so the rating that breaks the tie traces.
    needs_no_trace = units.pv_m2.notna() | ((units.yes_count == 0) & ~is_suspect)
    is_checkable = is_unconfirmed & ~units.has_growth
    is_check = needs_confirmation | (is_checkable & ~needs_rerating)
    units = units.assign(verdict=verdict, is_quarantined=is_suspect & (units.rating_count == 1))
    return ScreeningSchema.add_to(
        units,
        is_suspect=is_suspect,
        is_quarantined=units.is_quarantined,
        is_unconfirmed=is_unconfirmed,
        is_checkable=is_checkable,
        **vars(RatedPrefixes.find(units, _list_alternate_allocations(units), is_ahead)),
        subsample_weight=np.where(is_eligible, subsample_weight, 1),
        needs_rerating=needs_rerating,
        needs_trace=(verdict == "yes") & units.pv_m2.isna() & ~needs_rerating,
        is_verdict_only=units.is_verdict_only | (is_check & needs_no_trace),
    )


def _list_alternate_allocations(units: pd.DataFrame) -> list[pd.DataFrame]:
    """Return a copy of `units` for each other batch allocation that reviewers may hold."""
    columns = [name for name in units.columns if name.startswith(ALTERNATE_BATCH_PREFIX)]
    return [units.assign(tile=units.wave.astype(str) + "/" + units[name]) for name in columns]


def _find_suspect_batches(units: pd.DataFrame) -> list[str]:
    """Return the batches whose first ratings fail a binomial test or a run test on positives."""
    is_before_gap = units.verdict.notna().groupby(units.tile).cummin()
    columns = ["unit_type", "wave", "tile", "inclusion_probability", "p_roofclf"]
    columns += ["first_response", "imagery_date", "first_phase_probability"]
    answered = units.reindex(columns=columns)[units.first_response.notna() & is_before_gap]
    suspects = []
    for (unit_type, _), wave in answered.groupby(["unit_type", "wave"]):
        is_roof = unit_type == UnitType.ROOF.value
        min_rate, unscored_rate, max_rate = _ROOF_RATE_LIMITS if is_roof else _BLOCK_RATE_LIMITS
        is_aerial = wave.first_phase_probability.notna().any()
        years = pd.Series(to_day_numbers(wave.imagery_date) / DAYS_PER_YEAR, wave.index)
        batch_years = years.groupby(wave.tile).mean()
        accepted, accepted_years = np.zeros(0), list[float]()
        batches, responses = wave.groupby("tile", sort=False), wave.first_response.to_numpy()
        for name, mean_score in batches.p_roofclf.mean().items():
            yes = responses[batches.indices[name]]
            expected = mean_score if is_roof else np.nan
            rate = unscored_rate if np.isnan(expected) else _inflate_odds(expected)
            rate = max_rate if is_aerial else rate
            if len(accepted) >= 100:
                growth = _get_growth_limit(batch_years[name] - np.mean(accepted_years))
                rate = _inflate_odds(min(float(accepted.mean() * growth), 1))
            rate = np.clip(rate, min_rate, max_rate)
            run_length = np.diff(np.flatnonzero(np.concatenate([[0], yes, [0]]) == 0)).max() - 1
            p_value = min(bdtrc(yes.sum() - 1, len(yes), rate), len(yes) * rate**run_length)
            if p_value < _BATCH_SIGNIFICANCE:
                suspects.append(str(name))
            else:
                accepted = np.append(accepted, yes)
                accepted_years.append(batch_years[name])
        # Batches are comparable, unless the first ones consist mostly of certainty units.
        # An aerial wave can exhaust the roofs on which its model sees panels, in any batch.
        is_exhausted = wave.inclusion_probability >= wave.first_phase_probability / 2
        similar = wave[~wave.tile.isin(suspects) & ~is_exhausted].groupby("tile")
        positives = similar.first_response.agg(["sum", "size", "mean"])
        is_comparable = (positives["size"] >= 50) & (similar.inclusion_probability.median() < 0.5)
        positives = positives[is_comparable]
        dates = batch_years[positives.index].to_numpy()
        rates = positives["mean"].to_numpy() / _get_growth_limit(dates - dates[:, None])
        p_values = bdtr(positives["sum"], positives["size"], rates.max(axis=1, initial=0) / 3)
        suspects += positives.index[p_values < _BATCH_SIGNIFICANCE].tolist()
    return suspects


def _get_growth_limit(years: FloatArray) -> FloatArray:
    """Return the largest plausible growth factor over `years`; 1 if negative or unknown."""
    return _MAX_ANNUAL_GROWTH_FACTOR ** np.nan_to_num(years).clip(0, 10)


def _inflate_odds(rate: float) -> float:
    return _PLAUSIBLE_ODDS_RATIO * rate / (_PLAUSIBLE_ODDS_RATIO * rate + 1 - rate)


def check_reviewers(roofs: pd.DataFrame, ratings: pd.DataFrame) -> list[ReviewerCheck]:
    """Test each reviewer's error rate on the control roofs: those in declared quadrats."""
    if roofs.known_pv_m2.isna().all():
        return []
    by_id = roofs.drop_duplicates("building_id").set_index("building_id")
    cover = by_id.known_pv_m2 / by_id.roof_area_m2
    # Roofs with only a sliver of a neighbour's array are ambiguous, and are left out.
    has_pv = (cover > 0)[(cover == 0) | (cover >= MIN_PV_FRACTION)]
    controls = normalize_ratings(ratings[ratings.building_id.isin(has_pv.index)])
    controls = controls[controls.response.notna()]
    is_wrong = (controls.verdict == "yes") != has_pv.reindex(controls.building_id).to_numpy(bool)
    checks = []
    for name, errors in is_wrong.groupby(controls.reviewer):
        count = len(errors)
        wrong = int(errors.sum())
        failed = bool(bdtrc(wrong - 1, count, _TOLERATED_ERROR_RATE) < _REVIEWER_SIGNIFICANCE)
        checks.append(ReviewerCheck(reviewer=name, known_roofs=count, wrong=wrong, failed=failed))
    return checks


def compute_same_reviewer_fraction(ratings: pd.DataFrame) -> float:
    """Return the fraction of re-rated units whose `ratings` all come from one reviewer."""
    counts = normalize_ratings(ratings).groupby("building_id").person.agg(["size", "nunique"])
    rerated = counts[counts["size"] > 1]
    return float(safe_divide((rerated["nunique"] == 1).sum(), len(rerated), 0))
