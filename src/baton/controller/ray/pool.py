"""Pools: slots on a cluster, each for one device or CPU, that groups of workers share."""

import logging
import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from threading import Event
from typing import Any

import ray

from baton.controller.ray import cluster, reservation
from baton.controller.ray.session import ensure_connected
from baton.errors import ClusterError

log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class Slot:
    placement_group: Any
    bundle: int
    resource: str
    node: str
    address: str
    workers: int = 0


class RayResourcePool:
    """`process_on_nodes` slots on each node, reserved on first use."""

    def __init__(
        self,
        process_on_nodes: Sequence[int] | None = None,
        use_gpu: bool = True,
        name_prefix: str | None = None,
        max_colocate_count: int = 10,
        detached: bool = False,
        accelerator_type: str | None = None,
    ) -> None:
        self.store = list(process_on_nodes or [])
        if not all(isinstance(count, int) and count > 0 for count in self.store):
            raise ValueError(
                f"process_on_nodes is {process_on_nodes}. Give 1 or more a node, as in [4, 4]."
            )
        if not 1 <= max_colocate_count <= 1000:
            raise ValueError(f"max_colocate_count is {max_colocate_count}. Give 1 to 1000.")
        self.use_gpu = use_gpu
        self.name_prefix = name_prefix or secrets.token_hex(3)
        self.max_colocate_count = max_colocate_count
        self.detached = detached
        self.accelerator_type = accelerator_type
        self._slots: list[Slot] = []
        self._impatience: Event | None = None  # ends a wait for the autoscaler
        self._is_view = False  # of slots that another pool has reserved

    @property
    def world_size(self) -> int:
        return sum(self.store)

    def get_placement_groups(
        self, strategy: str = "STRICT_PACK", name: str | None = None, device_name: str | None = None
    ) -> list[Any]:
        """One for each node entry. The cluster decides the kind of device, not `device_name`."""
        return list(_placement_groups(self._reserved(strategy, name)))

    def release(self) -> None:
        """Free the reservation, which ends the workers on it. A later use reserves again."""
        groups = _placement_groups(self._slots)
        if any(count < group.bundle_count for group, count in groups.items()):
            raise ClusterError(
                "This pool shares its reservation with other parts. Release the pool that it was "
                "split from."
            )
        reservation.release(list(groups))

    def _reserved(self, strategy: str = "STRICT_PACK", name: str | None = None) -> list[Slot]:
        """The slot of each rank."""
        ensure_connected()
        tables = map(ray.util.placement_group_table, _placement_groups(self._slots))
        if self._slots and all(table and table["state"] == "CREATED" for table in tables):
            return self._slots
        if self._is_view:
            raise ClusterError(
                "The pool that this one was split or merged from has been released, or has lost a "
                "node. Split or merge it again."
            )
        if not self.store:
            raise ValueError("The pool has no slots. Give process_on_nodes, as in [4, 4].")
        self.release()
        self._slots = _node_by_node(self._reserve(strategy, name))
        return self._slots

    def _reserve(self, strategy: str, name: str | None) -> list[Slot]:
        demand = reservation.Demand.of(self.use_gpu, self.accelerator_type)
        groups = reservation.reserve(
            self.store,
            demand,
            strategy=strategy,
            name=name or f"{self.name_prefix}_{secrets.token_hex(3)}:",
            detached=self.detached,
            impatience=self._impatience,
        )
        if self.use_gpu and demand.resource == "CPU":
            log.warning(
                "The cluster has no accelerators, so this pool's workers are CPU processes. "
                "Pass use_gpu=False if that is what you want."
            )
        addresses = {node.id: node.address for node in cluster.nodes()}
        return [
            Slot(group, bundle, demand.resource, node, addresses.get(node, ""))
            for group in groups
            for bundle, node in sorted(
                ray.util.placement_group_table(group)["bundles_to_node_id"].items()
            )
        ]

    def _view(self, slots: list[Slot]) -> "RayResourcePool":
        counts = [len(list(run)) for _, run in groupby(slots, key=lambda slot: slot.node)]
        view = RayResourcePool(
            counts,
            self.use_gpu,
            None,
            self.max_colocate_count,
            self.detached,
            self.accelerator_type,
        )
        view._slots, view._is_view = slots, True
        return view


def split_resource_pool(
    resource_pool: RayResourcePool, split_size: int | Sequence[int]
) -> list[RayResourcePool]:
    """Adjacent parts of one reservation: each of `split_size` slots, or of the sizes listed."""
    total = resource_pool.world_size
    if isinstance(split_size, int):
        sizes = [split_size] * (total // max(split_size, 1))
    else:
        sizes = list(split_size)
    if sum(sizes) != total or min(sizes, default=0) < 1:
        raise ValueError(
            f"A pool of {total} cannot be split by {split_size}. Give a size that divides "
            f"{total}, or a list of positive sizes that add up to it."
        )
    slots = resource_pool._reserved()
    parts = zip(sizes, accumulate(sizes), strict=True)
    return [resource_pool._view(slots[end - size : end]) for size, end in parts]


def merge_resource_pool(rp1: RayResourcePool, rp2: RayResourcePool) -> RayResourcePool:
    """A pool over both reservations. The two stay usable."""
    for setting in ("use_gpu", "max_colocate_count", "detached"):
        if getattr(rp1, setting) != getattr(rp2, setting):
            raise ValueError(
                f"Pools with {setting}={getattr(rp1, setting)} and {setting}="
                f"{getattr(rp2, setting)} cannot be merged. Give both the same."
            )
    slots = rp1._reserved() + rp2._reserved()
    if len(set(slots)) < len(slots):
        raise ValueError("These pools overlap, so two ranks would share a slot. Merge others.")
    return rp1._view(_node_by_node(slots))


def _node_by_node(slots: list[Slot]) -> list[Slot]:
    return sorted(slots, key=lambda slot: (slot.address, slot.node))


def _placement_groups(slots: Sequence[Slot]) -> Counter[Any]:
    return Counter(slot.placement_group for slot in slots)
