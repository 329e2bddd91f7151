"""Run a config in front of a person, from the command or from Python."""

from baton import runner
from baton.cli.display import Display
from baton.config import Config
from baton.rewards import Scorer
from baton.runner.events import complete
from baton.runner.plan import output_dir
from baton.runner.signals import Signals
from baton.tracking import RunFolder


def launch(config: Config, *, dry_run: bool = False) -> RunFolder:
    folder, signals = RunFolder(output_dir(config)), Signals()
    with signals.handled(), folder, Display() as display:
        if not dry_run:
            folder.open()
        with Scorer(config.reward) as scorer:
            plan = runner.make_plan(config, scorer)
            if dry_run:
                display.facts(runner.summarise(plan, runner.preview(plan)))
                display.facts({"reward": complete(runner.try_reward(plan, scorer))})
                if config.cluster.runtime != "local":
                    display.say("No cluster was asked, so devices and memory are this machine's.")
                display.say("Dry run: no weights were loaded, and nothing was written.")
            else:
                runner.train(plan, scorer, folder, display, signals)
                display.say(f"The trained model is in {folder.path / 'model'}")
    return folder
