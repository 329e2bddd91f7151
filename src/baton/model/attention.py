"""The attention function that transformers calls, which hands each layer to the pass's plan."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from baton.attention.interface import Attend, Scoring

IMPLEMENTATION = "baton"
# What transformers passes on to attention that has no say in its result. See also `_window`.
_IDLE_ARGUMENTS = {"position_ids", "cache_position", "use_cache", "return_dict", "sliding_window"}
_IDLE_ARGUMENTS |= {"output_attentions", "output_hidden_states", "output_router_logits"}

# Takes a layer's new keys and values, [tokens, heads, size], and gives those that paths index.
KeyStore = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
# From a mixture's router, by number, and its choices, [tokens, k], to those that are to be used.
Route = Callable[[int, Tensor], Tensor]


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    """How one forward pass attends. Its tokens lie in one flat row."""

    attend: Attend
    store: KeyStore | None = None  # without one, the pass's own are all keys
    route: Route | None = None  # of a mixture of experts
    ulysses: Any = None  # a `UlyssesShard`, where other ranks have the other tokens


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: int | None,
    *,
    baton_metadata: AttentionMetadata,
    scaling: float | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """What transformers calls: inputs are [1, heads, tokens, size], output [1, tokens, ...]."""
    unknown = [name for name in others.keys() - _IDLE_ARGUMENTS if others[name] is not None]
    if refused := unknown + ["dropout"] * bool(dropout) + ["is_causal"] * (is_causal is False):
        raise TypeError(f"baton's attention does not implement {', '.join(sorted(refused))}")
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if baton_metadata.store:
            key, value = baton_metadata.store(id(module), key, value)
        return baton_metadata.attend(query, key, value, Scoring(scale, window, softcap))

    if baton_metadata.ulysses:
        return baton_metadata.ulysses.attend(attend, query, key, value)[None], None
    return attend(query, key, value)[None], None


def _window(*, local_size: int | None = None, **_: Any) -> int | None:
    """The sliding window, which stands in for a model's mask and so reaches each layer with it.

    The mask is what transformers obeys. The `sliding_window` argument can disagree with it.
    """
    return local_size


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _window)
