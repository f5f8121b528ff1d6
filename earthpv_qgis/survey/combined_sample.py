"""The capacity and block samples of an area, combined into one multi-wave sample."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from ..core.arrays import BoolArray
from ..core.enums import Label, UnitType
from ..core.errors import InputError
from ..events.migrations import WaveFrame, get_wave_frame
from ..events.model import normalize_person_name
from .baseline_area import add_baseline_area, join_previous_visit, summarize_visit
from .block_design import add_block_weights
from .block_frame import BlockFrame
from .consensus import add_screened_consensus
from .repository import Review, join_units
from .schema import BaselineSchema, SampleSchema, assign_columns
from .visits import list_previous_reviews, select_latest_visit

ReviewPaths = Path | str | Sequence[Path | str]
_RATED_COLUMNS = BaselineSchema.list_columns()[len(SampleSchema.list_columns()) :]


@dataclass(frozen=True)
class CombinedSample:
    """An immutable snapshot of the reviews of the latest visit."""

    reviews: list[Review]
    roofs: pd.DataFrame
    """A table of `BaselineSchema`."""
    ratings: pd.DataFrame
    """A table of RATING_COLUMNS, by rating index."""
    sampling_frames: Sequence[WaveFrame]
    """The sampling frame of each wave. `events.migrations` converts them to tables."""
    roof_wave_follows: BoolArray
    """Element [a, b] is True if wave a was drawn from the roofs that wave b left."""
    blocks: pd.DataFrame
    """A table of `BlockWeightSchema`. Its waves are numbered apart from those of `roofs`."""
    block_frames: Sequence[BlockFrame]
    """The frame of each wave of `blocks`."""
    block_wave_follows: BoolArray
    """Element [a, b] is True if block wave a was drawn from the land that wave b left."""
    aerial_roofs: pd.DataFrame
    """The result of `Review.read_aerial_roofs`, with the waves numbered as in `roofs`."""
    previous: CombinedSample | None = None
    """The previous visit. Without it, a revisit has the baseline that was stored with it."""
    pending_mark_count: int = 0
    """The number of marks that await a pull, and so are not in `ratings`."""

    @classmethod
    def open(cls, directories: ReviewPaths) -> CombinedSample:
        paths = [directories] if isinstance(directories, Path | str) else directories
        return cls.from_reviews([Review.open(path) for path in paths])

    @classmethod
    def from_reviews(cls, reviews: list[Review]) -> CombinedSample:
        reviews = select_latest_visit(reviews)
        for review in reviews:
            _require_total(review)
        roof_waves, frames = _Waves(), list[WaveFrame]()
        block_waves, block_frames = _Waves(), []
        aerial_tables = []
        for index, review in enumerate(reviews):
            stored_frames = review.read_sampling_frames()
            wave_by_number = {}
            for number in roof_waves.add(review.roofs, review, index):
                wave_by_number[number] = len(frames)
                frames.append(get_wave_frame(stored_frames, number, review.settings.document))
            aerial = review.read_aerial_roofs()
            aerial = aerial[aerial.wave.isin(wave_by_number)]
            aerial_tables.append(
                aerial.assign(wave=aerial.wave.map(wave_by_number).astype("int64"))
            )
            stored_block_frames = review.read_block_frames()
            block_frames += [
                stored_block_frames[n] for n in block_waves.add(review.blocks, review, index)
            ]
        ratings = _combine_ratings(reviews)
        roofs = roof_waves.concatenate(reviews[0].roofs)
        blocks = block_waves.concatenate(reviews[0].blocks)
        aerial_roofs = pd.concat(aerial_tables, ignore_index=True)
        sample = cls(
            *(reviews, roofs, ratings, frames, roof_waves.follows),
            *(blocks, block_frames, block_waves.follows, aerial_roofs),
        )
        sample = replace(sample, pending_mark_count=sum(r.count_pending_marks() for r in reviews))
        if previous := list_previous_reviews(reviews):
            return sample.with_previous(cls.from_reviews(previous))
        return sample.with_ratings(ratings)

    def with_previous(self, previous: CombinedSample) -> CombinedSample:
        """Return this revisit with the current ratings of `previous` as its baseline."""
        baseline = previous.summarize_baseline()
        roofs, blocks = (join_previous_visit(t, baseline) for t in (self.roofs, self.blocks))
        sample = replace(self, roofs=roofs, blocks=blocks, previous=previous)
        return sample.with_ratings(self.ratings)

    def summarize_baseline(self) -> pd.DataFrame:
        """Return the `last_` columns of a revisit for the responding roofs and blocks, by id."""
        return summarize_visit(self.get_responding_units())

    def with_ratings(self, ratings: pd.DataFrame) -> CombinedSample:
        """Return this sample with the consensus, screening and block weights of `ratings`."""
        units = add_screened_consensus(join_units(self.roofs, self.blocks), ratings)
        added = add_baseline_area(units, ratings)[_RATED_COLUMNS]
        parts = added[: len(self.roofs)], added[len(self.roofs) :]
        roofs, blocks = (
            assign_columns(table, part.set_index(table.index))
            for table, part in zip((self.roofs, self.blocks), parts, strict=True)
        )
        blocks = add_block_weights(blocks, self.block_frames, self.block_wave_follows)
        return replace(self, roofs=roofs, blocks=blocks, ratings=ratings)

    def get_block_frame(self, unit_type: UnitType) -> BlockFrame | None:
        """Return the union of the frames of `unit_type` that have an included block, if any has."""
        waves = np.unique(self.blocks.wave[self.blocks.is_included])
        frames = [self.block_frames[wave] for wave in waves]
        frames = [frame for frame in frames if frame.unit_type is unit_type]
        return BlockFrame.merge(frames) if frames else None

    @property
    def drawn_area(self) -> shapely.Geometry | None:
        """The area that the blocks were drawn from; None if no draw of blocks was given one."""
        waves = [wave for review in self.reviews for wave in review.settings.block_waves]
        if not any(wave.get("area_given") for wave in waves):
            return None
        area = shapely.union_all([frame.area for frame in self.block_frames])
        shapely.prepare(area)
        return area

    @property
    def label(self) -> Label:
        return self.reviews[0].label

    @property
    def visit(self) -> int:
        return max(review.visit for review in self.reviews)

    def get_rated_roofs(self) -> pd.DataFrame:
        """Return the distinct roofs that have any verdict."""
        return self.roofs[self.roofs.verdict.notna()].drop_duplicates("building_id")

    def get_respondents(self) -> pd.DataFrame:
        """Return the distinct included roofs that have a clear verdict."""
        return _select_respondents(self.roofs)

    def get_responding_units(self) -> pd.DataFrame:
        """Return the result of `get_respondents`, followed by such blocks."""
        return _select_respondents(join_units(self.roofs, self.blocks))


def _select_respondents(units: pd.DataFrame) -> pd.DataFrame:
    is_respondent = units.is_included & units.verdict.isin(["yes", "no"])
    return units[is_respondent].drop_duplicates("building_id")


def _require_total(review: Review) -> None:
    if not review.design.gives_total:
        raise InputError(
            f"{review.directory} is not a capacity sample: its design, {review.design.value}, "
            "gives no total. Draw one with the capacity or the blocks design."
        )
    if review.is_work_package:
        raise InputError(
            f"{review.directory} is one person's share of a review, and gives no total. "
            "Send it back to the team's lead."
        )


@dataclass
class _Waves:
    """Collects the distinct waves of several reviews, and numbers them from 0."""

    tables: list[pd.DataFrame] = field(default_factory=list)
    index_by_ids: dict[tuple[str, ...], int] = field(default_factory=dict)
    predecessors: list[list[int]] = field(default_factory=list)

    def add(self, units: pd.DataFrame, review: Review, review_index: int) -> list[int]:
        """Add the waves of `units`, and return the numbers in `review` of those that are new.

        A copy of a review contributes its ratings, but its waves are not repeated.
        """
        prefix = f"{review.directory.name}#{review_index}/" if review_index else ""
        new_numbers, previous = [], list[int]()
        for number, wave in units.groupby("wave"):
            index = self.index_by_ids.setdefault(tuple(wave.building_id), len(self.tables))
            if index == len(self.tables):
                batch = prefix + wave.tile
                wave = wave.assign(
                    last_date=review.settings.previous_visit_date or "",
                    last_pv_sd_m2=0.0,
                    last_judged_m2=0.0,
                )
                self.tables.append(wave.assign(review_index=review_index, wave=index, tile=batch))
                self.predecessors.append(previous.copy())
                new_numbers.append(int(number))
            previous.append(index)
        return new_numbers

    @property
    def follows(self) -> BoolArray:
        matrix = np.zeros((len(self.tables),) * 2, bool)
        for index, previous in enumerate(self.predecessors):
            matrix[index, previous] = True
        return matrix

    def concatenate(self, template: pd.DataFrame) -> pd.DataFrame:
        """Return all waves in one table, which has the columns of `template` if there are none."""
        return pd.concat(self.tables or [template.assign(review_index=0)], ignore_index=True)


def _combine_ratings(reviews: list[Review]) -> pd.DataFrame:
    """Return the newest version of each rating, without reviewers excluded in any of `reviews`."""
    if len(reviews) == 1:
        return reviews[0].read_ratings()
    ratings = pd.concat([review.read_ratings() for review in reviews], ignore_index=True)
    excluded = [key for review in reviews for key in review.read_excluded()]
    keys = ratings.assign(person=ratings.reviewer.map(normalize_person_name))
    keys = keys[~keys.person.isin(excluded)].sort_values("at", kind="stable")
    newest = keys.drop_duplicates(["building_id", "look", "person"], keep="last")
    return ratings.loc[newest.index.sort_values()].sort_values("look", kind="stable")
