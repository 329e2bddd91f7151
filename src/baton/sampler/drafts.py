"""Speculative tokens, found by n-gram look-up.

A pass over few rows takes as long as reading the weights does, so further rows are nearly free.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from baton.sampler.kv_cache import SequenceState

_MATCHES = (6, 4, 3, 2)  # lengths of the ending that is looked for, in this order


@dataclass(slots=True)
class _Group:
    """The texts of siblings, and where each n-gram in them was last followed by a token."""

    texts: dict[SequenceState, list[int]] = field(default_factory=dict)
    places: dict[tuple[int, ...], tuple[list[int], int]] = field(default_factory=dict)
    ended: list[SequenceState] = field(default_factory=list)  # and not yet read

    def read(self, seq: SequenceState) -> list[int]:
        """Index the tokens that are new, and return its text."""
        prompt, start = seq.request.prompt_ids, len(self.texts.get(seq, ()))
        if not start:
            start = seq.stem if self.texts else 1
            self.texts[seq] = list(prompt)
        text = self.texts[seq]
        text += seq.tokens[len(text) - len(prompt) :]
        for at in range(start, len(text)):
            for length in _MATCHES:
                self.places[tuple(text[max(at - length, 0) : at])] = text, at
        return text

    def continuation(self, text: list[int]) -> list[int]:
        """What has followed its ending. A longer match earns a longer draft."""
        for length in _MATCHES:
            if place := self.places.get(tuple(text[-length:])):
                return place[0][place[1] : place[1] + length]
        return []


class Drafter:
    """Guesses next tokens from a response's prompt, itself and its siblings, ended ones too."""

    def __init__(self) -> None:
        self._groups: dict[int, _Group] = defaultdict(_Group)

    def end(self, seq: SequenceState, group: int, is_last: bool) -> None:
        self._groups[group].ended.append(seq)
        if is_last:
            del self._groups[group]

    def propose(self, groups: Mapping[SequenceState, int], spare: int) -> None:
        """Give sequences, each of which has its group's number, drafts of `spare` tokens in all."""
        for seq, number in groups.items():
            group = self._groups[number]
            while group.ended:
                group.read(group.ended.pop())
            group.read(seq)
        own = ((seq, self._groups[number]) for seq, number in groups.items())
        found = {seq: group.continuation(group.texts[seq]) for seq, group in own}
        # Each further token of a draft is less likely to count, so the rows go round.
        for ahead in range(spare):
            for seq, guess in found.items():
                room = seq.request.max_tokens - len(seq.tokens) - 1
                if spare and ahead < min(len(guess), room):
                    seq.draft.append(guess[ahead])
                    spare -= 1
