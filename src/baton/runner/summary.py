"""What a run is about to do, in lines for a person."""

import math

from baton.device.hardware import free_bytes
from baton.device.sizes import tuning
from baton.learner.budget import Budget
from baton.learner.optimizer import state_bytes
from baton.model.architectures import why_not_fast
from baton.records import Rollout, StopReason
from baton.rewards import Scorer
from baton.runner.plan import Plan


def summarise(plan: Plan) -> dict[str, str]:
    config, per_step = plan.config, plan.prompts_per_step
    responses, updates = per_step * config.rollout.group_size, config.train.updates_per_step
    path = "plain" if why_not_fast(plan.source.config) else "fast"
    dtype = str(plan.dtype).removeprefix("torch.")
    return {
        "model": f"{config.model.path}: {plan.parameters / 1e6:,.1f}M parameters, {dtype} on "
        f"{plan.device}, {path} path",
        "data": f"{len(plan.train):,} training and {len(plan.val):,} validation prompts of up to "
        f"{plan.longest_prompt:,} tokens; {plan.dropped:,} dropped as too long",
        "step": f"{per_step} prompts x {config.rollout.group_size} = {responses} responses of up "
        f"to {plan.max_response_tokens:,} tokens; {_count(updates, 'update')} of "
        f"{responses // updates} responses",
        "run": f"{_count(plan.steps, 'step')}, {_count(plan.steps * updates, 'update')}, "
        f"{plan.steps * per_step / len(plan.train):.3g} epochs, into {config.output_dir}",
        "memory": _memory(plan, responses // updates),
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


def _memory(plan: Plan, responses: int) -> str:
    sizes, cost, free = tuning(plan.device), plan.cost, free_bytes(plan.device)
    state = state_bytes(plan.config.optim, plan.parameters, plan.dtype)
    budget = Budget.choose(plan.config.train, cost, sizes, free - state, plan.longest_prompt)
    sequence = plan.longest_prompt + plan.max_response_tokens
    tokens = sequence
    if why_not_fast(plan.source.config) is None:
        tokens = max(min(budget.tokens, responses * sequence), sequence)
    recompute = budget.recompute(tokens)
    vocab_size = plan.source.config.get_text_config(decoder=True).vocab_size
    activations = tokens * (cost.recomputed if recompute else cost.activations)
    activations += 4 * min(sizes.head_chunk, tokens * vocab_size)
    # The cache takes turns with gradients and activations, and shrinks where memory is short.
    gradients = 4 * plan.parameters
    room = max(free - state + gradients, 0) * sizes.memory_share
    cache = min(plan.cache_bytes, max(room, sequence * cost.cache))
    peak = state + max(activations, cache - gradients)
    return (
        f"about {_size(peak)} of {_size(free)} free: {_size(state)} for weights, gradients and "
        f"optimizer, {_size(activations)} for {tokens:,} tokens a micro-batch"
        f"{' with recomputation' if recompute else ''}, {_size(cache)} of KV cache while sampling"
        + (". This does not fit: use a smaller model, or optim.name=sgd" if peak > free else "")
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _size(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{math.ceil(size / 2**20)} MiB"
