"""One forward pass's examples, with its outputs."""

from collections.abc import Sequence, Sized
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.device.memory import upload
from baton.learner.heads import LogProbs, OutputHead, Outputs
from baton.records import Example

PerToken = float | Sequence[float] | np.ndarray


class MicroBatch(NamedTuple):
    """One forward pass's examples, and its outputs for their tokens with mask 1, end to end."""

    indices: list[int]  # of the examples, among those that the passes were given
    examples: list[Example]
    outputs: Outputs

    def by_example(self) -> dict[int, Tensor]:
        """The first output, by each example's index."""
        lengths = [example.trained for example in self.examples]
        return dict(zip(self.indices, self.outputs[0].detach().split(lengths), strict=True))

    def joined(self, rows: Sequence[Tensor]) -> Tensor:
        """This micro-batch's tokens, from a tensor for each of all examples."""
        return torch.cat([rows[index] for index in self.indices])

    def per_token(self, values: Sequence[PerToken]) -> Tensor:
        return per_token(values, self.examples, self.outputs[0].device)


def per_token(
    values: Sequence[PerToken], examples: Sequence[Example], device: torch.device
) -> Tensor:
    """One number for each trained token, from one for each example or for each of its tokens."""
    rows = [
        np.asarray(value, np.float32)
        if isinstance(value, Sized)
        else np.full(e.trained, value, "f")
        for value, e in zip(values, examples, strict=True)
    ]
    return upload(np.concatenate(rows), device)


def where_trained(values: Sequence[float], example: Example) -> np.ndarray:
    """Of a number for each token of the response, those of the tokens with mask 1."""
    return np.asarray(values)[np.asarray(example.response_mask, bool)]


def backward_zeros(output: Tensor) -> None:
    """Run a pass's backward for the sake of the other ranks, adding nothing to the gradient."""
    if output.requires_grad:
        output.backward(torch.zeros_like(output))


def target_ids(batch: Sequence[Example], head: OutputHead, device: torch.device) -> Tensor:
    """The trained tokens. Where the head reads others too, they follow each: [tokens, 1 + k]."""
    rows = [where_trained(example.response_ids, example) for example in batch]
    if isinstance(head, LogProbs) and head.others:
        others = [
            np.zeros((e.trained, head.others), int) if e.teacher_ids is None else e.teacher_ids
            for e in batch  # a filler has none
        ]
        rows = list(map(np.column_stack, zip(rows, others, strict=True)))
    return upload(np.concatenate(rows, dtype=np.int64), device)
