"""Exports and checkpoints of runs on images: the tower, the processor and the template."""

import json
from pathlib import Path

import pytest
import torch
import vision
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoProcessor

import baton
from baton.checkpoint.export.folder import export_model
from baton.errors import CheckpointError, ConfigError

CHAT = [
    {
        "role": "user",
        "content": [
            {"type": "image", "image": vision.picture(0, (48, 40))},
            {"type": "text", "text": "What?"},
        ],
    }
]
OPTIONS = {
    "idefics3": {"size": {"longest_edge": 48}},
    "gemma3": {"image_mean": [0.1, 0.2, 0.9]},
}
TOWER, LORA = {"model.train_tower": True}, {"model.lora_rank": 2}
slow = pytest.mark.slow


def base(folder, family):
    """With the names of the published files, which transformers no longer writes."""
    path = vision.save(folder / "base", family)
    if family == "gemma3":
        weights = load_file(file := folder / "base/model.safetensors")
        old = {
            n.replace("vision_tower.", "vision_tower.vision_model."): w for n, w in weights.items()
        }
        save_file(old, file, {"format": "pt"})
    options = OPTIONS.get(family, {"max_pixels": 1024})
    model = {"model.path": path, "model.dtype": "float32", "model.processor_kwargs": options}
    return model | {"optim.lr": 0.01}


def rollout(session):
    [[sampled]] = session.sample([CHAT], n=1, max_tokens=3)
    return sampled


def step(session):
    session.forward_backward([sampled := rollout(session)], [1.0])
    session.optim_step()
    return sampled


def own(session, sampled):
    return session.logprobs([sampled])[0]


@torch.no_grad()
def in_transformers(folder, sampled, adapter=None):
    net, processor = vision.load(folder)
    if adapter:
        net = PeftModel.from_pretrained(net, adapter)
        processor.image_processor = type(processor.image_processor).from_pretrained(adapter)
    elif not net.config.model_type.startswith("qwen"):  # whose part for video needs torchvision
        processor = AutoProcessor.from_pretrained(folder)
    inputs = vision.inputs(processor, CHAT)
    assert tuple(inputs["input_ids"][0].tolist()) == sampled.prompt_ids
    return vision.logprobs(net, inputs, sampled.response_ids)


def changed(folder, other):
    before, after = (load_file(Path(each, "model.safetensors")) for each in (folder, other))
    assert before.keys() == after.keys()
    return {name for name in before if not before[name].equal(after[name])}


def cases():
    for family in vision.FAST:
        for name, more in {"frozen": {}, "tower": TOWER, "lora": TOWER | LORA}.items():
            is_quick = (family, name) in (("idefics3", "tower"), ("qwen3_5", "lora"))
            yield pytest.param(family, more, id=f"{family}-{name}", marks=[] if is_quick else slow)


@pytest.mark.parametrize(("family", "more"), list(cases()))
def test_export_gives_the_sessions_logprobs(family, more, tmp_path):
    settings = base(tmp_path, family) | more
    with baton.Session(settings) as session:
        expected = own(session, sampled := step(session))
        session.export(out := tmp_path / "out")
        session.save(tmp_path / "saved")
        step(session)
        session.load(tmp_path / "saved")
        torch.testing.assert_close(own(session, sampled), expected)
    torch.testing.assert_close(in_transformers(out, sampled), expected, atol=1e-4, rtol=0)
    assert any("vis" in name for name in changed(settings["model.path"], out)) == bool(more)
    if "model.lora_rank" in more:
        found = in_transformers(settings["model.path"], sampled, out / "adapter")
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    export_model(str(tmp_path / "saved"), tmp_path / "again", dtype=None, trust_remote_code=False)
    for file in filter(Path.is_file, out.rglob("*")):
        assert file.read_bytes() == (tmp_path / "again" / file.relative_to(out)).read_bytes()


@slow
@pytest.mark.parametrize("family", vision.FAST)
@pytest.mark.parametrize("was_trained", [False, True])
@pytest.mark.parametrize("is_trained", [False, True])
def test_given_adapter_is_applied_in_full_or_refused(family, was_trained, is_trained, tmp_path):
    settings = base(tmp_path, family)
    with baton.Session(settings | LORA | {"model.train_tower": was_trained}) as session:
        expected = own(session, sampled := step(session))
        session.export(tmp_path / "out")
    settings |= {"model.path": str(tmp_path / "out/adapter"), "model.train_tower": is_trained}
    if is_trained > was_trained or (was_trained > is_trained and family == "qwen3_5"):
        with pytest.raises(ConfigError, match=r"model\.train_tower"):
            baton.Session(settings).close()
        return
    with baton.Session(settings) as session:
        torch.testing.assert_close(own(session, sampled), expected, atol=1e-4, rtol=0)
        expected = own(session, sampled := step(session))
        session.export(tmp_path / "next")
    found = in_transformers(tmp_path / "next", sampled)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_adapter_that_would_leave_a_trained_tower_alone_is_refused(tmp_path):
    settings = base(tmp_path, "qwen2_5_vl") | TOWER | LORA | {"model.lora_targets": ["q_proj"]}
    with pytest.raises(ConfigError, match=r"no layer of the tower\. Add some of .*qkv"):
        baton.Session(settings).close()


@pytest.mark.parametrize(
    ("more", "was"),
    [
        (LORA, True),
        *(pytest.param(*c, marks=slow) for c in [(LORA, False), ({}, True), ({}, False)]),
    ],
)
def test_checkpoint_does_not_load_with_the_other_setting(more, was, tmp_path):
    settings = base(tmp_path, "idefics3") | more
    with baton.Session(settings | {"model.train_tower": was}) as session:
        session.save(tmp_path / "saved")
    with (
        baton.Session(settings | {"model.train_tower": not was}) as session,
        pytest.raises(CheckpointError, match=f"model.train_tower was {was}"),
    ):
        session.load(tmp_path / "saved")


@slow
@pytest.mark.parametrize("stored", ["tokenizer_config.json", "chat_template.json", "nested"])
def test_processor_has_the_template_and_settings_of_the_run(stored, tmp_path):
    settings = base(tmp_path, "idefics3")
    template = (jinja := tmp_path / "base/chat_template.jinja").read_text()
    if stored == "chat_template.json":  # which the processor prefers, and baton does not
        jinja.with_name(stored).write_text(json.dumps({"chat_template": f"Old. {template}"}))
    elif stored == "tokenizer_config.json":  # which the processor does not read
        file = jinja.with_name(stored)
        file.write_text(json.dumps(json.loads(file.read_text()) | {"chat_template": template}))
        jinja.unlink()
    else:  # as transformers 5 saves it
        AutoProcessor.from_pretrained(jinja.parent).save_pretrained(jinja.parent)
        jinja.with_name("preprocessor_config.json").unlink()
        settings["data.chat_template"] = template = template.replace("a:", "b:")
    with baton.Session(settings) as session:
        sampled = rollout(session)
        session.export(tmp_path / "out")
    processor = AutoProcessor.from_pretrained(tmp_path / "out")
    assert processor.chat_template == template
    ids = processor.apply_chat_template(CHAT, tokenize=True, add_generation_prompt=True)
    assert tuple(ids[0]) == sampled.prompt_ids


def reward(response):
    return sum(response.encode()) % 7


@slow
@pytest.mark.parametrize("more", [{}, LORA])
@pytest.mark.parametrize("family", ["idefics3", "qwen3_5"])
def test_run_resumes_exports_and_evaluates_its_tower(family, more, tmp_path):
    rows = [{"prompt": "What?", "images": [vision.picture(n, (48, 40))]} for n in range(2)]
    settings = base(tmp_path, family) | TOWER | more
    settings |= {"data.train": rows, "reward": {"function": reward, "workers": 0}}
    settings |= {
        "rollout": {"group_size": 4, "max_response_tokens": 4},
        "optim.schedule": "constant",
    }
    settings |= {"train.prompts_per_step": 2}
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    for steps, folder in ((2, whole), (1, parts), (2, parts)):
        baton.train(settings | {"train.steps": steps, "output_dir": str(folder)})
    assert not changed(whole / "model", parts / "model")
    assert any("vis" in name for name in changed(settings["model.path"], whole / "model"))
    frozen = {"model.train_tower": False, "checkpoint.allow_changes": True, "train.steps": 3}
    with pytest.raises(ConfigError, match=r"model\.train_tower"):
        baton.train(settings | frozen | {"output_dir": str(parts)})

    def evaluated(path):
        given = {"model.path": str(path), "data.val": rows, "reward": settings["reward"]}
        out = tmp_path / f"eval-{path.name}"
        baton.evaluate(given | {"rollout.max_response_tokens": 4, "output_dir": str(out)})
        [file] = out.rglob("responses.jsonl")
        lines = map(json.loads, file.read_text().splitlines())
        return [each for line in lines for each in (*line["prompt_ids"], *line["logprobs"])]

    expected = pytest.approx(evaluated(whole / "model"), abs=1e-4)
    assert evaluated(whole / "checkpoints/global_step_2") == expected


@pytest.mark.cluster
@pytest.mark.parametrize("more", [{}, LORA])
def test_separate_sampler_gets_the_trained_tower(more, tmp_path):
    apart = {"cluster": {"runtime": "ray", "colocate": False, "samplers": 1}}
    with baton.Session(base(tmp_path, "qwen3_5") | TOWER | more | apart) as session:
        for _ in range(2):
            step(session)
            sampled = rollout(session)
            found = torch.tensor(sampled.logprobs)
            torch.testing.assert_close(found, own(session, sampled), atol=1e-4, rtol=0)
