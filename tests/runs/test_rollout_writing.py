"""A run writes its responses in the background, and keeps as many as `tracking.rollouts` says."""

import json
import os
import signal
import threading
import time
from concurrent.futures import Future
from dataclasses import replace
from statistics import fmean
from types import SimpleNamespace

import injection
import pytest

import baton
from baton.errors import ConfigError, TrainingError
from baton.run.training import TrainingRun
from baton.summaries import Stored
from baton.tracking import fetching, folders, selection, writer

pytestmark = pytest.mark.usefixtures("on_cpu")

ROWS = [{"prompt": f"Say {n}."} for n in range(8)]
LARGE = {"data.train": ROWS, "train.prompts_per_step": 8, "data.val": ROWS, "train.steps": 3}
FOUR = {"train.steps": 4}


@pytest.fixture(scope="module")
def whole(run):
    with pytest.MonkeyPatch.context() as patch:
        injection.use_cpu(patch)
        return run(LARGE)


def rewards(result):
    return [(line.get("reward/mean"), line.get("val/reward/mean")) for line in result.metrics]


def steps_in(folder):
    return sorted(folders.step_files(folder / "rollouts"))


@pytest.fixture
def disk(monkeypatch):
    """It takes no response while `is_free` is clear."""
    disk, plain = SimpleNamespace(is_free=threading.Event()), folders.rollout_bytes

    def held(*arguments):
        assert disk.is_free.wait(60)
        return plain(*arguments)

    monkeypatch.setattr(folders, "rollout_bytes", held)
    yield disk
    disk.is_free.set()


def test_share_keeps_a_sample_and_the_extremes_and_resumes_alike(run, whole, capsys):
    settings = LARGE | {"tracking.rollouts": 0.25}
    part, first = run(settings), run(settings | {"train.steps": 2})
    resumed = run(settings | {"output_dir": first.path})
    assert "no effect" not in capsys.readouterr().err
    assert rewards(part) == rewards(whole)
    assert part.lines("validation/step_3.jsonl") == whole.lines("validation/step_3.jsonl")
    for step in (1, 2, 3):
        every, lines = whole.rollouts(step), part.rollouts(step)
        assert lines == resumed.rollouts(step)
        reasons = {line["group"]: line.pop("kept_as") for line in lines}
        assert lines == [line for line in every if line["group"] in reasons]
        means = {
            group: fmean(line["reward"] for line in every if line["group"] == group)
            for group in {line["group"] for line in every}
        }
        sample = {group for group, reason in reasons.items() if reason == "sample"}
        assert len(sample) == 2
        assert reasons.keys() == sample | {max(means, key=means.get), min(means, key=means.get)}


def test_default_says_once_that_it_keeps_a_share(run, whole, monkeypatch, capsys):
    monkeypatch.setattr(selection, "ROLLOUTS_BYTES", 1000)
    monkeypatch.setattr(selection, "VALIDATION_BYTES", 1000)
    part, said = run(LARGE), capsys.readouterr().out
    assert [said.count(f"{name}/ keeps a sample") for name in ("rollouts", "validation")] == [1, 1]
    assert rewards(part) == rewards(whole) and 4 <= len(part.rollouts(3)) <= 12
    early, late = (
        [line["id"] for line in part.lines(name) if line["kept_as"] == "sample"]
        for name in ("validation/step_0.jsonl", "validation/step_3.jsonl")
    )
    assert early == late != []


def test_run_that_keeps_none_still_has_results_and_may_keep_all_later(run, tmp_path):
    def stop(step):
        if step == 2:
            os.kill(os.getpid(), signal.SIGTERM)

    here = {"output_dir": tmp_path, "tracking.rollouts": 0, "train.steps": 3}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        injection.skip_save_at_stop(patch)
        injection.after_step_is_recorded(patch, stop)
        run(here)
    with pytest.raises(ConfigError, match="already holds a run"):
        run(here | {"checkpoint.resume": "disable"})
    run(here)
    assert steps_in(tmp_path) == []
    assert len(run(here | FOUR | {"tracking.rollouts": 1}).metrics) == 4
    assert steps_in(tmp_path) == [4]


def test_slow_disk_lets_a_run_go_one_step_ahead_and_no_checkpoint_or_tracker(
    run, disk, tmp_path, monkeypatch
):
    recorded, seen, told = [], [], []

    def look():
        time.sleep(0.3)
        seen.append((recorded[-1], steps_in(tmp_path), len(told), saved()))
        disk.is_free.set()

    def saved():
        return [path.name for path in tmp_path.glob("checkpoints/global_step_*")]

    def after(step):
        recorded.append(step)
        if step in (2, 4):
            threading.Thread(target=look).start()

    def hold(step):
        while step == 4 and len(told) < 3:
            time.sleep(0.01)
        if step == 4:
            disk.is_free.clear()

    def track(step):
        lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
        told.append((step in steps_in(tmp_path), json.loads(lines[step - 1])["step"]))

    record = folders.RunFolder.record
    monkeypatch.setattr(folders.RunFolder, "record", lambda f, r: hold(r.step) or record(f, r))
    injection.after_step_is_recorded(monkeypatch, after)
    settings = {"train.steps": 5, "checkpoint.every": 4, "tracking.backends": [track]}
    run(settings | {"output_dir": tmp_path})
    assert seen == [(2, [], 0, []), (4, [1, 2, 3], 3, [])]
    assert told == [(True, step) for step in range(1, 6)]


@pytest.mark.parametrize("is_signalled", [True, False], ids=["SIGTERM", "deadline"])
def test_disk_that_hangs_costs_responses_and_no_step(run, disk, tmp_path, capsys, is_signalled):
    def stop(step):
        if step == 2 and is_signalled:
            os.kill(os.getpid(), signal.SIGTERM)

    here = FOUR | {"output_dir": tmp_path}
    ending = SystemExit if is_signalled else TrainingError
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ending) as caught:
        patch.setattr(writer, "WAIT_S", 600 if is_signalled else 0.1)
        patch.setattr(writer, "STOP_S", 0.1)
        injection.after_step_is_recorded(patch, stop)
        run(here)
    said = capsys.readouterr().err + str(caught.value)
    assert said.count("The responses of steps 1 to 2 could not be written.") == 1
    assert ("Lower tracking.rollouts" in said) != is_signalled
    disk.is_free.set()
    result = run(here)
    assert "Resuming after step 2" in capsys.readouterr().out
    assert sorted(path.stem for path in tmp_path.glob("rollouts/*")) == ["step_3", "step_4"]
    unbroken = run(FOUR)
    assert (rewards(result), result.rollouts(3)) == (rewards(unbroken), unbroken.rollouts(3))


class Gone:
    def __init__(self, error):
        self._error = error

    def future(self):
        future = Future()
        if self._error:
            future.set_exception(self._error)
        return future


@pytest.mark.parametrize("error", [OSError("Its node died."), None], ids=["lost", "silent"])
def test_tokens_that_go_after_their_update_end_no_run(run, whole, monkeypatch, capsys, error):
    def without_first_group(rollouts):
        gone = Stored(Gone(error), 0)
        return [r._replace(stored=gone) if r.group == rollouts[0].group else r for r in rollouts]

    def observe(self, report):
        parts = {n: without_first_group(getattr(report, n)) for n in ("rollouts", "validation")}
        plain(self, replace(report, **parts))

    plain, tables = TrainingRun._observe, []
    monkeypatch.setattr(TrainingRun, "_observe", observe)
    monkeypatch.setattr(fetching, "TIMEOUT_S", 0.02)
    monkeypatch.setattr(fetching, "_LATER_TIMEOUT_S", 0.01)
    result = run(LARGE | {"tracking.backends": [lambda samples: tables.append(len(samples))]})
    assert capsys.readouterr().err.count("Files and tables lack those responses") == 1
    assert rewards(result) == rewards(whole) and tables == [7, 6, 0, 13]
    assert result.rollouts(3) == whole.rollouts(3)[4:]


def test_evaluation_that_cannot_write_its_last_batch_fails(base, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(folders, "rollout_bytes", full)
    keys = ("model.path", "reward.function", "reward.workers", "rollout.max_response_tokens")
    with pytest.raises(TrainingError, match=r"Cannot write the results.*No space left"):
        baton.evaluate(
            {key: base[key] for key in keys} | {"data.val": ROWS, "output_dir": tmp_path}
        )
    assert not list(tmp_path.glob("eval/*"))


@pytest.mark.cluster
def test_tokens_that_ray_has_lost_end_no_run(run, monkeypatch, capsys):
    import ray

    @ray.remote(num_cpus=0)
    class Owner:
        def store(self):
            return [ray.put(bytes(2**20))]

    def observe(self, report):
        if report.step == 1:
            [ref] = ray.get((owner := Owner.remote()).store.remote())
            ray.kill(owner)
            with pytest.raises(ray.exceptions.ObjectLostError):
                while True:
                    ray.get(ref)
                    time.sleep(0.05)
            lost = [rollout._replace(stored=Stored(ref, 0)) for rollout in report.rollouts]
            report = replace(report, rollouts=lost)
        plain(self, report)

    plain, tables = TrainingRun._observe, []
    monkeypatch.setattr(TrainingRun, "_observe", observe)
    settings = {"cluster.runtime": "ray", "cluster.rollout_workers": 2, "train.steps": 10}
    result = run(settings | {"tracking.backends": [lambda samples: tables.append(len(samples))]})
    said = capsys.readouterr()
    assert said.err.count("Files and tables lack those responses") == 1
    assert [len(result.rollouts(step)) for step in range(1, 11)] == [0] + [8] * 9
    assert (tables, said.out.count("  response  ")) == ([0] * 9 + [4], 1)
