"""What a row offers to the parameters of an agent or of a tool's class."""

from collections.abc import Collection
from typing import Any

from baton.records import Prompt


def offered_by(prompt: Prompt) -> dict[str, Any]:
    answer = {} if prompt.answer is None else {"answer": prompt.answer}
    return {**prompt.columns, "prompt": prompt.content, **answer}


def column_for(parameter: str, offered: Collection[str]) -> str | None:
    """That of its name, or else of its name in another case."""
    if parameter in offered:
        return parameter
    return {name.casefold(): name for name in offered}.get(parameter.casefold())
