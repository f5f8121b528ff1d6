"""A mapper's steps on one quadrat: add it, open it in JOSM, declare it."""

from collections.abc import Sequence

import numpy as np
import shapely

from ..core.errors import InputError
from ..geometry.footprints import repair_polygons
from ..geometry.geodesy import buffer_bounds, compute_area_m2
from ..labels.declarations import Declaration, StudyQuadrat
from ..labels.mapping_pack import build_block_layer
from ..labels.quadrats import MAX_QUADRAT_KM2
from ..osm.features import PV_TAGS, TaggedFeature
from ..osm.josm_layers import lock_layer
from ..osm.josm_remote import JosmClient, JosmNotRunning
from ..storage.atomic_write import stage_file
from .conflicts import find_study_conflicts
from .study import Study

MIN_QUADRAT_KM2 = 0.001
_MIN_PANEL_M2 = 0.2


def to_boundary(geometry: shapely.Geometry | None) -> shapely.Geometry:
    """Return `geometry` as a valid polygon. A closed line, as JOSM saves rings, is accepted."""
    if geometry is not None and shapely.get_dimensions(geometry) == 1:
        geometry = shapely.build_area(shapely.node(geometry))
    polygon = repair_polygons(np.array([shapely.force_2d(geometry)], object))[0][0]
    if polygon is None or compute_area_m2(polygon) < MIN_QUADRAT_KM2 * 1e6:
        raise InputError("That shape encloses no area to map. Draw a closed outline of 1-7 km².")
    if not compute_area_m2(polygon.envelope) <= MAX_QUADRAT_KM2 * 1e6:
        raise InputError(f"That shape spans more than {MAX_QUADRAT_KM2} km². A quadrat is 1-7 km².")
    return polygon


def declare_quadrat(study: Study, displayed: StudyQuadrat, declaration: Declaration) -> None:
    """Declare the quadrat `displayed`; raise InputError if it has changed or is in conflict."""
    declare_quadrats(study, [(displayed, declaration)])


def declare_quadrats(study: Study, pairs: Sequence[tuple[StudyQuadrat, Declaration]]) -> None:
    """Apply `declare_quadrat` to all of `pairs`, or to none."""
    with study.database.open() as transaction:
        contested = {conflict.quadrat_uid for conflict in find_study_conflicts(transaction)}
        for shown, declaration in pairs:
            shown.validate_declaration(declaration)
            quadrat = transaction.read_quadrat(shown.id)
            if not quadrat.boundary.equals(shown.boundary) or quadrat.labels != shown.labels:
                raise InputError(
                    f"{shown.name} changed while you were declaring it. Check it again."
                )
            if quadrat.uid in contested:
                raise InputError(
                    f"Two people's work on {shown.name} is in conflict. Resolve it on the Team tab."
                )
            transaction.declare_quadrat(quadrat.id, declaration)


def make_traced_label(outline: shapely.Geometry) -> TaggedFeature:
    """Return a group of panels as the study's own label; raise InputError if it is invalid."""
    if not outline.is_valid or compute_area_m2(outline) < _MIN_PANEL_M2:
        raise InputError("That outline crosses itself or has no area. Click its corners in order.")
    return TaggedFeature("", outline, PV_TAGS, own=True)


def open_in_josm(study: Study, quadrat: StudyQuadrat, josm: JosmClient) -> None:
    """Load the block grid as a locked layer, and OpenStreetMap's data as an editable one."""
    xml = build_block_layer(quadrat)
    try:
        josm.load_layer(xml, f"{quadrat.name}: boundary", locked=True)
    except JosmNotRunning as error:
        error.file = study.folder / "josm" / f"quadrat-{quadrat.id}.osm"
        with stage_file(error.file) as staging_path:
            staging_path.write_text(lock_layer(xml), "utf-8")
        raise
    box = tuple(buffer_bounds(quadrat.boundary.bounds, 30))
    josm.download_area(box, f"{quadrat.name}: OpenStreetMap")
