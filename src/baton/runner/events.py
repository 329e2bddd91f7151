"""Run a coroutine from plain code."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


def complete(work: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, also where a loop is already running, as in a notebook."""
    in_loop = False
    with suppress(RuntimeError):
        in_loop = asyncio.get_running_loop() is not None
    if not in_loop:
        # Not asyncio.run, which would put off Ctrl-C until an update or a download has ended.
        with asyncio.Runner() as events:
            events.get_loop().set_exception_handler(_unless_interrupted)
            return events.get_loop().run_until_complete(work)
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)

    def serve() -> T:
        with asyncio.Runner(loop_factory=lambda: loop):
            return loop.run_until_complete(task)

    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(serve).result()
        except (KeyboardInterrupt, SystemExit):
            with suppress(RuntimeError):  # the loop has just closed
                loop.call_soon_threadsafe(task.cancel)
            raise


def _unless_interrupted(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """The task that a signal happened to hit would print its traceback."""
    if isinstance(context.get("exception"), Exception | None):
        loop.default_exception_handler(context)
