"""Gemma 1 to 4."""

from typing import Any

from torch import Tensor

from baton.model.architectures.base import Architecture, Config


def _capped(config: Config) -> tuple[float, float | None]:
    return 1.0, config.final_logit_softcapping


def _hidden_cap(config: Config) -> str | None:
    has_cap = config.attn_logit_softcapping is not None
    return "it hides its attention soft cap from the attention function" if has_cap else None


def _scaled_weights(router: Any, shares: Tensor, choices: Tensor) -> Tensor:
    shares = shares.float().gather(1, choices)
    return shares / shares.sum(-1, keepdim=True) * router.per_expert_scale[choices]


def _key_layers(config: Config) -> list[int]:
    """The last layers have no keys, and take those of the last layer of their kind that has."""
    kinds = config.layer_types
    owners = len(kinds) - config.num_kv_shared_layers
    last = {kind: number for number, kind in enumerate(kinds[:owners])}
    return [*range(owners), *(last[kind] for kind in kinds[owners:])]


ARCHITECTURES = {
    "gemma": Architecture(),
    "gemma2": Architecture(logits=_capped, norms_outputs=True),
    "gemma3": Architecture(),  # this class leaves out the soft cap that its config may have
    "gemma3_text": Architecture(
        why_not=_hidden_cap,
        logits=_capped,
        image_attention=lambda _: (True, True),
        norms_queries=True,
        norms_outputs=True,
    ),
    "gemma4": Architecture(logits=_capped),
    "gemma4_text": Architecture(
        logits=_capped,
        router=_scaled_weights,
        key_layers=_key_layers,
        image_attention=lambda config: (False, config.use_bidirectional_attention == "vision"),
        norms={"Gemma4RMSNorm": 0},
        norms_queries=True,
        norms_outputs=True,
    ),
}
