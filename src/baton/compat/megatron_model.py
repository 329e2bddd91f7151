"""Hold what a command says in Megatron's terms against the model that it names."""

import logging
from contextlib import suppress
from typing import Any

from transformers import PreTrainedModel

from baton.compat.megatron import LAYERS, Megatron
from baton.config import Config
from baton.errors import ConfigError
from baton.model import ModelSource, lora
from baton.model.architectures import architecture_of, why_not_fast
from baton.model.architectures.base import sigmoid_weights
from baton.model.routing import EXPERT_BIAS, expert_biases
from baton.model.towers import is_within, towers

logger = logging.getLogger(__name__)

_BIAS_RATE = 0.001
# Megatron's fields, with the names that transformers' configs have for each.
_SIZES = {
    "num_layers": ("num_hidden_layers",),
    "ffn_hidden_size": ("intermediate_size",),
    **dict.fromkeys(("layernorm_epsilon", "norm_epsilon"), ("rms_norm_eps", "layer_norm_epsilon")),
    "num_query_groups": ("num_key_value_heads", "num_attention_heads"),
    "num_moe_experts": ("num_experts", "num_local_experts", "n_routed_experts"),
    "moe_ffn_hidden_size": ("moe_intermediate_size",),
    "moe_router_topk": ("num_experts_per_tok", "top_k_experts"),
    "moe_router_topk_scaling_factor": ("routed_scaling_factor", "router_scaling_factor"),
    "moe_router_num_groups": ("n_group",),
    "moe_router_group_topk": ("topk_group",),
    "qk_head_dim": ("qk_nope_head_dim",),
    "qk_pos_emb_head_dim": ("qk_rope_head_dim",),
    **{name: (name,) for name in ("hidden_size", "num_attention_heads", "v_head_dim")},
    **{name: (name,) for name in ("q_lora_rank", "kv_lora_rank")},
}
_OF_EXPERTS = {"linear_fc1": ("gate_up_proj", "up_proj"), "linear_fc2": ("down_proj",)}
_OF_EXPERTS |= dict.fromkeys(("linear_fc1_gate", "linear_fc1_up"), _OF_EXPERTS["linear_fc1"])
_FUSED = {"linear_qkv": ("qkv_proj",), "linear_fc1": ("gate_up_proj",)}  # in transformers too


def as_megatron(said: Megatron, config: Config) -> Config:
    """Refuses a description of another model, and takes Megatron's biases and LoRA layers."""
    if not (said.fields or said.adapted or said.bias_bridge):
        return config
    skeleton = ModelSource.open(config.model).skeleton()
    _check_fields(said.fields, skeleton)
    if not config.trains:
        return config
    if said.bias_bridge and expert_biases(skeleton):
        config = _with_bias_rate(said.bias_bridge, config, skeleton)
    if not said.adapted:
        return config
    targets = _lora_targets(said.adapted, skeleton)
    own = config.model.model_copy(update={"lora_targets": targets})
    with suppress(ConfigError):  # the model may lack a layer that the translation names
        if lora.targets(skeleton, own) == lora.targets(skeleton, config.model):
            return config
    return config.changed({"model.lora_targets": targets})


def _with_bias_rate(bridge: str, config: Config, model: PreTrainedModel) -> Config:
    """Megatron moves the biases by default. Megatron-Bridge turns that off for GLM."""
    if bridge == "Megatron-Bridge" and model.config.model_type in ("glm4_moe", "glm4_moe_lite"):
        return config
    key = "override_transformer_config.moe_router_bias_update_rate"
    if config.model.lora_rank or why_not_fast(model.config):
        logger.warning(
            "The biases by which this model's routers choose experts stay as they are, as baton "
            "moves them only on the fast path and without LoRA. Megatron may move them by %g in "
            "each update. Set %s=0 to agree.",
            *(_BIAS_RATE, key),
        )
        return config
    text = "As in Megatron, each update moves the experts' biases by %g. %s=0 keeps them."
    logger.info(text, _BIAS_RATE, key)
    return config.changed({"train.router_bias_rate": _BIAS_RATE})


def _check_fields(fields: dict[str, Any], model: PreTrainedModel) -> None:
    facts, lines = _described(model), ""
    for key, value in fields.items():
        fact = facts[key.rpartition(".")[2]]
        if fact is None or fact != value:
            found = "baton finds no such field in the model" if fact is None else f"it has {fact}"
            lines += f"\n  {key}={value}: {found}."
    if lines:
        raise ConfigError(
            f"These describe another model than the {type(model).__name__} at model.path. Remove "
            f"them, or make such a change with model.config:{lines}"
        )


def _described(model: PreTrainedModel) -> dict[str, Any]:
    """The language model in Megatron's terms, with None for what cannot be told."""
    config, apart = model.config.get_text_config(decoder=True), towers(model)
    names = [name for name in model.state_dict() if not is_within(name, apart)]
    kinds = {type(m).__name__ for path, m in model.named_modules() if not is_within(path, apart)}
    rope = getattr(config, "rope_parameters", None) or {}

    def has(*parts: str) -> bool:
        return any(part in name for name in names for part in parts)

    def setting(*options: str) -> Any:
        return next(filter(None, (getattr(config, name, None) for name in options)), None)

    is_gated = has(".gate_proj", ".gate_up_proj", ".w3.")
    is_silu = setting("hidden_act", "hidden_activation") in ("silu", "swish")
    has_bias = has(EXPERT_BIAS, "expert_bias")
    is_sigmoid = architecture_of(model.config).router is sigmoid_weights or has_bias
    norms = {norm for norm in ("RMSNorm", "LayerNorm") if any(norm in kind for kind in kinds)}
    facts = {name: setting(*options) for name, options in _SIZES.items()}
    width, heads = facts["hidden_size"], facts["num_attention_heads"]
    return facts | {
        "normalization": norms.pop() if len(norms) == 1 else None,
        "gated_linear_unit": is_gated,
        "swiglu": is_gated and is_silu and config.model_type != "gpt_oss",  # whose gate is its own
        "position_embedding_type": "mrope" if "mrope_section" in rope else "rope" if rope else None,
        "rotary_base": rope.get("rope_theta"),
        "kv_channels": setting("head_dim") or (width and heads and width // heads),
        "qk_layernorm": has(".q_norm.", ".q_layernorm.", ".kv_a_layernorm."),
        "add_qkv_bias": has(".q_proj.bias", ".qkv_proj.bias"),
        "multi_latent_attention": has(".kv_b_proj."),
        "untie_embeddings_and_output_weights": not model.all_tied_weights_keys,
        "moe_router_enable_expert_bias": has_bias,
        "moe_router_score_function": "sigmoid" if is_sigmoid else "softmax",
    }


def _lora_targets(adapted: list[str], model: PreTrainedModel) -> list[str]:
    apart = towers(model)
    linear = {n.rpartition(".")[2] for n in lora.linear_layers(model) if not is_within(n, apart)}
    experts = {name.rpartition(".")[2] for name in lora.expert_layers(model)}
    found = []
    for name in adapted:
        # Latent attention has Megatron's linear_q_proj in the place of linear_q.
        if "q_proj" in LAYERS[name] and (name == "linear_q_proj") != ("kv_b_proj" in linear):
            continue
        found += [layer for layer in (*LAYERS[name], *_FUSED.get(name, ())) if layer in linear]
        found += [f"experts.{layer}" for layer in _OF_EXPERTS.get(name, ()) if layer in experts]
    if "o_proj" not in linear or not found:
        raise ConfigError(
            f"baton cannot tell which layers of {type(model).__name__} are Megatron's "
            f"{', '.join(adapted)}. Name them as transformers does, in baton.model.lora_targets."
        )
    return list(dict.fromkeys(found))
