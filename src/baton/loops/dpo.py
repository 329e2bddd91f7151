"""`baton dpo`: preference training on pairs of a chosen and a rejected answer."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor

from baton.algorithms.preferences import dpo, pair_terms
from baton.config import Config
from baton.data import Conversation, load_preferences, visits
from baton.loops.supervised import Measures, SupervisedLoop, rollouts_of
from baton.plan import MakeScorer
from baton.records import Metrics, Rollout
from baton.session import Session

_METRICS = ("accuracy", "margin", "chosen_reward", "rejected_reward")


class DpoLoop(SupervisedLoop):
    """DPO, IPO or length-normalised DPO. Both answers pass through the model behind one prompt."""

    load_rows = staticmethod(load_preferences)
    sequences_per_row = 2
    has_reference = True

    @classmethod
    def prepare(cls, config: Config, stack: ExitStack, make_scorer: MakeScorer) -> Self:
        by_pair = config.changed({"algorithm.aggregation": "seq-mean-token-mean"})
        return super().prepare(by_pair, stack, make_scorer)

    @property
    def method(self) -> str:
        settings = self.plan.config.dpo
        return f"DPO with the {settings.loss} loss and beta {settings.beta:g}"

    async def learn(self, session: Session, rows: Sequence[Conversation]) -> Metrics:
        answers = rollouts_of(rows)
        means = await self._reference(session, rows) / _lengths(answers)
        await session.forward_backward_async(answers, means.flatten(), self._loss, together=2)
        metrics = await session.optim_step_async()
        return {f"dpo/{name}": metrics.pop(f"policy/{name}") for name in _METRICS} | metrics

    async def measure(self, session: Session, rows: Sequence[Conversation]) -> list[Measures]:
        answers, settings = rollouts_of(rows), self.plan.config.dpo
        reference = await self._reference(session, rows)
        log_ratios = _sums(await session.logprobs_async(answers)) - reference
        terms = pair_terms(log_ratios, _lengths(answers), settings.loss, settings.beta)
        return [({n: each[i].item() for n, each in terms.items()}, 1) for i in range(len(rows))]

    async def _reference(self, session: Session, rows: Sequence[Conversation]) -> Tensor:
        """The reference's log-probability of each answer, [rows, 2]. It reads a row only once."""
        known = self._known
        for row in rows:
            if id(row) not in known:
                batch = self._first_batches.get(id(row), rows)
                sums = _sums(await session.logprobs_async(rollouts_of(batch), "reference"))
                known.update(zip(map(id, batch), sums.tolist(), strict=True))
        return torch.tensor([known[id(row)] for row in rows], dtype=torch.float64, device="cpu")

    @cached_property
    def _known(self) -> dict[int, list[float]]:
        return {}

    @cached_property
    def _first_batches(self) -> dict[int, Sequence[Conversation]]:
        """Each training row's batch in the first epoch. Read in that, it rounds alike on resume."""
        config, count, size = self.plan.config, len(self.train), self.plan.prompts_per_step
        order = visits(count, 0, count, seed=config.train.seed, shuffle=config.data.shuffle)
        rows = [self.train[row] for _, row in order]
        batches = (rows[start : start + size] for start in range(0, count, size))
        return {id(row): batch for batch in batches for row in batch}

    @cached_property
    def _loss(self) -> Callable[..., Any]:
        return partial(dpo, kind=self.plan.config.dpo.loss, beta=self.plan.config.dpo.beta)


def _lengths(answers: Sequence[Rollout]) -> Tensor:
    return torch.tensor([sum(each.response_mask) for each in answers], device="cpu").view(-1, 2)


def _sums(logprobs: Sequence[Tensor]) -> Tensor:
    return torch.stack([each.double().sum() for each in logprobs]).view(-1, 2)
