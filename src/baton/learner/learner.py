"""Turn a step's examples into optimizer updates."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from statistics import fmean

import torch
from torch import Tensor

from baton.algorithms.correction import Correction
from baton.config import TrainConfig
from baton.device.hardware import free_bytes, release_memory
from baton.errors import TrainingError
from baton.learner.budget import Budget
from baton.learner.off_policy import OffPolicy, sampler_logprobs
from baton.learner.optimizer import Optimizer
from baton.learner.passes import MicroBatch, fast_passes, plain_passes
from baton.learner.self_check import check_gap
from baton.learner.tally import Tally, Total
from baton.model import Policy
from baton.records import Example, Metrics

logger = logging.getLogger(__name__)

MAX_SKIPS_IN_A_ROW = 5


@dataclass(frozen=True, slots=True)
class Objective:
    """The loss is the sum over tokens of `token_loss`, times its response's weight."""

    # (logprobs, old_logprobs, advantages) to each token's loss and per-token numbers to log.
    # Where the advantage is 0 the loss must be 0, because such responses skip the model.
    token_loss: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, dict[str, Tensor]]]
    weights: Callable[[Tensor], Tensor]  # from the trained length of each response of an update
    temperature: float
    correction: Correction | None = None


@dataclass(slots=True)
class _Update:
    examples: list[Example]
    weights: list[float]
    old_logprobs: list[Tensor] | None = None  # None while the weights are those that began the step


def has_gradient(example: Example) -> bool:
    return example.advantage != 0 and any(example.response_mask)


class Learner:
    """One rank's learner. All ranks call it together, each with its share of the examples."""

    def __init__(
        self, policy: Policy, optimizer: Optimizer, objective: Objective, config: TrainConfig
    ) -> None:
        self._policy, self._optimizer = policy, optimizer
        self._objective, self._config = objective, config
        self._ranks = optimizer.ranks
        self._skips_in_a_row = 0
        self._free = free_bytes(policy.device) - optimizer.gradient_bytes() - policy.gathered_bytes

    def step(
        self, step: int, batches: Sequence[Sequence[Example]], witnesses: Sequence[Example] = ()
    ) -> Metrics:
        """Make one update for each of `batches`. `witnesses` serve the self-check alone."""
        updates = [self._select(batch) for batch in batches]
        correction, examples = self._objective.correction, [e for batch in batches for e in batch]
        off_policy = (
            OffPolicy(correction, self._ranks, examples, self.logprobs) if correction else None
        )
        gaps, logged = Tally(self._ranks), Tally(self._ranks)
        trained = sum(sum(e.response_mask) for update in updates for e in update.examples)
        trained = sum(self._ranks.gather(trained))
        # The first update's own forward pass gives its old log-probabilities.
        for update in [] if correction and correction.bypass else updates[1:]:
            update.old_logprobs = self.logprobs(update.examples)
            self._compare(update.examples, update.old_logprobs, gaps)
        if witnesses or not trained:  # where nothing needs the model, one response is checked
            witnesses = witnesses or [e for e in examples if any(e.response_mask)][:1]
            self._compare(witnesses, self.logprobs(witnesses), gaps)

        metrics: Metrics = {}
        norms = []
        try:
            for update in updates:
                logprobs = self._accumulate(update, logged, off_policy)
                if update is updates[0]:
                    self._compare(update.examples, logprobs, gaps)
                    gap, limit = gaps.totals().get("gap", Total()), self._config.max_logprob_gap
                    metrics = check_gap(gap, self._policy.dtype, limit, step)
                norms.append(self._apply(step))
        finally:
            self._optimizer.end()
            release_memory(self._policy.device)

        finite, totals = list(filter(math.isfinite, norms)), logged.totals()
        loss = totals.pop("loss", Total())
        metrics |= {f"policy/{name}": total.mean for name, total in totals.items()}
        metrics |= off_policy.metrics() if off_policy else {}
        return metrics | {
            "policy/loss": loss.sum / len(updates),
            "optim/grad_norm": fmean(finite) if finite else math.nan,
            "optim/lr": self._optimizer.rate(step),
            "optim/updates": len(finite),
            "optim/skipped_updates": len(norms) - len(finite),
            "tokens/trained": trained,
        }

    def state_dict(self) -> dict[str, int]:
        return {"skips_in_a_row": self._skips_in_a_row}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._skips_in_a_row = state["skips_in_a_row"]

    @torch.no_grad()
    def logprobs(self, examples: Sequence[Example]) -> list[Tensor]:
        """Each example's log-probabilities, on its tokens with mask 1."""
        found: dict[int, Tensor] = {}
        for micro in self._passes(examples):
            found |= _by_example(micro, examples)
        return [found[index] for index in range(len(examples))]

    def _select(self, batch: Sequence[Example]) -> _Update:
        """Weigh the responses of all ranks, then keep this rank's that have a gradient."""
        shares = self._ranks.gather([sum(e.response_mask) for e in batch])
        lengths = torch.tensor([length for share in shares for length in share], device="cpu")
        by_rank = self._objective.weights(lengths).split(list(map(len, shares)))
        weights, useful = by_rank[self._ranks.rank].tolist(), list(map(has_gradient, batch))
        return _Update(list(compress(batch, useful)), list(compress(weights, useful)))

    def _accumulate(
        self, update: _Update, logged: Tally, off_policy: OffPolicy | None
    ) -> list[Tensor]:
        """Leave the update's gradient with the optimizer, and return its log-probabilities."""
        self._optimizer.begin()
        examples, device = update.examples, self._policy.device
        found: dict[int, Tensor] = {}
        for micro in self._passes(examples):
            per_token = [
                (examples[index].advantage, update.weights[index])
                for index in micro.indices
                for _ in range(sum(examples[index].response_mask))
            ]
            advantages, weights = torch.tensor(per_token, device=device).unbind(1)
            old = micro.logprobs.detach()
            if update.old_logprobs is not None:
                old = torch.cat([update.old_logprobs[index] for index in micro.indices])
            these = [examples[index] for index in micro.indices]
            if off_policy:  # against the weights that began the step, or in bypass the present ones
                weights = weights * off_policy.factors(old, these)
            if self._objective.correction and self._objective.correction.bypass:
                old = sampler_logprobs(these, device)
            losses, numbers = self._objective.token_loss(micro.logprobs, old, advantages)
            losses = losses * weights
            losses.sum().backward()
            for name, values in {**numbers, "entropy": micro.entropy, "loss": losses}.items():
                logged.add(name, values)
            found |= _by_example(micro, examples)
        return [found[index] for index in range(len(examples))]

    def _passes(self, examples: Sequence[Example]) -> Iterator[MicroBatch]:
        policy, temperature = self._policy, self._objective.temperature
        longest = max((len(example.prompt_ids) for example in examples), default=0)
        budget = Budget.choose(self._config, policy.cost, policy.tuning, self._free, longest)
        recompute = budget.recompute if torch.is_grad_enabled() else lambda _: False
        if policy.fast:
            return fast_passes(policy, examples, temperature, budget.tokens, recompute, self._ranks)
        return plain_passes(policy, examples, temperature, recompute, self._ranks)

    def _compare(self, examples: Sequence[Example], logprobs: list[Tensor], gaps: Tally) -> None:
        is_fresh = [not example.is_stale for example in examples]
        sampled = sampler_logprobs(list(compress(examples, is_fresh)), self._policy.device)
        if len(sampled):
            gaps.add("gap", (torch.cat(list(compress(logprobs, is_fresh))) - sampled).abs())

    def _apply(self, step: int) -> float:
        self._policy.settle()
        norm = self._optimizer.apply(step)
        self._skips_in_a_row = 0 if math.isfinite(norm) else self._skips_in_a_row + 1
        if self._skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise TrainingError(
                f"The gradient was not finite in {MAX_SKIPS_IN_A_ROW} updates in a row, up to step "
                f"{step}, so the model no longer learns. Lower optim.lr, or try "
                "model.dtype=float32."
            )
        if self._skips_in_a_row:
            logger.warning("Step %d skipped an update whose gradient was not finite.", step)
        return norm


def _by_example(micro: MicroBatch, examples: Sequence[Example]) -> dict[int, Tensor]:
    lengths = [sum(examples[index].response_mask) for index in micro.indices]
    return dict(zip(micro.indices, micro.logprobs.detach().split(lengths), strict=True))
