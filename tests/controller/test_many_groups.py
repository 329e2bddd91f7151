"""Many pools and groups take as few waits, and an argument as few copies, as one does."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ray

from baton.controller.ray import pool as reservation
from baton.controller.ray import ranks as ray_ranks
from baton.controller.runtime import open_runtime
from baton.errors import ClusterError, WorkerError
from baton.support.retry import wait_until
from controller.test_pools import alive, devices, reserved
from controller.workers import Mixed, Plain

pytestmark = pytest.mark.usefixtures("cluster")


class Meeting(Plain):
    """Its constructor returns only once those of all three workers have begun."""

    def __init__(self):
        super().__init__()
        folder = Path(os.environ["MEETING"])
        (folder / str(os.getpid())).touch()
        wait_until(lambda: len(list(folder.iterdir())) == 3, 60, "Another has not begun.")


class Failing(Meeting):
    def __init__(self):
        super().__init__()
        raise ValueError("It cannot start.")


class Counted:
    pickles = 0

    def __reduce__(self):
        Counted.pickles += 1
        return str, ("arrived",)


def test_pools_are_reserved_with_one_wait_and_lost_one_by_one(monkeypatch):
    waits, plain = [], reservation._await_view

    def await_view(groups, **how):
        waits.append(len(groups))
        plain(groups, **how)

    monkeypatch.setattr(reservation, "_await_view", await_view)
    with open_runtime("ray") as runtime:
        pools = runtime.pools(2, 4)
        assert waits == [4] and [pool.store for pool in pools] == [[2]] * 4
        before = [pool.get_placement_groups() for pool in pools]
        ray.util.remove_placement_group(before[1][0])  # as the loss of its node would
        after = [pool.get_placement_groups() for pool in pools]
        assert [a == b for a, b in zip(before, after, strict=True)] == [True, False, True, True]
    assert waits[-1] == 4 and not reserved()


def test_pools_that_do_not_all_fit_leave_none(monkeypatch):
    monkeypatch.setattr(reservation, "_GRACE_S", 0.2)
    with open_runtime("ray") as runtime:
        with pytest.raises(ClusterError, match=r"wants 9 GPUs, as 9 times 1 per node.* has 8 free"):
            runtime.pools(1, 9)
        assert not reserved()


def test_groups_start_side_by_side_and_end_with_the_runtime(tmp_path):
    with open_runtime("ray") as runtime:
        groups = runtime.groups(runtime.pools(1, 3), [Meeting] * 3, {"MEETING": str(tmp_path)})
        assert len({device for group in groups for device in devices(group)}) == 3
        assert [group.to_all("x") for group in groups] == [[(0, "x")]] * 3
        pids = [pid for group in groups for pid in group.pids]
    assert not alive(pids) and not reserved()


@pytest.mark.cluster
def test_a_group_that_cannot_start_ends_the_others(tmp_path):
    with open_runtime("ray") as runtime:
        classes, env = [Meeting, Failing, Meeting], {"MEETING": str(tmp_path)}
        with pytest.raises(WorkerError, match=r"Rank 0 of Failing .* It cannot start"):
            runtime.groups(runtime.pools(1, 3), classes, env)
        pids = [int(path.name) for path in tmp_path.iterdir()]
        assert len(pids) == 3 and not alive(pids)


@pytest.mark.cluster
@pytest.mark.parametrize("cls", [Plain, Mixed])
def test_an_argument_for_many_ranks_is_pickled_once(make_group, monkeypatch, cls):
    monkeypatch.setattr(ray_ranks, "_MANY_RANKS", 3)
    monkeypatch.setattr(Counted, "pickles", 0)
    group = make_group(3, cls)
    assert group.to_all(value=[Counted()]) == [(rank, ["arrived"]) for rank in range(3)]
    assert Counted.pickles == 1
    assert group.add([1, 2, 3], group.later(10)) == [11, 13, 15]
    group.execute_all_async("note", "large", bytes(2**22))
    assert group.note("small") == [["large", "small"]] * 3


@pytest.mark.cluster
def test_a_slow_start_says_how_many_workers_are_ready(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("baton.support.progress._FIRST_S", 0.05)
    monkeypatch.setattr("baton.support.progress._LONGEST_PAUSE_S", 0.05)
    caplog.set_level("INFO", "baton")
    line = "Importing the workers' code: 1 of 2 done"

    def let_go_once_told():
        wait_until(lambda: line in caplog.text, 30, "No line has come.")
        for name in "ab":
            (tmp_path / name).touch()

    with open_runtime("ray") as runtime, ThreadPoolExecutor() as threads:
        told = threads.submit(let_go_once_told)
        runtime.groups(runtime.pools(1, 2), [Meeting, Plain], {"MEETING": str(tmp_path)})
        told.result()
