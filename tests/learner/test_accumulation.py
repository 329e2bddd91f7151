"""However examples are cut into calls of `forward_backward`, the update is that of one `step`."""

import copy
from dataclasses import replace
from typing import get_args

import methods
import on_ranks
import parts
import pytest
import reference
import tiny
import torch
from parts import Rig

from baton.config import Aggregation
from baton.errors import ConfigError, TrainingError
from baton.parallel.mesh import ParallelSizes

MODEL = tiny.model(tie_word_embeddings=True)
MIXTURE = tiny.model("mixtral", num_local_experts=2, num_experts_per_tok=2)
BATCH = parts.batch(MODEL)
CUTS = [BATCH[:1], BATCH[1:4], [], BATCH[4:]]  # the first has no gradient
SGD = {"name": "sgd", "lr": 0.5}


def given(example):
    return example._replace(sampler_logprobs=(), is_stale=True)


def update(rig, *calls, **settings):
    for examples, objective in calls:
        rig.learner.forward_backward(examples, objective)
    return rig.learner.optim_step(1, **settings)


@pytest.mark.parametrize("orders", [[False] * 4, [True] * 4, [False, False, True, False]], ids=str)
@pytest.mark.parametrize("aggregation", get_args(Aggregation))
def test_cuts_change_nothing(aggregation, orders):
    one, cut = (Rig(MODEL, aggregation=aggregation, optim=SGD) for _ in range(2))
    expected = one.gradient(BATCH)
    for examples, any_order in zip(CUTS, orders, strict=True):
        cut.learner.forward_backward(examples, any_order=any_order)
        cut.learner.logprobs(BATCH[:2])
    parts.sample(cut.policy, [parts.request([5, 6])])
    assert cut.learner.optim_step(1) == pytest.approx(one.metrics, rel=1e-4, abs=1e-5)
    reference.assert_same(cut.gradients[0], expected, 1e-5)
    reference.assert_same(cut.weights(), one.weights(), 1e-5)


def test_calls_differ_in_loss_and_temperature():
    rig, cool = Rig(MODEL), parts.batch(MODEL, temperature=0.5, seed=1)
    twice = methods.objective(loss=lambda logprobs, advantages: -2 * advantages * logprobs)
    metrics = update(rig, (BATCH, None), (cool, replace(twice, temperature=0.5)))
    first = {name: g.clone() for name, g in reference.gradients(MODEL, BATCH).items()}
    second = reference.gradients(MODEL, cool, temperature=0.5)  # of as many tokens
    reference.assert_same(rig.gradients[0], {n: (first[n] + 2 * second[n]) / 2 for n in first})
    assert metrics["logprob_gap/max"] < 1e-4


@pytest.mark.parametrize(
    "correction", [{"importance": "token"}, {"importance": "sequence"}, {"bypass": "ppo_clip"}]
)
def test_given_text_has_weight_one_and_no_gap(correction):
    rig, objective = Rig(MODEL), methods.objective(**correction)
    mixed = [given(example) if index % 2 else example for index, example in enumerate(BATCH)]
    assert update(rig, (mixed, objective))["logprob_gap/max"] < 1e-4
    reference.assert_same(rig.gradients[0], reference.gradients(MODEL, BATCH))
    assert "logprob_gap/mean" not in update(rig, (list(map(given, BATCH)), objective))


def test_an_examples_old_logprobs_are_the_losss():
    old = [torch.tensor(e.sampler_logprobs) + 0.1 * (i % 3) for i, e in enumerate(BATCH)]
    batch = [
        e._replace(old_logprobs=tuple(row[torch.tensor(e.response_mask).bool()].tolist()))
        if index % 3
        else e
        for index, (e, row) in enumerate(zip(BATCH, old, strict=True))
    ]
    rig = Rig(MODEL)
    update(rig, (batch, None))
    reference.assert_same(rig.gradients[0], reference.gradients(MODEL, BATCH, old=old))


def test_lr_replaces_the_schedules_for_one_step():
    rig, one = Rig(MODEL, optim=SGD | {"lr": 9}), Rig(MODEL, optim=SGD)
    one.gradient(BATCH)
    assert update(rig, (BATCH, None), lr=0.5)["optim/lr"] == 0.5
    reference.assert_same(rig.weights(), one.weights(), 1e-5)
    assert update(rig, (list(map(given, BATCH)), None))["optim/lr"] == 9


@pytest.mark.parametrize("advantage", [1.0, 0.0])
def test_failed_check_leaves_the_weights_and_drops_the_gradient(advantage):
    rig, wrong = Rig(MODEL), parts.batch(MODEL, temperature=0.1)
    wrong = [given(wrong[0]), *wrong]
    with pytest.raises(TrainingError, match="log-probability gap"):
        update(rig, ([e._replace(advantage=advantage) for e in wrong], None))
    assert not rig.gradients
    update(rig, (BATCH, None))
    reference.assert_same(rig.gradients[0], reference.gradients(MODEL, BATCH))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": lambda logprobs: 1 / 0}, "ZeroDivisionError"),
        ({"importance": "token", "importance_normalize": True}, "at once"),
    ],
)
def test_failed_call_drops_the_whole_gradient(settings, message):
    rig = Rig(copy.deepcopy(MODEL), micro_batch_tokens=24)
    with pytest.raises(ConfigError, match=message):
        update(rig, (BATCH[:4], None), (BATCH, methods.objective(**settings)))
    update(rig, (BATCH[4:], None))
    reference.assert_same(rig.gradients[0], reference.gradients(MODEL, BATCH[4:]))


def test_calls_need_no_more_memory_than_a_step():
    one, cut = Rig(MODEL), Rig(MODEL)
    whole = parts.peak_bytes(lambda: one.learner.step(1, [BATCH]))
    assert parts.peak_bytes(lambda: update(cut, *((each, None) for each in CUTS))) <= whole


def test_bfloat16_sums_calls_in_its_masters():
    rig = Rig(copy.deepcopy(MODEL).bfloat16())
    update(rig, *((examples, None) for examples in CUTS))
    reference.assert_same(rig.gradients[0], reference.gradients(MODEL, BATCH), 0.1)


@pytest.mark.parametrize(
    ("model", "size", "layout"),
    [
        (MODEL, 2, {}),
        (MODEL, 2, {"lora_rank": 2}),
        (MODEL, 4, {"shard_size": 2}),
        (MODEL, 2, {"parallel": ParallelSizes(tensor=2)}),
        (MODEL, 2, {"parallel": ParallelSizes(sequence=2)}),
        (MIXTURE, 2, {"parallel": ParallelSizes(expert=2)}),
    ],
    ids=["fsdp", "lora", "hsdp", "tensor", "sequence", "expert"],
)
def test_gradient_survives_what_comes_between_calls_in_any_layout(
    on, tmp_path, model, size, layout
):
    settings = {"path": tiny.save(tmp_path, model), "examples": parts.batch(model), **layout}
    for whole, cut in on(size, on_ranks.whole_and_in_calls, **settings):
        reference.assert_same(cut["gradient"], whole["gradient"], 1e-5)
        assert cut["metrics"] == pytest.approx(whole["metrics"], rel=1e-4, abs=1e-5)
