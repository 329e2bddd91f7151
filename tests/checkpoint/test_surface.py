"""verl's names, and what they do."""

import random
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from checkpoint.training import Net, Script, assert_same, file_of, flip, steps_in
from transformers import AutoModelForCausalLM

from baton.checkpoint import (
    BaseCheckpointManager,
    CheckpointError,
    CheckpointManager,
    find_latest_ckpt_path,
    get_checkpoint_tracker_filename,
    should_save_ckpt_esi,
)

MLP = "MLP_CURRENT_CAPACITY_BLOCK_EXPIRATION_TIMESTAMP"
SAGEMAKER = "SAGEMAKER_CURRENT_CAPACITY_BLOCK_EXPIRATION_TIMESTAMP"
CONTENTS = ("model", "optimizer", "extra", "hf_model")


def track(root, text):
    Path(get_checkpoint_tracker_filename(root)).write_text(str(text))


def test_a_subclass_can_keep_its_own_format(tmp_path):
    class Own(BaseCheckpointManager):
        def save_checkpoint(self, local_path, hdfs_path=None, global_step=0, max_ckpt_to_keep=None):
            Path(local_path).mkdir()
            Path(local_path, f"rank_{self.rank}_of_{self.world_size}").touch()
            self.remove_previous_save_local_path(self.previous_saved_paths)
            self.previous_saved_paths = [local_path]

    manager = Own(model=Net(), optimizer=None, lr_scheduler=None, processing_class=None)
    for step in (1, 2):
        manager.save_checkpoint(tmp_path / f"global_step_{step}")
    assert steps_in(tmp_path) == [2] and find_latest_ckpt_path(tmp_path) is None
    track(tmp_path, 2)
    assert Path(find_latest_ckpt_path(tmp_path), "rank_0_of_1").exists()


@pytest.mark.parametrize("form", [dict, SimpleNamespace])
def test_the_properties_report_the_contents(form):
    def report(config, verb):
        manager = CheckpointManager(None, checkpoint_config=config)
        return [name for name in CONTENTS if getattr(manager, f"should_{verb}_{name}")]

    assert report(None, "save") == report(form(), "load") == ["model", "optimizer", "extra"]
    others = {"_target_": "verl.X", "save_lora_only": False, "strict": True, "mbridge_config": {}}
    config = form(save_contents=["hf_model", "extra"], load_contents=[], **others)
    assert (report(config, "save"), report(config, "load")) == (["extra", "hf_model"], [])


@pytest.mark.parametrize("config", [{"save_contents": ["optimiser"]}, {"save_content": ["model"]}])
def test_a_misspelling_is_refused(config):
    with pytest.raises(CheckpointError, match="Did you mean"):
        CheckpointManager(None, checkpoint_config=config)


@pytest.mark.parametrize("content", ["model", "optimizer", "extra"])
def test_only_the_contents_are_saved_and_loaded(tmp_path, content):
    saver = Script(save_contents=[content]).train(2)
    saver.save(tmp_path, 2)
    draw = torch.rand(1)
    with pytest.raises(CheckpointError, match=r"holds no .* out of load_contents"):
        Script().resume(tmp_path)
    loader = Script(seed=1, load_contents=[content])
    loader.resume(tmp_path)
    assert loader.model.up.bias.equal(saver.model.up.bias) == (content == "model")
    assert bool(loader.optimizer.state) == (content == "optimizer")
    assert (loader.scheduler.last_epoch == 2) == torch.rand(1).equal(draw) == (content == "extra")


def test_hf_model_is_a_folder_for_transformers_and_goes_with_its_checkpoint(tmp_path):
    net, config = tiny.model(), {"save_contents": ["hf_model"], "async_save": True}
    manager = CheckpointManager(net, None, None, tiny.tokenizer(), config)
    for step in (1, 2):
        manager.save_checkpoint(tmp_path / f"global_step_{step}", None, step, 1)
    manager.wait()
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "global_step_2/huggingface")
    assert_same(loaded.state_dict(), net.state_dict())
    assert steps_in(tmp_path) == [2]


def test_checkpath():
    assert CheckpointManager.checkpath("a", "hdfs://b") == (True, "a")
    assert CheckpointManager(None).checkpath(None, "hdfs://b") == (False, "hdfs://b")
    with pytest.raises(ValueError, match="both None"):
        CheckpointManager.checkpath(None, None)


@pytest.mark.parametrize("arguments", [[""], ["a", ""], ["a", None, -1], ["a", None, 1, -1]])
def test_senseless_arguments_write_nothing(tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"empty|negative"):
        Script().manager.save_checkpoint(*arguments)
    assert not any(tmp_path.iterdir())


def test_removing_takes_one_path_or_several_and_ignores_missing_ones(tmp_path):
    script = Script()
    first, second, third = (script.save(tmp_path, step) for step in (1, 2, 3))
    Path(first, "data.pt").touch()
    script.manager.remove_previous_save_local_path(first)
    script.manager.remove_previous_save_local_path([first, Path(second)])
    assert steps_in(tmp_path) == [3] and Path(third, "manifest.json").exists()


def test_the_random_state_covers_three_generators():
    def draw():
        return torch.rand(1).item(), np.random.normal(), random.gauss(0, 1)

    draw()  # both normal distributions now hold a spare value
    state, expected = CheckpointManager.get_rng_state(), draw()
    assert {"cpu", "numpy", "random"} <= state.keys()
    CheckpointManager.load_rng_state(state)
    assert draw() == expected


def test_hdfs_path_is_a_second_copy_that_is_pruned_and_fallen_back_on(tmp_path, s3, caplog):
    script, remote = Script(), s3()
    for step in (1, 2):
        paths = tmp_path / f"global_step_{step}", f"{remote}/global_step_{step}"
        script.train().manager.save_checkpoint(*paths, step, 1)
    assert steps_in(tmp_path) == steps_in(s3.path_of(remote)) == [2]
    assert find_latest_ckpt_path(remote) == paths[1]
    flip(file_of(paths[0], "shard_0.safetensors"), -1)
    for local in (paths[0], tmp_path / "absent", None):
        loader = Script(seed=1)
        assert loader.manager.load_checkpoint(local, paths[1], del_local_after_load=True) == 2
        assert_same(loader.state(), script.state())
    assert caplog.text.count("instead") == 1
    assert find_latest_ckpt_path(remote) == paths[1]


def test_del_local_after_load_removes_only_a_checkpoint_that_loaded(tmp_path):
    path = Script().save(tmp_path, 1)
    with pytest.raises(CheckpointError):
        Script(net=lambda: Net(5)).manager.load_checkpoint(path, del_local_after_load=True)
    assert Script().manager.load_checkpoint(path, del_local_after_load=True) == 1
    assert steps_in(tmp_path) == [] and find_latest_ckpt_path(tmp_path) is None


def test_the_latest_is_none_where_there_is_none(tmp_path):
    assert find_latest_ckpt_path(None) is find_latest_ckpt_path(tmp_path / "absent") is None
    track(tmp_path, 4)
    assert find_latest_ckpt_path(tmp_path) is None
    with pytest.raises(CheckpointError, match="There is no checkpoint at"):
        Script().manager.load_checkpoint(tmp_path)


@pytest.mark.parametrize("pattern", ["global_step_{}", "v2-ckpt-{:04d}"])
def test_the_latest_is_by_number_and_is_tracked(tmp_path, pattern):
    manager = Script().manager
    for step in (8, 9, 10):
        manager.save_checkpoint(tmp_path / pattern.format(step), None, step, 2)
    assert find_latest_ckpt_path(str(tmp_path), pattern) == f"{tmp_path}/{pattern.format(10)}"
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == "10"
    assert manager.previous_saved_paths == [f"{tmp_path}/{pattern.format(n)}" for n in (9, 10)]


@pytest.mark.parametrize("roles", [["actor"], ["actor", "critic"]])
def test_with_verl_s_layout_the_latest_step_always_has_every_role(tmp_path, roles):
    for step in (1, 2, 3):
        for role in roles:
            Script().manager.save_checkpoint(tmp_path / f"global_step_{step}" / role, None, step, 1)
            for each in roles if step > 1 else ():
                Script().manager.load_checkpoint(f"{find_latest_ckpt_path(tmp_path)}/{each}")
        (tmp_path / f"global_step_{step}/data.pt").touch()
        track(tmp_path, step)
    assert find_latest_ckpt_path(tmp_path) == f"{tmp_path}/global_step_3"
    assert len(list(tmp_path.glob("*/actor"))) == len(roles)
    assert len(list(tmp_path.glob("*/data.pt"))) == 3


@pytest.mark.parametrize(
    ("variables", "step_s", "expected"),
    [
        ({}, 30, False),
        ({MLP: "", SAGEMAKER: ""}, 30, False),
        ({MLP: "1100.0"}, 30, True),
        ({MLP: "1100.5"}, 30, False),
        ({MLP: "1000"}, 30, False),
        ({MLP: "1010"}, 0, False),
        ({MLP: "soon"}, 30, False),
        ({MLP: "9000", SAGEMAKER: "1010"}, 30, False),
        ({MLP: "", SAGEMAKER: "1099"}, 30, True),
        ({SAGEMAKER: "1100"}, 30, False),
        ({SAGEMAKER: "900"}, 0, True),
    ],
)
def test_expiry_has_verl_s_edges(monkeypatch, variables, step_s, expected):
    monkeypatch.setattr(time, "time", lambda: 1000.0)
    for name in (MLP, SAGEMAKER):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert should_save_ckpt_esi(step_s, redundant_time=10) is expected


def test_an_unreadable_sagemaker_expiry_is_an_error(monkeypatch):
    monkeypatch.delenv(MLP, raising=False)
    monkeypatch.setenv(SAGEMAKER, "1000.5")
    with pytest.raises(ValueError, match=SAGEMAKER):
        should_save_ckpt_esi(30)
