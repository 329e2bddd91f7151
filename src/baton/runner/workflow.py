"""A run from start to end. It is the same on every runtime, which only places the workers."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from baton import algorithms
from baton.agents import Episodes
from baton.config import Config
from baton.controller import WorkerGroup
from baton.controller.runtime import open_runtime
from baton.errors import BatonError, WorkerError
from baton.learner import Objective
from baton.learner.group import GroupLearner
from baton.model.memory import attention_span
from baton.rewards import Scorer
from baton.runner.export import export
from baton.runner.placement import Placement, place
from baton.runner.plan import Plan
from baton.runner.worker import Job, PolicyWorker
from baton.sampler.group import GroupSampler
from baton.tracking import Observer, RunFolder, StepReport, warn_if_not_learning
from baton.trainer import Trainer, Validator

logger = logging.getLogger(__name__)


@contextmanager
def start_workers(plan: Plan) -> Iterator[tuple[WorkerGroup, Placement]]:
    """The trainers, with no weights yet, and the sizes that their devices allow."""
    cluster = plan.config.cluster
    runtime = open_runtime(cluster.runtime, address=cluster.address, timeout_s=cluster.timeout_s)
    with _keeping_mistakes(), runtime as running:
        # Methods do not run on an actor's main thread, and other threads' arenas give memory back.
        env = {"MALLOC_ARENA_MAX": "1"}
        group = running.group(running.pool(cluster.trainers), PolicyWorker, env=env)
        if cluster.runtime != "local":
            threads = os.environ.get("OMP_NUM_THREADS", "")
            group.own_process(
                [group.nodes.count(node) for node in group.nodes],
                [int(threads) if threads.isdigit() else None] * group.world_size,
            )
        placement = place(plan, group.hardware(plan.config.model.dtype), group.nodes)
        if group.world_size > 1:
            group.init_process_group()
        yield group, placement


async def train(
    plan: Plan,
    group: WorkerGroup,
    placement: Placement,
    scorer: Scorer,
    folder: RunFolder,
    watch: Observer,
) -> None:
    def observe(report: StepReport) -> None:
        folder.record(report)
        watch(report)
        warn_if_not_learning(folder.history, plan.steps)

    folder.start(plan.config)
    await group.call("load", _job(plan, placement))
    try:
        await _trainer(plan, group, scorer, observe).run()
    except WorkerError:
        raise  # the other ranks may be waiting in a collective
    except BaseException:
        # The steps that were finished have been paid for.
        if folder.history and (step := folder.history[-1]["step"]):
            export(group, folder.path / "model-stopped")
            logger.warning(
                "The run stopped after step %d. Its weights are in %s.",
                step,
                folder.path / "model-stopped",
            )
        raise
    else:
        export(group, folder.path / "model")
    finally:
        with suppress(BatonError):  # the group may have ended
            group.execute_all_async("finish")


def _trainer(plan: Plan, group: WorkerGroup, scorer: Scorer, observe: Observer) -> Trainer:
    config, sampler = plan.config, GroupSampler(group)
    episodes = Episodes(sampler, scorer, plan.source, config.rollout, config.train.seed)
    return Trainer(
        steps=plan.steps,
        updates_per_step=config.train.updates_per_step,
        draws=plan.draws,
        episodes=episodes,
        advantage=algorithms.grpo,
        sampler=sampler,
        learner=GroupLearner(group, attention_span(plan.source.config)),
        validator=Validator(episodes, plan.val, config.train.eval_every, plan.steps),
        observe=observe,
    )


def _job(plan: Plan, placement: Placement) -> Job:
    config = plan.config
    return Job(
        model=config.model,
        optim=config.optim,
        train=config.train,
        steps=plan.steps,
        objective=_objective(config, plan.max_response_tokens),
        shard_size=placement.shard_size,
        cache_bytes=placement.cache_bytes,
    )


def _objective(config: Config, max_length: int) -> Objective:
    algorithm = config.algorithm
    return Objective(
        token_loss=partial(
            algorithms.ppo,
            clip_low=algorithm.clip_low,
            clip_high=algorithm.clip_high,
            dual_clip=algorithm.dual_clip,
        ),
        weights=partial(
            algorithms.response_weights, aggregation=algorithm.aggregation, max_length=max_length
        ),
        temperature=config.rollout.temperature,
    )


@contextmanager
def _keeping_mistakes() -> Iterator[None]:
    """What baton raised on purpose in a worker is the same error on the driver."""
    try:
        yield
    except WorkerError as error:
        if isinstance(error.cause, BatonError):
            raise type(error.cause)(str(error)) from None
        raise
