"""How many rollout workers a run gets, where, and what they are given. No cluster is started."""

import os
import shutil
import sys
import time
from collections import Counter
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import injection
import pytest
from rewards.judges import by_length, serving

from baton.cli.summary import summarise
from baton.controller.resources import Node
from baton.errors import ConfigError
from baton.rewards.judge import Rubric
from baton.support.callables import load_callable
from baton.workers.rollout_nodes import RolloutNodes, evenly
from baton.workers.surroundings import Surroundings
from baton.workers.user_needs import UserNeeds

# A step of 2**26 tokens, which has work for 32.
LARGE = {
    "data.train": [{"prompt": f"Say {n}.", "answer": str(n)} for n in range(64)],
    "train.prompts_per_step": 64,
    "rollout.group_size": 1024,
    "rollout.max_response_tokens": 1024,
    "reward.function": "exact",
    "reward.workers": None,
    "cluster.runtime": "ray",
}
JUDGE = {"reward.function": None, "judge.model": "m", "judge.url": "http://judge.invalid/v1"}
SOURCE = """
def score(response):
    return len(response)

def later(response):
    import torch

def wrapped(response):
    import peft

async def agent(chat):
    await chat.generate()

def tool(n: int):
    return n
"""


def nodes(**cores):
    sizes = {name: {"CPU": count, "memory": 2**40} for name, count in cores.items()}
    return [Node(id=name, address=name, total=size, free={}) for name, size in sizes.items()]


@pytest.fixture
def loop_of(base, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(SOURCE)
    (tmp_path / "indirect.py").write_text(f"import sys\nsys.modules['ja' + 'x'] = sys\n{SOURCE}")
    monkeypatch.chdir(tmp_path)
    return lambda settings: injection.plan_of(base | LARGE | settings)


@pytest.mark.parametrize(
    ("settings", "counts", "line"),
    [
        ({}, {"own": 8, "other": 24}, "up to 32 rollout workers on all nodes"),
        ({"rollout.group_size": 16}, {}, None),
        ({"cluster.runtime": "local"}, {}, None),
        ({"cluster.rollout_workers": 0}, {}, None),
        ({"reward.function": "mine.py:score"}, {"own": 8}, "on the driver's node"),
        (JUDGE, {"own": 4}, "up to 4 rollout workers on the driver's node"),
        ({"reward.workers": 0}, {}, "reward.workers is 0"),
        ({"reward.function": "mine.py:score", "reward.workers": 1}, {}, "copies of your reward"),
        ({"reward.function": "mine.py:later"}, {}, "may load a model"),
        ({"reward.function": "mine.py:wrapped"}, {}, "may load a model"),
        ({"reward.function": "indirect.py:score"}, {}, "may load a model"),
        ({"rollout.agent": "mine.py:agent"}, {}, "your agent may share state"),
        ({"tools.use": "mine.py:tool"}, {}, "has work for cluster.rollout_workers=32"),
        (
            {"rollout.agent": "mine.py:agent", "cluster.rollout_workers": 60},
            {"own": 15, "other": 45},
            "60 rollout workers on all nodes",
        ),
        (JUDGE | {"cluster.rollout_workers": 4}, {"own": 1, "other": 3}, "on all nodes"),
        *(
            (JUDGE | {"judge.url": url, "cluster.rollout_workers": 4}, {"own": 4}, "driver's node")
            for url in ("http://localhost:8000/v1", "http://127.0.0.2/v1", "http://[::1]/v1")
        ),
    ],
)
def test_count_and_places(loop_of, settings, counts, line):
    loop = loop_of(settings)
    chosen = RolloutNodes(loop.plan).choose(nodes(own=32, other=96, idle=0), "own")
    assert Counter(node.id for node in chosen) == counts
    said = summarise(loop, injection.preview(loop)).get("play")
    assert line in said if line else said is None


def test_default_is_bounded_by_cores_and_memory(loop_of):
    rules = RolloutNodes(loop_of({"reward.function": "mine.py:score"}).plan)
    small = Node(id="own", address="", total={"CPU": 64, "memory": 9 * 2**30}, free={})
    clusters = [nodes(own=2), nodes(own=12), [small], nodes(own=0, other=64)]
    assert [len(rules.choose(each, "own")) for each in clusters] == [1, 3, 2, 0]


def test_default_suits_the_samplers_where_that_costs_few_workers():
    cases = {(20, 8): 16, (20, 1024): 16, (32, 48): 24, (6, 7): 6, (5, 1): 5, (0, 4): 0}
    assert {case: evenly(*case) for case in cases} == cases


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"cluster.runtime": "local"}, "one process"), (JUDGE, "16 requests of judge.concurrency")],
)
def test_count_that_cannot_work_is_refused(base, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        injection.loaded_config(base | LARGE | {"cluster.rollout_workers": 17} | settings)


def test_judges_concurrency_holds_for_all_workers_together(run, monkeypatch):
    injection.run_ray_layouts_in_process(monkeypatch)
    with serving(monkeypatch) as server:
        server.answer = lambda asked: time.sleep(0.1) or by_length(asked)
        settings = {"cluster.runtime": "ray", "cluster.rollout_workers": 2, "train.steps": 1}
        run(JUDGE | settings | {"judge.url": server.url, "judge.concurrency": 3})
    assert len(server.asked) == 8 and 1 < server.most_busy <= 3


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working directory, in a process whose changes are undone."""
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", [str(folder), *sys.path])
    with patch.dict(os.environ):
        yield folder
    for name in ("passed", "lazily", "linked_helper"):
        sys.modules.pop(name, None)


def elsewhere(base, settings):
    return Surroundings.elsewhere(UserNeeds(injection.loaded_config(base | settings), []))


@pytest.mark.parametrize("node_has", ["nothing", "older files", "the same files"])
def test_files_travel_unless_the_node_has_them(base, project, tmp_path, node_has):
    (real := tmp_path / "real").mkdir()
    (real / "target.py").write_text("from linked_helper import score")
    (real / "linked_helper.py").write_text("def score(response): return len(open('a.txt').read())")
    (project / "linked.py").symlink_to(real / "target.py")
    (project / "passed.py").write_text("def score(response):\n import lazily\n return lazily.N")
    files = {"lazily.py": "N = 7", "a.txt": "four", "rubric.txt": "{{ rule }}", "other.py": ""}
    for name, text in files.items():
        (project / name).write_text(text)
    functions = ["linked.py:score", import_module("passed").score]
    found = elsewhere(base, JUDGE | {"reward.function": functions, "judge.prompt": "rubric.txt"})
    del sys.modules["passed"]
    os.chdir("/")
    if node_has == "nothing":
        shutil.rmtree(project), shutil.rmtree(real)
    elif node_has == "older files":
        (project / "lazily.py").write_text("N = 0")
    with ExitStack() as stack:
        found.enter(stack)
        here = Path.cwd()
        assert load_callable(f"{project}/linked.py:score", "")("") == 4
        assert import_module("passed").score("") == 7
        assert Rubric(str(project / "rubric.txt")).names == {"rule"}
        assert (here == project) == (here / "other.py").exists() == (node_has == "the same files")
    assert here.exists() == (here == project)


def test_node_must_have_late_imports_and_the_same_grader(base, project, tmp_path):
    (record := tmp_path / "site/sympy-0.1.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Name: sympy\nVersion: 0.1\n")
    (tmp_path / "site/installed.py").touch()
    (project / "reward.py").write_text("def score(response):\n import installed, never_there")
    sys.path.insert(0, str(record.parent))
    own, math = (elsewhere(base, {"reward.function": each}) for each in ("reward.py:score", "math"))
    own.check_packages(), math.check_packages()
    del sys.path[0]
    with pytest.raises(ConfigError, match="imports installed, which this node lacks"):
        own.check_packages()
    with pytest.raises(ConfigError, match=r"sympy, of which the driver has 0\.1 and this node 1"):
        math.check_packages()


def test_variables_that_a_worker_gets(base, project):
    source = (
        "import os, openai\ndef score(response): openai.f(os.getenv('MINE'), os.getenv('HOME'))"
    )
    (project / "reward.py").write_text(source)
    travelling = {"MINE", "OPENAI_BASE_URL", "JUDGE_KEY"}
    never = {"RAY_AUTH_TOKEN", "RANK", "MASTER_ADDR", "CUDA_VISIBLE_DEVICES"}
    os.environ.update(dict.fromkeys([*travelling, *never, "OTHER_KEY", "HOME"], "secret-value"))
    settings = JUDGE | {"reward.function": "reward.py:score", "judge.key_env": "JUDGE_KEY"}
    away, beside = elsewhere(base, settings), Surroundings.on_drivers_node()
    assert {name for name, value in away.variables.items() if value == "secret-value"} == travelling
    assert "secret-value" not in repr([away, beside])

    os.environ.update(dict.fromkeys([*travelling, *never, "OF_RAYS_SHELL"], "the node's"))
    os.chdir("/")
    beside.enter(ExitStack())
    assert Path.cwd() == project and {os.environ[name] for name in travelling} == {"secret-value"}
    left = {name for name, value in os.environ.items() if value == "the node's"}
    assert left == {"RAY_AUTH_TOKEN", "CUDA_VISIBLE_DEVICES"}
