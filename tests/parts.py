"""baton's learner and sampler, put together by hand for tests."""

import asyncio
import copy
import gc
import random
from functools import partial

import reference
import torch
from torch.profiler import ProfilerActivity, profile

from baton import algorithms
from baton.config import OptimConfig, TrainConfig
from baton.learner import Learner, Objective, Optimizer
from baton.model import Policy
from baton.records import Example, Request
from baton.sampler import NativeSampler

PPO = partial(algorithms.ppo, clip_low=0.2, clip_high=0.2, dual_clip=3.0)


class Rig:
    """A learner on a copy of `model`, which keeps the gradient of each update."""

    def __init__(
        self, model, fast=True, temperature=1.0, aggregation="token-mean", optim=None, loss=PPO,
        falls_back=False, kernels="auto", batched=True,
        **train,
    ):  # fmt: skip
        self.policy = Policy(
            copy.deepcopy(model), fast=fast or falls_back, batched=batched, kernels=kernels
        )
        assert self.policy.fast == fast  # or a fault in the fast path would hide behind the probe
        config = OptimConfig(**{"max_grad_norm": None, **(optim or {})})
        self.optimizer = Optimizer(self.policy.model, config, steps=100)
        weights = partial(algorithms.response_weights, aggregation=aggregation, max_length=16)
        objective = Objective(loss, weights, temperature)
        self.learner = Learner(self.policy, self.optimizer, objective, TrainConfig(**train))
        self.gradients = []
        self.optimizer.inner.register_step_pre_hook(self._keep)

    def _keep(self, *_):
        self.gradients.append({n: w.grad.clone() for n, w in self.optimizer.masters.items()})

    def gradient(self, examples):
        self.metrics = self.learner.step(1, [examples])
        return self.gradients[-1]

    def weights(self):
        return {name: weight.detach().clone() for name, weight in self.optimizer.masters.items()}


@torch.no_grad()
def example(model, prompt, response, advantage=1.0, mask=None, temperature=1.0):
    sampled = reference.logprobs(model, prompt, response, temperature).tolist()
    mask = mask or [1] * len(response)
    return Example(tuple(prompt), tuple(response), tuple(mask), tuple(sampled), advantage)


def batch(model, temperature=1.0, seed=0):
    """Uneven groups with each kind of sharing, masked spans and a zero advantage."""
    rng = random.Random(seed)

    def ids(count):
        return [rng.randrange(4, 100) for _ in range(count)]

    system, opening = ids(9), ids(3)
    first, second = system + ids(4), system + ids(7)
    rows = [
        (first, opening + ids(8), None),
        (first, opening + ids(2), None),
        (first, opening, None),
        (first, opening, None),
        (second, ids(1), None),
        (second, ids(6), [1, 1, 0, 0, 1, 0]),
        (first + opening, ids(5), None),  # a prompt that continues another's response
        (ids(1), ids(7), None),
        (system, ids(4), None),
    ]
    rng.shuffle(rows)
    advantages = [0.0] + [rng.uniform(-2, 2) for _ in rows[1:]]
    return [
        example(model, prompt, response, advantage, mask, temperature)
        for (prompt, response, mask), advantage in zip(rows, advantages, strict=True)
    ]


def request(prompt, seed=0, max_tokens=10, temperature=1.0, top_p=1.0, top_k=None, stop_ids=()):
    return Request(tuple(prompt), max_tokens, temperature, top_p, top_k, frozenset(stop_ids), seed)


def sample(policy, requests, cache_tokens=4096):
    async def run():
        sampler = NativeSampler(policy, policy.cost.full_cache(cache_tokens, 16))
        return await asyncio.gather(*map(sampler.generate, requests))

    return asyncio.run(run())


@torch.no_grad()
def assert_sampled_from(model, requests, completions):
    for asked, got in zip(requests, completions, strict=True):
        temperature = asked.temperature or 1.0
        expected = reference.logprobs(model, asked.prompt_ids, got.token_ids, temperature)
        torch.testing.assert_close(torch.tensor(got.logprobs), expected.cpu(), atol=1e-4, rtol=0)


def count_tokens(policy):
    """A list that gets the number of tokens in each forward pass."""
    passes = []
    embedding = policy.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, __: passes.append(inputs[0].numel()))
    return passes


def tree_size(sequences):
    return len({tuple(s[:n]) for s in sequences for n in range(1, len(s) + 1)})


def assert_exact(model, fast, **train):
    """Gradients and sampled log-probabilities are those of the reference. Gives the policy."""
    examples = batch(model, temperature=0.7)
    rig = Rig(model, fast, temperature=0.7, falls_back=True, **train)
    requests = [request(e.prompt_ids, seed, temperature=1.3) for seed, e in enumerate(examples)]
    assert_sampled_from(model, requests, sample(rig.policy, requests))
    expected = reference.gradients(model, examples, temperature=0.7)
    reference.assert_same(rig.gradient(examples), expected)
    return rig.policy


def long_batch(model):
    """Longer than any probe, and very uneven. Two of its prompts are worth sharing."""
    rng = random.Random(1)

    def ids(count):
        return [rng.randrange(4, 100) for _ in range(count)]

    shapes = {1: [3], 5: [45], 37: [1, 1, 1, 1], 70: [9], 83: [12, 1, 5, 7]}
    prompts = {length: ids(length) for length in shapes}
    return [
        example(model, prompts[length], ids(count), rng.uniform(-2, 2))
        for length, counts in shapes.items()
        for count in counts
    ]


def assert_exact_at_length(model, **settings):
    """Off the fast path, with rows that end early, after an update."""
    examples, rig = long_batch(model), Rig(model, False, falls_back=True, **settings)
    trained = copy.deepcopy(model)
    reference.assert_same(rig.gradient(examples), reference.gradients(model, examples))
    trained.load_state_dict(rig.policy.model.state_dict())
    requests = [request(e.prompt_ids, n, 50 - 6 * n) for n, e in enumerate(examples[:8])]
    assert_sampled_from(trained, requests, sample(rig.policy, requests, 2**20))
    return rig.policy


def peak_bytes(work):
    gc.collect()  # or earlier garbage that is freed meanwhile would lower the peak
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        work()
    events = [e for e in run.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda e: e.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak
