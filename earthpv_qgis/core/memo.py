"""Memoization in memory, keyed by the content of a computation's varying inputs."""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np
import pandas as pd
import shapely

from .progress import Progress

Value = TypeVar("Value")


class Memo:
    """Values that depend only on their `inputs`, and on what is constant for the memo's lifetime.

    Callers must not modify a value. A memo is used by one thread at a time.
    """

    def __init__(self, is_enabled: bool = True) -> None:
        self._is_enabled = is_enabled
        self._slots: dict[Hashable, dict[bytes, object]] = {}

    def get_value(
        self, slot: Hashable, compute: Callable[[], Value], *inputs: object, max_count: int = 1
    ) -> Value:
        """Return `compute()`, or its earlier result for `slot` and `inputs` of the same content.

        A slot keeps its `max_count` most recently used values, which bounds the memory.
        """
        if not self._is_enabled:
            return compute()
        values, key = self._slots.setdefault(slot, {}), hash_content(inputs)
        values[key] = values.pop(key) if key in values else compute()
        for old_key in list(values)[:-max_count]:
            del values[old_key]
        return cast(Value, values[key])

    def get_logged_value(
        self, slot: Hashable, compute: Callable[[Progress], Value], progress: Progress
    ) -> Value:
        """Like `get_value`, and send the messages of `compute` to `progress` on every call."""

        def compute_with_log() -> tuple[Value, list[tuple[str, str]]]:
            log: list[tuple[str, str]] = []

            def record_message(level: str, message: str) -> None:
                log.append((level, message))

            say, warn = partial(record_message, "say"), partial(record_message, "warn")
            return compute(replace(progress, say=say, warn=warn)), log

        value, log = self.get_value(slot, compute_with_log)
        for level, message in log:
            getattr(progress, level)(message)
        return value

    def clear(self) -> None:
        self._slots = {}


NO_MEMO = Memo(is_enabled=False)


def hash_content(value: object) -> bytes:
    """Hash nested records, collections, tables, arrays, geometries and scalars exactly."""
    hasher = hashlib.sha256()
    for chunk in _serialize_content(value):
        hasher.update(len(chunk).to_bytes(8, "little"))
        hasher.update(chunk)
    return hasher.digest()


def _serialize_content(value: Any) -> Iterator[bytes]:
    yield type(value).__name__.encode()
    if isinstance(value, np.ndarray):
        yield f"{value.dtype} {value.shape}".encode()
        if value.dtype != object:
            yield value.tobytes()
        elif shapely.is_valid_input(value).all():
            yield from (wkb or b"" for wkb in shapely.to_wkb(value.ravel()))
        else:
            yield from _serialize_content(value.tolist())
    elif isinstance(value, pd.DataFrame):
        yield from _serialize_content(dict(value.items()))
    elif isinstance(value, pd.Series):
        yield from _serialize_content([value.index.to_numpy(), value.to_numpy()])
    elif isinstance(value, shapely.Geometry):
        yield value.wkb
    elif is_dataclass(value):
        yield from _serialize_content([getattr(value, each.name) for each in fields(value)])
    elif isinstance(value, Mapping):
        yield from _serialize_content(list(value.items()))
    elif isinstance(value, list | tuple):
        yield str(len(value)).encode()
        for item in value:
            yield from _serialize_content(item)
    elif value is None or isinstance(value, str | int | float | np.generic):
        yield ascii(value).encode()
    else:
        raise TypeError(f"cannot hash the content of a {type(value).__name__}")
