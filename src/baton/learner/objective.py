"""What the policy's learner minimises."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from baton.algorithms.calls import Offer, call, described
from baton.algorithms.correction import Correction
from baton.algorithms.losses import VANISHING, Losses
from baton.config.pickling import dumps
from baton.config.schema import KlEstimator
from baton.errors import ConfigError
from baton.learner.descent import Weights
from baton.records import Example

LOSS_ARGUMENTS = ("logprobs", "old_logprobs", "advantages", "lengths", "entropy")


@dataclass(frozen=True, slots=True)
class Objective:
    """The loss is the sum over tokens of their terms, times their response's weight."""

    loss: Callable[..., Any]  # names any of LOSS_ARGUMENTS, and with `pick` also `picked`
    weights: Weights
    temperature: float
    correction: Correction | None = None
    entropy_coef: float = 0.0
    kl_estimator: KlEstimator | None = None  # None keeps the KL out of the loss
    pick: Callable[..., Tensor] | None = None  # chooses among all the tokens of an update

    @property
    def skips_zeros(self) -> bool:
        """Whether an advantage of 0 gives no gradient."""
        loss = getattr(self.loss, "func", self.loss)
        vanishes = any(loss is known for known in VANISHING)
        return vanishes and not (self.entropy_coef or self.kl_estimator)

    def needs_model(self, example: Example) -> bool:
        """A response without a gradient skips the model."""
        advantage = example.advantage
        is_zero = not (any(advantage) if isinstance(advantage, tuple) else advantage)
        return any(example.response_mask) and not (is_zero and self.skips_zeros)

    def token_losses(self, offer: Offer) -> Losses:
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
