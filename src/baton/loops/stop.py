"""A request to stop, which drops sampling at once but lets an update end."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


class StoppedError(Exception):
    """The loop has stopped between two updates, as it was asked to."""


class Stop:
    def __init__(self) -> None:
        self.is_asked = False
        self._task: asyncio.Task[Any] | None = None

    def ask(self) -> None:
        """Any thread and any signal handler may call this."""
        self.is_asked = True
        if task := self._task:
            with suppress(RuntimeError):  # the loop has just closed
                task.get_loop().call_soon_threadsafe(task.cancel)

    async def may_drop(self, work: Coroutine[Any, Any, T]) -> T:
        """The result of `work`, or `StoppedError` as soon as a stop is asked for."""
        self._task = task = asyncio.create_task(work)
        if self.is_asked:
            task.cancel()
        try:
            return await task
        except asyncio.CancelledError:
            caller = asyncio.current_task()
            if self.is_asked and caller is not None and not caller.cancelling():
                raise StoppedError from None
            raise
        finally:
            self._task = None
