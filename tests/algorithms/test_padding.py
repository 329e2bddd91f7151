"""Responses of very uneven lengths: what is padded, and that it changes no advantage."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from methods import advantages, assign, rollout

from baton.algorithms.advantages import ADVANTAGES
from baton.loops.padding import Block, by_length

LENGTHS = [[3, 900, 1, 40], [2, 2, 17, 5], [300, 1, 1, 64]]


def uneven():
    """Groups, and a row of numbers for each of their responses."""
    chance = np.random.default_rng(0)

    def row(size):
        return (-chance.integers(1, 64, size) / 16).tolist()

    groups = [[rollout(chance.random(), [1] * n, row(n)) for n in group] for group in LENGTHS]
    sizes = [size for group in LENGTHS for size in group]
    return groups, {name: list(map(row, sizes)) for name in ("reference", "values", "energies")}


@given(st.lists(st.integers(1, 50) | st.integers(1, 200_000), min_size=1, max_size=60))
def test_blocks_hold_each_response_once_and_are_mostly_tokens(counts):
    blocks = [block.places for block in by_length(counts)]
    assert sorted(place for block in blocks for place in block) == list(range(len(counts)))
    for block in blocks:
        own = [counts[place] for place in block]
        assert len(own) * max(own) < min(2 * sum(own), 2**17 + max(own) + 1)


@pytest.mark.parametrize("name", ADVANTAGES)
def test_no_built_in_pads_other_groups_to_a_long_response(name, monkeypatch):
    groups, rows = uneven()
    if name == "remax":
        groups = [[each._replace(greedy=rollout(0.5)) for each in group] for group in groups]
    shapes = []
    for method in (Block.padded, Block.at_end, Block.mask):

        def watched(*arguments, plain=method):
            shapes.append((found := plain(*arguments)).shape)
            return found

        monkeypatch.setattr(Block, method.__name__, watched)
    wanted = ["reference", *["values"] * (name == "gae"), *["energies"] * ("token_base" in name)]
    assign(groups, {key: rows[key] for key in wanted}, advantage=name, kl_coef=0.1)
    assert max(count for count, width in shapes if width == 900) <= 4


def test_gae_is_that_of_one_token_at_a_time():
    groups, rows = uneven()
    gamma, lam, coef, plain = 0.99, 0.9, 0.05, []
    every = [each for group in groups for each in group]
    for each, reference, values in zip(every, rows["reference"], rows["values"], strict=True):
        rewards = [-coef * (a - b) for a, b in zip(each.logprobs, reference, strict=True)]
        rewards[-1] += each.score.value
        total, following, own = 0.0, 0.0, []
        for reward, value in zip(rewards[::-1], values[::-1], strict=True):
            total = reward + gamma * following - value + gamma * lam * total
            own, following = [total, *own], value
        plain += own
    del rows["energies"]
    chosen = {"advantage": "gae", "gamma": gamma, "lam": lam, "kl_coef": coef, "kl_in": "reward"}
    batch = assign(groups, rows, kl_estimator="k1", **chosen)
    plain, values = np.array(plain), np.concatenate(rows["values"])
    found = [
        np.concatenate([getattr(e, n) for e in batch.updates[0]]) for n in ("advantage", "returns")
    ]
    assert found[0] == pytest.approx((plain - plain.mean()) / plain.std(ddof=1), abs=1e-5)
    assert found[1] == pytest.approx(plain + values, abs=1e-5)
    explained = 1 - plain.var() / ((plain + values).var() + 1e-5)
    assert batch.metrics["critic/explained_variance"] == pytest.approx(explained, abs=1e-5)
    assert batch.metrics["critic/value"] == pytest.approx(values.mean())


def test_users_function_of_the_whole_step_still_gets_it_padded():
    groups, _ = uneven()

    def own(logprobs, mask, groups):
        assert (logprobs.shape, logprobs.dtype) == ((12, 900), torch.float64)
        assert not (logprobs * (1 - mask)).any()
        return logprobs + groups[:, None]

    expected = [[p + n for p in each.logprobs] for n, group in enumerate(groups) for each in group]
    assert advantages(groups, advantage=own) == expected
