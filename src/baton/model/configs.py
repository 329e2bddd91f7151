"""Read sizes from a config of any family."""

from typing import Any

from transformers import PreTrainedConfig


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


def attention_span(config: PreTrainedConfig) -> int:
    """The position at which a token's attention costs about as much as its matrix products."""
    config = config.get_text_config(decoder=True)
    return 6 * (first_setting(config, "hidden_size", "d_model") or 1024)
