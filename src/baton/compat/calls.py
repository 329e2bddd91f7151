"""Reward functions as verl's batch and prime managers call them. Reward workers import this."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from baton.config.callables import load_callable, split_name

Function = str | Callable[..., Any]


class _Call:
    def __init__(self, function: Function, options: Mapping[str, Any]) -> None:
        self._named, self._options = function, options
        name = split_name(function)[1] if isinstance(function, str) else None
        self.__name__ = name or getattr(function, "__name__", "compute_score")

    @cached_property
    def _function(self) -> Callable[..., Any]:
        named = self._named
        return load_callable(named, "reward.function") if isinstance(named, str) else named

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A worker loads it as it starts, so that a broken file stops the run before any model."""
        vars(self).update(state)
        _ = self._function


class WithLists(_Call):
    """One call for each group. Naming `completions` is what asks baton for that."""

    def __call__(
        self, completions: list[Any], data_source: list[str], verl_row: list[Any] | None = None
    ) -> Any:
        texts, references, infos = map(list, zip(*verl_row or (), strict=True))
        return self._function(
            data_sources=data_source,
            solution_strs=texts,
            ground_truths=references,
            extra_infos=infos,
            **self._options,
        )


class ByPosition(_Call):
    def __call__(
        self, data_source: str, solution_str: str, ground_truth: Any, extra_info: Any
    ) -> Any:
        arguments = data_source, solution_str, ground_truth, extra_info
        returned = self._function(*arguments, **self._options)
        return returned[0] if isinstance(returned, tuple | list) else returned
