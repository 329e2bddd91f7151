"""The agent registry: a run's agents and tools, and which agent plays which row."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from baton.agents.chat import Chat, single_turn, tools
from baton.chat.turns import Template
from baton.config import Config
from baton.errors import AgentError, ConfigError, DataError, suggestion
from baton.images.values import openai_part
from baton.model import ModelSource
from baton.records import Prompt, Score
from baton.support.aio import BackgroundLoop
from baton.support.callables import load_callable, split_name
from baton.support.plugins import OWN_STEP, Parameters
from baton.tools import Toolbox, ToolParser
from baton.tools.base import offered_by, with_pixels
from baton.tools.images import CheckSize

if TYPE_CHECKING:
    from baton.tools.endpoint import Endpoints

logger = logging.getLogger(__name__)

_BUILT_IN = {"single_turn": single_turn, "tools": tools}
_VERL_NAMES = {"single_turn_agent": "single_turn", "tool_agent": "tools"}
_USUAL_COLUMNS = ("agent_name", "agent")
_HANDLES = ("chat", "endpoint")  # the arguments through which an agent reaches the model
_ROOM_FOR_OWN_PROMPT = 4096  # tokens that an agent may add to the longest row's


class Agent:
    """An agent's function, and the arguments that it names."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function, self.name, self.parameters = function, name, Parameters.of(function)
        self.has_turns = function is not single_turn
        if not any(handle in self.parameters.names for handle in _HANDLES):
            raise AgentError(
                f"The agent {name} takes neither chat nor endpoint, so it cannot reach the model. "
                "Write it as `async def agent(chat, ...)`."
            )
        is_bound = "step" in self.parameters.fixed
        self._keeps_step = is_bound or self.parameters.has_own_step
        if self._keeps_step and not is_bound:
            logger.warning(OWN_STEP, f"The agent {name}")
        if "chat" in self.parameters.names and not self.parameters.is_async:
            raise AgentError(
                f"The agent {name} takes chat, whose methods must be awaited. Define it with "
                "`async def`."
            )

    def check(self, prompt: Prompt) -> dict[str, Any]:
        """Return the row's values that it takes, or raise AgentError if the row lacks one."""
        offered = offered_by(prompt, self.parameters)
        found = self.parameters.bind(offered, any_case=True)
        if name := self.parameters.missing([*_HANDLES, "step", *found]):
            known = list(dict.fromkeys([*_HANDLES, *offered, "images", "step"]))
            raise AgentError(
                f"The agent {self.name} requires the argument {name}, which {prompt.origin} "
                f"cannot supply.{suggestion(name, known)} On offer are: {', '.join(known)}. "
                "Rename the argument, add the column, or give it a default."
            )
        return found

    def arguments(self, prompt: Prompt, chat: Chat, endpoint: Any, step: int) -> dict[str, Any]:
        """An episode's arguments. The row's are copies, since it serves other episodes too."""
        handles = zip(_HANDLES, (chat, endpoint), strict=True)
        taken = {name: handle for name, handle in handles if name in self.parameters.names}
        in_message = openai_part if "endpoint" in taken else None
        own = with_pixels(deepcopy(self.check(prompt)), self.parameters, in_message)
        if "step" in self.parameters.names and not self._keeps_step:
            own.setdefault("step", step)  # a column of that name wins
        return own | taken


class Agents:
    """A run's agents and tools. Entering starts the tools' servers; episodes need `prepare`."""

    def __init__(self, config: Config, needs_reward: bool = True) -> None:
        self._config, self._stack, self._load = config, ExitStack(), cache(self._load_anew)
        self.toolbox, self.has_tools = Toolbox(config.tools), bool(config.tools.use)
        given = config.rollout.agent or ("tools" if self.has_tools else "single_turn")
        self._usual = (
            self._load(given, "rollout.agent")
            if isinstance(given, str)
            else Agent(given, getattr(given, "__name__", type(given).__name__))
        )
        # That of an episode which nothing scores, if that is no failure. A teacher's needs a value.
        unscored = None if needs_reward else Score(None)
        self.default_score = Score(0.0) if config.algorithm.teacher else unscored
        self.in_use: list[Agent] = []
        self.parser: ToolParser | None = None  # once an agent with turns is in use
        self.has_turns, self.prompt_room = False, 0

    def __enter__(self) -> Self:
        self._stack.enter_context(self.toolbox)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def columns(self) -> set[str]:
        """The names by which agents and tools take a row's columns."""
        key = self._config.data.agent_key
        named = {name for agent in self.in_use for name in agent.parameters.names}
        return {*named, *self.toolbox.columns, *((key,) if key else _USUAL_COLUMNS)}

    @cached_property
    def endpoints(self) -> "Endpoints":
        from baton.tools.endpoint import Endpoints  # a server takes a while to import

        return Endpoints(self._config.model.path)

    @cached_property
    def loop(self) -> BackgroundLoop:
        """The loop of all async agents without `chat`, which may so share a client or a lock."""
        self._stack.callback((loop := BackgroundLoop()).close)
        return loop

    @property
    def check_size(self) -> CheckSize:
        processor = self.template.source.processor
        return None if processor.refusal else processor.expansion

    def tools_for(self, columns: Mapping[str, Any]) -> list[dict[str, Any]]:
        return self.toolbox.schemas_for(columns) if self.of(columns).has_turns else []

    def of(self, columns: Mapping[str, Any]) -> Agent:
        """The row's agent. Data names code only where `data.agent_key` says so."""
        key = self._config.data.agent_key
        for column in (key,) if key else _USUAL_COLUMNS:
            name = columns.get(column)
            if not isinstance(name, str) or not (name := name.strip()):
                continue
            if ":" in name and " " not in name and not key:
                raise DataError(
                    f"its {column} is {name}, which is code. To run what the rows name, set "
                    f"data.agent_key={column}."
                )
            if key or column == "agent_name" or name in _BUILT_IN:
                return self._load(name, f"its {column}")
        return self._usual

    def prepare(self, source: ModelSource, prompts: Sequence[Prompt], most: int | None) -> None:
        """Check a batch of rows. `most` is the longest prompt that the model's context allows."""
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
        has_turns = any(agent.has_turns for agent in in_use)
        built_in = [agent.function for agent in in_use if agent.function in _BUILT_IN.values()]
        if tools in built_in and not self.has_tools:
            raise ConfigError("The agent tools has none to call. Name them with tools.use.")
        if self.has_tools and not has_turns:
            raise ConfigError(
                "tools.use names tools, but every row's agent is single_turn, which calls none. "
                "Set rollout.agent=tools, or remove tools.use."
            )
        if built_in and not (self.default_score or config.has_reward):
            raise ConfigError("A built-in agent gives no reward of its own. Set reward.function.")
        self.toolbox.check([prompt for prompt in prompts if prompt.tools])
        room = max(len(prompt.token_ids) for prompt in prompts)
        if len(built_in) < len(in_use):  # a user's agent may write a prompt of its own
            wanted = config.data.max_prompt_tokens or room + _ROOM_FOR_OWN_PROMPT
            room = min(wanted, most or wanted)
        self.get_ready(source, has_turns, room)
        self.in_use = in_use

    def get_ready(self, source: ModelSource, has_turns: bool, prompt_room: int) -> None:
        """For episodes of rows that `prepare` has checked, here or in the driver."""
        if not self.prompt_room:
            self.template = Template(self._config.data, source)
        if has_turns and not self.parser:
            self.parser = ToolParser(source.tokenizer, self._config.tools.format)
            if self.has_tools and self.parser.doubt:  # no call of the model's would ever run
                raise ConfigError(self.parser.doubt)
        self.has_turns |= has_turns
        self.prompt_room = max(self.prompt_room, prompt_room)

    def playing(self, prompt: Prompt) -> Agent:
        return self.of(prompt.columns) if self.has_turns else self._load("single_turn", "")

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
