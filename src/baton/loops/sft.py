"""The loop of supervised training, which has nothing to sample or score."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from baton.config import Config
from baton.data import Conversation, visits
from baton.loops.evaluation import is_due
from baton.loops.stop import Stop, StoppedError
from baton.records import Metrics, Progress
from baton.tracking import Clock, Observer, StepReport
from baton.workers.group import GroupLearner

VALIDATION_ROWS = 256  # between two chances to stop
_OF_SAMPLING = ("logprob_gap/", "policy/approx_kl")  # the learner's metrics that mean nothing here


@dataclass(frozen=True, slots=True)
class SftTrainer:
    config: Config  # with the steps and their size filled in
    train: Sequence[Conversation]
    val: Sequence[Conversation]
    learner: GroupLearner
    observe: Observer
    save: Callable[[int], Awaitable[None]]  # decides for itself whether a step is due
    stop: Stop
    progress: Progress

    async def run(self, done: int, *, is_validated: bool) -> None:
        """Go on after step `done`."""
        train, shuffle = self.config.train, self.config.data.shuffle
        assert train.steps and train.prompts_per_step
        size, rows = train.prompts_per_step, len(self.train)
        if not is_validated:
            await self._conclude(done, {})
        for step in range(done + 1, train.steps + 1):
            self._stop_if_asked()
            clock = Clock()
            with clock("step"):
                order = visits(rows, self.progress.drawn, size, seed=train.seed, shuffle=shuffle)
                batch = [example for _, row in order for example in self.train[row].examples()]
                metrics = await self.learner.step(step, [batch], [])
            self.progress.drawn += size
            metrics = {k: v for k, v in metrics.items() if not k.startswith(_OF_SAMPLING)}
            loss, epoch = metrics.pop("policy/loss"), self.progress.drawn / rows
            await self._conclude(step, {"loss": loss, "epoch": epoch} | metrics | clock.metrics)
            await self.save(step)

    async def _conclude(self, step: int, metrics: Metrics) -> None:
        """Validate and report. A failure here does not unmake the step."""
        clock = Clock()
        try:
            if self.val and is_due(step, self.config):
                with clock("validation"):
                    metrics |= await self._validate()
        finally:
            if metrics:
                self.observe(StepReport(step, metrics | clock.metrics, [], []))

    async def _validate(self) -> Metrics:
        losses: dict[str, float] = {}
        tokens = Counter[str]()
        for start in range(0, len(self.val), VALIDATION_ROWS):
            self._stop_if_asked()
            rows = self.val[start : start + VALIDATION_ROWS]
            pairs = [(row.source, example) for row in rows for example in row.examples()]
            read = await self.learner.read([example for _, example in pairs], ["logprobs"])
            for (source, _), logprobs in zip(pairs, read["logprobs"], strict=True):
                for name in ["val/loss"] + ([] if source is None else [f"val/{source}/loss"]):
                    losses[name] = losses.get(name, 0) - logprobs.double().sum().item()
                    tokens[name] += len(logprobs)
        return {name: loss / tokens[name] for name, loss in losses.items()}

    def _stop_if_asked(self) -> None:
        if self.stop.is_asked:
            raise StoppedError
