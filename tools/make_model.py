"""Writes the Processing model that trains, scores and estimates in one run."""

import sys

from benchmarks.session import start_qgis
from earthpv_qgis.storage.resources import get_resource_path

PATH = get_resource_path("resources", "models", "earthpv-chain.model3")
IMAGERY = ("BUILDINGS", "BUILDINGS_FOLDER", "COMPOSITE", "COMPOSITE_FOLDER", "REFLECTANCE")
STEPS = {
    "train": ("TRAINING", ("QUADRATS", "PV", *IMAGERY), {}),
    "scoreregion": ("SCORES", (*IMAGERY, "AREA"), {"MODEL": ("train", "MODEL")}),
    "capacity": (
        "CAPACITY",
        ("PV", "REGIONS"),
        {"SCORES": ("scoreregion", "OUTPUT"), "TRAINING": ("train", "OUTPUT")},
    ),
}


def build_model():
    from qgis import core
    from qgis.PyQt.QtCore import QPointF

    source = core.QgsProcessingModelChildParameterSource
    model = core.QgsProcessingModelAlgorithm("Quadrats to capacity", "EarthPV")
    model.setHelpContent(
        {"ALG_DESC": "Trains the classifier, scores a region and estimates its capacity."}
    )
    for index, (name, (output, inputs, links)) in enumerate(STEPS.items()):
        child = core.QgsProcessingModelChildAlgorithm(f"earthpv:{name}")
        child.setChildId(name)
        child.setDescription(child.algorithm().displayName())
        child.setPosition(QPointF(520 + 260 * index, 120 + 200 * index))
        for key in inputs:
            if model.parameterDefinition(key) is None:
                component = core.QgsProcessingModelParameter(key)
                component.setPosition(QPointF(140, 50 + 70 * len(model.parameterComponents())))
                definition = child.algorithm().parameterDefinition(key).clone()
                if key in ("QUADRATS", "PV"):  # the model has no review input to replace them
                    definition.setFlags(
                        definition.flags() & ~core.Qgis.ProcessingParameterFlag.Optional
                    )
                model.addModelParameter(definition, component)
            child.addParameterSources(key, [source.fromModelParameter(key)])
        for key, link in links.items():
            child.addParameterSources(key, [source.fromChildOutput(*link)])
        result = core.QgsProcessingModelOutput(output, output.capitalize())
        result.setChildId(name)
        result.setChildOutputName("OUTPUT")
        result.setPosition(child.position() + QPointF(240, 20))
        child.setModelOutputs({output: result})
        model.addChildAlgorithm(child)
    model.updateDestinationParameters()
    return model


if __name__ == "__main__":
    start_qgis()
    PATH.parent.mkdir(exist_ok=True)
    sys.exit(not build_model().toFile(str(PATH)))
