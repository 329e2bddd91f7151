"""Whole runs in bfloat16, whose separate samplers get only the weights that have changed."""

from pathlib import Path

import injection
import pytest

import baton
from baton.controller.ray import connect

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("on_cpu")]

APART = {"cluster.runtime": "ray", "cluster.colocate": False, "cluster.samplers": 1}
APART |= {"model.dtype": "bfloat16"}
SMALL = APART | {"optim.lr": 1e-5, "sync.bucket_mb": 0.004}


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with connect("local"):
        yield


@pytest.mark.timeout(900)
def test_a_real_models_step_moves_a_tenth_of_the_bytes_at_most(run, monkeypatch):
    moved = injection.record_bytes_of_each_sync(monkeypatch, check=True)
    settings = {"model.path": "HuggingFaceTB/SmolLM2-135M-Instruct", "optim.lr": 1e-6}
    result = run(APART | settings | {"train.steps": 6})
    assert all(line["optim/grad_norm"] > 0 for line in result.metrics)
    whole, *steps = moved
    print(f"Of {whole} bytes:", ", ".join(f"{each / whole:.2%}" for each in steps))
    assert [line["samplers/sync_bytes"] for line in result.metrics] == steps
    assert whole == 2 * 134_515_008 and len(steps) == 6
    assert whole / 1000 < min(steps) <= max(steps) <= whole / 10


@pytest.mark.parametrize(
    "layout",
    [{"cluster.shard_size": 1}, {"cluster.shard_size": 2, "cluster.tensor_parallel": 2}],
    ids=["copies", "tensor parallel"],
)
def test_two_trainers_share_the_deltas(run, monkeypatch, layout):
    moved = injection.record_bytes_of_each_sync(monkeypatch, check=True)
    run(SMALL | layout | {"cluster.trainers": 2, "train.steps": 3})
    assert len(moved) == 4 and max(moved[1:]) < moved[0] / 2


def test_an_engine_gives_the_run_of_full_copies(run, monkeypatch):
    moved = injection.record_bytes_of_each_sync(monkeypatch, check=False)
    engine = f"{Path(__file__).with_name('own_engine.py')}:Engine"
    settings = SMALL | {"rollout.engine": engine, "rollout.engine_kwargs.devices": 1}
    with_deltas, without = (run(settings | {"sync.delta_mb": room}) for room in (None, 0))
    assert max(moved[1:3]) < moved[0] / 2 and moved[3:] == [moved[0]] * 3
    for step in (1, 2):
        assert with_deltas.rollouts(step) == without.rollouts(step)


def test_a_sampler_follows_a_session_back_to_a_checkpoint(model_path, tmp_path, monkeypatch):
    moved = injection.record_bytes_of_each_sync(monkeypatch, check=True)
    with baton.Session(SMALL | {"model.path": model_path}) as session:
        session.save(tmp_path / "start")
        for lr in (1e-5, 1e-2):
            (group,) = session.sample(["Say 1."], n=2, max_tokens=4)
            session.forward_backward(group, [1.0, -1.0])
            session.optim_step(lr=lr)
        session.sample(["Say 1."], max_tokens=1)
        session.load(tmp_path / "start")
        session.sample(["Say 1."], max_tokens=1)
    assert len(moved) == 4 and moved[1] < moved[0] / 2 < min(moved[2:])
