"""A pass's recurrent layers: what a mixer calls in place of its convolution and its scan."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from baton.attention.recurrent.interface import Convolution, RecurrentPlan, ScanInputs

# Gives a layer's pool of states, each of this shape, in which the plans' slots lie.
Pools = Callable[[int, tuple[int, ...]], Tensor]


class Recurrence:
    """It reaches each mixer in the place of the model's mask."""

    def __init__(
        self, plans: Sequence[tuple[RecurrentPlan, slice]], pools: Pools, ulysses: Any = None
    ) -> None:
        """Each plan has its part of the pass's tokens."""
        self._plans, self._pools, self._ulysses = plans, pools, ulysses

    def split_by(self, ulysses: Any) -> "Recurrence":
        """With sequence parallelism, a rank has all tokens for its share of channels or heads."""
        return Recurrence(self._plans, self._pools, ulysses)

    def convolve(self, layer: nn.Conv1d, inputs: Tensor, *, has_silu: bool) -> Tensor:
        """`inputs` is [tokens, channels]."""
        own = Convolution(layer.weight.squeeze(1), layer.bias, has_silu)
        if not (shard := self._ulysses):
            return self._convolve(id(layer), inputs, own)
        own = Convolution(own_heads(shard, own.weight), own_heads(shard, own.bias), has_silu)
        parts = inputs.unflatten(1, (shard.group.size, -1))  # one "head" for each rank
        return shard.attend(
            lambda part: self._convolve(id(layer), part[:, 0], own)[:, None], parts
        ).flatten(1)

    def scan(self, layer: nn.Module, inputs: ScanInputs) -> Tensor:
        if not self._ulysses:
            return self._scan(id(layer), inputs)
        given = [part for part in inputs if part is not None]
        return self._ulysses.attend(lambda *own: self._scan(id(layer), ScanInputs(*own)), *given)

    def _convolve(self, layer: int, inputs: Tensor, weights: Convolution) -> Tensor:
        channels, taps = weights.weight.shape
        pool = self._pools(layer, (taps - 1, channels))
        return _joined([plan.convolve(pool, inputs[own], weights) for plan, own in self._plans])

    def _scan(self, layer: int, inputs: ScanInputs) -> Tensor:
        _, heads, values = inputs.value.shape
        pool = self._pools(layer, (heads, inputs.key.shape[2], values))
        if len(self._plans) == 1:
            return self._plans[0][0].scan(pool, inputs)
        return _joined([plan.scan(pool, inputs.rows(own)) for plan, own in self._plans])


def own_heads(ulysses: Any, weight: Any) -> Any:
    """A sequence rank's part of a weight that has a row for each head or channel, if any."""
    if ulysses is None or weight is None:
        return weight
    return weight.unflatten(0, (ulysses.group.size, -1))[ulysses.group.rank]


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]
