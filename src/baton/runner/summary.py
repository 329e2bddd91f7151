"""What a run is about to do, in lines for a person."""

from baton.config import Config
from baton.config.loading import read_recipe
from baton.model.architectures import why_not_fast
from baton.parallel.mesh import DP_ONLY
from baton.records import Rollout, StopReason
from baton.rewards.scorer import Scorer
from baton.runner.data_facts import data_facts
from baton.runner.layouts import parallel_of
from baton.runner.memory_facts import memory_facts
from baton.runner.overlap import could_overlap
from baton.runner.placement import Placement
from baton.runner.plan import Plan
from baton.runner.reward_facts import reward_facts, trial_verdict
from baton.tracking.files import plain


def summarise(plan: Plan, placement: Placement) -> dict[str, str]:
    config = plan.config
    path = "plain" if why_not_fast(plan.source.config) else "fast"
    facts = {
        "model": f"{config.model.path}: {plan.parameters / 1e6:,.1f}M parameters, "
        f"{placement.hardware}, {path} path"
    }
    if config.cluster.runtime != "local":
        facts["ranks"] = _cluster(plan, placement)
    if config.rollout.engine != "native" or config.rollout.max_lag or not config.cluster.colocate:
        facts["sample"] = _sampling(plan)
    if could_overlap(plan):
        why = placement.no_overlap
        facts["update"] = f"no overlap, as {why}" if why else "overlaps with sampling and scoring"
    own = {"train": _of_train, "sft": _of_sft, "eval": _of_eval}[config.command]
    return facts | own(plan) | data_facts(plan) | memory_facts(plan, placement)


def _of_train(plan: Plan) -> dict[str, str]:
    config, per_step = plan.config, plan.prompts_per_step
    responses, updates = per_step * config.rollout.group_size, config.train.updates_per_step
    epochs = config.train.epochs_per_step
    return {
        "method": _method(plan),
        **_recipe(config),
        **_of_agents(plan),
        **reward_facts(plan.config),
        "data": f"{len(plan.train):,} training and {len(plan.val):,} validation prompts of up to "
        f"{plan.longest_prompt:,} tokens; {plan.dropped:,} dropped as too long",
        "step": f"{per_step} prompts x {config.rollout.group_size} = {responses} responses of up "
        f"to {plan.max_response_tokens:,} tokens; {_count(updates * epochs, 'update')} of "
        f"{responses // updates} responses",
        "run": f"{_count(plan.steps, 'step')}, {_count(plan.steps * updates * epochs, 'update')}, "
        f"{plan.steps * per_step / len(plan.train):.3g} epochs, into {config.output_dir}",
    }


def _of_agents(plan: Plan) -> dict[str, str]:
    if not (plan.agents and plan.agents.has_turns):
        return {}
    schemas = (schema for prompt in (*plan.train, *plan.val) for schema in prompt.tools or ())
    tools = dict.fromkeys(str(schema.get("function", schema).get("name")) for schema in schemas)
    text = ", ".join(agent.name for agent in plan.agents.in_use)
    text += f"; up to {_count(plan.config.rollout.max_turns, 'turn')}"
    return {"agent": f"{text}; tools: {', '.join(tools):.200}" if tools else text}


def _of_sft(plan: Plan) -> dict[str, str]:
    rows, per_step = plan.train_conversations, plan.prompts_per_step
    tokens, adapter = sum(row.loss_tokens for row in rows), plan.companions.adapter_parameters
    return {
        "method": f"cross-entropy on assistant turns, at a rate of {plan.config.optim.lr:g}"
        f"{f'; LoRA trains {adapter:,} parameters' if adapter else ''}",
        "data": f"{len(rows):,} training and {len(plan.val_conversations):,} validation rows of "
        f"up to {plan.longest_prompt:,} tokens; {plan.dropped:,} dropped as too long",
        "step": f"{_count(per_step, 'row')}, with about {tokens * per_step // len(rows):,} loss "
        "tokens; 1 update",
        "run": f"{_count(plan.steps, 'step')}, {plan.steps * per_step / len(rows):.3g} epochs, "
        f"into {plan.config.output_dir}",
    }


def _of_eval(plan: Plan) -> dict[str, str]:
    rollout, prompts = plan.config.rollout, len(plan.val)
    how = f"at temperature {rollout.temperature:g}" if rollout.temperature else "greedy"
    if rollout.temperature:
        how += f", top-k {rollout.top_k}" if rollout.top_k else ""
        how += f", top-p {rollout.top_p:g}" if rollout.top_p < 1 else ""
    return {
        **_of_agents(plan),
        **reward_facts(plan.config),
        "data": f"{_count(prompts, 'prompt')} of up to {plan.longest_prompt:,} tokens; "
        f"{plan.dropped:,} dropped as too long",
        "eval": f"{prompts:,} x {rollout.group_size} = {prompts * rollout.group_size:,} responses "
        f"of up to {plan.max_response_tokens:,} tokens, {how}",
    }


async def try_reward(plan: Plan, scorer: Scorer) -> str:
    """Score some rows with their own reference as the response: the first, and one per source."""
    prompts = [*plan.train, *plan.val]
    sources = {prompt.source: [prompt] for prompt in reversed(prompts) if prompt.source}
    values = []
    for sample in (prompts[:4], *sources.values()):
        scores = []
        for prompt in sample:
            text = scorer.trial_response(prompt)
            ids = tuple(plan.source.tokenizer.encode(text, add_special_tokens=False))
            ones, zeros = (1,) * len(ids), (0,) * len(ids)
            trial = Rollout("0", "0", prompt, text, ids, ones, zeros, zeros, StopReason.STOP)
            scores += await scorer.score([trial] * plan.config.rollout.group_size)
        scorer.raise_if_failing(scores)
        values += [score.value for score in scores if score.value is not None and not score.error]
    return trial_verdict(plan.config, values)


def _method(plan: Plan) -> str:
    algorithm, companions = plan.config.algorithm, plan.companions
    advantage, loss = (plain(choice) for choice in (algorithm.advantage, algorithm.loss))
    parts = [f"{advantage} advantage, {loss} loss, {algorithm.aggregation}"]
    parts += [f"KL in the {algorithm.kl_in}"] if algorithm.kl_coef else []
    parts += ["dynamic sampling"] if algorithm.max_refills else []
    parts += [f"a {role} of {n / 1e6:,.1f}M" for role, n in companions.parameters.items()]
    if companions.adapter_parameters:
        parts.append(f"LoRA trains {companions.adapter_parameters:,} parameters")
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
