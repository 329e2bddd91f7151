"""verl's tool files, classes and functions, which load unchanged.

The first part stands in for the names that they import, on a machine without verl, and behaves as
verl's do. The second makes tools of them.
"""

import importlib
import inspect
import os
import re
import sys
import uuid
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from copy import deepcopy
from functools import cached_property, partial
from types import ModuleType
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError
from transformers.utils import get_json_schema

from baton.errors import ConfigError, DataError, suggestion
from baton.images.values import refs_in
from baton.records import Prompt
from baton.support.callables import load_callable
from baton.support.plugins import Parameters
from baton.tools import base
from baton.tools.base import Arguments, CallTool, ToolResult, ToolSource
from baton.tools.executor import ToolExecutor
from baton.tools.functions import FunctionSource
from baton.tools.images import kind_of_media

_KEYS = ("class_name", "config", "tool_schema")
_VARIABLE = re.compile(r"\$\{oc\.env:\s*(\w+)\s*(?:,\s*(['\"]?)([^{}]*?)\2\s*)?\}")


# verl drops every other key of a schema, `items` among them. So do these, and prompts stay equal.
class OpenAIFunctionPropertySchema(BaseModel):
    type: str | list[str]
    description: str | None = None
    enum: list[Any] | None = None


class OpenAIFunctionParametersSchema(BaseModel):
    type: str
    properties: dict[str, OpenAIFunctionPropertySchema]
    required: list[str] = Field(default_factory=list)


class OpenAIFunctionSchema(BaseModel):
    name: str
    description: str
    parameters: OpenAIFunctionParametersSchema = OpenAIFunctionParametersSchema(
        type="object", properties={}
    )
    strict: bool = False


class OpenAIFunctionToolSchema(BaseModel):
    type: str
    function: OpenAIFunctionSchema


class ToolResponse(BaseModel):
    text: str | None = None
    image: list[Any] | None = None
    video: list[Any] | None = None

    def is_empty(self) -> bool:
        return not (self.text or self.image or self.video)

    def is_text_only(self) -> bool:
        return bool(self.text) and not (self.image or self.video)


class BaseTool:
    tool_schema: Any = None

    def __init__(self, config: dict[str, Any], tool_schema: Any) -> None:
        self.config = config
        self.tool_schema = tool_schema or self.get_openai_tool_schema()
        if self.tool_schema is None:
            raise ValueError("it has no tool_schema, and get_openai_tool_schema gives none")
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> Any:
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **_: Any) -> tuple[str, ToolResponse]:
        return instance_id or str(uuid.uuid4()), ToolResponse()

    async def execute(self, instance_id: str, parameters: dict[str, Any], **_: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no execute")

    async def calc_reward(self, instance_id: str, **_: Any) -> float:
        return 0.0

    async def release(self, instance_id: str, **_: Any) -> None:
        pass


class FunctionTool(NamedTuple):
    name: str
    fn: Callable[..., Any]
    tool_schema: OpenAIFunctionToolSchema


# By module too, since one process may load several runs' files.
FUNCTION_TOOL_REGISTRY: dict[tuple[str, str, str], FunctionTool] = {}


def function_tool(name: Any = None, *, schema: Any = None) -> Any:
    def register(fn: Callable[..., Any]) -> Callable[..., Any]:
        called = name if isinstance(name, str) else fn.__name__
        shown = schema
        if shown is None:
            shown = get_json_schema(fn)
            shown["function"]["name"] = called
        entry = FunctionTool(called, fn, OpenAIFunctionToolSchema.model_validate(shown))
        FUNCTION_TOOL_REGISTRY[fn.__module__, fn.__qualname__, called] = entry
        return fn

    return register(name) if callable(name) else register


def rollout_trace_op(fn: Callable[..., Any]) -> Callable[..., Any]:
    return fn


def _as_result(value: Any) -> ToolResult:
    """Read `response` or `(response, reward, metrics)`, whose last two may be missing."""
    value = value if isinstance(value, tuple) else (value,)
    if not 1 <= len(value) <= 3:
        raise TypeError(f"the tool returned {len(value)} values, not (response, reward, metrics)")
    parts: tuple[Any, ...] = (*value, None, None)
    response, reward, metrics = parts[:3]
    if all(hasattr(response, field) for field in ("text", "image", "video")):
        videos = [base.LeftOut("video")] if response.video else []
        images = map(base.image_piece, response.image or ())
        result = ToolResult([*images, *videos, response.text or ""])
    else:
        items = response if isinstance(response, list) else [response]
        is_kept = isinstance(response, dict) or any(map(kind_of_media, items))
        result = base.as_result(response if is_kept else str(response))
    return result._replace(reward=float(reward or 0), metrics=dict(metrics or {}))


class _AgentData:
    """The fields of verl's class that a tool can use to keep an episode's state."""

    def __init__(self, prompt: Prompt) -> None:
        self._prompt, self.request_id = prompt, uuid.uuid4().hex
        self.tools_kwargs = deepcopy(_tools_kwargs(prompt))
        self.extra_fields: dict[str, Any] = {}
        self.metrics: dict[str, Any] = {}

    @cached_property
    def image_data(self) -> list[Any] | None:
        return [image.open() for image in refs_in(self._prompt.content)] or None


class _VerlSource(ToolSource):
    """A verl tool class. One object serves a run; each call is created, executed and released."""

    def __init__(self, tool: Any, origin: str, executor: ToolExecutor) -> None:
        self._tool, self.origin, self._executor = tool, origin, executor
        self.schemas = [tool.tool_schema.model_dump(exclude_unset=True, exclude_none=True)]
        self._name = self.schemas[0]["function"]["name"]

    def check(self, prompt: Prompt) -> None:
        if base.extra_info(prompt.columns).get("need_tools_kwargs") and not _tools_kwargs(prompt):
            raise DataError(
                f"{prompt.origin} sets extra_info.need_tools_kwargs, but has no "
                "extra_info.tools_kwargs. Add them, or unset it."
            )
        self._create_kwargs(prompt)

    def _create_kwargs(self, prompt: Prompt) -> Arguments:
        held, path = _tools_kwargs(prompt), "extra_info.tools_kwargs"
        for key in (self._name, "create_kwargs", None):
            if not isinstance(held, Mapping):
                raise DataError(f"{prompt.origin}: {path} is {held!r:.80}. Make it a mapping.")
            if key:  # Parquet gives None for what only other rows have
                held, path = held.get(key) or {}, f"{path}.{key}"
        return dict(held)

    def open(self, prompt: Prompt) -> AbstractAsyncContextManager[CallTool]:
        return nullcontext(partial(self._run, prompt, _AgentData(prompt)))

    async def _run(
        self, prompt: Prompt, episode: Any, name: str, arguments: Arguments
    ) -> ToolResult:
        tool, ids = self._tool, []
        given = deepcopy(self._create_kwargs(prompt))
        # Older versions of verl passed each of them by its name.
        wanted = Parameters.of(tool.create)
        options = {key: given[key] for key in given if key in wanted.names}

        async def create() -> None:
            made = await tool.create(**wanted.bind(options | {"create_kwargs": given}))
            ids.append(made[0] if isinstance(made, tuple) else made)

        async def execute() -> Any:
            extra = Parameters.of(tool.execute).bind({"agent_data": episode})
            return await tool.execute(ids[0], arguments, **extra)

        async def release() -> None:
            if ids:
                await tool.release(ids[0])

        try:
            with base.starting(self.origin, prompt):
                await self._executor.call(create, bool)
            return await self._executor.call(execute, _as_result)
        finally:
            await self._executor.clean_up(release, f"release of {self.origin}")


def _tools_kwargs(prompt: Prompt) -> Any:
    return base.extra_info(prompt.columns).get("tools_kwargs") or {}


def functions_of(module: ModuleType, path: str, executor: ToolExecutor) -> list[ToolSource]:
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
        _function(entry, f"{path}:{entry.fn.__name__}", executor)
        for entry in sorted(entries, key=lambda entry: entry.name)
    ]


def source_of(fn: Any, origin: str, executor: ToolExecutor) -> ToolSource | None:
    """The source for `fn`, if it is one of verl's kinds."""
    if isinstance(fn, type) and hasattr(fn, "get_openai_tool_schema"):
        return _built(fn, {}, None, origin, executor)
    entry = next((entry for entry in _registered() if entry.fn is fn), None)
    return None if entry is None else _function(entry, origin, executor)


def class_of(entry: Any, where: str, executor: ToolExecutor) -> ToolSource:
    """The source for an entry of verl's tool YAML."""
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
    return _built(kind, config, schema, f"{name} ({where})", executor)


def _built(
    kind: Any, config: dict[str, Any], schema: Any, origin: str, executor: ToolExecutor
) -> ToolSource:
    try:
        return _VerlSource(kind(config=config, tool_schema=schema), origin, executor)
    except Exception as error:
        raise ConfigError(
            f"{origin} could not be made as a verl tool: {base.describe(error)}\nCheck its config "
            "and tool_schema in verl's tool YAML."
        ) from error


def _registered() -> list[Any]:
    """The marked functions, in a real verl's registry if a tool's file has imported that."""
    module = sys.modules.get("verl.tools.function_tool", sys.modules[__name__])
    return list(module.FUNCTION_TOOL_REGISTRY.values())


def _function(entry: Any, origin: str, executor: ToolExecutor) -> ToolSource:
    schema = entry.tool_schema.model_dump(exclude_unset=True, exclude_none=True)
    name = schema["function"]["name"]
    return FunctionSource(entry.fn, name, origin, executor, _as_result, schema)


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
