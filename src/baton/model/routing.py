"""The hooks that show a mixture's routers' choices to a pass, which may replace them."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from baton.model.architectures import architecture_of
from baton.model.architectures.batched_mixtures import BATCHED_ROUTERS
from baton.model.attention import Route
from baton.model.experts import is_experts, router_paths

ROUTE_DTYPE = torch.int16  # of stored choices of experts, where -1 is "not known"
EXPERT_BIAS = "e_score_correction_bias"
_LAYER = re.compile(r"^.*?\.\d+\b")
# From a router, its first output, [tokens, experts], and choices, [tokens, k], to their weights.
Weigh = Callable[[Any, Tensor, Tensor], Tensor]


def expert_count(model: nn.Module) -> int:
    """The number of experts in each layer that has any."""
    found = (vars(m)["num_experts"] for path, m in model.named_modules() if is_experts(path, m))
    return next(found, 0)


def expert_biases(model: nn.Module) -> list[Tensor]:
    """What each router adds to the experts' scores only to choose them, if all of them do."""
    paths = router_paths(model)
    # Hy3 keeps it beside the router.
    owners = (model.get_submodule(p) for path in paths for p in (path, path.rpartition(".")[0]))
    biases = [each.get_buffer(EXPERT_BIAS) for each in owners if EXPERT_BIAS in each._buffers]
    return biases if len(biases) == len(paths) else []


def freeze_routers(model: nn.Module) -> None:
    """The gate of a shared expert counts as one."""
    gates = [path for path, _ in model.named_modules() if path.endswith(".shared_expert_gate")]
    for path in (*router_paths(model), *gates):
        model.get_submodule(path).requires_grad_(False)


class RouteRecord:
    """A pass's `Route` that also keeps, for each router, what the routers' losses need."""

    def __init__(self, route: Route | None, has_losses: bool) -> None:
        self._route, self._has_losses = route, has_losses
        self.choices: list[Tensor] = []  # those used, [tokens, k]
        self.probabilities: list[Callable[[], Tensor]] = []  # over all experts, with a gradient
        self.logits: list[Tensor] = []  # the same

    def __call__(self, number: int, own: Tensor) -> Tensor:
        return self._route(number, own) if self._route else own

    def keep(
        self, number: int, choices: Tensor, logits: Tensor, probabilities: Callable[[], Tensor]
    ) -> None:
        if number == len(self.choices):  # not when it is recomputed
            self.choices.append(choices)
            if self._has_losses:
                self.logits.append(logits)
                self.probabilities.append(probabilities)


def watch_routers(model: Any) -> tuple[int, int] | None:
    """Have each pass's `AttentionMetadata.route` called. Returns the number of routers, and k."""
    if not (paths := router_paths(model)):
        return None
    weigh = BATCHED_ROUTERS.get(model.config.model_type) or architecture_of(model.config).router
    for number, path in enumerate(paths):
        layer = model.get_submodule(_LAYER.findall(path)[0])
        if not hasattr(layer, "router_hook"):
            layer.router_hook = _RouterHook(number, weigh)
            layer.__class__ = _with_route(layer.__class__)
            router = model.get_submodule(path)
            router.register_forward_hook(layer.router_hook)
            if hasattr(router, "per_expert_scale"):  # Gemma 4's gives probabilities, not logits
                router.proj.register_forward_hook(layer.router_hook.note_logits)
    config = model.config.get_text_config(decoder=True)
    return len(paths), getattr(config, "top_k_experts", None) or config.num_experts_per_tok


def routes_in_batches(model: Any) -> bool:
    """Whether its routers can be watched on the batched path."""
    is_known = type(model).__module__.startswith("transformers.")
    return is_known and model.config.model_type in BATCHED_ROUTERS


@contextmanager
def routed(model: nn.Module, route: Route | None) -> Iterator[None]:
    """For the batched path, whose passes have no metadata. A backward pass must lie within too."""
    hooks: list[Any] = [
        m.router_hook for m in model.modules() if route and hasattr(m, "router_hook")
    ]
    try:
        for hook in hooks:
            hook.standing = route
        yield
    finally:
        for hook in hooks:
            hook.standing = None


@cache
def _with_route(layer: Any) -> type:
    """A recomputed layer reruns `forward` alone, so a hook would miss its pass's metadata."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        hook = self.router_hook
        hook.route = getattr(kwargs.get("baton_metadata"), "route", hook.standing)
        return layer.forward(self, *args, **kwargs)

    return type(layer.__name__, (layer,), {"forward": forward, "__module__": layer.__module__})


class _RouterHook:
    """Shows a router's choice of experts to the pass's `Route`, which may replace it."""

    def __init__(self, number: int, weigh: Weigh) -> None:
        self._number, self._weigh = number, weigh
        self.route: Route | None = None
        self.standing: Route | None = None  # for passes without metadata
        self._logits: Tensor | None = None

    def note_logits(self, _: nn.Module, __: Any, logits: Tensor) -> None:
        self._logits = logits

    def __call__(self, router: nn.Module, _: Any, output: Any) -> Any:
        (scores, weights, own), route, self.route = output, self.route, None
        logits, self._logits = scores if self._logits is None else self._logits, None
        if route is None:
            return output
        choices = route(self._number, own)
        if isinstance(route, RouteRecord):
            route.keep(self._number, choices, logits, partial(self._probabilities, router, scores))
        if choices is own:
            return output
        # Only the choice is replayed. The weights are this router's, and so carry its gradient.
        return scores, self._weigh(router, scores, choices).to(weights.dtype), choices

    def _probabilities(self, router: nn.Module, scores: Tensor) -> Tensor:
        """The weights if all experts were chosen, scaled to a sum of 1."""
        if hasattr(router, "per_expert_scale"):  # Gemma 4's, whose scales are no part of its choice
            return scores
        every = torch.arange(scores.shape[1], device=scores.device).expand_as(scores)
        weights = self._weigh(router, scores.float(), every)
        return weights / weights.sum(1, keepdim=True)
