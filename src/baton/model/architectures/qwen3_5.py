"""Qwen3.5 and Qwen3-Next, most of whose layers are Gated DeltaNets."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.attention.recurrent.interface import RecurrentShape, ScanInputs
from baton.model.architectures.base import Architecture, Config, like_llama
from baton.model.recurrence import Recurrence


def _shape(config: Config) -> RecurrentShape:
    heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
    keys, values = config.linear_key_head_dim, config.linear_value_head_dim
    channels, taps = 2 * key_heads * keys + heads * values, config.linear_conv_kernel_dim
    return RecurrentShape(channels, taps, heads, key_heads, keys, values, is_delta=True)


def _qwen3_5(mixer: Any, states: Tensor, recurrence: Recurrence) -> Tensor:
    layers = mixer.in_proj_qkv, mixer.in_proj_z, mixer.in_proj_b, mixer.in_proj_a
    return _delta_net(mixer, recurrence, *(layer(states) for layer in layers))


def _qwen3_next(mixer: Any, states: Tensor, recurrence: Recurrence) -> Tensor:
    packed = mixer.in_proj_qkvz(states)[None], mixer.in_proj_ba(states)[None]
    parts = [each.reshape(len(states), -1) for each in mixer.fix_query_key_value_ordering(*packed)]
    return _delta_net(mixer, recurrence, torch.cat(parts[:3], 1), *parts[3:])


def _delta_net(mixer: Any, recurrence: Recurrence, *projected: Tensor) -> Tensor:
    inputs, gate, beta, rate = projected
    inputs = recurrence.convolve(mixer.conv1d, inputs, has_silu=True)
    parts = inputs.split([mixer.key_dim, mixer.key_dim, mixer.value_dim], 1)
    query, key = (each.unflatten(1, (mixer.num_k_heads, -1)) for each in parts[:2])
    value = parts[2].unflatten(1, (mixer.num_v_heads, -1))
    decay = -mixer.A_log.float().exp() * F.softplus(rate.float() + mixer.dt_bias)
    output = recurrence.scan(mixer, ScanInputs(query, key, value, decay, beta.sigmoid()))
    return mixer.out_proj(mixer.norm(output, gate.view_as(output)).flatten(1))


def _hybrid(prefix: str, mixer: Any) -> Architecture:
    return like_llama(
        prefix,
        why_not=lambda config: (
            None if config.hidden_act == "silu" else "its activation is not SiLU"
        ),
        mixers={f"{prefix}GatedDeltaNet": mixer},
        recurrent=_shape,
        has_mrope=mixer is _qwen3_5,
        norms={f"{prefix}RMSNorm": 1},
        gated_norms=(f"{prefix}RMSNormGated",),
        norms_queries=True,
        attention_copies=2,  # its output's gate
    )


ARCHITECTURES = {
    "qwen3_5": Architecture(),
    "qwen3_5_text": _hybrid("Qwen3_5", _qwen3_5),
    "qwen3_5_moe": Architecture(),
    "qwen3_5_moe_text": _hybrid("Qwen3_5Moe", _qwen3_5),
    "qwen3_next": _hybrid("Qwen3Next", _qwen3_next),
}
