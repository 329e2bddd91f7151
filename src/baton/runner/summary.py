"""What a run is about to do, in lines for a person."""

import math

from baton.device.hardware import Hardware
from baton.device.sizes import tuning
from baton.learner.budget import Budget
from baton.learner.optimizer import state_bytes
from baton.model.architectures import why_not_fast
from baton.model.layers import gathered_bytes
from baton.records import Rollout, StopReason
from baton.rewards import Scorer
from baton.runner.placement import Placement, place
from baton.runner.plan import Plan


def preview(plan: Plan) -> Placement:
    """Without a cluster to ask: as if all trainers were on one node, with devices like this one."""
    trainers = plan.config.cluster.trainers
    return place(plan, [Hardware.here(plan.config.model.dtype)] * trainers, [0] * trainers)


def summarise(plan: Plan, placement: Placement) -> dict[str, str]:
    config, per_step = plan.config, plan.prompts_per_step
    responses, updates = per_step * config.rollout.group_size, config.train.updates_per_step
    path = "plain" if why_not_fast(plan.source.config) else "fast"
    cluster = {} if config.cluster.runtime == "local" else {"ranks": _cluster(plan, placement)}
    if config.rollout.engine != "native" or config.rollout.max_lag or not config.cluster.colocate:
        cluster["sample"] = _sampling(plan)
    return {
        "model": f"{config.model.path}: {plan.parameters / 1e6:,.1f}M parameters, "
        f"{placement.hardware}, {path} path",
        **cluster,
        "data": f"{len(plan.train):,} training and {len(plan.val):,} validation prompts of up to "
        f"{plan.longest_prompt:,} tokens; {plan.dropped:,} dropped as too long",
        "step": f"{per_step} prompts x {config.rollout.group_size} = {responses} responses of up "
        f"to {plan.max_response_tokens:,} tokens; {_count(updates, 'update')} of "
        f"{responses // updates} responses",
        "run": f"{_count(plan.steps, 'step')}, {_count(plan.steps * updates, 'update')}, "
        f"{plan.steps * per_step / len(plan.train):.3g} epochs, into {config.output_dir}",
        "memory": _memory(plan, placement, responses // updates),
    }


async def try_reward(plan: Plan, scorer: Scorer) -> str:
    """Score some rows with their own reference as the response: the first, and one per source."""
    prompts = [*plan.train, *plan.val]
    sources = {prompt.source: [prompt] for prompt in reversed(prompts) if prompt.source}
    values = []
    for sample in (prompts[:4], *sources.values()):
        scores = []
        for prompt in sample:
            text = "Hello." if prompt.answer is None else str(prompt.answer)
            ids = tuple(plan.source.tokenizer.encode(text, add_special_tokens=False))
            ones, zeros = (1,) * len(ids), (0,) * len(ids)
            trial = Rollout("0", "0", prompt, text, ids, ones, zeros, zeros, StopReason.STOP)
            scores += await scorer.score([trial] * plan.config.rollout.group_size)
        scorer.raise_if_failing(scores)
        values += [score.value for score in scores if score.value is not None]
    return f"runs, and gives {min(values):g} to {max(values):g} on trial responses"


def _cluster(plan: Plan, placement: Placement) -> str:
    trainers, size = plan.config.cluster.trainers, placement.shard_size
    copies = "one copy" if size == trainers else f"{trainers // size} copies"
    layout = f"{copies} of the model{f', sharded over {size} ranks' if size > 1 else ''}"
    return f"{_count(trainers, 'trainer')} on {_count(placement.nodes, 'node')} of Ray; {layout}"


def _sampling(plan: Plan) -> str:
    rollout, where = (
        plan.config.rollout,
        "the trainers'" if plan.config.cluster.colocate else "other",
    )
    size = f" of {rollout.tensor_parallel} devices" if rollout.tensor_parallel > 1 else ""
    lag = f"; up to {_count(rollout.max_lag, 'step')} ahead" if rollout.max_lag else ""
    return f"{_count(plan.samplers, f'{rollout.engine} sampler')}{size} on {where} devices{lag}"


def _memory(plan: Plan, placement: Placement, responses: int) -> str:
    config, cost, shard_size = plan.config, placement.cost, placement.shard_size
    dtype, free = placement.hardware.dtype, placement.hardware.free
    sizes, trainers = tuning(placement.hardware.device), config.cluster.trainers
    state = state_bytes(config.optim, plan.parameters, dtype, shard_size)
    gathered = gathered_bytes(plan.skeleton, dtype) if shard_size > 1 else 0
    budget = Budget.choose(config.train, cost, sizes, free - state - gathered, plan.longest_prompt)
    sequence = plan.longest_prompt + plan.max_response_tokens
    tokens = sequence
    if why_not_fast(plan.source.config) is None:
        tokens = max(min(budget.tokens, math.ceil(responses / trainers) * sequence), sequence)
    recompute = budget.recompute(tokens)
    vocab_size = plan.source.config.get_text_config(decoder=True).vocab_size
    activations = tokens * (cost.recomputed if recompute else cost.activations)
    activations += 4 * min(sizes.head_chunk, tokens * vocab_size)
    # The cache takes turns with gradients and activations, and shrinks where memory is short.
    whole = plan.parameters * dtype.itemsize
    handing_over = state - 4 * plan.parameters // shard_size + (whole if shard_size > 1 else 0)
    sampling = whole if config.train.offload else handing_over
    room = max(free - sampling, 0) * sizes.memory_share
    cache = min(placement.cache_bytes, max(room, sequence * cost.cache))
    peak = max(state + gathered + activations, handing_over, sampling + cache)
    if not config.cluster.colocate:
        cache = placement.cache_bytes
        peak = max(state + gathered + activations, handing_over)
    fix = "use more trainers, a smaller model, or optim.name=sgd"
    return (
        f"about {_size(peak)} of {_size(free)} free{' a rank' if trainers > 1 else ''}: "
        f"{_size(state)} for weights, gradients and optimizer, {_size(activations)} for "
        f"{tokens:,} tokens a micro-batch{' with recomputation' if recompute else ''}, "
        f"{_size(cache)} of KV cache{f' and {_size(whole)} of weights' if shard_size > 1 else ''} "
        f"{'while sampling' if config.cluster.colocate else 'on each sampler'}"
        f"{f'. This does not fit: {fix}' if peak > free else ''}"
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _size(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{math.ceil(size / 2**20)} MiB"
