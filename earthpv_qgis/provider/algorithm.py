"""The base class that exposes a job as a Processing algorithm, from its options dataclass."""

import inspect
import re
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import MISSING, dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar

from qgis import core as qgis
from qgis.core import (
    QgsMapLayer,
    QgsProcessingAlgorithm,
    QgsProcessingContext,
    QgsProcessingException,
    QgsProcessingFeedback,
    QgsProcessingLayerPostProcessorInterface,
)
from qgis.PyQt.QtGui import QIcon

from ..core.errors import Cancelled, EarthPVError
from ..core.job_options import JobOptions, Option, describe_fields
from ..core.progress import Progress
from ..storage.resources import get_resource_path
from .definitions import create_definition, expand_option
from .destinations import Destination, check_output
from .error_messages import describe_error
from .i18n import tr
from .job_context import create_job_context
from .layer_release import ReleasedLayers
from .values import ArgumentValues, ParameterValues

Style: TypeAlias = Callable[[QgsMapLayer], None]
Results: TypeAlias = dict[str, Any]
"""Values by output name, each of the type that its definition states."""
_Result = TypeVar("_Result")

_GROUPS = {
    "start": "1 Get started",
    "quadrats": "2 Quadrats",
    "classify": "3 Train, score and estimate",
    "review": "4 Review",
    "opinions": "5 Optional: second opinions and comparisons",
}
_OUTPUT_TYPES = {
    "number": qgis.QgsProcessingOutputNumber,
    "text": qgis.QgsProcessingOutputString,
    "file": qgis.QgsProcessingOutputFile,
    "directory": qgis.QgsProcessingOutputFolder,
    "html": qgis.QgsProcessingOutputHtml,
    "layer": qgis.QgsProcessingOutputVectorLayer,
}


@dataclass(frozen=True)
class Output:
    """An output that is not a destination parameter."""

    type: Literal["number", "text", "file", "directory", "html", "layer"]
    label: str
    file: str = ""
    """The file of the OUTPUT directory that is this output's value."""
    key: str = ""
    """The key of the value in the job's result. Without `file` or `key`, see `get_results`."""


class JobAlgorithm(QgsProcessingAlgorithm):
    """Runs the public function `JOB`, with one parameter per `Option` of `OPTIONS`."""

    JOB: ClassVar[str]
    OPTIONS: ClassVar[type]
    GROUP: ClassVar[str]
    TITLE: ClassVar[str]
    EXTRA_PARAMETERS: ClassVar[Sequence[Option]] = ()
    """Parameters that are not fields of `OPTIONS`, for `get_overrides` to read."""
    UPDATED_DIRECTORY: ClassVar[str] = ""
    """An input parameter whose directory the job also writes to."""
    OUTPUTS: ClassVar[Mapping[str, Output]] = {}
    STYLES: ClassVar[Mapping[str, Style]] = {}
    """The outputs to add to the map, and the function that styles each."""

    def get_overrides(self, values: ArgumentValues, progress: Progress) -> dict[str, Any]:
        """Return the fields of `OPTIONS` that are not simply the value of their parameter."""
        return {}

    def run_job(self, options: Any, progress: Progress) -> Any:
        return self._import_job()(**vars(options), progress=progress)

    def get_results(self, result: Any, options: Any) -> Results:
        """Return the `OUTPUTS` that have no `file` or `key`, from the `result` of `run_job`."""
        return {}

    def name(self) -> str:
        return self.JOB.replace("_", "")

    def displayName(self) -> str:
        return tr(self.TITLE)

    def shortHelpString(self) -> str:
        return self._format_help(inspect.getdoc(self.OPTIONS) or "")

    def groupId(self) -> str:
        return self.GROUP

    def group(self) -> str:
        return tr(_GROUPS[self.GROUP])

    def icon(self) -> QIcon:
        return load_icon()

    def createInstance(self) -> "JobAlgorithm":
        return type(self)()

    def initAlgorithm(self, config: ParameterValues | None = None) -> None:
        definitions = []
        for option in self._list_options():
            definitions.append(create_definition(option))
            definitions[-1].setHelp(self._format_help(option.help))
        for definition in sorted(definitions, key=lambda definition: definition.isDestination()):
            self.addParameter(definition)
        for name, output in self.OUTPUTS.items():
            self.addOutput(_OUTPUT_TYPES[output.type](name, tr(output.label)))

    def preprocessParameters(self, parameters: ParameterValues) -> ParameterValues:
        """Replace the names of enum values, as in WEIGHTING=threshold, with their indices."""
        converted = dict(parameters)
        for definition in self.parameterDefinitions():
            values = definition.metadata().get("values", [])
            value = parameters.get(definition.name())
            parts = value if isinstance(value, list) else str(value or "").split(",")
            names = [str(part).strip().lower() for part in parts]
            if names and set(names) <= set(values):
                indices = list(map(values.index, names))
                converted[definition.name()] = indices if definition.allowMultiple() else indices[0]
        return converted

    def checkParameterValues(
        self, parameters: ParameterValues, context: QgsProcessingContext
    ) -> tuple[bool, str]:
        parameters = self.preprocessParameters(parameters)
        for option in self._list_options():
            value = parameters.get(option.name)
            definition = self.parameterDefinition(option.name)
            is_choice = option.type == "choice" and value is not None
            if is_choice and option.choices and not definition.checkValueIsAcceptable(value):
                try:
                    option.choices(value)
                except EarthPVError as error:  # names the remedy, unlike Processing's message
                    return False, f"{option.name}: {error}"
        return super().checkParameterValues(parameters, context)

    def prepareAlgorithm(
        self,
        parameters: ParameterValues,
        context: QgsProcessingContext,
        feedback: QgsProcessingFeedback,
    ) -> bool:
        # Processing discards the message of an error that is raised here, so it is deferred.
        self._deferred_error: Exception | None = None
        self._job_context = create_job_context()
        outputs = []
        try:
            converted = self.preprocessParameters(parameters)
            self.values = ArgumentValues(self, self._list_options(), converted, context)
            check_output(self, parameters, context)
            outputs = self._list_replaced_paths(parameters, context)
        except (EarthPVError, QgsProcessingException) as error:
            self._deferred_error = error
        released = ReleasedLayers(context.project(), outputs)
        # The finalizer also covers a task that is cancelled before it runs.
        self._restore_layers = weakref.finalize(self, released.restore)
        self._restore_layers.atexit = False  # type: ignore[misc]
        return True

    def processAlgorithm(
        self,
        parameters: ParameterValues,
        context: QgsProcessingContext,
        feedback: QgsProcessingFeedback,
    ) -> Results:
        feedback = feedback or QgsProcessingFeedback()
        progress = Progress(
            on_fraction=lambda fraction: feedback.setProgress(100 * fraction),
            say=feedback.pushInfo,
            warn=feedback.pushWarning,
            is_cancelled=feedback.isCanceled,
        )
        try:
            with _translate_errors():
                if self._deferred_error:
                    raise self._deferred_error
                progress.check_cancelled()
                _call_on_new_thread(self._import_job)  # a missing package precedes invalid input
                names = [output.name() for output in self.destinationParameterDefinitions()]
                results = {name: self.values[name] for name in names}
                results |= self._job_context.run(self.execute, parameters, context, progress)
        except Cancelled:
            return {}
        finally:
            self.__dict__.pop("values", None)  # closes the layers' files
            self._restore_layers()
        feedback.setProgress(100)
        for name in self.STYLES:
            if name in results:
                self._add_to_map(name, results[name], context)
        return results

    def execute(
        self, parameters: ParameterValues, context: QgsProcessingContext, progress: Progress
    ) -> Results:
        """Run the job and return its outputs. Algorithms with a feature sink override this."""
        return self.run_on_new_thread(progress)[1]

    def run_on_new_thread(self, progress: Progress, **overrides: object) -> tuple[Any, Results]:
        """Return the result of `run_job`, and `OUTPUTS`."""
        return _call_on_new_thread(partial(self._run, progress, overrides))

    def _run(self, progress: Progress, overrides: dict[str, Any]) -> tuple[Any, Results]:
        options: Any = self._build_options(overrides | self.get_overrides(self.values, progress))
        result = self.run_job(options, progress)
        results = self.get_results(result, options)
        for name, output in self.OUTPUTS.items():
            if output.file:
                results[name] = str(Path(options.output, output.file))
            elif output.key:
                results[name] = result[output.key]
        return result, results

    def _list_replaced_paths(
        self, parameters: ParameterValues, context: QgsProcessingContext
    ) -> list[Path]:
        """Return the files and directories that the job writes. A table replaces no file."""
        output = Destination.from_parameters(self, parameters, context)
        paths = [output.path] if output and not output.table else []
        if self.UPDATED_DIRECTORY and (directory := self.values[self.UPDATED_DIRECTORY]):
            paths.append(Path(directory))
        return paths

    def _import_job(self) -> Any:
        """Import the job only to run it, so that the plugin loads without its packages."""
        return getattr(import_module("..", __package__), self.JOB)

    def _build_options(self, arguments: dict[str, Any]) -> JobOptions:
        for field in describe_fields(self.OPTIONS):
            if field.option is None or field.name in arguments:
                continue
            if (value := self.values[field.option.name]) is not None:
                arguments[field.name] = value
            elif field.default is MISSING:
                if field.option.type == "footprints":
                    self.values.require_one_of(field.option.name, f"{field.option.name}_FOLDER")
                arguments[field.name] = "" if field.option.type == "text" else None
        return self.OPTIONS(**arguments)

    def _list_options(self) -> list[Option]:
        declared = [field.option for field in describe_fields(self.OPTIONS) if field.option]
        options = [*declared, *self.EXTRA_PARAMETERS]
        return [expanded for option in options for expanded in expand_option(option)]

    def _format_help(self, docstring: str) -> str:
        """Unwrap and translate `docstring`, and replace each `field` with its parameter's name."""
        text = tr("\n".join(" ".join(paragraph.split()) for paragraph in docstring.split("\n\n")))
        names = {f.name: f.option.name for f in describe_fields(self.OPTIONS) if f.option}
        return re.sub(r"`(\w+)`", lambda match: names.get(match[1], match[1]), text)

    def _add_to_map(self, name: str, source: str, context: QgsProcessingContext) -> None:
        if not context.willLoadLayerOnCompletion(source):
            if self.parameterDefinition(name) or not context.project():
                return
            title = tr(self.OUTPUTS[name].label)
            details = QgsProcessingContext.LayerDetails(title, context.project(), name)
            details.forceName = True
            context.addLayerToLoadOnCompletion(source, details)
        context.layerToLoadOnCompletionDetails(source).setPostProcessor(_Styler(self.STYLES[name]))


def _call_on_new_thread(function: Callable[[], _Result]) -> _Result:
    """Return `function()` from a Python thread, because pyproj 3.7 crashes on Qt's threads."""
    with ThreadPoolExecutor(1, "earthpv") as executor:
        return executor.submit(copy_context().run, function).result()


def load_icon(name: str = "earthpv") -> QIcon:
    return QIcon(str(get_resource_path("resources", "icons", f"{name}.svg")))


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Raise expected errors as QgsProcessingException, which Processing shows without a trace."""
    try:
        yield
    except Exception as error:
        _clear_frames(error)
        if not isinstance(error, Cancelled) and (message := describe_error(error)):
            raise QgsProcessingException(message) from None
        raise


def _clear_frames(error: BaseException | None) -> None:
    """Close the feature iterators that `error` holds: with four open, a file's next one hangs."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


class _Styler(QgsProcessingLayerPostProcessorInterface):
    _pending: ClassVar[list["_Styler"]] = []
    """References that keep post-processors alive, since QGIS does not own their Python side."""

    def __init__(self, style: Style) -> None:
        super().__init__()
        self._style = style
        self._pending.append(self)

    def postProcessLayer(
        self, layer: QgsMapLayer, context: QgsProcessingContext, feedback: QgsProcessingFeedback
    ) -> None:
        self._style(layer)
        self._pending.remove(self)
