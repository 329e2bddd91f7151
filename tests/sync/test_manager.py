import asyncio
import threading
import time
from pathlib import Path

import pytest
import torch
from torch import nn

from baton.controller import LocalWorkerGroup, Worker
from baton.errors import ConfigError, SyncError
from baton.sync import CheckpointEngineConfig, CheckpointEngineManager
from sync.workers import Side, assert_same, blanks, config, weights

OWN = f"{Path(__file__).with_name('engines.py')}:Queues"


def trainer_of(sources):
    return LocalWorkerGroup(Side, sources)


def replica_of(**settings):
    return LocalWorkerGroup(Side, None, blanks(**settings))


def assert_holds(replica, version, sources):
    for found_version, found in replica.state():
        assert found_version == version
        assert_same(found, sources)


def threads():
    return sum(thread.name == "baton-sync" for thread in threading.enumerate())


def test_the_same_memory_is_not_copied_or_hashed(manage, monkeypatch):
    sources = {str(index): nn.Parameter(torch.randn(4)) for index in range(100)}
    group = LocalWorkerGroup(Side, sources, {name: each.detach() for name, each in sources.items()})
    manager, before = manage("auto", group, [group]), threading.active_count()
    monkeypatch.setattr("baton.sync.packing.xxhash", None)

    async def loop():
        return [await manager.update_weights(step) for step in range(20)]

    metrics = asyncio.run(loop())
    assert metrics[-1]["bytes"] == metrics[-1]["buckets"] == 0
    assert min(each["seconds"] for each in metrics) < 1e-3
    assert group.workers[0].events[-2:] == [("before", None), ("after", 19)]
    assert threading.active_count() <= before


def test_only_what_is_in_other_memory_is_copied(manage):
    sources = weights()
    targets = sources | {"norm": torch.zeros(29)}
    group = LocalWorkerGroup(Side, sources, targets)
    assert manage("naive", group, [group]).update_weights()["bytes"] == 29 * 4
    assert_same(targets, weights())


@pytest.mark.parametrize("rebuild_group", [False, True])
@pytest.mark.parametrize("backend", ["nccl", "nixl", OWN], ids=["collective", "nixl", "own"])
def test_replicas_come_and_go(manage, backend, rebuild_group):
    if backend == "nixl":
        pytest.importorskip("nixl")
    sources, before = weights(), threads()
    first, *others = (replica_of() for _ in range(4))
    settings = config(backend, rebuild_group=rebuild_group, device="cpu")
    manager = manage(settings, trainer_of(sources), [first])
    manager.update_weights(1)
    manager.add_replicas(others)
    sources |= weights(2)
    manager.update_weights(2)
    manager.remove_replicas([first])
    sources |= weights(3)
    manager.update_weights(3)
    assert_holds(first, 2, weights(2))
    for replica in others:
        assert_holds(replica, 3, sources)
    assert first.held() == [(0, False)]
    assert others[0].held() == [(not rebuild_group, False)]
    manager.close()
    deadline = time.monotonic() + 10
    while threads() > before:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_only_a_newcomer_gets_the_frozen_weights(manage):
    sources = weights() | {"embed": nn.Parameter(weights()["embed"], False)}
    old, new = replica_of(device="meta"), replica_of(device="meta")
    manager = manage("auto", trainer_of(sources), [old])
    manager.update_weights()
    old.workers[0].loaded.clear()
    manager.add_replicas([new])
    manager.update_weights()
    assert old.workers[0].loaded.keys() == sources.keys() - {"embed"}
    assert_holds(new, 1, sources)


def test_replicas_may_differ_and_have_ranks_without_weights(manage):
    trainer = LocalWorkerGroup(Side, weights(), blanks())
    half, wide = replica_of(dtype=torch.float16), LocalWorkerGroup(Side, None, {}, world_size=3)
    wide.workers[1].targets = blanks()
    manage("auto", trainer, [half, trainer, wide]).update_weights(4)
    assert_holds(half, 4, weights())
    assert_holds(trainer, 4, weights())
    assert_same(wide.workers[1].targets, weights())
    assert [worker.events for worker in wide.workers] == [[("before", None), ("after", 4)]] * 3


def test_a_rank_that_fails_keeps_its_whole_replica_out_but_no_other(manage):
    bad, good = LocalWorkerGroup(Side, None, blanks(device="meta"), world_size=2), replica_of()
    bad.workers[0].fault = ("load", 1, "raise")
    manager = manage(config(), trainer_of(weights()), [good, bad])
    with pytest.raises(SyncError, match="Replica 1 did not"):
        manager.update_weights(1)
    assert [worker.weights_version for worker in bad.workers] == [None, None]
    assert_holds(good, 1, weights())
    assert manager.replicas == [good, bad]
    assert not manager.lost


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("fault", ["flip", "shift", "swap", "drop"])
def test_damage_in_transit_is_caught(manage, fault, device):
    hit, spared = replica_of(device=device), replica_of()
    manager = manage(config(OWN, fault=fault), trainer_of(weights()), [hit, spared])
    with pytest.raises(SyncError, match=r"Replica 0 .* checksum of embed differs"):
        manager.update_weights(1)
    assert hit.workers[0].weights_version is None
    assert_holds(spared, 1, weights())


@pytest.mark.parametrize(("fault", "message"), [("raise", "cable is out"), ("hang", "moved for")])
def test_a_back_end_that_fails_at_bucket_two_leaves_nothing_serving(manage, fault, message):
    trainer, replica = trainer_of(weights()), replica_of()
    manage("auto", trainer, [replica]).update_weights()
    with pytest.raises(SyncError, match=message):
        manage(config(OWN, fault=fault, timeout_s=1), trainer, [replica]).update_weights()
    assert replica.workers[0].weights_version is None


def test_a_cancelled_update_leaves_the_manager_usable(manage):
    replica = replica_of(device="meta")
    replica.workers[0].fault = ("load", 1, "hang")
    manager = manage(config(), trainer_of(weights()), [replica])

    async def run():
        update = asyncio.create_task(manager.update_weights(1))
        while len(replica.workers[0].events) < 2:
            await asyncio.sleep(0.01)
        update.cancel()
        await asyncio.gather(manager.update_weights(2), manager.update_weights(3))

    asyncio.run(run())
    assert_holds(replica, 3, weights())


def test_a_closed_group_is_lost(manage):
    closed, kept = replica_of(), replica_of()
    manager = manage("auto", trainer_of(weights()), [closed, kept])
    manager.update_weights()
    closed.close()
    manager.update_weights()
    assert (list(manager.lost), manager.replicas) == ([closed], [kept])
    kept.close()
    with pytest.raises(SyncError, match="No replica is left"):
        manager.update_weights()
    assert list(manager.lost) == [kept]


def test_verls_forms_are_accepted():
    trainer, replica = trainer_of(weights()), replica_of()
    settings = CheckpointEngineConfig("nccl", 1, {"nccl": {"rebuild_group": True}, "nixl": {}})
    for names in (
        {"backend": "nccl", "trainer": trainer},
        {"config": settings, "actor_wg": trainer},
    ):
        with CheckpointEngineManager(**names, replicas=[replica]) as manager:
            assert manager.update_weights(global_steps=7).keys() == {"bytes", "buckets", "seconds"}
        assert_holds(replica, 7, weights())


def test_mistakes_are_named_before_anything_starts():
    trainer = trainer_of(weights())
    with pytest.raises(ValueError, match="Did you mean nccl"):
        CheckpointEngineManager("ncl", trainer)
    with pytest.raises(ConfigError, match="above 0"):
        config(bucket_bytes=0)
    with pytest.raises(ConfigError, match="rebuild_grup"):
        CheckpointEngineManager(config("nccl", rebuild_grup=True), trainer)
    with pytest.raises(ConfigError, match="CheckpointEngine"):
        CheckpointEngineManager("builtins:object", trainer)
    with pytest.raises(ConfigError, match=r"replicas=\[trainer\]"):
        CheckpointEngineManager("naive", trainer, [replica_of()])
    with pytest.raises(TypeError, match="WeightReceiver"):
        CheckpointEngineManager("auto", trainer, [LocalWorkerGroup(Worker)])
