"""Finds the prompt, the answer and other known columns in a row."""

import json
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

from baton.config import DataConfig
from baton.data.rows import Row
from baton.errors import DataError, suggestion

PROMPT_KEYS = ("prompt", "question", "problem", "messages")
# verl's comes first: its files often carry the original worked solution along as `answer`.
ANSWER_KEYS = ("reward_model.ground_truth", "answer", "ground_truth", "solution")
# For SFT. Chat data sets often repeat their first user turn as `prompt`.
CONVERSATION_KEYS = ("messages", "prompt", "question", "problem")
REPLY_KEYS = ("completion", "response", "answer", "solution")

MISSING: Any = object()


class Columns:
    """Where to look for the prompt and the answer, given the user's settings."""

    def __init__(
        self,
        config: DataConfig,
        prompt_keys: tuple[str, ...] = PROMPT_KEYS,
        answer_keys: tuple[str, ...] = ANSWER_KEYS,
    ) -> None:
        self._config = config
        self.prompt_keys = (fold(config.prompt_key),) if config.prompt_key else prompt_keys
        self.answer_keys = (fold(config.answer_key),) if config.answer_key else answer_keys

    def has_prompt(self, names: Collection[str]) -> bool:
        return _names_any(names, self.prompt_keys)

    def has_answer(self, names: Collection[str]) -> bool:
        return _names_any(names, self.answer_keys)

    def prompt(self, row: Row) -> tuple[str, Any]:
        """Return the prompt column's key and value."""
        for key in self.prompt_keys:
            if (value := lookup(row, key)) is not MISSING:
                return key, value
        raise self.no_prompt(row.origin, _paths(row.columns))

    def answer(self, row: Row) -> Any:
        """Return the answer, or MISSING. An empty `answer` does not fall back to `solution`."""
        for key in self.answer_keys:
            if (value := lookup(row, key)) is not MISSING:
                return value
        return MISSING

    def no_prompt(self, origin: str, names: list[str]) -> DataError:
        if self._config.prompt_key:
            return _unknown_key(origin, "data.prompt_key", self._config.prompt_key, names)
        hints = (_nearest(key, names) for key in PROMPT_KEYS)
        return DataError(
            f"{origin}: there is no prompt column among {_listed(names)}. Name it one of "
            f"{', '.join(PROMPT_KEYS)}, or set data.prompt_key.{next(filter(None, hints), '')}"
        )

    def no_answer(self, row: Row) -> DataError:
        key = self._config.answer_key or ""
        return _unknown_key(row.origin, "data.answer_key", key, _paths(row.columns))


def fold(name: str) -> str:
    return name.strip().casefold()


def lookup(row: Row, key: str) -> Any:
    """Return the value at a folded name or dotted path, or MISSING."""
    return _descend(row.origin, row.columns, key)


def _descend(origin: str, value: Any, key: str) -> Any:
    if isinstance(value, str) and value.lstrip().startswith("{"):  # a struct in a CSV cell
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise DataError(
                f"{origin}: the cell that should hold {key!r} is not valid JSON. Correct it."
            ) from None
    if not isinstance(value, dict):
        return MISSING
    spellings = _spellings(tuple(value))
    head, rest = (key, "") if key in spellings else key.partition(".")[::2]
    if not (names := spellings.get(head)):
        return MISSING
    if len(names) > 1:
        raise DataError(
            f"{origin}: the columns {_listed(names)} differ only in case, so either could be "
            "meant. Keep one."
        )
    return _descend(origin, value[names[0]], rest) if rest else value[names[0]]


@lru_cache(maxsize=256)
def _spellings(names: tuple[str, ...]) -> dict[str, list[str]]:
    spellings: dict[str, list[str]] = {}
    for name in names:
        spellings.setdefault(fold(str(name)), []).append(name)
    return spellings


def _names_any(names: Collection[str], keys: Collection[str]) -> bool:
    folded = {fold(name) for name in names}
    return any(key in folded or key.partition(".")[0] in folded for key in keys)


def _paths(columns: Mapping[str, Any]) -> list[str]:
    paths = []
    for name, value in columns.items():
        paths.append(str(name))
        if isinstance(value, dict):
            paths += [f"{name}.{path}" for path in _paths(value)]
    return paths


def _unknown_key(origin: str, setting: str, key: str, names: list[str]) -> DataError:
    return DataError(
        f"{origin}: {setting} is {key!r}, but there is no such column among {_listed(names)}. "
        f"Set it to one of them.{_nearest(key, names)}"
    )


def _nearest(key: str, names: list[str]) -> str:
    return suggestion(fold(key), map(fold, names))


def _listed(names: list[str]) -> str:
    shown = ", ".join(repr(name[:60]) for name in names[:20])
    return f"[{shown}{', ...' if len(names) > 20 else ''}]"
