"""A run from start to end. It is the same on every runtime, which only places the workers."""

import itertools
import logging
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Protocol

from baton.controller import WorkerGroup
from baton.controller.runtime import open_runtime
from baton.errors import BatonError, ClusterError, DivergedError, TrainingError, WorkerError
from baton.rewards import Scorer
from baton.runner.crew import Crew, start_crew
from baton.runner.events import complete
from baton.runner.export import export
from baton.runner.parts import make_job, make_trainer
from baton.runner.plan import Plan
from baton.runner.resume import Resume, Start
from baton.runner.saver import Saver, check_can_save
from baton.runner.signals import Signals
from baton.runner.summary import summarise
from baton.sampler.fleet import Fleet
from baton.tracking import RunFolder, StepReport, warn_if_not_learning
from baton.trainer import StoppedError

logger = logging.getLogger(__name__)


class Watcher(Protocol):
    def facts(self, facts: Mapping[str, str]) -> None: ...

    def begin(self, done: int, steps: int) -> None: ...

    def show(self, report: StepReport) -> None: ...


def train(
    plan: Plan, scorer: Scorer, folder: RunFolder, watcher: Watcher, signals: Signals
) -> None:
    """Start or continue the run, and start the workers again when one is lost."""
    cluster, resume = plan.config.cluster, Resume(plan, folder)
    start, lost = resume.start(), None
    if start.is_finished:
        folder.read_history()
        logger.info("The run has done its %d steps. Raise train.steps to extend it.", start.step)
        for note in start.notes:
            logger.warning("%s, to no effect.", note)
        return
    attempt = _Attempt(plan, scorer, folder, watcher, signals, resume)
    # The cluster outlives each set of workers. Ray replaces SIGTERM's handler as it starts.
    with open_runtime(cluster.runtime, address=cluster.address), signals.handled():
        for restart in itertools.count(1):
            try:
                with start_crew(plan) as crew:
                    return complete(attempt.run(crew, start))
            except ClusterError as error:
                if lost is None:
                    raise
                raise TrainingError(f"{lost}\nThe trainers cannot start again. {error}") from None
            except WorkerError as error:
                if signals.stop.is_asked:
                    logger.warning("The workers ended before they could save. %s", error)
                    raise signals.ending() from None
                if not error.is_loss or restart > cluster.max_restarts:
                    if isinstance(error.cause, BatonError):  # the same as on the local runtime
                        raise type(error.cause)(str(error)) from None
                    raise
                lost = error
            logger.warning(
                "%s\nStarting the trainers again (%d of cluster.max_restarts=%d).",
                *(lost, restart, cluster.max_restarts),
            )
            start = resume.after_restart()


@dataclass(frozen=True, slots=True)
class _Attempt:
    """What one set of workers does."""

    plan: Plan
    scorer: Scorer
    folder: RunFolder
    watcher: Watcher
    signals: Signals
    resume: Resume

    async def run(self, crew: Crew, start: Start) -> None:
        plan, folder, group, placement = self.plan, self.folder, crew.trainers, crew.placement
        self.watcher.facts(summarise(plan, placement))
        folder.claim()
        check_can_save(plan.checkpoint_dir, group)
        await group.call("load", make_job(plan, placement))
        while start.checkpoint and (damage := (await group.call("restore", start.checkpoint))[0]):
            start = self.resume.instead(start.checkpoint, damage)
        samplers = await crew.start_samplers()
        await samplers.wake(start.step)
        settings = self.resume.settings
        folder.start(plan.config, start.step, start.metrics, id=start.run_id, settings=settings)
        for note in start.notes:
            logger.info("%s", note)
        self.watcher.begin(start.step, plan.steps)
        with self.signals.deferred(), closing(samplers):
            await self._train(group, samplers, start)

    async def _train(self, group: WorkerGroup, samplers: Fleet, start: Start) -> None:
        plan, folder, stop = self.plan, self.folder, self.signals.stop
        saver = Saver(plan, group, samplers, folder, start)
        trainer = make_trainer(
            plan, start, group, samplers, self.scorer, self._observe, saver, stop
        )
        try:
            await trainer.run(start.step, is_validated=folder.is_validated)
        except Exception as error:
            if isinstance(error, WorkerError) and (error.is_loss or error is not samplers.failure):
                raise  # the other ranks may be waiting in a collective
            # The finished steps have been paid for. But weights that have diverged, or that hold
            # part of an update, must not take a good checkpoint's place.
            is_sound = not isinstance(getattr(error, "cause", error), DivergedError)
            if is_sound and trainer.learner.version == folder.step:
                await saver.at_stop(folder.step)
            await saver.settle()
            if saver.saved_step:
                logger.info("The same command continues after step %d.", saver.saved_step)
            if isinstance(error, StoppedError):
                raise self.signals.ending() from None
            raise
        await saver.at_end()
        await samplers.sleep()
        export(group, folder.path / "model")
        folder.note(finished_step=plan.steps)
        group.execute_rank_zero_sync("finish")  # it may have a copy of the model to remove
        if saver.error:
            raise TrainingError(
                f"The trained model is in {folder.path / 'model'}, but the last step has no "
                f"checkpoint. {saver.error}"
            )

    def _observe(self, report: StepReport) -> None:
        self.folder.record(report)
        self.watcher.show(report)
        warn_if_not_learning(self.folder.history, self.plan.steps)
