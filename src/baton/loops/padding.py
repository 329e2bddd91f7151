"""Pad a few responses at a time for an advantage function, and check what it returns."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.algorithms.calls import Offer, call, described, names
from baton.errors import ConfigError

Row = np.ndarray  # a number for each of a response's sampled tokens
Estimate = float | Row

_BLOCK_TOKENS = 2**17


class Block:
    """Some of a step's responses, whose tensors are [responses, tokens], as wide as their longest.

    Rows hold sampled tokens only, so an observation neither discounts nor adds to a length.
    """

    def __init__(self, places: Sequence[int], counts: Sequence[int]) -> None:
        """`counts` has the sampled tokens of each of the step's responses."""
        self.places, self._counts = list(places), [counts[place] for place in places]
        self._shape = len(places), max(self._counts)

    @cached_property
    def lengths(self) -> Tensor:
        return numbers(self._counts)

    def mask(self) -> Tensor:
        return (torch.arange(self._shape[1], device="cpu") < self.lengths[:, None]).double()

    def own(self, values: Tensor) -> Tensor:
        """A copy of its part of a number for each of the step's responses."""
        return values[self.places]

    def padded(self, rows: Sequence[Row]) -> Tensor:
        """Its part of a row for each of the step's responses."""
        padded = np.zeros(self._shape)
        for own, place, count in zip(padded, self.places, self._counts, strict=True):
            own[:count] = rows[place]
        return torch.from_numpy(padded)

    def at_end(self, values: Tensor) -> Tensor:
        """Each response's value on its last token."""
        last = self.lengths.long()[:, None] - 1
        return values.new_zeros(self._shape).scatter_(1, last, self.own(values)[:, None])

    def estimate(self, function: Callable[..., Any], offer: Offer) -> list[list[Estimate]]:
        """Each response's advantage, and if the function names values, also its returns."""
        with torch.device("cpu"):
            result = call(function, offer, "algorithm.advantage")
        is_pair = isinstance(result, tuple) and len(result) == 2
        if is_pair != ("values" in names(function)):
            raise ConfigError(
                f"The function of algorithm.advantage returned {described(result)}. Return the "
                "advantages, or if it names values, a pair of those and the critic's returns."
            )
        return list(map(self._unpadded, result if is_pair else [result]))

    def _unpadded(self, output: Any) -> list[Estimate]:
        count, width = self._shape
        if not torch.is_tensor(output) or output.shape not in ((count,), (count, width)):
            raise ConfigError(
                f"The function of algorithm.advantage returned {described(output)}. Return a "
                f"tensor with a number for each response, [{count}], or for each token, "
                f"[{count}, {width}]."
            )
        values = output.detach().to("cpu", torch.float64).numpy()
        if values.ndim == 1:
            return values.tolist()
        return [row[:own].copy() for row, own in zip(values, self._counts, strict=True)]


def numbers(values: Sequence[Any]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def by_length(counts: Sequence[int]) -> Iterator[Block]:
    """All responses, in small blocks of which less than half is padding."""
    places: list[int] = []
    for place in sorted(range(len(counts)), key=counts.__getitem__, reverse=True):
        width = counts[places[0]] if places else 0
        if 2 * counts[place] <= width or len(places) * width >= _BLOCK_TOKENS:
            yield Block(places, counts)
            places = []
        places.append(place)
    yield Block(places, counts)
