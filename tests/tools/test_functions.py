"""Plain functions: their schemas, their arguments and their results."""

import asyncio
import dataclasses
import enum
import functools
import threading
from typing import Annotated, Literal

import numpy as np
import pytest
from pydantic import BaseModel, Field
from transformers.utils import get_json_schema

from baton.errors import ConfigError, DataError

from .rig import ask, box, counted, episode, results, row, turn


def search(query: str, tags: list[str], limit: int | None = None, by: Literal["a", "b"] = None):  # noqa: RUF013
    """Find pages.

    Args:
        query: What to look for,
            in any language.
        tags: Labels.
        limit: How many.
        by: The order.
    """
    return [query, tags, limit, by]


def add(a: int, b: int = 1):
    return a + b


class Unit(enum.Enum):
    M = "m"
    FT = "ft"


class Place(BaseModel):
    title: str
    parts: list["Place"] = []


def properties(fn):
    with box(fn) as toolbox:
        return toolbox.schemas_for({})[0]["function"]["parameters"]["properties"]


def test_no_tools_start_no_thread():
    before = set(threading.enumerate())
    with box(None) as toolbox:
        assert toolbox.schemas_for({"extra_info": {"tool_selection": ["add"]}}) == []
        assert results(toolbox) == []
        assert set(threading.enumerate()) <= before


def test_schema_is_the_one_that_transformers_writes():
    expected = get_json_schema(search)
    expected["function"]["parameters"]["properties"]["by"]["nullable"] = True
    with box(search) as toolbox:
        assert toolbox.schemas_for({}) == [expected]


def test_schema_needs_no_docstring_and_has_no_references():
    def go(place: Place, unit: Unit, n: Annotated[int, Field(ge=1)], anything, k: int = Field(3)):
        return [place.title, unit.name, n, anything, k]

    shown = properties(go)
    assert shown["place"]["properties"] == {
        "title": {"type": "string"},
        "parts": {"type": "array", "default": [], "items": {"type": "object"}},
    }
    assert shown["unit"] == {"type": "string", "enum": ["m", "ft"]}
    assert shown["n"] == {"type": "integer", "minimum": 1}
    assert shown["k"] == {"type": "integer", "default": 3}
    with box(go) as toolbox:
        call = ("go", {"place": {"title": "x"}, "unit": "ft", "n": "2", "anything": None})
        assert results(toolbox, call) == ['["x", "FT", 2, null, 3]']


def test_parameters_may_have_any_name_and_kind():
    def odd(first: int, /, json: str, _id: int, *, model_config: bool, **rest) -> "Missing":  # noqa: F821
        return [first, json, _id, model_config, rest]

    given = {"first": 1, "json": 7, "_id": 2.0, "model_config": "true", "more": 0}
    with box(odd) as toolbox:
        assert results(toolbox, ("odd", given)) == ['[1, "7", 2, true, {"more": 0}]']


def test_every_kind_of_callable_is_a_tool(tmp_path):
    async def twice(n: int):
        return 2 * n

    @functools.wraps(twice)
    def decorated(*args, **kwargs):
        return twice(*args, **kwargs)

    class Scale:
        def __call__(self, n: int):
            return 3 * n

    (tmp_path / "mine.py").write_text(
        "from __future__ import annotations\nimport functools\nfrom decimal import Decimal\n"
        "@functools.cache\ndef half(n: Decimal):\n    return n / 2\n"
    )
    use = [decorated, Scale(), functools.partial(add, b=10), f"{tmp_path}/mine.py:half"]
    with box(use) as toolbox:
        calls = [
            ("twice", {"n": "1"}),
            ("Scale", {"n": "1"}),
            ("add", {"a": 1}),
            ("half", {"n": 1}),
        ]
        assert results(toolbox, *calls) == ["2", "3", "11", "0.5"]
        assert "Extra inputs" in results(toolbox, ("add", {"a": 1, "b": 0}))[0]


@dataclasses.dataclass
class Point:
    x: int


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (None, ""),
        (0, "0"),
        ({"é": [True, None]}, '{"é": [true, null]}'),
        ({"pear", "apple", "fig"}, '["apple", "fig", "pear"]'),
        ([Point(1), Unit.M, np.float32(0.5)], '[{"x": 1}, "m", 0.5]'),
        ((1, 2), "[1, 2]"),
        (object(), "<object object>"),
        (b"ok\xff", "ok\ufffd"),
        ("half \ud83d", "half ?"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_result_is_the_same_text_in_every_process(value, text):
    def give():
        return value

    with box(give) as toolbox:
        assert results(toolbox, "give") == [text]


@pytest.mark.parametrize(
    ("lost", "kept"),
    [
        ("left", "(truncated)...vwxyz"),
        ("right", "abcde...(truncated)"),
        ("middle", "ab...(truncated)...xyz"),
    ],
)
def test_megabyte_result_is_cut(lost, kept):
    def dump(size: int):
        return "abcde" + "-" * size + "vwxyz" if size else "12345"

    with box(dump, max_result_chars=5, truncate=lost) as toolbox:
        texts, runner = asyncio.run(
            episode(toolbox, ("dump", {"size": 2**20}), ("dump", {"size": 0}))
        )
    assert texts == [kept, "12345"]
    assert counted(runner) == {"calls": 2, "truncated": 1}


def test_calls_run_together_and_are_answered_in_order():
    barrier = threading.Barrier(2)

    def meet(name: str):
        barrier.wait(30)
        return name

    async def run():
        async with toolbox.runner(row()) as runner:
            assert await runner.call({"role": "assistant", "content": "Done."}) == []
            return await runner.call(turn(*[("meet", {"name": n}) for n in "abc"])), runner

    with box(meet, max_calls=2) as toolbox:
        messages, runner = asyncio.run(run())
    skipped = "Error: this call was not run. Only the first 2 calls of a turn are run."
    assert messages == [
        {"role": "tool", "tool_call_id": f"c{n}", "name": "meet", "content": content}
        for n, content in enumerate(["a", "b", skipped])
    ]
    assert counted(runner) == {"calls": 3, "skipped": 1}


def test_tool_cannot_change_the_conversation():
    def spoil(items):
        items.clear()

    async def run():
        async with toolbox.runner(row()) as runner:
            await runner.call(message)

    message = turn(("spoil", {"items": [1]}))
    with box(spoil) as toolbox:
        asyncio.run(run())
    assert message == turn(("spoil", {"items": [1]}))


def test_async_tool_keeps_its_loop_when_the_run_changes_its_own():
    loops = set()

    async def note():
        loops.add(asyncio.get_running_loop())

    with box(note) as toolbox:
        assert results(toolbox, "note") == results(toolbox, "note") == [""]
    assert len(loops) == 1


def test_row_selects_its_tools():
    async def run():
        async with toolbox.runner(row(extra_info={"tool_selection": ["add"]})) as runner:
            return await ask(runner, "search", ("add", '{"a": 1}'))

    def shown(selection):
        schemas = toolbox.schemas_for({"extra_info": {"tool_selection": selection}})
        return [schema["function"]["name"] for schema in schemas]

    with box([search, add]) as toolbox:
        assert shown(["add", "search"]) == ["add", "search"]
        assert shown(None) == shown([]) == ["search", "add"]
        assert asyncio.run(run()) == ["Error: there is no tool search. The tools are: add.", "2"]
        with pytest.raises(DataError, match=r"line 1.*names ad,.*Did you mean add"):
            toolbox.check([row(extra_info='{"tool_selection": ["ad"]}')])
        with pytest.raises(DataError, match="Make it a list"):
            shown("add")


def takes_a_lock(lock: threading.Thread): ...


def generates():
    yield 1


@pytest.mark.parametrize(
    ("use", "message"),
    [
        ([add, add], "two tools called add"),
        (lambda: 1, "Define it with def"),
        (takes_a_lock, "takes_a_lock gives no JSON schema"),
        (generates, "is a generator"),
        ("calculator", "file.py:name"),
        ("missing.yaml", "cannot be read"),
        ({"tool": []}, "names no tools"),
        (Point, "no public method"),
    ],
)
def test_bad_tools_are_refused_at_the_start(use, message):
    with pytest.raises(ConfigError, match=message), box(use):
        pass
