"""Find the tools that an item of `tools.use` names."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from baton.agents.tools.caller import Caller
from baton.agents.tools.classes import ClassSource
from baton.agents.tools.functions import FunctionSource
from baton.agents.tools.mcp.settings import read_server
from baton.agents.tools.tool import Source
from baton.agents.tools.verl import loading as verl
from baton.agents.tools.verl.imports import stand_ins
from baton.config import yaml_io
from baton.config.callables import _load_file, load_callable
from baton.errors import ConfigError
from baton.support.plugins import extra_command


class Loader:
    def __init__(self, timeout_s: float, stack: ExitStack) -> None:
        """What must be closed at the end of the run goes on `stack`."""
        self._stack = stack
        self._caller = Caller(timeout_s)
        stack.enter_context(stand_ins())
        stack.callback(self._caller.close)

    def load(self, item: Any) -> list[Source]:
        if isinstance(item, Mapping):
            return self._mapping(item, "tools.use")
        if not isinstance(item, str):
            return [self._callable(item, "")]
        if item.startswith(("http://", "https://")):
            return self._server({"url": item}, "tools.use")
        if item.lower().endswith((".yaml", ".yml", ".json")):
            return self._mapping(_read(item), item)
        if item.endswith(".py"):
            module = _load_file(Path(item).expanduser().resolve(), f"tools.use is {item}")
            return verl.functions_of(module, item, self._caller)
        return [self._callable(load_callable(item, "tools.use"), item)]

    def _callable(self, fn: Callable[..., Any], origin: str) -> Source:
        inner = fn.func if isinstance(fn, partial) else fn
        name = getattr(inner, "__name__", type(inner).__name__)
        origin = origin or getattr(inner, "__qualname__", name)
        if source := verl.source_of(fn, origin, self._caller):
            return source
        if isinstance(inner, type):
            return ClassSource(fn, origin, self._caller)
        return FunctionSource(fn, name, origin, self._caller)

    def _mapping(self, held: Any, where: str) -> list[Source]:
        keys = held if isinstance(held, Mapping) else {}
        if "command" in keys or "url" in keys:
            return self._server(held, where)
        if "class_name" in keys:
            return [verl.class_of(held, where, self._caller)]
        if "mcpServers" in keys and "tools" in keys:
            raise ConfigError(f"{where} has both mcpServers and tools. Make them two items.")
        if isinstance(servers := keys.get("mcpServers"), Mapping) and servers:
            return [
                source
                for name, server in servers.items()
                for source in self._server(server, f"{where}, server {name}")
            ]
        if isinstance(entries := keys.get("tools"), list) and entries:
            return [
                verl.class_of(entry, f"{where}, tool {n}", self._caller)
                for n, entry in enumerate(entries, 1)
            ]
        raise ConfigError(
            f"{where} names no tools. Give verl's list under `tools`, MCP servers under "
            "`mcpServers`, or one server's `command` or `url`."
        )

    def _server(self, held: Any, where: str) -> list[Source]:
        settings = read_server(held, where)
        if settings.disabled:
            return []
        try:
            from baton.agents.tools.mcp.source import ServerSource
        except ImportError as error:
            raise ConfigError(
                f"{where} is an MCP server, which needs version 2.4 or later of the MCP SDK "
                f"({error}). Run: {extra_command('mcp')}"
            ) from None
        source = ServerSource(settings, self._caller.timeout_s)
        self._stack.callback(source.close)
        source.start()
        return [source]


def _read(name: str) -> Any:
    try:
        data = Path(name).expanduser().read_bytes()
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
