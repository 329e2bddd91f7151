"""What the loop tells its observers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from baton.records import Metrics, Rollout


@dataclass(frozen=True, slots=True)
class StepReport:
    """One without metrics brings an early batch of a long validation, so that none is held."""

    step: int  # 0 is the validation before training
    metrics: Metrics
    rollouts: Sequence[Rollout]
    validation: Sequence[Rollout]


Observer = Callable[[StepReport], None]
