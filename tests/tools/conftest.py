import pytest

from baton.agents.tools import session


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(session, "_FIRST_PAUSE_S", 0.001)
