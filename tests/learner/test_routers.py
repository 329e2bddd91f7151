"""The z-loss, replay of the learner's own routing, the experts' bias and frozen routers."""

import copy

import mixtures
import on_ranks
import parts
import pytest
import reference
import routed
import tiny
import torch

from baton.parallel.mesh import ParallelSizes
from baton.workers.shares import share_out

SMALL = {"micro_batch_tokens": 24, "recompute": True}
SGD = {"name": "sgd", "lr": 0.5}
SPLIT = [ParallelSizes(), *(ParallelSizes(**{axis: 2}) for axis in ParallelSizes._fields)]
LAYOUTS = [None, *(pytest.param(each, marks=pytest.mark.slow, id=str(each)) for each in SPLIT)]


@pytest.fixture
def train(request, tmp_path):
    """One step with these updates: on one rank if `parallel` is None, and else on two."""

    def train(net, parallel, updates, **settings):
        settings["path"] = tiny.save(tmp_path, net)
        if parallel is None:
            return on_ranks.train(1, steps=[[[batch] for batch in updates]], **settings)
        ranks = 2 // parallel.model_parallel
        steps = [[share_out(batch, ranks, 100, lambda _: True) for batch in updates]]
        on = request.getfixturevalue("on")
        return on(2, on_ranks.train, steps=steps, parallel=parallel, **settings)[1]

    return train


@torch.no_grad()
def descend(model, gradients):
    for name, gradient in gradients.items():
        model.get_parameter(name).sub_(SGD["lr"] * gradient)


def assert_z_loss(train, kind, parallel, **settings):
    model = mixtures.model(kind)
    batch = parts.batch(model)
    expected, loss = reference.gradients(model, batch), routed.z_loss(model, batch)
    (0.2 * loss + 0.3 * routed.balance(model, batch)[0]).backward()
    expected |= {n: w.grad for n, w in model.named_parameters() if w.grad is not None}
    coefs = {"router_z_loss_coef": 0.2, "router_loss_coef": 0.3}
    result = train(model, parallel, [batch], **coefs, **settings)
    reference.assert_same(result["gradients"][0], expected)
    assert result["metrics"][0]["policy/router_z_loss"] == pytest.approx(loss.item(), rel=1e-4)


@pytest.mark.parametrize("kind", mixtures.kinds("gemma4_text"))
def test_z_loss_of_each_family(train, kind):
    assert_z_loss(train, kind, None)


@pytest.mark.parametrize("parallel", LAYOUTS)
def test_z_loss_in_each_layout(train, parallel):
    assert_z_loss(train, "qwen3_moe", parallel, **SMALL)


@pytest.mark.parametrize(("parallel", "settings"), [(None, {}), (None, SMALL)], ids=str)
def test_later_updates_take_the_experts_of_the_first_weights(train, parallel, settings):
    first = mixtures.model("mixtral")
    batch = [e for e in parts.batch(first) if e.advantage]
    updates = [batch[:4], batch[4:]]
    settings = {**settings, "optim": SGD, "epochs_per_step": 2, "replay_own_routing": True}
    found = train(first, parallel, updates, **settings)["gradients"]
    forced, free = routed.force_as_in(copy.deepcopy(first), first), copy.deepcopy(first)
    for own, examples in zip(found, updates * 2, strict=True):
        old = [torch.tensor(e.sampler_logprobs) for e in examples]
        free.load_state_dict(forced.state_dict())
        reference.assert_same(own, expected := reference.gradients(forced, examples, old=old), 1e-3)
        descend(forced, expected)
    with pytest.raises(AssertionError, match="is off by"):
        reference.assert_same(own, reference.gradients(free, examples, old=old), 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("parallel", SPLIT, ids=str)
def test_own_routing_on_two_ranks(train, parallel):
    test_later_updates_take_the_experts_of_the_first_weights(train, parallel, SMALL)


def test_own_routing_still_compares_the_samplers(train):
    model = mixtures.model("mixtral")
    batch = [
        e._replace(routes=routed.stored(routed.by_token(e.prompt_ids + e.response_ids[:-1], 2)))
        for e in parts.batch(model)
    ]
    result = train(model, None, [batch], epochs_per_step=2, replay_own_routing=True)
    reference.assert_same(result["gradients"][0], reference.gradients(model, batch))
    assert result["metrics"][0]["routing/tokens_differ"] > 0.5


@pytest.mark.parametrize("parallel", LAYOUTS)
def test_each_update_moves_the_bias_towards_an_even_load(train, parallel):
    model = copy.deepcopy(mixtures.model("glm4_moe"))
    updates = [parts.batch(model)[:5], parts.batch(model)[5:]]
    settings = {"optim": {"name": "sgd", "lr": 1e-12}, "router_bias_rate": 0.05, **SMALL}
    result = train(model, parallel, updates, **settings)
    biases = {name: b for name, b in model.named_buffers() if name.endswith("correction_bias")}
    for batch in updates:
        for bias, load in zip(biases.values(), routed.balance(model, batch)[1], strict=True):
            bias += 0.05 * (load.float().mean() - load).sign()
    torch.testing.assert_close({name: result["buffers"][name] for name in biases}, biases)


@pytest.mark.parametrize("parallel", LAYOUTS)
def test_frozen_routers_leave_the_other_gradients(train, parallel):
    model = mixtures.model("qwen3_next")
    batch = parts.batch(model)
    expected = reference.gradients(model, batch)
    frozen = [name for name in expected if name.endswith("gate.weight")]
    assert any("shared_expert_gate" in name for name in frozen)
    result = train(model, parallel, [batch], model={"freeze_routers": True}, optim=SGD)
    reference.assert_same(
        result["gradients"][0], {n: expected[n] for n in expected.keys() - frozen}
    )
    assert all(result["sampler"][name].equal(model.get_parameter(name)) for name in frozen)
