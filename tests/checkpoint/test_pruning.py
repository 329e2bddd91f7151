"""What goes after a save, and what never does."""

from pathlib import Path

import pytest
from checkpoint.training import Script, file_of, flip, steps_in

from baton.checkpoint import CheckpointError


@pytest.mark.parametrize(("keep", "left"), [(None, 4), (0, 4), (1, 1), (3, 3)])
def test_the_limit_covers_earlier_processes(tmp_path, keep, left):
    for step in (1, 2, 3, 4):
        Script().save(tmp_path, step, keep)
    assert steps_in(tmp_path) == [1, 2, 3, 4][-left:]


def test_an_interim_checkpoint_goes_once_two_later_ones_exist(tmp_path):
    script = Script()
    for step in range(1, 7):
        script.save(tmp_path, step, interim=step != 2)
    assert steps_in(tmp_path) == [2, 5, 6]


def test_a_checkpoint_that_failed_to_load_does_not_count_as_kept(tmp_path):
    script = Script()
    script.save(tmp_path, 1)
    flip(file_of(script.save(tmp_path, 2), "state.json"), 9)
    with pytest.raises(CheckpointError):
        script.manager.load_checkpoint(tmp_path / "global_step_2")
    script.save(tmp_path, 3, keep=2)
    assert steps_in(tmp_path) == [1, 3]


def test_later_steps_stay(tmp_path):
    for step in (9, 1, 2):
        Script().save(tmp_path, step, keep=1)
    assert steps_in(tmp_path) == [2, 9]


def test_outside_a_series_only_a_manager_s_own_saves_go(tmp_path):
    Script().manager.save_checkpoint(tmp_path / "seed_1", None, 1)
    manager = Script().manager
    for number in (2, 3):
        manager.save_checkpoint(tmp_path / f"seed_{number}", None, number, 1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["seed_1", "seed_3"]


def test_a_user_s_files_stay_wherever_they_are(tmp_path):
    script = Script()
    script.save(tmp_path, 3)
    names = ["notes", "global_step_1", "global_step_2/actor/model.pt", "global_step_3/notes"]
    names += ["global_step_3/state-of-the-art/x", "global_step_3_best/x", "global_step_4/notes"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("mine")
    script.manager.load_checkpoint(script.save(tmp_path, 4, keep=1), del_local_after_load=True)
    left = {path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".txt"}
    assert left == {tmp_path / name for name in names}


def test_a_user_s_own_manifest_is_not_replaced(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "mine"}')
    with pytest.raises(CheckpointError, match="is not a checkpoint's"):
        Script().manager.save_checkpoint(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"name": "mine"}']


def test_a_link_to_another_run_s_checkpoint_is_not_followed(tmp_path):
    theirs, ours = Script().save(tmp_path / "theirs", 1), tmp_path / "ours"
    ours.mkdir()
    (ours / "global_step_1").symlink_to(theirs)
    script = Script()
    assert script.resume(ours) == 1
    script.save(ours, 2, keep=1)
    script.manager.load_checkpoint(ours / "global_step_1", del_local_after_load=True)
    assert steps_in(ours) == [2] and Path(theirs, "manifest.json").exists()
