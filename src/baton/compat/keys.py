"""verl's keys: the table in `table/`, and a command's values with what became of each."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from importlib.resources import files
from typing import Any, Literal, TypeVar

from baton.compat.hydra import REMOVED, Entry, flatten, nest, resolve
from baton.config import yaml_io
from baton.errors import ConfigError, suggestion

T = TypeVar("T")
Keys = dict[str, Any]  # baton's, dotted. None leaves one at its default.

ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{name}" for name in ("actor", "model", "rollout"))
_TRAINED = "{actor_rollout_ref.actor,actor_rollout_ref.ref,critic}"
_BACK_ENDS = "{fsdp_config,fsdp,model.fsdp_config,megatron,mindspeed,veomni,torchtitan,engine}"
_BRACES = re.compile(r"\{([^{}]*)\}")

_OF_RL = ("actor_rollout_ref.", "algorithm.", "critic.", "reward", "custom_reward_function.")
_OF_SFT = ("model.", "optim.", "engine.", "data.messages_key", "data.max_length")
_NO_EFFECT = "they have no effect with these settings"
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True, slots=True)
class Decision:
    """A row of the table: what becomes of one of verl's keys."""

    kind: Literal["translated", "not_needed", "unsupported"]
    reason: str = ""
    default: Any = None
    harmless: tuple[Any, ...] = ()


def decide(key: str) -> Decision | None:
    """The table's row for a key in its present spelling, or None if it is unknown."""
    found = _match(key, _decisions())
    return found and found[0]


def present_name(key: str) -> str:
    """A key as verl spells it now."""
    while found := _match(key, _older()):
        key = found[0].replace("*", found[1])
    return key


def sft_name(key: str) -> str:
    """A key as verl's SFT trainer spells it."""
    return re.sub(r"^actor_rollout_ref\.(actor\.)?", "", key).replace("megatron.", "engine.")


class VerlArgs:
    """A verl command's values over verl's defaults.

    Reading a key counts as using it. A wrong value is noted, and its default is read instead, so
    that `conclude` can name all problems together.
    """

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.notes: list[str] = []
        self._values, self._typed = _merge(entries, self.notes)
        typed = self._typed.values()
        has_rl = any(key.startswith(_OF_RL) for key in typed)
        self.is_sft = not has_rl and any(key.startswith(_OF_SFT) for key in typed)
        self._defaults = dict(_table("sft_defaults")) if self.is_sft else {}
        self._read: set[str] = set()
        self._resolving: list[str] = []
        self._off: tuple[str, ...] = ()
        self._problems: dict[str, str] = {}
        # A user's file may keep values of its own, for others to refer to.
        self._targets = set(re.findall(r"\$\{(?:oc\.select:)?([\w.]+)", str(self._values)))
        for key in [key for key in self._values if not decide(key) and decide(f"{key}.")]:
            is_read = _kind(f"{key}.") == "translated"
            mapping = self._lookup(key) if is_read else self._values[key]
            if isinstance(mapping, dict | None) or str(mapping).startswith("${"):
                del self._values[key]  # a whole section, which is null or refers to another
                self._values = dict(flatten(key, mapping or {}) if is_read else ()) | self._values

    def __contains__(self, key: str) -> bool:
        return self._values.get(key) is not None

    def __getitem__(self, key: str) -> Any:
        self._read.add(key)
        return self._lookup(key)

    def is_changed(self, key: str) -> bool:
        return key in self and self._lookup(key) != self._default(key)

    def matches(self, key: str, pattern: str) -> bool:
        """For a key that is unsupported but for such values. Only they count as used."""
        return bool(re.fullmatch(pattern, str(self._lookup(key))) and self[key])

    def inside(self, prefix: str) -> list[str]:
        """The translated keys that were given below `prefix`."""
        keys = [key for key in self._values if key.startswith(f"{prefix}.")]
        return [key for key in keys if _kind(key) == "translated"]

    def below(self, prefix: str) -> dict[str, Any]:
        """The mapping of the user's choosing at `prefix`."""
        return nest({key.removeprefix(f"{prefix}."): self[key] for key in self.inside(prefix)})

    def hand_over(self, prefix: str, reader: str) -> dict[str, Any]:
        """All that was given below `prefix`, for the user's code, with any keys of its own."""
        keys = [key for key in self._values if key.startswith(f"{prefix}.")]
        unknown = [key for key in keys if not decide(key)]
        if own := [key for key in unknown if not _is_misspelt(key, prefix)]:
            self._targets.update(own)
            self.notes.append(f"verl has no {', '.join(own)}, which only {reader} gets.")
        return nest({key.removeprefix(f"{prefix}."): self._lookup(key) for key in keys})

    def flag(self, key: str) -> bool:
        value = self[key]
        if value in (None, 0, 1) or str(value).lower() in _FLAGS:
            return _FLAGS.get(str(value).lower(), bool(value))
        return bool(self._instead(key, "it should be true or false"))

    def number(self, key: str) -> Any:
        """An int or a float. null is the default, which may be None."""
        value = self[key]
        if value is None or value == "None":  # as Python's word for null is often typed
            return self._default(key)
        with suppress(TypeError, ValueError, OverflowError):
            if not isinstance(value, bool) and math.isfinite(number := float(value)):
                return value if isinstance(value, int | float) else number
        return self._instead(key, "it should be a number")

    def count(self, key: str, least: int = 1) -> Any:
        """Where `least` is below 1, such values turn a thing off, and give None."""
        number = self.number(key)
        if number is not None and (number % 1 or number < least):
            number = self._instead(key, f"it should be a whole number from {least}")
        return int(number) if number is not None and number > 0 else None

    def choice(self, key: str, options: Mapping[Any, T]) -> T:
        value = self[key]
        if isinstance(value, list | dict) or value not in options:
            names = [name for name in options if name is not None]
            self.refuse(key, f"baton has {', '.join(names)}.{suggestion(str(value), names)}")
            return options.get(self._default(key), next(iter(options.values())))
        return options[value]

    def turn_off(self, *prefixes: str) -> None:
        """The run has no such part, so nothing that is said of it can change the result."""
        self._off += prefixes

    def name(self, key: str) -> str:
        return self._typed.get(key, key)

    def refuse(self, key: str, reason: str, *, shows_value: bool = True) -> None:
        value = self._lookup(key) if shows_value else "..."
        shown = f"{str(value).lower() if isinstance(value, bool) else value!s:.80}"
        end = "" if reason.endswith((".", "?")) else "."
        self._problems.setdefault(key, f"{self.name(key)}={shown}: {reason}{end}")

    def conclude(self) -> dict[str, list[str]]:
        """The keys that were given and are not needed, by reason. Raises for all that cannot be."""
        unneeded: dict[str, list[str]] = {}
        for key in self._values:
            decision, name = decide(key), self.name(key)
            if decision is None:
                if not any(f"{name}.".startswith(f"{target}.") for target in self._targets):
                    near = sft_name(_nearest(name)) if self.is_sft else _nearest(name)
                    self._problems[key] = f"{name}: unknown key. Did you mean {near}?"
            elif key in self._read:
                continue
            elif decision.kind == "not_needed":
                unneeded.setdefault(decision.reason, []).append(name)
            elif decision.kind == "translated" or key.startswith(self._off):
                unneeded.setdefault(_NO_EFFECT, []).append(name)
            elif self._is_harmless(key, decision):
                unneeded.setdefault("baton does so anyway", []).append(name)
            else:
                self.refuse(key, f"unsupported, as {decision.reason}")
        if self._problems:
            lines = "".join(f"\n  {line}" for line in self._problems.values())
            raise ConfigError(f"baton cannot make this verl run. Change or remove:{lines}")
        return unneeded

    def _is_harmless(self, key: str, decision: Decision) -> bool:
        value = self._values[key]
        with suppress(ConfigError):  # verl's own files refer to keys that have no default here
            value = self._lookup(key)
        return value in decision.harmless

    def _instead(self, key: str, reason: str) -> Any:
        self.refuse(key, reason)
        return self._default(key)

    def _default(self, key: str) -> Any:
        decision = decide(key)
        if decision is None or decision.kind != "translated":
            raise KeyError(key)
        return resolve(self._defaults.get(key, decision.default), key, self._target)

    def _target(self, name: str) -> Any:
        """What an interpolation refers to."""
        key = present_name(name)
        inner = [k for k in self._values if k.startswith(f"{key}.")]
        if inner and key not in self._values:
            return nest({k.removeprefix(f"{key}."): self._lookup(k) for k in inner})
        self._read |= {key} if _kind(key) == "translated" else set()
        return self._lookup(key)

    def _lookup(self, key: str) -> Any:
        if key in self._resolving:
            raise ConfigError(f"{' -> '.join([*self._resolving, key])} is a circle. Give a value.")
        self._resolving.append(key)
        try:
            if key not in self._values:
                return self._default(key)
            return resolve(self._values[key], self.name(key), self._target)
        finally:
            self._resolving.pop()


def _merge(entries: Iterable[Entry], notes: list[str]) -> tuple[dict[str, Any], dict[str, str]]:
    """By each key's present name: its last value, and the spelling in which that was given."""
    values: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    for typed, value in entries:
        key = present_name(typed)
        if value is REMOVED:
            below = (f"{key}.", present_name(f"{typed}."))
            values = {k: v for k, v in values.items() if k != key and not k.startswith(below)}
            continue
        if _says_nothing(typed, key, value):
            continue
        if key in values and spellings[key] != typed and (decision := decide(key)):
            if value == decision.default:  # verl's files list both spellings, and users change one
                continue
            if values[key] not in (None, value, decision.default):
                notes.append(f"{typed} replaces {spellings[key]}, which is the same setting.")
        values[key], spellings[key] = value, typed
    return values, {key: spellings[key] for key in values}


def _says_nothing(typed: str, key: str, value: Any) -> bool:
    """verl's files hold null for a section or an older spelling, or fill one in from the other."""
    if isinstance(value, str) and (target := re.match(r"\$\{(?:oc\.select:)?([\w.]+)", value)):
        return target[1] != typed and present_name(target[1]) == key
    if value is None:
        is_section = any(known.startswith(f"{key}.") for known in (*_decisions(), *_older()))
        return typed != key or (is_section and not decide(key))
    return bool(value == "???")


def _kind(key: str) -> str | None:
    decision = decide(key)
    return decision.kind if decision else None


def _is_misspelt(key: str, prefix: str) -> bool:
    names = [name.removeprefix(prefix) for name in _decisions() if name.startswith(f"{prefix}.")]
    return bool(get_close_matches(key.removeprefix(prefix), names, cutoff=0.92))


def _nearest(key: str) -> str:
    """A key that ends in the same name, if there is one: sections are what people get wrong."""
    known = [name.rstrip(".*") for name in _decisions()]
    if whole := [name for name in known if name.endswith(f".{key}")]:
        return min(whole, key=len)
    names = {name.rpartition(".")[2] for name in known}
    last = get_close_matches(key.rpartition(".")[2], names, n=3, cutoff=0.75)
    alike = [name for name in known if name.rpartition(".")[2] in last]
    return get_close_matches(present_name(key), alike or known, n=1, cutoff=0)[0]


def _match(key: str, table: dict[str, T]) -> tuple[T, str] | None:
    """The longest pattern's entry, and the text that its `*` stands for."""
    if key in table:
        return table[key], ""
    ends = (end for end in range(len(key), 0, -1) if f"{key[:end]}*" in table)
    return next(((table[f"{key[:end]}*"], key[end:]) for end in ends), None)


@cache
def _table(part: str) -> list[tuple[str, Any]]:
    """That part's rows in all the files."""
    return [row for content in _files() for row in content.get(part, {}).items()]


@cache
def _files() -> list[Any]:
    paths = sorted((files(__package__) / "table").iterdir(), key=str)
    return [yaml_io.parse(p.read_bytes(), p.name) for p in paths if p.name.endswith(".yaml")]


@cache
def _older() -> dict[str, str]:
    return {key: now for old, now in _table("older") for key in _spell("", old)}


@cache
def _decisions() -> dict[str, Decision]:
    """Later parts win: the actor's offload is translated, where the critic's is not needed."""
    found: dict[str, Decision] = {}
    for reason, rows in _table("not_needed"):
        for prefix, names in rows.items():
            keys = (key for name in names.split() for key in _spell(prefix, name))
            found |= dict.fromkeys(keys, Decision("not_needed", reason))
    for reason, rows in _table("unsupported"):
        for prefix, names in rows.items():
            for name, harmless in names.items():
                decision = Decision("unsupported", reason, harmless=(None, *harmless))
                found |= dict.fromkeys(_spell(prefix, name), decision)
    for prefix, names in _table("translated"):
        for name, default in names.items():
            found |= dict.fromkeys(_spell(prefix, name), Decision("translated", default=default))
    return found


def _spell(prefix: str, name: str) -> Iterator[str]:
    prefix = prefix.replace("$engine", f"$trained.{_BACK_ENDS}").replace("$trained", _TRAINED)
    pattern = f"{prefix}.{name}" if prefix else name
    if not (braces := _BRACES.search(pattern)):
        yield pattern
        return
    for choice in braces[1].split(","):
        yield from _spell("", pattern[: braces.start()] + choice + pattern[braces.end() :])
