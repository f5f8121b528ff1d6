"""An A4 print layout of the result map, with the layers and styles that the dock shows."""

from qgis import core as qgis
from qgis.core import Qgis, QgsLegendStyle, QgsPrintLayout, QgsProject, QgsVectorLayer
from qgis.PyQt.QtCore import QRectF
from qgis.PyQt.QtGui import QColor

from ...estimation.reports import messages
from ...estimation.reports.brief import format_warning
from ...estimation.summary_schema import CapacitySummary
from ...provider.i18n import tr

_STUDY_PROPERTY = "earthpv/study"
_EXTENT_PROPERTY = "earthpv/ground"
_MAP_MM = QRectF(12, 34, 215, 158)


def find_layout(study_key: str) -> QgsPrintLayout | None:
    for layout in QgsProject.instance().layoutManager().printLayouts():
        if layout.customProperty(_STUDY_PROPERTY) == study_key:
            return layout
    return None


def add_layout(study_key: str, name: str) -> QgsPrintLayout:
    """Add a layout named `name` to the project, with its items positioned but empty."""
    project = QgsProject.instance()
    layout = QgsPrintLayout(project)
    layout.initializeDefaults()
    layout.setCustomProperty(_STUDY_PROPERTY, study_key)
    manager = project.layoutManager()
    is_duplicate = manager.layoutByName(name) is not None
    layout.setName(manager.generateUniqueTitle() if is_duplicate else name)

    # User text is passed in variables, because a label evaluates expressions in [% %].
    _add_label(layout, "title", QRectF(12, 10, 273, 11), 20, "#17212b")
    _add_label(layout, "figure", QRectF(12, 21, 273, 12), 9, "#17212b")
    _add_label(layout, "credits", QRectF(12, 195, 273, 11), 7, "#5b6876")
    map_item = qgis.QgsLayoutItemMap(layout)
    _add_item(layout, map_item, "map", _MAP_MM)

    legend = qgis.QgsLayoutItemLegend(layout)
    legend.setAutoUpdateModel(False)
    legend.setLinkedMap(map_item)
    for part, size in ((QgsLegendStyle.Style.Title, 10), (QgsLegendStyle.Style.SymbolLabel, 8)):
        legend.rstyle(part).setTextFormat(_create_text_format(size, "#17212b"))
    _add_item(layout, legend, "legend", QRectF(230, 34, 55, 80))

    scale_bar = qgis.QgsLayoutItemScaleBar(layout)
    scale_bar.setStyle("Line Ticks Up")
    scale_bar.setLinkedMap(map_item)
    scale_bar.setUnits(Qgis.DistanceUnit.Kilometers)
    scale_bar.setUnitLabel("km")
    scale_bar.setSegmentSizeMode(Qgis.ScaleBarSegmentSizeMode.FitWidth)
    scale_bar.setMinimumBarWidth(20)
    scale_bar.setMaximumBarWidth(44)
    scale_bar.setNumberOfSegmentsLeft(0)
    scale_bar.setNumberOfSegments(2)
    scale_bar.setHeight(1.5)
    scale_bar.setTextFormat(_create_text_format(8, "#17212b"))
    _add_item(layout, scale_bar, "scale", QRectF(231, 180, 54, 12))
    manager.addLayout(layout)
    return layout


def fill_layout(
    layout: QgsPrintLayout, summary: CapacitySummary, layers: list[QgsVectorLayer]
) -> None:
    """Show `layers` and the estimates of `summary` in the items that `layout` still has."""
    title = messages.format_title(summary)
    sentences = f"{title}.", messages.describe_interval(summary), format_warning(summary)
    texts = {
        "title": tr("Solar power in {0}").format(summary.get("place") or tr("the study area")),
        "figure": " ".join(sentences),
        "credits": " ".join([*summary.get("credits", []), tr("Made with EarthPV for QGIS.")]),
    }
    for name, text in texts.items():
        qgis.QgsExpressionContextUtils.setLayoutVariable(layout, f"earthpv_{name}", text)
    if map_item := layout.itemById("map"):
        map_item.setLayers(layers)
        map_item.setKeepLayerSet(True)
        extent = layers[-1].extent().toString(3)
        if layout.customProperty(_EXTENT_PROPERTY) != extent:  # otherwise keep the user's zoom
            layout.setCustomProperty(_EXTENT_PROPERTY, extent)
            _zoom_to_layer(map_item, layers[-1])
    if legend := layout.itemById("legend"):
        scale = map_item.scale() if map_item else 0
        in_range = [layer for layer in layers if layer.isInScaleRange(scale)]
        legend_layer = (in_range or layers)[-1]
        root = legend.model().rootGroup()
        root.removeAllChildren()
        node = root.addLayer(legend_layer)
        qgis.QgsLegendRenderer.setNodeLegendStyle(node, QgsLegendStyle.Style.Hidden)
        legend.setTitle(legend_layer.name().replace(": ", ":\n"))
        legend.adjustBoxSize()
    layout.refresh()


def _add_item(layout: QgsPrintLayout, item: qgis.QgsLayoutItem, name: str, box_mm: QRectF) -> None:
    item.setId(name)
    layout.addLayoutItem(item)
    item.attemptSetSceneRect(box_mm)


def _create_text_format(size_pt: float, colour: str) -> qgis.QgsTextFormat:
    text_format = qgis.QgsTextFormat()
    text_format.setSize(size_pt)
    text_format.setColor(QColor(colour))
    return text_format


def _add_label(
    layout: QgsPrintLayout, name: str, box_mm: QRectF, size_pt: float, colour: str
) -> None:
    label = qgis.QgsLayoutItemLabel(layout)
    label.setText(f"[% @earthpv_{name} %]")
    label.setTextFormat(_create_text_format(size_pt, colour))
    _add_item(layout, label, name, box_mm)


def _zoom_to_layer(map_item: qgis.QgsLayoutItemMap, layer: QgsVectorLayer) -> None:
    """Zoom to `layer` in an azimuthal equidistant CRS, so north is up and the scale is true."""
    centre = layer.extent().center()
    crs = qgis.QgsCoordinateReferenceSystem.fromProj(
        f"+proj=aeqd +lat_0={centre.y():.2f} +lon_0={centre.x():.2f} +datum=WGS84 +units=m"
    )
    transform = qgis.QgsCoordinateTransform(layer.crs(), crs, QgsProject.instance())
    extent = qgis.QgsRectangle(transform.transformBoundingBox(layer.extent()))
    extent.scale(1.02)
    map_item.setCrs(crs)
    map_item.zoomToExtent(extent)
