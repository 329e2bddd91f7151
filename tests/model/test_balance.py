import itertools
import random

import parts
from hypothesis import given
from hypothesis import strategies as st

from baton.learner.packing import balance
from baton.records import Example
from baton.workers.shares import share_out

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple), max_size=8)


def has_advantage(example):
    return example.advantage != 0


@given(SEQUENCES, st.integers(1, 4))
def test_no_other_cut_has_a_cheaper_costliest_share(sequences, ranks):
    shares = balance(sequences, ranks, lambda index, known: len(sequences[index]) - known)
    assert len(shares) == ranks
    assert sorted(itertools.chain(*shares)) == list(range(len(sequences)))
    ordered = sorted(sequences)
    best = min(
        max(parts.tree_size(ordered[a:b]) for a, b in itertools.pairwise([0, *cuts, None]))
        for cuts in itertools.combinations_with_replacement(range(len(ordered) + 1), ranks - 1)
    )
    assert max(parts.tree_size([sequences[i] for i in share]) for share in shares) == best


def row(prompt, length, advantage=1.0):
    response = tuple(random.Random(length).choices(range(1000), k=length))
    return Example(prompt, response, (1,) * length, (0.0,) * length, advantage)


def test_groups_stay_together_and_responses_without_a_gradient_weigh_nothing():
    prompts = [(n,) * 200 for n in range(4)]
    batch = [row(prompt, length) for length in range(10, 14) for prompt in prompts]
    batch += [row(prompts[0], 5000, advantage=0.0)]
    shares = share_out(batch, 4, 1000, has_advantage)
    assert sorted(itertools.chain(*shares)) == sorted(batch)
    assert [{e.prompt_ids for e in share if e.advantage} for share in shares] == [
        {prompt} for prompt in prompts
    ]


def test_a_long_response_costs_more_than_its_tokens():
    batch = [row((0,), 1000), *(row((1,), length) for length in range(50, 80))]
    long, short = (
        sum(len(e.response_ids) for e in s) for s in share_out(batch, 2, 500, has_advantage)
    )
    assert short > 1.7 * long
