"""Resource pools: slots of one device or CPU each, reserved as Ray placement groups."""

import copy
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby
from secrets import token_hex
from threading import Event
from typing import Any

import ray

from baton.controller.ray import cluster
from baton.controller.ray.cluster import ensure_connected, is_embedded
from baton.controller.resources import Node, ResourcePool, divide, place
from baton.device import ACCELERATORS
from baton.errors import ClusterError
from baton.support.retry import wait_until

log = logging.getLogger(__name__)
_SLIVER = 0.001
_GRACE_S = 3.0  # Ray's view of what is free lags, and an earlier job may just be leaving
_GRANT_TIMEOUT_S = 30.0
_REMINDER_S = 60.0
_LISTED = 8  # equal counts in a message


@dataclass(slots=True, eq=False)
class Slot:
    """One bundle of a placement group, with the number of workers that share it."""

    placement_group: Any
    bundle: int
    resource: str
    node: str
    address: str
    workers: int = 0


@dataclass(frozen=True, slots=True)
class _Demand:
    """What one slot reserves."""

    resource: str
    amount: float
    accelerator_type: str | None = None

    @classmethod
    def of(cls, use_gpu: bool, accelerator_type: str | None = None) -> "_Demand":
        resource = cluster.accelerator() if use_gpu else None
        if use_gpu and resource is None and cluster.autoscale_timeout_s():
            resource = ACCELERATORS[0].resource  # nodes that have them may yet come
        if resource is not None:
            # No CPUs with it: a node may have more devices than cores.
            return cls(resource, 1.0, accelerator_type)
        return cls("CPU", _SLIVER if is_embedded() else 1.0, accelerator_type)

    def bundle(self, nodes: Sequence[Node]) -> dict[str, float]:
        if self.accelerator_type is None:
            return {self.resource: self.amount}
        # verl takes the resource's full name, and Ray's own option only the model.
        name = self.accelerator_type
        if ":" not in name and not any(name in node.total for node in nodes):
            name = f"accelerator_type:{name}"
        return {self.resource: self.amount, name: 1e-4}

    def room(self, nodes: Sequence[Node]) -> dict[str, int]:
        """How many more slots each node can take."""
        bundle = self.bundle(nodes).items()
        return {
            node.id: min(int(node.free.get(name, 0) / amount + 1e-6) for name, amount in bundle)
            for node in nodes
        }

    def shortage(self, counts: Sequence[int], nodes: Sequence[Node]) -> str:
        kind = f"{self.resource}s" + (
            f" ({self.accelerator_type})" if self.accelerator_type else ""
        )
        room = self.room(nodes)
        have = {node.id: int(node.total.get(self.resource, 0) / self.amount) for node in nodes}
        each = ", ".join(f"{room[node.id]} of {have[node.id]} on {node.address}" for node in nodes)
        is_long = len(counts) > _LISTED and len(set(counts)) == 1
        layout = f"{len(counts)} times {counts[0]}" if is_long else list(counts)
        return (
            f"The pool wants {sum(counts)} {kind}, as {layout} per node, and the cluster has "
            f"{sum(room.values())} free ({each})."
        )


class RayResourcePool(ResourcePool):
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
        super().__init__(process_on_nodes or [])
        if not all(isinstance(count, int) and count > 0 for count in self.store):
            raise ValueError(
                f"process_on_nodes is {process_on_nodes}. Give 1 or more a node, as in [4, 4]."
            )
        if not 1 <= max_colocate_count <= 1000:
            raise ValueError(f"max_colocate_count is {max_colocate_count}. Give 1 to 1000.")
        self.use_gpu = use_gpu
        self.name_prefix = name_prefix or token_hex(3)
        self.max_colocate_count = max_colocate_count
        self.detached = detached
        self.accelerator_type = accelerator_type
        self._slots: list[Slot] = []
        self._is_impatient: Callable[[], bool] = bool  # true ends a wait for the autoscaler
        self._is_view = False  # of slots that another pool has reserved
        self._is_batch = False  # its entries are about to become pools of their own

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
        _release(list(groups))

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
        demand = _Demand.of(self.use_gpu, self.accelerator_type)
        groups = self._await_groups(demand, strategy, name or f"{self.name_prefix}_{token_hex(3)}:")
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

    def _await_groups(self, demand: _Demand, strategy: str, name: str) -> list[Any]:
        """A granted placement group for each node entry, or promptly the reason why not."""
        counts, started = self.store, time.monotonic()
        request = partial(self._request, demand, strategy, name)
        while True:
            room = demand.room(cluster.nodes())
            plan: Sequence[str | None] | None = place(counts, room, packs=self._is_batch)
            if strategy != "STRICT_PACK" and sum(room.values()) >= sum(counts):
                plan = [None] * len(counts)
            if plan and (groups := request(plan, lambda group: group.wait(_GRACE_S))):
                return groups
            if time.monotonic() - started > (_GRANT_TIMEOUT_S if plan else _GRACE_S):
                break
            time.sleep(0.1)

        shortage = demand.shortage(counts, cluster.nodes())
        if not (timeout_s := cluster.autoscale_timeout_s()):
            raise ClusterError(
                f"{shortage} Ask for fewer, in total or per node, release another pool, or add "
                "nodes."
            )
        deadline = time.monotonic() + timeout_s

        def arrives(group: Any) -> bool:
            while (left_s := deadline - time.monotonic()) > 0:
                log.warning(f"{shortage} Waiting up to {left_s:.0f} s for the autoscaler.")
                for _ in range(max(1, int(min(left_s, _REMINDER_S)))):
                    if (granted := group.wait(1)) or self._is_impatient():
                        return granted
            return False

        if groups := request([None] * len(counts), arrives):
            return groups
        raise ClusterError(
            f"{shortage} The autoscaler has not made room within {timeout_s:g} s. Check its "
            f"limits with `ray status`, or set {cluster.AUTOSCALE_VARIABLE} to wait longer."
        )

    def _request(
        self,
        demand: _Demand,
        strategy: str,
        name: str,
        targets: Sequence[str | None],
        granted: Callable[[Any], bool],
    ) -> list[Any]:
        """Placement groups on the nodes `targets`, or none at all unless each is `granted`."""
        groups: list[Any] = []
        latest: dict[str | None, Any] = {}  # by node
        bundle = demand.bundle(cluster.nodes())
        with ExitStack() as undo:
            undo.callback(_release, groups)
            for entry, (count, target) in enumerate(zip(self.store, targets, strict=True)):
                if target in latest:  # one after the other, so that device ids rise with the ranks
                    latest[target].wait(_GRACE_S)
                try:
                    group = ray.util.placement_group(
                        [bundle] * count,
                        strategy=strategy,
                        name=f"{name}{entry}",
                        lifetime="detached" if self.detached else None,
                        _soft_target_node_id=target if strategy == "STRICT_PACK" else None,
                    )
                except ray.exceptions.RaySystemError as error:
                    raise ClusterError(
                        f"Ray refused the pool {name}: {error} Give the pool another name_prefix."
                    ) from error
                groups.append(group)
                if target is not None and not self._is_batch:
                    latest[target] = group
            if not all(map(granted, groups)):
                return []
            undo.pop_all()
        _await_view(groups, present=True)
        return groups

    def _view(self, slots: list[Slot]) -> "RayResourcePool":
        view = copy.copy(self)
        view.store = [len(list(run)) for _, run in groupby(slots, key=lambda slot: slot.node)]
        view.name_prefix, view._slots, view._is_view = token_hex(3), slots, True
        return view


def packed_pool(size: int, impatience: Event) -> RayResourcePool:
    """A pool on as few nodes as it can be. Setting `impatience` ends its wait for an autoscaler."""
    demand, nodes = _Demand.of(use_gpu=True), cluster.nodes()
    counts = divide(size, list(demand.room(nodes).values()))
    if counts is None:  # as on empty nodes like these, which an autoscaler may add
        most = max(int(node.total.get(demand.resource, 0) / demand.amount) for node in nodes)
        counts = divide(size, [most] * size) if most else [1] * size
    pool = RayResourcePool(counts, use_gpu=demand.resource != "CPU")
    pool._is_impatient = impatience.is_set
    return pool


def single_node_pools(size: int, count: int, impatience: Event) -> list[RayResourcePool]:
    """`count` pools of `size` on one node each. They are reserved at once, but lost one by one."""
    batch = RayResourcePool([size] * count, use_gpu=_Demand.of(use_gpu=True).resource != "CPU")
    batch._is_impatient, batch._is_batch = impatience.is_set, True
    pools = split_resource_pool(batch, size)
    for pool in pools:
        pool._is_view = pool._is_batch = False
    return pools


def release_pools(pools: Sequence[RayResourcePool]) -> None:
    """`release` for several pools that share no reservation, with one wait for all."""
    _release([group for pool in pools for group in _placement_groups(pool._slots)])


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


def _release(groups: Sequence[Any]) -> None:
    if groups and cluster.is_up():  # else they have gone with the job
        for group in groups:
            ray.util.remove_placement_group(group)
        _await_view(groups, present=False)


def _await_view(groups: Sequence[Any], *, present: bool) -> None:
    """Wait until the free resources show the change, as the next pool is planned from them."""
    names = [f"bundle_group_{group.id.hex()}" for group in groups]

    def is_shown() -> bool:
        free = ray.available_resources()
        return all((name in free) == present for name in names)

    with suppress(TimeoutError):
        wait_until(lambda: cluster.loss() or is_shown(), _GRACE_S, "Ray's view lags", 0.02)
