"""The `baton` command, as a real process."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

BATON = [sys.executable, "-m", "baton"]
CHECKOUT = Path(__file__).parents[2]


@pytest.fixture
def folder(tmp_path, model_path):
    """A user's folder: a spreadsheet's CSV, a reward file and a config, with relative paths."""
    shutil.copytree(model_path, tmp_path / "tiny")
    rows = "\ufeffQuestion;Answer\r\n\r\n1+1?;002\r\n3+4?;007\r\n"
    (tmp_path / "sums.csv").write_bytes(rows.encode())
    (tmp_path / "reward.py").write_text(
        "def score(response, answer):\n    return {'score': len(response), 'digits': len(answer)}\n"
    )
    (tmp_path / "run.yaml").write_text(
        "model: {path: tiny}\ndata: {train: sums.csv}\nreward: {function: 'reward.py:score'}\n"
        "rollout: {max_response_tokens: 6}\ntrain: {steps: 2}\noutput_dir: out\n"
    )
    return tmp_path


def baton(folder, *arguments, command=BATON, **options):
    return subprocess.run(
        [*command, "train", *arguments], cwd=folder, capture_output=True, text=True, **options
    )


@pytest.mark.usefixtures("on_cpu")
def test_trains_with_plain_lines_and_its_config_repeats_the_run(folder):
    done = baton(folder, "run.yaml", "optim.lr=1e-3")
    assert (done.returncode, done.stderr) == (0, "")
    assert "\x1b" not in done.stdout
    assert all(text in done.stdout for text in ("step 1/2  reward", "step 2/2", "  response  "))
    first = json.loads((folder / "out/metrics.jsonl").read_text().splitlines()[0])
    assert (first["reward/digits/mean"], first["optim/lr"]) == (3, 1e-3)

    (folder / "elsewhere").mkdir()
    assert baton(folder / "elsewhere", "../out/config.yaml", "output_dir=again").returncode == 0
    for name in ("rollouts/step_2.jsonl", "model/model.safetensors"):
        assert (folder / "elsewhere/again" / name).read_bytes() == (
            folder / "out" / name
        ).read_bytes()


def test_dry_run_needs_no_weights_and_writes_nothing(folder):
    (folder / "tiny/model.safetensors").unlink()
    done = baton(folder, "run.yaml", "--dry-run")
    assert done.returncode == 0
    assert "2 prompts x 8 = 16 responses" in done.stdout
    assert "memory about" in done.stdout
    assert "gives 3 on trial" in done.stdout
    assert not (folder / "out").exists()


def test_dry_run_finds_a_data_source_that_the_reward_does_not_know(folder):
    rows = [{"prompt": "Hi", "data_source": source} for source in ["known"] * 9 + ["new"]]
    (folder / "rows.json").write_text(json.dumps(rows))
    (folder / "verl.py").write_text(
        "def compute_score(data_source, solution_str):\n    return {'known': 1}[data_source]\n"
    )
    done = baton(folder, "run.yaml", "data.train=rows.json", "reward.function=verl.py", "--dry-run")
    assert done.returncode == 2
    assert "KeyError: 'new'" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run.yaml", "optim.lrr=1"], "Did you mean optim.lr?"),
        (["run.yaml", "optim.lr"], "is not key=value"),
        (["missing.yaml"], "Cannot read the config file missing.yaml"),
        (["run.yaml", "output_dir=sums.csv"], "Cannot write to output_dir"),
        ([], "model.path is required"),
        (["run.yaml", "model.path=./nowhere"], "no config.json"),
        (["run.yaml", "reward.function=reward.py:scor"], "Did you mean score?"),
    ],
)
def test_mistake_exits_with_status_2_and_one_message(folder, arguments, message):
    done = baton(folder, *arguments)
    assert done.returncode == 2
    assert done.stderr.startswith("error: ")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_local_run_needs_no_ray_and_the_ray_runtime_says_how_to_get_it(folder):
    hide = "import sys; sys.modules.update(ray=None, tensordict=None); import baton.__main__"
    command = [sys.executable, "-c", hide]
    done = baton(folder, "run.yaml", "cluster.runtime=ray", command=command)
    assert done.returncode == 2 and "pip install 'ray>=" in done.stderr
    assert baton(folder, "run.yaml", command=command).returncode == 0
    assert (folder / "out/model/model.safetensors").exists()


def test_closed_output_does_not_end_the_run(folder):
    command = [*BATON, "train", "run.yaml"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 0
    assert (folder / "out/model").exists()


VERL = "verl actor_rollout_ref.model.path=tiny algorithm.adv_estimator=grpo data.val_files=sums.csv"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("--help", 0, "Train language models"),
        ("train nonsense=1", 2, "Unknown key nonsense"),
        ("train run.yaml optim.lr=-1", 2, "optim.lr is -1"),
        ("train run.yaml model.path=./nowhere", 2, "no config.json"),
        ("train run.yaml data.train=sum.csv", 2, "Did you mean sums.csv?"),
        ("train run.yaml reward.function=rewards.py:score", 2, "Did you mean reward.py?"),
        ("train run.yaml reward.function=gsm8", 2, "Did you mean gsm8k?"),
        ("train run.yaml rollout.agent=agent.py:play", 2, "agent.py cannot be read"),
        ("eval run.yaml data.val=[sums.csv,a*.json]", 2, "no such file: a*.json"),
        (f"{VERL} actor_rollout_ref.rollout.n=2 data.train_files=no.csv", 2, "no such file"),
    ],
)
def test_help_and_mistakes_do_not_wait_for_large_imports(folder, arguments, status, message):
    command = [sys.executable, "-X", "importtime", "-m", "baton", *arguments.split()]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == status and message in done.stdout + done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "ray", "pyarrow", "numpy", "sympy"}


def test_forced_colour_draws_no_bar_without_a_terminal(folder):
    env = os.environ | {"FORCE_COLOR": "1", "TERM": "xterm-color"}  # as in a notebook's kernel
    command = [*BATON, "train", "run.yaml", "train.steps=3"]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=True)
    assert re.search(r"step 2/3 .* left", done.stdout)
    assert "\x1b" not in done.stdout


def test_terminal_gets_a_bar_and_ctrl_c_leaves_nothing_behind(folder):
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [*BATON, "train", "run.yaml", "train.steps=100000"],
        cwd=folder,
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
    )
    os.close(theirs)
    seen = b""
    try:
        while not re.search(rb":\d\d left", seen):  # the plan says "MiB left" too
            seen += os.read(ours, 65536)
        workers = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        with suppress(OSError):  # the terminal closes with the process
            while more := os.read(ours, 65536):
                seen += more
        assert process.wait(60) == 130
    finally:
        process.kill()
        os.close(ours)
    assert "━".encode() in seen
    assert b"Traceback" not in seen
    assert list(folder.glob("out/checkpoints/global_step_*/manifest.json"))
    assert workers
    assert not any(worker.is_running() for worker in workers)


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_installed_package_trains_outside_the_checkout(folder, source):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    target = f"git+file://{CHECKOUT}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", folder / "dist", CHECKOUT], check=True)
        (target,) = (folder / "dist").glob("baton_rl-*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", folder / "site", target], check=True)
    with (folder / "reward.py").open("a") as file:
        file.write(f"import baton\nassert baton.__path__[0] == '{folder}/site/baton'\n")
    environment = os.environ | {"PYTHONPATH": str(folder / "site")}
    done = baton(folder, "run.yaml", command=[folder / "site/bin/baton"], env=environment)
    assert done.returncode == 0, done.stderr
    assert (folder / "out/model/model.safetensors").exists()
