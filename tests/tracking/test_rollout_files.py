"""A rollout's line, the groups that a step's file keeps, and how their tokens are fetched."""

import json
import logging
import math
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from baton.arrays import Floats, Ints, Mask
from baton.config import load_config
from baton.records import Prompt, Rollout, Score, StopReason
from baton.summaries import RolloutSummary, Stored
from baton.tracking import fetching
from baton.tracking.files import describe, rollout_bytes, rollout_line
from baton.tracking.selection import Selection, estimated_bytes, share_of

ANY_FLOATS = np.random.default_rng(0).integers(0, 2**32, 20_000, np.uint32).view(np.float32)
# The shortest digits of the last read back as its neighbour, by way of a float64.
ODD_FLOATS = [0.0, -0.0, 1.0, math.nan, math.inf, -math.inf, 1e-45, 7.038530691851209e-26]


def rollout(row=0, sample=0, reward=0.0, logprobs=(-0.5,)):
    size = len(logprobs)
    return Rollout(
        f"0-{row}-{sample}",
        f"0-{row}",
        Prompt(row, "", "Hi", (1, 2)),
        "ok",
        Ints(range(size)),
        Mask([1] * size),
        Floats(logprobs),
        Ints([12] * size),
        StopReason.STOP,
        Score(reward),
    )


def step_of(rewards, length=1):
    """A group of two for each reward, without tokens."""
    return [
        RolloutSummary.of(rollout(row, sample, reward), None)._replace(length=length)
        for row, reward in enumerate(rewards)
        for sample in range(2)
    ]


@pytest.mark.parametrize(
    "values",
    [[], [-1.5], [math.nan] * 3, [0.0, -0.0], ODD_FLOATS, ANY_FLOATS.tolist()],
    ids=["none", "one", "nan", "zeros", "odd", "any"],
)
def test_line_reads_back_as_what_json_would_have_written(values):
    message = {"role": "tool", "content": "\ud800 é\n", "path": Path("a"), "n": np.float32(1), 1: 2}
    plain = rollout(logprobs=values)
    odd = replace(plain, response="\udfff\u2028", messages=(message,), advantage=Floats(values))
    odd = replace(odd, score=Score(1.0, {"x": math.inf}), prompt=Prompt(0, "", "", Ints([3, 4])))
    for each in (plain, odd, replace(plain, advantage=math.nan, logprobs=tuple(values))):
        written, wanted = rollout_bytes(each), json.dumps(rollout_line(each), default=describe)
        assert written.isascii() and written.index(b"\n") == len(written) - 1
        assert repr(sorted(json.loads(written).items())) == repr(sorted(json.loads(wanted).items()))


def test_size_of_a_line_is_estimated_within_a_fifth():
    chance = np.random.default_rng(0)
    long = rollout(logprobs=-(chance.exponential(1, 4000) ** 3))
    long = replace(long, response="word" * 4000, response_ids=Ints(chance.integers(0, 10**5, 4000)))
    estimate = estimated_bytes([RolloutSummary.of(long, None)])
    assert estimate == pytest.approx(len(rollout_bytes(long)), rel=0.2)


def test_sample_ignores_rewards_and_order_and_the_extremes_join_it():
    rewards = np.random.default_rng(0).permutation(100).tolist()
    rewards[rewards.index(50)] = None  # an outage is not the worst
    kept, other = share_of(step_of(rewards), 0.07), share_of(step_of([1] * 100)[::-1], 0.07)
    assert list(other.reasons.values()) == ["sample"] * 7
    extremes = {f"0-{rewards.index(99)}": "best", f"0-{rewards.index(0)}": "worst"}
    assert kept.reasons == other.reasons | extremes
    assert kept.rollouts == [each for each in step_of(rewards) if each.group in kept.reasons]


def test_sample_is_spread_over_the_rows():
    rows = [int(group[2:]) for group in share_of(step_of([0] * 4000), 0.1).reasons]
    assert np.histogram(rows, 4, (0, 4000))[0] == pytest.approx([100] * 4, abs=25)


@pytest.mark.parametrize(("share", "groups"), [(0, 0), (1e-12, 1), (0.5, 2), (0.8, 4), (1, 4)])
def test_share_is_rounded_up_and_a_whole_step_has_no_marks(share, groups):
    kept = share_of(step_of([None] * 4), share)
    assert (len(kept.rollouts), len(kept.reasons)) == (2 * groups, groups % 4)


def selection(settings, val_prompts=0):
    given = {"model.path": "m", "data.train": [{"prompt": "Hi"}], "reward.function": "exact"}
    return Selection(load_config(given | settings), val_prompts)


@pytest.mark.parametrize(
    ("steps", "length", "groups"), [(1000, 200, 512), (1000, 8000, 18), (3, 8000, 434)]
)
def test_default_keeps_10_gb_a_run_and_250_mb_a_step(steps, length, groups, caplog):
    caplog.set_level(logging.INFO, "baton")
    chosen, step = selection({"train.steps": steps}), step_of([0] * 512, length)
    assert [len(chosen.training(step).rollouts) for _ in range(2)] == [2 * groups] * 2
    assert len(caplog.messages) == (groups < 512)
    assert all(f"{groups} of 512" in t and "tracking.rollouts=1" in t for t in caplog.messages)


@pytest.mark.parametrize(("share", "groups"), [(None, 44), (0, 44), (0.01, 44), (1, 500)])
def test_validation_has_5_gb_of_its_own_unless_all_is_asked_for(share, groups):
    """Each of 100 validations has two such batches."""
    settings = {"train.steps": 990, "train.eval_every": 10, "tracking.rollouts": share}
    kept = selection(settings, 1000).validation(step_of([0] * 500, 8000))
    assert len(kept.rollouts) == 2 * groups


class Counted:
    def __init__(self):
        self.rollouts, self.fetches = [], 0

    def future(self):
        self.fetches += 1
        (future := Future()).set_result(self.rollouts)
        return future


def test_objects_with_groups_from_all_over_a_step_are_fetched_once_for_each_part(monkeypatch):
    monkeypatch.setattr(fetching, "_TOKENS", 6 * 6)  # six groups
    refs, played, summaries = [Counted(), Counted()], [], []
    for row in range(12):
        for sample in range(2):
            ref, each = refs[row % 2], rollout(row, sample)
            summaries.append(RolloutSummary.of(each, Stored(ref, len(ref.rollouts))))
            ref.rollouts.append(each)
            played.append(each)
    whole = fetching.Fetcher(lambda: False).whole(summaries)
    assert (next(whole), [ref.fetches for ref in refs]) == (played[0], [1, 1])
    assert (list(whole), [ref.fetches for ref in refs]) == (played[1:], [2, 2])
