"""The output head. It works in chunks, so that no tokens-by-vocabulary tensor ever exists."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from baton.device.sizes import tuning
from baton.model import exchanges
from baton.model.linear import input_gradient, product, weight_gradient


@dataclass(frozen=True, slots=True)
class Head:
    """logits = softcap * tanh(scale * (hidden @ weight.T + bias) / softcap)"""

    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None
    # With tensor parallelism, `weight` has the tokens from `first` on, and `group` the others.
    group: exchanges.Group = None
    first: int = 0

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
        if self.group:
            hidden = exchanges.shared(hidden, self.group)
        return _LogProbs.apply(hidden, self.weight, self.bias, targets, temperature, self)

    def collisions(self, hidden: Tensor, temperature: float) -> Tensor:
        """Each row's sum of squared probabilities. Not differentiable."""
        sums = []
        for chunk in _slices(len(hidden), len(self.weight), tuning(hidden.device).head_chunk // 2):
            logits = self.logits(hidden[chunk], temperature)
            sums.append(torch.stack([logits.logsumexp(-1), logits.mul_(2).logsumexp(-1)]))
        both = torch.cat(sums, dim=1)
        once, twice = exchanges.stacked(both, self.group).logsumexp(0) if self.group else both
        return (twice - 2 * once).exp()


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
        chosen, entropy, mass = (hidden.new_zeros(len(hidden), dtype=torch.float32) for _ in "123")
        rows = (targets - head.first).clamp(0, width - 1)
        is_own = rows == targets - head.first
        ctx.chunks = _slices(len(hidden), width, sizes.head_chunk)
        for chunk in ctx.chunks:
            ctx.kept = None  # free one chunk before the next is made
            ctx.kept = head.logits(hidden[chunk], temperature)
            for block in _slices(len(ctx.kept), width, sizes.softmax_block):
                logprobs = ctx.kept[block].log_softmax(-1)
                chosen[chunk][block] = logprobs.gather(1, rows[chunk][block, None]).squeeze(1)
                entropy[chunk][block] = -logprobs.exp().mul_(logprobs).sum(-1)
                if head.group:
                    mass[chunk][block] = ctx.kept[block].logsumexp(-1)
        if head.group:  # so far, all is within this rank's part of the vocabulary
            own = torch.stack([chosen, entropy, mass, is_own.float()])
            chosen, entropy, mass, has = exchanges.stacked(own, head.group).unbind(1)
            shares = mass.log_softmax(0)
            chosen = (has * (chosen + shares)).sum(0)
            entropy, mass = (shares.exp() * (entropy - shares)).sum(0), shares[head.group.rank()]
        ctx.save_for_backward(hidden, rows, is_own, mass, entropy)
        ctx.set_materialize_grads(False)
        ctx.head, ctx.temperature = head, temperature
        return chosen, entropy

    @staticmethod
    def backward(
        ctx: Any, d_chosen: Tensor | None, d_entropy: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        hidden, targets, is_own, log_share, entropy = ctx.saved_tensors
        head, temperature = ctx.head, ctx.temperature
        _, for_weight, for_bias, *_ = ctx.needs_input_grad
        if d_chosen is None:
            d_chosen = torch.zeros_like(targets, dtype=torch.float32)
        d_hidden, d_weight = torch.empty_like(hidden), None
        d_bias = torch.zeros_like(head.bias, dtype=torch.float32) if for_bias else None
        factor, cap = head.scale / temperature, head.softcap and head.softcap / temperature
        d_entropy = None if d_entropy is None else d_entropy * factor
        known: Any = targets, is_own, log_share, entropy, d_chosen * factor, d_entropy
        # Backwards, because the last chunk's logits are still there. The others are made again.
        for chunk in reversed(ctx.chunks):
            grad, ctx.kept = ctx.kept, None
            if grad is None:
                grad = head.logits(hidden[chunk], temperature)
            for block in _slices(len(grad), grad.shape[1], tuning(grad.device).softmax_block):
                rows: Any = [None if part is None else part[chunk][block, None] for part in known]
                grad[block] = _logit_gradient(grad[block], _Rows(*rows), cap)
            if d_bias is not None:
                d_bias += grad.sum(0)
            grad = grad.to(hidden.dtype)
            d_hidden[chunk] = input_gradient(head.weight, grad)
            part = weight_gradient(head.weight, grad, hidden[chunk]) if for_weight else None
            if part is not None:
                d_weight = part.float() if d_weight is None else d_weight.add_(part)
        return d_hidden, d_weight, d_bias, None, None, None


class _Rows(NamedTuple):
    targets: Tensor
    is_own: Tensor  # whether the target is in this rank's part of the vocabulary
    log_share: Tensor  # of the probability, which that part has
    entropy: Tensor
    d_chosen: Tensor
    d_entropy: Tensor | None


def _logit_gradient(logits: Tensor, rows: _Rows, cap: float | None) -> Tensor:
    """That of the target's log p is one-hot minus p. That of the entropy H is -p (log p + H)."""
    if rows.d_entropy is None:
        grad = logits.softmax(-1).mul_(-rows.d_chosen * rows.log_share.exp())
    else:
        logprobs = logits.log_softmax(-1).add_(rows.log_share)
        probs = logprobs.exp()
        grad = logprobs.add_(rows.entropy).mul_(-rows.d_entropy).sub_(rows.d_chosen).mul_(probs)
    grad.scatter_add_(1, rows.targets, rows.d_chosen * rows.is_own)
    return grad.mul_(1 - (logits / cap).square_()) if cap else grad
