"""Notice that rented capacity is about to end."""

import os
import time

_MLP = "MLP_CURRENT_CAPACITY_BLOCK_EXPIRATION_TIMESTAMP"
_SAGEMAKER = "SAGEMAKER_CURRENT_CAPACITY_BLOCK_EXPIRATION_TIMESTAMP"


def should_save_ckpt_esi(
    max_steps_duration: float, save_ckpt_duration: float = 60, redundant_time: float = 0
) -> bool:
    """Whether the capacity block ends within the sum of these seconds.

    The two variables differ at the edges, as they do in verl.
    """
    needed = max_steps_duration + save_ckpt_duration + redundant_time
    if text := os.environ.get(_MLP):
        try:
            return max_steps_duration > 0 and 0 < float(text) - time.time() <= needed
        except ValueError:
            return False
    if text := os.environ.get(_SAGEMAKER):
        try:
            return int(text) - time.time() < needed
        except ValueError:
            raise ValueError(
                f"{_SAGEMAKER} is {text!r}. Set it to whole seconds since 1970, or unset it."
            ) from None
    return False
