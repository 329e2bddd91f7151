"""Tell the user of a phase that takes long: what it is, and how far it has come."""

import logging
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sized
from contextlib import contextmanager
from time import monotonic
from typing import Any, TypeVar

T = TypeVar("T")
logger = logging.getLogger(__name__)

_FIRST_S = 5.0  # a shorter phase is never mentioned
_LONGEST_PAUSE_S = 60.0


@contextmanager
def phase(name: str, how_far: Callable[[], str] = str) -> Iterator[None]:
    """Log a line now and then. Another thread does that, and calls `how_far` only for a line."""
    began, ended = monotonic(), threading.Event()

    def report() -> None:
        while not ended.wait(min(max(monotonic() - began, _FIRST_S), _LONGEST_PAUSE_S)):
            parts = filter(None, (how_far(), f"{monotonic() - began:.0f} s so far"))
            if not ended.is_set():
                logger.info("%s: %s", name, ", ".join(parts))

    thread = threading.Thread(target=report, name="baton-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(_FIRST_S)


@contextmanager
def counting(name: str, items: Iterable[T], noun: str = "rows") -> Iterator[Iterator[T]]:
    """A phase that is as far as the `items` that have been taken from it."""
    done, total = 0, f" of {len(items):,}" if isinstance(items, Sized) else ""

    def counted() -> Iterator[T]:
        nonlocal done
        for item in items:
            yield item
            done += 1

    with phase(name, lambda: f"{done:,}{total} {noun}"):
        yield counted()


def tasks_done(tasks: Collection[Any]) -> str:
    """How far a phase is that waits for these tasks or futures."""
    return f"{sum(task.done() for task in tasks):,} of {len(tasks):,} done" * (len(tasks) > 1)
