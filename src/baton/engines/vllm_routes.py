"""vLLM's choices of experts, in the layout of `Completion.routes`."""

from collections.abc import Sequence

import numpy as np
import torch

from baton.errors import TrainingError
from baton.model.routing import ROUTE_DTYPE


def routes_of(choices: np.ndarray | None, passed: int, layers: Sequence[int]) -> bytes:
    """From vLLM's [tokens, layers, k], in which a layer without a router has zeros."""
    if choices is None or len(choices) != passed:
        raise TrainingError(
            f"vLLM told its choices of experts for {0 if choices is None else len(choices)} of "
            f"{passed} tokens. Remove train.replay_routing, or set rollout.engine=native."
        )
    own = torch.from_numpy(choices[:, list(layers)].astype(np.int32))
    return own.to(ROUTE_DTYPE).numpy().tobytes()
