"""What a pass reads from the model: log-probabilities, their energies, or a critic's values."""

from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.model import Policy
from baton.model.loading import value_head

Outputs = tuple[Tensor, ...]  # each [tokens]


class OutputHead(Protocol):
    """What a pass reads from the model for the trained tokens, whose ids are `targets`."""

    def fast(self, policy: Policy, hidden: Tensor, targets: Tensor) -> Outputs:
        """From the last layer's states, [tokens, hidden]."""

    def plain(self, logits: Tensor, targets: Tensor) -> Outputs:
        """From the model's own logits, [tokens, vocabulary] in float32."""


@dataclass(frozen=True, slots=True)
class LogProbs:
    """Log-probabilities and entropies."""

    temperature: float
    trains_entropy: bool = False

    def fast(self, policy: Policy, hidden: Tensor, targets: Tensor) -> Outputs:
        return policy.head.logprobs(hidden, targets, self.temperature)

    def plain(self, logits: Tensor, targets: Tensor) -> Outputs:
        logprobs = (logits / self.temperature).log_softmax(-1)
        every = logprobs if self.trains_entropy else logprobs.detach()
        every = every.clamp(min=-1e4)  # a token that is ruled out would give 0 times infinity
        probs = every.exp()
        total = probs.detach().sum(-1)  # over 1 on a CPU, whose softmax loses small terms
        chosen, entropy = logprobs.gather(1, targets[:, None]).squeeze(1), -(probs * every).sum(-1)
        return chosen - total.log(), entropy / total + total.log()


@dataclass(frozen=True, slots=True)
class Energies:
    """The squared norm of a log-probability's gradient on the logits: 1 - 2p + sum(p^2)."""

    temperature: float

    def fast(self, policy: Policy, hidden: Tensor, targets: Tensor) -> Outputs:
        head, temperature = policy.head, self.temperature
        chosen = head.logprobs(hidden, targets, temperature)[0].exp()
        return ((1 - 2 * chosen + head.collisions(hidden, temperature)).clamp(min=0),)

    def plain(self, logits: Tensor, targets: Tensor) -> Outputs:
        errors = (logits / self.temperature).softmax(-1)
        errors /= errors.sum(-1, keepdim=True).detach()
        errors[torch.arange(len(targets), device=targets.device), targets] -= 1
        return (errors.square_().sum(-1),)


class Values:
    """A critic's value of the state in which each token was sampled."""

    def fast(self, policy: Policy, hidden: Tensor, targets: Tensor) -> Outputs:
        head = value_head(policy.model)
        bias = None if head.bias is None else head.bias.float()
        return (F.linear(hidden.float(), head.weight.float(), bias).squeeze(1),)

    def plain(self, logits: Tensor, targets: Tensor) -> Outputs:
        return (logits.squeeze(1),)
