"""Run a config in front of a person, from the command or from Python."""

import logging
import shlex
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from baton.support.importing import without_collections

with without_collections():
    from baton.cli.display import Display
    from baton.cli.summary import describe_best, describe_results, summarise, try_reward
    from baton.compat.managers import make_scorer
    from baton.compat.metrics import VerlMetrics
    from baton.config import Config
    from baton.config.idle import idle_settings
    from baton.config.models import holds_checkpoints
    from baton.loops.dpo import DpoLoop
    from baton.loops.evaluation import EvalLoop, EvalResults
    from baton.loops.loop import Loop, TrainingLoop
    from baton.loops.rl import RlLoop
    from baton.loops.supervised import SftLoop
    from baton.planner.placement import preview
    from baton.run.criterion import check_criterion
    from baton.run.folders import (
        check_places,
        choose_folder,
        claim_folder,
        eval_dir,
        has_whole_epochs,
        output_dir,
    )
    from baton.run.hooks import load_hooks
    from baton.run.model_folder import with_model_folder
    from baton.run.settings import settings_of
    from baton.run.supervision import Signals, supervise
    from baton.run.training import TrainingRun, in_folder
    from baton.session import RunSession
    from baton.support import secrets
    from baton.support.aio import run_sync
    from baton.support.plugins import extra_command
    from baton.tracking import Clock, EvalFolder, RunFolder
    from baton.tracking.trackers import check_trackers
    from baton.workers.worker_set import WorkerSet

logger = logging.getLogger(__name__)

LOOPS: dict[str, type[Loop[Any]]] = {
    "train": RlLoop,
    "sft": SftLoop,
    "dpo": DpoLoop,
    "eval": EvalLoop,
}


def launch(config: Config, *, dry_run: bool = False) -> RunFolder | EvalFolder:
    secrets.remember(config.model_dump(exclude={"data": {"train", "val"}}))
    signals = Signals()
    with signals.handled(), Display() as display, ExitStack() as stack:
        if dry_run:
            _preview(config, display, stack)
            return RunFolder(output_dir(config))
        run = _train if config.trains else _evaluate
        return run(_without_given_devices(config), display, signals, stack)


def prepare(config: Config, stack: ExitStack, *, dry_run: bool = False) -> Loop[Any]:
    """The command's loop, for its usual folder. Closing `stack` ends its rewards and tools."""
    check_trackers(config)
    check_places(config)
    if config.trains:
        load_hooks(config)
    loadable = stack.enter_context(with_model_folder(config, dry_run=dry_run))
    loop = LOOPS[config.command].prepare(loadable, stack, make_scorer)
    if config.trains:
        check_criterion(loop)
    return loop


def _train(config: Config, display: Display, signals: Signals, stack: ExitStack) -> RunFolder:
    if config.output_dir:  # one that is in use is refused before the data is read
        folder = stack.enter_context(RunFolder(output_dir(config)))
        folder.open()
    loop = prepare(config, stack)
    assert isinstance(loop, TrainingLoop)
    if not config.output_dir:
        folder = stack.enter_context(claim_folder(config, _usual_settings(loop)))
    loop = in_folder(loop, folder.path)
    _warn_of_idle_settings(loop)
    more = VerlMetrics(loop) if config.verl.metrics else None
    TrainingRun(loop, folder, display, partial(summarise, loop), signals, more).complete()
    display.say(f"The trained model is in {folder.path / 'model'}")
    for line in describe_best(folder):
        display.say(line)
    display.say(f"To see the run: baton report {shlex.quote(str(folder.path))}")
    return folder


def _evaluate(config: Config, display: Display, signals: Signals, stack: ExitStack) -> EvalFolder:
    trained = output_dir(config) / "model"
    is_own = Path(config.model.path).is_relative_to(trained.parent)
    if trained.is_dir() and not (is_own or holds_checkpoints(config.model.path)):
        logger.info("This is not the run's trained model. For that, set model.path=%s", trained)
    loop = prepare(config, stack)
    assert isinstance(loop, EvalLoop)
    _warn_of_idle_settings(loop)
    plan, results, clock = loop.plan, EvalResults.of(loop.plan), Clock()
    stored = plan.config.changed(
        {"model.path": config.model.path, "output_dir": str(output_dir(config))}
    )

    async def attempt(workers: WorkerSet) -> None:
        display.facts(summarise(loop, workers.placement))
        await workers.load()
        with RunSession(workers) as session, folder.recording():
            await session.sync_weights()
            with clock("validation"):
                await loop.run(session, results, folder.add)

    with EvalFolder(eval_dir(config), stored) as folder:
        folder.keep_tokenizer(plan.source.tokenizer)
        supervise(plan, signals, attempt)
        folder.finish(results.metrics() | clock.metrics)
    for line in describe_results(results, config.eval.samples):
        display.say(line)
    display.say(f"The metrics and responses are in {folder.path}")
    return folder


def _preview(config: Config, display: Display, stack: ExitStack) -> None:
    loop = prepare(config, stack, dry_run=True)
    if isinstance(loop, TrainingLoop):
        named = config.output_dir and Path(config.output_dir)
        loop = in_folder(loop, named or choose_folder(config, _usual_settings(loop)))
    _warn_of_idle_settings(loop)
    display.facts(summarise(loop, preview(loop.plan)))
    if loop.plan.generation:
        display.facts({"reward": run_sync(try_reward(loop))})
    if gib := config.cluster.device_gb:
        display.say(f"Memory is an estimate of tensors alone, for empty devices of {gib:g} GiB.")
    elif config.cluster.runtime != "local":
        display.say("No cluster was asked, so devices and memory are this machine's.")
        if not find_spec("ray"):
            logger.warning("The run needs Ray, which is missing. Run: %s", extra_command("ray"))
    display.say("Dry run: no weights were loaded, and nothing was written.")


def _usual_settings(loop: TrainingLoop[Any]) -> dict[str, Any]:
    """Those of a run that names no folder, were it in the first of its model and data."""
    usual = output_dir(loop.plan.config)
    return settings_of(in_folder(loop, usual), has_whole_epochs(usual))


def _warn_of_idle_settings(loop: Loop[Any]) -> None:
    """Some show only once the sizes are filled in."""
    plan = loop.plan
    for sentence in idle_settings(plan.config):
        logger.warning(sentence)
    if "critic" in plan.aux.models and plan.config.critic.warmup_steps >= plan.steps:
        logger.warning("The policy never learns, because critic.warmup_steps covers train.steps.")


def _without_given_devices(config: Config) -> Config:
    """They stay in a file that was planned with, so they are no reason to refuse it."""
    keys = [key for key in ("cluster.device_gb", "cluster.devices_per_node") if config.get(key)]
    for key in keys:
        logger.warning(
            "%s has no effect, because only --dry-run reads it. A run measures the devices that it "
            "gets.",
            key,
        )
    return config.changed(dict.fromkeys(keys))
