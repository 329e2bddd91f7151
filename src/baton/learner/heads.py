"""What a pass reads from the model: log-probabilities, their energies, or a critic's values."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.model import Policy
from baton.model.head import LMHead, joined, slices
from baton.model.loading import value_head

Outputs = tuple[Tensor, ...]  # each [tokens], or [tokens, k]


class OutputHead(Protocol):
    """What a pass reads from the model for the trained tokens, whose ids are `targets`."""

    def fast(self, policy: Policy, hidden: Tensor, targets: Tensor) -> Outputs:
        """From the last layer's states, [tokens, hidden]."""


@dataclass(frozen=True, slots=True)
class LogProbs:
    """Log-probabilities and entropies."""

    temperature: float
    trains_entropy: bool = False
    others: int = 0  # the examples' `teacher_ids`, whose log-probabilities are a third output

    def fast(self, policy: Policy, hidden: Tensor, targets: Tensor) -> Outputs:
        found, entropy = policy.chunked_head.logprobs(hidden, targets, self.temperature)
        return (found[:, 0], entropy, found[:, 1:]) if self.others else (found, entropy)


@dataclass(frozen=True, slots=True)
class Likeliest:
    """The log-probabilities and ids of the `count` likeliest among the first `vocab_size` tokens.

    A teacher may have more embeddings than the policy.
    """

    temperature: float
    count: int
    vocab_size: int

    def fast(self, policy: Policy, hidden: Tensor, targets: Tensor) -> Outputs:
        head = policy.chunked_head
        group, first = (head.group, head.first) if isinstance(head, LMHead) else (None, 0)

        def likeliest(rows: slice) -> Outputs:
            logits = head.logits(hidden[rows], self.temperature)
            shared = logits[:, : max(self.vocab_size - first, 0)]
            if shared.shape[1] < self.count:  # this rank's part of the vocabulary is that small
                shared = F.pad(shared, (0, self.count - shared.shape[1]), value=-math.inf)
            return *shared.topk(self.count), logits.logsumexp(-1, keepdim=True)

        chunks = slices(len(hidden), policy.vocab_size, policy.tuning.head_chunk // 2)
        best, ids, log_sum = joined(likeliest, chunks or [slice(0, 0)])
        if group:
            log_sum = group.all_gather(log_sum).logsumexp(0)
            best, ids = (torch.cat([*group.all_gather(each)], 1) for each in (best, ids + first))
            best, places = best.topk(self.count)
            ids = ids.gather(1, places)
        return best - log_sum, ids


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
