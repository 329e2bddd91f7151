"""The program that a reward worker runs.

It is started by path, not through multiprocessing, which would either fork torch's threads or run
the user's script again. Messages hold only built-in types, as one of baton's classes would import
its package, and pydantic with it.
"""

import fcntl
import os
import pickle
import signal
import sys
import threading
import traceback
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from baton.rewards.calls import RewardCall


def main() -> None:
    channel, lifeline = map(int, sys.argv[1:])
    del sys.argv[1:]
    os.set_inheritable(channel, False)
    os.set_inheritable(lifeline, False)
    _die_with_parent(lifeline)
    with suppress(EOFError, ConnectionError):  # the parent has gone
        _serve(Connection(channel))


def _die_with_parent(lifeline: int) -> None:
    """Kill this process group when the parent's end of the pipe closes."""
    if hasattr(fcntl, "F_SETSIG"):
        # The kernel sends the signal, so it also ends a runaway regex that holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        return

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def _import_lightly() -> tuple[Any, type[Exception], Any]:
    """Import the few modules that a worker needs, without their packages' `__init__`."""
    for name in ("baton", "baton.config", "baton.rewards"):
        package = sys.modules[name] = ModuleType(name)
        package.__path__ = [str(Path(__file__).parents[1].joinpath(*name.split(".")[1:]))]
    from baton.errors import BatonError
    from baton.rewards.calls import LoadedReward
    from baton.support.process import exit_if_forked

    # A reward file that imports baton must get the real one.
    for name in [name for name in sys.modules if name.partition(".")[0] == "baton"]:
        del sys.modules[name]
    return LoadedReward, BatonError, exit_if_forked


class _Parent:
    """Each message has the number of the request that it answers, and none comes from a fork."""

    def __init__(self, channel: Connection, exit_if_forked: Any) -> None:
        self._channel, self._number = channel, None
        self._exit_if_forked, self._pid = exit_if_forked, os.getpid()

    def receive(self) -> Any:
        self._exit_if_forked(self._pid)
        self._number, request = self._channel.recv()
        return request

    def send(self, kind: str, value: Any = None) -> None:
        self._exit_if_forked(self._pid)
        self._channel.send((self._number, kind, value))


def _serve(channel: Connection) -> None:
    load, expected, exit_if_forked = _import_lightly()
    parent = _Parent(channel, exit_if_forked)
    sys.path[:], targets, kwargs = parent.receive()
    try:
        functions = [load(pickle.loads(target), pickle.loads(kwargs)) for target in targets]
    except expected as error:
        return parent.send("refused", str(error))
    except Exception:
        cause = traceback.format_exc()
        return parent.send("refused", f"reward.function cannot be rebuilt in a worker:\n{cause}")
    parent.send("loaded", [tuple(function.signature) for function in functions])

    while True:
        jobs, tick_s = parent.receive()
        jobs = [pickle.loads(job) for job in jobs]  # may import, so it comes before the clock
        parent.send("started")
        pending = {}
        for place, (function, arguments, rows) in enumerate(jobs):
            call = functions[function].start(arguments, rows)
            if call.is_pending:
                pending[place] = call
            else:
                _reply(parent, place, call)
        if pending:
            _loop().run_until_complete(_overlap(parent, pending, tick_s))
        signal.alarm(0)  # one that a function left set would kill a later call


@cache
def _loop() -> "AbstractEventLoop":
    """One loop for the worker's life, as a function may keep a client that is tied to it."""
    import asyncio  # here, as it adds half to the memory of a worker that has no use for it

    return asyncio.new_event_loop()


async def _overlap(parent: _Parent, calls: "dict[int, RewardCall]", tick_s: float | None) -> None:
    import asyncio

    places = {asyncio.create_task(call.finish()): place for place, call in calls.items()}

    async def tick() -> None:
        while tick_s is not None:
            await asyncio.sleep(tick_s)
            parent.send("tick")

    ticker = asyncio.create_task(tick())
    while places:
        done, _ = await asyncio.wait(places, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
            place = places.pop(task)
            _reply(parent, place, calls[place])
    ticker.cancel()


def _reply(parent: _Parent, place: int, call: "RewardCall") -> None:
    scores = [(s.value, s.extras, s.error, s.pred) for s in call.scores()]
    parent.send("scored", (place, scores))


if __name__ == "__main__":
    main()
