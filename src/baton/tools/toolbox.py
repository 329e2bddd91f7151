"""A run's tools, loaded once, and each episode's calls to them."""

import logging
import math
import re
import traceback
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, ExitStack
from copy import deepcopy
from itertools import groupby
from numbers import Real
from typing import Any, Self, TypeVar

from baton.config.sections.rollout import ToolsConfig
from baton.errors import ConfigError, DataError, suggestion
from baton.images import ImageRef
from baton.records import Message, Prompt
from baton.support.aio import gather
from baton.support.retry import backoff, retry_async
from baton.support.secrets import hide_known
from baton.tools.base import (
    CallTool,
    LeftOut,
    Piece,
    ToolError,
    ToolResult,
    ToolSchema,
    ToolSource,
    as_text,
    extra_info,
)
from baton.tools.formats import MALFORMED, ToolCall, checked, printable
from baton.tools.images import CheckSize
from baton.tools.loading import ToolLoader

logger = logging.getLogger(__name__)
T = TypeVar("T")

_NAME = re.compile(r"[\w.:/-]+")
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 30.0
# Every episode has every one, so that their means are over all episodes.
_FAILURES = ("malformed", "unknown", "bad_arguments", "errors", "timeouts", "skipped")
_COUNTS = ("calls", *_FAILURES, "truncated", "retries")


class Toolbox:
    """The tools that `tools.use` names. Entering loads them and starts their servers."""

    def __init__(self, config: ToolsConfig) -> None:
        self._config = config
        self._sources: dict[str, ToolSource] = {}
        self._schemas: dict[str, ToolSchema] = {}
        self._logged: set[tuple[str, str]] = set()

    def __enter__(self) -> Self:
        self._sources, self._schemas = {}, {}
        with ExitStack() as stack:
            if (use := self._config.use) is not None:
                loader = ToolLoader(self._config.timeout_s, stack)
                for item in use if isinstance(use, list) else [use]:
                    for source in loader.load(item):
                        for schema in source.schemas:
                            self._add(schema, source)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _add(self, schema: ToolSchema, source: ToolSource) -> None:
        name = schema["function"]["name"]
        if name in self._sources:
            raise ConfigError(
                f"tools.use has two tools called {name}, from {self._sources[name].origin} and "
                f"from {source.origin}. Rename one, or leave one out."
            )
        if name == MALFORMED or not _NAME.fullmatch(name):
            raise ConfigError(
                f"tools.use has a tool called {name}, from {source.origin}, and a model cannot "
                "call it by that name. Define it with def, under another."
            )
        self._sources[name], self._schemas[name] = source, schema

    @property
    def names(self) -> list[str]:
        return list(self._sources)

    @property
    def urls(self) -> list[str]:
        """One for each tool that a server runs which baton has not started."""
        return [source.url for source in self._sources.values() if source.url]

    @property
    def columns(self) -> set[str]:
        """The names by which the tools take a row's columns."""
        return {name for each in self._sources.values() for name in ("extra_info", *each.columns)}

    def schemas_for(self, columns: Mapping[str, Any]) -> list[ToolSchema]:
        """The schemas that the prompt of the row with these columns shows."""
        return [deepcopy(self._schemas[name]) for name in self._selected(columns)]

    def check(self, prompts: Iterable[Prompt]) -> None:
        """Raise DataError for the first row that lacks something which its tools need."""
        for prompt in prompts if self._sources else ():
            for source in dict.fromkeys(self._tools_for(prompt).values()):
                source.check(prompt)

    def runner(self, prompt: Prompt, check_size: CheckSize = None) -> "ToolRunner":
        """One episode's tools, to enter with `async with`."""
        return ToolRunner(self._tools_for(prompt), prompt, self._config, self._logged, check_size)

    def _tools_for(self, prompt: Prompt) -> dict[str, ToolSource]:
        try:
            return {name: self._sources[name] for name in self._selected(prompt.columns)}
        except DataError as error:
            raise DataError(f"{prompt.origin}: {error}") from None

    def _selected(self, columns: Mapping[str, Any]) -> list[str]:
        names = extra_info(columns).get("tool_selection")
        if not self._sources or not names:  # an empty list means all in verl too
            return list(self._sources)
        if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in names):
            raise DataError(
                f"extra_info.tool_selection is {names!r:.80}. Make it a list of tools' names."
            )
        for name in names:
            if name not in self._sources:
                raise DataError(
                    f"extra_info.tool_selection names {name}, but tools.use has no such tool."
                    f"{suggestion(name, self._sources)} It has {', '.join(self._sources)}."
                )
        return list(dict.fromkeys(names))


class ToolRunner:
    """One episode's use of its tools. Every call gets an answer, unless a service is down."""

    def __init__(
        self,
        tools: Mapping[str, ToolSource],
        prompt: Prompt,
        config: ToolsConfig,
        logged: set[tuple[str, str]],  # the kinds of exception that the run has shown, by tool
        check_size: CheckSize,
    ) -> None:
        self._check_size = check_size
        self.counts: dict[str, float] = dict.fromkeys(_COUNTS, 0.0)
        self.rewards: list[float] = []  # those that verl's tools give, in the order of the calls
        self._tools, self._prompt, self._config, self._logged = tools, prompt, config, logged
        self._opened: dict[ToolSource, CallTool] = {}

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:

            def enter() -> Awaitable[CallTool]:
                return stack.enter_async_context(source.open(self._prompt))

            for source in dict.fromkeys(self._tools.values()):
                source.check(self._prompt)
                self._opened[source] = await self._retried(enter, source.origin)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def call(self, message: Message) -> list[Message]:
        """Answer each of the message's `tool_calls`. Raise ConnectionError after an outage."""
        given, answers = message.get("tool_calls") or [], []
        calls = [checked(call, "") for call in given]
        self.counts["calls"] += len(calls)
        results = await gather(self._answer(n, call) for n, call in enumerate(calls))
        for raw, call, (pieces, reward, metrics, _) in zip(given, calls, results, strict=True):
            name, call_id = call["name"], raw.get("id", "") if isinstance(raw, Mapping) else ""
            answer = {"role": "tool", "tool_call_id": call_id, "name": name}
            answers.append(answer | {"content": _content(pieces)})
            if reward is not None:
                self.rewards.append(reward)
            for metric, value in metrics.items():
                if isinstance(value, Real) and math.isfinite(value):
                    key = f"{name}/{metric}"
                    self.counts[key] = self.counts.get(key, 0.0) + float(value)
        return answers

    async def _answer(self, position: int, call: ToolCall) -> ToolResult:
        limit, lost = self._config.max_result_chars, self._config.truncate
        try:
            result = await self._run(position, call["name"], call["arguments"])
        except ToolError as error:
            self.counts[error.kind] += 1
            text = hide_known(str(error))
            if error.kind == "errors":
                self._log(call["name"], text, error.__cause__)
            result = ToolResult([f"Error: {text}"])
        size = sum(len(piece) for piece in result.pieces if isinstance(piece, str))
        if size <= limit:
            return result
        self.counts["truncated"] += 1
        return result._replace(pieces=_shortened(result.pieces, size, limit, lost))

    async def _run(self, position: int, name: str, arguments: dict[str, Any]) -> ToolResult:
        if position >= (most := self._config.max_calls):
            limit = "call of a turn is" if most == 1 else f"{most} calls of a turn are"
            raise ToolError("skipped", f"this call was not run. Only the first {limit} run.")
        if name == MALFORMED:
            raise ToolError("malformed", f"the call could not be read: {arguments.get('error')}.")
        if name not in self._tools:
            known = ", ".join(self._tools) or "none"
            raise ToolError("unknown", f"there is no tool {name:.80}. The tools are: {known}.")
        call = self._opened[source := self._tools[name]]
        # Each try gets the arguments anew, whatever the one before did to them.
        result = await self._retried(lambda: call(name, deepcopy(arguments)), f"The tool {name}")
        if result.without_images and not self._check_size:
            return result._replace(pieces=[result.without_images])
        return result._replace(pieces=[self._taken(each, source.origin) for each in result.pieces])

    def _taken(self, piece: Piece, origin: str) -> str | ImageRef:
        """The piece as this model takes it."""
        if self._check_size and isinstance(piece, LeftOut) and piece.fault:
            raise ToolError("errors", piece.fault)
        if not (self._check_size and isinstance(piece, ImageRef)):
            return as_text(piece, origin)
        try:
            self._check_size(piece.width, piece.height)
        except DataError as error:
            raise ToolError("errors", str(error)) from None
        return piece

    async def _retried(self, attempt: Callable[[], Awaitable[T]], what: str) -> T:
        def count(error: Exception, pause_s: float) -> None:
            self.counts["retries"] += 1

        pauses = backoff(_FIRST_PAUSE_S, _LONGEST_PAUSE_S, retries := self._config.retries)
        try:
            return await retry_async(
                attempt, pauses, lambda e: isinstance(e, ConnectionError), count
            )
        except ConnectionError as error:
            after = f" after {retries + 1} tries" if retries else ""
            raise ConnectionError(f"{what} is out of reach{after}: {error}") from error

    def _log(self, name: str, text: str, cause: BaseException | None) -> None:
        """A bug in a tool looks like a wrong call, so a person should see one of each kind."""
        if (name, type(cause).__name__) in self._logged:
            return
        self._logged.add((name, type(cause).__name__))
        frames = traceback.extract_tb(cause.__traceback__) if cause else []
        is_raised = frames and not isinstance(cause, ToolError)
        logger.warning(
            "The tool %s failed%s, and the model was told: %.200s\nMore like it are only counted, "
            "in tools/errors.",
            name,
            f" at {frames[-1].filename}, line {frames[-1].lineno}" if is_raised else "",
            printable(text),
        )


def _shortened(pieces: list[Piece], size: int, limit: int, lost: str) -> list[Piece]:
    """Keep `limit` of `size` characters, and every image.

    The marks are verl's, which a model trained there has learnt.
    """
    sides = {"left": (0, "(truncated)..."), "right": (limit, "...(truncated)")}
    head, mark = sides.get(lost, (limit // 2, "...(truncated)..."))
    tail, start, kept = size - limit + head, 0, list(pieces)
    for place, text in enumerate(pieces):
        if isinstance(text, str):
            own = mark if start <= head < start + len(text) else ""
            kept[place] = text[: max(head - start, 0)] + own + text[max(tail - start, 0) :]
            start += len(text)
    return kept


def _content(pieces: list[Piece]) -> str | list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    for is_image, run in groupby(filter(None, pieces), lambda each: isinstance(each, ImageRef)):
        if is_image:
            parts += [{"type": "image", "image": image} for image in run]
        else:
            parts.append({"type": "text", "text": printable("".join(map(str, run)))})
    return parts if any("image" in part for part in parts) else "".join(p["text"] for p in parts)
