"""Two experiments never become one run."""

import json
import os
import shutil
from decimal import Decimal
from functools import partial
from pathlib import Path

import injection
import pytest
import tiny
import torch
from safetensors.torch import load_file

import baton
from baton.errors import ConfigError

REWARD = """
import zlib
from scale import SCALE

def score(response, weight, bonus=0):
    return SCALE * weight * zlib.crc32(response.encode()) / 2**32
"""
ROWS = [{"prompt": f"Say {n}.", "answer": str(n), "other": "x", "weight": 1} for n in range(4)]
ALLOW = {"checkpoint.allow_changes": True}


def write_rows(path, **changes):
    path.write_text("".join(json.dumps(row | changes) + "\n" for row in ROWS))


def replace_in(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def project(base, model_path, tmp_path, monkeypatch):
    """Trains in a working folder with a model, data and a reward."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model_path, "tiny")
    write_rows(Path("rows.jsonl"))
    Path("reward.py").write_text(REWARD)
    Path("scale.py").write_text("SCALE = 1")
    own = {"model.path": "tiny", "data.train": "rows.jsonl", "reward.function": "reward.py:score"}
    own |= {"train.steps": 1, "rollout.max_response_tokens": 2}
    return lambda more=(): baton.train(base | own | dict(more))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda: replace_in(Path("reward.py"), "32\n", "31\n"),
            "reward.function has changed in reward.py",
        ),
        (lambda: replace_in(Path("scale.py"), "1", "-1"), "has changed in scale.py"),
        (lambda: write_rows(Path("rows.jsonl"), bonus=2), "other values in the column bonus"),
        (lambda: {"algorithm.overlong_share": 0.5}, "algorithm.overlong_share was"),
        (lambda: write_rows(Path("rows.jsonl"), weight=2), "other values in the column weight"),
        (lambda: replace_in(Path("tiny/chat_template.jinja"), "a:", "A:"), "the chat template"),
        (lambda: replace_in(Path("tiny/generation_config.json"), ": 2", ": 3"), "end-of-sequence"),
        (lambda: {"data.answer_key": "other"}, "data.answer_key was null and is now other"),
        (lambda: {"data.system_prompt": "Be brief."}, "data.system_prompt was null"),
        (lambda: {"reward.kwargs": {"weight": 3}}, "reward.kwargs was"),
        (lambda: {"reward.function": "exact"}, "reward.function was"),
        (lambda: {"algorithm.advantage": "rloo"}, "algorithm.advantage was grpo"),
    ],
)
def test_change_of_meaning_is_refused_until_it_is_meant(project, change, cause, capsys):
    out = {"output_dir": "out"}
    project(out)
    out |= change() or {}
    before = Path("out/run.json").read_text()
    with pytest.raises(ConfigError, match=f"finished run.*{cause}.*allow_changes=true"):
        project(out)
    with pytest.raises(ConfigError, match=f"{cause}.*allow_changes=true.*another output_dir"):
        project(out | {"train.steps": 2})
    assert Path("out/run.json").read_text() == before
    assert len(project(out | ALLOW | {"train.steps": 2}).metrics) == 2
    assert len(project(out | {"train.steps": 2}).metrics) == 2
    assert "allow_changes: false" in Path("out/config.yaml").read_text()


def test_comments_and_moves_are_no_change(project, tmp_path, monkeypatch):
    Path("prompt.jinja").write_text("Q: {{ prompt }}")
    same = {"data.prompt_template": "prompt.jinja", "reward.kwargs": {"bonus": Decimal(0)}}
    project(same)
    replace_in(Path("reward.py"), "def score", "def unused(): ...\n# A remark\ndef score")
    write_rows(Path("rows.jsonl"), other="nothing reads it")
    moved = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-moved"))
    monkeypatch.chdir(moved)
    again = project(same | {"train.steps": 2, "train.micro_batch_tokens": 64})
    assert again.output_dir == moved / "runs/tiny-rows"


def test_more_steps_extend_a_run_whose_critic_warms_up_for_a_share_of_them(project):
    warm = {"algorithm.advantage": "gae", "critic.optim": {"warmup_ratio": 1.0, "betas": [0, 0.9]}}
    first, longer = (project(warm | {"train.steps": steps}).output_dir for steps in (1, 2))
    assert first == longer


def test_runs_of_a_sweep_get_their_own_folders_and_find_them_again(project, capsys):
    def names(*changes):
        return [project(change).output_dir.name for change in changes]

    warm = {"optim.warmup_ratio": 1.0, "train.steps": 2}
    assert names({}, {"optim.lr": 0.5, "train.steps": 2}) == ["tiny-rows", "tiny-rows-2"]
    assert "optim.lr was 0.01 and is now 0.5. To continue that one" in capsys.readouterr().out
    assert [line["optim/lr"] for line in project({"optim.lr": 0.5, "train.steps": 3}).metrics] == [
        0.5
    ] * 3
    assert names({"train.seed": 1}, warm) == ["tiny-rows-3", "tiny-rows-4"]
    shutil.rmtree("runs/tiny-rows")
    assert names(warm | {"train.steps": 4}, {"train.seed": 1}) == ["tiny-rows-4", "tiny-rows-3"]
    replace_in(Path("scale.py"), "1", "2")
    with pytest.raises(ConfigError, match=r"tiny-rows-3 holds a finished run.*scale"):
        project({"train.seed": 1})


def test_sweep_over_a_partials_arguments_gets_folders_too(project):
    runs = [project({"reward.function": partial(scaled, by=by)}) for by in (1, 2, 1)]
    assert [run.output_dir.name for run in runs] == ["tiny-rows", "tiny-rows-2", "tiny-rows"]


def scaled(response, by):
    return by * len(response)


def test_numbered_run_survives_the_loss_of_all_folders(project):
    elsewhere = {"optim.lr": 0.5, "checkpoint.dir": "saves"}
    project(), project(elsewhere)
    shutil.rmtree("runs")
    with pytest.raises(ConfigError, match="holds the checkpoints of the run in"):
        project(elsewhere | {"optim.lr": 0.4})
    assert len(project(elsewhere | {"train.steps": 2}).metrics) == 2


def test_runs_that_start_together_do_not_meet(project, base):
    started = []

    def reward(response):
        if os.environ.pop("START_OTHERS", None):  # the first run has no results yet
            with injection.run_folder(Path("runs/tiny-rows")) as folder:
                started.append(folder.is_taken)
        return base["reward.function"](response)

    os.environ["START_OTHERS"] = "1"
    first = project({"reward.function": reward}).output_dir
    assert started == [True]
    for name in ("rollouts", "model", "checkpoints"):
        shutil.rmtree(first / name)
    (first / "metrics.jsonl").unlink()
    with injection.run_folder(first) as held:
        held.open()
        held.note(saved_step=0)
        assert project({"optim.lr": 0.5}).output_dir.name == "tiny-rows-2"
        with pytest.raises(ConfigError, match="another run is using"):
            project({"reward.function": reward})
    assert project({"optim.lr": 0.3}).output_dir == first  # it holds nothing to keep


def test_run_keeps_the_commit_that_it_began_with(run, tmp_path, monkeypatch):
    repo = tmp_path / "models--some--tiny"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (repo / "refs").mkdir(parents=True)

    def publish(seed):
        tiny.save(repo / "snapshots" / (str(seed) * 40), tiny.model(seed=seed))
        (repo / "refs/main").write_text(str(seed) * 40)

    settings = {"model.path": "some/tiny", "model.lora_rank": 2}
    publish(1)
    unbroken, stopped = run(settings), run(settings | {"train.steps": 1})
    publish(2)
    run(settings | {"output_dir": stopped.path})
    assert injection.commit_of_base(stopped.path / "model/adapter") == "1" * 40
    torch.testing.assert_close(
        load_file(stopped.path / "model/model.safetensors"), unbroken.weights
    )
