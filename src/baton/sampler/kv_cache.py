"""The KV cache of the native sampler, and the state of the sequences that occupy it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.attention import KeyPath, Run
from baton.attention.recurrent.interface import DISCARDED, ZEROS
from baton.model.routing import ROUTE_DTYPE
from baton.records import Images, Request, keyed
from baton.sampler.radix_tree import Node, RadixTree
from baton.sampler.state_cache import StateCache

PAGE = 16  # slots that a response takes at a time
_HEADROOM = 12  # admission leaves one part in so many to the responses that are running


@dataclass(eq=False, slots=True)
class SequenceState:
    """A request, and its response so far."""

    request: Request
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    draft: list[int] = field(default_factory=list)  # guessed next tokens, in the present pass
    queued_row: int = -1  # of its next token among draws that the host has not read yet
    routes: bytes = b""  # from before a pause

    @property
    def drawn(self) -> int:
        """The number of its tokens, with a queued one."""
        return len(self.tokens) + (self.queued_row >= 0)

    @property
    def stem(self) -> int:
        """The length of what it shares with its group, which is the prompt before any turn."""
        return len(self.request.prompt_ids) - self.request.sampled

    def context(self) -> np.ndarray:
        """Its tokens so far, with each image's key for that image's."""
        prompt = keyed(self.request.prompt_ids, self.request.images)
        return np.array([*prompt, *self.tokens], np.int64)


@dataclass(eq=False, slots=True)
class Allocation:
    """A running sequence's slots."""

    path: KeyPath  # as long as the sequence may become, and valid up to `held`
    held: int
    node: Node  # the end of the context that it came with, whose slots are the tree's
    shared: int  # slots that its group has in common
    table_row: int
    in_table: int = 0  # slots that the block table has been told
    state: int = DISCARDED  # the slot of its recurrent state
    passed: int = 0  # tokens that have gone into that state
    shift: int = 0  # what its images add to the position of each new token

    @property
    def group(self) -> int:
        return int(self.path[self.shared - 1])


class Span(NamedTuple):
    """Tokens of a context to fill in, and the slots of their sequence up to the last one."""

    tokens: np.ndarray
    path: KeyPath
    states: tuple[int, int] = (ZEROS, DISCARDED)  # the slots that recurrent layers read and write
    images: Images = ()  # of the whole sequence

    @property
    def run(self) -> Run:
        return Run(self.path, len(self.tokens))


class Row(NamedTuple):
    """One token to decode. If it is still queued, `token` is a stand-in."""

    slots: Allocation
    position: int
    token: int
    queued_row: int = -1


class KVCache:
    """A fixed number of one-token slots, for at most so many sequences at once."""

    def __init__(self, slots: int, sequences: int, states: int = 0) -> None:
        """A hybrid also has so many recurrent `states`."""
        # The last slot, and the block table's last row, take what padding writes.
        self.slots = self.spare_slot = max(slots - 1, 0)
        self.spare_row = sequences
        self._states: dict[int, tuple[Tensor, Tensor]] = {}
        self.recurrent = StateCache(states) if states else None
        self._routes: Tensor | None = None  # [slots, routers, k]
        self.clear()

    def clear(self) -> None:
        """Forget every token, but keep the memory."""
        self._tree = RadixTree(self.slots)
        if self.recurrent:
            self.recurrent.clear()
        self._free_rows = list(range(self.spare_row))[::-1]
        self._growth = 0  # slots that the running sequences may yet take

    def allocate(
        self, context: np.ndarray, shared: int, most: int
    ) -> tuple[Allocation, int] | None:
        """Slots for a context that may grow to `most` tokens, or None while there is no room.

        Also returns how many of its tokens another sequence fills or has filled.
        """
        if not self._free_rows or (self.recurrent and not self.recurrent.has_room):
            return None
        tree, held = self._tree, min(len(context) + PAGE, most)
        known = tree.match(tree.root, context)
        tree.use(known)
        is_alone = len(self._free_rows) == self.spare_row
        headroom = 0 if is_alone else min(self.slots // _HEADROOM, self._growth + most - held)
        if held - known.end + headroom > tree.available:
            tree.leave(known)
            return None
        path = np.empty(most, np.int32)
        for node in known.lineage():
            path[node.start : node.end] = node.slots
        path[known.end : held] = tree.take(held - known.end)
        node = tree.add(known, context[known.end :], path[known.end : len(context)])
        tree.use(node)
        tree.leave(known)
        self._growth += most - held
        own = Allocation(path, held, node, shared, self._free_rows.pop(), passed=len(context))
        if self.recurrent:
            own.state = self.recurrent.admit(known, node)
        return own, known.end

    def grow(self, own: Allocation, length: int) -> bool:
        """Take pages until it has slots for `length` tokens, unless the cache is full."""
        if min(length, len(own.path)) <= own.held:
            return True
        count = min(max(length, own.held + PAGE), len(own.path)) - own.held
        if count > self._tree.available:
            return False
        own.path[own.held : own.held + count] = self._tree.take(count)
        own.held += count
        self._growth -= count
        return True

    def release(self, own: Allocation, kept: Sequence[int] | np.ndarray = ()) -> None:
        """The context that it came with stays for others, until the room is needed.

        So do the tokens `kept`, which follow that context and have passed through the model.
        """
        tree, start, tokens = self._tree, own.node.end, np.array(kept, np.int64)
        known, end = tree.match(own.node, tokens), start + len(tokens)
        last = tree.add(known, tokens[known.end - start :], own.path[known.end : end])
        if self.recurrent:
            self.recurrent.release(own.state, last if end == own.passed else None, own.shared)
        tree.give_back(own.path[end : own.held])
        tree.give_back(own.path[start : known.end])  # a sibling has sampled the same
        tree.leave(own.node)
        self._free_rows.append(own.table_row)
        self._growth -= len(own.path) - own.held

    def write(self, slots: Tensor, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store a layer's new keys and values, [tokens, heads, size], and return all by slot."""
        keys, values = self.states(layer, key, value)
        keys.index_copy_(0, slots, key)
        return keys, values if values is keys else values.index_copy_(0, slots, value)

    def states(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's keys and values by slot, each like one of those given. A latent is both."""
        if layer not in self._states:
            keys = key.new_empty(self.slots + 1, *key.shape[1:])
            self._states[layer] = keys, keys if value is key else torch.empty_like(keys)
        return self._states[layer]

    def write_route(
        self, slots: Tensor, shape: tuple[int, int], router: int, choices: Tensor
    ) -> Tensor:
        if self._routes is None:
            self._routes = choices.new_empty(self.slots + 1, *shape, dtype=ROUTE_DTYPE)
        self._routes[:, router].index_copy_(0, slots, choices.to(ROUTE_DTYPE))
        return choices

    def routes(self, path: KeyPath) -> bytes:
        if self._routes is None:
            return b""
        own = self._routes.index_select(0, torch.as_tensor(path, device=self._routes.device))
        return own.cpu().numpy().tobytes()
