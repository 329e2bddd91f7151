"""`openenv:URL` and `openenv:file.py:app`: learn what a server takes, and make its rows."""

import asyncio
import itertools
import logging
import random
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import aiohttp
from pydantic import FiniteFloat

from baton.config import Config
from baton.environments.base import (
    MOST_LISTED,
    Environment,
    Options,
    Row,
    Stream,
    is_held_out,
    read_options,
)
from baton.environments.openenv.agent import FullServer, OpenEnvAgent
from baton.environments.openenv.client import Refusal, connect
from baton.environments.openenv.texts import Actions, observation_text
from baton.environments.servers import SOCKET, Server, find_python
from baton.errors import ConfigError, suggestion
from baton.support.aio import gather, run_sync
from baton.support.callables import split_name
from baton.tools.base import tool_schema

logger = logging.getLogger(__name__)

_SCHEMES = {"http": "http", "https": "https", "ws": "http", "wss": "https"}
_MOST_SESSIONS = 256  # without rollout.max_episodes
_FIRST_TRAINING_SEED, _SEEDS = 2**20, 2**31  # those below the first are held out
_ONE_IN = 10  # tasks is held out, where one split has to serve for both
_WITH_TOOLS = "Use the tools to complete the task."


class _Options(Options):
    instruction: str | None = None
    field: str | None = None
    observation: list[str] | None = None
    reset: dict[str, Any] = {}  # noqa: RUF012
    invalid_reward: FiniteFloat | None = None
    train_split: str | None = None
    val_split: str | None = None
    python: str | None = None


def open_named(name: str, config: Config, stack: ExitStack) -> Environment:
    options = read_options(_Options, config.rollout.env_kwargs)
    if own := sorted(options.reset.keys() & {"seed", "split", "index"}):
        raise ConfigError(f"rollout.env_kwargs.reset has {own[0]}, which each row sets. Remove it.")
    scheme, is_url, rest = name.partition("://")
    if is_url and (scheme not in _SCHEMES or options.python):
        cause = "python is only for a server that baton starts" if options.python else "not http"
        raise ConfigError(f"rollout.env has the address {name}, but {cause}. Change one of them.")
    server = None if is_url else _start(name, options, stack)
    url = server.url if server else f"{_SCHEMES[scheme]}://{rest.rstrip('/').removesuffix('/ws')}"
    timeout_s = config.rollout.agent_timeout_s
    try:
        return run_sync(asyncio.wait_for(_explore(url, options, config), timeout_s))
    except TimeoutError:
        cause = f"It was full or silent for rollout.agent_timeout_s ({timeout_s:g} s)."
    except (aiohttp.ClientError, ConnectionError, Refusal) as error:
        cause = f"{str(error).rstrip('.')}."
    except (KeyError, TypeError, ValueError) as error:
        cause = f"Its answers are not OpenEnv's ({error!r})."
    fix = "Check that it runs, and the address and rollout.env_kwargs.reset."
    if server:
        fix = (
            "rollout.env_kwargs.python must have openenv, as .venv-openenv has after `python -m "
            "venv .venv-openenv && .venv-openenv/bin/pip install openenv`. The server wrote:\n"
            f"{server.last_words()}"
        )
    raise ConfigError(f"The OpenEnv server {name} cannot be used. {cause} {fix}")


def _start(name: str, options: _Options, stack: ExitStack) -> Server:
    where, app = split_name(name)
    path = Path(where).expanduser()
    if where.endswith(".py") and path.is_file():
        folder, module = path.parent, path.stem
    elif (app or "").isidentifier() and not where.endswith(".py"):
        folder, module = Path.cwd(), where
    else:
        raise ConfigError(
            f"rollout.env names {name}, which is no address and no file. Write "
            "openenv:http://HOST:PORT, or openenv:server.py:app for a server that baton starts."
        )
    words = ["-m", "uvicorn", f"{module}:{app or 'app'}", "--app-dir", str(folder), "--fd", SOCKET]
    words += ["--log-level", "warning", "--timeout-graceful-shutdown", "1"]
    quiet = {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off"}
    return Server(find_python(options.python), words, stack, quiet)


async def _explore(url: str, options: _Options, config: Config) -> Environment:
    async with aiohttp.ClientSession(
        timeout=aiohttp.ClientTimeout(), raise_for_status=True
    ) as http:
        schemas = await (await http.get(f"{url}/schema")).json()
        train, val = await _splits(http, url, options)
    is_mcp = {"tool_name", "arguments"} <= schemas["action"].get("properties", {}).keys()
    is_mcp |= schemas["action"].get("properties", {}).keys() <= {"metadata"}
    if is_mcp and options.field:
        raise ConfigError("rollout.env_kwargs.field is set, but the actions are tools. Remove it.")
    _check_shown(options.observation or [], schemas)
    actions = None if is_mcp else Actions.of(schemas["action"], options.field)
    resets = [train.reset(0)] * 2
    if train.name != val.name:
        resets.append(val.reset(0) | {"seed": resets[0]["seed"]})
    tools = await _try_out(url, options, resets, is_mcp)
    agent = OpenEnvAgent(
        env_url=url,
        actions=actions,
        tools=tools,
        shown=options.observation,
        constants=options.reset,
        invalid_reward=options.invalid_reward,
        full=FullServer(config.rollout.agent_timeout_s / 2),
    )
    prompt = options.instruction or (actions.instruction if actions else _WITH_TOOLS)
    rows = _Rows({"prompt": prompt} | ({"tools": tools} if tools else {}), train, val)
    capacity = await _capacity(url, config.rollout.max_episodes or _MOST_SESSIONS)
    return Environment(train=rows.train, val=rows.val, agent=agent, capacity=capacity)


@dataclass(frozen=True, slots=True)
class _Split:
    """A split's tasks, or for a server without task routes its seeds."""

    name: str | None
    numbers: range
    first_seed: int = 0  # a server that drops split and index then still gives other tasks

    def reset(self, number: int) -> dict[str, Any]:
        task = {"split": self.name, "index": number} if self.name else {}
        return {"seed": self.first_seed + number} | task


@dataclass(frozen=True, slots=True)
class _Rows:
    shared: Row
    for_training: _Split
    for_validation: _Split

    def train(self) -> list[Row] | dict[str, Stream]:
        split = self.for_training

        def drawn(seed: int) -> Iterator[Row]:
            draw = random.Random(seed).choice
            return self._of(split, (draw(split.numbers) for _ in itertools.count()), False)

        if len(split.numbers) > MOST_LISTED:
            return {"openenv": drawn}
        return list(self._of(split, iter(split.numbers), False))

    def val(self, count: int) -> Iterator[Row]:
        split = self.for_validation
        return itertools.islice(self._of(split, iter(split.numbers), True), count)

    def _of(self, split: _Split, numbers: Iterator[int], held_out: bool) -> Iterator[Row]:
        is_shared = self.for_training == self.for_validation
        for number in numbers:
            if not is_shared or is_held_out(number, _ONE_IN) == held_out:
                yield self.shared | {"reset": split.reset(number)}


async def _splits(http: aiohttp.ClientSession, url: str, options: _Options) -> list[_Split]:
    """For training and for validation, which may be the same."""
    try:
        [name, *_] = await (await http.get(f"{url}/list_environments")).json()
        found = await (await http.get(f"{url}/{quote(name)}/splits")).json()
    except aiohttp.ClientResponseError as error:
        if error.status not in (404, 501):
            raise
        found = []
    names = [each["name"] for each in found]
    for key in ("train_split", "val_split"):
        if (given := getattr(options, key)) and given not in names:
            raise ConfigError(
                f"rollout.env_kwargs.{key} is {given}, which the server lacks."
                f"{suggestion(given, names)} Its splits are: {', '.join(names) or 'none'}."
            )
    if not found:
        seeds = range(_SEEDS)
        return [
            _Split(None, seeds[_FIRST_TRAINING_SEED:]),
            _Split(None, seeds[:_FIRST_TRAINING_SEED]),
        ]

    def first(*kinds: str) -> str | None:
        """The server calls a split of any other name one for validation."""
        pairs = ((each, kind) for kind in kinds for each in found)
        ranked = sorted(pairs, key=lambda pair: pair[0]["name"] != pair[1])
        return next((each["name"] for each, kind in ranked if each.get("type") == kind), None)

    train = options.train_split or first("train") or (names[0] if len(names) == 1 else None)
    if not train:
        raise ConfigError(
            f"None of the server's splits ({', '.join(names)}) is for training. Name one as "
            "rollout.env_kwargs.train_split."
        )
    found = [each for each in found if each["name"] != train]
    splits = []
    for split in (train, options.val_split or first("validation", "test") or train):
        answer = await http.post(f"{url}/{quote(name)}/num_tasks", json={"split": split})
        numbers = range((await answer.json())["num_tasks"])
        splits.append(_Split(split, numbers, 0 if split == train else 2**30))
    return splits


def _check_shown(fields: list[str], schemas: Mapping[str, Any]) -> None:
    kinds = (schemas.get(key) or {} for key in ("observation", "reset_observation"))
    known = list(dict.fromkeys(name for kind in kinds for name in kind.get("properties", ())))
    for name in fields:
        if name.partition(".")[0] not in known:
            raise ConfigError(
                f"rollout.env_kwargs.observation has {name}, which the server's observations lack."
                f"{suggestion(name, known)} They have: {', '.join(known)}."
            )


async def _try_out(
    url: str, options: _Options, resets: list[dict[str, Any]], is_mcp: bool
) -> list[dict[str, Any]]:
    """Start one task twice, as a group would, and any held-out one. Return the tools."""
    texts, listed = list[str](), []
    while len(texts) < len(resets):
        async with connect(url) as connection:
            try:
                first = await connection.ask("reset", {**options.reset, **resets[len(texts)]})
            except Refusal as refusal:
                if refusal.code != "CAPACITY_REACHED":
                    raise
                await asyncio.sleep(0.5)
                continue
            texts.append(observation_text(first["observation"], options.observation))
            if is_mcp:
                answer = await connection.ask("step", {"type": "list_tools"})
                listed = answer["observation"]["tools"]
    if texts[0] != texts[1]:
        logger.warning(
            "Two resets of the OpenEnv server with %s gave different observations, so a group "
            "would compare episodes of different tasks. Have its reset follow the seed, or leave "
            "out what differs through rollout.env_kwargs.observation.\n%.200r\n%.200r",
            *(resets[0], *texts[:2]),
        )
    if texts[0] in texts[2:]:
        logger.warning(
            "The OpenEnv server began the same way for %s and for %s. If its reset does not take "
            "split and index, only the seeds keep the held-out tasks apart.",
            *resets[1:],
        )
    if is_mcp and not listed:
        raise ConfigError("The OpenEnv server's actions are tools, but it lists none. Add one.")
    return [tool_schema(t["name"], t.get("description"), t["input_schema"]) for t in listed]


async def _capacity(url: str, most: int) -> int:
    """A server tells its limit only in a refusal, so sessions are opened until one comes."""

    async def one_more() -> int | None:
        try:
            await (await sessions.enter_async_context(connect(url))).ask("state")
        except Refusal as refusal:
            if refusal.code == "CAPACITY_REACHED":
                return int(refusal.data["max_sessions"])
        return None

    async with AsyncExitStack() as sessions:
        opened = 0
        while opened < most:
            more = min(opened + 1, most - opened)
            if limits := list(filter(None, await gather(one_more() for _ in range(more)))):
                return min(*limits, most)
            opened += more
    return most
