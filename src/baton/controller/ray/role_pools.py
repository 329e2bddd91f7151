"""verl's table of named pools, and of the roles that use each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from baton.controller.ray.pool import RayResourcePool


@dataclass
class ResourcePoolManager:
    """Pools by name. Each is reserved on first use, and raises then if it does not fit."""

    resource_pool_spec: Mapping[str, Sequence[int]]  # each pool's slots on each node
    mapping: Mapping[Any, str]  # from a role to its pool's name
    max_colocate_count: int = 3
    resource_pool_dict: dict[str, RayResourcePool] = field(default_factory=dict)

    def create_resource_pool(self) -> None:
        for name, slots in self.resource_pool_spec.items():
            self.resource_pool_dict[name] = RayResourcePool(
                slots, name_prefix=name, max_colocate_count=self.max_colocate_count
            )

    def get_resource_pool(self, role: Any) -> RayResourcePool:
        if (name := self.mapping.get(role)) not in self.resource_pool_dict:
            raise KeyError(
                f"The role {role} has no pool. Map it to one of {list(self.resource_pool_spec)}, "
                "and call create_resource_pool first."
            )
        return self.resource_pool_dict[name]

    def get_n_gpus(self) -> int:
        return sum(map(sum, self.resource_pool_spec.values()))
