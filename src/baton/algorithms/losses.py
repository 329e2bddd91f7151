"""Each token's loss, with per-token numbers to log. Each function gets the arguments it names.

The tensors hold whole responses end to end, of `lengths` tokens each. Below, A is the advantage
and r the ratio of a token's probability to its old one.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from baton.algorithms.aggregation import per_response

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
    kl = old.exp() * (old - new) + old_others * ((old_others + 1e-8) / (others + 1e-8)).log()
    kept = torch.where(
        advantages > 0, (kl <= clip_high) | (new <= old), (kl <= clip_low) | (new >= old)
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
