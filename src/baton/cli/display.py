"""The terminal: a line a step, under a progress bar where there is a terminal to draw on."""

import logging
import os
import re
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from datetime import timedelta
from time import monotonic
from typing import IO, Self

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeElapsedColumn,
)
from transformers.utils import logging as transformers_logging

from baton.chat.messages import as_messages, parts_of
from baton.images.parts import MARK
from baton.records import Rollout
from baton.summaries import load
from baton.support.secrets import hide, hide_known
from baton.tracking import StepReport

SAMPLE_EVERY = 10
_COLUMNS = {
    "loss": "loss {:.4f}",
    "dpo/accuracy": "accuracy {:.2f}",
    "dpo/margin": "margin {:.3f}",
    "reward/mean": "reward {:.3f}",
    "response/length/mean": "length {:.0f}",
    "policy/entropy": "entropy {:.2f}",
    "optim/grad_norm": "grad {:.3g}",
    "logprob_gap/max": "gap {:.0e}",
    "time/step": "{:.1f}s",
    "val/reward/mean": "val reward {:.3f}",
    "val/loss": "val loss {:.4f}",
    "val/accuracy": "val accuracy {:.3f}",
}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        _silence(self.file)


def _silence(stream: IO[str]) -> None:
    """A closed pipe or a full disk ends no run, whose folder has all that would be shown."""
    with suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class Display(logging.Handler):
    """While entered, it also shows baton's log: notes with the steps, warnings on stderr."""

    def __enter__(self) -> Self:
        self._console = _Console(
            markup=False,
            highlight=False,
            emoji=False,
            soft_wrap=True,
            force_jupyter=False,
            # Notebooks set FORCE_COLOR, which rich takes for a terminal. They cannot redraw a bar.
            force_terminal=None if sys.stdout and sys.stdout.isatty() else False,
        )
        self._said: set[str] = set()
        self._bar: Progress | None = None
        self._task = TaskID(0)
        self._exit = ExitStack()
        log = logging.getLogger("baton")
        log.addHandler(self)
        self._exit.callback(log.removeHandler, self)
        if log.level == logging.NOTSET:
            log.setLevel(logging.INFO)
            self._exit.callback(log.setLevel, logging.NOTSET)
        if transformers_logging.is_progress_bar_enabled() and not self._console.is_terminal:
            transformers_logging.disable_progress_bar()
            self._exit.callback(transformers_logging.enable_progress_bar)
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    def emit(self, record: logging.LogRecord) -> None:
        text = hide(record.getMessage())
        record.msg, record.args = text, None  # for the handlers of a user's own, which come later
        if self._bar is None and text in self._said:  # training and validation data warn alike
            return
        if self._bar is None:
            self._said.add(text)
        if record.levelno < logging.WARNING:
            self.say(text)
        else:
            try:
                print(f"warning: {text}", file=sys.stderr, flush=True)
            except OSError:
                _silence(sys.stderr)

    def say(self, text: str, style: str | None = None) -> None:
        text, encoding = hide_known(text), self._console.encoding
        try:
            self._console.print(text.encode(encoding, "replace").decode(encoding), style=style)
        except OSError:
            _silence(self._console.file)

    def facts(self, facts: Mapping[str, str]) -> None:
        for name, text in facts.items():
            self.say(f"{name:<7}{text}")

    def begin(self, done: int, steps: int) -> None:
        self._first, self._steps, self._since = done, steps, monotonic()
        if self._bar is not None:  # the workers have started again
            self._bar.update(self._task, completed=done)
            return
        self._bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}"),
            console=self._console,
            refresh_per_second=1,
            transient=True,
        )
        self._task = self._bar.add_task("starting", total=steps, completed=done)

    def show(self, report: StepReport) -> None:
        assert self._bar is not None
        step, metrics = report.step, report.metrics
        parts = [text.format(metrics[key]) for key, text in _COLUMNS.items() if key in metrics]
        passes = [key for key in metrics if re.fullmatch(r"val/pass@\d+", key)]
        parts += [f"{key[4:]} {metrics[key]:.3f}" for key in passes[1:][-1:]]  # the largest k
        if self._console.is_terminal and not self._bar.live.is_started:
            self._exit.enter_context(self._bar)  # only now, when transformers' own bars are done
        if step == self._first:
            self._since = monotonic()
        elif step < self._steps:
            seconds = (monotonic() - self._since) / (step - self._first) * (self._steps - step)
            left = f"{timedelta(seconds=round(seconds))} left"
            self._bar.update(self._task, completed=step, description=left)
            parts += [] if self._console.is_terminal else [left]
        self.say("  ".join([f"step {step}/{self._steps}", *parts]))
        if report.rollouts and (step == self._first + 1 or step % SAMPLE_EVERY == 0):
            self._sample(*load(report.rollouts[:1]))

    def _sample(self, rollout: Rollout) -> None:
        parts = parts_of(as_messages(rollout.prompt.content)[-1])
        question = "".join(part.get("text", MARK) for part in parts)
        reward = "failed" if rollout.score.value is None else f"{rollout.score.value:.3g}"
        # As repr, so that a response cannot send control codes to the terminal.
        self.say(f"  prompt    {_shorten(question)!r}", "dim")
        self.say(f"  response  {_shorten(rollout.response)!r}  (reward {reward})", "dim")


def _shorten(text: str, half: int = 100) -> str:
    return text if len(text) <= 2 * half else f"{text[:half]} ... {text[-half:]}"
