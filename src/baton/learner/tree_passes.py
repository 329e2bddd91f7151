"""The fast path's passes, each over a prefix tree."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton.learner.heads import OutputHead, Outputs
from baton.learner.micro_batch import MicroBatch, backward_zeros, target_ids
from baton.learner.packing import TokenBudget
from baton.learner.pass_plan import plan_passes
from baton.learner.routing import RoutingReplay
from baton.model import Policy
from baton.model.activations import recomputation
from baton.model.attention import AttentionMetadata
from baton.model.configs import attention_span
from baton.model.pass_images import PassImages
from baton.model.prefix_tree import PrefixTree, TreeStates, prefix_tree
from baton.parallel.mesh import ParallelDims
from baton.records import Example, Images, TokenIds


class TreePasses:
    def __init__(self, policy: Policy, ranks: ParallelDims, replay: RoutingReplay | None) -> None:
        self._policy, self._ranks, self._replay = policy, ranks, replay

    def __call__(
        self, examples: Sequence[Example], head: OutputHead, budget: TokenBudget
    ) -> Iterator[MicroBatch]:
        policy = self._policy
        filler = Example(policy.probe(), policy.probe()[:1], (1,), (0.0,), 0.0)
        span = attention_span(policy.model.config)
        # A trained tower would run again with each repeat of a prompt.
        must_share = any(e.images for e in examples) and policy.encoder.is_trained
        for packed in plan_passes(
            examples, budget, span, self._ranks.gather_in_replica, must_share
        ):
            members = [examples[index] for batch in packed.micro_batches for index in batch]
            members.sort(key=lambda example: bool(example.routes))
            # A prompt's last token predicts the first of a response, so it goes with the responses.
            routes = {example.prompt_ids[:-1]: example.routes for example in members}
            images = {example.prompt_ids[:-1]: example.images for example in members}
            prefix = None
            if packed.holds_prompts and (any(routes) or policy.is_sharded):
                with recomputation(policy.model, max(packed.recomputed)):
                    routes = routes if any(routes) else dict.fromkeys([(), filler.prompt_ids], b"")
                    prefix = _SharedPrefix(policy, routes, images, self._replay)
            for indices, share in zip(packed.micro_batches, packed.recomputed, strict=True):
                batch = [examples[index] for index in indices]
                with recomputation(policy.model, share):
                    outputs = self._tree_pass(batch or [filler], prefix if batch else None, head)
                if batch:
                    yield MicroBatch(indices, batch, outputs)
                else:
                    backward_zeros(outputs[0])
            if prefix:
                prefix.backward()

    def _tree_pass(
        self, batch: Sequence[Example], prefix: "_SharedPrefix | None", head: OutputHead
    ) -> Outputs:
        policy = self._policy
        if prefix:
            tree, metadata = prefix.branch(batch)
        else:
            tree = prefix_tree([e.prompt_ids + e.response_ids[:-1] for e in batch], policy.device)
            recurrence = TreeStates(policy.kernels, tree).recurrence
            metadata = AttentionMetadata(policy.kernels.tree(tree.runs), recurrence=recurrence)
        predictors = [
            nodes[-len(example.response_ids) :][np.array(example.response_mask, bool)]
            for nodes, example in zip(tree.nodes, batch, strict=True)
        ]
        if self._replay:
            starts = [len(e.prompt_ids) - 1 if prefix else 0 for e in batch]
            paths = list(zip(tree.nodes, [e.routes for e in batch], starts, strict=True))
            metadata = replace(metadata, route=self._replay.for_pass(len(tree.tokens), paths))
        metadata = _with_images(metadata, policy, tree, [e.images for e in batch])
        states = policy.hidden(tree.tokens, tree.positions, metadata)
        rows, targets = np.concatenate(predictors), target_ids(batch, head, policy.device)
        return policy.read(partial(head.fast, policy), states, len(tree.tokens), rows, targets)


def _with_images(
    metadata: AttentionMetadata, policy: Policy, tree: PrefixTree, images: Sequence[Images]
) -> AttentionMetadata:
    """`images` has those of each of the tree's sequences."""
    if not any(images):
        return metadata
    by_run = [images[index] for index in tree.order]
    return replace(metadata, images=PassImages(policy.encoder, tree.runs, by_run))


class _SharedPrefix:
    """Prompts that pass through the model once, for several micro-batches to attend to.

    Those see detached float32 copies of the keys, values and recurrent states, whose gradients add
    up until `backward` sends the sum through the prompts.
    """

    def __init__(
        self,
        policy: Policy,
        routes: dict[TokenIds, bytes],
        images: dict[TokenIds, Images],
        replay: RoutingReplay | None,
    ) -> None:
        """`routes` has each prefix, with the sampler's choices of experts for it."""
        prefixes = sorted(routes)
        self._device, self._kernels = policy.device, policy.kernels
        self._states: dict[int, tuple[Tensor, ...]] = {}
        tree = prefix_tree(prefixes, policy.device)
        self._paths = dict(zip(prefixes, tree.nodes, strict=True))
        self._size = len(tree.tokens)
        states = self._states  # a closure over `self` would make a cycle through the graph

        def record(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            states.setdefault(layer, (key, value))  # a recomputed layer comes by again
            return key, value

        paths = [(nodes, routes[prefix], 0) for prefix, nodes in self._paths.items()]
        route = replay.for_pass(self._size, paths) if replay else None
        self._ends = TreeStates(policy.kernels, tree, [int(n[-1]) for n in tree.nodes if len(n)])
        recurrence, self._ends.recurrence = self._ends.recurrence, None
        metadata = AttentionMetadata(
            policy.kernels.tree(tree.runs), record, route, None, recurrence
        )
        metadata = _with_images(metadata, policy, tree, [images.get(p, ()) for p in prefixes])
        output = policy.hidden(tree.tokens, tree.positions, metadata)
        # FSDP2 gathers a layer for backward when its output gets a gradient, if only of zeros.
        self._output = output if policy.is_sharded and output.requires_grad else None
        states |= {layer: (pool,) for layer, pool in self._ends.pools.items()}
        self._copies = {
            layer: [part.detach().float().requires_grad_(part.requires_grad) for part in pair]
            for layer, pair in states.items()
        }
        self._ends.pools |= {layer: self._copies[layer][0] for layer in self._ends.pools}

    def branch(self, batch: Sequence[Example]) -> tuple[PrefixTree, AttentionMetadata]:
        tree = prefix_tree(
            [example.prompt_ids[-1:] + example.response_ids[:-1] for example in batch],
            self._device,
            [self._paths[example.prompt_ids[:-1]] for example in batch],
            self._size,
        )
        attend, states = (
            self._kernels.tree(tree.runs),
            TreeStates(self._kernels, tree, (), self._ends),
        )
        return tree, AttentionMetadata(attend, self._join, recurrence=states.recurrence)

    def backward(self) -> None:
        pairs = [
            (state, copy.grad.to(state.dtype))
            for layer, copies in self._copies.items()
            for state, copy in zip(self._states[layer], copies, strict=True)
            if copy.grad is not None
        ]
        if self._output is not None:
            pairs.append((self._output, torch.zeros_like(self._output)))
        if pairs:
            torch.autograd.backward([state for state, _ in pairs], [grad for _, grad in pairs])
        self._output = None
        self._states.clear()
        self._copies.clear()
        self._ends.pools.clear()

    def _join(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        held_key, held_value = (copy.to(key.dtype) for copy in self._copies[layer])
        return torch.cat([held_key, key]), torch.cat([held_value, value])
