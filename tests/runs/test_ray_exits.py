"""Whole programs that train on an embedded cluster of their own."""

import json
import subprocess
import sys

import pytest

PROGRAM = """
import os, signal, sys, time
import psutil
import baton

def train(name, reward):
    try:
        baton.train({
            "model.path": sys.argv[1], "data.train": [{"prompt": "Hi"}], "train.steps": 2,
            "reward.function": reward, "reward.workers": 1, "rollout.max_response_tokens": 4,
            "cluster.runtime": "ray", "cluster.trainers": 2, "output_dir": f"{sys.argv[2]}/{name}",
        })
        ending = "success"
    except (baton.BatonError, KeyboardInterrupt) as error:
        ending = "error" if isinstance(error, baton.BatonError) else "interrupt"
    print("ended:", ending, psutil.Process().children(recursive=True), flush=True)

driver = os.getpid()
signal.signal(signal.SIGINT, signal.default_int_handler)
train("a", lambda: 1 / 0)
train("b", lambda completions: (os.kill(driver, signal.SIGINT), time.sleep(20)))
train("c", lambda response: len(response))
"""


@pytest.mark.cluster
@pytest.mark.timeout(600)
def test_two_programs_at_once_leave_nothing_after_an_error_ctrl_c_or_success(model_path, tmp_path):
    commands = [[sys.executable, "-c", PROGRAM, model_path, tmp_path / name] for name in "xy"]
    programs = [subprocess.Popen(each, stdout=subprocess.PIPE, text=True) for each in commands]
    try:
        for program in programs:
            lines = program.communicate()[0].splitlines()
            endings = [line for line in lines if line.startswith("ended:")]
            assert endings == ["ended: error []", "ended: interrupt []", "ended: success []"]
    finally:
        for program in programs:
            program.kill()


REWARD = """
import os, pathlib, time
import psutil

def killing(response):
    out = pathlib.Path("out")
    if out.joinpath("checkpoints/global_step_2/manifest.json").exists():
        if (victim := pathlib.Path("victim")).exists():
            cluster = psutil.Process().parent().children(recursive=True)
            [process] = [each for each in cluster if each.name() == victim.read_text()]
            victim.unlink()
            process.kill()
            time.sleep(int(os.environ["REWARD_WAITS_S"]))
    return len(response)
"""


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("victim", "named", "waits_s"),
    [("raylet", "raylet", 60), ("gcs_server", "GCS", 200), ("ray::DashboardAgent", "an agent", 0)],
)
def test_a_killed_process_of_ray_ends_the_run_in_one_message_and_it_resumes(
    model_path, tmp_path, monkeypatch, victim, named, waits_s
):
    monkeypatch.setenv("REWARD_WAITS_S", str(waits_s))
    (tmp_path / "reward.py").write_text(REWARD)
    (tmp_path / "victim").write_text(victim)
    (tmp_path / "rows.csv").write_text("prompt\nHi\n")
    settings = f"""model.path={model_path} data.train=rows.csv reward.function=reward.py:killing
        reward.workers=1 reward.timeout_s=250 rollout.max_response_tokens=4 rollout.group_size=2
        train.prompts_per_step=1 train.steps=12 checkpoint.every=2 cluster.runtime=ray
        output_dir=out"""
    command = [sys.executable, "-m", "baton", "train", *settings.split()]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    said = ended.stdout + ended.stderr
    assert ended.returncode == 1
    assert ended.stderr.splitlines()[-1].startswith("error: The embedded Ray cluster has stopped")
    assert named in ended.stderr and "The same command goes on" in ended.stderr
    assert not [text for text in ("Traceback", "(raylet)", "trainers again") if text in said], said
    resumed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert resumed.returncode == 0 and "step 1/" not in resumed.stdout + resumed.stderr
    lines = (tmp_path / "out/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == list(range(1, 13))
