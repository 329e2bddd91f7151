"""The trackers' real clients, offline and on a local store, and a user's own function."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import threading
from importlib.metadata import distribution
from types import SimpleNamespace

import psutil
import pytest
import tracked
from typer.testing import CliRunner

import baton
from baton.cli.commands import app
from baton.errors import ConfigError
from baton.run.saver import SavePolicy

ALL = ["tensorboard", "wandb", "mlflow"]
SECRET = "correct-horse-battery"
MARKUP = "<b>*Check*</b> | `it`\n\n# now </pre>"
VAL = [{"prompt": MARKUP, "answer": "1", "data_source": "/odd//name?"}]


class Killed(BaseException):
    """Nothing is saved on its way out."""


def use_stores(patch, folder):
    patch.chdir(folder)
    patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/mlflow.db")
    for name in ("DATA", "CACHE", "CONFIG"):
        patch.setenv(f"WANDB_{name}_DIR", str(folder))


def kill_after(patch, last):
    after = SavePolicy.after

    async def until(self, step):
        if step == last:
            await self.settle()
            raise Killed
        await after(self, step)

    patch.setattr(SavePolicy, "after", until)


def read_all(folder, project="baton"):
    readers = tracked.tensorboard(folder), tracked.wandb(folder), tracked.mlflow(project)
    return dict(zip(ALL, readers, strict=True))


def helpers():
    running = psutil.process_iter(["ppid", "cmdline"])  # an ended one has no command line
    own = (each for each in running if each.info["ppid"] == os.getpid())
    return [each for each in own if "import serve" in str(each.info["cmdline"])]


@pytest.fixture(scope="module")
def resumed(run, base, tmp_path_factory):
    """Steps 3 and 4 are lost and done again: the first alike, the second with other rewards."""
    root = tmp_path_factory.mktemp("tracked")
    settings = {"tracking.backends": ALL, "tracking.project": "sums", "tracking.name": "first try"}
    settings |= {"data.val": VAL, "train.steps": 5, "checkpoint.every": 2, "eval.pass_reward": 0.5}
    settings |= {"output_dir": root / "run", "reward.kwargs": {"api_key": SECRET}}

    def reward(response, api_key):
        calls.append(1)
        return base["reward.function"](response) + (is_second and len(calls) > 8)

    with pytest.MonkeyPatch.context() as patch:
        use_stores(patch, root)
        patch.setenv("WANDB_API_KEY", SECRET * 2)
        patch.setattr("baton.device.hardware.get_device_name", lambda: "cpu")
        patch.setattr("baton.tracking.trackers._STOP_S", 200)
        settings |= {"reward.function": reward, "tracking.timeout_s": 200}
        calls, is_second = [], False
        with pytest.MonkeyPatch.context() as once, pytest.raises(Killed):
            kill_after(once, 4)
            run(settings)
        calls, is_second = [], True
        result = run(settings | {"train.steps": 6, "checkpoint.allow_changes": True})
        return SimpleNamespace(root=root, result=result, found=read_all(result.path, "sums"))


@pytest.mark.parametrize("name", ALL)
def test_resumed_run_is_one_tracked_run_with_its_values(resumed, name):
    found = resumed.found[name]
    assert len(found.runs) == 1
    for key in ("reward/mean", "optim/grad_norm", "val/reward/mean"):
        lines = {line["step"]: line[key] for line in resumed.result.metrics if key in line}
        assert dict(found.series[key]) == pytest.approx(lines, rel=1e-6)
    # Only TensorBoard can take a step back. The others get it again if it came out otherwise.
    steps = [1, 2, 3, 4, 5, 6] if name == "tensorboard" else [1, 2, 3, 4, 4, 5, 6]
    assert [step for step, _ in found.series["reward/mean"]] == steps


@pytest.mark.parametrize("name", ALL)
def test_tracker_has_the_config_and_samples(resumed, name):
    found = resumed.found[name]
    assert found.config["train"]["steps"] == 6
    assert found.config["reward"]["kwargs"] == {"api_key": "<redacted>"}
    last = [row for row in found.samples if int(row["step"]) == 6]
    assert [row["prompt"] for row in last if row["split"] == "val"] == [MARKUP]
    rollouts = resumed.result.rollouts(6)
    best = max(rollouts[:4], key=lambda rollout: rollout["reward"])
    assert (last[0]["prompt"], last[0]["response"]) == (best["prompt"], best["response"])
    assert float(last[0]["reward"]) == pytest.approx(best["reward"], rel=1e-3)


def test_names_and_endings(resumed):
    wandb, mlflow = resumed.found["wandb"], resumed.found["mlflow"]
    assert wandb.names == mlflow.names == ("sums", "first try")
    assert (wandb.status, mlflow.status) == (0, "FINISHED")
    assert mlflow.config["now"]["train.steps"] == "6"
    assert "val/odd/name_/pass_at_1" in mlflow.series
    assert not helpers()


def test_no_tracker_holds_a_secret(resumed):
    files = [path for path in resumed.root.rglob("*") if path.is_file()]
    assert len(files) > 30
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []


def test_sft_is_tracked(model_path, tmp_path):
    rows = [{"prompt": f"Say {n}.", "response": f"It is {n}."} for n in range(4)]
    settings = {"model.path": model_path, "data.train": rows, "train.steps": 2}
    result = baton.sft(settings | {"output_dir": tmp_path, "tracking.backends": "tensorboard"})
    found = tracked.tensorboard(tmp_path)
    assert dict(found.series["loss"]) == pytest.approx(
        {m["step"]: m["loss"] for m in result.metrics}
    )
    assert [row["response"] for row in found.samples] == [f"It is {n}.</s>" for n in range(4)]


def test_function_gets_what_it_names_and_catches_up(run, tmp_path):
    seen, whole = [], []

    def track(step, metrics, samples):
        seen.append((step, metrics.pop("reward/mean"), len(samples)))

    async def track_all(**everything):
        await asyncio.sleep(0)
        whole.append(everything)

    settings = {"output_dir": tmp_path, "tracking.samples": 3}
    run(settings | {"tracking.backends": track})
    settings |= {"train.steps": 4, "tracking.backends": [track, track_all]}
    lines = run(settings).metrics
    run(settings)
    assert seen == [(line["step"], line["reward/mean"], 3) for line in lines]
    assert [{"step": call["step"], **call["metrics"]} for call in whole] == lines
    assert whole[0]["run_id"] == json.loads((tmp_path / "run.json").read_text())["id"]
    assert whole[0]["config"]["optim"]["lr"] == 1e-2


def test_failing_function_loses_its_step_until_the_next_command(run, tmp_path, capsys):
    seen, broken = [], [2, 3]

    def track(step):
        if step in broken:
            sys.exit(f"no way to https://me:{SECRET}@host")
        seen.append(step)

    settings = {"tracking.backends": track, "train.steps": 4, "output_dir": tmp_path}
    assert run(settings).weights
    warned = capsys.readouterr().err
    assert warned.count("The tracker track failed: SystemExit: no way to https://me:<red") == 1
    assert "lacks 2 of 4 lines" in warned
    broken.clear()
    run(settings)
    assert seen == [1, 4, 2, 3]


def test_hanging_function_does_not_hold_up_the_others(run, capsys):
    seen, never = [], threading.Event()
    backends = [lambda step: never.wait(), lambda step: seen.append(step)]
    assert run({"tracking.backends": backends, "tracking.timeout_s": 1}).weights
    never.set()
    assert seen == [1, 2]
    assert "has not ended within tracking.timeout_s, and lacks 2 of 2" in capsys.readouterr().err


def test_client_that_fails_is_reported_and_catches_up(run, tmp_path, capsys):
    (tmp_path / "tensorboard").write_text("in the way")
    settings = {"tracking.backends": "tensorboard", "output_dir": tmp_path}
    run(settings)
    warned = capsys.readouterr().err
    assert warned.count("The tracker tensorboard failed") == 1 and "lacks 2 of 2" in warned
    (tmp_path / "tensorboard").unlink()
    run(settings)
    assert [step for step, _ in tracked.tensorboard(tmp_path).series["reward/mean"]] == [1, 2]


@pytest.mark.slow
def test_command_exits_though_servers_and_a_function_never_answer(base, tmp_path, monkeypatch):
    use_stores(monkeypatch, tmp_path)
    (tmp_path / "own.py").write_text("import time\ndef track(step): time.sleep(10**6)")
    (tmp_path / "rows.csv").write_text("prompt,answer\nSay 1.,1\n")
    settings = f"model.path={base['model.path']} data.train=rows.csv reward.function=exact "
    settings += "rollout.max_response_tokens=4 output_dir=run tracking.timeout_s=15 "
    settings += "tracking.backends=[wandb,mlflow,own.py:track]"
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:{SECRET}@{address}")
        monkeypatch.setenv("WANDB_BASE_URL", f"http://{address}")
        monkeypatch.setenv("WANDB_API_KEY", "a1" * 20)
        monkeypatch.setenv("WANDB_MODE", "online")
        command = [sys.executable, "-m", "baton", "train", *settings.split()]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (tmp_path / "run/model").is_dir()
    assert done.stderr.count("lacks 1 of 1 lines") == 3
    assert SECRET not in done.stdout + done.stderr
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if b"a1" * 20 in path.read_bytes()] == []


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        ("wand", "no tracker. Did you mean wandb"),
        ("absent.py:track", "absent.py cannot be read"),
        (lambda metric: 0, "argument metric baton cannot give by name. Did you mean metrics"),
        (lambda: 0, "asks for nothing"),
        (3, "tracking.backends cannot be 3"),
    ],
)
def test_wrong_tracker_is_refused_before_the_model_is_read(run, backend, message):
    with pytest.raises(ConfigError, match=message):
        run({"tracking.backends": backend, "model.path": "/no/model"})


def test_missing_package_is_not_mistaken_for_its_folder_of_logs(run, tmp_path, monkeypatch):
    (tmp_path / "wandb").mkdir()
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    (tmp_path / "baton_rl.dist-info").mkdir()
    (tmp_path / "baton_rl.dist-info/METADATA").write_text(
        distribution("baton-rl").read_text("METADATA")
    )
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(ConfigError, match=r"not installed.*pip .*install 'wandb>="):
        run({"tracking.backends": "wandb", "model.path": "/no/model"})


def test_verl_command_reaches_the_trackers_under_verls_names(model_path, tmp_path, monkeypatch):
    use_stores(monkeypatch, tmp_path)
    row = {"prompt": "Say 1.", "data_source": "openai/gsm8k", "answer": "1"}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    command = f"""verl data.train_files=rows.jsonl data.val_files=rows.jsonl data.train_batch_size=1
    data.max_response_length=4 actor_rollout_ref.model.path={model_path}
    actor_rollout_ref.actor.ppo_mini_batch_size=1 actor_rollout_ref.rollout.n=2
    algorithm.adv_estimator=grpo trainer.n_gpus_per_node=1 trainer.total_epochs=2
    trainer.logger=[console,wandb,swanlab] trainer.project_name=sums trainer.experiment_name=7
    trainer.log_val_generations=1 baton.reward.workers=0"""
    done = CliRunner().invoke(app, command.split())
    assert done.exit_code == 0, done.output
    assert "Nothing is sent to swanlab." in done.stderr
    found = tracked.wandb(tmp_path / "checkpoints/sums/7")
    assert found.names == ("sums", "7")
    assert found.series["critic/score/mean"] == [(1, 0), (2, 0)]
    assert found.series["val-core/openai/gsm8k/acc/mean@1"] == [(0, 0), (2, 0)]
    assert [row["split"] for row in found.samples] == ["val", "train", "train", "val"]
