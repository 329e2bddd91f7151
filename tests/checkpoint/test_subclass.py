"""A manager that writes its own files, as verl's subclasses do."""

from pathlib import Path

import pytest

from baton.checkpoint import BaseCheckpointManager


class OwnFiles(BaseCheckpointManager):
    def save_checkpoint(self, local_path, hdfs_path=None, global_step=0, max_ckpt_to_keep=None):
        self.ensure_checkpoint_capacity(max_ckpt_to_keep)
        self.during = steps(Path(local_path).parent)
        Path(local_path).mkdir(exist_ok=True)
        Path(local_path, "weights.bin").write_text(str(global_step))
        self.register_checkpoint(local_path, max_ckpt_to_keep)


def steps(folder):
    return "".join(sorted(path.name for path in folder.iterdir()))


@pytest.mark.parametrize(
    ("keep", "during", "after"),
    [(None, "123", "1234"), (0, "123", "1234"), (1, "3", "4"), (2, "3", "34"), (3, "23", "234")],
)
def test_the_limit_holds_and_a_whole_checkpoint_always_remains(tmp_path, keep, during, after):
    manager = OwnFiles(None)
    for step in "1234":
        manager.save_checkpoint(tmp_path / step, max_ckpt_to_keep=keep)
    assert (manager.during, steps(tmp_path)) == (during, after)


def test_a_folder_that_is_saved_twice_stays(tmp_path):
    manager = OwnFiles(None)
    for path in (tmp_path / "1", f"{tmp_path}/1/"):
        manager.save_checkpoint(path, max_ckpt_to_keep=1)
    assert steps(tmp_path) == "1"
