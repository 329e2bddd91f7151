"""The host queues an accelerator's work ahead, and waits for it only where it needs a result."""

import copy
import warnings
from collections import Counter

import parts
import pytest
import tiny
import torch

from baton.device.hardware import get_device
from baton.model import Policy

pytestmark = pytest.mark.gpu

MODEL = tiny.model()


def waits(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return Counter(f"{w.filename}:{w.lineno}" for w in caught if "synchronizing" in str(w.message))


def test_further_micro_batches_add_no_wait():
    def of_update(**train):
        rig = parts.Rig(copy.deepcopy(MODEL).to(get_device()), **train)
        examples = parts.batch(MODEL)
        return waits(lambda: rig.gradient(examples))

    whole = of_update()
    assert whole
    assert not of_update(micro_batch_tokens=24) - whole


def test_sampling_never_waits_for_the_pass_that_it_has_just_queued():
    policy = Policy(copy.deepcopy(MODEL).to(get_device()))
    found = waits(lambda: parts.sample(policy, [parts.request([5, 6], n, 60) for n in range(8)]))
    assert not [count for count in found.values() if count > 20], found
