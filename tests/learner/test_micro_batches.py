"""Ranks that share a model run passes of like cost, within their memory."""

import numpy as np
import parts
import pytest
import reference
import tiny
from hypothesis import given
from hypothesis import strategies as st

from baton.attention.tiles import TiledTree
from baton.learner.packing import TokenBudget, cost_of
from baton.learner.pass_plan import plan_passes
from baton.model.cost import TokenCost
from baton.records import Example

COST = TokenCost(cache=1, activations=100, recomputed=10, inputs=5, reading=5, shared=1)


def plans(shares, budget, span=1000):
    told = []
    for share in shares:
        plan_passes(share, budget, span, lambda own: told.append(own) or [own])
    return [plan_passes(share, budget, span, lambda _: told) for share in shares]


def example(prompt, response):
    return Example(tuple(prompt), tuple(response), (), (), 1.0)


SEQUENCES = st.lists(st.sampled_from([7, 8]), min_size=1, max_size=12)
SHARES = st.lists(
    st.lists(st.builds(example, SEQUENCES, SEQUENCES), max_size=12), min_size=1, max_size=4
)


@given(SHARES, st.integers(1, 80), st.sampled_from([1, 10]))
def test_each_example_passes_once_and_all_ranks_pass_alike(shares, tokens, stretch):
    budget = TokenBudget(tokens, tokens * stretch, None, 100 * tokens, COST)
    found = plans(shares, budget)
    assert len({repr([(p.recomputed, p.holds_prompts) for p in plan]) for plan in found}) == 1
    for share, plan in zip(shares, found, strict=True):
        indices = [i for packed in plan for batch in packed.micro_batches for i in batch]
        assert sorted(indices) == list(range(len(share)))
        for packed in plan:
            held = [share[i].prompt_ids for batch in packed.micro_batches for i in batch]
            for batch, recomputed in zip(packed.micro_batches, packed.recomputed, strict=True):
                prompts = held if packed.holds_prompts else [share[i].prompt_ids for i in batch]
                size = parts.tree_size(prompts) + sum(len(share[i].response_ids) for i in batch)
                longest = max((len(e.prompt_ids + e.response_ids) for e in share), default=0)
                assert size <= max(budget.most, longest)
                assert recomputed == 1 or size * (100 - 90 * recomputed) <= 100 * tokens + 1e-6


@pytest.mark.parametrize(("limit", "least"), [(800, 0.95), (3200, 0.98)])
def test_long_uneven_responses_keep_ranks_busy(limit, least):
    rng, span = np.random.default_rng(0), 2400
    lengths = np.minimum(0.44 * limit * rng.lognormal(0, 0.6, (8, 256)), limit).astype(int)
    lengths = (lengths * lengths.sum(1).min() / lengths.sum(1, keepdims=True)).astype(int)
    shares = [[example([n // 8] * 25, [1] * k) for n, k in enumerate(own)] for own in lengths]
    found = plans(shares, TokenBudget(720, 7200, None, 72_000, COST), span)
    costs = np.array([
        [sum(cost_of(0, own[i], span) for i in b) for packed in plan for b in packed.micro_batches]
        for own, plan in zip(lengths, found, strict=True)
    ])  # fmt: skip
    assert costs.sum(1).max() / costs.max(0).sum() > least


def test_one_rank_with_a_trained_towers_image_makes_all_hold_their_prompts():
    rng, budget = np.random.default_rng(0), TokenBudget(720, 7200, None, 72_000, COST)
    lengths = rng.integers(20, 690, (2, 32))
    shares = [[example([n // 8] * 25, [1] * k) for n, k in enumerate(own)] for own in lengths]
    assert not any(packed.holds_prompts for packed in plans(shares, budget)[1])
    told = []
    plan_passes(shares[0], budget, 1000, lambda own: told.append(own) or [own], must_share=True)
    plan = plan_passes(shares[1], budget, 1000, lambda own: [*told, own])
    assert all(packed.holds_prompts for packed in plan)


def test_pairs_with_a_second_prompt_hold_none():
    pairs = [(example([1] * 50, [n]), example([n] * 400, [n])) for n in range(2, 18)]
    share = [e for first, second in pairs for e in (first, second._replace(joins_previous=True))]
    ((packed,),) = plans([share], TokenBudget(1000, 1000, None, 100_000, COST))
    assert not packed.holds_prompts and list(map(len, packed.micro_batches)) == [4] * 8


def test_long_prompts_are_still_held_for_their_responses():
    shares = [[example([rank] * 400, [n] * 20) for n in range(16)] for rank in range(2)]
    (first,), (second,) = plans(shares, TokenBudget(500, 5000, None, 50_000, COST))
    assert first.holds_prompts and list(map(len, second.micro_batches)) == [5, 5, 5, 1]


@pytest.mark.parametrize(("fits", "recomputed"), [(1.0, 0), (0.9, 1), (0.7, 2), (0.1, 4)])
def test_only_as_many_layers_rerun_as_must_and_attention_at_most_twice(
    monkeypatch, fits, recomputed
):
    model = tiny.model(num_hidden_layers=4)
    rig, calls, forward = parts.Rig(model), [], TiledTree.forward
    budget = TokenBudget(300, 300, None, fits * 300 * COST.activations, COST)
    monkeypatch.setattr(TokenBudget, "choose", lambda *_: budget)
    monkeypatch.setattr(TiledTree, "forward", lambda *given: calls.append(1) or forward(*given))
    examples = [parts.example(model, [5] * 200, [6, 7] * 50)]
    reference.assert_same(rig.gradient(examples), reference.gradients(model, examples))
    assert len(calls) == 4 + recomputed


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("settings", [{}, {"kind": "gemma2", "attn_logit_softcapping": 0.4}])
def test_memory_grows_with_the_length_and_not_with_its_square(tune, settings, recompute):
    tune(tile_queries=32, tile_keys=64)
    rig = parts.Rig(tiny.model(**settings), recompute=recompute)

    def peak(length):
        examples = [Example((5,) * length, (6,), (1,), (), 1.0)]
        return parts.peak_bytes(lambda: rig.gradient(examples))

    assert peak(768) < 3.1 * peak(256)
