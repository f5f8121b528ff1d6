"""The traced blocks and roofs of a combined sample, as labels for a model."""

import numpy as np
import pandas as pd
import shapely

from ..classifier.validation import MIN_BLOCKS_WITH_PV, MIN_RATED_PER_CLASS
from ..core.enums import UnitType
from ..geometry.geodesy import compute_area_m2
from .combined_sample import CombinedSample
from .consensus import normalize_ratings

MIN_OUTLINED_ROOFS = 10
"""The aerial model needs this many roofs with outlined panels."""
_MIN_OUTLINED_FRACTION = 0.8
_MIN_TRACED_FRACTION = 0.5
"""If fewer blocks with PV have outlines, the blocks without PV would dominate the labels."""


def select_mapped_blocks(sample: CombinedSample) -> pd.DataFrame:
    """Return `building_id`, `geometry`, `neighbours`, `weight` and `panels` of the mapped blocks.

    `panels` is the WKT of the tracing whose area is nearest the consensus, or "" without PV. A
    block whose area was only typed says nothing about its roofs, and is left out.
    """
    blocks = sample.blocks
    blocks = blocks[(blocks.unit_type == UnitType.BLOCK.value) & (blocks.weight > 0)]
    columns = ["building_id", "geometry", "neighbours", "weight", "panels"]
    if blocks.empty:
        return blocks.assign(panels="")[columns]
    panels = _select_typical_tracings(blocks, sample.ratings).panels
    is_mapped = blocks.building_id.isin(panels.index) | (blocks.verdict == "no")
    is_mapped &= len(panels) >= _MIN_TRACED_FRACTION * (blocks.verdict == "yes").sum()
    blocks = blocks[is_mapped]
    return blocks.assign(panels=[panels.get(name, "") for name in blocks.building_id])[columns]


def select_outlined_roofs(sample: CombinedSample) -> pd.DataFrame:
    """Return the included noes, and the yeses whose outlines show all of their panels.

    The column `panels` has those outlines as WKT, and "" for a no.
    """
    roofs = sample.get_respondents()
    tracings = _select_typical_tracings(roofs, sample.ratings)
    outlines = shapely.from_wkt(tracings.panels.to_numpy(object))
    # A typed or estimated area can come with outlines of only a part, or of where it was estimated.
    is_complete = compute_area_m2(outlines) >= _MIN_OUTLINED_FRACTION * tracings.pv_m2
    panels = tracings.panels[is_complete & (tracings.markers == "")]
    roofs = roofs[roofs.building_id.isin(panels.index) | (roofs.verdict == "no")]
    return roofs.assign(panels=[panels.get(name, "") for name in roofs.building_id])


def _select_typical_tracings(units: pd.DataFrame, ratings: pd.DataFrame) -> pd.DataFrame:
    """Return by id, for each yes of `units`, its rating with outlines nearest to the consensus."""
    positives = units[units.verdict == "yes"].set_index("building_id")
    ratings = normalize_ratings(ratings)
    ratings = ratings[ratings.pv_m2.notna() & (ratings.panels != "")]
    ratings = ratings[ratings.building_id.isin(positives.index)]
    deviation_m2 = np.abs(ratings.pv_m2 - ratings.building_id.map(positives.pv_m2).astype(float))
    nearest = ratings.iloc[np.argsort(deviation_m2.to_numpy(), kind="stable")]
    return nearest.drop_duplicates("building_id").set_index("building_id")


def has_enough_arrays(blocks: pd.DataFrame) -> bool:
    """Return whether the result of `select_mapped_blocks` may have enough positives to train on."""
    counts = [panels.count("POLYGON") for panels in blocks.panels if panels]
    return len(counts) >= MIN_BLOCKS_WITH_PV and sum(counts) >= MIN_RATED_PER_CLASS
