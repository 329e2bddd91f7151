"""Real gloo processes."""

import signal
from pathlib import Path

import pytest
import torch
from checkpoint import ranks
from checkpoint.training import Script, assert_same, file_of, flip, steps_in
from safetensors.torch import load_file

LAYOUTS = [
    (ranks.fsdp2, 2),
    (ranks.hybrid, 4),
    (ranks.tensor_parallel, 2),
    pytest.param(ranks.fsdp2_over_tensor_parallel, 4, marks=pytest.mark.slow),
    (ranks.ddp, 2),
    (ranks.compiled, 2),
    (ranks.fsdp1, 2),
    pytest.param(ranks.fsdp1_with_original_parameters, 2, marks=pytest.mark.slow),
]


def assert_continues(loaded, saved):
    assert_same(loaded[0], saved[0])
    torch.testing.assert_close(loaded[1], saved[1])


@pytest.mark.parametrize(("wrap", "size"), LAYOUTS)
def test_each_layout_resumes_on_other_ranks_and_without_a_group(forked, tmp_path, wrap, size):
    saved = forked(size, ranks.save_and_go_on, tmp_path, wrap)[0]
    path = tmp_path / "global_step_3"
    assert_continues(ranks.load_and_go_on(path, None), saved)
    torch.testing.assert_close(ranks.load_and_go_on(tmp_path / "global_step_0", None)[1], saved[1])
    other = ranks.fsdp2 if wrap is ranks.fsdp2_over_tensor_parallel else wrap
    for other_size in (1, 3) if wrap in (ranks.fsdp2, ranks.fsdp1) else (3,):
        for loaded in forked(other_size, ranks.load_and_go_on, path, other):
            assert_continues(loaded, saved)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [ranks.fsdp2, ranks.tensor_parallel, ranks.fsdp1])
def test_one_process_s_checkpoint_loads_sharded(forked, tmp_path, wrap):
    saved = ranks.save_and_go_on(tmp_path, None)
    for loaded in forked(2, ranks.load_and_go_on, tmp_path / "global_step_3", wrap):
        assert_continues(loaded, saved)


@pytest.mark.slow
def test_ranks_share_a_checkpoint_on_s3(forked, s3):
    root = s3()
    saved = forked(2, ranks.save_and_go_on, root, ranks.fsdp2)[0]
    for loaded in forked(3, ranks.load_and_go_on, f"{root}/global_step_3", ranks.fsdp2):
        assert_continues(loaded, saved)


def test_each_value_is_written_once(forked, tmp_path):
    forked(4, ranks.save_untrained, tmp_path, ranks.hybrid)
    shards = [load_file(path) for path in tmp_path.glob("global_step_0/*/shard_*")]
    count = sum(tensor.numel() for shard in shards for tensor in shard.values())
    assert count == sum(weight.numel() for weight in Script().model.parameters()) + 1


def test_a_forward_pass_without_a_backward_one_leaves_the_moments_their_names(forked, tmp_path):
    forked(2, ranks.save_after_evaluating, tmp_path)
    resumed = Script(seed=1)
    resumed.resume(tmp_path)
    moments = Script().train(3, ranks.IDS).state()["moments"]
    torch.testing.assert_close(resumed.state()["moments"], moments)


def test_each_rank_gets_its_own_random_state_back(forked, tmp_path):
    first, second = forked(2, ranks.own_random_states, tmp_path)
    assert not first.equal(second)


def test_unlike_states_give_rank_0_s_and_a_warning(forked, tmp_path):
    (warnings, first), (_, second) = forked(2, ranks.unlike_states, tmp_path)
    assert first == second == [0] * 5
    assert any("states of data differ" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("fault", "async_save", "message"),
    [
        ("full", False, "on rank 1, [Errno 28] No space left"),
        ("full", True, "on rank 1, [Errno 28] No space left"),
        ("raises", True, "Rank 1 raised KeyError"),
        ("disagrees", False, "Ranks 0 and 1 disagree on lr_scheduler/more"),
        ("blind save", True, "rank 0 does not find it whole. Save to a folder that all nodes"),
        ("blind load", False, "Rank 1 does not find"),
    ],
)
def test_one_rank_s_failure_is_every_rank_s(forked, tmp_path, fault, async_save, message):
    root = str(tmp_path / "run")
    ((error, step),) = set(forked(3, ranks.with_fault_on_rank_1, root, fault, async_save))
    assert message in error
    assert step == 1 and steps_in(root) == [1]


def test_a_rank_without_memory_for_a_copy_still_saves(forked, tmp_path):
    assert forked(2, ranks.with_fault_on_rank_1, tmp_path, "no memory", True) == [(None, 2)] * 2


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_hangs_no_other(forked, tmp_path, victim):
    errors = forked(3, ranks.with_rank_killed, tmp_path, victim)
    assert errors.pop(victim) == -signal.SIGKILL
    assert all(f"rank {victim} has died" in error for error in errors)
    assert Script().resume(tmp_path) == 1


def test_damage_that_one_rank_finds_stops_all_before_they_change(forked, tmp_path):
    forked(2, ranks.own_random_states, tmp_path)
    flip(file_of(tmp_path / "global_step_1", "shard_1.safetensors"), -1)
    (error,) = set(forked(2, ranks.load_error, tmp_path / "global_step_1"))
    assert "shard_1.safetensors does not match its checksum" in error


def test_a_save_outlives_the_process_group(forked, tmp_path):
    forked(2, ranks.end_without_waiting, tmp_path)
    assert Path(tmp_path, "global_step_1/manifest.json").exists()
    assert Script().resume(tmp_path) == 1
