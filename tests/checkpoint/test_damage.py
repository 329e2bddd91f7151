"""Damage is found and survived, and a load that fails changes nothing."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from checkpoint.training import Net, Script, assert_same, file_of, flip, steps_in
from xxhash import xxh3_128_hexdigest

from baton.checkpoint import CheckpointError, find_latest_ckpt_path
from baton.checkpoint.format import read_manifest
from baton.checkpoint.storage import storage_path
from baton.errors import DamagedCheckpointError


@pytest.fixture
def newest(tmp_path):
    script = Script()
    script.manager.processing_class = tiny.tokenizer()
    return Path([script.train().save(tmp_path, step) for step in (1, 2)][-1])


def assert_refused(path, error, match, loader=None):
    loader = loader or Script(seed=1).train()
    before = loader.state(), torch.get_rng_state(), loader.scheduler.last_epoch
    with pytest.raises(error, match=match):
        loader.manager.load_checkpoint(path)
    assert_same((loader.state(), torch.get_rng_state(), loader.scheduler.last_epoch), before)


def rewrite_manifest(checkpoint, **changes):
    """By docs/checkpoint-manager.md."""
    fields = json.loads((checkpoint / "manifest.json").read_text()) | changes
    del fields["checksum"]
    text = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    fields["checksum"] = xxh3_128_hexdigest(text.encode())
    for path in (checkpoint / "manifest.json", file_of(checkpoint, "manifest.json")):
        path.write_text(json.dumps(fields))


DAMAGE = {
    "flipped": lambda path: flip(path, path.stat().st_size // 2),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "longer": lambda path: path.write_bytes(path.read_bytes() + b" "),
    "missing": Path.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "name", ["shard_0.safetensors", "state.json", "description/tokenizer.json"]
)
def test_a_damaged_file_is_named_passed_over_and_saved_again(newest, caplog, name, damage):
    DAMAGE[damage](file_of(newest, name))
    assert_refused(newest, DamagedCheckpointError, name)
    script = Script(seed=1)
    assert script.resume(newest.parent) == 1
    assert name in caplog.text and "passed over" in caplog.text
    script.train().save(newest.parent, 2)
    assert Script().resume(newest.parent) == 2


def test_no_flipped_bit_in_the_manifest_changes_its_meaning(tmp_path):
    Script().manager.save_checkpoint(tmp_path)
    path, place = tmp_path / "manifest.json", storage_path(tmp_path)
    manifest, size = read_manifest(place), path.stat().st_size
    file_of(tmp_path, "manifest.json").unlink()
    for position in range(size):
        for bit in range(8) if position < 20 else [position % 8]:
            flip(path, position, bit)
            with pytest.raises(DamagedCheckpointError):
                read_manifest(place)
            flip(path, position, bit)
    assert read_manifest(place) == manifest


@pytest.mark.parametrize("text", ["", "{", "7", "[]", "null"])
def test_a_torn_manifest_is_replaced_by_its_copy(newest, caplog, text):
    (newest / "manifest.json").write_text(text)
    assert Script().resume(newest.parent) == 2 and "its copy is used" in caplog.text
    file_of(newest, "manifest.json").write_text(text)
    assert Script().resume(newest.parent) == 1
    Script().save(newest.parent, 2)
    assert Script().resume(newest.parent) == 2 and len(list(newest.glob("state-*"))) == 1


@pytest.mark.parametrize("text", [b"", b"\0\0", b"\xff", b"1", b"99", None])
def test_the_tracker_cannot_mislead(newest, text):
    tracker = newest.parent / "latest_checkpointed_iteration.txt"
    tracker.unlink() if text is None else tracker.write_bytes(text)
    assert find_latest_ckpt_path(newest.parent) == str(newest)


def test_a_partial_folder_is_passed_over_and_cleared(newest, caplog):
    (newest / "manifest.json").unlink()
    assert_refused(newest, DamagedCheckpointError, "never finished")
    assert Script().resume(newest.parent) == 1 and "never finished" in caplog.text
    Script().save(newest.parent, 3)
    assert steps_in(newest.parent) == [1, 3]


def test_a_newer_format_is_refused_and_left_alone(newest):
    rewrite_manifest(newest, format=2)
    assert_refused(newest, CheckpointError, "format 2.*Upgrade baton")
    for call in (find_latest_ckpt_path, lambda root: Script().save(root, 2)):
        with pytest.raises(CheckpointError, match="Upgrade baton"):
            call(newest.parent)
    Script().save(newest.parent, 3, keep=1)
    assert steps_in(newest.parent) == [2, 3]


@pytest.mark.parametrize(
    "change", [{"folder": ".."}, {"files": {"../x": {"size": 0, "checksum": ""}}}]
)
def test_a_manifest_names_nothing_outside_its_folder(newest, change):
    rewrite_manifest(newest, **change)
    assert_refused(newest, DamagedCheckpointError, "manifest.json")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"net": lambda: Net(5)}, r"embed.weight is of shape \[11, 7\] there and .*\[11, 5\] here"),
        ({"optimizer": lambda m: torch.optim.SGD(m.parameters())}, "AdamW, and this one is SGD"),
        ({"optimizer": lambda m: torch.optim.AdamW(m.up.parameters())}, "another optimizer"),
    ],
)
def test_another_script_s_checkpoint_changes_nothing(newest, options, message):
    assert_refused(newest, CheckpointError, message, Script(seed=1, **options).train())


def test_a_missing_part_changes_nothing(newest):
    loader = Script(seed=1)
    loader.manager.register("critic", Net())
    assert_refused(newest, CheckpointError, "holds no critic", loader)


def test_a_copied_checkpoint_loads_without_any_unpickling(newest, tmp_path_factory, monkeypatch):
    copy = shutil.copytree(newest, tmp_path_factory.mktemp("copies") / "renamed")
    for path in filter(Path.is_file, copy.rglob("*")):
        assert path.suffix in (".json", ".safetensors", ".jinja")
    loader = Script(seed=1)
    for module, name in [
        (pickle, "load"),
        (pickle, "loads"),
        (pickle, "Unpickler"),
        (torch, "load"),
    ]:
        monkeypatch.delattr(module, name)
    assert loader.manager.load_checkpoint(copy) == 2
