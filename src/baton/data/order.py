"""The order in which training visits a fixed set of rows, with or without a curriculum."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from baton.records import Draw, Prompt

# The epochs that a prompt misses after one, two, and more groups of equal rewards in a row.
_WAITS = (0, 3, 7, 15)


class Outcome(NamedTuple):
    """How a drawn prompt has fared."""

    rewards: list[float]  # of the responses that have one
    has_spread: bool  # whether there was something to learn from them


class Epochs:
    """A prompt source that visits each of its prompts once an epoch."""

    def __init__(self, prompts: Sequence[Prompt], seed: int, shuffle: bool) -> None:
        self._prompts, self._seed, self._shuffle, self._position = prompts, seed, shuffle, 0

    def draw(self, count: int) -> list[Draw]:
        start, self._position = self._position, self._position + count
        return draws(self._prompts, start, count, seed=self._seed, shuffle=self._shuffle)

    def hear(self, draw: Draw, outcome: Outcome, step: int) -> None:
        pass

    def state(self, ahead: Sequence[Draw]) -> dict[str, Any]:
        named = [[draw.prompt.index, draw.epoch] for draw in ahead]
        return {"position": self._position, "ahead": named}

    def restore(self, state: dict[str, Any]) -> list[Draw]:
        self._position, ahead = state.get("position", 0), state.get("ahead", ())
        known = {prompt.index: prompt for prompt in self._prompts} if ahead else {}
        return [Draw(known[index], epoch) for index, epoch in ahead if index in known]


class Curriculum(Epochs):
    """Epochs in which a prompt waits longer after each group of equal rewards."""

    def __init__(self, prompts: Sequence[Prompt], seed: int, shuffle: bool) -> None:
        super().__init__(prompts, seed, shuffle)
        self._places = {prompt.index: place for place, prompt in enumerate(prompts)}
        self._streaks = bytearray(len(prompts))
        self._waits = bytearray(len(prompts))  # visits that each has yet to miss

    @property
    def waiting(self) -> int:
        """The prompts whose latest group had equal rewards."""
        return len(self._streaks) - self._streaks.count(0)

    def draw(self, count: int) -> list[Draw]:
        found: list[Draw] = []
        while missing := count - len(found):
            for draw in super().draw(missing):
                if self._waits[place := self._places[draw.prompt.index]]:
                    self._waits[place] -= 1
                else:
                    found.append(draw)
        return found

    def hear(self, draw: Draw, outcome: Outcome, step: int) -> None:
        if outcome.has_spread or len(outcome.rewards) > 1:  # or else outages have hidden it
            place = self._places[draw.prompt.index]
            streak = 0 if outcome.has_spread else min(self._streaks[place] + 1, len(_WAITS) - 1)
            self._streaks[place], self._waits[place] = streak, _WAITS[streak]

    def state(self, ahead: Sequence[Draw]) -> dict[str, Any]:
        own = {"streaks": bytes(self._streaks), "waits": bytes(self._waits)}
        return super().state(ahead) | own

    def restore(self, state: dict[str, Any]) -> list[Draw]:
        size = len(self._prompts)
        fits = len(state.get("waits", ())) == size  # the data may have changed since
        self._streaks, self._waits = (
            bytearray(state[name] if fits else size) for name in ("streaks", "waits")
        )
        return super().restore(state)


def draws(
    prompts: Sequence[Prompt], start: int, count: int, *, seed: int, shuffle: bool
) -> list[Draw]:
    """The prompts at the positions that `visits` gives."""
    order = visits(len(prompts), start, count, seed=seed, shuffle=shuffle)
    return [Draw(prompts[index], epoch) for epoch, index in order]


def visits(
    size: int, start: int, count: int, *, seed: int, shuffle: bool
) -> Iterator[tuple[int, int]]:
    """The epoch and the row at positions `start` to `start + count` of an endless stream.

    The result depends on the arguments alone, so a position is all that a resumed run needs.
    """
    for position in range(start, start + count):
        epoch, offset = divmod(position, size)
        yield epoch, _permutation(size, seed, epoch)[offset] if shuffle else offset


@lru_cache(maxsize=4)
def _permutation(size: int, seed: int, epoch: int) -> tuple[int, ...]:
    # A hash is fixed by its specification, where a library's shuffle may change with its version.
    def rank(index: int) -> int:
        return xxh3_64_intdigest(b"%d:%d:%d" % (seed, epoch, index))

    return tuple(sorted(range(size), key=rank))


def drawn_rows(total: int, count: int, seed: int) -> list[int]:
    """The places of a random subset. For the same seed they are those that verl draws."""
    import numpy as np  # a mistake in a command is named before this loads

    return np.random.default_rng(seed).choice(total, size=count, replace=False).tolist()
