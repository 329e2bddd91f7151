"""The checksum for accelerators is made of tensor operations, so the CPU can run it too."""

import pytest
import torch

from baton.controller import LocalWorkerGroup
from baton.device.hardware import get_device
from baton.sync import plan
from baton.sync.packing import checksum
from sync.workers import Side, assert_same, blanks, config, weights


def data(size):
    return torch.randint(256, (size,), generator=torch.Generator().manual_seed(0)).byte()


@pytest.mark.parametrize("on_host", [True, False])
@pytest.mark.parametrize("size", [100, 8192 * 4, 8192 * 4 + 77])
def test_any_change_or_move_gives_another_checksum(on_host, size):
    original = data(size)
    variants = [original, *(original.roll(by) for by in (1, 8, 8192) if by < size)]
    for index in (0, 7, size // 2, size - 1):
        variants.append(original.clone())
        variants[-1][index] ^= 128
    for width, other in ((1, 1), (8, 8), (8, 8192), (4096, 4096), (8192, 8192)):
        if other + width <= size:
            variants.append(swapped := original.clone())
            swapped[:width], swapped[other:][:width] = original[other:][:width], original[:width]
    assert len({int(checksum(each, on_host=on_host)) for each in variants}) == len(variants)


def test_the_checksum_does_not_depend_on_alignment():
    shifted = data(20003)[3:]
    assert checksum(shifted, on_host=False) == checksum(shifted.clone(), on_host=False)


def test_a_hand_over_with_the_accelerators_checksum(manage, monkeypatch):
    monkeypatch.setattr(plan, "get_device_name", lambda: "cuda")
    sources = weights() | {"large": torch.randn(9001)}
    replica = LocalWorkerGroup(Side, None, blanks(sources, dtype=torch.bfloat16))
    manage(config("gloo", 10000), LocalWorkerGroup(Side, sources), [replica]).update_weights()
    assert_same(replica.workers[0].targets, sources)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["naive", "gloo"])
@pytest.mark.parametrize("is_on_host", [True, False])
def test_weights_on_an_accelerator_arrive(manage, backend, is_on_host):
    sources = weights() | {"large": torch.randn(9001)}
    targets = blanks(sources, device="cpu" if is_on_host else get_device())
    trainer = LocalWorkerGroup(Side, {n: w.to(get_device()) for n, w in sources.items()}, targets)
    replica = trainer if backend == "naive" else LocalWorkerGroup(Side, None, targets)
    manage(config(backend, 10000), trainer, [replica]).update_weights()
    assert_same({name: each.cpu() for name, each in targets.items()}, sources)
