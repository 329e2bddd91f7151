"""The divergence from a teacher on each token, and the term that it adds to the loss."""

from dataclasses import dataclass
from typing import Literal, Self

from torch import Tensor

from baton.algorithms.losses import kl, ppo
from baton.config import AlgorithmConfig
from baton.config.sections.algorithm import KlEstimator

_DUAL_CLIP = 3.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Distillation:
    """The config's `algorithm.teacher_` keys."""

    coef: float
    estimator: KlEstimator | Literal["top_k"]
    top_k: int  # 0 with an estimator that reads the sampled token alone
    min_logprob: float | None
    clamp: float | None
    clip: tuple[float, float] | None  # None where the divergence is itself the term
    temperature: float | None

    @classmethod
    def of(cls, config: AlgorithmConfig) -> Self:
        return cls(
            coef=config.teacher_coef,
            estimator=config.teacher_estimator,
            top_k=config.teacher_top_k if config.teacher_estimator == "top_k" else 0,
            min_logprob=config.teacher_min_logprob,
            clamp=config.teacher_clamp,
            clip=config.teacher_clip if config.teacher_in == "policy_gradient" else None,
            temperature=config.teacher_temperature,
        )

    def divergence(self, own: Tensor, teachers: Tensor) -> Tensor:
        """From both models' log-probabilities: [tokens], or of the teacher's best [tokens, k]."""
        if self.estimator != "top_k":
            found = kl(own, teachers, self.estimator)
        else:
            # A token that is ruled out would give 0 times infinity.
            own, teachers = (each.clamp(min=self.min_logprob or -1e30) for each in (own, teachers))
            # Neither side sums to 1, so the sum can be below 0.
            found = (teachers.exp() * (teachers - own)).sum(-1).clamp(min=0)
        return found if self.clamp is None else found.clamp(-self.clamp, self.clamp)

    def term(self, divergence: Tensor, logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
        if self.clip is None:
            return self.coef * divergence
        low, high = self.clip
        advantages = -divergence.detach()
        losses, _ = ppo(
            logprobs, old_logprobs, advantages, clip_low=low, clip_high=high, dual_clip=_DUAL_CLIP
        )
        return self.coef * losses
