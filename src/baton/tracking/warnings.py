"""Signs, in a run's metrics, that it is not doing what its user wants."""

import logging
from collections.abc import Sequence

from baton.records import Metrics

logger = logging.getLogger(__name__)

PATIENCE = 5


def warn_if_not_learning(history: Sequence[Metrics], steps: int) -> None:
    """Warn when `PATIENCE` steps in a row had no gradient, and at the end if none ever had."""
    idle = 0
    while idle < len(history) and history[-1 - idle].get("tokens/trained") == 0:
        idle += 1
    if idle in (PATIENCE, steps):
        last = history[-1]
        logger.warning(
            "In the last %d steps no group's rewards differed, so nothing was learnt. The mean "
            "reward is %.3g, and %.0f%% of responses are cut off at rollout.max_response_tokens. "
            "Read some in rollouts/, and check that the reward can tell them apart.",
            idle,
            last["reward/mean"],
            100 * last["response/cut_off"],
        )
