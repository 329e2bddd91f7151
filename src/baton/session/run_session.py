"""`RunSession`: what the RL loop needs to sample ahead, overlap, have a critic and time a step."""

import weakref
from collections.abc import Sequence

from torch import Tensor

from baton.plan.teachers import teacher_of
from baton.planner.placement import ChunkSize
from baton.records import Example, Metrics, Reading
from baton.session.session import Session
from baton.summaries import ExampleRef, RolloutSummary
from baton.workers.worker_set import WorkerSet


class RunSession(Session):
    """A run's session: on its loaded workers, and on the event loop of whoever awaits it."""

    def __init__(self, workers: WorkerSet) -> None:
        self._attach(workers)
        self._loop, self._end = None, weakref.finalize(self, self._cleanup.close)

    def sampler_metrics(self) -> Metrics:
        """How idle the samplers have been since `reset_idle_timer`, and how many serve."""
        assert self._samplers
        return self._samplers.metrics()

    def reset_idle_timer(self) -> None:
        self.sampler_metrics()

    async def probe_samples(self) -> list[Example]:
        """Tokens of the newest weights, for the gap check where all rollouts are older."""
        return await self._samplers.probe_samples() if self._samplers else []

    async def read(self, rollouts: Sequence[RolloutSummary], reading: Reading) -> list[Tensor]:
        """For each rollout, a number for each of its sampled tokens, of which it has some."""
        algorithm, temperature = self.config.algorithm, self.config.rollout.temperature or 1.0
        refs = [ExampleRef(rollout, {}) for rollout in rollouts]
        if reading == "teacher":
            refs = [ExampleRef(r, {"teacher": teacher_of(algorithm, r.prompt)}) for r in rollouts]
            temperature = algorithm.teacher_temperature or temperature
        async with self._trainers():
            return await self._learner.read(refs, reading, temperature)

    def least_chunk(self) -> ChunkSize | None:
        """The least that is worth an `add_chunk`, or None where the step cannot be cut into any."""
        return self.workers.placement.least_chunk

    async def add_chunk(self, examples: Sequence[ExampleRef], kl_coef: float) -> None:
        """`forward_backward` for some of the next `update`, whose order leaves no trace in it."""
        assert self.plan.algorithm
        objective = self.plan.algorithm.objective
        if any(objective.has_gradient(each.values["advantage"]) for each in examples):
            async with self._trainers():
                await self._learner.forward_backward(examples, objective, kl_coef, True, self.step)

    async def update(self, batches: Sequence[Sequence[ExampleRef]], kl_coef: float) -> Metrics:
        """A whole RL step: `forward_backward` and `optim_step` for each batch, in each epoch.

        It is one call, as its updates share their old log-probabilities and a critic joins them.
        """
        probe_samples = await self.probe_samples()
        async with self._trainers(changes_weights=True):
            work = self._learner.update(self.step + 1, batches, probe_samples, kl_coef)
            return await self._stepping(work)
