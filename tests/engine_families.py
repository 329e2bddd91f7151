"""Tiny checkpoints of current families, in sizes that vLLM's kernels take."""

import families
import published
import tiny
import torch

from baton.config import ModelConfig
from baton.model import ModelSource


def _with(name, **changes):
    kind, settings = published.MODELS[name]
    if kind == "gemma4":  # transformers reads these as padding and vLLM does not, so none is drawn
        settings = settings | {f"{name}_token_id": 999 for name in ("image", "video", "audio")}
    if "text_config" in settings:
        return kind, settings | {"text_config": settings["text_config"] | changes}
    return kind, settings | changes


_DELTA = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_ALL_EXPERTS = {"num_experts_per_tok": 4}  # in bfloat16, a near tie would choose others
_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
_MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 32, "ssm_state_size": 16}
# transformers raises a time step to time_step_min, and vLLM does not.
_MAMBA |= {"time_step_min": 1e-9, "time_step_floor": 0.01}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "global_head_dim": 64, "num_global_key_value_heads": 1}
_KEYS_AS_VALUES |= {"hidden_size_per_layer_input": 0}
_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
_SHARED = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
# By name: the model type, and its settings.
CASES = {
    name: _with(name)
    for name in [
        "gemma3",
        "glm4_moe",
        "gpt_oss",
        "mistral3",
        "qwen2_5_vl",
        "seed_oss",
    ]
} | {
    "deepseek_v3": _with("deepseek_v3", **_LATENT),
    "gemma4": _with("gemma4", use_double_wide_mlp=True, **_SHARED),
    "gemma4_moe": _with("gemma4", moe_intermediate_size=64, **_EXPERTS, **_KEYS_AS_VALUES),
    "lfm2": _with(
        "lfm2", conv_dim=128, block_dim=128
    ),  # as published, though transformers needs none
    "nemotron_h": _with("nemotron_h", hybrid_override_pattern="M*-M", **_MAMBA),
    "nemotron_h_moe": _with("nemotron_h", **_MAMBA),
    "qwen3_5": _with("qwen3_5", **_DELTA),
    "qwen3_5_moe": _with("qwen3_5_moe", **_DELTA, **_ALL_EXPERTS),
    "qwen3_vl_moe": _with("qwen3_vl_moe", norm_topk_prob=True),  # as published
    "qwen3_next": _with("qwen3_next", **_DELTA, **_ALL_EXPERTS),
}


def save(folder, case, *, quantized=False):
    """A checkpoint in its published class."""
    net = families.build(*CASES[case])
    published.quantize(folder, case, net) if quantized else tiny.save(folder, net)
    (folder / "generation_config.json").write_text('{"suppress_tokens": [20, 21]}')  # not obeyed
    return ModelConfig(path=str(folder))


def trained(settings, seed, dtype=torch.float32):
    """The model as a trainer loads it, with every weight and stored buffer changed."""
    net = ModelSource.open(settings).load(torch.float32, torch.device("cpu")).eval()
    generator = torch.Generator().manual_seed(seed)
    for tensor in net.state_dict().values():
        noise = torch.randn(tensor.shape, generator=generator)
        tensor.copy_((tensor + noise * (0.2 if tensor.ndim == 1 else 0.08)).to(dtype))
    return net
