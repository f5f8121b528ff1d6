"""Choropleth styles and labels of squares, cells and regions."""

from dataclasses import dataclass

from qgis.core import (
    Qgis,
    QgsFeatureRequest,
    QgsPalLayerSettings,
    QgsProperty,
    QgsSingleSymbolRenderer,
    QgsVectorLayer,
    QgsVectorLayerSimpleLabeling,
)
from qgis.PyQt.QtGui import QColor, qGray

from ..core import palette
from .i18n import tr
from .styles import apply_rules, create_cased_outline, create_fill_symbol

_SAMPLE_SIZE = 1000
"""The number of features that the class breaks are computed from."""
_SQUARE_LABEL_SCALE = 50_000
_TEXT_COLOUR = "#2b333c"


@dataclass(frozen=True)
class Measure:
    title: str
    unit: str
    field: str
    """The attribute that holds the value."""
    factor: float = 1
    ramp: tuple[str, ...] = palette.AMOUNT_RAMP
    suffix: str = ""
    null_label: str = ""
    """The legend entry for measured areas whose value is NULL."""


def get_measures() -> dict[str, Measure]:
    too_few = tr("Too few roofs in the sample")
    ramp = palette.GROWTH_RAMP
    return {
        "capacity": Measure(tr("Capacity"), " MWp", "best_mwp"),
        "doubt": Measure(tr("How sure"), "", "best_mwp", ramp=palette.UNCERTAINTY_RAMP),
        "growth": Measure(tr("Growth"), "%", "growth_percent", 1, ramp, "%", too_few),
        "energy": Measure(tr("Energy"), tr(" GWh a year"), "annual_gwh"),
        "used": Measure(tr("Roof area in use"), "%", "roof_used_share", 100, suffix="%"),
        "register": Measure(
            tr("Beside the register"), "×", "register_ratio", 1, ramp, "×", tr("Not compared")
        ),
    }


def apply_choropleth(layer: QgsVectorLayer, key: str = "capacity") -> None:
    """Fill and label `layer` by the measure `key`, opaque so that colours match the legend."""
    from ..events.migrations import adapt_partial_filter  # not at load time: it needs pandas

    measure = get_measures()[key]
    field_names = layer.fields().names()
    is_region = "name" in field_names
    value = f'"{measure.field}" * {measure.factor}'
    if key == "doubt":
        value = """if("best_mwp" > 0, "best_mwp_high" / "best_mwp", "best_mwp_high" * 1e9)"""
        edges = list(palette.UNCERTAINTY_BREAKS)
        titles = [tr("could be {0:g}× as much").format(edge) for edge in edges]
        titles.append(tr("could be more"))
    else:
        sample = _sample_values(layer, measure.field)
        edges = palette.compute_class_breaks(measure.factor * number for number in sample)
        titles = palette.format_class_labels(edges, measure.unit)
    border = (_TEXT_COLOUR, 0.25) if is_region else (None, 0)
    colours = palette.get_class_colours(edges, measure.ramp)
    limits = ["-1e30", *edges], [*edges, "1e30"]
    rules = [
        (title, f"{value} >= {low} AND {value} < {high}", create_fill_symbol(colour, *border))
        for title, colour, low, high in zip(titles, colours, *limits, strict=True)
    ]
    if measure.null_label:
        symbol = create_fill_symbol("#e9ecef", *border)
        rules.append((measure.null_label, f"{value} IS NULL", symbol))
    partial_filter = f'"measured_share" < {palette.MIN_MEASURED_FRACTION}'
    if is_region:
        partial_filter += f' OR "share_in_area" < {palette.MIN_COVERED_FRACTION}'
    partial_filter = adapt_partial_filter(partial_filter, field_names)
    request = _create_attribute_request().setFilterExpression(partial_filter).setLimit(1)
    if any(layer.getFeatures(request)):
        hatched = create_fill_symbol("#59636e", "#59636e", style="b_diagonal")
        rules.append((tr("Not measured, or in part"), partial_filter, hatched))
    apply_rules(layer, *rules)
    classes = zip(rules, colours, strict=False)
    dark_filters = [rule[1] for rule, colour in classes if qGray(QColor(colour).rgb()) < 125]
    _apply_labels(layer, key, " OR ".join(dark_filters))


def apply_outlines(layer: QgsVectorLayer) -> None:
    """Draw the regions of `layer` as borders and names, to overlay the squares."""
    casing = create_fill_symbol(None, "#99ffffff", 0.6)
    symbol = create_cased_outline(casing, _TEXT_COLOUR, 0.22, "solid")
    symbol.symbolLayer(1).setRenderingPass(1)
    renderer = QgsSingleSymbolRenderer(symbol)
    renderer.setUsingSymbolLevels(True)
    layer.setRenderer(renderer)
    _apply_labels(layer, None, "")


def _create_attribute_request() -> QgsFeatureRequest:
    return QgsFeatureRequest().setFlags(Qgis.FeatureRequestFlag.NoGeometry)


def _sample_values(layer: QgsVectorLayer, field: str) -> list[float]:
    feature_count = layer.featureCount()
    feature_ids = list(range(1, feature_count + 1, feature_count // _SAMPLE_SIZE + 1))
    request = _create_attribute_request().setFilterFids(feature_ids)
    request.setSubsetOfAttributes([field], layer.fields())
    values = (feature[field] for feature in layer.getFeatures(request))
    return [value for value in values if isinstance(value, float)]


def _format_value(measure: Measure, suffix: str = "") -> str:
    """Return an expression for `measure`'s field + `suffix`, with two or more digits."""
    value = f'"{measure.field}{suffix}" * {measure.factor}'
    return f"format_number({value}, clamp(0, 1 - floor(log10(abs({value}) + 1e-9)), 3))"


def _apply_labels(layer: QgsVectorLayer, key: str | None, dark_filter: str) -> None:
    """Label regions with name and value, and squares at large scales with value and interval.

    `dark_filter` is an expression that selects the features that need white text.
    """
    is_region = "name" in layer.fields().names()
    lines = ['"name"'] if is_region else []
    if key:
        measure = get_measures()[key]
        if key != "doubt":
            lines.append(f"{_format_value(measure)} || '{measure.suffix}'")
        if key == "doubt" or not is_region:
            low, high = _format_value(measure, "_low"), _format_value(measure, "_high")
            lines.append(f"{low} || ' – ' || {high}")
    settings = QgsPalLayerSettings()
    settings.isExpression = True
    settings.fieldName = "trim(concat(" + ", '\\n', ".join(lines) + "))"
    settings.placement = Qgis.LabelPlacement.Horizontal
    settings.multilineAlign = Qgis.LabelMultiLineAlignment.Center
    settings.scaleVisibility = not is_region
    settings.minimumScale = _SQUARE_LABEL_SCALE
    text_format = settings.format()
    text_format.setSize(8)
    text_format.setColor(QColor(_TEXT_COLOUR))
    text_format.buffer().setEnabled(key is None)
    text_format.buffer().setSize(0.9)
    if dark_filter:
        colour = QgsProperty.fromExpression(f"if({dark_filter}, '#ffffff', '{_TEXT_COLOUR}')")
        settings.dataDefinedProperties().setProperty(QgsPalLayerSettings.Property.Color, colour)
    settings.setFormat(text_format)
    layer.setLabeling(QgsVectorLayerSimpleLabeling(settings))
    layer.setLabelsEnabled(True)
    layer.triggerRepaint()
