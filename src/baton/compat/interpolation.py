"""OmegaConf's `${...}`, as far as verl's configs and scripts use it."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from baton.compat.overrides import parse_value
from baton.errors import ConfigError

Lookup = Callable[[str], Any]  # raises KeyError


def resolve(value: Any, key: str, lookup: Lookup) -> Any:
    """`value` is that of `key`. A text that is one interpolation keeps its target's type."""
    if isinstance(value, list):
        return [resolve(item, key, lookup) for item in value]
    if isinstance(value, dict):
        return {name: resolve(item, f"{key}.{name}", lookup) for name, item in value.items()}
    if not isinstance(value, str) or "${" not in value:
        return value
    before, _, rest = value.partition("${")
    if before.endswith("\\"):
        return f"{before[:-1]}${{{resolve(rest, key, lookup)}"
    depth, end = 1, 0
    while depth and end < len(rest):
        depth += (rest[end] == "{") - (rest[end] == "}")
        end += 1
    if depth:
        raise ConfigError(f"{key} has a ${{ that is not closed. For plain text, write \\${{.")
    found, after = _evaluate(rest[: end - 1].strip(), key, lookup), rest[end:]
    return f"{before}{found}{resolve(after, key, lookup)}" if before or after else found


def _evaluate(body: str, key: str, lookup: Lookup) -> Any:
    def text(part: str) -> str:
        return str(resolve(part.strip(), key, lookup))

    def target(part: str) -> Any:
        path = text(part)
        name = path.lstrip(".")
        if dots := len(path) - len(name):
            name = ".".join([*key.split(".")[:-dots], name])
        return lookup(name)

    def typed(part: str) -> Any:
        with suppress(ValueError):
            return resolve(parse_value(part), key, lookup)
        return text(part)

    resolver, colon, arguments = body.partition(":")
    first, comma, default = arguments.partition(",")
    if not colon or "${" in resolver:
        with suppress(KeyError):
            return target(body)
        cause = "which is not set. Set that key. If it is the shell's, use double quotes"
    elif resolver == "oc.select":
        with suppress(KeyError):
            return target(first)
        return typed(default) if comma else None
    elif resolver in ("oc.env", "env"):
        if text(first) in os.environ:
            return os.environ[text(first)]
        if comma:
            return None if (fallback := typed(default)) is None else str(fallback)
        cause = "but that environment variable is not set. Export it"
    elif resolver == "oc.decode":
        return typed(text(arguments))
    elif resolver == "now":
        return time.strftime(text(arguments))
    elif body == "hydra:runtime.cwd":
        return str(Path.cwd())
    else:
        cause = "but the only resolvers are oc.env, oc.select, oc.decode and now. Give the value"
    raise ConfigError(f"{key} refers to ${{{body}}}, {cause}.")
