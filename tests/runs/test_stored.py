"""What was stored with the fields that format 1 has gained still opens, and goes on the same."""

import json
import shutil
from pathlib import Path

import injection
import pytest
import torch
from safetensors.torch import load_file

import baton

pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    sample = Path(__file__).parents[1] / "stored/format-1-images"
    monkeypatch.chdir(shutil.copytree(sample, tmp_path / "copy"))


def test_run_exports_its_best_and_resumes():
    assert injection.command("export", "run", "best", "--best").exit_code == 0
    then = load_file("run/model/model.safetensors")
    torch.testing.assert_close(load_file("best/model.safetensors"), then, atol=0, rtol=0)
    before = Path("run/metrics.jsonl").read_text()
    done = injection.command("train", "run.yaml", "train.steps=4")
    assert done.exit_code == 0 and "Resuming after step 2" in done.output
    assert Path("run/metrics.jsonl").read_text().startswith(before)
    expected = load_file("after-4-steps.safetensors")
    now = load_file("run/model/model.safetensors")
    torch.testing.assert_close(now, expected, atol=2e-5, rtol=0)
    assert max((now[name] - then[name]).abs().max() for name in now) > 1e-3


@pytest.mark.parametrize("folder", ["run", "run/eval/run-val"])
def test_report_has_the_images(folder):
    assert injection.command("report", folder, "--output", "page.html").exit_code == 0
    assert "data:image/jpeg" in Path("page.html").read_text()


def test_session_goes_on():
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    with baton.Session({"model.path": "start", "model.lora_rank": 2, "optim.lr": 0.01}) as session:
        state = session.load("session")
        assert (state["note"], state["counts"].tolist(), session.step) == ("mine", [0, 1, 2], 1)
        rollouts = [session.render(chat)]
        session.forward_backward(rollouts, [1.0])
        session.optim_step()
        expected = json.loads(Path("session-after-2-steps.json").read_text())
        assert session.logprobs(rollouts)[0].tolist() == pytest.approx(expected, abs=1e-4)
