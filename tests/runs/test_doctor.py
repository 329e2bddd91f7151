"""`baton doctor` on one machine. tests/cluster has it on two."""

import os
import socket
import subprocess
import sys

import injection
import pytest

CPU = {"torch": "2.13.0+cpu", "Python": "3.11.2"}
GPU = {"torch": "2.13.0+cu130", "Python": "3.11.2"}


def run(*arguments, without=None, **environment):
    """`without` is a package that cannot be imported."""
    hide = f"import sys; sys.modules[{without!r}] = None; " if without else ""
    done = subprocess.run(
        [sys.executable, "-c", f"{hide}import baton.__main__", "doctor", *arguments],
        env={k: v for k, v in os.environ.items() if k != "RAY_ADDRESS"} | environment,
        capture_output=True,
        text=True,
    )
    assert "Traceback" not in done.stdout + done.stderr
    return done


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.cluster
def test_checks_a_sum_across_two_workers_on_an_embedded_cluster():
    done = run()
    assert (done.returncode, done.stderr) == (0, "")
    for text in ("torch 2.", "on cpu", "embedded", "correct on 2 ranks over gloo", "All is well."):
        assert text in done.stdout


def test_is_useful_without_ray_unless_asked_for_workers():
    done = run(without="ray")
    assert done.returncode == 0
    assert "transformers 5." in done.stdout and "without Ray" in done.stdout
    done = run("--workers", "2", without="ray")
    assert done.returncode == 1 and "pip install" in done.stderr


def test_a_broken_package_is_a_problem_and_no_crash():
    done = run(without="torch")
    assert done.returncode == 1 and "torch" in done.stderr and "pip check" in done.stderr


def test_an_address_where_nothing_listens_is_named():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        done = run("--address", address)
    assert done.returncode == 1 and f"Cannot join the Ray cluster at {address}" in done.stderr


@pytest.mark.parametrize(
    ("second", "resource", "message"),
    [
        ((GPU, "GPU"), "GPU", None),  # though the driver's build is another
        ((CPU, "GPU"), "GPU", "torch 2.13.0+cpu, but node a has 2.13.0+cu"),
        ((GPU | {"Python": "3.12.0"}, "GPU"), "GPU", "driver has 3.11.2"),
        ((GPU, "CPU"), "GPU", "on b, but torch uses none"),
        ((GPU, "GPU"), "CPU", "on b, but Ray counts none"),
    ],
)
def test_differences_between_nodes_are_named(second, resource, message):
    nodes = {"a": (GPU, resource), "b": second}
    problems = injection.doctors_differences((CPU, "CPU"), nodes, resource)
    assert [message in problem for problem in problems] == ([True] if message else [])


def test_a_wrong_sum_names_its_rank():
    (problem,) = injection.doctors_verdict_on_sums({"a": [3], "b": [2, 3]})
    assert problem.startswith("Rank 1 on b got [2, 3]")
