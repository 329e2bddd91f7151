"""What the policy's learner and the critic's have in common: weigh, update and report."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean

import torch
from torch import Tensor

from baton.config import TrainConfig
from baton.device.hardware import release_memory
from baton.errors import TrainingError
from baton.learner.optimizer import Optimizer
from baton.learner.reader import Reader
from baton.learner.routes import Routes
from baton.learner.tally import Tally, Total
from baton.model import Policy
from baton.records import Example, Metrics

logger = logging.getLogger(__name__)

MAX_SKIPS_IN_A_ROW = 5

Weights = Callable[[Tensor], Tensor]  # from the trained length of each response of an update


class Descent:
    """One rank's. All ranks call it together, each with its share of the examples."""

    _NAME, _OPTIM = "policy", "optim"  # as the metrics and the config have them

    def __init__(
        self,
        policy: Policy,
        optimizer: Optimizer,
        config: TrainConfig,
        routes: Routes | None = None,
    ) -> None:
        self.policy, self.optimizer, self._config = policy, optimizer, config
        self._ranks = optimizer.ranks
        self.reader = Reader(policy, config, self._ranks, optimizer.gradient_bytes(), routes)
        self._skips_in_a_row = 0

    def state_dict(self) -> dict[str, int]:
        return {"skips_in_a_row": self._skips_in_a_row}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._skips_in_a_row = state["skips_in_a_row"]

    def _weigh(self, batch: Sequence[Example], weights: Weights) -> list[float]:
        """This rank's responses, against those of all ranks. An episode's sequences are one."""
        own = [e.tokens_before + sum(e.response_mask) + e.tokens_after for e in batch]
        lengths = self._episode_lengths(batch)
        by_length = dict(zip(lengths.tolist(), weights(lengths).tolist(), strict=True))
        return [by_length[length] for length in own]

    def _episode_lengths(self, batch: Sequence[Example]) -> Tensor:
        """The trained tokens of each episode of all ranks, on the host."""
        own = [sum(e.response_mask) + e.tokens_after for e in batch if not e.tokens_before]
        lengths = [length for share in self._ranks.gather(own) for length in share]
        return torch.tensor(lengths, dtype=torch.long, device="cpu")

    @contextmanager
    def _updating(self) -> Iterator[list[float]]:
        """Gives a list for the updates' norms, and frees the gradients' memory afterwards."""
        try:
            yield []
        finally:
            self._free_gradients()

    def _free_gradients(self) -> None:
        self.optimizer.end()
        release_memory(self.policy.device)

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
            logger.warning(
                "Step %d skipped an update whose gradient was not finite, for the %s.",
                *(step, self._NAME),
            )
        return norm

    def _metrics(self, step: int, logged: Tally, norms: Sequence[float]) -> Metrics:
        finite, totals = list(filter(math.isfinite, norms)), logged.totals()
        loss = totals.pop("loss", Total())
        return {f"{self._NAME}/{name}": total.mean for name, total in totals.items()} | {
            f"{self._NAME}/loss": loss.sum / len(norms),
            f"{self._OPTIM}/grad_norm": fmean(finite) if finite else math.nan,
            f"{self._OPTIM}/lr": self.optimizer.rate(step),
            f"{self._OPTIM}/updates": len(finite),
            f"{self._OPTIM}/skipped_updates": len(norms) - len(finite),
        }
