"""Credit by turn and by role: what is compared with what, and which tokens get the result.

Each role's tokens in an episode are a response of their own, and those of one role in a group are
a group. A function that takes one reward a response sees such a group once for each turn, with the
rewards from that turn on. An episode with fewer turns takes part with its last, so that final
rewards alone give one comparison, which is that of whole responses.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, count, groupby
from typing import Any, NamedTuple

import numpy as np

from baton.algorithms.advantages import grpo_passk
from baton.algorithms.calls import names
from baton.config import AlgorithmConfig
from baton.errors import ConfigError
from baton.loops.padding import Estimate, Row
from baton.records import ROLE_PREFIX, TurnCredit
from baton.summaries import RolloutSummary


class Side:
    """One role's turns in one episode, in the order of time."""

    def __init__(self, row: int, turns: list[TurnCredit]) -> None:
        self.row, self.turns, self.role = row, turns, turns[0].role
        self.starts = list(accumulate((turn.end - turn.start for turn in turns), initial=0))
        self.returns = list(accumulate(turn.reward for turn in reversed(turns)))[::-1]

    def own(self, values: Any) -> Row:
        """Its part of a number for each of the episode's sampled tokens."""
        every = np.asarray(values)
        return np.concatenate([every[turn.start : turn.end] for turn in self.turns])

    def token_rewards(self) -> Row:
        rewards = np.zeros(self.starts[-1])
        rewards[np.array(self.starts[1:]) - 1] = [turn.reward for turn in self.turns]
        return rewards


class Entry(NamedTuple):
    """A side in one comparison."""

    side: Side
    group: int  # the comparison's number
    reward: float
    turns: range  # those that get the result


def has_spread(group: Sequence[RolloutSummary]) -> bool:
    """Whether the rewards of a group differ, for any role and from any turn on."""
    scored = [rollout for rollout in group if rollout.score.value is not None]
    if not any(rollout.credits for rollout in scored):
        return len({rollout.score.value for rollout in scored}) > 1
    roles = _sides(list(enumerate(scored)))
    return any(len(set(rewards)) > 1 for sides in roles for rewards, _ in _comparisons(sides))


def entries(
    rollouts: Sequence[RolloutSummary],
    groups: Sequence[int],
    function: Callable[..., Any],
    config: AlgorithmConfig,
) -> list[Entry]:
    """All that the advantage `function` is to compare, in the order of the comparisons."""
    check_takes_credit(function, config, "The agent rewards single turns or has roles")
    # pass@k is about the best whole episode, which its later turns alone say nothing of.
    is_once = "token_rewards" in names(function) or getattr(function, "func", None) is grpo_passk
    found, numbers = list[Entry](), count()
    for _, group in groupby(enumerate(rollouts), lambda each: groups[each[0]]):
        for sides in _sides(list(group)):
            whole = [side.returns[0] for side in sides], range(max(len(s.turns) for s in sides))
            for rewards, turns in [whole] if is_once else _comparisons(sides):
                number = next(numbers)
                found += (Entry(s, number, r, turns) for s, r in zip(sides, rewards, strict=True))
    return found


def joined(
    entries: Sequence[Entry], estimates: Sequence[Any], counts: Sequence[int]
) -> list[Estimate]:
    """Each episode's numbers, from those of its entries. `counts` are its sampled tokens."""
    found: dict[int, Any] = {}
    for (side, _, _, turns), estimate in zip(entries, estimates, strict=True):
        own, is_one = turns[: max(len(side.turns) - turns.start, 0)], isinstance(estimate, float)
        if is_one and len(own) == len(side.turns) and side.starts[-1] == counts[side.row]:
            found[side.row] = estimate
            continue
        if own and side.row not in found:
            found[side.row] = np.zeros(counts[side.row])
        for place in own:
            turn, tokens = side.turns[place], slice(*side.starts[place : place + 2])
            found[side.row][turn.start : turn.end] = estimate if is_one else estimate[tokens]
    return [found[row] for row in range(len(counts))]


def total(rollout: RolloutSummary, role: str) -> float:
    """A role's whole reward in a scored episode."""
    assert rollout.score.value is not None
    if rollout.score.is_failure:
        return min(rollout.score.value, rollout.score.extras.get(ROLE_PREFIX + role, 0.0))
    return sum(turn.reward for turn in _turns(rollout) if turn.role == role)


def _turns(rollout: RolloutSummary) -> Sequence[TurnCredit]:
    return rollout.credits or [TurnCredit("", 0, rollout.sampled, rollout.score.value or 0.0)]


def _sides(group: Sequence[tuple[int, RolloutSummary]]) -> list[list[Side]]:
    """Each role's. A failure gets, as its only reward, the least that it is compared with."""
    roles: dict[str, list[Side]] = {}
    for row, rollout in group:
        turns = _turns(rollout)
        for role in dict.fromkeys(turn.role for turn in turns):
            roles.setdefault(role, []).append(Side(row, [t for t in turns if t.role == role]))
    failed = {row: rollout for row, rollout in group if rollout.score.is_failure}
    for role, sides in roles.items() if failed else ():
        least = min(value for side in sides for value in side.returns)
        for place, side in enumerate(sides):
            if side.row in failed:
                last = side.turns[-1]._replace(reward=min(least, total(failed[side.row], role)))
                sides[place] = Side(side.row, [*side.turns[:-1], last])
    return list(roles.values())


def _comparisons(sides: Sequence[Side]) -> Iterator[tuple[list[float], range]]:
    """The sides' rewards from a turn on, and the turns for which they are the same."""

    def rewards(turn: int) -> list[float]:
        return [side.returns[min(turn, len(side.returns) - 1)] for side in sides]

    for same, run in groupby(range(max(len(side.turns) for side in sides)), rewards):
        turns = list(run)
        yield same, range(turns[0], turns[-1] + 1)


def check_takes_credit(function: Callable[..., Any], config: AlgorithmConfig, how: str) -> None:
    """Refuse an advantage `function`, or a loss, that would lose it. `how` says who gives any."""
    cause = f"{how}, but"
    if not {"rewards", "token_rewards"} & set(names(function)):
        name = getattr(getattr(function, "func", function), "__name__", "of yours")
        raise ConfigError(
            f"{cause} the advantage {name} takes neither rewards nor token_rewards, so it would "
            "miss them. Set another algorithm.advantage, or have the agent return one reward."
        )
    if config.loss == "geo_mean":
        raise ConfigError(
            f"{cause} the loss geo_mean gives all tokens of a sequence one advantage. Set another "
            "algorithm.loss, such as gspo, or have the agent return one reward."
        )
