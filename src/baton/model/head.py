"""The output head. It works in chunks, so that no tokens-by-vocabulary tensor ever exists."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from baton.device.sizes import tuning
from baton.model.linear import product, weight_gradient


@dataclass(frozen=True, slots=True)
class Head:
    """logits = softcap * tanh(scale * (hidden @ weight.T + bias) / softcap)"""

    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None

    def logits(self, hidden: Tensor, temperature: float = 1.0) -> Tensor:
        """Float32 logits over the temperature. Not differentiable."""
        logits = product(hidden, self.weight, self.bias).float()
        factor = self.scale / temperature
        if self.softcap is not None:
            logits.mul_(self.scale / self.softcap).tanh_()
            factor = self.softcap / temperature
        return logits if factor == 1 else logits.mul_(factor)

    def logprobs(
        self, hidden: Tensor, targets: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """Each target's log-probability and each row's entropy, both differentiable."""
        return _LogProbs.apply(hidden, self.weight, self.bias, targets, temperature, self)


def _slices(rows: int, width: int, elements: int) -> list[slice]:
    size = max(1, elements // width)
    return [slice(start, start + size) for start in range(0, rows, size)]


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        head: Head,
    ) -> tuple[Tensor, Tensor]:
        sizes, width = tuning(hidden.device), len(weight)
        chosen, entropy = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(2))
        ctx.chunks = _slices(len(hidden), width, sizes.head_chunk)
        for chunk in ctx.chunks:
            ctx.kept = None  # free one chunk before the next is made
            ctx.kept = head.logits(hidden[chunk], temperature)
            for block in _slices(len(ctx.kept), width, sizes.softmax_block):
                logprobs = ctx.kept[block].log_softmax(-1)
                chosen[chunk][block] = logprobs.gather(1, targets[chunk][block, None]).squeeze(1)
                entropy[chunk][block] = -logprobs.exp().mul_(logprobs).sum(-1)
        ctx.save_for_backward(hidden, targets)
        ctx.set_materialize_grads(False)
        ctx.head, ctx.temperature = head, temperature
        return chosen, entropy

    @staticmethod
    def backward(
        ctx: Any, d_chosen: Tensor | None, d_entropy: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        hidden, targets = ctx.saved_tensors
        head, temperature = ctx.head, ctx.temperature
        _, for_weight, for_bias, *_ = ctx.needs_input_grad
        if d_chosen is None:
            d_chosen = torch.zeros_like(targets, dtype=torch.float32)
        d_hidden, d_weight = torch.empty_like(hidden), None
        d_bias = torch.zeros_like(head.bias, dtype=torch.float32) if for_bias else None
        factor = head.scale / temperature
        # Backwards, because the last chunk's logits are still there. The others are made again.
        for chunk in reversed(ctx.chunks):
            grad, ctx.kept = ctx.kept, None
            if grad is None:
                grad = head.logits(hidden[chunk], temperature)
            for block in _slices(len(grad), grad.shape[1], tuning(grad.device).softmax_block):
                grad[block] = _logit_gradient(
                    grad[block],
                    targets[chunk][block, None],
                    d_chosen[chunk][block, None] * factor,
                    None if d_entropy is None else d_entropy[chunk][block, None] * factor,
                    head.softcap and head.softcap / temperature,
                )
            if d_bias is not None:
                d_bias += grad.sum(0)
            grad = grad.to(hidden.dtype)
            d_hidden[chunk] = grad @ head.weight
            part = weight_gradient(head.weight, grad, hidden[chunk]) if for_weight else None
            if part is not None:
                d_weight = part.float() if d_weight is None else d_weight.add_(part)
        return d_hidden, d_weight, d_bias, None, None, None


def _logit_gradient(
    logits: Tensor, targets: Tensor, d_chosen: Tensor, d_entropy: Tensor | None, cap: float | None
) -> Tensor:
    """A gradient g on the log-probabilities is g - p * sum(g) on the logits."""
    if d_entropy is None:
        grad = logits.softmax(-1).mul_(-d_chosen)
    else:
        logprobs = logits.log_softmax(-1)
        probs = logprobs.exp()
        grad = logprobs.add_(1).mul_(probs).mul_(-d_entropy)
        grad -= probs.mul_(grad.sum(-1, keepdim=True) + d_chosen)
    grad.scatter_add_(1, targets, d_chosen)
    return grad.mul_(1 - (logits / cap).square_()) if cap else grad
