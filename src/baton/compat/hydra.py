"""Hydra's command line, config files and `${...}`, as far as verl's configs and scripts use them.

Hydra itself could compose a config only from verl's own tree of YAML files, and OmegaConf could
resolve an interpolation only in such a tree.
"""

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from baton.config import yaml_io
from baton.errors import ConfigError

Entry = tuple[str, Any]  # a dotted key and its value
REMOVED: Any = object()
Lookup = Callable[[str], Any]  # raises KeyError

_FLAGS = {"-cn": "--config-name", "-cp": "--config-path", "-cd": "--config-dir"}
# verl's own files. Their defaults are in the table, so they need not be found.
_TRAINERS = re.compile(r"(?:_generated_)?ppo_(?:(megatron|veomni|torchtitan)_)?trainer")
_PARTS = re.compile(
    r"(?:actor|algorithm|critic|data|distillation|engine|model|optim|profiler|ref|reward"
    r"|reward_model|rollout|transfer_queue)/\w+|legacy_reward_impl|sft_trainer_engine"
)

_OVERRIDE = re.compile(r"(~|\+\+?)?([\w$./-]+)(?:@([\w$.-]*))?(?:=(.*))?", re.DOTALL)
_DIGITS = r"\d(?:_?\d)*"
_INT = re.compile(r"[-+]?(?:0|[1-9](?:_?\d)*)")
_FLOAT = re.compile(
    rf"[-+]?(?:(?:(?:0|[1-9](?:_?\d)*)\.?|(?:0|[1-9](?:_?\d)*)?\.{_DIGITS})(?:e[-+]?{_DIGITS})?"
    r"|inf|nan)",
    re.IGNORECASE,
)
_WORDS = {"null": None, "true": True, "false": False}
_SWEEP = re.compile(r"(?:choice|range|interval|glob|sort|shuffle|tag)\(.*\)")


def read_command(arguments: Sequence[str]) -> list[Entry]:
    """Each key with its value, or REMOVED, in the order in which they apply."""
    flags, overrides, rest = {}, [], iter(arguments)
    for argument in rest:
        if not argument.startswith("-"):
            overrides += [parse_override(argument)] if argument.strip() else []
            continue
        name, equals, text = argument.partition("=")
        if (name := _FLAGS.get(name, name)) not in _FLAGS.values():
            raise ConfigError(
                f"baton verl has no option {name}. It takes --print, --dry-run, "
                f"{', '.join(_FLAGS.values())} and key=value, and makes one run."
            )
        flags[name] = text if equals else next(rest, "")
        if not flags[name]:
            raise ConfigError(f"{name} needs a value.")
    folders = [Path(flags[f]).expanduser() for f in ("--config-path", "--config-dir") if f in flags]
    files = _Files(folders or [Path()], {each.key: each.value for each in overrides})
    entries = list(files.read(flags.get("--config-name", "ppo_trainer"), ""))
    for key, value, is_removal, package in overrides:
        if is_removal:
            entries.append((package or key, REMOVED))
        elif key not in files.used_groups:
            entries += flatten(package or key, value)
    return entries


class _Files:
    """Composes config files. `choices` are options by group, and win over a defaults list."""

    def __init__(self, folders: list[Path], choices: dict[str, Any]) -> None:
        self._folders, self._choices = folders, choices
        self._open: list[Path] = []
        self.used_groups: set[str] = set()

    def read(self, name: str, package: str, *, is_optional: bool = False) -> Iterator[Entry]:
        name = name.removesuffix(".yaml").removesuffix(".yml")
        paths = [folder / f"{name}{end}" for folder in self._folders for end in (".yaml", ".yml")]
        path = next(filter(Path.is_file, paths), None)
        if path is not None:
            yield from self._read_file(path.resolve(), name.rpartition("/")[0], package)
        elif own := _TRAINERS.fullmatch(name) or re.fullmatch(r"model_engine/(\w+)", name):
            yield from [("model_engine", own[1])] if own[1] else []
        elif not (is_optional or _PARTS.fullmatch(name)):
            raise ConfigError(
                f"There is no config {name}.yaml in "
                f"{' or '.join(str(folder.absolute()) for folder in self._folders)}. Give its "
                "folder as --config-path, in full or from the working directory."
            )

    def _read_file(self, path: Path, group: str, package: str) -> Iterator[Entry]:
        if path in self._open:
            raise ConfigError(f"{path} is among its own defaults. Take it out of that list.")
        try:
            source = path.read_bytes()
        except OSError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
        if not source.strip():
            raise ConfigError(f"{path} is empty. Write the settings into it, or leave it out.")
        content = yaml_io.parse(source, str(path)) or {}
        if not isinstance(content, dict) or not isinstance(content.get("defaults", []), list):
            raise ConfigError(f"{path} should hold a mapping, whose defaults are a list.")
        if header := re.match(rb"\W*(?:#.*\s*)*?# ?@package +([\w.]+)", source):
            package = _join("", header[1].decode()) if header[1] != b"_group_" else package
        hydra, defaults = content.pop("hydra", None), content.pop("defaults", [])
        for place in hydra.get("searchpath") or [] if isinstance(hydra, dict) else []:
            if str(place).startswith("file://"):
                self._folders.append(Path(place.removeprefix("file://")))
        for entry in defaults:
            for key, option in entry.items() if isinstance(entry, dict) else ():
                if str(key).startswith("override "):
                    self._choices.setdefault(key.split()[-1].lstrip("/").split("@")[0], option)
                    yield from [("model_engine", option)] if key.endswith("model_engine") else []
        self._open.append(path)
        for entry in defaults if "_self_" in defaults else [*defaults, "_self_"]:
            if entry == "_self_":
                yield from flatten(package, content)
            else:
                yield from self._read_default(entry, group, package)
        self._open.pop()

    def _read_default(self, entry: Any, group: str, package: str) -> Iterator[Entry]:
        for key, option in entry.items() if isinstance(entry, dict) else [(entry, "")]:
            *words, last = str(key).split() or [""]
            path, at, inner = last.partition("@")
            own = path if option != "" else path.rpartition("/")[0]
            inner = inner if at else own.strip("/").replace("/", ".")
            path = path[1:] if path.startswith("/") else _inside(group, path)
            if option != "":
                chosen = self._choices.get(path)
                self.used_groups |= {path} if isinstance(chosen, str | list) else set()
                option = self._choices[path] = chosen if path in self.used_groups else option
            if "override" in words or option is None:
                continue
            for each in option if isinstance(option, list) else [option]:
                each = re.sub(r"\$\{(\w+)\}", lambda m: str(self._choices.get(m[1])), str(each))
                name = f"{path}/{each}" if each else path
                yield from self.read(name, _join(package, inner), is_optional="optional" in words)


def _inside(group: str, path: str) -> str:
    if path.startswith("../"):
        return _inside(group.rpartition("/")[0], path.removeprefix("../"))
    return f"{group}/{path}" if group else path


def _join(package: str, inner: str) -> str:
    parts = [package, *inner.split(".")]
    parts = parts[parts.index("_global_") + 1 :] if "_global_" in parts else parts
    return ".".join(part for part in parts if part not in ("", "_here_"))


def flatten(key: str, value: Any) -> Iterator[Entry]:
    """Dotted keys. A mapping is merged into what is there, so an empty one says nothing."""
    if not isinstance(value, Mapping):
        yield key, value
    elif key.count(".") > 32:
        raise ConfigError(f"{key:.80} holds itself, or is nested too deeply.")
    else:
        for name, inner in value.items():
            if name != "_target_":
                yield from flatten(f"{key}.{name}" if key else str(name), inner)


def nest(values: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in values.items():
        *parents, name = key.split(".")
        holder = nested
        for parent in parents:
            if not isinstance(holder.get(parent), dict):
                holder[parent] = {}
            holder = holder[parent]
        holder[name] = value
    return nested


class Override(NamedTuple):
    """One argument: `key=value`, `+key=value`, `++key=value` or `~key`."""

    key: str
    value: Any
    is_removal: bool
    package: str | None  # of `group@package=option`


def parse_override(argument: str) -> Override:
    """Read one argument. Its `+` is optional, as the need for it varies with verl's version."""
    found = _OVERRIDE.fullmatch(argument)
    if not found or (found[4] is None and found[1] != "~"):
        raise ConfigError(
            f"The argument {argument!r:.200} is not key=value. If it is part of a list or a text "
            "with spaces, put quotes around that."
        )
    mark, key, package, text = found.groups()
    try:
        return Override(key, _parse_value(text or ""), mark == "~", package)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"Cannot read the value in {argument!r:.200}: {error}.") from None


def _parse_value(text: str) -> Any:
    """A value in Hydra's grammar, or ValueError. Interpolations stay as text."""
    reader = _ValueParser(text)
    value = reader.value(",")
    if reader.takes(",") or _SWEEP.match(text):
        raise ValueError(
            "Hydra takes that for a sweep, and baton makes one run. Write a list as [a,b], and "
            "put quotes around a text that has a comma"
        )
    if reader.rest:
        raise ValueError(f"{reader.rest!r:.40} follows its end")
    return value


class _ValueParser:
    """A recursive-descent parser of one value."""

    def __init__(self, text: str) -> None:
        self.rest = text

    def takes(self, mark: str) -> bool:
        self.rest = self.rest.lstrip()
        is_next = self.rest.startswith(mark)
        self.rest = self.rest.removeprefix(mark)
        return is_next

    def value(self, ends: str) -> Any:
        if self.takes("["):
            return [self.value(",]") for _ in self._items("]")]
        if self.takes("{"):
            return dict(self._pair() for _ in self._items("}"))
        for quote in "'\"":
            if self.takes(quote):
                return self._quoted(quote)
        return self._bare(ends)

    def _items(self, close: str) -> Any:
        """Yields wherever an item stands next."""
        while not self.takes(close):
            if not self.rest:
                raise ValueError(f"a {close} is missing. The shell may have split it at a space")
            if self.rest.startswith(","):
                raise ValueError("an item is empty")
            yield
            if not self.takes(",") and self.rest and not self.rest.startswith(close):
                raise ValueError(f"a comma or {close} should come before {self.rest!r:.40}")

    def _pair(self) -> tuple[str, Any]:
        key = str(self.value(":,}"))
        if not self.takes(":"):
            raise ValueError(f"{key} has no value. Write a mapping as {{key:value}}")
        return key, self.value(",}")

    def _quoted(self, quote: str) -> str:
        """Backslashes are special only before a quote, where two stand for one."""
        for found in re.finditer(rf"(\\*){quote}", self.rest):
            if len(found[1]) % 2 == 0:
                text, self.rest = self.rest[: found.end()], self.rest[found.end() :]
                return re.sub(rf"(\\+){quote}", lambda m: m[1][: len(m[1]) // 2] + quote, text)[:-1]
        raise ValueError(f"a {quote} is not closed")

    def _bare(self, ends: str) -> Any:
        text, depth, place = "", 0, len(self.rest)
        for found in re.finditer(r"\\[\\()\[\]{}:=, \t]|\$\{|.", self.rest, re.DOTALL):
            piece = found[0]
            if not depth and piece in ends:
                place = found.start()
                break
            depth += (piece == "${") - (piece == "}" and depth > 0)
            text += piece if depth or piece == "${" else piece[-1]
        text, self.rest = text.strip(), self.rest[place:]
        if _INT.fullmatch(text):
            return int(text)
        return float(text) if _FLOAT.fullmatch(text) else _WORDS.get(text.lower(), text)


def resolve(value: Any, key: str, lookup: Lookup) -> Any:
    """`key`'s value with each `${...}` filled in. A whole one keeps its target's type."""
    if isinstance(value, list):
        return [resolve(item, key, lookup) for item in value]
    if isinstance(value, dict):
        return {name: resolve(item, f"{key}.{name}", lookup) for name, item in value.items()}
    if not isinstance(value, str) or "${" not in value:
        return value
    before, _, rest = value.partition("${")
    if before.endswith("\\"):
        return f"{before[:-1]}${{{resolve(rest, key, lookup)}"
    depth, end = 1, 0
    while depth and end < len(rest):
        depth += (rest[end] == "{") - (rest[end] == "}")
        end += 1
    if depth:
        raise ConfigError(f"{key} has a ${{ that is not closed. For plain text, write \\${{.")
    found, after = _evaluate(rest[: end - 1].strip(), key, lookup), rest[end:]
    return f"{before}{found}{resolve(after, key, lookup)}" if before or after else found


def _evaluate(body: str, key: str, lookup: Lookup) -> Any:
    def text(part: str) -> str:
        return str(resolve(part.strip(), key, lookup))

    def target(part: str) -> Any:
        path = text(part)
        name = path.lstrip(".")
        if dots := len(path) - len(name):
            name = ".".join([*key.split(".")[:-dots], name])
        return lookup(name)

    def typed(part: str) -> Any:
        with suppress(ValueError):
            return resolve(_parse_value(part), key, lookup)
        return text(part)

    resolver, colon, arguments = body.partition(":")
    first, comma, default = arguments.partition(",")
    if not colon or "${" in resolver:
        with suppress(KeyError):
            return target(body)
        cause = "which is not set. Set that key. If it is the shell's, use double quotes"
    elif resolver == "oc.select":
        with suppress(KeyError):
            return target(first)
        return typed(default) if comma else None
    elif resolver in ("oc.env", "env"):
        if text(first) in os.environ:
            return os.environ[text(first)]
        if comma:
            return None if (fallback := typed(default)) is None else str(fallback)
        cause = "but that environment variable is not set. Export it"
    elif resolver == "oc.decode":
        return typed(text(arguments))
    elif resolver == "now":
        return time.strftime(text(arguments))
    elif body == "hydra:runtime.cwd":
        return str(Path.cwd())
    else:
        cause = "but the only resolvers are oc.env, oc.select, oc.decode and now. Give the value"
    raise ConfigError(f"{key} refers to ${{{body}}}, {cause}.")
