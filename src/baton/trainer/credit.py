"""From scored groups to what the learner takes: penalties, advantages and a critic's targets."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from baton.algorithms.advantages import overlong_penalty
from baton.algorithms.calls import names
from baton.algorithms.kl import adaptation, kl
from baton.config import AlgorithmConfig
from baton.errors import DivergedError, RewardError
from baton.records import Example, Metrics, Reading, Rollout
from baton.trainer.examples import sequences, with_share
from baton.trainer.table import Table, numbers

Read = Callable[[Sequence[Example], Sequence[Reading]], Awaitable[dict[Reading, list[Tensor]]]]
Readings = dict[str, dict[Reading, Tensor]]  # by rollout, a number for each sampled token


class Assigned(NamedTuple):
    rollouts: list[Rollout]
    batches: list[list[Example]]  # equal runs of whole groups, in the order of their prompts
    metrics: Metrics
    kl_coef: float
    next_kl_scale: float
    readings: Readings


@dataclass(frozen=True, slots=True)
class Credit:
    advantage: Callable[..., Any]
    config: AlgorithmConfig
    read: Read
    max_response_tokens: int
    updates: int

    async def assign(
        self,
        groups: Sequence[Sequence[Rollout]],
        version: int,
        kl_scale: float = 1.0,
        known: Readings | None = None,
    ) -> Assigned:
        """A response without a reward gets no advantage, and has no part in any other's.

        `known` is empty, or has what earlier calls have read of all the responses.
        """
        config = self.config
        every = [(number, rollout) for number, group in enumerate(groups) for rollout in group]
        places = [place for place, (_, rollout) in enumerate(every) if is_counted(rollout)]
        if not places:
            raise RewardError("No response of this step has both a reward and a baseline.")
        counted = [every[place][1] for place in places]
        table = Table(counted, [every[place][0] for place in places])
        examples = [sequences(rollout, version) for rollout in counted]
        if known:
            found = {name: [known[r.id][name] for r in counted] for name in self.wanted}
        else:
            found = await self.read([e for parts in examples for e in parts], self.wanted)
        readings = _checked({reading: table.padded(rows) for reading, rows in found.items()})

        kl_scale = kl_scale if config.kl_target else 1.0
        coef, penalties = config.kl_coef * kl_scale, None
        metrics: Metrics = {}
        if coef:
            divergence = kl(table.logprobs, readings["reference"], config.kl_estimator)
            observed = (divergence.sum(1) / table.lengths).mean().item()
            metrics |= {"kl/mean": observed, "kl/coef": coef}
            penalties = coef * divergence if config.kl_in == "reward" else None
            if config.kl_target:
                kl_scale *= adaptation(observed, config.kl_target, len(places), config.kl_horizon)
        if config.overlong_share:
            metrics["overlong/mean"] = self._overlong(counted).mean().item()
        advantages, *returns = table.estimate(
            self.advantage, self._columns(counted, table, readings, penalties)
        )
        if config.teacher:  # the reverse KL's gradient, token by token
            lead = readings["teacher"] - table.logprobs
            advantages = advantages.view(len(lead), -1) + config.teacher_coef * lead
            metrics["teacher/kl"] = -lead[table.mask].mean().item()

        own = advantages.tolist() if advantages.ndim == 1 else table.rows(advantages)
        fields: dict[str, list[Any]] = {"advantage": own}
        if coef and config.kl_in == "loss":
            fields["reference_logprobs"] = table.rows(readings["reference"])
        if returns:
            targets = returns[0].view(len(own), -1).expand(table.mask.shape)
            fields |= {"values": table.rows(readings["values"]), "returns": table.rows(targets)}
            metrics |= _critic_metrics(readings["values"][table.mask], targets[table.mask])
        metrics["advantage/zero"] = fmean(not (any(a) if isinstance(a, tuple) else a) for a in own)

        rollouts, size = [rollout for _, rollout in every], len(groups) // self.updates
        batches: list[list[Example]] = [[] for _ in range(self.updates)]
        for row, place in enumerate(places):
            rollouts[place] = _with_advantage(rollouts[place], own[row])
            values = {name: rows[row] for name, rows in fields.items()}
            batches[table.groups[row] // size] += [with_share(e, values) for e in examples[row]]
        read = {
            rollout.id: {name: rows[row, : table.counts[row]] for name, rows in readings.items()}
            for row, rollout in enumerate(counted)
        }
        return Assigned(rollouts, batches, metrics, coef, kl_scale, read)

    @property
    def wanted(self) -> list[Reading]:
        wanted: dict[Reading, object] = {
            "reference": self.config.kl_coef,
            "teacher": self.config.teacher,
            "values": "values" in names(self.advantage),
            "energies": "energies" in names(self.advantage),
        }
        return [reading for reading, wish in wanted.items() if wish]

    def _columns(
        self,
        rollouts: Sequence[Rollout],
        table: Table,
        readings: dict[Reading, Tensor],
        penalties: Tensor | None,
    ) -> dict[str, Any]:
        """The arguments that the advantage names."""
        rewards = cache(lambda: self._rewards(rollouts))
        overlong = {"overlong": -self._overlong(rollouts)} if self.config.overlong_share else {}
        offer: dict[str, Callable[[], Any]] = {
            "rewards": lambda: rewards() - (0 if penalties is None else penalties.sum(1)),
            "token_rewards": lambda: (
                table.at_end(rewards()) - (0 if penalties is None else penalties)
            ),
            "lengths": lambda: table.lengths,
            "mask": lambda: table.mask.double(),
            "groups": lambda: torch.tensor(table.groups, device="cpu"),
            "extras": lambda: table.extras | overlong,
            "logprobs": lambda: table.logprobs,
            "values": lambda: readings["values"],
            "energies": lambda: readings["energies"],
            "greedy_rewards": lambda: self._rewards([r.greedy for r in rollouts if r.greedy]),
        }
        return {name: offer[name]() for name in names(self.advantage) if name in offer}

    def _rewards(self, rollouts: Sequence[Rollout]) -> Tensor:
        scores = numbers([rollout.score.value for rollout in rollouts])
        return scores - self._overlong(rollouts) if self.config.overlong_share else scores

    def _overlong(self, rollouts: Sequence[Rollout]) -> Tensor:
        lengths, config = numbers([sum(r.response_mask) for r in rollouts]), self.config
        return overlong_penalty(
            lengths, self.max_response_tokens, config.overlong_share, config.overlong_penalty
        )


def is_counted(rollout: Rollout) -> bool:
    has_baseline = rollout.greedy is None or rollout.greedy.score.value is not None
    return rollout.score.value is not None and has_baseline and any(rollout.response_mask)


def _checked(readings: dict[Reading, Tensor]) -> dict[Reading, Tensor]:
    for reading, values in readings.items():
        if not values.isfinite().all():
            raise DivergedError(
                f"The numbers read as {reading!r} from this step's responses are not finite. "
                "Lower critic.lr or optim.lr, or try model.dtype=float32."
            )
    return readings


def _with_advantage(rollout: Rollout, advantage: float | tuple[float, ...]) -> Rollout:
    if isinstance(advantage, tuple):
        values = iter(advantage)
        advantage = tuple(next(values) if sampled else 0.0 for sampled in rollout.response_mask)
    return replace(rollout, advantage=advantage)


def _critic_metrics(values: Tensor, returns: Tensor) -> Metrics:
    unexplained = (returns - values).var(correction=0) / (returns.var(correction=0) + 1e-5)
    return {
        "critic/value": values.mean().item(),
        "critic/return": returns.mean().item(),
        "critic/explained_variance": 1 - unexplained.item(),
    }
