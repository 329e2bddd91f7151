"""Mixtures off the fast path whose routers baton knows, for replay and the routers' loss."""

from typing import Any

from torch import Tensor

from baton.model.architectures.base import sigmoid_weights


def _scored_weights(router: Any, logits: Tensor, choices: Tensor) -> Tensor:
    shares = router.score_fn(logits).gather(1, choices)
    return shares / (shares.sum(-1, keepdim=True) + 1e-20) * router.routed_scaling_factor


# By model type, what would be its `Architecture.router`. The fast path lacks their attention.
BATCHED_ROUTERS = {
    "deepseek_v32": sigmoid_weights,
    "deepseek_v4": _scored_weights,
    "glm_moe_dsa": sigmoid_weights,
}
