"""The processes that train one model together."""

from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")

_AXES = ("copies", "data", "expert", "sequence", "tensor")  # the last one's ranks are neighbours


class Parallel(NamedTuple):
    """Over how many ranks each of these is split."""

    tensor: int = 1
    sequence: int = 1
    expert: int = 1

    @property
    def size(self) -> int:
        return self.tensor * self.sequence * self.expert

    @property
    def team(self) -> int:
        """So many neighbouring ranks work on the same examples."""
        return self.tensor * self.sequence


PLAIN = Parallel()


class Ranks:
    """One grid of all trainers. Each run of `shard_size` holds one copy of the model between them.

    Without arguments it is this process alone, and needs no process group.
    """

    def __init__(
        self,
        size: int = 1,
        shard_size: int = 1,
        device_type: str = "cpu",
        parallel: Parallel = PLAIN,
    ) -> None:
        self.size, self.shard_size, self.copies = size, shard_size, size // shard_size
        self.parallel, self._device_type = parallel, device_type
        self.rank = dist.get_rank() if size > 1 else 0
        self.team = self.rank // parallel.team
        self._grid = torch.arange(size, device="cpu").view(self.copies, -1, *reversed(parallel))
        self.mesh = cache(self._mesh)

    def _mesh(self, axis: str) -> DeviceMesh:
        """The grid as copies, by `axis` ("cuts"), by the rest ("shards"). All ranks ask at once."""
        grid = self._grid.movedim(_AXES.index(axis), 1).flatten(2)
        groups = [_group_along(grid, dim) for dim in range(grid.ndim)]
        names = ("copies", "cuts", "shards")
        return DeviceMesh.from_group(groups, self._device_type, grid, mesh_dim_names=names)

    def gather(self, value: T) -> list[T]:
        """A value for each team, in their order. All ranks must call this together."""
        return self.gather_all(value)[:: self.parallel.team]

    def gather_all(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def gather_in_copy(self, value: T) -> list[T]:
        """The values of the ranks that share this rank's copy of the model."""
        first = self.rank - self.rank % self.shard_size
        return self.gather_all(value)[first : first + self.shard_size]

    def sum_over(self, axis: str, tensors: list[torch.Tensor]) -> None:
        """In place, over the copies or over the tensor ranks."""
        if self._grid.shape[_AXES.index(axis)] > 1:
            group = self.mesh("tensor").get_group("copies" if axis == "copies" else "cuts")
            for work in [dist.all_reduce(t, group=group, async_op=True) for t in tensors]:
                work.wait()


def _group_along(grid: torch.Tensor, dim: int) -> dist.ProcessGroup:
    """With the time-out of all ranks. A mesh's own groups would get torch's default."""
    world: Any = dist.group.WORLD
    if grid.shape[dim] == world.size():
        return world
    lines = grid.movedim(dim, -1).flatten(0, -2).tolist()
    return dist.new_subgroups_by_enumeration(lines, timeout=world.get_group_store().timeout)[0]
