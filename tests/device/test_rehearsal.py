"""Before a CUDA graph is recorded, only its own thread's waits for the device count."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock

import torch

from baton.device.kernels import CudaGraphRunner, _rehearse


def wait():
    warnings.warn("called a synchronizing CUDA operation (Triggered internally)", stacklevel=1)


def test_another_threads_wait_fails_neither_thread(monkeypatch):
    modes = []
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    with ThreadPoolExecutor(1) as other:
        assert _rehearse(lambda x: other.submit(wait).result() or x, [7]) == (7, False)
    assert _rehearse(wait, []) == (None, True)
    assert modes == ["warn", 0] * 2


def test_size_that_waits_runs_once_a_call_and_leaves_the_others_their_graphs(monkeypatch, caplog):
    for name in ("get_sync_debug_mode", "set_sync_debug_mode", "graph", "CUDAGraph"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    runner, calls = CudaGraphRunner(torch.device("cuda")), []

    def function(rows):
        calls.append(len(rows))
        if len(rows) > 4:
            wait()
        return rows

    for size in (16, 8, 2) * 3:
        runner(function, torch.zeros(size))
    assert calls == [16, 8, 2, 16, 8, 2, 16, 8]  # the small one is rehearsed, recorded, replayed
    assert torch.cuda.CUDAGraph.return_value.replay.call_count == 2
    assert not runner.failed and len(caplog.records) == 1
