"""The observed roofs, blocks and quadrats behind an estimate, each with its part of the total."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import shapely
from scipy import sparse

from ..geometry.footprints import get_representative_points
from ..survey.frame_coverage import get_square_keys
from ..survey.schema import Schema
from .blocks.estimator import BlockSource
from .blocks.known_areas import KnownAreas

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from ..labels.quadrats import Quadrat
    from .combined_estimator import CombinedEstimate

_Part = tuple[pd.DataFrame, sparse.csr_array]


class ContributionSchema(Schema):
    """A block has two rows: one on the footprints, and one off them."""

    building_id: str  # The key of the unit's ratings; empty for a quadrat.
    imagery_date: str  # The unit's capture date; empty if it is unknown.
    weight: float  # The number of units that it represents.
    pv_m2: float  # Its observed panel area, mapped or not, times its weight in the total.
    is_on_footprint: bool


@dataclass(frozen=True)
class Contributions:
    table: pd.DataFrame
    """A table of `ContributionSchema`."""
    units: sparse.csr_array
    """Estimation units by rows of `table`."""

    @classmethod
    def from_estimate(
        cls, estimate: CombinedEstimate, quadrats: Sequence[Quadrat]
    ) -> Contributions:
        """Collect the samples of `estimate`, and those of `quadrats` that count as they are."""
        parts = [*_list_roofs(estimate), *_list_blocks(estimate)]
        if BlockSource.QUADRATS not in estimate.by_blocks:
            parts += _list_quadrats(estimate, [q for q in quadrats if q.rule1_complete])
        if not parts:
            empty = _tabulate(pd.DataFrame(columns=["building_id", "imagery_date"]), 0, 0, True)
            return cls(empty, sparse.csr_array((len(estimate.model.units), 0)))
        tables, links = zip(*parts, strict=True)
        return cls(pd.concat(tables, ignore_index=True), sparse.csr_array(sparse.hstack(links)))


def _tabulate(units: pd.DataFrame, weight: object, pv_m2: object, is_on: bool) -> pd.DataFrame:
    return ContributionSchema.add_to(
        units[[]],
        building_id=units.building_id,
        imagery_date=units.imagery_date.fillna(""),
        weight=weight,
        pv_m2=pv_m2,
        is_on_footprint=is_on,
    )


def _list_roofs(estimate: CombinedEstimate) -> Iterator[_Part]:
    if not (estimate.weighted_sample and estimate.roof_fraction):
        return
    roofs = estimate.weighted_sample.sample
    roofs = roofs[roofs.verdict != "unclear"]
    pv_m2 = estimate.roof_fraction * roofs.weight * roofs.subsample_weight * roofs.observed_m2
    units = estimate.aggregates.link_sampled_roofs(roofs.index)
    yield _tabulate(roofs, roofs.weight, pv_m2, True), units


def _list_blocks(estimate: CombinedEstimate) -> Iterator[_Part]:
    if not (composite := estimate.composite):
        return
    for sample, on, off in zip(
        composite.samples, composite.on_fractions, composite.off_fractions, strict=True
    ):
        blocks, index = sample.blocks, sample.square_index
        pv_m2 = blocks.weight * blocks.subsample_weight * blocks.observed_m2
        on_m2 = pv_m2 * blocks.on_fraction * on[index]
        yield _tabulate(blocks, blocks.weight, on_m2, True), sample.block_units
        off_m2 = pv_m2 * blocks.off_fraction * off[index]
        yield _tabulate(blocks, blocks.weight, off_m2, False), sample.block_units


def _list_quadrats(estimate: CombinedEstimate, quadrats: list[Quadrat]) -> Iterator[_Part]:
    """Yield `quadrats`, each linked to the units of its square that have roofs in a quadrat."""
    combined = estimate.combined_sample
    if not quadrats or (combined and combined.visit > 1):
        return
    units = estimate.model.units
    shapes = np.array([quadrat.boundary for quadrat in quadrats])
    table = pd.DataFrame({"building_id": "", "imagery_date": [q.imagery_date for q in quadrats]})
    on_m2 = KnownAreas.select(estimate.aggregates.known, 0, slice(None)).clip(shapes)[0]
    square = get_square_keys(shapely.bounds(shapely.points(*get_representative_points(shapes))))
    candidates = pd.DataFrame({"unit": np.arange(len(units)), "square": units.square})
    pairs = candidates[units.in_quadrats > 0].merge(pd.Series(square, name="square").reset_index())
    links = np.ones(len(pairs)), (pairs.unit, pairs["index"])
    yield _tabulate(table, 1, on_m2, True), sparse.csr_array(links, (len(units), len(table)))
