"""Tools that return images."""

import asyncio
import base64
import io
import json
import sys
from pathlib import Path

import pytest
from docs.pages import examples
from PIL import Image
from vision import picture

from baton.errors import AgentError, DataError
from baton.images import read_image
from baton.records import Prompt
from baton.tools import verl

from .rig import ask, box, counted, results, row

A, B = picture(0), picture(1)
A.save(_file := io.BytesIO(), "PNG")
PNG = _file.getvalue()
URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
NAMES = {A.tobytes(): "<A>", B.tobytes(): "<B>"}
PICTURED = Prompt(0, "a row", [{"role": "user", "content": []}], ())
PICTURED.content[0]["content"].append({"type": "image", "image": read_image(A, "")})


def no_strips(width, height):
    if width > 200 * height:
        raise DataError("too wide")


def seen(toolbox, *calls, prompt=None):
    """Each result for a model that takes images, with the name of each, and the counts."""

    def text(part):
        return part["text"] if "text" in part else NAMES[part["image"].open().tobytes()]

    async def main():
        async with toolbox.runner(prompt or row(), no_strips) as runner:
            contents = await ask(runner, *calls)
        texts = [each if isinstance(each, str) else "".join(map(text, each)) for each in contents]
        return texts, counted(runner)

    return asyncio.run(main())


def returning(value):
    def tool():
        return value

    return tool


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (A, "<A>"),
        (PNG, "<A>"),
        (["Before ", A, " and after ", B], "Before <A> and after <B>"),
        ((A, {"x": 1}), '<A>{"x": 1}'),
        ([{"type": "text", "text": "See "}, {"type": "image", "image": B}], "See <B>"),
        ({"crops": [B, A], "n": 2}, '{"crops": ["<B>", "<A>"], "n": 2}'),
        ({"a": B, (0, 1): A}, '{"a": "<B>", "(0, 1)": "<A>"}'),
        ([A, {"type": "video", "video": "a.mp4"}], "<A>[video left out]"),
        ({"type": "image"}, '{"type": "image"}'),
    ],
)
def test_image_stays_where_it_stands_or_is_marked(value, shown):
    with box(returning(value)) as toolbox:
        assert seen(toolbox, "tool") == ([shown], {"calls": 1})
        marked = shown.replace("<A>", "[image left out]").replace("<B>", "[image left out]")
        assert results(toolbox, "tool") == [marked]


def test_parts_that_only_name_images_are_data_to_a_model_of_text(tmp_path):
    B.save(path := tmp_path / "b.png")
    value = [{"type": "image_url", "image_url": {"url": URL}}, {"type": "image", "path": str(path)}]
    with box(returning(value), max_result_chars=9999) as toolbox:
        assert seen(toolbox, "tool")[0] == ["<A><B>"]
        assert results(toolbox, "tool") == [json.dumps(value)]


@pytest.mark.parametrize(
    ("lost", "shown"),
    [
        ("left", "<B>(truncated)...<A><B>f<A>ghi"),
        ("right", "<B>abc<A>d...(truncated)<B><A>"),
        ("middle", "<B>ab...(truncated)...<A><B><A>hi"),
    ],
)
def test_limit_cuts_only_the_text(lost, shown):
    tool = returning([B, "abc", A, "de", B, "f", A, "ghi"])
    with box(tool, max_result_chars=4, truncate=lost) as toolbox:
        assert seen(toolbox, "tool") == ([shown], {"calls": 1, "truncated": 1})


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (["Fine", A, PNG[:200]], "cannot be decoded"),
        (A.crop((0, 0, 0, 5)), "has no pixels"),
        (Image.new("RGB", (900, 2)), "too wide"),
        ([{"type": "image", "path": "/no/such.png"}], "such.png"),
    ],
)
def test_broken_image_is_the_tools_error(value, words):
    with box(returning(value)) as toolbox:
        [text], counts = seen(toolbox, "tool")
    assert text.startswith("Error: ") and words in text and counts == {"calls": 1, "errors": 1}


def test_class_gets_the_rows_images_and_may_draw_on_them():
    class Canvas:
        def __init__(self, images):
            [self._image] = images

        def look(self):
            return self._image

        def draw(self):
            self._image.paste(B)
            return self._image

    with box(Canvas) as toolbox:
        for _ in range(2):
            assert seen(toolbox, "look", "draw", prompt=PICTURED)[0] == ["<A>", "<B>"]


def test_example_of_the_docs(tmp_path, monkeypatch):
    [code] = [each.text for each in examples("docs/tools.md") if "class Viewer" in each.text]
    (tmp_path / "page.py").write_text(code)
    monkeypatch.setitem(NAMES, A.crop((1, 2, 9, 8)).tobytes(), "<part>")
    call = "zoom", {"left": 1, "top": 2, "right": 9, "bottom": 8}
    with box(f"{tmp_path}/page.py:Viewer") as toolbox:
        assert seen(toolbox, call, prompt=PICTURED)[0] == ["<part>The part that you asked for."]


def test_image_from_reset_is_not_dropped():
    class Game:
        def reset(self):
            return ["Start", A]

        def step(self):
            pass

    with box(Game) as toolbox, pytest.raises(AgentError, match="returned an image"):
        seen(toolbox, "step")


def test_verls_response_has_its_images_before_its_text():
    class Zoom(verl.BaseTool):
        def get_openai_tool_schema(self):
            function = {"name": "zoom", "description": ""}
            return verl.OpenAIFunctionToolSchema(type="function", function=function)

        async def execute(self, instance_id, parameters, agent_data):
            return verl.ToolResponse(text="Done", image=[B, *agent_data.image_data]), 0.5, {}

    with box(Zoom) as toolbox:
        assert seen(toolbox, "zoom", prompt=PICTURED)[0] == ["<B><A>Done"]


@pytest.mark.slow
def test_mcp_server_gives_images():
    server = {"command": sys.executable, "args": [str(Path(__file__).with_name("mcp_server.py"))]}
    with box(server) as toolbox:
        (whole, broken), counts = seen(toolbox, ("picture", {"digits": PNG.hex()}), "picture")
    assert (whole, counts) == ("<A>", {"calls": 2, "errors": 1}) and "is not a JPEG" in broken
