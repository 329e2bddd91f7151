"""Rollout workers on two nodes, of which only the head has the user's files and variables."""

import json
import shutil
import sys
from contextlib import suppress

import psutil
import pytest
import tiny
from cluster.harness import answer_in, can_isolate, wait_for
from cluster.results import assert_same_run, responses
from liveness import is_running

pytestmark = pytest.mark.cluster

KEY = "k3y-0f-the-dr1ver-alone"
VARIABLES = {"LOOKUP_API_KEY": KEY, "UNRELATED_API_KEY": "an0ther-k3y-of-the-dr1ver"}
LONG = ["rollout.group_size=16", "rollout.max_response_tokens=256", "data.shuffle=false"]
FILES = {
    "marks.py": """
import os
from pathlib import Path


def note(what):
    '''Leave a mark with this node's name, and give those of all nodes.'''
    folder, node = Path(os.environ["MARKS"]), Path(os.environ["RAY_TMPDIR"]).name
    (folder / f"{what}-{node}").touch()
    return node, {path.name for path in folder.iterdir()}
""",
    "lib/__init__.py": "",
    "lib/hashing.py": "from zlib import crc32\n\ndef number(text): return crc32(text.encode())\n",
    "scoring.py": """
import json
import time
from pathlib import Path

from marks import note

SCALE = json.loads((Path(__file__).parent / "lib/scale.json").read_text())


def score(response):
    from lib.hashing import number

    note("scored")
    return SCALE * number(response) / 2**32


def waiting(response, answer):
    '''The head ends the second step only once the second node has been killed.'''
    while answer >= "3" and (seen := note("waiting"))[0] == "a" and "killed" not in seen[1]:
        time.sleep(0.1)
    return score(response)
""",
    "lib/scale.json": "3",
    "agent.py": """
import os
import signal

from marks import note


async def play(chat, answer):
    for _ in range(2):
        await chat.generate(max_tokens=6)
        await chat.call_tools()
        node, marks = note("played")
        if node == "b" and answer >= "3" and "kill" in marks and "died-b" not in marks:
            note("died")
            os.kill(os.getpid(), signal.SIGKILL)
    if node == "b" and "UNRELATED" + "_API_KEY" in os.environ:
        raise RuntimeError("A variable that the code does not name has come along.")
""",
    "calls.py": """
from lib.hashing import number


def read(text):
    name = ["look_up", "double", "count"][number(text) % 3]
    return {"content": text, "tool_calls": [{"name": name, "arguments": {"n": len(text)}}]}
""",
    "my_tools.py": """
import os


def look_up(n: int) -> str:
    with open("table.txt") as file:
        return file.read()[n % 10] + os.environ["LOOKUP_API_KEY"][n % 3]
""",
    "table.txt": "abcdefghij",
    "counting.py": """
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse


class Count(BaseTool):
    async def execute(self, instance_id, parameters, **kwargs):
        return ToolResponse(text=str(parameters["n"] + self.config["more"])), 0.0, {}
""",
    "verl_tools.yaml": """
tools:
  - class_name: counting.Count
    config: {type: native, more: 7}
    tool_schema:
      type: function
      function:
        name: count
        description: Count.
        parameters: {type: object, properties: {n: {type: integer}}, required: [n]}
""",
    "server.py": """
import subprocess
import time

from lib.hashing import number
from mcp.server.mcpserver import MCPServer

server = MCPServer("doubling", log_level="CRITICAL")


@server.tool()
def double(n: int) -> int:
    return 2 * n + number("x") % 5


if __name__ == "__main__":
    subprocess.Popen(["sleep", "987"], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    server.run()
    time.sleep(987)  # it does not end with its input
""",
    "template.jinja": tiny.TEMPLATE.replace(":", "> "),
}
AGENTS = [
    "rollout.agent=agent.py:play",
    "rollout.max_response_tokens=100",
    "tools.use=[my_tools.py:look_up,verl_tools.yaml,mcp.json]",
    "tools.format=calls.py:read",
    "data.chat_template=template.jinja",
    "data.shuffle=false",
]


@pytest.fixture(scope="module", autouse=True)
def files(project):
    for name, text in FILES.items():
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(text)
    server = {"command": sys.executable, "args": [str(project / "server.py")]}
    (project / "mcp.json").write_text(json.dumps({"mcpServers": {"doubling": server}}))


@pytest.fixture
def marks(cluster):
    (folder := cluster.shared / "marks").mkdir()
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def options(project, marks):
    return {"cwd": project, "environment": VARIABLES | {"MARKS": str(marks)}}


@pytest.fixture(scope="module")
def local_runs():
    return {}


@pytest.fixture
def assert_is_local(cluster, train_command, options, local_runs):
    def check(out, *settings):
        if settings not in local_runs:
            command, local = train_command("reward.function=scoring.py:score", *settings)
            assert cluster.run(*command, **options)[0] == 0
            local_runs[settings] = local
        assert_same_run(out, local_runs[settings], cluster.shared / "model")

    return check


@pytest.fixture
def with_workers(cluster, train_command):
    def command(*settings):
        own = ["cluster.runtime=ray", f"cluster.address={cluster.address}"]
        own += ["cluster.rollout_workers=3", "reward.function=scoring.py:score"]
        given = {setting.partition("=")[0]: setting for setting in (*own, *settings)}
        return train_command(*given.values())

    return command


def names(marks):
    return {path.name for path in marks.iterdir()}


def steps(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def assert_nothing_is_left(cluster):
    def left():
        found = [path.name for path in cluster.second.folder.glob("baton-files-*")]
        for process in (*cluster.head.processes(), *cluster.second.processes()):
            with suppress(psutil.Error):
                line = " ".join(process.cmdline())
                words = ("/server.py", "sleep 987", "baton.rewards.calls", "reaper.py")
                found += [line] * (any(word in line for word in words) and is_running(process))
        return found

    with suppress(AssertionError):
        wait_for(lambda: not left(), "the workers' processes to end", 15)
    assert left() == [] == cluster.ask("leftovers")


def test_they_give_the_local_run_where_trainers_hold_every_cpu(
    cluster, with_workers, options, marks, assert_is_local
):
    command, out = with_workers("cluster.trainers=4")
    status, output = cluster.run(*command, **options)
    assert status == 0 and "3 rollout workers on 2 nodes" in output
    assert names(marks) == {"scored-a", "scored-b"}
    assert_nothing_is_left(cluster)
    assert_is_local(out)


@pytest.mark.parametrize("is_killed", [False, True], ids=["whole", "one is killed"])
def test_agents_and_tools_give_the_local_run(
    cluster, with_workers, options, marks, assert_is_local, is_killed
):
    if is_killed:
        (marks / "kill").touch()
    command, out = with_workers(*AGENTS)
    status, output = cluster.run(*command, **options)
    assert status == 0 and names(marks) >= {"played-a", "played-b"}
    assert ("died-b" in names(marks)) == ("played again" in output) == is_killed
    assert "trainers again" not in output and [line["step"] for line in steps(out)] == [1, 2]
    for line in steps(out):
        assert line["tools/calls"] == 2 and line["tools/errors"] == line["reward/failed"] == 0
    assert_nothing_is_left(cluster)
    assert_is_local(out, *AGENTS)
    logs = [p for m in (cluster.head, cluster.second) for p in m.folder.glob("ray/**/logs/**/*")]
    assert logs and not [p for p in logs if p.is_file() and KEY.encode() in p.read_bytes()]


def test_a_lost_node_of_workers_costs_the_sampling_of_one_step(
    cluster, second, with_workers, options, marks, assert_is_local
):
    waiting = ["reward.function=scoring.py:waiting", "reward.timeout_s=200", "train.steps=3"]
    command, out = with_workers(*LONG, *waiting)
    with cluster.start(*cluster.asking("train_on_the_head", command[4:]), **options) as run:

        def has_ended_both_steps_groups():
            assert run.poll() is None
            return run.output.read_text().count("Stored on the second node") == 4

        wait_for(has_ended_both_steps_groups, "the second node's groups", 200)
        second.kill()
        (marks / "killed").touch()
        status, output = run.wait(200), run.output.read_text()
    assert status == 0 and output.count("Step 2 is sampled again") == 1
    assert "trainers again" not in output and [line["step"] for line in steps(out)] == [1, 2, 3]
    assert_is_local(out, *LONG, "train.steps=3")
    # Tokens stay on the node that made them, even so few that Ray would send them to the driver.
    stored = answer_in(output)
    assert min(tokens for tokens, is_on_head, _ in stored if not is_on_head) < 4000
    assert all(holders == [is_on_head] for _, is_on_head, holders in stored)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import of_the_head", "No module named 'of_the_head'"),
        ("def table(): return open('{table}').read()", "table.txt, which this node lacks"),
    ],
    ids=["package", "file"],
)
def test_what_cannot_travel_is_one_error_at_the_start(
    cluster, project, with_workers, options, source, cause
):
    if not can_isolate():
        pytest.skip("needs mount namespaces")
    (cluster.head.site / "of_the_head-1.dist-info").mkdir(exist_ok=True)
    (cluster.head.site / "of_the_head.py").touch()
    reward = "\ndef score(response): return len(response) if response else len(table())"
    (project / "needy.py").write_text(source.format(table=project / "table.txt") + reward)
    command, out = with_workers("reward.function=needy.py:score")
    status, output = cluster.run(*command, **options)
    [error] = output.split("error: ")[1:]
    assert status == 2 and cluster.second.ip in error and cause in error
    assert "remove cluster.rollout_workers" in error and not (out / "rollouts").exists()
    assert_nothing_is_left(cluster)


def test_by_default_a_users_reward_stays_on_the_drivers_node(
    cluster, with_workers, options, marks, assert_is_local
):
    command, out = with_workers("cluster.rollout_workers=null", "reward.workers=null")
    status, output = cluster.run(*cluster.asking("train_on_the_head", command[4:], 8), **options)
    assert status == 0 and "1 rollout worker on the driver's node" in output
    assert names(marks) == {"scored-a"} and len(answer_in(output)) > 0
    assert_is_local(out)


def test_by_default_a_node_that_cannot_load_one_goes_without(cluster, with_workers, options):
    if not can_isolate():
        pytest.skip("needs mount namespaces")
    model = shutil.copytree(cluster.shared / "model", cluster.private / "unshared")
    built_in = ["reward.function=exact", f"model.path={model}"]
    command, out = with_workers("cluster.rollout_workers=null", *built_in)
    status, output = cluster.run(*cluster.asking("train_on_the_head", command[4:], 8), **options)
    assert status == 0 and "2 rollout workers on 2 nodes" in output
    assert "goes on without 1 of its 2 rollout workers" in output
    assert len(responses(out)) == 24 and all(is_on_head for _, is_on_head, _ in answer_in(output))
