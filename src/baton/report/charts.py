"""A run's metrics as lines to draw, and which of them share a chart."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from statistics import fmean
from typing import Any, NamedTuple

from baton.report.runs import StoredRun, fair_share, short

_POINT_BYTES = 25  # a step and a value, at their longest
_LINE_BYTES = 60
_MOST_POINTS = 5000


class Chart(NamedTuple):
    """Metrics that are drawn together. One that no chart names is drawn alone, further down."""

    title: str
    unit: str
    lines: dict[str, str]  # a metric's pattern, and its label, which may hold the pattern's groups
    form: str = "plain"  # or "share", or "stack"
    band: tuple[str, str] | None = None  # around the first line


def _means(prefix: str) -> dict[str, str]:
    return {f"{prefix}/(.+)/mean": r"\1"}


SECTIONS = {
    "Learning": [
        Chart(
            "Reward",
            "mean",
            {"reward/mean": "training", "refill/reward_mean": "with dropped groups"},
        ),
        Chart(
            "Validation",
            "mean reward, 95% interval",
            {"val/reward/mean": "all", "val/(.+)/reward/mean": r"\1"},
            band=("val/reward/mean/low", "val/reward/mean/high"),
        ),
        Chart(
            "Loss",
            "mean",
            {"loss": "training", "val/loss": "validation", "val/(.+)/loss": r"\1"},
        ),
        Chart(
            "Preference accuracy",
            "of pairs",
            {"dpo/accuracy": "training", "val/accuracy": "validation", "val/(.+)/accuracy": r"\1"},
            "share",
        ),
        Chart(
            "Implicit reward",
            "mean",
            {r"dpo/(\w+)_reward": r"\1", r"val/(chosen|rejected)_reward": r"\1, validation"},
        ),
        Chart("Margin", "mean", {"dpo/margin": "training", "val/margin": "validation"}),
        Chart(
            "Response length",
            "tokens",
            {
                "response/length/mean": "mean",
                "response/length/max": "longest",
                "val/response/length/mean": "validation",
            },
        ),
    ],
    "Rewards and responses": [
        Chart("Parts of the reward", "mean", _means("reward") | {"overlong/mean": "overlong"}),
        Chart("Parts in validation", "mean", _means("val/reward")),
        Chart("Passing", "of validation prompts", {r"val/(\w+@\d+)": r"\1"}, "share"),
        Chart(
            "Lost signal",
            "of responses",
            {
                "response/cut_off": "cut off",
                "advantage/zero": "no advantage",
                "turns/cut_off": "out of turns",
                "agent/failed": "agent failed",
            },
            "share",
        ),
        Chart("Turns", "an episode", {"turns/mean": "mean", "turns/max": "most"}),
        Chart("Tools", "an episode", {"tools/(.+)": r"\1"}),
    ],
    "Policy": [
        Chart("Entropy", "nats a token", {"policy/entropy": "entropy"}),
        Chart(
            "KL",
            "nats a token",
            {"kl/mean": "reference", "teacher/kl": "teacher", "policy/approx_kl": "old policy"},
        ),
        Chart(
            "Clip share",
            "of trained tokens",
            {"policy/clip_fraction": "clipped", "off_policy/rejected": "rejected"},
            "share",
        ),
        Chart(
            "Gradient norm",
            "before clipping",
            {"optim/grad_norm": "policy", "critic/grad_norm": "critic"},
        ),
        Chart(
            "Log-probability gap",
            "sampler against learner",
            {"logprob_gap/mean": "mean", "logprob_gap/max": "largest"},
        ),
        Chart("Lag", "steps", {"lag/mean": "mean", "lag/max": "largest"}),
        Chart("Critic", "explained variance", {"critic/explained_variance": "explained"}),
    ],
    "Time": [
        Chart(
            "Where the time went",
            "seconds a step",
            {f"time/({part})": r"\1" for part in ("rollout", "update", "sync")}
            | {"time/step": "other"},  # the page draws what the parts leave of it
            "stack",
        ),
        Chart("Idle", "of the step", {r"time/(\w+)_idle": r"\1"}, "share"),
        Chart("Validation time", "seconds", {"time/validation": "validation"}),
    ],
}


def sections_for(names: Iterable[str]) -> list[dict[str, Any]]:
    """The charts that have any of these metrics. Each metric goes to the first that names it."""
    left, sections = list(dict.fromkeys(names)), []
    for title, charts in SECTIONS.items():
        found = []
        for chart in charts:
            lines = [
                {"metric": name, "label": match.expand(label)}
                for pattern, label in chart.lines.items()
                for name in left
                if (match := re.fullmatch(pattern, name))
            ]
            taken = {line["metric"] for line in lines}
            left = [name for name in left if name not in taken]
            if lines:
                found.append(chart._asdict() | {"lines": lines})
        if found:
            sections.append({"title": title, "charts": found})
    return sections


def series_of(run: StoredRun, room: int) -> dict[str, dict[str, Any]]:
    """Each metric's line, all in about `room` bytes. A value that is not finite leaves a gap."""
    steps, values = defaultdict(list), defaultdict(list)
    for line in run.metrics:
        for name, value in line.items():
            if name != "step":
                steps[name].append(int(line["step"]))
                values[name].append(value)
    room -= sum(len(name) + _LINE_BYTES for name in steps)
    sizes = [min(len(each), _MOST_POINTS) for each in steps.values()]
    most = fair_share(sizes, room // _POINT_BYTES)
    width = math.ceil(run.step / max(most, 1))
    if any(len(each) > most + 1 for each in steps.values()):
        run.notes.append(
            f"In a long line, each point is the mean of {width:,} steps, or their extreme for a "
            "metric that ends in /max or /min."
        )
    return {
        name: _line(name, each, values[name], width if len(each) > most + 1 else 1)
        for name, each in steps.items()
    }


def _line(name: str, steps: Sequence[int], values: Sequence[float], width: int) -> dict[str, Any]:
    merge: Any = max if name.endswith("/max") else min if name.endswith("/min") else fmean
    points, xs, ys = list(zip(steps, values, strict=True)), [], []
    for _, run in groupby(points, lambda point: (point[0] - 1) // width):
        near = list(run)
        finite = [value for _, value in near if math.isfinite(value)]
        xs.append(near[-1][0])
        ys.append(short(merge(finite)) if finite else None)
    gaps = [step for step, value in points if not math.isfinite(value)]
    ends = {"first": short(values[0]), "first_step": steps[0], "last": short(values[-1])}
    line = {"x": xs, "y": ys} | ends
    return line | ({"gaps": len(gaps), "first_gap": gaps[0]} if gaps else {})
