"""What runs in a worker's process: the Ray actor that holds the worker, and its preparation.

The actor keeps the worker's calls in order, and reports from another thread while it is stuck.
"""

import asyncio
import inspect
import os
import secrets
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from types import FrameType
from typing import Any

import psutil
import ray

from baton import device
from baton.controller import distributed
from baton.controller.dispatch import (
    Arguments,
    Deferred,
    bound_method,
    is_ref,
    materialize,
    methods_of,
    wants_values,
)
from baton.controller.group import refusing_exit
from baton.controller.ray import private
from baton.device import ACCELERATORS
from baton.errors import ClusterError
from baton.support.retry import report_progress, seconds_since_progress

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"
_MAX_FRAMES = 12
_held: list[socket.socket] = []
_SIDE_CHANNEL = "baton_side"
# The caller, how many calls it has sent before, the method, and its arguments. One tuple, as Ray
# would hold back a call whose argument is a ref, and drop it if that ref fails.
_Message = tuple[str | None, int, str, Arguments]


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerStatus:
    """What a worker's process is doing, as the driver asks when a call fails or stalls."""

    idle_s: float  # since the last `report_progress`
    failed_ago_s: float | None  # an age, since the nodes' clocks differ
    collectives: int | None  # how many it has entered; None without torch.distributed
    stack: str  # empty when no call is running


class _Actor:
    """Holds a worker, and knows which of its calls are in progress."""

    def __init__(self) -> None:
        self._worker: Any = None
        self._threads: set[int] = set()  # those inside a plain method
        self._coroutines: dict[Any, int] = {}  # with their loop's thread
        self._failed_at: dict[str, float] = {}

    def _baton_apply(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run `function` on the worker's thread, to which torch ties the current device."""
        return _tracked(self._threads, function, *args)

    def _baton_construct(self, cls: type, arguments: Arguments) -> None:
        self._worker = _tracked(self._threads, _invoke, cls, arguments)

    @ray.method(concurrency_group=_SIDE_CHANNEL)
    def _baton_status(self, method: str) -> WorkerStatus:
        failed_at = self._failed_at.get(method)
        return WorkerStatus(
            idle_s=seconds_since_progress(),
            failed_ago_s=None if failed_at is None else time.monotonic() - failed_at,
            collectives=_collectives_entered(),
            stack=_stack(self._threads, dict(self._coroutines)),
        )

    @ray.method(concurrency_group=_SIDE_CHANNEL)
    def _baton_aside(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)


class _PlainActor(_Actor):
    """For a worker without async methods. Ray runs its calls one by one, in order."""

    def _baton_call(self, message: _Message) -> Any:
        _, _, name, arguments = message
        try:
            return _tracked(self._threads, _invoke, bound_method(self._worker, name), arguments)
        except BaseException:
            self._failed_at[name] = time.monotonic()
            raise
        finally:
            report_progress()  # for the calls that queue behind it


class _AsyncActor(_Actor):
    """For a worker with async methods. Ray lets a small call overtake a large one."""

    def __init__(self) -> None:
        super().__init__()
        self._started: dict[str | None, int] = {}
        self._turns: dict[tuple[str | None, int], asyncio.Event] = {}

    def _baton_construct(self, cls: type, arguments: Arguments) -> None:
        with refusing_exit():
            super()._baton_construct(cls, arguments)

    async def _baton_call(self, message: _Message) -> Any:
        caller, number, name, arguments = message
        if caller is not None and number > self._started.get(caller, 0):
            await self._turns.setdefault((caller, number), asyncio.Event()).wait()
        try:
            try:
                method = bound_method(self._worker, name)
                values = (*arguments[0], *arguments[1].values())
                if any(is_ref(value) or isinstance(value, Deferred) for value in values):
                    # They may be results of this very loop.
                    fetch = partial(materialize, arguments, deferred=wants_values(method))
                    arguments = await asyncio.to_thread(_tracked, self._threads, fetch)
            finally:
                self._started[caller] = number + 1
                if turn := self._turns.pop((caller, number + 1), None):
                    turn.set()
            result = _tracked(self._threads, method, *arguments[0], **arguments[1])
            if not inspect.iscoroutine(result):
                return result
            self._coroutines[result] = threading.get_ident()
            try:
                return await result
            finally:
                del self._coroutines[result]
        except BaseException:
            self._failed_at[name] = time.monotonic()
            with refusing_exit():
                raise


def actor_class(cls: type) -> Any:
    """An actor class with the name and methods of `cls`, so that plain handles work too."""
    methods = methods_of(cls)
    is_async = any(map(inspect.iscoroutinefunction, methods.values()))
    return _actor_class(cls.__name__, tuple(methods), is_async)


@cache
def _actor_class(title: str, methods: tuple[str, ...], is_async: bool) -> Any:
    def forward(name: str) -> Callable[..., Any]:
        def plain(self: Any, *args: Any, **kwargs: Any) -> Any:
            return self._baton_call((None, 0, name, (args, kwargs)))

        async def awaited(self: Any, *args: Any, **kwargs: Any) -> Any:
            return await self._baton_call((None, 0, name, (args, kwargs)))

        method = awaited if is_async else plain
        method.__name__ = name
        return method

    members = {name: forward(name) for name in methods}
    actor = type(title, (_AsyncActor if is_async else _PlainActor,), members)
    return ray.remote(concurrency_groups={_SIDE_CHANNEL: 1})(actor)


def _invoke(method: Callable[..., Any], arguments: Arguments) -> Any:
    args, kwargs = materialize(arguments, deferred=wants_values(method))
    return method(*args, **kwargs)


def _tracked(threads: set[int], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    threads.add(threading.get_ident())
    try:
        return function(*args, **kwargs)
    finally:
        threads.discard(threading.get_ident())


def _stack(threads: set[int], coroutines: dict[Any, int]) -> str:
    """Where the worker's own code is: in a busy thread, or else in a waiting coroutine."""
    busy = [*threads, *(thread for each, thread in coroutines.items() if each.cr_running)]
    frames: list[FrameType] = []
    if busy:
        for frame, _ in traceback.walk_stack(sys._current_frames().get(busy[0])):
            if frame.f_code.co_filename == __file__:
                break
            frames.insert(0, frame)
    elif coroutines:
        frames = list(_awaited_frames(next(iter(coroutines))))
    lines = [(frame, frame.f_lineno) for frame in frames[-_MAX_FRAMES:]]
    text = "".join(traceback.StackSummary.extract(lines).format()).rstrip()
    return text or ("  (in compiled code)" if busy else "")


def _awaited_frames(coroutine: Any) -> Iterator[FrameType]:
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        yield frame
        coroutine = coroutine.cr_await


def _collectives_entered() -> int | None:
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    # The counter is private, and torch may be half imported. A stall is reported without it.
    with suppress(AttributeError, RuntimeError):
        if c10d is not None and c10d.is_initialized():
            return sum(group._get_sequence_number_for_group() for group in list(c10d._world.pg_map))
    return None


@dataclass(frozen=True, slots=True, kw_only=True)
class Identity:
    """Which process a rank is, and where."""

    node: str
    address: str
    pid: int
    started_at: float  # tells the process from a later one with its pid
    variables: Mapping[str, str | None]


def identity() -> Identity:
    names = ("MASTER_ADDR", "MASTER_PORT", distributed.VARIABLE)
    return Identity(
        node=ray.get_runtime_context().get_node_id(),
        address=ray.util.get_node_ip_address(),
        pid=os.getpid(),
        started_at=psutil.Process().create_time(),
        variables={name: os.environ.get(name) for name in names},
    )


def hold_port(candidates: Iterable[int]) -> int:
    """A free port for `env://`, kept from others until the worker's own store listens on it."""
    address = ray.util.get_node_ip_address()
    for port in candidates:
        holder = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        try:
            holder.bind((address, port))
        except OSError:
            holder.close()
            continue
        # Only now, so that torch may bind it too, but no other group's `bind` above.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        _held.append(holder)
        return holder.getsockname()[1]
    raise ClusterError(f"No port of {candidates} is free on {address}. Widen master_port_range.")


def prepare(
    variables: Mapping[str, str],
    paths: Sequence[str],
    interface: str | None,
    accelerators: Sequence[str],  # the cluster's kinds
) -> None:
    """Set up the process. The driver's `paths` and `interface` count where this node has them."""
    os.environ.update({**_device_variables(accelerators), **variables})
    if index := int(os.environ["LOCAL_RANK"]):  # the first is current already, without torch
        device.set_device_id(index)
    sys.path.extend(path for path in paths if path not in sys.path)
    # Left alone, gloo listens where the host name leads, which is often loopback.
    if interface not in psutil.net_if_addrs():
        interface = interface_of(ray.util.get_node_ip_address())
    if interface is not None:
        os.environ.setdefault(GLOO_INTERFACE, interface)


def open_meeting(timeout_s: float) -> str:
    """On rank 0: open the meeting point of `init_process_group`, and return its URL."""
    address = ray.util.get_node_ip_address()
    init_method = os.environ.get(distributed.VARIABLE) or "env://"
    if init_method == "env://" and distributed.is_loopback(address):
        # A TCPStore asks the name server about each peer, and this cluster contacts nobody.
        init_method = f"file://{private.session_folder()}/rendezvous.{secrets.token_hex(8)}"
    return distributed.open_meeting(init_method, address, timeout_s)


def interface_of(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return socket.if_nameindex()[0][1] if distributed.is_loopback(address) else None


def _device_variables(accelerators: Sequence[str]) -> dict[str, str]:
    assigned = ray.get_runtime_context().get_accelerator_ids()
    variables = {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    shows_all = any(
        name.startswith("RAY_EXPERIMENTAL_NOSET_") and value.lower() in ("1", "true")
        for name, value in os.environ.items()
    )
    for kind in ACCELERATORS:
        if (ids := assigned.get(kind.resource)) and shows_all:
            visible = private.visible_accelerators(kind.resource)
            variables["LOCAL_RANK"] = str(visible.index(ids[0]) if ids[0] in visible else ids[0])
        elif not ids and not shows_all and kind.resource in accelerators:
            variables[kind.visible_devices] = ""  # they are other pools' to use
    return variables
