"""The run folder. docs/run-folder.md describes its format."""

import json
import math
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from baton.config import Config, yaml_io
from baton.config.callables import callable_name
from baton.errors import ConfigError
from baton.records import Metrics, Rollout
from baton.tracking.report import StepReport

FORMAT = 1
_RESULTS = ("rollouts", "model", "model-stopped", "checkpoints")
_OTHER_FILES = ("config.yaml", "metrics.jsonl", "validation", "rows", "run.json")


class RunFolder:
    """Entering claims the folder, so that no run ever writes over another."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.history: list[Metrics] = []
        self._lock = FileLock(path / ".lock", blocking=False)

    def check_unused(self) -> None:
        """A run that never finished a step may be replaced. Nothing else may."""
        try:
            names = {entry.name for entry in self.path.iterdir()}
        except FileNotFoundError:
            return
        except OSError as error:
            raise self._unusable(error) from None
        marker = self.path / "run.json"
        is_ours = marker.is_file() and b'"baton"' in marker.read_bytes()
        for name in _RESULTS if is_ours else _RESULTS + _OTHER_FILES:
            if name in names:
                holds = "a run" if is_ours else f"{name}, which a run would write over"
                raise ConfigError(
                    f"output_dir is {self.path}, which already holds {holds}. Set another "
                    "output_dir, or move that away."
                )

    def __enter__(self) -> Self:
        self.check_unused()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise ConfigError(
                f"output_dir is {self.path}, which another run is using. Set another output_dir."
            ) from None
        except OSError as error:
            raise self._unusable(error) from None
        return self

    def _unusable(self, error: OSError) -> ConfigError:
        return ConfigError(
            f"Cannot write to output_dir={self.path}: {error.strerror}. Set another output_dir."
        )

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def start(self, config: Config) -> None:
        _write(self.path / "run.json", [{"format": FORMAT, "baton": version("baton-rl")}])
        _write(self.path / "metrics.jsonl", [])
        (self.path / "validation" / "step_0.jsonl").unlink(missing_ok=True)
        # Rows and functions that were passed from Python get a name, where they can have one.
        settings = config.model_dump(exclude={"data": {"train", "val"}})
        sources = {"train": config.data.train, "val": config.data.val}
        for key, rows in sources.items():
            if isinstance(rows, list) and rows and isinstance(rows[0], dict):
                sources[key] = str(_write(self.path / "rows" / f"{key}.jsonl", rows))
        settings["data"] = sources | settings["data"]
        text = yaml_io.dump(json.loads(json.dumps(settings, default=_describe, skipkeys=True)))
        (self.path / "config.yaml").write_text(text, encoding="utf-8")

    def record(self, report: StepReport) -> None:
        for name, rollouts in (("rollouts", report.rollouts), ("validation", report.validation)):
            if rollouts:
                _write(self.path / name / f"step_{report.step}.jsonl", map(_line, rollouts))
        # Last, so that a step with a line here has all its files.
        metrics = {"step": report.step, **report.metrics}
        line = {key: value if math.isfinite(value) else None for key, value in metrics.items()}
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
        self.history.append(metrics)


def _line(rollout: Rollout) -> dict[str, Any]:
    return {
        "id": rollout.id,
        "group": rollout.group,
        "prompt": rollout.prompt.content,
        "response": rollout.response,
        "reward": rollout.score.value,
        "reward_extras": dict(rollout.score.extras),
        "reward_error": rollout.score.error,
        "advantage": rollout.advantage,
        "stop_reason": rollout.stop_reason,
        "prompt_ids": rollout.prompt.token_ids,
        "response_ids": rollout.response_ids,
        "response_mask": rollout.response_mask,
        "logprobs": rollout.logprobs,
        "policy_versions": rollout.policy_versions,
    }


def _write(path: Path, lines: Iterable[Any]) -> Path:
    path.parent.mkdir(exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(line, default=_describe) + "\n" for line in lines)
    return path


def _describe(value: Any) -> Any:
    """A stand-in for a value that JSON has no form for."""
    if callable(value):
        name = getattr(value, "__name__", type(value).__name__).strip("<>")
        return callable_name(value) or f"<{name}, passed from Python>"
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)
