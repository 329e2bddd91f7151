"""A run's metrics as lines to draw."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from statistics import fmean
from typing import Any

from baton.tracking.page.encoding import fair_share, short
from baton.tracking.page.runs import StoredRun

_POINT_BYTES = 25  # a step and a value, at their longest
_LINE_BYTES = 60
_MOST_POINTS = 5000


def series_of(run: StoredRun, room: int) -> dict[str, dict[str, Any]]:
    """By metric, in about `room` bytes. A value that is not finite leaves a gap."""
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
