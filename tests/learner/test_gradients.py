"""However a batch is packed, its gradient is that of one sequence at a time."""

import copy
import math
from typing import get_args

import parts
import pytest
import reference
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from parts import Rig

from baton.config import Aggregation
from baton.records import Example

MODEL = tiny.model()


@pytest.mark.parametrize("aggregation", get_args(Aggregation))
@pytest.mark.parametrize("tokens", [1, 20, 45, 10_000, "plain"])
def test_split_changes_neither_gradient_nor_loss(aggregation, tokens):
    examples = parts.batch(MODEL, temperature=1.5)
    layout = {"fast": False} if tokens == "plain" else {"micro_batch_tokens": tokens}
    rig = Rig(MODEL, temperature=1.5, aggregation=aggregation, **layout)
    maths = {"temperature": 1.5, "aggregation": aggregation}
    reference.assert_same(rig.gradient(examples), reference.gradients(MODEL, examples, **maths))
    loss = reference.loss(MODEL, examples, **maths).item()
    assert rig.metrics["policy/loss"] == pytest.approx(loss, abs=1e-5)
    assert rig.metrics["logprob_gap/max"] < 1e-4


# Three ids, one of them the end of sequence, so that prefixes often coincide.
SEQUENCES = st.lists(st.sampled_from([tiny.EOS, 7, 8]), min_size=1, max_size=9)


@settings(max_examples=60)
@given(
    rows=st.lists(st.tuples(SEQUENCES, SEQUENCES), min_size=1, max_size=8),
    tokens=st.integers(1, 60),
    recompute=st.booleans(),
)
def test_any_tree_has_the_reference_gradient(rows, tokens, recompute):
    examples = [parts.example(MODEL, *row, advantage=1 + i) for i, row in enumerate(rows)]
    found = Rig(MODEL, micro_batch_tokens=tokens, recompute=recompute).gradient(examples)
    reference.assert_same(found, reference.gradients(MODEL, examples))


def test_no_token_is_computed_twice():
    examples = [e._replace(advantage=1.0) for e in parts.batch(MODEL)]
    rig = Rig(MODEL)
    passes = parts.count_tokens(rig.policy)
    rig.gradient(examples)
    assert passes == [parts.tree_size([e.prompt_ids + e.response_ids[:-1] for e in examples])]


def test_prompt_passes_once_for_many_micro_batches():
    prompt = range(10, 110)
    examples = [parts.example(MODEL, prompt, range(n, n + 10)) for n in range(10, 18)]
    rig = Rig(MODEL, micro_batch_tokens=120)
    passes = parts.count_tokens(rig.policy)
    reference.assert_same(rig.gradient(examples), reference.gradients(MODEL, examples))
    assert passes == [99, 19, 19, 19, 19]


def test_zero_advantage_skips_the_model_but_counts():
    useful = parts.example(MODEL, [5, 6], [7, 8])
    idle = parts.example(MODEL, [9] * 30, [10] * 6, advantage=0.0)
    rig = Rig(MODEL)
    passes = parts.count_tokens(rig.policy)
    found = rig.gradient([useful, idle])
    alone = reference.gradients(MODEL, [useful])
    reference.assert_same(found, {name: grad * 2 / 8 for name, grad in alone.items()})
    assert passes == [3]


@pytest.mark.parametrize("aggregation", get_args(Aggregation))
def test_empty_rows_and_junk_at_masked_positions_change_nothing(aggregation):
    clean = parts.batch(MODEL)
    dirty = [
        e._replace(
            sampler_logprobs=[
                p if m else math.nan
                for p, m in zip(e.sampler_logprobs, e.response_mask, strict=True)
            ]
        )
        for e in clean
    ]
    dirty += [
        Example((5,), (6, 7), (0, 0), (math.inf,) * 2, math.nan),
        Example((5,), (), (), (), 1),
    ]
    rig = Rig(MODEL, aggregation=aggregation)
    expected = reference.gradients(MODEL, clean, aggregation=aggregation)
    reference.assert_same(rig.gradient(dirty), expected)
    assert all(map(math.isfinite, rig.metrics.values()))


@pytest.mark.parametrize("examples", [[], [Example((5,), (6, 7), (0, 0), (0.0, 0.0), 1.0)]])
def test_wholly_masked_batch_has_finite_metrics_and_no_gradient(examples):
    rig = Rig(MODEL)
    assert not any(grad.any() for grad in rig.gradient(examples).values())
    assert all(map(math.isfinite, rig.metrics.values()))


@pytest.mark.parametrize("layout", [{"micro_batch_tokens": 20}, {}, {"fast": False}])
def test_later_updates_are_clipped_against_the_weights_that_sampled(layout):
    batches = [parts.batch(MODEL, seed=seed) for seed in range(3)]
    rig = Rig(MODEL, optim={"name": "sgd", "lr": 0.1}, **layout)
    metrics = rig.learner.step(1, batches)
    model = copy.deepcopy(MODEL)
    for batch, found in zip(batches, rig.gradients, strict=True):
        old = [torch.tensor(example.sampler_logprobs) for example in batch]
        reference.assert_same(found, reference.gradients(model, batch, old=old))
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert metrics["optim/updates"] == 3
    assert 0 < metrics["policy/clip_fraction"] < 1
    assert metrics["logprob_gap/max"] < 1e-4


@pytest.mark.parametrize("layout", [{}, {"recompute": True}, {"fast": False, "recompute": True}])
def test_dropout_stays_off(layout):
    model = tiny.model("gpt2", head_dim=..., attn_pdrop=0.5, resid_pdrop=0.5, embd_pdrop=0.5)
    examples = parts.batch(model)
    expected = reference.gradients(model, examples)
    rig = Rig(model.train(), **layout)
    reference.assert_same(rig.gradient(examples), expected)
    assert rig.metrics["policy/clip_fraction"] == rig.metrics["policy/approx_kl"] == 0


@pytest.mark.parametrize(
    ("free", "setting", "runs"),
    [(2**40, None, 1), (0, None, 2), (2**40, True, 2), (0, False, 1)],
)
def test_layers_are_recomputed_when_memory_is_short(monkeypatch, free, setting, runs):
    monkeypatch.setattr("baton.learner.forward.free_bytes", lambda _: free)
    rig = Rig(MODEL, recompute=setting)
    calls = []
    rig.policy.model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    examples = [parts.example(MODEL, [5, 6], [7, 8])]
    reference.assert_same(rig.gradient(examples), reference.gradients(MODEL, examples))
    assert len(calls) == runs


def test_entropy_is_the_mean_over_trained_tokens():
    rig = Rig(MODEL, temperature=0.5)
    rig.gradient([parts.example(MODEL, [5, 6], [7, 8, 9], mask=[1, 0, 1], temperature=0.5)])
    logits = MODEL(torch.tensor([[5, 6, 7, 8]])).logits[0, [1, 3]] / 0.5
    expected = torch.distributions.Categorical(logits=logits).entropy().mean().item()
    assert rig.metrics["policy/entropy"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("layout", [{"micro_batch_tokens": 20}, {"fast": False}])
def test_no_tensor_lands_on_the_default_device(layout):
    examples = parts.batch(MODEL)
    rig = Rig(MODEL, **layout)
    requests = [
        parts.request([5, 6], seed, temperature=t, top_k=9) for seed, t in enumerate([0, 2])
    ]
    with torch.device("meta"):
        completions = parts.sample(rig.policy, requests)
        rig.learner.step(1, [examples, examples])
    parts.assert_sampled_from(MODEL, requests, completions)
    reference.assert_same(rig.gradients[0], reference.gradients(MODEL, examples))


@pytest.mark.parametrize("recompute", [False, True])
def test_large_tiles_have_the_reference_gradient(recompute):
    prompt = [4 + n * n % 97 for n in range(1200)]
    examples = [parts.example(MODEL, prompt, range(n, n + 130), n - 5.5) for n in (5, 6)]
    found = Rig(MODEL, recompute=recompute).gradient(examples)
    reference.assert_same(found, reference.gradients(MODEL, examples))


def test_recomputation_saves_memory_on_a_long_sequence(tune):
    tune(tile_queries=32)
    model = tiny.model(num_hidden_layers=4)
    examples = [parts.example(model, [5] * 1000, [6] * 8)]
    rigs = [Rig(model, recompute=recompute) for recompute in (False, True)]
    kept, recomputed = (parts.peak_bytes(lambda rig=rig: rig.gradient(examples)) for rig in rigs)
    assert recomputed < 0.75 * kept
