"""An engine leaves its parent undisturbed, is noticed when it dies, and dies with its parent."""

import asyncio
import os
import subprocess
import sys
import time

import psutil
import pytest
from engine_rig import (
    ENGINES,
    MAX_TOKENS,
    SLOW_ON_SGLANG,
    Rig,
    request,
    running,
    settings,
    skip_unless_installed,
)

from baton.engines import open_engine
from baton.errors import ConfigError, TrainingError
from baton.support import reaper

# No main guard, a trainer's process group, and a loop off the main thread as in a Ray actor.
SCRIPT = """
import asyncio, os, sys, time
from concurrent.futures import ThreadPoolExecutor
import torch.distributed as dist
from engine_rig import Rig, request

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
os.environ.update(RANK="3", WORLD_SIZE="4", LOCAL_RANK="3", MASTER_ADDR="127.0.0.1")
before = dict(os.environ)
rig = ThreadPoolExecutor().submit(Rig, *sys.argv[1:3], ranks=int(sys.argv[3])).result()
asyncio.run(rig.update())
asyncio.run(rig.checked(request()))
dist.barrier()
assert all(os.environ[key] == value for key, value in before.items())
assert sys.argv[1] not in sys.modules
if os.fork():  # a child that holds every pipe open
    print("ready", flush=True)
sys.stdin.read()
os._exit(0)  # the fork would otherwise wait at its exit for threads that it lacks
"""


@pytest.mark.parametrize("name", SLOW_ON_SGLANG)
@pytest.mark.parametrize("with_host", [False, True])
def test_engine_beside_a_trainer_ends_when_that_is_killed(name, with_host, tmp_path):
    skip_unless_installed(name)
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [
        sys.executable,
        tmp_path / "script.py",
        name,
        tmp_path / "model",
        "2" if with_host else "1",
    ]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True) as parent:
        try:
            assert parent.stdout.readline() == "ready\n"
            children = psutil.Process(parent.pid).children(recursive=True)
            engine = [each for each in children if os.getsid(each.pid) != os.getsid(0)]
            reapers = [
                each
                for each in psutil.process_iter(["cmdline"])
                if {reaper.__file__, str(parent.pid)} <= set(each.info["cmdline"] or ())
            ]
            assert engine and reapers
            engine += reapers
            if with_host:  # as Ray ends a worker
                psutil.Process(os.getsid(engine[0].pid)).kill()
        finally:
            parent.kill()
        deadline = time.monotonic() + 20
        while running(engine) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert not running(engine)


@pytest.mark.parametrize("name", SLOW_ON_SGLANG)
@pytest.mark.parametrize("victim", ["host", "rank"])
def test_death_in_an_engine_fails_its_requests_and_later_calls(name, victim, tmp_path):
    rig = Rig(name, tmp_path, ranks=2 if victim == "rank" else 1)
    chosen = {rig.host} if victim == "host" else rig.processes - {rig.host}

    async def run():
        await rig.update()
        flying = asyncio.create_task(rig.engine.generate(request(max_tokens=MAX_TOKENS - 100)))
        await rig.checked(request())
        max(chosen, key=lambda each: each.memory_info().rss).kill()
        for call in (flying, rig.engine.generate(request()), rig.engine.begin()):
            with pytest.raises(TrainingError, match="signal 9" if victim == "host" else None):
                await asyncio.wait_for(call, 60)

    try:
        asyncio.run(run())
    finally:
        rig.engine.close()
    assert not running(rig.processes)


@pytest.mark.parametrize("name", ENGINES)
def test_argument_that_would_break_a_promise_is_refused(name, tmp_path):
    skip_unless_installed(name)
    before = psutil.Process().children()
    with pytest.raises(ConfigError, match="engine_kwargs has load_format"):
        asyncio.run(open_engine(name, settings(tmp_path, kwargs={"load_format": "auto"})))
    assert psutil.Process().children() == before


@pytest.mark.vllm
def test_speculative_decoding_is_refused(tmp_path):
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
    with pytest.raises(ConfigError, match="turns on speculative decoding"):
        asyncio.run(open_engine("vllm", settings(tmp_path, kwargs={"speculative_config": drafts})))
