"""Loads the tools that an item of `tools.use` names: functions, classes, servers, verl's files."""

import json
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from baton.config import yaml_io
from baton.errors import ConfigError
from baton.support.callables import _load_file, load_callable, located
from baton.support.plugins import extra_command
from baton.support.verl_modules import standing_in_for_verl
from baton.tools.base import ToolSource
from baton.tools.executor import ToolExecutor
from baton.tools.functions import ClassSource, FunctionSource
from baton.tools.mcp_config import read_server
from baton.tools.python import PYTHON, PythonSource


class ToolLoader:
    """Makes the sources of tools. What must be closed at the end of the run goes on `stack`."""

    def __init__(self, timeout_s: float, stack: ExitStack) -> None:
        self._stack, self._executor = stack, ToolExecutor(timeout_s)
        stack.enter_context(standing_in_for_verl())
        stack.callback(self._executor.close)

    def load(self, item: Any) -> list[ToolSource]:
        if isinstance(item, Mapping):
            return self._mapping(item, "tools.use")
        if not isinstance(item, str):
            return [self._callable(item, "")]
        if item == PYTHON:
            return self._python({})
        if item.startswith(("http://", "https://")):
            return self._server({"url": item}, "tools.use")
        if item.lower().endswith((".yaml", ".yml", ".json")):
            return self._mapping(read_tool_file(item), item)
        if item.endswith(".py"):
            module = _load_file(located(item).resolve(), f"tools.use is {item}")
            return _verl().functions_of(module, item, self._executor)
        return [self._callable(load_callable(item, "tools.use"), item)]

    def _callable(self, fn: Callable[..., Any], origin: str) -> ToolSource:
        inner = fn.func if isinstance(fn, partial) else fn
        name = getattr(inner, "__name__", type(inner).__name__)
        origin = origin or getattr(inner, "__qualname__", name)
        # No function is marked unless a tool's file has imported verl's decorator.
        is_imported = "verl" in sys.modules or "baton.tools.verl" in sys.modules
        may_be_verls = is_imported or hasattr(fn, "get_openai_tool_schema")
        if may_be_verls and (source := _verl().source_of(fn, origin, self._executor)):
            return source
        if isinstance(inner, type):
            return ClassSource(fn, origin, self._executor)
        return FunctionSource(fn, name, origin, self._executor)

    def _mapping(self, held: Any, where: str) -> list[ToolSource]:
        keys = held if isinstance(held, Mapping) else {}
        if list(keys) == [PYTHON]:
            return self._python({} if keys[PYTHON] is None else keys[PYTHON])
        if "command" in keys or "url" in keys:
            return self._server(held, where)
        if "class_name" in keys:
            return [_verl().class_of(held, where, self._executor)]
        if "mcpServers" in keys and "tools" in keys:
            raise ConfigError(f"{where} has both mcpServers and tools. Make them two items.")
        if isinstance(servers := keys.get("mcpServers"), Mapping) and servers:
            found = [self._server(servers[name], f"{where}, server {name}") for name in servers]
            return [source for sources in found for source in sources]
        if isinstance(entries := keys.get("tools"), list) and entries:
            return [
                _verl().class_of(entry, f"{where}, tool {n}", self._executor)
                for n, entry in enumerate(entries, 1)
            ]
        raise ConfigError(
            f"{where} names no tools. Give verl's list under `tools`, MCP servers under "
            "`mcpServers`, or one server's `command` or `url`."
        )

    def _python(self, options: Any) -> list[ToolSource]:
        source = PythonSource(options, self._executor.timeout_s)
        self._stack.callback(source.close)
        return [source]

    def _server(self, held: Any, where: str) -> list[ToolSource]:
        settings = read_server(held, where)
        if settings.disabled:
            return []
        try:
            from baton.tools.mcp_client import McpSource
        except ImportError as error:
            raise ConfigError(
                f"{where} is an MCP server, which needs version 2.4 or later of the MCP SDK "
                f"({error}). Run: {extra_command('mcp')}"
            ) from None
        source = McpSource(settings, self._executor.timeout_s)
        self._stack.callback(source.close)
        source.start()
        return [source]


def read_tool_file(name: str) -> Any:
    try:
        data = located(name).read_bytes()
    except OSError as error:
        raise ConfigError(
            f"tools.use is {name}, but that cannot be read: {error.strerror}. Give the path in "
            "full, or from the working directory."
        ) from None
    if not name.lower().endswith(".json"):
        return yaml_io.parse(data, name)
    try:
        return json.loads(data, object_pairs_hook=_once_each)
    except ValueError as error:
        raise ConfigError(f"{name} is not valid JSON in UTF-8: {error}.") from None


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON would keep the last of two servers with one name."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key} appears twice; keep one")
    return dict(pairs)


def _verl() -> Any:
    from baton.tools import verl  # only for a run that has one of verl's tools

    return verl
