"""Advantages and objectives as a config builds them, for tests that have no run."""

import asyncio
from collections.abc import Sequence

import torch

from baton.config import load_config
from baton.controller.dispatch import LocalRef
from baton.loops.advantages import AdvantageEstimator
from baton.plan.algorithm import make_algorithm
from baton.records import Prompt, Rollout, Score, StopReason
from baton.summaries import RolloutSummary, Stored, load
from baton.workers.shares import examples_of, for_rank

BASE = {"model.path": "m", "data.train": "d.csv", "reward.function": "exact"}
BASE |= {"rollout.max_response_tokens": 16, "train.steps": 9, "train.prompts_per_step": 2}


def configured(limit=16, **algorithm):
    config = load_config(BASE | {"algorithm": algorithm, "rollout.max_response_tokens": limit})
    return config, make_algorithm(config, {})


def objective(limit=16, **algorithm):
    return configured(limit, **algorithm)[1].objective


def summary(whole):
    """What the driver has of a rollout."""
    return RolloutSummary.of(whole, Stored(LocalRef.of([whole]), 0), with_logprobs=True)


def examples(refs, version=0):
    """What a rank makes of an update."""
    return examples_of([for_rank(refs, version)])[0]


def rollout(score, mask=(1,), logprobs=None, greedy=None, **extras):
    size = len(mask)
    whole = Rollout(
        "0", "0", Prompt(0, "row 1", "text", (5,)), "", (7,) * size, tuple(mask),
        tuple(logprobs or [-1.0] * size), (0,) * size, StopReason.STOP, Score(score, extras),
    )  # fmt: skip
    return summary(whole)._replace(greedy=greedy)


def assign(groups, readings=None, limit=16, updates=1, kl_scale=1.0, **algorithm):
    """`readings` gives what each model says of each response's sampled tokens."""

    asked = set()

    async def read(rollouts, name):
        asked.add(name)
        return [torch.tensor(row, dtype=torch.float64) for row in readings[name]]

    config, method = configured(limit, **algorithm)
    estimator = AdvantageEstimator(method.advantage, config.algorithm, read, limit, updates)
    batch = asyncio.run(estimator.estimate(groups, kl_scale))
    assert asked == set(readings or {})  # a model is asked only where it is used
    return batch._replace(rollouts=load(batch.rollouts), updates=list(map(examples, batch.updates)))


def advantages(groups, readings=None, **algorithm):
    """For each response, a list with each token's."""
    return [
        None if r.advantage is None
        else list(r.advantage) if isinstance(r.advantage, Sequence)
        else [r.advantage * sampled for sampled in r.response_mask]
        for r in assign(groups, readings, **algorithm).rollouts
    ]  # fmt: skip
