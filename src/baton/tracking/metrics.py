"""What a loop tells its observers after a step, and the metrics of its rollouts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from time import perf_counter

from baton.records import Metrics, StopReason
from baton.summaries import RolloutSummary


@dataclass(frozen=True, slots=True)
class StepReport:
    """A step's metrics and rollouts.

    One without metrics brings an early batch of a long validation, so that none is held.
    """

    step: int  # 0 is the validation before training
    metrics: Metrics
    rollouts: Sequence[RolloutSummary]
    validation: Sequence[RolloutSummary]


Observer = Callable[[StepReport], None]


class Clock:
    """A timer for the phases of a step: `with clock("update")` sets `time/update`."""

    def __init__(self) -> None:
        self.metrics: Metrics = {}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = perf_counter()
        yield
        self.metrics[f"time/{phase}"] = perf_counter() - start


def rollout_metrics(rollouts: Sequence[RolloutSummary]) -> Metrics:
    lengths = [rollout.length for rollout in rollouts]
    return {
        "response/count": len(rollouts),
        "response/length/mean": fmean(lengths),
        "response/length/max": max(lengths),
        "response/cut_off": fmean(r.stop_reason is StopReason.LENGTH for r in rollouts),
        "tokens/response": (sampled := sum(r.sampled for r in rollouts)),
    } | _of_episodes(rollouts, sum(lengths) - sampled)


def _of_episodes(rollouts: Sequence[RolloutSummary], observed: int) -> Metrics:
    if all(rollout.answers is None for rollout in rollouts):
        return {}
    counted = sorted({name for rollout in rollouts for name in rollout.counts})
    return {
        "tokens/observed": observed,
        "turns/mean": fmean(r.turns for r in rollouts),
        "turns/max": max(r.turns for r in rollouts),
        "turns/cut_off": fmean(r.stop_reason is StopReason.TURNS for r in rollouts),
        "agent/failed": fmean(r.stop_reason is StopReason.ERROR for r in rollouts),
        "agent/restarts": fmean(r.restarts for r in rollouts),
    } | {f"tools/{name}": fmean(r.counts.get(name, 0) for r in rollouts) for name in counted}
