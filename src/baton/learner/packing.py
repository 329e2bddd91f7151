"""Share a batch among ranks and pack it into micro-batches, without repeating a prompt."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from baton.config import TrainConfig
from baton.device.hardware import Tuning
from baton.model.architectures import TokenCost
from baton.model.attention import shared_length
from baton.records import Example, TokenIds


@dataclass(frozen=True, slots=True)
class PackedBatch:
    """Some prompts with all their responses, as indices of examples.

    With several micro-batches, the prompts go through the model first and stay in memory while
    each micro-batch of responses attends to them.
    """

    micro_batches: list[list[int]]
    peak_tokens: int  # whose activations exist at once, at most


def units(examples: Sequence[Example]) -> list[list[int]]:
    """The runs of indices that stay on one rank and in one micro-batch. Most have one."""
    runs: list[list[int]] = []
    for index, example in enumerate(examples):
        if example.joins_previous:
            runs[-1].append(index)
        else:
            runs.append([index])
    return runs


def pack(examples: Sequence[Example], budget: int) -> list[PackedBatch]:
    """No pack holds more than `budget` tokens at once, unless a single unit is longer."""
    runs, lengths = _sized_units(examples)
    groups: dict[TokenIds, list[int]] = defaultdict(list)
    for unit, run in enumerate(runs):
        groups[examples[run[0]].prompt_ids].append(unit)
    longest = {prompt: max(lengths[u] for u in group) for prompt, group in groups.items()}
    packs = []
    for prompts, held in _neighbours(longest, sum(lengths), budget):
        batches = _first_fit([u for p in prompts for u in groups[p]], lengths, budget - held)
        peak = held + max(sum(lengths[unit] for unit in batch) for batch in batches)
        packs.append(PackedBatch([[i for u in batch for i in runs[u]] for batch in batches], peak))
    return packs


def recut(packed: PackedBatch, examples: Sequence[Example], count: int) -> PackedBatch:
    """The same pack in `count` micro-batches, which are even unless that takes more memory."""
    if count == len(packed.micro_batches):
        return packed
    members = [index for batch in packed.micro_batches for index in batch]
    runs, lengths = _sized_units([examples[index] for index in members])
    batches: list[list[int]] = [[] for _ in range(count)]
    loads = [0] * count
    for unit in sorted(range(len(runs)), key=lambda unit: -lengths[unit]):
        place = loads.index(min(loads))
        batches[place] += [members[i] for i in runs[unit]]
        loads[place] += lengths[unit]
    before = (sum(_sized_units([examples[i] for i in b])[1]) for b in packed.micro_batches)
    if max(loads) > max(before, default=0):
        batches = packed.micro_batches + [[]] * (count - len(packed.micro_batches))
    return PackedBatch(batches, packed.peak_tokens)


def _sized_units(examples: Sequence[Example]) -> tuple[list[list[int]], list[int]]:
    """The units, and each one's tokens beside its first prompt."""
    runs, lengths = units(examples), []
    for run in runs:
        others = {examples[i].prompt_ids for i in run[1:]} - {examples[run[0]].prompt_ids}
        lengths.append(sum(len(examples[i].response_ids) for i in run) + sum(map(len, others)))
    return runs, lengths


def _neighbours(
    longest: dict[TokenIds, int], response_tokens: int, budget: int
) -> Iterator[tuple[list[TokenIds], int]]:
    """Runs of prompts to hold together, each with the size of its prefix tree."""
    prompts = sorted(longest)
    shared = [0, *map(shared_length, prompts, prompts[1:])]
    whole = sum(map(len, prompts)) - sum(shared)
    if prompts and whole + response_tokens <= budget:
        yield prompts, whole
        return
    run: list[TokenIds] = []
    held = response = 0
    for prompt, common in zip(prompts, shared, strict=False):
        new = len(prompt) - common
        response = max(response, longest[prompt])
        # Prompts take room from responses, which pays only where they share most of their length.
        room = min(budget * (2 if common > new else 1) // 3, budget - response)
        if run and held + new > room:
            yield run, held
            run, held, new, response = [], 0, len(prompt), longest[prompt]
        run.append(prompt)
        held += new
    if run:
        yield run, held


def _first_fit(members: list[int], lengths: list[int], room: int) -> list[list[int]]:
    batches: list[list[int]] = []
    left: list[int] = []
    for index in sorted(members, key=lambda i: -lengths[i]):
        place = next((p for p, free in enumerate(left) if lengths[index] <= free), len(left))
        if place == len(left):
            batches.append([])
            left.append(room)
        batches[place].append(index)
        left[place] -= lengths[index]
    return batches


@dataclass(frozen=True, slots=True)
class TokenBudget:
    """How many tokens a micro-batch holds, and when layers are recomputed."""

    tokens: int
    recompute_above: float  # tokens held at once

    @classmethod
    def choose(
        cls, config: TrainConfig, cost: TokenCost, sizes: Tuning, free: int, longest_prompt: int
    ) -> Self:
        """Fit activations into `free` bytes, where the config leaves the choice open."""
        beside = sizes.head_bytes() + longest_prompt * cost.shared
        usable = max(free * sizes.memory_share - beside, 0)
        fits = int(usable / cost.activations)
        # Responses need room beside the prompts that they attend to.
        efficient = max(sizes.micro_batch_tokens, 3 * longest_prompt)
        # Recomputing costs a third more, and so do micro-batches that are very small.
        recompute = config.recompute
        if recompute or (recompute is None and fits < efficient // 8):
            tokens = min(efficient, int(usable / cost.recomputed))
        else:
            tokens = min(efficient, fits)
        above = fits if recompute is None else (0 if recompute else float("inf"))
        return cls(config.micro_batch_tokens or max(tokens, 1), above)

    def recompute(self, tokens: int) -> bool:
        return tokens > self.recompute_above


def balance(
    sequences: Sequence[TokenIds], ranks: int, cost: Callable[[int, int], float]
) -> list[list[int]]:
    """Each rank's share of `sequences` as rising indices, with the costliest at its cheapest.

    `cost(index, known)` is the work for a sequence whose first `known` tokens its rank has
    computed already. Shares are runs in sorted order, so only their ends part a prefix.
    """
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    if ranks == 1 or not order:
        return [sorted(order), *([] for _ in range(ranks - 1))]
    neighbours = [sequences[index] for index in order]
    alone = [cost(index, 0) for index in order]
    after = list(map(cost, order, [0, *map(shared_length, neighbours, neighbours[1:])]))

    def runs(limit: float) -> list[list[int]]:
        found: list[list[int]] = []
        room = -1.0
        for index, first, following in zip(order, alone, after, strict=True):
            if following > room:
                found.append([])
                room = limit - first + following
            found[-1].append(index)
            room -= following
        return found

    low, high = max(alone), sum(alone) + 1
    while high - low > 1e-4 * high:
        middle = (low + high) / 2
        low, high = (low, middle) if len(runs(middle)) <= ranks else (middle, high)
    shares = [sorted(run) for run in runs(high)]
    return shares + [[] for _ in range(ranks - len(shares))]
