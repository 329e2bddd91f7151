import gc
import pickle
import threading
from pathlib import Path

import psutil
import pytest
import ray
from liveness import is_running

from baton.controller import Dispatch, Worker, register
from baton.controller.ray import (
    RayClassWithInitArgs,
    RayWorkerGroup,
    create_colocated_worker_cls,
    merge_resource_pool,
    split_resource_pool,
)
from baton.controller.ray import cluster as cluster_facts
from baton.controller.ray import pool as reservation
from baton.controller.runtime import open_runtime
from baton.errors import ClusterError
from controller.workers import Mixed, Plain

IDS = list("01234567")


def devices(group):
    return group.execute_all_sync("get_cuda_visible_devices")


def reserved():
    return [t for t in ray.util.placement_group_table().values() if t["state"] != "REMOVED"]


def alive(pids):
    return list(filter(is_running, pids))


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(reservation, "_GRACE_S", 1.0)


@pytest.mark.cluster
def test_four_groups_on_one_pool_each_see_every_device(make_pool, make_group):
    pool = make_pool([8], max_colocate_count=4)
    groups = [make_group(pool, Worker) for _ in range(4)]
    assert [devices(group) for group in groups] == [IDS] * 4
    with pytest.raises(ClusterError, match="max_colocate_count of 4 leaves no room for 5"):
        make_group(pool, Worker)


@pytest.mark.cluster
def test_merged_pools_see_all_devices_and_the_parts_their_own(make_pool, make_group):
    left, right = make_pool([4]), make_pool([4])
    assert devices(make_group(merge_resource_pool(left, right), Worker)) == IDS
    assert devices(make_group(left, Worker)) == IDS[:4]
    assert devices(make_group(right, Worker)) == IDS[4:]
    with pytest.raises(ValueError, match="overlap"):
        merge_resource_pool(left, left)
    with pytest.raises(ValueError, match="use_gpu"):
        merge_resource_pool(left, make_pool([1], use_gpu=False))


def test_split_pools_see_their_own_devices(make_pool, make_group):
    small, large = split_resource_pool(make_pool([8]), [2, 6])
    assert devices(make_group(small, Worker)) == IDS[:2]
    assert devices(make_group(large, Worker)) == IDS[2:]


def test_uneven_entries_split_and_split_again(make_pool, make_group):
    pool = make_pool([1, 3, 2])
    assert [group.bundle_count for group in pool.get_placement_groups()] == [1, 3, 2]
    _, part = split_resource_pool(split_resource_pool(pool, [2, 4])[1], 2)
    assert devices(make_group(part, Worker)) == ["4", "5"]
    for sizes in (4, 0, [3, 2], [7, -1]):
        with pytest.raises(ValueError, match="pool of 6 cannot be split"):
            split_resource_pool(pool, sizes)
    with pytest.raises(ClusterError, match="split from"):
        split_resource_pool(pool, 2)[0].release()
    pool.release()
    with pytest.raises(ClusterError, match="released"):
        make_group(part, Worker)


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("counts", [[9], [4, 5]])
def test_a_pool_that_cannot_fit_names_both_amounts(make_pool, counts):
    with pytest.raises(ClusterError, match=r"wants 9 GPUs.* has 8 free"):
        make_pool(counts).get_placement_groups()
    assert not reserved()


@pytest.mark.usefixtures("impatient")
def test_pools_that_fit_only_singly(make_pool):
    first, second = make_pool([5]), make_pool([5])
    (group,) = first.get_placement_groups()
    with pytest.raises(ClusterError, match=r"wants 5 GPUs.* has 3 free"):
        second.get_placement_groups()
    ray.util.remove_placement_group(group)
    assert second.get_placement_groups()


@pytest.mark.usefixtures("impatient")
def test_cpu_slots_are_slivers_only_on_an_embedded_cluster(make_pool, monkeypatch):
    pool = make_pool([64], use_gpu=False)
    pool.get_placement_groups()
    pool.release()
    monkeypatch.setattr(reservation, "is_embedded", lambda: False)
    with pytest.raises(ClusterError, match=r"wants 3 CPUs.* has 2 free"):
        make_pool([3], use_gpu=False).get_placement_groups()


def test_without_accelerators_slots_are_cpus_and_it_says_so(make_pool, monkeypatch, caplog):
    monkeypatch.setattr(cluster_facts, "accelerator", lambda: None)
    pool = make_pool([3])
    pool.get_placement_groups()
    assert list(pool.get_placement_groups()[0].bundle_specs[0]) == ["CPU"]
    assert caplog.text.count("no accelerators") == 1


@pytest.mark.usefixtures("impatient")
def test_an_autoscaling_cluster_is_waited_for_until_a_deadline(make_pool, monkeypatch, caplog):
    first = make_pool([8])
    first.get_placement_groups()
    monkeypatch.setenv("BATON_AUTOSCALE_TIMEOUT_S", "1")
    with pytest.raises(ClusterError, match=r"wants 2 GPUs.*not made room within 1 s"):
        make_pool([2]).get_placement_groups()
    assert "Waiting up to 1 s for the autoscaler" in caplog.text
    assert len(reserved()) == 1

    monkeypatch.setenv("BATON_AUTOSCALE_TIMEOUT_S", "60")
    making_room = threading.Timer(2, first.release)
    making_room.start()
    assert make_pool([2]).get_placement_groups()
    making_room.join()


def test_a_remote_class_gets_its_options_and_environment(make_group):
    @ray.remote(num_cpus=4, num_gpus=1)
    class Remote(Worker):
        def __init__(self, base):
            super().__init__()
            self.base = base

        @register(Dispatch.ONE_TO_ALL)
        def read(self):
            import os

            return self.base, os.environ["A"], os.environ["B"], *self.get_master_addr_port()

    recipe = RayClassWithInitArgs(Remote, ray.put(5))
    recipe.update_options({"runtime_env": {"env_vars": {"A": "a"}}})
    group = make_group(1, recipe, worker_env={"B": "b"})
    assert group.read() == [(5, "a", "b", group.master_address, group.master_port)]
    assert ray.get(group.workers[0].read.remote()) == group.read()[0]
    assert devices(group) == [""]  # a CPU slot sees no other pool's devices
    with pytest.raises(ValueError, match="sets RANK itself"):
        make_group(1, recipe, worker_env={"RANK": "3"})
    with pytest.raises(ValueError, match="both or neither"):
        make_group(1, recipe, master_port=1)


def test_colocated_roles_share_processes(make_group):
    roles = {"actor": RayClassWithInitArgs(Plain, 1), "critic": RayClassWithInitArgs(Mixed, 2)}
    whole = make_group(2, create_colocated_worker_cls(roles))
    actor, critic = whole.spawn(prefix_set=roles).values()
    assert actor.pid() == critic.pid()
    assert (actor.add([0, 0], [0, 1]), critic.add([0, 0], [0, 1])) == ([1, 2], [2, 3])
    assert critic.note_async("x") == [0, 1] and not hasattr(actor, "note_async")
    peer = actor.execute_all_sync("evaluate", lambda w: w.get_fused_worker_by_name("critic").base)
    assert peer == [2, 2]
    assert actor.modules() == [[], []]
    whole.fuse(roles)
    assert whole.critic.total([1, 2, 3]) == 6
    assert pickle.loads(ray.cloudpickle.dumps(critic)).note_async("y") == [0, 1]


def test_detached_workers_outlive_their_group_and_others_do_not(make_pool):
    pool = make_pool([1], use_gpu=False, detached=True, max_colocate_count=2)
    recipe = RayClassWithInitArgs(Mixed)
    kept, dropped = (RayWorkerGroup(pool, recipe, detached=flag) for flag in (True, False))
    names, process = kept.worker_names, psutil.Process(dropped.pid()[0])
    kept.note("before")
    gc.disable()
    try:
        del kept, dropped
        process.wait(60)
    finally:
        gc.enable()
    again = RayWorkerGroup.from_detached(worker_names=names, ray_cls_with_init=recipe)
    assert again.note("after") == [["before", "after"]]
    (pid,) = RayWorkerGroup.from_detached(worker_handles=again.workers).execute_all_sync("pid")
    again.close()
    assert not alive([pid])
    with pytest.raises(ClusterError, match="closed"):
        again.pid()
    with pytest.raises(ClusterError, match="alive"):
        RayWorkerGroup.from_detached(worker_names=["nobody"])


@pytest.mark.usefixtures("cluster")
def test_a_runtime_leaves_a_cluster_that_it_joined_as_it_was():
    with pytest.raises(KeyboardInterrupt), open_runtime("ray", timeout_s=60) as runtime:
        pids = runtime.group(runtime.pool(2), Plain).pid()
        (node,) = runtime.describe()
        assert (node.total["GPU"], node.free["GPU"]) == (8, 6)
        raise KeyboardInterrupt
    assert not alive(pids) and not reserved()
    assert ray.available_resources()["GPU"] == 8


def test_calls_leave_nothing_behind(make_group):
    group = make_group(1, Mixed)
    count_refs = ray._private.worker.global_worker.core_worker.get_all_reference_counts

    def use():
        for _ in range(100):
            group.to_all(bytes(2**18))
            group.resolve(group.later(1))
        objects = group.execute_rank_zero_sync("evaluate", lambda _: len(gc.get_objects()))
        return len(count_refs()), psutil.Process().num_fds(), objects

    before, after = use(), use()
    assert all(late < early + 90 for early, late in zip(before, after, strict=True))


@pytest.mark.usefixtures("cluster")
def test_no_other_user_can_enter_the_embedded_clusters_folder():
    session = Path(ray._private.worker.global_worker.node.get_session_dir_path())
    own = next(folder for folder in session.parents if folder.name.startswith("baton-"))
    assert own.stat().st_mode & 0o077 == 0
