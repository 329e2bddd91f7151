"""A run's tools, loaded once."""

import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from copy import deepcopy
from typing import Any, Self

from baton.config.schema import ToolsConfig
from baton.errors import ConfigError, DataError, suggestion
from baton.records import Prompt
from baton.tools.base import Schema, Source, extra_info, name_of
from baton.tools.formats import MALFORMED
from baton.tools.loading import Loader
from baton.tools.runner import ToolRunner

_NAME = re.compile(r"[\w.:/-]+")


class Toolbox:
    def __init__(self, config: ToolsConfig) -> None:
        self._config = config
        self._sources: dict[str, Source] = {}
        self._schemas: dict[str, Schema] = {}
        self._logged: set[tuple[str, str]] = set()
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._sources, self._schemas = {}, {}
        use = self._config.use
        if use is None:
            return self
        with ExitStack() as stack:
            loader = Loader(self._config.timeout_s, stack)
            for item in use if isinstance(use, list) else [use]:
                for source in loader.load(item):
                    for schema in source.schemas:
                        self._add(schema, source)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _add(self, schema: Schema, source: Source) -> None:
        name = name_of(schema)
        if name in self._sources:
            raise ConfigError(
                f"tools.use has two tools called {name}, from {self._sources[name].origin} and "
                f"from {source.origin}. Rename one, or leave one out."
            )
        if name == MALFORMED or not _NAME.fullmatch(name):
            raise ConfigError(
                f"tools.use has a tool called {name}, from {source.origin}, and a model cannot "
                "call it by that name. Define it with def, under another."
            )
        self._sources[name], self._schemas[name] = source, schema

    @property
    def columns(self) -> set[str]:
        """The names by which the tools take a row's columns."""
        return {
            name for source in self._sources.values() for name in ("extra_info", *source.columns)
        }

    def schemas_for(self, columns: Mapping[str, Any]) -> list[Schema]:
        """The schemas that the prompt of the row with these columns shows."""
        return [deepcopy(self._schemas[name]) for name in self._selected(columns)]

    def check(self, prompts: Iterable[Prompt]) -> None:
        """Raise DataError for the first row that lacks something which its tools need."""
        for prompt in prompts if self._sources else ():
            for source in dict.fromkeys(self._tools_for(prompt).values()):
                source.check(prompt)

    def session(self, prompt: Prompt) -> ToolRunner:
        """One episode's tools, to enter with `async with`."""
        return ToolRunner(self._tools_for(prompt), prompt, self._config, self._logged)

    def _tools_for(self, prompt: Prompt) -> dict[str, Source]:
        try:
            return {name: self._sources[name] for name in self._selected(prompt.columns)}
        except DataError as error:
            raise DataError(f"{prompt.origin}: {error}") from None

    def _selected(self, columns: Mapping[str, Any]) -> list[str]:
        names = extra_info(columns).get("tool_selection")
        if not self._sources or not names:  # an empty list means all in verl too
            return list(self._sources)
        if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in names):
            raise DataError(
                f"extra_info.tool_selection is {names!r:.80}. Make it a list of tools' names."
            )
        for name in names:
            if name not in self._sources:
                raise DataError(
                    f"extra_info.tool_selection names {name}, but tools.use has no such tool."
                    f"{suggestion(name, self._sources)} It has {', '.join(self._sources)}."
                )
        return list(dict.fromkeys(names))
