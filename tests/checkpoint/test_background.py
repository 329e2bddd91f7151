"""Saves that go on while the script trains."""

import errno
import os
import subprocess
import sys
from threading import Event, Thread, Timer

import pytest
from checkpoint.training import Script, assert_same, steps_in

from baton.checkpoint import CheckpointError, find_latest_ckpt_path, manager
from baton.checkpoint.storage import LocalPath


@pytest.fixture
def gate(monkeypatch):
    """No file is written while it is clear."""
    opened, real = Event(), LocalPath.write
    monkeypatch.setattr(LocalPath, "write", lambda *both: opened.wait(30) and real(*both))
    yield opened
    opened.set()


def test_the_state_at_the_call_is_saved_while_training_goes_on(tmp_path, gate):
    script = Script(async_save=True).train(3)
    script.save(tmp_path, 3)
    script.train(3)
    assert script.manager._background.is_busy and find_latest_ckpt_path(tmp_path) is None
    gate.set()
    script.manager.wait()
    resumed = Script(seed=1)
    resumed.resume(tmp_path)
    assert_same(resumed.train(3).state(), script.state())


def test_a_load_waits_for_the_save(tmp_path, gate):
    script = Script(async_save=True)
    Timer(0.1, gate.set).start()
    assert script.manager.load_checkpoint(script.save(tmp_path, 3)) == 3


@pytest.mark.parametrize("has_memory", [True, False])
def test_a_failure_is_raised_once_by_the_next_call(tmp_path, monkeypatch, has_memory):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    script = Script(async_save=True)
    monkeypatch.setattr(manager, "free_bytes", lambda _: 2**30 * has_memory)
    script.save(tmp_path, 1, keep=1)
    script.manager.wait()
    with monkeypatch.context() as patch:
        patch.setattr(LocalPath, "write", full)
        script.save(tmp_path, 2, keep=1)
        with pytest.raises(CheckpointError, match=r"Cannot save step 2 .* No space left"):
            script.save(tmp_path, 3, keep=1)
    assert steps_in(tmp_path) == [1]
    script.save(tmp_path, 3, keep=1)
    script.manager.wait()
    assert steps_in(tmp_path) == [3]


def test_an_abandoned_save_leaves_nothing(tmp_path, gate):
    script = Script(async_save=True)
    script.save(tmp_path, 1)
    background = script.manager._background
    # The gate opens in any case, so that a save which is not abandoned is written.
    Thread(target=lambda: (background._abandoned.wait(10), gate.set())).start()
    background.abandon()
    script.manager.wait()
    assert steps_in(tmp_path) == []


ENDING = """
import sys, time, torch
from baton.checkpoint import CheckpointManager
from baton.checkpoint.writer import CheckpointWriter

write = CheckpointWriter.write
CheckpointWriter.write = lambda *arguments: (time.sleep(0.5), write(*arguments))
for root in sys.argv[1:]:
    manager = CheckpointManager(torch.nn.Linear(2, 2), checkpoint_config={"async_save": True})
    manager.save_checkpoint(f"{root}/global_step_1", None, 1)
"""


def test_a_script_that_ends_without_waiting_saves_or_says_why_not(tmp_path, s3):
    (tmp_path / "file").touch()
    roots = [tmp_path / "good", s3(), tmp_path / "file"]
    # To look a name up, the client needs a thread pool, which Python shuts early.
    environment = os.environ | {"AWS_ENDPOINT_URL": f"http://localhost:{s3.port}"}
    command = [sys.executable, "-c", ENDING, *roots]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert [bool(find_latest_ckpt_path(root)) for root in roots] == [True, True, False]
    assert ended.stderr.count("The last checkpoint was not saved. Cannot save step 1") == 1
