import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
from hypothesis import settings

from baton.device.hardware import get_device

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and get_device().type == "cpu":
        pytest.skip("needs an accelerator")


@pytest.fixture
def tune(monkeypatch):
    """Shrink tiles and chunks, so that tiny inputs cross their boundaries."""
    from dataclasses import replace

    from baton.device import sizes

    return lambda **changes: monkeypatch.setattr(sizes, "_CPU", replace(sizes._CPU, **changes))
