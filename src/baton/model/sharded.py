"""A policy whose float32 weights FSDP2 spreads over ranks, and the whole copy that samples."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import (
    FSDPModule,
    MixedPrecisionPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from baton.errors import ConfigError
from baton.model.attention import IMPLEMENTATION, Layout
from baton.model.layers import gathered_bytes, separate_layers
from baton.model.linear import speed_up
from baton.model.loading import ModelSource
from baton.model.policy import Policy
from baton.model.ranks import Ranks
from baton.model.shard_loading import load_shards


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, which shares its memory."""
    detached = tensor.detach()
    return detached.to_local() if isinstance(detached, DTensor) else tensor


class ShardedPolicy(Policy):
    """All ranks that share it must run the same forward and backward passes in the same order.

    `whole` has memory behind it only from `make_room` or `gather` until `scatter`.
    """

    is_sharded = True

    def __init__(
        self, source: ModelSource, dtype: torch.dtype, device: torch.device, ranks: Ranks
    ) -> None:
        index = ranks.rank % ranks.shard_size
        hollow, shards = load_shards(source, dtype, index, ranks.shard_size)
        self.model = _rebuilt(hollow, device, lambda w: torch.empty(w.shape, device="meta"))
        _shard(self.model, shards, dtype, device, ranks)
        self._whole = _rebuilt(hollow, device, lambda w: _unallocated(w, device))
        self._names = {weight: name for name, weight in self._whole.named_parameters()}
        # The whole copy answers for both, as a probe that fails would leave FSDP2 in mid-pass.
        with self._layer_by_layer():
            self._probed = Policy(self._whole)
        vars(self).update(vars(self._probed), model=self.model)
        self.gathered_bytes = gathered_bytes(hollow, dtype)
        if self.fast:
            self.model.set_attn_implementation(IMPLEMENTATION)
            speed_up(self.model, sparse=False)  # FSDP2 cannot reduce a sparse gradient
            self.model.as_forward = lambda work: work()
            register_fsdp_forward_method(self.model, "as_forward")
        else:
            _count_unused_weights(self.model)

    @property
    def whole(self) -> Policy:
        return self._probed

    def hidden(self, tokens: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        # The root gathers the embedding and the head, and keeps them until backward has ended.
        states = self.model.as_forward(partial(self._last_states, tokens, positions, layout))
        return states.squeeze(0)

    def settle(self) -> None:
        self.model.reshard()

    def make_room(self) -> None:
        _allocate(self._whole.parameters())

    def gather(self) -> None:
        self.settle()
        self._fill(self._whole.parameters())

    def scatter(self) -> None:
        _free(self._whole.parameters())

    def exported(self, *, keep: bool) -> PreTrainedModel:
        self.settle()
        host = torch.device("cpu")
        model = _rebuilt(self._whole, host, lambda weight: _unallocated(weight, host))
        for name, weight in model.named_parameters():
            values = self._gathered(name, weight.dtype)
            weight.data = values.to(host) if keep else weight.data
        return model

    def _gathered(self, name: str, dtype: torch.dtype) -> Tensor:
        return self.model.get_parameter(name).detach().to(dtype).full_tensor()

    @torch.no_grad()
    def _fill(self, weights: Iterable[nn.Parameter]) -> None:
        for weight in weights:
            _allocate([weight])
            weight.copy_(self._gathered(self._names[weight], weight.dtype))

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
    ranks: Ranks,
) -> None:
    if scalar := next((name for name, w in model.named_parameters() if not w.ndim), None):
        raise ConfigError(
            f"The model's weight {scalar} is a single number, which FSDP2 cannot shard. Set "
            "cluster.shard_size=1."
        )
    precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    for unit in [*separate_layers(model), model]:
        fully_shard(
            unit,
            mesh=ranks.shard_mesh,
            mp_policy=precision,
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


def _count_unused_weights(model: PreTrainedModel) -> None:
    """FSDP2 reduces the gradients that exist, so ranks would mix up those of different experts."""

    def give_zeros(weights: list[nn.Parameter], _: Tensor) -> None:
        for weight in weights:
            if weight.grad is None:
                weight.grad = torch.zeros(weight.shape, dtype=weight.dtype, device=weight.device)

    def watch(unit: nn.Module, _: Any, output: Any) -> None:
        gathered = [w for w in unit.parameters() if w.requires_grad and not isinstance(w, DTensor)]
        for tensor in tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(partial(give_zeros, gathered))

    units: list[Any] = [module for module in model.modules() if isinstance(module, FSDPModule)]
    for unit in units:
        unit.register_forward_hook(watch, prepend=True)  # before it is resharded
