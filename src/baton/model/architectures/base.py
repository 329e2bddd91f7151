"""What baton knows of a family of models. The defaults are Llama's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from baton.attention.recurrent.interface import RecurrentShape
from baton.model.recurrence import Recurrence

Config = Any  # the language model's own, which in a multimodal checkpoint is `text_config`
RECURRENT_LAYERS = frozenset({"linear_attention", "conv"})  # as in a config's `layer_types`


def softmax_weights(router: Any, logits: Tensor, choices: Tensor) -> Tensor:
    shares = logits.float().softmax(-1).gather(1, choices)
    # A router that has no such switch always normalises.
    normalises = getattr(router, "norm_topk_prob", True)
    return shares / shares.sum(-1, keepdim=True) if normalises else shares


def sigmoid_weights(router: Any, logits: Tensor, choices: Tensor) -> Tensor:
    shares = logits.float().sigmoid().gather(1, choices)
    if router.norm_topk_prob:
        shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
    return shares * router.routed_scaling_factor


@dataclass(frozen=True, slots=True, kw_only=True)
class Architecture:
    """Attention is causal, with at most a sliding window. Only `mixers` also join tokens.

    A multimodal checkpoint has two entries. That of its own type gives `logits`, and that of its
    language model all the rest.
    """

    # What rules a config out, if anything.
    why_not: Callable[[Config], str | None] = lambda _: None
    # The output head's scale and soft cap.
    logits: Callable[[Config], tuple[float, float | None]] = lambda _: (1.0, None)
    # The weights that a router gives to some choices of experts, from its first output.
    router: Callable[[Any, Tensor, Tensor], Tensor] = softmax_weights

    # By class name, the forward pass of a recurrent layer's mixer, on states [tokens, hidden].
    mixers: Mapping[str, Callable[[Any, Tensor, Recurrence], Tensor]] = field(default_factory=dict)
    recurrent: Callable[[Config], RecurrentShape] | None = None  # such a layer's sizes
    latent_attention: str = ""  # the class whose keys and values are cached as one latent
    # For each layer, the one whose keys and values it attends to, where that may be another.
    key_layers: Callable[[Config], list[int]] | None = None

    has_mrope: bool = False  # whether an image's tokens have a row and a column as positions
    # Whether an image's tokens see each other: in full layers, and in those with a window.
    image_attention: Callable[[Config], tuple[bool, bool]] = lambda _: (False, False)

    # By class name, what may run as one kernel: RMSNorms, each with what it adds to its weight;
    # those of them that SiLU gates; and SwiGLU blocks.
    norms: Mapping[str, int] = field(default_factory=dict)
    gated_norms: tuple[str, ...] = ()
    mlps: tuple[str, ...] = ()
    has_fused_layers: bool = False  # whether `sampler/fused.c` has its whole layer

    # For the estimate of memory.
    norms_queries: bool = False  # and keys
    norms_outputs: bool = False  # of each block, as well as its input
    attention_copies: int = 0  # further tensors of the queries' size that backward keeps
    activation_copies: int = 0  # those of a feed-forward block's inner width, if not as usual
    has_single_blocks: bool = False  # whether a layer is a mixer or a feed-forward block, not both


def like_llama(prefix: str, **differences: Any) -> Architecture:
    """A family whose norms and feed-forward blocks, named with `prefix`, are Llama's."""
    parts: dict[str, Any] = {"norms": {f"{prefix}RMSNorm": 0}, "mlps": (f"{prefix}MLP",)}
    return Architecture(**parts | differences)
