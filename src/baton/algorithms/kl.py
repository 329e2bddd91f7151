"""Estimates of the KL divergence from a reference policy, and its coefficient."""

from torch import Tensor

from baton.config.schema import KlEstimator


def kl(logprobs: Tensor, reference_logprobs: Tensor, estimator: KlEstimator) -> Tensor:
    """Each token's estimate. With a trailing +, it keeps its value and takes k2's gradient."""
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
    """What an adaptive coefficient is multiplied by, after a step of so many responses."""
    return 1 + min(max(observed / target - 1, -0.2), 0.2) * responses / horizon
