"""The KV cache of the native sampler, and the state of the sequences that occupy it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from baton.model.attention import KeyPath
from baton.model.policy import ROUTE_DTYPE
from baton.records import Request, TokenIds

_ROOT = -1
# New tokens, and the slots of their sequence up to the last one.
Span = tuple[Sequence[int], KeyPath]


@dataclass(eq=False, slots=True)
class SequenceState:
    """A request, and its response so far."""

    request: Request
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    draft: list[int] = field(default_factory=list)  # guessed next tokens, in the present pass

    @property
    def stem(self) -> int:
        """The length of what it shares with its group, which is the prompt before any turn."""
        return len(self.request.prompt_ids) - self.request.sampled

    @property
    def branch(self) -> int:
        """The length of the rest."""
        return self.request.sampled + len(self.tokens)


def last_token(seq: SequenceState, path: KeyPath) -> Span:
    """The last token and its draft. The right token replaces what a wrong guess has cached."""
    return [seq.tokens[-1], *seq.draft], path[: seq.stem + seq.branch + len(seq.draft)]


class KVCache:
    """A fixed number of one-token slots, in which prompts share their prefixes."""

    def __init__(self, slots: int) -> None:
        # The last slot takes what padding writes.
        self.slots = self.spare_slot = max(slots - 1, 0)
        self._states: dict[int, tuple[Tensor, Tensor]] = {}
        self._routes: Tensor | None = None  # [slots, routers, k]
        self.clear()

    def clear(self) -> None:
        """Forget every token, but keep the memory."""
        self._users = np.zeros(self.slots, np.int32)
        self._children: dict[tuple[int, int], int] = {}  # (slot, next token) to that token's slot
        # The host commits a page when it is first written, so freed slots go out before new ones.
        self._freed: list[int] = []
        self._untouched = 0

    def reserve(self, prompt: TokenIds, extra: int) -> tuple[KeyPath, int] | None:
        """Slots for a prompt and `extra` further tokens, or None while there is no room.

        Also returns how many of the prompt's tokens an earlier request fills or has filled.
        """
        known: list[int] = []
        slot: int | None = _ROOT
        for token in prompt:
            if slot is None or (slot := self._children.get((slot, token))) is None:
                break
            known.append(slot)
        self._users[known] += 1
        fresh = self._take(len(prompt) - len(known) + extra)
        if fresh is None:
            self._users[known] -= 1
            return None
        self._users[fresh] += 1
        path = known + fresh
        for position in range(len(known), len(prompt)):
            parent = path[position - 1] if position else _ROOT
            self._children[parent, prompt[position]] = path[position]
        return np.array(path), len(known)

    def release(self, path: KeyPath, prompt_length: int, kept: Sequence[int] = ()) -> None:
        """End one request. Its prompt stays for later ones, until the room is needed.

        So do the tokens `kept`, which follow the prompt and have passed through the model.
        """
        self._users[path] -= 1
        parent, *own = path[prompt_length - 1 :].tolist()
        for token, slot in zip(kept, own, strict=False):
            parent = self._children.setdefault((parent, token), slot)
            if parent != slot:  # a sibling has sampled the same
                self._freed.append(slot)
        self._freed += own[len(kept) :]

    def write(self, slots: Tensor, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store a layer's new keys and values, [tokens, heads, size], and return all by slot."""
        keys, values = self.states(layer, key, value)
        return keys.index_copy_(0, slots, key), values.index_copy_(0, slots, value)

    def states(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's keys and values by slot, each like one of those given."""
        if layer not in self._states:
            self._states[layer] = (
                key.new_empty(self.slots + 1, *key.shape[1:]),
                value.new_empty(self.slots + 1, *value.shape[1:]),
            )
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

    def _take(self, count: int) -> list[int] | None:
        if count > len(self._freed) + self.slots - self._untouched:
            if count > self.slots - np.count_nonzero(self._users):
                return None
            self._evict()
        keep = max(len(self._freed) - count, 0)
        taken = self._freed[keep:]
        del self._freed[keep:]
        start, self._untouched = self._untouched, self._untouched + count - len(taken)
        return taken + list(range(start, self._untouched))

    def _evict(self) -> None:
        """Forget the prompts that nobody uses. A used slot's ancestors are all used too."""
        self._freed += [slot for slot in self._children.values() if not self._users[slot]]
        self._children = {edge: slot for edge, slot in self._children.items() if self._users[slot]}
