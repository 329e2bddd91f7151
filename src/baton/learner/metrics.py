"""Per-token metrics of an update, and the check of the gap between sampler and learner."""

from collections import Counter, defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from baton.errors import TrainingError
from baton.parallel.mesh import ParallelDims
from baton.records import Metrics

# Rounding gives a mean gap near 1e-5 in float32 and near 2e-2 in bfloat16. The limit is on the
# mean, because one token can be far off for no fault, as when two experts tie.
_GAP_LIMITS = {torch.float32: 1e-3, torch.bfloat16: 0.15}


class Total(NamedTuple):
    """One metric over all tokens of all ranks."""

    sum: float = 0.0
    tokens: int = 0
    max: float = 0.0

    @property
    def mean(self) -> float:
        return self.sum / max(self.tokens, 1)


class MetricAccumulator:
    """Adds up per-token numbers over micro-batches, in any order, and over ranks."""

    def __init__(self, ranks: ParallelDims) -> None:
        self._ranks = ranks
        self._parts: dict[str, list[Tensor]] = defaultdict(list)  # each a sum and a maximum
        self._tokens = Counter[str]()

    def add(self, name: str, values: Tensor) -> None:
        """Count `values`, [tokens], without waiting for the device."""
        if values.numel():  # a user's loss may log a selection of tokens
            values = values.detach().float()
            self._parts[name].append(torch.stack([values.sum(), values.max()]))
            self._tokens[name] += values.numel()

    def totals(self) -> dict[str, Total]:
        """Each metric's total, the same on every rank. All ranks must call this together."""
        own = {}
        for name, found in self._parts.items():
            summed, most = torch.stack(found).cpu().double().T
            own[name] = summed.sort().values.sum().item(), self._tokens[name], most.max().item()
        by_name = defaultdict(list)
        for totals in self._ranks.gather(own):
            for name, total in totals.items():
                by_name[name].append(total)
        return {
            name: Total(sum(sums), sum(counts), max(largest))
            for name, parts in by_name.items()
            for sums, counts, largest in [zip(*parts, strict=True)]
        }


def check_gap(gaps: Total, dtype: torch.dtype, limit: float | None, step: int) -> Metrics:
    """Return the gap's metrics, or raise TrainingError if it is more than rounding."""
    limit = limit or _GAP_LIMITS[dtype]
    mean, largest = gaps.mean, gaps.max
    # A NaN is the learner's, and passes: its gradient is NaN as well, so that update is skipped.
    if mean > limit:
        name = str(dtype).removeprefix("torch.")
        raise TrainingError(
            f"At step {step} the log-probability gap between sampler and learner is {mean:.3g} on "
            f"average and {largest:.3g} at most, where {name} explains up to {limit:g}. The "
            "responses do not come from the policy in training, so the run stopped before this "
            "update. Likely causes:\n"
            "- The sampler holds older weights, or a cache that older weights filled.\n"
            "- The model's output depends on chance, or on the length or batch around a token.\n"
            "- The model is too sensitive for bfloat16, above all at a low temperature: try "
            "model.dtype=float32.\n"
            "If you know the cause and accept it, raise train.max_logprob_gap."
        )
    return {"logprob_gap/mean": mean, "logprob_gap/max": largest}
