"""Read the folder of a run or an evaluation, which may be growing, and encode it for the page."""

import json
import math
import shlex
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from baton.config import yaml_io
from baton.errors import ConfigError
from baton.records import Metrics
from baton.tracking.folders import read_info, step_files


@dataclass(slots=True)
class StoredRun:
    """A run or an evaluation, as its folder has it."""

    path: Path
    info: dict[str, Any]  # run.json, which an evaluation lacks
    config: dict[str, Any] = field(default_factory=dict)
    metrics: list[Metrics] = field(default_factory=list)  # in order of step, with NaN for null
    notes: list[str] = field(default_factory=list)  # what the page lacks, and why

    @property
    def command(self) -> str:
        return self.info.get("settings", {}).get("command", "train") if self.info else "eval"

    @property
    def step(self) -> int:
        return int(self.metrics[-1]["step"]) if self.metrics else 0

    def values(self, name: str) -> dict[int, float]:
        """A metric, by step."""
        return {int(line["step"]): line[name] for line in self.metrics if name in line}

    def files(self, kind: str) -> dict[int, Path]:
        """The files of `rollouts` or `validation`. One beyond the metrics is not yet whole."""
        if self.command == "eval":
            return {0: self.path / "responses.jsonl"} if kind == "validation" else {}
        last = self.step if (self.path / "metrics.jsonl").exists() else math.inf
        return {step: path for step, path in step_files(self.path / kind).items() if step <= last}


def read_run(path: Path) -> StoredRun:
    try:
        run = StoredRun(path, read_info(path) if path.is_dir() else {})
        if not run.info and not _is_evaluation(path):
            raise ConfigError(_why_no_run(path))
        _read_config(run)
        _read_metrics(run)
    except OSError as error:
        raise ConfigError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    return run


def flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _is_evaluation(path: Path) -> bool:
    return (path / "responses.jsonl").is_file() and (path / "config.yaml").is_file()


def _why_no_run(path: Path) -> str:
    def is_run(folder: Path) -> bool:
        return (folder / "run.json").is_file() or _is_evaluation(folder)

    if not path.exists():
        return f"{path} does not exist. Name the output_dir of a run."
    if (path / "run.json").exists():
        return f"{path / 'run.json'} is damaged, or is not baton's. Name the output_dir of a run."
    inside = sorted(islice(filter(is_run, path.glob("*")), 8))
    if near := inside or list(filter(is_run, path.parents))[:1]:
        return f"{path} is not a run folder. Try: baton report {shlex.join(map(str, near))}"
    return f"{path} is not a run folder: it has no run.json. Name the output_dir of a run."


def _read_config(run: StoredRun) -> None:
    try:
        config = yaml_io.parse((run.path / "config.yaml").read_bytes(), "config.yaml")
    except (FileNotFoundError, ConfigError):  # the parser's message might quote a secret
        config = None
    if isinstance(config, dict):
        run.config = config
    else:
        run.notes.append("config.yaml is missing or damaged, so no settings are shown.")


def _read_metrics(run: StoredRun) -> None:
    path, by_step, damaged = run.path / "metrics.jsonl", {}, []
    if not path.exists():
        run.notes.append("There is no metrics.jsonl, so there are no charts or results.")
        return
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            try:
                line = _numbers(json.loads(text))
                line["step"] = 0 if run.command == "eval" else int(line["step"])
                by_step[line["step"]] = line
            except (ValueError, KeyError, AttributeError, OverflowError):
                if text.strip() and text.endswith(b"\n"):  # else it is still being written
                    damaged.append(number)
    run.metrics = [by_step[step] for step in sorted(by_step)]
    if damaged:
        more = f", and {len(damaged) - 1:,} more" if damaged[1:] else ""
        run.notes.append(f"Left out as damaged: line {damaged[0]:,} of metrics.jsonl{more}.")


def _numbers(line: dict[str, Any]) -> Metrics:
    return {
        sys.intern(name): math.nan if value is None else value
        for name, value in line.items()
        if value is None or isinstance(value, int | float)
    }


def encoded(value: Any) -> bytes:
    """JSON without any `<`, so that no text can end the element that holds it."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    # A lone surrogate gets the same escape as JSON would give it.
    return text.replace("<", "\\u003c").encode(errors="backslashreplace")


def size_of(value: Any) -> int:
    return len(encoded(value))


def short(value: float | None) -> float | None:
    """To twelve digits, which loses only the noise of arithmetic, and as JSON can hold it."""
    if value is None or not math.isfinite(value):
        return None
    return int(value) if value == int(value) and abs(value) < 1e15 else float(f"{value:.12g}")


def fair_share(sizes: list[int], total: int) -> int:
    """The largest limit under which the sizes sum to `total` at most, but at least 2."""
    for done, size in enumerate(sorted(sizes)):
        if size * (len(sizes) - done) > total:
            return max(total // (len(sizes) - done), 2)
        total -= size
    return max(sizes, default=0)
