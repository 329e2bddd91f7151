"""The parts of a run, built from its plan."""

from functools import partial

from baton import algorithms
from baton.agents import Episodes
from baton.controller import WorkerGroup
from baton.data import draws
from baton.learner import Objective
from baton.learner.group import GroupLearner
from baton.model.memory import attention_span
from baton.records import Draw
from baton.rewards import Scorer
from baton.runner.placement import Placement
from baton.runner.plan import Plan
from baton.runner.resume import Start
from baton.runner.saver import Saver
from baton.runner.worker import Job
from baton.sampler import Sampler
from baton.tracking import Observer
from baton.trainer import Stop, Trainer, Validator


def make_trainer(
    plan: Plan,
    start: Start,
    group: WorkerGroup,
    sampler: Sampler,
    scorer: Scorer,
    observe: Observer,
    saver: Saver,
    stop: Stop,
) -> Trainer:
    config, size = plan.config, plan.prompts_per_step

    def prompts(step: int) -> list[Draw]:
        first = start.drawn + (step - 1 - start.step) * size
        return draws(plan.train, first, size, seed=config.train.seed, shuffle=config.data.shuffle)

    episodes = Episodes(sampler, scorer, plan.source, config.rollout, config.train.seed)
    return Trainer(
        steps=plan.steps,
        updates_per_step=config.train.updates_per_step,
        draws=prompts,
        episodes=episodes,
        advantage=algorithms.grpo,
        sampler=sampler,
        learner=GroupLearner(group, attention_span(plan.source.config), start.step),
        validator=Validator(episodes, plan.val, config.train.eval_every, plan.steps),
        observe=observe,
        save=saver.after,
        stop=stop,
    )


def make_job(plan: Plan, placement: Placement) -> Job:
    config = plan.config
    return Job(
        model=config.model,
        optim=config.optim,
        train=config.train,
        steps=plan.steps,
        objective=_objective(plan),
        shard_size=placement.shard_size,
        cache_bytes=placement.cache_bytes,
        chat_template=plan.source.tokenizer.chat_template,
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
