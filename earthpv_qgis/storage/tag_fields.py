"""OpenStreetMap tags from the fields of a layer, however they are named or packed."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

PACKED_FIELDS = ("other_tags", "all_tags", "tags", "osm_tags", "source_tags", "properties")
"""Names of the fields that hold many tags."""
_PAIR = re.compile(r"""(["'])((?:\\.|(?!\1).)+)\1\s*(?:=>|:)\s*(["'])((?:\\.|(?!\3).)*)\3""")
_BARE_PAIR = re.compile(r"([\w:]+)\s*=>?\s*([^,|\n]*?)\s*(?=[,|\n]|;\s*[\w:]+\s*=|$)")
_PREFIX = re.compile(r"^((tags?|properties)[./_:](?=.))+")
_MAX_NESTING = 3


@lru_cache(4096)
def normalize_key(name: str) -> str:
    """Return one key for generator:source, GENERATOR_SOURCE and tags/generator:source."""
    return re.sub(r"\W", "_", _strip_prefix(name))


def unpack_tags(fields: Mapping[str, object]) -> dict[str, str]:
    """Return the text values of `fields` as tags, expanding those in PACKED_FIELDS."""
    return _flatten_tags(fields.items(), _MAX_NESTING)


def _flatten_tags(pairs: Iterable[tuple[str, object]], levels: int) -> dict[str, str]:
    tags: dict[str, str] = {}
    for key, value in pairs:
        name = _strip_prefix(key)
        if name in PACKED_FIELDS and levels:
            tags.update(_flatten_tags(_parse_pairs(value), levels - 1))
        elif text := _to_text(value):
            # Packed keys are OpenStreetMap's own, in which case matters.
            tags[name if levels == _MAX_NESTING else key] = text
    return tags


@lru_cache(4096)
def _strip_prefix(name: str) -> str:
    return _PREFIX.sub("", name.strip().lower())


def _to_text(value: object) -> str:
    if isinstance(value, bytes):
        value = value.decode("utf-8", "replace")
    return value.strip() if isinstance(value, str) else ""


def _parse_pairs(packed: object) -> list[tuple[str, object]]:
    """Parse `packed` as JSON, hstore or key=value text, a mapping, or a list of pairs."""
    if isinstance(packed, str | bytes):
        text = _to_text(packed)
        try:
            packed = json.loads(text)
        except (ValueError, RecursionError):
            quoted = [(key, value) for _, key, _, value in _PAIR.findall(text)]
            return quoted or _BARE_PAIR.findall(text)
    if isinstance(packed, Mapping):
        packed = packed.items()
    if isinstance(packed, str) or not isinstance(packed, Iterable):
        return []
    pairs = [list(pair.values()) if isinstance(pair, Mapping) else pair for pair in packed]
    pairs = [pair for pair in pairs if isinstance(pair, list | tuple) and len(pair) == 2]
    return [(str(key), value) for key, value in pairs]
