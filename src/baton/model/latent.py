"""Multi-head latent attention as the sampler runs it, on a cache of the latent alone.

A head's keys and values are linear in the latent. So its query can be mapped to the latent's space
instead, and its mix of latents to a value afterwards. All heads then share one key, which is also
their value: 576 numbers a token at DeepSeek-V3's sizes, in place of 40,960.
"""

from typing import Any

import torch
from torch import Tensor

from baton.attention import Scoring
from baton.model.attention import AttentionMetadata
from baton.model.lora import unwrapped


def latent_size(config: Any) -> int:
    return config.kv_lora_rank + config.qk_rope_head_dim


def absorbed(
    layer: Any, states: Tensor, turns: tuple[Tensor, Tensor], metadata: AttentionMetadata
) -> Tensor:
    """The layer's output for `states`, [tokens, hidden]."""
    rank, fixed, is_interleaved = (
        layer.kv_lora_rank,
        layer.qk_nope_head_dim,
        layer.config.rope_interleave,
    )
    if layer.q_lora_rank is None:
        query = layer.q_proj(states)
    else:
        query = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(states)))
    query, key = (
        query.unflatten(1, (layer.num_heads, -1)),
        layer.kv_a_proj_with_mqa(states)[:, None],
    )
    turned = _rotated(torch.cat([query[..., fixed:], key[..., rank:]], 1), turns, is_interleaved)
    key = torch.cat([layer.kv_a_layernorm(key[..., :rank]), turned[:, -1:]], -1)
    up, adapter = _expansion(layer)
    own = query[..., :fixed].transpose(0, 1)
    latent = own @ up[:, :fixed]
    if adapter:
        latent += (own.to(adapter[0].dtype) @ adapter[0][:, :fixed] @ adapter[1]).to(latent.dtype)
    query = torch.cat([latent.transpose(0, 1), turned[:, :-1]], -1)
    keys = metadata.store(id(layer), key, key)[0] if metadata.store else key
    mixed = metadata.attend(query, keys, keys, Scoring(layer.scaling), None)[..., :rank]
    mixed = mixed.transpose(0, 1)
    output = mixed @ up[:, fixed:].mT
    if adapter:
        change = mixed.to(adapter[0].dtype) @ adapter[1].T @ adapter[0][:, fixed:].mT
        output += change.to(output.dtype)
    return layer.o_proj(output.transpose(0, 1).flatten(1))


def _expansion(layer: Any) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
    """From the latent to each head's key and value, [heads, both, rank], and an adapter's factors."""
    expands, heads = layer.kv_b_proj, (layer.num_heads, -1)
    weight = unwrapped(expands).weight.unflatten(0, heads)
    if unwrapped(expands) is expands:
        return weight, None
    down = expands.lora_A.default.weight * expands.scaling["default"]
    return weight, (expands.lora_B.default.weight.unflatten(0, heads), down)


def _rotated(states: Tensor, turns: tuple[Tensor, Tensor], is_interleaved: bool) -> Tensor:
    """RoPE. Queries and keys come out in the same order of features, which is all that counts."""
    cos, sin = (each[0, :, None, : states.shape[-1] // 2] for each in turns)
    first, second = (states[..., ::2], states[..., 1::2]) if is_interleaved else states.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
