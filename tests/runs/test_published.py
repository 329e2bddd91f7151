"""Whole runs on checkpoints as they are published: in bfloat16, quantized, with towers or code."""

import published
import pytest
import reference
import tiny
import torch
from published import MODELS, OF_TOWER, QUANTIZED, build, config_of, tensors
from safetensors.torch import load_file

from baton.checkpoint.export.folder import export_model

pytestmark = pytest.mark.usefixtures("on_cpu")

SHORT = {"train.steps": 1, "train.prompts_per_step": 1, "rollout.max_response_tokens": 4}
CHECKED = SHORT | {"data.val": [{"prompt": "Check."}], "train.eval_at_start": False}
LORA = {"model.lora_rank": 2, "optim.lr": 0.03}
HALF = {"model.dtype": "bfloat16"}
TWO_RANKS = {"cluster": {"runtime": "ray", "address": "local", "trainers": 2, "shard_size": 2}}


def cases(names, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def exported(result, out, dtype=None, trust=False, **options):
    export_model(str(result.path), out, dtype=dtype, trust_remote_code=trust, **options)
    return out


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def of_towers(named):
    found = {name: tensor for name, tensor in named.items() if OF_TOWER.search(name)}
    assert found
    return found


def gap(kind, folder, result):
    """From the folder in plain transformers to the policy as it sampled after training."""
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    (line,) = result.lines("validation/step_1.jsonl")
    with torch.no_grad():
        found = reference.logprobs(model, line["prompt_ids"], line["response_ids"])
    return (found - torch.tensor(line["logprobs"])).abs().max()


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


@pytest.mark.slow
def test_kimi_is_exported_with_its_own_config_and_code(run, tmp_path):
    net = build("deepseek_v3")
    base = published.with_own_code(tmp_path / "base", net, "kimi_k2", has_own_tokenizer=True)
    result = run(CHECKED | {"model.path": base, "model.trust_remote_code": True})
    for model in (result.path / "model", exported(result, tmp_path / "again")):
        for name in ("config.json", "modeling.py", "tokenization.py", "tokenizer_config.json"):
            assert (model / name).read_bytes() == (base / name).read_bytes()
        assert tensors(model).keys() == tensors(base).keys()
        assert gap(type(net), model, result) < 1e-4


@pytest.mark.cluster
@pytest.mark.parametrize("name", ["mistral3", "gemma4_moe", "qwen3_5"])
def test_two_ranks_train_as_one_does(run, tmp_path, name):
    base = tmp_path / "base"
    published.quantize(base, name) if name in QUANTIZED else tiny.save(base, build(name))
    settings = SHORT | {"model.path": base, "recipe": "ppo", "optim.name": "sgd"}
    settings |= {"train.prompts_per_step": 2, "train.updates_per_step": 1}
    one, two = (run(settings | more) for more in ({}, TWO_RANKS))
    found = tensors(two.path / "model")
    torch.testing.assert_close(found, tensors(one.path / "model"), atol=1e-5, rtol=0)
    assert_equal(of_towers(found), of_towers(tensors(base)))
    assert two.metrics[0]["critic/grad_norm"] == pytest.approx(
        one.metrics[0]["critic/grad_norm"], rel=1e-3
    )
