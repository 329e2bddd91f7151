"""A child process that forks answers each request once. Reward workers have their own tests."""

import asyncio
import os
import sys
from types import SimpleNamespace

import pytest
import scripted

from baton.engines.hosted import HostProcess
from baton.tracking.backends import HostedTracker, HostError, LogEntry, RunInfo

# Stands in for a library whose calls return in a forked child too.
FORKING = """
import os, sys, types

def forked(value):
    if child := os.fork():
        os.waitpid(child, 0)
    return value if child else "the child's"

class Client:
    def open(self, run, step):
        from baton.tracking.backends import Opened
        return [None] * len(Opened._fields)
    def log(self, entry): raise ValueError(forked(entry.step))
    def close(self, ending=None): pass
    async def echo(self, value): return forked(value)
    abilities = None

module = types.ModuleType("forking")
module.Client, module.start = Client, lambda launch: Client()
for package in ("tracking", "engines"):
    sys.modules[f"baton.{package}.forking"] = module
"""


@pytest.fixture
def forking(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(FORKING)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))


@pytest.mark.usefixtures("forking")
def test_engine():
    async def ask(host):
        await host.call("start", SimpleNamespace(name="forking"), timeout_s=120)
        return [await host.call("echo", n, timeout_s=20) for n in range(4)]

    host = HostProcess("vllm", [""])
    try:
        assert asyncio.run(ask(host)) == [0, 1, 2, 3]
    finally:
        host.close()


@pytest.mark.usefixtures("forking")
def test_tracker():
    tracker = HostedTracker("forking")
    try:
        tracker.open([None] * len(RunInfo._fields), 0)
        for step in range(4):
            with pytest.raises(HostError, match=f"ValueError: {step}"):
                tracker.log(LogEntry(*[step] * len(LogEntry._fields)))
    finally:
        tracker.kill()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_agent(model_path):
    async def agent(chat):
        await chat.generate()
        if (child := os.fork()) == 0:
            sys.exit(7)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    [rollout] = scripted.play(model_path, scripted.Script("1</s>"), {"rollout.agent": agent})
    assert rollout.score.value == 7
