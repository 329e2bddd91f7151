"""Runtimes, which decide where a run's workers are placed and how they are wrapped."""

import os
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any, Literal

from baton.controller.group import ThreadWorkerGroup, WorkerGroup
from baton.controller.resources import Node, ResourcePool
from baton.errors import ClusterError
from baton.support.plugins import extra_command


class Runtime:
    """Makes pools and groups: in this process, on a thread, unless it is a `RayRuntime`."""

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

    @property
    def own_node(self) -> str:
        """The id of the node that this process is on."""
        return "local"

    def pool_on(self, node: Node) -> ResourcePool:
        """One slot on `node`, which has no accelerator and reserves nothing."""
        return ResourcePool([1])

    def pool(self, size: int) -> ResourcePool:
        """Reserve `size` accelerators, or CPUs where there are none, on as few nodes as it can."""
        return ResourcePool([size])

    def pools(self, size: int, count: int) -> Sequence[ResourcePool]:
        """Reserve `count` pools at once, each of `size` on one node."""
        return [self.pool(size) for _ in range(count)]

    def group(
        self, pool: Any, cls: type, *args: Any, env: Mapping[str, str] | None = None
    ) -> WorkerGroup:
        """Construct `cls(*args)` in each of the pool's slots."""
        group = ThreadWorkerGroup(cls, *args, world_size=pool.world_size, worker_env=env)
        return self._cleanup.enter_context(group)

    def groups(
        self, pools: Sequence[Any], classes: Sequence[type], env: Mapping[str, str] | None = None
    ) -> Sequence[WorkerGroup]:
        """A `group` for each pool and class. They start side by side."""
        return [self.group(pool, cls, env=env) for pool, cls in zip(pools, classes, strict=True)]

    def describe(self) -> list[Node]:
        cpus = {"CPU": float(os.cpu_count() or 1)}
        return [Node(id="local", address=socket.gethostname(), total=cpus, free=cpus)]


class RayRuntime(Runtime):
    """The runtime whose workers are Ray actors. Ray is imported when one is made."""

    def __init__(self, cleanup: ExitStack, address: str | None, timeout_s: float) -> None:
        from baton.controller import ray

        super().__init__(cleanup)
        self._ray, self._timeout_s = ray, timeout_s
        cleanup.enter_context(ray.connect(address))

    @property
    def is_lost(self) -> bool:
        return self._ray.cluster.loss() is not None

    @property
    def own_node(self) -> str:
        return self._ray.unreserved.own_node()

    def pool_on(self, node: Node) -> ResourcePool:
        return self._ray.unreserved.UnreservedPool(node)

    def pool(self, size: int) -> ResourcePool:
        pool = self._ray.pool.packed_pool(size, self._impatience)
        self._cleanup.callback(pool.release)
        pool.get_placement_groups()
        return pool

    def pools(self, size: int, count: int) -> Sequence[ResourcePool]:
        pools = self._ray.pool.single_node_pools(size, count, self._impatience) if count else []
        self._cleanup.callback(self._ray.pool.release_pools, pools)
        return pools

    def group(
        self, pool: Any, cls: type, *args: Any, env: Mapping[str, str] | None = None
    ) -> WorkerGroup:
        recipe = self._ray.RayClassWithInitArgs(cls, *args)
        group = self._ray.RayWorkerGroup(pool, recipe, worker_env=env, timeout_s=self._timeout_s)
        return self._cleanup.enter_context(group)

    def groups(
        self, pools: Sequence[Any], classes: Sequence[type], env: Mapping[str, str] | None = None
    ) -> Sequence[WorkerGroup]:
        groups = self._ray.group.start_groups(pools, classes, env, self._timeout_s)
        self._cleanup.callback(self._ray.group.close_groups, groups)
        return groups

    def describe(self) -> list[Node]:
        return self._ray.cluster.nodes()


@contextmanager
def open_runtime(
    name: Literal["local", "ray"], *, address: str | None = None, timeout_s: float = 1800.0
) -> Iterator[Runtime]:
    """Open a runtime. Leaving ends its groups, its pools, and the cluster if it started one."""
    with ExitStack() as cleanup:
        if name == "local":
            yield Runtime(cleanup)
            return
        if name != "ray":
            raise ValueError(f"There is no runtime {name!r}. Give local or ray.")
        if find_spec("ray") is None:
            raise ClusterError(
                "The ray runtime needs Ray, which is not installed. Use the local runtime, or "
                f"run: {extra_command('ray')}"
            )

        yield RayRuntime(cleanup, address, timeout_s)
