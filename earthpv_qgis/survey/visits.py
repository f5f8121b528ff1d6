"""The visit (survey year) of each review, from recorded facts alone.

A survey is a study with all its copies and work packages. A review records the survey in which it
was drawn and the number of its visit. Only reviews of one visit are pooled. Capture dates and the
order of imports play no part.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple

from ..events.migrations import get_survey_id, infer_visit_number
from ..events.model import EventKind
from ..events.store import EventStore
from ..storage.documents import read_json
from .repository import STUDY_SETTINGS, Review, list_study_reviews


class VisitKey(NamedTuple):
    survey_id: str
    """Empty for a review that was drawn outside a study."""
    number: int


@dataclass(frozen=True)
class Visit:
    keys: frozenset[VisitKey]
    """More than one if visits of different surveys were declared to be the same."""
    reviews: list[Review]

    @property
    def sort_key(self) -> tuple[str, VisitKey]:
        """Orders visits by the time of their first draw."""
        return min(review.settings.created for review in self.reviews), max(self.keys)

    def has_survey(self, survey_id: str | None) -> bool:
        return any(key.survey_id == survey_id for key in self.keys)

    def count_visits_since(self, other: Visit) -> int:
        """Return by how many visits this one follows `other` in a common survey, or else 0."""
        pairs = product(self.keys - other.keys, other.keys)
        gaps = [own.number - key.number for own, key in pairs if own.survey_id == key.survey_id]
        return min((gap for gap in gaps if gap > 0), default=0)


def read_survey_id(study_directory: Path) -> str | None:
    """Return the survey id of the study in `study_directory`; None if it holds no study."""
    path = study_directory / STUDY_SETTINGS
    return get_survey_id(read_json(path, "Restore it from a backup.")) if path.is_file() else None


def get_visit_key(review: Review, related: Sequence[Review]) -> VisitKey:
    """Return the visit of `review`. One that records no survey belongs to the study around it."""
    survey_id = _find_survey_id(review)
    if not survey_id:
        replaced = [r for r in related if r.settings.draw_id in review.settings.replaced_draw_ids]
        survey_id = max(map(_find_survey_id, replaced), default="")
    documents = [
        other.settings.document for other in related if _find_survey_id(other) == survey_id
    ]
    return VisitKey(survey_id, infer_visit_number(review.settings.document, documents))


def _find_survey_id(review: Review) -> str:
    return review.settings.survey_id or read_survey_id(review.directory.resolve().parent) or ""


def group_visits(reviews: Sequence[Review]) -> list[Visit]:
    """Group the samples among `reviews` and their related reviews by visit, oldest first."""
    candidates = [*reviews, *(other for review in reviews for other in review.related_reviews)]
    distinct: dict[Path, Review] = {}
    for review in filter(is_sample, candidates):
        distinct.setdefault(review.directory.resolve(), review)
    samples = list(distinct.values())
    keys = [get_visit_key(review, samples) for review in samples]
    groups = {key: frozenset([key]) for key in keys}
    for review in samples:
        for link in review.read_current_values(EventKind.VISIT).values():
            linked = [VisitKey(*key) for key in link["visits"]]
            group = frozenset().union(*(groups.get(key, [key]) for key in linked))
            groups |= dict.fromkeys(group, group)
    visits = [
        Visit(group, [review for review, key in zip(samples, keys, strict=True) if key in group])
        for group in {groups[key] for key in keys}
    ]
    return sorted(visits, key=lambda visit: visit.sort_key)


def is_sample(review: Review) -> bool:
    """Return whether `review` gives a total."""
    return review.design.gives_total and not review.is_work_package


def link_visits(log: EventStore, first: VisitKey, second: VisitKey) -> None:
    """Record in the review's `log` that `first` and `second` are the same visit."""
    keys = sorted([first, second])
    subject = "=".join(f"{key.survey_id}/{key.number}" for key in keys)
    log.write_if_changed((EventKind.VISIT, subject), {"visits": [list(key) for key in keys]}, "")


def find_current_visit(visits: Sequence[Visit], survey_id: str | None) -> Visit | None:
    """Return the last of `visits` in the survey `survey_id`, or else the last one drawn."""
    latest = _drop_revisited(visits)
    return max(latest, key=lambda visit: visit.has_survey(survey_id), default=None)


def _drop_revisited(visits: Sequence[Visit]) -> list[Visit]:
    """Return the `visits` that no other one follows, newest first."""
    latest = [old for old in visits if not any(new.count_visits_since(old) for new in visits)]
    return (latest or list(visits))[::-1]


def select_latest_visit(reviews: Sequence[Review]) -> list[Review]:
    """Drop the samples of other visits from `reviews`, so that two years are never pooled.

    Reviews that the caller has collected from different directories count as one survey.
    """
    samples = list(filter(is_sample, reviews))
    if len(samples) < 2:
        return list(reviews)
    directories = {review.directory.resolve() for review in samples}
    visits = [visit for visit in group_visits(samples) if _get_directories(visit) & directories]
    parents = {directory.parent for directory in directories}
    survey_id = read_survey_id(parents.pop()) if len(parents) == 1 else None
    current = find_current_visit(visits, survey_id) if survey_id else None
    latest = [current] if current else _drop_revisited(visits)
    selected = set().union(*map(_get_directories, latest))
    return [r for r in reviews if not is_sample(r) or r.directory.resolve() in selected]


def list_previous_reviews(reviews: Sequence[Review]) -> list[Review]:
    """Return the reviews of the visit before the latest of `reviews`; [] if it is not at hand."""
    revisits = [review for review in reviews if review.settings.replaced_draw_ids]
    if not revisits:
        return []
    revisit = max(revisits, key=lambda review: review.visit)
    visits = group_visits(reviews)
    directory = revisit.directory.resolve()
    current = next(visit for visit in visits if directory in _get_directories(visit))
    replaced = {draw_id for review in revisits for draw_id in review.settings.replaced_draw_ids}
    for visit in visits:
        is_replaced = any(review.settings.draw_id in replaced for review in visit.reviews)
        if is_replaced and current.count_visits_since(visit) == 1:
            return sorted(visit.reviews, key=lambda review: review.settings.created)
    return []


def _get_directories(visit: Visit) -> set[Path]:
    return {review.directory.resolve() for review in visit.reviews}


def get_open_visit(study_directory: Path) -> VisitKey | None:
    """Return the visit that a new sample in `study_directory` joins; None outside a study."""
    if (survey_id := read_survey_id(study_directory)) is None:
        return None
    keys = [
        key for visit in group_visits(list_study_reviews(study_directory)) for key in visit.keys
    ]
    return max((key for key in keys if key.survey_id == survey_id), default=VisitKey(survey_id, 1))
