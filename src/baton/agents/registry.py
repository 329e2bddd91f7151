"""A run's agents and tools, and which agent plays which row."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from baton.agents import chat
from baton.agents.transcript import Generate, Setting
from baton.chat.turns import Template
from baton.config import Config, RolloutConfig
from baton.config.callables import load_callable, split_name
from baton.errors import AgentError, ConfigError, DataError, suggestion
from baton.model import ModelSource
from baton.records import Prompt, Score
from baton.tools import Parser, Toolbox
from baton.tools.base import column_for, offered_by
from baton.tools.threads import Aside

if TYPE_CHECKING:
    from baton.tools.endpoint import Endpoints

_BUILT_IN = {"single_turn": chat.single_turn, "tools": chat.tools}
_VERL_NAMES = {"single_turn_agent": "single_turn", "tool_agent": "tools"}
_USUAL_COLUMNS = ("agent_name", "agent")
_ROOM_FOR_OWN_PROMPT = 4096  # tokens that an agent may add to the longest row's


class Agents:
    """Entering starts the tools' servers. Episodes can run after `prepare`."""

    def __init__(self, config: Config, needs_reward: bool = True) -> None:
        self._config, self.toolbox, self.aside = config, Toolbox(config.tools), Aside()
        self._load = cache(self._load_anew)
        given = config.rollout.agent or ("tools" if config.tools.use else "single_turn")
        self._usual = (
            self._load(given, "rollout.agent")
            if isinstance(given, str)
            else Agent(given, getattr(given, "__name__", type(given).__name__))
        )
        self.needs_reward = needs_reward and not config.algorithm.teacher
        # Of an episode that nothing scores. One that learns from a teacher must stay in the loss.
        self.default_score = Score(0.0 if config.algorithm.teacher else None)
        self.has_tools = bool(config.tools.use)
        self.in_use: list[Agent] = []
        self.prompt_room = 0

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(self.toolbox)
            stack.callback(self.aside.close)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def has_turns(self) -> bool:
        return any(agent.function is not chat.single_turn for agent in self.in_use)

    @property
    def columns(self) -> set[str]:
        """The names by which agents and tools take a row's columns."""
        key = self._config.data.agent_key
        named = {name for agent in self.in_use for name in agent.names}
        return {*named, *self.toolbox.columns, *((key,) if key else _USUAL_COLUMNS)}

    @cached_property
    def endpoints(self) -> "Endpoints":
        from baton.tools.endpoint import Endpoints  # a server takes a while to import

        return Endpoints(self._config.model.path)

    def tools_for(self, columns: Mapping[str, Any]) -> list[dict[str, Any]]:
        is_single = self.of(columns).function is chat.single_turn
        return [] if is_single else self.toolbox.schemas_for(columns)

    def of(self, columns: Mapping[str, Any]) -> "Agent":
        """Data names code only where `data.agent_key` says so."""
        key = self._config.data.agent_key
        for column in (key,) if key else _USUAL_COLUMNS:
            name = columns.get(column)
            if not isinstance(name, str) or not (name := name.strip()):
                continue
            is_code = ":" in name and " " not in name
            if is_code and not key:
                raise DataError(
                    f"its {column} is {name}, which is code. To run what the rows name, set "
                    f"data.agent_key={column}."
                )
            if key or column == "agent_name" or name in _BUILT_IN:
                return self._load(name, f"its {column}")
        return self._usual

    def prepare(self, source: ModelSource, prompts: Sequence[Prompt], most: int | None) -> None:
        """Check every row. `most` is the longest prompt that the model's context allows."""
        config, key = self._config, self._config.data.agent_key
        if key and not self.in_use and not any(key in prompt.columns for prompt in prompts):
            known = list(prompts[0].columns)
            raise DataError(
                f"data.agent_key is {key}, but no row has that column.{suggestion(key, known)} "
                f"The columns are: {', '.join(known)}."
            )
        agents = [self.of(prompt.columns) for prompt in prompts]
        for agent, prompt in zip(agents, prompts, strict=True):
            agent.check(prompt)
        in_use = list(dict.fromkeys([*self.in_use, *agents]))
        functions = [agent.function for agent in in_use]
        self._check_needs(functions)
        self.toolbox.check([prompt for prompt in prompts if prompt.tools])
        if not self.in_use:
            self._template = Template(config.data, source)
            self._parser = cache(lambda: Parser(source.tokenizer, config.tools.format))
        self.in_use = in_use
        if self.has_turns:
            self._parser()
        room = max(len(prompt.token_ids) for prompt in prompts)
        if any(function not in _BUILT_IN.values() for function in functions):
            wanted = config.data.max_prompt_tokens or room + _ROOM_FOR_OWN_PROMPT
            room = min(wanted, most or wanted)
        self.prompt_room = max(self.prompt_room, room)

    def setting(self, generate: Generate, config: RolloutConfig, routes_every: int) -> Setting:
        return Setting(
            generate=generate,
            template=self._template,
            parser=self._parser,
            config=config,
            prompt_room=self.prompt_room,
            routes_every=routes_every,
        )

    def _check_needs(self, functions: list[Callable[..., Any]]) -> None:
        config = self._config
        if chat.tools in functions and not config.tools.use:
            raise ConfigError("The agent tools has none to call. Name them with tools.use.")
        if config.tools.use and functions == [chat.single_turn] * len(functions):
            raise ConfigError(
                "tools.use names tools, but every row's agent is single_turn, which calls none. "
                "Set rollout.agent=tools, or remove tools.use."
            )
        is_built_in = any(function in _BUILT_IN.values() for function in functions)
        if is_built_in and self.needs_reward and not config.has_reward:
            raise ConfigError("A built-in agent gives no reward of its own. Set reward.function.")

    def _load_anew(self, name: str, key: str) -> "Agent":
        """A bare name is a built-in's, or that of a function beside `rollout.agent`."""
        own = _VERL_NAMES.get(name, name)
        if own in _BUILT_IN:
            return Agent(_BUILT_IN[own], own)
        home, usual = split_name(name)[0], self._config.rollout.agent
        if ":" not in name:
            home = split_name(usual)[0] if isinstance(usual, str) and ":" in usual else ""
            if not home or not name.isidentifier():
                raise ConfigError(
                    f"{key} is {name}, which names no agent.{suggestion(name, _BUILT_IN)} Give "
                    f"{', '.join(_BUILT_IN)}, or your own as file.py:name."
                )
            name = f"{home}:{name}"
        return Agent(load_callable(name, key), name.replace(home, Path(home).name))


# JOINED An agent's function, and the arguments that it names.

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
