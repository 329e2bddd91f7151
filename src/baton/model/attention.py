"""The attention function that transformers calls, which hands each layer to the pass's plan."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from baton.attention.interface import Attend, Scoring
from baton.model.recurrence import Recurrence, own_heads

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
    recurrence: Recurrence | None = None  # of a hybrid
    is_cached: bool = False  # whether `store` is the sampler's cache, which takes latents
    images: Any = None  # the `PassImages`, where a sequence of the pass has any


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
    s_aux: Tensor | None = None,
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
    scoring = Scoring(scale, None if window is None else int(window), softcap)
    sinks, ulysses = None if s_aux is None else s_aux.float(), baton_metadata.ulysses
    size, layer = value.shape[-1], getattr(module, "key_layer", id(module))

    def attend(*inputs: Tensor) -> Tensor:
        # Kernels take one size for all three. In latent attention the values have another.
        width = max(inputs[0].shape[-1], size)
        query, key, value = (
            each if each.shape[-1] == width else F.pad(each, (0, width - each.shape[-1]))
            for each in inputs
        )
        if baton_metadata.store:
            key, value = baton_metadata.store(layer, key, value)
        own = own_heads(ulysses, sinks)
        output = baton_metadata.attend(query, key, value, scoring, own)
        if baton_metadata.images:
            output = baton_metadata.images.attended(output, query, key, value, scoring)
        return output if width == size else output[..., :size]

    output = ulysses.attend(attend, query, key, value) if ulysses else attend(query, key, value)
    return output[None], None


class _Window(int):
    def __getitem__(self, _: Any) -> "_Window":
        """Gemma 4 slices its masks, to all their rows, for the layers that share keys."""
        return self


def _window(*, local_size: int | None = None, **_: Any) -> int | None:
    """The sliding window, which stands in for a model's mask and so reaches each layer with it.

    The mask is what transformers obeys. The `sliding_window` argument can disagree with it.
    """
    return None if local_size is None else _Window(local_size)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _window)
