"""A run's agents and tools, and which agent plays which row."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from baton.agents import chat
from baton.agents.function import Agent
from baton.agents.stops import Generate
from baton.agents.template import Template
from baton.agents.threads import Aside
from baton.agents.tools import Parser, Toolbox
from baton.agents.transcript import Setting
from baton.config import Config, RolloutConfig
from baton.config.callables import load_callable, split_name
from baton.errors import ConfigError, DataError, suggestion
from baton.model import ModelSource
from baton.records import Prompt

if TYPE_CHECKING:
    from baton.agents.endpoint import Endpoints

_BUILT_IN = {"single_turn": chat.single_turn, "tools": chat.tools}
_VERL_NAMES = {"single_turn_agent": "single_turn", "tool_agent": "tools"}
_USUAL_COLUMNS = ("agent_name", "agent")
_ROOM_FOR_OWN_PROMPT = 4096  # tokens that an agent may add to the longest row's


class Agents:
    """Entering starts the tools' servers. Episodes can run after `prepare`."""

    def __init__(self, config: Config) -> None:
        self._config, self.toolbox, self.aside = config, Toolbox(config.tools), Aside()
        self._load = cache(self._load_anew)
        given = config.rollout.agent or ("tools" if config.tools.use else "single_turn")
        self._usual = (
            self._load(given, "rollout.agent")
            if isinstance(given, str)
            else Agent(given, getattr(given, "__name__", type(given).__name__))
        )
        self.needs_reward, self.has_tools = not config.algorithm.teacher, bool(config.tools.use)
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
        from baton.agents.endpoint import Endpoints  # a server takes a while to import

        return Endpoints(self._config.model.path)

    def tools_for(self, columns: Mapping[str, Any]) -> list[dict[str, Any]]:
        is_single = self.of(columns).function is chat.single_turn
        return [] if is_single else self.toolbox.schemas_for(columns)

    def of(self, columns: Mapping[str, Any]) -> Agent:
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
        if key and not any(key in prompt.columns for prompt in prompts):
            known = list(prompts[0].columns)
            raise DataError(
                f"data.agent_key is {key}, but no row has that column.{suggestion(key, known)} "
                f"The columns are: {', '.join(known)}."
            )
        agents = [self.of(prompt.columns) for prompt in prompts]
        for agent, prompt in zip(agents, prompts, strict=True):
            agent.check(prompt)
        self.in_use = list(dict.fromkeys(agents))
        functions = [agent.function for agent in self.in_use]
        self._check_needs(functions)
        self.toolbox.check([prompt for prompt in prompts if prompt.tools])
        self._template = Template(config.data, source)
        self._parser = cache(lambda: Parser(source.tokenizer, config.tools.format))
        if self.has_turns:
            self._parser()
        self.prompt_room = longest = max(len(prompt.token_ids) for prompt in prompts)
        if any(function not in _BUILT_IN.values() for function in functions):
            wanted = config.data.max_prompt_tokens or longest + _ROOM_FOR_OWN_PROMPT
            self.prompt_room = min(wanted, most or wanted)

    def setting(self, generate: Generate, config: RolloutConfig) -> Setting:
        return Setting(
            generate=generate,
            template=self._template,
            parser=self._parser,
            config=config,
            prompt_room=self.prompt_room,
        )

    def _check_needs(self, functions: list[Callable[..., Any]]) -> None:
        config = self._config
        if chat.tools in functions and not config.tools.use:
            raise ConfigError("The agent tools has none to call. Name them with tools.use.")
        if config.tools.use and not self.has_turns:
            raise ConfigError(
                "tools.use names tools, but every row's agent is single_turn, which calls none. "
                "Set rollout.agent=tools, or remove tools.use."
            )
        is_built_in = any(function in _BUILT_IN.values() for function in functions)
        if is_built_in and self.needs_reward and not config.has_reward:
            raise ConfigError("A built-in agent gives no reward of its own. Set reward.function.")

    def _load_anew(self, name: str, key: str) -> Agent:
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
