"""Build the capacity summary: the total estimate, its components, and what it leaves out."""

import math
from pathlib import Path
from typing import cast

import numpy as np

from ..classifier.applicability import MAX_DISTANCE_KM
from ..core.enums import Dedup, Weighting
from ..core.intervals import Interval, Quantity
from ..core.size_bins import SIZE_BINS, SIZE_CLASSES, TYPICAL_ROOF_M2, get_size_step
from ..storage.documents import build_provenance, to_jsonable
from ..survey.results import summarize_sample
from ..survey.sampling_frame import SamplingFrame
from . import summary_schema as schema
from .capacity_estimates import CapacityModel
from .combined_estimator import CombinedEstimate
from .figure_dates import PROJECTED_COLUMNS
from .mapped_pv_issues import list_mapped_pv_issues
from .measured_units import find_dominant_unit
from .power_density import PowerSummary
from .quadrat_estimator import VARIANTS, QuadratEstimate
from .reports.credits import list_credits
from .results import CapacityResults
from .sample_summary import explain_missing_off_footprint, summarise_samples
from .small_area_tables import (
    DERIVED_INTERVAL_COLUMNS,
    INTERVAL_COLUMNS,
    OFF_FOOTPRINT_COLUMNS,
    count_roofs,
)
from .summary_schema import CapacitySummary, SizeBinSummary, Totals, VariantSummary

_COUNTS = "buildings", "priced", "no_imagery", "out_of_domain", "in_quadrats", "near_known_pv"


def build_summary(
    results: CapacityResults, power: PowerSummary, next_steps: schema.NextSteps, directory: Path
) -> CapacitySummary:
    """Return the content of `summary.json`, with the input paths relative to `directory`."""
    estimate, frame, options = results.estimate, results.frame, results.inputs.options
    training, sample = frame.training_result, estimate.combined_sample
    region_sets = [_summarise_regions(results, index) for index in range(len(results.regions))]
    summary: CapacitySummary = {
        **_extract_totals(results.total.to_dict("records")[0]),
        **_summarise_total(results),
        **_summarise_quadrats(results),
        **summarise_samples(estimate, _summarise_model(estimate.model), frame.quadrat_list),
        "regions": region_sets[0]["regions"] if region_sets else [],
        "region_sets": region_sets,
        "register": results.register,
        "mapped_pv_issues": list_mapped_pv_issues(frame),
        "area_given": frame.scores.has_explicit_area,
        "simulated": bool(training and training.summary["simulated"]),
    }
    total_m2 = float(estimate.model.total.total_pv_area_m2.estimate)
    if unit := find_dominant_unit(results.measured_units, total_m2):
        summary["dominant_unit"] = unit
    if results.energy:
        summary["energy"] = results.energy
    summary["effective_date"] = results.effective_date
    if "reviewed" in summary:
        summary["reviewed"]["effective_date"] = results.effective_date
    if results.projected:
        summary["projected"] = results.projected
    if results.growth:
        summary["growth"] = results.growth
    sources = dict(frame.scores.manifest["inputs"])
    if training:
        sources = {"scores": frame.scores.directory, "training": training.directory}
        summary["model_fingerprint"] = training.model.fingerprint
        summary["composite_dates"] = training.summary.get("imagery_dates")
        summary["imagery_helps"] = training.summary.get("imagery", {}).get("helps")
    if sample:
        for number, review in enumerate(sample.reviews, 1):
            sources["review" if number == 1 else f"review_{number}"] = review.directory
        summary["review"] = summarize_sample(sample)
        summary["simulated"] |= summary["review"]["simulated"]
    summary["place"] = " ".join(options.place.split())
    summary["author"] = " ".join(options.author.split())
    summary["credits"] = list_credits(frame, sample, summary["simulated"], options.credits)
    summary["power"] = power
    summary["next_steps"] = next_steps
    provenance = build_provenance(
        directory,
        sources | {name: source for name, source in results.inputs.sources.items() if source},
        weighting=Weighting(options.weighting),
        trust_gate=options.trust_gate,
        dedup=Dedup(options.dedup),
        label=frame.label,
        kwp_per_m2=power["estimate"],
        seed=options.seed,
    )
    return cast(CapacitySummary, to_jsonable({**summary, **provenance}))


def summarise_headline(estimate: CombinedEstimate, frame: SamplingFrame) -> CapacitySummary:
    """Return the keys of the summary that state a sample's total, its scope and its basis."""
    model = estimate.model
    totals = _summarise_model(model)
    return {
        **totals,
        **summarise_samples(estimate, totals, frame.quadrat_list),
        "ground_mwp": model.total.ground_mwp.to_dict(),
        "complete": model.is_complete,
        "covers_roofs": model.covers_roofs,
        "buildings": {"buildings": int(model.units.sum_total(model.units.buildings))},
    }


def _summarise_total(results: CapacityResults) -> CapacitySummary:
    """Summarise the total. An unmeasured component is named as such, and never given as 0."""
    estimate = results.estimate
    model = estimate.model
    missing = _list_unmeasured(results)
    totals = _summarise_model(model)
    parts = _split_components(estimate, missing)
    if "best_mwp" not in totals:
        missing["best_mwp"] = missing["modelled_below_400_mwp"]
        del parts["mapped_mwp"]
    if parks := results.frame.count_excluded_parks():
        missing["beyond_footprints_mwp"] = (
            f"{parks:,} large mapped installations lie just beyond the footprints; give an area "
            "that holds them"
        )
    summary: CapacitySummary = {
        **totals,
        "complete": model.is_complete,
        "covers_roofs": model.covers_roofs,
        "components": {name: mwp.to_dict() for name, mwp in parts.items() if name not in missing},
        "not_measured": {name: f"not measured: {reason}" for name, reason in missing.items()},
        "buildings": {name: int(results.total[name][0]) for name in _COUNTS},
        "size_bins": _summarise_size_bins(estimate, "modelled_from_400_mwp" not in missing),
    }
    quadrats = estimate.by_quadrats
    if quadrats and quadrats.floor_m2 and "sppi_floor_mwp" not in missing:
        summary["sppi_floor_mwp"] = (quadrats.floor_m2 * model.mw_per_m2).to_dict()
    return summary


def _split_components(estimate: CombinedEstimate, missing: dict[str, str]) -> dict[str, Interval]:
    """Return the components of `estimate`, which sum to the total."""
    total = estimate.model.total
    mw_per_m2 = estimate.model.mw_per_m2
    by_size_m2 = _estimate_by_size_class(estimate)
    small_m2 = by_size_m2[-1]
    components = {
        "mapped_mwp": total.mapped_mwp,
        "modelled_below_400_mwp": small_m2 * mw_per_m2,
        "modelled_from_400_mwp": by_size_m2[-2] * mw_per_m2,
        "candidates_mwp": total.candidates_mwp,
    }
    if estimate.model.off_footprint:
        components["unmapped_off_footprint_mwp"] = total.unmapped_off_footprint_m2 * mw_per_m2
    if estimate.by_quadrats and "floor_top_up_mwp" not in missing:
        top_up_m2 = estimate.by_quadrats.top_up_m2
        top_up_m2 = top_up_m2.recentre(np.minimum(top_up_m2.estimate, small_m2.estimate))
        remainder_m2 = small_m2.recentre(small_m2.estimate - top_up_m2.estimate)
        components["floor_top_up_mwp"] = top_up_m2 * mw_per_m2
        components["modelled_below_400_mwp"] = remainder_m2 * mw_per_m2
    return components


def _summarise_size_bins(estimate: CombinedEstimate, is_modelled: bool) -> list[SizeBinSummary]:
    sums = estimate.aggregates.size_sums
    mw_per_m2 = estimate.model.mw_per_m2
    modelled_mwp = _estimate_by_size_class(estimate) * mw_per_m2
    mapped_mwp = Interval.from_margins(sums.mapped_on_roofs_m2.sum(axis=0)) * mw_per_m2
    return [
        SizeBinSummary(
            roof_area_m2=name,
            priced_roofs=int(sums.modelled_count[:, index].sum()),
            expected_pv_roofs=float(sums.score_sum[:, index].sum()),
            mapped_mwp=mapped_mwp[index].to_dict(),
            modelled_mwp=modelled_mwp[index].to_dict() if is_modelled else None,
        )
        for index, name in enumerate(SIZE_BINS)
    ]


def _summarise_model(model: CapacityModel) -> Totals:
    total = model.total
    totals = Totals(measured_share=min(float(total.measured_fraction), 1))
    if total.measured_fraction or total.best_mwp.estimate > 1e-9:
        totals["best_mwp"] = total.best_mwp.to_dict()
        totals["pv_area_m2"] = total.pv_area_m2.to_dict()
        totals["total_pv_area_m2"] = total.total_pv_area_m2.to_dict()
    return totals


def _estimate_by_size_class(estimate: CombinedEstimate) -> Interval:
    model = estimate.model
    area_m2 = model.total.sum_unmapped_m2() @ SIZE_CLASSES
    if estimate.composite and estimate.composite.on_samples:  # blocks tell no roof sizes apart
        total_m2 = sum((domain.total_m2 for domain in model.domains), Interval.from_margins(0))
        return total_m2.recentre(area_m2)
    estimator = estimate.review or estimate.by_quadrats
    return estimator.by_size_m2.recentre(area_m2) if estimator else Interval.from_margins(area_m2)


def _list_unmeasured(results: CapacityResults) -> dict[str, str]:
    """Return the reason for each component that was not measured, by its key in the summary."""
    estimate = results.estimate
    quadrats, units = estimate.by_quadrats, estimate.model.units
    unreviewed = count_roofs(units, units.total_membership.toarray()[0] * ~estimate.is_sampled)
    is_sampled = estimate.is_sampled.any()
    missing = {}
    if not estimate.model.covers_land:
        missing["off_footprint_mwp"] = explain_missing_off_footprint(estimate)
    if results.inputs.candidates is None:
        missing["candidates_mwp"] = "no segmentation candidates were supplied"
    if results.inputs.pv is None:
        missing["mapped_outside_quadrats_mwp"] = "no layer of mapped PV was supplied"
    if not (is_sampled or unreviewed["priced"] or estimate.model.covers_roofs):
        for name in ("modelled_below_400_mwp", "modelled_from_400_mwp", "sppi_floor_mwp"):
            missing[name] = "no scored roof lies in the calibrated domain"
    elif quadrats and not quadrats.floor_m2:
        missing["sppi_floor_mwp"] = "SPPI never reaches a precision of 0.5 on flagged roofs"
    if "sppi_floor_mwp" in missing:
        missing["floor_top_up_mwp"] = missing["sppi_floor_mwp"]
    elif quadrats and is_sampled:
        missing["floor_top_up_mwp"] = "a reviewed total is not lifted to the SPPI floor"
    outside = unreviewed["out_of_domain"]
    no_imagery = unreviewed["no_imagery"]
    if is_sampled and outside + no_imagery:
        missing["outside_review_mwp"] = (
            f"{outside + no_imagery:,} roofs are on ground, or from footprints, that the review "
            "was not drawn from; add a wave to it"
        )
    else:
        if outside:
            missing["out_of_domain_mwp"] = f"{outside:,} roofs are outside the domain"
        if no_imagery:
            missing["without_imagery_mwp"] = f"{no_imagery:,} roofs have no imagery"
    return missing


def _summarise_quadrats(results: CapacityResults) -> CapacitySummary:
    """Summarise the estimate from the quadrats alone, and their calibration."""
    model, by_quadrats = results.estimate.fit_quadrats_only(), results.estimate.by_quadrats
    frame, training = results.frame, results.frame.training_result
    if not (model and by_quadrats and training and frame.domain):
        return {}
    calibration = by_quadrats.calibration
    steps = get_size_step(np.array(TYPICAL_ROOF_M2))
    basis = "calibrated on quadrats only"
    if calibration.sited_fraction > 0.5:
        basis += ", which were not drawn at random: an extrapolation, and no measurement"
    return {
        "basis": basis,
        "quadrats_only": _summarise_model(model),
        "variants": _summarise_variants(model, by_quadrats),
        "domain": {
            "low": frame.domain.low,
            "high": frame.domain.high,
            "cells": len(frame.scores.cells),
            "cells_in_domain": int(results.cells.table.in_domain.sum()),
            "quadrats": calibration.quadrat_count,
            "random_quadrats": int(training.folds.probability.notna().sum()),
            "siting_factor": calibration.siting_factor,
            "quadrat_densities": training.folds.density_per_km2.tolist(),
            "band_split": float(calibration.ratios.split_density[0]),
            "median_distance_km": _compute_median_distance_km(frame),
            "max_distance_km": MAX_DISTANCE_KM,
        },
        "calibration": {
            band: {
                "coverage": calibration.ratios.coverage[0, index, steps].tolist(),
                "recall": calibration.ratios.recall[0, index, steps].tolist(),
            }
            for index, band in enumerate(("sparse", "dense"))
        },
        "parcel_label_composition": training.summary["parcel_label_composition"],
        "best_pricing": training.summary["best_pricing"],
    }


def _summarise_variants(model: CapacityModel, total: QuadratEstimate) -> list[VariantSummary]:
    known_mwp = model.total.mapped_mwp.estimate + model.total.candidates_mwp.estimate
    variants: list[VariantSummary] = []
    for (weighting, gate), unmapped_m2 in zip(VARIANTS, total.variants_m2, strict=True):
        mwp = None
        if unmapped_m2 is not None and model.total.measured_fraction:
            mwp = float(known_mwp + unmapped_m2 * model.mw_per_m2.estimate)
        variants.append({"weighting": weighting.value, "trust_gate": gate, "best_mwp": mwp})
    return variants


def _compute_median_distance_km(frame: SamplingFrame) -> float:
    """Return the median distance from a building to the nearest quadrat."""
    distance_km = np.array([frame.compute_distance_km(key) for key in frame.scores.cells])
    buildings = np.array([record.buildings for record in frame.scores.cells.values()])
    order = np.argsort(distance_km)
    middle = np.searchsorted(buildings[order].cumsum(), buildings.sum() / 2)
    return float(distance_km[order[middle]])


def _extract_totals(row: dict[str, float]) -> Totals:
    """Read the estimates from one `row` of a small-area table."""
    names = INTERVAL_COLUMNS + OFF_FOOTPRINT_COLUMNS + DERIVED_INTERVAL_COLUMNS
    quantities = {name: value for name in names if (value := _extract_quantity(row, name))}
    return cast(Totals, {**quantities, "roof_area_m2": row["roof_area_m2"]})


def _extract_quantity(row: dict[str, float], name: str) -> Quantity | None:
    if math.isnan(row.get(name, math.nan)):
        return None
    return Quantity(estimate=row[name], low=row[f"{name}_low"], high=row[f"{name}_high"])


def _summarise_regions(results: CapacityResults, index: int) -> schema.RegionSetSummary:
    region_set, table = results.inputs.regions[index], results.regions[index].table
    columns = "name", "measured_share", "share_in_area", *_COUNTS
    regions = []
    for row in table.to_dict("records"):
        region = {**{name: row[name] for name in columns}, **_extract_totals(row)}
        if added := _extract_quantity(row, "added_mwp"):
            percent = _extract_quantity(row, "growth_percent")
            region["growth"] = {"added_mwp": added, "percent": percent}
        date = row["effective_date"]
        region["effective_date"] = date if isinstance(date, str) else None
        projected = {key: _extract_quantity(row, f"projected_{key}") for key in PROJECTED_COLUMNS}
        if all(projected.values()):
            region["projected"] = projected
        regions.append(cast(schema.RegionSummary, region))
    total_mwp = float(results.estimate.model.total.best_mwp.estimate)
    outside_mwp = results.outside_mwp[index]
    overlap_mwp = table.best_mwp.sum() + outside_mwp - total_mwp
    return {
        "title": region_set.title,
        "file": region_set.get_file_name("regions.gpkg"),
        "regions": regions,
        "outside_mwp": outside_mwp,
        "overlap_mwp": overlap_mwp if overlap_mwp > 1e-6 * total_mwp else 0,
    }
