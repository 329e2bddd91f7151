"""The folder of one evaluation. docs/eval.md describes it."""

import itertools
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from baton.config import Config
from baton.errors import ConfigError, TrainingError
from baton.records import Metrics, Rollout
from baton.tracking.files import (
    metrics_line,
    replace_file,
    undoing_failure,
    write_config,
    write_lines,
    write_tokenizer,
)
from baton.tracking.lines import rollout_line


class EvalFolder:
    """Always a new one, so that nothing is written over. It goes again if it gets no response."""

    def __init__(self, wanted: Path, config: Config) -> None:
        self.path, self._config = wanted, config
        self.history: list[Metrics] = []

    def __enter__(self) -> Self:
        wanted = self.path
        try:
            wanted.parent.mkdir(parents=True, exist_ok=True)
            for number in itertools.count(2):
                with suppress(FileExistsError):
                    self.path.mkdir()
                    break
                self.path = wanted.with_name(f"{wanted.name}-{number}")
            write_config(self.path, self._config)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise ConfigError(
                f"Cannot write to {wanted}: {cause}. Set another output_dir."
            ) from None
        return self

    def __exit__(self, *_: object) -> None:
        if not (self.path / "responses.jsonl").exists():
            shutil.rmtree(self.path, ignore_errors=True)

    def keep_tokenizer(self, tokenizer: Any) -> None:
        with self._writing():
            write_tokenizer(self.path, tokenizer)

    def add(self, rollouts: Sequence[Rollout]) -> None:
        path = self.path / "responses.jsonl"
        with self._writing(), undoing_failure(path):
            write_lines(path, map(rollout_line, rollouts), append=True)

    def finish(self, metrics: Metrics) -> None:
        self.history = [metrics]
        with self._writing():
            replace_file(self.path / "metrics.jsonl", [metrics_line(metrics)])

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TrainingError(f"Cannot write the results to {self.path}: {error}.") from error
