"""The processes that train one model together."""

from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

T = TypeVar("T")


class Ranks:
    """Each run of `shard_size` ranks holds one copy of the model between them.

    Without arguments it is this process alone, and needs no process group.
    """

    def __init__(self, size: int = 1, shard_size: int = 1, device_type: str = "cpu") -> None:
        self.size, self.shard_size, self.copies = size, shard_size, size // shard_size
        self.rank = 0
        if size > 1:
            self.rank = dist.get_rank()
            self._mesh = init_device_mesh(
                device_type, (self.copies, shard_size), mesh_dim_names=("copies", "shards")
            )

    @property
    def shard_mesh(self) -> DeviceMesh:
        return self._mesh["shards"]

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order. All ranks must call this together."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def gather_in_copy(self, value: T) -> list[T]:
        """The values of the ranks that share this rank's copy of the model."""
        first = self.rank - self.rank % self.shard_size
        return self.gather(value)[first : first + self.shard_size]

    def sum_over_copies(self, tensors: list[torch.Tensor]) -> None:
        if self.copies > 1:
            group = self._mesh.get_group("copies")
            for work in [dist.all_reduce(t, group=group, async_op=True) for t in tensors]:
                work.wait()
