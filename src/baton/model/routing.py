"""See, and if asked replace, the experts that a mixture's routers choose."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from baton.model.splits import is_experts

# From a router's number and its choices, [tokens, k], to those that are to be used.
Route = Callable[[int, Tensor], Tensor]
DTYPE = torch.int16  # of stored choices, where -1 is "not known"


def watch_routers(model: Any) -> tuple[int, int] | None:
    """Have each pass's `Layout.route` called. Returns how many routers there are, and k."""
    paths = [path for path, module in model.named_modules() if is_experts(path, module)]
    # Mixtral's config has no such switch, and always normalises.
    normalises = getattr(model.config, "norm_topk_prob", True)
    for number, path in enumerate(paths):
        block = path.rpartition(".")[0]
        layer, hook = model.get_submodule(block.rpartition(".")[0]), _Hook(number, normalises)
        # Attention is the last to get the pass's layout, also when a layer is recomputed.
        layer.self_attn.register_forward_pre_hook(hook.take_layout, with_kwargs=True)
        model.get_submodule(block).gate.register_forward_hook(hook.after_router)
    return (len(paths), model.config.num_experts_per_tok) if paths else None


class _Hook:
    def __init__(self, number: int, normalises: bool) -> None:
        self._number, self._normalises = number, normalises
        self._route: Callable[[Tensor], Tensor] | None = None

    def take_layout(self, _: nn.Module, __: Any, keywords: dict[str, Any]) -> None:
        route = getattr(keywords.get("baton_layout"), "route", None)
        self._route = route and partial(route, self._number)

    def after_router(self, _: nn.Module, __: Any, output: Any) -> Any:
        (logits, weights, own), route, self._route = output, self._route, None
        if route is None or (choices := route(own)) is own:
            return output
        # Only the choice is replayed. The weights are this router's, and so carry its gradient.
        shares = logits.float().softmax(-1).gather(1, choices)
        shares = shares / shares.sum(-1, keepdim=True) if self._normalises else shares
        return logits, shares.to(weights.dtype), choices
