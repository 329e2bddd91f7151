"""The learner as the loop sees it: a worker group, each of whose teams of ranks takes a share."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from torch import Tensor

from baton.controller import WorkerGroup
from baton.learner.packing import balance
from baton.records import Example, Metrics, Reading

T = TypeVar("T")
Batches = Sequence[Sequence[Example]]


class GroupLearner:
    def __init__(
        self,
        group: WorkerGroup,
        attention_span: float,
        version: int,
        needs_model: Callable[[Example], bool] = lambda _: True,
        *,
        team: int = 1,
        prepare: Callable[[int, Batches], Batches] = lambda _, batches: batches,
    ) -> None:
        """At position `attention_span`, a token's attention costs as much as the rest of it.

        Each run of `team` ranks takes the same share. `prepare` gets each step's batches first.
        """
        self._team, self._prepare = team, prepare
        self._group, self._span, self._needs_model = group, attention_span, needs_model
        self.version: int | None = version  # the steps in the weights; None in the midst of one

    async def step(
        self,
        step: int,
        batches: Sequence[Sequence[Example]],
        witnesses: Sequence[Example],
        kl_coef: float = 0.0,
    ) -> Metrics:
        """One update for each of `batches`, in each epoch. `witnesses` serve the self-check."""
        ranks = self._group.world_size
        shares = list(map(self._shares, self._prepare(step, batches)))
        self.version = None
        results = await self._group.call(
            "update",
            [step] * ranks,
            list(zip(*shares, strict=True)),
            [witnesses] * ranks,
            [kl_coef] * ranks,
        )
        self.version = step
        return results[0]

    async def add_part(self, step: int, examples: Sequence[Example], kl_coef: float) -> None:
        """Work out the gradient of some of the step's examples. `step` then only applies it."""
        if any(map(self._needs_model, examples)):
            (examples,) = self._prepare(step - 1, [examples])  # the step's own are still needed
            shares = self._shares(examples)
            await self._group.call("add_part", shares, [kl_coef] * len(shares))

    async def drop_parts(self) -> None:
        await self._group.call("drop_parts")

    async def read(
        self, examples: Sequence[Example], readings: Sequence[Reading]
    ) -> dict[Reading, list[Tensor]]:
        """For each reading and example, a number for each token with mask 1, which each has."""
        if not readings:
            return {}
        ranks = self._group.world_size
        shares = _balanced(examples, ranks // self._team, self._span)
        own = self._by_rank([examples[i] for i in share] for share in shares)
        results = (await self._group.call("read_tokens", own, [readings] * ranks))[:: self._team]
        found: dict[Reading, dict[int, Tensor]] = {reading: {} for reading in readings}
        for share, result in zip(shares, results, strict=True):
            lengths = [sum(examples[index].response_mask) for index in share]
            for reading in readings:
                found[reading].update(zip(share, result[reading].split(lengths), strict=True))
        return {r: [rows[index] for index in range(len(examples))] for r, rows in found.items()}

    def _shares(self, batch: Sequence[Example]) -> list[list[Example]]:
        teams = self._group.world_size // self._team
        return self._by_rank(share_out(batch, teams, self._span, self._needs_model))

    def _by_rank(self, shares: Iterable[T]) -> list[T]:
        return [share for share in shares for _ in range(self._team)]


def share_out(
    batch: Sequence[Example], ranks: int, span: float, needs_model: Callable[[Example], bool]
) -> list[list[Example]]:
    if ranks == 1:
        return [list(batch)]
    working = [example for example in batch if needs_model(example)]
    shares = [[working[index] for index in share] for share in _balanced(working, ranks, span)]
    # The others cost nothing, but count in the loss's denominator.
    idle = [example for example in batch if not needs_model(example)]
    return [share + idle[rank::ranks] for rank, share in enumerate(shares)]


def _balanced(examples: Sequence[Example], ranks: int, span: float) -> Sequence[Sequence[int]]:
    if ranks == 1:
        return [range(len(examples))]
    sequences = [example.prompt_ids + example.response_ids for example in examples]

    def cost(index: int, known: int) -> float:
        length = len(sequences[index])
        return (length - known) * (1 + (length + known) / 2 / span) + 1

    return balance(sequences, ranks, cost)
