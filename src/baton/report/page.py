"""The page: the runs' data, the scripts and the styles in one file, and where that goes."""

import base64
import hashlib
import html
import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from baton.errors import ConfigError
from baton.report.charts import sections_for, series_of
from baton.report.responses import find_vocabulary
from baton.report.runs import StoredRun, encoded, flattened, read_run
from baton.report.sample import ResponseSample, digests_in
from baton.support.files import atomic_file
from baton.support.secrets import redact
from baton.tracking.health import findings
from baton.tracking.thumbnails import thumbnail_files

# For all runs of a page together, which is then under 20 MB.
RESPONSE_BYTES = 12_000_000
METRIC_BYTES = 6_000_000
_SCRIPTS = (
    "numbers",
    "address",
    "base",
    "controls",
    "layers",
    "charts",
    "cards",
    "responses",
    "overview",
    "group",
    "search",
    "rollouts",
    "settings",
    "main",
)
# assets/page.html, of every release. It spans the file, so a report with a user's additions fails.
_REPORT = re.compile(
    r'<!doctype html>\n<html lang="en">\n<head>\n(?:<meta [^>]*>\n)+'
    r"<title>[^<]* · baton</title>\n<link [^>]*>\n<style>[^<]*</style>\n</head>\n"
    r"<body>\n<noscript>[^<]*</noscript>\n"
    r'<script id="data" type="application/json">\{"version":[^<]*</script>\n'
    r"<script>(?:[^<]++|<(?!/script>))*+</script>\n</body>\n</html>\n"
)
_MOST_BYTES = 100_000_000  # far above any report


def write_report(folders: Sequence[Path], output: Path | None = None) -> tuple[Path, list[str]]:
    """Write the report on `folders`, and return its path and sentences on what it lacks."""
    folders = list({folder.resolve(): folder for folder in folders}.values())
    path = _output_path(folders[0], output)
    runs = [
        _described(read_run(folder), name, len(folders))
        for folder, name in zip(folders, _names(folders), strict=True)
    ]
    trained = [run for run in runs if run["command"] != "eval"]
    data = {
        "version": version("baton-rl"),
        "made": time.time(),
        "runs": runs,
        "sections": sections_for(name for run in trained for name in run["series"]),
    }
    _write_page(path, _page(data))
    return path, [f"{run['name']}: {note}" for run in runs for note in run["notes"]]


def _names(folders: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    paths = [folder.resolve().parts for folder in folders]

    def name(own: tuple[str, ...]) -> str:
        ends = (own[-size:] for size in range(1, len(own) + 1))
        unique = (end for end in ends if sum(path[-len(end) :] == end for path in paths) == 1)
        return str(Path(*next(unique)))

    return list(map(name, paths))


def _described(run: StoredRun, name: str, runs: int) -> dict[str, Any]:
    config, metrics = redact(run.config), run.path / "metrics.jsonl"
    try:
        found = findings(run.metrics, config) if run.command != "eval" else []
    except (TypeError, AttributeError):
        found = []
        run.notes.append("config.yaml has a value of the wrong type, so no warnings are shown.")
    return {
        "name": name,
        "command": run.command,
        "step": run.step,
        "finished": bool(run.info.get("finished_step") if run.info else run.metrics),
        "written": metrics.stat().st_mtime if run.metrics else None,
        "settings": {key: _shown(value) for key, value in flattened(config)} | _own_rows(run),
        "findings": [asdict(finding) for finding in found],
        "series": series_of(run, METRIC_BYTES // runs),
        **_responses(run, RESPONSE_BYTES // runs),
        "notes": run.notes,
    }


def _responses(run: StoredRun, room: int) -> dict[str, Any]:
    training, validation = run.files("rollouts"), run.files("validation")
    vocabulary = find_vocabulary(run.path) if training or validation else None
    sample = ResponseSample(vocabulary, room, thumbnail_files(run.path))
    try:
        share = room // 4 if training else room
        kinds = {"validation": sample.take(validation, share, run.values("val/response/count"))}
        kinds["training"] = sample.take(training, sample.room, run.values("response/count"))
    except OSError as error:
        raise ConfigError(f"Cannot read {error.filename or run.path}: {error.strerror}.") from None
    groups = [
        group for kind in kinds.values() for step in kind["steps"] for group in step["groups"]
    ]
    responses = [response for group in groups for response in group["responses"]]
    plain = sum(r["length"] > 0 and not any("tokens" in t for t in r["turns"]) for r in responses)
    if plain and not sample.vocabulary:
        run.notes.append(
            "The folder has no readable tokenizer.json, so tokens are not shaded. Copy the "
            "model's into it."
        )
    elif plain:
        run.notes.append(
            f"tokenizer.json does not give back the text of {plain:,} of {len(responses):,} "
            "responses, so their tokens are not shaded."
        )
    images = {digest for group in groups for digest in digests_in(group)}
    if lacking := len(images) - len(sample.thumbnails):
        run.notes.append(
            f"{lacking:,} of {len(images):,} images are shown only by their size, because the page "
            "has no room for them or thumbnails/ lacks them."
        )
    if sample.is_crowded_out:
        run.notes.append("Its groups outgrow its share of the page. Report on fewer runs.")
    if damaged := sorted(path.relative_to(run.path) for path in sample.damaged):
        more = f", and of {len(damaged) - 1:,} more files" if damaged[1:] else ""
        run.notes.append(f"Left out as damaged: lines of {damaged[0]}{more}.")
    special = sorted(vocabulary.special) if vocabulary else []
    return kinds | {"special": special, "thumbnails": sample.thumbnails}


def _own_rows(run: StoredRun) -> dict[str, str]:
    """Rows from Python lie in each run's folder, so their paths differ where they do not."""
    settings, found = dict(flattened(run.config)), {}
    for name in ("train", "val"):
        own = f"rows/{name}.jsonl"
        if settings.get(f"data.{name}") == f"{settings.get('output_dir')}/{own}":
            with suppress(OSError), (run.path / own).open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
                found[f"data.{name}"] = f"{own} (hash {digest[:8]})"
    return found


def _shown(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    if len(text) <= 2000:
        return text
    digest = hashlib.sha256(encoded(text)).hexdigest()[:8]  # so that a difference still shows
    return f"{text[:2000]}… ({len(text):,} characters, hash {digest})"


def _page(data: dict[str, Any]) -> str:
    def read(*names: str) -> str:
        assets = files("baton.report") / "assets"
        return "\n".join((assets / name).read_text(encoding="utf-8") for name in names)

    library = f"/* uPlot\n{read('uplot/LICENSE')}*/\n{read('uplot/uPlot.iife.min.js')}"
    script = '"use strict";\n' + library + read(*(f"{name}.js" for name in _SCRIPTS))
    title = html.escape(", ".join(run["name"] for run in data["runs"]))
    return Template(read("page.html")).substitute(
        title=title.encode(errors="replace").decode(),
        style=read("uplot/uPlot.min.css", "page.css", "rollouts.css", "print.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=encoded(data).decode(),
    )


def _output_path(folder: Path, output: Path | None) -> Path:
    """Where the page goes. Refuses at once what would be refused after the runs are read."""
    path = output or folder
    with _writing(path):
        if not output or path.is_dir():
            path /= "report.html"
        elif path.suffix.lower() not in (".html", ".htm"):
            raise ConfigError(f"--output is {path}. Name a file that ends in .html, or a folder.")
        _target(path)
    return path


def _write_page(path: Path, text: str) -> None:
    """Replace an earlier report, and no other file. A kill leaves the old page or the new one."""
    with _writing(path):
        (target := _target(path)).parent.mkdir(parents=True, exist_ok=True)
        suffix = f".{secrets.token_hex(4)}.partial"  # a fixed name may be taken
        with atomic_file(target, "x", suffix) as file:
            with suppress(OSError):
                shutil.copymode(path, file.name)
            file.write(text)
            _target(path)  # a file may have appeared there meanwhile


def _target(path: Path) -> Path:
    """The file that `path` leads to, if it may be written. A link stays a link."""
    target = Path(os.path.realpath(path))
    entry = Path(os.path.realpath(path.parent), path.name)  # also by way of a missing folder's ..
    if os.path.lexists(entry) and not _is_report(target):
        raise ConfigError(
            f"{path} exists, and is not a report as baton wrote it. Move it away, or set another "
            "--output."
        )
    return target


def _is_report(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size > _MOST_BYTES:
        return False
    return bool(_REPORT.fullmatch(path.read_text(encoding="utf-8", errors="replace")))


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Set another --output.") from None
