"""A step's responses as tensors, and the call of an advantage function on them."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import compress, groupby
from math import nan
from typing import Any

import torch
from torch import Tensor

from baton.algorithms.calls import call, described, names
from baton.errors import ConfigError
from baton.records import Rollout

ADVANTAGE_ARGUMENTS = (
    "rewards", "token_rewards", "lengths", "mask", "groups", "extras", "logprobs",
    "values", "energies", "greedy_rewards",
)  # fmt: skip


def numbers(values: Sequence[Any]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


class Table:
    """Rows hold sampled tokens only, so an observation neither discounts nor adds to a length."""

    def __init__(self, rollouts: Sequence[Rollout], groups: Sequence[int]) -> None:
        self._rollouts, self.groups = rollouts, list(groups)
        self.counts = [sum(rollout.response_mask) for rollout in rollouts]
        self.lengths = numbers(self.counts)

    @cached_property
    def mask(self) -> Tensor:
        return torch.arange(max(self.counts), device="cpu") < self.lengths[:, None]

    @cached_property
    def logprobs(self) -> Tensor:
        flat = [p for r in self._rollouts for p in compress(r.logprobs, r.response_mask)]
        return self.padded([numbers(flat)])

    @cached_property
    def extras(self) -> dict[str, Tensor]:
        rows = [{**r.score.extras, "score": r.score.value} for r in self._rollouts]
        found = dict.fromkeys(name for row in rows for name in row)
        return {name: numbers([row.get(name, nan) for row in rows]) for name in found}

    def padded(self, rows: Sequence[Tensor]) -> Tensor:
        return self.lengths.new_zeros(self.mask.shape).masked_scatter_(
            self.mask, torch.cat(list(rows)).double()
        )

    def at_end(self, values: Tensor) -> Tensor:
        """Each row's value on its last token."""
        last = self.lengths.long()[:, None] - 1
        return values.new_zeros(self.mask.shape).scatter_(1, last, values[:, None])

    def rows(self, values: Tensor) -> list[tuple[float, ...]]:
        return [tuple(row[:count].tolist()) for row, count in zip(values, self.counts, strict=True)]

    def estimate(self, function: Callable[..., Any], columns: Mapping[str, Any]) -> list[Tensor]:
        """The advantages, a number for each row or each token, and for a critic the returns."""
        sizes = [len(self.groups)]
        if "groups" not in names(function):
            sizes = [len(list(members)) for _, members in groupby(self.groups)]
        parts, start = [], 0
        for size in sizes:
            parts.append(self._call(function, columns, slice(start, start := start + size)))
        return [self._joined(outputs) for outputs in zip(*parts, strict=True)]

    def _call(
        self, function: Callable[..., Any], columns: Mapping[str, Any], rows: slice
    ) -> list[Tensor]:
        count, width = rows.stop - rows.start, max(self.counts[rows])

        def cut(value: Any) -> Any:  # a copy, which the function may write to
            if isinstance(value, Mapping):
                return {name: cut(each) for name, each in value.items()}
            return (value[rows, :width] if value.ndim == 2 else value[rows]).clone()

        offer = {name: lambda v=value: cut(v) for name, value in columns.items()}
        with torch.device("cpu"):
            result = call(function, offer, "algorithm.advantage")
        is_pair = isinstance(result, tuple) and len(result) == 2
        if is_pair != ("values" in columns):
            raise ConfigError(
                f"The function of algorithm.advantage returned {described(result)}. Return the "
                "advantages, or if it names values, a pair of those and the critic's returns."
            )
        outputs = list(result) if is_pair else [result]
        for output in outputs:
            if not torch.is_tensor(output) or output.shape not in ((count,), (count, width)):
                raise ConfigError(
                    f"The function of algorithm.advantage returned {described(output)}. Return a "
                    f"tensor with a number for each response, [{count}], or for each token, "
                    f"[{count}, {width}]."
                )
        return [output.detach().to("cpu", torch.float64) for output in outputs]

    def _joined(self, outputs: Sequence[Tensor]) -> Tensor:
        if all(output.ndim == 1 for output in outputs):
            joined = torch.cat(list(outputs))
        else:
            joined = self.lengths.new_zeros(self.mask.shape)
            for rows, output in zip(joined.split(list(map(len, outputs))), outputs, strict=True):
                rows[:, : output.shape[1] if output.ndim == 2 else None] = output.view(
                    len(rows), -1
                )
            joined.masked_fill_(~self.mask, 0)
        if not (is_finite := joined.isfinite().view(len(joined), -1).all(1)).all():
            origin = self._rollouts[int(is_finite.int().argmin())].prompt.origin
            raise ConfigError(
                f"The function of algorithm.advantage gave NaN or infinity for {origin}. Check how "
                "it treats a group whose rewards are all the same, or a group of one."
            )
        return joined
