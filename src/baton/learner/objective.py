"""The policy's objective, and its value on each token of an update."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from baton.algorithms.calls import Offer, call, described, names
from baton.algorithms.distillation import Distillation
from baton.algorithms.losses import VANISHING, Correction, Losses, kl
from baton.config.pickling import dumps
from baton.config.sections.algorithm import KlEstimator
from baton.device.memory import upload
from baton.errors import ConfigError
from baton.learner.heads import LogProbs
from baton.learner.metrics import MetricAccumulator
from baton.learner.micro_batch import MicroBatch, per_token, where_trained
from baton.parallel.mesh import ParallelDims
from baton.records import Example

LOSS_ARGUMENTS = ("logprobs", "old_logprobs", "advantages", "lengths", "entropy", "step")

Weights = Callable[[Tensor], Tensor]  # from the trained length of each response of an update


@dataclass(frozen=True, slots=True)
class Objective:
    """What the policy's learner minimises: each token's terms, times its response's weight."""

    loss: Callable[..., Any]  # names any of LOSS_ARGUMENTS, and with `pick` also `picked`
    weights: Weights
    temperature: float
    correction: Correction | None = None
    entropy_coef: float = 0.0
    kl_estimator: KlEstimator | None = None  # None keeps the KL out of the loss
    pick: Callable[..., Tensor] | None = None  # chooses among all the tokens of an update
    router_coef: float = 0.0  # of a mixture's balancing loss
    router_z_coef: float = 0.0
    counts_load: bool = False  # whether the experts' load decides anything but the losses
    step: int = 1  # that the loss is for
    term_weights: Weights | None = None  # in place of `weights`, for entropy, KL and teacher
    distillation: Distillation | None = None  # None keeps a teacher out of the loss

    @property
    def router_coefs(self) -> dict[str, float]:
        """Those that are not 0, by the name of their loss."""
        coefs = {"router_loss": self.router_coef, "router_z_loss": self.router_z_coef}
        return {name: coef for name, coef in coefs.items() if coef}

    @property
    def skips_zeros(self) -> bool:
        """Whether an advantage of 0 gives no gradient."""
        loss = getattr(self.loss, "func", self.loss)
        vanishes = any(loss is known for known in VANISHING)
        vanishes &= not (self.router_coefs or self.counts_load)
        return vanishes and not (self.entropy_coef or self.kl_estimator or self.distillation)

    @property
    def bypasses(self) -> bool:
        """Whether the sampler's log-probabilities serve as the old ones."""
        return bool(self.correction and self.correction.bypass)

    @property
    def normalizes(self) -> bool:
        """Whether importance weights are divided by their mean over the step."""
        correction = self.correction
        return bool(correction and correction.normalize and correction.importance != "none")

    @property
    def output_head(self) -> LogProbs:
        trains_entropy = bool(self.entropy_coef) or "entropy" in names(self.loss)
        others = self.distillation.top_k if self.distillation else 0
        return LogProbs(self.temperature, trains_entropy, others)

    def needs_model(self, example: Example) -> bool:
        """Whether the response has a gradient. Any other skips the model."""
        return example.trained > 0 and self.has_gradient(example.advantage)

    def has_gradient(self, advantage: float | Sequence[float]) -> bool:
        is_zero = not (any(advantage) if isinstance(advantage, Sequence) else advantage)
        return not (is_zero and self.skips_zeros)

    def importance_scale(
        self,
        examples: Sequence[Example],
        logprobs: Callable[[Sequence[Example]], list[Tensor]],
        ranks: ParallelDims,
    ) -> float:
        """The factor on a step's importance weights. All ranks must call this together."""
        if not (self.normalizes and (correction := self.correction)):
            return 1.0
        examples = [e for e in examples if e.sampler_logprobs and e.trained]
        found = MetricAccumulator(ranks)
        for example, own in zip(examples, logprobs(examples), strict=True):
            weights = correction.weights(*_log_ratio(own, [example]))
            found.add("weight", weights[:1] if correction.importance == "sequence" else weights)
        total = found.totals().get("weight")
        return 1 / total.mean if total and total.mean > 1e-8 else 1.0

    def token_losses(self, offer: Offer) -> Losses:
        """Call the loss, which may be a user's, and check what it returns."""
        result = call(self.loss, offer, "algorithm.loss")
        losses, numbers = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        shape = offer["logprobs"]().shape
        if not torch.is_tensor(losses) or losses.shape != shape:
            raise ConfigError(
                f"The function of algorithm.loss returned {described(losses)} for {shape[0]} "
                "tokens. Return each token's loss; algorithm.aggregation sums them."
            )
        if not losses.requires_grad:
            raise ConfigError(
                "The function of algorithm.loss returned a loss without a gradient. Compute it "
                "from logprobs, with torch's operations."
            )
        if not isinstance(numbers, Mapping) or not all(map(torch.is_tensor, numbers.values())):
            raise ConfigError(
                f"The function of algorithm.loss returned {described(numbers)} after the loss. "
                "Return the loss alone, or with a dict of tensors to log."
            )
        return losses, dict(numbers)

    def __reduce__(self) -> tuple[Any, ...]:
        """A user's loss travels as code, because its file need not be on other nodes."""
        return _load, (dumps([getattr(self, field.name) for field in fields(self)]),)


def _load(pickled: bytes) -> Objective:
    return Objective(*pickle.loads(pickled))


class MiniBatch:
    """This rank's examples of one update that have a gradient, with their responses' weights."""

    def __init__(
        self,
        objective: Objective,
        batch: Sequence[Example],
        weights: list[float],
        term_weights: list[float] | None = None,
    ) -> None:
        useful = list(map(objective.needs_model, batch))
        self.objective, self.examples = objective, list(compress(batch, useful))
        self.tokens = sum(example.trained for example in self.examples)
        self.old_logprobs: list[Tensor] | None = None  # None until the step has moved the weights
        self._weights = list(compress(weights, useful))
        pairs = compress(zip(term_weights or (), weights, strict=False), useful)
        self._term_factors = [term / weight for term, weight in pairs]
        self._picked: list[Tensor] = []

    def losses(
        self, micro: MicroBatch, kl_coef: float, importance_scale: float, routers: dict[str, Tensor]
    ) -> Losses:
        """Each token's weighted loss, and per-token metrics by their full names."""
        objective, examples, (logprobs, entropy, *_) = self.objective, micro.examples, micro.outputs
        began = micro.joined(self.old_logprobs) if self.old_logprobs else logprobs.detach()
        old = self._old(examples, began)  # in bypass, `began` has the present ones
        offer = {
            "logprobs": lambda: logprobs,
            "old_logprobs": lambda: old,
            "advantages": lambda: micro.per_token([e.advantage for e in examples]),
            "lengths": lambda: _lengths(examples, logprobs.device),
            "entropy": lambda: entropy,
            "step": lambda: objective.step,
        }
        if objective.pick:
            offer["picked"] = lambda: micro.joined(self._picked)
        losses, numbers = objective.token_losses(offer)
        weights = micro.per_token([self._weights[index] for index in micro.indices])
        metrics: dict[str, Tensor] = {}
        importance: Tensor | float = 1.0
        if objective.correction:  # a rejected token leaves every term, but only this is weighted
            importance, kept, metrics = _correct(
                objective.correction, importance_scale, began, micro
            )
            losses, weights = losses * importance, weights * kept
        factor: Tensor | float = 1.0
        if self._term_factors:
            factor = micro.per_token([self._term_factors[index] for index in micro.indices])
        if objective.entropy_coef:
            losses = losses - objective.entropy_coef * factor * entropy
        if objective.kl_estimator:
            reference = micro.per_token([e.reference_logprobs for e in examples])
            losses = losses + kl_coef * factor * kl(logprobs, reference, objective.kl_estimator)
        if distillation := objective.distillation:
            divergence = _from_teacher(distillation, micro, metrics)
            if distillation.clip and not objective.bypasses:  # there its ratio is the weight
                factor = factor * importance
            losses = losses + factor * distillation.term(divergence, logprobs, old)
        for name, terms in routers.items():
            losses, numbers[name] = losses + objective.router_coefs[name] * terms, terms
        numbers |= {"approx_kl": old - logprobs, "entropy": entropy}
        return losses * weights, metrics | {f"policy/{n}": each for n, each in numbers.items()}

    def pick_tokens(
        self, logprobs: Sequence[Tensor], ranks: ParallelDims, seed: str
    ) -> list[Tensor]:
        """Let the loss choose among the update's tokens on all ranks, which call this together.

        `logprobs` and the result, which `losses` then uses, have a tensor for each example.
        """
        assert self.objective.pick
        host, own = torch.device("cpu"), []
        for e, new, began in zip(
            self.examples, logprobs, self.old_logprobs or logprobs, strict=True
        ):
            # Ordered by content, so that a draw falls on the same token on any number of ranks.
            key = xxh3_64_intdigest(repr((e.prompt_ids, e.response_ids, e.response_mask)).encode())
            old, advantages = self._old([e], began), per_token([e.advantage], [e], host)
            own.append((key, torch.stack([new.to(host), old.to(host), advantages])))
        shares = ranks.gather(own)
        if not own:
            return []
        rows = [row for share in shares for row in share]
        order = sorted(range(len(rows)), key=lambda i: (rows[i][0], rows[i][1][2].sum()))
        new, old, advantages = torch.cat([rows[index][1] for index in order], dim=1).double()
        offer = {
            "logprobs": lambda: new,
            "old_logprobs": lambda: old,
            "advantages": lambda: advantages,
            "generator": lambda: torch.Generator().manual_seed(xxh3_64_intdigest(seed.encode())),
        }
        picked = call(self.objective.pick, offer, "algorithm.loss")
        by_row = dict(zip(order, picked.split([rows[i][1].shape[1] for i in order]), strict=True))
        first = sum(map(len, shares[: ranks.dp_rank]))
        self._picked = [by_row[first + index].to(row.device) for index, row in enumerate(logprobs)]
        return self._picked

    def _old(self, examples: Sequence[Example], began: Tensor) -> Tensor:
        """The loss's `old_logprobs`, given those of the weights that began the step."""
        old = sampler_logprobs(examples, began) if self.objective.bypasses else began
        return _where_given([example.old_logprobs for example in examples], examples, old)


def _from_teacher(
    distillation: Distillation, micro: MicroBatch, metrics: dict[str, Tensor]
) -> Tensor:
    """Each token's divergence. It adds to `metrics`."""
    own = micro.outputs[2 if distillation.top_k else 0]
    teachers = micro.per_token([example.teacher_logprobs for example in micro.examples])
    metrics["teacher/loss"] = divergence = distillation.divergence(own, teachers)
    if distillation.top_k:
        metrics["teacher/mass"] = teachers.exp().sum(-1)
        metrics["teacher/policy_mass"] = own.detach().exp().sum(-1)
    else:
        metrics["teacher/kl"] = own.detach() - teachers
    return divergence


def sampler_logprobs(examples: Sequence[Example], own: Tensor) -> Tensor:
    """The sampler's log-probabilities, and the learner's `own`, [tokens], for text not sampled."""
    values = [where_trained(e.sampler_logprobs, e) if e.sampler_logprobs else () for e in examples]
    return _where_given(values, examples, own)


def _where_given(
    values: Sequence[Sequence[float] | np.ndarray], examples: Sequence[Example], others: Tensor
) -> Tensor:
    """Each example's `values`, or its part of `others` if it has none."""
    if not any(is_given := [len(each) > 0 for each in values]):
        return others
    given = per_token([each if len(each) else 0.0 for each in values], examples, others.device)
    if all(is_given):
        return given
    return given.where(per_token(is_given, examples, others.device).bool(), others)


def _correct(
    correction: Correction, scale: float, logprobs: Tensor, micro: MicroBatch
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Each token's importance weight, whether it is kept, and metrics of both."""
    log_ratio, lengths = _log_ratio(logprobs, micro.examples)
    weights, kept = correction.weights(log_ratio, lengths), correction.kept(log_ratio, lengths)
    # Where no weights are applied, the effective sample size is that of the plain ratios.
    judged = log_ratio.clamp(-20, 20).exp() if correction.importance == "none" else weights
    numbers = {"weight": judged, "square": judged.square(), "rejected": ~kept, "kl": -log_ratio}
    weights = weights * scale
    if any(was_given := [not example.sampler_logprobs for example in micro.examples]):
        is_given = micro.per_token(was_given).bool()
        weights, kept = weights.masked_fill(is_given, 1), kept | is_given
        numbers = {name: values[~is_given] for name, values in numbers.items()}
    return weights, kept, {f"off_policy/{name}": values for name, values in numbers.items()}


def _log_ratio(logprobs: Tensor, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
    return logprobs - sampler_logprobs(examples, logprobs), _lengths(examples, logprobs.device)


def _lengths(examples: Sequence[Example], device: torch.device) -> Tensor:
    """Each sequence's trained tokens, or each episode's where its sequences stay together."""
    if any(example.joins_previous for example in examples):
        return upload(episode_lengths(examples), device, torch.long)
    return upload([example.trained for example in examples], device, torch.long)


def episode_lengths(batch: Sequence[Example]) -> list[int]:
    """The trained tokens of each episode."""
    return [e.trained + e.tokens_after for e in batch if not e.tokens_before]
