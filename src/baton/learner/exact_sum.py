"""A sum of gradients whose every bit is the same in whichever order they come."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from baton.model.spread import local

# Terms are rounded to multiples of 2**-40, which float64 adds without any rounding up to 2**13.
# A larger entry is rounded as float64 always is, 29 bits below what float32 keeps of it.
_STEPS_PER_UNIT = 2.0**40


class ExactSum:
    def __init__(self, weights: Mapping[str, Tensor], block: int) -> None:
        """It works on `block` numbers at a time."""
        self._weights, self._block = weights, block
        self._totals: dict[str, Tensor] = {}

    @torch.no_grad()
    def add(self) -> None:
        """Add the weights' gradients, which are of no use afterwards."""
        for name, weight in self._weights.items():
            if weight.grad is None:
                continue
            if name not in self._totals:
                self._totals[name] = torch.zeros_like(local(weight.grad), dtype=torch.float64)
            for grad, total in self._blocks(weight.grad, self._totals[name]):
                total.add_(grad.mul_(_STEPS_PER_UNIT).round_())

    @torch.no_grad()
    def move_to_gradients(self, scale: float) -> None:
        while self._totals:
            name, whole = self._totals.popitem()
            weight = self._weights[name]
            if weight.grad is None:
                weight.grad = torch.empty_like(weight)
            for grad, total in self._blocks(weight.grad, whole):
                grad.copy_(total.mul_(scale / _STEPS_PER_UNIT))

    def _blocks(self, grad: Tensor, total: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        grads, totals = (each.view(-1).split(self._block) for each in (local(grad), total))
        return zip(grads, totals, strict=True)
