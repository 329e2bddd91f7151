"""A plain function as a tool."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from baton.agents.tools.caller import Caller
from baton.agents.tools.results import as_text
from baton.agents.tools.signatures import Signature
from baton.agents.tools.tool import Arguments, Result, Run, Schema, Source
from baton.records import Prompt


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
