"""Share a batch among ranks and pack it by its prompts, within the memory that is free."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from baton.config import TrainConfig
from baton.device.hardware import Tuning
from baton.model.cost import TokenCost
from baton.model.prefix_tree import shared_length
from baton.records import Example, TokenIds


class Unit(NamedTuple):
    """Examples that stay in one micro-batch. Costs are in tokens without any attention."""

    tokens: int  # beside the prompts that its pack holds
    cost: float
    indices: tuple[int, ...]


class Pack(NamedTuple):
    """Some prompts, which are in memory for as long as their responses' micro-batches take."""

    units: tuple[Unit, ...]
    held: int  # tokens of the prompts' tree
    prompt_cost: float

    @property
    def cost(self) -> float:
        return self.prompt_cost + sum(unit.cost for unit in self.units)


def cost_of(start: int, end: int, span: float) -> float:
    """Of the tokens between two positions. At `span`, attention costs as much as the rest."""
    return (end - start) * (1 + (start + end) / 2 / span)


def units(examples: Sequence[Example]) -> list[list[int]]:
    """The runs of indices that stay on one rank and in one micro-batch. Most have one."""
    runs: list[list[int]] = []
    for index, example in enumerate(examples):
        if example.joins_previous:
            runs[-1].append(index)
        else:
            runs.append([index])
    return runs


def pack(
    examples: Sequence[Example], budget: int, span: float, extra: int = 0, for_prompt: int = 0
) -> list[Pack]:
    """A pack's prompts leave room in `budget` for any of its units, unless it has only one.

    Each example counts as `extra` tokens more than it has, and each prompt as `for_prompt` more.
    """
    groups: dict[TokenIds, list[Unit]] = defaultdict(list)
    for run in units(examples):
        prompt = examples[run[0]].prompt_ids
        groups[prompt].append(_unit(examples, run, span, prompt, extra))
    longest = {prompt: max(group).tokens for prompt, group in groups.items()}
    tokens = sum(unit.tokens for group in groups.values() for unit in group)
    return [
        Pack(
            tuple(unit for prompt in prompts for unit in groups[prompt]),
            held,
            (held - for_prompt * len(prompts)) * (1 + max(map(len, prompts)) / 2 / span),
        )
        for prompts, held in _neighbours(longest, tokens, budget, for_prompt)
    ]


def unshared_pack(examples: Sequence[Example], span: float, extra: int = 0) -> list[Pack]:
    """All examples, if there are any, in a pack that holds no prompt."""
    sized = tuple(_unit(examples, run, span, None, extra) for run in units(examples))
    return [Pack(sized, 0, 0.0)] if sized else []


def _unit(
    examples: Sequence[Example], run: list[int], span: float, held: TokenIds | None, extra: int
) -> Unit:
    members = [examples[index] for index in run]
    ranges = [(len(e.prompt_ids), len(e.prompt_ids) + len(e.response_ids)) for e in members]
    ranges += [(0, len(prompt)) for prompt in {e.prompt_ids for e in members} - {held}]
    tokens = sum(end - start for start, end in ranges) + extra * len(run)
    return Unit(tokens, sum(cost_of(*each, span) for each in sorted(ranges)), tuple(run))


def _neighbours(
    longest: dict[TokenIds, int], response_tokens: int, budget: int, extra: int
) -> Iterator[tuple[list[TokenIds], int]]:
    """Runs of prompts to hold together, each with the size of its prefix tree."""
    prompts = sorted(longest)
    shared = [0, *map(shared_length, prompts, prompts[1:])]
    whole = sum(map(len, prompts)) - sum(shared) + extra * len(prompts)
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
        if run and held + new + extra > room:
            yield run, held
            run, held, new, response = [], 0, len(prompt), longest[prompt]
        run.append(prompt)
        held += new + extra
    if run:
        yield run, held


@dataclass(frozen=True, slots=True)
class TokenBudget:
    """How many tokens a micro-batch holds, and how many of its layers are recomputed."""

    tokens: int
    most: int  # that it may grow to, beside another rank's longer sequence
    recompute: bool | None
    usable: float  # bytes
    cost: TokenCost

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
        tokens = config.micro_batch_tokens or max(tokens, 1)
        most = fits if recompute is False else int(usable / cost.recomputed)
        return cls(tokens, config.micro_batch_tokens or most, recompute, usable, cost)

    @property
    def held_state_tokens(self) -> int:
        """For a held prompt's states, at its end and where it parts, with their gradients.

        Recomputation frees none of them.
        """
        token = self.cost.recomputed if self.recomputed(self.tokens) else self.cost.activations
        return 4 * self.cost.state // token

    def recomputed(self, tokens: int) -> float:
        """The least share of the layers to recompute, for so many tokens to be held at once."""
        if self.recompute is not None:
            return float(self.recompute)
        excess = self.cost.activations - self.usable / max(tokens, 1)
        return min(max(excess, 0) / max(self.cost.activations - self.cost.recomputed, 1), 1.0)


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
