"""What a model costs, estimated from its config alone."""

from dataclasses import dataclass
from typing import Self

import torch
from transformers import PreTrainedConfig

from baton.model.architectures import first_setting


@dataclass(frozen=True, slots=True)
class TokenCost:
    """Bytes that one token holds."""

    cache: int  # while sampling
    activations: int  # between forward and backward
    recomputed: int  # the same, when layers are recomputed

    @classmethod
    def of(cls, config: PreTrainedConfig, dtype: torch.dtype, fast: bool) -> Self:
        config = config.get_text_config(decoder=True)
        hidden = first_setting(config, "hidden_size", "d_model") or 1024
        layers = first_setting(config, "num_hidden_layers", "decoder_layers") or 32
        heads = first_setting(config, "num_attention_heads") or 1
        head_size = first_setting(config, "head_dim") or hidden // heads
        keys = 2 * (first_setting(config, "num_key_value_heads") or heads) * head_size
        inner = first_setting(config, "moe_intermediate_size", "intermediate_size") or 4 * hidden
        inner *= first_setting(config, "num_experts_per_tok") or 1
        size = dtype.itemsize
        # Norms work in float32 whatever the dtype.
        layer = 2 * hidden * 4 + (3 * heads * head_size + 2 * keys + 2 * inner) * size
        logits = 0
        if not fast:
            layer *= 2
            logits = 3 * 4 * (first_setting(config, "vocab_size") or 0)
        return cls(
            cache=layers * keys * size,
            activations=(layers + 1) * layer + logits,
            recomputed=layers * (hidden + keys) * size + 3 * layer + logits,
        )


def attention_span(config: PreTrainedConfig) -> int:
    """The position at which a token's attention costs about as much as its matrix products."""
    config = config.get_text_config(decoder=True)
    return 6 * (first_setting(config, "hidden_size", "d_model") or 1024)
