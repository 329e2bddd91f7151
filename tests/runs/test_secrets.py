"""No secret reaches a file of a run, or its terminal."""

import logging

import pytest
import tiny
from typer.testing import CliRunner

from baton import BatonError
from baton.cli.commands import app

KEY, OTHER, FROM_ENV = "open-sesame-please", "another-way-in", "from-the-environment"
REWARD = """
import os, zlib

def score(response, api_key, service):
    assert "redacted" not in api_key + service
    if (number := zlib.crc32(response.encode())) % 4 == 0:
        raise ValueError(f"{api_key} and {os.environ['GRADER_TOKEN']} are refused by {service}")
    return number / 2**32
"""


def holders(folder, *secrets):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return [path for path in files if any(s.encode() in path.read_bytes() for s in secrets)]


def test_run_resumes_without_having_kept_its_secrets(model_path, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRADER_TOKEN", FROM_ENV)
    (tmp_path / "reward.py").write_text(REWARD)
    (tmp_path / "rows.csv").write_text("prompt\nSay 1.\nSay 2.\n")
    caplog.set_level(logging.INFO)

    def train(arguments, status=0):
        done = CliRunner().invoke(app, ["train", *arguments.split()])
        assert done.exit_code == status, done.output
        assert not any(secret in done.output + caplog.text for secret in (KEY, OTHER, FROM_ENV))
        return done.output

    def secrets(key):
        return f" reward.kwargs.api_key={key} reward.kwargs.service=https://me:{key}@host"

    command = f"model.path={model_path} data.train=rows.csv reward.function=reward.py:score "
    command += "reward.workers=0 reward.max_failure_rate=0.9 rollout.max_response_tokens=4 "
    command += "output_dir=run"
    assert "<redacted> and <redacted> are refused" in train(command + secrets(KEY))
    assert "<redacted> are refused" in (tmp_path / "run/rollouts/step_1.jsonl").read_text()
    resumed = train(command + secrets(OTHER) + " train.steps=2")
    assert "Resuming after step 1" in resumed and "reward.kwargs was" not in resumed
    refused = train("run/config.yaml train.steps=3", status=2)
    assert "reward.kwargs.api_key, reward.kwargs.service have <redacted>" in refused
    assert "step 3/3" in train("run/config.yaml train.steps=3" + secrets(KEY))
    assert holders(tmp_path / "run", KEY, OTHER, FROM_ENV) == []


def test_tools_error_does_not_tell_the_model_a_secret(run, monkeypatch, capsys):
    monkeypatch.setenv("SEARCH_API_KEY", FROM_ENV)

    def search() -> str:
        """Look it up."""
        raise ValueError(f"401 for {FROM_ENV}")

    async def asks(chat):
        await chat.generate(max_tokens=2)
        call = {"id": "1", "type": "function", "function": {"name": "search", "arguments": {}}}
        chat.add({"role": "assistant", "content": "", "tool_calls": [call]})
        await chat.call_tools()
        await chat.generate(max_tokens=2)

    template = "{{ tools }}" + tiny.TEMPLATE
    settings = {"tools.use": search, "tools.format": "hermes", "data.chat_template": template}
    result = run(settings | {"rollout.agent": asks, "rollout.max_response_tokens": 99})
    assert "401 for <redacted>" in tiny.tokenizer().decode(result.rollouts()[0]["response_ids"])
    assert holders(result.path, FROM_ENV) == [] and FROM_ENV not in capsys.readouterr().err


@pytest.mark.parametrize(
    "settings",
    [
        {"checkpoint.dir": f"sftp://me:{KEY}@127.0.0.1/runs"},
        {"output_dir": f"s3://me:{KEY}@bucket/run"},
        {"data.train": f"https://127.0.0.1/rows.csv?token={KEY}"},
        {"reward.kwargs": [{"api_key": KEY}]},
    ],
)
def test_error_about_a_setting_leaves_its_secret_out(run, settings):
    with pytest.raises(BatonError, match=next(iter(settings))) as caught:
        run(settings)
    assert KEY not in str(caught.value)
