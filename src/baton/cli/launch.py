"""Run a config in front of a person, from the command or from Python."""

import logging
import shlex
from contextlib import ExitStack
from pathlib import Path

from baton import runner
from baton.cli.display import Display
from baton.cli.results import describe_results
from baton.compat.managers import make_scorer
from baton.compat.metrics import VerlMetrics
from baton.config import Config
from baton.config.models import holds_checkpoints
from baton.runner.checkpoint_model import with_model_folder
from baton.runner.default_folder import choose_folder, claim_folder
from baton.runner.events import complete
from baton.runner.plan import eval_dir, in_folder, output_dir
from baton.runner.signals import Signals
from baton.support import secrets
from baton.tracking import EvalFolder, RunFolder

logger = logging.getLogger(__name__)


def launch(config: Config, *, dry_run: bool = False) -> RunFolder | EvalFolder:
    secrets.remember(config.model_dump(exclude={"data": {"train", "val"}}))
    signals = Signals()
    with signals.handled(), Display() as display:
        config = config if dry_run else _without_given_devices(config)
        if dry_run:
            _preview(config, display)
            return RunFolder(output_dir(config))
        run = _evaluate if config.command == "eval" else _train
        return run(config, display, signals)


def _train(config: Config, display: Display, signals: Signals) -> RunFolder:
    with ExitStack() as stack:
        if config.output_dir:  # one that is in use is refused before the data is read
            folder = stack.enter_context(RunFolder(output_dir(config)))
            folder.open()
        plan, scorer = stack.enter_context(runner.planned(config, make_scorer))
        if not config.output_dir:
            folder = stack.enter_context(claim_folder(config, plan))
            plan = in_folder(plan, config, folder.path)
        more = VerlMetrics(plan) if config.verl.metrics else None
        runner.train(plan, scorer, folder, display, signals, more)
        display.say(f"The trained model is in {folder.path / 'model'}")
        display.say(f"To see the run: baton report {shlex.quote(str(folder.path))}")
    return folder


def _without_given_devices(config: Config) -> Config:
    """They stay in a file that was planned with, so they are no reason to refuse it."""
    keys = [key for key in ("device_gb", "devices_per_node") if getattr(config.cluster, key)]
    for key in keys:
        logger.warning(
            "cluster.%s has no effect, because only --dry-run reads it. A run measures the devices "
            "that it gets.",
            key,
        )
    cluster = config.cluster.model_copy(update=dict.fromkeys(keys))
    return config.model_copy(update={"cluster": cluster})


def _preview(config: Config, display: Display) -> None:
    with (
        with_model_folder(config, dry_run=True) as loadable,
        runner.planned(loadable, make_scorer) as (plan, scorer),
    ):
        if not config.output_dir and config.command != "eval":
            plan = in_folder(plan, config, choose_folder(config, plan))
        display.facts(runner.summarise(plan, runner.preview(plan)))
        if scorer:
            display.facts({"reward": complete(runner.try_reward(plan, scorer))})
    if gib := plan.config.cluster.device_gb:
        display.say(f"Memory is an estimate of tensors alone, for empty devices of {gib:g} GiB.")
    elif plan.config.cluster.runtime != "local":
        display.say("No cluster was asked, so devices and memory are this machine's.")
    display.say("Dry run: no weights were loaded, and nothing was written.")


def _evaluate(config: Config, display: Display, signals: Signals) -> EvalFolder:
    trained = output_dir(config) / "model"
    is_own = Path(config.model.path).is_relative_to(trained.parent)
    if trained.is_dir() and not (is_own or holds_checkpoints(config.model.path)):
        logger.info("This is not the run's trained model. For that, set model.path=%s", trained)
    with (
        with_model_folder(config, dry_run=False) as loadable,
        runner.planned(loadable, make_scorer) as (plan, scorer),
    ):
        assert scorer is not None
        model = plan.config.model.model_copy(update={"path": config.model.path})
        with EvalFolder(
            eval_dir(config), plan.config.model_copy(update={"model": model})
        ) as folder:
            results = runner.evaluate(plan, scorer, folder, display, signals)
    for line in describe_results(results, plan.config.eval.samples):
        display.say(line)
    display.say(f"The metrics and responses are in {folder.path}")
    return folder
