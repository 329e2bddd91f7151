"""Whole weights from the shards that verl's ranks saved."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from baton.checkpoint.export.source import Weight
from baton.checkpoint.export.verl_pickle import StandIn, TensorStandIn, fields

Blocks = dict[tuple[int, ...], Tensor]  # by the offset of the first element


def joined(by_rank: Sequence[Tensor]) -> Weight:
    """Raises `ValueError` unless the ranks' shards make up exactly one tensor."""
    first = by_rank[0]
    if any((each.shape, each.dtype) != (first.shape, first.dtype) for each in by_rank):
        raise ValueError("the ranks disagree on its shape or dtype")
    if not isinstance(first, TensorStandIn):  # a buffer, or the only rank's weight
        found = iter([((0,) * first.ndim, first)])
    elif type(first).__name__ == "DTensor":
        found = _dtensor_blocks(by_rank)
    else:
        found = _sharded_tensor_blocks(by_rank)
    blocks: Blocks = {}
    for offset, values in found:
        if values.numel():
            blocks.setdefault(offset, values.detach())  # the others are replicas
    if sum(values.numel() for values in blocks.values()) != first.shape.numel():
        raise ValueError("its shards do not add up to its shape")
    return Weight(first.dtype, first.shape, partial(_read, first.shape, blocks))


def _read(shape: torch.Size, blocks: Blocks, dtype: torch.dtype) -> Tensor:
    whole = torch.empty(shape, dtype=dtype, device="cpu")
    for offset, values in blocks.items():
        whole[tuple(slice(o, o + n) for o, n in zip(offset, values.shape, strict=True))] = values
    return whole


def _dtensor_blocks(by_rank: Sequence[Any]) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    specs = [fields(fields(each)["_spec"]) for each in by_rank]
    coordinates = [fields(spec["mesh"])["_coordinate_on_dim"] for spec in specs]
    mesh_shape = [max(along) + 1 for along in zip(*coordinates, strict=True)]
    for each, spec, coordinate in zip(by_rank, specs, coordinates, strict=True):
        offset, shape = [0] * len(each.shape), list(each.shape)
        for placement, index, count in zip(spec["placements"], coordinate, mesh_shape, strict=True):
            if (dim := _sharded_dim(placement)) is not None:
                rows = -(-shape[dim] // count)  # the last shards may be short or empty
                offset[dim] += index * rows
                shape[dim] = max(min(rows, shape[dim] - index * rows), 0)
        values = fields(each)["_local_tensor"]
        if all(shape):
            if list(values.shape) != shape:
                raise ValueError(f"a shard has shape {list(values.shape)}, not {shape}")
            yield tuple(offset), values


def _sharded_dim(placement: StandIn) -> int | None:
    kind = type(placement).__name__
    if kind not in ("Shard", "Replicate"):
        raise ValueError(f"it is placed as {kind}, which FSDP alone does not do")
    return fields(placement)["dim"] if kind == "Shard" else None


def _sharded_tensor_blocks(by_rank: Sequence[Any]) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    for each in by_rank:
        for shard in map(fields, each.state[0]):
            yield tuple(fields(shard["metadata"])["shard_offsets"]), shard["tensor"]
