"""Writing the files of a run or an evaluation."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from baton.config import Config, yaml_io
from baton.config.commands import why_unused
from baton.records import Metrics
from baton.support.secrets import redact
from baton.tracking.lines import describe, plain


def write_config(folder: Path, config: Config) -> None:
    """Rows that were passed from Python get a file, which the copy then names."""
    settings = config_copy(config)
    for key in settings["data"].keys() & {"train", "val"}:
        if _are_rows(rows := getattr(config.data, key)):
            settings["data"][key] = str(write_lines(folder / "rows" / f"{key}.jsonl", rows))
    if "checkpoint" in settings:  # it was meant for one change, and would hide the next
        settings["checkpoint"]["allow_changes"] = False
    replace_file(folder / "config.yaml", [yaml_io.dump(settings)])


def config_copy(config: Config) -> dict[str, Any]:
    """The keys that the command uses, as plain values without secrets."""
    settings = config.model_dump(exclude={"data": {"train", "val"}})
    sources = {"train": config.data.train, "val": config.data.val}
    for key, rows in sources.items():
        if rows and _are_rows(rows):
            sources[key] = f"<{len(rows)} rows, passed from Python>"
    settings["data"] = sources | settings["data"]
    used = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            value = {
                k: v for k, v in value.items() if not why_unused(config.command, f"{name}.{k}")
            }
        if value if isinstance(value, dict) else not why_unused(config.command, name):
            used[name] = value
    return redact(plain(used))


def _are_rows(source: object) -> bool:
    return isinstance(source, list) and bool(source) and isinstance(source[0], dict)


def write_tokenizer(folder: Path, tokenizer: Any) -> None:
    """For the report, which has no model. One that `tokenizers` cannot store is left out."""
    path = folder / "tokenizer.json"
    try:
        text = tokenizer.backend_tokenizer.to_str()
    except Exception:  # that library raises no narrower type for a part written in Python
        path.unlink(missing_ok=True)
    else:
        replace_file(path, [text])


def metrics_line(metrics: Metrics) -> str:
    finite = {key: value if math.isfinite(value) else None for key, value in metrics.items()}
    return json.dumps(finite) + "\n"


def write_lines(path: Path, lines: Iterable[Any], *, append: bool = False) -> Path:
    path.parent.mkdir(exist_ok=True)
    with path.open("a" if append else "w", encoding="utf-8") as file:
        file.writelines(json.dumps(line, default=describe) + "\n" for line in lines)
    return path


@contextmanager
def undoing_failure(path: Path) -> Iterator[None]:
    """A write that fails leaves no part of a line. The file is new, or is added to."""
    size = path.stat().st_size if path.exists() else None
    try:
        yield
    except OSError:
        with suppress(OSError):
            path.unlink() if size is None else os.truncate(path, size)
        raise


def replace_file(path: Path, texts: Iterable[str]) -> None:
    """A kill leaves the old file or the new one."""
    draft = path.with_name(f".{path.name}.partial")
    with undoing_failure(draft), draft.open("w", encoding="utf-8") as file:
        file.writelines(texts)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
