"""The parts of a run, built from its plan."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from baton.agents import Episodes
from baton.controller import WorkerGroup
from baton.data import draws
from baton.loops.advantages import Credit
from baton.loops.evaluation import Validator
from baton.loops.overlap import Overlap
from baton.loops.rl import Trainer
from baton.loops.rollouts import RolloutQueue, with_greedy
from baton.loops.stop import Stop
from baton.model.architectures import attention_span
from baton.parallel.plan import expert_count
from baton.rewards.scorer import Scorer
from baton.runner.layouts import parallel_of
from baton.runner.models import Job
from baton.runner.overlap import least_part
from baton.runner.placement import Placement
from baton.runner.plan import Plan
from baton.runner.resume import Start
from baton.runner.saver import Saver
from baton.tracking import Observer
from baton.workers.fleet import Fleet
from baton.workers.group import GroupLearner
from baton.workers.route_book import RouteBook

_COMPARED_RESPONSES = 16


def make_trainer(
    plan: Plan,
    placement: Placement,
    start: Start,
    group: WorkerGroup,
    samplers: Fleet,
    scorer: Scorer,
    observe: Observer,
    saver: Saver,
    stop: Stop,
) -> Trainer:
    config, method, seed = plan.config, plan.method, plan.config.train.seed
    assert plan.agents is not None
    plain, book = (
        Episodes(samplers, scorer, plan.agents, config.rollout, seed),
        _book(plan, samplers),
    )
    episodes = replace(plain, sampler=book or samplers)
    learner = GroupLearner(
        group,
        attention_span(plan.source.config),
        start.step,
        method.objective.needs_model,
        team=parallel_of(config).team,
        prepare=book.attach if book else lambda _, batches: batches,
    )
    pipeline = RolloutQueue(
        sample=partial(with_greedy, episodes) if method.samples_greedily else episodes.run,
        draws=partial(draws, plan.train, seed=seed, shuffle=config.data.shuffle),
        drawn=start.progress.drawn,
        size=plan.prompts_per_step,
        steps=plan.steps,
        max_lag=config.rollout.max_lag,
        max_refills=config.algorithm.max_refills,
        refill_metric=config.algorithm.refill_metric,
    )
    credit = Credit(
        method.advantage,
        config.algorithm,
        learner.read,
        plan.max_response_tokens,
        config.train.updates_per_step,
    )
    least = None if placement.no_overlap else least_part(plan, placement.hardware)
    skips_flat = method.objective.skips_zeros and not (credit.wanted or method.samples_greedily)
    return Trainer(
        steps=plan.steps,
        pipeline=pipeline,
        overlap=Overlap(pipeline, credit, learner, samplers.handing_over, least, skips_flat),
        credit=credit,
        samplers=samplers,
        learner=learner,
        validator=Validator(plain, plan.val, config, observe),
        observe=observe,
        save=saver.after,
        stop=stop,
        progress=start.progress,
    )


def _book(plan: Plan, samplers: Fleet) -> RouteBook | None:
    """A replay needs every response's routes, and the metric only a few."""
    config = plan.config
    if config.rollout.engine != "native" or not expert_count(plan.skeleton):
        return None
    few = max(plan.prompts_per_step * config.rollout.group_size // _COMPARED_RESPONSES, 1)
    return RouteBook(samplers, 1 if config.train.replay_routing else few, config.rollout.max_lag)


def make_job(plan: Plan, placement: Placement, began_with: Mapping[str, str] | None = None) -> Job:
    """A run keeps the commits that it `began_with`, when the Hub has newer ones."""
    config, commits = plan.config, {**plan.companions.commits, **(began_with or {})}
    is_here = config.cluster.runtime == "local" and commits == plan.companions.commits
    return Job(
        model=config.model,
        optim=config.optim,
        train=config.train.model_copy(update={"offload": plan.offloads}),
        steps=plan.steps,
        objective=plan.method.objective,
        shard_size=placement.shard_size,
        chat_template=plan.source.tokenizer.chat_template,
        companions=plan.companions.models,
        critic=config.critic,
        sends_merged=bool(config.model.lora_rank) and config.rollout.engine != "native",
        parallel=parallel_of(config),
        commits=commits,
        source=plan.source if is_here else None,
    )
