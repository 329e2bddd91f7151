"""Find verl's tools in its YAML's entries and in a file of `@function_tool`s."""

import importlib
import inspect
import os
import re
import sys
from collections.abc import Mapping
from functools import partial
from types import ModuleType
from typing import Any

from pydantic import ValidationError

from baton.agents.tools.caller import Caller
from baton.agents.tools.functions import FunctionSource
from baton.agents.tools.results import describe
from baton.agents.tools.tool import Source, name_of
from baton.agents.tools.verl.source import VerlSource, as_result, as_schema
from baton.config.callables import load_callable
from baton.errors import ConfigError, suggestion

_KEYS = ("class_name", "config", "tool_schema")
_VARIABLE = re.compile(r"\$\{oc\.env:\s*(\w+)\s*(?:,\s*(['\"]?)([^{}]*?)\2\s*)?\}")


def functions_of(module: ModuleType, path: str, caller: Caller) -> list[Source]:
    """The marked functions that `module` defines or imports, by name, which is verl's order."""
    held = list(vars(module).values())
    homes = {module.__name__, *(value.__name__ for value in held if inspect.ismodule(value))}
    entries = [
        entry
        for entry in _registered()
        if entry.fn.__module__ in homes or any(entry.fn is value for value in held)
    ]
    if not entries:
        own = [v for v in held if getattr(v, "__module__", None) == module.__name__]
        names = [v.__name__ for v in own if inspect.isfunction(v) or inspect.isclass(v)]
        raise ConfigError(
            f"tools.use is {path}, which has no function marked with verl's @function_tool. Name "
            f"each tool as {path}:NAME. It defines: {', '.join(names) or 'nothing'}."
        )
    return [
        _function(entry, f"{path}:{entry.fn.__name__}", caller)
        for entry in sorted(entries, key=lambda entry: entry.name)
    ]


def source_of(fn: Any, origin: str, caller: Caller) -> Source | None:
    """The source for `fn`, if it is one of verl's kinds."""
    if isinstance(fn, type) and hasattr(fn, "get_openai_tool_schema"):
        return _built(fn, {}, None, origin, caller)
    entry = next((entry for entry in _registered() if entry.fn is fn), None)
    return None if entry is None else _function(entry, origin, caller)


def class_of(entry: Any, where: str, caller: Caller) -> Source:
    if not isinstance(entry, Mapping) or not isinstance(name := entry.get("class_name"), str):
        raise ConfigError(f"{where} has no class_name. Give one, as package.module.Class.")
    for key in entry:
        if key not in _KEYS:
            raise ConfigError(
                f"{where} has the unknown key {key}.{suggestion(str(key), _KEYS)} "
                f"The keys are {', '.join(_KEYS)}."
            )
    entry = _resolved(entry, where)
    config = entry.get("config") or {}
    if not isinstance(config, dict) or config.get("type", "native") != "native":
        raise ConfigError(
            f"{where} needs a config whose type is native. For MCP servers, put their "
            "mcpServers file in tools.use."
        )
    schema = entry.get("tool_schema")
    if schema is not None:
        try:
            schemas = importlib.import_module("verl.tools.schemas")
            schema = schemas.OpenAIFunctionToolSchema.model_validate(schema)
        except ValidationError as error:
            problem = error.errors()[0]
            path = ".".join(map(str, ("tool_schema", *problem["loc"])))
            raise ConfigError(f"{where}: {path}: {problem['msg']}. Correct it there.") from None
    target = name if ":" in name else ":".join(name.rsplit(".", 1))
    try:
        kind = load_callable(target, f"The class_name of {where}")
    except ConfigError as error:
        if not name.startswith("verl."):
            raise
        raise ConfigError(
            f"{error}\nbaton has none of verl's own tools. Install verl, or copy that class into "
            "a module of yours."
        ) from None
    return _built(kind, config, schema, f"{name} ({where})", caller)


def _built(kind: Any, config: dict[str, Any], schema: Any, origin: str, caller: Caller) -> Source:
    try:
        return VerlSource(kind(config=config, tool_schema=schema), origin, caller)
    except Exception as error:
        raise ConfigError(
            f"{origin} could not be made as a verl tool: {describe(error)}\nCheck its config and "
            "tool_schema in verl's tool YAML."
        ) from error


def _registered() -> list[Any]:
    """Nothing is marked unless a tool's file has imported the decorator."""
    for name in ("verl.tools.function_tool", "baton.agents.tools.verl.api"):
        if name in sys.modules:
            return list(sys.modules[name].FUNCTION_TOOL_REGISTRY.values())
    return []


def _function(entry: Any, origin: str, caller: Caller) -> Source:
    schema = as_schema(entry.tool_schema)
    read = partial(as_result, origin=origin)
    return FunctionSource(entry.fn, name_of(schema), origin, caller, read, schema)


def _resolved(value: Any, where: str) -> Any:
    """Fill in OmegaConf's `${oc.env:NAME}` and `${oc.env:NAME,default}`."""
    if isinstance(value, Mapping):
        return {key: _resolved(item, where) for key, item in value.items()}
    if isinstance(value, list):
        return [_resolved(item, where) for item in value]
    if not isinstance(value, str):
        return value
    if re.search(r"(?<!\\)\$\{", _VARIABLE.sub("", value)):
        raise ConfigError(
            f"{where} has {value!r:.80}, but only ${{oc.env:NAME}} is filled in. Write the value "
            "itself, or \\${ for those characters."
        )

    def fill(match: re.Match[str]) -> str:
        found = os.environ.get(match[1], match[3])
        if found is None:
            raise ConfigError(f"{where} reads {match[1]}, which is not set. Export it.")
        return found

    whole = _VARIABLE.fullmatch(value)
    if whole and whole[1] not in os.environ and whole.group(2, 3) == ("", "null"):
        return None
    return _VARIABLE.sub(fill, value).replace("\\${", "${")
