"""The run folder. docs/run-folder.md describes its format."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from baton.config import Config, yaml_io
from baton.errors import ConfigError, TrainingError
from baton.records import Metrics
from baton.tracking.lines import describe, plain, rollout_line
from baton.tracking.report import StepReport

FORMAT = 1
_FILES = ("rollouts", "model", "config.yaml", "metrics.jsonl", "validation", "rows", "run.json")


class RunFolder:
    """One process at a time holds it, until leaving the `with` block."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.info: dict[str, Any] = {}  # run.json, or nothing where there is no run
        self.history: list[Metrics] = []
        self._lines: list[str] = []  # the same, as in metrics.jsonl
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
            _replace(self.path / "metrics.jsonl", self._lines)
            for path in (*self.path.glob("rollouts/step_*"), *self.path.glob("validation/step_*")):
                number = path.name.removeprefix("step_").removesuffix(".jsonl")
                if number.isdecimal() and (int(number) > step or not step):
                    path.unlink()
            # Rows and functions that were passed from Python get a name, where they can have one.
            settings = config.model_dump(exclude={"data": {"train", "val"}})
            sources = {"train": config.data.train, "val": config.data.val}
            for key, rows in sources.items():
                if isinstance(rows, list) and rows and isinstance(rows[0], dict):
                    sources[key] = str(_write(self.path / "rows" / f"{key}.jsonl", rows))
            settings["data"] = sources | settings["data"]
            _replace(self.path / "config.yaml", [yaml_io.dump(plain(settings))])

    def note(self, **info: Any) -> None:
        with self._writing():
            _replace(self.path / "run.json", [json.dumps(self.info | info, indent=1), "\n"])
        self.info |= info

    def record(self, report: StepReport) -> None:
        """A second report of the last step brings a validation that a stop had cut short."""
        is_second = bool(self.history) and self.step == report.step
        metrics = {"step": report.step, **(self.history[-1] if is_second else {}), **report.metrics}
        finite = {key: value if math.isfinite(value) else None for key, value in metrics.items()}
        line, kept = json.dumps(finite) + "\n", len(self.history) - is_second
        with self._writing():
            for name, rows in (("rollouts", report.rollouts), ("validation", report.validation)):
                if rows:
                    _write(self.path / name / f"step_{report.step}.jsonl", map(rollout_line, rows))
            # Last, so that a step with a line here has all its files.
            if is_second:
                _replace(self.path / "metrics.jsonl", [*self._lines[:kept], line])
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
        try:
            info = json.loads((self.path / "run.json").read_bytes())
        except (FileNotFoundError, ValueError):
            info = None
        if isinstance(info, dict) and "baton" in info and isinstance(info.get("format"), int):
            if info["format"] > FORMAT:
                raise ConfigError(
                    f"The run in {self.path} has format {info['format']}, and this baton reads up "
                    f"to {FORMAT}. Upgrade baton."
                )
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


def _write(path: Path, lines: Iterable[Any]) -> Path:
    path.parent.mkdir(exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(line, default=describe) + "\n" for line in lines)
    return path


def _replace(path: Path, texts: Iterable[str]) -> None:
    """A kill leaves the old file or the new one."""
    draft = path.with_name(f".{path.name}.partial")
    with draft.open("w", encoding="utf-8") as file:
        file.writelines(texts)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
