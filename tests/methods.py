"""Advantages and objectives as a config builds them, for tests that have no run."""

import asyncio

import torch

from baton.config import load_config
from baton.loops.advantages import AdvantageEstimator
from baton.plan.algorithm import make_algorithm
from baton.records import Prompt, Rollout, Score, StopReason

BASE = {"model.path": "m", "data.train": "d.csv", "reward.function": "exact"}
BASE |= {"rollout.max_response_tokens": 16, "train.steps": 9, "train.prompts_per_step": 2}


def configured(limit=16, **algorithm):
    config = load_config(BASE | {"algorithm": algorithm, "rollout.max_response_tokens": limit})
    return config, make_algorithm(config, {})


def objective(limit=16, **algorithm):
    return configured(limit, **algorithm)[1].objective


def rollout(score, mask=(1,), logprobs=None, greedy=None, **extras):

    size = len(mask)
    return Rollout(
        "0", "0", Prompt(0, "row 1", "text", (5,)), "", (7,) * size, tuple(mask),
        tuple(logprobs or [-1.0] * size), (0,) * size, StopReason.STOP, Score(score, extras),
        greedy=greedy,
    )  # fmt: skip


def assign(groups, readings=None, limit=16, updates=1, kl_scale=1.0, **algorithm):
    """`readings` gives what each model says of each response's sampled tokens."""

    asked = set()

    async def read(rollouts, name):
        asked.add(name)
        return [torch.tensor(row, dtype=torch.float64) for row in readings[name]]

    config, method = configured(limit, **algorithm)
    estimator = AdvantageEstimator(method.advantage, config.algorithm, read, limit, updates)
    batch = asyncio.run(estimator.estimate(groups, 0, kl_scale))
    assert asked == set(readings or {})  # a model is asked only where it is used
    return batch


def advantages(groups, readings=None, **algorithm):
    """For each response, a list with each token's."""
    return [
        None if r.advantage is None
        else list(r.advantage) if isinstance(r.advantage, tuple)
        else [r.advantage * sampled for sampled in r.response_mask]
        for r in assign(groups, readings, **algorithm).rollouts
    ]  # fmt: skip
