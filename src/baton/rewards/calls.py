"""Load reward functions, call them and read what they return: in a worker, or in the driver.

Every reward worker imports this module, so it imports neither asyncio nor any heavy package.
"""

import inspect
import math
import os
import pickle
import reprlib
import signal
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from baton.errors import BatonError, RewardError
from baton.records import Score
from baton.rewards.builtin import BUILTIN_REWARDS, load_builtin
from baton.support.callables import load_callable
from baton.support.plugins import Parameters
from baton.support.process import Parent, exit_if_forked
from baton.support.retry import is_outage
from baton.support.verl_modules import standing_in_for_verl

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

Arguments = dict[str, Any]
Target = str | Callable[..., Any]  # an entry of reward.function
LOGGERS = ("log_metric", "log_extra")  # TRL hands these to a batch function
_ONLY_TRL = {"prompts", "trainer_state", *LOGGERS}
_ONE_RESPONSE = {
    "prompt",
    "response",
    "solution_str",
    "reply",
    "response_messages",
    "response_images",
}
MODEL_PACKAGES = {"torch", "transformers", "jax", "tensorflow", "onnxruntime", "cupy", "vllm"}
_ENDS_THE_RUN = ("KeyboardInterrupt", "CancelledError", "GeneratorExit", "BdbQuit")


class RewardTask(NamedTuple):
    """One call to make."""

    function: int  # its place in reward.function
    arguments: Arguments
    rows: int = 1


def is_batch(signature: Parameters) -> bool:
    """Whether a function has TRL's form, and so is called once for a whole group."""
    names = signature.names
    if "completions" in names or "completion_ids" in names:
        return True
    # One that leaves the completions to **kwargs, or does not read them.
    return not _ONLY_TRL.isdisjoint(names) and _ONE_RESPONSE.isdisjoint(names)


class LoadedReward:
    """A reward function in the process that runs it. Of a worker's, the driver has `signature`."""

    def __init__(self, target: Target, kwargs: Arguments) -> None:
        if isinstance(target, str) and target in BUILTIN_REWARDS:
            target, kwargs = load_builtin(target), {}  # the driver gives it all
        elif isinstance(target, str):
            target = load_callable(target, "reward.function")
        try:
            signature = Parameters.of(target)
        except ValueError:
            raise RewardError(
                f"reward.function is {target!r}, whose argument names cannot be read. Wrap it in "
                "a function that names them, such as `def reward(response, answer)`."
            ) from None
        # Positional-only arguments are bound by name too, and put in their places by `start`.
        self._positional = [inspect.signature(target).parameters[n] for n in signature.positional]
        self.signature = signature._replace(positional=())
        self._target, self._kwargs = target, self.signature.bind(kwargs)

    def start(self, arguments: Arguments, rows: int) -> "RewardCall":
        """Run a plain function to its end, or an async one up to its coroutine."""
        call = RewardCall(rows, is_batch(self.signature))
        arguments = arguments | self._kwargs
        if is_batch(self.signature):
            arguments |= self.signature.bind({name: getattr(call, name) for name in LOGGERS})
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
        self._metrics: dict[str, list[float]] = {}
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
        scores = _read_batch(self.returned, rows) if self._is_batch else [read_one(self.returned)]
        means = {name: sum(values) / len(values) for name, values in self._metrics.items()}
        return [
            replace(
                score,
                extras={**means, **_numbers_in(logged), **score.extras},
                texts=_texts_in(logged),
            )
            for score, logged in zip(scores, self._logged, strict=True)
        ]

    def log_metric(self, name: str, value: Any) -> None:
        if (number := _as_number(value)) is not None:
            # A group's mean says nothing of one response, which `acc` would pass or fail.
            self._metrics.setdefault("group_acc" if name == "acc" else str(name), []).append(number)

    def log_extra(self, column: str, values: list[Any]) -> None:
        # As in TRL, a second call for a column goes on where the first has ended.
        unfilled = (logged for logged in self._logged if column not in logged)
        for logged, value in zip(unfilled, values, strict=False):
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
    """The Score of what a function returned for one response. No finite number is a failure."""
    is_dict = isinstance(returned, Mapping)
    value = _as_number(returned.get("score") if is_dict else returned)
    if value is None:
        return _refuse(returned, 'a finite number, or a dict with one under "score"')
    others = {key: each for key, each in returned.items() if key != "score"} if is_dict else {}
    return Score(value, _numbers_in(others), pred=_answer(others))


def _read_batch(returned: Any, rows: int) -> list[Score]:
    """The Scores of a group. None is "not applicable", and has neither a value nor an error."""
    if hasattr(returned, "tolist"):
        returned = returned.tolist()
    if not isinstance(returned, list | tuple) or len(returned) != rows:
        return [_refuse(returned, f"a list of {rows} scores, one for each completion")] * rows
    return [Score(None) if each is None else read_one(each) for each in returned]


def _numbers_in(values: Mapping[Any, Any]) -> dict[str, float]:
    numbers = {str(key): _as_number(value) for key, value in values.items()}
    return {key: number for key, number in numbers.items() if number is not None}


def _texts_in(values: Mapping[Any, Any]) -> dict[str, str]:
    others = ((k, v) for k, v in values.items() if v is not None and _as_number(v) is None)
    return {str(key): str(value) for key, value in others}


def _as_number(value: Any) -> float | None:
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


@standing_in_for_verl()
def serve() -> None:
    """The main function of a reward worker, which answers `RewardPool`.

    The first request has the functions, and gets the text of an error, or their signatures and
    whether they have imported one of `MODEL_PACKAGES`. Each later one has calls, and gets None as
    they start, then each call's place and scores.
    """
    parent = Parent()
    if not (setup := next(parent, None)):
        return
    targets, kwargs = setup
    try:
        functions = [LoadedReward(pickle.loads(each), pickle.loads(kwargs)) for each in targets]
    except BatonError as error:
        return parent.send(str(error))
    except Exception:
        cause = traceback.format_exc()
        return parent.send(f"reward.function cannot be rebuilt in a worker:\n{cause}")
    parent.send(([each.signature for each in functions], bool(MODEL_PACKAGES & sys.modules.keys())))

    for pickled, tick_s in parent:
        tasks = list(map(pickle.loads, pickled))  # may import, so it comes before the clock
        parent.send(None)
        pending = {}
        for place, (function, arguments, rows) in enumerate(tasks):
            call = functions[function].start(arguments, rows)
            if call.is_pending and tick_s:
                pending[place] = call
                continue
            if call.is_pending:  # without ticks, calls take turns
                _loop().run_until_complete(call.finish())
            parent.send((place, call.scores()))
            signal.alarm(0)  # as below
        if pending:
            _loop().run_until_complete(_overlap(parent, pending, tick_s))
        signal.alarm(0)  # one that a function left set would kill a later call


@cache
def _loop() -> "AbstractEventLoop":
    """One loop for the worker's life, as a function may keep a client that is tied to it."""
    import asyncio  # here, as it adds half to the memory of a worker that has no use for it

    return asyncio.new_event_loop()


async def _overlap(parent: Parent, calls: dict[int, RewardCall], tick_s: float | None) -> None:
    """Finish async calls together, and send None as a tick after each `tick_s`."""
    import asyncio

    async def finish(place: int) -> None:
        await calls[place].finish()
        parent.send((place, calls[place].scores()))

    every = asyncio.gather(*map(finish, calls))
    while (await asyncio.wait([every], timeout=tick_s))[1]:
        parent.send(None)
    every.result()
