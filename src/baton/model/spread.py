"""Where the parts of a sharded model's weights lie.

Tensor and expert parallelism cut a weight first. FSDP2 takes each cut for a weight of its own and
shards it further, so layers compute on plain tensors. Only what leaves the trainers, a checkpoint
or a hand-over, needs the whole weight, as a DTensor over both.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from baton.model.ranks import Ranks
from baton.model.splits import Splits, part_of


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, which shares its memory."""
    detached = tensor.detach()
    return detached.to_local() if isinstance(detached, DTensor) else tensor


def shard_dim(shape: torch.Size, shards: int) -> int:
    """FSDP2 pads all shards to one length, so 8 experts on 64 ranks would take the room of 64.

    Where padding adds over an eighth, each expert's rows are sharded instead, if they divide.
    """
    return int(len(shape) == 3 and -shape[0] % shards > shape[0] / 8 and shape[1] % shards == 0)


class Spread:
    def __init__(self, splits: Splits, ranks: Ranks) -> None:
        self.splits, self.ranks = splits, ranks
        self._meshes = {"tensor": ranks.mesh("tensor")}
        if "experts" in splits.styles.values():
            self._meshes["expert"] = ranks.mesh("expert")
        self._shapes: dict[str, torch.Size] = {}  # of the whole weights

    def mesh(self, name: str) -> DeviceMesh:
        return self._meshes[self.splits.cut(name).axis]

    def cut(self, name: str, whole: Tensor) -> Tensor:
        """What FSDP2 gathers on this rank."""
        self._shapes[name.replace(".base_layer.", ".")] = whole.shape
        mesh, dim = self.mesh(name), self.splits.cut(name).dim
        return whole if dim is None else part_of(whole, dim, mesh.get_local_rank(1), mesh.size(1))

    def shard(self, name: str, whole: Tensor) -> Tensor:
        """What this rank keeps."""
        mesh, cut = self.mesh(name), self.cut(name, whole)
        return part_of(
            cut, shard_dim(cut.shape, mesh.size(2)), mesh.get_local_rank(2), mesh.size(2)
        )

    def whole(self, name: str, own: Tensor) -> Tensor:
        """The weight `name`, or a tensor laid out like it, on the memory of `own`."""
        mesh, dim = self.mesh(name), self.splits.cut(name).dim
        if mesh.size(1) == 1 or not isinstance(own, DTensor):
            return own
        like = torch.empty(self._shapes[name.replace(".base_layer.", ".")], device="meta")
        placements = Replicate(), Replicate() if dim is None else Shard(dim), *own.placements
        return DTensor.from_local(
            local(own), mesh, placements, shape=like.shape, stride=like.stride()
        )

    def settle(self, gradients: Mapping[str, Tensor]) -> list[Tensor]:
        """Finish the gradients that tensor ranks repeat. Returns those that this rank stands for.

        Even the ones that should be equal are averaged, or rounding would let the weights drift.
        """
        size, cuts = self.ranks.parallel.tensor, {n: self.splits.cut(n) for n in gradients}
        repeated = {n: g for n, g in gradients.items() if cuts[n].dim is None and size > 1}
        self.ranks.sum_over("tensor", list(repeated.values()))
        for name, gradient in repeated.items():
            gradient /= 1 if cuts[name].is_partial else size
        is_first = self.ranks.rank % size == 0
        return [gradient for n, gradient in gradients.items() if is_first or n not in repeated]
