"""Check the rows' references for a built-in reward, and give it its arguments."""

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from baton.choices import Options, References, shown_options
from baton.errors import DataError, RewardError
from baton.records import Prompt, Rollout
from baton.rewards.builtin.decimals import is_number
from baton.rewards.function import Arguments

# As a spreadsheet writes numbers in some regions and in accounts: 7,5 or 1.250.000 or (3) or 3-.
_LOCAL_NUMBER = re.compile(r"-?[\d.]*\d,\d\d?|-?\d{1,3}(?:\.\d{3}){2,}|\([\d.]+\)|[\d.]+-")
_TABLE_ROW = re.compile(r"\.[ct]sv\b", re.IGNORECASE)


def check_unambiguous(prompts: Sequence[Prompt]) -> None:
    """In LaTeX, 7,5 is two values. In a table's column of numbers, it is as likely to be 7.5."""
    cells = [p for p in prompts if _TABLE_ROW.search(p.origin)]
    others = [p for p in cells if not is_number(str(p.answer).strip())]
    if 0 < len(others) < len(cells) and all(
        _LOCAL_NUMBER.fullmatch(str(p.answer).strip()) for p in others
    ):
        raise RewardError(
            f"The reference at {others[0].origin} is {others[0].answer!r}, which may be a number "
            "in a regional or accounting format. Write numbers like -1234.5, and a formula "
            "between dollar signs."
        )


class BuiltinArguments:
    def __init__(self, kwargs: Mapping[str, Any]) -> None:
        self._kwargs = kwargs
        self._references = References(())

    def read_choices(self, prompts: Sequence[Prompt]) -> None:
        """Work out how each set of rows names its right options."""
        self._references = References(map(self._choice_row, prompts))

    def of_row(self, name: str, prompt: Prompt) -> Arguments:
        if name != "choice":
            return {"answer": self._kwargs.get("answer", prompt.answer)}
        key, answer, options = self._choice_row(prompt)
        try:
            return {"answer": self._references.label(key, answer, options), "options": options}
        except DataError as error:
            raise RewardError(str(error)) from None

    def of_group(self, name: str, group: Sequence[Rollout]) -> list[Arguments]:
        row = self.of_row(name, group[0].prompt)
        turns = (rollout.last_turn for rollout in group)
        return [row | {"response": text, "ended": ended} for text, ended in turns]

    def _choice_row(self, prompt: Prompt) -> tuple[Hashable, Any, Options]:
        answer = self._kwargs.get("answer", prompt.answer)
        layout: Hashable = prompt.source, tuple(prompt.columns), type(answer).__name__
        return layout, answer, shown_options(prompt.content, prompt.columns, answer)
