"""The table in keys.yaml: what becomes of each of verl's keys."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from importlib.resources import files
from typing import Any, Literal, TypeVar

from baton.config import yaml_io

T = TypeVar("T")

ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{name}" for name in ("actor", "model", "rollout"))
_TRAINED = "{actor_rollout_ref.actor,actor_rollout_ref.ref,critic}"
_BACK_ENDS = "{fsdp_config,fsdp,model.fsdp_config,megatron,mindspeed,veomni,torchtitan,engine}"
_BRACES = re.compile(r"\{([^{}]*)\}")


@dataclass(frozen=True, slots=True)
class Decision:
    kind: Literal["translated", "not_needed", "unsupported"]
    reason: str = ""
    default: Any = None
    harmless: tuple[Any, ...] = ()


def decide(key: str) -> Decision | None:
    """For a key in its present spelling. None if it is unknown."""
    found = _match(key, _decisions())
    return found and found[0]


def is_section(key: str) -> bool:
    return any(known.startswith(f"{key}.") for known in (*_decisions(), *_older()))


def present_name(key: str) -> str:
    while found := _match(key, _older()):
        key = found[0].replace("*", found[1])
    return key


def nearest(key: str) -> str:
    """A key that ends in the same name, if there is one: sections are what people get wrong."""
    known = [name.rstrip(".*") for name in _decisions()]
    if whole := [name for name in known if name.endswith(f".{key}")]:
        return min(whole, key=len)
    names = {name.rpartition(".")[2] for name in known}
    last = get_close_matches(key.rpartition(".")[2], names, n=3, cutoff=0.75)
    alike = [name for name in known if name.rpartition(".")[2] in last]
    return get_close_matches(present_name(key), alike or known, n=1, cutoff=0)[0]


def sft_name(key: str) -> str:
    return re.sub(r"^actor_rollout_ref\.(actor\.)?", "", key).replace("megatron.", "engine.")


def sft_defaults() -> dict[str, Any]:
    return dict(_table()["sft_defaults"])


def _match(key: str, table: dict[str, T]) -> tuple[T, str] | None:
    """The longest pattern's entry, and the text that its `*` stands for."""
    if key in table:
        return table[key], ""
    ends = (end for end in range(len(key), 0, -1) if f"{key[:end]}*" in table)
    return next(((table[f"{key[:end]}*"], key[end:]) for end in ends), None)


@cache
def _table() -> dict[str, Any]:
    return dict(yaml_io.parse((files(__package__) / "keys.yaml").read_bytes(), "keys.yaml"))


@cache
def _older() -> dict[str, str]:
    return {key: now for old, now in _table()["older"].items() for key in _spell("", old)}


@cache
def _decisions() -> dict[str, Decision]:
    """Later parts win: the actor's offload is translated, where the critic's is not needed."""
    table = _table()
    found: dict[str, Decision] = {}
    for reason, rows in table["not_needed"].items():
        for prefix, names in rows.items():
            keys = (key for name in names.split() for key in _spell(prefix, name))
            found |= dict.fromkeys(keys, Decision("not_needed", reason))
    for reason, rows in table["unsupported"].items():
        for prefix, names in rows.items():
            for name, harmless in names.items():
                decision = Decision("unsupported", reason, harmless=(None, *harmless))
                found |= dict.fromkeys(_spell(prefix, name), decision)
    for prefix, names in table["translated"].items():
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
