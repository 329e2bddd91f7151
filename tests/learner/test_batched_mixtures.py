"""Routing replay and the routers' loss for the mixtures of the batched path."""

import copy
import functools
from dataclasses import replace
from unittest.mock import patch

import on_ranks
import parts
import pytest
import reference
import routed
import shrinking
import tiny
import torch
from parts import Rig

from baton.config import TrainConfig
from baton.learner import Learner
from baton.model import Policy
from baton.model.architectures.batched_mixtures import BATCHED_ROUTERS
from baton.sampler.batched import BatchedRunner

KINDS = [pytest.param(k, marks=[pytest.mark.slow] * (k != "deepseek_v4")) for k in BATCHED_ROUTERS]
SMALL = {"micro_batch_tokens": 40, "recompute": True}


@functools.cache
def mixture(kind):
    """With two routers that choose by their scores."""
    learnt = "moe" if kind == "deepseek_v4" else "sparse"
    own = {"mlp_layer_types": [learnt] * 2, "num_key_value_heads": 1 if learnt == "moe" else 4}
    return shrinking.build(kind, shrinking.WIDE_WINDOWS | own)


@functools.cache
def forced_batch(kind):
    """Examples with choices that no router would make, and the gradient under those."""
    forced = copy.deepcopy(mixture(kind))
    forced, routers, experts = routed.force_in_router(forced)
    batch = []
    for e in parts.batch(forced):
        choices = routed.by_token(e.prompt_ids + e.response_ids[:-1], routers, experts)
        batch.append(e._replace(routes=routed.stored(choices)))
    return batch, reference.gradients(forced, batch)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("train", [{}, SMALL], ids=str)
def test_replay_weighs_as_the_family_does(kind, train):
    batch, expected = forced_batch(kind)
    rig = Rig(mixture(kind), fast=False, replay_routing=True, **train)
    reference.assert_same(rig.gradient(batch), expected)
    assert rig.metrics["routing/tokens_differ"] > 0.8


@pytest.mark.slow
def test_replay_on_two_ranks_with_uneven_shares(on, tmp_path):
    batch, expected = forced_batch("deepseek_v4")
    path, steps = tiny.save(tmp_path, mixture("deepseek_v4")), [[[batch[:2], batch[2:]]]]
    result = on(2, on_ranks.train, path=path, steps=steps, replay_routing=True, **SMALL)[1]
    reference.assert_same(result["gradients"][0], expected)


@pytest.mark.parametrize("kind", KINDS)
def test_sampler_tells_the_choices_of_a_whole_pass_also_over_a_pause(kind):
    model, prompts = mixture(kind), [[5, 6, 7], [5, 6, 7], [9, 8, 7], [4] * 6, [11]]
    requests = [parts.request(prompt, n, 4 + n) for n, prompt in enumerate(prompts)]
    requests = [replace(each, wants_routes=n != 2) for n, each in enumerate(requests)]
    turns = iter([True, True, False])  # whether the sequences may grow
    with patch.object(BatchedRunner, "grow", lambda _: next(turns, True)):
        done = parts.sample(Policy(copy.deepcopy(model)), requests, 2**20)
    assert not done[2].routes
    for n in (0, 1, 3, 4):
        expected = routed.choices(model, [*prompts[n], *done[n].token_ids[:-1]])
        found = torch.frombuffer(bytearray(done[n].routes), dtype=torch.int16).view_as(expected)
        assert torch.equal(found.sort().values.long(), expected.sort().values)


@pytest.mark.slow
def test_balancing_loss_is_that_of_each_sequence_alone():
    model = copy.deepcopy(mixture("deepseek_v32"))
    batch = parts.batch(model)
    expected, (loss, _) = reference.gradients(model, batch), routed.balance(model, batch)
    (0.3 * loss).backward()
    expected |= {name: w.grad for name, w in model.named_parameters() if w.grad is not None}
    rig = Rig(mixture("deepseek_v32"), fast=False)
    objective = replace(rig.learner._objective, router_coef=0.3)
    rig.learner = Learner(rig.policy, rig.optimizer, objective, TrainConfig(**SMALL))
    reference.assert_same(rig.gradient(batch), expected)
