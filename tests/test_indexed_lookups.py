"""Indexes and caches give what a full scan gives."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest
import shapely

from earthpv_qgis.core.arrays import find_rows_by_box, intersects_box
from earthpv_qgis.events.model import EventKind
from earthpv_qgis.events.store import EventStore
from earthpv_qgis.osm.features import TaggedFeature, build_area_selector, select_intersecting


def draw_boxes(count, seed):
    """Return boxes on a lattice, so that many only touch."""
    rng = np.random.default_rng(seed)
    corners = rng.integers(0, 30, (count, 2))
    return np.hstack([corners, corners + rng.geometric(0.4, (count, 2))]).astype(float)


@pytest.mark.parametrize("count", [0, 1, 300])
def test_spatial_lookups_equal_scans(count):
    bounds, boxes = draw_boxes(count, 0), draw_boxes(50, 1)
    features = [TaggedFeature(str(row), shapely.box(*box), {}) for row, box in enumerate(bounds)]
    select = build_area_selector(features)
    for box, rows in zip(boxes, find_rows_by_box(bounds, boxes), strict=True):
        assert rows.tolist() == np.flatnonzero(intersects_box(bounds, box)).tolist()
        assert select(shapely.box(*box)) == select_intersecting(features, shapely.box(*box))


def test_cached_current_events_equal_those_of_a_new_store(study):
    rng = np.random.default_rng(0)
    with closing(sqlite3.connect(study.database.path)) as db:
        log = EventStore(db)
        for step in range(200):
            key = EventKind.NAME, str(rng.integers(8))
            if step % 20:
                log.write(key, {"name": str(step)} if rng.random() < 0.7 else None)
            else:
                log.rename_key(key, str(rng.integers(8)))
            stores = log, EventStore(db)
            actual, expected = (list(each.get_all_current(key[0]).items()) for each in stores)
            assert actual == expected
