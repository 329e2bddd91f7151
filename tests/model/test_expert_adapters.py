"""LoRA on a mixture's experts, against peft's own."""

import copy

import mixtures
import parts
import pytest
import reference
import tiny
import torch
from peft import LoraConfig, get_peft_model

from baton.config import ModelConfig
from baton.errors import ConfigError
from baton.model import ModelSource, experts, lora

TOKENS = [9, 8, 7], range(10, 30)


def from_peft(folder, kind, parameters=("gate_up_proj", "up_proj", "down_proj"), modules=()):
    """peft's model with a trained adapter, and baton's source for the folder that it saves."""
    base = copy.deepcopy(mixtures.model(kind))
    base.name_or_path = tiny.save(folder / "base", base)
    ends = [f"experts.{name}" for name in parameters]
    config = LoraConfig(r=3, lora_alpha=7, target_modules=[*modules], target_parameters=ends)
    theirs = get_peft_model(base, config).eval()
    for name, weight in theirs.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.1)
    theirs.save_pretrained(folder / "adapter")
    return theirs, ModelSource.open(ModelConfig(path=str(folder / "adapter")))


@pytest.mark.parametrize("kind", mixtures.kinds("gpt_oss", "nemotron_h"))
def test_adapter_of_peft_gives_its_logprobs_and_gradients(tmp_path, kind):
    theirs, source = from_peft(tmp_path, kind, modules=["o_proj"])
    ours = source.load(torch.float32, torch.device("cpu")).eval()
    found, expected = (reference.logprobs(each, *TOKENS) for each in (ours, theirs))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    (found.sum() + expected.sum()).backward()
    names = lora.peft_names(lora.expert_layers(ours))
    assert len(names) >= 4
    for layer, stored in names.items():
        for part in "AB":
            own = ours.get_parameter(lora.factor_name(layer, part)).grad
            other = theirs.get_parameter(f"base_model.model.{stored}.lora_{part}.default.weight")
            reference.assert_same({layer: lora.as_peft(part, own)}, {layer: other.grad})
    with lora.adapter_off(ours):
        base = reference.logprobs(ours, *TOKENS)
    expected = reference.logprobs(mixtures.model(kind), *TOKENS)
    torch.testing.assert_close(base, expected, atol=1e-4, rtol=0)
    assert torch.equal(reference.logprobs(ours, *TOKENS), found)


@pytest.mark.parametrize("only", ["gate_up_proj", "down_proj"])
def test_adapter_on_one_weight_of_the_experts_and_nothing_else(tmp_path, only):
    theirs, source = from_peft(tmp_path, "mixtral", [only])
    ours = source.load(torch.float32, torch.device("cpu")).eval()
    batch = parts.batch(theirs)
    rig = parts.Rig(ours, micro_batch_tokens=24, recompute=True)
    reference.assert_same(rig.gradient(batch), reference.gradients(ours, batch))
    assert rig.metrics["logprob_gap/max"] < 1e-4
    assert {name.rpartition(".")[2] for name in rig.gradients[0]} == {only}


@pytest.mark.parametrize(
    ("kind", "targets", "has", "lacks"),
    [
        ("qwen3_moe", None, "1.mlp.down_proj", "experts"),
        ("qwen3_moe", ["down_proj"], "1.mlp.down_proj", "experts"),
        ("qwen3_moe", ["all-linear", "experts"], "0.mlp.experts.gate_up_proj", "lm_head"),
        ("glm4_moe", ["experts.down_proj"], "1.mlp.experts.down_proj", "shared"),
        ("glm4_moe", ["2.mlp.experts"], "2.mlp.experts.gate_up_proj", "layers.1"),
        ("gemma4_text", None, "0.mlp.up_proj", "router"),
        ("gemma4_text", ["router.proj"], "0.router.proj", "mlp"),
        ("nemotron_h", None, "0.mixer.in_proj", "out_proj"),
    ],
    ids=str,
)
def test_targets(kind, targets, has, lacks):
    settings = ModelConfig(path="m", lora_rank=2, lora_targets=targets)
    layers = lora.targets(mixtures.model(kind), settings)
    assert f"model.layers.{has}" in layers
    assert not any(lacks in layer for layer in layers)


@pytest.mark.parametrize(
    ("model", "target", "advice"),
    [(tiny.model(), "experts", "q_proj"), (mixtures.model("mixtral"), "w1", "experts.down_proj")],
    ids=["dense", "mixture"],
)
def test_unknown_target_is_refused(model, target, advice):
    with pytest.raises(ConfigError, match=f"has {target}.*{advice}"):
        lora.targets(model, ModelConfig(path="m", lora_rank=2, lora_targets=[target]))


@torch.no_grad()
def test_few_rows_on_an_accelerator_take_a_product_that_gives_the_same(monkeypatch):
    class Elsewhere(torch.Tensor):
        is_cpu = False

    wanted, rows, weight = torch.tensor([0, 2, 2, 5]), torch.randn(4, 8), torch.randn(6, 8, 16)
    grouped, batched = (experts._product_for(w, 6) for w in (wanted, wanted.as_subclass(Elsewhere)))
    expected = torch.stack([row @ weight[n] for row, n in zip(rows, wanted, strict=True)])
    torch.testing.assert_close(grouped(rows, weight), expected)
    monkeypatch.setattr(experts.F, "grouped_mm", lambda *_, **__: None)
    torch.testing.assert_close(batched(rows, weight).as_subclass(torch.Tensor), expected)
    monkeypatch.setattr(experts, "_MOST_COPIED", 3 * weight[0].nbytes)
    assert batched(rows, weight) is None
