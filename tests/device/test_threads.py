"""A local worker's OpenMP threads have the cores to themselves."""

import sys

import psutil
import pytest
import torch

from baton.device.hardware import end_idle_threads
from baton.support.retry import wait_until


@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU's OpenMP")
def test_idle_threads_end_and_come_back_when_needed():
    def threads():
        return {each.id for each in psutil.Process().threads()}

    usual = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        end_idle_threads()
        before = threads()
        torch.ones(2**20).exp()
        assert len(team := threads() - before) >= 2
        end_idle_threads()
        assert wait_until(lambda: not team & threads(), 10, "The threads are still there.")
        assert torch.get_num_threads() == 3 and torch.ones(2**20).sum() == 2**20
    finally:
        torch.set_num_threads(usual)
