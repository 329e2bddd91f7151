"""Tencent's Hy3."""

from typing import Any

from torch import Tensor

from baton.model.architectures.base import like_llama


def _weights(router: Any, logits: Tensor, choices: Tensor) -> Tensor:
    shares = logits.float().sigmoid().gather(1, choices)
    return shares / (shares.sum(-1, keepdim=True) + 1e-20) * router.router_scaling_factor


ARCHITECTURES = {"hy_v3": like_llama("HYV3", router=_weights, norms_queries=True)}
