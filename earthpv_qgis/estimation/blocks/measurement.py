"""Measurement of blocks against the known PV, and their links to the estimation units."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import sparse

from ...core.arrays import BoolArray, FloatArray, safe_divide
from ...geometry.geodesy import compute_area_m2
from ...survey.audit import AuditFactor
from ..auxiliary_variables import sum_cross_fitted_predictions
from ..units import Aggregates
from .estimator import BlockEstimator, BlockSchema, BlockSource
from .known_areas import KnownAreas
from .layout import BlockLayout, BlockRoofs, SourceLayout
from .sample import BlockSample, BlockSamples

if TYPE_CHECKING:
    from ...survey.sampling_frame import SamplingFrame

_LAND_FLOOR = 0.05
"""The fraction of the quadrats' auxiliary variable that follows their land, and not their roofs."""


def measure_blocks(
    layout: BlockLayout,
    aggregates: Aggregates,
    frame: SamplingFrame,
    audit: AuditFactor,
    site_cover: float,
) -> BlockSamples:
    """Measure each source of `layout`, whose points `aggregates` has linked to the units."""
    links = sparse.csc_array(aggregates.point_units)
    start = len(layout.land)
    samples = []
    for source in layout.sources:
        end = start + len(source.blocks) + len(source.arrays)
        measurer = _Measurer(source, aggregates, frame, site_cover)
        samples.append(measurer.build_sample(links[:, start:end], audit, layout.land))
        start = end
    land_units = sparse.csr_array(links[:, : len(layout.land)])
    return BlockSamples(samples, layout.pending, audit, layout.land, land_units)


@dataclass(frozen=True)
class _Measurer:
    layout: SourceLayout
    aggregates: Aggregates
    frame: SamplingFrame
    site_cover: float

    def build_sample(
        self, links: sparse.csc_array, audit: AuditFactor, land: pd.DataFrame
    ) -> BlockSample:
        layout, units = self.layout, self.aggregates.units
        shapes = layout.blocks.geometry.to_numpy()
        self_weight = (layout.blocks.self_weight * (layout.blocks.verdict != "unclear")).to_numpy()
        is_check = layout.source is BlockSource.CHECK
        roofs = BlockRoofs.read(shapes[:0] if is_check else shapes, self.frame, self_weight)
        current, at_draw = self._select_known()
        blocks = layout.blocks.assign(land_m2=compute_area_m2(shapes))
        if not is_check:
            blocks = blocks.assign(predicted_m2=roofs.predicted_m2, variance=roofs.variance)
        on: FloatArray = np.zeros(len(layout.arrays))
        off = on
        if layout.frame_sizes is None:
            blocks, frame_total = self._measure_quadrats(blocks, roofs, current, at_draw, land)
            audit = AuditFactor(variance=0)
        else:
            has_roofs = np.zeros(len(blocks), bool) if is_check else roofs.roof_m2 > 0
            blocks, on, off = self._measure_blocks(blocks, has_roofs, current, at_draw)
            frame_total = layout.frame_sizes.sum()
        estimator = BlockEstimator.from_blocks(layout.source, blocks, frame_total, audit)

        rows = estimator.respondents.index.to_numpy()
        positions = np.arange(len(layout.arrays)), layout.arrays.block.to_numpy()

        def locate(fraction: FloatArray) -> sparse.csr_array:
            fraction = fraction * self_weight[positions[1]]
            parts = sparse.csc_array((fraction, positions), (len(layout.arrays), len(blocks)))
            return sparse.csr_array(links[:, len(blocks) :] @ parts[:, rows])

        keys = units.square_keys
        is_covered = np.ones(len(keys), bool)
        if layout.frame_sizes is not None and not layout.is_complete:
            is_covered = np.isin(keys, layout.frame_sizes.index)
        return BlockSample(
            estimator=estimator,
            is_covered=is_covered,
            is_complete=layout.is_complete,
            known_m2=at_draw.sum_by_square(keys),
            square_index=np.searchsorted(keys, blocks.square.to_numpy()[rows]),
            block_units=sparse.csr_array(links[:, rows]),
            unmapped_on=locate(on),
            unmapped_off=locate(off),
            observed_fraction=roofs.observed_fraction.reindex(keys, fill_value=0).to_numpy(),
        )

    def _select_known(self) -> tuple[KnownAreas, KnownAreas]:
        """Return the current known PV, and the known PV that cannot depend on the blocks."""
        known = self.aggregates.known
        current = KnownAreas.select(known, self.site_cover, slice(None))
        if self.layout.source is BlockSource.QUADRATS:
            # The map from before a quadrat was drawn is not stored. Sites always come from the map.
            return current, KnownAreas.select(known, self.site_cover, known.site_m2 > 0)
        # The roof sample is independent of the blocks, so the arrays that it found may serve too.
        traced = KnownAreas.select(known, self.site_cover, known.is_traced)
        at_draw = KnownAreas.select(self.aggregates.known_at_draw, self.site_cover, slice(None))
        # They were deduplicated against the current map, which may lack PV of `at_draw`.
        new_fraction = (1 - at_draw.clip(traced.geometry)[2]).clip(0)
        return current, at_draw + replace(traced, off_m2=traced.off_m2 * new_fraction)

    def _measure_quadrats(
        self,
        quadrats: pd.DataFrame,
        roofs: BlockRoofs,
        current: KnownAreas,
        sites: KnownAreas,
        land: pd.DataFrame,
    ) -> tuple[pd.DataFrame, float]:
        """Return `quadrats` as `BlockSchema`, measured from the map, and their frame's total."""
        shapes = quadrats.geometry.to_numpy()
        on_m2, off_m2, _ = current.clip(shapes)
        pv_m2 = on_m2 + off_m2
        units = self.aggregates.units
        by_roofs, roof_total = roofs.roof_m2, units.sum_total(units.roof_m2)
        if self.frame.training_result:
            predict = partial(sum_cross_fitted_predictions, self.frame, shapes)
            by_roofs, roof_total = self.frame.scores.memo.get_value("cross fit", predict, shapes)
        land_m2 = land.land_m2.sum()
        land_rate = (_LAND_FLOOR * roof_total or 1) / land_m2
        auxiliary = by_roofs + land_rate * quadrats.land_m2
        frame_total = roof_total + land_rate * land_m2
        off_fraction = safe_divide(off_m2 - sites.clip(shapes)[1], pv_m2, 0).clip(0)
        blocks = BlockSchema.add_to(
            quadrats.assign(pv_m2=pv_m2, is_typed=False),
            weight=quadrats.weight,
            self_weight=quadrats.self_weight,
            auxiliary=auxiliary,
            land_m2=quadrats.land_m2,
            on_fraction=safe_divide(on_m2, pv_m2, 0),
            off_fraction=off_fraction,
            later_fraction=off_fraction,
            known_m2=0,
        )
        return blocks, frame_total

    def _measure_blocks(
        self, blocks: pd.DataFrame, has_roofs: BoolArray, current: KnownAreas, at_draw: KnownAreas
    ) -> tuple[pd.DataFrame, FloatArray, FloatArray]:
        """Return `blocks` as `BlockSchema`, and each array's unmapped fractions, on and off.

        A typed area is divided between the two like the traced areas.
        """
        arrays = self.layout.arrays
        block = arrays.block.to_numpy()
        is_traced = arrays.is_traced.to_numpy()
        shapes = arrays.geometry.to_numpy()
        pv_m2 = blocks.pv_m2.fillna(0).to_numpy()
        is_unmeasured = ((blocks.verdict == "yes") & blocks.pv_m2.isna()).to_numpy()[block]
        area_m2 = arrays.fraction.to_numpy() * pv_m2[block]
        weighted_m2 = area_m2 * blocks.weight.to_numpy()[block] * is_traced * has_roofs[block]
        typical_off = safe_divide(weighted_m2 @ arrays.is_off_footprint, weighted_m2.sum(), 0)
        off_part = np.where(
            is_traced, arrays.is_off_footprint, np.where(has_roofs[block], typical_off, 1)
        )

        def split_unknown(known: KnownAreas) -> tuple[FloatArray, FloatArray]:
            """Return the fractions on and off footprints, without the known off-footprint PV."""
            _, known_m2, covered = known.clip(shapes)
            is_exact = is_traced & ~arrays.is_rough.to_numpy()
            unknown = np.where(is_exact, covered <= 0.5, 1 - safe_divide(known_m2, area_m2, 0))
            fraction = arrays.fraction.to_numpy() * unknown.clip(0)
            is_explained = is_unmeasured & (known_m2 > 0)  # known PV accounts for such a yes
            return fraction * (1 - off_part), fraction * off_part * ~is_explained

        def sum_by_block(values: FloatArray) -> FloatArray:
            return np.bincount(block, values, len(blocks)).astype(float)

        on, off = split_unknown(at_draw)
        unmapped_off = split_unknown(current)[1]
        outlines = blocks.geometry.to_numpy()
        known_m2, mapped_m2 = (known.clip(outlines)[0] * has_roofs for known in (at_draw, current))
        unmapped = (1 - safe_divide(mapped_m2, sum_by_block(on) * pv_m2, 0)).clip(0)
        blocks = BlockSchema.add_to(
            blocks.assign(is_typed=sum_by_block(~is_traced * area_m2) > 0),
            weight=blocks.weight,
            self_weight=blocks.self_weight,
            auxiliary=blocks.auxiliary,
            land_m2=blocks.land_m2,
            on_fraction=sum_by_block(on),
            off_fraction=sum_by_block(off),
            later_fraction=sum_by_block((off - unmapped_off).clip(0)),
            known_m2=known_m2,
        )
        return blocks, on * unmapped[block], unmapped_off
