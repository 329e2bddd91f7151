"""What a pass reads from the model: log-probabilities, their energies, or a critic's values."""

from dataclasses import dataclass
from typing import Protocol

import torch.nn.functional as F
from torch import Tensor

from baton.model import Policy
from baton.model.loading import value_head

Outputs = tuple[Tensor, ...]  # each [tokens]


class OutputHead(Protocol):
    """What a pass reads from the model for the trained tokens, whose ids are `targets`."""

    def fast(self, policy: Policy, hidden: Tensor, targets: Tensor) -> Outputs:
        """From the last layer's states, [tokens, hidden]."""


@dataclass(frozen=True, slots=True)
class LogProbs:
    """Log-probabilities and entropies."""

    temperature: float
    trains_entropy: bool = False

    def fast(self, policy: Policy, hidden: Tensor, targets: Tensor) -> Outputs:
        return policy.chunked_head.logprobs(hidden, targets, self.temperature)


@dataclass(frozen=True, slots=True)
class Energies:
    """The squared norm of a log-probability's gradient on the logits: 1 - 2p + sum(p^2)."""

    temperature: float

    def fast(self, policy: Policy, hidden: Tensor, targets: Tensor) -> Outputs:
        head, temperature = policy.chunked_head, self.temperature
        chosen = head.logprobs(hidden, targets, temperature)[0].exp()
        return ((1 - 2 * chosen + head.collisions(hidden, temperature)).clamp(min=0),)


class Values:
    """A critic's value of the state in which each token was sampled."""

    def fast(self, policy: Policy, hidden: Tensor, targets: Tensor) -> Outputs:
        head = value_head(policy.model)
        bias = None if head.bias is None else head.bias.float()
        return (F.linear(hidden.float(), head.weight.float(), bias).squeeze(1),)
