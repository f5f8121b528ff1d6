"""Tests that one options dataclass yields a job's signature, docstring and Processing form."""

import inspect
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import pytest
from qgis.core import Qgis, QgsProcessingContext, QgsProcessingFeedback, QgsSettings

from earthpv_qgis.core import shared_options
from earthpv_qgis.core.enums import Weighting
from earthpv_qgis.core.job_options import JobOptions, Option, PathLike
from earthpv_qgis.core.jobs import job
from earthpv_qgis.provider.algorithm import JobAlgorithm, Output
from earthpv_qgis.provider.capacity import CapacityAlgorithm
from earthpv_qgis.provider.definitions import LAST_STUDY_SETTING


@dataclass(frozen=True)
class CountOptions(JobOptions):
    """Counts at most `limit`
    roofs."""

    output: Annotated[PathLike, Option("Counts", "output_directory")]
    """Receives counts.csv."""
    _: KW_ONLY
    limit: Annotated[int, Option("Most roofs", limits=(1, 9), advanced=True)] = 3
    """The maximum count.

    Only Python shows this."""
    weighting: Annotated[Weighting | str, Option("Weighting")] = Weighting.SCORE
    """How roofs count."""
    seed: Annotated[int, shared_options.SEED] = 7
    title: str = "roofs"
    """Not offered in Processing."""


@job(CountOptions)
def count_roofs(options: CountOptions, progress) -> dict:
    """Count roofs.

    Returns: The options.
    """
    return vars(options)


class CountRoofs(JobAlgorithm):
    JOB, OPTIONS, GROUP, TITLE = "count_roofs", CountOptions, "start", "Count"
    OUTPUTS = {name.upper(): Output("text", name, key=name) for name in ("weighting", "title")}

    def _import_job(self):
        return count_roofs


def test_the_signature_and_the_docstring_come_from_the_fields():
    parameters = inspect.signature(count_roofs).parameters
    assert list(parameters) == ["output", "limit", "weighting", "seed", "title", "progress"]
    assert str(parameters["limit"]) == "limit: 'int' = 3"
    for text in (
        "Count roofs.\n\nCounts at most `limit`",
        "output : path\n    Receives counts.csv.",
        "limit : int, default 3\n    The maximum count. Only Python shows this.",
        "weighting : {'score', 'threshold'}, default 'score'",
        f"seed : int, default 7\n    {shared_options.SEED.help}",
        "Returns\n-------\ndict\n    The options.",
    ):
        assert text in count_roofs.__doc__
    with pytest.raises(TypeError):
        count_roofs("directory", 5)


def test_the_processing_parameters_and_the_call_come_from_the_fields(run, tmp_path):
    algorithm = CountRoofs().create()
    names = [definition.name() for definition in algorithm.parameterDefinitions()]
    assert names == ["LIMIT", "WEIGHTING", "SEED", "OUTPUT"]
    assert algorithm.shortHelpString() == "Counts at most LIMIT roofs."
    limit = algorithm.parameterDefinition("LIMIT")
    assert (limit.defaultValue(), limit.minimum(), limit.maximum()) == (3, 1, 9)
    assert limit.help() == "The maximum count."
    assert limit.flags() == Qgis.ProcessingParameterFlag.Advanced
    parameters = {"WEIGHTING": "threshold", "OUTPUT": str(tmp_path)}
    results, _ = algorithm.run(parameters, QgsProcessingContext(), QgsProcessingFeedback())
    assert results == parameters | {"TITLE": "roofs"}


def test_the_toolbox_is_prefilled_from_the_docks_study(run, study):
    (study.folder / "scores").mkdir()
    (study.folder / "review-2").mkdir()
    (study.folder / "capacity").mkdir()
    (study.folder / "capacity" / "summary.json").write_text('{"inputs": {"review": "../review-2"}}')
    QgsSettings().setValue(LAST_STUDY_SETTING, str(study.folder))
    try:
        algorithm = CapacityAlgorithm().create()
    finally:
        QgsSettings().remove(LAST_STUDY_SETTING)
    prefilled = {
        definition.name(): definition.guiDefaultValueOverride()
        for definition in algorithm.parameterDefinitions()
        if definition.guiDefaultValueOverride()
    }
    paths = {"SCORES": "scores", "REVIEW": "review-2", "PV": "study.gpkg|layername=pv"}
    paths["QUADRATS"] = "study.gpkg|layername=quadrats"
    assert prefilled == {name: str(study.folder / path) for name, path in paths.items()}
