"""Qwen2 and Qwen3, with their mixtures of experts and their vision-language models."""

from baton.model.architectures.base import Architecture, like_llama

ARCHITECTURES = {
    "qwen2": like_llama("Qwen2", has_fused_layers=True),
    "qwen2_vl": Architecture(),
    "qwen2_vl_text": like_llama("Qwen2VL", mlps=("Qwen2MLP",), has_mrope=True),
    "qwen2_5_vl": Architecture(),
    "qwen2_5_vl_text": like_llama("Qwen2_5_VL", mlps=("Qwen2MLP",), has_mrope=True),
    "qwen3": like_llama("Qwen3", norms_queries=True, has_fused_layers=True),
    "qwen3_moe": like_llama("Qwen3Moe", norms_queries=True),
    "qwen3_vl": Architecture(),
    "qwen3_vl_text": like_llama("Qwen3VLText", norms_queries=True, has_mrope=True),
    "qwen3_vl_moe": Architecture(),
    "qwen3_vl_moe_text": like_llama("Qwen3VLMoeText", norms_queries=True, has_mrope=True),
}
