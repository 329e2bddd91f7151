"""An engine's choices of experts, in the layout of `Completion.routes`."""

from collections.abc import Sequence

import numpy as np
import torch

from baton.errors import TrainingError
from baton.model.routing import ROUTE_DTYPE

_FIX = "Remove train.replay_routing, or set rollout.engine=native."


def routes_of(choices: np.ndarray | None, passed: int, layers: Sequence[int]) -> bytes:
    """From the engine's [tokens, layers, k], in which a layer without a router has zeros."""
    if choices is None or len(choices) != passed:
        told = 0 if choices is None else len(choices)
        raise TrainingError(
            f"The engine told its choices of experts for {told} of {passed} tokens. {_FIX}"
        )
    own = choices[:, list(layers)].astype(np.int32)
    # A kernel that routes by itself leaves the zeros.
    if (own[..., :1] == own[..., 1:]).any():
        raise TrainingError(
            f"The engine told one expert twice for a token, so its kernels record none. {_FIX}"
        )
    return torch.from_numpy(own).to(ROUTE_DTYPE).numpy().tobytes()
