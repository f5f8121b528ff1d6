"""Disaggregation of the total estimate to single roofs.

kWp = (known m² × k + (predicted m² − replaced m²) × r + observed m²) × kWp per m²

The rate r is that of the roof's square and group, so roofs sum to their squares. The factor k is
near 1: it prorates PV that overhangs the footprints, and applies a review's map correction.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ..core.arrays import BoolArray, FloatArray, IndexArray, safe_divide
from ..geometry.footprints import hash_footprints
from ..geometry.km_grid import SQUARE_KEYS_PER_CELL
from .combined_estimator import CombinedEstimate
from .units import GROUP_COUNT

if TYPE_CHECKING:
    from ..classifier.score_store import CellRoofs
    from ..survey.sampling_frame import RoofStates
    from .prediction import RoofPredictions


@dataclass(frozen=True)
class RoofRates:
    squares: IndexArray
    """The keys of the squares, sorted."""
    rates: FloatArray
    """The factor on a roof's predicted panel area, by square and group."""
    is_reviewed: BoolArray
    """The mask of the squares that a probability sample estimates."""
    observed: pd.DataFrame
    """`unmapped_m2` and `replaced_m2` of `ObservedRoofSchema`, by the footprint's hash.

    A roof whose prediction the aerial model changes has only `replaced_m2`, of either sign.
    """
    known_factor: float
    map_factor: float
    kwp_per_m2: float
    audit_factor: float = 1

    @classmethod
    def from_estimate(cls, estimate: CombinedEstimate) -> RoofRates:
        units = estimate.model.units
        rates = np.zeros((len(units.square_rows), GROUP_COUNT))
        columns = ["unmapped_m2", "replaced_m2"]
        observed = pd.DataFrame(index=np.zeros(0, np.uint64), columns=columns, dtype=float)
        for domain in estimate.model.domains:
            rates += domain.compute_roof_rates(units)[units.square_rows]
            if (roofs := domain.observed_roofs) is not None:
                links = estimate.aggregates.sample_units.drop_duplicates("roof").set_index("roof")
                observed = roofs.groupby(links.footprint[roofs.index].to_numpy())[columns].sum()
                observed["unmapped_m2"] *= domain.scales[1]
            if (excess_m2 := domain.aerial_excess_m2) is not None:
                observed = observed.combine_first(-excess_m2.to_frame("replaced_m2"))[columns]
        with_roof_m2 = units.sum_total(units.known_on_footprints_m2)
        on_roofs_m2 = units.sum_total(units.known_on_roofs_m2)
        return cls(
            squares=units.square_keys,
            rates=rates,
            is_reviewed=estimate.is_sampled[units.square_rows],
            observed=observed,
            known_factor=float(safe_divide(with_roof_m2, on_roofs_m2, 1)),
            map_factor=estimate.map_factor,
            kwp_per_m2=1000 * float(estimate.model.mw_per_m2.estimate),
            audit_factor=estimate.audit.factor,
        )

    def disaggregate(
        self, roofs: CellRoofs, states: RoofStates, model: RoofPredictions, rows: IndexArray | slice
    ) -> pd.DataFrame:
        """Return `expected_kwp`, NaN where it is not measured, and `basis` for each of `rows`."""
        square_keys = roofs.record.key * SQUARE_KEYS_PER_CELL + states.square[rows]
        square = pd.Index(self.squares).get_indexer(square_keys)
        is_reviewed = self.is_reviewed[square]
        observed = self.observed.reindex(hash_footprints(roofs.bounds[rows], roofs.area_m2[rows]))
        is_observed = observed.unmapped_m2.notna().to_numpy()
        observed_m2, replaced_m2 = observed.fillna(0).to_numpy().T

        is_checked = is_reviewed & model.is_mapped[rows] & ~states.in_quadrat[rows]
        map_factor = np.where(is_checked, self.map_factor, 1)
        known_m2 = states.known_m2[rows] * self.known_factor * map_factor
        rate = self.rates[square, model.group[rows]]
        unobserved_m2 = (model.predicted_m2[rows] - replaced_m2).clip(0) * rate
        kwp = (known_m2 + unobserved_m2 + observed_m2) * self.kwp_per_m2

        is_mapped = model.is_mapped[rows] | states.in_quadrat[rows] | states.in_site[rows]
        is_estimated = is_reviewed | states.is_in_scope[rows]
        has_estimate = (square >= 0) & (is_mapped | is_estimated | (known_m2 > 0))
        conditions = [~has_estimate, is_observed, is_mapped | ~is_estimated]
        basis = np.select(conditions, ["not measured", "measured", "mapped"], "estimated")
        return pd.DataFrame({"expected_kwp": np.where(has_estimate, kwp, np.nan), "basis": basis})
