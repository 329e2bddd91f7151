"""FSDP2: a policy whose weights are sharded over ranks, with a whole copy that samples."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import (
    FSDPModule,
    MixedPrecisionPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from baton.errors import ConfigError
from baton.model.attention import AttentionMetadata
from baton.model.cost import TokenCost
from baton.model.elementwise import fuse_layers
from baton.model.experts import router_paths
from baton.model.fast_path import last_states, use_fast_mixers
from baton.model.head import LMHead
from baton.model.image_encoder import ImageEncoder
from baton.model.layers import separate_layers
from baton.model.linear import use_fast_layers
from baton.model.loading import ModelSource
from baton.model.partial_loading import load_shards
from baton.model.policy import Policy, ReadOutputs
from baton.model.routing import expert_biases, watch_routers
from baton.model.towers import is_within, trained_towers
from baton.parallel.footprint import Footprint
from baton.parallel.layers import UlyssesShard, first_token, split_experts, split_layers
from baton.parallel.mesh import ParallelDims
from baton.parallel.plan import ShardedParams, ShardingPlan, local, shard_dim


class ShardedPolicy(Policy):
    """A policy whose float32 weights FSDP2 shards, with a whole copy that samples.

    All ranks that share it must run the same forward and backward passes in the same order.
    `whole` has memory behind it only from `make_room` or `gather` until `scatter`.
    """

    is_sharded = True

    def __init__(
        self, source: ModelSource, dtype: torch.dtype, device: torch.device, ranks: ParallelDims
    ) -> None:
        parallel, skeleton = ranks.parallel, source.skeleton()
        self.spread = params = ShardedParams(ShardingPlan(skeleton, parallel), ranks)
        hollow, shards = load_shards(source, dtype, params.shard)
        names = {weight: name for name, weight in hollow.named_parameters()}
        exact = _exact_routers(hollow, dtype)

        def stored(weight: Tensor) -> Tensor:  # one that stays as it is needs no float32 master
            is_exact = source.trains_all or weight.requires_grad or is_within(names[weight], exact)
            kind = torch.float32 if is_exact else dtype
            return torch.empty(
                params.gathered_part(names[weight], weight).shape, dtype=kind, device="meta"
            )

        self.model = _rebuilt(hollow, device, stored)
        _shard(self.model, shards, dtype, device, params, exact)
        self._whole = _rebuilt(hollow, device, lambda w: _unallocated(w, device))
        for own, other in zip(expert_biases(self.model), expert_biases(self._whole), strict=True):
            other.data = own.data  # updates and checkpoints change them
        self._names = {weight: name for name, weight in self._whole.named_parameters()}
        # The whole copy answers for both, as a probe that fails would leave FSDP2 in mid-pass.
        with self._layer_by_layer():
            self._probed = Policy(self._whole, key=source.key, kernels=source.settings.kernels)
        vars(self).update(vars(self._probed), model=self.model, spread=params)
        self.encoder = self._probed.encoder = ImageEncoder(source, self.model, dtype, True)
        if self.encoder.is_trained:
            self._probed.encoder = ImageEncoder(source, self._whole, dtype, False)
        footprint = Footprint.of(source, skeleton)
        self.gathered_bytes = footprint.passing(dtype, parallel, ranks.shard_size, device).most
        self.cost = TokenCost.of(hollow.config, dtype, self.fast, parallel)
        self._tensor, self._sequence = (
            ranks.collectives(axis) if size > 1 else None
            for axis, size in (("tensor", parallel.tensor), ("sequence", parallel.sequence))
        )
        if not self.fast and (params.plan.styles or self._sequence):
            raise ConfigError(
                f"The model at {source.key} takes the {self.path} path, which only FSDP2 can "
                f"spread: {self.reason}. Remove cluster.tensor_parallel, sequence_parallel and "
                "expert_parallel."
            )
        if self.routers:
            watch_routers(self.model)
        if self.fast:
            use_fast_mixers(self.model)
            use_fast_layers(self.model, sparse=False)  # FSDP2 cannot reduce a sparse gradient
            fuse_layers(self.model, self.kernels)
            if self._tensor:
                split_layers(self.model, params.plan.styles, self._tensor, self.vocab_size)
            for layer in _experts(self.model, params):
                split_experts(layer, ranks.collectives("expert"), self._tensor)
            self.model.as_forward = lambda work: work()
            register_fsdp_forward_method(self.model, "as_forward")
        else:
            _count_unused_weights(self.model)

    @property
    def whole(self) -> Policy:
        return self._probed

    @property
    def head(self) -> LMHead:
        if not (group := self._tensor):
            return super().head
        return replace(super().head, group=group, first=first_token(group, self.vocab_size))

    def read(
        self, read: ReadOutputs, states: Tensor, tokens: int, rows: np.ndarray, targets: Tensor
    ) -> tuple[Tensor, ...]:
        if self._sequence:
            return UlyssesShard(self._sequence, tokens).read(read, states, rows, targets)
        return super().read(read, states, tokens, rows, targets)

    def own_rows(self, rows: Tensor, padding: int) -> Tensor:
        return (
            UlyssesShard(self._sequence, len(rows)).own(rows, padding) if self._sequence else rows
        )

    def hidden(self, tokens: Tensor, positions: Tensor, metadata: AttentionMetadata) -> Tensor:
        if metadata.images:
            positions = metadata.images.positions(positions)
        if self._sequence:
            metadata = replace(metadata, ulysses=UlyssesShard(self._sequence, len(tokens)))
            tokens, positions = self.own_rows(tokens, 0), self.own_rows(positions, 0)
        # The root gathers the embedding and the head, and keeps them until backward has ended.
        return self.model.as_forward(partial(self._states, tokens, positions, metadata)).squeeze(0)

    def _states(self, *inputs: Any) -> Tensor:
        states = last_states(self.model, *inputs)
        if states.requires_grad and (paths := trained_towers(self.model)):
            named = self.model.named_parameters()
            own = [w for name, w in named if w.requires_grad and is_within(name, paths)]
            states.register_hook(partial(_give_zeros, own))  # this pass may have no image
        return states

    def settle(self) -> None:
        self.model.reshard()

    def reset_passes(self) -> None:
        self.model.zero_grad()  # of the weights that are still gathered
        with suppress(AttributeError):  # older torch lacks this, and it needs an earlier pass
            self.model.reset_iter_state()
        self.settle()

    def make_room(self) -> None:
        _allocate(self._whole.parameters())

    def gather(self) -> None:
        self.settle()
        self._fill(self._whole.parameters())

    def scatter(self) -> None:
        _free(self._whole.parameters())

    def gathered(self, name: str, own: Tensor) -> Tensor:
        if not isinstance(own, DTensor):  # a buffer
            return own
        weight = cast(DTensor, self.whole_weight(name, own))
        # The shards and then the splits. Asked for both at once, torch warns of doing just that.
        return weight.redistribute(placements=[*weight.placements[:-1], Replicate()]).full_tensor()

    @torch.no_grad()
    def _fill(self, weights: Iterable[nn.Parameter]) -> None:
        for weight in weights:
            _allocate([weight])
            name = self._names[weight]
            own = self.model.get_parameter(name).detach().to(weight.dtype)
            weight.copy_(self.gathered(name, own))

    @contextmanager
    def _layer_by_layer(self) -> Iterator[None]:
        """Let the whole copy run forward passes, with memory behind one layer at a time."""
        layers = separate_layers(self._whole)
        inside = {weight for layer in layers for weight in layer.parameters()}
        self._fill(weight for weight in self._whole.parameters() if weight not in inside)
        with ExitStack() as hooks:
            hooks.callback(self.scatter)
            for layer in layers:
                hooks.enter_context(
                    layer.register_forward_pre_hook(lambda one, _: self._fill(one.parameters()))
                )
                hooks.enter_context(
                    layer.register_forward_hook(lambda one, *_: _free(one.parameters()))
                )
            yield


def _allocate(weights: Iterable[Tensor]) -> None:
    for weight in weights:
        if not weight.untyped_storage().nbytes():
            weight.untyped_storage().resize_(weight.nbytes)


def _free(weights: Iterable[Tensor]) -> None:
    for weight in weights:
        weight.untyped_storage().resize_(0)


def _rebuilt(
    model: PreTrainedModel, device: torch.device, make: Callable[[Tensor], Tensor]
) -> PreTrainedModel:
    """A copy with other tensors for weights, tied as before."""
    new: dict[int, Any] = {id(b): b.to(device, copy=True) for b in model.buffers()}
    new |= {id(w): nn.Parameter(make(w), w.requires_grad) for w in model.parameters()}
    return copy.deepcopy(model, new)


def _unallocated(like: Tensor, device: torch.device) -> Tensor:
    tensor = torch.empty(like.shape, dtype=like.dtype, device=device)
    tensor.untyped_storage().resize_(0)
    return tensor


def _shard(
    model: PreTrainedModel,
    shards: dict[str, Tensor],
    dtype: torch.dtype,
    device: torch.device,
    params: ShardedParams,
    exact: list[str],
) -> None:
    if scalar := next((name for name, w in model.named_parameters() if not w.ndim), None):
        raise ConfigError(
            f"The model's weight {scalar} is a single number, which FSDP2 cannot shard. Set "
            "cluster.shard_size=1."
        )
    experts, routers = _experts(model, params), list(map(model.get_submodule, exact))
    for unit in [*experts, *routers, *separate_layers(model), model]:
        kind = torch.float32 if unit in routers else dtype
        mesh = params.ranks.mesh("expert" if unit in experts else "tensor")["dp_shard"]
        fully_shard(
            unit,
            mesh=mesh,
            shard_placement_fn=partial(_placement, mesh.size()),
            mp_policy=MixedPrecisionPolicy(kind, torch.float32, cast_forward_inputs=False),
            reshard_after_forward=unit is not model,
        )
        # Each loss is already weighed against the whole update, so gradients are summed.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
    buffers = dict(model.named_buffers())
    model.to_empty(device=device)
    with torch.no_grad():
        for name, buffer in buffers.items():
            model.get_buffer(name).copy_(buffer)
        for name, weight in model.named_parameters():
            local(weight).copy_(shards.pop(name))


def _exact_routers(model: PreTrainedModel, dtype: torch.dtype) -> list[str]:
    """Those that transformers keeps in float32. A unit of FSDP2 computes in one dtype."""
    paths = router_paths(model) if dtype != torch.float32 else []
    return [
        path
        for path in paths
        if {weight.dtype for weight in model.get_submodule(path).parameters()} == {torch.float32}
    ]


def _placement(shards: int, weight: Tensor) -> Shard:
    return Shard(shard_dim(weight.shape, shards))


def _experts(model: PreTrainedModel, params: ShardedParams) -> list[Any]:
    """The experts that lie on other ranks than the rest of their layer."""
    return [m for path, m in model.named_modules() if params.plan.styles.get(path) == "experts"]


def _give_zeros(weights: list[nn.Parameter], _: Tensor) -> None:
    for weight in weights:
        if weight.grad is None:
            weight.grad = torch.zeros(weight.shape, dtype=weight.dtype, device=weight.device)


def _count_unused_weights(model: PreTrainedModel) -> None:
    """Give them zero gradients. FSDP2 reduces those that exist, and would mix up experts."""

    def watch(unit: nn.Module, _: Any, output: Any) -> None:
        gathered = [w for w in unit.parameters() if w.requires_grad and not isinstance(w, DTensor)]
        for tensor in tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(partial(_give_zeros, gathered))

    units: list[Any] = [module for module in model.modules() if isinstance(module, FSDPModule)]
    for unit in units:
        unit.register_forward_hook(watch, prepend=True)  # before it is resharded
