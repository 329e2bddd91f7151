"""What a command is about to do, and what an evaluation has found, in lines for a person."""

import json
import math
import shlex
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from baton.config import Config
from baton.config.loading import read_recipe
from baton.loops.evaluation import EvalResults
from baton.loops.loop import Loop, readable
from baton.loops.rl import RlLoop
from baton.loops.supervised import SupervisedLoop
from baton.model import ModelSource
from baton.model.architectures import why_not_fast
from baton.parallel.mesh import DP_ONLY
from baton.plan import Plan
from baton.plan.models import parallel_of
from baton.planner.estimate import reward_model_parameters
from baton.planner.fit_search import MOST_TRAINERS, find_fit
from baton.planner.placement import Placement, could_overlap
from baton.records import Rollout, StopReason, keyed
from baton.rewards.state import Schedule
from baton.run.criterion import Criterion
from baton.run.hooks import load_hooks
from baton.tracking import RunFolder
from baton.tracking.files import plain
from baton.workers.rollout_nodes import RolloutNodes

_SHOWN_CHARS = 4000
_HEADER = ("source", "prompts", "metric", "value", "95% interval")


def summarise(loop: Loop[Any], placement: Placement) -> dict[str, str]:
    """The lines that a command starts with, by their labels."""
    plan, config = loop.plan, loop.plan.config
    reason = why_not_fast(plan.source.config)
    facts = {
        "model": f"{config.model.path}: {plan.parameters / 1e6:,.1f}M parameters, "
        f"{placement.hardware}, {'batched' if reason else 'fast'} path"
    }
    if reason:
        facts["path"] = f"batched, as {reason}; one sequence at a time if its probe fails"
    if config.cluster.runtime != "local":
        facts["ranks"] = _cluster(plan, placement)
    if config.rollout.engine != "native" or config.rollout.max_lag or not config.cluster.colocate:
        facts["sample"] = _sampling(plan)
    if players := _rollout_workers(plan, placement.rollout_nodes):
        facts["play"] = players
    if could_overlap(plan):
        why = placement.no_overlap
        facts["update"] = f"no overlap, as {why}" if why else "overlaps with sampling and scoring"
    own = _of_eval if not plan.algorithm else _of_train if plan.generation else _of_supervised
    return facts | own(loop) | _of_steering(loop) | _of_data(loop) | _of_memory(plan, placement)


def _of_steering(loop: Loop[Any]) -> dict[str, str]:
    config, facts = loop.plan.config, dict[str, str]()
    if not config.trains:
        return facts
    if criterion := Criterion.of(loop):
        parts = ["its checkpoint is kept"] if config.checkpoint.best else []
        if (patience := config.train.patience) and loop.val:
            parts.append(f"the run ends after {_count(patience, 'validation')} without a new one")
        facts |= {"best": "; ".join([f"the step with {criterion}", *parts])} if parts else {}
    if hooks := load_hooks(config):
        facts["hooks"] = ", ".join(hook.name for hook in hooks)
    return facts


def _of_train(loop: Loop[Any]) -> dict[str, str]:
    plan = loop.plan
    config, per_step = plan.config, plan.prompts_per_step
    responses, updates = per_step * config.rollout.group_size, config.train.updates_per_step
    epochs = config.train.epochs_per_step
    assert isinstance(loop, RlLoop)
    sources = loop.sources
    counts = [f"{len(sources.fixed):,}"] * bool(sources.fixed)
    counts += ["streamed"] * bool(sources.streams)
    passes = "" if sources.streams else f"{_epochs(plan, len(loop.train))}, "
    drawn = [", ".join(f"{share:.0%} {name}" for name, share in sources.shares.items())]
    drawn = drawn * (len(sources.shares) > 1) + ["a curriculum"] * config.data.curriculum
    return {
        "method": _method(plan),
        **_recipe(config),
        **_of_agents(loop),
        **_of_reward(plan.config),
        "data": f"{' and '.join(counts)} training and {len(loop.val):,} validation prompts of up "
        f"to {plan.workload.longest_prompt:,} tokens; {loop.dropped:,} dropped as too long",
        **({"draw": "; ".join(drawn)} if drawn else {}),
        "step": f"{per_step} prompts x {config.rollout.group_size} = {responses} responses of up "
        f"to {plan.max_response_tokens:,} tokens; {_count(updates * epochs, 'update')} of "
        f"{responses // updates} responses",
        "run": f"{_count(plan.steps, 'step')}, {_count(plan.steps * updates * epochs, 'update')}, "
        f"{passes}into {config.output_dir}",
    }


def _of_agents(loop: Loop[Any]) -> dict[str, str]:
    plan = loop.plan
    if not (plan.generation and plan.workload.has_turns):
        return {}
    schemas = (schema for prompt in (*loop.train, *loop.val) for schema in prompt.tools or ())
    tools = dict.fromkeys(str(schema.get("function", schema).get("name")) for schema in schemas)
    text = ", ".join(agent.name for agent in plan.generation.agents.in_use)
    text += f"; up to {_count(plan.config.rollout.max_turns, 'turn')}"
    return {"agent": f"{text}; tools: {', '.join(tools):.200}" if tools else text}


def _of_supervised(loop: Loop[Any]) -> dict[str, str]:
    assert isinstance(loop, SupervisedLoop)
    plan = loop.plan
    rows, per_step = loop.train, plan.prompts_per_step
    tokens, adapter = sum(row.loss_tokens for row in rows), plan.aux.adapter_parameters
    return {
        "method": f"{loop.method}, at a rate of {plan.config.optim.lr:g}"
        f"{f'; LoRA trains {adapter:,} parameters' if adapter else ''}",
        "data": f"{len(rows):,} training and {len(loop.val):,} validation rows of "
        f"up to {plan.workload.longest_prompt:,} tokens; {loop.dropped:,} dropped as too long",
        "step": f"{_count(per_step, 'row')}, with about {tokens * per_step // len(rows):,} loss "
        "tokens; 1 update",
        "run": f"{_count(plan.steps, 'step')}, {_epochs(plan, len(rows))}, "
        f"into {plan.config.output_dir}",
    }


def _of_eval(loop: Loop[Any]) -> dict[str, str]:
    plan = loop.plan
    rollout, prompts = plan.config.rollout, len(loop.val)
    how = f"at temperature {rollout.temperature:g}" if rollout.temperature else "greedy"
    if rollout.temperature:
        how += f", top-k {rollout.top_k}" if rollout.top_k else ""
        how += f", top-p {rollout.top_p:g}" if rollout.top_p < 1 else ""
    return {
        **_of_agents(loop),
        **_of_reward(plan.config),
        "data": f"{_count(prompts, 'prompt')} of up to {plan.workload.longest_prompt:,} tokens; "
        f"{loop.dropped:,} dropped as too long",
        "eval": f"{prompts:,} x {rollout.group_size} = {prompts * rollout.group_size:,} responses "
        f"of up to {plan.max_response_tokens:,} tokens, {how}",
    }


async def try_reward(loop: Loop[Any]) -> str:
    """Score some rows with their own reference as the response: the first, and one per source."""
    assert loop.plan.generation
    plan, scorer, prompts = loop.plan, loop.plan.generation.scorer, [*loop.train, *loop.val]
    sources = {prompt.source: [prompt] for prompt in reversed(prompts) if prompt.source}
    values, first = [], Schedule(plan.steps).at(1)
    for sample in (prompts[:4], *sources.values()):
        scores = []
        for prompt in sample:
            text = scorer.trial_response(prompt)
            ids = tuple(plan.source.tokenizer.encode(text, add_special_tokens=False))
            ones, zeros = (1,) * len(ids), (0,) * len(ids)
            trial = Rollout("0", "0", prompt, text, ids, ones, zeros, zeros, StopReason.STOP)
            scores += await scorer.score([trial] * plan.config.rollout.group_size, first)
        scorer.raise_if_failing(scores)
        values += [score.value for score in scores if score.value is not None and not score.error]
    return _trial_verdict(plan.config, values)


def _method(plan: Plan) -> str:
    algorithm, aux = plan.config.algorithm, plan.aux
    advantage, loss = (plain(choice) for choice in (algorithm.advantage, algorithm.loss))
    parts = [f"{advantage} advantage, {loss} loss, {algorithm.aggregation}"]
    parts += [f"KL in the {algorithm.kl_in}"] if algorithm.kl_coef else []
    parts += ["dynamic sampling"] if algorithm.max_refills else []
    parts += [f"a {role} of {n / 1e6:,.1f}M" for role, n in aux.parameters.items()]
    if aux.adapter_parameters:
        parts.append(f"LoRA trains {aux.adapter_parameters:,} parameters")
    return "; ".join(parts)


def _recipe(config: Config) -> dict[str, str]:
    """Any key in a file wins over a recipe, and a run's config.yaml has them all."""
    if not config.recipe:
        return {}
    others = [
        f"{name}.{key}={plain(found)}"
        for name, section in read_recipe(config.recipe).items()
        for key, value in section.items()
        if (found := getattr(getattr(config, name), key)) != value
    ]
    return {"recipe": config.recipe + (f", but with your {', '.join(others)}" if others else "")}


def _cluster(plan: Plan, placement: Placement) -> str:
    trainers, size = plan.config.cluster.trainers, placement.shard_size
    copies = "one copy" if size == trainers else f"{trainers // size} copies"
    layout = f"{copies} of the model{f', sharded over {size} ranks' if size > 1 else ''}"
    if (parallel := parallel_of(plan.config)) != DP_ONLY:
        sizes = {"data": trainers // parallel.size} | parallel._asdict()
        layout += "; " + " x ".join(f"{n} {axis}" for axis, n in sizes.items() if n > 1)
    return f"{_count(trainers, 'trainer')} on {_count(placement.nodes, 'node')} of Ray; {layout}"


def _rollout_workers(plan: Plan, nodes: Sequence[str] | None) -> str | None:
    """`nodes` is None in a dry run."""
    rules = RolloutNodes(plan)
    if not rules.wanted:
        return None
    if rules.why_none or nodes == ():
        why = rules.why_none or "no node has room for a rollout worker"
        return (
            f"in the driver, as {why}; a step has work for cluster.rollout_workers={rules.wanted}"
        )
    where = _count(len(set(nodes)), "node") if nodes else "all nodes"
    count = _count(len(nodes) if nodes else rules.wanted, "rollout worker")
    where = "the driver's node" if rules.stays_with_driver else where
    return f"{'up to ' * (rules.is_default and not nodes)}{count} on {where}"


def _sampling(plan: Plan) -> str:
    rollout, where = (
        plan.config.rollout,
        "the trainers'" if plan.config.cluster.colocate else "other",
    )
    size = f" of {rollout.tensor_parallel} devices" if rollout.tensor_parallel > 1 else ""
    lag = f"; up to {_count(rollout.max_lag, 'step')} ahead" if rollout.max_lag else ""
    return f"{_count(plan.samplers, f'{rollout.engine} sampler')}{size} on {where} devices{lag}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _epochs(plan: Plan, rows: int) -> str:
    number = f"{plan.steps * plan.prompts_per_step / rows:.3g}"
    return f"{number} epoch{'' if number == '1' else 's'}"


def _of_data(loop: Loop[Any]) -> dict[str, str]:
    """Texts are as `repr` has them, so that white space shows and control codes do nothing."""
    if isinstance(loop, SupervisedLoop):
        versions = (repr(_marked(each, loop.plan.source)) for each in loop.train[0].rollouts())
        facts = {"row": f"{' over '.join(versions)}, with the loss inside [[ ]]"}
    else:
        first = (loop.train or loop.val)[0]
        text = readable(loop.plan.source, keyed(first.token_ids, first.images))
        facts = {"prompt": repr(_shortened(text, _SHOWN_CHARS))}
    facts = _of_images(loop) | facts
    if unread := [name for name in loop.unread if name != "extra_info"]:  # verl's, for rewards
        names = ", ".join(name if name.isprintable() else repr(name) for name in unread)
        facts["unread"] = (
            f"{names:.600}: the model does not see {'these' if unread[1:] else 'this'}. "
            "data.prompt_template can show any column"
        )
    return facts


def _of_images(loop: Loop[Any]) -> dict[str, str]:
    rows = [row.images for row in (*loop.train, *loop.val)]
    tokens = {s.image: sum(end - start for start, end in s.runs) for row in rows for s in row}
    if not tokens:
        return {}
    config = loop.plan.config
    tower = f"; the tower is {'trained' if config.model.train_tower else 'frozen'}"
    return {
        "images": f"{len(tokens):,} different, in {sum(map(bool, rows)):,} of {len(rows):,} rows, "
        f"of up to {max(tokens.values()):,} tokens{tower * config.trains}"
    }


def _marked(rollout: Rollout, source: ModelSource) -> str:
    example = rollout.examples(None)[-1]
    mask = (0,) * len(example.prompt_ids) + example.response_mask
    pairs, text = zip(mask, example.prompt_ids + example.response_ids, strict=True), ""
    for is_trained, run in groupby(pairs, lambda pair: pair[0]):
        part = readable(source, [token for _, token in run], follows=bool(text))
        part = _shortened(part, _SHOWN_CHARS // 2)
        text += f"[[{part}]]" if is_trained else part
    return text


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} ... {text[-most // 2 :]}"


def _of_reward(config: Config) -> dict[str, str]:
    model, judge, facts = config.reward_model, config.judge, {}
    if model.path:
        parameters = reward_model_parameters(config)
        where = "a whole copy beside each trainer"
        if model.workers:
            where = f"on {model.workers} device{'s' * (model.workers > 1)} of its own"
        facts["scorer"] = f"{model.path}: {parameters / 1e6:,.1f}M parameters; {where}"
    if judge.url:
        facts["judge"] = f"{judge.model} at {judge.url}; up to {judge.concurrency} requests at once"
    return facts


def _trial_verdict(config: Config, values: Sequence[float]) -> str:
    """`values` are the trial responses' rewards, in which a reward model has no part."""
    ends = " to ".join(dict.fromkeys(f"{value:g}" for value in (min(values), max(values))))
    tried = f"runs, and gives {ends} on trial responses"
    if not config.is_scored:
        return "none, so every response scores 0"
    if not config.has_reward:
        return "the agent's own, which was not run"
    if not config.reward_model.path:
        return tried
    if config.reward.functions or config.judge.url:
        return f"{tried}, without the reward model"
    return "the reward model's config and tokenizer fit the rows; its weights were not read"


def _of_memory(plan: Plan, placement: Placement) -> dict[str, str]:
    config, estimate, free = plan.config, placement.estimate, placement.hardware.free
    update, sampling, is_colocated = estimate.update, estimate.sampling, config.cluster.colocate
    tokens = f"{update.tokens:,} tokens{' with recomputation' if update.recomputes else ''}"
    phases = {
        "in an update": (
            update.total,
            {
                "for weights, gradients and optimizer": update.state,
                "gathered": update.gathered,
                f"for {tokens}": update.activations,
            },
        ),
        "in a hand-over": (estimate.hand_over, {}),
        "while sampling" if is_colocated else "on a sampler's device": (
            sampling.total,
            {
                "left by the trainer": sampling.resting if is_colocated else 0,
                "of weights": sampling.weights,
                "of KV cache": sampling.cache,
            },
        ),
    }
    each = " a rank" if config.cluster.runtime != "local" else ""
    lines = [f"about {_size(estimate.peak)} of {_size(free)} free{each}"]
    for name, (total, parts) in phases.items():
        if total > (0 if parts else sampling.resting):  # a hand-over may copy nothing
            listed = ", ".join(f"{_size(size)} {what}" for what, size in parts.items() if size)
            lines.append(f"{_size(total)} {name}{': ' * bool(listed)}{listed}")
    if estimate.peak > free:
        lines.append(f"This does not fit. {_fix(plan, placement)}")
    return {"memory": f"\n{'':<7}".join(lines)}


def _fix(plan: Plan, placement: Placement) -> str:
    if changes := find_fit(plan, placement):
        typed = (f"{key}={json.dumps(value).strip(chr(34))}" for key, value in changes.items())
        return f"To fit, set {' '.join(typed)}"
    config, is_host = plan.config, placement.hardware.device.type == "cpu"
    fixes = ["use a smaller model or shorter sequences"]
    if plan.algorithm and not config.model.lora_rank:
        fixes.append("set model.lora_rank or optim.name=sgd")
    if is_host:
        fixes.append("plan for accelerators with --dry-run and cluster.device_gb")
    where = "here" if is_host else f"on up to {MOST_TRAINERS:,} such devices"
    return f"No layout leaves room {where}: {', or '.join(fixes)}."


def _size(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{math.ceil(size / 2**20)} MiB"


def describe_best(folder: RunFolder) -> Iterator[str]:
    """For the end of a run."""
    if not (best := folder.info.get("best")):
        return
    metric, step, value, leader = (best[key] for key in ("metric", "step", "value", "leader"))
    if not step:
        yield f"No checkpoint is the best, because no saved step has a finite {metric}."
        return
    score = "by earlier settings" if value is None else f"with {metric} {value:.4g}"
    if step == folder.info["finished_step"]:
        yield f"The best checkpoint is the last, step {step}, {score}."
    else:
        words = ["baton", "export", "--best", str(folder.path), str(folder.path / "best-model")]
        yield f"The best checkpoint is step {step}, {score}. To export it: {shlex.join(words)}"
    if leader:
        who = f"Step {leader['step']}, which has no checkpoint here,"
        who = who if leader["step"] else "The model that the run began with"
        how = "as well" if leader["value"] == value else "better"
        yield f"{who} did {how}, with {leader['value']:.4g}."


def describe_results(results: EvalResults, samples: int) -> Iterator[str]:
    by_source, rows = results.estimates(), [_HEADER]
    for source, (prompts, estimates) in by_source.items():
        if source is not None and len(by_source) == 2 and prompts == by_source[None][0]:
            continue  # it is the only one
        # Escaped, so that a data file cannot send control codes to the terminal.
        label = ("all" if source is None else repr(source)[1:-1]), f"{prompts:,}"
        rows += [] if estimates else [(*label, "none scored", "", "")]
        for name, (value, interval) in estimates.items():
            bounds = "{:.3f} to {:.3f}".format(*interval) if interval else ""
            rows.append((*label, name.replace("/", " "), f"{value:.3f}", bounds))
            label = "", ""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, "<><><", widths, strict=True)
        yield "  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip()
    metrics = results.metrics()
    if failed := metrics["val/reward/failed"]:
        left_out = metrics["val/reward/left_out"]
        yield (
            f"{failed:,} of {metrics['val/response/count']:,} rewards failed: "
            f"{failed - left_out:,} count as wrong, and {left_out:,} are left out as outages."
        )
    if cut_off := metrics["val/response/cut_off"]:
        yield f"{cut_off:.1%} of the responses were cut off at rollout.max_response_tokens."
    if not results.has_verdicts:
        yield (
            "There is no pass@k or majority@k, because the reward does not say which responses "
            "are right. Have it return acc beside score, or set eval.pass_reward."
        )
    elif samples > 1 and not results.has_answers:
        yield "There is no majority@k, because the reward returns no answer to vote on as pred."
