"""The `job` decorator, which builds a public function from an options dataclass."""

import functools
import inspect
import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING
from enum import Enum
from numbers import Integral, Real
from pathlib import Path
from types import NoneType
from typing import Any, ParamSpec, TypeVar

from .console import CONSOLE, show_progress_bar
from .enums import CHOICE_LABELS
from .errors import InputError
from .job_options import FieldInfo, JobOptions, UnloadedType, describe_fields
from .progress import Progress

Arguments = ParamSpec("Arguments")
Options = TypeVar("Options", bound=JobOptions)
Result = TypeVar("Result")

_ACCEPTED_TYPES: dict[type, type] = {Path: os.PathLike, int: Integral, float: Real, bool: object}
_TYPE_NAMES: dict[type, str] = {
    Path: "a path",
    str: "text",
    int: "a whole number",
    float: "a number",
    Sequence: "a list",
    Mapping: "a dictionary",
    NoneType: "None",
}


def job(
    options_type: Callable[Arguments, Options],
) -> Callable[[Callable[[Options, Progress], Result]], Callable[Arguments, Result]]:
    """Turn `function(options, progress)` into a function with the signature of `options_type`.

    Its docstring must be a summary, then a paragraph that starts with "Returns:".
    """

    def decorate(function: Callable[[Options, Progress], Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def run_job(*args: Any, **kwargs: Any) -> Result:
            progress = kwargs.pop("progress", None) or CONSOLE
            options = create_options(
                *map(_expand_home, args), **{name: _expand_home(kwargs[name]) for name in kwargs}
            )
            try:
                if progress is not CONSOLE:
                    return function(options, progress)
                with show_progress_bar(function.__name__, CONSOLE) as progress:
                    return function(options, progress)
            except (TypeError, AttributeError, ValueError) as error:
                if message := describe_type_error(options):
                    raise InputError(f"{function.__name__} {message}") from error
                raise

        _document_job(run_job, create_options)
        return run_job

    create_options: Any = options_type
    return decorate


def describe_type_error(options: JobOptions) -> str | None:
    """Describe the first value in `options` that has none of its field's types."""
    options_type: type = type(options)
    for field in describe_fields(options_type):
        value = getattr(options, field.name)
        if not any(_has_type(value, expected) for expected in field.types):
            names = [
                _TYPE_NAMES.get(expected, expected.__name__)
                for expected in field.types
                if expected is not str or Path not in field.types
            ]
            return f"got {type(value).__name__} as `{field.name}`. Give {' or '.join(names)}."
    return None


def _has_type(value: object, expected: type) -> bool:
    if issubclass(expected, UnloadedType):  # a layer's reader reports its own type errors
        return expected.__name__ == "LayerLike" or type(value).__module__ != "builtins"
    return isinstance(value, _ACCEPTED_TYPES.get(expected, expected))


def _expand_home(value: object) -> object:
    """Expand a leading ~ if `value` is a path, as pandas does."""
    if isinstance(value, str | Path) and str(value).startswith(("~/", "~\\")):
        return os.path.expanduser(value)
    return value


def _document_job(function: Any, options_type: type) -> None:
    """Give `function` the signature of `options_type`, and a numpydoc docstring."""
    fields = describe_fields(options_type)
    result_type = function.__annotations__["return"]
    annotations = {field.name: field.annotation for field in fields} | {"progress": "Progress"}
    parameters = inspect.signature(options_type).parameters
    function.__annotations__ = annotations | {"return": result_type}
    function.__signature__ = inspect.Signature(
        [parameters[name].replace(annotation=text) for name, text in annotations.items()],
        return_annotation=result_type,
    )
    summary, _, returns = (inspect.getdoc(function) or "").partition("Returns:")
    entries = [_format_entry(f"{f.name} : {_format_type(f)}", f.help) for f in fields]
    entries += [_format_entry("progress : Progress, optional", "Receives progress and warnings.")]
    result_name = getattr(result_type, "__name__", result_type)
    sections = [
        summary.strip(),
        inspect.getdoc(options_type),
        "Parameters\n----------\n" + "\n".join(entries),
        "Returns\n-------\n" + _format_entry(result_name, returns),
    ]
    function.__doc__ = "\n\n".join(filter(None, sections))


def _format_entry(heading: str, text: str) -> str:
    return f"{heading}\n" + textwrap.indent(textwrap.fill(" ".join(text.split()), 92), "    ")


def _format_type(field: FieldInfo) -> str:
    text = field.annotation.removesuffix(" | None")
    if field.choices:
        values = ", ".join(map(repr, CHOICE_LABELS[field.choices]))
        text = text.replace(f"{field.choices.__name__} | str", f"{{{values}}}")
    text = text.replace("LayerLike", "layer").replace("PathLike", "path").replace("|", "or")
    default = field.default.value if isinstance(field.default, Enum) else field.default
    if default is MISSING:
        return text
    is_shown = default != "" and isinstance(default, str | int | float)
    return f"{text}, default {default!r}" if is_shown else f"{text}, optional"
