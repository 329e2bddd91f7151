"""Compare the sampler's log-probabilities with the learner's, before the weights move."""

import torch

from baton.errors import TrainingError
from baton.learner.tally import Total
from baton.records import Metrics

# Rounding gives a mean gap near 1e-5 in float32 and near 2e-2 in bfloat16. The limit is on the
# mean, because one token can be far off for no fault, as when two experts tie.
_LIMITS = {torch.float32: 1e-3, torch.bfloat16: 0.15}


def check_gap(gaps: Total, dtype: torch.dtype, limit: float | None, step: int) -> Metrics:
    """Return the gap's metrics, or raise TrainingError if it is more than rounding."""
    limit = limit or _LIMITS[dtype]
    mean, largest = gaps.mean, gaps.max
    # A NaN is the learner's, and passes: its gradient is NaN as well, so that update is skipped.
    if mean > limit:
        name = str(dtype).removeprefix("torch.")
        raise TrainingError(
            f"At step {step} the log-probability gap between sampler and learner is {mean:.3g} on "
            f"average and {largest:.3g} at most, where {name} explains up to {limit:g}. The "
            "responses do not come from the policy in training, so the run stopped before this "
            "update. Likely causes:\n"
            "- The sampler holds older weights, or a cache that older weights filled.\n"
            "- The model's output depends on chance, or on the length or batch around a token.\n"
            "- The model is too sensitive for bfloat16, above all at a low temperature: try "
            "model.dtype=float32.\n"
            "If you know the cause and accept it, raise train.max_logprob_gap."
        )
    return {"logprob_gap/mean": mean, "logprob_gap/max": largest}
