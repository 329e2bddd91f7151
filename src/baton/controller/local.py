"""A group whose ranks are plain objects in this process."""

import asyncio
import inspect
import os
import secrets
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from baton.controller import distributed
from baton.controller.dispatch import bound_method, methods_of, wants_values
from baton.controller.futures import Arguments, Ready, fetch, materialize
from baton.controller.group import Calls, WorkerGroup
from baton.controller.worker import checked_environment
from baton.errors import ClusterError


class LocalWorkerGroup(WorkerGroup):
    """`world_size` instances of `cls(*args, **kwargs)`, called one after another.

    Nothing is copied and no thread is started. The ranks' variables, and `worker_env`, are in
    `os.environ` while each constructor runs.
    """

    def __init__(
        self,
        cls: type,
        /,
        *args: Any,
        world_size: int = 1,
        worker_env: Mapping[str, str] | None = None,
        **kwargs: Any,
    ) -> None:
        if world_size < 1:
            raise ValueError(f"world_size is {world_size}. Give 1 or more.")
        cls = getattr(cls, "__ray_actor_class__", cls)
        env = checked_environment(worker_env) | {
            "WORLD_SIZE": str(world_size),
            "RAY_LOCAL_WORLD_SIZE": str(world_size),
            "LOCAL_RANK": "0",
            "LOCAL_WORLD_SIZE": "1",
            "WG_PREFIX": secrets.token_hex(3),
            "WG_BACKEND": "local",
        }
        self.nodes = ["local"] * world_size
        self.workers: list[Any] = []
        self._cleanup = ExitStack()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._bind(methods_of(cls))
        for rank in range(world_size):
            with _environment(env | {"RANK": str(rank)}):
                self.workers.append(cls(*args, **kwargs))

    @property
    def pids(self) -> list[int]:
        return [os.getpid()] * self.world_size

    def resolve(self, refs: Sequence[Any]) -> list[Any]:
        return fetch(refs)

    def init_process_group(self) -> None:
        if self.world_size > 1:
            raise ClusterError(
                f"torch.distributed needs a process for each of the {self.world_size} ranks, and "
                "a local group has one. Use a RayWorkerGroup, or world_size=1."
            )
        with _environment({"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}):
            self._cleanup.enter_context(distributed.alone())

    def close(self) -> None:
        self.workers = []
        self._cleanup.close()

    def _submit(self, method: str, calls: Calls) -> list[Any]:
        return [Ready(value) for value in self._run(method, calls)]

    def _run(self, method: str, calls: Calls) -> list[Any]:
        if not inspect.iscoroutinefunction(self._method(0, method)):
            return [self._start(rank, method, arguments) for rank, arguments in calls.items()]
        if asyncio._get_running_loop() is not None:
            raise RuntimeError(
                f"{method} is async, and a blocking call would stop the event loop that has to "
                f"run it. Use `await group.call({method!r}, ...)`."
            )
        if self._loop is None:  # kept, as a worker's queues and tasks belong to one loop
            runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
            self._loop = self._cleanup.enter_context(runner).get_loop()
        return self._loop.run_until_complete(self._run_async(method, calls))

    async def _run_async(self, method: str, calls: Calls, *, blocking: bool = True) -> list[Any]:
        async def one(rank: int) -> Any:
            result = self._start(rank, method, calls[rank])
            if inspect.iscoroutine(result):
                result = await result
            return result if blocking else Ready(result)

        if self.world_size == 1:
            return [await one(0)]
        # Plain methods become tasks too, or they would overtake async ones that were called first.
        tasks = [asyncio.create_task(one(rank)) for rank in calls]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def _method(self, rank: int, name: str) -> Any:
        if not self.workers:
            raise ClusterError(f"Cannot call {name}: the group is closed. Create a new one.")
        return bound_method(self.workers[rank], name)

    def _start(self, rank: int, name: str, arguments: Arguments) -> Any:
        method = self._method(rank, name)
        args, kwargs = materialize(arguments, deferred=wants_values(method))
        return method(*args, **kwargs)


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:  # key by key, so that other threads never see an empty environment
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before.items() - os.environ.items())
