"""Runs of a mixture of experts."""

from pathlib import Path

import mixtures
import published
import pytest
import reference
import routed
import tiny
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import baton
from baton.cli.commands import app

LORA = {"model.lora_rank": 3, "model.lora_alpha": 7, "optim.lr": 0.03, "train.steps": 3}
ENGINE = f"{Path(__file__).with_name('own_engine.py')}:Engine"
OWN = {"rollout.engine": ENGINE, "rollout.engine_kwargs.devices": 1}
EXPERTS = LORA | {"model.lora_targets": ["all-linear", "experts"]}
CHECK = {"data.val": [{"prompt": "Check."}] * 2}
ADAPTER = "model/adapter/adapter_model.safetensors"


@torch.no_grad()
def gap(model, lines):
    found = [reference.logprobs(model, x["prompt_ids"], x["response_ids"]) for x in lines]
    return (torch.cat(found) - torch.tensor([p for x in lines for p in x["logprobs"]])).abs().max()


@pytest.mark.parametrize("kind", mixtures.kinds("qwen3_moe"))
def test_each_export_holds_the_adapted_experts(run, tmp_path, kind):
    base = tiny.save(tmp_path / "base", mixtures.model(kind))
    result = run(EXPERTS | CHECK | {"model.path": base, "train.steps": 2})
    sampled = result.lines("validation/step_2.jsonl")
    assert gap(mixtures.model(kind), sampled) > 0.05
    merged = AutoModelForCausalLM.from_pretrained(result.path / "model")
    assert gap(merged, sampled) < 1e-4
    for name, weight in mixtures.model(kind).named_parameters():
        if ".experts." in name or ".gate." in name or ".router." in name:
            assert torch.equal(merged.get_parameter(name), weight) == (weight.ndim < 3), name
    plain = AutoModelForCausalLM.from_pretrained(base)
    adapted = PeftModel.from_pretrained(plain, result.path / "model/adapter")
    assert gap(adapted.get_base_model(), sampled) < 1e-4


@pytest.mark.slow
def test_engine_gets_the_merged_experts(run, tmp_path):
    base = tiny.save(tmp_path / "base", mixtures.model("gpt_oss"))
    result = run(EXPERTS | CHECK | OWN | {"model.path": base})
    merged = AutoModelForCausalLM.from_pretrained(result.path / "model")
    assert gap(merged, result.lines("validation/step_3.jsonl")) < 1e-4


@pytest.mark.slow
def test_adapter_on_experts_resumes_and_goes_on(run, tmp_path):
    settings = LORA | CHECK | {"model.lora_targets": ["experts"], "algorithm.kl_coef": 0.1}
    settings |= {"model.path": tiny.save(tmp_path / "base", mixtures.model("mixtral"))}
    whole = run(settings | {"output_dir": tmp_path / "whole"})
    for steps in (1, 3):
        resumed = run(settings | {"output_dir": tmp_path / "resumed", "train.steps": steps})
    expected = load_file(whole.path / ADAPTER)
    torch.testing.assert_close(load_file(resumed.path / ADAPTER), expected, atol=0, rtol=0)
    further = {"model.path": str(whole.path / "model/adapter"), "optim.lr": 1e-9}
    again = run(settings | further | {"output_dir": tmp_path / "again"})
    torch.testing.assert_close(load_file(again.path / ADAPTER), expected)


@pytest.mark.slow
def test_run_whose_adapter_has_the_routers_goes_on_with_them(run, tmp_path, monkeypatch):
    """As the first release's default had it."""
    settings = LORA | {"model.path": tiny.save(tmp_path / "base", mixtures.model("gemma4_text"))}
    with monkeypatch.context() as released:
        released.setattr("baton.model.lora.router_paths", lambda _: [])
        expected = load_file(run(settings).path / ADAPTER)
        run(settings | {"output_dir": tmp_path / "resumed", "train.steps": 1})
    assert any("router.proj.lora_B" in name and each.any() for name, each in expected.items())
    for steps in (2, 3):
        resumed = run(settings | {"output_dir": tmp_path / "resumed", "train.steps": steps})
    torch.testing.assert_close(load_file(resumed.path / ADAPTER), expected, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*mixtures.SETTINGS, "qwen3_vl_moe", "qwen3_5_moe", "gemma4_moe"])
def test_sampler_tells_the_experts_that_the_learner_would_choose(run, tmp_path, kind):
    model = mixtures.model(kind) if kind in mixtures.SETTINGS else published.build(kind)
    settings = {"model.path": tiny.save(tmp_path, model)}
    settings |= {"train.replay_routing": True, "train.router_loss_coef": 0.01}
    routers = routed.choices(model, [5]).shape[1]
    for line in run(settings | {"train.micro_batch_tokens": 24}).metrics:
        assert line["routing/tokens_differ"] == 0 and line["logprob_gap/max"] < 1e-4
        assert line["policy/router_loss"] > 0.9 * routers and line["routing/load_max"] >= 1
        assert sum(v for k, v in line.items() if k.startswith("expert_load/")) == pytest.approx(
            routers
        )


@pytest.mark.slow
@pytest.mark.parametrize("command", ["sft", "dpo"])
def test_routers_loss_evens_out_the_load_without_sampling(tmp_path, command):
    answers = {"chosen": "Yes, it is so.", "rejected": "No, never."}
    answers = answers if command == "dpo" else {"response": answers["chosen"]}
    settings = {"model.path": tiny.save(tmp_path / "base", mixtures.model("qwen3_moe"))}
    settings |= {"data.train": [{"prompt": f"Is {n}?"} | answers for n in range(8)]}
    settings |= {"train.router_loss_coef": 10.0, "optim.lr": 3e-3, "train.steps": 6}
    first, *_, last = getattr(baton, command)(settings | {"output_dir": tmp_path / "run"}).metrics
    assert last["policy/router_loss"] < first["policy/router_loss"]
    assert last["routing/load_max_mean"] < first["routing/load_max_mean"]


@pytest.mark.parametrize(
    ("kind", "setting", "cause"),
    [
        ("llama", "train.router_loss_coef=0.1", "router_loss_coef is 0.1, but the model is not a"),
        ("gemma4_text", "cluster.tensor_parallel=4", "2 key-value heads do not divide among 4"),
        ("nemotron_h", "cluster.sequence_parallel=4", "6 recurrent heads do not divide among 4"),
        ("gpt_oss", "cluster.expert_parallel=8", "4 experts do not divide among 8"),
    ],
)
def test_dry_run_refuses(tmp_path, kind, setting, cause):
    sizes = mixtures.SETTINGS.get(kind, {}) | ({"mamba_num_heads": 6} if "nemo" in kind else {})
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Say 1.", "answer": "1"}\n' * 8)
    given = f"model.path={tiny.save(tmp_path / 'base', tiny.model(kind, **sizes))} {setting} "
    given += (
        f"data.train={tmp_path / 'rows.jsonl'} reward.function=exact output_dir={tmp_path}/run "
    )
    given += "cluster.runtime=ray cluster.trainers=8 cluster.device_gb=80 reward.workers=0"
    result = CliRunner().invoke(app, ["train", "--dry-run", *given.split()])
    assert result.exit_code == 2 and cause in " ".join(result.output.split()), result.output


@pytest.mark.slow
def test_adapter_on_split_experts_resumes_on_one_rank(run, tmp_path):
    settings = EXPERTS | {"model.path": tiny.save(tmp_path / "base", mixtures.model("qwen3_next"))}
    settings |= {"optim.name": "sgd", "train.replay_routing": True, "train.router_loss_coef": 0.1}
    expected = load_file(run(settings).path / ADAPTER)
    settings |= {"output_dir": tmp_path / "resumed"}
    split = {"cluster.runtime": "ray", "cluster.trainers": 2, "cluster.expert_parallel": 2}
    run(settings | split | {"cluster.address": "local", "train.steps": 2})
    found = load_file(run(settings).path / ADAPTER)
    assert all(each.any() for name, each in found.items() if "experts" in name)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
