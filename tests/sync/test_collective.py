"""The meeting point of the collective back end."""

import os
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from baton.sync.transports import CollectiveEngine


def test_member_can_leave_the_store_while_rank_0_removes_it():
    first = CollectiveEngine()
    vars(first).update(rank=0, world_size=2, address="127.0.0.1", timeout_s=1)
    path = Path(first.prepare([torch.empty(1)]))
    store = dist.FileStore(os.fspath(path), -1)
    store.set_timeout(timedelta(seconds=1))
    assert path.stat().st_mode & 0o077 == 0
    first.close()
    assert not path.exists()
    # As its destructor does, if it found the file a moment before. An error there is an abort.
    assert store.add("left", 1) == 1
    path.unlink()
