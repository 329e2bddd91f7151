"""Compile a C file for the processor at hand, once for each user and kind of machine.

What lies in a cache of kernels is run, so no other user may be able to write there.
"""

import ctypes
import hashlib
import logging
import os
import platform
import re
import shlex
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from baton.support.files import private_folder

logger = logging.getLogger(__name__)

_FLAGS = ("-O2", "-march=native", "-fopenmp", "-shared", "-fPIC")
_TORCH_CACHE = "TORCHINDUCTOR_CACHE_DIR"


@cache
def compiled(source: Path) -> ctypes.CDLL | None:
    """None where there is no compiler that can do it, which is said once."""
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, str(source), "-lm"]
    try:
        if kept := _place(source, command):
            if not _is_own(kept):
                with tempfile.TemporaryDirectory(dir=kept.parent) as folder:
                    _build(command, Path(folder)).replace(kept)  # ranks may all do this at once
            return ctypes.CDLL(str(kept))
        with tempfile.TemporaryDirectory() as folder:
            return ctypes.CDLL(str(_build(command, Path(folder))))
    except (OSError, subprocess.SubprocessError) as error:
        cause = (getattr(error, "stderr", None) or str(error)).strip().splitlines()[-1]
        logger.warning(
            "Sampling goes on without its compiled kernels, more slowly: %s. Install gcc, or set "
            "CC to a C compiler with OpenMP.",
            cause.rstrip("."),
        )
        return None


def close_torch_cache() -> None:
    """By default torch keeps its kernels in the temporary folder, under a name that all know."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    default = default_cache_dir()
    if os.environ.get(_TORCH_CACHE, default) == default:  # torch sets the variable itself
        try:
            private_folder(Path(default))
        except OSError:
            os.environ[_TORCH_CACHE] = tempfile.mkdtemp(prefix="baton-kernels-")


def _is_own(library: Path) -> bool:
    """It may date from a time when its folder was open."""
    with suppress(FileNotFoundError):
        status = library.lstat()
        return status.st_uid == os.geteuid() and not status.st_mode & 0o077
    return False


def _build(command: list[str], folder: Path) -> Path:
    library = folder / "library.so"
    subprocess.run(
        [*command, "-o", library], capture_output=True, text=True, check=True, timeout=120
    )
    library.chmod(0o700)
    return library


def _place(source: Path, command: list[str]) -> Path | None:
    """Machines that share a home may differ, and one's instructions would crash another."""
    try:
        found = re.search(r"^(flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        caches.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = private_folder(caches / "baton")
    except (OSError, RuntimeError):
        return None
    if not found or not os.access(folder, os.W_OK):
        return None
    facts = [source.read_text(), command[:-2], found[0], platform.libc_ver()]
    return folder / f"{source.stem}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}.so"
