import pytest

from baton.tools import toolbox


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(toolbox, "_FIRST_PAUSE_S", 0.001)
