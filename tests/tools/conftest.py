import pytest

from baton.tools import runner


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(runner, "_FIRST_PAUSE_S", 0.001)
