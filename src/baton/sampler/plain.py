"""The native sampler's last resort: one sequence at a time."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from baton.device.kernels import attention_kernels
from baton.model import Policy
from baton.model.architectures import INEXACT_CACHES
from baton.sampler.kv_cache import SequenceState
from baton.sampler.runners import Advance

logger = logging.getLogger(__name__)


_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class PlainRunner:
    """Advances one sequence at a time, through transformers' own forward pass."""

    runs_ahead = False

    def __init__(self, policy: Policy) -> None:
        self._policy, self._use_cache = policy, _cache_is_exact(policy)
        self._seq: SequenceState | None = None
        self._cache: dict[str, Any] = {}

    def admit(self, seq: SequenceState) -> bool:
        if self._seq is None:
            self._seq = seq
        return self._seq is seq

    def grow(self) -> bool:
        return True

    def pause(self) -> SequenceState:
        raise AssertionError("transformers' own cache is never full")

    def advance(self, queued: Tensor | None) -> Advance | None:
        assert self._seq is not None
        tokens = (*self._seq.request.prompt_ids, *self._seq.tokens)
        if self._use_cache:
            logits, self._cache = _cached_logits(self._policy, tokens, self._cache)
        else:
            logits = self._policy.plain_logits(tokens)[-1]
        return [self._seq], logits.float()[None]

    def routes(self, seq: SequenceState) -> bytes:
        return b""

    def release(self, seq: SequenceState) -> None:
        self.reset()

    def reset(self) -> None:
        self._seq, self._cache = None, {}


@torch.no_grad()
def _cache_is_exact(policy: Policy) -> bool:
    """Whether decoding with the model's own cache gives the logits of a whole pass."""
    if policy.model.config.model_type in INEXACT_CACHES:
        return False
    tokens = policy.probe(3, 11, 4, 9)
    expected = policy.plain_logits(tokens)
    cache: dict[str, Any] = {}
    try:
        for length in range(3, len(tokens) + 1):
            logits, cache = _cached_logits(policy, tokens[:length], cache)
            if not cache or not policy.agree(logits, expected[length - 1]):
                break
        else:
            return True
    except Exception as error:  # any failure means the same: do without the cache
        logger.debug("The model's cache failed: %r", error)
    logger.info("The model's own cache is not usable, so each token reruns its whole sequence.")
    return False


def _cached_logits(
    policy: Policy, tokens: Sequence[int], cache: dict[str, Any]
) -> tuple[Tensor, dict[str, Any]]:
    ids = torch.tensor([tokens], device=policy.device)
    with attention_kernels():
        output = policy.model(input_ids=ids[:, -1:] if cache else ids, use_cache=True, **cache)
    names = [name for name in _CACHE_NAMES if name in output]  # an old name may linger beside a new
    return output.logits[0, -1], {name: output[name] for name in names[:1]}
