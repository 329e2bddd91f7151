"""The learner as the loop sees it: a worker group, each of whose ranks takes a share."""

from collections.abc import Sequence

from baton.controller import WorkerGroup
from baton.learner.learner import has_gradient
from baton.model.balance import balance
from baton.records import Example, Metrics


class GroupLearner:
    def __init__(self, group: WorkerGroup, attention_span: float, version: int) -> None:
        """At position `attention_span`, a token's attention costs as much as the rest of it."""
        self._group, self._span = group, attention_span
        self.version: int | None = version  # the steps in the weights; None in the midst of one

    async def step(
        self, step: int, batches: Sequence[Sequence[Example]], witnesses: Sequence[Example]
    ) -> Metrics:
        """Make one update for each of `batches`. `witnesses` serve the self-check alone."""
        ranks = self._group.world_size
        shares = [share_out(batch, ranks, self._span) for batch in batches]
        self.version = None
        results = await self._group.call(
            "update", [step] * ranks, list(zip(*shares, strict=True)), [witnesses] * ranks
        )
        self.version = step
        return results[0]


def share_out(batch: Sequence[Example], ranks: int, span: float) -> list[list[Example]]:
    if ranks == 1:
        return [list(batch)]
    working = [example for example in batch if has_gradient(example)]
    sequences = [example.prompt_ids + example.response_ids for example in working]

    def cost(index: int, known: int) -> float:
        length = len(sequences[index])
        return (length - known) * (1 + (length + known) / 2 / span) + 1

    shares = [[working[index] for index in share] for share in balance(sequences, ranks, cost)]
    # The others cost nothing, but count in the loss's denominator.
    idle = [example for example in batch if not has_gradient(example)]
    return [share + idle[rank::ranks] for rank, share in enumerate(shares)]
