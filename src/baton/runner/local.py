"""The `local` runtime: the sampler and the learner share one model in this process."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from baton import algorithms
from baton.agents import Episodes
from baton.device.hardware import is_out_of_memory, reusing_memory
from baton.errors import TrainingError
from baton.learner import Learner, Objective, Optimizer
from baton.model import Policy
from baton.rewards import Scorer
from baton.runner.plan import Plan
from baton.sampler import NativeSampler
from baton.tracking import Observer, RunFolder, StepReport, warn_if_not_learning
from baton.trainer import Trainer, Validator

logger = logging.getLogger(__name__)


async def train(plan: Plan, scorer: Scorer, folder: RunFolder, watch: Observer) -> None:
    def observe(report: StepReport) -> None:
        folder.record(report)
        watch(report)
        warn_if_not_learning(folder.history, plan.steps)

    folder.start(plan.config)
    with _explaining_memory():
        policy = Policy(plan.source.load(plan.dtype, plan.device))
        try:
            trainer = _trainer(plan, policy, scorer, observe)
            with reusing_memory(plan.device):
                await trainer.run()
        except BaseException:
            # The steps that were finished have been paid for.
            if folder.history and (step := folder.history[-1]["step"]):
                plan.source.export(policy.model, folder.path / "model-stopped")
                logger.warning(
                    "The run stopped after step %d. Its weights are in %s.",
                    step,
                    folder.path / "model-stopped",
                )
            raise
    plan.source.export(policy.model, folder.path / "model")


@contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise TrainingError(
            "The device ran out of memory. Set train.recompute=true, or lower "
            f"train.micro_batch_tokens, rollout.cache_mb or rollout.max_response_tokens.\n{error}"
        ) from error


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
