"""The memory that a token takes in a pass and in the sampler's cache."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from transformers import PreTrainedConfig

from baton.model.configs import first_setting

_NORM_QUERIES = frozenset({"gemma3_text", "olmo2", "olmo3", "qwen3", "qwen3_moe"})
_NORM_OUTPUTS = frozenset({"gemma2", "gemma3_text", "glm4"})  # as well as each block's input
_KEPT_BY_ACTIVATION = {"silu": 2, "gelu_new": 5}  # tensors of a feed-forward block's inner width


@dataclass(frozen=True, slots=True)
class TokenCost:
    """Bytes that each token of a pass takes on one rank."""

    cache: int  # while sampling, which no layout splits
    activations: int  # the most between forward and backward
    recomputed: int  # the same, when layers are recomputed
    inputs: int  # of that, what is held while no layer is at work
    reading: int  # in a pass without gradients
    shared: int  # further ones, for a prompt's token that several micro-batches attend to

    @classmethod
    def of(
        cls,
        config: PreTrainedConfig,
        dtype: torch.dtype,
        fast: bool,
        parallel: tuple[int, int, int] = (1, 1, 1),
    ) -> Self:
        """An estimate from the config alone, for these tensor, sequence and expert sizes."""
        tensor, sequence, _ = parallel
        config, size = config.get_text_config(decoder=True), dtype.itemsize
        layers = first_setting(config, "num_hidden_layers", "decoder_layers") or 32
        layer = _LayerCost.of(config, size, tensor, sequence)
        kept, logits = layer.kept, 0
        if not fast:
            kept, logits = kept + layer.remade, 3 * 4 * (first_setting(config, "vocab_size") or 0)
        # A prompt's keys are copied in float32, get a gradient, and join each micro-batch's own.
        shared = layers * layer.keys * (4 + size + (4 if size < 4 else 0))
        ending = 2 * layer.input + logits  # the last norm's input and output
        costs = (
            layers * kept + layer.working + ending,
            # Half of what backward works with is otherwise recomputed selectively, and here kept.
            layers * layer.input + layer.kept + layer.remade + layer.working // 2 + ending,
            layers * layer.input + ending,
            layer.working + logits,
            shared if fast else 0,
        )
        cache = layers * _LayerCost.of(config, size, 1, 1).keys * size
        return cls(cache, *(cost // sequence for cost in costs))


@dataclass(frozen=True, slots=True)
class _LayerCost:
    """One layer's bytes for a token, summed over the sequence ranks."""

    input: int
    kept: int  # for backward, with selective recomputation
    remade: int  # what is kept as well without it
    working: int  # what lives only while a pass is in this layer
    keys: int  # with the values, and in numbers instead of bytes

    @classmethod
    def of(cls, config: PreTrainedConfig, size: int, tensor: int, sequence: int) -> Self:
        hidden = first_setting(config, "hidden_size", "d_model") or 1024
        heads = first_setting(config, "num_attention_heads") or 1
        head_size = first_setting(config, "head_dim") or hidden // heads
        ranks = _ranks_in(config, "attn", tensor)
        key_heads = max((first_setting(config, "num_key_value_heads") or heads) // ranks, 1)
        queries = heads * head_size // ranks
        keys = 2 * math.lcm(key_heads, sequence) * head_size  # repeated where too few

        # A norm keeps its input in float32, and its result too if that has to be rounded.
        normed = hidden * (4 if config.model_type in _NORM_OUTPUTS else 2)
        normed += queries + key_heads * head_size if config.model_type in _NORM_QUERIES else 0
        kept = normed * (4 if size == 4 else 4 + size)
        kept += (2 * queries + keys) * size  # attention's inputs and output
        # Backward has their gradients, in float32 too, and may repeat the keys' for every head.
        attending = (4 * queries + 2 * keys) * size + 4 * (queries + keys)

        inner = first_setting(config, "moe_intermediate_size", "intermediate_size") or 4 * hidden
        if chosen := first_setting(config, "num_experts_per_tok"):
            # Each choice has the token's state, and its output before and after it is unsorted.
            inner, copies = (chosen * n // tensor for n in (inner, hidden))
            experts = first_setting(config, "num_experts", "num_local_experts") or chosen
            kept += (3 * copies + hidden) * size + 4 * experts  # with the router's input and shares
        else:
            inner, copies = inner // _ranks_in(config, "mlp", tensor), 0
        names = ("hidden_activation", "hidden_act", "activation_function")
        activation = next(filter(None, (getattr(config, name, None) for name in names)), "")
        kept += _KEPT_BY_ACTIVATION.get(str(activation), 3) * inner * size
        remade = (2 * inner + (4 if size == 4 else 2) * hidden) * size
        if tensor > 1:  # the collective on a block's input keeps that from being recomputed
            inputs = (1 if chosen else 2) * hidden * size
            kept, remade = kept + inputs, remade - inputs
        working = max(attending, (3 * inner + 2 * copies) * size) + 3 * hidden * 4
        return cls(hidden * size, kept, remade, working, keys)


def _ranks_in(config: PreTrainedConfig, block: str, tensor: int) -> int:
    """Over how many ranks a block's activations are split. Some plans join them at once."""
    plan = getattr(config, "base_model_tp_plan", None) or {}
    is_joined = any(block in path and "gather" in style for path, style in plan.items())
    return 1 if is_joined else tensor
