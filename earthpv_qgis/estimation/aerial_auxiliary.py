"""The stored aerial predictions on the current footprints: for the total, and for the map."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ..core.arrays import BoolArray, FloatArray, safe_divide
from ..survey.aerial_regression import compute_mean_predictions
from .units import Aggregates, Units

_MIN_FACTOR = 0.1
"""A roof on which the model sees nothing keeps at least this fraction of its prediction."""


def split_aerial_links(aggregates: Aggregates, sample_size: int) -> Aggregates:
    """Move the links of the rows after the first `sample_size` to `aerial_units`."""
    links = aggregates.sample_units
    is_sampled = links.roof < sample_size
    if is_sampled.all():
        return aggregates
    aerial = links[~is_sampled].assign(roof=links.roof[~is_sampled] - sample_size)
    return replace(aggregates, sample_units=links[is_sampled], aerial_units=aerial)


def link_first_phases(
    aerial_roofs: pd.DataFrame,
    links: pd.DataFrame,
    roofs: pd.DataFrame,
    units: Units,
    coverage: BoolArray,
) -> pd.DataFrame:
    """Return those of `aerial_roofs` whose PV is estimated, with their links and `aerial_mean_m2`.

    `roofs` is the sample, and `coverage[wave, square]` says which waves are averaged where.
    """
    links = links[np.isin(links.unit, units.square_rows) & (links.predicted_m2 > 0)]
    table = aerial_roofs.join(links.set_index("roof"), how="inner")
    # A roof that two reviews share counts for the first.
    first_wave = roofs[roofs.is_included].groupby("building_id").wave.min()
    table = table[~(first_wave.reindex(table.building_id).to_numpy() < table.wave)]
    pattern = np.unique(coverage.T, axis=0, return_inverse=True)[1].ravel()
    classes = [table.wave, table.group, pattern[units.square_index[table.unit]]]
    return table.assign(aerial_mean_m2=compute_mean_predictions(table, classes))


@dataclass(frozen=True)
class AerialMap:
    """The factors by which the aerial model changes the predictions that distribute the total."""

    roofs: pd.DataFrame | None
    """The latest row of each roof in the first phases, with its `factor`; None if there is none."""

    @classmethod
    def from_first_phases(
        cls, first_phases: pd.DataFrame | None, slopes: FloatArray, aerial_slope: float
    ) -> AerialMap:
        """Apply the regression of the total, which has `slopes` by group and `aerial_slope`."""
        if first_phases is None:
            return cls(None)
        roofs = first_phases.drop_duplicates("footprint", keep="last")
        expected_m2 = slopes[roofs.group] * roofs.predicted_m2.to_numpy()
        deviation_m2 = aerial_slope * (roofs.aerial_m2 - roofs.aerial_mean_m2).to_numpy()
        factor = 1 + safe_divide(deviation_m2, expected_m2, 0)
        return cls(roofs.assign(factor=factor.clip(_MIN_FACTOR)))

    def apply_to_sample(self, sample: pd.DataFrame) -> pd.DataFrame:
        """Scale `predicted_m2` of `sample`, or area effects would repeat what the model saw."""
        if self.roofs is None:
            return sample
        factor = self.roofs.set_index("footprint").factor.reindex(sample.footprint, fill_value=1)
        return sample.assign(predicted_m2=sample.predicted_m2 * factor.to_numpy())

    def apply_to_units(
        self, units: Units, aggregates: Aggregates, observed: pd.Index
    ) -> tuple[Units, pd.Series | None]:
        """Return `units` with the scaled predictions, and each footprint's change of prediction.

        The sampled roofs with an index in `observed` have a measurement instead.
        """
        links, sampled = aggregates.aerial_units, aggregates.sample_units
        if self.roofs is None or links is None:
            return units, None
        roofs = self.roofs[
            ~self.roofs.footprint.isin(sampled.footprint[sampled.roof.isin(observed)])
        ]
        links = links[links.roof.isin(roofs.index)]
        excess = roofs.factor[links.roof].to_numpy() - 1
        predicted_m2, variance = units.predicted_m2.copy(), units.roof_variance.copy()
        np.add.at(predicted_m2, (links.unit, links.group), excess * links.current_predicted_m2)
        np.add.at(variance, (links.unit, links.group), excess * links.roof_variance)
        units = replace(units, predicted_m2=predicted_m2.clip(0), roof_variance=variance.clip(0))
        excess_m2 = (roofs.factor - 1) * roofs.current_predicted_m2
        return units, excess_m2.set_axis(roofs.footprint.to_numpy(np.uint64))
