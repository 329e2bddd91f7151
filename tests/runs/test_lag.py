"""Sampling ahead of the learner, in one process."""

import asyncio
import itertools
import signal
import time
import zlib

import injection
import pytest
import reference
import tiny
import torch
from transformers import AutoModelForCausalLM

from baton.errors import SyncError, TrainingError

pytestmark = pytest.mark.usefixtures("on_cpu")

SGD = {"optim.name": "sgd", "optim.lr": 0.1, "optim.max_grad_norm": None}
LAGGED = {"rollout.max_lag": 2, "rollout.cache_mb": 0.1, "rollout.max_response_tokens": 24}


@pytest.fixture(scope="module")
def run(run, tmp_path_factory):
    """Many stop ids and a small cache stagger the responses, so hand-overs find some in flight."""
    path = tiny.save(tmp_path_factory.mktemp("terse"), tiny.model(eos_token_id=list(range(2, 20))))
    return lambda settings: run({"model.path": path} | settings)


@pytest.fixture
def fixed_timing(monkeypatch):
    """Or else each run has other data, and some have no response in flight at a hand-over."""
    injection.sample_in_step_with_the_driver(monkeypatch)


def score(response):
    return zlib.crc32(response.encode()) / 2**32


def factors(settings, log_ratio):
    level, limit = settings.get("algorithm.importance", "token"), 2.0
    if settings.get("algorithm.bypass"):
        level = {"ppo_clip": "none", "reinforce": "sequence"}[settings["algorithm.bypass"]]
    summed = {"none": 0 * log_ratio, "token": log_ratio}.get(level, log_ratio.sum())
    weights = summed.exp().clamp(max=limit).expand_as(log_ratio)
    if "algorithm.rejection" in settings:
        weights = weights * (log_ratio.abs() <= torch.tensor(1.2).log())
    return weights


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"train.updates_per_step": 2, "train.micro_batch_tokens": 16},
        {"algorithm.importance": "none"},
        {"algorithm.importance": "sequence", "algorithm.importance_normalize": True},
        {"algorithm.importance_normalize": True, "train.updates_per_step": 2},
        {"algorithm.rejection": {"token_k1": 1.2}},
        {"algorithm.bypass": "ppo_clip", "train.updates_per_step": 2},
        {"algorithm.bypass": "reinforce", "train.updates_per_step": 2},
    ],
    ids=str,
)
def test_run_equals_a_replay_with_each_tokens_own_weights(run, model_path, fixed_timing, more):
    result = run(SGD | LAGGED | more | {"train.steps": 5})
    # Ten large updates magnify rounding, so the replay is to add none of its own.
    model = AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.float64).eval()
    start = {name: weight.clone() for name, weight in model.state_dict().items()}
    steps = {step: result.rollouts(step) for step in range(1, 6)}
    rows = [row for step in steps.values() for row in step]
    assert any(len(set(row["policy_versions"])) > 1 for row in rows)

    def logprobs(row):
        return reference.logprobs(model, row["prompt_ids"], row["response_ids"], 1)

    for step, batch in steps.items():
        for row in rows:  # whatever these weights sampled, for this step or a later one
            is_theirs = torch.tensor(row["policy_versions"]) == step - 1
            if is_theirs.any():
                gap = logprobs(row).detach() - torch.tensor(row["logprobs"])
                assert gap[is_theirs].abs().max() < 1e-3
        lags = [step - 1 - version for row in batch for version in row["policy_versions"]]
        assert result.metrics[step - 1]["lag/max"] == max(lags) <= 2 and min(lags) >= 0

        sampled = [torch.tensor(row["logprobs"]) for row in batch]
        before = [logprobs(row).detach() for row in batch]
        weights = [factors(more, b - s) for b, s in zip(before, sampled, strict=True)]
        mean = 1
        if "algorithm.importance_normalize" in more:
            each = [w[:1] for w in weights] if "algorithm.importance" in more else weights
            mean = torch.cat(each).mean()
        if not more:
            all_ = torch.cat(weights)
            ess = (all_.sum() ** 2 / all_.square().sum() / len(all_)).item()
            assert result.metrics[step - 1]["off_policy/ess"] == pytest.approx(ess, rel=1e-3)
        for update in torch.arange(len(batch)).chunk(more.get("train.updates_per_step", 1)):
            model.zero_grad()
            tokens = sum(len(sampled[index]) for index in update)
            for index in update:
                now, advantage = logprobs(batch[index]), batch[index]["advantage"]
                bypass = more.get("algorithm.bypass")
                ratio = (now - (sampled if bypass else before)[index]).exp()
                loss = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2))
                loss = loss.clamp(max=-3 * advantage) if advantage < 0 else loss
                weight = factors(more, now.detach() - sampled[index]) if bypass else weights[index]
                loss = -advantage * now if bypass == "reinforce" else loss
                ((loss * weight / mean).sum() / tokens).backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
    reference.assert_same(
        {name: result.weights[name] - weight for name, weight in start.items()},
        {name: model.state_dict()[name] - weight for name, weight in start.items()},
    )


def test_hand_over_leaves_the_draws_of_a_response_in_flight_as_they_were(run, fixed_timing):
    still = {"reward.function": lambda: 0, "train.steps": 5}
    lagged, plain = run(still | LAGGED), run(still | LAGGED | {"rollout.max_lag": 0})
    rows = [[row for step in range(1, 6) for row in r.rollouts(step)] for r in (lagged, plain)]
    assert any(len(set(row["policy_versions"])) > 1 for row in rows[0])
    for ours, theirs in zip(*rows, strict=True):
        for key in ("id", "response_ids", "stop_reason"):
            assert ours[key] == theirs[key]


def test_lagged_run_depends_on_nothing_but_timing(run, fixed_timing):
    def slow(response):
        time.sleep(0.003)
        return score(response)

    settings = SGD | LAGGED | {"train.steps": 4}
    run(settings | {"reward.function": slow}).assert_is(run(settings))


def test_slow_prompt_holds_the_bound_and_is_not_dropped(run, fixed_timing):
    async def slow(chat, answer):
        """The first prompt waits for all 24 responses of the three steps that may be sampled."""
        await chat.generate()
        sampled.append(answer)
        while answer == "0" and len(sampled) < 24:
            await asyncio.sleep(0.005)

    sampled, settings = [], {"train.steps": 6, "data.shuffle": False}
    result, plain = run(settings | LAGGED | {"rollout.agent": slow}), run(settings)
    for step in range(1, 7):
        assert [r["id"] for r in result.rollouts(step)] == [r["id"] for r in plain.rollouts(step)]
    assert [line["lag/mean"] for line in result.metrics[:3]] == [0, 1, 2]
    assert max(line["lag/max"] for line in result.metrics) == 2


def test_stop_and_resume_lose_and_repeat_no_prompt(run, tmp_path):
    calls = itertools.count()

    def reward(response):
        if next(calls) == 30:
            signal.raise_signal(signal.SIGTERM)
        return score(response)

    settings = LAGGED | {"train.steps": 6, "output_dir": tmp_path, "train.offload": True}
    settings |= {"data.val": [{"prompt": "Hi"}], "train.eval_every": 2, "checkpoint.every": 2}
    with pytest.raises(SystemExit):
        run(settings | {"reward.function": reward})
    result, plain = run(settings | {"checkpoint.allow_changes": True}), run({"train.steps": 6})
    for step in range(1, 7):
        assert [r["id"] for r in result.rollouts(step)] == [r["id"] for r in plain.rollouts(step)]
    for step in (0, 2, 4, 6):
        (row,) = result.lines(f"validation/step_{step}.jsonl")
        assert set(row["policy_versions"]) == {step}


def test_old_cache_is_caught_though_all_trained_tokens_are_stale(run, monkeypatch):
    injection.keep_stale_fused_weights(monkeypatch)
    with pytest.raises(TrainingError, match="At step 2 the log-probability gap"):
        run({"rollout.max_lag": 2, "train.steps": 3})


def test_sampler_that_misses_a_hand_over_stops_the_run(run, monkeypatch):
    injection.miss_weight_syncs_after(monkeypatch, 1)
    with pytest.raises(SyncError, match="Step 3 got tokens from the weights of steps 1 to 1"):
        run({"train.steps": 3})
