"""The best checkpoint is kept beside the newest, and a run ends when there is no new one."""

import json
import math
import shutil
import zlib

import injection
import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import baton
from baton.cli.commands import app
from baton.errors import CheckpointError, ConfigError

pytestmark = pytest.mark.usefixtures("on_cpu")

VAL = [{"prompt": "Check.", "answer": "val"}]
PEAK = [0.1, 0.3, 0.2, 0.8, 0.8, 0.4, 0.5]  # at 3, with a tie


class Killed(BaseException):
    """No handler saves anything for it."""


def scripted(values):
    """Settings under which validation gives these rewards, from step 0 on."""

    def reward(response, answer, step):
        return values[step] if answer == "val" else zlib.crc32(response.encode()) / 2**32

    settings = {"data.val": VAL, "train.eval_every": 1, "train.steps": len(values) - 1}
    return settings | {"reward.function": reward, "rollout.max_response_tokens": 2}


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.fixture
def out(tmp_path, result_at):
    return result_at(tmp_path / "out")


@pytest.fixture
def train(base, out):
    return lambda settings: baton.train(base | {"output_dir": out.path} | settings)


def test_best_is_kept_by_default_and_exports_as_that_step(train, run, out, tmp_path, capsys):
    result = train(scripted(PEAK))
    assert out.saved_steps == [3, 6] and out.best_step == result.best_step == 3
    assert result.best_checkpoint == str(out.path / "checkpoints/global_step_3")
    said = capsys.readouterr().out
    assert "is step 3, with val/reward/mean 0.8." in said
    command = said.partition("To export it: baton ")[2].splitlines()[0]
    assert CliRunner().invoke(app, command).exit_code == 0
    at_3 = run(scripted(PEAK) | {"train.steps": 3, "checkpoint.best": None})
    assert at_3.best_step is None
    for folder, wanted in (
        (out.path / "best-model", at_3),
        (result.export(tmp_path / "best", best=True), at_3),
        (result.export(tmp_path / "last"), out),
    ):
        torch.testing.assert_close(weights(folder), wanted.weights, atol=0, rtol=0)
    assert train(scripted(PEAK)).best_step == 3  # of the finished run
    shutil.rmtree(result.best_checkpoint)
    with pytest.raises(CheckpointError, match="names global_step_3, which is gone"):
        result.export(tmp_path / "gone", best=True)


@pytest.mark.parametrize(
    ("schedule", "others"),
    [
        ({"checkpoint.every": 2, "checkpoint.keep": 2}, [4, 6]),
        ({"checkpoint.every": 1, "checkpoint.keep": 1}, [6]),
        pytest.param({"checkpoint.every": 1}, [1, 2, 4, 5, 6], marks=pytest.mark.slow),
        pytest.param(
            {"checkpoint.every": 2, "checkpoint.keep": 3}, [2, 4, 6], marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_best_takes_no_other_checkpoints_place(train, out, schedule, others):
    train(scripted(PEAK) | schedule)
    assert out.saved_steps == sorted([3, *others]) and out.best_step == 3


def test_start_that_stays_the_best_is_said_and_counts_for_patience(train, out, capsys):
    result = train(scripted([0.9, 0.2, 0.5, 0.3, 1, 1]) | {"train.patience": 3})
    assert out.saved_steps == [2, 3] and result.best_step == 2
    assert "in 3 validations since step 0" in result.ended_early
    assert "The model that the run began with did better, with 0.9." in capsys.readouterr().out


def test_patience_survives_a_resume_and_can_be_raised(train, out, monkeypatch):
    settings = scripted([*PEAK, 0.9, 0.1, 0.1]) | {"train.patience": 2, "checkpoint.every": 2}

    def kill(step):
        if step == 5:
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        injection.after_step_is_recorded(patch, kill)
        train(settings)
    for _ in range(2):
        assert train(settings).metrics[-1]["step"] == 5
        assert out.saved_steps == [2, 3, 4, 5]
    result = train(settings | {"train.patience": 4})
    assert result.ended_early is None and result.best_step == 7
    assert out.saved_steps == [2, 4, 5, 6, 7, 8, 9]


def test_patience_waits_for_a_metric_that_comes_later(train):
    settings = {"train.patience": 1, "checkpoint.best": "score"}
    settings["train.hooks"] = lambda step: {"score": -step} if step > 1 else None
    result = train(scripted([0] * 6) | settings)
    assert result.best_step == 2 and result.metrics[-1]["step"] == 3


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("my/error_rate", 2),
        ("max:my/error_rate", 3),
        pytest.param("my/score", 3, marks=pytest.mark.slow),
        pytest.param("min:my/score", 2, marks=pytest.mark.slow),
    ],
)
def test_metric_of_a_hook_with_its_direction(train, out, name, step):
    values = [None, math.nan, 1, 5, math.inf, -math.inf]

    def hook(step):
        return {"my/error_rate": values[step], "my/score": values[step]}

    train({"train.steps": 5, "train.hooks": hook, "checkpoint.best": name})
    assert out.best_step == step and out.saved_steps == [step, 5]


@pytest.mark.parametrize("steps", [3, pytest.param(6, marks=pytest.mark.slow)])
def test_kill_between_the_save_and_best_txt(train, out, monkeypatch, steps):
    def kill(best):
        if best == 3 and 3 in out.saved_steps:
            raise Killed

    settings = scripted(PEAK) | {"train.steps": steps}
    with monkeypatch.context() as patch, pytest.raises(Killed):
        injection.before_best_is_named(patch, kill)
        train(settings)
    assert out.saved_steps == [1, 3] and out.best_step == 1
    train(settings)
    assert out.saved_steps == sorted({3, steps}) and out.best_step == 3


def test_failed_save_leaves_the_earlier_best(train, out, monkeypatch, capsys):
    def fail():
        if saves.pop(0) == 3:
            raise OSError("No room")

    saves = [1, 3, 4, 5]
    injection.before_shard_is_written(monkeypatch, fail)
    train(scripted([0, 0.5, 0.1, 0.9, 0.2]))
    assert out.saved_steps == [1, 4] and out.best_step == 1
    assert "Step 3, which has no checkpoint here, did better" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "best", "saved"),
    [
        ({"data.val": VAL * 2}, 6, [3, 5, 6, 7]),
        ({"checkpoint.best": "min:val/reward/mean"}, 7, [3, 5, 7]),
        pytest.param({"checkpoint.best": None}, None, [3, 5, 7], marks=pytest.mark.slow),
        pytest.param({"eval.samples": 2}, 6, [3, 5, 6, 7], marks=pytest.mark.slow),
        pytest.param({"rollout.max_response_tokens": 3}, 6, [5, 6, 7], marks=pytest.mark.slow),
        pytest.param({"optim.lr": 0.1}, 3, [3, 5, 7], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_resume_that_measures_differently(train, out, change, best, saved):
    settings = scripted([0.1, 0.3, 0.2, 0.8, 0.7, 0.6, 0.5, 0.0])
    train(settings | {"train.steps": 5})
    train(settings | change)
    assert out.best_step == best and out.saved_steps == saved


@pytest.mark.slow
def test_misspelt_metric_on_a_resume_costs_no_checkpoint(train, out):
    settings = scripted([*PEAK, 0.9])
    train(settings | {"train.steps": 4})
    with pytest.raises(ConfigError, match="step 5 has no such metric"):
        train(settings | {"checkpoint.best": "val/response/lenght/mean"})
    assert train(settings | {"train.steps": 6}).best_step == 3
    train(settings)
    assert out.best_step == 7 and 3 not in out.saved_steps


@pytest.mark.slow
def test_going_back_and_branching_off(train, run, out):
    settings = scripted(PEAK) | {"checkpoint.every": 2}
    train(settings)
    branch = run(settings | {"checkpoint.resume": out.path / "checkpoints/global_step_4"})
    assert branch.best_step == 4 and branch.saved_steps == [4, 6]
    assert out.saved_steps == [2, 3, 4, 6]
    for step in (3, 4, 6):
        next(out.path.glob(f"checkpoints/global_step_{step}/*/shard_0*")).write_bytes(b"")
    result = train(settings | {"train.eval_every": 2})
    assert result.best_step == 4
    assert result.export(out.path / "best", best=True).is_dir()


@pytest.mark.slow
def test_remote_storage(train, out, tmp_path):
    url = f"memory://{tmp_path.name}"
    result = train(scripted(PEAK) | {"checkpoint.dir": url, "checkpoint.keep": 1})
    assert result.best_checkpoint == f"{url}/global_step_3"
    assert injection.names_in_storage(url) == [
        *("best.txt", "global_step_3", "global_step_6", "latest_checkpointed_iteration.txt")
    ]
    done = CliRunner().invoke(app, ["export", f"{url}/best.txt", str(tmp_path / "model")])
    assert done.exit_code == 0 and "global_step_3" in done.output


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"checkpoint.best": "val/rewards/mean"}, "step 0 has .* Did you mean val/reward/mean"),
        ({"checkpoint.best": "eval_reward"}, "this run has .* Did you mean val/reward/mean"),
        ({"checkpoint.best": "val/pass@4"}, "this run has no such"),
        ({"checkpoint.best": "val/loss"}, "this run has no such"),
        ({"checkpoint.best": "val/pass@1", "data.val": None}, "there is no data.val"),
    ],
    ids=str,
)
def test_unknown_metric_is_refused_before_any_step(train, out, settings, text):
    with pytest.raises(ConfigError, match=text):
        train({"data.val": VAL} | settings)
    assert out.saved_steps == [] and not (out.path / "rollouts").exists()


@pytest.mark.slow
def test_metric_that_no_hook_brings_is_said(train, out, capsys):
    result = train({"train.hooks": lambda: {"score": 1}, "checkpoint.best": "scor"})
    said = capsys.readouterr()
    assert result.best_step is None and "Did you mean score?" in said.err
    assert "No checkpoint is the best" in said.out
    assert json.loads((out.path / "run.json").read_text())["finished_step"] == 2


def test_best_txt_serves_to_branch_off_and_to_evaluate(train, run, base, out, tmp_path):
    values = [0.1, 0.8, 0.2]
    train(scripted(values))
    named, folder = out.path / "checkpoints/best.txt", out.path / "checkpoints/global_step_1"
    settings = scripted(values) | {"optim.lr": 0.1}
    branch = run(settings | {"checkpoint.resume": named})
    branch.assert_is(run(settings | {"checkpoint.resume": folder}))

    file = tmp_path / "val.jsonl"
    file.write_text(json.dumps(VAL[0]))
    keys = [f"model.path={named}", f"data.val={file}", "reward.function=exact", "reward.workers=0"]
    done = CliRunner().invoke(app, ["eval", *keys, f"output_dir={tmp_path}", "--dry-run"])
    assert done.exit_code == 0 and f"Evaluating the checkpoint {folder}" in done.output

    shutil.rmtree(out.path)  # the branch has checkpoints of its own
    more = {"checkpoint.resume": named, "output_dir": branch.path, "train.steps": 2}
    assert run(settings | more).metrics == branch.metrics
