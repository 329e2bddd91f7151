"""Whole runs on a real model, with an engine as the sampler."""

import json
import zlib

import injection
import pytest
import tiny
import torch
from engine_rig import ENGINES, ON_CPU, SLOW_ON_SGLANG, TOLERANCE, model, skip_unless_installed
from transformers import AutoTokenizer

import baton
from baton.engines.hosted import HostedEngine
from baton.workers import sampler

SETTINGS = {
    "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "data.train": [{"prompt": f"Name {n} colours."} for n in range(2, 8)],
    "reward.function": lambda response: zlib.crc32(response.encode()) / 2**32,
    "reward.workers": 0,
    "rollout.group_size": 4,
    "rollout.max_response_tokens": 8,
    "rollout.temperature": 0.8,
    "train.prompts_per_step": 2,
    "train.steps": 5,
    "optim.lr": 1e-5,  # stale weights would then show in the gap
}


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ENGINES)
def test_grpo_trains_with_the_gap_at_rounding_level_after_each_update(name, tmp_path, caplog):
    skip_unless_installed(name)
    sampler._warn_once.cache_clear()
    baton.train(SETTINGS | {"rollout.engine": name, "output_dir": str(tmp_path)})
    assert caplog.text.count(f"rollout.engine={name} is experimental") == (name != "vllm")
    metrics = lines(tmp_path / "metrics.jsonl")
    assert [line["step"] for line in metrics] == [1, 2, 3, 4, 5]
    for line in metrics:
        assert line["optim/updates"] == 1
        assert line["optim/grad_norm"] > 0
        assert line["logprob_gap/max"] < 1e-3 if ON_CPU else line["logprob_gap/mean"] < 0.05
        rollouts = lines(tmp_path / f"rollouts/step_{line['step']}.jsonl")
        versions = {version for each in rollouts for version in each["policy_versions"]}
        assert versions == {line["step"] - 1}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ENGINES)
def test_a_response_ends_with_the_token_that_completes_a_stop_string(name, tmp_path):
    skip_unless_installed(name)
    changes = {"rollout.engine": name, "output_dir": str(tmp_path), "train.steps": 2}
    changes |= {"rollout.stop": [". "], "rollout.max_response_tokens": 48, "rollout.group_size": 8}
    metrics = baton.train(SETTINGS | changes).metrics
    assert metrics[-1]["logprob_gap/max" if ON_CPU else "logprob_gap/mean"] < TOLERANCE
    decode, stopped = AutoTokenizer.from_pretrained(SETTINGS["model.path"]).decode, []
    for each in (e for step in (1, 2) for e in lines(tmp_path / f"rollouts/step_{step}.jsonl")):
        ids = each["response_ids"]
        assert ". " not in decode(ids[:-1])
        if ". " in decode(ids):
            assert each["stop_reason"] == "stop"
            stopped.append(len(ids))
    assert min(stopped) < 16 < max(stopped)  # in the engine's first part of a turn, and a later one


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", SLOW_ON_SGLANG)
def test_separate_tensor_parallel_engine_samples_while_the_learner_trains(name, tmp_path):
    skip_unless_installed(name)
    if not ON_CPU and torch.accelerator.device_count() < 3:
        pytest.skip("needs 3 accelerators")
    changes = {
        "model.path": tiny.save(tmp_path / "start", model("experts", seed=0)),
        "cluster.runtime": "ray",
        "cluster.colocate": False,
        "rollout.engine": name,
        "rollout.tensor_parallel": 2,
        "rollout.max_lag": 1,
        "rollout.max_response_tokens": 40,
        "optim.lr": 1e-3,
        "sync.bucket_mb": 0.1,
        "output_dir": str(tmp_path / "run"),
    }
    baton.train(SETTINGS | changes)
    for step in range(1, 6):
        rollouts = lines(tmp_path / f"run/rollouts/step_{step}.jsonl")
        versions = {version for each in rollouts for version in each["policy_versions"]}
        assert versions <= {step - 2, step - 1}
    assert lines(tmp_path / "run/metrics.jsonl")[0]["logprob_gap/mean"] < TOLERANCE


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", SLOW_ON_SGLANG)
def test_separate_engine_is_given_whole_weights_when_only_changes_travel(
    name, tmp_path, monkeypatch
):
    skip_unless_installed(name)
    if not ON_CPU and torch.accelerator.device_count() < 2:
        pytest.skip("needs 2 accelerators")
    moved = injection.record_bytes_of_each_sync(monkeypatch, check=False)
    changes = {
        "model.path": tiny.save(tmp_path / "start", model("experts", seed=0)),
        "model.dtype": "bfloat16",
        "cluster.runtime": "ray",
        "cluster.colocate": False,
        "rollout.engine": name,
        "train.steps": 3,
        "sync.bucket_mb": 0.05,
        "sync.delta_mb": 100,
        "output_dir": str(tmp_path / "run"),
    }
    metrics = baton.train(SETTINGS | changes).metrics
    assert len(moved) > 2 and 0 < max(moved[1:]) < moved[0] / 2
    assert max(line["logprob_gap/mean"] for line in metrics) < 0.05


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", SLOW_ON_SGLANG)
def test_engine_runs_the_adapter(name, tmp_path, monkeypatch):
    skip_unless_installed(name)
    names, load = [], HostedEngine.load

    async def note(engine, weights):
        names.extend(name for name, _ in weights)
        await load(engine, weights)

    monkeypatch.setattr(HostedEngine, "load", note)
    changes = {"rollout.engine": name, "output_dir": str(tmp_path), "train.steps": 3}
    changes |= {"model.lora_rank": 4, "model.lora_alpha": 12, "optim.lr": 1e-3}
    last = baton.train(SETTINGS | changes | {"algorithm.kl_coef": 1e-3}).metrics[-1]
    assert last["kl/mean"] > 0.01  # so the base model would have shown in the gap
    assert last["logprob_gap/max"] < 1e-3 if ON_CPU else last["logprob_gap/mean"] < 0.05
    assert (names.count("model.norm.weight") == 1) == (name == "vllm")  # the base goes once


@pytest.mark.timeout(900)
@pytest.mark.vllm
def test_sharded_trainers_hand_an_adapter_to_the_engine_on_their_devices(tmp_path):
    if not ON_CPU and torch.accelerator.device_count() < 2:
        pytest.skip("needs 2 accelerators")
    changes = {
        "model.path": tiny.save(tmp_path / "start", model("untied", seed=0)),
        "model.lora_rank": 4,
        "cluster.runtime": "ray",
        "cluster.trainers": 2,
        "cluster.shard_size": 2,
        "rollout.engine": "vllm",
        "rollout.tensor_parallel": 2,
        "algorithm.kl_coef": 1e-3,
        "optim.lr": 1e-2,
        "train.offload": True,
        "train.steps": 3,
        "output_dir": str(tmp_path / "run"),
    }
    last = baton.train(SETTINGS | changes).metrics[-1]
    assert last["kl/mean"] > 0.01
    assert last["logprob_gap/max"] < 1e-3 if ON_CPU else last["logprob_gap/mean"] < 0.05
