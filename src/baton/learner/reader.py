"""Run a model over examples, in micro-batches that fit its device."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from baton.config import TrainConfig
from baton.device.hardware import free_bytes
from baton.device.upload import upload
from baton.learner.budget import Budget
from baton.learner.passes import MicroBatch, fast_passes, plain_passes
from baton.learner.readouts import Readout
from baton.learner.routes import Routes
from baton.model import Policy
from baton.model.ranks import Ranks
from baton.records import Example


class Reader:
    """All ranks call it together. Every model on the device must be loaded before it is made."""

    def __init__(
        self,
        policy: Policy,
        config: TrainConfig,
        ranks: Ranks,
        gradient_bytes: int = 0,
        routes: Routes | None = None,
    ) -> None:
        self._policy, self._config, self._ranks = policy, config, ranks
        self._routes = routes
        self._free = free_bytes(policy.device) - gradient_bytes - policy.gathered_bytes
        if ranks.parallel.size > 1:  # they exchange activations, so must choose the same sizes
            self._free = min(ranks.gather_in_copy(self._free))

    def passes(self, examples: Sequence[Example], readout: Readout) -> Iterator[MicroBatch]:
        policy = self._policy
        longest = max((len(example.prompt_ids) for example in examples), default=0)
        budget = Budget.choose(self._config, policy.cost, policy.tuning, self._free, longest)
        recompute = budget.recompute if torch.is_grad_enabled() else lambda _: False
        if policy.fast:
            return fast_passes(
                policy, examples, readout, budget.tokens, recompute, self._ranks, self._routes
            )
        return plain_passes(policy, examples, readout, recompute, self._ranks)

    @torch.no_grad()
    def read(self, examples: Sequence[Example], readout: Readout) -> list[Tensor]:
        """The readout's first output for each example, on its tokens with mask 1."""
        found: dict[int, Tensor] = {}
        for micro in self.passes(examples, readout):
            found |= by_example(micro, examples)
        self._policy.settle()
        return [found[index] for index in range(len(examples))]


def by_example(micro: MicroBatch, examples: Sequence[Example]) -> dict[int, Tensor]:
    lengths = [sum(examples[index].response_mask) for index in micro.indices]
    return dict(zip(micro.indices, micro.outputs[0].detach().split(lengths), strict=True))


def per_token(
    values: Sequence[float | Sequence[float]], examples: Sequence[Example], device: torch.device
) -> Tensor:
    """One number for each trained token, from one for each example or for each of its tokens."""
    flat: list[float] = []
    for value, example in zip(values, examples, strict=True):
        flat += value if isinstance(value, Sequence) else [value] * sum(example.response_mask)
    return upload(flat, device, torch.float32)
