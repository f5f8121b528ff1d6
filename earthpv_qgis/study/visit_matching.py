"""Decides to which of a study's visits each imported review belongs."""

from collections.abc import Sequence

from ..events.migrations import infer_visit_number
from ..survey.repository import Review
from ..survey.visits import (
    VisitKey,
    find_current_visit,
    get_open_visit,
    get_visit_key,
    group_visits,
    is_sample,
    read_survey_id,
    select_latest_visit,
)
from .import_sources import ImportSource
from .reviews import list_reviews
from .study import Study


class VisitMatcher:
    """The visits of the reviews in `source`, and of those that `study` had before the import."""

    def __init__(self, study: Study, source: ImportSource, same_visit: bool) -> None:
        """With `same_visit`, the last visit of each unrelated survey joins the current one."""
        self._source = source
        self._own_survey_id = study.survey_id
        self._own_reviews = list_reviews(study)
        visits = group_visits(self._own_reviews)
        self._groups = {key: visit.keys for visit in visits for key in visit.keys}
        current = find_current_visit(visits, self._own_survey_id)
        current_keys = current.keys if current else frozenset()
        self._current_key = max(current_keys, default=get_open_visit(study.folder))

        samples = list(filter(is_sample, source.reviews))
        related = {self._own_survey_id, *(key.survey_id for key in current_keys)}
        for visit in group_visits(samples):  # the source may record that its visit is one of ours
            if any(key.survey_id in related for key in visit.keys):
                related |= {key.survey_id for key in visit.keys}
        keys = sorted(map(self._get_key, samples))
        unrelated = {key.survey_id: key for key in keys if key.survey_id not in related}
        self._joining_keys = set(unrelated.values()) if same_visit else set()
        has_several = current is not None or len(unrelated) > 1
        self.has_other_visit = bool(unrelated) and has_several and not same_visit

    def get_survey_id(self, other: Review) -> str:
        """Return the survey of the imported review `other`; "" if it comes from no study.

        One that records no survey has that of its study, unless that study has a review in common
        with this one.
        """
        if other.settings.survey_id:
            return other.settings.survey_id
        directory = self._source.get_study_directory(other)
        neighbours = [
            review
            for review in self._source.reviews
            if self._source.get_study_directory(review) == directory
            and not review.settings.survey_id
        ]
        for review in (other, *(neighbours if directory else [])):
            for own in self._own_reviews:
                if _is_same_draw(own, review):
                    return own.settings.survey_id or self._own_survey_id
        return (directory and read_survey_id(directory)) or ""

    def get_new_link(self, other: Review) -> tuple[VisitKey, VisitKey] | None:
        """Return the two visits that the import of `other` declares to be the same, if any."""
        key = self._get_key(other)
        is_joining = is_sample(other) and key in self._joining_keys
        return (key, self._current_key) if is_joining and self._current_key else None

    def find_copies(self, other: Review, own_reviews: Sequence[Review]) -> list[Review]:
        """Return those of `own_reviews` that have the draw and the visit of `other`.

        Two studies of one area can draw the same roofs, and so have the same draw id.
        """
        same_draw = [own for own in own_reviews if own.settings.draw_id == other.settings.draw_id]
        if not all(map(is_sample, (other, *same_draw))):  # a work package records no survey
            if not (identical := [own for own in same_draw if _is_same_draw(own, other)]):
                return select_latest_visit(same_draw)
            if not is_sample(identical[0]):
                return same_draw
            key = self._get_own_key(identical[0])
        else:
            key = self._get_key(other)
        linked = {key, *(self.get_new_link(other) or ())}
        keys = linked.union(*(self._groups.get(each, ()) for each in linked))
        return [own for own in same_draw if self._get_own_key(own) in keys]

    def _get_key(self, other: Review) -> VisitKey:
        survey_id = self.get_survey_id(other) or self._own_survey_id
        related = [own for own in self._own_reviews if self._get_own_survey_id(own) == survey_id]
        directory = self._source.get_study_directory(other)
        related += [
            r for r in self._source.reviews if self._source.get_study_directory(r) == directory
        ]
        documents = [review.settings.document for review in related]
        return VisitKey(survey_id, infer_visit_number(other.settings.document, documents))

    def _get_own_survey_id(self, own: Review) -> str:
        return own.settings.survey_id or self._own_survey_id

    def _get_own_key(self, own: Review) -> VisitKey:
        number = get_visit_key(own, self._own_reviews).number
        return VisitKey(self._get_own_survey_id(own), number)


def _is_same_draw(first: Review, second: Review) -> bool:
    """Return whether both reviews are copies of one, not two draws of the same roofs."""
    first_draw, second_draw = ((r.settings.draw_id, r.settings.created) for r in (first, second))
    return first_draw == second_draw
