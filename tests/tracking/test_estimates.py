import random
from collections import Counter
from itertools import combinations
from statistics import fmean

import pytest

from baton.tracking.estimates import majority_at, mean_of_shares, mean_of_values, pass_at


def vote(chosen):
    """The chance that the winner passes, with ties and the winning response drawn by lot."""
    counts = Counter(answer for answer, _ in chosen if answer)
    winners = [ok for answer, ok in chosen if answer and counts[answer] == max(counts.values())]
    return fmean(winners) if winners else 0


@pytest.mark.parametrize("seed", range(12))
def test_estimates_are_means_over_every_choice_of_responses(seed):
    draw = random.Random(seed)
    answers = draw.choices(["a", "a", "b", "b", "c", "d", "", None], k=draw.randint(1, 9))
    passes = [answer in ("a", "d", None) for answer in answers]
    responses, majority = list(zip(answers, passes, strict=True)), majority_at(answers, passes)
    for k in range(1, len(answers) + 1):
        choices = list(combinations(responses, k))
        assert majority[k] == pytest.approx(fmean(map(vote, choices)))
        expected = fmean(any(ok for _, ok in chosen) for chosen in choices)
        assert pass_at(k, len(answers), sum(passes)) == pytest.approx(expected)


def test_answer_that_passes_only_at_times_counts_by_its_share():
    assert majority_at(["a", "a", "b"], [True, False, False])[3] == pytest.approx(0.5)


def test_largest_number_of_samples_does_not_overflow():
    answers = ["a"] * 20 + ["b"] * 20 + [""] * 984
    majority = majority_at(answers, [answer == "a" for answer in answers])
    assert [majority[k] for k in (1, 512, 1024)] == pytest.approx([20 / 1024, 0.5, 0.5])


def test_intervals_match_the_tables():
    assert mean_of_shares([1] * 8 + [0] * 2).interval == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert mean_of_shares([0] * 10).interval == pytest.approx((0, 0.2775), abs=1e-4)
    assert mean_of_values([1, 2, 3, 4, 5]).interval == pytest.approx((1.037, 4.963), abs=2e-3)
    assert mean_of_values([0, 2]).interval == pytest.approx((-11.706, 13.706), abs=1e-3)
    assert mean_of_values([3]) == (3, None)


@pytest.mark.parametrize(("prompts", "samples"), [(10, 8), (50, 1), (50, 16)])
def test_interval_holds_the_true_share_about_95_times_in_100(prompts, samples):
    draw, held = random.Random(0), []
    for _ in range(300):
        chances = [draw.betavariate(1, 3) for _ in range(prompts)]
        shares = [sum(draw.random() < p for _ in range(samples)) / samples for p in chances]
        low, high = mean_of_shares(shares).interval
        held.append(low <= 0.25 <= high)
    assert 0.92 <= fmean(held) <= 0.99
