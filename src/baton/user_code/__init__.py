"""Hash a setting's functions with the user's code and values that they use, to notice an edit."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import MethodType
from typing import Any

from xxhash import xxh3_64_hexdigest

from baton.config import yaml_io
from baton.errors import ConfigError
from baton.support.callables import callable_name, split_name
from baton.user_code.statements import StatementCollector
from baton.user_code.values import NameUsage, ValueWalker

Hashes = dict[str, str]  # by part: the setting itself, a file's name, or a value's
SETTING, ARGUMENTS, _VALUE = "", "its arguments", "the value of "


class UserCode:
    """Hashes the functions and values of a run's settings. Runs store the hashes for a resume."""

    def __init__(self) -> None:
        self.words: set[str] = set()  # of all that has been hashed

    def of_functions(self, setting: Any, usual_name: str | None = None) -> Hashes:
        """Hash a setting that names functions.

        A file alone stands for its function `usual_name`, or without one for all of it.
        """
        listed = setting if isinstance(setting, list) else [setting]
        entries = [each for entry in listed for each in _entries(entry)]
        named = StatementCollector()
        names = [_add_named(named, _name(entry), usual_name) for entry in entries]
        # A name can give no more than files. So the same function has those parts either way.
        hashes = self.of_value([entry for entry in entries if not isinstance(entry, str)])
        if all(_name(entry) for entry in entries):
            hashes = {part: each for part, each in hashes.items() if part.startswith(_VALUE)}
        if partials := [[e.args, e.keywords] for e in entries if isinstance(e, partial)]:
            hashes[ARGUMENTS] = self.of_value(partials)[SETTING]
        return hashes | self._of_files(named) | {SETTING: _hash([names, hashes.get(SETTING)])}

    def of_value(self, value: Any, words: Iterable[str] = ()) -> Hashes:
        """Hash a value. `words` are those of other code that reads it."""
        statements, known = StatementCollector(), NameUsage({*words})
        while True:  # which values count depends on all the code, so until it learns no more
            walk = ValueWalker(statements, known)
            described = walk.value(value)
            if walk.usage == known:
                break
            known = walk.usage
        self.words |= known.words
        values = {_VALUE + name: _hash(each) for name, each in walk.captured.items()}
        return values | self._of_files(statements) | {SETTING: _hash(described)}

    def _of_files(self, statements: StatementCollector) -> Hashes:
        self.words.update(re.findall(r"\w+", " ".join(map(" ".join, statements.texts.values()))))
        return {name: _hash(texts) for name, texts in statements.texts.items()}


def changed_parts(before: Hashes, now: Hashes) -> list[str]:
    """The parts whose hashes differ."""
    # Only a function that is passed from Python has values, and config.yaml names the same one.
    parts = (
        part for part in before | now if (part in before and part in now) or _VALUE not in part
    )
    return sorted(part for part in parts if before.get(part) != now.get(part))


def _name(entry: Any) -> str | None:
    if callable(entry) and not isinstance(entry, MethodType):
        return callable_name(entry)
    return entry if isinstance(entry, str) else None


def _add_named(
    statements: StatementCollector, entry: str | None, usual_name: str | None
) -> str | None:
    """Collect what `entry` needs, and return its name without the file or module."""
    if entry is None or "://" in entry:
        return None
    where, name = split_name(entry)
    if where.endswith(".py"):
        name = name or usual_name or ""
        statements.add_file(Path(where), [name.partition(".")[0]] if name else None)
        return name
    if name:
        statements.add_module(where, [name.partition(".")[0]])
    return name or entry


def _entries(entry: Any) -> Iterator[Any]:
    """The entry, or of a file or mapping of tools: its classes, their settings and scripts."""
    if isinstance(entry, str) and entry.endswith((".yaml", ".yml", ".json")):
        with suppress(OSError, ConfigError):  # loading it says what is wrong
            yield from _within(yaml_io.parse(Path(entry).read_bytes(), entry))
    else:
        yield from _within(entry) if isinstance(entry, Mapping) else [entry] * (entry is not None)


def _within(settings: Any) -> Iterator[Any]:
    if isinstance(settings, Mapping) and isinstance(name := settings.get("class_name"), str):
        yield name if ":" in name else ":".join(name.rsplit(".", 1))
        yield (settings.get("config"),)
    elif isinstance(settings, Mapping | list):
        for each in settings.values() if isinstance(settings, Mapping) else settings:
            yield from _within(each)
    elif isinstance(settings, str) and settings.endswith(".py"):
        yield settings


def _hash(value: Any) -> str:
    return xxh3_64_hexdigest(json.dumps(value).encode())
