"""Rows and short cuts for the reward tests."""

import asyncio
import time
from dataclasses import replace
from functools import wraps

from liveness import is_running

from baton.config import RewardConfig
from baton.records import Prompt, Rollout, StopReason
from baton.rewards.scorer import Scorer

FAILED = "failed"
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
EPISODE = (
    {"role": "assistant", "content": "let me see", "tool_calls": [CALL, CALL]},
    {"role": "tool", "content": "four"},
    {"role": "tool", "content": "four"},
    {"role": "assistant", "content": "five"},
    {"role": "user", "content": "again"},
    {"role": "assistant", "content": "four"},
)


def prompt(answer="4", content="2 + 2?", line=7, **columns):
    origin = f"train.csv, line {line}"
    return Prompt(line, origin, content, (1,), answer, columns.get("data_source"), columns)


def group(responses, row=None):
    row = row or prompt()
    return [
        Rollout(str(n), "0", row, text, (n, 9), (1, 1), (0.0, 0.0), (0, 0), StopReason.STOP)
        for n, text in enumerate(responses)
    ]


def episode(row=None, messages=EPISODE):
    [rollout] = group(["let me see five four"], row)
    return replace(rollout, turns=3, messages=messages, tool_rewards=(0.5, 0.0))


def scorer(function, workers=1, **settings):
    return Scorer(RewardConfig(function=function, workers=workers, **settings))


def score(function, responses, row=None, **settings):
    with scorer(function, **settings) as running:
        running.check([row or prompt()])
        return asyncio.run(running.score(group(responses, row)))


def run(running, rollouts):
    return asyncio.run(running.score(rollouts))


def values(scores):
    """None for an outage, and FAILED for a failure of the response's, which has a value too."""
    return [FAILED if each.is_failure else each.value for each in scores]


def value_of(builtin):
    """The built-in reward as a function that gives its score alone."""
    return wraps(builtin)(lambda *args, **kwargs: builtin(*args, **kwargs)["score"])


def eventually(condition, timeout_s=20):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    return not is_running(pid)
