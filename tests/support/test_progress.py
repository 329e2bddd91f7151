import logging
import re
import threading

import pytest

from baton.support import progress
from baton.support.retry import wait_until


@pytest.fixture(autouse=True)
def listening(caplog):
    caplog.set_level(logging.INFO, "baton")


def reporters():
    return [thread for thread in threading.enumerate() if thread.name == "baton-progress"]


def test_a_short_phase_says_nothing_and_asks_nothing(caplog):
    with progress.phase("Loading", pytest.fail):
        assert reporters()
    assert not caplog.messages and not reporters()


@pytest.mark.parametrize(("items", "total"), [(range(2000), " of 2,000"), (iter(range(2000)), "")])
def test_a_long_phase_says_how_far_it_is_until_it_fails(monkeypatch, caplog, items, total):
    monkeypatch.setattr(progress, "_FIRST_S", 0.01)
    line = f"Reading: 1,500{total} rows, "
    with pytest.raises(KeyError), progress.counting("Reading", items) as each:
        for taken, item in enumerate(each):
            assert item == taken
            if item == 1500:
                wait_until(lambda: line in caplog.text, 30, "No line has come.", 0.01)
                raise KeyError
    assert re.fullmatch(rf"{line}\d+ s so far", caplog.messages[-1])
    wait_until(lambda: not reporters(), 30, "The phase's thread is left.", 0.01)
