"""Every kind of sampler gets the whole of a model with stored buffers, experts or a tower."""

from pathlib import Path

import published
import pytest
import tiny
import torch

pytestmark = pytest.mark.usefixtures("on_cpu")

SETTINGS = {"optim.name": "sgd", "optim.lr": 0.05, "algorithm.kl_coef": 0.1}
SETTINGS |= {"rollout.max_response_tokens": 4, "sync.bucket_mb": 0.1}
LORA = {"model.lora_rank": 3, "model.lora_targets": ["all-linear", "experts"], "optim.lr": 0.5}
RAY = {"cluster.runtime": "ray", "cluster.address": "local"}
APART = RAY | {"cluster.colocate": False, "cluster.samplers": 1}
SHARDED = RAY | {"cluster.trainers": 2, "cluster.shard_size": 2}


def engine(name):
    path = Path(__file__).with_name("own_engine.py")
    return {"rollout.engine": f"{path}:{name}", "rollout.engine_kwargs.devices": 1}


def assert_samples_the_policy(result):
    first, last = result.metrics
    assert abs(first["kl/mean"]) < 1e-6  # the reference is the whole model too
    assert last["kl/mean"] > 1e-4  # so older weights would show
    assert max(first["logprob_gap/max"], last["logprob_gap/max"]) < 1e-4


@pytest.mark.parametrize("name", ["Engine", "WholeEngine"])
def test_own_engine_gets_buffers_only_if_it_takes_them(run, tmp_path, capsys, name):
    net = tiny.model("glm4_moe", **tiny.GROUPED, first_k_dense_replace=0)
    result = run(SETTINGS | engine(name) | {"model.path": tiny.save(tmp_path, net)})
    assert_samples_the_policy(result)
    assert ("has no load_buffers" in capsys.readouterr().err) == (name == "Engine")


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("model", "method", "layout"),
    [
        ("gemma4_moe", {}, APART),
        ("gemma4_moe", LORA, APART | SHARDED),
        (
            "glm4_moe",
            LORA,
            APART | SHARDED | engine("WholeEngine") | {"cluster.expert_parallel": 2},
        ),
        ("gemma4_moe", {}, SHARDED | engine("WholeEngine")),
    ],
    ids=["apart", "sharded adapter", "split experts' adapter", "engine beside shards"],
)
def test_layout_gives_the_local_run(run, tmp_path, model, method, layout):
    settings = SETTINGS | method | {"model.path": tiny.save(tmp_path, published.build(model))}
    result = run(settings | layout)
    assert_samples_the_policy(result)
    torch.testing.assert_close(result.weights, run(settings).weights, atol=1e-4, rtol=0)
