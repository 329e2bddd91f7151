"""Where a run starts: afresh, from a checkpoint, or nowhere because it is finished."""

import json
import logging
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from baton.checkpoint.format import MANIFEST, decode, state_folders
from baton.checkpoint.paths import StoragePath
from baton.checkpoint.reader import Checkpoint
from baton.checkpoint.series import BEST, STEP_FOLDER, best_in, numbered
from baton.checkpoint.storage import storage_path
from baton.errors import CheckpointError, ConfigError, DamagedCheckpointError
from baton.loops.loop import EarlyEnd
from baton.plan import Plan
from baton.records import Progress
from baton.run.folders import checkpoint_dir
from baton.run.settings import (
    Settings,
    changes,
    changes_when_finished,
    differences,
)
from baton.tracking import RunFolder

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, kw_only=True)
class Start:
    """The state that a run starts from."""

    run_id: str = field(default_factory=lambda: secrets.token_hex(8))
    step: int = 0  # the last that is done
    progress: Progress = field(default_factory=Progress)  # the loop moves it on
    metrics: str = ""  # the text of metrics.jsonl
    checkpoint: StoragePath | None = None
    settings: Settings = field(default_factory=dict)  # the checkpoint's
    is_permanent: bool = False  # the checkpoint is this run's own, and no interim one
    is_finished: bool = False
    ended: EarlyEnd | None = None  # at `step`, or at a later one that was not saved
    hooks_due: bool = False  # they have not had `step`
    best: Mapping[str, Any] = field(default_factory=dict)  # what the checkpoint says of it
    notes: Sequence[str] = ()  # for the user


class Resume:
    """Finds a run's start, and refuses one that would join two runs or lose one.

    Only the ranks read all of a checkpoint. If it is damaged, they ask for one `instead`.
    """

    def __init__(self, plan: Plan, settings: Settings, folder: RunFolder) -> None:
        self._plan, self._folder, self.settings = plan, folder, settings
        self._root, self._wish = checkpoint_dir(plan.config), plan.config.checkpoint.resume
        self._rejected: dict[StoragePath, str] = {}

    def start(self) -> Start:
        return self._find(must_be_unused=self._wish == "disable")

    def instead(self, damaged: StoragePath, reason: str) -> Start:
        self._reject(damaged, reason)
        return self._find()

    def after_restart(self) -> Start:
        self._rejected.clear()  # the run may have saved over them
        return self._find()

    def _find(self, *, must_be_unused: bool = False) -> Start:
        try:
            if must_be_unused:
                self._check_unused()
            info = self._folder.info
            self._ended = self._still_ended(info.get("ended"), info.get("settings", {}))
            self._last = self._ended.step if self._ended else self._plan.steps
            return self._own() or self._without_own()
        except OSError as error:
            raise CheckpointError(f"Cannot read the run's checkpoints: {error}.") from error

    def _still_ended(self, stored: Mapping[str, Any] | None, before: Settings) -> EarlyEnd | None:
        """An early end holds until the settings ask for more."""
        if not (stored and stored["step"] < self._plan.steps <= before["train.steps"]):
            return None
        ended, now = (
            EarlyEnd(stored["step"], stored["reason"], tuple(stored["keys"])),
            self.settings,
        )
        edited = differences(before, now)
        is_lifted = any(key in edited or before.get(key) != now.get(key) for key in ended.keys)
        return None if is_lifted else ended

    def _reject(self, place: StoragePath, reason: str) -> None:
        if place != self._named:
            logger.warning("%s It is passed over.", reason)
        self._rejected[place] = reason

    @property
    def _named(self) -> StoragePath | None:
        if self._wish in ("auto", "disable"):
            return None
        place = storage_path(self._wish)
        return (best_in(place.parent) if place.name == BEST else None) or place

    def _check_unused(self) -> None:
        if self._folder.has_results or any(map(_is_committed, numbered(self._root).values())):
            place = self._folder.path if self._folder.has_results else self._root
            raise ConfigError(
                f"checkpoint.resume is disable, but {place} already holds a run. Set another "
                "output_dir to start afresh, or checkpoint.resume=auto to continue."
            )

    def _own(self) -> Start | None:
        while checkpoint := self._newest(self._root):
            self._check_is_own(checkpoint)
            start = self._from(checkpoint, is_own=True)
            if start.step < self._folder.info.get("saved_step", 0):
                return self._behind(start)
            if start.step < self._last or not self._folder.is_finished(start.step):
                return start
            try:
                checkpoint.verify()
                return self._finished()
            except DamagedCheckpointError as error:
                self._reject(checkpoint.place, str(error))
        return None

    def _behind(self, start: Start) -> Start:
        """The run has saved a later step, whose checkpoint is damaged, removed or elsewhere."""
        info, steps = self._folder.info, self._plan.steps
        saved, before = info["saved_step"], info["settings"]["checkpoint.dir"]
        if before != self.settings["checkpoint.dir"] or (info["finished_step"] or 0) > steps:
            raise ConfigError(
                f"The run in {self._folder.path} has saved step {saved}, and would go back to "
                f"{start.checkpoint}. Set checkpoint.dir={before or 'null'} and train.steps to "
                f"{saved} or more, or set another output_dir to branch off."
            )
        if self._root / STEP_FOLDER.format(saved) not in self._rejected:
            if self._folder.is_finished(self._last):
                return self._finished()
            logger.warning("The checkpoint of step %d is gone from %s.", saved, self._root)
        return start

    def _finished(self) -> Start:
        before, path = self._folder.info["settings"], self._folder.path
        notes = changes_when_finished(before, self.settings, path)
        return Start(step=self._last, is_finished=True, ended=self._ended, notes=notes)

    def _check_is_own(self, checkpoint: Checkpoint) -> None:
        run, named, folder = _run_of(checkpoint), self._named, self._folder
        before, is_default = run["settings"], self._plan.config.checkpoint.dir is None
        if named in (checkpoint.place, self._root, storage_path(folder.path)):
            return
        if named and before["checkpoint.resume"] != self._wish:
            self._open_named(named)
            raise ConfigError(
                f"checkpoint.resume names {named}, but the run already has {checkpoint.place}, "
                "which did not come from there. To branch off, set another output_dir"
                f"{'' if is_default else ' and checkpoint.dir'}. To continue, set "
                "checkpoint.resume=auto."
            )
        was, usual = before["output_dir"], re.sub(r"-\d+$", "", before["output_dir"])
        # A run that was numbered beside others gets the first name once they are all gone.
        is_same = differences(before, self.settings).keys() <= {"train.steps"}
        is_renumbered = usual == str(folder.path) and is_same and not Path(was).exists()
        has_lost_folder = not folder.has_results and (was == str(folder.path) or is_renumbered)
        if not (is_default or run["id"] == folder.info.get("id") or has_lost_folder):
            raise ConfigError(
                f"checkpoint.dir is {self._root}, which holds the checkpoints of the run in "
                f"{before['output_dir']}. Set another checkpoint.dir, or continue that run here "
                f"with checkpoint.resume={self._root}."
            )

    def _without_own(self) -> Start:
        folder, named, steps = self._folder, self._named, numbered(self._root).values()
        start = self._from(self._open_named(named), is_own=False) if named else Start()
        if self._ended and start.step <= self._ended.step and self._is_unchanged():
            start = replace(start, ended=self._ended)
        if any(map(_is_committed, steps)):
            raise CheckpointError(
                f"No checkpoint in {self._root} is whole, so the run cannot continue. Restore one "
                "from a copy, or set another output_dir to start afresh."
            )
        if not folder.info and any(step.names() and not state_folders(step) for step in steps):
            raise ConfigError(
                f"{self._root} holds checkpoints that are not baton's. Set another output_dir or "
                "checkpoint.dir. `baton export` turns one of verl's into a model for model.path."
            )
        if not folder.has_results:
            return start
        before = folder.info.get("settings", {})
        # One that has saved nothing starts again, and so joins nothing.
        goes_on = bool(folder.info.get("saved_step")) and not folder.is_finished(self._last)
        changes(before, self.settings, folder.path, goes_on=goes_on)
        if (
            named
            and before.get("checkpoint.resume") != self._wish
            and start.run_id != folder.info["id"]
        ):
            raise ConfigError(
                f"checkpoint.resume names {named}, but {folder.path} already holds a run that did "
                "not come from there. Set another output_dir."
            )
        if folder.is_finished(self._last):
            return self._finished()
        reached = max(folder.info.get("saved_step", 0), folder.info.get("finished_step") or 0)
        if reached > start.step or (not start.checkpoint and (folder.path / "model").exists()):
            raise ConfigError(
                f"{folder.path} holds a run, but none of its checkpoints is in {self._root}. Name "
                "their place with checkpoint.dir or checkpoint.resume, or set another output_dir."
            )
        if not named:
            logger.warning("The run in %s has no checkpoint, so it starts again.", folder.path)
        return start

    def _is_unchanged(self) -> bool:
        return not differences(self._folder.info["settings"], self.settings)

    def _is_done(self, step: int) -> bool:
        return step == self._last and self._folder.is_finished(step)

    def _open_named(self, named: StoragePath) -> Checkpoint:
        if named in self._rejected:
            raise DamagedCheckpointError(self._rejected[named])
        if state_folders(named):
            return Checkpoint(named)
        if found := self._newest(named) or self._newest(named / "checkpoints"):
            return found
        raise ConfigError(
            f"checkpoint.resume is {named}, but no whole checkpoint of baton's is there. Name a "
            "global_step_N folder, a best.txt or a run, or set it to auto or disable."
        )

    def _newest(self, root: StoragePath) -> Checkpoint | None:
        for place in numbered(root).values():
            if place in self._rejected:
                continue
            try:
                if not state_folders(place) and not _is_committed(place):
                    raise DamagedCheckpointError(f"{place} holds no checkpoint.")
                checkpoint = Checkpoint(place)
                _run_of(checkpoint)
                return checkpoint
            except DamagedCheckpointError as error:
                self._reject(place, str(error))
        return None

    def _from(self, checkpoint: Checkpoint, *, is_own: bool) -> Start:
        run, place, step = _run_of(checkpoint), checkpoint.place, checkpoint.manifest.step
        changed = changes(run["settings"], self.settings, place, goes_on=not self._is_done(step))
        if step > self._plan.steps:
            raise ConfigError(
                f"train.steps is {self._plan.steps}, but {place} is already at step {step}. Raise "
                "train.steps, or set another output_dir for a new run."
            )
        is_same_run = run["id"] == self._folder.info.get("id")  # it moves its checkpoint.dir
        ended = self._still_ended(run.get("ended"), run["settings"]) if is_own else None
        if is_same_run and self._ended and self._ended.step >= step:
            ended = self._ended
        return Start(
            run_id=run["id"] if is_own or is_same_run else secrets.token_hex(8),
            step=step,
            progress=Progress(run["drawn"], run.get("kl_scale", 1.0), _sources(run)),
            metrics=run["metrics"],
            checkpoint=place,
            settings=run["settings"],
            is_permanent=is_own and not checkpoint.manifest.interim,
            ended=ended,
            hooks_due=run.get("hooks_due", False),
            best=run.get("best", {}),
            notes=[f"Resuming after step {step}, from {place}", *(f"  {c}" for c in changed)],
        )


def _sources(run: Mapping[str, Any]) -> dict[str, Any] | None:
    sources: dict[str, Any] | None = decode(json.loads(run.get("sources", "null")), str)
    return sources


def _is_committed(place: StoragePath) -> bool:
    return MANIFEST in place.names()


def _run_of(checkpoint: Checkpoint) -> dict[str, Any]:
    if "run" not in checkpoint.parts or "id" not in checkpoint.part("run"):
        raise ConfigError(
            f"The checkpoint {checkpoint.place} is a script's, and holds no run to continue. "
            "`baton export` turns it into a model for model.path."
        )
    return checkpoint.part("run")
