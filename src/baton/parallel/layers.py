"""Tensor, expert and sequence parallelism: split layers that compute what the whole ones did."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from baton.device.memory import upload
from baton.model.linear import Linear
from baton.model.lora import unwrapped
from baton.model.policy import ReadOutputs
from baton.parallel.mesh import Collectives
from baton.parallel.plan import ParallelStyle

# From states, [tokens, hidden], and their choices and weights, [tokens, k], to new states.
Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


def split_layers(
    model: nn.Module, styles: dict[str, ParallelStyle], group: Collectives, vocab_size: int
) -> None:
    """Tensor parallelism, by hooks. An adapter lies within its layer's, and is split to match."""
    blocks: dict[nn.Module, _ColumnInput] = {}
    for path, layer in list(model.named_modules()):
        style = styles.get(path, "")
        if style.endswith("columns"):
            block = model.get_submodule(path.rpartition(".")[0])
            if block not in blocks:
                blocks[block] = _ColumnInput(block, group)
            layer.register_forward_pre_hook(blocks[block])
            if style == "whole columns":
                layer.register_forward_hook(lambda _, __, part: _joined(part, group))
        elif style.endswith("rows"):
            if style == "whole rows":
                layer.register_forward_pre_hook(lambda _, inputs: _own(inputs[0], group))
            layer.register_forward_hook(lambda _, __, term: group.all_reduce(term))
            if unwrapped(layer).bias is not None:
                unwrapped(layer).__class__ = _FirstAddsBias
                unwrapped(layer).bias_share = float(group.rank == 0)
        elif style == "vocabulary" and isinstance(layer, nn.Embedding):
            _split_embedding(layer, group, vocab_size)


def first_token(group: Collectives, vocab_size: int) -> int:
    """The first id in this rank's part of the vocabulary."""
    return -(-vocab_size // group.size) * group.rank


class _ColumnInput:
    """A block's column layers take one input, whose gradient is then summed over ranks once."""

    def __init__(self, block: nn.Module, group: Collectives) -> None:
        self._group = group
        self._last: tuple[Tensor, Tensor] | None = None
        block.register_forward_hook(self._forget, always_call=True)

    def __call__(self, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        if self._last is None or self._last[0] is not inputs[0]:
            self._last = inputs[0], self._group.copy(inputs[0])
        return self._last[1]

    def _forget(self, *_: Any) -> None:
        self._last = None


class _FirstAddsBias(Linear):
    bias_share: float

    def forward(self, input: Tensor) -> Tensor:
        return self.product(input, self.bias * self.bias_share)


def _joined(part: Tensor, group: Collectives) -> Tensor:
    return group.all_gather(part).movedim(0, -2).flatten(-2)


def _own(whole: Tensor, group: Collectives) -> Tensor:
    return group.scatter(whole.unflatten(-1, (group.size, -1)).movedim(-2, 0))


def _split_embedding(layer: nn.Embedding, group: Collectives, vocab_size: int) -> None:
    first, count, lookup = first_token(group, vocab_size), len(layer.weight), layer.forward
    if layer.padding_idx is not None:
        own = layer.padding_idx - first
        layer.padding_idx = own if 0 <= own < count else None

    def forward(ids: Tensor) -> Tensor:
        rows = (ids - first).clamp(0, count - 1)
        terms = torch.where((rows == ids - first)[..., None], lookup(rows), 0)
        return group.all_reduce(terms)

    vars(layer)["forward"] = forward


def split_experts(layer: Any, experts: Collectives, tensor: Collectives | None) -> None:
    """Expert parallelism: send each token to the ranks that have its experts, and bring it back.

    `layer` is transformers' own, and holds this rank's run of the experts.
    """
    layer.num_experts //= experts.size
    forward: Experts = partial(_dispatched, layer.forward, layer.num_experts, experts)
    vars(layer)["forward"] = partial(_split_tokens, forward, tensor) if tensor else forward


def _split_tokens(
    forward: Experts, group: Collectives, states: Tensor, choices: Tensor, weights: Tensor
) -> Tensor:
    """Tensor ranks have the same tokens, so each sees to a share of them."""
    ranks, count = group.size, len(states)

    def own(rows: Tensor) -> Tensor:
        return group.scatter(F.pad(rows, (0, 0, 0, -count % ranks)).unflatten(0, (ranks, -1)))

    outputs = group.all_gather(forward(own(states), own(choices), own(weights)))
    return outputs.flatten(0, 1)[:count].clone()  # FSDP2 warns of a view


def _dispatched(
    forward: Experts,
    held: int,
    group: Collectives,
    states: Tensor,
    choices: Tensor,
    weights: Tensor,
) -> Tensor:
    if group.size == 1:
        return forward(states, choices, weights)
    wanted, order = choices.flatten().sort(stable=True)
    counts = torch.zeros(group.size * held, dtype=torch.int64, device=states.device)
    counts.index_add_(0, wanted, torch.ones_like(wanted))
    arriving = group.all_to_all(counts)
    sent, received = torch.stack([counts, arriving]).view(2, -1, held).sum(2).tolist()
    rows = group.all_to_all(states[order // choices.shape[1]], sent, received)
    own = torch.arange(held, device=states.device).repeat(group.size)
    own = own.repeat_interleave(arriving, output_size=len(rows))
    # One row more, since experts that got none would have no gradient for FSDP2 to reduce.
    rows, own = F.pad(rows, (0, 0, 0, 1)), F.pad(own, (0, 1))
    outputs = forward(rows, own[:, None], weights.new_ones(len(rows), 1))[:-1]
    outputs = group.all_to_all(outputs, received, sent)[order.argsort()]
    return (outputs.unflatten(0, choices.shape) * weights[..., None]).sum(1).to(states.dtype)


@dataclass(frozen=True, slots=True)
class UlyssesShard:
    """Sequence parallelism (Ulysses): one rank's share of a pass over so many `tokens`.

    A rank has every n-th token, but in attention all tokens for its share of the heads. Positions
    are explicit, so tokens can be interleaved, which evens out the trained ones.
    """

    group: Collectives
    tokens: int

    def own(self, rows: Tensor, padding: int = 0) -> Tensor:
        """This rank's part of `rows`, [tokens, ...], padded to the length of every other's."""
        return self._padded(rows, padding)[self.group.rank :: self.group.size]

    def attend(self, attend: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Run `attend` on this rank's heads. Inputs and output are [own tokens, heads, size].

        The ranks divide the output's heads. An input may have fewer, as grouped keys do.
        """
        ranks = self.group.size
        output = attend(*map(self._by_heads, inputs))
        output = self._padded(output, 0).unflatten(0, (-1, ranks)).transpose(0, 1)
        return self.group.all_to_all(output).transpose(0, 1).flatten(1, 2)

    def read(
        self, read: ReadOutputs, states: Tensor, rows: np.ndarray, targets: Tensor
    ) -> tuple[Tensor, ...]:
        """`Policy.read`, where each rank reads the `rows` that it has, and all get every result."""
        ranks, device = self.group.size, states.device
        places = [np.flatnonzero(rows % ranks == rank) for rank in range(ranks)]
        most = max(map(len, places))
        # Padded with the first row, so that even a rank without any runs the head and its backward.
        own = np.pad(places[self.group.rank], (0, most - len(places[self.group.rank])))
        order = np.empty(len(rows), np.int64)
        for rank, theirs in enumerate(places):
            order[theirs] = rank * most + np.arange(len(theirs))
        picked = states.index_select(0, upload(rows[own] // ranks, device))
        results = read(picked, targets[upload(own, device)])
        back = upload(order, device)
        return tuple(self.group.all_gather(part).flatten(0, 1)[back] for part in results)

    def _by_heads(self, states: Tensor) -> Tensor:
        if (repeats := self.group.size // math.gcd(states.shape[1], self.group.size)) > 1:
            states = states.repeat_interleave(repeats, dim=1)
        parts = states.unflatten(1, (self.group.size, -1)).transpose(0, 1)
        return self.group.all_to_all(parts).transpose(0, 1).flatten(0, 1)[: self.tokens]

    def _padded(self, rows: Tensor, value: int) -> Tensor:
        missing = -self.tokens % self.group.size
        return (
            torch.cat([rows, rows.new_full((missing, *rows.shape[1:]), value)]) if missing else rows
        )
