"""Where the trainer's workers run. A runtime only decides how they are wrapped and placed."""

import os
import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Literal, Protocol

from baton.controller.group import WorkerGroup
from baton.controller.local import LocalWorkerGroup
from baton.errors import ClusterError
from baton.support.plugins import extra_command


class ClusterLostError(ClusterError):
    """The cluster itself has stopped, so new workers would do no better."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Node:
    id: str  # as in `WorkerGroup.nodes`
    address: str
    total: Mapping[str, float]  # by Ray's names: CPU, GPU, memory, ...
    free: Mapping[str, float]


class Pool(Protocol):
    @property
    def world_size(self) -> int: ...


class Runtime(ABC):
    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._impatience = threading.Event()

    def stop_waiting(self) -> None:
        """From now on, a pool that waits for an autoscaler gives up. Any thread may call this."""
        self._impatience.set()

    @property
    def is_lost(self) -> bool:
        """Whether the cluster is known to have stopped."""
        return False

    @abstractmethod
    def pool(self, size: int) -> Pool:
        """Reserve `size` accelerators, or CPUs where there are none, on as few nodes as it can."""

    @abstractmethod
    def group(
        self, pool: Any, cls: type, *args: Any, env: Mapping[str, str] | None = None
    ) -> WorkerGroup:
        """Construct `cls(*args)` in each of the pool's slots."""

    @abstractmethod
    def describe(self) -> list[Node]: ...


@dataclass(frozen=True, slots=True)
class _LocalPool:
    world_size: int


class _LocalRuntime(Runtime):
    def pool(self, size: int) -> Pool:
        return _LocalPool(size)

    def group(
        self, pool: Any, cls: type, *args: Any, env: Mapping[str, str] | None = None
    ) -> WorkerGroup:
        group = LocalWorkerGroup(cls, *args, world_size=pool.world_size, worker_env=env)
        return self._cleanup.enter_context(group)

    def describe(self) -> list[Node]:
        cpus = {"CPU": float(os.cpu_count() or 1)}
        return [Node(id="local", address=socket.gethostname(), total=cpus, free=cpus)]


@contextmanager
def open_runtime(
    name: Literal["local", "ray"], *, address: str | None = None, timeout_s: float = 1800.0
) -> Iterator[Runtime]:
    """On leaving, end its groups, free its pools, and stop the cluster if it started one."""
    with ExitStack() as cleanup:
        if name == "local":
            yield _LocalRuntime(cleanup)
            return
        if name != "ray":
            raise ValueError(f"There is no runtime {name!r}. Give local or ray.")
        if find_spec("ray") is None:
            raise ClusterError(
                "The ray runtime needs Ray, which is not installed. Use the local runtime, or "
                f"run: {extra_command('ray')}"
            )
        from baton.controller.ray.runtime import RayRuntime

        yield RayRuntime(cleanup, address, timeout_s)
