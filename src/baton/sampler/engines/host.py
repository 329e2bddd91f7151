"""The program that holds an engine, and answers its parent's calls."""

import asyncio
import os
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

from baton.errors import BatonError, ConfigError, TrainingError
from baton.sampler.engines import janitor
from baton.sampler.engines.backend import Backend, Launch
from baton.sampler.engines.requests import Requests
from baton.support.process import exit_if_forked

LOG = "BATON_ENGINE_LOG"


class Host:
    def __init__(self, channel: Connection) -> None:
        self._channel, self._pid = channel, os.getpid()
        self._name = "The engine"
        self._backend: Backend | None = None
        self._requests: Requests | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def read(self, loop: asyncio.AbstractEventLoop) -> None:
        """On a thread, so that the parent's sending never waits for a step of the engine."""
        with suppress(EOFError, OSError):
            while True:
                loop.call_soon_threadsafe(self._accept, *self._channel.recv())
        loop.call_soon_threadsafe(loop.stop)

    def close(self) -> None:
        if self._backend:
            self._backend.close()

    def _accept(self, number: int, method: str, args: tuple[Any, ...]) -> None:
        if method == "close":
            asyncio.get_running_loop().stop()
            return
        task = asyncio.create_task(self._answer(number, method, args))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)

    async def _answer(self, number: int, method: str, args: tuple[Any, ...]) -> None:
        value, error = None, None
        target = self._requests if method in ("generate", "abort") else self._backend
        try:
            value = await getattr(target, method)(*args)
        except Exception as cause:
            error = self._explain(method, cause)
        self._send(number, value, error)

    def _send(self, number: int, value: Any, error: BatonError | None) -> None:
        exit_if_forked(self._pid)
        self._channel.send((number, value, error))

    def start(self) -> bool:
        """Before the loop runs, because engines start loops of their own."""
        number, _, args = self._channel.recv()
        launch: Launch = args[0]
        self._name, error = launch.name, None
        try:
            backend = import_module(f"baton.sampler.engines.{launch.name}").start(launch)
            self._backend, self._requests = backend, Requests(backend)
        except Exception as cause:
            error = self._explain("start", cause)
        self._send(number, None, error)
        return error is None

    def _explain(self, method: str, cause: Exception) -> BatonError:
        """An engine's own error types cannot be unpickled without importing it."""
        traceback.print_exception(cause)
        if isinstance(cause, BatonError):
            return cause
        text = f"{type(cause).__name__}: {cause}"
        if method == "start" and isinstance(cause, TypeError | ValueError | ImportError):
            return ConfigError(
                f"{self._name} cannot start. Check rollout.engine_kwargs, and that its version is "
                f"the one in docs/engines.md and supports the model.\n{text}"
            )
        return TrainingError(
            f"{self._name} failed in {method}. Set {LOG} to a file for its output.\n{text}"
        )


def main(descriptor: int, parent: int) -> None:
    subprocess.Popen([sys.executable, "-P", janitor.__file__, str(os.getpid()), str(parent)])
    os.set_inheritable(descriptor, False)
    host, loop = Host(Connection(descriptor)), asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    try:
        if host.start():
            threading.Thread(target=host.read, args=(loop,), daemon=True).start()
            loop.run_forever()
        host.close()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # without waiting for the engine's threads


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
