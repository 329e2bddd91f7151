"""One episode's use of its tools: every call gets an answer, unless a service is down."""

import asyncio
import json
import logging
import math
import traceback
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from functools import partial
from numbers import Real
from typing import Any, Self, TypeVar

from baton.config.schema import ToolsConfig
from baton.records import Message, Prompt
from baton.support.secrets import hide_known
from baton.tools.base import Failure, Result, Run, Source
from baton.tools.formats import MALFORMED, Call, checked
from baton.tools.results import printable, shortened

logger = logging.getLogger(__name__)
T = TypeVar("T")
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 30.0
# Every session has every one, so that their means are over all episodes.
_FAILURES = ("malformed", "unknown", "bad_arguments", "errors", "timeouts", "skipped")
_COUNTS = ("calls", *_FAILURES, "truncated", "retries")


class ToolRunner:
    def __init__(
        self,
        tools: Mapping[str, Source],
        prompt: Prompt,
        config: ToolsConfig,
        logged: set[tuple[str, str]],
    ) -> None:
        """`logged` holds the kinds of exception that the run has shown, with their tools."""
        self.counts: dict[str, float] = dict.fromkeys(_COUNTS, 0.0)
        self.rewards: list[float] = []  # those that verl's tools give, in the order of the calls
        self._tools, self._prompt, self._config = tools, prompt, config
        self._logged = logged
        self._runs: dict[Source, Run] = {}
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            for source in dict.fromkeys(self._tools.values()):
                source.check(self._prompt)
                enter = partial(self._enter, stack, source)
                self._runs[source] = await self._retried(enter, source.origin)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def _enter(self, stack: AsyncExitStack, source: Source) -> Run:
        return await stack.enter_async_context(source.open(self._prompt))

    async def call(self, message: Message) -> list[Message]:
        """Answer each of the message's `tool_calls`. Raise ConnectionError after an outage."""
        given = message.get("tool_calls") or []
        calls = [checked(call, "") for call in given]
        self.counts["calls"] += len(calls)
        tasks = [asyncio.create_task(self._answer(n, call)) for n, call in enumerate(calls)]
        try:
            results = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                if not task.cancelling():  # a second time would cut its cleaning short
                    task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        for call, result in zip(calls, results, strict=True):
            self._record(call["name"], result)
        return [
            {
                "role": "tool",
                "tool_call_id": raw.get("id", "") if isinstance(raw, Mapping) else "",
                "name": call["name"],
                "content": result.text,
            }
            for raw, call, result in zip(given, calls, results, strict=True)
        ]

    async def _answer(self, position: int, call: Call) -> Result:
        config = self._config
        try:
            result = await self._run(position, call["name"], call["arguments"])
        except Failure as failure:
            self.counts[failure.kind] += 1
            if failure.kind == "errors":
                self._log(call["name"], failure)
            result = Result(f"Error: {hide_known(str(failure))}")
        self.counts["truncated"] += len(result.text) > config.max_result_chars
        text = printable(shortened(result.text, config.max_result_chars, config.truncate))
        return Result(text, result.reward, result.metrics)

    async def _run(self, position: int, name: str, arguments: dict[str, Any]) -> Result:
        if position >= (most := self._config.max_calls):
            limit = "call of a turn is" if most == 1 else f"{most} calls of a turn are"
            raise Failure("skipped", f"this call was not run. Only the first {limit} run.")
        if name == MALFORMED:
            raise Failure("malformed", f"the call could not be read: {arguments.get('error')}.")
        if name not in self._tools:
            known = ", ".join(self._tools) or "none"
            raise Failure("unknown", f"there is no tool {name:.80}. The tools are: {known}.")
        run, frozen = self._runs[self._tools[name]], json.dumps(arguments)
        # Each try gets the arguments anew, whatever the one before did to them.
        return await self._retried(lambda: run(name, json.loads(frozen)), f"The tool {name}")

    async def _retried(self, attempt: Callable[[], Awaitable[T]], what: str) -> T:
        pause_s, tries = _FIRST_PAUSE_S, 0
        while True:
            tries += 1
            try:
                return await attempt()
            except ConnectionError as error:
                if tries > self._config.retries:
                    after = f" after {tries} tries" if tries > 1 else ""
                    raise ConnectionError(f"{what} is out of reach{after}: {error}") from error
            self.counts["retries"] += 1
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    def _log(self, name: str, failure: Failure) -> None:
        """A bug in a tool looks like a wrong call, so a person should see one of each kind."""
        cause = failure.__cause__
        if (name, type(cause).__name__) in self._logged:
            return
        self._logged.add((name, type(cause).__name__))
        frames = traceback.extract_tb(cause.__traceback__) if cause else []
        is_raised = frames and not isinstance(cause, Failure)
        logger.warning(
            "The tool %s failed%s, and the model was told: %.200s\nMore like it are only counted, "
            "in tools/errors.",
            name,
            f" at {frames[-1].filename}, line {frames[-1].lineno}" if is_raised else "",
            printable(hide_known(str(failure))),
        )

    def _record(self, name: str, result: Result) -> None:
        if result.reward is not None:
            self.rewards.append(result.reward)
        for key, value in result.metrics.items():
            if isinstance(value, Real) and math.isfinite(value):
                self.counts[f"{name}/{key}"] = self.counts.get(f"{name}/{key}", 0.0) + float(value)
