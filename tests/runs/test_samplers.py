"""Whole runs whose samplers have processes of their own."""

import signal
from pathlib import Path

import injection
import pytest
import torch

from baton.controller.ray import connect
from baton.errors import TrainingError

APART = {"cluster.runtime": "ray", "cluster.colocate": False, "cluster.samplers": 2}
COLOCATED = {"cluster.runtime": "ray", "cluster.trainers": 2, "train.offload": True}
SGD = {"optim.name": "sgd", "optim.lr": 0.05}


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with connect("local"):
        yield


@pytest.fixture
def samplers(monkeypatch):
    return injection.record_samplers(monkeypatch)


def responses(result):
    steps = range(1, len(result.metrics) + 1)
    return [(row["id"], row["response_ids"]) for step in steps for row in result.rollouts(step)]


@pytest.mark.cluster
def test_samplers_killed_in_generation_and_in_a_hand_over_cost_nothing(
    run, samplers, monkeypatch, capsys
):
    settings = SGD | {"train.steps": 5}
    local = run(settings)
    # The second is the only one left, so the hand-over waits for a replacement.
    injection.kill_sampler_in_weight_sync(monkeypatch, samplers, 3)
    injection.kill_sampler_in_generation(monkeypatch, samplers, {2})
    result = run(settings | APART | {"sync.bucket_mb": 0.0002})  # some hundreds of buckets
    assert responses(result) == responses(local)
    warned = capsys.readouterr().err
    assert warned.count("take over its requests") == 2 and "trainers again" not in warned
    assert [line["samplers/serving"] for line in result.metrics[:2]] == [2, 1]


@pytest.mark.cluster
def test_only_sampler_is_replaced_within_the_step(run, samplers, monkeypatch):
    settings = SGD | {"train.steps": 3}
    local = run(settings)
    injection.kill_sampler_in_generation(monkeypatch, samplers, {1})
    assert responses(run(settings | APART | {"cluster.samplers": 1})) == responses(local)
    assert len(samplers) == 2


@pytest.mark.cluster
def test_samplers_that_keep_dying_end_the_run(run, samplers, monkeypatch):
    injection.kill_sampler_in_generation(monkeypatch, samplers, range(99))
    with pytest.raises(TrainingError, match=r"All samplers are lost.*SamplerWorker .* died"):
        run(APART | {"cluster.samplers": 1, "cluster.max_restarts": 1})
    assert len(samplers) == 2


@pytest.mark.cluster
def test_replacement_joins_while_training_goes_on(run, samplers, monkeypatch):
    serving = []

    def count(number):
        serving.append(number)
        if serving[-3:] == [1, 2, 2]:
            signal.raise_signal(signal.SIGTERM)

    injection.before_samplers_resume(monkeypatch, count)
    injection.kill_sampler_in_generation(monkeypatch, samplers, {2})
    with pytest.raises(SystemExit):
        run(SGD | APART | {"train.steps": 3000, "optim.lr": 1e-4, "rollout.max_lag": 1})
    assert serving[0] == 2 and serving.count(1) > 1


@pytest.mark.cluster
def test_with_lag_both_sides_work_at_once_and_the_reward_rises(run, monkeypatch):
    events = []
    injection.around_update(monkeypatch, lambda: events.append("("), lambda: events.append(")"))
    injection.when_a_sampler_answers(monkeypatch, lambda: events.append("."))
    result = run(
        APART
        | {"rollout.max_lag": 2, "rollout.group_size": 16, "train.steps": 30, "optim.lr": 5e-3}
        | {"reward.function": lambda response: sum(map(str.isdigit, response)) / 8}
    )
    assert "(." in "".join(events)  # responses ended during an update
    for line in result.metrics:
        versions = [v for row in result.rollouts(line["step"]) for v in row["policy_versions"]]
        assert line["step"] - 3 <= min(versions) <= max(versions) < line["step"]
        assert 0 < line["logprob_gap/max"] < 1e-3
        assert 0 <= line["time/samplers_idle"] <= 1 and 0 <= line["time/trainers_idle"] <= 1
    assert max(line["lag/max"] for line in result.metrics) == 2
    assert result.metrics[0]["reward/mean"] < 0.3 and result.metrics[-1]["reward/mean"] > 0.8


@pytest.mark.parametrize(
    ("layout", "devices"),
    [
        ({}, 1),
        pytest.param(COLOCATED, 2, marks=pytest.mark.cluster),
        pytest.param(APART | {"cluster.samplers": 1}, 2, marks=pytest.mark.cluster),
    ],
    ids=["local", "on two trainers' devices", "on two others, and lost once"],
)
def test_own_engine_gives_the_native_run(run, tmp_path, layout, devices):
    settings = SGD | {"train.steps": 3}
    fuse = {"dies_once": str(tmp_path / "died")} if "cluster.samplers" in layout else {}
    engine = {
        "rollout.engine": f"{Path(__file__).with_name('own_engine.py')}:Engine",
        "rollout.engine_kwargs": {"devices": devices, **fuse},
        "rollout.tensor_parallel": devices,
        "sync.bucket_mb": 0.01,
    }
    result, native = run(settings | engine | layout), run(settings)
    assert responses(result) == responses(native)
    torch.testing.assert_close(result.weights, native.weights)
    assert (tmp_path / "died").exists() == bool(fuse)
