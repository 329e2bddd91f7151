"""The program that holds an engine, and answers the calls of its parent's `HostProcess`."""

import asyncio
import os
import threading
import traceback
from importlib import import_module
from typing import Any

from baton.engines.backend import EngineBackend, Sampled
from baton.errors import BatonError, ConfigError, TrainingError
from baton.records import Completion, Request, StopReason
from baton.support.process import Parent

LOG = "BATON_ENGINE_LOG"
_RETRY_S = 1.0


class RequestTable:
    """The requests in flight. One ends at its stop id, at its length or by an abort."""

    def __init__(self, backend: EngineBackend) -> None:
        self._backend = backend
        self._ended: dict[str, asyncio.Future[None]] = {}
        self._aborted: set[str] = set()

    async def generate(self, key: str, request: Request) -> tuple[Sampled, StopReason]:
        self._ended[key] = asyncio.get_running_loop().create_future()
        try:
            return await self._generate(key, request)
        finally:
            self._ended.pop(key).set_result(None)
            self._aborted.discard(key)

    async def abort(self, only: str | None = None) -> None:
        """End one request or all, and return once they have."""
        keys = [key for key in self._ended if only in (None, key)]
        self._aborted.update(keys)
        while keys:  # an abort can overtake its request on the way to an engine's scheduler
            ended = [self._ended[key] for key in keys]
            await self._backend.abort(keys)
            await asyncio.wait(ended, timeout=_RETRY_S)
            keys = [key for key in keys if key in self._ended]

    async def _generate(self, key: str, request: Request) -> tuple[Sampled, StopReason]:
        whole = Sampled([], [])
        while True:
            part = await self._backend.generate(key, request)
            whole.token_ids.extend(part.token_ids)
            whole.logprobs.extend(part.logprobs)
            whole = whole._replace(routes=whole.routes + part.routes[len(whole.routes) :])
            count = len(part.token_ids)
            if count and part.token_ids[-1] in request.stop_ids:
                return whole, StopReason.STOP
            if count == request.max_tokens:
                return whole, StopReason.LENGTH
            if key in self._aborted:
                return whole, StopReason.ABORT
            if not count:
                raise TrainingError(
                    f"The engine gave up a request after {len(request.prompt_ids)} tokens. Raise "
                    "any limit on lengths or on the cache in rollout.engine_kwargs."
                )
            # Some engines also stop at the end ids in the model's own files.
            request = request.after(Completion(tuple(part.token_ids), (), (), StopReason.ABORT))


def _serve(parent: Parent) -> None:
    """Answer each call with `(value, error)`. The first is `start`, and the last `close`."""
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    _, (launch,) = next(parent)
    try:  # before the loop runs, because engines start loops of their own
        backend = import_module(f"baton.engines.{launch.name}").start(launch)
    except Exception as cause:
        return parent.send((None, _explain(launch.name, "start", cause)))
    parent.send((backend.abilities, None))
    requests, running = RequestTable(backend), set()

    async def answer(number: int, method: str, args: tuple[Any, ...]) -> None:
        value, error = None, None
        target = requests if method in ("generate", "abort") else backend
        try:
            value = await getattr(target, method)(*args)
        except Exception as cause:
            error = _explain(launch.name, method, cause)
        parent.send((value, error), number)

    def read() -> None:
        """On a thread, so that the parent's sending never waits for a step of the engine."""
        for method, args in parent:
            if method == "close":
                break
            call = asyncio.run_coroutine_threadsafe(answer(parent.number, method, args), loop)
            running.add(call)  # a loop holds its tasks weakly
            call.add_done_callback(running.remove)
        loop.call_soon_threadsafe(loop.stop)

    threading.Thread(target=read, daemon=True).start()
    loop.run_forever()
    backend.close()


def _explain(name: str, method: str, cause: Exception) -> BatonError:
    """An engine's own error types cannot be unpickled without importing it."""
    traceback.print_exception(cause)
    if isinstance(cause, BatonError):
        return cause
    text = f"{type(cause).__name__}: {cause}"
    if method == "start" and isinstance(cause, TypeError | ValueError | ImportError):
        return ConfigError(
            f"{name} cannot start. Check rollout.engine_kwargs, and that its version is the one in "
            f"docs/samplers.md and supports the model.\n{text}"
        )
    return TrainingError(f"{name} failed in {method}. Set {LOG} to a file for its output.\n{text}")


if __name__ == "__main__":
    try:
        _serve(Parent())
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # without waiting for the engine's threads
