"""Only the weights that have changed travel, and the result is a full copy's bit for bit."""

import asyncio
from pathlib import Path

import pytest
import torch
from torch import nn

from baton.controller import LocalWorkerGroup
from baton.device.hardware import get_device
from baton.errors import ConfigError, SyncError
from baton.sync import CheckpointEngineConfig, deltas, plan
from baton.sync.transports import TransportSettings
from sync.workers import Side, assert_same, blanks, config

OWN = f"{Path(__file__).with_name('engines.py')}:Queues"
BUCKET = 2**18
either_kind = pytest.mark.parametrize("device", ["cpu", "meta"])


def model():
    """Larger and smaller than a bucket, and with nothing in it."""
    torch.manual_seed(0)
    shapes = {"embed": (700, 301), "up": (300, 301), "norm": (29,), "scale": (), "none": (0, 4)}
    return {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}


def nudge(sources):
    for tensor in sources.values():
        tensor.data[torch.rand(tensor.shape, device=tensor.device) < 0.01] += 1


def size(tensors):
    return sum(tensor.nbytes for tensor in tensors.values())


class Rig:
    """A trainer, and replicas that have had its weights once."""

    def __init__(self, manage, device="cpu", replicas=1, sources=None, **settings):
        self.sources, self._device = sources or model(), device
        self.replicas = [self.new_replica() for _ in range(replicas)]
        self.first = self.replicas[0].workers[0]
        self.trainer = LocalWorkerGroup(Side, self.sources)
        self.manager = manage(config(bucket_bytes=BUCKET, **settings), self.trainer, self.replicas)
        assert self.step() == 1

    def new_replica(self):
        targets = {n: torch.zeros_like(t, device=self._device) for n, t in self.sources.items()}
        return LocalWorkerGroup(Side, None, targets)

    def step(self, change=nudge):
        """The share of the weights' bytes that travelled."""
        change(self.sources)
        moved = self.manager.update_weights()["bytes"]
        for replica in self.manager.replicas:
            version, found = replica.state()[0]
            assert version is not None
            assert_same(found, self.sources)
        return moved / size(self.sources)

    def is_delta(self):
        return self.step() < 0.03


@pytest.mark.parametrize("differing", [deltas._differing, deltas._differing_on_device])
@pytest.mark.parametrize("length", [5, 2**15 - 1, 2**15, 2**15 + 1, deltas._CHUNK + 70000])
def test_a_delta_restores_changes_at_any_distance(monkeypatch, differing, length):
    monkeypatch.setattr(deltas, "_differing", differing)
    edges = [1, 2**15 - 2, 2**15 - 1, 2**15, 2**16, deltas._CHUNK - 1, deltas._CHUNK, length - 1]
    for places in ([], [0], [place for place in edges if 5 < length > place]):
        old = torch.zeros(length, dtype=torch.bfloat16)
        new = old.clone().index_fill_(0, torch.tensor(places).long(), 3)
        delta = deltas.encode(new, old)
        assert delta.nbytes <= 4 * (len(places) + 1 + length // 32767)
        deltas.apply(delta, old)
        assert old.equal(new)


@either_kind
@pytest.mark.parametrize("backend", ["gloo", "nixl", OWN], ids=["gloo", "nixl", "own"])
def test_only_changes_travel(manage, device, backend):
    if backend == "nixl":
        pytest.importorskip("nixl")
    rig = Rig(manage, device, replicas=3, backend=backend)
    for _ in range(2):
        assert 0.018 < rig.step() < 0.022  # two bytes of index beside each two of value
    assert rig.step(lambda _: None) < 0.001
    assert [hook for hook, _ in rig.first.events].count("before") == 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_bits_are_compared_and_not_values(manage, dtype):
    weight = torch.zeros(4000, dtype=dtype)
    weight[1000:] = torch.nan
    rig = Rig(manage, sources={"weight": weight}, backend="gloo")
    weight[5] = -0.0
    weight.view(torch.int16)[2000] ^= 1  # another NaN
    assert rig.step(lambda _: None) == 3 * 4 / weight.nbytes


def test_changes_that_rounding_hides_do_not_travel(manage):
    sources = {"master": torch.ones(5000)}
    targets = blanks(sources, dtype=torch.bfloat16)
    manager = manage(
        "auto", LocalWorkerGroup(Side, sources), [LocalWorkerGroup(Side, None, targets)]
    )
    manager.update_weights()
    sources["master"].add_(1e-6)[7] = 2
    assert manager.update_weights()["bytes"] == 2 * 4
    assert_same(targets, sources)


@either_kind
def test_a_tensor_travels_whole_where_a_delta_would_not_pay(manage, device):
    sources = model() | {"router": torch.randn(50), "ids": torch.arange(3)}
    rig = Rig(manage, device, sources=sources)
    whole = size({name: sources[name] for name in ("up", "router", "ids")}) / size(sources)
    assert whole < rig.step(lambda _: sources["up"].neg_()) < whole + 0.001
    assert rig.is_delta()


@either_kind
def test_float32_is_neither_kept_nor_compared(manage, device):
    sources = {name: tensor.float() for name, tensor in model().items()}
    rig = Rig(manage, device, sources=sources)
    assert rig.step() == 1
    assert not rig.trainer.workers[0]._sync_snapshots and not rig.first._sync_copies


def test_strided_and_fused_tensors_take_deltas(manage):
    fused = torch.zeros(400, 90, dtype=torch.bfloat16)
    targets = {"q": fused[:, :40].T, "k": fused[:200, 40:], "v": fused[200:, 40:]}
    targets |= dict(zip("ab", torch.zeros(2, 999, dtype=torch.bfloat16), strict=True))
    targets["c"] = nn.Parameter(torch.zeros(70, 50, dtype=torch.bfloat16).T)
    sources = {name: torch.randn(each.shape) for name, each in targets.items()}
    trainer, replica = LocalWorkerGroup(Side, sources), LocalWorkerGroup(Side, None, targets)
    manager = manage(config(bucket_bytes=5000), trainer, [replica])
    manager.update_weights()
    versions = {name: each._version for name, each in targets.items()}
    nudge(sources)
    assert manager.update_weights()["bytes"] < size(targets) / 20
    assert_same(targets, sources)
    assert all(each._version > versions[name] for name, each in targets.items())


@either_kind
def test_a_new_or_restarted_replica_gets_a_full_copy(manage, device):
    rig = Rig(manage, device)
    rig.manager.add_replicas([late := rig.new_replica()])
    assert rig.step() == 1
    assert rig.is_delta()
    rig.manager.remove_replicas([late])
    assert rig.is_delta()
    rig.manager.add_replicas([late])  # it has missed one
    assert rig.step() == 1
    late.workers[0] = rig.new_replica().workers[0]
    rig.manager.close()
    assert rig.step() == 1
    assert rig.is_delta()


@either_kind
def test_a_replica_that_has_slept_gets_a_full_copy(manage, device):
    rig = Rig(manage, device)
    rig.manager.sleep_replicas()
    rig.manager.wake_up_replicas()
    assert rig.step() == 1
    assert rig.is_delta()


@pytest.mark.parametrize("hook", ["before", "load", "after"])
def test_a_failed_hand_over_is_followed_by_a_full_copy(manage, hook):
    rig = Rig(manage, "meta")
    rig.first.events, rig.first.fault = [], (hook, 1, "raise")
    with pytest.raises(SyncError, match="engine refuses"):
        rig.step()
    assert rig.step() == 1
    assert rig.is_delta()


def test_a_cancelled_hand_over_is_followed_by_a_full_copy(manage):
    rig = Rig(manage, "meta")
    rig.first.events, rig.first.fault = [], ("load", 1, "hang")
    nudge(rig.sources)

    async def cancel():
        update = asyncio.create_task(rig.manager.update_weights())
        while len(rig.first.events) < 2:
            await asyncio.sleep(0.01)
        update.cancel()
        await asyncio.wait([update])

    rig.manager._run(cancel())
    assert rig.step() == 1


@either_kind
def test_weights_that_changed_on_a_replica_are_found_and_replaced(manage, device, caplog):
    rig = Rig(manage, device, replicas=2)
    held = rig.first._sync_copies if device == "meta" else rig.first.targets
    with torch.inference_mode():
        next(iter(held.values())).view(-1)[1234:1244] += 1
    rig.first.events.clear()
    assert 1 < rig.step() < 1.03
    assert "Replica 0 gets a full copy" in caplog.text and "Replica 1" not in caplog.text
    hooks = [hook for hook, _ in rig.first.events if hook != "load"]
    assert hooks == ["before", "before", "after"]  # an engine takes each weight once an update
    assert rig.is_delta()


@either_kind
@pytest.mark.parametrize("fault", ["flip", "shift", "swap", "drop"])
def test_a_damaged_delta_is_followed_by_a_full_copy(manage, device, fault):
    sources = {"up": model()["up"]}  # one bucket, so the second is the first delta
    rig = Rig(manage, device, sources=sources, backend=OWN, fault=fault)
    assert 1 < rig.step() < 1.03
    assert rig.is_delta()


def test_a_receiver_that_fills_new_tensors_stops_getting_deltas(manage, caplog):
    rig = Rig(manage)

    def forget(sources):
        nudge(sources)
        rig.first.targets = {name: torch.zeros_like(tensor) for name, tensor in sources.items()}

    shares = [rig.step(forget) for _ in range(5)]
    assert min(shares[:3]) > 1 and shares[3:] == [1, 1]
    assert caplog.text.count("no more deltas") == 1


def test_a_loader_may_write_to_what_it_gets(manage):
    rig, load = Rig(manage, "meta"), Side.load_weights

    async def scaling(weights):
        await load(rig.first, weights)
        with torch.inference_mode():
            for _, tensor in weights:
                tensor.mul_(2)

    rig.first.load_weights = scaling
    assert rig.is_delta() and rig.is_delta()


def test_a_removed_replica_frees_its_copies(manage):
    rig = Rig(manage, "meta", replicas=2)
    rig.manager.remove_replicas(rig.replicas[:1])
    assert not rig.first._sync_copies and rig.is_delta()


def test_another_managers_weights_are_not_built_on(manage):
    rig = Rig(manage)
    other = {name: -tensor for name, tensor in rig.sources.items()}
    manage("auto", LocalWorkerGroup(Side, other), rig.replicas).update_weights()
    assert rig.step() == 1


def test_an_adapter_gets_deltas_once_the_base_has_arrived(manage):
    sources = model()
    sources["embed"] = nn.Parameter(sources["embed"], requires_grad=False)
    rig = Rig(manage, "meta", sources=sources)
    assert size(rig.first._sync_copies) <= BUCKET  # the one that the adapter lies in
    shares = [rig.step(lambda _: nudge({"up": sources["up"]})) for _ in range(2)]
    assert 0.29 < shares[0] < 0.31 and shares[1] < 0.01
    assert "embed" not in {key[0] for key in rig.first._sync_copies}


@either_kind
@pytest.mark.parametrize("room", [0, BUCKET, 10**9])
def test_copies_stay_within_their_limit_and_are_freed(manage, device, room):
    rig = Rig(manage, device, delta_bytes=room)
    kept = min(room, size(rig.sources))
    assert rig.step() == pytest.approx(1 - 0.98 * kept / size(rig.sources), abs=0.003)
    snapshots = rig.trainer.workers[0]._sync_snapshots
    assert sum(size(each.pieces) for each in snapshots.values()) == kept
    assert size(rig.first._sync_copies) == (kept if device == "meta" else 0)
    rig.manager.close()
    assert not snapshots and not rig.first._sync_copies


def test_too_little_free_memory_is_said_once(manage, monkeypatch, caplog):
    monkeypatch.setattr(deltas, "free_bytes", lambda *_: 4 * BUCKET)
    rig = Rig(manage)
    assert 0.5 < rig.step() < 0.6
    rig.manager.sleep_replicas()
    rig.step()
    assert caplog.text.count("2 of 3 buckets of weights travel whole") == 1


@pytest.mark.parametrize(
    ("node", "room", "has_deltas"),
    [("local", None, False), ("local", 10**9, True), ("other", None, True)],
)
def test_accelerators_get_deltas_between_nodes(manage, monkeypatch, node, room, has_deltas):
    """The buffers are on the CPU, but all else is as on an accelerator."""
    monkeypatch.setattr(plan, "get_device_name", lambda: "cuda")
    monkeypatch.setattr("baton.sync.link.get_device", lambda: torch.device("cpu"))
    rig = Rig(manage, "meta", delta_bytes=room)
    rig.replicas[0].nodes = [node]
    rig.step()
    assert rig.is_delta() == has_deltas


@pytest.mark.gpu
@pytest.mark.parametrize("is_engine", [False, True])
def test_weights_on_an_accelerator_take_deltas(manage, is_engine):
    sources = {name: tensor.to(get_device()) for name, tensor in model().items()}
    device = "meta" if is_engine else get_device()
    # NCCL takes no two members on one device.
    rig = Rig(manage, device, sources=sources, backend=OWN, delta_bytes=10**9)
    assert rig.is_delta() and rig.is_delta()


def test_each_sender_keeps_only_its_own_buckets():
    entries = tuple(plan.TensorEntry(str(n), 2**26, torch.bfloat16) for n in range(1100))
    link = TransportSettings(engine="", options={}, device="", bucket_bytes=2**27, timeout_s=1)
    large = plan.TransferPlan(entries=entries, transport=link, on_host=False, senders=512)
    assert [len(buckets) for buckets in large.rounds()] == [512, 512, 76]
    assert deltas.buckets_to_keep(large, 3 * 2**27, 2**40) == (set(range(1100)), 0)
    assert deltas.buckets_to_keep(large, 2**27, 2**40) == (set(range(512)), 588)


@pytest.mark.parametrize("room", [-1, float("nan"), True, "all"])
def test_a_limit_must_be_a_size(room):
    with pytest.raises(ConfigError, match="delta_megabytes is"):
        CheckpointEngineConfig(delta_megabytes=room)
