"""Advantages of episodes with rewards for turns and with roles, worked out by hand."""

import numpy as np
import pytest
from methods import advantages, assign, rollout, summary

from baton.agents.credit import settled
from baton.config.sections.algorithm import ADVANTAGES
from baton.errors import ConfigError
from baton.loops.credit import has_spread
from baton.records import Prompt, Rollout, Score, StopReason, TurnCredit

PLAIN = {"divide_by_std": False}
SERVED = [name for name in ADVANTAGES if name != "gdpo"]


def episode(*turns, final=0.0, score=None, order=None, greedy=None):
    """Each turn is a role, its tokens and its reward. They lie in the ids in `order`."""
    spans, size = {}, 0
    for place in order or range(len(turns)):
        spans[place] = size, (size := size + turns[place][1])
    credits = tuple(TurnCredit(t[0], *spans[place], t[2]) for place, t in enumerate(turns))
    whole = Rollout(
        "0", "0", Prompt(0, "row 1", "text", (5,)), "", (7,) * size, (1,) * size, (-1.0,) * size,
        (0,) * size, StopReason.STOP, credits=credits,
    )  # fmt: skip
    score, scored = settled(score or Score(final), credits, {"": 1.0})
    return summary(whole)._replace(score=score, credits=scored, greedy=greedy)


def turns(*rewards, **more):
    return episode(*(("", 1, reward) for reward in rewards), **more)


def assert_rows(found, expected):
    assert found == [pytest.approx(list(row), abs=1e-5) for row in expected]


def needs(name, groups):
    counts = [each.sampled for group in groups for each in group]
    numbers = [[(1 + row + token) / 7 for token in range(n)] for row, n in enumerate(counts)]
    reading = "values" if name == "gae" else "energies" if "token_baseline" in name else None
    return reading and {reading: numbers}


def test_each_turn_is_compared_by_the_rewards_from_it_on():
    # From the turns on: (3, 2, 2), (3, 3) and (0); those that have ended take part with their last.
    group = [turns(1, 0, 0, final=2), turns(0, 3), turns(0)]
    expected = [[1, 1 / 3, 1 / 3], [1, 4 / 3], [-2]]
    assert_rows(advantages([group], **PLAIN), expected)
    assert_rows(advantages([group], advantage="rloo"), [np.multiply(r, 1.5) for r in expected])
    first, later = np.std([3, 3, 0], ddof=1), np.std([2, 3, 0], ddof=1)
    assert_rows(
        advantages([group]), [np.divide(r, [first, later, later][: len(r)]) for r in expected]
    )
    # Weighted by 3, 2 and 1 tokens, the means are 2.5 and 2.
    assert_rows(advantages([group], advantage="opo"), [[0.5, 0, 0], [0.5, 1], [-2.5]])
    flat = np.concatenate(expected)
    whitened = np.split((flat - flat.mean()) / flat.std(ddof=1), [3, 5])
    assert_rows(advantages([group], advantage="reinforce_plus_plus_baseline"), whitened)


def test_pass_at_k_compares_whole_episodes():
    found = advantages([[turns(4, 0), turns(0, 1)]], advantage="grpo_passk", **PLAIN)
    assert found == [[3, 3], [0, 0]]


@pytest.mark.parametrize("name", SERVED)
def test_final_rewards_alone_give_the_advantages_of_whole_responses(name):
    greedy = rollout(0.25) if name == "remax" else None
    shapes = [[(1.0, (2, 1)), (0.0, (1,)), (0.5, (1, 1, 2))], [(-1.0, (1, 1)), (0.0, (3,))]]
    plain = [[rollout(s, [1] * sum(n), greedy=greedy) for s, n in group] for group in shapes]
    credited = [
        [episode(*(("", n, 0) for n in sizes), final=s, greedy=greedy) for s, sizes in group]
        for group in shapes
    ]
    chosen = {"advantage": name, "overlong_share": 0.9, "limit": 4}
    chosen |= {"kl_coef": 0.3, "kl_in": "reward"}
    reference = [[-1.5 - row / 9] * each.sampled for row, each in enumerate(plain[0] + plain[1])]
    readings = (needs(name, plain) or {}) | {"reference": reference}
    expected = advantages(plain, readings, **chosen)
    assert any(map(any, expected))
    for groups in (credited, [credited[0], plain[1]]):
        assert_rows(advantages(groups, readings, **chosen), expected)


def test_critic_gets_each_reward_on_its_turns_last_token():
    group = [episode(("", 2, 1), ("", 1, 0), final=4), episode(("", 1, -2), ("", 1, 0))]
    values = {"values": [[0, 1, 2], [0, 0]]}
    batch = assign([group], values, advantage="gae", gamma=0.5, lam=1)
    assert_rows([list(e.returns) for e in batch.updates[0]], [[1.5, 3, 4], [-2, 0]])
    raw = np.array([1.5, 2, 2, -2, 0])
    whitened = np.split((raw - raw.mean()) / raw.std(ddof=1), [3])
    assert_rows([list(r.advantage) for r in batch.rollouts], whitened)


def match(x, o, **more):
    """x, o and x again, with x's two turns together in the ids."""
    score = Score(x + o, {"x": x, "o": o})
    return episode(("x", 1, 0), ("o", 2, 0), ("x", 1, 0), score=score, order=(0, 2, 1), **more)


def test_zero_sum_game_has_a_baseline_for_each_role():
    group = [match(1, -1), match(1, -1), match(-1, 1), episode(("x", 1, -1))]
    assert {each.score.value for each in group[:3]} == {0}
    assert has_spread(group[:3]) and not has_spread(group[:2])
    won, lost = [1, 1, -2 / 3, -2 / 3], [-1, -1, 4 / 3, 4 / 3]
    assert_rows(advantages([group], **PLAIN), [won, won, lost, [-1]])


@pytest.mark.parametrize("name", SERVED)
def test_every_advantage_favours_the_winner_whatever_a_role_gets_on_average(name):
    greedy = match(5, -5) if name == "remax" else None
    groups = [[match(6, -6, greedy=greedy), match(4, -4, greedy=greedy)]]
    readings = needs(name, groups)
    readings = {"values": [[0] * 4] * 2} if name == "gae" else readings
    first, second = np.sign(advantages(groups, readings, advantage=name)).tolist()
    other = 0 if name == "grpo_passk" else -1
    assert (first, second) == ([1, 1, other, other], [other, other, 1, 1])


def test_returns_stay_within_a_role_and_follow_time():
    def returns(token_rewards):
        return token_rewards.flip(1).cumsum(1).flip(1)

    one = episode(("a", 1, 1), ("b", 1, 10), ("a", 1, 2), ("b", 1, 20), order=(2, 1, 3, 0))
    assert advantages([[one]], advantage=returns) == [[2, 30, 20, 3]]


def test_failure_is_never_ahead_at_any_turn():
    failed = turns(9, 9, score=Score.failure("It raised."))
    found = advantages([[turns(5, -3), failed]], **PLAIN)
    assert_rows(found, [[2.5, 0], [-2.5, 0]])


def test_equal_totals_have_spread_if_their_turns_differ():
    assert has_spread([turns(1, 0), turns(0, 1)])
    assert not has_spread([turns(0, 1), turns(1), turns(0, 0, final=1), rollout(None)])


@pytest.mark.parametrize("setting", [{"advantage": "gdpo"}, {"loss": "geo_mean"}])
def test_what_would_lose_the_credit_is_refused_by_name(setting):
    with pytest.raises(ConfigError, match=f"single turns.* {next(iter(setting.values()))} "):
        advantages([[turns(1, 0), turns(0, 0)]], **setting)
