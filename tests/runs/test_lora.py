"""A run with an adapter: what samples, what is stored and what is exported."""

import json
import shutil
from pathlib import Path

import injection
import pytest
import reference
import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import baton
from baton.errors import BatonError, ConfigError

LORA = {"model.lora_rank": 3, "model.lora_alpha": 7, "optim.lr": 0.03, "train.steps": 3}
ENGINE = f"{Path(__file__).with_name('own_engine.py')}:Engine"
OWN = {"rollout.engine": ENGINE, "rollout.engine_kwargs.devices": 1}
RAY = {"cluster.runtime": "ray", "cluster.address": "local", "cluster.trainers": 2}
SGD = {"optim.name": "sgd", "optim.lr": 0.3}


def export(*arguments):
    return injection.command("export", *arguments)


def assert_sampled_by(model, lines, agrees=True):
    with torch.no_grad():
        found = [reference.logprobs(model, x["prompt_ids"], x["response_ids"]) for x in lines]
    gap = (torch.cat(found) - torch.tensor([p for x in lines for p in x["logprobs"]])).abs().max()
    assert gap < 1e-4 if agrees else gap > 0.05


@pytest.mark.parametrize("engine", [{}, OWN], ids=["native", "engine"])
@pytest.mark.parametrize(
    "model",
    [
        tiny.model(tie_word_embeddings=True),  # on a CPU it samples through fused layers
        tiny.model("gpt2", head_dim=...),  # its weights are transposed
        tiny.model("stablelm"),  # the plain path
    ],
    ids=lambda model: model.config.model_type,
)
def test_sampler_runs_the_adapter_that_each_export_holds(run, tmp_path, model, engine):
    base = tiny.save(tmp_path / "base", model)
    result = run(LORA | engine | {"model.path": base, "data.val": [{"prompt": "Check."}] * 2})
    sampled = result.lines("validation/step_3.jsonl")
    assert_sampled_by(model, sampled, agrees=False)
    assert export(result.path, tmp_path / "merged").exit_code == 0
    assert export(result.path, tmp_path / "adapter", "--adapter").exit_code == 0
    for folder in (result.path / "model", tmp_path / "merged"):
        merged, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        assert_sampled_by(merged, sampled)
    for folder in (result.path / "model/adapter", tmp_path / "adapter"):
        adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder)
        assert_sampled_by(adapted.get_base_model(), sampled)


def test_checkpoint_holds_the_adapter_alone(run):
    (shard,) = run(LORA).path.glob("checkpoints/*/*/shard_0.safetensors")
    numbers = sum(t.numel() for t in load_file(shard).values() if t.is_floating_point() and t.ndim)
    adapter = 2 * 3 * (2 * (32 + 32) + 2 * (32 + 16) + 3 * (32 + 48))
    assert numbers == 3 * adapter  # with its two moments


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_fifty_merged_hand_overs_leave_the_base_as_it_was(run, model_path, monkeypatch, dtype):
    seen = injection.record_weights_at_each_sync(monkeypatch)
    short = {"rollout.max_response_tokens": 2, "rollout.group_size": 2, "train.prompts_per_step": 1}
    run(LORA | OWN | short | {"train.steps": 50, "model.dtype": dtype, "optim.lr": 1e-3})
    assert len(seen) == 51
    assert all(seen[0][n].equal(weight) == (".lora_" not in n) for n, weight in seen[-1].items())


def test_export_names_a_base_that_is_gone_or_changed(run, tmp_path):
    base = tiny.save(tmp_path / "base")
    result = run(LORA | {"model.path": base, "train.steps": 1})
    for change in (lambda: tiny.save(base, tiny.model(seed=1)), lambda: shutil.rmtree(base)):
        change()
        failed = export(result.path, tmp_path / "out")
        assert (failed.exit_code, "gone or have changed" in failed.stderr) == (2, True)
        assert not (tmp_path / "out").exists()
    assert export(result.path, tmp_path / "out", "--adapter").exit_code == 0
    assert "Leave --adapter out" in export(run().path, tmp_path / "none", "--adapter").stderr


def test_unknown_target_is_refused_with_the_known_ones(run):
    with pytest.raises(ConfigError, match="Did you mean q_proj"):
        run(LORA | {"model.lora_targets": ["qproj"]})


def test_model_with_nothing_to_adapt_is_refused(run, tmp_path, monkeypatch):
    path = tiny.save(tmp_path, tiny.model("falcon", head_dim=...))
    # As in a model whose linear layers are of a class that baton does not know.
    own = type("OwnLinear", (torch.nn.Linear,), {})
    monkeypatch.setattr("transformers.models.falcon.modeling_falcon.FalconLinear", own)
    with pytest.raises(ConfigError, match="FalconForCausalLM has no plain linear layer"):
        run(LORA | {"model.path": path})


def test_first_values_follow_the_seed(run):
    def down(seed):
        path = run(LORA | {"train.steps": 1, "train.seed": seed}).path / "model/adapter"
        weights = load_file(path / "adapter_model.safetensors")
        return torch.cat([w.flatten() for name, w in weights.items() if "lora_A" in name])

    first = down(1)  # while B is 0, A has no gradient
    assert first.equal(down(1)) and (first != down(2)).all()


@pytest.fixture
def from_peft(model_path, tmp_path):
    """An adapter that peft itself has made and saved."""
    config = LoraConfig(
        r=4, lora_alpha=3, use_rslora=True, target_modules=["v_proj"], init_lora_weights=False
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(model_path), config)
    model.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter", model.get_base_model()


@pytest.mark.parametrize("engine", [{}, OWN], ids=["native", "engine"])
def test_training_goes_on_from_an_adapter(run, model_path, from_peft, engine):
    path, start = from_peft
    more = {"data.val": [{"prompt": "Check."}], "algorithm.kl_coef": 0.1, "optim.lr": 0.03}
    result = run(engine | more | {"model.path": path})
    assert_sampled_by(start, result.rollouts(1))
    assert abs(result.metrics[1]["kl/mean"]) < 1e-6 < result.metrics[2]["kl/mean"]  # to its start
    sampled = result.lines("validation/step_2.jsonl")
    assert_sampled_by(start, sampled, agrees=False)
    assert_sampled_by(AutoModelForCausalLM.from_pretrained(result.path / "model"), sampled)
    base = AutoModelForCausalLM.from_pretrained(model_path)
    adapted = PeftModel.from_pretrained(base, result.path / "model/adapter")
    assert_sampled_by(adapted.get_base_model(), sampled)
    again = run({"model.path": result.path / "model/adapter", "train.steps": 1})
    assert_sampled_by(adapted.get_base_model(), again.rollouts(1))


@pytest.mark.parametrize(
    ("change", "settings", "cause"),
    [
        ({}, {"model.lora_rank": 8}, "model.lora_rank is 8, but the adapter at model.path has 4"),
        ({}, {"model.lora_targets": ["q_proj"]}, "other layers than the adapter"),
        ({"use_dora": True}, {}, "use_dora=True"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights=pissa"),
        ({"base_model_name_or_path": "/no/where"}, {}, "set base_model_name_or_path in"),
        ({"r": 5}, {}, "does not fit"),
        ({"r": None}, {}, "cannot be read"),
        ({"r": "4", "use_rslora": False}, {}, "cannot be read"),
    ],
)
def test_adapter_that_cannot_be_trained_as_asked_is_refused(
    run, from_peft, change, settings, cause
):
    file = from_peft[0] / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ConfigError, match=cause):
        run(settings | {"model.path": file.parent})


def test_adapters_own_tokenizer_is_exported(run, from_peft):
    own = tiny.tokenizer()
    own.eos_token = "<eot>"
    own.save_pretrained(from_peft[0])
    model = run({"model.path": from_peft[0], "train.steps": 1}).path / "model"
    assert AutoTokenizer.from_pretrained(model).eos_token == "<eot>"


def test_adapter_is_not_put_on_other_weights(run, base, tmp_path):
    start = tiny.save(tmp_path / "base")
    result = run(LORA | {"model.path": start, "train.steps": 1})
    tiny.save(start, tiny.model(seed=1))
    settings = base | {"data.val": [{"prompt": "Check."}], "output_dir": tmp_path}
    for path in (result.path, result.path / "model/adapter"):
        with pytest.raises(BatonError, match=r"gone or have changed|on other weights"):
            baton.evaluate(settings | {"model.path": path})


def test_layer_that_peft_cannot_adapt_is_named(run, tmp_path):
    path = tiny.save(tmp_path, tiny.model("mamba"))
    with pytest.raises(ConfigError, match=r"(?s)model\.lora_targets.*out_proj"):
        run(LORA | {"model.path": path, "model.lora_targets": ["out_proj"]})


def test_folder_with_a_model_and_an_adapter_is_ambiguous(run, from_peft, model_path):
    shutil.copytree(model_path, from_peft[0], dirs_exist_ok=True)
    with pytest.raises(ConfigError, match="may or may not be merged"):
        run({"model.path": from_peft[0]})


EVERYTHING = LORA | SGD | {"recipe": "ppo", "critic.lr": 0.01, "checkpoint.every": 1}
APART = {"cluster.colocate": False, "cluster.samplers": 1}


@pytest.mark.cluster
@pytest.mark.parametrize(
    "layout",
    [{"train.offload": True}, APART, OWN, APART | OWN],
    ids=["colocated", "apart", "engine", "engine apart"],
)
def test_sharded_run_with_a_critic_is_the_local_one_and_resumes_there(run, tmp_path, layout):
    (tmp_path / "own.py").write_text(
        "def loss(logprobs, advantages):\n    return -advantages * logprobs\n"
    )
    settings = EVERYTHING | {"algorithm.loss": f"{tmp_path}/own.py:loss"}
    local, sharded = run(settings), run(settings | RAY | layout)
    resumed = run(settings | {"checkpoint.resume": sharded.path / "checkpoints/global_step_2"})
    for result in (sharded, resumed):
        for name in ("response_ids", "reward"):
            assert [r[name] for r in result.rollouts(3)] == [r[name] for r in local.rollouts(3)]
        torch.testing.assert_close(result.weights, local.weights, atol=1e-4, rtol=0)
        for name in ("critic/loss", "critic/grad_norm", "kl/mean"):
            assert result.metrics[-1][name] == pytest.approx(local.metrics[-1][name], rel=1e-3)
