"""A mixture's experts, and the hooks that show its routers' choices to a pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from baton.model.experts import is_experts

ROUTE_DTYPE = torch.int16  # of stored choices of experts, where -1 is "not known"


def expert_count(model: nn.Module) -> int:
    """The number of experts in each layer that has any."""
    found = (vars(m)["num_experts"] for path, m in model.named_modules() if is_experts(path, m))
    return next(found, 0)


def watch_routers(model: Any) -> tuple[int, int] | None:
    """Have each pass's `AttentionMetadata.route` called. Returns the number of routers, and k."""
    paths = [path for path, module in model.named_modules() if is_experts(path, module)]
    # Mixtral's config has no such switch, and always normalises.
    normalises = getattr(model.config, "norm_topk_prob", True)
    for number, path in enumerate(paths):
        block = path.rpartition(".")[0]
        layer, hook = model.get_submodule(block.rpartition(".")[0]), _RouterHook(number, normalises)
        # Attention is the last to get the pass's metadata, also when a layer is recomputed.
        layer.self_attn.register_forward_pre_hook(hook.take_metadata, with_kwargs=True)
        model.get_submodule(block).gate.register_forward_hook(hook.after_router)
    return (len(paths), model.config.num_experts_per_tok) if paths else None


class _RouterHook:
    """Shows a router's choice of experts to the pass's `Route`, which may replace it."""

    def __init__(self, number: int, normalises: bool) -> None:
        self._number, self._normalises = number, normalises
        self._route: Callable[[Tensor], Tensor] | None = None

    def take_metadata(self, _: nn.Module, __: Any, keywords: dict[str, Any]) -> None:
        route = getattr(keywords.get("baton_metadata"), "route", None)
        self._route = route and partial(route, self._number)

    def after_router(self, _: nn.Module, __: Any, output: Any) -> Any:
        (logits, weights, own), route, self._route = output, self._route, None
        if route is None or (choices := route(own)) is own:
            return output
        # Only the choice is replayed. The weights are this router's, and so carry its gradient.
        shares = logits.float().softmax(-1).gather(1, choices)
        shares = shares / shares.sum(-1, keepdim=True) if self._normalises else shares
        return logits, shares.to(weights.dtype), choices
