"""Whole programs that train on an embedded cluster of their own."""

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
