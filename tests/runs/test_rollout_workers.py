"""Whole runs whose episodes are played by rollout workers. tests/cluster has them on two nodes."""

import asyncio
import os
import signal
import zlib
from collections import Counter

import injection
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rewards.classifiers import save

import baton
from baton.errors import RewardError, RolloutsLostError, TrainingError

SGD = {"optim.name": "sgd", "optim.lr": 0.05, "train.prompts_per_step": 4}
WORKERS = {"cluster.runtime": "ray", "cluster.rollout_workers": 3}
APART = {"cluster.colocate": False, "cluster.samplers": 2}
ROWS = [{"prompt": f"Say {n}.", "answer": str(n)} for n in range(3)]


async def forgetful(chat):
    for turn in range(3):
        reply = await chat.generate(max_tokens=3 + turn)
        if reply.token_ids[0] % 2:
            chat.messages = chat.messages[:1]
        chat.add({"role": "user", "content": f"Try {turn}"})


def sometimes_failing(response):
    """A failure gets the step's lowest score, which another worker may have given."""
    if (number := zlib.crc32(response.encode())) % 5 == 0:
        raise ValueError
    return -number / 2**32


CASES = {
    "grpo": {"data.val": ROWS, "reward.function": sometimes_failing, "reward.max_failure_rate": 1},
    "ppo": {"recipe": "ppo", "critic.lr": 0.05},
    "remax": {"algorithm.advantage": "remax", "algorithm.max_refills": 1},
    "agent": {"rollout.agent": forgetful, "rollout.max_response_tokens": 120},
}


@pytest.fixture
def on_threads(monkeypatch):
    injection.run_ray_layouts_in_process(monkeypatch)


def assert_same(result, local):
    torch.testing.assert_close(result.weights, local.weights, atol=1e-5, rtol=0)
    for ours, theirs in zip(result.metrics, local.metrics, strict=True):
        for name in ("reward/mean", "val/reward/mean", "tokens/trained", "kl/mean"):
            assert ours.get(name) == pytest.approx(theirs.get(name), abs=1e-5)
    for step in (1, 2):
        for ours, theirs in zip(result.rollouts(step), local.rollouts(step), strict=True):
            for name in ("logprobs", "advantage"):
                assert ours.pop(name) == pytest.approx(theirs.pop(name), abs=1e-3)
            assert ours == theirs


@pytest.mark.parametrize("case", CASES)
def test_workers_give_the_local_run(run, on_threads, case):
    assert_same(run(SGD | CASES[case] | WORKERS), run(SGD | CASES[case]))


def test_reward_model_scores_what_the_workers_encode(run, on_threads, tmp_path):
    settings = SGD | {"reward_model.path": save(tmp_path, "bert", ("GOOD",), seed=1)}
    result, local = run(settings | WORKERS), run(settings)
    torch.testing.assert_close(result.weights, local.weights, atol=1e-5, rtol=0)


def test_session_samples_through_them(on_threads, model_path):
    settings = {"model.path": model_path, "rollout.agent": forgetful}
    found = []
    for more in ({}, WORKERS):
        with baton.Session(settings | more) as session:
            groups = session.sample(["Hi", "Say 12."], n=2, max_tokens=120)
        found.append([(r.prompt_ids, r.response_ids, r.messages) for g in groups for r in g])
    assert found[0] == found[1]
    assert {type(ids) for each in found[1] for ids in each} == {tuple}


def test_driver_hears_as_much_of_a_long_response_as_of_a_short_one(run, on_threads, monkeypatch):
    sizes = injection.record_bytes_through_the_driver(monkeypatch)
    for limit in (2, 200):
        sizes.append(0)
        result = run(WORKERS | {"rollout.max_response_tokens": limit, "train.steps": 1})
    assert result.metrics[0]["tokens/response"] > 400
    assert 0 < sizes[1] < 1.1 * sizes[0]


def test_lost_tokens_cost_the_steps_sampling_alone(run, on_cpu, monkeypatch, capsys):
    settings = SGD | {"recipe": "ppo"}
    whole = run(settings)
    # The second step fetches for the reference, the critic and the update, and loses each once.
    injection.lose_tokens_at_fetches(monkeypatch, {3, 5, 8})
    run(settings).assert_is(whole)
    assert capsys.readouterr().err.count("Step 2 is sampled again") == 3


def test_tokens_lost_under_overlap_leave_no_gradient(run, on_cpu, monkeypatch):
    injection.overlap_in_process(monkeypatch)
    injection.set_cpu_tile_sizes(monkeypatch, chunk_tokens=1)
    whole = run(SGD)
    assert whole.metrics[0]["time/overlap"] > 0
    injection.lose_tokens_at_fetches(monkeypatch, {1})
    run(SGD).assert_is(whole)


def test_tokens_that_are_always_lost_end_the_run_with_its_steps_saved(run, monkeypatch, tmp_path):
    injection.lose_tokens_at_fetches(monkeypatch, range(1, 99))
    with pytest.raises(RolloutsLostError):
        run({"output_dir": tmp_path})
    assert (tmp_path / "checkpoints/global_step_1").is_dir()


def test_rewards_error_on_a_worker_is_the_local_one(run, on_threads):
    with pytest.raises(RewardError, match=r"(?s)8 of 8 rewards failed.*ZeroDivisionError"):
        run(WORKERS | {"reward.function": lambda response: 1 / 0})


def test_reward_that_is_cancelled_of_itself_ends_the_run(run, on_threads):
    async def cancelled(response):
        raise asyncio.CancelledError

    with pytest.raises(TrainingError, match=r"(?s)rollout worker failed on .*CancelledError"):
        run(WORKERS | {"reward.function": cancelled})


def test_workers_that_die_together_are_held_against_a_group_once(run, on_threads, monkeypatch):
    local = run(SGD)
    injection.lose_workers_one_by_one(monkeypatch, 3)
    limits = {"cluster.rollout_workers": 4, "cluster.max_restarts": 1}
    assert_same(run(SGD | WORKERS | limits), local)


@given(st.integers(1, 24), st.integers(1, 24))
def test_every_worker_and_every_replica_has_the_same_load(workers, replicas):
    shares = injection.samplers_of_workers(workers, range(replicas))
    served = Counter(replica for share in shares for replica in share)
    assert len(served) == replicas
    assert len(set(served.values())) == len(set(map(len, shares))) == 1
    if replicas % workers == 0:
        assert set(served.values()) == {1}
    firsts = Counter(share[0] for share in shares)  # where a worker's only group goes
    assert max(firsts.values()) <= -(-workers // replicas)


def dying(marks, deaths):
    """An agent whose process is killed between two turns on the row 2, so many times in all."""
    driver = os.getpid()

    async def agent(chat, answer):
        await chat.generate(max_tokens=4)
        if answer == "2" and os.getpid() != driver and len([*marks.iterdir()]) < deaths:
            (marks / str(os.getpid())).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        chat.add({"role": "user", "content": "More"})
        await chat.generate(max_tokens=40)

    return {"rollout.agent": agent, "rollout.max_response_tokens": 120, "data.shuffle": False}


@pytest.mark.cluster
@pytest.mark.parametrize(
    "layout",
    [
        {"cluster.rollout_workers": 2},
        {"cluster.rollout_workers": 1},
        {"cluster.trainers": 2},
        APART,
    ],
    ids=["two workers", "the only worker", "two trainers", "two samplers"],
)
def test_killed_worker_costs_no_step(run, tmp_path, capsys, layout):
    settings = SGD | dying(tmp_path, 1)
    assert_same(run(settings | WORKERS | layout), run(settings))
    warned = capsys.readouterr().err
    assert warned.count("played again") == 1 and "trainers again" not in warned


@pytest.mark.cluster
def test_row_that_kills_every_worker_is_named(run, tmp_path):
    limits = {"cluster.rollout_workers": 2, "cluster.max_restarts": 1, "train.prompts_per_step": 1}
    with pytest.raises(TrainingError, match=r"played .*row 3 was lost more often"):
        run(dying(tmp_path, 99) | WORKERS | limits | {"train.steps": 3})


@pytest.mark.cluster
def test_sampler_that_a_worker_loses_is_replaced(run, monkeypatch, capsys):
    settings = SGD | {"train.steps": 3}
    local, samplers = run(settings), injection.record_samplers(monkeypatch)

    def kill(step):
        if step == 1:
            os.kill(next(iter(samplers.values())), signal.SIGKILL)

    injection.after_step_is_recorded(monkeypatch, kill)
    assert_same(run(settings | WORKERS | APART | {"cluster.rollout_workers": 2}), local)
    assert capsys.readouterr().err.count("take over its requests") == 1


@pytest.mark.cluster
def test_with_a_lag_responses_go_on_across_hand_overs(run, tmp_path):
    lag = {"rollout.max_lag": 2, "train.steps": 8, "cluster.rollout_workers": 2}
    result = run(SGD | dying(tmp_path, 1) | WORKERS | APART | lag)
    assert max(line["lag/max"] for line in result.metrics) == 2
    for line in result.metrics:
        assert line["response/count"] == 16 and 0 < line["logprob_gap/max"] < 1e-3
        assert 0 <= line["time/samplers_idle"] < 1
