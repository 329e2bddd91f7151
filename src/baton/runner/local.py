"""The `local` runtime: the sampler and the learner share one model in this process."""

from functools import partial

import torch

from baton import algorithms
from baton.agents import Episodes
from baton.errors import TrainingError
from baton.learner import Learner, Objective, Optimizer
from baton.model import Policy
from baton.rewards import Scorer
from baton.runner.plan import Plan
from baton.sampler import NativeSampler
from baton.tracking import Observer, RunFolder, StepReport
from baton.trainer import Trainer, Validator


async def train(plan: Plan, scorer: Scorer, folder: RunFolder, watch: Observer) -> None:
    def observe(report: StepReport) -> None:
        folder.record(report)
        watch(report)

    folder.start(plan.config)
    try:
        policy = Policy(plan.source.load(plan.dtype, plan.device))
        await _trainer(plan, policy, scorer, observe).run()
    except torch.OutOfMemoryError as error:
        raise TrainingError(
            "The device ran out of memory. Set train.recompute=true, or lower "
            f"train.micro_batch_tokens, rollout.cache_mb or rollout.max_response_tokens.\n{error}"
        ) from error
    plan.source.export(policy.model, folder.path / "model")


def _trainer(plan: Plan, policy: Policy, scorer: Scorer, observe: Observer) -> Trainer:
    config = plan.config
    sampler = NativeSampler(policy, plan.cache_bytes)
    episodes = Episodes(sampler, scorer, plan.source, config.rollout, config.train.seed)
    exact_weights = plan.source.exact_weights(plan.dtype)
    optimizer = Optimizer(policy.model, config.optim, plan.steps, exact_weights)
    return Trainer(
        steps=plan.steps,
        updates_per_step=config.train.updates_per_step,
        draws=plan.draws,
        episodes=episodes,
        advantage=algorithms.grpo,
        sampler=sampler,
        learner=Learner(policy, optimizer, _objective(plan), config.train),
        validator=Validator(episodes, plan.val, config.train.eval_every, plan.steps),
        observe=observe,
    )


def _objective(plan: Plan) -> Objective:
    algorithm = plan.config.algorithm
    return Objective(
        token_loss=partial(
            algorithms.ppo,
            clip_low=algorithm.clip_low,
            clip_high=algorithm.clip_high,
            dual_clip=algorithm.dual_clip,
        ),
        weights=partial(
            algorithms.response_weights,
            aggregation=algorithm.aggregation,
            max_length=plan.max_response_tokens,
        ),
        temperature=plan.config.rollout.temperature,
    )
