"""Cut packs into micro-batches that cost the same on all ranks that share a model.

FSDP2 gathers each layer on all of them together, so a pass lasts as long as the slowest rank's.
Each rank knows the sizes of all ranks' work, and makes the same plan from them.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple

from baton.learner.packing import Pack, TokenBudget, Unit, pack, unshared_pack
from baton.records import Example

_RERUN = 1 / 3  # of a pass's cost, if all its layers are recomputed
_TRIES = 16
_NO_PACK = Pack((), 0, 0.0)


class PackedBatch(NamedTuple):
    """A pack on one rank. Every rank has as many micro-batches, of which some may be empty."""

    micro_batches: list[list[int]]  # as indices of examples
    recomputed: list[float]  # the share of the layers, for each
    # Whether the prompts go through the model first, and stay in memory for all micro-batches.
    holds_prompts: bool


class _Share(NamedTuple):
    budget: TokenBudget
    shared: tuple[Pack, ...] | None
    unshared: tuple[Pack, ...]
    must_share: bool


def plan_passes(
    examples: Sequence[Example],
    budget: TokenBudget,
    span: float,
    gather: Callable[[_Share], list[_Share]],
    must_share: bool = False,
) -> list[PackedBatch]:
    """This rank's passes. At position `span`, a token's attention costs as much as the rest.

    Holding prompts takes memory, and leaves few responses to even out the ranks with. Where that
    costs more than it saves, as with long responses, each micro-batch has its own prompts,
    unless some rank `must_share` them.
    """
    extra = budget.cost.state_tokens
    packs = pack(examples, budget.tokens, span, extra, budget.held_state_tokens)
    packs.sort(key=lambda each: -each.cost)
    # Only a unit's first prompt counts as held, so one with several would break the budget.
    has_mixed = any(
        e.joins_previous and e.prompt_ids != before.prompt_ids for before, e in pairwise(examples)
    )
    unshared = tuple(unshared_pack(examples, span, extra))
    own = _Share(budget, None if has_mixed else tuple(packs), unshared, must_share)
    shares = list(dict.fromkeys(gather(own)))  # ranks that split the layers have the same work
    budgets, rank = [share.budget for share in shares], shares.index(own)
    plans: list[list[tuple[PackedBatch, float]]] = []
    layouts: dict[bool, list[Any]] = {
        True: [s.shared for s in shares],
        False: [s.unshared for s in shares],
    }
    for is_shared, layout in layouts.items():
        if None not in layout and not (plans and any(s.must_share for s in shares)):
            together = zip_longest(*layout, fillvalue=_NO_PACK)
            plans.append([_cut(packs, budgets, rank, is_shared) for packs in together])
    return [packed for packed, _ in min(plans, key=lambda plan: sum(cost for _, cost in plan))]


def _cut(
    packs: Sequence[Pack], budgets: Sequence[TokenBudget], rank: int, is_shared: bool
) -> tuple[PackedBatch, float]:
    """One pack of each rank's. Returns the micro-batches of `rank`, and what all take together."""
    queues = [_Queue(each, budget) for each, budget in zip(packs, budgets, strict=True)]
    batches, shares, total = [], [], 0.0
    while busy := [queue for queue in queues if queue.units]:
        # The rank with the most left fills its budget, unless some rank has a costlier unit.
        # The others come as close to that as they can.
        behind = max(busy, key=lambda queue: queue.cost)
        limit, _ = behind.filled(len(behind.units), behind.budget.tokens, math.inf)
        limit = max(limit, *(queue.units[-1].cost for queue in busy))
        # Where one rank must exceed its budget, the others may. Shorter sequences cost less for
        # a token, so they need a few more, but each one makes all ranks recompute more.
        longest = max(q.held + q.units[-1].tokens for q in busy)
        is_over = any(q.held + q.units[-1].tokens > q.budget.tokens for q in busy)
        taken = [queue.take(limit, is_over * longest * 5 // 4) for queue in queues]
        share = max(
            queue.budget.recomputed(queue.held + sum(unit.tokens for unit in units))
            for queue, units in zip(queues, taken, strict=True)
        )
        batches.append([index for unit in taken[rank] for index in unit.indices])
        shares.append(share)
        total += max(sum(unit.cost for unit in units) for units in taken) * (1 + share * _RERUN)
    total += max(each.prompt_cost for each in packs) * (1 + max(shares) * _RERUN)
    return PackedBatch(batches, shares, is_shared and len(batches) > 1), total


class _Queue:
    """The units of one rank's pack that no micro-batch has yet, the longest last."""

    def __init__(self, pack: Pack, budget: TokenBudget) -> None:
        self.units, self.held, self.budget = sorted(pack.units), pack.held, budget
        self.cost = sum(unit.cost for unit in pack.units)

    def filled(self, end: int, tokens: int, limit: float) -> tuple[float, list[int]]:
        """The cost and places of the unit before `end`, and the longest ones that fit beside it."""
        units, room, cost, places = self.units, tokens - self.held, 0.0, []
        limit *= 1 + 1e-9  # or rounding would drop the last unit of those that have set it
        while end:
            places.append(end - 1)
            room, cost = room - units[end - 1].tokens, cost + units[end - 1].cost
            end = bisect_right(units, room, hi=end - 1, key=lambda unit: unit.tokens)
            if end and cost + units[end - 1].cost > limit:  # costs rise with lengths, or nearly
                end = bisect_right(units, limit - cost, hi=end, key=lambda unit: unit.cost)
        return cost, places

    def take(self, limit: float, stretched: int) -> list[Unit]:
        """A micro-batch that costs nearly `limit`. If the longest unit gives none, others may."""
        tokens = max(self.budget.tokens, min(stretched, self.budget.most))
        best = self.filled(len(self.units), tokens, limit)
        for end in range(len(self.units) - 1, 0, -max(len(self.units) // _TRIES, 1)):
            if best[0] > 0.99 * limit:
                break
            other = self.filled(end, tokens, limit)
            best = other if best[0] + 0.01 * limit < other[0] <= limit else best
        self.cost -= best[0]
        return [self.units.pop(place) for place in best[1]]
