"""The study's mapped PV as the panel layer of a review."""

import pandas as pd

from ..core.enums import Label
from ..core.progress import SILENT
from ..geometry.geodesy import buffer_bounds
from ..labels.pv_reader import read_pv
from ..labels.roof_attribution import YARD_M
from ..storage.vector_layers import as_layer
from ..survey.panel_attribution import MappedPanels, PanelLayer
from .study import Study


def read_mapped_panels(study: Study, unit: pd.Series, label: Label) -> MappedPanels:
    """Return what the mapped PV of `study` holds for the roof or block `unit`."""
    boxes = buffer_bounds([unit.geometry.bounds], YARD_M)
    selection = read_pv(as_layer(study.layer("pv")), boxes, SILENT)
    return PanelLayer.from_selection(selection).select(unit, label)
