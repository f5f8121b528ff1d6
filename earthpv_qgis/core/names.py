"""Normalisation and matching of feature names. A name is a label, never an identifier."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pandas as pd
import shapely

from .arrays import GeometryArray


def format_names(values: Iterable[object]) -> list[str]:
    """Return `values` as text: "" for NULL, and "7" for the 7.0 of a column that has NULLs."""
    normalised = (int(v) if isinstance(v, float) and v.is_integer() else v for v in values)
    return ["" if pd.isna(value) is True else str(value).strip() for value in normalised]


def make_names_unique(names: Sequence[str], geometries: GeometryArray) -> list[str]:
    """Number duplicate `names` from west to east, independently of the input order."""
    counts, used, result = Counter(names), set(names), list(names)
    west, south = np.nan_to_num(shapely.bounds(geometries).reshape(-1, 4)[:, :2].T).round(5)
    suffixes: Counter[str] = Counter()
    for row in np.lexsort((south, west)):
        name = names[row]
        while name and counts[name] > 1 and result[row] in used:
            suffixes[name] += 1
            result[row] = f"{name} ({suffixes[name]})"
        used.add(result[row])
    return result


def normalise_name(name: str) -> str:
    """Drop case, punctuation and leading zeros from `name`; keep vowel signs and number breaks."""
    text = unicodedata.normalize("NFKC", name).casefold()
    letters = "".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in text)
    return re.sub(r"\d+", lambda digits: f"#{int(digits[0][:99])}", letters).replace(" ", "")


def _strip_accents(name: str) -> str:
    return normalise_name(re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name)))


def build_name_matcher(names: Sequence[str]) -> Callable[[str], list[str]]:
    """Return a lookup of `names` by exact text, else normalised text, else unaccented text."""
    keys: list[Callable[[str], str]] = [str.strip, normalise_name, _strip_accents]
    indexes: list[dict[str, list[str]]] = [{} for _ in keys]
    for key, index in zip(keys, indexes, strict=True):
        for name in names:
            for variant in {name, re.sub(r" \(\d+\)$", "", name)}:
                index.setdefault(key(variant), []).append(name)

    def match(text: str) -> list[str]:
        matches = (index.get(key(text)) for key, index in zip(keys, indexes, strict=True))
        return next(filter(None, matches), []) if normalise_name(text) else []

    return match
