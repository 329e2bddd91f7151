"""Teach a critic the returns."""

from collections.abc import Sequence

from baton.algorithms.losses import value_loss
from baton.config import TrainConfig
from baton.learner.descent import Descent, Weights
from baton.learner.optimizer import Optimizer
from baton.learner.reader import per_token
from baton.learner.readouts import Values
from baton.learner.tally import Tally
from baton.model import Policy
from baton.records import Example, Metrics


class Critic(Descent):
    _NAME = _OPTIM = "critic"

    def __init__(
        self,
        model: Policy,
        optimizer: Optimizer,
        weights: Weights,
        clip: float | None,
        config: TrainConfig,
    ) -> None:
        super().__init__(model, optimizer, config)
        self._weights, self._clip = weights, clip

    def step(self, step: int, batches: Sequence[Sequence[Example]]) -> Metrics:
        """Make one update for each of `batches`, in each epoch."""
        batches = [[e for e in batch if any(e.response_mask)] for batch in batches]
        updates = [(batch, self._weigh(batch, self._weights)) for batch in batches]
        logged = Tally(self._ranks)
        with self._updating() as norms:
            for examples, weights in updates * self._config.epochs_per_step:
                self._accumulate(examples, weights, logged)
                norms.append(self._apply(step))
        return self._metrics(step, logged, norms)

    def _accumulate(self, examples: list[Example], weights: list[float], logged: Tally) -> None:
        self.optimizer.begin()
        device = self.policy.device
        for micro in self.reader.passes(examples, Values()):
            these = [examples[index] for index in micro.indices]
            old = per_token([e.values for e in these], these, device)
            returns = per_token([e.returns for e in these], these, device)
            losses, numbers = value_loss(micro.outputs[0], old, returns, clip=self._clip)
            losses = losses * per_token([weights[i] for i in micro.indices], these, device)
            losses.sum().backward()
            for name, values in {**numbers, "loss": losses}.items():
                logged.add(name, values)
