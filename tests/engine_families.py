"""Tiny checkpoints of current families, and what a trainer hands an engine of them."""

import json
from pathlib import Path

import families
import tiny
import torch
from families import FAMILIES, GROUPED, TEXT

from baton.config import ModelConfig
from baton.model import ModelSource

_QWEN, _GEMMA = FAMILIES["qwen3_5"], FAMILIES["gemma4"]
_MAMBA = {
    "mamba_num_heads": 8,
    "mamba_head_dim": 32,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 16,
}
_NEMOTRON = {key: size for key, size in TEXT.items() if key != "num_hidden_layers"} | _MAMBA
# By name: the model type, and its settings.
CASES = {
    kind: (kind, FAMILIES[kind])
    for kind in [
        "gemma3_text",
        "qwen3_5",
        "qwen3_next",
        "gpt_oss",
        "glm4_moe",
        "gemma3",
        "gemma4",
        "qwen2_5_vl",
        "qwen3_vl",
        "mistral3",
    ]
} | {
    "lfm2": ("lfm2", FAMILIES["lfm2"] | {"conv_dim": 128, "block_dim": 128}),  # as published
    "seed_oss": ("seed_oss", TEXT),
    # vLLM's kernels know only the published sizes of the latent.
    "deepseek_v3": (
        "deepseek_v3",
        FAMILIES["deepseek_v3"]
        | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128},
    ),
    "qwen3_5_moe": (
        "qwen3_5_moe",
        _QWEN
        | {
            "text_config": _QWEN["text_config"]
            | families.EXPERTS
            | {"num_experts": 4, "shared_expert_intermediate_size": 64}
        },
    ),
    "gemma4_moe": (
        "gemma4",
        _GEMMA
        | {
            "text_config": _GEMMA["text_config"]
            | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
            | {"moe_intermediate_size": 64, "attention_k_eq_v": True, "global_head_dim": 64}
            | {"num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
        },
    ),
    "gemma4_shared": (
        "gemma4",
        _GEMMA
        | {
            "text_config": _GEMMA["text_config"]
            | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
            | {"layer_types": ["sliding_attention", "full_attention"] * 2}
        },
    ),
    "nemotron_h": ("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "M*-M"}),
    "nemotron_h_moe": (
        "nemotron_h",
        _NEMOTRON
        | GROUPED
        | {"hybrid_override_pattern": "ME*E", "moe_shared_expert_intermediate_size": 64},
    ),
}


def save(folder, case, **config):
    """A checkpoint in its published class. `config` goes into its config.json as it is."""
    tiny.save(folder, families.build(*CASES[case]))
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return ModelConfig(path=str(folder))


def trained(settings, seed, dtype=torch.float32):
    """The model as a trainer loads it, with every weight and stored buffer changed."""
    net = ModelSource.open(settings).load(torch.float32, torch.device("cpu")).eval()
    generator = torch.Generator().manual_seed(seed)
    for tensor in net.state_dict().values():
        noise = torch.randn(tensor.shape, generator=generator)
        tensor.copy_((tensor + noise * (0.2 if tensor.ndim == 1 else 0.08)).to(dtype))
    return net
