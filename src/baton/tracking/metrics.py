"""Numbers that describe a step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from time import perf_counter

from baton.records import Metrics, Rollout, StopReason


class Clock:
    def __init__(self) -> None:
        self.metrics: Metrics = {}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = perf_counter()
        yield
        self.metrics[f"time/{phase}"] = perf_counter() - start


def rollout_metrics(rollouts: Sequence[Rollout]) -> Metrics:
    lengths = [len(rollout.response_ids) for rollout in rollouts]
    return {
        "response/count": len(rollouts),
        "response/length/mean": fmean(lengths),
        "response/length/max": max(lengths),
        "response/cut_off": fmean(r.stop_reason is StopReason.LENGTH for r in rollouts),
        "tokens/response": sum(lengths),
    }
