"""When a run saves, and what becomes of each save."""

import json
import logging
import math
from contextlib import suppress
from functools import partial
from time import monotonic

from baton.checkpoint import should_save_ckpt_esi
from baton.checkpoint.format import encode
from baton.checkpoint.paths import StoragePath
from baton.checkpoint.series import STEP_FOLDER
from baton.checkpoint.storage import DiskReservation
from baton.errors import ConfigError, RunFolderError, TrainingError
from baton.run.folders import checkpoint_dir
from baton.run.resume import Start
from baton.run.sharing import why_taken
from baton.run.steering import Steering
from baton.session import Session
from baton.tracking import RunFolder, writer
from baton.tracking.folders import SlowFolderError

logger = logging.getLogger(__name__)

_UNMEASURED_SAVE_S = 60.0
_FELT_S, _FELT_SHARE = 60.0, 0.2  # of a run's time, for saves that no schedule asks for
_SPARE_BYTES = 2**17
_SPARE_S = 60.0  # before the capacity ends, for a step or a save that is slower than any before


class SavePolicy:
    """Saves a run by its schedule, by the clock, at a new best, at a stop and at its end."""

    def __init__(
        self,
        session: Session,
        folder: RunFolder,
        start: Start,
        steering: Steering,
        checkpoint_bytes: int,
    ) -> None:
        self._session, self._plan, self._learner = session, session.plan, session.workers.learner
        self._config, self._root = session.config.checkpoint, checkpoint_dir(session.config)
        self._folder, self._start, self._steering = folder, start, steering
        self._length, self._best = steering.length, steering.best
        self.saved_step = start.step
        self.error: str | None = None  # of the latest save
        self._is_quiet, self._has_room = False, True
        self._permanent_step = start.step if start.is_permanent else None
        self._seen_step = start.step
        self._saved_as = start.metrics, start.ended  # at the latest save
        self._waited_s = 0.0  # for saves that only a new best called for
        self._began_at = monotonic()
        self._under_way: tuple[int, bool] | None = None  # its step, and whether it is interim
        self._saved_at = self._stepped_at = monotonic()
        self._longest_step_s = self._longest_save_s = 0.0
        self._reserve, self._checkpoint_bytes = DiskReservation(self._root), checkpoint_bytes
        self._keep_room()

    def close(self) -> None:
        self._reserve.release()

    async def after(self, step: int) -> None:
        """Save if it is due, unless this is the last step. The folder may be one step behind."""
        is_new, self._seen_step = step != self._seen_step, step
        if not is_new:  # a resumed run may have found only now that it is the best
            return await self._save_if_best(step)
        await self._folder.written(but=1)
        now, minutes = monotonic(), self._config.minutes
        self._longest_step_s = max(self._longest_step_s, now - self._stepped_at)
        self._stepped_at = now
        if self._under_way and not await self._learner.is_saving():
            await self.settle()
        save_s = self._longest_save_s or _UNMEASURED_SAVE_S
        is_expiring = should_save_ckpt_esi(self._longest_step_s, save_s, _SPARE_S)
        is_time = minutes and now - self._saved_at >= 60 * minutes and not self._under_way
        if step < self._length.last and (self._is_scheduled(step) or is_time or is_expiring):
            if is_expiring:
                logger.info("The capacity block is about to end, so step %d is saved.", step)
                await self._wait_briefly_for_files()
            else:  # a resume keeps these steps, and does not write them again
                await self._folder.written()
            await self._save(step, interim=not self._is_scheduled(step), blocking=is_expiring)
            await self._go_on()
        else:
            await self._save_if_best(step)
        if step < self._length.last:
            self._keep_room()

    async def at_full_disk(self, error: RunFolderError, is_sound: bool) -> TrainingError:
        """Save what can be saved, the checkpoint first, and say all of it in one message."""
        self._is_quiet = True
        for work in (self.settle, partial(self.at_stop, self._folder.step))[: 1 + is_sound]:
            with suppress(RunFolderError):
                await work()
        self.close()
        is_slow = isinstance(error, SlowFolderError)
        lost = f" {self._folder.end_recording(is_late=is_slow)}".rstrip()
        done, saved = self._folder.step, self.saved_step
        state = f"Step {saved} is saved." if saved else "No step is saved."
        state += lost if saved == done else f" Step {done} is not: {self.error}" * bool(self.error)
        then = "continues from there" if saved else "starts again"
        fix = "The" if is_slow else "Make room, and the"
        return TrainingError(f"{error} {state} {fix} same command {then}.")

    async def at_stop(self, step: int) -> None:
        await self.settle()
        if step > self.saved_step:
            await self._wait_briefly_for_files()
            # The last step is saved again once its validation is done.
            is_permanent = self._is_scheduled(step) and step < self._length.last
            await self._save(step, interim=not is_permanent, blocking=True)

    async def at_end(self) -> None:
        await self.settle()
        last, state = self._length.last, (self._folder.metrics_text, self._length.early)
        if self._permanent_step != last or self._saved_as != state:
            await self._save(last, interim=False, blocking=True)

    async def settle(self) -> None:
        """Wait for the save that is under way, and report it."""
        if self._under_way is None:
            return
        (step, interim), self._under_way = self._under_way, None
        saved = await self._learner.end_save()
        self.error = saved.error
        if saved.error:
            if not self._is_quiet:
                logger.warning("Step %d is not saved. %s", step, saved.error)
            return
        self.saved_step, self._permanent_step = step, None if interim else step
        self._longest_save_s = max(self._longest_save_s, saved.seconds)
        logger.info("Saved step %d in %.1f s, to %s", step, saved.seconds, self._place(step))
        self._best.after_save()
        self._folder.note(saved_step=step, best=self._best.outcome())

    async def _save_if_best(self, step: int) -> None:
        if step >= self._length.last or not self._best.wants(step):
            return
        began_at, start = monotonic(), self._start
        await self.settle()
        if self._best.wants(step):
            await self._folder.written()
            is_there = start.checkpoint == self._place(step)
            await self._save(
                step, interim=step != self._permanent_step, blocking=False, is_extra=not is_there
            )
            await self._go_on()
        self._waited_s += monotonic() - began_at
        if self._waited_s > max(_FELT_S, _FELT_SHARE * (monotonic() - self._began_at)):
            self._waited_s = -math.inf  # so it is said once
            logger.warning(
                "Training has spent over %.0f%% of its time saving new best checkpoints. Validate "
                "less often, or set checkpoint.best to a validation's metric or to null.",
                100 * _FELT_SHARE,
            )

    async def _go_on(self) -> None:
        if self._plan.generation and self._plan.offloads:
            await self._session.sync_weights()
        self._stepped_at = monotonic()

    async def _wait_briefly_for_files(self) -> None:
        """The checkpoint matters more. It has the metrics, so only responses could be lost."""
        with suppress(Exception):  # the next wait meets it again
            await self._folder.written(timeout_s=writer.STOP_S)

    async def _save(
        self, step: int, *, interim: bool, blocking: bool, is_extra: bool = False
    ) -> None:
        await self.settle()
        start = self._start
        if self._config.dir and (taken := await why_taken(self._root, start.run_id)):
            self.error, self._saved_at = taken, monotonic()
            logger.warning("Step %d is not saved. %s", step, taken)
            return
        run = {
            "id": start.run_id,
            "drawn": start.progress.drawn,
            "kl_scale": start.progress.kl_scale,
            # As text, so that its tensors come back as they were, and not as parts of a model.
            "sources": json.dumps(encode(start.progress.sources, "sources")),
            "settings": self._folder.info["settings"],
            "metrics": self._folder.metrics_text,
            **self._steering.state(),
            "best": self._best.before_save(step, is_extra=is_extra),
        }
        self._saved_as = self._folder.metrics_text, self._length.early
        if self._plan.offloads:  # the state comes back to the device
            await self._session.pause_sampling()
        self._reserve.release()
        await self._learner.begin_save(
            self._place(step), step, run, blocking=blocking, keep=self._config.keep, interim=interim
        )
        self._under_way = step, interim
        if not is_extra:  # which may go at the next save
            self._saved_at = monotonic()
        if blocking:
            await self.settle()

    def _keep_room(self) -> None:
        """For the next checkpoint, and for the responses of two steps that find the disk full."""
        if self._under_way:
            return
        had_room, self._has_room = self._has_room, self._reserve.hold(self._checkpoint_bytes)
        logs = 3 * (self._folder.step_bytes + len(self._folder.metrics_text)) + _SPARE_BYTES
        self._reserve.hold(self._checkpoint_bytes + logs)
        if had_room and not self._has_room:
            logger.warning(
                "%s has no room for the next checkpoint, of %.3g GB. Make room, or all steps "
                "after step %d are lost when the run stops.",
                *(self._root, self._checkpoint_bytes / 1e9, self.saved_step),
            )

    def _is_scheduled(self, step: int) -> bool:
        return self._config.every is not None and step % self._config.every == 0

    def _place(self, step: int) -> StoragePath:
        return self._root / STEP_FOLDER.format(step)


def check_expiry() -> None:
    """Find a mistake in the variables of a capacity block now, and not after the first step."""
    try:
        should_save_ckpt_esi(0)
    except ValueError as error:
        raise ConfigError(str(error)) from None
