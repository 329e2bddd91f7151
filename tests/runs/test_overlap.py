"""Forward and backward passes on finished groups, while others are still being scored."""

import asyncio
import itertools
import random
import signal
import zlib
from functools import partial

import injection
import pytest
import reference
import tiny
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from baton.controller.ray import connect
from baton.errors import RewardError, TrainingError

pytestmark = pytest.mark.usefixtures("on_cpu")

SGD = {"optim.name": "sgd", "optim.lr": 0.1, "optim.max_grad_norm": None}
OFF = {"train.overlap": False}
APART = {"cluster.runtime": "ray", "cluster.colocate": False}
AGGREGATIONS = [
    "token-mean",
    "token-sum",
    "seq-mean-token-mean",
    "seq-mean-token-sum",
    "seq-mean-token-sum-norm",
]
slow = partial(pytest.param, marks=pytest.mark.slow)


def score(response, answer):
    """One group has no spread, and a few rewards fail."""
    lot = zlib.crc32(response.encode()) / 2**32
    return 1.0 if answer == "4" else None if lot < 0.1 else lot


def never_failing(response, answer):
    """A group with a failure joins no part, which would leave too few for a part on two ranks."""
    return score(response, answer) or 0.0


class Gate:
    """The reward of one row waits, in each step, until the trainers have been through a part."""

    def __init__(self):
        self.parts, self.held, self.then = [], "0", lambda: None
        self.is_open, self.score = False, score

    async def reward(self, response, answer):
        if answer == self.held:
            async with asyncio.timeout(120):
                while not self.is_open:
                    await asyncio.sleep(0.005)
            self.then()
        return self.score(response, answer)


@pytest.fixture
def gate(monkeypatch):
    gate = Gate()

    def open_after(step, prompts):
        gate.parts.append((step, sorted(set(prompts))))
        gate.is_open = True

    injection.after_overlapped_part(monkeypatch, open_after)
    injection.around_update(monkeypatch, before=lambda: setattr(gate, "is_open", False))
    return gate


@pytest.fixture
def in_process(monkeypatch):
    injection.overlap_in_process(monkeypatch)


@pytest.fixture(scope="module")
def terse(tmp_path_factory):
    """Its responses have uneven lengths."""
    return tiny.save(tmp_path_factory.mktemp("terse"), tiny.model(eos_token_id=list(range(2, 20))))


@pytest.fixture(scope="module")
def run(run, terse):
    common = {
        "model.path": terse,
        "data.train": [{"prompt": f"{n} is it.", "answer": str(n)} for n in range(6)],
        "reward.function": score,
        "reward.max_failure_rate": 0.5,
        "rollout.max_response_tokens": 16,
        "train.prompts_per_step": 6,
        "train.micro_batch_tokens": 24,
    }
    return lambda settings: run(common | settings)


def change(result, path):
    start = load_file(f"{path}/model.safetensors")
    return {name: weight - start[name] for name, weight in result.weights.items()}


def assert_plain_update(result, path, aggregation="token-mean"):
    rows = [
        (row["prompt_ids"], row["response_ids"], row["response_mask"], None, row["advantage"])
        for row in result.rollouts()
        if row["advantage"] is not None
    ]
    model = AutoModelForCausalLM.from_pretrained(path).eval()
    expected = reference.gradients(model, rows, aggregation=aggregation)
    reference.assert_same(change(result, path), {n: -0.1 * g for n, g in expected.items()})


def assert_same_run(result, plain, path):
    reference.assert_same(change(result, path), change(plain, path))
    for ours, theirs in zip(result.metrics, plain.metrics, strict=True):
        assert ours.keys() - theirs.keys() == {"time/overlap"}
        for key in (key for key in theirs if not key.startswith("time/")):
            assert ours[key] == pytest.approx(theirs[key], rel=1e-3, abs=2e-5), key


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_backward_runs_before_the_first_group_ends_and_gives_the_plain_update(
    run, gate, terse, aggregation, monkeypatch
):
    passes, seen, backward = [], [], torch.Tensor.backward
    monkeypatch.setattr(torch.Tensor, "backward", lambda *a: (passes.append(1), backward(*a)))
    gate.then = lambda: seen.append(len(passes))
    settings = {"algorithm.aggregation": aggregation, "train.steps": 1, "data.shuffle": False}
    result = run(SGD | settings | {"reward.function": gate.reward})
    assert 0 < seen[0] < len(passes) and result.metrics[0]["time/overlap"] > 0
    assert_plain_update(result, terse, aggregation)


async def in_two_contexts(chat):
    await chat.generate(8)
    chat.messages[:] = [{"role": "user", "content": "Again."}]
    await chat.generate(8)


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    "more",
    [
        {"algorithm.kl_coef": 0.1, "algorithm.kl_target": 0.1, "algorithm.kl_horizon": 100},
        slow({"algorithm.kl_coef": 0.1, "algorithm.kl_in": "reward", "model.lora_rank": 2}),
        {"algorithm.advantage": "remax", "algorithm.entropy_coef": 0.1},
        slow({"algorithm.advantage": "optimal_token_baseline", "algorithm.loss": "gspo"}),
        {"algorithm.max_refills": 2, "algorithm.overlong_share": 0.5},
        slow({"algorithm.importance": "sequence", "algorithm.rejection": {"seq_mean_k3": 0.1}}),
        {"rollout.agent": in_two_contexts, "algorithm.aggregation": "seq-mean-token-mean"},
    ],
    ids=lambda more: " ".join(more),
)
def test_weights_and_metrics_are_those_without_it(run, gate, terse, more):
    result = run(SGD | more | {"reward.function": gate.reward})
    assert {step for step, _ in gate.parts} == {1, 2}
    assert_same_run(result, run(SGD | more | OFF), terse)


@pytest.mark.usefixtures("in_process")
def test_a_mixtures_routes_reach_every_part(run, gate, tmp_path):
    path = tiny.save(tmp_path, tiny.model("mixtral", num_local_experts=4, num_experts_per_tok=2))
    settings = SGD | {"model.path": path, "train.replay_routing": True}
    result = run(settings | {"reward.function": gate.reward})
    assert len(gate.parts) > 2 and "routing/tokens_differ" in result.metrics[1]
    assert_same_run(result, run(settings | OFF), path)


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("dtype", ["float32", slow("bfloat16")])
def test_order_in_which_groups_end_changes_no_bit(run, gate, dtype):
    settings = {"reward.function": gate.reward, "algorithm.kl_coef": 0.1, "model.dtype": dtype}
    first, parts = run(settings), gate.parts
    gate.parts, gate.held = [], "3"
    run(settings).assert_is(first)
    assert gate.parts != parts and sorted(gate.parts) == sorted(parts)


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("ending", [SystemExit, RewardError])
def test_ending_amid_the_parts_saves_the_step_before(run, gate, tmp_path, ending):
    async def ends_in_step_2(response, answer):
        await gate.reward(response, answer)
        if answer == gate.held and gate.parts[-1][0] == 2:
            if ending is RewardError:
                return None
            if next(calls) == 0:
                signal.raise_signal(signal.SIGTERM)
        return never_failing(response, answer)

    calls = itertools.count()
    settings = {"reward.function": never_failing, "reward.max_failure_rate": 0}
    with pytest.raises(ending):
        run(settings | {"reward.function": ends_in_step_2, "output_dir": tmp_path})
    assert (tmp_path / "checkpoints/latest_checkpointed_iteration.txt").read_text().strip() == "1"
    resumed = run(settings | {"output_dir": tmp_path, "checkpoint.allow_changes": True})
    resumed.assert_is(run(settings))


@pytest.mark.usefixtures("in_process")
def test_failure_in_a_part_does_not_wait_for_the_slow_group(run, gate, monkeypatch):
    injection.run_out_of_memory_in_parts(monkeypatch)
    gate.then = pytest.fail
    with pytest.raises(TrainingError, match="ran out of memory"):
        run({"reward.function": gate.reward})


@pytest.mark.usefixtures("in_process")
def test_stale_weights_are_still_caught(run, gate, monkeypatch):
    injection.keep_stale_fused_weights(monkeypatch)
    with pytest.raises(TrainingError, match="At step 2 the log-probability gap"):
        run({"reward.function": gate.reward})


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    ("more", "reason"),
    [
        (OFF, "train.overlap is false"),
        ({"train.updates_per_step": 2}, "several updates"),
        ({"train.epochs_per_step": 2}, "several updates"),
        ({"algorithm.advantage": lambda rewards: rewards}, "your own"),
        ({"algorithm.loss": lambda logprobs: -logprobs}, "your own"),
        ({"algorithm.advantage": "gae"}, "looks at the whole step"),
        ({"algorithm.advantage": "reinforce_plus_plus"}, "looks at the whole step"),
        ({"algorithm.loss": "kl_cov"}, "picks among"),
        ({"algorithm.importance": "token", "algorithm.importance_normalize": True}, "normalized"),
        ({}, "does not fit"),
    ],
)
def test_it_stays_off_where_it_would_not_be_exact_or_fit(
    run, gate, capsys, monkeypatch, more, reason
):
    if not more:
        injection.leave_no_room_for_overlap(monkeypatch)
    result = run(more | {"train.steps": 1})
    assert not gate.parts and "time/overlap" not in result.metrics[0]
    assert reason in " ".join(capsys.readouterr().out.split())


def test_sum_of_gradients_is_the_same_in_any_order():
    torch.manual_seed(0)
    terms = [torch.randn(100_000) * 10 ** (torch.rand(100_000) * 14 - 12) for _ in range(8)]
    terms += [-term for term in terms[:4]]  # what cancels lays the small terms bare
    summed = partial(injection.order_free_sum, scale=0.3)
    assert torch.equal(summed(terms), summed(terms[::-1]))
    exact = 0.3 * torch.stack(terms).double().sum(0)
    torch.testing.assert_close(summed(terms).double(), exact, rtol=1e-7, atol=1e-11)


@pytest.mark.parametrize("seed", range(20))
def test_cut_depends_on_the_groups_alone(seed):
    rng = random.Random(seed)
    count, least = rng.randrange(9, 40), rng.choice([1, 2])
    prompts = [tuple(rng.choices(range(3), k=4)) for _ in range(count)]
    lengths = [rng.choice([0, 5, 20, 90]) for _ in prompts]
    cut = partial(injection.cut_into_parts, prompts, lengths, min_groups=least, min_tokens=30)
    parts = cut(range(count))
    assert parts == cut(rng.sample(range(count), count))
    members = [index for part in parts for index in part]
    assert members and len(members) == len(set(members))
    assert min(map(len, parts)) >= least


@pytest.mark.parametrize(("prefix", "size"), [(0, 1), (20, 2), (50, 4), (100, None)])
def test_parts_grow_until_they_repay_the_prefix_that_they_share(prefix, size):
    prompts = [(1,) * prefix + (n,) for n in range(2, 10)]
    parts = injection.cut_into_parts(prompts, [100] * 8, range(8), min_groups=1, min_tokens=50)
    assert parts == ([list(range(n, n + size)) for n in range(0, 8, size)] if size else [])


@pytest.fixture(scope="module")
def cluster():
    with connect("local"):
        yield


@pytest.mark.cluster
@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize("layout", [{}, {"cluster.tensor_parallel": 2}], ids=["fsdp", "tensor"])
def test_sharded_trainers_give_the_plain_update(run, gate, terse, layout):
    gate.score = never_failing
    settings = APART | layout | {"cluster.trainers": 2, "reward.function": gate.reward}
    assert_plain_update(run(SGD | settings | {"train.steps": 1}), terse)
    assert len(gate.parts) > 1


@pytest.mark.cluster
@pytest.mark.usefixtures("cluster")
def test_stop_and_a_lost_sampler_leave_a_sharded_run_the_same(run, gate, tmp_path, monkeypatch):
    settings = APART | {"cluster.trainers": 2, "reward.function": gate.reward, "train.steps": 3}
    settings |= {"algorithm.kl_coef": 0.1, "checkpoint.allow_changes": True}  # of the gate's state
    gate.score = never_failing
    unbroken, gate.parts, gate.held = run(settings), [], "3"
    once = itertools.count()
    gate.then = lambda: gate.parts[-1][0] == 2 and next(once) == 0 and signal.raise_signal(15)
    with pytest.raises(SystemExit):
        run(settings | {"output_dir": tmp_path})

    samplers = injection.record_samplers(monkeypatch)
    injection.kill_sampler_in_generation(monkeypatch, samplers, {0})
    run(settings | {"output_dir": tmp_path}).assert_is(unbroken)
    assert len(samplers) == 2
