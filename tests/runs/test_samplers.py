"""Whole runs whose samplers have processes of their own."""

import asyncio
import itertools
import os
import signal
from pathlib import Path

import pytest
import torch

from baton.controller.ray import connect
from baton.controller.ray.runtime import RayRuntime
from baton.errors import TrainingError
from baton.runner.sampling import SamplerWorker
from baton.sync.transfer import Channel
from baton.workers.group import GroupLearner
from baton.workers.router import Router

APART = {"cluster.runtime": "ray", "cluster.colocate": False, "cluster.samplers": 2}
COLOCATED = {"cluster.runtime": "ray", "cluster.trainers": 2, "train.offload": True}
SGD = {"optim.name": "sgd", "optim.lr": 0.05}


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with connect("local"):
        yield


@pytest.fixture
def samplers(monkeypatch):
    """The process id of each sampler's group, in the order of their starts."""
    found, start = {}, RayRuntime.group

    def group(self, pool, cls, **options):
        started = start(self, pool, cls, **options)
        if cls is SamplerWorker:
            found[started] = started._ranks.identities[0].pid
        return started

    monkeypatch.setattr(RayRuntime, "group", group)
    return found


def kill_in_generation(monkeypatch, samplers, when):
    """Kill the sampler that gets the n-th share of requests, for each n of `when`."""
    serve, shares = Router._serve, itertools.count()

    async def killing(self, server, share):
        if next(shares) in when:
            os.kill(samplers[server.group], signal.SIGKILL)
        await serve(self, server, share)

    monkeypatch.setattr(Router, "_serve", killing)


def responses(result):
    steps = range(1, len(result.metrics) + 1)
    return [(row["id"], row["response_ids"]) for step in steps for row in result.rollouts(step)]


@pytest.mark.cluster
def test_samplers_killed_in_generation_and_in_a_hand_over_cost_nothing(
    run, samplers, monkeypatch, capsys
):
    settings = SGD | {"train.steps": 5}
    local, fill, transfers = run(settings), Channel.carry, itertools.count()

    async def killing(self, plan, roll):
        if next(transfers) == 3:  # the only one left, so the hand-over waits for a replacement
            pid = samplers[roll.replicas[0]]
            asyncio.get_running_loop().call_later(0.05, os.kill, pid, signal.SIGKILL)
        return await fill(self, plan, roll)

    monkeypatch.setattr(Channel, "carry", killing)
    kill_in_generation(monkeypatch, samplers, {2})
    result = run(settings | APART | {"sync.bucket_mb": 0.0002})  # some hundreds of buckets
    assert responses(result) == responses(local)
    warned = capsys.readouterr().err
    assert warned.count("take over its requests") == 2 and "trainers again" not in warned
    assert [line["samplers/serving"] for line in result.metrics[:2]] == [2, 1]


@pytest.mark.cluster
def test_only_sampler_is_replaced_within_the_step(run, samplers, monkeypatch):
    settings = SGD | {"train.steps": 3}
    local = run(settings)
    kill_in_generation(monkeypatch, samplers, {1})
    assert responses(run(settings | APART | {"cluster.samplers": 1})) == responses(local)
    assert len(samplers) == 2


@pytest.mark.cluster
def test_samplers_that_keep_dying_end_the_run(run, samplers, monkeypatch):
    kill_in_generation(monkeypatch, samplers, range(99))
    with pytest.raises(TrainingError, match=r"All samplers are lost.*SamplerWorker .* died"):
        run(APART | {"cluster.samplers": 1, "cluster.max_restarts": 1})
    assert len(samplers) == 2


@pytest.mark.cluster
def test_replacement_joins_while_training_goes_on(run, samplers, monkeypatch):
    serving, resume = [], Router.resume

    def counting(self, servers):
        serving.append(len(servers))
        if serving[-3:] == [1, 2, 2]:
            signal.raise_signal(signal.SIGTERM)
        resume(self, servers)

    monkeypatch.setattr(Router, "resume", counting)
    kill_in_generation(monkeypatch, samplers, {2})
    with pytest.raises(SystemExit):
        run(SGD | APART | {"train.steps": 3000, "optim.lr": 1e-4, "rollout.max_lag": 1})
    assert serving[0] == 2 and serving.count(1) > 1


@pytest.mark.cluster
def test_with_lag_both_sides_work_at_once_and_the_reward_rises(run, monkeypatch):
    events, step, take_back = [], GroupLearner.step, Router._take_back

    async def watched(self, *arguments):
        events.append("(")
        metrics = await step(self, *arguments)
        events.append(")")
        return metrics

    monkeypatch.setattr(GroupLearner, "step", watched)
    monkeypatch.setattr(Router, "_take_back", lambda *a: (events.append("."), take_back(*a)))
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
