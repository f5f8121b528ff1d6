"""How many of a review's roofs, blocks and audits are rated."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from .rating import AUDIT_INDEX, RatingKey
from .rating_queue import RatingQueue


class StageCount(NamedTuple):
    done: int
    total: int

    @property
    def remaining(self) -> int:
        return max(self.total - self.done, 0)


@dataclass(frozen=True)
class ReviewProgress:
    roof_ids: frozenset[str]
    block_ids: frozenset[str]
    audit_size: int
    rated_keys: frozenset[RatingKey]

    @classmethod
    def from_queue(cls, queue: RatingQueue) -> ReviewProgress:
        ratings, review = queue.ratings, queue.review
        return cls(
            frozenset(review.roofs.building_id),
            frozenset(review.blocks.building_id),
            ratings.building_id[ratings.look == AUDIT_INDEX].nunique() + queue.audit_count,
            frozenset(zip(ratings.building_id, ratings.look.tolist(), strict=True)),
        )

    @property
    def stages(self) -> tuple[StageCount, StageCount, StageCount]:
        return self.roofs, self.blocks, self.audit

    @property
    def roofs(self) -> StageCount:
        return self._count_rated(self.roof_ids)

    @property
    def blocks(self) -> StageCount:
        return self._count_rated(self.block_ids)

    @property
    def audit(self) -> StageCount:
        done = sum(index == AUDIT_INDEX for _, index in self.rated_keys)
        return StageCount(done, max(self.audit_size, done))

    def with_rating(self, key: RatingKey, is_stored: bool) -> ReviewProgress:
        keys = self.rated_keys | {key} if is_stored else self.rated_keys - {key}
        return replace(self, rated_keys=keys)

    def _count_rated(self, ids: frozenset[str]) -> StageCount:
        return StageCount(len(ids & {unit_id for unit_id, _ in self.rated_keys}), len(ids))
