"""A slot on a named node that reserves nothing, for a worker that needs no device."""

from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from baton.controller.ray.pool import RayResourcePool, Slot
from baton.controller.resources import Node

# Ray sends a result of under 100 KiB to the caller with the reply, and whoever is given its
# reference then asks the caller for it. A larger one stays on the node that made it.
VARIABLES = {"RAY_max_direct_call_object_size": str(16 * 2**10)}


class UnreservedPool(RayResourcePool):
    """A worker starts in it even where others hold every CPU, and fails if the node is dead."""

    def __init__(self, node: Node) -> None:
        super().__init__([1], use_gpu=False)
        self._slot = Slot(None, 0, "CPU", node.id, node.address)

    def _reserved(self, strategy: str = "STRICT_PACK", name: str | None = None) -> list[Slot]:
        return [self._slot]


def scheduling_strategy(slot: Slot) -> Any:
    return NodeAffinitySchedulingStrategy(slot.node, soft=False)


def own_node() -> str:
    return ray.get_runtime_context().get_node_id()
