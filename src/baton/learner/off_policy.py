"""Apply a correction to a step's micro-batches, and describe what it did."""

from collections.abc import Callable, Sequence
from itertools import compress

import torch
from torch import Tensor

from baton.algorithms.correction import Correction
from baton.device.upload import upload
from baton.learner.tally import Tally
from baton.model.ranks import Ranks
from baton.records import Example, Metrics


def sampler_logprobs(examples: Sequence[Example], device: torch.device) -> Tensor:
    values = [p for e in examples for p in compress(e.sampler_logprobs, e.response_mask)]
    return upload(values, device, torch.float32)


class OffPolicy:
    def __init__(
        self,
        correction: Correction,
        ranks: Ranks,
        examples: Sequence[Example],
        logprobs: Callable[[Sequence[Example]], list[Tensor]],
    ) -> None:
        """`examples` are this rank's of the whole step. All ranks must call this together."""
        self._correction, self._tally, self._scale = correction, Tally(ranks), 1.0
        if correction.normalize and correction.importance != "none":
            tally, examples = Tally(ranks), [e for e in examples if any(e.response_mask)]
            for example, own in zip(examples, logprobs(examples), strict=True):
                weights = correction.weights(*_log_ratio(own, [example]))
                tally.add("weight", weights[:1] if correction.importance == "sequence" else weights)
            total = tally.totals().get("weight")
            self._scale = 1 / total.mean if total and total.mean > 1e-8 else 1.0

    def factors(self, logprobs: Tensor, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
        """Each token's importance weight, and whether it is kept. `logprobs` carry no gradient."""
        correction, (log_ratio, lengths) = self._correction, _log_ratio(logprobs, examples)
        weights, kept = correction.weights(log_ratio, lengths), correction.kept(log_ratio, lengths)
        # Where no weights are applied, the effective sample size is that of the plain ratios.
        judged = log_ratio.clamp(-20, 20).exp() if correction.importance == "none" else weights
        numbers = {"weight": judged, "square": judged.square(), "rejected": ~kept, "kl": -log_ratio}
        for name, values in numbers.items():
            self._tally.add(name, values)
        return weights * self._scale, kept

    def metrics(self) -> Metrics:
        means = {name: total.mean for name, total in self._tally.totals().items()}
        if means:
            square = means.pop("square")
            means["ess"] = means["weight"] ** 2 / square if square else 0.0
        return {f"off_policy/{name}": value for name, value in means.items()}


def _log_ratio(logprobs: Tensor, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
    lengths = upload([sum(e.response_mask) for e in examples], logprobs.device, torch.long)
    return logprobs - sampler_logprobs(examples, logprobs.device), lengths
