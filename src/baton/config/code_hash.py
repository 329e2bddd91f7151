"""One hash of what a setting's function does, whether it is named or passed from Python."""

import dis
import inspect
import json
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from xxhash import xxh3_64_hexdigest

from baton.config import yaml_io
from baton.config.callables import callable_name, split_name
from baton.config.reached_code import Sources, is_library
from baton.errors import ConfigError

_PLAIN = (type(None), bool, int, float, complex, str, bytes, PurePath)
_CONTAINERS = (list, set, Mapping)
_CHANGE_A_CONTAINER = {"append", "add", "extend", "update", "setdefault", "pop", "clear", "insert"}


def code_hash(setting: Any, usual_name: str | None = None) -> str:
    """`usual_name` is the function that a file alone stands for. Without one, all of it counts."""
    walk = _Walk()
    entries = setting if isinstance(setting, list) else [setting]
    described = [walk.entry(each, usual_name) for each in entries]
    walk.add_attributes()
    return xxh3_64_hexdigest(json.dumps([described, walk.sources.texts]).encode())


class _Walk:
    def __init__(self) -> None:
        self.sources = Sources()
        self._seen: dict[int, Any] = {}
        self._words: set[str] = set()  # the names and texts in functions that no file defines
        self._objects: list[tuple[dict[str, Any], dict[str, Any]]] = []  # values, and described

    def add_attributes(self) -> None:
        """Only those that some code names: a script's settings also hold the run's length."""
        while True:
            words = self._words | set(re.findall(r"\w+", str(self.sources.texts)))
            found = [(v, d, name) for v, d in self._objects for name in v if name in words - {*d}]
            if not found:
                return
            for values, described, name in found:
                described[name] = self.value(values[name])

    def entry(self, entry: Any, usual_name: str | None) -> Any:
        if callable(entry) and not isinstance(entry, MethodType):
            entry = callable_name(entry) or entry
        if isinstance(entry, Mapping):  # a server's address may change, but not a class
            return [self.entry(each, None) for each in _classes_in(entry)]
        if not isinstance(entry, str):
            return self.value(entry)
        where, name = split_name(entry)
        if where.endswith((".yaml", ".yml", ".json")):
            with suppress(OSError, ConfigError):  # loading it says what is wrong
                return self.entry({"": yaml_io.parse(Path(where).read_bytes(), where)}, None)
        if "://" in entry:
            return None
        name = name or (usual_name if where.endswith(".py") else "") or ""
        names = [name.partition(".")[0]] if name else None
        if where.endswith(".py"):
            self.sources.add_file(Path(where), names)
            return name
        if name:
            self.sources.add_module(where, names)
        return name or entry

    def value(self, value: Any) -> Any:
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, re.Pattern):
            return [repr(value.pattern), value.flags]
        if id(value) in self._seen:
            return "again"
        self._seen[id(value)] = value  # kept, so that its id stays its own
        if isinstance(value, Mapping):
            return [[self.value(key), self.value(each)] for key, each in value.items()]
        if isinstance(value, list | tuple):
            return [self.value(each) for each in value]
        if isinstance(value, set | frozenset):
            return sorted(json.dumps(self.value(each)) for each in value)
        if isinstance(value, partial):
            return self.value((value.func, value.args, value.keywords))
        if isinstance(value, MethodType):
            return [value.__name__, self.value(value.__self__)]
        if isinstance(value, ModuleType):
            if (file := _own_file(value)) and value.__name__ != "__main__":
                self.sources.add_file(file, None)
            return "module"
        if isinstance(value, FunctionType | type):
            return self._definition(value)
        if wrapped := inspect.getattr_static(value, "__wrapped__", None):
            return self.value(wrapped)
        return self._instance(value)

    def _definition(self, value: Any) -> Any:
        module = sys.modules.get(value.__module__)
        file = _own_file(module)
        if getattr(module, "__file__", None) and not file:  # a library's
            return value.__qualname__
        is_named = getattr(module, value.__qualname__, None) is value
        if file and is_named and module and module.__name__ != "__main__":
            self.sources.add_file(file, [value.__qualname__])
            return value.__qualname__
        if isinstance(value, type):
            members = {n: v for n, v in vars(value).items() if not n.startswith("_") or callable(v)}
            return self.value((value.__bases__, members))
        return self._function(value)

    def _function(self, function: FunctionType) -> Any:
        """One that no file defines by name, such as a lambda or a notebook's, as it is now."""
        codes = list(_nested(function.__code__))
        outer = {n: function.__globals__[n] for n in _globals(codes) if n in function.__globals__}
        for name, cell in zip(codes[0].co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                outer[name] = cell.cell_contents
        constants = [
            [c for c in code.co_consts if not isinstance(c, CodeType) and c is not function.__doc__]
            for code in codes
        ]
        text = [[code.co_code.hex(), code.co_names, code.co_varnames] for code in codes]
        self._words.update(word for code in codes for word in code.co_names)
        self._words.update(word for each in constants for word in each if isinstance(word, str))
        defaults = function.__defaults__, function.__kwdefaults__
        return [text, self.value((constants, defaults, _without_state(outer, codes)))]

    def _instance(self, value: Any) -> Any:
        kind = type(value)
        module = sys.modules.get(kind.__module__)
        if kind.__module__ == "builtins" or getattr(module, "__file__", None):
            is_settings = kind.__name__ in ("Namespace", "SimpleNamespace")
            if not (_own_file(module) or is_settings):
                return kind.__name__
        methods = [
            method
            for each in kind.__mro__
            for name, method in vars(each).items()
            if isinstance(method, FunctionType) and not name.endswith("init__")
        ]
        codes = [code for method in methods for code in _nested(method.__code__)]
        slots = {n: getattr(value, n, None) for n in getattr(kind, "__slots__", ())}
        described: dict[str, Any] = {}
        self._objects.append((_without_state(getattr(value, "__dict__", slots), codes), described))
        return [self.value(kind), described]


def _without_state(values: Mapping[str, Any], codes: list[CodeType]) -> dict[str, Any]:
    """What the code itself changes, such as a counter or a cache, is no part of its meaning."""
    steps = [step for code in codes for step in dis.get_instructions(code)]
    stored = {s.argval for s in steps if s.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")}
    lines: dict[tuple[int, int | None], list[dis.Instruction]] = {}
    for number, code in enumerate(codes):
        for step in dis.get_instructions(code):
            lines.setdefault((number, step.positions and step.positions.lineno), []).append(step)
    filled = {
        step.argval
        for line in lines.values()
        if any(map(_changes_a_container, line))
        for step in line
        if isinstance(step.argval, str)
    }
    return {
        name: value
        for name, value in sorted(values.items())
        if name not in stored and not (name in filled and isinstance(value, _CONTAINERS))
    }


def _changes_a_container(step: dis.Instruction) -> bool:
    is_method = step.opname in ("LOAD_METHOD", "LOAD_ATTR") and step.argval in _CHANGE_A_CONTAINER
    return is_method or step.opname == "STORE_SUBSCR"


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _globals(codes: list[CodeType]) -> set[str]:
    steps = (step for code in codes for step in dis.get_instructions(code))
    return {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def _own_file(module: ModuleType | None) -> Path | None:
    file = Path(getattr(module, "__file__", None) or "")
    if not module or file.suffix != ".py" or module.__name__.partition(".")[0] == "baton":
        return None
    return None if is_library(file) else file


def _classes_in(settings: Any) -> Iterator[Any]:
    """verl's tool files name each class as `package.module.Class`, beside its config."""
    if isinstance(settings, Mapping) and isinstance(name := settings.get("class_name"), str):
        yield name if ":" in name else ":".join(name.rsplit(".", 1))
        yield (settings.get("config"),)
    elif isinstance(settings, Mapping | list):
        for each in settings.values() if isinstance(settings, Mapping) else settings:
            yield from _classes_in(each)
