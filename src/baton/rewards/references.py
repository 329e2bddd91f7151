"""Check the rows' references for a built-in reward, and give it its arguments."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from baton.choices import Options, References, shown_options
from baton.errors import DataError, RewardError
from baton.records import Prompt, Rollout
from baton.rewards.function import Arguments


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
