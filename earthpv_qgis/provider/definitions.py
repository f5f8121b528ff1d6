"""Creates the Processing parameter definitions of an `Option`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from qgis import core as qgis
from qgis.core import Qgis, QgsProcessingParameterDefinition, QgsSettings

from ..core.job_options import Option
from ..core.shared_options import LATEST_REVIEW, REFLECTANCE
from .i18n import tr, translate_choices

LAST_STUDY_SETTING = "earthpv/last_study"
"""The key of the setting that holds the study directory last opened in the dock."""

_SOURCE_TYPES = {
    "polygon": Qgis.ProcessingSourceType.VectorPolygon,
    "any": Qgis.ProcessingSourceType.VectorAnyGeometry,
    "optional": Qgis.ProcessingSourceType.Vector,
}
_BUILDINGS_DIRECTORY = Option(
    "or a folder of buildings", "directory", "A directory of footprint files, instead of the layer."
)
_COMPOSITE_DIRECTORY = Option(
    "or a folder of composites",
    "directory",
    "Used instead of the layer. The rasters may overlap, and be in any mix of CRSs.",
)
_BANDS = Option(
    "Order of the bands",
    "text",
    "Needed only if the file does not name its bands, such as B04,B03,B02,B08,…",
    name="BANDS",
    advanced=True,
)


def expand_option(option: Option) -> list[Option]:
    """Return one option per Processing parameter: a layer may have a directory alternative."""
    if option.type not in ("footprints", "composite", "imagery"):
        return [option]
    directory = _BUILDINGS_DIRECTORY if option.type == "footprints" else _COMPOSITE_DIRECTORY
    expanded = [replace(option, required=False), replace(directory, name=f"{option.name}_FOLDER")]
    if option.type == "imagery":
        expanded += [replace(REFLECTANCE, advanced=False), _BANDS]
    return expanded


def create_definition(option: Option) -> QgsProcessingParameterDefinition:
    """Return the definition of `option`, without its help."""
    definition = _construct_definition(option)
    has_value = option.type in ("boolean", "choice", "choices", "sink") or (
        option.type in ("integer", "number") and option.default is not None
    )
    if not (option.required or has_value):
        definition.setFlags(definition.flags() | Qgis.ProcessingParameterFlag.Optional)
    if option.advanced:
        definition.setFlags(definition.flags() | Qgis.ProcessingParameterFlag.Advanced)
    if option.type == "aerial":
        definition.setMetadata({"picture": True})
    if option.study_path and (path := _find_in_study(option.study_path)):
        definition.setGuiDefaultValueOverride(path)
    return definition


def _construct_definition(option: Option) -> QgsProcessingParameterDefinition:
    names = option.name, tr(option.label)
    source_type = _SOURCE_TYPES[option.geometry]
    match option.type:
        case "boolean":
            return qgis.QgsProcessingParameterBoolean(*names, option.default)
        case "integer" | "number":
            types = Qgis.ProcessingNumberParameterType
            data_type = types.Integer if option.type == "integer" else types.Double
            low, high = option.limits
            return qgis.QgsProcessingParameterNumber(
                *names, data_type, option.default, False, low, high
            )
        case "text":
            return qgis.QgsProcessingParameterString(*names, option.default)
        case "choice" | "choices":
            return _construct_enum(option)
        case "field":
            return qgis.QgsProcessingParameterField(*names, option.default, option.parent)
        case "file":
            return qgis.QgsProcessingParameterFile(*names)
        case "files":
            return qgis.QgsProcessingParameterMultipleLayers(*names, Qgis.ProcessingSourceType.File)
        case "directory":
            behaviour = Qgis.ProcessingFileParameterBehavior.Folder
            return qgis.QgsProcessingParameterFile(*names, behaviour)
        case "layer" | "footprints":
            return qgis.QgsProcessingParameterFeatureSource(*names, [source_type])
        case "band" | "aerial" | "composite" | "imagery":
            return qgis.QgsProcessingParameterRasterLayer(*names)
        case "sink":
            return qgis.QgsProcessingParameterFeatureSink(*names, source_type)
        case "output_directory":
            return qgis.QgsProcessingParameterFolderDestination(*names)
        case "output_file":
            return qgis.QgsProcessingParameterFileDestination(*names, tr(option.file_filter))
        case "output_raster":
            return qgis.QgsProcessingParameterRasterDestination(*names)
        case "output_vector":
            return qgis.QgsProcessingParameterVectorDestination(*names, source_type)
    raise TypeError(f"Option {option.name} has no known type: {option.type!r}.")


def _construct_enum(option: Option) -> QgsProcessingParameterDefinition:
    """Return an enum whose metadata lists its values, so that scripts can select by name."""
    labels = translate_choices(option.choices) if option.choices else {}
    values = [choice.value for choice in labels]
    is_multiple = option.type == "choices"
    default: Any = option.default
    indices = list(map(values.index, default)) if is_multiple else values.index(default)
    definition = qgis.QgsProcessingParameterEnum(
        option.name, tr(option.label), list(labels.values()), is_multiple, indices
    )
    definition.setMetadata({"values": values})
    return definition


def _find_in_study(relative_path: str) -> str | None:
    """Return `relative_path` within the dock's last study, if it exists there."""
    if not (study := QgsSettings().value(LAST_STUDY_SETTING, "", str)):
        return None
    if relative_path == LATEST_REVIEW:
        try:
            summary = json.loads(Path(study, "capacity", "summary.json").read_bytes())
            relative_path = Path(summary["inputs"]["review"]).name
        except (OSError, ValueError, KeyError, TypeError):
            return None
    exists = Path(study, relative_path.partition("|")[0]).exists()
    return str(Path(study, relative_path)) if exists else None
