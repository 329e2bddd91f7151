import copy
from dataclasses import replace

import parts
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from parts import request, sample

from baton.model import Policy
from baton.sampler.drafts import Drafter
from baton.sampler.kv_cache import SequenceState

MODELS = {"llama": tiny.model(), "mistral": tiny.model("mistral", sliding_window=5)}


def decode(model, requests, draft_rows, cache_tokens=4096):
    policy = Policy(copy.deepcopy(model))
    policy.tuning = replace(policy.tuning, draft_rows=draft_rows)
    passes = parts.count_tokens(policy)
    return sample(policy, requests, cache_tokens), passes[2:]


@settings(max_examples=20)
@given(
    kind=st.sampled_from(sorted(MODELS)),
    asks=st.lists(
        st.tuples(st.sampled_from([(7,), (7, 8, 7, 8, 7)]), st.integers(1, 40)),
        min_size=1,
        max_size=5,
    ),
    top_k=st.integers(1, 3),  # so few that responses repeat themselves, and guesses also fail
    stop_ids=st.sets(st.integers(0, 99), max_size=8),
    cache_tokens=st.sampled_from([50, 4096]),
)
def test_drafts_change_no_token(kind, asks, top_k, stop_ids, cache_tokens):
    requests = [
        request(prompt, seed, length, top_k=top_k, stop_ids=stop_ids)
        for seed, (prompt, length) in enumerate(asks)
    ]
    plain, drafted = (decode(MODELS[kind], requests, n, cache_tokens)[0] for n in (0, 12))
    assert [(c.token_ids, c.stop_reason) for c in drafted] == [
        (c.token_ids, c.stop_reason) for c in plain
    ]
    parts.assert_sampled_from(MODELS[kind], requests, drafted)


@pytest.mark.parametrize("top_k", [1, 2])
def test_right_guesses_save_passes_and_wrong_ones_leave_no_trace(top_k):
    requests = [request([7, 8], 1, 200, top_k=top_k)]
    (plain,), slow = decode(MODELS["llama"], requests, 0)
    (drafted,), fast = decode(MODELS["llama"], requests, 8)
    assert drafted.token_ids == plain.token_ids
    torch.testing.assert_close(drafted.logprobs, plain.logprobs, atol=1e-4, rtol=0)
    assert len(fast) < len(slow) and max(fast) <= 8
    assert top_k == 1 or sum(fast) > sum(slow)  # some guesses were wrong


def test_drafts_come_from_the_prompt_and_from_siblings_that_have_ended():
    drafter, asked = Drafter(), request([1, 2, 3, 4], max_tokens=20)
    ended, copying, quoting = (
        SequenceState(asked, [5, 6, 7, 8, 9]),
        SequenceState(asked, [9, 5, 6]),
        SequenceState(asked, [1, 2]),
    )
    drafter.end(ended, group=0, is_last=False)
    drafter.propose({copying: 0, quoting: 0}, spare=3)
    assert (copying.draft, quoting.draft) == ([7, 8], [3])
