"""torch's FlashAttention for packed sequences: each run is one, with a copy of its path's keys."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.attention.interface import LayerShape, Run, Scoring, TreePlan
from baton.device.memory import upload

_MOST_COPIES = 4  # keys for each query, beside one path, above which copying outweighs attention


def supports(layer: LayerShape) -> bool:
    is_half = layer.dtype in (torch.bfloat16, torch.float16)
    return is_half and not layer.scoring.softcap and layer.size % 8 == 0 and layer.size <= 256


class FlashTree(TreePlan):
    """It calls the operators below `varlen_attn`, whose own backward would keep the copies."""

    def __init__(self, runs: Sequence[Run], device: torch.device) -> None:
        lengths = np.array([(0, 0), *((count, len(path)) for path, count in runs)])
        self._slots = upload(np.concatenate([run.path for run in runs]), device, torch.int64)
        starts = upload(lengths.cumsum(0).T.copy(), device, torch.int32)
        self._layout = *starts, *lengths.max(0).tolist(), 0.0, True  # no dropout, and causal

    @staticmethod
    def suits(runs: Sequence[Run]) -> bool:
        lengths = [len(run.path) for run in runs]
        return sum(lengths) - max(lengths) <= _MOST_COPIES * sum(run.queries for run in runs)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> tuple[Tensor, ...]:
        inputs = query, *(states.index_select(0, self._slots) for states in (key, value))
        results = torch.ops.aten._flash_attention_forward(
            *inputs, *self._layout, False, **_options(scoring)
        )
        return results[:4]  # the output, its log-sum-exp, and dropout's unused state

    def by_token(self, lse: Tensor) -> Tensor:
        return lse.T

    def backward(
        self, grad: Tensor, saved: Sequence[Tensor], scoring: Scoring
    ) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value, output, lse, *state = saved
        inputs = query, *(states.index_select(0, self._slots) for states in (key, value))
        d_query, *copies = torch.ops.aten._flash_attention_backward(
            grad, *inputs, output, lse, *self._layout, *state, **_options(scoring)
        )
        d_key, d_value = (
            torch.zeros_like(key, dtype=torch.float32).index_add_(0, self._slots, each.float())
            for each in copies
        )
        return d_query, d_key, d_value


def _options(scoring: Scoring) -> dict[str, Any]:
    left = scoring.window - 1 if scoring.window else -1
    return {"scale": scoring.scale, "window_size_left": left, "window_size_right": 0}
