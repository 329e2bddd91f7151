"""SmolVLM and Idefics3, whose language model is Llama."""

from baton.model.architectures.base import Architecture

ARCHITECTURES = {"idefics3": Architecture(), "smolvlm": Architecture()}
