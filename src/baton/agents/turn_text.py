"""The text of a turn that is sampled in several requests."""

from collections.abc import Callable
from dataclasses import dataclass

from baton.records import TokenIds

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


@dataclass(slots=True)
class TurnText:
    """It is always decoded whole, since a request may end inside a character."""

    decode: Callable[[TokenIds], str]
    open_thought: str  # the mark of the thought in which it begins
    ids: TokenIds = ()
    text: str = ""
    _given: int = 0  # characters that replies have had
    _decoded: tuple[TokenIds, str] = ((), "")  # the latest

    @property
    def marked(self) -> str:
        return self.open_thought + self.text

    def following(self, ids: TokenIds) -> str:
        """What `ids` would add to the text that replies have had."""
        return self._whole(self.ids + ids)[self._given :]

    def add(self, ids: TokenIds, following: str, may_go_on: bool) -> str:
        """The reply's text. An unfinished character waits for the next, if one may come."""
        self.ids += ids
        self.text = self._whole(self.ids)
        finished = self.text.rstrip(_UNFINISHED) if may_go_on else self.text
        self._given = max(self._given, len(finished))
        return following.rstrip(_UNFINISHED) if may_go_on else following

    def _whole(self, ids: TokenIds) -> str:
        if ids != self._decoded[0]:
            self._decoded = ids, self.decode(ids)
        return self._decoded[1]
