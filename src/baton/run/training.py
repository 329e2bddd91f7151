"""A training run from start to end. It is the same on every runtime, which only places workers."""

import logging
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from baton.checkpoint.storage import storage_path
from baton.errors import (
    CheckpointError,
    DamagedCheckpointError,
    DivergedError,
    RunFolderError,
    TrainingError,
    WorkerError,
)
from baton.loops.loop import EarlyEnd, RunContext, RunLength, StoppedError, TrainingLoop
from baton.planner.placement import Placement
from baton.run import upgrade
from baton.run.adapted_routers import as_stored
from baton.run.best import Best
from baton.run.folders import checkpoint_dir, has_whole_epochs
from baton.run.hooks import Hooks
from baton.run.model_folder import replacing_model
from baton.run.resume import Resume, Start
from baton.run.saver import SavePolicy, check_expiry
from baton.run.settings import COMMITS, settings_of
from baton.run.sharing import holding_checkpoint_dir
from baton.run.steering import Steering
from baton.run.supervision import Signals, supervise
from baton.session import RunSession
from baton.tracking import RunFolder, StepReport, health
from baton.tracking.files import config_copy
from baton.tracking.folders import SlowFolderError
from baton.tracking.selection import Selection
from baton.tracking.trackers import Trackers
from baton.workers.state import Exporter
from baton.workers.worker_set import WorkerSet

logger = logging.getLogger(__name__)


class Watcher(Protocol):
    """Who is shown a run as it goes."""

    def facts(self, facts: Mapping[str, str]) -> None: ...

    def begin(self, done: int, steps: int) -> None: ...

    def show(self, report: StepReport) -> None: ...


def in_folder(loop: TrainingLoop[Any], folder: Path) -> TrainingLoop[Any]:
    """The loop with its length filled in, which a run that is already in `folder` has a say in."""
    config = loop.with_length(has_whole_epochs(folder)).model_copy(
        update={"output_dir": str(folder)}
    )
    return replace(loop, plan=replace(loop.plan, config=config))


@dataclass(slots=True)
class TrainingRun:
    """Starts or continues a loop in its folder, on as many sets of workers as that takes."""

    loop: TrainingLoop[Any]
    folder: RunFolder
    watcher: Watcher
    summarise: Callable[[Placement], Mapping[str, str]]
    signals: Signals
    add_metrics: Callable[[StepReport], StepReport] | None = None
    _resume: Resume = field(init=False)
    _start: Start = field(init=False)
    _config: Mapping[str, Any] = field(init=False)  # as in config.yaml
    _trackers: Trackers = field(init=False)

    def complete(self) -> None:
        loop, folder, config = self.loop, self.folder, self.loop.plan.config
        self._resume = Resume(loop.plan, settings_of(loop, has_whole_epochs(folder.path)), folder)
        self._start = start = upgrade.checked(self._resume.start(), loop, folder.path)
        if start.is_finished:
            folder.read_history()
            text = "The run has done its %d steps. Raise train.steps or train.epochs to extend it."
            if start.ended:
                self._explain(start.ended)
            else:
                logger.info(text, start.step)
            for note in start.notes:
                if not note.startswith("tracking."):
                    logger.warning("%s, to no effect.", note)
            with Trackers(config, folder):  # one that is new, or has failed, catches up
                return
        self._config = config_copy(config)
        try:
            with holding_checkpoint_dir(config):
                supervise(
                    as_stored(loop.plan, start), self.signals, self._attempt, self._before_restart
                )
        except RunFolderError as error:  # before the first step or after the last, so none is lost
            raise TrainingError(
                f"{error} Once that is mended, the same command goes on."
            ) from error

    def _explain(self, ended: EarlyEnd) -> None:
        steps = self.loop.plan.steps
        logger.info(
            "The run ended after step %d of %d, because %s", ended.step, steps, ended.reason
        )

    def _before_restart(self) -> None:
        self._start = self._resume.after_restart()

    async def _attempt(self, workers: WorkerSet) -> None:
        plan, folder, settings = self.loop.plan, self.folder, self._resume.settings
        self.watcher.facts(self.summarise(workers.placement))
        folder.claim()
        check_expiry()
        await workers.learner.check_can_save(checkpoint_dir(plan.config), "checkpoint.dir")
        commits = {**plan.aux.commits, **self._start.settings.get(COMMITS, {})}
        await workers.load(commits)  # a run keeps those that it began with, when the Hub has newer
        with RunSession(workers) as session:
            start = await self._restore(session)
            export = await workers.learner.exporter(settings)  # now, so nothing is trained in vain
            if plan.generation:
                await session.sync_weights()
            warned = folder.info.get("warned", []) if folder.info.get("id") == start.run_id else []
            info = {"id": start.run_id, "settings": settings | {COMMITS: commits}, "warned": warned}
            folder.start(
                plan.config,
                start.step,
                start.metrics,
                ended=start.ended and asdict(start.ended),
                **info,
            )
            if plan.generation:
                folder.keep_tokenizer(plan.source.tokenizer)
            for note in start.notes:
                logger.info("%s", note)
            best = self._best(start)
            self.watcher.begin(start.step, plan.steps)
            selection = Selection(plan.config, len(self.loop.val))
            with (
                Trackers(plan.config, folder, self.loop.tracked_rows()) as self._trackers,
                self.signals.deferred(),
                folder.recording(selection, lambda: self.signals.stop.is_asked),
                Hooks(plan.config, self.signals.stop) as hooks,
            ):
                steering = Steering(
                    loop=self.loop,
                    session=session,
                    folder=folder,
                    length=RunLength(plan.steps, start.ended),
                    hooks=hooks,
                    hooks_due=start.hooks_due,
                    best=best,
                    add_metrics=self.add_metrics,
                    publish=self._observe,
                )
                saver = SavePolicy(session, folder, start, steering, export.checkpoint_bytes)
                with closing(saver):
                    await self._train(session, start, steering, saver)
                    await self._finish(session, steering, saver, export)

    def _best(self, start: Start) -> Best:
        best = Best(self.loop, self._resume.settings, start)
        try:
            best.resume(self.folder.history)
        except OSError as error:
            raise CheckpointError(f"Cannot name the run's best checkpoint: {error}.") from error
        self.folder.note(best=best.outcome())
        return best

    async def _restore(self, session: RunSession) -> Start:
        start = self._start
        while start.checkpoint:
            try:
                await session.restore(start.checkpoint, start.step)
                break
            except DamagedCheckpointError as damage:
                start = self._resume.instead(start.checkpoint, str(damage))
        return start

    async def _train(
        self, session: RunSession, start: Start, steering: Steering, saver: SavePolicy
    ) -> None:
        folder, stop = self.folder, self.signals.stop

        async def conclude() -> None:
            await steering.conclude(context)
            await saver.after(session.step)

        context = RunContext(start.progress, steering.length, steering.observe, conclude, stop)
        try:
            with self.loop.sparing_collections():
                try:
                    await self.loop.restore(context)
                    await conclude()  # step 0, or one that a stop has cut short
                    await self.loop.run(session, context)
                    await conclude()  # the loop may have made a step the last afterwards
                finally:
                    steering.flush()
            await folder.written()
        except Exception as error:
            is_samplers = session.has_ended_sampling(error)
            if isinstance(error, WorkerError) and (error.is_loss or not is_samplers):
                raise  # the other ranks may be waiting in a collective
            # The finished steps have been paid for. But weights that have diverged, or that hold
            # part of an update, must not take a good checkpoint's place.
            is_sound = not isinstance(getattr(error, "cause", error), DivergedError)
            is_sound &= session.is_intact and session.step == folder.step
            # After a signal the folder has only seconds, which is no fault of its own.
            is_stop = isinstance(error, StoppedError | SlowFolderError) and stop.is_asked
            if isinstance(error, RunFolderError) and not is_stop:
                raise await saver.at_full_disk(error, is_sound) from error
            if is_sound:
                await saver.at_stop(folder.step)
            await saver.settle()
            if saver.saved_step:
                logger.info("The same command continues after step %d.", saver.saved_step)
            if is_stop:
                raise self.signals.ending() from None
            if isinstance(error.__cause__, KeyboardInterrupt):  # a hook's own
                raise error.__cause__ from None
            raise

    async def _finish(
        self, session: RunSession, steering: Steering, saver: SavePolicy, export: Exporter
    ) -> None:
        """The export reads the workers, as the last checkpoint may be remote or may have failed."""
        folder, model, length = self.folder, self.folder.path / "model", steering.length
        await saver.at_end()
        saver.close()
        await session.pause_sampling()
        try:
            with replacing_model(folder, export.source.files) as draft:
                export.write(storage_path(draft))
        except (OSError, CheckpointError) as error:
            raise TrainingError(
                f"Cannot write the model to {model}: {error}\nOnce that is mended, the same "
                f"command goes on after step {folder.info['saved_step']}, the last that is saved."
            ) from error
        folder.note(finished_step=length.last, best=steering.best.outcome())
        if length.early:
            self._explain(length.early)
        await session.workers.learner.finish()
        if saver.error:
            raise TrainingError(
                f"The trained model is in {model}, but the last step has no checkpoint. "
                f"{saver.error}"
            )

    def _observe(self, report: StepReport) -> None:
        folder = self.folder
        folder.record(report)
        if not report.metrics:
            return
        self.watcher.show(report)
        self._trackers.send(report)
        # The folder keeps the names, so that a step that is done again does not warn again.
        for finding in health.newest(folder.history, self._config, known=folder.info["warned"]):
            logger.warning("%s", finding.text)
            folder.note(warned=[*folder.info["warned"], finding.name])
