import asyncio
import os
import pickle
import subprocess
import sys
import threading
from datetime import timedelta

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.controller import LocalWorkerGroup, Worker, register
from baton.controller.distributed import open_store
from baton.controller.resources import divide, place
from baton.controller.runtime import open_runtime
from baton.controller.worker import worker_error
from baton.errors import ClusterError, WorkerError
from controller.workers import Faulty, Mixed, Plain

ROOM = st.lists(st.integers(0, 8), min_size=1, max_size=5)


def test_a_local_run_needs_neither_ray_nor_torch():
    program = """
import sys
sys.modules.update(ray=None, torch=None, tensordict=None)
from baton.controller import Worker
from baton.controller.runtime import open_runtime
with open_runtime("local") as runtime:
    print(runtime.group(runtime.pool(2), Worker).execute_all_sync("report_progress"))
with open_runtime("ray"):
    pass
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "[None, None]\n"
    assert "ClusterError" in done.stderr and "pip install 'ray>=" in done.stderr


def test_the_environment_is_left_as_it_was(monkeypatch):
    monkeypatch.setenv("RANK", "7")
    before = dict(os.environ)
    group = LocalWorkerGroup(Plain, world_size=3, worker_env={"COLOUR": "red"})
    LocalWorkerGroup(Worker, cuda_visible_devices="5")
    with pytest.raises(ValueError) as raised:
        LocalWorkerGroup(Faulty, "raise", world_size=2)
    assert type(raised.value) is ValueError
    assert [(w.rank, w.environment["COLOUR"]) for w in group.workers] == [
        (rank, "red") for rank in range(3)
    ]
    assert dict(os.environ) == before


def test_methods_run_on_the_callers_loop_and_thread():
    group = LocalWorkerGroup(Mixed)

    async def main():
        where = await group.call_rank(
            0, "evaluate", lambda _: (asyncio.get_running_loop(), threading.current_thread())
        )
        assert where == (asyncio.get_running_loop(), threading.current_thread())
        with pytest.raises(RuntimeError, match=r"await group\.call"):
            group.note_async("x")

    asyncio.run(main())


def test_one_rank_has_a_process_group_until_its_runtime_ends():
    import torch.distributed as dist

    with open_runtime("local") as runtime:
        group = runtime.group(runtime.pool(1), Faulty)
        group.init_process_group()
        assert group.reduce() == [1]
        with pytest.raises(ClusterError, match="process for each of the 2 ranks"):
            runtime.group(runtime.pool(2), Faulty).init_process_group()
    assert not dist.is_initialized()
    with pytest.raises(ClusterError, match="closed"):
        group.reduce()


def test_a_method_that_the_group_hides_is_reported(caplog):
    class Closing(Worker):
        @register()
        def close(self): ...

    LocalWorkerGroup(Closing)
    assert "group.close is the group's own" in caplog.text


@pytest.mark.parametrize(
    "cause",
    [KeyError("k"), FileNotFoundError(2, "gone"), ExceptionGroup("g", [ValueError()]), None],
)
def test_worker_errors_keep_their_message_rank_and_cause(cause):
    error = pickle.loads(pickle.dumps(worker_error("Rank 1 raised", 1, cause)))
    assert isinstance(error, WorkerError)
    assert (str(error), error.rank, type(error.cause)) == ("Rank 1 raised", 1, type(cause))


@given(st.integers(1, 30), ROOM)
def test_a_pool_takes_as_few_nodes_as_it_can_and_fits_them(size, room):
    counts = divide(size, room)
    if size > sum(room):
        assert counts is None
        return
    assert sum(counts) == size and min(counts) > 0
    assert sum(sorted(room, reverse=True)[: len(counts) - 1]) < size
    nodes = place(counts, dict(enumerate(room)))
    assert len(set(nodes)) == len(counts)
    assert all(count <= room[node] for count, node in zip(counts, nodes, strict=True))


def test_nodes_are_filled_evenly_and_shared_only_when_they_must_be():
    assert divide(10, [8, 8, 8]) == [5, 5]
    assert divide(10, [2, 8]) == [8, 2]
    assert place([2, 4], {"a": 4, "b": 2}) == ["b", "a"]
    assert place([4, 4], {"a": 8}) == ["a", "a"]
    assert place([1, 1], {"a": 4, "b": 4}) == ["a", "b"]
    assert place([2, 2, 2], {"a": 8, "b": 4}, packs=True) == ["b", "b", "a"]
    assert place([5], {"a": 4, "b": 4}) is None


def test_store_listens_on_the_given_address_alone():
    store = open_store("127.0.0.1", 0, timedelta(seconds=30))
    listening = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    assert [address.ip for address in listening if address.port == store.port] == ["127.0.0.1"]
