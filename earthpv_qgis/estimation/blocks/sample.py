"""The samples of blocks as the estimators take them: measured, weighted and linked to units."""

from dataclasses import dataclass, field

import pandas as pd
from scipy import sparse

from ...core.arrays import BoolArray, FloatArray, IndexArray
from ...survey.audit import AuditFactor
from .estimator import BlockEstimator, BlockSource


@dataclass(frozen=True)
class BlockSample:
    """Arrays by square follow `Units.square_keys`, and matrices are units by respondents."""

    estimator: BlockEstimator
    is_covered: BoolArray
    """The mask of the squares that the sample estimates."""
    is_complete: bool
    """Whether its frame covers all of the area."""
    known_m2: FloatArray
    """The panel area known before the draw, on and off the footprints, by square."""
    square_index: IndexArray
    """The index of each respondent's square."""
    block_units: sparse.csr_array
    """1 in the units that hold the block's representative point."""
    unmapped_on: sparse.csr_array
    """The fraction of the block's panel area that is on footprints in the unit, and not mapped."""
    unmapped_off: sparse.csr_array
    observed_fraction: FloatArray
    """By square, the fraction of the predicted PV on roofs that lies in the respondents."""

    @property
    def source(self) -> BlockSource:
        return self.estimator.source

    @property
    def blocks(self) -> pd.DataFrame:
        """The respondents, with `predicted_m2` and `variance` of `BlockRoofs` and `is_typed`."""
        return self.estimator.respondents


@dataclass(frozen=True)
class BlockSamples:
    """All sources that give an estimate, and the land that they are spread over."""

    samples: list[BlockSample] = field(default_factory=list)
    pending: dict[BlockSource, str] = field(default_factory=dict)
    """See `BlockLayout.pending`."""
    audit: AuditFactor = field(default_factory=AuditFactor)
    """The factor on the areas that reviewers measured."""
    land: pd.DataFrame = field(default_factory=pd.DataFrame)
    """See `BlockLayout.land`."""
    land_units: sparse.csr_array = field(default_factory=lambda: sparse.csr_array((0, 0)))
    """Units by the points of `land`."""
