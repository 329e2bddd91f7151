"""Estimates from a prompt's responses, and their means over prompts with 95% intervals."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from statistics import fmean, variance
from typing import NamedTuple

import numpy as np

_Z = 1.959963984540054


class Estimate(NamedTuple):
    """A mean, with its 95% confidence interval."""

    value: float
    interval: tuple[float, float] | None


def pass_at(k: int, responses: int, passes: int) -> float:
    """The chance that `k` of the responses, drawn without replacement, hold one that passes."""
    return 1 - math.comb(responses - passes, k) / math.comb(responses, k)


def majority_at(answers: Sequence[str | None], passes: Sequence[bool]) -> list[float]:
    """For each k from 0, the chance that the commonest answer of k responses passes.

    It is exact, over every choice of k responses and every way to break a tie. A response without
    an answer casts no vote, and k responses without any do not pass.
    """
    votes = Counter(answer for answer in answers if answer)
    right = Counter(answer for answer, ok in zip(answers, passes, strict=True) if answer and ok)
    sizes, total = tuple(sorted(votes.values())), len(answers)
    ways = np.zeros(total + 1)
    for answer, count in right.items():
        ways += count / votes[answer] * _winning_choices(votes[answer], sizes, total)
    return np.minimum(ways / _choices(total), 1.0).tolist()


@lru_cache(maxsize=256)
def _winning_choices(size: int, sizes: tuple[int, ...], total: int) -> np.ndarray:
    """For each k, the choices of k responses that an answer with `size` votes wins.

    One that it shares with t other answers counts 1 / (t + 1).
    """
    rivals, width = list(sizes), total + 1
    rivals.remove(size)
    wins = np.zeros(width)
    for own in range(1, size + 1):
        able = [rival for rival in rivals if rival >= own]
        free = total - size - sum(able)  # too few to matter, however many of them are chosen
        # Entry t * width + n counts the choices of n other responses in which t rivals tie.
        table = np.pad(_choices(free), (0, total - free))
        for rival in able:
            grown = np.zeros(len(table) + width + own)
            grown[: len(table) + own - 1] = np.convolve(table, _choices(rival)[:own])
            grown[width + own :] += _choices(rival)[own] * table
            table = grown[:-own]
        shares = 1 / np.arange(1, len(able) + 2)
        wins[own:] += _choices(size)[own] * (shares @ table.reshape(-1, width))[:-own]
    return wins


@lru_cache(maxsize=1024)
def _choices(count: int) -> np.ndarray:
    return np.array([float(math.comb(count, chosen)) for chosen in range(count + 1)])


def mean_of_shares(shares: Sequence[float]) -> Estimate:
    """Wilson's interval, which stays within [0, 1] and has a width even when all shares are 0.

    Shares between 0 and 1 vary less than coin flips, so they count as more of them (the effective
    sample size of Korn and Graubard).
    """
    mean, size = fmean(shares), float(len(shares))
    if size > 1 and (spread := variance(shares)) > 1e-12:
        size *= max(mean * (1 - mean) / spread * (_Z / _student(len(shares) - 1)) ** 2, 1)
    pull = _Z**2 / size
    centre = (mean + pull / 2) / (1 + pull)
    half = math.sqrt(pull * mean * (1 - mean) + pull**2 / 4) / (1 + pull)
    return Estimate(mean, (min(max(centre - half, 0), mean), max(min(centre + half, 1), mean)))


def mean_of_values(values: Sequence[float]) -> Estimate:
    """Student's interval. One value gives none."""
    mean, size = fmean(values), len(values)
    if size == 1:
        return Estimate(mean, None)
    half = _student(size - 1) * math.dist(values, [mean] * size) / math.sqrt(size * (size - 1))
    return Estimate(mean, (mean - half, mean + half))


def _student(freedom: int) -> float:
    """The 97.5% quantile of t, by Fisher's expansion, which is within 0.2% from 3 degrees on."""
    if freedom < 3:
        return (12.7062, 4.3027)[freedom - 1]
    terms = (_Z, 2.372271, 2.822499, 2.555850, 1.589534)
    return sum(term / freedom**power for power, term in enumerate(terms))
