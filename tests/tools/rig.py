"""Short ways to open a toolbox and to call its tools as a model would."""

import asyncio
import time

from baton.config.sections.rollout import ToolsConfig
from baton.records import Prompt
from baton.tools import Toolbox


def box(use, **settings):
    return Toolbox(ToolsConfig(use=use, **settings))


def row(answer=None, **columns):
    return Prompt(0, "train.jsonl, line 1", "question", (), answer=answer, columns=columns)


def turn(*calls):
    """Each call is a tool's name, or its name and its arguments."""
    pairs = [(call, {}) if isinstance(call, str) else call for call in calls]
    tool_calls = [
        {"id": f"c{n}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for n, (name, arguments) in enumerate(pairs)
    ]
    return {"role": "assistant", "content": "", "tool_calls": tool_calls}


async def ask(runner, *calls):
    return [message["content"] for message in await runner.call(turn(*calls))]


async def episode(toolbox, *calls, prompt=None):
    """One turn's observations, and the runner."""
    async with toolbox.runner(prompt or row()) as runner:
        return await ask(runner, *calls), runner


def results(toolbox, *calls, prompt=None):
    return asyncio.run(episode(toolbox, *calls, prompt=prompt))[0]


def counted(runner):
    return {name: count for name, count in runner.counts.items() if count}


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
