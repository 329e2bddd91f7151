"""Reserve slots as placement groups, or say promptly why they do not fit."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from threading import Event
from typing import Any

import ray

from baton.controller.layout import place
from baton.controller.ray import cluster, vitals
from baton.controller.ray.session import is_embedded
from baton.controller.runtime import Node
from baton.device.kinds import ACCELERATORS
from baton.errors import ClusterError

log = logging.getLogger(__name__)
_SLIVER = 0.001
_GRACE_S = 3.0  # Ray's view of what is free lags, and an earlier job may just be leaving
_GRANT_TIMEOUT_S = 30.0
_REMINDER_S = 60.0


@dataclass(frozen=True, slots=True)
class Demand:
    """What one slot reserves."""

    resource: str
    amount: float
    accelerator_type: str | None = None

    @classmethod
    def of(cls, use_gpu: bool, accelerator_type: str | None = None) -> "Demand":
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
        return (
            f"The pool wants {sum(counts)} {kind}, as {list(counts)} per node, and the cluster has "
            f"{sum(room.values())} free ({each})."
        )


def reserve(
    counts: Sequence[int],
    demand: Demand,
    *,
    strategy: str,
    name: str,
    detached: bool,
    impatience: Event | None = None,
) -> list[Any]:
    """A granted placement group for each count. On failure nothing stays reserved."""

    def attempt(targets: Sequence[str | None], granted: Callable[[Any], bool]) -> list[Any]:
        groups: list[Any] = []
        complete = False
        try:
            for entry, (count, target) in enumerate(zip(counts, targets, strict=True)):
                group = ray.util.placement_group(
                    [demand.bundle(nodes)] * count,
                    strategy=strategy,
                    name=f"{name}{entry}",
                    lifetime="detached" if detached else None,
                    _soft_target_node_id=target if strategy == "STRICT_PACK" else None,
                )
                groups.append(group)
                if target is not None:  # one at a time, so that device ids rise with the ranks
                    group.wait(_GRACE_S)
            complete = all(map(granted, groups))
        except ray.exceptions.RaySystemError as error:
            raise ClusterError(
                f"Ray refused the pool {name}: {error} Give the pool another name_prefix."
            ) from error
        finally:
            if not complete:
                release(groups)
        if complete:
            _await_view(groups, present=True)
        return groups if complete else []

    started = time.monotonic()
    while True:
        nodes = cluster.nodes()
        room = demand.room(nodes)
        plan: Sequence[str | None] | None = place(counts, room)
        if strategy != "STRICT_PACK" and sum(room.values()) >= sum(counts):
            plan = [None] * len(counts)
        if plan and (groups := attempt(plan, lambda group: group.wait(_GRACE_S))):
            return groups
        if time.monotonic() - started > (_GRANT_TIMEOUT_S if plan else _GRACE_S):
            break
        time.sleep(0.1)

    shortage = demand.shortage(counts, cluster.nodes())
    if timeout_s := cluster.autoscale_timeout_s():
        deadline = time.monotonic() + timeout_s

        def arrives(group: Any) -> bool:
            while (left_s := deadline - time.monotonic()) > 0:
                log.warning(f"{shortage} Waiting up to {left_s:.0f} s for the autoscaler.")
                for _ in range(max(1, int(min(left_s, _REMINDER_S)))):
                    if group.wait(1):
                        return True
                    if impatience and impatience.is_set():
                        return False
            return False

        if groups := attempt([None] * len(counts), arrives):
            return groups
        raise ClusterError(
            f"{shortage} The autoscaler has not made room within {timeout_s:g} s. Check its "
            f"limits with `ray status`, or set {cluster.AUTOSCALE_VARIABLE} to wait longer."
        )
    raise ClusterError(
        f"{shortage} Ask for fewer, in total or per node, release another pool, or add nodes."
    )


def release(groups: Sequence[Any]) -> None:
    if groups and vitals.is_up():  # else they have gone with the job
        for group in groups:
            ray.util.remove_placement_group(group)
        _await_view(groups, present=False)


def _await_view(groups: Sequence[Any], *, present: bool) -> None:
    """Wait until the free resources show the change, as the next pool is planned from them."""
    deadline = time.monotonic() + _GRACE_S
    while time.monotonic() < deadline:
        if vitals.loss():
            return
        free = ray.available_resources()
        if all((f"bundle_group_{group.id.hex()}" in free) == present for group in groups):
            return
        time.sleep(0.02)
