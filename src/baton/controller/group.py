"""Worker groups: the calls that all of them offer, and the groups that live in this process."""

import asyncio
import atexit
import inspect
import logging
import os
import secrets
import socket
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, Self

from baton.controller import distributed
from baton.controller.dispatch import (
    Arguments,
    Dispatch,
    LocalRef,
    Registration,
    bound_method,
    fetch,
    materialize,
    methods_of,
    registration_of,
    spread,
    wants_values,
)
from baton.controller.worker import checked_environment
from baton.device import environment
from baton.errors import ClusterError, suggestion
from baton.support.aio import BackgroundLoop, gather, in_thread, is_done_within, raise_in_thread
from baton.support.retry import wait_until

log = logging.getLogger(__name__)
Calls = Mapping[int, Arguments]  # by rank

_CLOSE_TIMEOUT_S = 30.0
_DRIVER_TIMEOUT_S = 5.0
_SETTLING_PASSES = 32  # of an event loop, in which code that waits on nothing has had its say
_driver_loop: ContextVar[asyncio.AbstractEventLoop | None] = ContextVar("driver", default=None)


class WorkerGroup(ABC):
    """Ranks that one driver calls together. A registered method is `group.method(...)`."""

    nodes: list[str]  # the node of each rank; a node's ranks are adjacent
    _registered: Mapping[str, Registration] = {}

    @property
    def world_size(self) -> int:
        return len(self.nodes)

    @property
    @abstractmethod
    def pids(self) -> list[int]:
        """Each rank's process id, on that rank's node."""

    @abstractmethod
    def resolve(self, refs: Sequence[Any]) -> list[Any]:
        """Wait for the results of a non-blocking call, watched like a blocking one."""

    @abstractmethod
    def init_process_group(self) -> None:
        """Start `torch.distributed` on every rank."""

    @abstractmethod
    def close(self) -> None:
        """End the workers, and return once they are gone."""

    @abstractmethod
    def _submit(self, method: str, calls: Calls) -> list[Any]:
        """Start the calls, and return their refs."""

    @abstractmethod
    def _run(self, method: str, calls: Calls) -> list[Any]:
        """Make the calls, and return their values."""

    @abstractmethod
    async def _run_async(self, method: str, calls: Calls, *, blocking: bool = True) -> list[Any]:
        """`_run`, or else `_submit`, for a caller on an event loop."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        # Methods bound in advance would form a cycle, and a dropped group would keep its workers.
        self._registration(name)
        return partial(self._call_sync, name)

    async def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """`group.method(...)` without blocking the event loop."""
        calls, collect = self._dispatch(method, args, kwargs)
        blocking = self._registered[method].blocking
        return collect(await self._run_async(method, calls, blocking=blocking))

    async def call_rank(self, rank: int, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call any method on one rank, without blocking the event loop."""
        if not 0 <= rank < self.world_size:
            raise ValueError(f"There is no rank {rank}. Give 0 to {self.world_size - 1}.")
        return (await self._run_async(method, {rank: (args, kwargs)}))[0]

    async def call_storing(self, rank: int, method: str, /, *args: Any) -> tuple[Any, Any]:
        """`call_rank` for a method that returns a pair, of which the second comes as a ref.

        On Ray that stays in the rank's node's object store, and outlives the rank's process.
        """
        value, stored = await self.call_rank(rank, method, *args)
        return value, LocalRef.of(stored)

    def execute_all_sync(self, method_name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call any method on each rank. If all arguments are lists by rank, each gets its own."""
        return self._run(method_name, dict(enumerate(spread((args, kwargs), self.world_size))))

    def execute_all_async(self, method_name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return self._submit(method_name, dict(enumerate(spread((args, kwargs), self.world_size))))

    def execute_rank_zero_sync(self, method_name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(method_name, {0: (args, kwargs)})[0]

    def execute_rank_zero_async(self, method_name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._submit(method_name, {0: (args, kwargs)})[0]

    execute_all = execute_all_async
    execute_rank_zero = execute_rank_zero_async

    def _bind(self, methods: Mapping[str, object]) -> None:
        found = {name: registration_of(method) for name, method in methods.items()}
        self._registered = {name: entry for name, entry in found.items() if entry is not None}
        for name in self._registered.keys() & {*dir(type(self)), "nodes"}:
            log.warning(
                f"group.{name} is the group's own, and hides the registered method of that name. "
                f"Rename the method, or use `await group.call({name!r})`."
            )

    def _registration(self, name: str) -> Registration:
        if name not in self._registered:
            raise AttributeError(
                f"The group has no registered method {name}.{suggestion(name, self._registered)} "
                "Mark a worker's method with @register(), or call it through execute_all_sync."
            )
        return self._registered[name]

    def _call_sync(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        calls, collect = self._dispatch(method, args, kwargs)
        run = self._run if self._registered[method].blocking else self._submit
        return collect(run(method, calls))

    def _dispatch(
        self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Calls, Callable[[list[Any]], Any]]:
        """Each rank's arguments, and the function that joins the ranks' outputs."""
        registration = self._registration(method)
        mode = registration.mode
        args, kwargs, *own_collect = mode.dispatch_fn(self, *args, **kwargs)
        collect = partial(own_collect[0] if own_collect else mode.collect_fn, self)
        shares = spread((args, kwargs), self.world_size)
        if not registration.rank_zero:
            return dict(enumerate(shares)), collect
        as_given = mode in (Dispatch.ALL_TO_ALL, Dispatch.RANK_ZERO)
        return {0: (args, kwargs) if as_given else shares[0]}, lambda outputs: collect(outputs[0])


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
        self._construct(partial(cls, *args, **kwargs), env)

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
        with environment({"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}):
            self._cleanup.enter_context(distributed.alone())

    def close(self) -> None:
        self.workers = []
        self._cleanup.close()

    def _construct(self, make: Callable[[], Any], env: dict[str, str]) -> None:
        for rank in range(self.world_size):
            with environment(env | {"RANK": str(rank)}):
                self.workers.append(make())

    def _submit(self, method: str, calls: Calls) -> list[Any]:
        return [LocalRef.of(value) for value in self._run(method, calls)]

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
            return result if blocking else LocalRef.of(result)

        if self.world_size == 1:
            return [await one(0)]
        # Plain methods become tasks too, or they would overtake async ones that were called first.
        return await gather(map(one, calls))

    def _method(self, rank: int, name: str) -> Any:
        if not self.workers:
            raise ClusterError(f"Cannot call {name}: the group is closed. Create a new one.")
        return bound_method(self.workers[rank], name)

    def _start(self, rank: int, name: str, arguments: Arguments) -> Any:
        method = self._method(rank, name)
        args, kwargs = materialize(arguments, deferred=wants_values(method))
        return method(*args, **kwargs)


class ThreadWorkerGroup(LocalWorkerGroup):
    """A local group whose workers live on a thread with its own event loop, as an actor's do.

    Model work then leaves the driver's loop free. Calls start in the order in which they were
    made. A caller that gives up cancels an async method, and leaves a plain one running.
    """

    def _construct(self, make: Callable[[], Any], env: dict[str, str]) -> None:
        self._is_closed = False
        self._spared: weakref.WeakSet[Any] = weakref.WeakSet()  # what `close` lets finish
        if sys.modules.get("torch"):  # or else there is no state of torch's to carry over
            from baton.device.memory import start_device_thread

            self._thread = start_device_thread("baton-device")
        else:
            self._thread = BackgroundLoop("baton-device")
        self._thread_id = self._send("__init__", threading.get_ident).result()
        try:
            self._send("__init__", partial(super()._construct, make, env)).result()
        except BaseException:
            self.close()
            raise

    def init_process_group(self) -> None:
        self._send("init_process_group", super().init_process_group).result()

    def close(self) -> None:
        """Interrupt the work under way, but for non-blocking calls' own, and end the thread."""
        if self._is_closed:
            return
        ended = self._send("close", self._end, is_spared=True)
        self._is_closed, interrupted = True, set()

        def has_ended() -> bool:
            task = self._thread.running_task
            if task and task not in interrupted and task.get_coro() not in self._spared:
                interrupted.add(task)  # once, or its clean-up would be cut short
                raise_in_thread(self._thread_id, asyncio.CancelledError)
                if self._thread.running_task is not task:  # it has just ended, so spare the next
                    raise_in_thread(self._thread_id, None)
            return ended.done()

        # Python aborts if it exits while a thread is inside torch, as after a further Ctrl-C.
        atexit.register(self._thread.close)
        try:
            wait_until(has_ended, _CLOSE_TIMEOUT_S, "A worker's thread is still busy", 0.01)
        except TimeoutError as error:
            log.warning(f"{error} after {_CLOSE_TIMEOUT_S:g} s, and is left to end by itself.")
            ended.add_done_callback(lambda _: in_thread(self._thread.close))
            return
        self._thread.close()
        atexit.unregister(self._thread.close)
        ended.result()

    async def _end(self) -> None:
        earlier = {task for task in asyncio.all_tasks() if task.get_coro() in self._spared}
        await asyncio.gather(*earlier - {asyncio.current_task()}, return_exceptions=True)
        super().close()

    def _submit(self, method: str, calls: Calls) -> list[Any]:
        return list(map(LocalRef, self._send_all(method, calls, is_spared=True)))

    def _run(self, method: str, calls: Calls) -> list[Any]:
        return fetch(list(map(LocalRef, self._send_all(method, calls))))

    async def _run_async(self, method: str, calls: Calls, *, blocking: bool = True) -> list[Any]:
        if not blocking:
            return self._submit(method, calls)
        return await gather(map(asyncio.wrap_future, self._send_all(method, calls)))

    def _send_all(self, method: str, calls: Calls, *, is_spared: bool = False) -> list[Future[Any]]:
        futures = []
        for rank, arguments in calls.items():
            bound = self._method(rank, method)
            # Here, since the thread cannot wait for a result that it has yet to compute.
            args, kwargs = materialize(arguments, deferred=wants_values(bound))
            futures.append(self._send(method, partial(bound, *args, **kwargs), is_spared=is_spared))
        return futures

    def _send(self, name: str, work: Callable[[], Any], *, is_spared: bool = False) -> Future[Any]:
        """Run `work` on the thread, and await the coroutine that it may return."""
        if self._is_closed:
            raise ClusterError(f"Cannot call {name}: the group is closed. Create a new one.")

        async def run(driver: asyncio.AbstractEventLoop | None) -> Any:
            if self._is_closed and not is_spared:
                raise asyncio.CancelledError
            _driver_loop.set(driver)
            with refusing_exit():
                result = work()
                return await result if inspect.iscoroutine(result) else result

        coroutine = run(asyncio._get_running_loop())
        if is_spared:
            self._spared.add(coroutine)
        return self._thread.submit(coroutine)


@contextmanager
def refusing_exit() -> Iterator[None]:
    """Turn a worker's exit into an error. It would stop the event loop, with no call answered."""
    try:
        yield
    except (SystemExit, KeyboardInterrupt) as error:
        raise RuntimeError(f"The worker tried to exit, with {error!r}.") from error


async def wait_for_driver() -> None:
    """In a worker: wait until the driver has reacted to the results so far, and its calls are here.

    Which calls arrive together then does not depend on the threads' timing, for a driver that
    waits on nothing else. A worker on Ray only lets its own event loop settle.
    """
    own, driver = asyncio.get_running_loop(), _driver_loop.get()
    # Twice there and back, since a result may first need the call that collects it.
    for loop in (own, driver, own, driver, own) if driver else (own,):
        settled: Future[None] = Future()
        with suppress(RuntimeError):  # the driver's loop has closed
            loop.call_soon_threadsafe(_count_passes, loop, _SETTLING_PASSES, settled)
            if not await is_done_within(settled, _DRIVER_TIMEOUT_S):
                return


def _count_passes(loop: asyncio.AbstractEventLoop, left: int, settled: Future[None]) -> None:
    if left:
        loop.call_soon(_count_passes, loop, left - 1, settled)
    else:
        settled.set_result(None)
