"""How recurrent states, and latent attention's latents, are kept and counted."""

import asyncio
import copy
from dataclasses import replace
from functools import partial

import parts
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from parts import request

from baton import BatonError
from baton.model import Policy
from baton.sampler import NativeSampler, forward
from baton.sampler.kv_cache import SequenceState
from baton.sampler.runners import PagedRunner

HYBRID = tiny.model("qwen3_5_text", **tiny.DELTA)
POLICY = Policy(copy.deepcopy(HYBRID))
PROMPT = [5 + n * n % 89 for n in range(30)]


def sampler_of(policy, states=64, tokens=4096):
    return NativeSampler(policy, policy.cost.least_cache(tokens) + states * policy.cost.state)


async def episode(sampler, prompt, seed, turns):
    """Each turn has its number of tokens, and a tool's answer. Gives requests and completions."""
    done, context = [], tuple(prompt)
    for count, answer in turns:
        asked = request(context, seed, count, stop_ids=range(20))
        asked = replace(asked, sampled=len(context) - len(prompt), may_continue=True)
        done.append((asked, await sampler.generate(asked)))
        context += (*done[-1][1].token_ids, *answer)
    return done


def episodes(sampler, cases):
    async def run():
        return await asyncio.gather(*(episode(sampler, *case) for case in cases))

    return [*zip(*(turn for turns in asyncio.run(run()) for turn in turns), strict=True)]


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_prompt_and_earlier_turns_pass_through_the_model_once(runs_ahead, tune):
    tune(runs_ahead=runs_ahead)
    policy = Policy(copy.deepcopy(HYBRID))
    sampler, passes = sampler_of(policy), parts.count_tokens(policy)
    turns = [(6, [40, 41]), (6, [42]), (6, [])]
    requests, found = episodes(sampler, [(PROMPT, seed, turns) for seed in range(4)])
    parts.assert_sampled_from(HYBRID, requests, found)
    own = sum(len(each.token_ids) for each in found) + 4 * 3
    assert sum(passes) <= len(PROMPT) + own + runs_ahead * len(found)


@pytest.mark.parametrize("states", [30, 200])
def test_waiting_episodes_keep_their_states_beyond_the_rows_of_a_pass(states, tune):
    tune(decode_rows=2)
    policy = Policy(copy.deepcopy(HYBRID))
    sampler, passes = sampler_of(policy, states, 1000), parts.count_tokens(policy)
    _, found = episodes(sampler, [(PROMPT, seed, [(3, [40])] * 4) for seed in range(12)])
    assert sum(passes) <= len(PROMPT) + sum(len(each.token_ids) + 1 for each in found)


def test_states_of_held_prompts_count_towards_a_micro_batch():
    wide = tiny.DELTA | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    model, peaks = tiny.model("qwen3_5_text", **wide), []
    for count in (4, 32):
        prompts = [(*PROMPT[:9], 10 + n, 5, 6) for n in range(count)]
        batch = [parts.example(model, p, [n, 7]) for p in prompts for n in (8, 9)]
        rig = parts.Rig(model, micro_batch_tokens=200)
        peaks.append(parts.peak_bytes(partial(rig.gradient, batch)))
    assert peaks[1] < 1.5 * peaks[0]


IDS = st.lists(st.integers(30, 31), max_size=3)
PROMPTS = st.builds(lambda n, rest: PROMPT[:n] + rest, st.sampled_from([1, 2, 9]), IDS)
TURNS = st.lists(st.tuples(st.integers(1, 12), IDS), min_size=1, max_size=3)
CASES = st.lists(st.tuples(PROMPTS, st.integers(0, 2), TURNS), min_size=1, max_size=7)


@pytest.mark.parametrize("runs_ahead", [False, True])
@settings(max_examples=12)
@given(CASES, st.sampled_from([0, 3, 30]), st.sampled_from([3, 2048]))
def test_any_mix_of_prefixes_turns_and_evictions_is_exact(runs_ahead, cases, states, tokens):
    with pytest.MonkeyPatch.context() as patch:
        tuning = replace(POLICY.tuning, runs_ahead=runs_ahead, micro_batch_tokens=tokens)
        patch.setattr(POLICY, "tuning", tuning)
        parts.assert_sampled_from(HYBRID, *episodes(sampler_of(POLICY, states, 60), cases))


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_pauses_change_no_token(runs_ahead, tune, monkeypatch):
    cases = [(PROMPT[:5], seed, [(30, []), (30, [])]) for seed in range(8)]
    _, expected = episodes(sampler_of(POLICY), cases)
    tune(runs_ahead=runs_ahead)
    steps, grow = iter(range(10**6)), PagedRunner.grow

    def is_roomy(runner):
        return grow(runner) and (len(runner._running) < 2 or next(steps) % 5)

    monkeypatch.setattr(PagedRunner, "grow", is_roomy)
    requests, found = episodes(sampler_of(Policy(copy.deepcopy(HYBRID)), states=6), cases)
    assert next(steps) > 20
    assert [each.token_ids for each in found] == [each.token_ids for each in expected]
    parts.assert_sampled_from(HYBRID, requests, found)


def test_recorded_pass_needs_only_its_inputs(tune, monkeypatch):
    pytest.importorskip("triton")
    recorded = {}

    def replay(_, function, *inputs):
        return recorded.setdefault(tuple(each.shape for each in inputs), function)(*inputs)

    monkeypatch.setattr(forward.CudaGraphRunner, "__call__", replay)
    monkeypatch.setattr(forward.CudaGraphRunner, "clear", lambda _: recorded.clear())
    tune(replays_decoding=True, runs_ahead=True)
    sampler = sampler_of(Policy(copy.deepcopy(HYBRID), kernels="triton"))
    cases = [(PROMPT[:3], seed, [(2 + seed, [40]), (2, [])]) for seed in range(2)]
    parts.assert_sampled_from(HYBRID, *episodes(sampler, cases))
    assert len(recorded) == 1


def test_cache_without_room_for_the_states_is_refused():
    with pytest.raises(BatonError, match="KV cache holds 0 tokens"):
        episodes(NativeSampler(POLICY, 2 * POLICY.cost.state), [([5], 0, [(2, [])])])


@pytest.mark.parametrize(
    ("kind", "own"),
    [
        ("qwen3_5_text", tiny.DELTA),
        ("deepseek_v3", tiny.LATENT),
        ("gemma4_text", [own for kind, own in tiny.FAST if kind == "gemma4_text"][-1]),
    ],
)
def test_cache_takes_what_it_is_given(kind, own):
    policy = Policy(tiny.model(kind, **own))
    runner = PagedRunner(policy, 2**20, weights_move=False)
    with torch.no_grad():
        assert runner.admit(SequenceState(request(PROMPT))) and runner.advance(None)
    cache = runner._cache
    tensors = {each for pair in cache._states.values() for each in pair}
    tensors.update(cache.recurrent._pools.values() if cache.recurrent else ())
    assert 0.99 * 2**20 < sum(each.nbytes for each in tensors) <= 2**20
    if kind == "deepseek_v3":
        assert policy.cost.cache == 2 * (16 + 4) * torch.float32.itemsize
