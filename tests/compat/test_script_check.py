"""The check behind `make test-verl-scripts` tells a real step from what only looks like one."""

import json

import pytest
from verl_scripts import cutting
from verl_scripts.__main__ import main

GRPO = [
    *("actor_rollout_ref.model.path=Qwen/Qwen2.5-7B", "data.train_files=dapo-math.parquet"),
    *("algorithm.adv_estimator=grpo", "actor_rollout_ref.rollout.n=2", "data.train_batch_size=64"),
    *("actor_rollout_ref.actor.ppo_mini_batch_size=32", "baton.reward.workers=0"),
]


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("baton.device.hardware.get_device_name", lambda: "cpu")

    def run(**scripts):
        (file := tmp_path / "scripts.json").write_text(json.dumps(scripts))
        return main([str(file)]), capsys.readouterr().out

    return run


def test_list_trains_under_its_own_score(check):
    status, table = check(grpo=GRPO)
    assert status == 0 and "1 of 1 translate, and 1 of those train" in table


def test_step_that_moves_nothing_fails(check):
    status, table = check(still=[*GRPO, "actor_rollout_ref.actor.optim.lr=1e-30"])
    assert status == 1 and "No weight has changed" in table


def test_refusals_fail_with_their_reason(check):
    status, table = check(quantized=[*GRPO, "actor_rollout_ref.rollout.quantization=fp8"])
    assert status == 1 and "does not quantize" in table and "90% must translate" in table


def test_cutting_may_not_change_the_maths(tmp_path, monkeypatch):
    monkeypatch.setattr(cutting.Script, "_lengths", lambda _: {"actor_rollout_ref.rollout.n": 3})
    with pytest.raises(AssertionError, match=r"rollout\.group_size"):
        cutting.Script(GRPO).cut(tmp_path / "run", tmp_path, None, "hf")


@pytest.mark.parametrize("content", [None, "", "[]", '{"a": "b=c"}', '{"a": [1]}'])
def test_says_what_file_it_needs(tmp_path, content):
    (file := tmp_path / "scripts.json").write_text(content or "")
    with pytest.raises(SystemExit, match="make test-verl-scripts SCRIPTS="):
        main([] if content is None else [str(file)])
