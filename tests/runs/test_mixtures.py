"""Runs of a mixture of experts."""

from pathlib import Path

import mixtures
import pytest
import reference
import tiny
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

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
