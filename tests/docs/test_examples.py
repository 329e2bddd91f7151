"""Every example of the README and of docs/ is taken from its page, and run on a tiny model.

A page's examples run in their order, in one folder (see conftest.py). A block whose first line is
`# name.py` is written to that file, which a command on the page must then use. Whatever cannot
simply run as it is written needs a row in one of the tables below.
"""

import re
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import injection
import pytest
import tiny
import torch
import vision
import yaml
from rewards.judges import serving

import baton
from baton.tools.mcp_config import read_server

from . import ways
from .pages import PAGES, ROOT, examples


def printing(expected, way=ways.run):
    def check(example):
        assert expected in way(example)

    return check


def checkpoint_script(example):
    """Started again, it has nothing left to do."""
    for expected in (1000, 0):
        model, steps = torch.nn.Linear(2, 2), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        ways.run(
            example,
            model=model,
            optimizer=optimizer,
            scheduler=torch.optim.lr_scheduler.ConstantLR(optimizer),
            tokenizer=tiny.tokenizer(),
            kl_controller=torch.nn.Linear(1, 1),
            train_one_step=partial(steps.append, None),
        )
        assert len(steps) == expected


def judged(example):
    with pytest.MonkeyPatch.context() as patches, serving(patches) as judge:
        settings = yaml.safe_load(example.text)
        settings["judge"]["url"] = judge.url
        ways.command("train", ways.over_run_yaml(settings))
        assert judge.asked


def tracker(example):
    name = f"{ways.saved(example)}:track"
    assert "\n1 0." in ways.command("train", "run.yaml", f"tracking.backends={name}")


def rows_for(command):
    def way(example):
        ways.command(command, "model.path=runs/sums/model", f"data.train={ways.saved(example)}")

    return way


def pictured_rows(example):
    Path("pictures").mkdir()
    for seed, name in enumerate(["pictures/7.png", "a.jpg", "b.jpg"]):
        vision.picture(seed).save(name)
    model, rows = vision.save(Path("seeing"), "qwen2_5_vl"), ways.saved(example)
    settings = (f"model.path={model}", f"data.train={rows}", "output_dir=runs/seeing")
    assert "3 different, in 3 of" in ways.command("train", "run.yaml", *settings)


def exported(example):
    """From a checkpoint of baton's at that path. Those of verl have tests of their own."""
    shutil.copytree("runs/sums/checkpoints/global_step_1", example.arguments[1])
    ways.run(example)


def from_adapter(example):
    shutil.rmtree("runs/first")  # of an earlier example, which has no adapter
    baton.train(
        yaml.safe_load(Path("run.yaml").read_text())
        | {"model.lora_rank": 2, "output_dir": "runs/first"}
    )
    ways.run(example)


def with_more(*arguments):
    return lambda example: ways.run(example, *arguments)


def ray_job(example):
    ways.load(as_command(example, yaml.safe_load(example.text)["spec"]["entrypoint"]))


def as_command(example, text):
    return replace(example, kind="command", text=text.replace("/data/", ""))


def mcp_servers(example):
    config = injection.loaded_config(ways.over_run_yaml(yaml.safe_load(example.text)))
    servers = [read_server(item, "") for item in config.tools.use if isinstance(item, dict)]
    assert len(servers) == 2


def left_to(path):
    def check(example):
        assert example.page in (ROOT / path).read_text()

    return check


SMALL_VERL = (
    "actor_rollout_ref.rollout.name=hf data.train_batch_size=2 data.max_response_length=8 "
    "data.max_prompt_length=64 actor_rollout_ref.actor.ppo_mini_batch_size=2 "
    "trainer.total_epochs=1 trainer.logger=console"
)
PLANNER, TOOLS = left_to("tests/runs/test_planner.py"), left_to("tests/docs/test_tools_page.py")
# Each table goes by the page's name, or "" for any, and a piece of the example. The first row wins.
ADAPTED = {
    ("", "[CONFIG.yaml]"): ways.usage,
    ("checkpoints", "CHECKPOINT OUT"): ways.usage,
    ("algorithms", "updates_per_step=4"): with_more("data.train=[sums.jsonl,sums.csv]"),
    ("checkpoint-manager", "train_one_step"): checkpoint_script,
    ("controller", "Doubler"): printing("[0, 2, 4, 6, 8]"),
    ("verl", "global_step_300"): exported,
    ("large-models", "plan.yaml"): PLANNER,
    ("large-models", "device_gb"): PLANNER,
    ("training", "model/adapter"): from_adapter,
    ("rewards", "judge:"): judged,
    ("", "examples/sentiment"): with_more("train.steps=1"),
    ("data", "How many circles?"): pictured_rows,
    ("sft", '"messages"'): rows_for("sft"),
    ("dpo", '"chosen"'): rows_for("dpo"),
    ("tools", "reward.function=math"): with_more("reward.workers=0"),  # they would each load sympy
    ("tools", "class Guessing"): TOOLS,
    ("tools", "class Viewer"): left_to("tests/tools/test_images.py"),
    ("agents", "async def closer"): left_to("tests/agents/test_images.py"),
    ("tools", "SANDBOX_URL"): TOOLS,
    ("tracking", "def track"): tracker,
    ("", "baton verl"): with_more(*SMALL_VERL.split()),
}
# `make test` loads these, and `make test-cluster` runs them, on fewer workers.
ON_RAY = {
    ("controller", "RayWorkerGroup"): printing("[203, 203]", ways.in_own_process),
    ("cluster", "cluster.trainers=4"): with_more("cluster.trainers=2"),
    ("samplers", "cluster.samplers=6"): with_more("cluster.trainers=1", "cluster.samplers=1"),
}
NOT_RUN = {
    ("environments", "baton train"): (ways.load, "tests/environments runs each kind"),
    ("", "examples/code"): (ways.load, "needs a sandbox; tests/runs/test_code.py trains with one"),
    ("algorithms", "algorithm.teacher="): (ways.load, "tests/runs/test_distillation.py has some"),
    ("cluster", "kind: RayJob"): (ray_job, "needs Kubernetes"),
    ("cluster", "cluster.trainers=16"): (ways.load, "needs several nodes"),
    ("", "baton doctor"): (ways.load, "tests/runs/test_doctor.py and tests/cluster run it"),
    ("large-models", "cluster.trainers=32"): (ways.load, "needs 32 devices"),
    ("samplers", "rollout.engine=vllm"): (ways.load, "needs vLLM, as in `make test-vllm`"),
    ("tools", "mcpServers"): (mcp_servers, "needs those servers"),
    ("tracking", "wandb"): (ways.load, "tests/runs/test_trackers.py runs each tracker"),
}


def matches(key, example):
    return key[0] in ("", Path(example.page).stem) and key[1] in example.text


def row(table, example):
    return next((value for key, value in table.items() if matches(key, example)), None)


def way_of(example):
    if way := row(ADAPTED, example):
        return way
    if row(ON_RAY, example):
        return ways.load
    if listed := row(NOT_RUN, example):
        return listed[0]
    assert "cluster.runtime=ray" not in example.text, f"{example} needs a row in ON_RAY or NOT_RUN."
    return ways.run


EXAMPLES = [example for page in PAGES for example in examples(page)]


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize("page", sorted({example.page for example in EXAMPLES}))
def test_examples_work(page):
    for example in examples(page):
        try:
            way_of(example)(example)
        except Exception as error:
            error.add_note(f"In {example}:\n{example.text}")
            raise


@pytest.mark.cluster
@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize("example", [e for e in EXAMPLES if row(ON_RAY, e)], ids=str)
def test_examples_work_on_ray(example):
    row(ON_RAY, example)(example)


def test_every_file_of_a_page_is_used_by_a_command_that_runs():
    for example in filter(lambda example: example.file, EXAMPLES):
        commands = [e for e in examples(example.page) if e.kind == "command"]
        users = [e for e in commands if re.search(rf"[ =]{example.file}", e.text)]
        assert any(e.line > example.line and way_of(e) is ways.run for e in users), str(example)


def test_every_row_has_its_example():
    keys = [*ADAPTED, *ON_RAY, *NOT_RUN]
    assert [key for key in keys if not any(matches(key, e) for e in EXAMPLES)] == []


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("command", "baton train run.yaml optim.rate=1"),
        ("command", "baton train run.yaml critic.lr=1 --dry-run"),
        ("command", "baton train run.yaml cluster.runtime=ray"),
        ("python", "def never_called():\n    pass\n"),
        ("toml", "a = 1"),
    ],
)
def test_a_wrong_or_unaccounted_example_fails(kind, text):
    example = replace(EXAMPLES[0], kind=kind, text=text)
    with pytest.raises(AssertionError):
        way_of(example)(example)
