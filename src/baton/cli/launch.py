"""Run a config in front of a person, from the command or from Python."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from baton import runner
from baton.cli.display import Display
from baton.config import Config
from baton.rewards import Scorer
from baton.runner.plan import output_dir
from baton.tracking import RunFolder

T = TypeVar("T")


def launch(config: Config, *, dry_run: bool = False) -> RunFolder:
    folder = RunFolder(output_dir(config))
    if not dry_run:
        folder.check_unused()
    with ExitStack() as stack:
        display = stack.enter_context(Display())
        scorer = stack.enter_context(Scorer(config.reward))
        plan = runner.make_plan(config, scorer)
        if dry_run:
            display.facts(runner.summarise(plan, runner.preview(plan)))
            display.facts({"reward": _complete(runner.try_reward(plan, scorer))})
            if config.cluster.runtime != "local":
                display.say("No cluster was asked, so devices and memory are this machine's.")
            display.say("Dry run: no weights were loaded, and nothing was written.")
        else:
            group, placement = stack.enter_context(runner.start_workers(plan))
            display.facts(runner.summarise(plan, placement))
            stack.enter_context(folder)
            display.begin(plan.steps)
            _complete(runner.train(plan, group, placement, scorer, folder, display.show))
            display.say(f"The trained model is in {folder.path / 'model'}")
    return folder


def _complete(work: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, also where a loop is already running, as in a notebook."""
    in_loop = False
    with suppress(RuntimeError):
        in_loop = asyncio.get_running_loop() is not None
    if not in_loop:
        # Not asyncio.run, which would put off Ctrl-C until an update or a download has ended.
        with asyncio.Runner() as events:
            events.get_loop().set_exception_handler(_unless_interrupted)
            return events.get_loop().run_until_complete(work)
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)

    def serve() -> T:
        with asyncio.Runner(loop_factory=lambda: loop):
            return loop.run_until_complete(task)

    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(serve).result()
        except KeyboardInterrupt:
            with suppress(RuntimeError):  # the loop has just closed
                loop.call_soon_threadsafe(task.cancel)
            raise


def _unless_interrupted(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """The task that Ctrl-C happened to hit would print its traceback."""
    if not isinstance(context.get("exception"), KeyboardInterrupt | asyncio.CancelledError):
        loop.default_exception_handler(context)
