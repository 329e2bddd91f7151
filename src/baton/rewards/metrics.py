"""Sum up scores as metrics."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, pstdev

from baton.records import Metrics, Score


def score_metrics(scores: Sequence[Score]) -> Metrics:
    """Each figure is over the rows that have it, so an outage never counts as 0."""
    values = [score.value for score in scores if score.value is not None]
    metrics: Metrics = {}
    if values:
        metrics["reward/mean"] = fmean(values)
        metrics["reward/std"] = pstdev(values)
        metrics["reward/min"] = min(values)
        metrics["reward/max"] = max(values)
    left_out = len(scores) - len(values)
    metrics["reward/failed"] = left_out + sum(score.is_failure for score in scores)
    if metrics["reward/failed"]:
        metrics["reward/left_out"] = left_out
    extras = defaultdict(list)
    for score in scores:
        for name, value in score.extras.items():
            extras[name].append(value)
    return metrics | {f"reward/{name}/mean": fmean(extras[name]) for name in sorted(extras)}
