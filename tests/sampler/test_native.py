import asyncio
import copy
import platform
import random

import parts
import pytest
import tiny
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from parts import request, sample

from baton.device.hardware import get_device
from baton.device.kernels import compiled
from baton.errors import ConfigError
from baton.model import Policy, elementwise
from baton.sampler import NativeSampler
from baton.sampler.cpu import fuse

MODEL = tiny.model()


def policy(fast=True, kernels="auto"):
    made = Policy(copy.deepcopy(MODEL), fast=fast, kernels=kernels)
    assert made.fast == fast
    return made


@pytest.fixture(params=["fused", "paged", "running ahead"])
def each_forward(request, monkeypatch, tune):
    tune(runs_ahead=request.param == "running ahead")
    if request.param == "paged":
        monkeypatch.setattr("baton.sampler.runners.fuse", lambda _: None)


@pytest.fixture
def compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    caches = compiled, elementwise.library
    [each.cache_clear() for each in caches]
    yield lambda command: monkeypatch.setenv("CC", command)
    [each.cache_clear() for each in caches]


def tokens(completions):
    return [completion.token_ids for completion in completions]


def uneven_requests(count=24):
    rng = random.Random(0)
    system = list(range(10, 30))
    prompts = [system + [rng.randrange(4, 99)] * n for n in range(6)] + [[7]]
    return [
        request(rng.choice(prompts), seed, max_tokens=rng.randint(1, 40), stop_ids=range(12))
        for seed in range(count)
    ]


@pytest.mark.parametrize("temperature", [0, 0.5, 1, 1.5])
@pytest.mark.parametrize("cut", [{}, {"top_p": 0.5}, {"top_k": 3}])
def test_logprobs_are_the_tempered_ones_before_any_cut(temperature, cut):
    requests = [request([5, 6, 7], seed, temperature=temperature, **cut) for seed in range(3)]
    parts.assert_sampled_from(MODEL, requests, sample(policy(), requests))


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3"])
def test_llamas_kin_are_fused_and_leave_the_model_as_it_was(kind):
    shared = Policy(tiny.model(kind, rms_norm_eps=0.01))
    assert fuse(shared)
    calls = []
    shared.model.model.layers[0].mlp.register_forward_hook(lambda *_: calls.append(1))
    sample(shared, [request([5, 6])])
    assert len(calls) == 1  # the probe's
    assert "forward" not in vars(shared.model.model.layers[0])


def test_layers_that_cannot_be_fused_run_as_they_are():
    model, requests = tiny.model(hidden_act="gelu"), [request([5, 6], seed) for seed in range(11)]
    shared = Policy(copy.deepcopy(model))
    assert shared.fast
    assert not fuse(shared)
    parts.assert_sampled_from(model, requests, sample(shared, requests))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are x86's")
@pytest.mark.parametrize(("flag", "lanes"), [("-mno-avx512f", 8), ("-mno-avx", 4)])
def test_narrower_vectors_sample_the_same(compiler, flag, lanes):
    compiler(f"cc {flag}")
    model, requests = tiny.model("qwen3", head_dim=20), uneven_requests(40)
    assert fuse(Policy(copy.deepcopy(model)))._lanes == lanes
    parts.assert_sampled_from(model, requests, sample(Policy(copy.deepcopy(model)), requests))


@pytest.mark.parametrize("command", ["no-such-compiler", "cc --no-such-flag"])
def test_without_a_compiler_sampling_says_so_once_and_goes_on(compiler, command, caplog):
    compiler(command)
    requests = uneven_requests(5)
    for _ in range(2):
        parts.assert_sampled_from(MODEL, requests, sample(policy(), requests))
    assert caplog.text.count("without its compiled kernels") == 1


def test_greedy_equals_transformers_generate():
    expected = MODEL.generate(torch.tensor([[5, 6]]), max_new_tokens=12, do_sample=False)[0, 2:]
    (found,) = sample(policy(), [request([5, 6], max_tokens=12, temperature=0, stop_ids=[2])])
    assert list(found.token_ids) == expected.tolist()


@pytest.mark.usefixtures("each_forward")
def test_draws_do_not_depend_on_batching(tune):
    requests = uneven_requests()
    together = sample(policy(), requests)
    parts.assert_sampled_from(MODEL, requests, together)
    assert len(set(tokens(together))) == len(requests)
    expected = tokens(together)
    assert tokens(sample(policy(), requests[::-1]))[::-1] == expected
    assert tokens(sample(policy(), requests, cache_tokens=70)) == expected
    assert tokens(sample(policy(fast=False), requests)) == expected
    tune(decode_rows=5, tile_keys=8, tile_queries=3, micro_batch_tokens=7)
    assert tokens(sample(policy(), requests)) == expected


@pytest.mark.usefixtures("each_forward")
@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    asks=st.lists(
        st.tuples(st.lists(st.sampled_from([7, 8]), min_size=1, max_size=8), st.integers(1, 6)),
        min_size=1,
        max_size=12,
    ),
    cache_tokens=st.integers(14, 40),
)
def test_crowded_cache_never_mixes_sequences(asks, cache_tokens):
    requests = [request(prompt, seed, length) for seed, (prompt, length) in enumerate(asks)]
    parts.assert_sampled_from(MODEL, requests, sample(policy(), requests, cache_tokens))


def test_no_token_is_computed_twice_and_a_finished_response_makes_room(tune):
    tune(decode_rows=4)
    system = list(range(10, 40))
    lengths = [30, 2, 2, 2, 2, 2, 2, 2]
    requests = [request([*system, 50 + i // 6], i, n) for i, n in enumerate(lengths)]
    counted = policy()
    passes = parts.count_tokens(counted)
    sample(counted, requests)
    del passes[:2]  # the probe of the fused layers
    assert sum(passes) == len(system) + 2 + sum(n - 1 for n in lengths)
    assert len(passes) == 30  # the short ones all ride along with the long one


@pytest.mark.gpu
def test_graphs_replay_most_passes_and_change_no_draw(caplog):
    requests, on_device = uneven_requests(), Policy(copy.deepcopy(MODEL).to(get_device()))
    passes = parts.count_tokens(on_device)  # a replayed pass runs no hook
    found = sample(on_device, requests)
    parts.assert_sampled_from(MODEL, requests, found)
    assert tokens(found) == tokens(sample(policy(), requests))
    assert len(passes) < max(map(len, tokens(found))) / 2
    assert not caplog.records


@pytest.mark.gpu
def test_model_that_cannot_be_recorded_decodes_without_graphs(caplog):
    model = tiny.model(rope_parameters={"rope_type": "dynamic", "factor": 2.0}).to(get_device())
    requests = uneven_requests()
    parts.assert_sampled_from(model, requests, sample(Policy(copy.deepcopy(model)), requests))
    assert caplog.text.count("without CUDA graphs") == 1


def test_cache_stays_within_its_budget():
    async def run():
        sampler = NativeSampler(policy(), cache_bytes=20_000)
        await asyncio.gather(*map(sampler.generate, uneven_requests()))
        return sum(t.nbytes for pair in sampler._runner._cache._states.values() for t in pair)

    assert 19_000 < asyncio.run(run()) <= 20_000


def test_cache_too_small_for_one_sequence_names_the_key():
    with pytest.raises(ConfigError, match=r"holds 9 tokens.*needs 14.*rollout.cache_mb"):
        sample(policy(), [request([5] * 5)], cache_tokens=10)


@pytest.mark.parametrize("fast", [True, False])
def test_any_stop_id_ends_a_response_also_on_its_last_token(fast):
    (free,) = sample(policy(fast), [request([4, 6], max_tokens=6)])
    ids = free.token_ids
    assert (len(set(ids)), free.stop_reason) == (6, "length")
    for at in (0, 3, 5):
        stop_ids = {ids[at], 4}  # one of them is in the prompt, where it ends nothing
        (found,) = sample(policy(fast), [request([4, 6], max_tokens=6, stop_ids=stop_ids)])
        assert (found.token_ids, found.stop_reason) == (ids[: at + 1], "stop")
        assert len(found.logprobs) == len(found.policy_versions) == at + 1


@pytest.mark.parametrize("kind", ["auto", "triton", pytest.param("graphs", marks=pytest.mark.gpu)])
def test_cache_does_not_outlive_the_weights(kind, tune):
    tune(replays_decoding=True)
    shared, newer = policy(kernels=kind), tiny.model(seed=1)
    if kind == "graphs":
        shared = Policy(copy.deepcopy(MODEL).to(get_device()))
    asked = request(range(10, 20), max_tokens=3 if kind == "triton" else 10)

    async def run():
        sampler = NativeSampler(shared, 2**20)
        await sampler.generate(asked)
        shared.model.load_state_dict(newer.state_dict())
        await sampler.wake(version=7)
        return await sampler.generate(asked)

    found = asyncio.run(run())
    parts.assert_sampled_from(newer, [asked], [found])
    assert set(found.policy_versions) == {7}


@pytest.mark.usefixtures("each_forward")
def test_requests_join_and_leave_a_running_batch():
    long, late = request([5, 6, 7], 1, max_tokens=60), request([5, 6], 2, max_tokens=3)

    async def run():
        sampler = NativeSampler(policy(), 2**20)
        first = asyncio.ensure_future(sampler.generate(long))
        dropped = asyncio.ensure_future(sampler.generate(request([5, 6, 7], 3, max_tokens=900)))
        await sampler.generate(request([9], max_tokens=2))
        dropped.cancel()
        second = await sampler.generate(late)
        assert not first.done()
        with pytest.raises(RuntimeError, match="in flight"):
            await sampler.sleep()
        completions = [await first, second]
        await sampler.sleep()
        with pytest.raises(RuntimeError, match="asleep"):
            await sampler.generate(late)
        return completions

    assert tokens(asyncio.run(run())) == tokens(sample(policy(), [long, late]))
