"""Check the configured reward functions, and run them on groups of responses."""

import logging
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

from baton.config import RewardConfig
from baton.config.callables import split_name
from baton.errors import RewardError, suggestion
from baton.records import Prompt, Rollout, Score
from baton.rewards.arguments import (
    PER_RESPONSE,
    batch_arguments,
    row_arguments,
    single_arguments,
    wants_reply,
)
from baton.rewards.builtin import BUILTINS
from baton.rewards.builtin.decimals import is_number
from baton.rewards.function import Signature, Task
from baton.rewards.inline import Inline
from baton.rewards.pool import Pool
from baton.rewards.process import IN_WORKER
from baton.rewards.references import BuiltinArguments, check_unambiguous

logger = logging.getLogger(__name__)


class Rules:
    """Entering starts the workers, without waiting for them. Leaving ends every one."""

    def __init__(self, config: RewardConfig, taken: Sequence[str]) -> None:
        """`taken` are the names of the reward's other parts."""
        self._config = config
        self._folder = Path.cwd()
        self._targets = [resolve(function) for function in config.functions]
        self.names = _numbered([_name(target) for target in self._targets], taken)
        # By their places among the functions.
        self.builtins = {
            n: t for n, t in enumerate(self._targets) if isinstance(t, str) and t in BUILTINS
        }
        self._for_builtins = BuiltinArguments(config.kwargs)

    def __enter__(self) -> Self:
        if IN_WORKER in os.environ:  # or else each worker would start workers, without end
            raise RewardError(
                "The reward file starts training when it is imported. Put that call under "
                '`if __name__ == "__main__":`, or pass the function itself instead of its name.'
            )
        config = self._config
        self._runner: Pool | Inline
        if config.workers == 0:
            self._runner = Inline(self._targets, config.kwargs)
        else:
            size = config.workers or _default_workers()
            self._runner = Pool(self._targets, config.kwargs, self._folder, size, config.timeout_s)
        try:
            self._runner.start()
        except BaseException:
            self._runner.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._runner.close()

    @property
    def columns(self) -> set[str]:
        """The names by which the user's functions may take columns."""
        return {name for signature in self._signatures() for name in signature.names}

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Raise RewardError unless every function loads and can be called for every prompt."""
        signatures, kwargs = self._signatures(), self._config.kwargs
        self._check_kwargs(signatures)
        for index, signature in enumerate(signatures):
            for prompt in prompts:
                try:
                    row_arguments(signature, prompt, kwargs)
                except RewardError as error:
                    raise self._cannot_score(index, prompt, error) from None
            if index in self.builtins:
                self._check_references(index, self.builtins[index], prompts)
            elif "ground_truth" in signature.names and all(p.answer is None for p in prompts):
                logger.warning(
                    "The reward %s takes ground_truth, but no row has a reference. If it needs "
                    "one, set data.answer_key.",
                    self.names[index],
                )
            if "reply" in signature.names and not all(
                wants_reply(signature, prompt, kwargs) for prompt in prompts
            ):
                logger.warning(
                    "The reward %s gets the column or setting called reply, and not the model's "
                    "reply. If you mean the model's, rename that.",
                    self.names[index],
                )

    async def score(self, group: Sequence[Rollout]) -> list[list[Score]]:
        """For each function, a Score for each rollout."""
        await self._runner.loaded()
        calls = [self._tasks(index, group) for index in range(len(self._targets))]
        # Function by function, and row by row within each.
        done = await self._runner.run([task for tasks in calls for task in tasks])
        parts = [score for scores in done for score in scores]
        columns = [parts[first : first + len(group)] for first in range(0, len(parts), len(group))]
        for index, signature in enumerate(self._runner.signatures()):
            if signature.is_batch and len(group) > 1 and all(s.is_failure for s in columns[index]):
                columns[index] = await self._without_culprits(index, group)
        return columns

    def reference_text(self, prompt: Prompt) -> str | None:
        """The reference as a right response would give it, where that is not as the row has it."""
        if "choice" not in self.builtins.values():
            return None
        return str(self._for_builtins.of_row("choice", prompt)["answer"])

    def _tasks(self, index: int, group: Sequence[Rollout]) -> list[Task]:
        signature, kwargs = self._runner.signatures()[index], self._config.kwargs
        if index in self.builtins:
            calls = self._for_builtins.of_group(self.builtins[index], group)
            return [Task(index, arguments) for arguments in calls]
        if signature.is_batch:
            return [Task(index, batch_arguments(signature, group, kwargs), len(group))]
        return [Task(index, single_arguments(signature, rollout, kwargs)) for rollout in group]

    async def _without_culprits(self, index: int, group: Sequence[Rollout]) -> list[Score]:
        """One response must not fail its group. Those that pass alone are scored together."""
        alone = await self._runner.run([self._tasks(index, [rollout])[0] for rollout in group])
        scores = [score for [score] in alone]
        sound = [place for place, score in enumerate(scores) if score.error is None]
        if len(sound) > 1:
            [again] = await self._runner.run(self._tasks(index, [group[n] for n in sound]))
            for place, score in zip(sound, again, strict=True):
                scores[place] = score
        return scores

    def _signatures(self) -> list[Signature]:
        """As users see them: a built-in takes the response and the reference."""
        names = "response", "answer"
        return [
            signature._replace(names=names) if index in self.builtins else signature
            for index, signature in enumerate(self._runner.signatures())
        ]

    def _check_kwargs(self, signatures: Sequence[Signature]) -> None:
        for key in self._config.kwargs:
            hides_reply = key == "reply" and any(
                key in each.names and set(PER_RESPONSE).isdisjoint(each.names)
                for each in signatures
            )
            if key in PER_RESPONSE or hides_reply:
                raise RewardError(
                    f"reward.kwargs has {key}, which would hide the model's response. Rename it."
                )
            if not any(signature.takes(key) for signature in signatures):
                taken = sorted({name for signature in signatures for name in signature.names})
                raise RewardError(
                    f"reward.kwargs has {key}, which no reward function takes."
                    f"{suggestion(key, taken)} They take: {', '.join(taken) or 'nothing'}. "
                    "Rename or remove it."
                )

    def _check_references(self, index: int, builtin: str, prompts: Sequence[Prompt]) -> None:
        """A built-in reads its reference first, so scoring an empty response tests that."""
        if builtin == "choice":
            self._for_builtins.read_choices(prompts)
        if builtin != "math":
            for prompt in prompts:
                try:
                    BUILTINS[builtin]("", **self._for_builtins.of_row(builtin, prompt))
                except RewardError as error:
                    raise self._cannot_score(index, prompt, error) from None
            return
        if "answer" in self._config.kwargs:
            return
        check_unambiguous(prompts)
        # Parsing LaTeX needs sympy, takes milliseconds and can hang, so the workers do it.
        distinct: dict[str, Prompt] = {}
        for prompt in prompts:
            if not is_number(str(prompt.answer)):
                distinct.setdefault(repr(prompt.answer), prompt)
        tasks = [Task(index, {"response": "", "answer": p.answer}) for p in distinct.values()]
        for prompt, future in zip(distinct.values(), self._runner.submit(tasks), strict=True):
            if cause := future.result()[0].error:
                raise self._cannot_score(index, prompt, cause)

    def _cannot_score(self, index: int, prompt: Prompt, cause: object) -> RewardError:
        return RewardError(f"The reward {self.names[index]} cannot score {prompt.origin}. {cause}")


def resolve(function: str | Callable[..., Any]) -> str | Callable[..., Any]:
    """Refuse an unknown built-in, and make a file's path independent of the working directory."""
    if not isinstance(function, str) or function in BUILTINS:
        return function
    where, attribute = split_name(function)
    if where.endswith(".py"):
        path = Path(where).expanduser().absolute()
        return f"{path}:{attribute}" if attribute else str(path)
    if not attribute:
        raise RewardError(
            f"reward.function is {function}, which is not a built-in reward."
            f"{suggestion(function.lower(), BUILTINS)} Choose from {', '.join(BUILTINS)}, or name "
            "your own as file.py:name or package.module:name."
        )
    return function


def _name(target: str | Callable[..., Any]) -> str:
    if isinstance(target, str):
        where, attribute = split_name(target)
        return attribute or Path(where).stem
    if isinstance(target, partial) and not hasattr(target, "__name__"):
        return _name(target.func)
    return getattr(target, "__name__", type(target).__name__).strip("<>")


def _numbered(names: list[str], taken: Sequence[str]) -> list[str]:
    every = [*names, *taken]
    return [
        f"{name}_{place}" if every.count(name) > 1 else name for place, name in enumerate(names, 1)
    ]


def _default_workers() -> int:
    """At least two, so that one hung call does not hold up the rest."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(max((cores or 1) // 2, 2), 8)
