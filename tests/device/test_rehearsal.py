"""Before a CUDA graph is recorded, only its own thread's waits for the device count."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from baton.device.kernels import _rehearse


def wait():
    warnings.warn("called a synchronizing CUDA operation (Triggered internally)", stacklevel=1)


def test_another_threads_wait_fails_neither_thread(monkeypatch):
    modes = []
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    with ThreadPoolExecutor(1) as other:
        assert _rehearse(lambda x: other.submit(wait).result() or x, [7]) == 7
    with pytest.raises(RuntimeError, match="synchronizing"):
        _rehearse(wait, [])
    assert modes == ["warn", 0] * 2
