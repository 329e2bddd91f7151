"""The runtime whose workers are Ray actors."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from baton.controller.layout import divide
from baton.controller.ray import cluster, vitals
from baton.controller.ray.classes import RayClassWithInitArgs
from baton.controller.ray.group import RayWorkerGroup
from baton.controller.ray.pool import RayResourcePool
from baton.controller.ray.reservation import Demand
from baton.controller.ray.session import connect
from baton.controller.runtime import Node, Runtime


class RayRuntime(Runtime):
    def __init__(self, cleanup: ExitStack, address: str | None, timeout_s: float) -> None:
        super().__init__(cleanup)
        self._timeout_s = timeout_s
        cleanup.enter_context(connect(address))

    @property
    def is_lost(self) -> bool:
        return vitals.loss() is not None

    def pool(self, size: int) -> RayResourcePool:
        demand = Demand.of(use_gpu=True)
        nodes = cluster.nodes()
        counts = divide(size, list(demand.room(nodes).values()))
        if counts is None:  # as on empty nodes like these, which an autoscaler may add
            most = max(int(node.total.get(demand.resource, 0) / demand.amount) for node in nodes)
            counts = divide(size, [most] * size) if most else [1] * size
        pool = RayResourcePool(counts, use_gpu=demand.resource != "CPU")
        pool._impatience = self._impatience
        self._cleanup.callback(pool.release)
        pool.get_placement_groups()
        return pool

    def group(
        self, pool: Any, cls: type, *args: Any, env: Mapping[str, str] | None = None
    ) -> RayWorkerGroup:
        recipe = RayClassWithInitArgs(cls, *args)
        group = RayWorkerGroup(pool, recipe, worker_env=env, timeout_s=self._timeout_s)
        return self._cleanup.enter_context(group)

    def describe(self) -> list[Node]:
        return cluster.nodes()
