"""From scored groups to what the learner takes: penalties, advantages and a critic's targets."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import compress, groupby
from math import nan
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from baton.algorithms.advantages import overlong_penalty
from baton.algorithms.calls import call, described, names
from baton.algorithms.losses import adaptation, kl
from baton.config import AlgorithmConfig
from baton.errors import ConfigError, DivergedError, RewardError
from baton.records import Example, Metrics, Reading, Rollout

Read = Callable[[Sequence[Rollout], Reading], Awaitable[list[Tensor]]]
Readings = dict[str, dict[Reading, Tensor]]  # by rollout, a number for each sampled token


def numbers(values: Sequence[Any]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


class PaddedBatch:
    """Responses as padded tensors, [responses, tokens], for an advantage function to take.

    Rows hold sampled tokens only, so an observation neither discounts nor adds to a length.
    """

    def __init__(self, rollouts: Sequence[Rollout], groups: Sequence[int]) -> None:
        self._rollouts, self.groups = rollouts, list(groups)
        self.counts = [sum(rollout.response_mask) for rollout in rollouts]
        self.lengths = numbers(self.counts)

    @cached_property
    def mask(self) -> Tensor:
        return torch.arange(max(self.counts), device="cpu") < self.lengths[:, None]

    @cached_property
    def logprobs(self) -> Tensor:
        flat = [p for r in self._rollouts for p in compress(r.logprobs, r.response_mask)]
        return self.padded([numbers(flat)])

    @cached_property
    def extras(self) -> dict[str, Tensor]:
        rows = [{**r.score.extras, "score": r.score.value} for r in self._rollouts]
        found = dict.fromkeys(name for row in rows for name in row)
        return {name: numbers([row.get(name, nan) for row in rows]) for name in found}

    def padded(self, rows: Sequence[Tensor]) -> Tensor:
        return self.lengths.new_zeros(self.mask.shape).masked_scatter_(
            self.mask, torch.cat(list(rows)).double()
        )

    def at_end(self, values: Tensor) -> Tensor:
        """Each row's value on its last token."""
        last = self.lengths.long()[:, None] - 1
        return values.new_zeros(self.mask.shape).scatter_(1, last, values[:, None])

    def rows(self, values: Tensor) -> list[tuple[float, ...]]:
        return [tuple(row[:count].tolist()) for row, count in zip(values, self.counts, strict=True)]

    def estimate(self, function: Callable[..., Any], columns: Mapping[str, Any]) -> list[Tensor]:
        """The advantages, a number for each row or each token, and for a critic the returns."""
        sizes = [len(self.groups)]
        if "groups" not in names(function):
            sizes = [len(list(members)) for _, members in groupby(self.groups)]
        parts, start = [], 0
        for size in sizes:
            parts.append(self._call(function, columns, slice(start, start := start + size)))
        return [self._joined(outputs) for outputs in zip(*parts, strict=True)]

    def _call(
        self, function: Callable[..., Any], columns: Mapping[str, Any], rows: slice
    ) -> list[Tensor]:
        count, width = rows.stop - rows.start, max(self.counts[rows])

        def cut(value: Any) -> Any:  # a copy, which the function may write to
            if isinstance(value, Mapping):
                return {name: cut(each) for name, each in value.items()}
            return (value[rows, :width] if value.ndim == 2 else value[rows]).clone()

        offer = {name: lambda v=value: cut(v) for name, value in columns.items()}
        with torch.device("cpu"):
            result = call(function, offer, "algorithm.advantage")
        is_pair = isinstance(result, tuple) and len(result) == 2
        if is_pair != ("values" in columns):
            raise ConfigError(
                f"The function of algorithm.advantage returned {described(result)}. Return the "
                "advantages, or if it names values, a pair of those and the critic's returns."
            )
        outputs = list(result) if is_pair else [result]
        for output in outputs:
            if not torch.is_tensor(output) or output.shape not in ((count,), (count, width)):
                raise ConfigError(
                    f"The function of algorithm.advantage returned {described(output)}. Return a "
                    f"tensor with a number for each response, [{count}], or for each token, "
                    f"[{count}, {width}]."
                )
        return [output.detach().to("cpu", torch.float64) for output in outputs]

    def _joined(self, outputs: Sequence[Tensor]) -> Tensor:
        if all(output.ndim == 1 for output in outputs):
            joined = torch.cat(list(outputs))
        else:
            joined = self.lengths.new_zeros(self.mask.shape)
            for rows, output in zip(joined.split(list(map(len, outputs))), outputs, strict=True):
                rows[:, : output.shape[1] if output.ndim == 2 else None] = output.view(
                    len(rows), -1
                )
            joined.masked_fill_(~self.mask, 0)
        if not (is_finite := joined.isfinite().view(len(joined), -1).all(1)).all():
            origin = self._rollouts[int(is_finite.int().argmin())].prompt.origin
            raise ConfigError(
                f"The function of algorithm.advantage gave NaN or infinity for {origin}. Check how "
                "it treats a group whose rewards are all the same, or a group of one."
            )
        return joined


class TrainBatch(NamedTuple):
    """A step's rollouts with their advantages, and the same as the learner's examples."""

    rollouts: list[Rollout]
    updates: list[list[Example]]  # equal runs of whole groups, in the order of their prompts
    metrics: Metrics
    kl_coef: float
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
        groups: Sequence[Sequence[Rollout]],
        version: int,
        kl_scale: float = 1.0,
        known: Readings | None = None,
    ) -> TrainBatch:
        """A response without a reward gets no advantage, and has no part in any other's.

        `known` is empty, or has what earlier calls have read of all the responses.
        """
        config = self.config
        every = [(number, rollout) for number, group in enumerate(groups) for rollout in group]
        places = [place for place, (_, rollout) in enumerate(every) if is_counted(rollout)]
        if not places:
            raise RewardError("No response of this step has both a reward and a baseline.")
        counted = [every[place][1] for place in places]
        responses = PaddedBatch(counted, [every[place][0] for place in places])
        if known:
            found = {name: [known[r.id][name] for r in counted] for name in self.wanted}
        else:
            found = {name: await self.read(counted, name) for name in self.wanted}
        readings = _checked({reading: responses.padded(rows) for reading, rows in found.items()})

        kl_scale = kl_scale if config.kl_target else 1.0
        coef, penalties = config.kl_coef * kl_scale, None
        metrics: Metrics = {}
        if coef:
            divergence = kl(responses.logprobs, readings["reference"], config.kl_estimator)
            observed = (divergence.sum(1) / responses.lengths).mean().item()
            metrics |= {"kl/mean": observed, "kl/coef": coef}
            penalties = coef * divergence if config.kl_in == "reward" else None
            if config.kl_target:
                kl_scale *= adaptation(observed, config.kl_target, len(places), config.kl_horizon)
        if config.overlong_share:
            metrics["overlong/mean"] = self._overlong(counted).mean().item()
        advantages, *returns = responses.estimate(
            self.advantage, self._columns(counted, responses, readings, penalties)
        )
        if config.teacher:  # the reverse KL's gradient, token by token
            lead = readings["teacher"] - responses.logprobs
            advantages = advantages.view(len(lead), -1) + config.teacher_coef * lead
            metrics["teacher/kl"] = -lead[responses.mask].mean().item()

        own = advantages.tolist() if advantages.ndim == 1 else responses.rows(advantages)
        fields: dict[str, list[Any]] = {"advantage": own}
        if coef and config.kl_in == "loss":
            fields["reference_logprobs"] = responses.rows(readings["reference"])
        if returns:
            targets = returns[0].view(len(own), -1).expand(responses.mask.shape)
            fields |= {
                "values": responses.rows(readings["values"]),
                "returns": responses.rows(targets),
            }
            metrics |= _critic_metrics(readings["values"][responses.mask], targets[responses.mask])
        metrics["advantage/zero"] = fmean(not (any(a) if isinstance(a, tuple) else a) for a in own)

        rollouts, size = [rollout for _, rollout in every], len(groups) // self.updates
        batches: list[list[Example]] = [[] for _ in range(self.updates)]
        for row, place in enumerate(places):
            rollouts[place] = _with_advantage(rollouts[place], own[row])
            values = {name: rows[row] for name, rows in fields.items()}
            batches[responses.groups[row] // size] += counted[row].examples(version, **values)
        read = {
            rollout.id: {
                name: rows[row, : responses.counts[row]] for name, rows in readings.items()
            }
            for row, rollout in enumerate(counted)
        }
        return TrainBatch(rollouts, batches, metrics, coef, kl_scale, read)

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
        responses: PaddedBatch,
        readings: dict[Reading, Tensor],
        penalties: Tensor | None,
    ) -> dict[str, Any]:
        """The arguments that the advantage names."""
        rewards = cache(lambda: self._rewards(rollouts))
        overlong = {"overlong": -self._overlong(rollouts)} if self.config.overlong_share else {}
        offer: dict[str, Callable[[], Any]] = {
            "rewards": lambda: rewards() - (0 if penalties is None else penalties.sum(1)),
            "token_rewards": lambda: (
                responses.at_end(rewards()) - (0 if penalties is None else penalties)
            ),
            "lengths": lambda: responses.lengths,
            "mask": lambda: responses.mask.double(),
            "groups": lambda: torch.tensor(responses.groups, device="cpu"),
            "extras": lambda: responses.extras | overlong,
            "logprobs": lambda: responses.logprobs,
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
