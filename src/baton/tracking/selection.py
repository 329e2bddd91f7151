"""Which groups `rollouts/` and `validation/` keep. docs/run-folder.md has the rules."""

import logging
import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

from xxhash import xxh64_intdigest

from baton.config import Config
from baton.summaries import RolloutSummary

logger = logging.getLogger(__name__)

ROLLOUTS_BYTES = 10e9  # for a whole run
STEP_BYTES = 250e6  # since a save and a stop wait for a step's file
VALIDATION_BYTES = 5e9
# What a line takes: for each token of its response and of its prompt, and besides.
_RESPONSE_TOKEN_BYTES, _PROMPT_TOKEN_BYTES, _LINE_BYTES = 36, 10, 300


class Kept(NamedTuple):
    """Whole groups, in their order."""

    rollouts: Sequence[RolloutSummary]
    reasons: Mapping[str, str] = {}  # "sample", "best" or "worst" by group, unless all are kept


def row_rank(group: str) -> int:
    """A row's place in one fixed order, so that a sample is fair and its prompts recur."""
    return xxh64_intdigest(group.rpartition("-")[2].encode())


def estimated_bytes(rollouts: Sequence[RolloutSummary]) -> int:
    return sum(
        _RESPONSE_TOKEN_BYTES * r.length + _PROMPT_TOKEN_BYTES * r.prompt_length + _LINE_BYTES
        for r in rollouts
    )


def share_of(rollouts: Sequence[RolloutSummary], share: float) -> Kept:
    """That share of the groups, whatever their rewards, and also the best and the worst."""
    groups = {name: list(group) for name, group in groupby(rollouts, lambda r: r.group)}
    order = sorted(groups, key=row_rank)
    count = max(math.ceil(round(share * len(order), 9)), 1)  # 0.07 * 100 is over 7
    if share == 0 or count >= len(order):
        return Kept(rollouts if share else ())
    reasons = dict.fromkeys(order[:count], "sample")
    rewards = {n: [r.score.value for r in groups[n] if r.score.value is not None] for n in order}
    if means := {name: fmean(values) for name, values in rewards.items() if values}:
        reasons.setdefault(max(means, key=means.__getitem__), "best")
        reasons.setdefault(min(means, key=means.__getitem__), "worst")
    return Kept([rollout for rollout in rollouts if rollout.group in reasons], reasons)


class Selection:
    """Works out each file's share, and says once where that leaves groups out unasked."""

    def __init__(self, config: Config, val_prompts: int) -> None:
        train, self._share = config.train, config.tracking.rollouts
        self._steps, self._val_prompts = train.steps or 1, val_prompts
        self._validations = train.eval_at_start + math.ceil(
            self._steps / (train.eval_every or self._steps)
        )
        self._said: set[str] = set()

    def training(self, rollouts: Sequence[RolloutSummary]) -> Kept:
        if self._share is not None:
            return share_of(rollouts, self._share)
        room = min(ROLLOUTS_BYTES / self._steps, STEP_BYTES)
        return self._within(room, rollouts, "rollouts", self._steps)

    def validation(self, batch: Sequence[RolloutSummary]) -> Kept:
        if self._share == 1 or not batch:
            return Kept(batch)
        files = self._validations * self._val_prompts / len({rollout.group for rollout in batch})
        return self._within(VALIDATION_BYTES / files, batch, "validation", files)

    def _within(
        self, room: float, rollouts: Sequence[RolloutSummary], folder: str, times: float
    ) -> Kept:
        """The run has `times` as many responses for that folder."""
        if (size := estimated_bytes(rollouts)) <= room:
            return Kept(rollouts)
        kept = share_of(rollouts, room / size)
        if len(kept.rollouts) < len(rollouts) and folder not in self._said:
            self._said.add(folder)
            logger.info(
                "%s/ keeps a sample of the groups, with the best and the worst: now %d of %d, or "
                "about %s GB for the run. tracking.rollouts=1 keeps all, in about %s GB.",
                *(folder, len(kept.reasons), len({rollout.group for rollout in rollouts})),
                *(f"{times * each / 1e9:,.1f}" for each in (estimated_bytes(kept.rollouts), size)),
            )
        return kept
