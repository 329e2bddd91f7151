"""What baton knows of model families: which take the fast path, their parts, and tokens' costs."""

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
