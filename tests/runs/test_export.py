"""A run's model is its base, trained: whatever loaded the base loads it."""

import json
import os
import shutil
from pathlib import Path

import pytest
import reference
import tiny
import torch
import transformers
from peft import PeftModel
from published import MODELS, OF_TOWER, build, tensors
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForTokenClassification, AutoTokenizer
from typer.testing import CliRunner

from baton.cli.commands import app

pytestmark = pytest.mark.usefixtures("on_cpu")

SHORT = {"train.steps": 1, "train.prompts_per_step": 1, "rollout.max_response_tokens": 4}
CHECKED = SHORT | {"data.val": [{"prompt": "Check."}], "train.eval_at_start": False}
LORA = {"model.lora_rank": 2, "optim.lr": 0.03}
MTP = {"mtp.fc.weight": torch.arange(6, dtype=torch.bfloat16).view(2, 3)}


def export(*arguments):
    return CliRunner().invoke(app, ["export", *map(str, arguments)])


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def published(folder, net, more=MTP):
    """With a tensor that transformers does not load, and a file that it does not write."""
    tiny.save(folder, net)
    save_file(tensors(folder) | more, folder / "model.safetensors", {"format": "pt"})
    (folder / "preprocessor_config.json").write_text('{"size": 16}')
    return folder


def gap(model, result):
    """To the log-probabilities with which the trained policy sampled."""
    (line,) = result.lines("validation/step_1.jsonl")
    with torch.no_grad():
        found = reference.logprobs(model.eval(), line["prompt_ids"], line["response_ids"])
    return (found - torch.tensor(line["logprobs"])).abs().max()


@pytest.mark.parametrize("method", [{"optim.weight_decay": 0.5}, LORA], ids=["full", "lora"])
@pytest.mark.parametrize(
    "family",
    [
        name
        if name in ("qwen3_5", "gemma3", "glm4_moe")
        else pytest.param(name, marks=pytest.mark.slow)
        for name in MODELS
    ],
)
def test_export_is_the_base_with_trained_values(run, tmp_path, family, method):
    net = build(family)
    base, kind = published(tmp_path / "base", net), type(net)
    result = run(CHECKED | method | {"model.path": base})
    model = result.path / "model"
    ours, theirs = tensors(model), tensors(base)
    assert {n: t.shape for n, t in ours.items()} == {n: t.shape for n, t in theirs.items()}
    for name in (n for n in theirs if n in MTP or OF_TOWER.search(n)):
        torch.testing.assert_close(ours[name], theirs[name], atol=0, rtol=0)
    own = {n: d for n, d in files(model).items() if not n.startswith(("adapter/", "model.safe"))}
    assert own.keys() | {"model.safetensors"} == files(base).keys()
    assert all(data == files(base)[n] for n, data in own.items() if n != "generation_config.json")
    assert gap(net, result) > 0.01
    is_causal = type(net.config) in AutoModelForCausalLM._model_mapping
    for loader in (kind, AutoModelForCausalLM)[: 1 + is_causal]:
        exported, report = loader.from_pretrained(model, output_loading_info=True)
        assert not report["missing_keys"] and gap(exported, result) < 1e-4
        if method is LORA:
            adapted = PeftModel.from_pretrained(loader.from_pretrained(base), model / "adapter")
            assert gap(adapted.get_base_model(), result) < 1e-4
    assert export(result.path, tmp_path / "again").exit_code == 0
    assert files(tmp_path / "again") == files(model)


def without_prefix(folder):
    """As GPT-2 is published, with a mask that transformers no longer stores."""
    tiny.save(folder, tiny.model("gpt2", head_dim=...))
    stored = {name.removeprefix("transformer."): t for name, t in tensors(folder).items()}
    save_file(stored | {"h.0.attn.bias": torch.ones(1, 1, 2, 2)}, folder / "model.safetensors")


def tied_twice(folder):
    """As Qwen3-0.6B is published."""
    net = tiny.model(tie_word_embeddings=True)
    published(folder, net, {"lm_head.weight": net.lm_head.weight.detach().clone()})


def fused_in_shards(folder):
    net = tiny.model("mixtral", num_local_experts=3, num_experts_per_tok=2)
    net.save_pretrained(folder, max_shard_size=60_000, save_original_format=False)
    tiny.tokenizer().save_pretrained(folder)


def pickled(folder):
    published(folder, tiny.model())
    torch.save(tensors(folder), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize("method", [{}, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("save", [without_prefix, tied_twice, fused_in_shards, pickled])
def test_tensors_keep_the_names_and_files_that_they_had(run, tmp_path, save, method):
    save(base := tmp_path / "base")
    result = run(CHECKED | method | {"model.path": base})
    model = result.path / "model"
    if save is pickled:
        assert tensors(model).keys() == torch.load(base / "pytorch_model.bin").keys()
        assert not (model / "pytorch_model.bin").exists()
    for file in base.glob("*.safetensors"):
        assert load_file(model / file.name).keys() == load_file(file).keys()
    assert gap(AutoModelForCausalLM.from_pretrained(model), result) < 1e-4


def test_all_of_the_folder_is_kept_but_other_weights_and_data(run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("baton.checkpoint.export.base._RECORDED_BYTES", 50_000)
    base = published(tmp_path / "base", tiny.model())
    save_file({"draft.weight": torch.ones(2)}, base / "mtp.safetensors")
    kept = {"LICENSE": b"terms", "code/parser.py": b"pass", "large.model": bytes(60_000)}
    left = ["consolidated.safetensors", "original/params.json", "original/weights.pth"]
    left += ["code/rows.csv", "hf_token.txt", ".env", ".git/config"]
    for name, data in (kept | dict.fromkeys(left, b"stale")).items():
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_bytes(data)
    shutil.copy(base / "model.safetensors", base / "backup.safetensors")
    expected = files(base).keys() - {*left, "backup.safetensors"} | {"linked/parser.py"}
    (base / "linked").symlink_to(base / "code")
    (base / "code/up").symlink_to(base)
    found = files(run(SHORT | {"model.path": base}).path / "model")
    assert found.keys() == expected and kept.items() <= found.items()
    assert "leaves out backup.safetensors, code/rows.csv, consolidated" in capsys.readouterr().out


@pytest.mark.parametrize("has_file", [True, False])
def test_export_stops_where_training_did(run, tmp_path, has_file):
    base = published(tmp_path / "base", tiny.model(eos_token_id=tiny.EOT))
    edit(base / "generation_config.json", temperature=0.6)
    if not has_file:
        (base / "generation_config.json").unlink()
    model = AutoModelForCausalLM.from_pretrained(run(SHORT | {"model.path": base}).path / "model")
    assert model.generation_config.eos_token_id == [tiny.EOT, tiny.EOS]  # the tokenizer's is added
    assert (model.generation_config.temperature == 0.6) == has_file


def test_a_given_template_replaces_the_bases_wherever_that_stands(run, tmp_path):
    base, own = published(tmp_path / "base", tiny.model()), f"X{tiny.TEMPLATE}"
    (base / "chat_template.jinja").unlink()
    edit(base / "tokenizer_config.json", chat_template=tiny.TEMPLATE)
    (base / "chat_template.json").write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
    assert "chat_template.jinja" not in files(run(SHORT | {"model.path": base}).path / "model")
    model = run(SHORT | LORA | {"model.path": base, "data.chat_template": own}).path / "model"
    for name in ("tokenizer_config.json", "chat_template.json"):
        assert json.loads((model / name).read_text())["chat_template"] == own
    for folder in (model, model / "adapter"):
        assert AutoTokenizer.from_pretrained(folder).chat_template == own


def test_small_change_survives_the_merge_into_a_bfloat16_base(run, tmp_path):
    base = published(tmp_path / "base", tiny.model().bfloat16())
    small = {"model.path": base, "model.dtype": "bfloat16", "optim.lr": 1e-4, "train.steps": 2}
    result = run(LORA | small)
    start = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    before = torch.nn.utils.parameters_to_vector(start.parameters())
    exact = PeftModel.from_pretrained(start, result.path / "model/adapter").merge_and_unload()
    learned = torch.nn.utils.parameters_to_vector(exact.parameters()) - before

    def lost(folder):
        merged = AutoModelForCausalLM.from_pretrained(folder).parameters()
        return (
            torch.nn.utils.parameters_to_vector(merged) - before - learned
        ).norm() / learned.norm()

    assert learned.norm() > 0 and lost(result.path / "model") < 1e-3
    rounded = export(result.path, tmp_path / "rounded", "--dtype", "bfloat16")
    assert lost(tmp_path / "rounded") > 0.2
    assert f"loses {lost(tmp_path / 'rounded'):.0%} of what the adapter" in rounded.stderr


@pytest.mark.parametrize("method", [{}, LORA], ids=["full", "lora"])
def test_base_may_go_during_the_run_and_is_named_afterwards(
    run, base, tmp_path, monkeypatch, method
):
    monkeypatch.setattr("baton.checkpoint.export.base._RECORDED_BYTES", 50_000)
    more = {"mtp.large": torch.ones(60_000, dtype=torch.uint32)}
    start, moved = published(tmp_path / "base", tiny.model(), more), tmp_path / "moved"
    shutil.copytree(start, moved)

    def reward(response):
        shutil.rmtree(start, ignore_errors=True)
        return base["reward.function"](response)

    result = run(SHORT | method | {"model.path": start, "reward.function": reward})
    assert tensors(result.path / "model").keys() == tensors(moved).keys()
    failed = export(result.path, tmp_path / "out")
    assert failed.exit_code == 2 and "--base" in failed.stderr and not (tmp_path / "out").exists()
    other = export(result.path, tmp_path / "out", "--base", tiny.save(tmp_path / "other"))
    assert other.exit_code == 2 and "does not hold the weights" in other.stderr
    assert export(result.path, tmp_path / "alone", "--base", "none").exit_code == 2 * bool(method)
    assert export(result.path, tmp_path / "out", "--base", moved).exit_code == 0
    assert (
        files(tmp_path / "out")["model.safetensors"]
        == files(result.path / "model")["model.safetensors"]
    )


def test_checkpoint_with_few_untrained_tensors_needs_no_base(run, tmp_path):
    base = published(tmp_path / "base", tiny.model())
    result = run(SHORT | {"model.path": base})
    shutil.rmtree(base)
    assert export(result.path, tmp_path / "out").exit_code == 0
    assert files(tmp_path / "out") == files(result.path / "model")


@pytest.mark.parametrize(
    "net",
    [tiny.model(), tiny.model("gpt2", head_dim=...), tiny.model("granite")],
    ids=["llama", "another name for the head", "no classifier in transformers"],
)
def test_critic_is_exported_and_starts_another_run(run, tmp_path, net):
    ppo = SHORT | LORA | {"recipe": "ppo", "critic.lr": 0.01, "train.updates_per_step": 1}
    result = run(ppo | {"model.path": tiny.save(tmp_path / "base", net)})
    assert export(result.path, tmp_path / "critic", "--critic").exit_code == 0
    assert (
        export(result.path / "checkpoints/global_step_1/critic", tmp_path / "same").exit_code == 0
    )
    assert files(tmp_path / "critic") == files(tmp_path / "same")
    (shard,) = result.path.glob("checkpoints/*/*/shard_0.safetensors")
    stored = {n[7:]: t for n, t in load_file(shard).items() if n.startswith("critic/")}
    torch.testing.assert_close(tensors(tmp_path / "critic"), stored, atol=0, rtol=0)
    if hasattr(transformers, f"{type(net.base_model).__name__[:-5]}ForTokenClassification"):
        critic = AutoModelForTokenClassification.from_pretrained(tmp_path / "critic")
        torch.testing.assert_close(dict(critic.state_dict()), stored, atol=0, rtol=0)
    again = run(ppo | {"model.path": tmp_path / "base", "critic.path": tmp_path / "critic"})
    assert again.metrics[0]["critic/loss"] != result.metrics[0]["critic/loss"]


def test_touching_the_base_is_no_change(run, base, tmp_path):
    start = published(tmp_path / "base", tiny.model())

    def reward(response):
        os.utime(start / "model.safetensors", (0, 0))
        return base["reward.function"](response)

    result = run(CHECKED | LORA | {"model.path": start, "reward.function": reward})
    assert gap(AutoModelForCausalLM.from_pretrained(result.path / "model"), result) < 1e-4


def test_run_without_a_critic_says_so(run, tmp_path):
    assert "Leave --critic out" in export(run(SHORT).path, tmp_path, "--critic").stderr


def test_extending_a_run_removes_only_what_baton_wrote(run, tmp_path):
    base = published(tmp_path / "base", tiny.model())
    (base / "README.md").write_text("The base's card")
    settings = SHORT | {"model.path": base, "output_dir": tmp_path / "out"}
    model = run(settings).path / "model"
    own = {"notes.txt": b"mine", "gguf/q4.gguf": b"quantized", "README.md": b"My card"}
    for name, data in own.items():
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_bytes(data)
    (model / "config.json").write_text(edited := (model / "config.json").read_text() + " ")
    run(settings | {"train.steps": 2, "model.dtype": "bfloat16"})
    assert own.items() <= files(model).items()
    assert (model / "config.json.yours-1").read_text() == edited
    assert AutoModelForCausalLM.from_pretrained(model).dtype == torch.bfloat16
    assert files(model).keys() == {*own, *files(base), "config.json.yours-1"}


def test_stored_lora_run_exports_resumes_and_reports(tmp_path, monkeypatch):
    stored = shutil.copytree(Path(__file__).parents[1] / "stored/format-1-lora", tmp_path / "copy")
    monkeypatch.chdir(stored)
    run, start = stored / "runs/start-rows", stored / "start"
    assert "--base" in export(run, "out").stderr
    assert export(run, "out", "--base", start).exit_code == 0
    then, now = tensors(run / "model"), tensors(stored / "out")
    assert now.keys() == tensors(start).keys() > then.keys()
    torch.testing.assert_close({name: now[name] for name in then}, then)
    assert export(run, "critic", "--critic", "--base", start).exit_code == 0
    critic, report = AutoModelForTokenClassification.from_pretrained(
        "critic", output_loading_info=True
    )
    assert not any(report.values()) and critic.score.weight.any()

    (run / "model/notes.txt").write_text("mine")
    command = "train ppo model.path=start data.train=rows.jsonl reward.function=reward.py:score "
    command += "reward.workers=0 rollout.group_size=2 rollout.max_response_tokens=4 optim.lr=0.03 "
    command += "train.prompts_per_step=2 model.lora_rank=2 critic.lr=0.01 train.steps=2"
    assert "Resuming after step 1" in CliRunner().invoke(app, command).output
    assert files(run / "model").keys() == {*files(stored / "out"), "notes.txt"}
    assert tensors(run / "model").keys() == now.keys()
    assert CliRunner().invoke(app, ["report", str(run)]).exit_code == 0


@pytest.mark.gpu
@pytest.mark.parametrize("method", [{}, LORA], ids=["full", "lora"])
def test_run_on_an_accelerator_resumes_and_exports(run, tmp_path, monkeypatch, method):
    monkeypatch.undo()  # of on_cpu
    base = published(tmp_path / "base", tiny.model().bfloat16())
    settings = CHECKED | method | {"model.path": base, "model.dtype": "auto", "train.offload": True}
    result = run(settings)
    trained = gap(AutoModelForCausalLM.from_pretrained(result.path / "model"), result)
    assert trained < 0.1 < gap(AutoModelForCausalLM.from_pretrained(base), result)
    assert run(settings | {"output_dir": result.path, "train.steps": 2}).saved_steps == [1, 2]
    assert export(result.path, tmp_path / "again").exit_code == 0
    assert files(tmp_path / "again") == files(result.path / "model")
