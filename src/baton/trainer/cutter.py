"""Cut a step's groups into parts as they end, such that timing has no say in the cut.

The prompts, in sorted order, are the leaves of a binary tree. Once all groups below a node have
ended, those that are in no part yet become one if they are worth a pass, and else move up.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from baton.model.tree import shared_length
from baton.records import Rollout, TokenIds

Group = list[Rollout]
_TOKENS_PER_REPEATED = 8  # a prefix that parts share passes through the model for each


@dataclass(frozen=True, slots=True)
class PartSize:
    teams: int  # of ranks, each of which should get a group or more
    tokens: int  # for each team, at least


class Cutter:
    def __init__(self, prompts: Sequence[TokenIds], least: PartSize) -> None:
        order = sorted(range(len(prompts)), key=prompts.__getitem__)
        self._places, self._least = {index: place for place, index in enumerate(order)}, least
        self._prompts = prompts = [prompts[index] for index in order]
        self._shared = [0, *map(shared_length, prompts, prompts[1:]), 0]  # with the one before
        self._waiting: dict[tuple[int, int], dict[int, Group]] = {}  # by first leaf and width

    def add(self, index: int, group: Group) -> list[list[Group]]:
        """The parts that are whole now. An empty `group` joins none, nor do those at the root."""
        place, width, parts = self._places[index], 1, []
        held = {place: group} if group else {}
        while width < len(self._prompts):
            if self._is_worth_a_pass(held):
                parts.append([held[leaf] for leaf in sorted(held)])
                held = {}
            first = place - place % width
            if (sibling := first ^ width) < len(self._prompts):
                if (sibling, width) not in self._waiting:
                    self._waiting[first, width] = held
                    break
                held |= self._waiting.pop((sibling, width))
            width *= 2
        return parts

    def _is_worth_a_pass(self, held: dict[int, Group]) -> bool:
        shared, (teams, tokens) = self._shared, (self._least.teams, self._least.tokens)
        if len(held) < teams:
            return False
        own = sum(len(self._prompts[leaf]) - max(shared[leaf : leaf + 2]) for leaf in held)
        own += sum(len(rollout.response_ids) for group in held.values() for rollout in group)
        edges = set(held) ^ {leaf + 1 for leaf in held}  # between a member and another prompt
        repeated = max(shared[edge] for edge in edges)
        return own >= teams * max(tokens, _TOKENS_PER_REPEATED * repeated)
