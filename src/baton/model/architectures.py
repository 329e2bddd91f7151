"""What baton knows of model families: which take the fast path, their parts, and tokens' costs."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

# Attention is these models' only way from one token to another, and their masks are causal with
# at most a sliding window. A list, because a probe on a short input cannot see what a
# model does only at length. The tests compare each entry with transformers.
FAST_MODEL_TYPES = frozenset(
    {
        "cohere",
        "gemma",
        "gemma2",
        "gemma3_text",
        "glm4",
        "gpt2",
        "gpt_neox",
        "granite",
        "llama",
        "mistral",
        "mixtral",
        "olmo2",
        "olmo3",
        "phi",
        "phi3",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "smollm3",
        "starcoder2",
    }
)
# Their cache keeps a sliding window that their whole pass ignores, which no short probe shows.
INEXACT_CACHES = frozenset({"moshi"})
# Their logits drift with the number of tokens that follow, too little for a short probe.
NOT_CAUSAL = frozenset({"prophetnet"})
_NORM_QUERIES = frozenset({"gemma3_text", "olmo2", "olmo3", "qwen3", "qwen3_moe"})
_NORM_OUTPUTS = frozenset({"gemma2", "gemma3_text", "glm4"})  # as well as each block's input
_KEPT_BY_ACTIVATION = {"silu": 2, "gelu_new": 5}  # tensors of a feed-forward block's inner width


def why_not_fast(config: PreTrainedConfig) -> str | None:
    """Why the fast path cannot serve this model, or None if it can."""
    if config.model_type not in FAST_MODEL_TYPES:
        return f"the fast path does not cover the {config.model_type} architecture"
    if "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {}):
        return "the model brings its own code"
    is_causal = getattr(config, "is_causal", True)
    if getattr(config, "use_bidirectional_attention", False) or not is_causal:
        return "its attention is bidirectional"
    if config.model_type == "gemma3_text" and config.attn_logit_softcapping is not None:
        return "it hides its attention soft cap from the attention function"
    return None


def logit_transform(config: PreTrainedConfig) -> tuple[float, float | None]:
    """The scale and soft cap that a fast-path model puts on its output head."""
    match config.model_type:
        case "cohere":
            return config.logit_scale, None
        case "granite":
            return 1 / config.logits_scaling, None
        case "gemma2" | "gemma3_text":
            return 1.0, config.final_logit_softcapping
    return 1.0, None


def context_tokens(config: PreTrainedConfig) -> int | None:
    """The longest sequence that the model can be trained on, where its config states one."""
    config = config.get_text_config(decoder=True)
    limit = first_setting(
        config, "max_position_embeddings", "max_seq_len", "max_target_positions", "context_length"
    )
    rope = getattr(config, "rope_parameters", None) or {}
    for part in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        # Past this length LongRoPE rotates the earlier tokens anew, so a finished response has
        # other log-probabilities than it was sampled with. Dynamic RoPE does so past `limit`.
        if part.get("rope_type") == "longrope":
            limit = part["original_max_position_embeddings"]
        elif part.get("rope_type") == "yarn" and limit:
            original = part.get("original_max_position_embeddings") or limit
            limit = max(limit, int(original * (part.get("factor") or 1)))
    return limit


def first_setting(config: PreTrainedConfig, *names: str) -> Any:
    """The first of `names` that is a positive number in the config, or None.

    Where layers differ, it is the largest.
    """
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    for name in names:
        values = [getattr(layer, name, None) for layer in layers]
        if numbers := [value for value in values if isinstance(value, int) and value > 0]:
            return max(numbers)
    return None


def is_experts(path: str, module: nn.Module) -> bool:
    return path.endswith(".experts") and hasattr(module, "num_experts")


def expert_count(model: nn.Module) -> int:
    """The number of experts in each layer that has any."""
    found = (vars(m)["num_experts"] for path, m in model.named_modules() if is_experts(path, m))
    return next(found, 0)


def separate_layers(model: PreTrainedModel) -> list[Any]:
    """The layers that FSDP2 can gather one by one, as they share no weight with other parts."""
    names = set(model._no_split_modules or ())
    layers: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        is_layer = isinstance(module, GradientCheckpointingLayer) or type(module).__name__ in names
        is_listed = path.rpartition(".")[2].isdigit()  # some models name their embedding as well
        if is_layer and is_listed and not path.startswith(tuple(layers)):
            layers[f"{path}."] = module
    first = {weight: path for path, weight in model.named_parameters()}
    shared = [
        name
        for path, weight in model.named_parameters(remove_duplicate=False)
        if path != first[weight]
        for name in (path, first[weight])
    ]
    return [m for prefix, m in layers.items() if not any(p.startswith(prefix) for p in shared)]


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


def attention_span(config: PreTrainedConfig) -> int:
    """The position at which a token's attention costs about as much as its matrix products."""
    config = config.get_text_config(decoder=True)
    return 6 * (first_setting(config, "hidden_size", "d_model") or 1024)
