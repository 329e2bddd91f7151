"""Where the page goes. It replaces an earlier report, and no other file."""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from baton.errors import ConfigError

# assets/page.html, of every release. It spans the file, so a report with a user's additions fails.
_REPORT = re.compile(
    r'<!doctype html>\n<html lang="en">\n<head>\n(?:<meta [^>]*>\n)+'
    r"<title>[^<]* · baton</title>\n<link [^>]*>\n<style>[^<]*</style>\n</head>\n"
    r"<body>\n<noscript>[^<]*</noscript>\n"
    r'<script id="data" type="application/json">\{"version":[^<]*</script>\n'
    r"<script>(?:[^<]++|<(?!/script>))*+</script>\n</body>\n</html>\n"
)
_MOST_BYTES = 100_000_000  # far above any report


def output_path(folder: Path, output: Path | None) -> Path:
    """Refuses at once what `write_page` would refuse after the runs are read."""
    path = output or folder
    with _writing(path):
        if not output or path.is_dir():
            path /= "report.html"
        elif path.suffix.lower() not in (".html", ".htm"):
            raise ConfigError(f"--output is {path}. Name a file that ends in .html, or a folder.")
        _target(path)
    return path


def write_page(path: Path, text: str) -> None:
    """A kill leaves the old page or the new one."""
    with _writing(path):
        folder = Path(os.path.realpath(path)).parent
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f".report-{secrets.token_hex(8)}.partial"  # a fixed name may be taken
        try:
            with draft.open("x", encoding="utf-8") as file:
                with suppress(OSError):
                    shutil.copymode(path, draft)
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(_target(path))
        finally:
            draft.unlink(missing_ok=True)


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
