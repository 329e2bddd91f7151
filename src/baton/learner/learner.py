"""Turn a step's examples into updates of the policy."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from baton.algorithms.calls import names
from baton.algorithms.kl import kl
from baton.config import TrainConfig
from baton.device.upload import upload
from baton.learner.descent import Descent, Weights
from baton.learner.objective import Objective
from baton.learner.off_policy import OffPolicy, sampler_logprobs
from baton.learner.optimizer import Optimizer
from baton.learner.passes import MicroBatch
from baton.learner.picking import pick_tokens
from baton.learner.reader import by_example, per_token
from baton.learner.readouts import LogProbs
from baton.learner.routes import Routes
from baton.learner.self_check import check_gap
from baton.learner.tally import Tally, Total
from baton.model import Policy
from baton.records import Example, Metrics


@dataclass(slots=True)
class _Update:
    examples: list[Example]
    weights: list[float]
    old_logprobs: list[Tensor] | None = None  # None while the weights are those that began the step
    picked: list[Tensor] | None = None


@dataclass(frozen=True, slots=True)
class StepState:
    logged: Tally
    gaps: Tally
    off_policy: OffPolicy | None
    kl_coef: float


class Learner(Descent):
    def __init__(
        self, policy: Policy, optimizer: Optimizer, objective: Objective, config: TrainConfig
    ) -> None:
        self._routes = Routes(policy, config.replay_routing) if policy.routers else None
        super().__init__(policy, optimizer, config, self._routes)
        self._objective = objective
        self._bypasses = bool(objective.correction and objective.correction.bypass)
        trains_entropy = bool(objective.entropy_coef) or "entropy" in names(objective.loss)
        self._readout = LogProbs(objective.temperature, trains_entropy)

    def step(
        self,
        step: int,
        batches: Sequence[Sequence[Example]],
        witnesses: Sequence[Example] = (),
        kl_coef: float = 0.0,
    ) -> Metrics:
        """One update for each of `batches`, in each epoch. `witnesses` serve the self-check."""
        updates, examples = list(map(self._select, batches)), [e for b in batches for e in b]
        state, trained = self._new_state(examples, kl_coef), self._trained(updates)
        # The first update's own forward pass gives its old log-probabilities.
        for update in [] if self._bypasses else updates[1:]:
            update.old_logprobs = self.logprobs(update.examples)
            self._compare(update.examples, update.old_logprobs, state.gaps)
        if witnesses or not trained:
            self._witness(witnesses, examples, state.gaps)

        metrics: Metrics = {}
        with self._updating() as norms:
            for update in updates * self._config.epochs_per_step:
                self._pick(update, f"{self._config.seed}/{step}/{len(norms)}")
                if norms:
                    self._accumulate(update, state)
                else:
                    self._accumulate_first(update, state)
                    metrics = self._checked_first(state, step)
                norms.append(self._apply(step))
        return metrics | self._step_metrics(step, state, norms, trained)

    def check(
        self, step: int, batches: Sequence[Sequence[Example]], witnesses: Sequence[Example]
    ) -> Metrics:
        """The self-check alone, for a step that leaves the policy as it is."""
        gaps = Tally(self._ranks)
        self._witness(witnesses, [e for batch in batches for e in batch], gaps)
        return self._checked(gaps, step)

    def logprobs(self, examples: Sequence[Example]) -> list[Tensor]:
        """Each example's log-probabilities, on its tokens with mask 1."""
        return self.reader.read(examples, self._readout)

    def _new_state(self, examples: Sequence[Example], kl_coef: float) -> StepState:
        ranks, correction = self._ranks, self._objective.correction
        off_policy = OffPolicy(correction, ranks, examples, self.logprobs) if correction else None
        return StepState(Tally(ranks), Tally(ranks), off_policy, kl_coef)

    def _trained(self, updates: Sequence[_Update]) -> int:
        own = sum(sum(e.response_mask) for update in updates for e in update.examples)
        return sum(self._ranks.gather(own))

    def _step_metrics(
        self, step: int, state: StepState, norms: Sequence[float], trained: int
    ) -> Metrics:
        metrics = state.off_policy.metrics() if state.off_policy else {}
        return metrics | self._metrics(step, state.logged, norms) | {"tokens/trained": trained}

    def _select(self, batch: Sequence[Example], weigh: Weights | None = None) -> _Update:
        """Weigh the responses of all ranks, then keep this rank's that have a gradient."""
        weights = self._weigh(batch, weigh or self._objective.weights)
        useful = list(map(self._objective.needs_model, batch))
        return _Update(list(compress(batch, useful)), list(compress(weights, useful)))

    def _pick(self, update: _Update, seed: str) -> None:
        if pick := self._objective.pick:
            examples, now = update.examples, self.logprobs(update.examples)
            old = update.old_logprobs or now
            if self._bypasses:
                old = [sampler_logprobs([e], self.policy.device) for e in examples]
            update.picked = pick_tokens(pick, examples, now, old, self._ranks, seed)

    def _accumulate_first(self, update: _Update, state: StepState) -> None:
        """The weights are still those that began the step, so its passes serve the checks too."""
        with self._routes.counting() if self._routes else nullcontext():
            logprobs = self._accumulate(update, state)
        self._compare(update.examples, logprobs, state.gaps)
        update.old_logprobs = None if self._bypasses else logprobs

    def _checked_first(self, state: StepState, step: int) -> Metrics:
        metrics = self._checked(state.gaps, step)
        return metrics | (self._routes.metrics(self._ranks) if self._routes else {})

    def _accumulate(self, update: _Update, state: StepState) -> list[Tensor]:
        """Leave the update's gradient with the optimizer, and return its log-probabilities."""
        self.optimizer.begin()
        found: dict[int, Tensor] = {}
        for micro in self.reader.passes(update.examples, self._readout):
            losses, numbers = self._losses(micro, update, state)
            losses.sum().backward()
            for name, values in {**numbers, "loss": losses}.items():
                state.logged.add(name, values)
            found |= by_example(micro, update.examples)
        return [found[index] for index in range(len(update.examples))]

    def _losses(
        self, micro: MicroBatch, update: _Update, state: StepState
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Each token's weighted loss, and numbers to log."""
        objective, device, (logprobs, entropy) = self._objective, self.policy.device, micro.outputs
        these = [update.examples[index] for index in micro.indices]

        def joined(rows: list[Tensor] | None) -> Tensor:
            return (
                logprobs.detach() if rows is None else torch.cat([rows[i] for i in micro.indices])
            )

        began = joined(update.old_logprobs)  # in bypass, the present ones
        old = sampler_logprobs(these, device) if self._bypasses else began
        losses, numbers = objective.token_losses(
            {
                "logprobs": lambda: logprobs,
                "old_logprobs": lambda: old,
                "advantages": lambda: per_token([e.advantage for e in these], these, device),
                "lengths": lambda: upload(
                    [sum(e.response_mask) for e in these], device, torch.long
                ),
                "entropy": lambda: entropy,
                **({"picked": lambda: joined(update.picked)} if objective.pick else {}),
            }
        )
        weights = per_token([update.weights[index] for index in micro.indices], these, device)
        if state.off_policy:  # a rejected token leaves every term, but only this one is weighted
            importance, kept = state.off_policy.factors(began, these)
            losses, weights = losses * importance, weights * kept
        if objective.entropy_coef:
            losses = losses - objective.entropy_coef * entropy
        if objective.kl_estimator:
            reference = per_token([e.reference_logprobs for e in these], these, device)
            losses = losses + state.kl_coef * kl(logprobs, reference, objective.kl_estimator)
        return losses * weights, numbers | {"approx_kl": old - logprobs, "entropy": entropy}

    def _witness(self, witnesses: Sequence[Example], others: list[Example], gaps: Tally) -> None:
        """Where there are no witnesses, one response is checked."""
        witnesses = witnesses or [e for e in others if any(e.response_mask)][:1]
        self._compare(witnesses, self.logprobs(witnesses), gaps)

    def _compare(self, examples: Sequence[Example], logprobs: list[Tensor], gaps: Tally) -> None:
        is_fresh = [not example.is_stale for example in examples]
        sampled = sampler_logprobs(list(compress(examples, is_fresh)), self.policy.device)
        if len(sampled):
            gaps.add("gap", (torch.cat(list(compress(logprobs, is_fresh))) - sampled).abs())

    def _checked(self, gaps: Tally, step: int) -> Metrics:
        gap = gaps.totals().get("gap", Total())
        return check_gap(gap, self.policy.dtype, self._config.max_logprob_gap, step)
