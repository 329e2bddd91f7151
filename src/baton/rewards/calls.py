"""Load one reward function and call it, in whichever process this is."""

import inspect
import math
import os
import reprlib
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from baton.config.callables import load_callable
from baton.errors import RewardError
from baton.records import Score
from baton.rewards.builtin import BUILTIN_REWARDS, load_builtin
from baton.support.process import exit_if_forked
from baton.support.retry import is_outage

Arguments = dict[str, Any]
LOGGERS = ("log_metric", "log_extra")  # TRL hands these to a batch function
_ENDS_THE_RUN = ("KeyboardInterrupt", "CancelledError", "GeneratorExit", "BdbQuit")


class RewardTask(NamedTuple):
    """One call to make."""

    function: int  # its place in reward.function
    arguments: Arguments
    rows: int = 1


class Signature(NamedTuple):
    """All that the trainer's process knows of a function, as it never imports the user's file."""

    names: tuple[str, ...]
    required: tuple[str, ...]
    bound: tuple[str, ...]  # fixed by functools.partial, so that no column overrides them
    takes_any: bool
    is_async: bool

    @property
    def is_batch(self) -> bool:
        return not {"completions", "completion_ids"}.isdisjoint(self.names)

    def takes(self, name: str) -> bool:
        return self.takes_any or name in self.names


class LoadedReward:
    def __init__(self, target: str | Callable[..., Any], kwargs: Arguments) -> None:
        if isinstance(target, str) and target in BUILTIN_REWARDS:
            target, kwargs = load_builtin(target), {}  # `BuiltinArguments` gives it all
        elif isinstance(target, str):
            target = load_callable(target, "reward.function")
        self._target = target
        try:
            parameters = inspect.signature(target).parameters.values()
        except ValueError:
            raise RewardError(
                f"reward.function is {target!r}, whose argument names cannot be read. Wrap it in "
                "a function that names them, such as `def reward(response, answer)`."
            ) from None
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        inner = target.func if isinstance(target, partial) else target
        self.signature = Signature(
            names=tuple(p.name for p in named),
            required=tuple(p.name for p in named if p.default is p.empty),
            bound=tuple(target.keywords) if isinstance(target, partial) else (),
            takes_any=any(p.kind is p.VAR_KEYWORD for p in parameters),
            is_async=any(map(inspect.iscoroutinefunction, (inner, type(inner).__call__))),
        )
        self._positional = [p for p in named if p.kind is p.POSITIONAL_ONLY]
        self._kwargs = {name: value for name, value in kwargs.items() if self.signature.takes(name)}

    def start(self, arguments: Arguments, rows: int) -> "RewardCall":
        """Run a plain function to its end, or an async one up to its coroutine."""
        call = RewardCall(rows, self.signature.is_batch)
        arguments = arguments | self._kwargs
        if self.signature.is_batch:
            loggers = zip(LOGGERS, (call.log_metric, call.log_extra), strict=True)
            arguments |= {name: log for name, log in loggers if self.signature.takes(name)}
        positional = [arguments.pop(p.name, p.default) for p in self._positional]
        with call:
            call.returned = self._target(*positional, **arguments)
        return call


class RewardCall:
    """One call's outcome. As a context manager, it turns what the function raises into failure."""

    def __init__(self, rows: int, is_batch: bool) -> None:
        self.returned: Any = None
        self._is_batch = is_batch
        self._logged: list[dict[str, Any]] = [{} for _ in range(rows)]
        self._failed: Score | None = None
        self._pid = os.getpid()

    @property
    def is_pending(self) -> bool:
        return inspect.isawaitable(self.returned)

    async def finish(self) -> None:
        with self:
            self.returned = await self.returned

    def scores(self) -> list[Score]:
        rows = len(self._logged)
        if self._failed:
            return [self._failed] * rows
        scores = read_batch(self.returned, rows) if self._is_batch else [read_one(self.returned)]
        return [
            replace(score, extras={**numbers_in(logged), **score.extras})
            for score, logged in zip(scores, self._logged, strict=True)
        ]

    def log_metric(self, name: str, value: Any) -> None:
        self.log_extra(name, [value] * len(self._logged))

    def log_extra(self, column: str, values: list[Any]) -> None:
        for logged, value in zip(self._logged, values, strict=False):
            logged[column] = value

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> bool:
        exit_if_forked(self._pid, error)
        # By name, to spare a worker the import of asyncio and bdb.
        if error is None or kind.__name__ in _ENDS_THE_RUN:
            return False
        if isinstance(error, RewardError):
            cause = str(error)
        else:
            cause = "".join(traceback.format_exception(kind, error, trace.tb_next)).rstrip()
        self._failed = Score.outage(cause) if is_outage(error) else Score.failure(cause)
        return True


def read_one(returned: Any) -> Score:
    is_dict = isinstance(returned, Mapping)
    value = as_number(returned.get("score") if is_dict else returned)
    if value is None:
        return _refuse(returned, 'a finite number, or a dict with one under "score"')
    others = {key: each for key, each in returned.items() if key != "score"} if is_dict else {}
    return Score(value, numbers_in(others), pred=_answer(others))


def read_batch(returned: Any, rows: int) -> list[Score]:
    """A None in the list means "not applicable", and gives a Score with no value and no error."""
    if hasattr(returned, "tolist"):
        returned = returned.tolist()
    if not isinstance(returned, list | tuple) or len(returned) != rows:
        return [_refuse(returned, f"a list of {rows} scores, one for each completion")] * rows
    return [Score(None) if each is None else read_one(each) for each in returned]


def numbers_in(values: Mapping[Any, Any]) -> dict[str, float]:
    numbers = {str(key): as_number(value) for key, value in values.items()}
    return {key: number for key, number in numbers.items() if number is not None}


def as_number(value: Any) -> float | None:
    try:
        if hasattr(value, "item"):  # numpy and torch, without importing either
            value = value.item()
        number = float(value) if hasattr(value, "__float__") else math.nan
    except (TypeError, ValueError, OverflowError, RuntimeError):  # such as an array of several
        return None
    return number if math.isfinite(number) else None


def _answer(returned: Mapping[Any, Any]) -> str | None:
    if "pred" not in returned:
        return None
    # "[INVALID]" is how verl's rewards say that they found none.
    text = "" if returned["pred"] is None else str(returned["pred"]).strip()
    return "" if text == "[INVALID]" else text


def _refuse(returned: Any, wanted: str) -> Score:
    return Score.failure(f"It returned {reprlib.repr(returned)}, but should return {wanted}.")
