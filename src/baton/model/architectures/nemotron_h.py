"""Nemotron-H, each of whose layers is one block: Mamba-2, attention, feed-forward or experts."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from baton.attention.recurrent.interface import RecurrentShape, ScanInputs
from baton.model.architectures.base import Architecture, Config, sigmoid_weights
from baton.model.recurrence import Recurrence


def _shape(config: Config) -> RecurrentShape:
    heads, values = config.mamba_num_heads, config.mamba_head_dim
    groups, keys = config.n_groups, config.ssm_state_size
    channels = heads * values + 2 * groups * keys
    return RecurrentShape(channels, config.conv_kernel, heads, groups, keys, values)


def _mamba2(mixer: Any, states: Tensor, recurrence: Recurrence) -> Tensor:
    inner, keys = mixer.intermediate_size, mixer.n_groups * mixer.ssm_state_size
    gate, inputs, step = mixer.in_proj(states).split([inner, mixer.conv_dim, mixer.num_heads], 1)
    parts = recurrence.convolve(mixer.conv1d, inputs, has_silu=True).split([inner, keys, keys], 1)
    value = parts[0].unflatten(1, (mixer.num_heads, -1))
    key, query = (each.unflatten(1, (mixer.n_groups, -1)) for each in parts[1:])
    step = F.softplus(step.float() + mixer.dt_bias).clamp(*mixer.time_step_limit)
    change, decay = (value * step[..., None]).to(value.dtype), -mixer.A_log.float().exp() * step
    output = recurrence.scan(mixer, ScanInputs(query, key, change, decay))
    output = output.float() + value * mixer.D[:, None]
    return mixer.out_proj(mixer.norm(output.flatten(1), gate).to(states.dtype))


def _why_not(config: Config) -> str | None:
    return None if config.mamba_hidden_act == "silu" else "its activation is not SiLU"


ARCHITECTURES = {
    "nemotron_h": Architecture(
        why_not=_why_not,
        router=sigmoid_weights,
        mixers={"NemotronHMamba2Mixer": _mamba2},
        recurrent=_shape,
        norms={"NemotronHRMSNorm": 0},
        has_single_blocks=True,
    )
}
