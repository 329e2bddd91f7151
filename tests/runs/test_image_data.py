"""Whole runs and sessions on rows with images: SFT, DPO, resuming and verl's layout."""

import json
import signal
import subprocess
import sys
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import injection
import pyarrow
import pytest
import tiny
import torch
import vision
import yaml
from pyarrow import parquet

import baton
from baton import BatonError, Rollout
from baton.agents import Collector
from baton.loops import evaluation

pytestmark = pytest.mark.usefixtures("on_cpu")


def png(seed):
    vision.picture(seed).save(buffer := BytesIO(), "PNG")
    return buffer.getvalue()


def asked(seed, text="What?"):
    parts = [{"type": "image", "image": vision.picture(seed)}, {"type": "text", "text": text}]
    return {"role": "user", "content": parts}


def plain_logprobs(folder, messages, reply):
    net, processor = vision.load(folder)
    ids = [*processor.tokenizer.encode(reply, add_special_tokens=False), tiny.EOS]
    return vision.logprobs(net, vision.inputs(processor, messages), ids).detach()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vision.save(tmp_path_factory.mktemp("model"), "idefics3")


@pytest.fixture
def on_files(base, folder, tmp_path):
    """Settings for rows that differ in their image alone."""
    (tmp_path / "data").mkdir()
    for seed in range(4):
        (tmp_path / f"data/{seed}.png").write_bytes(png(seed))
    rows = [{"prompt": "What?", "image": f"{seed}.png"} for seed in range(4)] + [{"prompt": "Hi"}]
    (tmp_path / "data/rows.json").write_text(json.dumps(rows))
    own = {"model.path": folder, "data.train": str(tmp_path / "data/rows.json")}
    return base | own | {"output_dir": str(tmp_path / "out")}


def test_sft_has_the_loss_of_transformers_and_its_config_runs_again(folder, tmp_path, result_at):
    images = [vision.picture(0), png(1)]
    rows = [{"prompt": "What?", "image": image, "completion": "Yes"} for image in images]
    settings = {"model.path": folder, "data.train": rows, "train.steps": 1}
    first = result_at(baton.sft(settings | {"output_dir": tmp_path / "first"}).output_dir)
    wanted = torch.cat([plain_logprobs(folder, [asked(seed)], "Yes") for seed in range(2)])
    assert first.metrics[0]["loss"] == pytest.approx(-wanted.mean().item(), abs=1e-5)
    stored = yaml.safe_load((first.path / "config.yaml").read_text())
    result_at(baton.sft(stored | {"output_dir": tmp_path / "again"}).output_dir).assert_is(first)


@pytest.mark.slow
def test_dpo_learns_opposite_preferences_for_two_images(folder, tmp_path, result_at):
    rows = [
        {"prompt": "What?", "images": [png(seed)], "chosen": chosen, "rejected": rejected}
        for seed, (chosen, rejected) in enumerate(["xy", "yx"])
    ]
    settings = {"model.path": folder, "data.train": rows, "data.val": rows, "optim.lr": 1e-3}
    run = baton.dpo(settings | {"train.steps": 3, "output_dir": tmp_path})
    last = result_at(run.output_dir).metrics[-1]

    def log_ratio(seed, reply):
        now, then = (plain_logprobs(f, [asked(seed)], reply) for f in (tmp_path / "model", folder))
        return (now - then).sum().item()

    margins = [log_ratio(0, "x") - log_ratio(0, "y"), log_ratio(1, "y") - log_ratio(1, "x")]
    assert sum(margins) > 0.01  # without the images they would cancel
    assert last["val/margin"] == pytest.approx(0.1 * sum(margins) / 2, abs=1e-5)


def test_a_run_resumes_on_the_same_images_wherever_they_are(on_files, tmp_path, result_at):
    unbroken = baton.train(on_files | {"output_dir": tmp_path / "unbroken"})
    baton.train(on_files | {"train.steps": 1})
    for change, message in {
        "model.train_tower": (True, "cannot take this change: model.train_tower was false"),
        "model.processor_kwargs": ({"do_image_splitting": False}, "another: model.processor_kw"),
    }.items():
        with pytest.raises(BatonError, match=message[1]):
            baton.train(on_files | {change: message[0]})
    (tmp_path / "data").rename(tmp_path / "moved")
    moved = on_files | {"data.train": str(tmp_path / "moved/rows.json")}
    (tmp_path / "moved/3.png").write_bytes(png(4))
    with pytest.raises(BatonError, match=r"data\.train gives other prompts"):
        baton.train(moved)
    (tmp_path / "moved/3.png").write_bytes(png(3))
    resumed = result_at(baton.train(moved).output_dir)
    torch.testing.assert_close(
        resumed.weights, result_at(unbroken.output_dir).weights, atol=0, rtol=0
    )


@pytest.mark.slow
def test_eval_reads_a_folder_of_images_with_its_metadata(on_files, tmp_path):
    pytest.importorskip("datasets")
    (tmp_path / "data/rows.json").unlink()
    rows = [{"file_name": f"{seed}.png", "prompt": "What?", "answer": seed} for seed in range(4)]
    (tmp_path / "data/metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    seen = {}

    def reward(images, answer):
        seen[answer] = [image.tobytes() for image in images]
        return 0

    settings = {key: on_files[key] for key in ("model.path", "output_dir", "reward.workers")}
    settings |= {"data.val": f"{tmp_path}/data:train", "rollout.max_response_tokens": 2}
    baton.evaluate(settings | {"reward.function": reward})
    assert seen == {seed: [vision.picture(seed).tobytes()] for seed in range(4)}


@pytest.mark.slow
def test_killed_again_and_again_it_is_the_unbroken_run(on_files, tmp_path, result_at):
    rows = [{"prompt": "What?", "images": [{"bytes": png(seed)}]} for seed in range(5)]
    parquet.write_table(pyarrow.Table.from_pylist(rows), path := tmp_path / "rows.parquet")
    config = on_files | {"data.train": [on_files["data.train"], str(path)], "reward.function": None}
    config |= {
        "train.steps": 30,
        "checkpoint.every": 1,
        "optim.lr": 1e-3,
        "model.train_tower": True,
    }
    command = [sys.executable, Path(__file__).with_name("killer.py"), json.dumps(config), "6"]
    env = injection.environment_with_tests()
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    tries = json.loads((tmp_path / "out.json").read_text())
    assert [each["status"] for each in tries] == [-signal.SIGKILL] * 6
    assert tries[-1]["whole"]
    result_at(tmp_path / "out").assert_is(result_at(tmp_path / "out-unbroken"))


@pytest.mark.parametrize("has_images", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_verl_trains_the_tower_where_its_data_has_images(folder, tmp_path, result_at, has_images):
    rows = [
        {
            "data_source": "own",
            "prompt": [{"role": "user", "content": "<image>" * has_images + "What?"}],
            "images": [{"bytes": png(seed), "path": None}] * has_images,
            "reward_model": {"ground_truth": "1"},
        }
        for seed in range(2)
    ]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "train.parquet")
    (tmp_path / "reward.py").write_text(
        "def compute_score(solution_str): return sum(solution_str.encode())"
    )
    done = injection.command(
        *("verl", f"data.train_files={tmp_path}/train.parquet", "data.image_key=images"),
        *(f"actor_rollout_ref.model.path={folder}", f"trainer.default_local_dir={tmp_path}/run"),
        "data.train_batch_size=2",
        f"custom_reward_function.path={tmp_path}/reward.py",
        *("algorithm.adv_estimator=grpo", "actor_rollout_ref.rollout.n=4"),
        *("actor_rollout_ref.actor.ppo_mini_batch_size=2", "data.max_response_length=8"),
        *("data.max_prompt_length=128", "trainer.n_gpus_per_node=1", "trainer.total_epochs=1"),
        *("trainer.logger=console", "baton.reward.workers=0"),
    )
    assert done.exit_code == 0, done.output
    assert ("2 different, in 2 of 2 rows" in done.output) == has_images
    before, after = (
        vision.load(path)[0].model.connector for path in (folder, tmp_path / "run/model")
    )
    assert all(map(torch.equal, before.parameters(), after.parameters())) != has_images


@pytest.mark.slow
def test_a_critic_reads_images_by_the_processor_of_the_policys_adapter(
    on_files, result_at, tmp_path
):
    small = {"model.processor_kwargs": {"do_image_splitting": False}}
    baton.train(on_files | small | {"model.lora_rank": 2, "train.steps": 1})
    again = on_files | {"model.path": str(tmp_path / "out/model/adapter"), "model.lora_rank": 2}
    again |= {"algorithm.advantage": "gae"}
    wanted = result_at(baton.train(again | small | {"output_dir": tmp_path / "told"}).output_dir)
    found = result_at(baton.train(again | {"output_dir": tmp_path / "found"}).output_dir)
    assert found.metrics[-1]["critic/loss"] == wanted.metrics[-1]["critic/loss"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "glm4v"])
def test_a_teacher_whose_processor_differs_is_named_with_the_fix(on_files, tmp_path, name):
    policy, teacher = (vision.save(tmp_path / each, name) for each in ("policy", "teacher"))
    file = Path(teacher, "preprocessor_config.json")
    own = json.loads(file.read_text())
    size = {"shortest_edge": 128, "longest_edge": 256}
    key, value = ("size", size) if "size" in own else ("max_pixels", 256)
    file.write_text(json.dumps(own | {key: value}))
    settings = on_files | {"model.path": policy, "algorithm.teacher": teacher, "train.steps": 1}
    with pytest.raises(BatonError, match=r"6 tokens .*algorithm\.teacher.*processor_kwargs"):
        baton.train(settings)
    fix = {"model.processor_kwargs": {key: value}, "output_dir": tmp_path / "fixed"}
    assert baton.train(settings | fix).output_dir.joinpath("model").is_dir()


@pytest.mark.parametrize("has_image", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_only_images_bring_in_the_template_that_the_processor_alone_reads(
    base, tmp_path, result_at, has_image
):
    folder = Path(vision.save(tmp_path / "model", "idefics3"))
    for_images = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    for_text = "{% for m in messages %}{{ 'T:' + m.content + eos_token }}{% endfor %}"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": for_images}))
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"chat_template": for_text}))
    rows = [{"prompt": "What?"} | ({"image": png(0)} if has_image else {})] * 2
    settings = {"model.path": str(folder), "data.train": rows, "train.steps": 1}
    run = result_at(baton.train(base | settings | {"output_dir": tmp_path / "out"}).output_dir)
    processor = vision.load(run.path / "model")[1]
    assert processor.tokenizer.chat_template == (for_images if has_image else for_text)
    message = asked(0) if has_image else {"role": "user", "content": "What?"}
    wanted = vision.inputs(processor, [message])["input_ids"][0].tolist()
    assert run.rollouts()[0]["prompt_ids"] == wanted
    kept = json.loads((run.path / "model/chat_template.json").read_text())
    assert kept["chat_template"] == for_images


@pytest.fixture(scope="module")
def session(folder):
    settings = {"model.path": folder, "model.dtype": "float32", "rollout.max_response_tokens": 4}
    with baton.Session(settings) as session:
        yield session


CHAT = [asked(0), {"role": "assistant", "content": "A"}, asked(1, "And?")]
CHAT += [{"role": "assistant", "content": "B"}]


def test_a_session_samples_renders_and_reads_images(session, folder):
    net, processor = vision.load(folder)
    groups = session.sample(
        [[asked(0)], {"prompt": "What?", "images": [png(1)]}], n=1, temperature=0
    )
    for seed, [rollout] in enumerate(groups):
        inputs = vision.inputs(processor, [asked(seed)])
        wanted = vision.logprobs(net, inputs, rollout.response_ids).tolist()
        assert rollout.logprobs == pytest.approx(wanted, abs=1e-4)
        assert session.logprobs([rollout])[0].tolist() == pytest.approx(wanted, abs=1e-4)
        assert rollout.prompt.images[0].image.data  # and so nothing outlasts it
    wanted = [plain_logprobs(folder, CHAT[:end], CHAT[end]["content"]) for end in (1, 3)]
    torch.testing.assert_close(
        session.logprobs([session.render(CHAT)]), [torch.cat(wanted)], atol=1e-4, rtol=0
    )


def test_a_rollout_whose_images_no_longer_fit_is_refused(session):
    whole = session.render(CHAT)
    [span], ids, mask, prompt = whole.images, whole.response_ids, whole.response_mask, whole.prompt

    def part(start, end):
        return replace(whole, response_ids=ids[start:end], response_mask=mask[start:end])

    for rollout, message in [
        (part(0, span.end - 1), "not all at response_ids"),
        (part(1, None), "not all at response_ids"),
        (replace(whole, prompt=replace(prompt, token_ids=(5, *whole.prompt_ids))), "at prompt_ids"),
        (replace(whole, response_mask=(1,) * len(ids)), "which are an image's tokens"),
        (replace(whole, restarts=(span.start + 1,)), "a restart within an image"),
        (Rollout.from_tokens(whole.prompt_ids, ids[:2]), "without the image"),
    ]:
        with pytest.raises(BatonError, match=message):
            session.forward_backward([rollout], loss="cross_entropy")
    assert len(session.logprobs([part(0, len(ids) - 1)])[0]) == sum(mask) - 1


def test_an_evaluation_has_few_images_under_way_at_once(folder, tmp_path, monkeypatch):
    sizes, run = [], Collector.run
    monkeypatch.setattr(evaluation, "BATCH_IMAGE_PROMPTS", 2)
    monkeypatch.setattr(
        Collector, "run", lambda own, draws, step: sizes.append(len(draws)) or run(own, draws, step)
    )
    rows = [{"prompt": "What?", "image": png(seed)} for seed in range(5)]
    baton.evaluate(
        {"model.path": folder, "data.val": rows, "rollout.max_response_tokens": 2}
        | {"reward.function": lambda response: 1, "reward.workers": 0, "output_dir": tmp_path}
    )
    assert sizes == [2, 2, 1]
