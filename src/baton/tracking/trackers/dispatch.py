"""All the trackers of a run."""

from collections import Counter
from collections.abc import Sequence
from time import monotonic
from typing import Self

from xxhash import xxh32_hexdigest

from baton.config import Config
from baton.records import Metrics
from baton.tracking.files import config_copy
from baton.tracking.observer import StepReport
from baton.tracking.run_folder import RunFolder
from baton.tracking.trackers import samples
from baton.tracking.trackers.choice import choose
from baton.tracking.trackers.courier import Courier
from baton.tracking.trackers.interface import Ending, Entry, RunInfo
from baton.tracking.trackers.ledger import Ledger

SAMPLES_EVERY = 10
_STOP_S = 10.0  # the longest wait after a signal


class Trackers:
    """While entered, they get each step that the folder has and they lack."""

    def __init__(
        self, config: Config, folder: RunFolder, rows: Sequence[tuple[str, str]] = ()
    ) -> None:
        """`rows` are prompts with their given replies, for a run that samples nothing."""
        self._config, self._folder, self._rows = config, folder, rows
        self._couriers: list[Courier] = []
        self._first_step = folder.step + 1

    def __enter__(self) -> Self:
        if not (trackers := choose(self._config)):
            return self
        own, folder, earlier = self._config.tracking, self._folder, self._entries()
        copy = config_copy(self._config)
        run = RunInfo(folder.info["id"], str(folder.path), own.project, own.name, copy)
        is_finished, namesakes = folder.is_finished(self._config.train.steps or 0), Counter[str]()
        for tracker in trackers:
            namesakes[tracker.name] += 1
            key = xxh32_hexdigest(repr((run.id, run.project, namesakes[tracker.name])).encode())
            ledger = Ledger(folder.path / "tracking" / f"{tracker.name}-{key}.txt")
            if tracker.name == "tensorboard":  # the only one that can take steps back
                ledger.forget_after(earlier[-1].step if earlier else -1)
            if not (is_finished and all(map(ledger.has, earlier))):
                self._couriers.append(Courier(tracker, run, ledger, earlier, own.timeout_s))
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        ending: Ending = "finished"
        wait_s = self._config.tracking.timeout_s
        if isinstance(error, Exception):
            ending = "failed"
        elif error is not None:
            ending, wait_s = "stopped", min(wait_s, _STOP_S)
        deadline = monotonic() + wait_s
        try:
            for courier in self._couriers:
                courier.end(ending)
            for courier in self._couriers:
                courier.wait(deadline, self._entries())
        finally:
            for courier in self._couriers:
                courier.abandon()

    def send(self, report: StepReport) -> None:
        """The folder has just recorded `report`."""
        if not self._couriers:
            return
        step, count, table = report.step, self._config.tracking.samples, []
        if step in (self._first_step, self._config.train.steps) or step % SAMPLES_EVERY == 0:
            table += samples.of_training(step, report.rollouts, count)
        table += samples.of_validation(step, report.validation, count)
        if step == self._first_step:
            table += [samples.of_texts(step, "train", *row) for row in self._rows]
        for courier in self._couriers:
            courier.send(_entry(self._folder.history[-1])._replace(samples=table))

    def _entries(self) -> list[Entry]:
        return list(map(_entry, self._folder.history))


def _entry(line: Metrics) -> Entry:
    return Entry(int(line["step"]), {k: v for k, v in line.items() if k != "step"}, [])
