"""One forward pass's examples, with its outputs."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from baton.device.memory import upload
from baton.learner.heads import Outputs
from baton.records import Example


class MicroBatch(NamedTuple):
    """One forward pass's examples, and its outputs for their tokens with mask 1, end to end."""

    indices: list[int]  # of the examples, among those that the passes were given
    examples: list[Example]
    outputs: Outputs

    def by_example(self) -> dict[int, Tensor]:
        """The first output, by each example's index."""
        lengths = [sum(example.response_mask) for example in self.examples]
        return dict(zip(self.indices, self.outputs[0].detach().split(lengths), strict=True))

    def joined(self, rows: Sequence[Tensor]) -> Tensor:
        """This micro-batch's tokens, from a tensor for each of all examples."""
        return torch.cat([rows[index] for index in self.indices])

    def per_token(self, values: Sequence[float | Sequence[float]]) -> Tensor:
        return per_token(values, self.examples, self.outputs[0].device)


def per_token(
    values: Sequence[float | Sequence[float]], examples: Sequence[Example], device: torch.device
) -> Tensor:
    """One number for each trained token, from one for each example or for each of its tokens."""
    flat: list[float] = []
    for value, example in zip(values, examples, strict=True):
        flat += value if isinstance(value, Sequence) else [value] * sum(example.response_mask)
    return upload(flat, device, torch.float32)


def backward_zeros(output: Tensor) -> None:
    """Run a pass's backward for the sake of the other ranks, adding nothing to the gradient."""
    if output.requires_grad:
        output.backward(torch.zeros_like(output))


def target_ids(batch: Sequence[Example], device: torch.device) -> Tensor:
    tokens = [token for e in batch for token in compress(e.response_ids, e.response_mask)]
    return upload(tokens, device)
