"""Weights that reach an engine on the device. On a CPU, a file stands in for its memory."""

import asyncio
import inspect
import logging
from types import SimpleNamespace

import pytest
import torch
from engine_rig import ON_CPU, Rig, model, pretend_ipc, request, settings
from torch.multiprocessing import reductions

from baton import engines
from baton.device.ipc import IpcHandle
from baton.engines.sharing import share_on_device, unpack
from baton.errors import SyncError
from baton.workers.sampler import SamplerSpec, start_engines

STAND_IN = """
import sys, types

class Engine:
    '''It answers with what it has been asked to do: 1 is release, 2 discard, 3 and 4 load.'''

    def __init__(self, launch):
        from baton.engines.backend import Abilities
        self.abilities, self.done = Abilities(on_device=True, discards=True), []

    async def generate(self, key, request):
        from baton.engines.backend import Sampled
        done, self.done = [*self.done, 0], []
        return Sampled(done, [0.0] * len(done))

    async def try_on_device(self, tensors):
        try:
            tensors.copy(None)
        except Exception as error:
            return str(error)

    async def release(self): self.done.append(1)
    async def discard(self): self.done.append(2)
    async def load(self, tensors): self.done.append(4 if hasattr(tensors, "handle") else 3)
    async def begin(self): pass
    finish = resume = begin
    def close(self): pass

sys.modules["baton.engines.vllm"] = types.SimpleNamespace(start=Engine)
"""
on_cpu = pytest.mark.skipif(not ON_CPU, reason="it stands in for an accelerator")


@on_cpu
def test_copy_outlives_the_senders_memory_and_is_checked(tmp_path, monkeypatch):
    pretend_ipc(monkeypatch, tmp_path)
    tensors = [torch.ones(3).bfloat16(), torch.randn(4, 5).T, torch.tensor(2.0), torch.ones(0, 2)]
    with share_on_device(zip("abcd", tensors, strict=True), torch.device("cpu")) as shared:
        data = shared.copy(None)
    shared.handle.open(None).zero_()
    found = [tensor for _, tensor in unpack(data, shared.entries)]
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)
    with pytest.raises(SyncError, match="checksum of the bucket with a changed"):
        shared.copy(None)


def test_handle_is_opened_under_the_receivers_index_of_the_device(monkeypatch):
    rebuild = reductions.rebuild_cuda_tensor
    given = dict.fromkeys(inspect.signature(rebuild).parameters, 5)
    monkeypatch.setattr(reductions, "reduce_tensor", lambda _: (rebuild, tuple(given.values())))
    monkeypatch.setattr(reductions, "rebuild_cuda_tensor", inspect.signature(rebuild).bind)
    opened = IpcHandle.of(torch.ones(1)).open(torch.device("cuda", 0))
    assert opened.arguments == given | {"storage_device": 0}


@on_cpu
@pytest.mark.parametrize(
    ("fault", "said"),
    [(None, None), ("unmade", "not supported"), ("garbled", "checksum")],
)
def test_only_a_trial_that_passes_leaves_the_host_path(fault, said, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(engines, "check_engine", lambda name: None)
    pretend_ipc(monkeypatch, tmp_path, fault)
    engine = asyncio.run(engines.open_engine("vllm", settings(tmp_path / "model")))

    async def done():
        return (await engine.generate(request(stop_ids=frozenset([0])))).token_ids[:-1]

    async def run():
        await engine.begin()
        await engine.load(list(model("tied", seed=0).named_parameters()))
        await engine.wake(1)
        assert await done() == ((1, 3) if fault else (2, 4))
        await engine.sleep()
        await engine.wake(1)
        assert await done() == (1,)
        await engine.sleep(update_follows=True)
        if fault:
            await engine.wake(1)
            assert await done() == (1,)
        else:
            with pytest.raises(SyncError, match="not loaded"):
                await engine.wake(1)

    try:
        asyncio.run(run())
    finally:
        engine.close()
    assert [said in notice for notice in engine.notices] == ([True] if fault else [])


def test_fallback_is_told_once_for_all_ranks_and_replicas(tmp_path, caplog):
    async def call(method, *args):
        return ["", ""] if method == "visible_device" else [[f"Slow in {tmp_path}."]] * 2

    spec = SamplerSpec("vllm", settings(tmp_path), 1, 1.0)
    with caplog.at_level(logging.WARNING, "baton"):
        for _ in range(2):
            asyncio.run(start_engines(SimpleNamespace(call=call), spec))
    assert caplog.messages.count(f"Slow in {tmp_path}.") == 1


@pytest.mark.vllm
@pytest.mark.parametrize("fault", [None, pytest.param("unopened", marks=on_cpu)])
def test_every_rank_of_vllm_gets_the_weights_either_way(fault, tmp_path, monkeypatch):
    made = pretend_ipc(monkeypatch, tmp_path, fault) if ON_CPU else None
    rig = Rig("vllm", tmp_path / "model", "experts", ranks=2)
    try:
        for _ in range(2):
            asyncio.run(rig.update())
            asyncio.run(rig.checked(request()))
    finally:
        rig.engine.close()
    assert ["invalid device" in notice for notice in rig.engine.notices] == [True] * bool(fault)
    if ON_CPU:
        assert len(made) == 1 if fault else len(made) > 10
