import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["WANDB_MODE"] = "offline"

import signal
import sys

import injection
import pytest
from hypothesis import settings
from s3_server import s3  # noqa: F401

from baton.device import get_device_name

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    # A background job ignores Ctrl-C, as then do its children. Tests send it to both.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a Ray cluster go to one process: a file's, or in two folders all files'."""
    for item in items:
        folder = item.path.parent.name
        group = folder if folder in ("controller", "learner") else f"{folder}/{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and get_device_name() == "cpu":
        pytest.skip("needs an accelerator")


@pytest.fixture(scope="module", autouse=True)
def own_import_path():
    """Loading a user's file makes its folder importable. The next test file must not see that."""
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(sys, "path", list(sys.path))
        injection.isolate_users_folders(patches)
        yield


@pytest.fixture
def tune(monkeypatch):
    """Shrink tiles and chunks, so that tiny inputs cross their boundaries."""
    return lambda **changes: injection.set_cpu_tile_sizes(monkeypatch, **changes)


@pytest.fixture(scope="module")
def on(tmp_path_factory):
    """Call a function of `on_ranks` on so many ranks, and give their results."""
    import on_ranks

    with on_ranks.started(tmp_path_factory.mktemp("stores")) as call:
        yield call
