"""The turns of one episode. They outlive connections, so that a retry never samples one again."""

import asyncio
import contextvars
import hashlib
import json
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from baton.agents.endpoint.request import Ask
from baton.records import Message, Reply

Complete = Callable[
    [list[Message], list[dict[str, Any]] | None, int | None, tuple[str, ...]], Awaitable[Reply]
]

_CANCEL_TIMEOUT_S = 60


@dataclass(slots=True)
class _Turn:
    task: asyncio.Task[Reply | Exception]
    waiting: int = 0  # connections
    is_sent: bool = False


class Turns:
    def __init__(self, complete: Complete, stagger: Callable[[], Awaitable[None]]) -> None:
        self._complete, self._stagger = complete, stagger
        # A handler would pass on the context of whichever episode started the server.
        self._context = contextvars.copy_context()
        self._by_ask: defaultdict[bytes, list[_Turn]] = defaultdict(list)
        self._has_ended = False

    async def take(self, ask: Ask, is_retry: bool) -> Reply | Exception | None:
        """The turn for `ask`, or None if the episode ends first. Cancel it if the client goes."""
        if self._has_ended:
            return None
        turn = self._find_or_start(ask, is_retry)
        turn.waiting += 1
        try:
            await asyncio.wait([turn.task])  # unlike a plain await, it passes no cancellation on
            await self._stagger()
        finally:
            turn.waiting -= 1
        turn.is_sent = True
        return None if turn.task.cancelled() else turn.task.result()

    def has_unread_reply(self) -> bool:
        unread = [turn.task for turn in self._all() if not turn.is_sent and not turn.waiting]
        return any(t.done() and not t.cancelled() and isinstance(t.result(), Reply) for t in unread)

    async def end(self) -> None:
        self._has_ended = True
        if running := [turn.task for turn in self._all() if turn.task.cancel()]:
            _, stuck = await asyncio.wait(running, timeout=_CANCEL_TIMEOUT_S)
            if stuck:
                raise TimeoutError(f"A cancelled turn still runs after {_CANCEL_TIMEOUT_S} s.")

    def _all(self) -> list[_Turn]:
        return [turn for turns in self._by_ask.values() for turn in turns]

    def _find_or_start(self, ask: Ask, is_retry: bool) -> _Turn:
        alike = self._by_ask[hashlib.sha256(json.dumps(ask).encode()).digest()]
        for turn in alike:
            if not turn.is_sent and not turn.waiting:  # its client hung up
                return turn
        # A reply can leave just as the client gives up, and then only the client knows that it was
        # lost. Without its word, the same request again is an agent that wants another sample.
        if not (alike and is_retry):
            alike.append(_Turn(asyncio.create_task(self._run(ask), context=self._context.copy())))
        return alike[-1]

    async def _run(self, ask: Ask) -> Reply | Exception:
        try:
            return await self._complete(*ask)
        except Exception as error:
            return error
