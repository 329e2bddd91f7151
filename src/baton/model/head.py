"""The LM head. It works in chunks, so that no tokens-by-vocabulary tensor ever exists."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from baton.device.hardware import tuning
from baton.model import elementwise
from baton.model.linear import input_gradient, product, weight_gradient


@dataclass(frozen=True, slots=True)
class LMHead:
    """The LM head: logits = softcap * tanh(scale * (hidden @ weight.T + bias) / softcap)"""

    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None
    # With tensor parallelism, `weight` has the tokens from `first` on, and the other ranks of
    # `group`, a `Collectives`, have the rest.
    group: Any = None
    first: int = 0
    is_compiled: bool = False  # whether C kernels make the product and the softmax

    def logits(self, hidden: Tensor, temperature: float = 1.0) -> Tensor:
        """Float32 logits over the temperature, from [tokens, hidden]. Not differentiable."""
        logits = product(hidden, self.weight, self.bias, self.is_compiled).float()
        factor = self.scale / temperature
        if self.softcap is not None:
            logits.mul_(self.scale / self.softcap).tanh_()
            factor = self.softcap / temperature
        return logits if factor == 1 else logits.mul_(factor)

    def logprobs(
        self, hidden: Tensor, targets: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """Log-probabilities and entropies, from [tokens, hidden] and [tokens]. Differentiable.

        With several targets for each token, [tokens, targets], the first has that shape too.
        """
        if self.group:
            hidden = self.group.copy(hidden)
        columns = _columns(targets)
        chosen, entropy = _LogProbs.apply(
            hidden, self.weight, self.bias, columns, temperature, self
        )
        return chosen.view_as(targets), entropy

    def collisions(self, hidden: Tensor, temperature: float) -> Tensor:
        """Each token's sum of squared probabilities, from [tokens, hidden]. Not differentiable."""
        chunks = slices(len(hidden), len(self.weight), tuning(hidden.device).head_chunk // 2)
        both = torch.stack(_log_sums(self, hidden, temperature, chunks))
        once, twice = self.group.all_gather(both).logsumexp(0) if self.group else both
        return (twice - 2 * once).exp()


@dataclass(frozen=True, slots=True)
class OwnHead:
    """A head of any other form: the model's own code, run on chunks and again in backward."""

    forward: Callable[[Tensor], Tensor]
    width: int

    def logits(self, hidden: Tensor, temperature: float = 1.0) -> Tensor:
        return self.forward(hidden).float() / temperature

    def logprobs(
        self, hidden: Tensor, targets: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        if not len(hidden):
            return (nothing := hidden.float().sum(-1)).view_as(targets), nothing
        if not hidden.requires_grad:  # the head's weights may need one all the same
            hidden = hidden.detach().requires_grad_()
        return _Recomputed.apply(
            hidden,
            lambda states, rows: self._chunk(states, targets[rows], temperature),
            self._chunks(hidden),
        )

    def collisions(self, hidden: Tensor, temperature: float) -> Tensor:
        once, twice = _log_sums(self, hidden, temperature, self._chunks(hidden))
        return (twice - 2 * once).exp()

    def _chunks(self, hidden: Tensor) -> list[slice]:
        """Autograd holds several tensors of a chunk's size, where `LMHead` has one."""
        return slices(len(hidden), self.width, tuning(hidden.device).head_chunk // 8)

    def _chunk(self, hidden: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        logits = self.logits(hidden, temperature)
        # A token that is ruled out would give 0 times infinity.
        shifted = (logits - logits.detach().amax(-1, keepdim=True)).clamp(min=-1e30)
        weights = shifted.exp()
        total = weights.sum(-1)
        chosen = (shifted.gather(1, _columns(targets)) - total.log()[:, None]).view_as(targets)
        return chosen, total.log() - (weights * shifted.clamp(min=-1e4)).sum(-1) / total


def _columns(values: Tensor) -> Tensor:
    return values[:, None] if values.ndim == 1 else values


def slices(rows: int, width: int, elements: int) -> list[slice]:
    size = max(1, elements // width)
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def joined(work: Callable[[slice], Sequence[Tensor]], chunks: list[slice]) -> tuple[Tensor, ...]:
    """The results of `work` on each chunk of rows, concatenated.

    No chunk leaves a tensor behind. In glibc's heap, each small one would keep a freed block of
    logits from being used again, and the process would grow as tokens times vocabulary.
    """
    wholes: list[Tensor] = []
    for rows in chunks:
        parts = work(rows)
        wholes = wholes or [part.new_empty(chunks[-1].stop, *part.shape[1:]) for part in parts]
        for whole, part in zip(wholes, parts, strict=True):
            whole[rows] = part
    return tuple(wholes)


def _log_sums(
    head: LMHead | OwnHead, hidden: Tensor, temperature: float, chunks: list[slice]
) -> tuple[Tensor, ...]:
    """Each row's log sum exp of its logits, and of twice its logits."""

    def work(rows: slice) -> tuple[Tensor, Tensor]:
        logits = head.logits(hidden[rows], temperature)
        return logits.logsumexp(-1), logits.mul_(2).logsumexp(-1)

    return joined(work, chunks)


class _Recomputed(torch.autograd.Function):
    """One node for all chunks, for the reason in `joined`. Backward makes each chunk's graph."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        work: Callable[[Tensor, slice], tuple[Tensor, ...]],
        chunks: list[slice],
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(hidden)
        ctx.work, ctx.chunks = work, chunks
        return joined(lambda rows: work(hidden[rows], rows), chunks)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (hidden,) = ctx.saved_tensors

        @torch.enable_grad()
        def gradient(rows: slice) -> list[Any]:
            states = hidden[rows].detach().requires_grad_()
            torch.autograd.backward(ctx.work(states, rows), [grad[rows] for grad in grads])
            return [states.grad]

        return *joined(gradient, ctx.chunks), None, None


def _blocks(logits: Tensor, head: LMHead) -> list[slice]:
    """Rows whose temporaries are small. The compiled softmax has none, but for a soft cap."""
    is_whole = head.is_compiled and not head.softcap
    elements = logits.numel() if is_whole else tuning(logits.device).softmax_block
    return slices(len(logits), logits.shape[1], elements)


def _summary(logits: Tensor, targets: Tensor, head: LMHead) -> tuple[Tensor, ...]:
    """Each row's log p of its target, its entropy, its top logit and log sum exp(logit - top).

    On a CPU, torch's softmax loses small terms as it adds up a vocabulary, which moves an entropy
    by up to 2e-4. `sum` keeps them.
    """
    if head.is_compiled:
        return elementwise.softmax_summary(logits, targets)
    top = logits.amax(-1)
    shifted = logits - top[:, None]
    weights = shifted.exp()
    total = weights.sum(-1)
    log_sum = total.log()
    chosen = shifted.gather(1, targets[:, None]).squeeze(1) - log_sum
    return chosen, log_sum - weights.mul_(shifted).sum(-1) / total, top, log_sum


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        head: LMHead,
    ) -> tuple[Tensor, Tensor]:
        sizes, width = tuning(hidden.device), len(weight)
        found = [hidden.new_zeros(len(hidden), dtype=torch.float32) for _ in range(4)]
        rows = (targets - head.first).clamp(0, width - 1)
        is_own = rows == targets - head.first
        others = torch.zeros_like(rows[:, 1:], dtype=torch.float32)
        ctx.chunks = slices(len(hidden), width, sizes.head_chunk)
        for chunk in ctx.chunks:
            ctx.kept = None  # free one chunk before the next is made
            ctx.kept = head.logits(hidden[chunk], temperature)
            for block in _blocks(ctx.kept, head):
                parts = _summary(ctx.kept[block], rows[chunk][block, 0], head)
                for whole, part in zip(found, parts, strict=True):
                    whole[chunk][block] = part
            others[chunk] = ctx.kept.gather(1, rows[chunk, 1:])
        chosen, entropy, top, log_sum = found
        chosen = torch.column_stack([chosen, others - top[:, None] - log_sum[:, None]])
        if head.group:  # so far, all is within this rank's part of the vocabulary
            own = torch.column_stack([entropy, top + log_sum, chosen, is_own.float()])
            every = head.group.all_gather(own)
            entropy, shares = every[..., 0], every[..., 1].log_softmax(0)
            chosen, has = every[..., 2:].chunk(2, -1)
            chosen = (has * (chosen + shares[..., None])).sum(0)
            entropy = (shares.exp() * (entropy - shares)).sum(0)
            log_sum = log_sum - shares[head.group.rank]
        ctx.save_for_backward(hidden, rows, is_own, top, log_sum, entropy)
        ctx.set_materialize_grads(False)
        ctx.head, ctx.temperature = head, temperature
        return chosen, entropy

    @staticmethod
    def backward(
        ctx: Any, d_chosen: Tensor | None, d_entropy: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        hidden, targets, is_own, top, log_sum, entropy = ctx.saved_tensors
        head, temperature = ctx.head, ctx.temperature
        _, for_weight, for_bias, *_ = ctx.needs_input_grad
        if d_chosen is None:
            d_chosen = torch.zeros_like(targets, dtype=torch.float32)
        d_hidden, d_weight = torch.empty_like(hidden), None
        d_bias = torch.zeros_like(head.bias, dtype=torch.float32) if for_bias else None
        factor, cap = head.scale / temperature, head.softcap and head.softcap / temperature
        d_entropy = None if d_entropy is None else d_entropy * factor
        d_each = d_chosen * factor
        known: Any = targets, d_each * is_own, top, log_sum, entropy, d_each.sum(1), d_entropy
        # Backwards, because the last chunk's logits are still there. The others are made again.
        for chunk in reversed(ctx.chunks):
            grad, ctx.kept = ctx.kept, None
            if grad is None:
                grad = head.logits(hidden[chunk], temperature)
            for block in _blocks(grad, head):
                rows: Any = [
                    None if part is None else _columns(part)[chunk][block] for part in known
                ]
                _turn_into_gradient(grad[block], _Rows(*rows), cap, head.is_compiled)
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
    d_targets: Tensor  # 0 for those outside this rank's part of the vocabulary
    top: Tensor  # log p = logit - top - log_sum. Added up, a large top would round log_sum.
    log_sum: Tensor
    entropy: Tensor
    d_chosen: Tensor  # summed over a row's targets
    d_entropy: Tensor | None


def _turn_into_gradient(logits: Tensor, rows: _Rows, cap: float | None, is_compiled: bool) -> None:
    """In place. The gradient of log p is one-hot minus p, and the entropy's is -p (log p + H)."""
    slope = (logits / cap).square_().neg_().add_(1) if cap else None
    grad = logits
    if is_compiled:
        d_entropy = torch.zeros_like(rows.top) if rows.d_entropy is None else rows.d_entropy
        known = rows.top, rows.log_sum, rows.entropy, rows.d_chosen, d_entropy
        elementwise.softmax_gradient(grad, torch.cat(known, 1))
    elif rows.d_entropy is None:
        grad.sub_(rows.top).exp_().mul_(-rows.d_chosen / rows.log_sum.exp())
    else:
        probs = grad.sub_(rows.top).sub_(rows.log_sum).exp()
        grad.add_(rows.entropy).mul_(-rows.d_entropy).sub_(rows.d_chosen).mul_(probs)
    grad.scatter_add_(1, rows.targets, rows.d_targets)
    if slope is not None:
        grad.mul_(slope)
