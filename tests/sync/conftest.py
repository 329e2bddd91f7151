from contextlib import ExitStack

import pytest

from baton.controller import LocalWorkerGroup
from baton.sync import CheckpointEngineManager
from sync.workers import Side, config


@pytest.fixture(autouse=True)
def on_cpu(request, monkeypatch):
    """NCCL takes no two members on one device."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr("baton.sync.plan.get_device_name", lambda: "cpu")


@pytest.fixture
def manage():
    with ExitStack() as stack:
        yield lambda *args: stack.enter_context(CheckpointEngineManager(*args))


@pytest.fixture(params=["naive", "gloo", "nixl"])
def pair(request, manage):
    """A manager in this process from `sources` to `targets`, and the worker that receives."""
    if request.param == "nixl":
        pytest.importorskip("nixl")

    def make(sources, targets, **settings):
        trainer = LocalWorkerGroup(Side, sources, targets)
        replica = trainer if request.param == "naive" else LocalWorkerGroup(Side, None, targets)
        return manage(config(request.param, **settings), trainer, [replica]), replica.workers[0]

    return make
