"""The run folder. docs/run-folder.md describes its format."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from baton.config import Config
from baton.errors import ConfigError, TrainingError
from baton.records import Metrics
from baton.tracking.files import (
    metrics_line,
    replace_file,
    write_config,
    write_lines,
    write_tokenizer,
)
from baton.tracking.lines import rollout_line
from baton.tracking.observer import StepReport

FORMAT = 1
_FILES = (
    "rollouts",
    "model",
    "config.yaml",
    "metrics.jsonl",
    "validation",
    "rows",
    "tokenizer.json",
    "run.json",
)


def read_info(folder: Path) -> dict[str, Any]:
    """run.json, or nothing where the folder has none of baton's."""
    try:
        info = json.loads((folder / "run.json").read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    if not (isinstance(info, dict) and "baton" in info and isinstance(info.get("format"), int)):
        return {}
    if info["format"] > FORMAT:
        raise ConfigError(
            f"The run in {folder} has format {info['format']}, and this baton reads up to "
            f"{FORMAT}. Upgrade baton."
        )
    return info


class RunFolder:
    """One process at a time holds it, until leaving the `with` block."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.info: dict[str, Any] = {}  # run.json, or nothing where there is no run
        self.history: list[Metrics] = []
        self._lines: list[str] = []  # the same, as in metrics.jsonl
        self._unfinished = path / "validation" / ".partial"  # the batches so far
        self._lock = FileLock(path / ".lock", blocking=False, thread_local=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release(force=True)

    def open(self) -> None:
        """Take hold of the run that is here, if there is one. A new folder is not yet created."""
        with self._checking():
            if (self.path / ".lock").exists() or self._read_info():
                self._lock.acquire()
            self.info = self._read_info()

    def claim(self) -> None:
        with self._checking():
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            if self._read_info() != self.info:  # another process has been here since `open`
                raise Timeout(self._lock.lock_file)

    @property
    def has_results(self) -> bool:
        """A run without any may be replaced by another."""
        names = ("rollouts", "model")
        return bool(self.info.get("saved_step")) or any((self.path / n).exists() for n in names)

    def is_finished(self, steps: int) -> bool:
        return self.info.get("finished_step") == steps and (self.path / "model").is_dir()

    @property
    def step(self) -> int:
        return int(self.history[-1]["step"]) if self.history else 0

    @property
    def is_validated(self) -> bool:
        return bool(self.history) and "time/validation" in self.history[-1]

    @property
    def metrics_text(self) -> str:
        return "".join(self._lines)

    def read_history(self) -> None:
        with suppress(OSError, ValueError):  # a finished run does not need it
            self._set_history((self.path / "metrics.jsonl").read_text(encoding="utf-8"))

    def start(self, config: Config, step: int, metrics: str, **info: Any) -> None:
        """Put the folder as it was after `step`, whose metrics.jsonl read `metrics`."""
        info = {"saved_step": step, "finished_step": None, **info}
        self.note(format=FORMAT, baton=version("baton-rl"), **info)
        with self._writing():
            self._set_history(metrics)
            replace_file(self.path / "metrics.jsonl", self._lines)
            for path in (*self.path.glob("rollouts/step_*"), *self.path.glob("validation/step_*")):
                number = path.name.removeprefix("step_").removesuffix(".jsonl")
                if number.isdecimal() and (int(number) > step or not step):
                    path.unlink()
            self._unfinished.unlink(missing_ok=True)
            write_config(self.path, config)

    def keep_tokenizer(self, tokenizer: Any) -> None:
        with self._writing():
            write_tokenizer(self.path, tokenizer)

    def note(self, **info: Any) -> None:
        with self._writing():
            replace_file(self.path / "run.json", [json.dumps(self.info | info, indent=1), "\n"])
        self.info |= info

    def record(self, report: StepReport) -> None:
        """A second report of the last step brings a validation that a stop had cut short."""
        with self._writing():
            if report.validation:
                write_lines(self._unfinished, map(rollout_line, report.validation), append=True)
        if not report.metrics:
            return
        is_second = bool(self.history) and self.step == report.step
        metrics = {"step": report.step, **(self.history[-1] if is_second else {}), **report.metrics}
        line, kept = metrics_line(metrics), len(self.history) - is_second
        name = f"step_{report.step}.jsonl"
        with self._writing():
            if report.rollouts:
                write_lines(self.path / "rollouts" / name, map(rollout_line, report.rollouts))
            if report.validation:
                self._unfinished.replace(self._unfinished.with_name(name))
            # Last, so that a step with a line here has all its files.
            if is_second:
                replace_file(self.path / "metrics.jsonl", [*self._lines[:kept], line])
            else:
                with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
                    file.write(line)
        self.history[kept:], self._lines[kept:] = [metrics], [line]

    def _set_history(self, text: str) -> None:
        self._lines = text.splitlines(keepends=True)
        self.history = [
            {key: math.nan if value is None else value for key, value in json.loads(line).items()}
            for line in self._lines
        ]

    def _read_info(self) -> dict[str, Any]:
        """Refuses a folder in which a run would write over files that are not its own."""
        if info := read_info(self.path):
            return info
        if name := next((name for name in _FILES if (self.path / name).exists()), None):
            raise ConfigError(
                f"output_dir is {self.path}, which already holds {name}, but no run.json of "
                "baton's. A run would write over it. Set another output_dir, or move that away."
            )
        return {}

    @contextmanager
    def _checking(self) -> Iterator[None]:
        try:
            yield
        except Timeout:
            raise ConfigError(
                f"output_dir is {self.path}, which another run is using. Set another output_dir."
            ) from None
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise ConfigError(
                f"Cannot write to output_dir={self.path}: {cause}. Set another output_dir."
            ) from None

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TrainingError(
                f"Cannot write to the run folder {self.path}: {error}. Once that is mended, the "
                "same command continues from the last checkpoint."
            ) from error
