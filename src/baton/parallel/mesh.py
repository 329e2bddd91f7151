"""The grid of the ranks that train one model, and collectives over its axes."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")

_AXES = ("dp_replicate", "dp_shard", "expert", "sequence", "tensor")  # the last is innermost


class ParallelSizes(NamedTuple):
    """The sizes of tensor, sequence and expert parallelism."""

    tensor: int = 1
    sequence: int = 1
    expert: int = 1

    @property
    def size(self) -> int:
        return self.tensor * self.sequence * self.expert

    @property
    def model_parallel(self) -> int:
        """The size of a model-parallel group: neighbouring ranks that work on the same examples."""
        return self.tensor * self.sequence


DP_ONLY = ParallelSizes()


class ParallelDims:
    """The grid of all trainers. Each run of `shard_size` ranks holds one replica of the model.

    Without arguments it is this process alone, and needs no process group. All ranks must call its
    methods together, in the same order.
    """

    def __init__(
        self,
        size: int = 1,
        shard_size: int = 1,
        device_type: str = "cpu",
        parallel: ParallelSizes = DP_ONLY,
    ) -> None:
        self.size, self.shard_size, replicas = size, shard_size, size // shard_size
        self.parallel, self._device_type = parallel, device_type
        self.rank = dist.get_rank() if size > 1 else 0
        self.dp_rank = self.rank // parallel.model_parallel
        self._grid = torch.arange(size, device="cpu").view(replicas, -1, *reversed(parallel))
        self.mesh = cache(self._mesh)

    def _mesh(self, axis: str) -> DeviceMesh:
        """A 3-D mesh: HSDP's replicas, the tensor, sequence or expert `axis`, and FSDP's shards."""
        grid = self._grid.movedim(_AXES.index(axis), 1).flatten(2)
        groups = [_group_along(grid, dim) for dim in range(grid.ndim)]
        names = ("dp_replicate", "split", "dp_shard")
        return DeviceMesh.from_group(groups, self._device_type, grid, mesh_dim_names=names)

    def collectives(self, axis: str) -> "Collectives":
        return Collectives(self.mesh(axis).get_group("split"))

    def gather(self, value: T) -> list[T]:
        """A value for each data-parallel rank, in their order."""
        return self.gather_all(value)[:: self.parallel.model_parallel]

    def gather_all(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def gather_in_replica(self, value: T) -> list[T]:
        """The values of the ranks that share this rank's replica of the model."""
        first = self.rank - self.rank % self.shard_size
        return self.gather_all(value)[first : first + self.shard_size]

    def sum_over(self, axis: str, tensors: list[Tensor]) -> None:
        """All-reduce in place, over the axis "dp_replicate" or "tensor"."""
        if self._grid.shape[_AXES.index(axis)] > 1:
            group = self.mesh("tensor").get_group("split" if axis == "tensor" else axis)
            for work in [dist.all_reduce(t, group=group, async_op=True) for t in tensors]:
                work.wait()


def _group_along(grid: Tensor, dim: int) -> dist.ProcessGroup:
    """With the time-out of all ranks. A mesh's own groups would get torch's default."""
    world: Any = dist.group.WORLD
    if grid.shape[dim] == world.size():
        return world
    lines = grid.movedim(dim, -1).flatten(0, -2).tolist()
    return dist.new_subgroups_by_enumeration(lines, timeout=world.get_group_store().timeout)[0]


class Collectives:
    """Differentiable collectives over one process group.

    Where ranks hold the same tensor, each also gets its whole gradient, as all take the same loss.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self.rank, self.size = group, group.rank(), group.size()

    def copy(self, values: Tensor) -> Tensor:
        """The identity, before each rank does its own part of the work on the same `values`."""
        return _Collective.apply(values, _same, self._sum)

    def all_reduce(self, terms: Tensor) -> Tensor:
        return _Collective.apply(terms, self._sum, _same)

    def all_gather(self, part: Tensor) -> Tensor:
        """All ranks' parts, which have one shape, as [ranks, ...]."""
        return _Collective.apply(part, self._stack, lambda grad: grad[self.rank])

    def scatter(self, parts: Tensor) -> Tensor:
        """This rank's part of `parts`, [ranks, ...], which every rank has."""
        return _Collective.apply(parts, lambda every: every[self.rank].clone(), self._stack)

    def all_to_all(
        self, rows: Tensor, sent: list[int] | None = None, received: list[int] | None = None
    ) -> Tensor:
        """Send each rank its run of `rows`, of equal length unless `sent` says otherwise."""
        there, back = partial(self._swap, sent, received), partial(self._swap, received, sent)
        return _Collective.apply(rows, there, back)

    def _sum(self, terms: Tensor) -> Tensor:
        total = terms.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self._group)
        return total

    def _stack(self, part: Tensor) -> Tensor:
        parts = part.new_empty(self.size, *part.shape)
        dist.all_gather(list(parts.unbind()), part.contiguous(), self._group)
        return parts

    def _swap(self, sent: list[int] | None, received: list[int] | None, rows: Tensor) -> Tensor:
        result = rows.new_empty(len(rows) if received is None else sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, self._group)
        return result


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, forward: Callable[..., Tensor], backward: Callable[..., Tensor]
    ) -> Tensor:
        ctx.step = backward
        return forward(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.step(grad), None, None


def _same(values: Tensor) -> Tensor:
    return values.view_as(values)
