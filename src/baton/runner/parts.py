"""The parts of a run, built from its plan."""

from functools import partial

from baton import algorithms
from baton.agents import Episodes
from baton.algorithms.correction import Correction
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
from baton.sampler.fleet import Fleet
from baton.tracking import Observer
from baton.trainer import Pipeline, Stop, Trainer, Validator


def make_trainer(
    plan: Plan,
    start: Start,
    group: WorkerGroup,
    samplers: Fleet,
    scorer: Scorer,
    observe: Observer,
    saver: Saver,
    stop: Stop,
) -> Trainer:
    config, size = plan.config, plan.prompts_per_step

    def prompts(step: int) -> list[Draw]:
        first = start.drawn + (step - 1 - start.step) * size
        return draws(plan.train, first, size, seed=config.train.seed, shuffle=config.data.shuffle)

    episodes = Episodes(samplers, scorer, plan.source, config.rollout, config.train.seed)
    return Trainer(
        steps=plan.steps,
        updates_per_step=config.train.updates_per_step,
        pipeline=Pipeline(episodes, prompts, plan.steps, config.rollout.max_lag),
        advantage=algorithms.grpo,
        samplers=samplers,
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
        train=config.train.model_copy(update={"offload": plan.offloads}),
        steps=plan.steps,
        objective=_objective(plan),
        shard_size=placement.shard_size,
        chat_template=plan.source.tokenizer.chat_template,
    )


def _objective(plan: Plan) -> Objective:
    algorithm = plan.config.algorithm
    ppo = partial(
        algorithms.ppo,
        clip_low=algorithm.clip_low,
        clip_high=algorithm.clip_high,
        dual_clip=algorithm.dual_clip,
    )
    correction = Correction(
        importance=plan.config.importance,
        limit=algorithm.importance_limit,
        normalize=algorithm.importance_normalize,
        rejection=algorithm.rejection,
        bypass=algorithm.bypass,
    )
    is_off_policy = plan.config.rollout.max_lag or correction.importance != "none"
    return Objective(
        token_loss=algorithms.reinforce if algorithm.bypass == "reinforce" else ppo,
        weights=partial(
            algorithms.response_weights,
            aggregation=algorithm.aggregation,
            max_length=plan.max_response_tokens,
        ),
        temperature=plan.config.rollout.temperature,
        correction=correction if is_off_policy or algorithm.rejection or algorithm.bypass else None,
    )
