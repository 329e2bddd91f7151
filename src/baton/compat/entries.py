"""Dotted keys with their values, and how later ones replace earlier ones."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from baton.compat.keys import decide, is_section, present_name
from baton.errors import ConfigError

Entry = tuple[str, Any]
REMOVED: Any = object()


def merge(entries: Iterable[Entry], notes: list[str]) -> tuple[dict[str, Any], dict[str, str]]:
    """By each key's present name: its last value, and the spelling in which that was given."""
    values: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    for typed, value in entries:
        key = present_name(typed)
        if value is REMOVED:
            below = (f"{key}.", present_name(f"{typed}."))
            values = {k: v for k, v in values.items() if k != key and not k.startswith(below)}
            continue
        if _says_nothing(typed, key, value):
            continue
        if key in values and spellings[key] != typed and (decision := decide(key)):
            if value == decision.default:  # verl's files list both spellings, and users change one
                continue
            if values[key] not in (None, value, decision.default):
                notes.append(f"{typed} replaces {spellings[key]}, which is the same setting.")
        values[key], spellings[key] = value, typed
    return values, {key: spellings[key] for key in values}


def _says_nothing(typed: str, key: str, value: Any) -> bool:
    """verl's files hold null for a section or an older spelling, or fill one in from the other."""
    if isinstance(value, str) and (target := re.match(r"\$\{(?:oc\.select:)?([\w.]+)", value)):
        return target[1] != typed and present_name(target[1]) == key
    if value is None:
        return typed != key or (not decide(key) and is_section(key))
    return bool(value == "???")


def flatten(key: str, value: Any) -> Iterator[Entry]:
    """A mapping is merged into what is there, so an empty one says nothing."""
    if not isinstance(value, Mapping):
        yield key, value
    elif key.count(".") > 32:
        raise ConfigError(f"{key:.80} holds itself, or is nested too deeply.")
    else:
        for name, inner in value.items():
            if name != "_target_":
                yield from flatten(f"{key}.{name}" if key else str(name), inner)


def nest(values: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in values.items():
        *parents, name = key.split(".")
        holder = nested
        for parent in parents:
            if not isinstance(holder.get(parent), dict):
                holder[parent] = {}
            holder = holder[parent]
        holder[name] = value
    return nested
