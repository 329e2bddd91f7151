"""Run baton with the stand-ins, and read each process's CPU time and memory from outside. Linux."""

import ctypes
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from scale_stand_ins import FOLDER, read_counts

HERE = Path(__file__).resolve().parent
DRIVER, RAY, STORE, ALL = "driver", "Ray's own", "object store", "all"
_TITLES = {  # the first that a command line matches
    "rollout workers": r"^ray::Rollout",
    "reward processes": r"baton[./]rewards",
    "samplers": r"^ray::Sampler",
    "trainers": r"^ray::(Learner|Policy)",
    RAY: r"^ray::|/ray/",
}
MAPPED = "of that, in the store"
KINDS = (DRIVER, MAPPED, *_TITLES, STORE, ALL)
_SAMPLE_S = 0.025
_QUIET_S, _QUIET_SHARE = 0.2, 0.05  # of a core, below which a process counts as idle
_PHASE_TIMEOUT_S = 1800
_LIBC = ctypes.CDLL(None)


class TooLarge(Exception):
    """The run was ended, as it took more memory than it may."""


@dataclass(frozen=True)
class Figures:
    """One step's. The counters are by kind of process, and sum over the processes of a kind."""

    tokens: float
    wall_s: float
    stand_in_s: float
    cpu_s: Counter[str]  # outside the stand-ins
    before: Counter[str]  # bytes, before the first step
    peak: Counter[str]

    @property
    def growth(self) -> Counter[str]:
        return self.peak - self.before


def measure(source: Path, settings: dict, steps: int, limit: float, profile: str = "") -> Figures:
    """The mean of `steps` steps after the first, with the `baton` package that lies in `source`."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = {"train.steps": steps + 2, "output_dir": str(folder / "run")} | settings
        with _driver(source, settings, folder) as driver:
            meter = _Meter(driver, folder, limit)
            meter.reach(0)
            before = meter.memory()
            meter.peak = before.copy()
            for step in (0, 1):
                meter.finish(step)
            first_cpu, first = meter.cpu_s(), meter.totals()
            with _profiling(driver.pid, profile):
                wall_s = sum(meter.finish(step) for step in range(2, steps + 2))
            cpu_s, counts = meter.cpu_s() - first_cpu, meter.totals() - first
    if counts["trained"] != counts["sampled"]:
        raise RuntimeError(f"The learner did not get each token once: {dict(counts)}")
    cpu_s = Counter({kind: seconds / steps for kind, seconds in cpu_s.items()})
    cpu_s[ALL] = cpu_s.total()
    tokens, stand_in_s = counts["sampled"] / steps, counts["seconds"] / steps
    return Figures(tokens, wall_s / steps, stand_in_s, cpu_s, before, meter.peak)


@contextmanager
def _driver(source: Path, settings: dict, folder: Path) -> Iterator[subprocess.Popen]:
    (folder / "settings.json").write_text(json.dumps(settings))
    (folder / "sitecustomize.py").write_text("import scale_stand_ins\nscale_stand_ins.install()\n")
    (folder / "counts").touch()
    own = {
        FOLDER: str(folder),
        "PYTHONPATH": os.pathsep.join(map(str, (source, HERE, folder))),
        "OMP_NUM_THREADS": "1",  # so that a stand-in's work is all on its own thread
        "RAY_ADDRESS": "local",
    }
    with (folder / "log").open("w") as log:
        command = [sys.executable, HERE / "scale_run.py", folder / "settings.json"]
        driver = subprocess.Popen(command, env=os.environ | own, stdout=log, stderr=log)
    try:
        yield driver
    finally:
        with suppress(psutil.Error):
            processes = psutil.Process(driver.pid).children(recursive=True)
            driver.kill()  # its reapers end the others, and remove Ray's folder
            psutil.wait_procs(processes, timeout=10)
        driver.wait()


@contextmanager
def _profiling(pid: int, path: str) -> Iterator[None]:
    if not path:
        yield
        return
    options = ["--pid", str(pid), "--output", path, "--format", "raw", "--subprocesses"]
    with subprocess.Popen(
        ["py-spy", "record", "--nonblocking", "--rate=40", *options], stdout=subprocess.DEVNULL
    ) as spy:
        try:
            yield
        finally:
            spy.send_signal(signal.SIGINT)


class _Meter:
    """Follows a run from one pause of its engine to the next."""

    def __init__(self, driver: subprocess.Popen, folder: Path, limit: float) -> None:
        self._driver, self._folder, self._limit = driver, folder, limit
        self._kinds: dict[int, str] = {}
        self._cpu_s: dict[int, float] = {}  # a process that has ended keeps its last reading
        self._store: Path | None = None
        self.peak = Counter[str]()

    def finish(self, step: int) -> float:
        """Let the engine make `step`. Returns the seconds until it is asked for the next."""
        (self._folder / f"go_{step}").touch()
        began = time.time()
        self.reach(step + 1)
        return (self._folder / f"at_{step + 1}").stat().st_mtime - began

    def reach(self, step: int) -> None:
        """Wait until the engine pauses before `step`, and all work in the background has ended."""
        deadline = time.monotonic() + _PHASE_TIMEOUT_S
        while self._driver.poll() is None and time.monotonic() < deadline:
            has_paused, earlier = (self._folder / f"at_{step}").exists(), self._read_clocks()
            for _ in range(round(_QUIET_S / _SAMPLE_S)):
                time.sleep(_SAMPLE_S)
                self.peak |= self.memory()
                if self.peak[ALL] > self._limit:
                    raise TooLarge
            busiest = max(
                seconds - earlier.get(pid, 0)
                for pid, seconds in self._read_clocks().items()
                if self._kinds[pid] != RAY
            )
            if has_paused and busiest < _QUIET_SHARE * _QUIET_S:
                return
            if has_paused or not int(time.monotonic() / _QUIET_S) % 5:
                self._find_processes()
        log = (self._folder / "log").read_text()
        raise RuntimeError(f"The run did not come to rest before step {step}:\n{log}")

    def totals(self) -> Counter[str]:
        totals = Counter[str]()
        for (_, name), number in read_counts(self._folder).items():
            totals[name] += number
        return totals

    def cpu_s(self) -> Counter[str]:
        counts, seconds = read_counts(self._folder), Counter[str]()
        for pid, own in self._read_clocks().items():
            seconds[self._kinds[pid]] += own - counts[pid, "seconds"]
        return seconds

    def memory(self) -> Counter[str]:
        """Anonymous memory. The driver also answers for the pages of the store that it has used."""
        sizes, shared = Counter[str](), 0
        for pid, kind in self._kinds.items():
            with suppress(OSError):
                found = dict(
                    re.findall(r"Rss(\w+):\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
                )
                sizes[kind] += 1024 * int(found.get("Anon", 0))
                shared += 1024 * int(found.get("Shmem", 0)) * (kind == DRIVER)
        if self._store:
            with suppress(OSError):
                sizes[STORE] = 512 * self._store.stat().st_blocks
        sizes[ALL] = sizes.total()
        sizes[DRIVER] += shared
        sizes[MAPPED] = shared
        return sizes

    def _read_clocks(self) -> dict[int, float]:
        """All threads' user and system time, which /proc gives only in hundredths of a second."""
        if not self._kinds or not (self._folder / "go_0").exists():
            self._find_processes()
        for pid in self._kinds:
            clock = ctypes.c_int()
            if not _LIBC.clock_getcpuclockid(pid, ctypes.byref(clock)):
                with suppress(OSError):
                    self._cpu_s[pid] = time.clock_gettime(clock.value)
        return dict(self._cpu_s)

    def _find_processes(self) -> None:
        """One without a title of its own, such as a helper's, counts with its parent."""
        self._kinds[self._driver.pid] = DRIVER
        for process in psutil.Process(self._driver.pid).children(recursive=True):
            with suppress(psutil.Error, OSError):
                if not (title := " ".join(process.cmdline())):
                    continue
                kinds = (kind for kind, pattern in _TITLES.items() if re.search(pattern, title))
                self._kinds[process.pid] = next(kinds, self._kinds.get(process.ppid(), DRIVER))
                if not self._store and "/raylet/raylet " in title:
                    files = Path(f"/proc/{process.pid}/fd").iterdir()
                    self._store = next((f for f in files if "/plasma" in str(f.readlink())), None)
