"""Llama, and the families that differ from it in little but names and sizes."""

from baton.model.architectures.base import Architecture, like_llama

ARCHITECTURES = {
    "cohere": Architecture(logits=lambda config: (config.logit_scale, None)),
    "gpt2": Architecture(),
    "gpt_neox": Architecture(),
    "granite": like_llama("Granite", logits=lambda config: (1 / config.logits_scaling, None)),
    "llama": like_llama("Llama", has_fused_layers=True),
    "olmo2": Architecture(norms_queries=True),
    "olmo3": Architecture(norms_queries=True),
    "phi": Architecture(),
    "phi3": Architecture(),
    "seed_oss": like_llama("SeedOss"),
    "smollm3": like_llama("SmolLM3"),
    "starcoder2": Architecture(),
}
