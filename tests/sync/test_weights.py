"""What arrives, on every back end."""

import pytest
import torch
from torch import nn

from baton.errors import SyncError
from sync.workers import assert_same, blanks, weights


def size(tensors):
    return sum(tensor.nbytes for tensor in tensors.values())


@pytest.mark.parametrize("bucket_bytes", [50, 1000, 2**20])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_every_update_replaces_every_number(pair, bucket_bytes, device):
    sources = weights()
    manager, receiver = pair(sources, blanks(device=device), bucket_bytes=bucket_bytes)
    for step in range(2):
        sources |= weights(step)
        metrics = manager.update_weights()
        version, found = receiver.state()
        assert_same(found, sources)
        assert version == step
        assert metrics["bytes"] == size(sources) <= metrics["buckets"] * bucket_bytes


@pytest.mark.parametrize("receiving", [{}, {"device": "meta"}, {"dtype": torch.bfloat16}])
def test_large_tensors_arrive_whichever_side_has_to_copy_them(pair, receiving):
    sources = weights() | {"first": torch.randn(300, 301), "odd": torch.randn(7)}
    sources |= {"turned": torch.randn(301, 300).T, "cut": nn.Parameter(torch.randn(900, 1001))}
    targets = blanks(sources, **receiving)
    manager, receiver = pair(sources, targets, bucket_bytes=2**20)
    manager.update_weights()
    assert_same(receiver.state()[1], sources)
    assert targets["cut"].is_meta or targets["cut"]._version > 0


def test_weights_travel_in_the_receivers_dtype(pair):
    sources = weights() | {"ids": torch.arange(5), "mask": torch.tensor([True, False, True])}
    targets = blanks(dtype=torch.bfloat16) | {
        n: sources[n].clone().zero_() for n in ("ids", "mask")
    }
    manager, _ = pair(sources, targets)
    assert manager.update_weights()["bytes"] == size(targets)
    assert_same(targets, sources)


def test_strided_and_fused_tensors_are_filled_in_place(pair):
    fused = torch.full((40, 9, 7), torch.nan)
    targets = {"q": fused[:, :4].permute(2, 0, 1), "k": fused[:, 4:], "v": torch.zeros(50)[1::2]}
    sources = {"q": torch.randn(7, 40, 4), "k": torch.randn(7, 5, 40).mT.permute(1, 2, 0)}
    sources["v"] = torch.randn(1).expand(25)
    manager, _ = pair(sources, targets, bucket_bytes=200)
    manager.update_weights()
    assert_same(targets, sources)
    assert not fused.isnan().any()


def test_parameters_and_inference_tensors_can_be_filled(pair):
    with torch.inference_mode():
        targets = blanks()
    targets["norm"] = nn.Parameter(torch.zeros(29))
    sources = {name: nn.Parameter(each) for name, each in weights().items()}
    pair(sources, targets)[0].update_weights()
    assert_same(targets, sources)


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_tied_head_is_never_stale(pair, is_tied):
    embed, own = torch.randn(37, 29), torch.zeros(37, 29)
    sources = {"embed": embed, "head": embed.detach()}
    targets = {"embed": own, "head": own.detach() if is_tied else own.clone()}
    metrics = pair(sources, targets)[0].update_weights()
    assert_same(targets, sources)
    assert metrics["bytes"] == embed.nbytes * (1 if is_tied else 2)
    assert targets["head"].is_set_to(own) == is_tied


def test_a_receiver_that_ties_different_weights_is_refused(pair):
    own = torch.zeros(37, 29)
    sources = {"embed": torch.randn(37, 29), "head": torch.randn(37, 29)}
    manager, receiver = pair(sources, {"embed": own, "head": own})
    with pytest.raises(SyncError, match=r"checksum of embed .* ties weights"):
        manager.update_weights()
    assert receiver.weights_version is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bias": torch.zeros(1)}, "expects bias, which the trainer does not send"),
        ({"norm": None}, "sends norm, which it does not expect"),
        ({"embed": None, "model.embed": torch.zeros(37, 29)}, "Did you mean embed"),
        ({"embed": torch.zeros(29, 37)}, r"embed with shape \(29, 37\).*\(37, 29\)"),
        ({"norm": torch.zeros(29, dtype=torch.int8)}, "norm .* in torch.int8"),
        (dict.fromkeys(weights()), "empty on every rank"),
    ],
)
def test_a_mismatch_is_named_and_nothing_serves(pair, change, message):
    manager, receiver = pair(weights(), blanks())
    manager.update_weights()
    receiver.targets = {n: each for n, each in (blanks() | change).items() if each is not None}
    with pytest.raises(SyncError, match=message):
        manager.update_weights()
    assert receiver.weights_version is None
    assert receiver.events[-1] == ("before", None)


def test_a_tensor_without_memory_is_refused(pair):
    targets = blanks()
    targets["embed"].untyped_storage().resize_(0)
    with pytest.raises(SyncError, match=r"embed .* no memory"):
        pair(weights(), targets)[0].update_weights()


@pytest.mark.parametrize("fault", [("before", 2), ("load", 4), ("after", 2)])
def test_a_replica_that_fails_has_no_version_until_it_is_whole(pair, fault):
    sources = {"a": torch.randn(200), "b": torch.randn(200)}  # a bucket each
    manager, receiver = pair(sources, blanks(sources, device="meta"))
    receiver.fault = (*fault, "raise")
    manager.update_weights(5)
    assert receiver.events == [("before", None), ("load", None), ("load", None), ("after", 5)]
    sources["b"].add_(1)
    with pytest.raises(SyncError, match=r"Replica 0 did not take version 6.*engine refuses"):
        manager.update_weights(6)
    assert receiver.weights_version is None
    manager.update_weights(6)
    assert receiver.weights_version == 6
    assert_same(receiver.loaded, sources)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_frozen_weight_is_sent_only_when_the_replica_lacks_it(pair, device):
    base, adapter = nn.Parameter(torch.randn(500), False), nn.Parameter(torch.randn(3))
    sources = {"base": base, "adapter": adapter}
    manager, receiver = pair(sources, blanks(sources, device=device))

    def sends_base():
        adapter.data.add_(1)
        sent = manager.update_weights()["bytes"]
        assert_same(receiver.state()[1], sources)
        return sent > adapter.nbytes

    assert [sends_base() for _ in range(3)] == [True, False, False]
    base.copy_(torch.randn(500))  # as a checkpoint is loaded
    assert [sends_base(), sends_base()] == [True, False]
    for _ in range(2):  # an engine that discards its weights while it sleeps
        manager.sleep_replicas()
        receiver.targets["base"].zero_()
        manager.wake_up_replicas()
        assert [sends_base(), sends_base()] == [True, False]
    base.requires_grad_().data.add_(1)
    assert sends_base()
    base.requires_grad_(False)
    assert [sends_base(), sends_base()] == [True, False]


def test_without_deltas_no_side_allocates_more_than_two_buckets(pair):
    sources = {"large": torch.randn(512, 512).T, "small": torch.randn(9)}
    targets = blanks(sources, dtype=torch.bfloat16)
    manager, receiver = pair(sources, targets, bucket_bytes=2**15, delta_bytes=0)
    with torch.profiler.profile(profile_memory=True) as profile:
        manager.update_weights()
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert 0 < allocated <= len({receiver, manager.trainer.workers[0]}) * 2 * 2**15
    assert_same(targets, sources)
