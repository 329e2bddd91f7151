"""Runs that come near a fault, and must not be warned of."""

import math

import pytest

from baton.tracking.health import findings

CONFIG = {"train": {"steps": 20}, "cluster": {"colocate": True}, "rollout": {"max_lag": 0}}
APART = CONFIG | {"cluster": {"colocate": False}}


def names(config=CONFIG, **series):
    """A key's `__` is a slash."""
    lines = [
        {"step": step, **{key.replace("__", "/"): v for key, v in zip(series, row, strict=True)}}
        for step, row in enumerate(zip(*series.values(), strict=True), 1)
    ]
    return [(finding.name, finding.step) for finding in findings(lines, config)]


def test_flat_steps_must_follow_each_other():
    assert names(advantage__zero=[1, 1, 1, 1, 0.9, 1, 1, 1, 1]) == []
    assert names(advantage__zero=[0.5, 1, 1, 1, 1, 1, 1]) == [("no_spread", 6)]


def test_distillation_needs_no_reward():
    assert names(reward__std=[0] * 5, teacher__kl=[1] * 5) == []


def test_model_that_learns_to_fit_is_left_alone():
    assert names(response__cut_off=[0.9, 0.7, 0.65, 0.6, 0.55, 0.3]) == []
    assert names(response__cut_off=[0.9] * 5) == [("cut_off", 5)]


def test_episodes_that_run_out_of_turns_name_that_key():
    lines = [{"step": n, "turns/cut_off": 0.75, "turns/max": 4} for n in range(1, 6)]
    (found,) = findings(lines, CONFIG)
    assert "75% of episodes were cut off after 4 turns" in found.text
    assert "rollout.max_turns" in found.text


def test_entropy_must_be_both_low_and_far_below_its_start():
    assert names(policy__entropy=[5, 5, 5, 0.3, 0.3, 0.3]) == []
    assert names(policy__entropy=[0.08] * 6) == []
    assert names(policy__entropy=[1, 1, 1, 0.01, 1, 0.01]) == []
    assert names(policy__entropy=[1, 1, 1, 0.05, None, 0.05, 0.05]) == [("entropy_collapse", 7)]


def test_fine_tuning_may_become_sure_of_its_replies():
    falling = [1, 1, 1, 0.05, 0.05, 0.05]
    assert names(policy__entropy=falling, loss=falling) == []


@pytest.mark.parametrize(
    ("training", "margin", "expected"),
    [
        ([0.3, 0.4, 0.5, 0.6], 0.05, [("validation_falls", 4)]),
        ([0.3, 0.4, 0.5, 0.6], 0.15, []),  # too few prompts to tell
        ([0.6, 0.5, 0.4, 0.3], 0.05, []),  # both fall
    ],
)
def test_validation_must_fall_beyond_its_noise(training, margin, expected):
    val = [0.5, 0.5, 0.45, 0.3]
    ends = {"val__reward__mean__low": [v - margin for v in val]}
    ends["val__reward__mean__high"] = [v + margin for v in val]
    assert names(reward__mean=training, val__reward__mean=val, **ends) == expected


def test_taking_turns_on_one_device_is_not_idling():
    shares = {"time__trainers_idle": [0.8] * 5, "time__samplers_idle": [0.2] * 5}
    assert names(**shares) == []
    assert names(APART, **shares) == [("trainers_idle", 5)]


@pytest.mark.parametrize("value", [None, math.nan, math.inf])
def test_numbers_that_are_missing_do_no_harm(value):
    keys = "reward/mean reward/std policy/entropy response/cut_off time/trainers_idle "
    keys += "val/reward/mean val/reward/mean/low val/reward/mean/high"
    lines = [{"step": step, **dict.fromkeys(keys.split(), value)} for step in range(8)]
    assert findings(lines, {}) == findings([], {}) == []
