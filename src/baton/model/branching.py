"""Train several responses after one pass of their prompt, through the model's own cache."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache

from baton.device.memory import upload
from baton.model.architectures import INEXACT_CACHES
from baton.model.batched_images import row_inputs
from baton.model.batched_path import cache_argument, padded_ids
from baton.records import Images, TokenIds

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Branching:
    """How a model takes the cache, which carries the responses' gradient back to the prompt."""

    argument: str
    takes_mask: bool

    def states(
        self, policy: Any, prompt: TokenIds, rows: Sequence[TokenIds], images: Images = ()
    ) -> Tensor:
        """What the head reads, [rows, 1 + tokens of the longest, hidden], from the prompt's end."""
        last, cache, shift = self.stem(policy, prompt, len(rows), images)
        return torch.cat([last, self.branches(policy, len(prompt), rows, cache, shift)], 1)

    def stem(
        self, policy: Any, prompt: TokenIds, rows: int, images: Images = ()
    ) -> tuple[Tensor, DynamicCache, int]:
        """Also gives what the images add to the later tokens' positions."""
        cache, ids = DynamicCache(config=policy.model.config), upload([prompt], policy.device)
        with row_inputs(policy, ids, [images]) as inputs:
            given = inputs.arguments | {self.argument: cache}
            states = policy.split.states(policy.model, ids, use_cache=True, **given)
        cache.reorder_cache(ids.new_zeros(rows))
        return states[:, -1:].expand(rows, -1, -1), cache, inputs.shifts[0]

    def branches(
        self, policy: Any, start: int, rows: Sequence[TokenIds], cache: Any, shift: int = 0
    ) -> Tensor:
        # A single token would take the way of decoding, which need not have a gradient.
        ids = padded_ids(policy, rows, least=2)
        positions = torch.arange(start, start + ids.shape[1], device=ids.device) + shift
        mask = ids.new_ones(len(ids), start + ids.shape[1]) if self.takes_mask else None
        inputs = {"position_ids": positions.expand_as(ids), "attention_mask": mask}
        inputs[self.argument] = cache
        return policy.split.states(policy.model, ids, use_cache=True, **inputs)


def find_branching(policy: Any) -> Branching | None:
    """Only for transformers' own models, which the tests compare at length."""
    model = policy.model
    is_known = type(model).__module__.startswith("transformers.")
    if not is_known or model.config.model_type in INEXACT_CACHES:
        return None
    for way in (Branching(cache_argument(model), takes_mask) for takes_mask in (True, False)):
        try:
            if _is_exact(policy, way):
                return way
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # any failure means the same: repeat the prompts
            logger.debug("The model cannot go on from its cache: %r", error)
    return None


def _is_exact(policy: Any, way: Branching) -> bool:
    """No backward pass runs, as a sharded model has one layer's weights at a time."""
    prompt, rows = policy.probe(*range(3, 30, 3)), [policy.probe(4, 1, 8), policy.probe(2, 6, 5)]
    saved: list[tuple[Tensor, int]] = []

    def save(tensor: Tensor) -> None:
        if tensor.grad_fn:
            saved.append((tensor, tensor._version))

    embedding = policy.model.get_input_embeddings()
    with (
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(save, lambda _: torch.empty(0)),
        embedding.register_forward_hook(lambda *call: call[2].detach().requires_grad_().clone()),
    ):
        _, cache, _ = way.stem(policy, prompt, len(rows))
        layers = [
            {p.grad_fn for p in tree_leaves(vars(layer)) if isinstance(p, Tensor) and p.ndim}
            for layer in cache.layers
        ]
        found = way.branches(policy, len(prompt), rows, cache)
    is_overwritten = any(tensor._version != version for tensor, version in saved)
    saved.clear()
    # Rounding could hide a state that is ignored or kept elsewhere. No value shows a detached one.
    visited = _graph(found)
    if is_overwritten or not layers or not all(each and each <= visited for each in layers):
        return False
    with torch.no_grad():
        whole = policy.split.states(policy.model, padded_ids(policy, [prompt + r for r in rows]))
        both = [each.flatten(0, 1) for each in (found, whole[:, len(prompt) :])]
        gap = policy.gap(*(both if policy.is_critic else map(policy.chunked_head.logits, both)))
    return gap < (2e-5 if policy.dtype == torch.float32 else 0.05)


def _graph(output: Tensor) -> set[Any]:
    """The nodes that a backward pass would visit."""
    nodes, unseen = set(), [output.grad_fn]
    while unseen:
        if (node := unseen.pop()) and node not in nodes:
            nodes.add(node)
            unseen += [source for source, _ in node.next_functions]
    return nodes
