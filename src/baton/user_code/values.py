"""Describe Python's values in a form that is the same in each process.

Left out are secrets, addresses of servers, the folders of paths, and what the code itself changes,
such as a counter or a cache.
"""

import dis
import inspect
import json
import numbers
import os
import re
import string
import sys
from collections.abc import Iterator, Mapping, MutableMapping, MutableSequence, MutableSet
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, timedelta
from enum import Enum
from functools import lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from baton.support.callables import callable_name
from baton.support.secrets import is_secret
from baton.user_code.statements import StatementCollector, own_file

_MOST_VALUES, _MOST_DEPTH = 200_000, 60  # beyond them, a value counts by its type alone
_CONTAINERS = (MutableSequence, MutableSet, MutableMapping)
_LENGTH = re.compile(r"(.*[._])?(steps|epochs)")  # a script's settings hold the run's length too
_URL = re.compile(r"[a-z]+://\S*|[\w.-]+:\d{2,5}")


@dataclass(slots=True)
class NameUsage:
    """What all the code that a walk has met does with names."""

    words: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)
    filled: set[str] = field(default_factory=set)


class ValueWalker:
    """Describes values as JSON. `known` is what an earlier walk over the same values has found."""

    def __init__(self, statements: StatementCollector, known: NameUsage) -> None:
        self._statements, self._known = statements, known
        self.usage = NameUsage(set(known.words), set(known.assigned), set(known.filled))
        self.captured: dict[str, list[Any]] = {}  # the values that functions use, by name
        self._seen: dict[int, Any] = {}
        self._count = self._depth = 0

    def value(self, value: Any) -> Any:
        self._count += 1
        if isinstance(value, Enum):
            return value.name
        if isinstance(value, str | os.PathLike):
            return _without_place(str(value))
        if isinstance(value, int | float | None):
            return value
        if self._count > _MOST_VALUES or self._depth > _MOST_DEPTH:
            return type(value).__name__
        self._depth += 1
        try:
            return self._described(value)
        finally:
            self._depth -= 1

    def _described(self, value: Any) -> Any:
        match value:
            case np.ndarray() | np.generic() if value.size < 100 or value.dtype == object:
                return self.value(value.tolist())
            case np.ndarray() | bytes():
                return xxh3_64_hexdigest(np.asarray(value).tobytes())
            case numbers.Number() | range() | date() | timedelta():
                return str(value)
            case re.Pattern():
                return [repr(value.pattern), value.flags]
            case string.Template():
                return value.template
            case Mapping():
                items = [(key, each) for key, each in value.items() if self._counts(key, each)]
                pairs = [[self.value(key), self.value(each)] for key, each in items]
                return sorted(pairs, key=lambda pair: str(pair[0]))
            case list() | tuple():
                return [self.value(each) for each in value]
            case set() | frozenset():
                return sorted(json.dumps(self.value(each)) for each in sorted(value, key=repr))
            case partial():
                return self.value((value.func, value.args, value.keywords))
            case MethodType() | BuiltinFunctionType():
                return [value.__name__, self.value(value.__self__)]
            case staticmethod() | classmethod():
                return self.value(value.__func__)
            case property():
                return self.value(value.fget)
        if id(value) in self._seen:
            return "again"
        self._seen[id(value)] = value  # kept, so that its id stays its own
        if isinstance(value, FunctionType | type):
            return self._definition(value)
        if isinstance(value, ModuleType):
            if (file := own_file(value)) and value.__name__ != "__main__":
                self._statements.add_file(file, None)
                self._capture(self._named(vars(value)), file)
            return "module"
        return self._instance(value)

    def _counts(self, key: object, value: object) -> bool:
        is_length = isinstance(key, str) and _LENGTH.fullmatch(key) and key not in self._known.words
        return not (is_length or (isinstance(value, str) and is_secret(key, value)))

    def _definition(self, value: Any) -> Any:
        """One that a file defines by name counts by its statements, and others as they are now."""
        module = sys.modules.get(value.__module__)
        file = own_file(module)
        if value.__module__ == "builtins" or (getattr(module, "__file__", None) and not file):
            wrapped = vars(value).get("__wrapped__")  # by a library's decorator
            return self.value(wrapped) if wrapped else value.__qualname__
        if isinstance(value, type):
            members = {n: v for n, v in vars(value).items() if n[:2] != "__" or callable(v)}
            members.pop("_abc_impl", None)
            described = self.value((value.__bases__, self._without_state(members)))
        else:
            described = self._function(value, file)
        if not (file and callable_name(value)):
            return described
        self._statements.add_file(file, [value.__qualname__.partition(".")[0]])
        return value.__qualname__

    def _function(self, function: FunctionType, file: Any) -> Any:
        used, scope = _read_code(function.__code__), function.__globals__
        self.usage.words |= used.words
        self.usage.assigned |= used.assigned
        self.usage.filled |= used.filled
        outer = {name: scope[name] for name in used.globals if name in scope}
        names = function.__code__.co_freevars
        for name, cell in zip(names, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                outer[name] = cell.cell_contents
        self._capture(outer, file)
        constants = [
            [c for c in code.co_consts if not isinstance(c, CodeType) and c is not function.__doc__]
            for code in used.codes
        ]
        text = [[code.co_code.hex(), code.co_names] for code in used.codes]
        defaults = function.__defaults__, function.__kwdefaults__
        return [text, self.value((constants, defaults))]

    def _capture(self, values: Mapping[str, Any], file: Any) -> None:
        volatile = self._statements.volatile(file) if file else ()
        for name, value in self._without_state(values).items():
            if name not in volatile:
                described = self.value(value)
                self.captured.setdefault(name, []).append(described)

    def _instance(self, value: Any) -> Any:
        kind = type(value)
        module = sys.modules.get(kind.__module__)
        is_library = kind.__module__ == "builtins" or getattr(module, "__file__", None)
        if is_library and not (own_file(module) or "Namespace" in kind.__name__):
            wrapped = inspect.getattr_static(value, "__wrapped__", None)
            return self.value(wrapped) if isinstance(wrapped, FunctionType) else kind.__name__
        slots = {name: getattr(value, name, None) for name in getattr(kind, "__slots__", ())}
        attributes = self._named(slots | getattr(value, "__dict__", {}))
        return self.value((kind, self._without_state(attributes)))

    def _named(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        words = self._known.words
        return {
            name: each for name, each in attributes.items() if name in words and name[:2] != "__"
        }

    def _without_state(self, values: Mapping[str, Any]) -> dict[str, Any]:
        assigned, filled = self._known.assigned, self._known.filled
        return {
            name: value
            for name, value in sorted(values.items())
            if name not in assigned
            and not (name in filled and isinstance(value, _CONTAINERS))
            and self._counts(name, value)
        }


def _without_place(text: str) -> str:
    if _URL.fullmatch(text):
        return "an address"
    return text.rpartition("/")[2] if re.fullmatch(r"(/[^/\s]+){2,}", text) else text


_FILL = {"append", "appendleft", "add", "extend", "update", "setdefault", "pop", "clear", "insert"}
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR")


class _CodeNames(NamedTuple):
    """What a function's bytecode names and changes."""

    codes: list[CodeType]  # its own, and those within it
    globals: set[str]
    words: set[str]  # all its names and texts
    assigned: set[str]  # globals, variables of a closure and attributes
    filled: set[str]  # those of them whose items it changes


@lru_cache(maxsize=4096)
def _read_code(code: CodeType) -> _CodeNames:
    found = _CodeNames(list(_nested(code)), set(), set(), set(), set())
    for each in found.codes:
        steps = list(dis.get_instructions(each))
        found.words.update(each.co_names, _texts(each.co_consts))
        found.globals.update(s.argval for s in steps if s.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        if code.co_name.endswith("init__"):  # it gives an object its settings
            continue
        found.assigned.update(s.argval for s in steps if _assigns(s, code))
        # The source of `a.b[c] = d` and of `a.b.append(d)` starts where that of `a` and `a.b` does.
        starts = set(map(_start, filter(_fills, steps)))
        found.filled.update(s.argval for s in steps if s.opname in _LOADS and _start(s) in starts)
    return found


def _assigns(step: dis.Instruction, function: CodeType) -> bool:
    is_outer = step.opname == "STORE_DEREF" and step.argval in function.co_freevars
    return is_outer or step.opname in ("STORE_GLOBAL", "STORE_ATTR")


def _fills(step: dis.Instruction) -> bool:
    is_method = step.opname in ("LOAD_METHOD", "LOAD_ATTR") and step.argval in _FILL
    return is_method or step.opname == "STORE_SUBSCR"


def _start(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _texts(constants: tuple[object, ...]) -> Iterator[str]:
    for each in constants:
        if isinstance(each, tuple):
            yield from _texts(each)
        elif isinstance(each, str):
            yield each
