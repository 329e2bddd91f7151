"""Runs with a changed config, a starting adapter, excluded layers and the routers' keys."""

import json
import shutil
from pathlib import Path

import injection
import mixtures
import pytest
import reference
import tiny
import torch
import yaml
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

import baton
from baton.config import ModelConfig, load_config
from baton.errors import BatonError, ConfigError
from baton.model import ModelSource, lora

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
CHANGED = {"model.config": {"rope_scaling": YARN, "max_position_embeddings": 256}}
CHECK = {"data.val": [{"prompt": "Check."}] * 2}
LORA = {"model.lora_rank": 3, "optim.lr": 0.03}


@torch.no_grad()
def gap(model, lines):
    found = [reference.logprobs(model, x["prompt_ids"], x["response_ids"]) for x in lines]
    return (torch.cat(found) - torch.tensor([p for x in lines for p in x["logprobs"]])).abs().max()


def peft_adapter(folder, model, **settings):
    config = LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj", "up_proj"], **settings)
    config.init_lora_weights = False
    adapted = get_peft_model(model, config).eval()
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.parametrize("more", [{}, LORA], ids=["full", "lora"])
def test_changed_config_reaches_sampler_reference_and_exports(run, tmp_path, more):
    result = run(CHANGED | CHECK | more | {"algorithm.kl_coef": 0.1, "algorithm.advantage": "gae"})
    expected = tiny.model(rope_parameters=dict(YARN), max_position_embeddings=256)
    assert gap(expected, result.rollouts(1)) < 1e-4 < 0.05 < gap(tiny.model(), result.rollouts(1))
    [kl] = {m["kl/mean"] for m in result.metrics if m["step"] == 1}
    assert abs(kl) < 1e-6
    injection.command("export", result.path, tmp_path / "again")
    last = result.lines("validation/step_2.jsonl")
    for folder in (result.path / "model", tmp_path / "again"):
        assert gap(AutoModelForCausalLM.from_pretrained(folder), last) < 1e-4
    injection.command("export", result.path, tmp_path / "critic", "--critic")
    assert (
        json.loads((tmp_path / "critic/config.json").read_text())["max_position_embeddings"] == 256
    )
    if more:
        source = ModelSource.open(ModelConfig(path=str(result.path / "model/adapter")))
        assert gap(source.load(torch.float32, torch.device("cpu")), last) < 1e-4


def test_an_engine_gets_the_changed_config_and_the_starting_adapter(run, tmp_path):
    model = tiny.model(rope_parameters=dict(YARN), max_position_embeddings=256)
    adapted = peft_adapter(tmp_path, model)
    engine = f"{Path(__file__).with_name('own_engine.py')}:Engine"
    own = {"rollout.engine": engine, "rollout.engine_kwargs.devices": 1, "train.steps": 1}
    assert gap(adapted, run(CHANGED | own | {"model.adapter": str(tmp_path)}).rollouts(1)) < 1e-4


def test_another_config_is_another_run(run, base, tmp_path):
    result = run(CHANGED)
    with pytest.raises(BatonError, match=r"model\.config was"):
        run({"output_dir": result.path, "train.steps": 3})
    session = baton.Session({"model.path": base["model.path"]})
    with session, pytest.raises(BatonError, match=r"model\.config was"):
        session.load(result.path / "checkpoints/global_step_2")


def test_starting_adapter_has_its_base_as_the_reference(run, base, tmp_path):
    adapted = peft_adapter(tmp_path / "adapter", tiny.model())  # which names no base
    settings = {"model.adapter": str(tmp_path / "adapter"), "optim.lr": 0.03}
    result = run(settings | CHECK | {"algorithm.kl_coef": 0.1, "algorithm.kl_estimator": "k1"})
    lines = result.rollouts(1)
    assert gap(adapted, lines) < 1e-4
    with torch.no_grad():
        bases = [
            reference.logprobs(tiny.model(), x["prompt_ids"], x["response_ids"]) for x in lines
        ]
    kl = (torch.tensor([p for x in lines for p in x["logprobs"]]) - torch.cat(bases)).mean().item()
    assert result.metrics[1]["kl/mean"] == pytest.approx(kl, rel=1e-3)
    last = result.lines("validation/step_2.jsonl")
    assert gap(AutoModelForCausalLM.from_pretrained(result.path / "model"), last) < 1e-4
    assert gap(PeftModel.from_pretrained(tiny.model(), result.path / "model/adapter"), last) < 1e-4

    file, trained = tmp_path / "run.yaml", [f"model.path={result.path / 'model'}"]
    keys = {"model.path": base["model.path"], "reward.function": "math", "data.val": "x.jsonl"}
    file.write_text(yaml.safe_dump(keys | settings | CHECK))
    assert load_config(file, trained, command="eval").model.adapter is None
    with pytest.raises(ConfigError, match=r"Give model\.adapter too"):
        load_config(file, trained)
    with pytest.raises(ConfigError, match="is an adapter too"):
        run(settings | {"model.path": str(result.path / "model/adapter")})
    with pytest.raises(ConfigError, match=r"adapter at model\.adapter has 2"):
        run(settings | LORA)


def test_starting_adapter_may_move_but_not_change(run, tmp_path):
    peft_adapter(tmp_path / "first", tiny.model())
    settings = {"train.steps": 1, "output_dir": tmp_path / "run"}
    run(settings | {"model.adapter": str(tmp_path / "first")})
    settings["model.adapter"] = str((tmp_path / "first").rename(tmp_path / "moved"))
    assert len(run(settings).metrics) == 1
    peft_adapter(tmp_path / "moved", tiny.model(seed=1))
    with pytest.raises(ConfigError, match=r"finished run.*model\.adapter"):
        run(settings)


@pytest.mark.parametrize(
    "exclude", [r".*\.mlp\..*", r".*layers\.0\..*|.*k_proj", ["o_proj", "1.mlp.up_proj", "lm_head"]]
)
def test_excluded_layers_are_pefts(exclude):
    config = LoraConfig(target_modules="all-linear", exclude_modules=exclude)
    expected = get_peft_model(tiny.model(), config).base_model.targeted_module_names
    settings = ModelConfig(path="m", lora_rank=2, lora_exclude=exclude)
    assert lora.targets(tiny.model(), settings) == expected


@pytest.mark.parametrize(
    ("exclude", "message"),
    [("q_proj", "matches no"), (["proj"], "matches no"), ("(", "no regular"), (".*", "leaves no")],
)
def test_exclusions_that_are_mistakes(exclude, message):
    with pytest.raises(ConfigError, match=message):
        lora.targets(tiny.model(), ModelConfig(path="m", lora_rank=2, lora_exclude=exclude))


RAY = {"cluster.runtime": "ray", "cluster.address": "local", "cluster.trainers": 2}


@pytest.mark.parametrize(
    "layout", [{}, pytest.param(RAY, marks=pytest.mark.slow)], ids=["one rank", "two"]
)
def test_routers_keys_across_a_resume_and_an_export(on_cpu, run, tmp_path, layout):
    model = mixtures.model("glm4_moe")
    settings = CHANGED | CHECK | layout | {"model.path": tiny.save(tmp_path / "base", model)}
    settings |= {"train.router_z_loss_coef": 0.01, "train.router_bias_rate": 0.02}
    settings |= {"train.replay_own_routing": True, "train.updates_per_step": 2}
    whole = run(settings | {"model.freeze_routers": True, "checkpoint.every": 1})
    trained = AutoModelForCausalLM.from_pretrained(whole.path / "model")
    assert gap(trained, whole.lines("validation/step_2.jsonl")) < 1e-4
    old, new = (each.model.layers[1].mlp.gate for each in (model, trained))
    assert new.weight.equal(old.weight)
    assert 0.03 < (new.e_score_correction_bias - old.e_score_correction_bias).abs().max() < 0.081
    first = shutil.copytree(whole.path / "checkpoints/global_step_1", tmp_path / "global_step_1")
    resumed = run(settings | {"model.freeze_routers": True, "checkpoint.resume": str(first)})
    torch.testing.assert_close(resumed.weights, whole.weights, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.router_bias_rate": 0.1}, "this model has no biases"),
        ({"train.replay_own_routing": True, "train.replay_routing": True}, "Remove one"),
        ({"train.replay_own_routing": True, "algorithm.bypass": "ppo_clip"}, "bypass skips"),
    ],
)
def test_routers_keys_that_cannot_work(run, tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        run(settings | {"model.path": tiny.save(tmp_path, mixtures.model("mixtral"))})
