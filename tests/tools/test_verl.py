"""Files written for verl load unchanged."""

import asyncio
import importlib.util
import sys

import pytest

from baton.errors import AgentError, ConfigError, DataError

from .rig import ask, box, episode, eventually, results, row

CLASSES = """
import asyncio
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import OpenAIFunctionToolSchema, ToolResponse
from verl.utils.rollout_trace import rollout_trace_op

LIVE, EVENTS = {}, []

class Check(BaseTool):
    async def create(self, instance_id=None, **kwargs):
        truth = kwargs["create_kwargs"]["ground_truth"]
        instance_id, response = await super().create(instance_id)
        LIVE[instance_id] = truth
        EVENTS.append("create")
        return instance_id, response

    @rollout_trace_op
    async def execute(self, instance_id, parameters, **kwargs):
        EVENTS.append("execute")
        if parameters["answer"] == "hang":
            await asyncio.sleep(1000)
        state = kwargs["agent_data"].extra_fields
        state["tries"] = state.get("tries", 0) + 1
        is_right = parameters["answer"] == LIVE[instance_id]
        text = f"{self.config['prefix']} try {state['tries']}"
        return ToolResponse(text=text), 1.0 if is_right else -0.5, {"right": is_right, "note": "x"}

    async def release(self, instance_id, **kwargs):
        await asyncio.sleep(0.01)
        del LIVE[instance_id]

class Old(BaseTool):
    def get_openai_tool_schema(self):
        function = {"name": "old", "description": "As in verl 0.4."}
        return OpenAIFunctionToolSchema(type="function", function=function)

    async def create(self, instance_id=None, ground_truth=None):
        return f"id-{ground_truth}"

    async def execute(self, instance_id, parameters):
        return instance_id, 0.25, {}
"""
YAML = """
tools:
  - class_name: "my_verl_tools.Check"
    config:
      type: native
      prefix: ${oc.env:CHECK_PREFIX,'checked:'}
    tool_schema:
      type: "function"
      function:
        name: "check"
        description: "Check an answer."
        parameters:
          type: "object"
          properties:
            answer: {type: "string", description: "The answer."}
          required: ["answer"]
  - class_name: my_verl_tools.Old
    config: {type: native}
"""
FUNCTIONS = '''
from verl.tools.function_tool import function_tool
from verl.tools.schemas import ToolResponse

@function_tool
def weather(city: str, days: list[int]) -> dict:
    """Get the weather.

    Args:
        city: Where.
        days: When.
    """
    return {"city": city, "days": days}

@function_tool("grade")
async def _grade(score: float):
    """Grade.

    Args:
        score: How well.
    """
    return ToolResponse(text="graded", image=["a picture"]), score

@function_tool(schema={"type": "function", "function": {"name": "own", "description": "Its own."}})
def own(**anything):
    return [anything]

def helper(): ...
'''
TRUTH = {"create_kwargs": {"ground_truth": "42"}}
ROW = row(extra_info={"tools_kwargs": {"check": TRUTH, "old": TRUTH, "other": None}})


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    for name, text in {
        "my_verl_tools.py": CLASSES,
        "tools.yaml": YAML,
        "fns.py": FUNCTIONS,
    }.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("my_verl_tools", None)
    sys.modules.pop("verl.tools.function_tool", None)  # a real verl keeps every name it has seen


def test_yaml_and_classes(monkeypatch):
    async def play():
        async with toolbox.runner(ROW) as runner:
            texts = await ask(runner, ("check", {"answer": "1"}))
            return texts + await ask(runner, ("check", {"answer": "42"}), "old"), runner

    with box("tools.yaml") as toolbox:
        check, old = toolbox.schemas_for({})
        assert check["function"]["parameters"]["required"] == ["answer"]
        assert old["function"] == {"name": "old", "description": "As in verl 0.4."}
        for _ in range(2):
            texts, runner = asyncio.run(play())
            assert texts == ["checked: try 1", "checked: try 2", "id-42"]
            assert runner.rewards == [-0.5, 1.0, 0.25]
            assert runner.counts["check/right"] == 1
    monkeypatch.setenv("CHECK_PREFIX", "seen:")
    with box("tools.yaml") as toolbox:
        assert results(toolbox, ("check", {"answer": "1"}), prompt=ROW) == ["seen: try 1"]


def test_creates_equal_releases_after_errors_time_outs_and_cancellation():
    async def cancel():
        task = asyncio.create_task(episode(toolbox, ("check", {"answer": "hang"}), prompt=ROW))
        await asyncio.to_thread(eventually, lambda: module.EVENTS.count("execute") == 3)
        task.cancel()
        await asyncio.wait([task])

    with box("tools.yaml", timeout_s=0.5) as toolbox:
        module = sys.modules["my_verl_tools"]
        assert results(toolbox, "check", ("check", {"answer": "hang"}), prompt=ROW) == [
            "Error: KeyError: 'answer'",
            "Error: the tool gave no result within 0.5 s.",
        ]
        asyncio.run(cancel())
        assert (module.EVENTS.count("create"), module.LIVE) == (3, {})


def test_row_that_cannot_start_a_tool_is_not_the_models_fault():
    with box("tools.yaml") as toolbox:
        with pytest.raises(AgentError, match=r"could not start.*ground_truth"):
            results(toolbox, ("check", {"answer": "1"}))
        with pytest.raises(DataError, match=r"has no extra_info\.tools_kwargs"):
            toolbox.check([row(extra_info={"need_tools_kwargs": True})])
        with pytest.raises(DataError, match=r"tools_kwargs\.check is 'x'"):
            toolbox.check([row(extra_info={"tools_kwargs": {"check": "x"}})])


def test_marked_functions():
    for _ in range(2):  # the second time, the file is loaded already
        with box("fns.py") as toolbox:
            schemas = {s["function"]["name"]: s["function"] for s in toolbox.schemas_for({})}
            assert list(schemas) == ["grade", "own", "weather"]
            days = schemas["weather"]["parameters"]["properties"]["days"]
            assert days == {"type": "array", "description": "When."}  # verl drops `items`
            calls = [("weather", {"city": "Å", "days": ["1"]}), ("grade", {"score": 0.5})]
            texts, runner = asyncio.run(episode(toolbox, *calls, ("own", {"k": 1})))
        assert texts == ['{"city": "Å", "days": [1]}', "[image left out]graded", "[{'k': 1}]"]
        assert runner.rewards == [0.0, 0.5, 0.0]


def test_one_verl_tool_can_be_named():
    with box(["fns.py:_grade", "my_verl_tools:Old"]) as toolbox:
        _, runner = asyncio.run(episode(toolbox, ("grade", {"score": 1}), "old"))
    assert runner.rewards == [1.0, 0.25]


def test_stand_ins_do_not_outlast_the_run():
    is_installed = importlib.util.find_spec("verl") is not None
    with box("fns.py"):
        pass
    assert (importlib.util.find_spec("verl") is not None) == is_installed


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("tool_schema:", "tools_schema:", "tool 1 has the unknown key.*Did you mean tool_schema"),
        ('description: "Check an answer."', "", "tool_schema.function.description: Field required"),
        ("my_verl_tools.Old", "my_verl_tools.Odl", "has no Odl. Did you mean Old"),
        ("my_verl_tools.Old", "my_verl_tools.Check", "could not be made as a verl tool"),
        ("my_verl_tools.Old", "verl.tools.gsm8k_tool.Gsm8kTool", "none of verl's own tools"),
        ("{type: native}", "{type: mcp}", "mcpServers"),
        (",'checked:'", "", "CHECK_PREFIX, which is not set"),
        ("oc.env:", "other.", "is filled in"),
        ("tools:\n", "tools: [\n", "not valid YAML"),
    ],
)
def test_bad_yaml_says_what_is_wrong(tmp_path, old, new, message):
    (tmp_path / "tools.yaml").write_text(YAML.replace(old, new))
    with pytest.raises(ConfigError, match=message), box("tools.yaml"):
        pass


def test_file_without_marks_lists_what_it_has():
    with (
        pytest.raises(ConfigError, match=r"py:NAME. It defines: Check, Old"),
        box("my_verl_tools.py"),
    ):
        pass


def test_run_without_verls_tools_imports_nothing_for_them(monkeypatch):
    def plain():
        return "fine"

    for name in ("verl", "baton.tools.verl"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.delattr("baton.tools.verl", raising=False)
    with box(plain) as toolbox:
        assert results(toolbox, "plain") == ["fine"]
    assert "baton.tools.verl" not in sys.modules
