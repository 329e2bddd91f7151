"""What a function's compiled code names and changes."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_FILL = {"append", "appendleft", "add", "extend", "update", "setdefault", "pop", "clear", "insert"}
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR")


class Reading(NamedTuple):
    codes: list[CodeType]  # its own, and those within it
    globals: set[str]
    words: set[str]  # all its names and texts
    assigned: set[str]  # globals, variables of a closure and attributes
    filled: set[str]  # those of them whose items it changes


@lru_cache(maxsize=4096)
def read(code: CodeType) -> Reading:
    found = Reading(list(_nested(code)), set(), set(), set(), set())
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
