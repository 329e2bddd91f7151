"""From scored groups to what the learner takes: penalties, advantages and a critic's targets."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import groupby
from math import isfinite, nan
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.algorithms.advantages import (
    is_whitened,
    overlong_penalty,
    reinforce_plus_plus_baseline,
    whitening,
)
from baton.algorithms.calls import Offer, names
from baton.algorithms.distillation import Distillation
from baton.algorithms.losses import adaptation, kl
from baton.arrays import Floats
from baton.config import AlgorithmConfig
from baton.errors import ConfigError, DivergedError, RewardError
from baton.loops import credit
from baton.loops.padding import Block, Estimate, Row, by_length, numbers
from baton.plan.teachers import teacher_of
from baton.records import Metrics, Reading, Score
from baton.summaries import ExampleRef, RolloutSummary, floats

Read = Callable[[Sequence[RolloutSummary], Reading], Awaitable[list[Tensor]]]
Readings = dict[str, dict[Reading, Row]]  # by rollout


class TrainBatch(NamedTuple):
    """A step's rollouts with their advantages, and the same as the learner's examples."""

    rollouts: list[RolloutSummary]
    updates: list[list[ExampleRef]]  # equal runs of whole groups, in the order of their prompts
    metrics: Metrics
    kl_coef: float  # of the KL in the loss
    next_kl_scale: float
    readings: Readings


@dataclass(frozen=True, slots=True)
class AdvantageEstimator:
    """Calls the config's advantage function with all that it names."""

    advantage: Callable[..., Any]
    config: AlgorithmConfig
    read: Read
    max_response_tokens: int
    updates: int

    async def estimate(
        self,
        groups: Sequence[Sequence[RolloutSummary]],
        kl_scale: float = 1.0,
        known: Readings | None = None,
        step: int = 1,
    ) -> TrainBatch:
        """A response without a reward gets no advantage, and has no part in any other's.

        `known` is empty, or has what earlier calls have read of all the responses. Only with it
        does the batch keep its `readings`.
        """
        config = self.config
        every = [(number, rollout) for number, group in enumerate(groups) for rollout in group]
        places = [place for place, (_, rollout) in enumerate(every) if is_counted(rollout)]
        if not places:
            raise RewardError("No response of this step has both a reward and a baseline.")
        counted = [every[place][1] for place in places]
        readings = {name: await self._rows(counted, name, known) for name in self.wanted}
        kl_scale = kl_scale if config.kl_target else 1.0
        coef = config.kl_coef * kl_scale
        numbered = [every[place][0] for place in places]
        batch = _Responses(self, counted, numbered, readings, coef, step)

        metrics: Metrics = {}
        if coef:
            observed = (batch.divergences / batch.lengths).mean().item()
            metrics |= {"kl/mean": observed, "kl/coef": coef}
            if config.kl_target:
                kl_scale *= adaptation(observed, config.kl_target, len(places), config.kl_horizon)
        if config.overlong_share:
            metrics["overlong/mean"] = batch.overlong.mean().item()
        advantages, returns = batch.estimate()
        if "teacher" in readings:  # with k1 the reverse KL's gradient, token by token
            total, divergence = 0.0, Distillation.of(config).divergence
            for row, teacher in enumerate(readings["teacher"]):
                pair = [
                    torch.from_numpy(each.astype(float)) for each in (batch.logprobs[row], teacher)
                ]
                advantages[row] = advantages[row] - config.teacher_coef * divergence(*pair).numpy()
                total += (pair[0] - pair[1]).numpy().sum()
            metrics["teacher/kl"] = float(total) / sum(batch.counts)
        if returns:
            metrics |= _critic_metrics(readings["values"], returns)
        metrics["advantage/zero"] = fmean(
            [not (a if isinstance(a, float) else a.any()) for a in advantages]
        )

        rollouts, size = [rollout for _, rollout in every], len(groups) // self.updates
        in_loss = coef if config.kl_in == "loss" else config.kl_loss_coef
        batches: list[list[ExampleRef]] = [[] for _ in range(self.updates)]
        for row, place in enumerate(places):
            own, advantages[row] = advantages[row], 0.0  # so that its float64 is freed
            values: dict[str, Any] = {"advantage": own if isinstance(own, float) else floats(own)}
            if config.teacher and config.teacher_in != "advantage":
                values["teacher"] = teacher_of(config, counted[row].prompt)
            if in_loss:
                values["reference_logprobs"] = floats(readings["reference"][row])
            if returns:
                values |= {"values": floats(readings["values"][row]), "returns": returns[row]}
            rollouts[place] = counted[row]._replace(advantage=values["advantage"])
            batches[numbered[row] // size].append(ExampleRef(counted[row], values))
        read = {
            rollout.id: {name: rows[row] for name, rows in readings.items()}
            for row, rollout in enumerate(counted if known is not None else ())
        }
        return TrainBatch(rollouts, batches, metrics, in_loss, kl_scale, read)

    @property
    def wanted(self) -> list[Reading]:
        wanted: dict[Reading, object] = {
            "reference": self.config.kl_coef,
            "teacher": self.config.teacher and self.config.teacher_in == "advantage",
            "values": "values" in names(self.advantage),
            "energies": "energies" in names(self.advantage),
        }
        return [reading for reading, wish in wanted.items() if wish]

    @property
    def needs_logprobs(self) -> bool:
        """Whether the summaries must have the sampler's."""
        return bool({"reference", "teacher"} & {*self.wanted}) or "logprobs" in names(
            self.advantage
        )

    async def _rows(
        self, rollouts: Sequence[RolloutSummary], reading: Reading, known: Readings | None
    ) -> list[Row]:
        if known:
            return [known[rollout.id][reading] for rollout in rollouts]
        rows = [row.numpy() for row in await self.read(rollouts, reading)]
        if not all(np.isfinite(row).all() for row in rows):
            raise DivergedError(
                f"The numbers read as {reading!r} from this step's responses are not finite. "
                "Lower critic.lr or optim.lr, or try model.dtype=float32."
            )
        return rows


@dataclass
class _Responses:
    """A step's responses that count, with all that an advantage function may name of them."""

    estimator: AdvantageEstimator
    rollouts: Sequence[RolloutSummary]
    groups: list[int]
    readings: dict[Reading, list[Row]]
    kl_coef: float
    step: int

    def __post_init__(self) -> None:
        self._config, self._function = self.estimator.config, self.estimator.advantage
        self._penalty = self.kl_coef if self._config.kl_in == "reward" else 0.0
        self.counts = [rollout.sampled for rollout in self.rollouts]
        self.lengths = numbers(self.counts)
        self.overlong = self._overlong(self._penalised_lengths())
        self._scores = numbers([rollout.score.value for rollout in self.rollouts]) - self.overlong

    @cached_property
    def logprobs(self) -> list[Row]:
        return [np.asarray(rollout.logprobs) for rollout in self.rollouts]

    @cached_property
    def divergences(self) -> Tensor:
        """Each response's sum over its tokens."""
        sums = torch.zeros_like(self.lengths)
        for block in by_length(self.counts):
            sums[block.places] = self._divergence(block).sum(1)
        return sums

    def estimate(self) -> tuple[list[Estimate], list[Floats]]:
        """Each response's advantage, and for a critic its returns."""
        if any(rollout.credits for rollout in self.rollouts):
            return self._by_turn_and_role()
        advantages, returns = self._unwhitened()
        if is_whitened(self._function):
            _whiten(advantages)
        return advantages, returns

    def _by_turn_and_role(self) -> tuple[list[Estimate], list[Floats]]:
        entries = credit.entries(self.rollouts, self.groups, self._function, self._config)
        own, targets = _Entries.of(self, entries)._unwhitened()
        for role in {entry.side.role for entry in entries} if is_whitened(self._function) else ():
            _whiten([row for row, e in zip(own, entries, strict=True) if e.side.role == role])
        advantages = credit.joined(entries, own, self.counts)
        if getattr(self._function, "func", None) is reinforce_plus_plus_baseline:
            # It has counted a token once for each comparison of its episode.
            advantages = list(map(np.full, self.counts, advantages))
            _whiten(advantages)
        returns = credit.joined(entries, targets, self.counts) if targets else []
        return advantages, [floats(np.asarray(row)) for row in returns]

    def _unwhitened(self) -> tuple[list[Estimate], list[Floats]]:
        advantages: dict[int, Estimate] = {}
        returns: dict[int, Floats] = {}
        for block in self._blocks():
            outputs = block.estimate(self._function, self._offer(block))
            for place, *own in zip(block.places, *outputs, strict=True):
                if not all(map(_is_finite, own)):
                    raise ConfigError(
                        "The function of algorithm.advantage gave NaN or infinity for "
                        f"{self.rollouts[place].prompt.origin}. Check how it treats a group whose "
                        "rewards are all the same, or a group of one."
                    )
                advantages[place] = own[0]
                if own[1:]:
                    returns[place] = floats(np.broadcast_to(own[1], self.counts[place]))
        found = [advantages[place] for place in sorted(advantages)]
        return found, [returns[place] for place in sorted(returns)]

    def _blocks(self) -> Iterable[Block]:
        places = range(len(self.groups))
        if is_whitened(self._function):
            return by_length(self.counts)
        if "groups" in names(self._function):
            return [Block(places, self.counts)]
        return (Block([*run], self.counts) for _, run in groupby(places, self.groups.__getitem__))

    def _offer(self, block: Block) -> Offer:
        """Each is a copy, which the function may write to."""
        own, penalty = block.own, self._penalty
        return {
            "rewards": lambda: own(self._scores) - (penalty and penalty * own(self.divergences)),
            "token_rewards": lambda: (
                self._token_rewards(block) - (penalty and penalty * self._divergence(block))
            ),
            "lengths": lambda: own(self.lengths),
            "mask": block.mask,
            "groups": lambda: own(torch.tensor(self.groups, device="cpu")),
            "extras": lambda: {name: own(values) for name, values in self._extras.items()},
            "logprobs": lambda: block.padded(self.logprobs),
            "values": lambda: block.padded(self.readings["values"]),
            "energies": lambda: block.padded(self.readings["energies"]),
            "greedy_rewards": lambda: own(self._greedy_rewards),
            "step": lambda: self.step,
        }

    def _token_rewards(self, block: Block) -> Tensor:
        return block.at_end(self._scores)

    @cached_property
    def _extras(self) -> dict[str, Tensor]:
        rows = [{**r.score.extras, "score": r.score.value} for r in self.rollouts]
        found = dict.fromkeys(name for row in rows for name in row)
        extras = {name: numbers([row.get(name, nan) for row in rows]) for name in found}
        return extras | ({"overlong": -self.overlong} if self._config.overlong_share else {})

    @cached_property
    def _greedy_rewards(self) -> Tensor:
        greedy = [rollout.greedy for rollout in self.rollouts if rollout.greedy]
        lengths = numbers([each.sampled for each in greedy])
        return numbers([each.score.value for each in greedy]) - self._overlong(lengths)

    def _divergence(self, block: Block) -> Tensor:
        rows = self.logprobs, self.readings["reference"]
        return kl(block.padded(rows[0]), block.padded(rows[1]), self._config.kl_estimator)

    def _penalised_lengths(self) -> Tensor:
        return self.lengths

    def _overlong(self, lengths: Tensor) -> Tensor:
        config, limit = self._config, self.estimator.max_response_tokens
        if not config.overlong_share:
            return torch.zeros_like(lengths)
        return overlong_penalty(lengths, limit, config.overlong_share, config.overlong_penalty)


@dataclass
class _Entries(_Responses):
    """The entries of episodes with roles or with rewards for turns, each as a response."""

    sides: list[credit.Side]
    episode_lengths: Tensor  # the overlong penalty is the whole episode's

    @classmethod
    def of(cls, episodes: _Responses, entries: Sequence[credit.Entry]) -> "_Entries":
        @cache
        def as_response(side: credit.Side) -> RolloutSummary:
            whole = episodes.rollouts[side.row]
            if greedy := whole.greedy:
                greedy = greedy._replace(score=Score(credit.total(greedy, side.role)))
            logprobs = floats(side.own(whole.logprobs)) if whole.logprobs else None
            return whole._replace(sampled=side.starts[-1], logprobs=logprobs, greedy=greedy)

        @cache
        def reading(side: credit.Side, name: Reading) -> Row:
            return side.own(episodes.readings[name][side.row])

        sides = [entry.side for entry in entries]
        return cls(
            episodes.estimator,
            [
                (own := as_response(entry.side))._replace(
                    score=replace(own.score, value=entry.reward)
                )
                for entry in entries
            ],
            [entry.group for entry in entries],
            {name: [reading(side, name) for side in sides] for name in episodes.readings},
            episodes.kl_coef,
            episodes.step,
            sides,
            episodes.lengths[[side.row for side in sides]],
        )

    def _penalised_lengths(self) -> Tensor:
        return self.episode_lengths

    @cached_property
    def _turn_rewards(self) -> list[Row]:
        return [side.token_rewards() for side in self.sides]

    def _token_rewards(self, block: Block) -> Tensor:
        return block.padded(self._turn_rewards) - block.at_end(self.overlong)


def _whiten(rows: Sequence[Any]) -> None:
    mean, scale = whitening(rows)
    for row in rows:
        row -= mean
        row *= scale


def is_counted(rollout: RolloutSummary) -> bool:
    has_baseline = rollout.greedy is None or rollout.greedy.score.value is not None
    return rollout.score.value is not None and has_baseline and rollout.sampled > 0


def _is_finite(estimate: Estimate) -> bool:
    return isfinite(estimate) if isinstance(estimate, float) else bool(np.isfinite(estimate).all())


def _critic_metrics(values: Sequence[Row], returns: Sequence[Floats]) -> Metrics:
    sums = np.zeros(4)
    for value, row in zip(values, returns, strict=True):
        target = np.asarray(row, float)
        error = target - value
        sums += target.sum(), np.square(target).sum(), error.sum(), np.square(error).sum()
    mean, square, bias, squared_error = (sums / sum(map(len, returns))).tolist()
    return {
        "critic/value": mean - bias,
        "critic/return": mean,
        "critic/explained_variance": 1 - (squared_error - bias**2) / (square - mean**2 + 1e-5),
    }
