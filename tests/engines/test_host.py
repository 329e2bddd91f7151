"""The host process of the built-in engines, around a stand-in for vLLM."""

import asyncio
import os
import signal

import psutil
import pytest
from engine_rig import model, request, running, settings

from baton import engines
from baton.errors import TrainingError
from baton.records import StopReason

STAND_IN = """
import asyncio, os, subprocess, sys, types

class Engine:
    '''It answers with its pid, a rank's pid and its number of values. Prompt [0] never ends.'''

    def __init__(self, launch):
        from baton.engines.backend import Abilities
        self.abilities = Abilities()
        self.rank, self.values, self.waiting = subprocess.Popen(["sleep", "600"]), 0, {}

    async def generate(self, key, request):
        from baton.engines.backend import Sampled
        if request.prompt_ids == (0,):
            await self.waiting.setdefault(key, asyncio.Event()).wait()
            return Sampled([], [])
        if request.prompt_ids == (1,):
            raise KeyError("broken")
        return Sampled([os.getpid(), self.rank.pid, self.values], [0.0] * 3)

    async def abort(self, keys):
        for key in keys:
            self.waiting[key].set()

    async def load(self, tensors):
        self.values += sum(tensor.numel() for _, tensor in tensors.open())

    async def release(self): pass
    begin = finish = resume = release
    def close(self): pass

sys.modules["baton.engines.vllm"] = types.SimpleNamespace(start=Engine)
"""


@pytest.mark.parametrize("ending", ["closed", "killed"])
def test_host_answers_overlapping_calls_and_leaves_no_process(ending, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(engines, "check_engine", lambda name: None)
    engine = asyncio.run(engines.open_engine("vllm", settings(tmp_path / "model")))
    net = model("tied", seed=0)

    async def run():
        await engine.begin()
        await engine.load(list(net.named_parameters()))
        await engine.wake(1)
        flying = asyncio.create_task(engine.generate(request([0])))
        with pytest.raises(TrainingError, match=r"(?s)vllm failed in generate.*KeyError"):
            await engine.generate(request([1]))
        host, rank, values = (await engine.generate(request(max_tokens=3))).token_ids
        assert values == net.num_parameters()
        processes = [psutil.Process(host), psutil.Process(rank)]
        if ending == "closed":
            await engine.abort()
            assert (await flying).stop_reason is StopReason.ABORT
        else:
            os.kill(host, signal.SIGKILL)
            for call in (flying, engine.begin()):
                with pytest.raises(TrainingError, match="signal 9"):
                    await call
        return processes

    try:
        processes = asyncio.run(run())
    finally:
        engine.close()
    assert not running(processes)
