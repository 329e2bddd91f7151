"""Per-token losses, and the weights that sum them into one number."""

import torch
from torch import Tensor

from baton.config import Aggregation


def ppo(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    *,
    clip_low: float,
    clip_high: float,
    dual_clip: float | None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The clipped surrogate max(-A r, -A clip(r)) of each token, and per-token numbers to log.

    Where A < 0, `dual_clip` also caps the loss at -A * dual_clip.
    """
    log_ratio = logprobs - old_logprobs
    ratio = log_ratio.clamp(-20, 20).exp()  # unclamped, exp overflows in backward
    plain = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - clip_low, 1 + clip_high)
    loss = torch.maximum(plain, clipped)
    if dual_clip is not None:
        loss = torch.where(advantages < 0, torch.minimum(loss, -advantages * dual_clip), loss)
    return loss, {"clip_fraction": loss != plain, "approx_kl": -log_ratio}


def reinforce(logprobs: Tensor, _: Tensor, advantages: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    return -advantages * logprobs, {}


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
