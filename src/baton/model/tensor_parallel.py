"""Make layers whose weights are cut over ranks compute what the whole ones did."""

from typing import Any

import torch
from torch import Tensor, nn

from baton.model import exchanges
from baton.model.exchanges import Group
from baton.model.linear import Linear
from baton.model.lora import unwrapped
from baton.model.splits import Style


def split_layers(model: nn.Module, styles: dict[str, Style], group: Group, vocab_size: int) -> None:
    """An adapter lies within its layer's hooks, and is cut to match."""
    blocks: dict[nn.Module, _Entrance] = {}
    for path, layer in list(model.named_modules()):
        style = styles.get(path, "")
        if style.endswith("columns"):
            block = model.get_submodule(path.rpartition(".")[0])
            if block not in blocks:
                blocks[block] = _Entrance(block, group)
            layer.register_forward_pre_hook(blocks[block])
            if style == "whole columns":
                layer.register_forward_hook(lambda _, __, part: _joined(part, group))
        elif style.endswith("rows"):
            if style == "whole rows":
                layer.register_forward_pre_hook(lambda _, inputs: _own(inputs[0], group))
            layer.register_forward_hook(lambda _, __, term: exchanges.summed(term, group))
            if unwrapped(layer).bias is not None:
                unwrapped(layer).__class__ = _FirstAddsBias
                unwrapped(layer).bias_share = float(group.rank() == 0)
        elif style == "vocabulary" and isinstance(layer, nn.Embedding):
            _split_embedding(layer, group, vocab_size)


def first_token(group: Group, vocab_size: int) -> int:
    """Of this rank's part of the vocabulary."""
    return -(-vocab_size // group.size()) * group.rank()


class _Entrance:
    """A block's column layers take one input, whose gradient is then summed over ranks once."""

    def __init__(self, block: nn.Module, group: Group) -> None:
        self._group = group
        self._last: tuple[Tensor, Tensor] | None = None
        block.register_forward_hook(self._forget, always_call=True)

    def __call__(self, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        if self._last is None or self._last[0] is not inputs[0]:
            self._last = inputs[0], exchanges.shared(inputs[0], self._group)
        return self._last[1]

    def _forget(self, *_: Any) -> None:
        self._last = None


class _FirstAddsBias(Linear):
    bias_share: float

    def forward(self, input: Tensor) -> Tensor:
        return self.product(input, self.bias * self.bias_share)


def _joined(part: Tensor, group: Group) -> Tensor:
    return exchanges.stacked(part, group).movedim(0, -2).flatten(-2)


def _own(whole: Tensor, group: Group) -> Tensor:
    return exchanges.own_part(whole.unflatten(-1, (group.size(), -1)).movedim(-2, 0), group)


def _split_embedding(layer: nn.Embedding, group: Group, vocab_size: int) -> None:
    first, count, lookup = first_token(group, vocab_size), len(layer.weight), layer.forward
    if layer.padding_idx is not None:
        own = layer.padding_idx - first
        layer.padding_idx = own if 0 <= own < count else None

    def forward(ids: Tensor) -> Tensor:
        rows = (ids - first).clamp(0, count - 1)
        terms = torch.where((rows == ids - first)[..., None], lookup(rows), 0)
        return exchanges.summed(terms, group)

    vars(layer)["forward"] = forward
