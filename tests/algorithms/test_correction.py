import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from baton.algorithms.losses import Correction
from baton.config.sections.algorithm import Rejection

ROWS = st.lists(st.lists(st.floats(-30, 30), min_size=1, max_size=5), min_size=1, max_size=4)


def flat(rows):
    values = torch.tensor([value for row in rows for value in row], dtype=torch.float64)
    return values, torch.tensor([len(row) for row in rows])


def clamp(value):
    return max(-20, min(20, value))


@given(ROWS, st.sampled_from(["token", "sequence"]), st.sampled_from([2.0, (0.5, 3.0)]))
def test_weights_follow_the_formula(rows, level, limit):
    ratios = [math.exp(clamp(v if level == "token" else sum(row))) for row in rows for v in row]
    expected = [min(r, 2) if limit == 2 else r * (0.5 <= r <= 3) for r in ratios]
    found = Correction(importance=level, limit=limit).weights(*flat(rows))
    assert found.tolist() == pytest.approx(expected)


@given(ROWS, st.sampled_from(Rejection.__args__), st.sampled_from([1.3, 7.1]))
def test_rejection_follows_the_formula(rows, mode, limit):
    estimate = {"1": lambda v: -v, "2": lambda v: v * v / 2, "3": lambda v: math.exp(v) - 1 - v}
    expected = []
    for row in rows:
        values = [estimate[mode[-1]](clamp(value)) for value in row]
        whole = {"sum": sum(values), "mean": sum(values) / len(row), "max": max(values)}
        for value in values:
            value = whole.get(mode.split("_")[1], value)
            expected.append(abs(value) <= math.log(limit) if mode[-1] == "1" else value <= limit)
    assert Correction(rejection={mode: limit}).kept(*flat(rows)).tolist() == expected


def test_k1_bounds_the_samplers_probability_over_the_learners_and_all_tests_must_pass():
    rows = flat([[math.log(1 / 3), math.log(3)], [0.0, math.log(1 / 1.5)]])
    ranged = {"token_k1": (0.9, 4.0)}
    assert Correction(rejection=ranged).kept(*rows).tolist() == [True, False, True, True]
    both = Correction(rejection=ranged | {"seq_max_k2": 0.5})
    assert both.kept(*rows).tolist() == [False, False, True, True]
