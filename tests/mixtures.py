"""A tiny mixture of experts of each family, with what is awkward about its experts."""

import functools

import pytest
import tiny
import torch

SIZES = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    **{"num_experts": 4, "shared_expert_intermediate_size": 16},
}
GROUPED = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5}
DENSE_FIRST = {"first_k_dense_replace": 1, "num_hidden_layers": 3}
AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
SETTINGS = {
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": SIZES | {"num_experts": 4, "mlp_only_layers": [1], "num_hidden_layers": 3},
    "qwen3_next": SIZES | LINEAR,
    "qwen3_5_moe_text": SIZES
    | LINEAR
    | {"rope_parameters": AXES | {"partial_rotary_factor": 1.0}, "intermediate_size": ...},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5},
    "deepseek_v3": SIZES
    | GROUPED
    | DENSE_FIRST
    | {"kv_lora_rank": 16, "q_lora_rank": 16, "num_key_value_heads": 4, "head_dim": ...}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
    "glm4_moe": SIZES | GROUPED | DENSE_FIRST | {"attention_bias": True, "use_qk_norm": True},
    "nemotron_h": SIZES
    | GROUPED
    | {"layers_block_type": ["mamba", "moe", "attention", "moe"], "num_hidden_layers": ...}
    | {"moe_latent_size": 24, "moe_shared_expert_intermediate_size": 16, "chunk_size": 8}
    | {"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 8},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
    | {"moe_intermediate_size": 16, "global_head_dim": 16, "sliding_window": 5}
    | {"vocab_size_per_layer_input": tiny.VOCAB, "hidden_size_per_layer_input": 8}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
    | {"num_kv_shared_layers": 2},
}


def kinds(*quick):
    """All families, of which `make test` takes these."""
    return [pytest.param(k, marks=[] if k in quick else [pytest.mark.slow]) for k in SETTINGS]


@functools.cache
def model(kind):
    net = tiny.model(kind, **SETTINGS[kind])
    for name, tensor in net.state_dict().items():
        if name.endswith(("_proj_bias", "e_score_correction_bias")):
            tensor += 0.1 * torch.randn_like(tensor)
    return net
