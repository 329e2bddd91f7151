"""Arrays of tokens stand in for tuples."""

import copy
import operator
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.arrays import Floats, Ints, Mask
from baton.records import Completion, StopReason

NUMBERS = st.lists(st.integers(0, 2), max_size=5).map(tuple)
KINDS = st.sampled_from([Ints, Floats, Mask])
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


@given(KINDS, NUMBERS, NUMBERS, st.slices(5))
def test_array_acts_as_its_tuple(kind, first, second, part):
    own, other = kind(first), kind(second)
    for operation in (*COMPARISONS, operator.add):
        for pair in ((own, other), (own, second), (first, other)):
            assert operation(*pair) == operation(first, second)
    assert (own[part], own * 2, own.count(1)) == (first[part], first * 2, first.count(1))
    assert hash(own) == hash(first)
    made = own[part], own + other, own * 2, copy.deepcopy(own), pickle.loads(pickle.dumps(own))
    assert {type(each) for each in made} == {kind}


def test_adding_in_place_leaves_those_who_share_it_alone():
    own = shared = Ints([1, 2])
    own += Ints([3])
    own *= 2
    assert (own, shared) == ((1, 2, 3) * 2, (1, 2))


def test_prompt_with_an_images_key_joins_a_response():
    assert (-(2**60),) + Ints([5]) == (-(2**60), 5)  # noqa: RUF005


@pytest.mark.parametrize("kind", [tuple, list, np.array])
def test_completion_takes_twelve_bytes_a_token_whatever_an_engine_gives(kind):
    ids, logprobs = list(range(100_000, 101_000)), [-n / 8 for n in range(1000)]
    completion = Completion(kind(ids), kind(logprobs), kind([7] * 1000), StopReason.STOP)
    assert (completion.token_ids, completion.logprobs) == (tuple(ids), tuple(logprobs))
    assert len(pickle.dumps(completion)) < 12_500
