"""A plain function as a tool."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from copy import deepcopy
from functools import partial
from typing import Any

from baton.errors import AgentError, ConfigError, DataError, suggestion
from baton.records import Prompt
from baton.tools.base import (
    Arguments,
    Failure,
    Result,
    Run,
    Schema,
    Source,
    column_for,
    failed_start,
    offered_by,
)
from baton.tools.caller import Caller
from baton.tools.results import as_text
from baton.tools.signatures import Signature
from baton.tools.threads import Lane


def as_result(value: Any) -> Result:
    return Result(as_text(value))


class FunctionSource(Source):
    def __init__(
        self,
        fn: Callable[..., Any],
        name: str,
        origin: str,
        caller: Caller,
        read: Callable[[Any], Result] = as_result,
        schema: Schema | None = None,
    ) -> None:
        self._fn, self._caller, self._read = fn, caller, read
        self._signature = Signature(fn, name, schema=schema)
        self.origin = origin
        self.schemas = [self._signature.schema]

    def open(self, prompt: Prompt) -> AbstractAsyncContextManager[Run]:
        return nullcontext(self._run)

    async def _run(self, name: str, arguments: Arguments) -> Result:
        return await self._caller.call(self._signature.job(self._fn, arguments), self._read)


# JOINED A class as tools: each episode has an instance, and its public methods are the tools.

_P = inspect.Parameter
_HOOKS = ("reset", "close")


class ClassSource(Source):
    def __init__(self, make: Callable[..., Any], origin: str, caller: Caller) -> None:
        """`make` is a class, or a `functools.partial` of one."""
        self.make, self.origin, self.caller = make, origin, caller
        kind: Any = make.func if isinstance(make, partial) else make
        self.signatures: dict[str, Signature] = {}
        for name in dict.fromkeys(name for base in kind.__mro__ for name in vars(base)):
            raw = inspect.getattr_static(kind, name)
            if name.startswith("_") or name in _HOOKS:
                continue
            if inspect.isfunction(inspect.unwrap(raw)):
                skip = int(not isinstance(raw, staticmethod | classmethod))
                self.signatures[name] = Signature(getattr(kind, name), name, skip=skip)
        if not self.signatures:
            raise ConfigError(
                f"tools.use has the class {origin}, which has no public method besides reset and "
                "close. Give it a method for each tool."
            )
        self.schemas = [signature.schema for signature in self.signatures.values()]
        fixed = make.keywords if isinstance(make, partial) else {}
        self._wanted = {"__init__": [p for p in _parameters(make) if p.name not in fixed]}
        if hasattr(kind, "reset"):
            self._wanted["reset"] = _parameters(kind.reset)[1:]
        self.columns = tuple(p.name for wanted in self._wanted.values() for p in wanted)

    def check(self, prompt: Prompt) -> None:
        for hook in self._wanted:
            self.given(hook, prompt)

    def given(self, hook: str, prompt: Prompt) -> Arguments:
        """The values of the row that `hook` names."""
        row = offered_by(prompt)
        values: Arguments = {}
        for p in self._wanted[hook]:
            if p.kind is _P.VAR_KEYWORD:
                values = row | values
            elif p.kind is _P.VAR_POSITIONAL:
                continue
            elif column := column_for(p.name, row):
                if row[column] is not None or p.default is _P.empty:
                    values[p.name] = row[column]
            elif p.default is _P.empty:
                raise DataError(
                    f"{prompt.origin} has no column {p.name}, which {hook} of {self.origin} takes."
                    f"{suggestion(p.name, row)} Add the column, or give the parameter a default."
                )
        return values

    @asynccontextmanager
    async def open(self, prompt: Prompt) -> AsyncIterator[Run]:
        instance = _Instance(self)
        try:
            await instance.start(prompt)
            yield instance.run
        finally:
            await instance.close()


class _Instance:
    """Its plain methods share one thread, as a database connection or a browser may require."""

    def __init__(self, source: ClassSource) -> None:
        self._source, self._caller = source, source.caller
        self._lane = Lane()
        self._made: list[Any] = []
        self._turn = asyncio.Lock()  # calls change state, so they keep the model's order

    async def start(self, prompt: Prompt) -> None:
        source = self._source

        def make() -> None:
            # Copied, since the episodes of a group have one row.
            self._made.append(source.make(**deepcopy(source.given("__init__", prompt))))

        try:
            await self._caller.call(make, lane=self._lane, interrupt=False)
            if reset := getattr(self._made[0], "reset", None):
                job = partial(reset, **deepcopy(source.given("reset", prompt)))
                if await self._call(job, lambda value: isinstance(value, str) and bool(value)):
                    raise AgentError(
                        f"reset of {source.origin} returned text, which the model would never "
                        "see. Put that text in the row's prompt, and return None."
                    )
        except Failure as failure:
            raise failed_start(failure, source.origin, prompt) from failure.__cause__

    async def run(self, name: str, arguments: Arguments) -> Result:
        async with self._turn:
            job = self._source.signatures[name].job(getattr(self._made[0], name), arguments)
            return await self._call(job, as_result)

    async def _call(self, job: Callable[[], Any], then: Callable[[Any], Any]) -> Any:
        try:
            return await self._caller.call(job, then, self._lane)
        except (Failure, asyncio.CancelledError) as error:
            if not isinstance(error, Failure) or error.kind == "timeouts":
                # The thread may never come back, and `close` may be what frees it.
                self._lane.end()
                self._lane = Lane()
            raise

    async def close(self) -> None:
        def close() -> Any:
            return self._made[0].close() if self._made and hasattr(self._made[0], "close") else None

        # In the lane's order, so it also closes an instance whose constructor is still running.
        await self._caller.clean_up(close, f"close of {self._source.origin}", self._lane)


def _parameters(fn: Callable[..., Any]) -> list[inspect.Parameter]:
    return list(inspect.signature(fn).parameters.values())
