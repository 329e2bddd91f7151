"""A run from start to end. It is the same on every runtime, which only places the workers."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

from baton.agents import Agents
from baton.config import Config
from baton.controller import WorkerGroup
from baton.errors import DivergedError, RunFolderError, TrainingError, WorkerError
from baton.loops.rl import Trainer
from baton.loops.sft import SftTrainer
from baton.loops.stop import StoppedError
from baton.rewards.scorer import Scorer
from baton.runner import upgrade
from baton.runner.crew import Crew
from baton.runner.export import Exporter
from baton.runner.parts import make_job, make_trainer
from baton.runner.plan import Plan, make_plan
from baton.runner.resume import Resume, Start
from baton.runner.saver import Saver, check_can_save
from baton.runner.settings import COMMITS
from baton.runner.sft import make_sft_plan, make_sft_trainer, tracked_rows
from baton.runner.signals import Signals
from baton.runner.summary import summarise
from baton.runner.supervision import supervise
from baton.tracking import RunFolder, StepReport, health
from baton.tracking.files import config_copy
from baton.tracking.trackers import Trackers, check_trackers
from baton.workers.fleet import Fleet

logger = logging.getLogger(__name__)


class Watcher(Protocol):
    def facts(self, facts: Mapping[str, str]) -> None: ...

    def begin(self, done: int, steps: int) -> None: ...

    def show(self, report: StepReport) -> None: ...


@contextmanager
def planned(
    config: Config, make_scorer: Callable[[Config], Scorer] = Scorer.of
) -> Iterator[tuple[Plan, Scorer | None]]:
    """The rewards' workers and the tools' servers run for as long as this is entered."""
    check_trackers(config)
    if config.command == "sft":
        yield make_sft_plan(config), None
        return
    with make_scorer(config) as scorer, Agents(config) as agents:
        yield make_plan(config, scorer, agents), scorer


def train(
    plan: Plan,
    scorer: Scorer | None,
    folder: RunFolder,
    watcher: Watcher,
    signals: Signals,
    add_metrics: Callable[[StepReport], StepReport] | None = None,
) -> None:
    """Start or continue the run. That of `baton sft` has no scorer, and no samplers."""
    resume = Resume(plan, folder)
    start = upgrade.checked(resume.start(), plan, folder.path)
    if start.is_finished:
        folder.read_history()
        text = "The run has done its %d steps. Raise train.steps or train.epochs to extend it."
        logger.info(text, start.step)
        for note in start.notes:
            if not note.startswith("tracking."):
                logger.warning("%s, to no effect.", note)
        with Trackers(plan.config, folder):  # one that is new, or has failed, catches up
            return
    attempt = _Attempt(plan, scorer, folder, watcher, signals, resume, start, add_metrics)
    try:
        supervise(plan, signals, attempt.run, attempt.restart)
    except RunFolderError as error:  # before the first step or after the last, so none is lost
        raise TrainingError(f"{error} Once that is mended, the same command goes on.") from error


@dataclass(slots=True)
class _Attempt:
    """What one set of workers does."""

    plan: Plan
    scorer: Scorer | None
    folder: RunFolder
    watcher: Watcher
    signals: Signals
    resume: Resume
    start: Start
    add_metrics: Callable[[StepReport], StepReport] | None
    config: Mapping[str, Any] = field(init=False)  # as in config.yaml
    trackers: Trackers = field(init=False)

    def __post_init__(self) -> None:
        self.config = config_copy(self.plan.config)

    def restart(self) -> None:
        self.start = self.resume.after_restart()

    async def run(self, crew: Crew) -> None:
        start, samplers = self.start, None
        plan, folder, group, placement = self.plan, self.folder, crew.trainers, crew.placement
        self.watcher.facts(summarise(plan, placement))
        folder.claim()
        check_can_save(plan.checkpoint_dir, group)
        if self.scorer:
            await crew.start_reward_model(self.scorer)
        job = make_job(plan, placement, start.settings.get(COMMITS))
        await group.call("load", job)
        while start.checkpoint and (damage := (await group.call("restore", start.checkpoint))[0]):
            start = self.resume.instead(start.checkpoint, damage)
        contents, settings = await group.call_rank(0, "contents"), self.resume.settings
        exporter = Exporter(group, contents, folder, settings)
        if self.scorer:
            samplers = await crew.start_samplers()
            await samplers.wake(start.step)
        warned = folder.info.get("warned", []) if folder.info.get("id") == start.run_id else []
        info = {"id": start.run_id, "settings": settings | {COMMITS: job.commits}, "warned": warned}
        folder.start(plan.config, start.step, start.metrics, **info)
        if self.scorer:
            folder.keep_tokenizer(plan.source.tokenizer)
        for note in start.notes:
            logger.info("%s", note)
        self.watcher.begin(start.step, plan.steps)
        with (
            Trackers(plan.config, folder, tracked_rows(plan)) as self.trackers,
            self.signals.deferred(),
            closing(samplers) if samplers else nullcontext(),
            closing(
                Saver(plan, group, samplers, folder, start, contents.checkpoint_bytes)
            ) as saver,
        ):
            await self._train(crew, samplers, start, saver)
            await self._finish(group, samplers, saver, exporter)

    async def _train(self, crew: Crew, samplers: Fleet | None, start: Start, saver: Saver) -> None:
        plan, folder, stop, group = self.plan, self.folder, self.signals.stop, crew.trainers
        trainer: Trainer | SftTrainer
        if samplers and self.scorer:
            trainer = make_trainer(
                plan,
                crew.placement,
                start,
                group,
                samplers,
                self.scorer,
                self._observe,
                saver,
                stop,
            )
        else:
            trainer = make_sft_trainer(plan, start, group, self._observe, saver, stop)
        try:
            await trainer.run(start.step, is_validated=folder.is_validated)
        except Exception as error:
            is_samplers = samplers is not None and error is samplers.failure
            if isinstance(error, WorkerError) and (error.is_loss or not is_samplers):
                raise  # the other ranks may be waiting in a collective
            # The finished steps have been paid for. But weights that have diverged, or that hold
            # part of an update, must not take a good checkpoint's place.
            is_sound = not isinstance(getattr(error, "cause", error), DivergedError)
            is_sound &= trainer.learner.version == folder.step
            if isinstance(error, RunFolderError):
                raise await saver.at_full_disk(error, is_sound) from error
            if is_sound:
                await saver.at_stop(folder.step)
            await saver.settle()
            if saver.saved_step:
                logger.info("The same command continues after step %d.", saver.saved_step)
            if isinstance(error, StoppedError):
                raise self.signals.ending() from None
            raise

    async def _finish(
        self, group: WorkerGroup, samplers: Fleet | None, saver: Saver, exporter: Exporter
    ) -> None:
        folder = self.folder
        await saver.at_end()
        saver.close()
        if samplers:
            await samplers.sleep()
        exporter.export()
        folder.note(finished_step=self.plan.steps)
        group.execute_rank_zero_sync("finish")
        if saver.error:
            raise TrainingError(
                f"The trained model is in {folder.path / 'model'}, but the last step has no "
                f"checkpoint. {saver.error}"
            )

    def _observe(self, report: StepReport) -> None:
        report = self.add_metrics(report) if self.add_metrics else report
        self.folder.record(report)
        if report.metrics:
            self.watcher.show(report)
            self.trackers.send(report)
            self._warn()

    def _warn(self) -> None:
        """The folder keeps the names, so that a step that is done again does not warn again."""
        folder = self.folder
        for finding in health.newest(folder.history, self.config, known=folder.info["warned"]):
            logger.warning("%s", finding.text)
            folder.note(warned=[*folder.info["warned"], finding.name])
