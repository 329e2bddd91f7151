"""Whole runs on the `ray` runtime, which share one embedded cluster."""

import gc
import itertools
import os
import re
import shutil
import signal
import zlib
from contextlib import suppress

import injection
import psutil
import pytest
import ray
import reference
import tiny
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from baton.controller.ray import connect
from baton.errors import ConfigError, WorkerError

VAL = [{"prompt": f"Check {n}.", "data_source": "ab"[n % 2], "n": n} for n in range(7)]
SGD = {"optim.name": "sgd", "optim.lr": 0.1, "optim.max_grad_norm": None}
APART = {"cluster.colocate": False, "cluster.samplers": 2}
NO_RESTART = {"cluster.max_restarts": 0}


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with connect("local"):
        yield


@pytest.fixture(autouse=True)
def leaves_nothing_behind():
    yield
    assert not workers()
    assert {group["state"] for group in ray.util.placement_group_table().values()} <= {"REMOVED"}


def workers():
    """The trainers and samplers of this process's own cluster."""
    found = {}
    for process in psutil.Process().children(recursive=True):
        try:
            if "".join(process.cmdline()[:1]).startswith(injection.TRAINER_AND_SAMPLER_TITLES):
                found[process.pid] = process
        except psutil.Error:
            pass
    return list(found.values())


@pytest.fixture
def pids(monkeypatch):
    return injection.record_latest_pids(monkeypatch)


def on_ray(trainers, **more):
    return {"cluster.runtime": "ray", "cluster.trainers": trainers} | more


def score(response):
    return zlib.crc32(response.encode()) / 2**32


@pytest.mark.parametrize(
    ("trainers", "more"),
    [
        (2, {"train.prompts_per_step": 4, "train.updates_per_step": 2, "train.offload": True}),
        pytest.param(
            3,
            {"train.prompts_per_step": 2, "train.micro_batch_tokens": 20},
            marks=pytest.mark.cluster,
        ),
        (2, {"train.prompts_per_step": 3, "sync.bucket_mb": 0.002}),
    ],
    ids=["2 trainers", "3 trainers for 2 groups", "2 trainers and 2 samplers"],
)
def test_run_is_the_local_run_and_its_update_the_references(run, model_path, trainers, more):
    settings = SGD | more | {"train.steps": 4, "data.val": VAL}  # into a second epoch
    apart = APART if "sync.bucket_mb" in more else {}
    local, result = run(settings), run(settings | on_ray(trainers) | apart)
    files = [f"rollouts/step_{step}.jsonl" for step in (1, 2, 3, 4)] + ["validation/step_4.jsonl"]
    for name in files:
        for ours, theirs in zip(result.lines(name), local.lines(name), strict=True):
            assert ours.pop("logprobs") == pytest.approx(theirs.pop("logprobs"), abs=1e-4)
            assert ours == theirs
    for ours, theirs in zip(result.metrics, local.metrics, strict=True):
        added = {"time/overlap"} if apart and ours["step"] else set()
        assert ours.keys() - theirs.keys() == added
        assert ours.keys() >= theirs.keys()
        for key in (key for key in ours if not key.startswith(("time/", "samplers/"))):
            assert ours[key] == pytest.approx(theirs[key], rel=1e-3, abs=1e-4), key

    model = AutoModelForCausalLM.from_pretrained(model_path).eval()
    start = {name: weight.clone() for name, weight in model.state_dict().items()}
    keys = ("prompt_ids", "response_ids", "response_mask", "logprobs", "advantage")
    for step in (1, 2, 3, 4):
        rows = [[row[key] for key in keys] for row in result.rollouts(step)]
        size = len(rows) // more.get("train.updates_per_step", 1)
        for batch in (rows[first : first + size] for first in range(0, len(rows), size)):
            reference.gradients(model, batch, old=[torch.tensor(row[3]) for row in batch])
            torch.optim.SGD(model.parameters(), lr=0.1).step()
    reference.assert_same(
        {name: result.weights[name] - weight for name, weight in start.items()},
        {name: model.state_dict()[name] - weight for name, weight in start.items()},
    )


@pytest.mark.parametrize(
    ("harm", "word"),
    [(signal.SIGKILL, "died"), pytest.param(signal.SIGSTOP, "stalled", marks=pytest.mark.cluster)],
)
def test_rank_that_dies_or_stalls_is_named(run, pids, harm, word):
    def reward(response):
        with suppress(ProcessLookupError):
            os.kill(pids[1], harm)
        return score(response)

    with pytest.raises(WorkerError, match=f"Rank 1 .* {word} in (generate|sync_sleep)"):
        run(on_ray(2) | {"reward.function": reward, "cluster.timeout_s": 20} | NO_RESTART)


@pytest.mark.cluster
def test_lost_trainer_is_replaced_and_the_run_is_the_unbroken_one(run, pids, capsys):
    calls = itertools.count()

    def reward(response):
        if next(calls) == 8 * 3:  # in step 4
            os.kill(pids[1], signal.SIGKILL)
        return score(response)

    settings = on_ray(2) | {"train.steps": 5, "checkpoint.every": 1, "checkpoint.resume": "disable"}
    result = run(settings | {"reward.function": reward})
    printed = capsys.readouterr()
    assert re.search(r"(?s)Rank 1 .* died .*again \(1 of cluster.max_restarts=3", printed.err)
    assert re.search("Resuming after step [23]", printed.out)
    result.assert_is(run(settings))


@pytest.mark.cluster
@pytest.mark.parametrize("every", [2, None])
def test_streams_go_back_when_the_trainers_start_again(run, base, pids, capsys, every):
    killed = []

    def hook(step):
        if step == 3 and not killed:
            killed.append(os.kill(pids[0], signal.SIGKILL))

    def numbers():
        return ({"prompt": f"Next {n}."} for n in itertools.count())

    settings = on_ray(1) | {"train.steps": 12, "checkpoint.every": every, "data.curriculum": True}
    settings |= {"data.train": [base["data.train"], numbers]}
    result = run(settings | {"train.hooks": hook})
    assert "Starting the trainers again" in capsys.readouterr().err
    result.assert_is(run(settings))


@pytest.mark.cluster
def test_restarts_are_bounded(run, pids, capsys):
    def reward(response):
        with suppress(ProcessLookupError):
            os.kill(pids[0], signal.SIGKILL)
        return score(response)

    with pytest.raises(WorkerError, match=r"Rank 0 .* died"):
        run(on_ray(1) | {"reward.function": reward, "cluster.max_restarts": 2})
    assert capsys.readouterr().err.count("Starting the trainers again") == 2


@pytest.mark.cluster
def test_stopped_on_two_trainers_it_resumes_on_one_and_on_three(run, model_path, tmp_path):
    calls = itertools.count()

    def reward(response):
        if next(calls) == 8 * 2:
            signal.raise_signal(signal.SIGTERM)
        return score(response)

    settings = {"train.steps": 5, "optim.lr": 1e-3, "optim.warmup_steps": 4, "train.offload": True}
    with pytest.raises(SystemExit, match="143"):
        run(settings | on_ray(2) | {"reward.function": reward, "output_dir": tmp_path / "two"})
    assert len(list(tmp_path.glob("two/checkpoints/global_step_2/*/shard_*"))) == 2
    unbroken, start = run(settings), load_file(f"{model_path}/model.safetensors")
    settings |= {"checkpoint.allow_changes": True}  # to the reward that sends no signal
    for name, layout in (("one", {}), ("three", on_ray(3))):
        shutil.copytree(tmp_path / "two", tmp_path / name)
        result = run(settings | layout | {"output_dir": tmp_path / name})
        for step in range(1, 6):
            ids = [[row["response_ids"] for row in r.rollouts(step)] for r in (result, unbroken)]
            assert ids[0] == ids[1]
        moved = sum((unbroken.weights[key] - start[key]).square().sum() for key in start)
        apart = sum((unbroken.weights[key] - result.weights[key]).square().sum() for key in start)
        assert (apart / moved).sqrt() < 1e-4


@pytest.mark.cluster
def test_mistake_found_in_a_worker_is_still_the_users(run, tmp_path):
    path = tiny.save(tmp_path, tiny.model().model)
    with pytest.raises(ConfigError, match=r"(?s)[Rr]ank [01].*lacks 1 of the weights.*lm_head"):
        run(on_ray(2) | {"model.path": path})


@pytest.mark.cluster
def test_nothing_piles_up_in_200_steps(run):
    samples = []

    def measure(completions):
        if next(steps) in (99, 199):
            gc.collect()
            # A list of all objects would take over 10 MB. Freed memory is kept, and whether that
            # list fits into a gap of the heap depends on timing, so it would show as growth.
            tensors = sum(type(thing) is torch.Tensor for thing in gc.get_referrers(torch.Tensor))
            processes = [psutil.Process(), *workers()]
            assert len(processes) == 3
            samples.append(
                {
                    "rss": [process.memory_info().rss for process in processes],
                    "files": [process.num_fds() for process in processes],
                    "objects": len(
                        ray._private.worker.global_worker.core_worker.get_all_reference_counts()
                    ),
                    "tensors": tensors,
                }
            )
        return list(range(len(completions)))

    steps = iter(range(200))
    settings = {"train.steps": 200, "train.prompts_per_step": 1, "optim.lr": 1e-6}
    run(on_ray(2) | settings | {"reward.function": measure, "train.micro_batch_tokens": 24})
    half, end = samples
    assert max(b - a for a, b in zip(half["rss"], end["rss"], strict=True)) < 8 * 2**20
    assert max(b - a for a, b in zip(half["files"], end["files"], strict=True)) <= 2
    assert end["objects"] <= half["objects"] + 4
    assert end["tensors"] == half["tensors"]
