"""A learner that can take an update's examples in parts, before all of them exist."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from baton.learner.exact_sum import ExactSum
from baton.learner.learner import Learner, StepState
from baton.records import Example, Metrics


class _Begun(NamedTuple):
    state: StepState
    gradient: ExactSum


class EarlyLearner(Learner):
    """The order of the parts leaves no trace, and the weights move only in `step`."""

    _begun: _Begun | None = None

    def add_part(self, examples: Sequence[Example], kl_coef: float = 0.0) -> None:
        """Whole episodes of the next step's only update. All ranks call this together."""
        if self._begun is None:
            total = ExactSum(self.optimizer.masters, self.policy.tuning.softmax_block)
            self._begun = _Begun(self._new_state((), kl_coef), total)
        state, gradient = self._begun
        self._accumulate_first(self._select(examples, self._relative_weights), state)
        self.policy.settle()
        gradient.add()

    def drop_parts(self) -> None:
        self._begun = None
        self._free_gradients()

    def step(
        self,
        step: int,
        batches: Sequence[Sequence[Example]],
        witnesses: Sequence[Example] = (),
        kl_coef: float = 0.0,
    ) -> Metrics:
        """After `add_part`, each example with a gradient must have been in a part."""
        if self._begun is None:
            return super().step(step, batches, witnesses, kl_coef)
        (state, gradient), (batch,), self._begun = self._begun, batches, None
        assert not witnesses
        lengths = self._episode_lengths(batch)
        scale = (
            self._objective.weights(lengths).sum() / self._relative_weights(lengths).sum()
        ).item()
        with self._updating() as norms:
            metrics = self._checked_first(state, step)
            gradient.move_to_gradients(scale)
            norms.append(self._apply(step))
        metrics |= self._step_metrics(step, state, norms, self._trained([self._select(batch)]))
        return metrics | {"policy/loss": metrics["policy/loss"] * scale}

    def _relative_weights(self, lengths: Tensor) -> Tensor:
        """As multiples of a one-token response's weight, which cancels the update's denominator."""
        weights = self._objective.weights(torch.cat([lengths.new_ones(1), lengths]))
        return weights[1:] / weights[0]
