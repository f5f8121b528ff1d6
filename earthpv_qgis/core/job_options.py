"""Declares a job's options once, for its Python function and its Processing algorithm.

A job's options are a frozen dataclass. Each field has a type, a default, a docstring, and an
`Option` in `Annotated` if Processing offers it. Declaring them imports no third-party package.
"""

from __future__ import annotations

import ast
import builtins
import inspect
import sys
from collections.abc import Sequence
from dataclasses import KW_ONLY, MISSING, InitVar, dataclass, fields, replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import ModuleType, SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, TypeAlias, get_args, get_origin, get_type_hints

from .console import CONSOLE
from .enums import Choice
from .progress import Progress

PathLike: TypeAlias = Path | str
ParameterType: TypeAlias = Literal[
    "boolean", "integer", "number", "text", "choice", "choices", "field",
    "file", "files", "directory", "layer", "footprints", "band", "aerial", "composite", "imagery",
    "sink", "output_directory", "output_file", "output_raster", "output_vector",
]  # fmt: skip
"""`provider.parameters` maps each to its Processing parameters."""

_INFERRED_TYPES = {
    "LayerLike": "layer", "bool": "boolean", "int": "integer", "float": "number", "str": "text",
}  # fmt: skip


@dataclass(frozen=True)
class Option:
    """How Processing presents a field. Attributes that are left empty come from the field."""

    label: str
    type: ParameterType | None = None
    """Inferred for LayerLike, bool, int, float, str and Choice enums."""
    help: str = ""
    """The help of an option that several jobs share. A field's docstring overrides it."""
    _: KW_ONLY
    name: str = ""
    default: object = None
    required: bool | None = None
    advanced: bool = False
    limits: tuple[float, float] = 0, 2**31 - 1
    """The range of a number in Processing. In Python the job checks its own arguments."""
    geometry: Literal["polygon", "any", "optional"] = "polygon"
    choices: builtins.type[Choice] | None = None
    parent: str = ""
    """The layer parameter that a "field" belongs to."""
    file_filter: str = ""
    study_path: str = ""
    """The path in the dock's study that the Toolbox's dialog is prefilled with."""


@dataclass(frozen=True)
class JobOptions:
    """The base of every job's options. `progress` is passed to the job, and is not stored."""

    _: KW_ONLY
    progress: InitVar[Progress | None] = CONSOLE


class UnloadedType:
    """The base of placeholders for types that are imported only for type checkers."""


@dataclass(frozen=True)
class FieldInfo:
    """A field of a `JobOptions` subclass, with its annotation and docstring resolved."""

    name: str
    annotation: str
    types: tuple[type, ...]
    """The members of the annotation's union, without their type arguments."""
    choices: type[Choice] | None
    default: object
    help: str
    option: Option | None


@cache
def describe_fields(options_type: type) -> tuple[FieldInfo, ...]:
    """Return the fields of `options_type`, each with a fully populated `Option` or None."""
    module = sys.modules[options_type.__module__]
    namespace, sources = _parse_module(module)
    annotations = SimpleNamespace(__annotations__={f.name: f.type for f in fields(options_type)})
    hints = get_type_hints(annotations, namespace, include_extras=True)
    described = []
    for field in fields(options_type):
        hint = hints[field.name]
        hint, option = get_args(hint) if get_origin(hint) is Annotated else (hint, None)
        annotation, docstring = sources[options_type.__name__, field.name]
        members = get_args(hint) if isinstance(hint, UnionType) else (hint,)
        info = FieldInfo(
            name=field.name,
            annotation=annotation,
            types=tuple(get_origin(member) or member for member in members),
            choices=_find_choices(hint),
            default=field.default,
            help=docstring or (option.help if option else ""),
            option=None,
        )
        described.append(replace(info, option=_populate_option(option, info)) if option else info)
    return tuple(described)


def _populate_option(option: Option, field: FieldInfo) -> Option:
    """Fill the attributes that `option` leaves empty from `field`."""
    inferred: Any = _INFERRED_TYPES.get(field.types[0].__name__)
    if field.choices:
        inferred = "choices" if Sequence in field.types else "choice"
    is_required = field.default is MISSING
    default = None if is_required or field.default == "" else field.default
    return replace(
        option,
        type=option.type or inferred,
        help=field.help.partition("\n\n")[0],
        name=option.name or field.name.upper(),
        default=default if option.default is None else option.default,
        required=is_required if option.required is None else option.required,
        choices=field.choices,
    )


def _find_choices(hint: object) -> type[Choice] | None:
    if arguments := get_args(hint):
        return next(filter(None, map(_find_choices, arguments)), None)
    return hint if isinstance(hint, type) and issubclass(hint, Choice) else None


@cache
def _parse_module(
    module: ModuleType,
) -> tuple[dict[str, object], dict[tuple[str, str], tuple[str, str]]]:
    """Return the namespace for annotations, and (type, docstring) by (class, field) name.

    Python discards attribute docstrings, so they are read from the source of `module`.
    """
    placeholders: dict[str, object] = {}
    sources = {}
    for node in ast.walk(ast.parse(inspect.getsource(module))):
        if isinstance(node, ast.alias):
            placeholders[node.name] = type(node.name, (UnloadedType,), {})
        elif isinstance(node, ast.ClassDef):
            for field, following in pairwise([*node.body, None]):
                if isinstance(field, ast.AnnAssign):
                    sources[node.name, ast.unparse(field.target)] = _parse_field(field, following)
    return placeholders | vars(module), sources


def _parse_field(field: ast.AnnAssign, following: ast.stmt | None) -> tuple[str, str]:
    annotation: Any = field.annotation
    if ast.unparse(annotation).startswith("Annotated["):
        annotation = annotation.slice.elts[0]
    docstring = ast.literal_eval(following.value) if isinstance(following, ast.Expr) else ""
    return ast.unparse(annotation), inspect.cleandoc(docstring)
