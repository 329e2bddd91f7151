"""What baton reads from a model's config, and which models the fast path serves exactly."""

from typing import Any

from transformers import PreTrainedConfig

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
