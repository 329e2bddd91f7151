"""Each family's routers and experts: replay, the balancing loss, load, and every layout."""

import copy
from dataclasses import replace

import mixtures
import on_ranks
import parts
import pytest
import reference
import routed
import tiny
import torch
from parts import Rig

from baton.config import ModelConfig, TrainConfig
from baton.errors import ConfigError
from baton.learner import Learner
from baton.model import ModelSource
from baton.parallel.mesh import ParallelSizes
from baton.parallel.plan import ShardingPlan
from baton.workers.shares import share_out

SMALL = {"micro_batch_tokens": 24, "recompute": True}
COEF = 0.3
TENSOR, SEQUENCE, EXPERT = (ParallelSizes(**{axis: 2}) for axis in ParallelSizes._fields)


def balanced(model, batch):
    """The gradient with the routers' loss, and the metrics that go with it."""
    expected = reference.gradients(model, batch)
    loss, load = routed.balance(model, batch)
    (COEF * loss).backward()
    expected |= {n: w.grad for n, w in model.named_parameters() if w.grad is not None}
    shares = load / load.sum(1, keepdim=True)
    busiest = shares.max(1).values * load.shape[1]
    metrics = {
        "policy/router_loss": loss.item(),
        "routing/load_max": busiest.max().item(),
        "routing/load_max_mean": busiest.mean().item(),
        "routing/idle_experts": (load == 0).float().mean().item(),
        "expert_load/1/2": shares[1, 2].item(),
    }
    return expected, pytest.approx(metrics, rel=1e-4), list(metrics)


def train(on, path, parallel, batch, **settings):
    shares = share_out(batch, 2 // parallel.model_parallel, 100, lambda _: True)
    return on(2, on_ranks.train, path=path, steps=[[shares]], parallel=parallel, **settings)[1]


@pytest.mark.parametrize("kind", mixtures.kinds("gpt_oss", "nemotron_h", "gemma4_text"))
def test_replay_weighs_as_the_family_does(kind):
    forced, routers, experts = routed.force_in_router(copy.deepcopy(mixtures.model(kind)))
    batch = []
    for e in parts.batch(forced):
        choices = routed.by_token(e.prompt_ids + e.response_ids[:-1], routers, experts)
        batch.append(e._replace(routes=routed.stored(choices)))
    rig = Rig(mixtures.model(kind), replay_routing=True, **SMALL)
    reference.assert_same(rig.gradient(batch), reference.gradients(forced, batch))
    assert rig.metrics["routing/tokens_differ"] > 0.8


@pytest.mark.parametrize("kind", mixtures.kinds("deepseek_v3"))
def test_balancing_loss_and_load_are_those_of_each_sequence_alone(kind):
    model = mixtures.model(kind)
    batch = parts.batch(model)
    expected, metrics, names = balanced(model, batch)
    for settings in ({}, SMALL):
        rig = Rig(model, **settings)
        objective = replace(rig.learner._objective, router_coef=COEF)
        rig.learner = Learner(rig.policy, rig.optimizer, objective, TrainConfig(**settings))
        reference.assert_same(rig.gradient(batch), expected)
        assert {name: rig.metrics[name] for name in names} == metrics


def test_load_is_of_one_step_and_lists_few_experts():
    model = mixtures.model("mixtral")
    batch = [e for e in parts.batch(model) if e.advantage]
    rig = Rig(model, optim={"lr": 1e-9}, max_expert_metrics=7)
    rig.gradient(batch)
    rig.gradient(batch[:1])
    load = routed.balance(model, batch[:1])[1]
    assert rig.metrics["routing/load_max"] == pytest.approx(4 * load.max() / load[0].sum())
    assert not any(name.startswith(("expert_load", "policy/router")) for name in rig.metrics)


def test_balancing_loss_and_replay_are_refused_off_the_fast_path():
    rig = Rig(mixtures.model("mixtral"), fast=False)
    objective = replace(rig.learner._objective, router_coef=COEF)
    with pytest.raises(ConfigError, match="router_loss_coef"):
        Learner(rig.policy, rig.optimizer, objective, TrainConfig())
    with pytest.raises(ConfigError, match="replay_routing"):
        Rig(mixtures.model("mixtral"), fast=False, replay_routing=True)


@pytest.mark.slow
@pytest.mark.parametrize("parallel", [EXPERT, TENSOR, SEQUENCE], ids=str)
@pytest.mark.parametrize("kind", mixtures.SETTINGS)
def test_two_ranks_equal_the_reference(on, tmp_path, kind, parallel):
    model = mixtures.model(kind)
    assert not ShardingPlan(model, parallel).why_not()
    batch = parts.batch(model)
    expected, metrics, names = balanced(model, batch)
    result = train(on, tiny.save(tmp_path, model), parallel, batch, router_loss_coef=COEF, **SMALL)
    reference.assert_same(result["gradients"][0], expected)
    assert {name: result["metrics"][0][name] for name in names} == metrics


@pytest.mark.parametrize(
    ("kind", "parallel"),
    [
        ("gpt_oss", EXPERT),
        pytest.param("gpt_oss", TENSOR, marks=pytest.mark.slow),
        pytest.param("nemotron_h", ParallelSizes(), marks=pytest.mark.slow),
        pytest.param("deepseek_v3", TENSOR, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_adapter_on_experts_on_two_ranks(on, tmp_path, kind, parallel):
    """In the second update, where A has a gradient too."""
    path, batch = tiny.save(tmp_path, mixtures.model(kind)), parts.batch(mixtures.model(kind))
    settings = {"model": {"lora_rank": 3, "lora_targets": ["all-linear", "experts"]}, "path": path}
    settings |= {"optim": {"name": "sgd", "lr": 0.05}, "epochs_per_step": 2, **SMALL}
    found = train(on, parallel=parallel, batch=batch, **settings)
    expected = on_ranks.train(1, steps=[[[batch]]], **settings)
    assert all(g.any() for name, g in expected["gradients"][1].items() if ".experts." in name)
    reference.assert_same(found["gradients"][1], expected["gradients"][1])
    torch.testing.assert_close(found["sampler"], expected["sampler"], atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2, "lora_targets": ["experts"]}], ids=str)
def test_router_stays_in_float32_on_two_ranks(on, tmp_path, lora):
    """Rounded to bfloat16, its rows would all be the same, and so would the scores."""
    model = copy.deepcopy(mixtures.model("glm4_moe"))
    for name, tensor in model.state_dict().items():
        if name.endswith(".gate.weight"):
            tensor.copy_(tensor[0].bfloat16() * (1 + 1e-3 * torch.rand_like(tensor)))
        elif name.endswith("correction_bias"):
            tensor.zero_()
    settings = {"path": tiny.save(tmp_path, model), "dtype": torch.bfloat16, "model": lora}
    batch = [e._replace(sampler_logprobs=()) for e in parts.batch(model)]
    found = train(on, parallel=EXPERT, batch=batch, **settings)
    source = ModelSource.open(ModelConfig(path=settings["path"]))
    router = source.load(torch.bfloat16, torch.device("cpu")).model.layers[1].mlp.gate.weight
    if router.dtype != torch.float32:
        pytest.skip("this release of transformers rounds the router itself")
    assert found["metrics"][0]["routing/idle_experts"] < 0.3
    own = found["sampler"]["model.layers.1.mlp.gate.weight"]
    torch.testing.assert_close(own, router, atol=0 if lora else 1e-4, rtol=0)
