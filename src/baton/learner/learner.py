"""The learners, which turn examples into updates of the policy and of a critic.

Each rank has its own. All ranks call a method together, each with its share of the examples.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import compress
from statistics import fmean

import torch
from torch import Tensor

from baton.algorithms.losses import value_loss
from baton.config import TrainConfig
from baton.device.memory import release_memory
from baton.errors import BatonError, ConfigError, TrainingError
from baton.learner.forward import ForwardRunner
from baton.learner.heads import LogProbs, Values
from baton.learner.metrics import MetricAccumulator, Total, check_gap
from baton.learner.micro_batch import backward_zeros
from baton.learner.objective import MiniBatch, Objective, Weights, episode_lengths, sampler_logprobs
from baton.learner.optimizer import ExactSum, Optimizer
from baton.learner.routing import RoutingReplay
from baton.model import Policy
from baton.records import Example, Metrics

logger = logging.getLogger(__name__)

MAX_SKIPS_IN_A_ROW = 5
_NO_GAP = {"logprob_gap/mean": 0.0, "logprob_gap/max": 0.0}

Batches = Sequence[Sequence[Example]]


class BaseLearner:
    """What the policy's learner and the critic's have in common: weigh, update and report."""

    _NAME, _OPTIM = "policy", "optim"  # as the metrics and the config have them

    def __init__(
        self,
        policy: Policy,
        optimizer: Optimizer,
        config: TrainConfig,
        replay: RoutingReplay | None = None,
    ) -> None:
        if policy.untrainable_expert:
            raise ConfigError(
                f"The {self._NAME}'s own code runs {policy.untrainable_expert} without a gradient, "
                "so training would be wrong. Remove model.trust_remote_code if transformers knows "
                "this model, or remove torch.no_grad from its experts in a copy of its code."
            )
        self.policy, self.optimizer, self._config = policy, optimizer, config
        self._ranks = optimizer.ranks
        self.reader = ForwardRunner(policy, config, self._ranks, optimizer.gradient_bytes(), replay)
        self._skips_in_a_row = 0

    def state_dict(self) -> dict[str, int]:
        return {"skips_in_a_row": self._skips_in_a_row}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._skips_in_a_row = state["skips_in_a_row"]

    def drop_gradient(self) -> None:
        """Discard the gradient, and free its memory."""
        self.optimizer.end()
        release_memory(self.policy.device)

    def _weigh(self, batch: Sequence[Example], weights: Weights) -> list[float]:
        """This rank's responses, against those of all ranks. An episode's sequences are one."""
        lengths = self._of_all_ranks(episode_lengths(batch))
        by_length = dict(zip(lengths.tolist(), weights(lengths).tolist(), strict=True))
        return [by_length[e.tokens_before + e.trained + e.tokens_after] for e in batch]

    def _of_all_ranks(self, own: list[int]) -> Tensor:
        numbers = [number for share in self._ranks.gather(own) for number in share]
        return torch.tensor(numbers, dtype=torch.long, device="cpu")

    def _apply(self, step: int) -> float:
        self.policy.settle()
        norm = self.optimizer.apply(step)
        self._skips_in_a_row = 0 if math.isfinite(norm) else self._skips_in_a_row + 1
        if self._skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise TrainingError(
                f"The gradient was not finite in {MAX_SKIPS_IN_A_ROW} updates in a row, up to step "
                f"{step}, so the {self._NAME} no longer learns. Lower {self._OPTIM}.lr, or try "
                "model.dtype=float32."
            )
        if self._skips_in_a_row:
            text = "Step %d skipped an update whose gradient was not finite, for the %s."
            logger.warning(text, step, self._NAME)
        return norm

    def _metrics(self, step: int, logged: MetricAccumulator, norms: Sequence[float]) -> Metrics:
        finite, totals = list(filter(math.isfinite, norms)), logged.totals()
        loss = totals.pop(f"{self._NAME}/loss", Total())
        return {name: total.mean for name, total in totals.items()} | {
            f"{self._NAME}/loss": loss.sum / len(norms),
            f"{self._OPTIM}/grad_norm": fmean(finite) if finite else math.nan,
            f"{self._OPTIM}/lr": self.optimizer.rate(step),
            f"{self._OPTIM}/updates": len(finite),
            f"{self._OPTIM}/skipped_updates": len(norms) - len(finite),
        }


@dataclass(slots=True)
class _Accumulation:
    """What one rank knows of the examples in a step's gradient."""

    logged: MetricAccumulator
    gaps: MetricAccumulator
    weights: Weights
    lengths: list[int] = field(default_factory=list)  # of the episodes, for the denominator
    trained: int = 0  # tokens that went through the model
    fallback: tuple[Sequence[Example], float | None] = ((), None)  # to probe, at what temperature
    exact_sum: ExactSum | None = None

    def relative_weights(self, lengths: Tensor) -> Tensor:
        """As multiples of a one-token response's weight, which cancels the update's denominator."""
        weights = self.weights(torch.cat([lengths.new_ones(1), lengths]))
        return weights[1:] / weights[0]


class Learner(BaseLearner):
    """The policy's learner: a whole `step`, or calls of `forward_backward` and an `optim_step`."""

    def __init__(
        self, policy: Policy, optimizer: Optimizer, objective: Objective, config: TrainConfig
    ) -> None:
        keys = [f"{name}_coef" for name in objective.router_coefs]
        keys += filter(
            vars(config).get, ("replay_routing", "replay_own_routing", "router_bias_rate")
        )
        # On the batched path it costs the sharing of prompts, which metrics alone are not worth.
        watches = policy.routers and (policy.fast or keys)
        self._replay = RoutingReplay(policy, config.replay_routing) if watches else None
        super().__init__(policy, optimizer, config, self._replay)
        self._objective = objective
        if keys and not self._replay:
            cause = f": {policy.reason}" if policy.reason else ""
            raise ConfigError(
                f"train.{keys[0]} is set, but the model is not a mixture of experts that takes the "
                f"fast path{cause}. Remove it."
            )
        self._pending: _Accumulation | None = None  # since the first `forward_backward`

    @property
    def has_gradient(self) -> bool:
        """Whether `forward_backward` has made one, so that `step` needs no pass."""
        return self._pending is not None

    def step(
        self,
        step: int,
        batches: Batches,
        probe_samples: Sequence[Example] = (),
        kl_coef: float = 0.0,
    ) -> Metrics:
        """One update for each of `batches`, in each epoch. `probe_samples` serve the gap check.

        After `forward_backward` it applies that gradient, with the denominator of the only batch.
        Each of the batch's examples that has a gradient must then have been in one of those calls.
        """
        if self._pending:
            assert len(batches) == 1 and not probe_samples
            self._pending.lengths = episode_lengths(batches[0])
            return _NO_GAP | self.optim_step(step)
        objective, ranks = replace(self._objective, step=step), self._ranks
        state = self._new_accumulation(objective)
        has_later_updates = len(batches) * self._config.epochs_per_step > 1
        if self._replay and self._config.replay_own_routing and has_later_updates:
            batches = self._replay.with_own_choices(batches)
        examples = [example for batch in batches for example in batch]
        updates = [self._mini_batch(objective, batch) for batch in batches]
        scale = objective.importance_scale(examples, self.logprobs, ranks)
        trained = sum(ranks.gather(sum(update.tokens for update in updates)))
        # The first update's own forward pass gives its old log-probabilities.
        for update in [] if objective.bypasses else updates[1:]:
            update.old_logprobs = self.logprobs(update.examples)
            self._compare(update.examples, update.old_logprobs, state.gaps)
        if probe_samples or not trained:
            self._probe(state.gaps, probe_samples or _one_fresh(examples))

        metrics: Metrics = {}
        norms: list[float] = []
        try:
            for update in updates * self._config.epochs_per_step:
                if objective.pick:
                    seed = f"{self._config.seed}/{step}/{len(norms)}"
                    update.pick_tokens(self.logprobs(update.examples), ranks, seed)
                self.optimizer.begin()
                if norms:
                    self._backward(update, state, kl_coef, scale)
                else:
                    self._first_backward(update, state, kl_coef, scale)
                    metrics = self._checked(state.gaps, step)
                norms.append(self._apply(step))
            return _NO_GAP | metrics | self._step_metrics(step, state, norms, trained)
        finally:
            self.drop_gradient()

    def check(self, step: int, batches: Batches, probe_samples: Sequence[Example]) -> Metrics:
        """The gap check alone, for a step that leaves the policy as it is."""
        gaps = MetricAccumulator(self._ranks)
        self._probe(gaps, probe_samples or _one_fresh([e for batch in batches for e in batch]))
        return _NO_GAP | self._checked(gaps, step)

    def forward_backward(
        self,
        examples: Sequence[Example],
        objective: Objective | None = None,
        kl_coef: float = 0.0,
        *,
        any_order: bool = False,
    ) -> None:
        """Add whole episodes to the gradient. If that fails, the whole gradient is dropped.

        `objective` replaces the learner's own, and a step's first decides the aggregation. With
        `any_order` the sum is kept in float64, and has the same bits in any order of the calls.
        """
        objective = objective or self._objective
        assert not (objective.pick or objective.term_weights)  # both need the whole update
        try:
            if objective.normalizes:
                raise ConfigError(
                    "algorithm.importance_normalize needs all of an update's responses at once, "
                    "and forward_backward takes them in parts. Remove it."
                )
            state = self._resume_accumulation(objective)
            if any_order and not state.exact_sum:
                state.exact_sum = ExactSum(self.optimizer.masters, self.policy.tuning.softmax_block)
                state.exact_sum.add()  # the calls so far
            if state.exact_sum:
                self.optimizer.begin()
            update = MiniBatch(objective, examples, self._weigh(examples, state.relative_weights))
            self._first_backward(update, state, kl_coef)
            self.policy.settle()
            if state.exact_sum:
                state.exact_sum.add()
        except BaseException:
            self.policy.reset_passes()
            self.drop_gradient()
            raise
        state.lengths += episode_lengths(examples)
        state.trained += update.tokens
        if not state.fallback[0]:
            state.fallback = _one_fresh(examples), objective.temperature

    def optim_step(self, step: int, lr: float | None = None) -> Metrics:
        """Check the gap, divide the gradient by the denominator of all its examples, and update.

        `lr` replaces the schedule's. If the check fails, the gradient is dropped.
        """
        state, self.optimizer.fixed_lr = self._resume_accumulation(self._objective), lr
        try:
            lengths, scale = self._of_all_ranks(state.lengths), 1.0
            if relative := state.relative_weights(lengths).sum():
                scale = (state.weights(lengths).sum() / relative).item()
            if not (trained := sum(self._ranks.gather(state.trained))):
                self._probe(state.gaps, *state.fallback)
            metrics = self._checked(state.gaps, step)
            if state.exact_sum:
                state.exact_sum.move_to_gradients(scale)
            else:
                self.optimizer.scale_gradient(scale)
            metrics |= self._step_metrics(step, state, [self._apply(step)], trained)
            return metrics | {"policy/loss": metrics["policy/loss"] * scale}
        finally:
            self.optimizer.fixed_lr = None
            self.drop_gradient()

    def drop_gradient(self) -> None:
        self._pending = None
        if self._replay:
            self._replay.clear()
        super().drop_gradient()

    def logprobs(
        self, examples: Sequence[Example], temperature: float | None = None
    ) -> list[Tensor]:
        """Each example's log-probabilities, [its tokens with mask 1]."""
        return self.reader.read(examples, LogProbs(temperature or self._objective.temperature))

    def _mini_batch(self, objective: Objective, batch: Sequence[Example]) -> MiniBatch:
        of_terms = self._weigh(batch, objective.term_weights) if objective.term_weights else None
        return MiniBatch(objective, batch, self._weigh(batch, objective.weights), of_terms)

    def _apply(self, step: int) -> float:
        norm = super()._apply(step)
        if self._replay and (rate := self._config.router_bias_rate):
            self._replay.move_biases(self._ranks, rate * math.isfinite(norm))
        return norm

    def _new_accumulation(self, objective: Objective) -> _Accumulation:
        ranks = self._ranks
        return _Accumulation(MetricAccumulator(ranks), MetricAccumulator(ranks), objective.weights)

    def _resume_accumulation(self, objective: Objective) -> _Accumulation:
        if not self._pending:
            self.optimizer.begin()
            self._pending = self._new_accumulation(objective)
        return self._pending

    def _first_backward(
        self, update: MiniBatch, state: _Accumulation, kl_coef: float, scale: float = 1.0
    ) -> None:
        """The weights are still those that began the step, so these passes serve the checks too."""
        with self._replay.counting() if self._replay else nullcontext():
            logprobs = self._backward(update, state, kl_coef, scale)
        self._compare(update.examples, logprobs, state.gaps)
        update.old_logprobs = None if update.objective.bypasses else logprobs

    def _backward(
        self, update: MiniBatch, state: _Accumulation, kl_coef: float, scale: float
    ) -> list[Tensor]:
        """Add the update's gradient to the optimizer's, and return its log-probabilities."""
        found: dict[int, Tensor] = {}
        failure = None
        if self._replay:
            self._replay.losses = list(update.objective.router_coefs)
        for micro in self.reader.passes(update.examples, update.objective.output_head):
            routers = self._replay.count_load(micro) if self._replay else {}
            try:
                losses, numbers = update.losses(micro, kl_coef, scale, routers)
            except BatonError as error:
                if self._ranks.size == 1:
                    raise
                # A user's loss may fail on this rank alone, while the others wait for its passes.
                failure = failure or error
                backward_zeros(micro.outputs[0])
                continue
            losses.sum().backward()
            for name, values in {**numbers, "policy/loss": losses}.items():
                state.logged.add(name, values)
            found |= micro.by_example()
        if failures := list(filter(None, self._ranks.gather_all(failure))):
            raise failure or failures[0]
        return [found[index] for index in range(len(update.examples))]

    def _probe(
        self, gaps: MetricAccumulator, examples: Sequence[Example], temperature: float | None = None
    ) -> None:
        self._compare(examples, self.logprobs(examples, temperature), gaps)

    def _compare(
        self, examples: Sequence[Example], logprobs: list[Tensor], gaps: MetricAccumulator
    ) -> None:
        is_fresh = list(map(_is_fresh, examples))
        if any(is_fresh):
            own = torch.cat(list(compress(logprobs, is_fresh)))
            gaps.add("gap", (own - sampler_logprobs(list(compress(examples, is_fresh)), own)).abs())

    def _checked(self, gaps: MetricAccumulator, step: int) -> Metrics:
        """How the sampler's log-probabilities and choices of experts differ from the learner's."""
        gap, limit = gaps.totals().get("gap"), self._config.max_logprob_gap
        metrics = check_gap(gap, self.policy.dtype, limit, step) if gap else {}
        return metrics | (self._replay.metrics(self._ranks) if self._replay else {})

    def _step_metrics(
        self, step: int, state: _Accumulation, norms: Sequence[float], trained: int
    ) -> Metrics:
        metrics = self._metrics(step, state.logged, norms)
        if (square := metrics.pop("off_policy/square", None)) is not None:
            metrics["off_policy/ess"] = (
                metrics["off_policy/weight"] ** 2 / square if square else 0.0
            )
        if self._replay:
            metrics |= self._replay.load_metrics(self._ranks, self._config.max_expert_metrics)
        return metrics | {"tokens/trained": trained}


class Critic(BaseLearner):
    """A value model's learner, which teaches it the returns."""

    _NAME = _OPTIM = "critic"

    def __init__(
        self,
        model: Policy,
        optimizer: Optimizer,
        weights: Weights,
        clip: float | None,
        config: TrainConfig,
    ) -> None:
        super().__init__(model, optimizer, config)
        self._weights, self._clip = weights, clip

    def step(self, step: int, batches: Batches) -> Metrics:
        """One update for each of `batches`, in each epoch."""
        batches = [[e for e in batch if e.trained] for batch in batches]
        updates = [(batch, self._weigh(batch, self._weights)) for batch in batches]
        logged, norms = MetricAccumulator(self._ranks), []
        try:
            for examples, weights in updates * self._config.epochs_per_step:
                self.optimizer.begin()
                self._backward(examples, weights, logged)
                norms.append(self._apply(step))
        finally:
            self.drop_gradient()
        return self._metrics(step, logged, norms)

    def _backward(
        self, examples: Sequence[Example], weights: list[float], logged: MetricAccumulator
    ) -> None:
        for micro in self.reader.passes(examples, Values()):
            old = micro.per_token([e.values for e in micro.examples])
            returns = micro.per_token([e.returns for e in micro.examples])
            losses, numbers = value_loss(micro.outputs[0], old, returns, clip=self._clip)
            losses = losses * micro.per_token([weights[index] for index in micro.indices])
            losses.sum().backward()
            for name, values in {**numbers, "loss": losses}.items():
                logged.add(f"critic/{name}", values)


def _is_fresh(example: Example) -> bool:
    """Whether the learner's weights sampled it, so that both should agree on it."""
    return bool(example.sampler_logprobs) and not example.is_stale and example.trained > 0


def _one_fresh(examples: Sequence[Example]) -> list[Example]:
    return list(filter(_is_fresh, examples))[:1]
