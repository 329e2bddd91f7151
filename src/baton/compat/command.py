"""From the arguments of a verl command, and the config files that they name, to dotted keys."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from baton.compat.entries import REMOVED, Entry, flatten
from baton.compat.overrides import parse_override
from baton.config import yaml_io
from baton.errors import ConfigError

_FLAGS = {"-cn": "--config-name", "-cp": "--config-path", "-cd": "--config-dir"}
# verl's own files. Their defaults are in the table, so they need not be found.
_TRAINERS = re.compile(r"(?:_generated_)?ppo_(?:(megatron|veomni|torchtitan)_)?trainer")
_PARTS = re.compile(
    r"(?:actor|algorithm|critic|data|distillation|engine|model|optim|profiler|ref|reward"
    r"|reward_model|rollout|transfer_queue)/\w+|legacy_reward_impl|sft_trainer_engine"
)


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
    def __init__(self, folders: list[Path], choices: dict[str, Any]) -> None:
        """`choices` are options by their group, which win over those of a defaults list."""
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
