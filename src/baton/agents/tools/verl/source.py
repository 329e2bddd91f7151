"""A verl tool class. One object serves a run, and each call is created, executed and released."""

import inspect
import uuid
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from copy import deepcopy
from functools import partial
from types import SimpleNamespace
from typing import Any

from baton.agents.tools.caller import Caller
from baton.agents.tools.results import as_text, left_out
from baton.agents.tools.tool import (
    Arguments,
    Failure,
    Result,
    Run,
    Schema,
    Source,
    extra_info,
    failed_start,
    name_of,
)
from baton.errors import DataError
from baton.records import Prompt


def as_schema(schema: Any) -> Schema:
    return schema.model_dump(exclude_unset=True, exclude_none=True)


def as_result(value: Any, origin: str) -> Result:
    """Read `response` or `(response, reward, metrics)`, whose last two may be missing."""
    if not isinstance(value, tuple):
        value = (value,)
    if not 1 <= len(value) <= 3:
        raise TypeError(f"the tool returned {len(value)} values, not (response, reward, metrics)")
    parts: tuple[Any, ...] = (*value, None, None)
    response, reward, metrics = parts[:3]
    if all(hasattr(response, field) for field in ("text", "image", "video")):
        marks = [left_out(kind, origin) for kind in ("image", "video") if getattr(response, kind)]
        text = "".join(marks) + (response.text or "")
    else:
        text = as_text(response) if isinstance(response, dict) else as_text(str(response))
    return Result(text, float(reward or 0), dict(metrics or {}))


class VerlSource(Source):
    def __init__(self, tool: Any, origin: str, caller: Caller) -> None:
        self._tool, self._caller = tool, caller
        self.origin = origin
        self.schemas = [as_schema(tool.tool_schema)]
        self._name = name_of(self.schemas[0])

    def check(self, prompt: Prompt) -> None:
        if extra_info(prompt.columns).get("need_tools_kwargs") and not _tools_kwargs(prompt):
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

    def open(self, prompt: Prompt) -> AbstractAsyncContextManager[Run]:
        # The fields of verl's AgentData that a tool can use to keep an episode's state.
        episode = SimpleNamespace(
            request_id=uuid.uuid4().hex,
            tools_kwargs=deepcopy(_tools_kwargs(prompt)),
            extra_fields={},
            metrics={},
        )
        return nullcontext(partial(self._run, prompt, episode))

    async def _run(self, prompt: Prompt, episode: Any, name: str, arguments: Arguments) -> Result:
        tool, ids = self._tool, []
        given = deepcopy(self._create_kwargs(prompt))
        # Older versions of verl passed each of them by its name.
        named = inspect.signature(tool.create).parameters
        options = {key: given[key] for key in given if key in named} | {"create_kwargs": given}

        async def create() -> None:
            made = await tool.create(**_taken(tool.create, options))
            ids.append(made[0] if isinstance(made, tuple) else made)

        async def execute() -> Any:
            extra = _taken(tool.execute, {"agent_data": episode})
            return await tool.execute(ids[0], arguments, **extra)

        async def release() -> None:
            if ids:
                await tool.release(ids[0])

        try:
            try:
                await self._caller.call(create)
            except Failure as failure:
                raise failed_start(failure, self.origin, prompt) from failure.__cause__
            return await self._caller.call(execute, partial(as_result, origin=self.origin))
        finally:
            await self._caller.clean_up(release, f"release of {self.origin}")


def _tools_kwargs(prompt: Prompt) -> Any:
    return extra_info(prompt.columns).get("tools_kwargs") or {}


def _taken(fn: Any, options: Arguments) -> Arguments:
    parameters = inspect.signature(fn).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return options
    return {key: value for key, value in options.items() if key in parameters}
