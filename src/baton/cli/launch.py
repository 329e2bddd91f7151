"""Run a config in front of a person, from the command or from Python."""

import logging
import shlex

from baton import runner
from baton.cli.display import Display
from baton.cli.results import describe_results
from baton.compat.managers import make_scorer
from baton.compat.metrics import VerlMetrics
from baton.config import Config
from baton.rewards import Scorer
from baton.runner.events import complete
from baton.runner.plan import Plan, eval_dir, output_dir
from baton.runner.signals import Signals
from baton.tracking import EvalFolder, RunFolder, secrets

logger = logging.getLogger(__name__)


def launch(config: Config, *, dry_run: bool = False) -> RunFolder | EvalFolder:
    secrets.remember(config.model_dump(exclude={"data": {"train", "val"}}))
    folder, signals = RunFolder(output_dir(config)), Signals()
    with signals.handled(), folder, Display() as display:
        config = config if dry_run else _without_given_devices(config)
        if not dry_run and config.command != "eval":
            folder.open()
        with runner.planned(config, make_scorer) as (plan, scorer):
            if dry_run:
                _preview(plan, scorer, display)
            elif scorer and config.command == "eval":
                return _evaluate(plan, scorer, display, signals)
            else:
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


def _preview(plan: Plan, scorer: Scorer | None, display: Display) -> None:
    display.facts(runner.summarise(plan, runner.preview(plan)))
    if scorer:
        display.facts({"reward": complete(runner.try_reward(plan, scorer))})
    if gib := plan.config.cluster.device_gb:
        display.say(f"Memory is an estimate of tensors alone, for empty devices of {gib:g} GiB.")
    elif plan.config.cluster.runtime != "local":
        display.say("No cluster was asked, so devices and memory are this machine's.")
    display.say("Dry run: no weights were loaded, and nothing was written.")


def _evaluate(plan: Plan, scorer: Scorer, display: Display, signals: Signals) -> EvalFolder:
    with EvalFolder(eval_dir(plan.config), plan.config) as folder:
        results = runner.evaluate(plan, scorer, folder, display, signals)
    for line in describe_results(results, plan.config.eval.samples):
        display.say(line)
    display.say(f"The metrics and responses are in {folder.path}")
    return folder
