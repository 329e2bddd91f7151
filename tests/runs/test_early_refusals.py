"""What would waste a run, or lose its results, is refused before any weights load."""

import sys
from functools import partial

import injection
import pytest
import tiny
from typer.testing import CliRunner

from baton.errors import ConfigError


@pytest.fixture
def refused(run, monkeypatch):
    loads = injection.record_model_loads(monkeypatch)

    def refused(settings, message):
        with pytest.raises(ConfigError, match=message):
            run(settings)
        assert not loads

    return refused


async def rarely_rewards(chat, word="never said"):
    if word in (await chat.generate()).text:
        chat.reward(-1)


class Sides:
    def __call__(self, endpoint):
        endpoint.as_role("x")


@pytest.mark.parametrize(
    ("agent", "key", "name", "call"),
    [
        (rarely_rewards, "advantage", "gdpo", "chat.reward"),
        (partial(rarely_rewards, word="nor this"), "loss", "geo_mean", "chat.reward"),
        (Sides(), "advantage", "gdpo", "endpoint.as_role"),
    ],
)
def test_method_that_would_lose_credit_by_turn(refused, agent, key, name, call):
    refused({"rollout.agent": agent, f"algorithm.{key}": name}, f"calls {call}, but the .*{name}")


def test_agent_with_one_reward_takes_those_methods(run):
    async def agent(chat):
        """It never calls chat.reward(1)."""
        return len((await chat.generate()).text)

    method = {"algorithm.advantage": "gdpo", "algorithm.loss": "geo_mean"}
    assert len(run(method | {"rollout.agent": agent}).metrics) == 2


def test_tools_whose_calls_no_format_reads(refused, run, tmp_path):
    def add(a: int, b: int) -> int:
        return a + b

    path = tiny.save(tmp_path / "model")
    tiny.tokenizer(
        "{{ tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
        "{{ c.function.name }}({{ c.function.arguments }}){% endfor %}{{ eos_token }}{% endfor %}"
    ).save_pretrained(path)
    settings = {"model.path": path, "tools.use": add, "train.steps": 1}
    refused(settings, "no format that baton reads. Set tools.format")
    assert len(run(settings | {"tools.format": "hermes"}).metrics) == 1


@pytest.mark.parametrize("key", ["output_dir", "checkpoint.dir"])
def test_checkpoints_in_a_ray_jobs_working_copy(refused, tmp_path, monkeypatch, key):
    copy = tmp_path / "session_1/runtime_resources/working_dir_files/_ray_pkg_029f88d5"
    copy.mkdir(parents=True)
    monkeypatch.chdir(copy)
    refused({key: "runs/first"}, f"Ray job's temporary copy.*Set {key} to an absolute path")


def test_name_of_a_file_as_the_system_prompt(model_path):
    keys = [f"model.path={model_path}", "data.train=x.csv", "reward.function=exact"]
    done = CliRunner().invoke(injection.command_app(), ["train", *keys, "data.system_prompt=s.txt"])
    assert done.exit_code == 2 and "data.system_prompt=$(cat s.txt)" in done.output


def test_run_folder_in_place_of_its_config(tmp_path):
    (tmp_path / "config.yaml").touch()
    done = CliRunner().invoke(injection.command_app(), ["eval", str(tmp_path)])
    assert done.exit_code == 2 and str(tmp_path / "config.yaml") in done.output


def test_dry_run_says_that_ray_is_missing(model_path, tmp_path, monkeypatch):
    (file := tmp_path / "rows.csv").write_text("question,answer\n1 + 1?,2\n")
    monkeypatch.setitem(sys.modules, "ray", None)
    keys = [f"model.path={model_path}", f"data.train={file}", "reward.function=exact"]
    keys += ["reward.workers=0", "cluster.runtime=ray", f"output_dir={tmp_path}/run", "--dry-run"]
    done = CliRunner().invoke(injection.command_app(), ["train", *keys])
    assert done.exit_code == 0 and "needs Ray, which is missing. Run: " in done.output
