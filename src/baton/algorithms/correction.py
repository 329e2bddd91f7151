"""Make up for tokens that other weights sampled: importance weights, and rejection.

`log_ratio` is the learner's log-probability minus the sampler's, for whole responses that lie end
to end and have `lengths` tokens.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from baton.algorithms.aggregation import per_response
from baton.config.schema import Rejection

Limit = float | tuple[float, float]


@dataclass(frozen=True, slots=True, kw_only=True)
class Correction:
    importance: Literal["none", "token", "sequence"] = "none"
    limit: Limit = 2.0  # one number caps a weight, and a pair zeroes those outside it
    normalize: bool = False
    rejection: Mapping[Rejection, Limit] = field(default_factory=dict)
    bypass: Literal["ppo_clip", "reinforce"] | None = None

    def weights(self, log_ratio: Tensor, lengths: Tensor) -> Tensor:
        if self.importance == "none":
            return torch.ones_like(log_ratio)
        if self.importance == "sequence":
            log_ratio = per_response(log_ratio, lengths, "sum")
        ratio = log_ratio.clamp(-20, 20).exp()
        if isinstance(self.limit, tuple):
            return ratio * ((self.limit[0] <= ratio) & (ratio <= self.limit[1]))
        return ratio.clamp(max=self.limit)

    def kept(self, log_ratio: Tensor, lengths: Tensor) -> Tensor:
        """The tokens that pass every test of `rejection`."""
        kept, clamped = torch.ones_like(log_ratio, dtype=torch.bool), log_ratio.clamp(-20, 20)
        estimates = {"k1": -clamped, "k2": clamped.square() / 2, "k3": clamped.expm1() - clamped}
        for mode, limit in self.rejection.items():
            level, _, estimator = mode.rpartition("_")
            values = estimates[estimator]
            if level != "token":
                values = per_response(values, lengths, level.removeprefix("seq_"))
            low, high = limit if isinstance(limit, tuple) else (1 / limit, limit)
            if estimator == "k1":
                kept &= (math.log(low) <= values) & (values <= math.log(high))
            else:
                kept &= values <= high
        return kept
