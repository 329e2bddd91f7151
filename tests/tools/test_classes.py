"""A class's instance holds one episode's state, and is always closed."""

import asyncio
import functools
import sqlite3
import threading
import time

import pytest

from baton.errors import AgentError, DataError

from .rig import ask, box, episode, eventually, results, row


class Counter:
    def __init__(self, answer, seen, step=1):
        self._count, self._seen, self._step = answer, seen, step

    def count(self, pause_s: float = 0):
        """Count on."""
        time.sleep(pause_s)
        self._count += self._step
        self._seen.append(self._count)
        return self._seen

    @property
    def hidden(self):
        return self._count

    @staticmethod
    def echo(text: str):
        return text


def test_state_lasts_an_episode_and_no_longer():
    prompt = row(answer=10, seen=[], step=None)

    async def play(turns):
        async with toolbox.runner(prompt) as runner:
            return [await ask(runner, "count") for _ in range(turns)][-1]

    async def group():
        return await asyncio.gather(*map(play, (1, 2, 3)))

    with box(Counter) as toolbox:
        assert [s["function"]["name"] for s in toolbox.schemas_for({})] == ["count", "echo"]
        assert asyncio.run(group()) == [["[11]"], ["[11, 12]"], ["[11, 12, 13]"]]
        assert results(toolbox, ("echo", {"text": "hi"}), prompt=prompt) == ["hi"]
    assert prompt.columns["seen"] == []


def test_calls_to_one_instance_keep_their_order():
    class Log:
        def __init__(self):
            self._lines = []

        async def write(self, line: str, pause_s: float):
            await asyncio.sleep(pause_s)
            self._lines.append(line)

        def read(self):
            return self._lines

    with box(Log) as toolbox:
        calls = [("write", {"line": "a", "pause_s": 0.05}), ("write", {"line": "b", "pause_s": 0})]
        assert results(toolbox, *calls, "read")[-1] == '["a", "b"]'


def test_plain_methods_share_the_constructors_thread(caplog):
    class Database:
        def __init__(self):
            self._db = sqlite3.connect(":memory:")

        def sql(self, query: str):
            return self._db.execute(query).fetchall()

        def close(self):
            self._db.close()

    with box(Database) as toolbox:
        calls = [("sql", {"query": query}) for query in ("nonsense", "select 1")]
        assert results(toolbox, *calls)[1] == "[[1]]"
    assert "close of" not in caplog.text


def test_reset_gets_the_row():
    class Game:
        async def reset(self, level, **rest):
            self._row = [level, sorted(rest)]

        def look(self):
            return self._row

    with box(Game) as toolbox:
        assert results(toolbox, "look", prompt=row("7", level=2)) == ['[2, ["answer", "prompt"]]']
        with pytest.raises(DataError, match=r"line 1 has no column level.*Did you mean levl"):
            toolbox.check([row(level=1), row(levl=2)])


def test_a_column_in_another_case_is_not_lost_to_a_default():
    with box(Counter) as toolbox:
        assert results(toolbox, "count", prompt=row(answer=10, Seen=[], Step=5)) == ["[15]"]


def test_partial_gives_settings_that_no_row_has():
    with box(functools.partial(Counter, seen=[], step=5)) as toolbox:
        assert results(toolbox, "count", prompt=row(1, step=100)) == ["[6]"]


@pytest.fixture(params=["plain", "async"])
def sandbox(request):
    """A class that can hang or fail at each point of its life, and the record of that life."""
    events, release = [], threading.Event()

    def reach(point, row):
        events.append(point)
        if row.get("hang") == point:
            release.wait()
        if row.get("fail") == point:
            raise row.get("error", ValueError)("broken")

    class Sandbox:
        def __init__(self, **row):
            self._row = row
            reach("init", row)

        def reset(self):
            reach("reset", self._row)

        def run(self):
            reach("run", self._row)

        def close(self):
            reach("close", self._row)

    class AsyncSandbox(Sandbox):
        async def run(self):
            await asyncio.to_thread(super().run)

        async def close(self):
            await asyncio.sleep(0.01)
            await asyncio.to_thread(super().close)

    yield Sandbox if request.param == "plain" else AsyncSandbox, events, release
    release.set()


@pytest.mark.parametrize("point", ["init", "reset", "run"])
def test_cancelled_episode_closes_its_instance(sandbox, point):
    kind, events, release = sandbox

    async def run():
        task = asyncio.create_task(episode(toolbox, "run", prompt=row(hang=point)))
        await asyncio.to_thread(eventually, lambda: point in events)
        while not task.done():  # again and again, as a run that is stopping may
            task.cancel()
            await asyncio.sleep(0)
        assert task.cancelled()

    with box(kind) as toolbox:
        asyncio.run(run())
        if point == "init":
            release.set()
    assert events.count("init") == events.count("close") == 1


@pytest.mark.parametrize("fault", [{"fail": "run"}, {"hang": "run"}, {"fail": "close"}])
def test_failed_call_closes_its_instance(sandbox, fault, caplog):
    kind, events, _ = sandbox
    with box(kind, timeout_s=0.5) as toolbox:
        results(toolbox, "run", prompt=row(**fault))
        assert events == ["init", "reset", "run", "close"]
    assert ("close of" in caplog.text) == (fault.get("fail") == "close")


def test_failed_start_is_no_observation_and_closes_what_had_started(sandbox):
    kind, events, _ = sandbox
    with box(kind, retries=1) as toolbox:
        with pytest.raises(AgentError, match=r"could not start for train.*ValueError: broken"):
            results(toolbox, "run", prompt=row(fail="reset"))
        with pytest.raises(ConnectionError, match="after 2 tries"):
            results(toolbox, "run", prompt=row(fail="reset", error=ConnectionError))
    assert events == ["init", "reset", "close"] * 3
    events.clear()
    with box([kind, Counter]) as toolbox, pytest.raises(DataError, match="no column answer"):
        results(toolbox, "run")
    assert events == ["init", "reset", "close"]


def test_text_from_reset_is_not_dropped():
    class Game:
        def reset(self):
            return "You are in a cave."

        def look(self): ...

    with box(Game) as toolbox, pytest.raises(AgentError, match="would never see"):
        results(toolbox, "look")
