"""A kill or a full disk at every change that a save makes, with keep=1."""

import signal
from pathlib import Path

import pytest
from checkpoint import faults
from checkpoint.training import Script, assert_same, steps_in


def sweep(forked, kind, step, new_root, folder_of=Path):
    old, new, outcomes = Script(seed=1), Script(seed=2).state(), []

    def meet(kind, at):
        root = new_root()
        old.save(root, 1, keep=1)
        return root, forked(None, faults.save_meeting, kind, at, root, step)[0]

    _, (changes, _) = meet(None, None)
    for at, change in enumerate(changes):
        root, result = meet(kind, at)
        assert (result == -signal.SIGKILL) == (kind == "kill"), (at, change)
        restarted = Script(seed=3)
        loaded = restarted.resume(root)
        is_new = restarted.model.up.bias.equal(new["model"]["up.bias"])
        assert_same(restarted.state(), new if is_new else old.state())
        assert loaded == (step if is_new else 1)
        if kind != "kill":
            assert is_new == (result[1] is None), (at, change, result[1])
            assert is_new or "No space left" in result[1]
            assert is_new or len(list(folder_of(root).glob("*/state-*"))) == 1
        outcomes.append(is_new)
        restarted.save(root, loaded + 1, keep=1)
        files = [path for path in folder_of(root).rglob("*") if path.is_file()]
        assert steps_in(folder_of(root)) == [loaded + 1] and len(files) == 5, (at, change, files)
    assert outcomes == sorted(outcomes) or kind != "kill"
    assert set(outcomes) == {False, True}
    return set(changes)


@pytest.mark.parametrize("step", [2, 1], ids=["next step", "same step"])
@pytest.mark.parametrize("kind", ["kill", "full", pytest.param("error", marks=pytest.mark.slow)])
def test_a_checkpoint_loads_after_a_fault_anywhere(forked, tmp_path, kind, step):
    roots = (str(tmp_path / str(number)) for number in range(1000))
    changes = sweep(forked, kind, step, roots.__next__)
    assert changes == {"create", "write", "fsync", "os.mkdir", "os.rename", "os.remove", "os.rmdir"}


@pytest.mark.parametrize("step", [2, pytest.param(1, marks=pytest.mark.slow)])
def test_a_checkpoint_loads_after_a_kill_at_any_request_to_s3(forked, s3, step):
    changes = sweep(forked, "kill", step, s3, s3.path_of)
    assert changes == {"put_object", "delete_object"}  # no copy, so no rename
