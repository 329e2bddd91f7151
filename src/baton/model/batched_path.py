"""The batched path, where a pass is a batch of rows through the model's own forward, and its probe.

Rows are padded on the right, with ordinary tokens and no mask. A causal model cannot see those,
whatever it does with positions, windows or a recurrent state.
"""

import inspect
import logging
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from baton.device.memory import upload
from baton.model.batched_images import row_inputs
from baton.model.own_scans import speed_up_scans
from baton.records import Images, TokenIds

logger = logging.getLogger(__name__)

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")  # among a model's arguments
_COPIES, _LENGTH = 6, 48  # of a row of one token, which overfills any expert that has a capacity


def cache_argument(model: Any) -> str:
    named = inspect.signature(model.forward).parameters
    return next((name for name in CACHE_NAMES if name in named), "past_key_values")


def padded_states(
    policy: Any, sequences: Sequence[TokenIds], images: Sequence[Images] = ()
) -> Tensor:
    """What the head reads, [sequences, tokens of the longest, hidden]."""
    ids = padded_ids(policy, sequences)
    with row_inputs(policy, ids, images) as inputs:
        return policy.split.states(policy.model, ids, **inputs.arguments)


def padded_ids(policy: Any, sequences: Sequence[TokenIds], least: int = 1) -> Tensor:
    ids = np.full((len(sequences), max(least, *map(len, sequences))), policy.probe()[0])
    for row, sequence in zip(ids, sequences, strict=True):
        row[: len(sequence)] = sequence
    return upload(ids, policy.device, torch.long)


@torch.no_grad()
def try_own_scans(policy: Any) -> bool:
    """Speed up the model's recurrent layers, unless that changes its logits."""
    tokens = policy.probe(*range(3, 60, 3))
    expected = policy.compared(tokens)
    # Another version of transformers may call its functions in other ways.
    failures = suppress(TypeError, ValueError, IndexError, RuntimeError)
    with speed_up_scans(policy.model, policy.kernels) as undo, failures:
        if policy.agree(policy.compared(tokens), expected):
            undo.pop_all()
            return True
    logger.info("The model's recurrent layers stay as transformers has them, which is slower.")
    return False


def expert_without_gradient(policy: Any) -> str | None:
    """One that the model runs under `no_grad`, as some mixtures' own code does in `eval` mode."""
    experts = {each: name for name, each in policy.model.named_modules() if ".experts." in name}
    found = []

    def note(expert: Any, _: Any) -> None:
        if not torch.is_grad_enabled():
            found.append(experts[expert])

    with ExitStack() as hooks, torch.enable_grad(), saved_tensors_hooks(lambda _: 0, torch.empty):
        for expert in experts:
            hooks.enter_context(expert.register_forward_pre_hook(note))
        if experts:
            policy.compared(policy.probe())
    return next(iter(found), None)


@torch.no_grad()
def why_not_batched(policy: Any) -> str | None:
    """None if each row of a batch has the logits that it has alone."""
    if not policy.split.module:
        return "its head cannot be run apart from its layers, so it holds a sequence's whole logits"
    crowding, short = policy.probe()[:1] * _LENGTH, policy.probe(3, 11, 4, 9, 1)

    def ending(states: Tensor, tokens: TokenIds) -> Tensor:
        states = states[len(tokens) - len(short) : len(tokens)]
        return states if policy.is_critic else policy.chunked_head.logits(states)

    alone = [ending(padded_states(policy, [row])[0], row) for row in (crowding, short)]
    try:
        first, *_, last, padded = padded_states(policy, [*[crowding] * _COPIES, short])
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model's own code may raise anything
        return f"a batch failed with {error!r}"
    first, last = ending(first, crowding), ending(last, crowding)
    # Equal rows of one batch are rounded alike, so even bfloat16 leaves little between them.
    if not policy.agree(last, alone[0]) or policy.gap(first, last) > 0.02:
        return "a sequence's logits depend on the others in its batch"
    if not policy.agree(ending(padded, short), alone[1]):
        return "a sequence's logits depend on the length of its batch"
    return None
