"""LFM2, most of whose layers are short gated convolutions."""

from typing import Any

from torch import Tensor

from baton.attention.recurrent.interface import RecurrentShape
from baton.model.architectures.base import Architecture
from baton.model.recurrence import Recurrence


def _short_convolution(mixer: Any, states: Tensor, recurrence: Recurrence) -> Tensor:
    before, after, inputs = mixer.in_proj(states).chunk(3, 1)
    return mixer.out_proj(after * recurrence.convolve(mixer.conv, before * inputs, has_silu=False))


ARCHITECTURES = {
    "lfm2": Architecture(
        mixers={"Lfm2ShortConv": _short_convolution},
        recurrent=lambda config: RecurrentShape(config.hidden_size, config.conv_L_cache),
        norms={"Lfm2RMSNorm": 0},
        norms_queries=True,
    )
}
