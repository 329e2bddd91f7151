"""Per-token losses, the KL penalty, off-policy correction, and their aggregation into one loss.

A loss gets the arguments that it names, and also returns per-token numbers to log. Tensors are
[tokens]: whole responses end to end, whose `lengths` are [responses]. Below, A is the advantage and
r the ratio of a token's probability to its old one.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, segment_reduce

from baton.config import Aggregation
from baton.config.sections.algorithm import KlEstimator, Rejection

Losses = tuple[Tensor, dict[str, Tensor]]


def ppo(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    *,
    clip_low: float,
    clip_high: float,
    dual_clip: float | None,
) -> Losses:
    """max(-A r, -A clip(r)). Where A < 0, `dual_clip` also caps the loss at -A * dual_clip."""
    return _surrogate(_ratio(logprobs, old_logprobs), advantages, clip_low, clip_high, dual_clip)


def gspo(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    lengths: Tensor,
    *,
    clip_low: float,
    clip_high: float,
) -> Losses:
    """`ppo` on the response's geometric mean of r, with each token's own gradient."""
    mean = per_response(logprobs.detach() - old_logprobs, lengths, "mean")
    ratio = (logprobs - logprobs.detach() + mean).clamp(max=10).exp()
    return _surrogate(ratio, advantages, clip_low, clip_high)


def sapo(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    *,
    tau_pos: float = 1.0,
    tau_neg: float = 1.05,
) -> Losses:
    """-A 4/tau sigmoid(tau (r - 1)): a smooth gate in place of the clip."""
    tau = torch.where(advantages > 0, tau_pos, torch.full_like(advantages, tau_neg))
    return -advantages * 4 / tau * (tau * (_ratio(logprobs, old_logprobs) - 1)).sigmoid(), {}


def cispo(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, *, clip_low: float, clip_high: float
) -> Losses:
    """-A clip(r) log p, with no gradient through r, so that a clipped token still learns."""
    ratio = _ratio(logprobs.detach(), old_logprobs)
    clipped = ratio.clamp(1 - clip_low, 1 + clip_high)
    return -advantages * clipped * logprobs, {"clip_fraction": clipped != ratio}


def reinforce(logprobs: Tensor, advantages: Tensor) -> Losses:
    return -advantages * logprobs, {}


def dro(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, *, beta: float = 0.05
) -> Losses:
    """-A log p + beta/2 (log r)^2"""
    return -advantages * logprobs + beta / 2 * (logprobs - old_logprobs).square(), {}


def dppo_tv(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    *,
    clip_low: float,
    clip_high: float,
    dual_clip: float | None,
) -> Losses:
    """A token stops learning once its probability has moved by more than the clip, in A's sense."""
    change = logprobs.detach().exp() - old_logprobs.exp()
    kept = torch.where(advantages > 0, change <= clip_high, change >= -clip_low)
    return _truncated(logprobs, old_logprobs, advantages, kept, dual_clip)


def dppo_kl(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    *,
    clip_low: float,
    clip_high: float,
    dual_clip: float | None,
) -> Losses:
    """As `dppo_tv`, with the move measured as the KL of "this token or another"."""
    new, old = logprobs.detach(), old_logprobs
    others, old_others = -new.expm1(), -old.expm1()
    move = old.exp() * (old - new) + old_others * ((old_others + 1e-8) / (others + 1e-8)).log()
    kept = torch.where(
        advantages > 0, (move <= clip_high) | (new <= old), (move <= clip_low) | (new >= old)
    )
    return _truncated(logprobs, old_logprobs, advantages, kept, dual_clip)


def geo_mean(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    lengths: Tensor,
    *,
    clip_low: float,
    clip_high: float,
) -> Losses:
    """GMPO: the response's mean of -A, times the geometric mean of r. The clips bound log r."""
    log_ratio, sign = logprobs - old_logprobs, advantages.sign()
    bounded = sign * torch.minimum(sign * log_ratio, sign * log_ratio.clamp(-clip_low, clip_high))
    ratio = per_response(bounded, lengths, "mean").clamp(max=20).exp()
    is_clipped = bounded != sign.abs() * log_ratio
    return -per_response(advantages, lengths, "mean") * ratio, {"clip_fraction": is_clipped}


def clip_cov(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    picked: Tensor,
    *,
    clip_low: float,
    clip_high: float,
) -> Losses:
    """`ppo` without the dual clip, and 0 on the picked tokens."""
    loss, numbers = _surrogate(_ratio(logprobs, old_logprobs), advantages, clip_low, clip_high)
    return loss.masked_fill(picked, 0), numbers | {"picked": picked}


def kl_cov(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, picked: Tensor, *, coef: float = 0.1
) -> Losses:
    """-A r, plus coef |log r| on the picked tokens."""
    penalty = coef * picked * (logprobs - old_logprobs).abs()
    return -advantages * _ratio(logprobs, old_logprobs) + penalty, {"picked": picked}


def pick_for_clip_cov(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    generator: torch.Generator,
    *,
    clip_low: float,
    clip_high: float,
    share: float = 2e-4,
    cov_low: float = 1.0,
    cov_high: float = 5.0,
) -> Tensor:
    """A random `share` of an update's tokens, from those unclipped with a covariance in range."""
    _, numbers = _surrogate(_ratio(logprobs, old_logprobs), advantages, clip_low, clip_high)
    covariance = _covariance(logprobs, advantages)
    fits = ~numbers["clip_fraction"] & (cov_low < covariance) & (covariance < cov_high)
    lots = torch.rand(len(fits), generator=generator, dtype=torch.float64, device=fits.device)
    return _largest(lots + fits, share) & fits


def pick_for_kl_cov(logprobs: Tensor, advantages: Tensor, *, share: float = 2e-4) -> Tensor:
    """The `share` of an update's tokens with the largest covariance."""
    return _largest(_covariance(logprobs, advantages), share)


def value_loss(
    values: Tensor, old_values: Tensor, returns: Tensor, *, clip: float | None
) -> Losses:
    """Half the squared error, or that of the value held within `clip` of its old one if larger."""
    plain = (values - returns).square()
    held = values if clip is None else values.clamp(old_values - clip, old_values + clip)
    clipped = (held - returns).square()
    return torch.maximum(plain, clipped) / 2, {"clip_fraction": clipped > plain}


def _ratio(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    return (logprobs - old_logprobs).clamp(-20, 20).exp()  # unclamped, exp overflows in backward


def _surrogate(
    ratio: Tensor, advantages: Tensor, low: float, high: float, dual: float | None = None
) -> Losses:
    plain = -advantages * ratio
    loss = torch.maximum(plain, -advantages * ratio.clamp(1 - low, 1 + high))
    if dual is not None:
        loss = torch.where(advantages < 0, torch.minimum(loss, -advantages * dual), loss)
    return loss, {"clip_fraction": loss != plain}


def _truncated(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, kept: Tensor, cap: float | None
) -> Losses:
    ratio = _ratio(logprobs.detach(), old_logprobs).clamp(0, cap)
    return -advantages * ratio * kept * logprobs, {"clip_fraction": ~kept}


def _covariance(logprobs: Tensor, advantages: Tensor) -> Tensor:
    return (advantages - advantages.mean()) * (logprobs - logprobs.mean())


def _largest(values: Tensor, share: float) -> Tensor:
    count = min(max(1, int(share * len(values))), len(values))
    places = values.argsort(descending=True, stable=True)[:count]
    return torch.zeros_like(values, dtype=torch.bool).index_fill_(0, places, True)


LOSSES: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (cispo, clip_cov, dppo_kl, dppo_tv, dro, geo_mean, gspo, kl_cov, ppo, sapo)
}
LOSSES["gpg"] = reinforce
PICKERS: dict[Callable[..., Any], Callable[..., Tensor]] = {
    clip_cov: pick_for_clip_cov,
    kl_cov: pick_for_kl_cov,
}
# These are 0 wherever the advantage is, and depend on no other response.
VANISHING = frozenset({cispo, dppo_kl, dppo_tv, geo_mean, gspo, ppo, reinforce, sapo})


def kl(logprobs: Tensor, reference_logprobs: Tensor, estimator: KlEstimator) -> Tensor:
    """Each token's KL estimate. With a trailing +, it keeps its value and takes k2's gradient."""
    log_ratio = logprobs - reference_logprobs
    k2 = log_ratio.square() / 2
    match estimator.removesuffix("+"):
        case "k1":
            value = log_ratio
        case "abs":
            value = log_ratio.abs()
        case "k2":
            value = k2
        case _:
            inverse = (-log_ratio).clamp(-20, 20)
            value = (inverse.expm1() - inverse).clamp(-10, 10)
    return k2 - k2.detach() + value.detach() if estimator.endswith("+") else value


def adaptation(observed: float, target: float, responses: int, horizon: int) -> float:
    """What an adaptive KL coefficient is multiplied by, after a step of so many responses."""
    return 1 + min(max(observed / target - 1, -0.2), 0.2) * responses / horizon


Limit = float | tuple[float, float]


@dataclass(frozen=True, slots=True, kw_only=True)
class Correction:
    """Off-policy correction for tokens that other weights sampled: importance weights, rejection.

    `log_ratio` is the learner's log-probability minus the sampler's.
    """

    importance: Literal["none", "token", "sequence"] = "none"
    limit: Limit = 2.0  # one number caps a weight, and a pair zeroes those outside it
    normalize: bool = False
    rejection: Mapping[Rejection, Limit] = field(default_factory=dict)
    bypass: Literal["ppo_clip", "reinforce"] | None = None

    def weights(self, log_ratio: Tensor, lengths: Tensor) -> Tensor:
        if self.importance == "none":
            return torch.ones_like(log_ratio)
        if self.importance == "sequence":
            log_ratio = per_response(log_ratio, lengths, "sum")
        ratio = log_ratio.clamp(-20, 20).exp()
        if isinstance(self.limit, tuple):
            return ratio * ((self.limit[0] <= ratio) & (ratio <= self.limit[1]))
        return ratio.clamp(max=self.limit)

    def kept(self, log_ratio: Tensor, lengths: Tensor) -> Tensor:
        """The tokens that pass every test of `rejection`."""
        kept, clamped = torch.ones_like(log_ratio, dtype=torch.bool), log_ratio.clamp(-20, 20)
        estimates = {"k1": -clamped, "k2": clamped.square() / 2, "k3": clamped.expm1() - clamped}
        for mode, limit in self.rejection.items():
            level, _, estimator = mode.rpartition("_")
            values = estimates[estimator]
            if level != "token":
                values = per_response(values, lengths, level.removeprefix("seq_"))
            low, high = limit if isinstance(limit, tuple) else (1 / limit, limit)
            if estimator == "k1":
                kept &= (math.log(low) <= values) & (values <= math.log(high))
            else:
                kept &= values <= high
        return kept


def per_response(values: Tensor, lengths: Tensor, reduction: str) -> Tensor:
    """Each token gets its response's sum, mean or max. The responses lie end to end."""
    # Checking the lengths would wait for the device.
    reduced = segment_reduce(values, reduction, lengths=lengths, unsafe=True)
    return reduced.repeat_interleave(lengths, output_size=len(values))


def response_weights(lengths: Tensor, aggregation: Aggregation, max_length: int) -> Tensor:
    """What each response's token losses are multiplied by before they are summed.

    `lengths` counts the trained tokens of every response of the update. The denominators are
    known before any forward pass, so the split into micro-batches cannot change the gradient.
    """
    present = (lengths > 0).double()
    responses = present.sum().clamp(min=1)
    match aggregation:
        case "token-mean":
            return present / lengths.sum().clamp(min=1)
        case "token-sum":
            return present
        case "seq-mean-token-mean":
            return present / (responses * lengths.clamp(min=1))
        case "seq-mean-token-sum":
            return present / responses
        case "seq-mean-token-sum-norm":
            return present / (responses * max_length)
