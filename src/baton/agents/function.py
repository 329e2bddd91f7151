"""An agent's function, and the arguments that it names."""

import inspect
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

from baton.agents.columns import column_for, offered_by
from baton.errors import AgentError, suggestion
from baton.records import Prompt

_OWN = ("chat", "endpoint")


class Agent:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function, self.name = function, name
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self.names = [p.name for p in named]
        self._required = {p.name for p in named if p.default is p.empty}
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        if not any(own in self.names for own in _OWN):
            raise AgentError(
                f"The agent {name} takes neither chat nor endpoint, so it cannot reach the model. "
                "Write it as `async def agent(chat, ...)`."
            )
        if "chat" in self.names and not self.is_async:
            raise AgentError(
                f"The agent {name} takes chat, whose methods must be awaited. Define it with "
                "`async def`."
            )

    def check(self, prompt: Prompt) -> None:
        self._columns(prompt)

    def arguments(self, prompt: Prompt, own: Mapping[str, Any]) -> dict[str, Any]:
        """Copies, since the row serves other episodes too."""
        return deepcopy(self._columns(prompt)) | {n: own[n] for n in _OWN if n in self.names}

    def _columns(self, prompt: Prompt) -> dict[str, Any]:
        offered = offered_by(prompt)
        found = dict(offered) if self._takes_any else {}
        for name in self.names:
            if column := column_for(name, offered):
                found[name] = offered[column]
            elif name in self._required and name not in _OWN:
                known = [*_OWN, *offered]
                raise AgentError(
                    f"The agent {self.name} requires the argument {name}, which {prompt.origin} "
                    f"cannot supply.{suggestion(name, known)} On offer are: {', '.join(known)}. "
                    "Rename the argument, add the column, or give it a default."
                )
        return found
