"""Whether the quadrats of a study can give a total without Sentinel-2 and without a review."""

from contextlib import suppress
from functools import lru_cache

import shapely

from ..core.errors import InputError
from ..core.progress import SILENT
from ..geometry.footprints import get_representative_points, repair_polygons
from ..labels.declarations import QuadratState
from ..labels.quadrats import CENSUS_COVERAGE, MIN_RANDOM_QUADRATS, covers_area
from ..storage.footprint_reader import iter_building_batches
from ..storage.vector_layers import as_layer, concat_features, read_area
from .snapshot import StudySnapshot


def can_measure_by_quadrats(snapshot: StudySnapshot) -> bool:
    """Return whether the declared quadrats of `snapshot` are a random sample, or a census."""
    declared = [each for each in snapshot.quadrats if each.state is QuadratState.DECLARED]
    if sum(quadrat.probability is not None for quadrat in declared) >= MIN_RANDOM_QUADRATS:
        return True
    role = "area" if snapshot.file_hashes["area"] else "buildings"
    if not (declared and (source := snapshot.settings.get_input(role))):
        return False
    extent = shapely.union_all([quadrat.boundary for quadrat in declared])
    with suppress(InputError):  # a run reports an input that cannot be read
        return _covers_input(extent, role, source, snapshot.file_hashes[role])
    return False


@lru_cache(4)
def _covers_input(extent: shapely.Geometry, role: str, source: str, _hash: str | None) -> bool:
    """Return whether `extent` covers the area, or the first batch of footprints, at `source`."""
    if role == "area":
        return covers_area(extent, read_area(source))
    layer = as_layer(source)
    for batch in iter_building_batches(layer, None, SILENT):
        outlines = repair_polygons(concat_features([batch], layer.source)[0])[0]
        if len(outlines := outlines[~shapely.is_missing(outlines)]):
            is_inside = shapely.intersects_xy(extent, *get_representative_points(outlines))
            return bool(is_inside.mean() >= CENSUS_COVERAGE)
    return False
