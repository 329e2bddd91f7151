"""Mistral, Mixtral, and the multimodal Mistral 3."""

from baton.model.architectures.base import Architecture, like_llama

ARCHITECTURES = {
    "ministral3": like_llama("Ministral3"),
    "mistral": like_llama("Mistral", has_fused_layers=True),
    "mistral3": Architecture(),
    "mixtral": like_llama("Mixtral"),
}
