"""Advantages and penalties in cases that are worked out from the formulas."""

import math

import pytest
import torch
from methods import advantages, assign, configured, rollout

from baton.algorithms.advantages import ADVANTAGES
from baton.config.sections.algorithm import ADVANTAGES as NAMES
from baton.config.sections.algorithm import WITHOUT_GROUPS
from baton.errors import BatonError, ConfigError, RewardError

BY_GROUP = [name for name in NAMES if name not in WITHOUT_GROUPS]


def assert_rows(found, expected):
    assert found == [row and pytest.approx(row, abs=1e-5) for row in expected]


def with_needs(name, rows):
    """Groups from (score, mask) pairs, and the readings that the advantage `name` takes."""
    greedy = rollout(0.25) if name == "remax" else None
    groups = [[rollout(score, mask, greedy=greedy) for score, mask in group] for group in rows]
    counts = [sum(m) for group in rows for score, m in group if score is not None and any(m)]
    numbers = [[(1 + row + token) / 7 for token in range(n)] for row, n in enumerate(counts)]
    reading = "values" if name == "gae" else "energies" if "token_baseline" in name else None
    return groups, reading and {reading: numbers}


def test_the_config_knows_every_advantage():
    assert sorted(NAMES) == sorted(ADVANTAGES)


@pytest.mark.parametrize("name", BY_GROUP)
def test_response_whose_siblings_failed_has_no_advantage(name):
    found = advantages(*with_needs(name, [[(None, [1]), (5.0, [1, 1])]]), advantage=name)
    assert found == [None, [0, 0]]


@pytest.mark.parametrize("name", BY_GROUP)
def test_equal_rewards_give_no_advantage(name):
    found = advantages(*with_needs(name, [[(0.1, [1, 1])] * 3]), advantage=name)
    assert found == [pytest.approx([0, 0], abs=1e-7 if "token_baseline" in name else 0)] * 3


@pytest.mark.parametrize("name", NAMES)
def test_observations_empty_rows_and_failures_change_no_other_advantage(name):
    chosen = {"advantage": name, "overlong_share": 0.9, "limit": 4}
    chosen |= {"gamma": 0.9} if name in ("gae", "reinforce_plus_plus") else {}
    plain = [[(1.0, [1, 1, 1]), (0.0, [1]), (0.5, [1, 1])], [(-1.0, [1, 1]), (-2.0, [1])]]
    padded = [
        [(1.0, [1, 0, 0, 1, 1, 0]), (9.0, [0, 0]), (0.0, [0, 1]), (0.5, [1, 1])],
        [(-1.0, [1, 0, 1]), (-2.0, [1]), (None, [1, 1])],
    ]
    found = advantages(*with_needs(name, padded), **chosen)
    masks = [mask for group in padded for _, mask in group]
    assert (found[1], found[-1]) == (None, None)
    sampled = [
        [value for value, kept in zip(row, mask, strict=True) if kept]
        for row, mask in zip(found, masks, strict=True)
        if row
    ]
    assert sampled == advantages(*with_needs(name, plain), **chosen)
    assert any(map(any, sampled))


@pytest.mark.parametrize("name", WITHOUT_GROUPS)
def test_step_of_one_token_is_finite(name):
    found = advantages(*with_needs(name, [[(1.0, [1])]]), advantage=name)
    assert found == [[0.75 if name == "remax" else 0]]


def test_passk_gives_nothing_for_a_tie_and_can_skip_the_division():
    groups = [[rollout(s) for s in scores] for scores in ([1, 0, 1], [0.5, 3, 1])]
    found = advantages(groups, advantage="grpo_passk", divide_by_std=False)
    assert found == [[0], [0], [0], [0], [2], [0]]


def test_gdpo_standardises_each_part_before_it_weighs_them():
    group = [rollout(0, right=1, brief=0.0), rollout(0, right=0, brief=100.0), rollout(0, right=0)]
    weights = {"right": 3, "brief": 1}
    # right gives (2, -1, -1) / sqrt(3), and brief (-1, 1) / sqrt(2) where it is there.
    total = torch.tensor([2, -1, -1]) * 3**0.5 + torch.tensor([-1, 1, 0]) / 2**0.5
    found = advantages([group], advantage="gdpo", advantage_kwargs={"weights": weights})
    assert_rows(found, (total / total.std())[:, None].tolist())
    with pytest.raises(RewardError, match="Did you mean right"):
        advantages([group], advantage="gdpo", advantage_kwargs={"weights": {"rigth": 1}})


@pytest.mark.parametrize("name", ["optimal_token_baseline", "tir_optimal_token_baseline"])
def test_optimal_baseline_weighs_by_the_energy_so_far(name):
    group = [rollout(1.0, [1, 1, 1]), rollout(0.0, [1, 1])]
    found = advantages([group], {"energies": [[1, 1, 1], [3, 5]]}, advantage=name)
    assert_rows(found, [[1 - 1 / 4, 1 - 2 / 10, 1], [-1 / 4, -2 / 10]])


def test_remax_leaves_out_a_group_whose_greedy_reward_failed():
    groups = [[rollout(1.0, greedy=rollout(score))] for score in (None, 3.0)]
    assert advantages(groups, advantage="remax") == [None, [-2]]


def test_overlong_penalty_grows_over_the_last_share_of_the_limit():
    group = [rollout(0.0, [1] * length) for length in (4, 6, 7, 8)]
    chosen = {"overlong_share": 0.25, "overlong_penalty": 2, "limit": 8}
    found = assign([group], advantage=lambda rewards: rewards, **chosen)
    assert [r.advantage for r in found.rollouts] == [0, 0, -1, -2]
    assert found.metrics["overlong/mean"] == 0.75


KL_GROUP = [rollout(1.0, [1, 0, 1], [-1.0, 0, -2.0]), rollout(0.0, [1], [-3.0])]
REFERENCE = {"reference": [[-1.5, -1.0], [-4.0]]}  # log-ratios of 0.5, -1 and 1


def test_kl_in_the_reward_is_charged_on_each_token():
    chosen = {"kl_coef": 0.1, "kl_in": "reward"}
    found = advantages(
        [KL_GROUP], REFERENCE, advantage=lambda token_rewards: token_rewards, **chosen
    )
    assert_rows(found, [[-0.05, 0, 1.1], [-0.1]])
    found = assign([KL_GROUP], REFERENCE, advantage=lambda rewards: rewards, **chosen)
    assert [e.advantage for e in found.updates[0]] == pytest.approx([1.05, -0.1])
    assert not any(e.reference_logprobs for e in found.updates[0])
    assert found.metrics["kl/mean"] == (-0.25 + 1) / 2


def test_kl_in_the_loss_leaves_the_advantages_alone():
    found = assign([KL_GROUP], REFERENCE, advantage=lambda rewards: rewards, kl_coef=0.1)
    assert [(e.advantage, e.reference_logprobs) for e in found.updates[0]] == [
        (1, (-1.5, -1.0)),
        (0, (-4.0,)),
    ]


@pytest.mark.parametrize(("target", "error"), [(0.1, 0.2), (0.375 / 1.1, 0.1), (9, -0.2)])
def test_adaptive_coefficient_moves_after_its_use(target, error):
    chosen = {"kl_coef": 0.1, "kl_estimator": "k1", "kl_target": target, "kl_horizon": 20}
    found = assign([KL_GROUP], REFERENCE, kl_scale=3, **chosen)
    assert found.kl_coef == pytest.approx(0.3)
    assert found.next_kl_scale == pytest.approx(3 * (1 + error * 2 / 20))


def test_teachers_lead_adds_to_each_tokens_advantage():
    chosen = {"advantage": "rloo", "teacher": "t", "teacher_coef": 2}
    found = advantages([KL_GROUP], {"teacher": REFERENCE["reference"]}, **chosen)
    assert_rows(found, [[1 - 1, 0, 1 + 2], [-1 - 2]])


def test_updates_take_whole_groups_even_where_rewards_failed():
    groups = [[rollout(None), rollout(None)], [rollout(1.0), rollout(0.0)]]
    assert list(map(len, assign(groups, updates=2).updates)) == [0, 2]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda reward: reward, "requires the argument reward.*Did you mean rewards"),
        (lambda rewards: rewards.tolist(), "type list. Return a tensor"),
        (lambda rewards: rewards.mean(), r"shape \[\]. Return a tensor"),
        (lambda rewards: (rewards, rewards), "or if it names values"),
        (lambda rewards: rewards * math.inf, "NaN or infinity for row 1"),
        (lambda rewards: rewards[7], r"test_credit.py, line \d+: IndexError"),
    ],
)
def test_mistake_in_a_users_advantage_is_named(function, message):
    with pytest.raises(ConfigError, match=message):
        assign([KL_GROUP], advantage=function)


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ({"advantage": "grpo_pass"}, "Did you mean grpo_passk"),
        ({"advantage": "dapo"}, "set recipe"),
        ({"loss": "vanilla"}, "Did you mean ppo"),
        ({"loss": "sapo", "loss_kwargs": {"tau": 1}}, "Its options are: tau_pos, tau_neg"),
        ({"loss": "sapo", "loss_kwargs": {"tau_pos": 0}}, "above 0"),
        ({"loss_kwargs": {"clip_low": 1}}, "Set algorithm.clip_low"),
        ({"advantage": "gdpo", "advantage_kwargs": {"weights": [1]}}, "Map the reward's parts"),
        ({"advantage": "gdpo", "kl_coef": 1, "kl_in": "reward"}, "would feed nothing"),
        (
            {"advantage": "gdpo", "advantage_kwargs": {"weights": {"a": 1}}, "overlong_share": 1},
            "lacks overlong",
        ),
        ({"kl_target": 1}, "kl_coef is 0"),
        ({"kl_coef": 1, "kl_target": 1, "kl_horizon": 3}, "Set it to 16 or more"),
        ({"loss": "gspo", "bypass": "reinforce"}, "brings its own loss"),
    ],
)
def test_senseless_choice_is_refused(chosen, message):
    with pytest.raises(BatonError, match=message):
        assign([KL_GROUP], **chosen)


@pytest.mark.parametrize(
    ("chosen", "mended", "message"),
    [
        ({"loss": "gspo", "clip_high": 0.28}, {"clip_high": 1e-3}, "A clip of 0.28 suits a token"),
        ({"kl_coef": 1, "kl_estimator": "k1"}, {"kl_in": "reward"}, "the KL holds nothing back"),
    ],
)
def test_setting_that_suits_another_choice_gives_a_warning(chosen, mended, message, caplog):
    configured(**chosen | mended)
    assert not caplog.text
    configured(**chosen)
    assert message in caplog.text
