"""Whole runs on checkpoints as they are published: in bfloat16, quantized, with towers or code."""

import published
import pytest
import reference
import tiny
import torch
from peft import PeftModel
from published import MODELS, OF_TOWER, QUANTIZED, build, cases, config_of, tensors
from safetensors.torch import load_file

from baton.checkpoint.export.folder import export_model
from baton.config import ModelConfig
from baton.model.loading import CriticSource, ModelSource, value_head

pytestmark = pytest.mark.usefixtures("on_cpu")

CPU = torch.device("cpu")
SHORT = {"train.steps": 1, "train.prompts_per_step": 1, "rollout.max_response_tokens": 4}
CHECKED = SHORT | {"data.val": [{"prompt": "Check."}], "train.eval_at_start": False}
LORA = {"model.lora_rank": 2, "optim.lr": 0.03}
HALF = {"model.dtype": "bfloat16"}
TWO_RANKS = {"cluster": {"runtime": "ray", "address": "local", "trainers": 2, "shard_size": 2}}


def exported(result, out, dtype=None, trust=False, **options):
    export_model(str(result.path), out, dtype=dtype, trust_remote_code=trust, **options)
    return out


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def of_towers(named):
    found = {name: tensor for name, tensor in named.items() if OF_TOWER.search(name)}
    assert found
    return found


def gap(kind, folder, result, **options):
    """From the folder in plain transformers to the policy as it sampled after training."""
    options |= {"dtype": torch.float32, "output_loading_info": True}
    model, report = kind.from_pretrained(folder, **options)
    assert not report["missing_keys"]
    return gap_of(model, result)


def gap_of(model, result):
    (line,) = result.lines(f"validation/step_{result.saved_steps[-1]}.jsonl")
    with torch.no_grad():
        found = reference.logprobs(model, line["prompt_ids"], line["response_ids"])
    return (found - torch.tensor(line["logprobs"])).abs().max()


@pytest.mark.slow
@pytest.mark.parametrize("method", [{}, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("name", MODELS)
def test_export_is_its_base_trained(run, tmp_path, caplog, name, method):
    net, base = build(name), tmp_path / "base"
    tiny.save(base, net)
    (base / "preprocessor_config.json").write_text("{}")
    settings = CHECKED | method | {"model.path": base, "train.steps": 2, "checkpoint.every": 1}
    result = run(settings)
    assert ("Taking the" in caplog.text) == (name == "llava_next")
    assert all(line["logprob_gap/max"] < 1e-4 for line in result.metrics)

    model, before, after = result.path / "model", tensors(base), result.weights
    files = {path.name for path in base.iterdir()}
    assert {path.name for path in model.iterdir()} == files | ({"adapter"} if method else set())
    for file in files - {"model.safetensors", "generation_config.json"}:
        assert (model / file).read_bytes() == (base / file).read_bytes()
    assert {n: t.shape for n, t in after.items()} == {n: t.shape for n, t in before.items()}
    assert all(after[n].equal(before[n]) for n in before if OF_TOWER.search(n))
    assert gap(type(net), model, result) < 1e-4 < gap_of(net, result) / 100

    (shard,) = result.path.glob("checkpoints/global_step_2/*/shard_0.safetensors")
    stored = load_file(shard)
    assert not any(OF_TOWER.search(n) for n in stored if method or not n.startswith("model/"))
    if method:
        adapted = PeftModel.from_pretrained(type(net).from_pretrained(base), model / "adapter")
        assert gap_of(adapted.get_base_model(), result) < 1e-4
    else:
        loaded = ModelSource.open(ModelConfig(path=str(model))).load(torch.float32, CPU)
        for key, weight in loaded.named_parameters():
            names = (key, *["lm_head.weight"] * key.endswith("embed_tokens.weight"))
            assert weight.equal(next(stored[f"model/{n}"] for n in names if f"model/{n}" in stored))
    assert_equal(tensors(exported(result, tmp_path / "again")), after)
    resumed = run(settings | {"checkpoint.resume": result.path / "checkpoints/global_step_1"})
    assert_equal(resumed.weights, after)


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n, (_, sizes) in MODELS.items() if "text_config" in sizes])
def test_critic_with_towers_is_trained_exported_and_read_again(run, tmp_path, caplog, name):
    settings = SHORT | {"model.path": tiny.save(tmp_path / "base", build(name)), "recipe": "ppo"}
    settings |= {"train.updates_per_step": 1, "algorithm.kl_coef": 0.1}
    result = run(settings)
    assert ("Taking the" in caplog.text) == (name == "llava_next")
    critic = exported(result, tmp_path / "critic", critic=True)
    loaded = CriticSource.open(ModelConfig(path=str(critic))).load(torch.float32, CPU)
    (shard,) = result.path.glob("checkpoints/global_step_1/*/shard_0.safetensors")
    stored = load_file(shard)
    assert value_head(loaded).weight.any()
    assert all(weight.equal(stored[f"critic/{key}"]) for key, weight in loaded.named_parameters())


@pytest.mark.slow
@pytest.mark.parametrize("method", [{}, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("name", published.OTHER_LAYOUTS)
def test_export_keeps_layouts_that_transformers_would_not_write(run, tmp_path, name, method):
    base = tmp_path / "base"
    net = published.in_other_layout(base, name)
    result = run(CHECKED | method | {"model.path": base})
    assert result.weights.keys() == tensors(base).keys()
    assert config_of(result.path / "model") == config_of(base)
    assert gap(type(net), result.path / "model", result) < 1e-4 < gap_of(net, result) / 100


@pytest.mark.parametrize("name", cases(MODELS, "glm4_moe"))
def test_bfloat16_run_that_moves_nothing_gives_its_base_back(run, tmp_path, name):
    base = published.in_bfloat16(tmp_path / "base", build(name))
    still = {"optim.name": "sgd", "optim.lr": 1e-30, "reward.function": lambda response: 0.0}
    model = run(SHORT | HALF | still | {"model.path": base}).path / "model"
    assert_equal(tensors(model), tensors(base))
    assert (model / "config.json").read_bytes() == (base / "config.json").read_bytes()


@pytest.mark.parametrize("method", [{}, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("name", cases(QUANTIZED, "gpt_oss"))
def test_export_of_a_quantized_base_is_unpacked(run, tmp_path, capsys, name, method):
    net, base = build(name), tmp_path / "base"
    plain = published.quantize(base, name, net)
    (base / "hf_quant_config.json").write_text("{}")
    result = run(CHECKED | method | {"model.path": base})
    model, label = result.path / "model", "MXFP4" if name == "gpt_oss" else "FP8"
    found = tensors(model)
    assert {n: t.shape for n, t in found.items()} == {n: t.shape for n, t in plain.items()}
    for key in (n for n in plain if n.startswith("mtp.") or OF_TOWER.search(n)):
        assert found[key].float().equal(plain[key].float())
    assert "quant" not in str(config_of(model)) and not (model / "hf_quant_config.json").exists()
    assert gap(type(net), model, result) < 1e-4
    assert label in (model / "UNPACKED.md").read_text()
    assert f"weights are {label}. The export holds them unpacked" in capsys.readouterr().out
    assert_equal(tensors(exported(result, tmp_path / "again")), found)
    halved = tensors(exported(result, tmp_path / "half", "bfloat16"))
    assert all(halved[n].equal(found[n].bfloat16()) for n in found if "_proj" in n)
    if method:
        more = run(SHORT | {"model.path": model / "adapter", "optim.lr": 1e-30})
        torch.testing.assert_close(tensors(more.path / "model"), found)


@pytest.mark.slow
def test_towers_have_no_state_and_outlast_bfloat16_and_resuming(run, tmp_path):
    base = tmp_path / "base"
    tiny.save(base, build("qwen2_5_vl"))
    settings = SHORT | HALF | {"model.path": base, "recipe": "ppo", "optim.weight_decay": 0.5}
    settings |= {"train.steps": 2, "train.updates_per_step": 1, "checkpoint.every": 1}
    result = run(settings | {"algorithm.kl_coef": 0.1})
    assert_equal(of_towers(result.weights), of_towers(tensors(base)))
    (shard,) = result.path.glob("checkpoints/global_step_2/*/shard_0.safetensors")
    assert {name.partition("/")[0] for name in of_towers(load_file(shard))} == {"model", "critic"}
    first = {"checkpoint.resume": result.path / "checkpoints/global_step_1"}
    assert_equal(run(settings | first | {"algorithm.kl_coef": 0.1}).weights, result.weights)
    assert_equal(tensors(exported(result, tmp_path / "again")), result.weights)
    critic = exported(result, tmp_path / "critic", critic=True)
    again = run(settings | {"critic.path": critic, "train.steps": 1})
    assert again.metrics[0]["critic/loss"] != result.metrics[0]["critic/loss"]


@pytest.mark.parametrize("method", cases([{}, LORA], LORA), ids=["full", "lora"])
def test_run_that_gave_towers_moments_or_adapters_goes_on(run, tmp_path, monkeypatch, method):
    base = tmp_path / "base"
    settings = SHORT | method | {"model.path": tiny.save(base, build("gemma3"))}
    settings |= {"optim.weight_decay": 0.5, "optim.max_grad_norm": None}
    with monkeypatch.context() as patches:  # as the first release did
        patches.setattr("baton.model.towers.towers", lambda _: [])
        path = run(settings).path
    (shard,) = path.glob("checkpoints/global_step_1/*/shard_0.safetensors")
    assert any(name.startswith("optimizer/") for name in of_towers(load_file(shard)))
    resumed = run(settings | {"output_dir": path, "train.steps": 2})
    assert_equal(resumed.weights, run(settings | {"train.steps": 2}).weights)
    assert_equal(of_towers(resumed.weights), of_towers(tensors(base)))


@pytest.mark.slow
@pytest.mark.parametrize("method", [{}, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("model_type", ["kimi_k2", "deepseek_v3"])
def test_export_keeps_the_bases_own_config_and_code(run, tmp_path, capsys, model_type, method):
    net = build("deepseek_v3")
    base = published.with_own_code(tmp_path / "base", net, model_type, has_own_tokenizer=True)
    result = run(CHECKED | method | {"model.path": base, "model.trust_remote_code": True})
    assert capsys.readouterr().out.count("runs in place of that of") == 1
    again = [exported(result, tmp_path / str(trust), trust=trust) for trust in (False, True)]
    for model in (result.path / "model", *again):
        for name in ("config.json", "modeling.py", "tokenization.py", "tokenizer_config.json"):
            assert (model / name).read_bytes() == (base / name).read_bytes()
        assert tensors(model).keys() == tensors(base).keys()
        assert gap(type(net), model, result, config=net.config) < 1e-4


@pytest.mark.cluster
@pytest.mark.parametrize("name", ["mistral3", "gemma4_moe", "qwen3_5", "qwen3_vl_moe", "gemma3"])
def test_two_ranks_train_as_one_does(run, tmp_path, name):
    base, method = tmp_path / "base", LORA if name in ("qwen3_vl_moe", "gemma3") else {}
    published.quantize(base, name) if name in QUANTIZED else tiny.save(base, build(name))
    settings = SHORT | method | {"model.path": base, "recipe": "ppo", "optim.name": "sgd"}
    settings |= {"train.prompts_per_step": 2, "train.updates_per_step": 1}
    one, two = (run(settings | more) for more in ({}, TWO_RANKS))
    found = tensors(two.path / "model")
    torch.testing.assert_close(found, tensors(one.path / "model"), atol=1e-5, rtol=0)
    assert_equal(of_towers(found), of_towers(tensors(base)))
    assert two.metrics[0]["critic/grad_norm"] == pytest.approx(
        one.metrics[0]["critic/grad_norm"], rel=1e-3
    )


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("name", "axis"),
    [
        ("gemma3", "tensor"),
        ("qwen2_5_vl", "tensor"),
        ("qwen3_vl", "sequence"),
        ("qwen3_vl_moe", "expert"),
    ],
)
def test_language_model_beside_a_tower_is_split(run, tmp_path, name, axis):
    settings = SHORT | {"model.path": tiny.save(tmp_path / "base", build(name))}
    settings |= {"optim.name": "sgd", "train.prompts_per_step": 2}
    split = {"cluster": TWO_RANKS["cluster"] | {f"{axis}_parallel": 2}}
    one, two = (run(settings | more) for more in ({}, split))
    torch.testing.assert_close(two.weights, one.weights, atol=1e-5, rtol=0)
