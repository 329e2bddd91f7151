"""Updates with every term at work, for comparing layouts. Ranks import this too."""

import random
from dataclasses import replace
from itertools import product
from typing import get_args

import methods
import parts
import torch
from on_ranks import loaded_worker, whole

from baton.config import Aggregation, ModelConfig, OptimConfig, TrainConfig
from baton.config.sections.algorithm import LOSSES, CriticConfig
from baton.learner import Learner
from baton.parallel.plan import local
from baton.workers.learner import LearnerSpec

KL_COEF = 0.3
CASES = list(product(LOSSES, get_args(Aggregation)))
_OPTIONS = {"clip_cov": {"share": 0.2, "cov_low": 0.01}, "kl_cov": {"share": 0.2, "coef": 2}}


def objective(loss="ppo", aggregation="token-mean"):
    """In bypass the old log-probabilities are the sampler's, so that one update meets the clips."""
    return methods.objective(
        loss=loss, aggregation=aggregation, loss_kwargs=_OPTIONS.get(loss, {}), bypass="ppo_clip",
        entropy_coef=0.2, kl_coef=KL_COEF,
    )  # fmt: skip


def batch(model):
    rng = random.Random(1)

    def filled(example):
        def numbers():
            return tuple(rng.gauss(0, 1) for _ in range(sum(example.response_mask)))

        return example._replace(
            sampler_logprobs=tuple(p + rng.gauss(0, 0.3) for p in example.sampler_logprobs),
            advantage=example.advantage
            and (numbers() if rng.random() < 0.5 else example.advantage),
            is_stale=True,
            reference_logprobs=tuple(value - 6 for value in numbers()),
            values=numbers(),
            returns=numbers(),
        )

    examples = list(map(filled, parts.batch(model)))
    return [*examples, filled(examples[0]._replace(response_mask=(0,) * len(examples[0][1])))]


def load(
    size, path, shard_size=None, tokens=None, companions=None, dtype="float32", job=None, **model
):
    """`job` replaces fields of the `LearnerSpec`."""
    usual = LearnerSpec(
        model=ModelConfig(path=path, dtype=dtype, **model),
        optim=OptimConfig(name="sgd", lr=0.1, max_grad_norm=None),
        train=TrainConfig(micro_batch_tokens=tokens, steps=9),
        critic=CriticConfig(lr=0.1),
        objective=objective(),
        shard_size=shard_size or size,
        aux={role: ModelConfig(path=each) for role, each in (companions or {}).items()},
    )
    worker = loaded_worker(size, replace(usual, **job or {}))
    return worker, worker._ranks


def watch(learner, keep_weights=False):
    """A list that gets the gradient of each update."""
    gradients, masters = [], learner.optimizer.masters.items()

    def keep(*_):
        gradients.append({n: whole(learner.policy.whole_weight(n, w.grad)) for n, w in masters})
        for _, weight in masters if keep_weights else ():
            local(weight.grad).zero_()

    learner.optimizer.inner.register_step_pre_hook(keep)
    return gradients


def share_of(examples, ranks):
    return examples[ranks.dp_rank :: ranks.size // ranks.parallel.model_parallel]


def every_gradient(size, path, examples, cases=CASES, **layout):
    worker, ranks = load(size, path, **layout)
    (first,) = worker.learners
    gradients = watch(first, keep_weights=True)
    config = TrainConfig(micro_batch_tokens=layout.get("tokens"))
    for case in cases:
        learner = Learner(first.policy, first.optimizer, objective(*case), config)
        learner.step(1, [share_of(examples, ranks)], kl_coef=KL_COEF)
    return gradients


def two_steps(size, path, examples, readings, **layout):
    """What each model reads before, between and after them, and how each learner moved."""
    worker, ranks = load(size, path, **layout)
    gradients, share = list(map(watch, worker.learners)), share_of(examples, ranks)
    present = [example for example in examples if any(example.response_mask)]
    read = [{name: worker.read(present, name, 1.0) for name in readings}]
    for step in (1, 2):
        metrics = worker.update([share], step, [], KL_COEF)
        read.append({name: worker.read(present, name, 1.0) for name in readings})
    weights = [
        {name: whole(policy.whole_weight(name, w)) for name, w in policy.model.named_parameters()}
        for policy in (learner.policy for learner in worker.learners)
    ]
    fast = [learner.policy.fast for learner in worker.learners]
    return {
        "read": read,
        "gradients": gradients,
        "weights": weights,
        "metrics": metrics,
        "fast": fast,
    }


def on_mask(rows, examples):
    masks = [torch.tensor(example.response_mask, dtype=torch.bool) for example in examples]
    return torch.cat([row[mask] for row, mask in zip(rows, masks, strict=True)])
