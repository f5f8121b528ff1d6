"""Solar features with their OpenStreetMap tags, and the diff between two downloads."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
import shapely

from ..core.arrays import GeometryArray
from ..geometry.hashing import hash_geometries
from ..storage.osm_data import OsmData, OsmSite
from .plant_context import ExcludedPlant, build_site_feature, list_plant_exclusions
from .tags import FeatureKind, classify_tags

PV_TAGS = {"power": "generator", "generator:source": "solar", "generator:method": "photovoltaic"}
MAX_LOSS_FRACTION = 0.2
"""Mappers rarely delete more of an area's panels than this; a failing server does."""


@dataclass(frozen=True)
class TaggedFeature:
    osm_id: str
    """The type and id, such as way/123; empty for a feature that is not in OpenStreetMap."""
    geometry: shapely.Geometry
    tags: Mapping[str, str]
    own: bool = field(default=False, compare=False)
    """Whether it was traced or loaded in a study: no pull changes it, and it is never uploaded."""
    uid: str = field(default="", compare=False)
    """The id of the feature's panel events in a study."""

    @cached_property
    def kind(self) -> FeatureKind:
        return _classify_cached(tuple(self.tags.items()))

    @property
    def export_tags(self) -> dict[str, str]:
        """Tags that any reader takes for PV, and with which JOSM's rules block an upload."""
        is_tagged = self.tags.keys() & {"generator:source", "plant:source"}
        marks = {"earthpv:upload": "never"} if self.own else {}
        return {**({} if is_tagged else PV_TAGS), **self.tags, **marks}


@lru_cache(4096)
def _classify_cached(tags: tuple[tuple[str, str], ...]) -> FeatureKind:
    """Classify `tags` with a cache, since most labels have the same tags."""
    return classify_tags(dict(tags))


def is_solar(tags: Mapping[str, str]) -> bool:
    """Return whether `tags` describe working PV."""
    return bool(tags) and (kind := _classify_cached(tuple(tags.items()))).is_tagged and kind.is_pv


def _is_excluded_plant(tags: Mapping[str, str]) -> bool:
    return bool(tags) and _classify_cached(tuple(tags.items())).is_excluded_plant


def is_solar_site(tags: Mapping[str, str]) -> bool:
    """Return whether a site relation with `tags` affects the PV among its members."""
    return is_solar(tags) or _is_excluded_plant(tags)


def build_site_features(sites: Iterable[OsmSite]) -> list[TaggedFeature]:
    return [TaggedFeature(*feature) for feature in map(build_site_feature, sites) if feature]


def list_solar_candidates(
    data: OsmData, source: object
) -> tuple[list[TaggedFeature], list[ExcludedPlant]]:
    """Return the features of `data` whose own tags say working PV, and the plants that do not."""
    working = data.iter_features(lambda _, tags: is_solar(tags), source)
    excluded = data.iter_features(
        lambda _, tags: _is_excluded_plant(tags), source, skip_partial=True
    )
    features = [TaggedFeature(*feature) for feature in (*working, *excluded)]
    features += build_site_features(data.iter_sites(is_solar_site))
    plants = [
        ExcludedPlant(f.geometry, f.kind.exclusion_reason) for f in features if not f.kind.is_pv
    ]
    return [feature for feature in features if feature.kind.is_pv], plants


def select_solar(data: OsmData, source: object) -> list[TaggedFeature]:
    """Return the working PV of `data`, by its tags and its plant. Errors name `source`."""
    features, plants = list_solar_candidates(data, source)
    reasons = list_plant_exclusions(get_geometries(features), [f.kind for f in features], plants)
    return [feature for feature, reason in zip(features, reasons, strict=True) if not reason]


def get_geometries(features: Sequence[TaggedFeature]) -> GeometryArray:
    return np.fromiter((feature.geometry for feature in features), object, len(features))


def select_intersecting(
    features: Sequence[TaggedFeature], area: shapely.Geometry
) -> list[TaggedFeature]:
    shapely.prepare(area := copy(area))  # another thread may hold the original
    mask = shapely.intersects(area, get_geometries(features))
    return [feature for feature, keep in zip(features, mask, strict=True) if keep]


def build_area_selector(
    features: Sequence[TaggedFeature],
) -> Callable[[shapely.Geometry], list[TaggedFeature]]:
    """Return `select_intersecting` on `features`, with a spatial index for many areas."""
    tree = shapely.STRtree(get_geometries(features))
    return lambda area: [features[index] for index in np.sort(tree.query(area, "intersects"))]


@dataclass(frozen=True)
class FeatureDiff:
    previous_count: int
    added: list[TaggedFeature]
    removed: list[TaggedFeature]
    changed: list[TaggedFeature]
    stated_removal_count: int = 0
    """How many of `removed` the source deletes explicitly, as an osmChange file does."""

    @classmethod
    def from_versions(
        cls, old: Sequence[TaggedFeature], new: Sequence[TaggedFeature]
    ) -> FeatureDiff:
        def build_index(features: Sequence[TaggedFeature]) -> dict[str, tuple[TaggedFeature, str]]:
            pairs = zip(features, hash_geometries(get_geometries(features)), strict=True)
            return {feature.osm_id or shape: (feature, shape) for feature, shape in pairs}

        before = build_index(old)
        after = build_index(new)
        changed = [
            feature
            for key, (feature, shape) in after.items()
            if key in before and (shape, feature.kind) != (before[key][1], before[key][0].kind)
        ]
        added = [after[key][0] for key in after if key not in before]
        removed = [before[key][0] for key in before if key not in after]
        return cls(len(before), added, removed, changed)

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.changed)

    def __str__(self) -> str:
        return f"{len(self.added)} added, {len(self.changed)} changed, {len(self.removed)} removed"

    @property
    def is_suspicious(self) -> bool:
        """Whether so many features are missing that the response is probably faulty."""
        lost = len(self.removed) - self.stated_removal_count - len(self.added)
        limit = max(MAX_LOSS_FRACTION * self.previous_count, 1)
        return lost > 0 and (lost == self.previous_count or lost > limit)
